//! The parsed values do not depend on the block size, and are preserved by conversion to another dialect.
#![no_main]

use std::sync::Arc;

use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{Batch, Dialect, Style};
use hpipe_storage::input::{Lines, Normalizer};

/// Returns the values of all rows before the first malformed row, and whether a malformed row was found. Rows are first
/// converted to `target_dialect`, if there is one.
fn read_values(
    text: &[u8],
    dialect: &Dialect,
    block_size: usize,
    target_dialect: Option<&Dialect>,
) -> (Vec<Option<Vec<u8>>>, bool) {
    let mut lines = Lines::new(Box::new(std::io::Cursor::new(text.to_vec())), "text", dialect, true).unwrap();
    let normalizer = Normalizer {
        has_line_continuations: lines.has_line_continuations,
        ..Normalizer::new(dialect.clone(), lines.terminator, false)
    };
    let mut batch = Batch::default();
    let mut values = Vec::new();
    let line_counts = Arc::default();
    while batch.block.deferred_error.is_none() {
        batch.block.reset();
        match lines.read_block(&mut batch.block, block_size, &line_counts) {
            Ok(true) => normalizer.apply(&mut batch),
            result => return (values, result.is_err()),
        }
        let output_dialect = target_dialect.unwrap_or(dialect);
        convert_batch(&mut batch, dialect, output_dialect, 1);
        for row in batch.block.rows.iter() {
            let fields = row[..row.len() - 1].split(|&byte| byte == output_dialect.delimiter);
            values.extend(
                fields.map(|field| {
                    (!output_dialect.is_null(field)).then(|| output_dialect.decode_text(field).into_owned())
                }),
            );
        }
    }
    (values, true)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [block_size, text @ ..] = data else { return };
    let dialects =
        [Dialect { delimiter: b',', ..Dialect::tab_separated(Style::Csv) }, Dialect::tab_separated(Style::Escaped)];
    for (dialect, other_dialect) in [(&dialects[0], &dialects[1]), (&dialects[1], &dialects[0])] {
        let expected = read_values(text, dialect, 1 << 16, None);
        assert_eq!(expected, read_values(text, dialect, usize::from(*block_size) + 1, None));
        assert_eq!(expected, read_values(text, dialect, 1 << 16, Some(other_dialect)));
    }
});
