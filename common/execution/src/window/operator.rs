//! Splits sorted batches into partitions, and appends each window call's result to every row.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{KeyEncoder, RowOrdering};
use hpipe_core::row::{Batch, Operator, OperatorContext, Stream};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::Value;
use hpipe_expr::Evaluator;

use super::bind::{PositionalFunction, WindowCall, WindowFunction, Windows};
use super::frames::{RowPosition, compute_frame};
use super::pages::{Page, PagedRows};
use super::sliding::SlidingAggregate;
use crate::sort::{ColumnAppender, KeyBoundary, PreviousKey, compute_key_boundaries, limit_sorted_groups};
use crate::spool::{Spool, SpooledRows};

impl Windows {
    /// `order` has the windows' keys, and determines whether the rows are text or records.
    pub fn apply(self: Arc<Self>, sorted_rows: Stream, order: Arc<KeyEncoder>, resources: &Resources) -> Stream {
        if let Some((rank, row_limit)) = self.as_single_rank() {
            return limit_sorted_groups(sorted_rows, order, row_limit, Some(rank));
        }
        sorted_rows
            .apply(WindowOperator {
                order: if order.has_stored_keys { order } else { Arc::new(self.encoder.clone()) },
                windows: self,
                spool: Spool::new(resources),
                max_batch_bytes: resources.max_batch_bytes(),
            })
            .mark_expanding(resources)
    }
}

struct WindowOperator {
    windows: Arc<Windows>,
    /// For text, it also locates the fields that the calls read.
    order: Arc<KeyEncoder>,
    spool: Arc<Spool>,
    max_batch_bytes: usize,
}

/// The spooled rows that one batch contributes to a partition that spans batches.
struct PartitionSegment {
    rows: SpooledRows,
    row_count: usize,
    /// The `KeyBoundary` between the first row and the row before it, which may be in the previous batch.
    first_boundary: u32,
}

/// The last partition of the batches so far, which may continue in the next batch.
#[derive(Default)]
pub struct OpenPartition {
    previous_key: PreviousKey,
    segments: Vec<PartitionSegment>,
}

/// The output buffer, and the state that is needed to compute output rows.
struct OutputState<'a, 's> {
    rows: &'a mut ByteStrings,
    appender: ColumnAppender<'a>,
    context: &'a mut OperatorContext<'s, OpenPartition>,
    /// One state for each window call.
    call_states: Vec<CallState>,
}

struct CallState {
    /// `None` unless the call is an aggregate.
    sliding: Option<SlidingAggregate>,
    /// The frame of the previous row.
    frame: Range<usize>,
}

impl CallState {
    fn new(call: &WindowCall) -> Self {
        let sliding = match &call.function {
            WindowFunction::Aggregate(aggregate, _) => {
                Some(SlidingAggregate::new(aggregate, call.argument_range.clone()))
            }
            WindowFunction::Positional(..) => None,
        };
        Self { sliding, frame: 0..0 }
    }
}

#[derive(Default)]
struct WorkerState {
    evaluator: Evaluator,
    /// Retained between batches to reuse its allocations.
    spare_page: Page,
}

impl Operator for WindowOperator {
    type Local = WorkerState;
    type Ordered = OpenPartition;

    fn process(
        &self,
        batch: &mut Batch,
        WorkerState { evaluator, spare_page }: &mut WorkerState,
        context: &mut OperatorContext<OpenPartition>,
    ) -> Result<()> {
        let windows = &*self.windows;
        let Batch { block, spans, keys, key_boundaries, scratch_rows, is_last, .. } = &mut *batch;
        self.order.encode(block, spans, keys);
        self.compute_boundaries(keys, key_boundaries);
        let (closed_segments, complete_rows) = context.in_order(|OpenPartition { previous_key, segments }| {
            previous_key.fix_first_boundary(keys, key_boundaries, |(key, _)| self.order.find_group_prefix_len(key));
            let is_partition_start = |boundary: &u32| *boundary == KeyBoundary::NEW_GROUP;
            let first_partition_start =
                key_boundaries.iter().position(is_partition_start).unwrap_or(key_boundaries.len());
            let last_partition_start = if *is_last {
                key_boundaries.len()
            } else {
                key_boundaries.iter().rposition(is_partition_start).unwrap_or(key_boundaries.len())
            };
            let spool_rows = |rows: Range<usize>| -> Result<Option<PartitionSegment>> {
                if rows.is_empty() {
                    return Ok(None);
                }
                Ok(Some(PartitionSegment {
                    rows: self.spool.store_range(&block.rows, rows.clone())?,
                    row_count: rows.len(),
                    first_boundary: key_boundaries[rows.start],
                }))
            };
            segments.extend(spool_rows(0..first_partition_start)?);
            let closed_segments = if first_partition_start < key_boundaries.len() || *is_last {
                std::mem::take(segments)
            } else {
                Vec::new()
            };
            segments.extend(spool_rows(last_partition_start..key_boundaries.len())?);
            Ok((closed_segments, first_partition_start..last_partition_start))
        })?;

        scratch_rows.clear();
        let mut out = OutputState {
            rows: scratch_rows,
            appender: ColumnAppender::new(&self.order),
            context,
            call_states: windows.calls.iter().map(CallState::new).collect(),
        };
        let mut load_page = |page_index: usize| self.load_page(&closed_segments[page_index], evaluator);
        let mut rows = PagedRows::new(
            closed_segments.iter().map(|segment| segment.row_count),
            windows.values_per_row(),
            &mut load_page,
        );
        self.write_partition(0..rows.len(), &mut rows, &mut out)?;

        if !complete_rows.is_empty() {
            let mut page = std::mem::take(spare_page);
            std::mem::swap(&mut page.block.rows, &mut block.rows);
            page.boundaries.clone_from(key_boundaries);
            page.evaluate_arguments(windows, &self.order, spans, evaluator)?;
            let mut page = Some(page);
            let mut load_page = |_| Ok(page.take().expect("the only page is loaded once"));
            let mut rows =
                PagedRows::new(std::iter::once(key_boundaries.len()), windows.values_per_row(), &mut load_page);
            let mut start = complete_rows.start;
            for partition in key_boundaries[complete_rows].chunk_by(|_, &next| next != KeyBoundary::NEW_GROUP) {
                self.write_partition(start..start + partition.len(), &mut rows, &mut out)?;
                start += partition.len();
            }
            *spare_page = rows.into_page().unwrap_or_default();
        }
        batch.swap_in_scratch_rows();
        batch.block.source_location = None;
        Ok(())
    }
}

