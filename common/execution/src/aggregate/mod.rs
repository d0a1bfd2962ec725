//! GROUP BY.
//!
//! Each worker aggregates into a thread-local hash table, and flushes it as partial records when it is full. The
//! external sorter orders the records by key, spilling if necessary, and adjacent records of one group are then merged.
//! Merging states is exact, so the result does not depend on when a table was flushed.
//!
//! With integer keys and many groups, the workers instead buffer their rows while those fit in memory, and `partitioned.rs`
//! aggregates them.
//!
//! A partial record is a length-prefixed key followed by the serialized states. If any aggregate is DISTINCT, the group
//! key is followed by a varint tag. Tag 0 marks a record with states. Tag `aggregate_index + 1` is followed, still
//! within the key, by one distinct value of that aggregate.

mod accumulator;
mod call;
mod collect;
mod combine;
mod direct_index;
mod distinct;
mod element_log;
mod exact_sum;
mod functions;
mod group_cache;
mod group_table;
mod grouping_sets;
mod interner;
mod key_packing;
mod keys;
mod min_max_first_last;
mod min_max_fixed;
mod min_max_text;
mod moments;
mod partial;
mod partitioned;
mod percentile;
mod plan;
mod record_writer;
mod row_buffer;
mod skip_probe;
mod subtotals;
mod sums;

use self::partial::PartialMode;
use self::partitioned::aggregate_partitions;
use self::row_buffer::can_buffer_rows;
use hpipe_core::key::RecordKeyOrder;
use std::sync::Arc;

pub use accumulator::{Accumulator, SerializedState};
pub use call::Aggregate;
pub use combine::AggregateOutput;
pub use distinct::encode_distinct_value;
pub use functions::{AGGREGATES, find_aggregate, is_aggregate};
pub use plan::{Aggregation, GroupKey, derive_column_name};

use self::combine::FinalAggregate;
use self::grouping_sets::GroupingSetExpansion;
use self::partial::apply_partial_aggregate;
use self::record_writer::TableMemory;
use super::sort::sort_rows;
use hpipe_core::error::Result;
use hpipe_core::row::{RowOrdinals, Stream};
use hpipe_core::runtime::resources::Resources;

/// With more aggregates than this, a partial record can be many times larger than its input row.
const EXPANDING_AGGREGATE_THRESHOLD: usize = 8;

/// Returns one row per group, in key order : the group keys, then the aggregate results. If
/// `is_sorted`, `rows` is already in key order and the sort is skipped.
pub fn aggregate_rows(
    rows: Stream,
    aggregation: Arc<Aggregation>,
    is_sorted: bool,
    output: AggregateOutput,
    resources: &Resources,
) -> Result<Stream> {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let mode = match is_sorted {
        true => PartialMode::Sorted,
        false if can_buffer_rows(&aggregation) => PartialMode::Buffering(sender),
        false => PartialMode::Hashing,
    };
    let records = build_partial_records(rows, &aggregation, mode, RowOrdinals::PerStream, resources);
    let sorted_records = if is_sorted { records } else { sort_rows(records, Arc::new(RecordKeyOrder), resources)? };
    let final_aggregate = FinalAggregate::new(aggregation.clone(), output);
    match receiver.try_recv() {
        Ok(input) => aggregate_partitions(input, aggregation, final_aggregate, resources),
        Err(_) => Ok(sorted_records.apply(final_aggregate)),
    }
}

/// Pre-aggregates `rows` into partial records.
pub fn aggregate_partial(
    rows: Stream,
    aggregation: &Arc<Aggregation>,
    ordinals: RowOrdinals,
    resources: &Resources,
) -> Stream {
    build_partial_records(rows, aggregation, PartialMode::Hashing, ordinals, resources)
}

fn build_partial_records(
    rows: Stream,
    aggregation: &Arc<Aggregation>,
    mode: PartialMode,
    ordinals: RowOrdinals,
    resources: &Resources,
) -> Stream {
    let _sorter_reservation = resources.pool.reserve_spillable();
    let rows = if aggregation.encoder.projection.needs_row_ordinals {
        rows.with_row_offsets()
    } else {
        ordinals.prepare_stream(rows)
    };
    let records = apply_partial_aggregate(rows, aggregation, mode, ordinals, resources);
    if !aggregation.grouping_sets.is_empty() {
        let expansion = GroupingSetExpansion::new(aggregation.clone(), TableMemory::reserve(aggregation, resources));
        return records.apply(expansion).mark_expanding(resources);
    }
    // After an expanding operator, aggregate each row on the thread that produced it.
    if records.is_expanding() || aggregation.aggregates.len() > EXPANDING_AGGREGATE_THRESHOLD {
        records.mark_expanding(resources)
    } else {
        records
    }
}

/// Merges partial `records` into result rows. `records` must contain every record of each group that occurs in it.
pub fn aggregate_final(
    records: Stream,
    aggregation: Arc<Aggregation>,
    output: AggregateOutput,
    resources: &Resources,
) -> Result<Stream> {
    let sorted_records = sort_rows(records, Arc::new(RecordKeyOrder), resources)?;
    Ok(sorted_records.apply(FinalAggregate::new(aggregation, output)))
}
