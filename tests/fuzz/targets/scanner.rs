//! The scanner locates the same fields as naive splitting on line feeds and delimiters.
#![no_main]

use hpipe_core::row::scan::{ScanSpec, locate_fields, split_rows};
use hpipe_core::runtime::buffer::ByteStrings;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [delimiter @ (0..=9 | 11..), first_column, column_gap, text @ ..] = data else { return };
    let mut rows = ByteStrings::default();
    rows.data.extend(text);
    rows.data.push(b'\n');
    split_rows(&mut rows);
    let columns = [usize::from(*first_column), usize::from(*first_column) + usize::from(*column_gap) + 1];
    let mut spans = Vec::new();
    locate_fields(
        &rows,
        &ScanSpec { delimiter: *delimiter, prefix_len: 0, columns: columns.into_iter().zip(0..).collect() },
        &mut spans,
    );
    let actual_fields = spans.iter().map(|span| rows.data.get(span.start as usize..span.end as usize));
    let lines = text.split(|&byte| byte == b'\n');
    assert!(
        actual_fields.eq(lines.flat_map(|line| columns.map(|column| line.split(|byte| byte == delimiter).nth(column))))
    );
});
