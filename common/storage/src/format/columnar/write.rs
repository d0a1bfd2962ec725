//! Passes rows to the encoders of a columnar file.
//!
//! Workers convert their batches to arrays in parallel, and then visit the encoders in input order. Each encoder
//! handles a range of columns. An encoder receives the rows in slices whose boundaries depend only on the logical
//! size of the rows, so the bytes of the file do not depend on batch boundaries.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Mutex;

use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Fields};
use hpipe_core::error::{Error, Result};
use hpipe_core::row::{BadValue, Batch, Field, Format, Projection, Relation, Schema};
use hpipe_core::runtime::parallel::{self, PerWorker, TaskContext};
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::runtime::sequencer::Sequencer;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::{lock, unwrap_mutex};
use hpipe_core::value::SessionZone;
use hpipe_expr::{EvalResult, Evaluator, ParseMode};

use super::arrays::{ArrayContext, build_array, build_arrow_field, validate_nulls};
use super::row_groups::convert_library_error;
use crate::format::{ByteSink, ROW_GROUP_SIZE};

const SLICE_BYTES: usize = 256 * KB;
/// The logical size of every value, in addition to the length of any text.
const VALUE_BYTES: usize = 6;

pub trait Encoder: Send {
    /// The encoder's output for one row group.
    type Encoded: Send + 'static;

    /// The indices of the top-level columns that this encoder writes.
    fn columns(&self) -> Range<usize>;

    fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()>;

    /// Starts the next row group. The remaining work on this one is in the returned job.
    fn finish_row_group(&mut self) -> Result<EncodingJob<Self::Encoded>>;
}

pub type EncodingJob<T> = Box<dyn FnOnce() -> Result<T> + Send>;

pub fn build_arrow_fields(schema: &Schema, timestamp_type: &DataType) -> Fields {
    let columns = schema.columns.iter().enumerate();
    columns
        .map(|(index, column)| build_arrow_field(&schema.name(index), column.stored_type(), timestamp_type))
        .collect()
}

/// Converts batches to Arrow arrays of `fields`.
pub struct ArrayBuilder<'a> {
    format: &'a Format,
    fields: &'a Fields,
    zone: Option<&'a SessionZone>,
    projection: Projection,
    columns: Vec<Field>,
    evaluators: PerWorker<Evaluator>,
    max_batch_bytes: usize,
}

impl<'a> ArrayBuilder<'a> {
    pub fn new(format: &'a Format, fields: &'a Fields, zone: Option<&'a SessionZone>, resources: &Resources) -> Self {
        let mut projection = Projection::new(format);
        let columns = (0..fields.len()).map(|column| projection.add_column(column)).collect();
        let evaluators = PerWorker::new(resources.thread_count, Evaluator::default);
        Self { format, fields, zone, projection, columns, evaluators, max_batch_bytes: resources.max_batch_bytes() }
    }

    /// Returns the consecutive arrays of each column, and the cumulative logical sizes of the rows.
    pub fn build_arrays(
        &self,
        Batch { block, spans, .. }: &mut Batch,
        task: &TaskContext,
    ) -> Result<(Vec<Vec<ArrayRef>>, Vec<usize>)> {
        let Self { format, fields, zone, projection, columns, evaluators, max_batch_bytes } = self;
        let mut arrays = vec![Vec::new(); fields.len()];
        let mut row_bounds = vec![0];
        projection.locate_fields(block, spans);
        evaluators.lock_for(task).for_each_chunk(projection, block, spans, *max_batch_bytes, |chunk| {
            let mut row_sizes = vec![VALUE_BYTES * columns.len(); chunk.len()];
            let build_column = |&field: &Field| {
                let ty = format.schema.columns[field.column].stored_type();
                let values =
                    chunk.read_column(field, ParseMode::As(if ty.is_nested() { ty } else { ty.to_physical() }))?;
                values.add_variable_sizes(VALUE_BYTES, &mut row_sizes);
                let result =
                    build_array(&values, ty, &fields[field.column], ArrayContext { arena: chunk.arena, zone: *zone })
                        .and_then(|array| validate_nulls(array, &fields[field.column], |_| true));
                result.map_err(|BadValue(index, error)| {
                    chunk.row_error(index, error.context(format.schema.format_label(field.column)))
                })
            };
            let chunk_arrays = columns.iter().map(build_column).collect::<EvalResult<Vec<_>>>()?;
            for (column_arrays, array) in arrays.iter_mut().zip(chunk_arrays) {
                column_arrays.push(array);
            }
            let chunk_start = row_bounds[row_bounds.len() - 1];
            let mut end = chunk_start;
            row_bounds.extend(row_sizes.into_iter().map(|size| {
                end += size;
                end
            }));
            Ok(end - chunk_start)
        })?;
        STATS.rows_out.add(row_bounds.len() - 1);
        Ok((arrays, row_bounds))
    }
}

/// A run of rows that is passed to the encoders in one call.
#[derive(Clone, Copy)]
struct Slice {
    row_count: usize,
    ends_row_group: bool,
}

/// Splits the input into slices and row groups. The counters cover the current, incomplete slice and row group.
#[derive(Default)]
struct Slicer {
    row_count: usize,
    slice_bytes: usize,
    row_group_bytes: usize,
}

