//! Parsing, binding and evaluating an arbitrary expression never panics.
#![no_main]

use hpipe_core::row::{Batch, Format, Projection, Schema};
use hpipe_expr::{Binder, parse_select_items};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(items) = parse_select_items(&String::from_utf8_lossy(data)) else { return };
    let schema = Schema::parse("u,v,s:string,i:bigint,d:double,m:decimal,t:timestamp,b:boolean,n:int").unwrap();
    let row = "-1.5\t9223372036854775807\théllo\t-9223372036854775808\t1e308\t\
               99999999999999999999999999999999999999\t0000-01-01 00:00:00.5\ttrue\t\\N\n";
    for item in items {
        let mut projection = Projection::new(&Format { schema: schema.clone(), ..Format::default() });
        let mut batch = Batch::default();
        let Ok(bound) = Binder::new(&mut projection).bind(&item.expr) else { continue };
        batch.block.rows.push(row.as_bytes());
        drop(bound.expr.evaluate_single_row(&projection, &mut batch.block).map(|value| value.into_text()));
    }
});