impl WindowOperator {
    fn compute_boundaries(&self, keys: &ByteStrings, boundaries: &mut Vec<u32>) {
        compute_key_boundaries(keys, boundaries, |(key, _)| self.order.find_group_prefix_len(key));
    }

    fn load_page(&self, segment: &PartitionSegment, evaluator: &mut Evaluator) -> Result<Page> {
        let mut page = Page::default();
        let mut spans = Vec::new();
        let mut keys = ByteStrings::default();
        segment.rows.copy_to_block(&mut page.block, &mut Buffer::default())?;
        self.order.encode(&mut page.block, &mut spans, &mut keys);
        self.compute_boundaries(&keys, &mut page.boundaries);
        page.boundaries[0] = segment.first_boundary;
        page.evaluate_arguments(&self.windows, &self.order, &spans, evaluator)?;
        Ok(page)
    }

    fn write_partition(&self, partition: Range<usize>, rows: &mut PagedRows, out: &mut OutputState) -> Result<()> {
        let Windows { calls, order_keys, .. } = &*self.windows;
        let start = partition.start;
        for CallState { sliding, frame } in &mut out.call_states {
            if let Some(sliding) = sliding {
                sliding.reset_to(start);
            }
            *frame = start..start;
        }
        let mut position =
            RowPosition { row: start, peers: start..start, peer_group_index: 0, partition: partition.clone() };
        for row in partition {
            if row == position.peers.end {
                position.peer_group_index += usize::from(row > start);
                position.peers = row..rows.find_peer_group_end(row, position.partition.end)?;
            }
            position.row = row;
            out.appender.start_row(rows.get_row(row)?, &mut out.rows.data);
            for (call, CallState { sliding, frame }) in calls.iter().zip(&mut out.call_states) {
                let value = match (&call.function, sliding) {
                    (WindowFunction::Aggregate(_, frame_spec), Some(sliding)) => {
                        *frame = compute_frame(frame_spec, &position, frame, order_keys.first(), rows)?;
                        sliding.evaluate(frame.clone(), rows)?
                    }
                    (&WindowFunction::Positional(kind, constant, _), _) => {
                        evaluate_positional(kind, constant, &call.argument_range, &position, rows)?
                    }
                    (WindowFunction::Aggregate(..), None) => {
                        unreachable!("CallState::new creates a SlidingAggregate for every aggregate call")
                    }
                };
                out.appender.push_value(value, &mut out.rows.data)?;
            }
            out.appender.finish_row(out.rows);
            if out.rows.data.len() >= self.max_batch_bytes {
                out.context.emit(out.rows, None)?;
            }
        }
        Ok(())
    }
}

/// `constant` is the bucket count of ntile, or the row offset of lag and lead.
#[inline]
fn evaluate_positional<'r>(
    kind: PositionalFunction,
    constant: usize,
    argument_range: &Range<usize>,
    position: &RowPosition,
    rows: &'r mut PagedRows,
) -> Result<Value<'r>> {
    let RowPosition { row, peers, peer_group_index, partition } = position;
    let row_count = partition.len();
    let index_in_partition = row - partition.start;
    let to_one_based = |index: usize| Value::Int(index as i64 + 1);
    Ok(match kind {
        PositionalFunction::RowNumber => to_one_based(index_in_partition),
        PositionalFunction::Rank => to_one_based(peers.start - partition.start),
        PositionalFunction::DenseRank => to_one_based(*peer_group_index),
        PositionalFunction::PercentRank => {
            Value::Double((peers.start - partition.start) as f64 / (row_count - 1).max(1) as f64)
        }
        PositionalFunction::CumeDist => Value::Double((peers.end - partition.start) as f64 / row_count as f64),
        PositionalFunction::Ntile => {
            let bucket_count = constant;
            // The first `row_count % bucket_count` buckets have one extra row.
            let bucket_size = row_count / bucket_count;
            let rows_in_larger_buckets = row_count % bucket_count * (bucket_size + 1);
            to_one_based(if index_in_partition < rows_in_larger_buckets {
                index_in_partition / (bucket_size + 1)
            } else {
                row_count % bucket_count + (index_in_partition - rows_in_larger_buckets) / bucket_size
            })
        }
        PositionalFunction::Lag | PositionalFunction::Lead => {
            let target_row =
                if kind == PositionalFunction::Lag { row.checked_sub(constant) } else { row.checked_add(constant) }
                    .filter(|target_row| partition.contains(target_row));
            rows.get_values(target_row.unwrap_or(*row), argument_range.clone())?
                .get(usize::from(target_row.is_none()))
                .map_or(Value::Null, Value::as_borrowed)
        }
    })
}
