//! Converts vectors to text rows. Each column is formatted in a separate loop, and the columns are then interleaved
//! into rows.

use std::borrow::Cow;
use std::ops::Range;

use bumpalo::Bump;
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::scan::Span;
use hpipe_core::row::{Batch, Dialect, Format, Operator, OperatorContext, Projection, Stream};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings, copy_padded};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::{
    MAX_INT_TEXT_BYTES, Value, Vector, VectorData, to_yyyymmdd, write_date_text, write_decimal_fast, write_double_fast,
    write_int_text, write_timestamp_text,
};

use crate::chunk::{Chunk, EvalResult, Evaluator};

/// The maximum size of formatted output. It keeps offsets within the 32 bits of a `Span`.
const MAX_OUTPUT_BYTES: usize = 1 << 30;
const ESTIMATED_FIELD_BYTES: usize = 12;
const NUMBERS_PER_BATCH: usize = 1024;

/// Converts days since the epoch to `yyyymmdd` integers. This is a separate loop so that the compiler vectorizes it.
fn convert_to_yyyymmdd(days: &[i32]) -> Vec<u32> {
    let mut numbers = vec![0; days.len()];
    hpipe_core::row::with_best_instruction_set(
        #[inline(always)]
        || {
            for (number, &day) in numbers.iter_mut().zip(days) {
                *number = to_yyyymmdd(day);
            }
        },
    );
    numbers
}

/// The formatted fields of one column. `spans` point into `buffer`, or into the input block if `buffer` is `None`.
pub struct TextColumn {
    buffer: Option<Buffer>,
    spans: Vec<Span>,
}

fn validate_output_size(byte_count: usize) -> EvalResult<()> {
    if byte_count > MAX_OUTPUT_BYTES {
        Err(failure!("the output rows of --select exceed the limit of 1 GB per batch").into())
    } else {
        Ok(())
    }
}

impl TextColumn {
    pub fn from_block_spans(spans: impl Iterator<Item = Span>) -> Self {
        Self { buffer: None, spans: spans.collect() }
    }

    /// Formats `len` fields with `write`. `get_source_row` maps a field's index to its row in `chunk`, for error
    /// reporting.
    #[inline(always)]
    fn build(
        chunk: &Chunk,
        len: usize,
        get_source_row: impl Fn(usize) -> usize,
        mut write: impl FnMut(usize, &mut Buffer) -> Result<()>,
    ) -> EvalResult<Self> {
        let mut text = Buffer::default();
        let mut spans = vec![Span::default(); len];
        text.spare_capacity(len * ESTIMATED_FIELD_BYTES);
        for (index, span) in spans.iter_mut().enumerate() {
            span.start = text.len() as u32;
            write(index, &mut text).map_err(|error| chunk.row_error(get_source_row(index), error))?;
            span.end = text.len() as u32;
        }
        validate_output_size(text.len())?;
        Ok(Self { buffer: Some(text), spans })
    }

    /// Formats `numbers` in a tight loop. Returns `None` if `write` does for any number, or if the text exceeds
    /// `MAX_OUTPUT_BYTES`.
    #[inline(never)]
    fn format_numbers<T: Copy>(numbers: &[T], write: impl Fn(T, &mut [u8]) -> Option<usize>) -> Option<Self> {
        let mut text = Buffer::default();
        let mut spans = vec![Span::default(); numbers.len()];
        let mut end = 0;
        for (spans, numbers) in spans.chunks_mut(NUMBERS_PER_BATCH).zip(numbers.chunks(NUMBERS_PER_BATCH)) {
            let start = end;
            let spare_capacity = text.spare_capacity(numbers.len() * MAX_INT_TEXT_BYTES);
            for (span, &number) in spans.iter_mut().zip(numbers) {
                let len = write(number, &mut spare_capacity[end - start..])?;
                (*span, end) = (Span { start: end as u32, end: (end + len) as u32 }, end + len);
            }
            text.advance(end - start);
        }
        (end <= MAX_OUTPUT_BYTES).then_some(Self { buffer: Some(text), spans })
    }

    #[inline(always)]
    pub fn from_writer(chunk: &Chunk, write: impl FnMut(usize, &mut Buffer) -> Result<()>) -> EvalResult<Self> {
        Self::build(chunk, chunk.len(), |index| index, write)
    }

