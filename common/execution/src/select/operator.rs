//! Filters the rows of a batch, and evaluates the select list for the rows that remain.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::scan::Span;
use hpipe_core::row::{
    Batch, Block, ColumnOrigins, Field, Format, INTERNAL_ESCAPE_BYTE, Operator, OperatorContext, Projection, Stream,
    Style, rejects,
};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::Type;
use hpipe_expr::{Chunk, EvalResult, Evaluator, OutputRows, ParseMode, TextColumn, rewrite_rows};
use hpipe_storage::input::enforce_field_count;

use super::bind::{Output, Select};
use crate::columns::{COMPUTED_SOURCE, rewrite_columns};

impl Select {
    pub fn apply(self: Arc<Self>, mut rows: Stream, resources: &Resources) -> Stream {
        if self.is_identity() {
            return rows;
        }
        let input_format = self.projection.format.clone();
        if self.query.has_fixed_column_count && !input_format.schema.is_exact && !input_format.schema.columns.is_empty()
        {
            rows = rows.map(move |batch| {
                enforce_field_count(
                    batch,
                    &input_format.dialect,
                    input_format.schema.columns.len(),
                    input_format.lenient,
                    false,
                )
            });
        }
        let is_field = |output: &Output| matches!(output, Output::Field(_) | Output::AdjacentFields(..));
        let has_duplicate_columns = self.format.schema.columns.len() > self.projection.column_count();
        let has_generator = self.has_generator();
        let may_widen = match (&self.outputs, self.writes_typed_blocks) {
            (Some(_), true) => self.computes_text() || has_generator,
            (Some(outputs), false) => self.reads_typed_blocks || has_duplicate_columns || !outputs.iter().all(is_field),
            (None, writes_typed_blocks) => self.reads_typed_blocks && !writes_typed_blocks,
        };

        if self.projection.needs_row_ordinals && rejects::is_enabled() {
            // A row that is removed after the rows are numbered would shift the ordinals of only its own block.
            let projection = self.projection.clone();
            rows = rows.map(move |batch| projection.locate_fields(&mut batch.block, &mut batch.spans));
        }
        let rows = if self.projection.needs_row_ordinals { rows.with_row_offsets() } else { rows };
        let rows = rows.apply(SelectOperator {
            column_origins: self.list_column_origins(),
            select: self,
            max_batch_bytes: resources.max_batch_bytes(),
        });
        let rows = if may_widen { rows.mark_expanding(resources) } else { rows };
        rows.map(move |batch| {
            batch.block.reject_trailing_carriage_return();
            if has_generator {
                batch.block.disable_rejects();
            }
        })
    }

    pub(super) fn has_generator(&self) -> bool {
        self.outputs.iter().flatten().any(|output| matches!(output, Output::Generated(_)))
    }

    /// Whether a column that is not a copy of an input column has values of unbounded size.
    fn computes_text(&self) -> bool {
        let is_text = |ty: Option<Type>| ty.is_none_or(|ty| ty.to_physical() == Type::String);
        let mut columns = self.format.schema.columns.iter().zip(self.list_column_origins().to_vec());
        columns.any(|(column, (source, _))| source == COMPUTED_SOURCE && is_text(column.ty))
    }

    /// Runs `project` on the rows of `chunk` that are in the bucket sample, pass the runtime filters and satisfy the
    /// condition.
    fn filter_chunk<R>(&self, chunk: &Chunk, project: impl Fn(&Chunk) -> EvalResult<R>) -> EvalResult<R> {
        let filter_and_project = |chunk: &Chunk| {
            self.runtime_filters.with_matching_rows(chunk, |chunk| match &self.condition {
                Some(condition) => chunk.with_selection(&condition.select_rows(chunk)?, |selected| project(selected)),
                None => project(chunk),
            })
        };
        let Some((hasher, sample)) = &self.sample else { return filter_and_project(chunk) };
        let is_sampled = |index| {
            Ok(hasher
                .compute_bucket(chunk.row(index), sample.bucket_count)
                .map_err(|error| chunk.row_error(index, error))?
                == sample.bucket)
        };
        chunk.with_mask(&(0..chunk.len()).map(is_sampled).collect::<EvalResult<Vec<_>>>()?, |sampled| {
            filter_and_project(sampled)
        })
    }

    fn project_chunk(&self, chunk: &Chunk) -> EvalResult<OutputRows> {
        let dialect = &self.format.dialect;
        let mut columns = Vec::new();
        let mut generated = None;
        let rows =
            chunk.rows.first().zip(chunk.rows.last()).map_or(0..0, |(&first, &last)| first as usize..last as usize + 1);
        let can_copy = self.can_copy_fields(chunk.fields.block, rows);
        for output in self.outputs.as_deref().unwrap_or(&[Output::WholeRow]) {
            match output {
                Output::Generated(generator) => generated = Some((columns.len(), generator.evaluate(chunk)?)),
                Output::Computed(expr) => {
                    columns.push(TextColumn::from_vector(chunk, &*expr.evaluate(chunk)?, dialect)?)
                }
                Output::WholeRow if chunk.fields.block.typed.is_some() => columns.extend(
                    TextColumn::from_stored_columns(chunk, 0..chunk.fields.format().schema.columns.len(), dialect)?,
                ),
                Output::WholeRow => {
                    let bounds = &chunk.fields.block.rows.bounds;
                    columns.push(TextColumn::from_block_spans(
                        chunk
                            .rows
                            .iter()
                            .map(|&row| Span { start: bounds[row as usize], end: bounds[row as usize + 1] - 1 }),
                    ));
                }
                Output::AdjacentFields(fields) if can_copy => {
                    let (get_first_span, get_last_span) =
                        (chunk.fields.span_accessor(fields[0]), chunk.fields.span_accessor(fields[fields.len() - 1]));
                    columns.push(TextColumn::from_block_spans(
                        chunk
                            .rows
                            .iter()
                            .map(|&row| Span { start: get_first_span(row).start, end: get_last_span(row).end }),
                    ));
                }
                Output::AdjacentFields(fields) => {
                    for &field in fields {
                        columns.push(self.format_field(chunk, field, false)?);
                    }
                }
                Output::Field(field) => columns.push(self.format_field(chunk, *field, can_copy)?),
            }
        }
        let Some((column_index, generated_rows)) = generated else {
            return Ok(OutputRows { columns, source_rows: chunk.rows.clone() });
        };
        columns.iter_mut().for_each(|texts| texts.gather(&generated_rows.source_indices));
        let generated_columns = generated_rows.columns.iter().map(|values| {
            TextColumn::from_generated(chunk, values, |index| generated_rows.source_indices[index] as usize, dialect)
        });
        columns.splice(column_index..column_index, generated_columns.collect::<EvalResult<Vec<_>>>()?);
        Ok(OutputRows {
            columns,
            source_rows: generated_rows.source_indices.iter().map(|&index| chunk.rows[index as usize]).collect(),
        })
    }

