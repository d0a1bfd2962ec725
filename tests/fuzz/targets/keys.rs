//! Parsing arbitrary key, column and partition lists, and encoding or hashing an arbitrary row, never panics.
#![no_main]

use hpipe_core::key::hash::{HashScheme, RowHasher};
use hpipe_core::key::{KeyEncoder, RowOrdering, bind_keys, parse_keys};
use hpipe_core::row::{Batch, Format, Projection, Schema};
use hpipe_execution::shuffle::parse_partition_specs;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let (spec, row) = text.split_once('\n').unwrap_or((&text, ""));
    let _ = parse_partition_specs(&[spec.into()]);
    // `Schema::parse` treats a leading @ as a file name, so strip it.
    let _ = Schema::parse(text.trim_start_matches('@'));
    let format = Format { lenient: true, ..Format::default() };
    let Ok(keys) = parse_keys(&[spec.into()]).and_then(|specs| bind_keys(&specs, &format.schema)) else { return };
    let mut batch = Batch::default();
    batch.block.rows.push(format!("{}\n", row.replace('\n', "\t")).as_bytes());
    let encoder = KeyEncoder::new(&format, &keys, &[]);
    encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
    assert_eq!(encoder.find_group_prefix_len(batch.keys.padded(0).0), batch.keys.get(0).len());
    for scheme in [HashScheme::Hive, HashScheme::HiveV1, HashScheme::Spark, HashScheme::Hadoop] {
        let mut projection = Projection::new(&format);
        let hasher = RowHasher::new(scheme, &keys, &mut projection);
        projection.for_each_row(&mut batch.block, &mut batch.spans, |row| {
            hasher.compute_bucket(row, 7).map(|bucket| assert!(bucket < 7))
        });
    }
});
