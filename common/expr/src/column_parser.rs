//! The fast path that parses a column's fields into a vector. It skips fields that are not in the common format.

use std::borrow::Cow;

use hpipe_core::error::Result;
use hpipe_core::row::scan::Span;
use hpipe_core::row::{Field, Fields, Row};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{
    Decimal64, Element, Type, Value, Vector, VectorData, decimal_to_double_fast, is_ambiguous_date, parse,
    parse_alternate_format, parse_date, parse_double_fast, parse_int_fast, parse_number, parse_timestamp_field,
};

use crate::call::Kernel;
use crate::chunk::Chunk;
use crate::eval::BoundExpr;
use crate::number_parser::{self, WORD_LEN};

/// Field lengths and quoting are estimated from every `SAMPLE_STEP`th row. A field that is longer than estimated, or
/// unexpectedly quoted, may take the slow path.
const SAMPLE_STEP: usize = 16;

/// Selects the type that a field's text is parsed as.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ParseMode {
    As(Type),
    /// For an untyped column that is combined with a number: an exact number if possible, otherwise a double.
    Number,
    /// An untyped column used for ordering: a number, a date or a timestamp if possible, otherwise text.
    Inferred,
}

impl ParseMode {
    pub fn ty(self) -> Type {
        if let Self::As(ty) = self { ty } else { Type::UNBOUNDED_DECIMAL }
    }
}

pub fn parse_inferred<'a>(row: Row, field: Field, text: Cow<'a, [u8]>) -> Result<Value<'a>> {
    let lenient = row.format().lenient;
    if let Some(number) = row.normalize_number(field, &text).and_then(|text| parse_number(&text)) {
        return Ok(number);
    }
    let parse_time = |ty| match parse(ty, &text) {
        Some(time) => Some(time.to_static()),
        None if lenient => None,
        None => parse_alternate_format(ty, &text),
    };
    match [Type::Date, Type::Timestamp].into_iter().find_map(parse_time) {
        Some(time) => Ok(time),
        None if lenient || row.is_ambiguous_number(field, &text) => row.parse_number_text(field, &text),
        None if is_ambiguous_date(&text) => row.parse_text(field, Type::Date, &text),
        None => Ok(Value::Text(text)),
    }
}

/// Parses computed untyped text as `ParseMode::Inferred` parses a column: a number, a date or a timestamp if possible,
/// otherwise text.
pub fn bind_inferred_type(text: BoundExpr) -> BoundExpr {
    let kernel: Kernel = Box::new(|call| {
        call.compute_vector(Type::UNBOUNDED_DECIMAL, |index| {
            let value = call.arguments[0].get(index);
            let Value::Text(text) = &value else { return Ok(value) };
            let parse_time =
                |ty| parse(ty, text).map(|time| time.to_static()).or_else(|| parse_alternate_format(ty, text));
            let parsed = parse_number(text).or_else(|| [Type::Date, Type::Timestamp].into_iter().find_map(parse_time));
            Ok(parsed.unwrap_or(value))
        })
    });
    BoundExpr::Call(kernel, vec![text])
}

/// The result of the fast path.
pub struct PartialVector<'a> {
    pub vector: Vector<'a>,
    /// The elements of `vector` that the caller must still set, by the slow path.
    pub unparsed_indices: Vec<usize>,
}

pub fn parse_column_fast<'a>(
    &Chunk { fields, arena, ref rows, .. }: &Chunk<'a, '_>,
    field: Field,
    mode: ParseMode,
) -> PartialVector<'a> {
    let (data, dialect) = (fields.data, fields.dialect);
    let get_span = fields.span_accessor(field);
    let mut column = RawColumn { data, spans: rows.iter().map(move |&row| get_span(row)).collect() };
    let get_non_null = |start: usize, end: usize| data.get(start..end).filter(|text| !dialect.is_null(text));
    let ty = mode.ty();
    let is_quoted = |span: &Span| data.get(span.start as usize) == Some(&b'"');
    if ty != Type::String && column.spans.iter().step_by(SAMPLE_STEP).any(is_quoted) {
        column.spans.iter_mut().for_each(|span| *span = dialect.find_unescaped_span(data, *span).unwrap_or(*span));
    }
    match ty {
        Type::String if !fields.has_quoting() => column.parse_each(get_non_null),
        Type::String => column.parse_each(|start, end| {
            let field = get_non_null(start, end)?;
            Some(match dialect.find_unescaped_span(data, Span { start: start as u32, end: end as u32 }) {
                Some(Span { start, end }) => &data[start as usize..end as usize],
                None => arena.alloc_slice_copy(&dialect.decode_text(field)),
            })
        }),
        _ => column.parse_non_text(ty, fields),
    }
}