impl Slicer {
    /// Adds the rows whose cumulative sizes are `row_bounds`, and returns the slices that they complete. If `is_last` is set,
    /// also ends the final slice and row group.
    fn split_rows(&mut self, mut row_bounds: &[usize], is_last: bool) -> Vec<Slice> {
        let mut slices = Vec::new();
        loop {
            let rows_to_fill =
                row_bounds.partition_point(|&end| self.slice_bytes + (end - row_bounds[0]) < SLICE_BYTES);
            let row_count = rows_to_fill.min(row_bounds.len() - 1);
            self.row_count += row_count;
            self.slice_bytes += row_bounds[row_count] - row_bounds[0];
            row_bounds = &row_bounds[row_count..];
            let is_full = self.slice_bytes >= SLICE_BYTES;
            if is_full || (is_last && self.slice_bytes + self.row_group_bytes > 0) {
                self.row_group_bytes += std::mem::take(&mut self.slice_bytes);
                let ends_row_group = !is_full || self.row_group_bytes >= ROW_GROUP_SIZE;
                if ends_row_group {
                    self.row_group_bytes = 0;
                }
                slices.push(Slice { row_count: std::mem::take(&mut self.row_count), ends_row_group });
            }
            if !is_full {
                return slices;
            }
        }
    }
}

/// Removes the first `row_count` rows from a column's `arrays` and returns them as one array.
fn take_rows(arrays: &mut Vec<ArrayRef>, mut row_count: usize) -> Result<ArrayRef> {
    let mut slices = Vec::new();
    arrays.retain_mut(|array| {
        let len = array.len().min(row_count);
        if len > 0 {
            slices.push(array.slice(0, len));
        }
        *array = array.slice(len, array.len() - len);
        row_count -= len;
        !array.is_empty()
    });
    arrow_select::concat::concat(&slices.iter().map(|array| &**array).collect::<Vec<_>>())
        .map_err(convert_library_error)
}

/// Encodes all rows. For each row group, `append_row_group` is called with the outputs of all `encoders`.
pub fn encode_rows<E: Encoder>(
    Relation { format, rows }: Relation,
    (fields, zone): (&Fields, Option<&SessionZone>),
    encoders: &mut [E],
    append_row_group: impl FnMut(Vec<E::Encoded>) -> Result<()> + Send,
    resources: &Resources,
) -> Result<()> {
    let array_builder = ArrayBuilder::new(&format, fields, zone, resources);
    let sequencers: Vec<_> = encoders
        .iter_mut()
        .map(|encoder| Sequencer::new((vec![Vec::new(); encoder.columns().len()], encoder)))
        .collect();
    let append_row_group = Sequencer::new(append_row_group);
    // If every worker can hold a row group, its jobs run outside the ordered sections, while others fill the next ones.
    let deferred_bytes = resources.thread_count * 2 * ROW_GROUP_SIZE;
    let reservation = resources.pool.reserve_spillable();
    let defers_jobs = deferred_bytes <= reservation.capacity() / 2;
    let _reservation = reservation.into_fixed(if defers_jobs { deferred_bytes } else { 0 });

    rows.for_each(resources, Slicer::default(), |batch, context| {
        let (mut arrays, row_bounds) = array_builder.build_arrays(batch, context.task)?;
        let slices = context.in_order(|slicer| Ok(slicer.split_rows(&row_bounds, batch.is_last)))?;
        let mut row_groups: Vec<Vec<EncodingJob<E::Encoded>>> =
            slices.iter().filter(|slice| slice.ends_row_group).map(|_| Vec::new()).collect();
        for sequencer in &sequencers {
            sequencer.run_in_order(context.task, |(buffered_arrays, encoder)| {
                for (buffered, new_arrays) in buffered_arrays.iter_mut().zip(&mut arrays[encoder.columns()]) {
                    buffered.append(new_arrays);
                }
                let mut row_groups = row_groups.iter_mut();
                for slice in &slices {
                    if slice.row_count > 0 {
                        encoder.write(
                            buffered_arrays
                                .iter_mut()
                                .map(|arrays| take_rows(arrays, slice.row_count))
                                .collect::<Result<_>>()?,
                        )?;
                    }
                    if slice.ends_row_group
                        && let Some(jobs) = row_groups.next()
                    {
                        let mut job = encoder.finish_row_group()?;
                        if !defers_jobs {
                            let encoded = job()?;
                            job = Box::new(|| Ok(encoded));
                        }
                        jobs.push(job);
                    }
                }
                Ok(())
            })?;
        }
        if row_groups.is_empty() {
            append_row_group.skip(context.task);
            return Ok(());
        }
        // The other workers have nothing left to do during the last batch.
        let thread_count = if batch.is_last && defers_jobs { resources.thread_count } else { 1 };
        let run_jobs = |jobs| parallel::map(thread_count, jobs, |job: EncodingJob<E::Encoded>| job());
        let encoded_groups = row_groups.into_iter().map(run_jobs).collect::<Result<Vec<_>>>()?;
        append_row_group.run_in_order(context.task, |append| encoded_groups.into_iter().try_for_each(append))
    })
}

/// Adapts a `ByteSink` to `io::Write`. The Parquet and ORC writers wrap I/O errors in their own messages, so the sink's
/// original error is stored here.
pub struct SinkWriter<'a> {
    sink: ByteSink<'a>,
    sink_error: Mutex<Option<Error>>,
}

impl<'a> SinkWriter<'a> {
    pub fn new(sink: ByteSink<'a>) -> Self {
        Self { sink, sink_error: Mutex::default() }
    }

    pub fn into_result(self) -> Result<()> {
        unwrap_mutex(self.sink_error).map_or(Ok(()), Err)
    }
}

impl Write for &SinkWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match (self.sink)(bytes) {
            Ok(()) => Ok(bytes.len()),
            Err(error) => Err(io::Error::other(lock(&self.sink_error).insert(error).clone())),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
