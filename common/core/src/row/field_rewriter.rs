//! Validates or converts selected fields of every row, as rows are read from or written to a table.

use super::{Batch, Field, Format, Projection, Representation, Row, Stream};
use crate::error::Result;
use crate::runtime::buffer::{Buffer, ByteStrings};
use crate::value::nested::{HiveTextCodec, TimestampParser};
use crate::value::{self, Type, Value};

/// Appends a field's replacement text to the buffer and returns `true`, or returns `false` to leave the field
/// unchanged.
type RewriteFn = dyn Fn(Row, Field, Type, &mut Buffer) -> Result<bool> + Send + Sync;

pub struct FieldRewriter {
    projection: Projection,
    fields: Vec<(Field, Type)>,
    rewrite_field: Box<RewriteFn>,
}

impl FieldRewriter {
    fn new(format: &Format, is_affected: impl Fn(Type) -> bool, rewrite_field: Box<RewriteFn>) -> Self {
        let mut projection = Projection::new(format);
        let columns = format.schema.columns.iter().enumerate();
        let affected_columns =
            columns.filter_map(|(index, column)| Some((index, column.ty.filter(|&ty| is_affected(ty))?)));
        let fields = affected_columns.map(|(index, ty)| (projection.add_column(index), ty)).collect();
        Self { projection, fields, rewrite_field }
    }

    /// Rejects any value that does not parse as its column's type, and changes no field.
    pub fn for_validation(format: &Format) -> Self {
        Self::new(
            format,
            |ty| ty.to_physical() != Type::String,
            Box::new(|row, field, ty, _| row.parse_value(field, ty).map(|_| false)),
        )
    }

    /// Validates like `for_validation`, and rewrites in Hive's format any value that Hive would read as NULL.
    pub fn for_hive(format: &Format) -> Self {
        Self::new(
            format,
            |ty| ty.to_physical() != Type::String,
            Box::new(|row, field, ty, out| {
                let value = row.parse_value(field, ty)?;
                let is_hive_format = |text: &[u8]| value::parse(ty, text).is_some();
                let needs_rewrite = !value.is_null()
                    && match row.format().schema.columns[field.column].representation {
                        _ if !ty.is_number() => row.decode_text(field).is_some_and(|text| !is_hive_format(&text)),
                        representation => representation == Representation::DecimalComma,
                    };
                if needs_rewrite {
                    value.print(out);
                }
                Ok(needs_rewrite)
            }),
        )
    }

    /// Writes floating-point numbers without an exponent. An untyped column may hold computed numbers, so its values
    /// are rewritten too, if they are exactly what Hive prints for a double.
    pub fn for_plain_floats(format: &Format) -> Self {
        let mut typed_format = format.clone();
        typed_format.schema.columns.iter_mut().for_each(|column| column.ty = column.ty.or(Some(Type::Double)));
        let is_untyped: Vec<bool> = format.schema.columns.iter().map(|column| column.ty.is_none()).collect();
        // A field that the row lacks needs no rewriting.
        typed_format.lenient = true;
        Self::new(
            &typed_format,
            Type::is_floating_point,
            Box::new(move |row, field, _, out| {
                let text = if row.has_field(field) { row.decode_text(field) } else { None };
                let Some(text) = text.filter(|text| memchr::memchr2(b'E', b'e', text).is_some()) else {
                    return Ok(false);
                };
                let Some(parsed @ Value::Double(number)) = value::parse(Type::Double, &text) else { return Ok(false) };
                if !number.is_finite() || (is_untyped[field.column] && parsed.into_text() != Some(text.clone())) {
                    return Ok(false);
                }
                value::print_without_exponent(number, out);
                Ok(true)
            }),
        )
    }

    /// Rewrites in the standard format each timestamp that `parse` accepts.
    pub fn for_timestamp_formats(format: &Format, parse: TimestampParser) -> Self {
        Self::new(
            format,
            |ty| ty == Type::Timestamp,
            Box::new(move |row, field, _, out| {
                Ok(row
                    .decode_text(field)
                    .and_then(|text| parse(&text))
                    .map(|time| Value::Timestamp(time).print(out))
                    .is_some())
            }),
        )
    }

    /// Decodes nested and binary values from a Hive text table's `encoding`.
    pub fn for_hive_text_decoding(format: &Format, encoding: HiveTextCodec) -> Self {
        Self::for_nested_columns(format, encoding, HiveTextCodec::decode_field)
    }

    /// Encodes nested and binary values in a Hive text table's `encoding`.
    pub fn for_hive_text_encoding(format: &Format, encoding: HiveTextCodec) -> Self {
        Self::for_nested_columns(format, encoding, HiveTextCodec::encode_field)
    }

    fn for_nested_columns(
        format: &Format,
        encoding: HiveTextCodec,
        convert: fn(&HiveTextCodec, &[u8], Type, &mut Buffer) -> Result<()>,
    ) -> Self {
        let is_binary_base64 = encoding.is_binary_base64;
        Self::new(
            format,
            |ty| ty.is_nested() || (ty == Type::Binary && is_binary_base64),
            Box::new(move |row, field, ty, out| {
                let converted = row.decode_text(field).map(|text| convert(&encoding, &text, ty, out)).transpose();
                converted
                    .map(|result| result.is_some())
                    .map_err(|error| error.context(row.format().schema.format_label(field.column)))
            }),
        )
    }

    /// Rewrites each batch of `rows`. Replacement text is encoded in `Format::dialect`.
    pub fn apply(self, rows: Stream) -> Stream {
        if self.fields.is_empty() { rows } else { rows.map(move |batch| self.rewrite_batch(batch)) }
    }

    pub fn rewrite_batch(&self, batch: &mut Batch) {
        if self.fields.is_empty() {
            return;
        }
        let Batch { block, spans, scratch_rows: out, .. } = &mut *batch;
        let mut replacement = Buffer::default();
        out.clear();
        // Most blocks need no change, so copying starts only at the first changed row.
        let mut has_changed_row = false;
        self.projection.for_each_row(block, spans, |row| {
            self.rewrite_row(row, &mut has_changed_row, &mut replacement, out).inspect_err(|_| out.truncate(row.index))
        });
        if has_changed_row {
            batch.swap_in_scratch_rows();
        }
    }

    /// Appends `row` to `out` if it or an earlier row has changed. `replacement` is scratch space.
    #[inline(always)]
    fn rewrite_row(
        &self,
        row: Row,
        has_changed_row: &mut bool,
        replacement: &mut Buffer,
        out: &mut ByteStrings,
    ) -> Result<()> {
        let line = row.line();
        let mut copied_len = 0;
        for &(field, ty) in &self.fields {
            replacement.clear();
            if (self.rewrite_field)(row, field, ty, replacement)? {
                if !std::mem::replace(has_changed_row, true) {
                    out.extend_from(row.remaining_spans().0, 0..row.index);
                }
                let range = row.range_in_line(field);
                out.data.extend(&line[copied_len..range.start]);
                // In Hive's text encoding, an array or a struct of one NULL is the NULL marker itself.
                if ty.is_nested() && **replacement == *row.format().dialect.null_marker() {
                    out.data.extend(replacement);
                } else {
                    row.format().dialect.write_text(replacement, &mut out.data)?;
                }
                copied_len = range.end;
            }
        }
        if *has_changed_row {
            out.data.extend(&line[copied_len..]);
            out.push(b"\n");
        }
        Ok(())
    }
}