/// Parses the decoded `texts` of a typed block as `ty`, which must not be a string. NULLs are left unparsed.
pub fn parse_texts_fast<'a>(texts: &[&[u8]], nulls: &[bool], ty: Type, fields: &Fields) -> PartialVector<'a> {
    // The number parser loads the two words that end at the end of a field.
    let mut data = Buffer::from(&[0; 2 * WORD_LEN][..]);
    let copy_text = |(index, text): (usize, &&[u8])| {
        let start = data.len() as u32;
        if nulls.get(index) != Some(&true) {
            data.extend(text);
        }
        Span { start, end: data.len() as u32 }
    };
    let spans = texts.iter().enumerate().map(copy_text).collect();
    RawColumn { data: data.padded(), spans }.parse_non_text(ty, fields)
}

struct RawColumn<'a> {
    data: &'a [u8],
    spans: Vec<Span>,
}

impl RawColumn<'_> {
    fn parse_non_text<'a>(&self, ty: Type, fields: &Fields) -> PartialVector<'a> {
        let (data, len) = (self.data, self.spans.len());
        let leave_all_unparsed =
            || PartialVector { vector: Vector::with_len(ty, len), unparsed_indices: (0..len).collect() };
        match ty {
            _ if fields.has_nonstandard_numbers => leave_all_unparsed(),
            Type::Date => self.parse_each(|start, end| parse_date(data.get(start..end)?, false)),
            Type::Timestamp => {
                self.parse_each(|start, end| parse_timestamp_field(data.get(start..end)?, fields.format().lenient))
            }
            Type::Double if self.estimate_max_len() > 2 * WORD_LEN => {
                self.parse_each(|start, end| parse_double_fast(data, start, end))
            }
            Type::Double => self.parse_numbers(|Decimal64 { unscaled, scale }| decimal_to_double_fast(unscaled, scale)),
            _ if ty.is_int() && self.estimate_max_len() > 2 * WORD_LEN => {
                self.parse_each(|start, end| parse_int_fast(data, start, end))
            }
            _ if ty.is_int() => self.parse_numbers(|Decimal64 { unscaled, scale }| (scale == 0).then_some(unscaled)),
            Type::Decimal(Some((precision, scale))) => self.parse_numbers(|number| number.rescale(precision, scale)),
            Type::Decimal(None) => match self.parse_numbers(Some) {
                PartialVector { vector: Vector { data: VectorData::Decimal64(decimals), nulls }, unparsed_indices }
                    if decimals.iter().all(|decimal| decimal.scale == 0) =>
                {
                    PartialVector {
                        vector: Vector::new(decimals.iter().map(|decimal| decimal.unscaled).collect(), nulls),
                        unparsed_indices,
                    }
                }
                partial => partial,
            },
            _ => leave_all_unparsed(),
        }
    }

    fn estimate_max_len(&self) -> usize {
        self.spans.iter().step_by(SAMPLE_STEP).map(|span| span.end.saturating_sub(span.start)).max().unwrap_or(0)
            as usize
    }

    #[inline(never)]
    fn parse_each<'a, T: Element<'a>>(&self, parse_field: impl Fn(usize, usize) -> Option<T>) -> PartialVector<'a> {
        collect_partial(self.spans.iter().map(|span| parse_field(span.start as usize, span.end as usize)))
    }

    #[inline(never)]
    fn parse_numbers<'a, T: Element<'a>>(&self, convert: impl Fn(Decimal64) -> Option<T>) -> PartialVector<'a> {
        let parsed =
            if self.estimate_max_len() < WORD_LEN { number_parser::parse::<1> } else { number_parser::parse::<2> }(
                self.data,
                &self.spans,
            );
        collect_partial(parsed.iter().map(|number| number.and_then(&convert)))
    }
}

#[inline(always)]
fn collect_partial<'a, T: Element<'a>>(values: impl Iterator<Item = Option<T>>) -> PartialVector<'a> {
    let mut unparsed_indices = Vec::new();
    let mut mark_unparsed = |index| {
        unparsed_indices.push(index);
        T::default()
    };
    let elements = values.enumerate().map(|(index, value)| value.unwrap_or_else(|| mark_unparsed(index))).collect();
    PartialVector { vector: Vector::new(elements, Vec::new()), unparsed_indices }
}
