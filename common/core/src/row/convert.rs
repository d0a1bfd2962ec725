//! Converts rows from one dialect to another.

use bstr::ByteSlice;

use super::{Batch, Dialect, HIVE_NULL, INTERNAL_ESCAPE_BYTE, Relation, Style, scan};
use crate::error::{Error, Result};
use crate::failure;
use crate::runtime::buffer::Buffer;
use crate::runtime::stats::STATS;

impl super::Format {
    #[must_use]
    pub fn into_dialect(mut self, target: &Dialect) -> Self {
        if !self.dialect.has_same_field_encoding(target) {
            self.schema.header_line = None;
            self.schema.reset_json();
        }
        Self { dialect: target.clone(), ..self }
    }
}

impl Relation {
    #[must_use]
    pub fn into_dialect(self, target: &Dialect) -> Self {
        self.convert_fields(target, convert_field)
    }

    /// Like `into_dialect` for a plain `target`, but a value that it cannot represent is written unchanged, as Hive's
    /// command line does. The rows can be printed, but not parsed again.
    #[must_use]
    pub fn into_ambiguous_dialect(self, target: &Dialect) -> Self {
        let lenient = self.format.lenient;
        self.convert_fields(target, move |field, source, target, decode_buffer, out| {
            let start = out.len();
            if convert_field(field, source, target, decode_buffer, out).is_err() {
                out.truncate(start);
                out.extend(&source.decode_text(field));
                STATS.lenient_outputs.add(lenient.into());
            }
            Ok(())
        })
    }

    fn convert_fields(mut self, target: &Dialect, convert: impl ConvertField + Send + Sync + 'static) -> Self {
        let (source, target) = (self.format.dialect.clone(), target.clone());
        let column_count = self.format.schema.columns.len();
        self.format = self.format.into_dialect(&target);
        if source != target {
            self.rows = self.rows.map(move |batch| convert_batch_with(batch, &source, &target, column_count, &convert));
        }
        self
    }
}

/// The signature of `convert_field`.
trait ConvertField: Fn(&[u8], &Dialect, &Dialect, &mut Buffer, &mut Buffer) -> Result<()> {}

impl<F: Fn(&[u8], &Dialect, &Dialect, &mut Buffer, &mut Buffer) -> Result<()>> ConvertField for F {}

impl Dialect {
    /// Whether the dialects are equal except, at most, for their NULL markers.
    fn has_same_field_encoding(&self, other: &Self) -> bool {
        (self.delimiter, self.style) == (other.delimiter, other.style)
    }
}

/// Converts the batch's rows from dialect `source` to `target`. If `column_count` is above 1, a blank line is not a
/// row, and stays blank.
pub fn convert_batch(batch: &mut Batch, source: &Dialect, target: &Dialect, column_count: usize) {
    if source != target {
        convert_batch_with(batch, source, target, column_count, &convert_field);
    }
}

fn convert_batch_with(
    batch: &mut Batch,
    source: &Dialect,
    target: &Dialect,
    column_count: usize,
    convert: &impl ConvertField,
) {
    let data = &mut batch.block.rows.data;
    if only_delimiters_differ(data, source, target) {
        if source.delimiter != target.delimiter {
            data.iter_mut().for_each(|byte| *byte = if *byte == source.delimiter { target.delimiter } else { *byte });
        }
        return;
    }
    let Batch { block, scratch_rows: out, .. } = &mut *batch;
    let mut decode_buffer = Buffer::default();
    let data = &block.rows.data[..];
    let (mut start, mut column_index) = (0, 0);
    out.clear();
    let result = scan::find_positions(data, [source.delimiter, b'\n']).try_for_each(|end| {
        let ends_row = data[end] == b'\n';
        if !(ends_row && end == start && column_index == 0 && column_count > 1) {
            convert(&data[start..end], source, target, &mut decode_buffer, &mut out.data)?;
        }
        (start, column_index) = (end + 1, if ends_row { 0 } else { column_index + 1 });
        if ends_row {
            out.push(b"\n")
        } else {
            out.data.push(target.delimiter)
        }
        Result::Ok(())
    });
    if let Err(error) = result {
        block.fail_at(out.len(), Error::context(error, format_args!("column {}", column_index + 1)));
        out.truncate(out.len());
    }
    batch.swap_in_scratch_rows();
}

/// Whether replacing each delimiter byte is enough to convert `data` from `source` to `target`.
fn only_delimiters_differ(data: &[u8], source: &Dialect, target: &Dialect) -> bool {
    let is_absent = |byte| memchr::memchr(byte, data).is_none();
    let has_no_quoting = |style| match style {
        Style::Plain => true,
        Style::Escaped => is_absent(b'\\') && is_absent(INTERNAL_ESCAPE_BYTE) && is_absent(b'\r'),
        Style::Csv => is_absent(b'"') && is_absent(INTERNAL_ESCAPE_BYTE) && is_absent(b'\r'),
    };
    // A field needs individual conversion if it is a NULL marker in either dialect, or if CSV would quote it to
    // distinguish it from a NULL marker.
    let has_null_marker = || {
        let mut markers = source.nulls.markers().chain(target.nulls.markers()).chain([HIVE_NULL.as_bytes(), b""]);
        markers.any(|marker| {
            if marker.is_empty() { scan::has_empty_field(data, source.delimiter) } else { data.contains_str(marker) }
        })
    };
    ((source.nulls == target.nulls && target.style != Style::Csv) || !has_null_marker())
        && (source.delimiter == target.delimiter || is_absent(target.delimiter))
        && has_no_quoting(source.style)
        && has_no_quoting(target.style)
}

#[inline(always)]
fn convert_field(
    field: &[u8],
    source: &Dialect,
    target: &Dialect,
    decode_buffer: &mut Buffer,
    out: &mut Buffer,
) -> Result<()> {
    if source.is_null(field) {
        out.extend(target.null_marker());
    } else if source.has_same_field_encoding(target) && !target.is_null(field) && field != HIVE_NULL.as_bytes() {
        out.extend(field);
    } else if field == b"\"\""
        && source.style == Style::Csv
        && target.style != Style::Csv
        && target.is_null(b"")
        && !target.nulls.is_explicit
    {
        return Err(failure!(
            "the empty string would be read back as NULL; set a different NULL marker with --null-out"
        ));
    } else {
        source.transcode_field(field, target, decode_buffer, out)?;
    }
    Ok(())
}