    pub fn from_vector(chunk: &Chunk, values: &Vector, dialect: &Dialect) -> EvalResult<Self> {
        Self::from_generated(chunk, values, |index| index, dialect)
    }

    /// Formats the output of a table-generating function. `get_source_row` maps an index in `values` to its row in
    /// `chunk`.
    pub fn from_generated(
        chunk: &Chunk,
        values: &Vector,
        get_source_row: impl Fn(usize) -> usize,
        dialect: &Dialect,
    ) -> EvalResult<Self> {
        if dialect.writes_numbers_verbatim()
            && let Some(mut column) = Self::try_format_fast(values)
        {
            column.set_nulls(&values.nulls, dialect.null_marker());
            return Ok(column);
        }
        let len = values.len();
        match &values.data {
            VectorData::Text(texts) if values.nulls.is_empty() => {
                Self::build(chunk, len, get_source_row, |index, out| dialect.write_text(texts[index], out))
            }
            VectorData::Nested(nested) => {
                let mut json = Buffer::default();
                Self::build(chunk, len, get_source_row, |index, out| {
                    if values.is_null(index) {
                        return dialect.write_value(&Value::Null, out);
                    }
                    json.clear();
                    values.write_json(index, nested.ty, &mut json);
                    dialect.write_text(&json, out)
                })
            }
            _ => Self::build(chunk, len, get_source_row, |index, out| dialect.write_value(&values.get(index), out)),
        }
    }

    /// The fast path for numbers, dates and timestamps. A NULL gets a placeholder field, which `set_nulls` replaces.
    fn try_format_fast(values: &Vector) -> Option<Self> {
        fn zero_nulls<'v, T: Copy + Default>(elements: &'v [T], nulls: &[bool]) -> Cow<'v, [T]> {
            let zero_if_null = |(&element, &is_null)| if is_null { T::default() } else { element };
            if nulls.is_empty() { elements.into() } else { elements.iter().zip(nulls).map(zero_if_null).collect() }
        }
        let nulls = &values.nulls;
        match &values.data {
            VectorData::Int(elements) => {
                Self::format_numbers(elements, |number, spare_capacity| Some(write_int_text(number, spare_capacity)))
            }
            VectorData::Decimal64(elements) => Self::format_numbers(&zero_nulls(elements, nulls), write_decimal_fast),
            VectorData::Double(elements) => Self::format_numbers(&zero_nulls(elements, nulls), write_double_fast),
            VectorData::Date(elements) => {
                Self::format_numbers(&convert_to_yyyymmdd(&zero_nulls(elements, nulls)), |number, spare_capacity| {
                    Some(write_date_text(number, spare_capacity))
                })
            }
            VectorData::Timestamp(elements) => {
                Self::format_numbers(&zero_nulls(elements, nulls), |time, spare_capacity| {
                    (time.nanos == 0).then(|| write_timestamp_text(time, spare_capacity))
                })
            }
            _ => None,
        }
    }

    /// Casts `values` to strings in `arena`. Returns `None` unless all take the fast path.
    pub(crate) fn try_cast_to_strings<'a>(values: &Vector, arena: &'a Bump) -> Option<Vector<'a>> {
        let Self { buffer, spans } = Self::try_format_fast(values)?;
        let text: &[u8] = arena.alloc_slice_copy(&buffer?);
        let texts = spans.iter().map(|span| &text[span.start as usize..span.end as usize]).collect();
        Some(Vector::new::<&[u8]>(texts, values.nulls.clone()))
    }

    fn set_nulls(&mut self, nulls: &[bool], null_marker: &[u8]) {
        let text = self.buffer.get_or_insert_default();
        let null_span = Span { start: text.len() as u32, end: (text.len() + null_marker.len()) as u32 };
        text.extend(null_marker);
        self.spans.iter_mut().zip(nulls).for_each(|(span, &is_null)| *span = if is_null { null_span } else { *span });
    }

    /// Formats `columns` of a typed (columnar) block.
    pub fn from_stored_columns(
        chunk: &Chunk,
        columns: impl Iterator<Item = usize>,
        dialect: &Dialect,
    ) -> EvalResult<Vec<Self>> {
        columns.map(|column| Self::from_vector(chunk, &chunk.read_stored_column(column)?, dialect)).collect()
    }

    /// Replaces the fields with those at `indices`, which may repeat.
    pub fn gather(&mut self, indices: &[u32]) {
        self.spans = indices.iter().map(|&index| self.spans[index as usize]).collect();
    }
}

