//! Reads the projected fields of text rows, and builds error messages for invalid rows.

use crate::value::TextClass;
use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use super::hints::{HEADER_HINT, build_field_count_error, suggest_delimiter};
use super::scan::{self, ScanSpec, Span};
use super::{Block, Dialect, Format, Representation, Style};
use crate::error::{Error, Flag, MessagePart, Result, quote_value};
use crate::failure;
use crate::runtime::buffer::{Buffer, ByteStrings};
use crate::value::{self, Type, Value};

/// A set of columns to locate in every row.
#[derive(Clone)]
pub struct Projection {
    pub format: Arc<Format>,
    scan_spec: ScanSpec,
    has_nonstandard_numbers: bool,
    /// Whether an expression depends on a row's ordinal, which requires `Stream::with_row_offsets`.
    pub needs_row_ordinals: bool,
    /// Whether each row is read exactly once. False for a sorter's keys, which are read repeatedly.
    pub reads_rows_once: bool,
}

/// One column of a `Projection`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Field {
    pub column: usize,
    /// The field's index among a row's spans.
    pub slot: usize,
}

impl Projection {
    pub fn new(format: &Format) -> Self {
        Self {
            format: Arc::new(format.clone()),
            has_nonstandard_numbers: format.has_nonstandard_numbers(),
            needs_row_ordinals: false,
            reads_rows_once: false,
            scan_spec: ScanSpec { delimiter: format.dialect.delimiter, ..ScanSpec::default() },
        }
    }

    /// Declares that every row starts with a tag of `tag_len` bytes that is not part of its text.
    pub fn set_tag_len(&mut self, tag_len: usize) {
        self.scan_spec.prefix_len = tag_len;
    }

    pub fn add_column(&mut self, column: usize) -> Field {
        let columns = &mut self.scan_spec.columns;
        let index = columns.binary_search_by_key(&column, |&(column, _)| column).unwrap_or_else(|index| {
            columns.insert(index, (column, columns.len()));
            index
        });
        Field { column, slot: columns[index].1 }
    }

    pub fn column_count(&self) -> usize {
        self.scan_spec.columns.len()
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.scan_spec.columns.iter().map(|&(column, _)| column)
    }

    /// Locates the projected fields of every row. Unless the format is lenient, the block is truncated with a deferred
    /// error at the first row that lacks a projected field. Under `--rejects`, such a row is removed instead.
    pub fn locate_fields(&self, block: &mut Block, spans: &mut Vec<Span>) {
        if block.typed.is_some() {
            return;
        }
        while scan::locate_fields(&block.rows, &self.scan_spec, spans)
            && !self.format.lenient
            && let Some(&(column, slot)) = self.scan_spec.columns.last()
            && let Some(row) =
                spans.chunks_exact(self.column_count()).position(|row_spans| row_spans[slot].is_missing())
        {
            let line = block.rows.get(row);
            let expectation = format!("{} is needed", self.format.schema.format_label(column));
            let error = build_field_count_error(
                &line[self.scan_spec.prefix_len..line.len() - 1],
                &self.format.dialect,
                &expectation,
                block.may_be_header(row),
            );
            if !block.reject_or_fail_at(row, error) {
                break;
            }
        }
        while let Some((row, error)) = self.find_numeric_code(block, spans)
            && block.reject_or_fail_at(row, error)
        {
            scan::locate_fields(&block.rows, &self.scan_spec, spans);
        }
    }

    /// Finds the first row with a value such as `007` in a projected column that was inferred to be numeric.
    fn find_numeric_code(&self, block: &Block, spans: &[Span]) -> Option<(usize, Error)> {
        let schema = &self.format.schema;
        let find_in_column = |&(column, slot): &(usize, usize)| {
            schema.columns.get(column).filter(|column| column.is_inferred_number && !self.format.lenient)?;
            let fields = spans.chunks_exact(self.column_count()).take(block.len()).map(|row_spans| {
                let Span { start, end } = row_spans[slot];
                block.rows.data.get(start as usize..end as usize).unwrap_or_default()
            });
            let is_code = |field: &[u8]| TextClass::starts_like_code(field.trim_prefix(b"\"").trim_ascii_start());
            let (row, field) =
                fields.enumerate().find(|(_, field)| is_code(field) && !self.format.dialect.is_null(field))?;
            Some((row, column, field))
        };
        let (row, column, field) = self.scan_spec.columns.iter().filter_map(find_in_column).min()?;
        let error = failure!(
            "{} would lose its leading zero or sign in a column that --columns auto has made numeric",
            quote_value(field)
        );
        Some((
            row,
            error
                .hint("give the types with --columns; htable --profile prints a list")
                .context(schema.format_label(column)),
        ))
    }

