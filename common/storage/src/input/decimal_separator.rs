//! Finds the columns in which `1.200` is ambiguous: it could mean 1.2 or 1200.
//!
//! In locales with a decimal comma, spreadsheets delimit fields with semicolons and use the point as the thousands
//! separator.

use hpipe_core::error::Result;
use hpipe_core::runtime::resources::KB;
use hpipe_core::value::{has_ambiguous_decimal_point, parse_number};

use super::{Lines, Normalizer};

const SAMPLE_BYTES: usize = 64 * KB;

/// Returns the indices of the columns with an ambiguous number in the first `SAMPLE_BYTES` of `lines`. The result is
/// empty if any number, such as `1.5`, shows that the point is the decimal separator.
pub(super) fn find_ambiguous_point_columns(lines: &mut Lines, normalizer: &Normalizer) -> Result<Vec<usize>> {
    let dialect = &normalizer.dialect;
    let mut offset = 0;
    let mut column_indices = Vec::new();
    // Invalid rows are ignored here; the scan reports them in input order.
    while offset < SAMPLE_BYTES
        && let Some(raw_row) = lines.peek_bounded_row_at(offset)?
    {
        offset += raw_row.len();
        let row = normalizer.normalize_line(&raw_row).unwrap_or_default();
        let texts = row.split(|&byte| byte == dialect.delimiter).map(|field| dialect.decode_text(field)).enumerate();
        for (column, text) in texts.filter(|(_, text)| text.contains(&b'.') && parse_number(text).is_some()) {
            if !has_ambiguous_decimal_point(&text) {
                return Ok(Vec::new());
            }
            column_indices.push(column);
        }
    }
    column_indices.sort_unstable();
    column_indices.dedup();
    Ok(column_indices)
}