/// The output rows that one chunk produced.
pub struct OutputRows {
    pub columns: Vec<TextColumn>,
    /// For each output row, the index of its source row in the block.
    pub source_rows: Vec<u32>,
}

/// Replaces the rows of `batch` with those that `transform` produces from its chunks, and emits them in output batches
/// of about `max_batch_bytes`.
pub fn rewrite_rows(
    (evaluator, projection): (&mut Evaluator, &Projection),
    (batch, context): (&mut Batch, &mut OperatorContext<impl Sized>),
    (delimiter, max_batch_bytes): (u8, usize),
    mut transform: impl FnMut(&Chunk) -> EvalResult<OutputRows>,
) -> Result<()> {
    let Batch { block, spans, scratch_rows: out, selection, .. } = &mut *batch;
    selection.clear();
    out.clear();
    projection.locate_fields(block, spans);
    evaluator.for_each_chunk(projection, block, spans, max_batch_bytes / 3, |chunk| {
        let OutputRows { columns, source_rows } = transform(chunk)?;
        let columns: Vec<(&[u8], &[Span])> = columns
            .iter()
            .map(|TextColumn { buffer, spans }| (buffer.as_ref().map_or(chunk.fields.data, Buffer::padded), &spans[..]))
            .collect();
        let total_bytes = compute_text_len(&columns, 0..source_rows.len());
        let rows_per_batch = (source_rows.len() * max_batch_bytes / total_bytes.max(1)).max(1);
        for rows in (0..source_rows.len())
            .step_by(rows_per_batch)
            .map(|start| start..source_rows.len().min(start + rows_per_batch))
        {
            if out.data.len() >= max_batch_bytes {
                context.emit(
                    out,
                    chunk.fields.block.source_location.as_ref().map(|location| location.select_rows(selection)),
                )?;
                selection.clear();
            }
            let byte_count =
                if rows.len() == source_rows.len() { total_bytes } else { compute_text_len(&columns, rows.clone()) };
            validate_output_size(byte_count)?;
            selection.extend(&source_rows[rows.clone()]);
            interleave_columns(&columns, rows, byte_count, delimiter, out);
        }
        Ok(total_bytes)
    })?;
    block.source_location = block.source_location.take().map(|location| location.select_rows(selection));
    batch.swap_in_scratch_rows();
    Ok(())
}

/// Prints the typed blocks of `rows` as text rows of `format`. Text blocks are unchanged.
pub fn convert_to_text(rows: Stream, format: &Format, resources: &Resources) -> Stream {
    rows.apply(TextConverter { projection: Projection::new(format), max_batch_bytes: resources.max_batch_bytes() })
}

struct TextConverter {
    projection: Projection,
    max_batch_bytes: usize,
}

impl Operator for TextConverter {
    type Local = Evaluator;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, evaluator: &mut Evaluator, context: &mut OperatorContext<()>) -> Result<()> {
        if batch.block.typed.is_none() {
            return Ok(());
        }
        let Format { schema, dialect, .. } = &*self.projection.format;
        rewrite_rows(
            (evaluator, &self.projection),
            (batch, context),
            (dialect.delimiter, self.max_batch_bytes),
            |chunk| {
                Ok(OutputRows {
                    columns: TextColumn::from_stored_columns(chunk, 0..schema.columns.len(), dialect)?,
                    source_rows: chunk.rows.clone(),
                })
            },
        )
    }
}

/// Returns the size of `rows` in bytes, including delimiters and line terminators.
fn compute_text_len(columns: &[(&[u8], &[Span])], rows: Range<usize>) -> usize {
    columns
        .iter()
        .map(|(_, spans)| spans[rows.clone()].iter().map(|span| (span.end - span.start) as usize + 1).sum::<usize>())
        .sum()
}

#[inline(never)]
fn interleave_columns(
    columns: &[(&[u8], &[Span])],
    rows: Range<usize>,
    byte_count: usize,
    delimiter: u8,
    out: &mut ByteStrings,
) {
    out.fill(byte_count, rows, |index, spare_capacity| {
        let mut len = 0;
        for (data, spans) in columns {
            let Span { start, end } = spans[index];
            len += copy_padded(&mut spare_capacity[len..], &data[start as usize..], (end - start) as usize);
            spare_capacity[len] = delimiter;
            len += 1;
        }
        spare_capacity[len - 1] = b'\n';
        Some(len)
    });
}