    /// Locates the fields and calls `visit` for each row in order. The block is truncated with a deferred error at the
    /// first row that lacks a projected field or for which `visit` fails. Under `--rejects`, it is removed instead.
    #[inline(always)]
    pub fn for_each_row(&self, block: &mut Block, spans: &mut Vec<Span>, mut visit: impl FnMut(Row) -> Result<()>) {
        self.locate_fields(block, spans);
        self.visit_located_rows(block, spans, |row| {
            visit(row)?;
            Ok(row.index + 1)
        });
    }

    /// Calls `visit` for row 0, then for the row whose index `visit` returns, so one call may process several rows. The
    /// fields must already be located in `spans`. If `visit` fails, the block is truncated at that row with a deferred
    /// error. Under `--rejects` the row is removed instead, so `visit` must leave no output for a row at which it fails.
    #[inline(always)]
    pub fn visit_located_rows(
        &self,
        block: &mut Block,
        spans: &mut Vec<Span>,
        mut visit: impl FnMut(Row) -> Result<usize>,
    ) {
        let mut index = 0;
        while let Err(error) = self.with_fields(block, spans, |fields| {
            let len = fields.len();
            while index < len {
                index = visit(fields.row(index))?;
            }
            Ok(())
        }) && block.reject_or_fail_at(index, error)
        {
            self.locate_fields(block, spans);
        }
    }

    /// Calls `reader` with the fields located in `spans`, and records the invalid values that `--lenient` accepted.
    #[inline(always)]
    pub fn with_fields<R>(&self, block: &mut Block, spans: &[Span], reader: impl FnOnce(&Fields) -> R) -> R {
        let dialect = &self.format.dialect;
        let fields = Fields {
            data: block.rows.data.padded(),
            spans,
            spans_per_row: self.column_count(),
            dialect,
            has_nonstandard_numbers: self.has_nonstandard_numbers,
            projection: self,
            block,
            lenient_values: RefCell::default(),
            has_quoting: OnceCell::new(),
        };
        let result = reader(&fields);
        for (row, column) in fields.lenient_values.into_inner() {
            block.record_lenient_value(row, column, self.reads_rows_once);
        }
        result
    }
}

/// The located fields of one block.
pub struct Fields<'a> {
    /// The block's bytes, with their padding.
    pub data: &'a [u8],
    spans: &'a [Span],
    spans_per_row: usize,
    pub dialect: &'a Dialect,
    /// Whether a field that looks like a standard number may be NULL or a different number, which disables fast
    /// parsing.
    pub has_nonstandard_numbers: bool,
    projection: &'a Projection,
    pub block: &'a Block,
    lenient_values: RefCell<Vec<(usize, usize)>>,
    has_quoting: OnceCell<bool>,
}

impl Fields<'_> {
    pub fn len(&self) -> usize {
        self.block.len()
    }

    pub fn format(&self) -> &Format {
        &self.projection.format
    }

    pub fn is_empty(&self) -> bool {
        self.block.is_empty()
    }

    pub fn has_quoting(&self) -> bool {
        *self.has_quoting.get_or_init(|| self.dialect.has_quoting(&self.block.rows.data))
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> Row<'_> {
        Row { fields: self, index }
    }

    /// Returns a function from a row index to the span of `field` in that row.
    #[inline(always)]
    pub fn span_accessor(&self, field: Field) -> impl Fn(u32) -> Span {
        let (spans, spans_per_row) = (self.spans.get(field.slot..).unwrap_or_default(), self.spans_per_row);
        move |row| spans[row as usize * spans_per_row]
    }
}

/// One row of a `Fields`. It is two machine words, so that it is passed in registers.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    fields: &'a Fields<'a>,
    pub index: usize,
}

impl<'a> Row<'a> {
    /// A slice from the row's start through the block's padding, and the row's length including its tag and line feed.
    #[inline(always)]
    pub fn padded_row(self) -> (&'a [u8], usize) {
        self.fields.block.rows.padded(self.index)
    }

    /// The block's rows, and the spans of this row and those after it.
    #[inline(always)]
    pub fn remaining_spans(self) -> (&'a ByteStrings, &'a [Span]) {
        let Fields { block, spans, spans_per_row, .. } = self.fields;
        (&block.rows, &spans[self.index * spans_per_row..block.len() * spans_per_row])
    }