    /// Whether the non-NULL fields of `rows` can be copied verbatim into the output dialect. The output dialect is
    /// either the input dialect, or the universal dialect that can represent any value.
    fn can_copy_fields(&self, block: &Block, rows: Range<usize>) -> bool {
        let input_dialect = &self.projection.format.dialect;
        let needs_no_escaping = || {
            let text = &block.rows.data[block.rows.bounds[rows.start] as usize..block.rows.bounds[rows.end] as usize];
            let lacks_byte = |byte| memchr::memchr(byte, text).is_none();
            memchr::memchr3(b'"', INTERNAL_ESCAPE_BYTE, b'\r', text).is_none()
                && (input_dialect.delimiter == b'\t' || lacks_byte(b'\t'))
                && ((input_dialect.style != Style::Escaped && input_dialect.is_null(self.format.dialect.null_marker()))
                    || lacks_byte(b'\\'))
        };
        block.typed.is_none() && (*input_dialect == self.format.dialect || needs_no_escaping())
    }

    /// Whether the query retains every row and column, and changes only column names or the dialect.
    fn is_rename_only(&self) -> bool {
        let input_schema = &self.projection.format.schema;
        let is_every_column = |fields: &[Field]| input_schema.is_exact && fields.len() == input_schema.columns.len();
        !self.is_filter()
            && self.sample.is_none()
            && matches!(self.outputs.as_deref(), Some([Output::AdjacentFields(fields)]) if is_every_column(fields))
    }

    fn format_field(&self, chunk: &Chunk, field: Field, can_copy: bool) -> EvalResult<TextColumn> {
        let dialect = &self.format.dialect;
        let get_span = chunk.fields.span_accessor(field);
        let spans = || chunk.rows.iter().map(|&row| get_span(row));
        let is_unchanged = |Span { start, end }| {
            let text = chunk.fields.data.get(start as usize..end as usize);
            text.is_some_and(|text| !chunk.fields.dialect.is_null(text) || text == dialect.null_marker())
        };
        match chunk.fields.block.typed {
            Some(_) => TextColumn::from_vector(chunk, &chunk.read_stored_column(field.column)?, dialect),
            None if !can_copy => {
                TextColumn::from_vector(chunk, &*chunk.read_column(field, ParseMode::As(Type::String))?, dialect)
            }
            None if spans().all(is_unchanged) => Ok(TextColumn::from_block_spans(spans())),
            None => TextColumn::from_writer(chunk, |index, out| {
                match chunk.row(index).padded_field(field) {
                    Some((padded, len)) => out.extend_padded(padded, len),
                    None => out.extend(dialect.null_marker()),
                }
                Ok(())
            }),
        }
    }
}

struct SelectOperator {
    select: Arc<Select>,
    column_origins: ColumnOrigins,
    max_batch_bytes: usize,
}

impl Operator for SelectOperator {
    type Local = Evaluator;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, evaluator: &mut Evaluator, context: &mut OperatorContext<()>) -> Result<()> {
        let Self { select, column_origins, max_batch_bytes } = self;
        if select.writes_typed_blocks && (batch.block.typed.is_some() || select.can_parse_output_fields()) {
            return rewrite_columns(
                (evaluator, &select.projection),
                (batch, context),
                (Some(column_origins), *max_batch_bytes),
                |chunk| select.filter_chunk(chunk, |selected| select.project_columns(selected)),
            );
        }
        if !(select.is_rename_only() && select.can_copy_fields(&batch.block, 0..batch.block.len())) {
            rewrite_rows(
                (evaluator, &select.projection),
                (batch, context),
                (select.format.dialect.delimiter, *max_batch_bytes),
                |chunk| select.filter_chunk(chunk, |selected| select.project_chunk(selected)),
            )?;
        }
        Ok(())
    }
}

/// Removes `columns` from every row, such as keys that were computed for a sort.
pub fn drop_columns(rows: Stream, format: &Format, columns: Range<usize>) -> Stream {
    if columns.is_empty() {
        return rows;
    }
    let mut projection = Projection::new(format);
    let fields: Vec<Field> = columns.map(|column| projection.add_column(column)).collect();
    rows.map(move |batch| {
        let Batch { block, spans, scratch_rows: out, .. } = &mut *batch;
        out.clear();
        projection.for_each_row(block, spans, |row| {
            row.write_without_fields(&fields, &mut out.data);
            out.finish_item();
            Ok(())
        });
        batch.swap_in_scratch_rows();
    })
}