    /// The row's text, without tag or line feed.
    #[inline]
    pub fn line(self) -> &'a [u8] {
        let (padded, len) = self.padded_row();
        &padded[self.fields.projection.scan_spec.prefix_len..len - 1]
    }

    /// The byte range of `field` relative to the row's start. The field must be present.
    pub fn range_in_line(self, field: Field) -> std::ops::Range<usize> {
        let (span, start) = (self.span(field), self.fields.block.rows.bounds[self.index]);
        (span.start - start) as usize..(span.end - start) as usize
    }

    /// Appends the row to `out`, omitting `fields`, which must be in column order. Returns `false` and appends nothing
    /// if no field remains.
    #[inline(always)]
    pub fn write_without_fields(self, fields: &[Field], out: &mut Buffer) -> bool {
        let bounds = &self.fields.block.rows.bounds;
        let (mut copy_start, end, out_start) =
            (bounds[self.index] as usize, bounds[self.index + 1] as usize, out.len());
        for span in fields.iter().map(|&field| self.span(field)).take_while(|span| !span.is_missing()) {
            out.extend_padded(&self.fields.data[copy_start..], span.start as usize - copy_start);
            copy_start = span.end as usize + 1;
        }
        if copy_start < end {
            out.extend_padded(&self.fields.data[copy_start..], end - copy_start);
        } else if let Some(last_delimiter) = out[out_start..].last_mut() {
            *last_delimiter = b'\n';
        }
        out.len() > out_start
    }

    #[inline(always)]
    fn span(self, field: Field) -> Span {
        self.fields.spans[self.index * self.fields.spans_per_row + field.slot]
    }

    pub fn has_field(self, field: Field) -> bool {
        !self.span(field).is_missing()
    }

    /// A slice from the raw field's start through the block's padding, and the field's length. `None` if the field is
    /// NULL or missing.
    #[inline(always)]
    pub fn padded_field(self, field: Field) -> Option<(&'a [u8], usize)> {
        let span = self.span(field);
        if span.is_missing() {
            self.record_lenient_value(field);
            return None;
        }
        let (padded, len) = (&self.fields.data[span.start as usize..], (span.end - span.start) as usize);
        (!self.fields.dialect.is_null(&padded[..len])).then_some((padded, len))
    }

    /// Whether the dialect has no quotes or escapes, so that a raw field equals its decoded text.
    #[inline(always)]
    pub fn has_plain_style(self) -> bool {
        self.fields.dialect.style == Style::Plain
    }

    #[inline(always)]
    pub fn decode_text(self, field: Field) -> Option<Cow<'a, [u8]>> {
        self.padded_field(field).map(|(padded, len)| self.fields.dialect.decode_text(&padded[..len]))
    }

    /// Fast path for an integer in canonical format. On `None`, the caller must fall back to `parse_value`.
    #[inline(always)]
    pub fn parse_int_fast(self, field: Field) -> Option<i64> {
        let Span { start, end } = self.span(field);
        let number = value::parse_int_fast(self.fields.data, start as usize, end as usize)?;
        (!self.fields.has_nonstandard_numbers).then_some(number)
    }

    #[inline(always)]
    pub fn parse_value(self, field: Field, ty: Type) -> Result<Value<'a>> {
        let Some((padded, len)) = self.padded_field(field) else { return Ok(Value::Null) };
        let fast_path_result = match ty {
            Type::String => Some(Value::Text(self.fields.dialect.decode_text(&padded[..len]))),
            Type::Double if !self.fields.has_nonstandard_numbers => {
                let Span { start, end } = self.span(field);
                value::parse_double_fast(self.fields.data, start as usize, end as usize).map(Value::Double)
            }
            Type::Decimal(None) => self.parse_int_fast(field).map(|value| Value::Decimal(value.into())),
            _ if ty.is_int() => self.parse_int_fast(field).map(Value::Int),
            _ => None,
        };
        fast_path_result
            .map_or_else(|| self.parse_text(field, ty, &self.fields.dialect.decode_text(&padded[..len])), Ok)
    }

    /// Parses an untyped field as a number: an integer or decimal if it is exactly representable, otherwise a double.
    #[inline(always)]
    pub fn parse_untyped_number(self, field: Field) -> Result<Value<'a>> {
        if let Some(value) = self.parse_int_fast(field) {
            return Ok(Value::Int(value));
        }
        self.decode_text(field).map_or(Ok(Value::Null), |text| self.parse_number_text(field, &text))
    }

    pub fn parse_number_text(self, field: Field, text: &[u8]) -> Result<Value<'static>> {
        match self.normalize_number(field, text).and_then(|text| value::parse_number(&text)) {
            Some(number) => Ok(number),
            None => {
                self.fail_unless_lenient(field, || {
                    self.build_type_mismatch_error(field, text, Type::Double, "a number")
                })?;
                Ok(Value::Null)
            }
        }
    }

    /// Converts `text` from the column's number format to Hive's. `None` if it is invalid or ambiguous in that format.
    pub fn normalize_number<'t>(self, field: Field, text: &'t [u8]) -> Option<Cow<'t, [u8]>> {
        match self.get_representation(field) {
            Representation::DecimalComma => value::normalize_decimal_comma(text),
            Representation::AmbiguousPoint if value::has_ambiguous_decimal_point(text) => None,
            _ => Some(text.into()),
        }
    }

    fn get_representation(self, field: Field) -> Representation {
        self.format().schema.columns.get(field.column).map_or_default(|column| column.representation)
    }

    /// Whether `text` is a number whose point is ambiguous without `--decimal-comma` or `--decimal-point`.
    pub fn is_ambiguous_number(self, field: Field, text: &[u8]) -> bool {
        self.get_representation(field) == Representation::AmbiguousPoint && value::has_ambiguous_decimal_point(text)
    }

    /// Parses `text`, the decoded contents of `field`, as type `ty`.
    #[inline(never)]
    pub fn parse_text(self, field: Field, ty: Type, text: &[u8]) -> Result<Value<'static>> {
        let normalized = if ty.is_number() { self.normalize_number(field, text) } else { Some(text.into()) };
        let parsed = normalized.and_then(|text| value::parse(ty, &text).map(|value| value.to_static()));
        if let Some(value) = parsed {
            return Ok(value);
        }
        if !self.format().lenient
            && let Some(value) = value::parse_alternate_format(ty, text)
        {
            return Ok(value);
        }
        self.fail_unless_lenient(field, || self.build_type_mismatch_error(field, text, ty, &ty.format_with_article()))?;
        Ok(value::parse_lenient(ty, text))
    }

    /// Returns the error from `build_error`, prefixed with the column label of `field`. Under `--lenient`, records the
    /// value and returns `Ok` instead.
    #[cold]
    pub fn fail_unless_lenient(self, field: Field, build_error: impl FnOnce() -> Error) -> Result<()> {
        if !self.format().lenient {
            return Err(build_error().context(self.format().schema.format_label(field.column)));
        }
        self.record_lenient_value(field);
        Ok(())
    }

    /// Returns `error` for a computed value. Under `--lenient`, records the value and returns NULL instead.
    #[cold]
    pub fn null_if_lenient(self, error: Error) -> Result<Value<'static>> {
        if !self.format().lenient {
            let is_constant = self.format().schema.columns.is_empty()
                && self.fields.spans_per_row == 0
                && self.fields.block.source_location.is_none();
            return Err(if error.has_hint_for(Flag::Lenient) || is_constant {
                error
            } else {
                error.hint(MessagePart::with_flag("", Flag::Lenient, " makes it NULL"))
            });
        }
        self.record_lenient_value(Field { column: usize::MAX, slot: 0 });
        Ok(Value::Null)
    }

    pub fn format(self) -> &'a Format {
        &self.fields.projection.format
    }

    #[cold]
    fn record_lenient_value(self, field: Field) {
        self.fields.lenient_values.borrow_mut().push((self.index, field.column));
    }

    #[cold]
    fn build_type_mismatch_error(self, field: Field, text: &[u8], ty: Type, expected: &str) -> Error {
        if ty.is_number() && self.is_ambiguous_number(field, text) {
            return failure!(
                "the point in {} may separate thousands, as in other files with semicolons",
                quote_value(text)
            )
            .hint("add --decimal-comma if it does, or --decimal-point if not");
        }
        let is_single_field_row =
            self.fields.block.typed.is_none() && !self.line().contains(&self.fields.dialect.delimiter);
        let is_decimal_comma = value::parse(Type::Double, &bstr::ByteSlice::replacen(text, ",", ".", 1)).is_some();
        let has_letters = text.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
        let error = failure!("{} is not {expected}", quote_value(text));
        if is_single_field_row
            && !is_decimal_comma
            && let Some(hint) = suggest_delimiter(text)
        {
            error.hint(hint)
        } else if is_single_field_row && ty.is_number() && starts_with_number_and_word(text) {
            error.hint(MessagePart::with_flag("if fields are separated by spaces, add ", Flag::Delimiter, " blanks"))
        } else if ty.is_number() && self.normalize_number(field, text).is_none() {
            error.hint("with --decimal-comma, a point only separates thousands")
        } else if let Some(hint) = value::suggest_parse_hint(ty, text) {
            error.hint(hint)
        } else if has_letters && self.fields.block.may_be_header(self.index) {
            error.hint(HEADER_HINT)
        } else {
            error
        }
    }
}

/// Whether `text` is like a line of `uniq -c` or `wc`.
fn starts_with_number_and_word(text: &[u8]) -> bool {
    let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.next().and_then(value::parse_number).is_some() && words.next().is_some()
}
