//! Selects the top rows of each group, for top-N, `--limit` and `-u`.
//!
//! Small runs are sorted and pruned to the row limit. The retained rows set a threshold that rejects most later rows
//! before they are loaded. With many groups, `GroupTopKFilter` replaces the threshold. If pruning is ineffective, runs
//! grow and spill as in a full sort.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::Result;
use hpipe_core::key::{KeyEncoder, RowOrdering};
use hpipe_core::row::{Batch, OperatorContext, Stream};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::resources::{MB, Resources};
use hpipe_core::value::Value;

use super::entry::estimate_run_size;
use super::group_filter::GroupTopKFilter;
use super::sorter::{RecycledRun, Sorter};
use super::thresholds::ThresholdFilter;
use super::typed_rows::ColumnAppender;
use super::{KeyBoundary, PreviousKey, compute_key_boundaries, compute_whole_key_boundaries};

/// How rows with equal keys count towards `RowLimit::count`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum TiePolicy {
    /// Every row counts, whether or not its key equals another's.
    CountRows,
    /// Rows whose key equals that of the last row within the limit are also retained.
    WithTies,
    /// Only the first row of each distinct key is retained and counted.
    Distinct,
}

/// The number of rows to retain per group; `count` is `u64::MAX` for no limit.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct RowLimit {
    pub count: u64,
    pub ties: TiePolicy,
}

impl RowLimit {
    /// Builds the limit for the `-u` and `--limit` options. Returns `None` if neither is set.
    pub fn from_flags(is_unique: bool, limit: Option<u64>) -> Option<Self> {
        let ties = if is_unique { TiePolicy::Distinct } else { TiePolicy::CountRows };
        (is_unique || limit.is_some()).then(|| Self { count: limit.unwrap_or(u64::MAX), ties })
    }

    pub fn has_limit(self) -> bool {
        self.count < u64::MAX
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum Rank {
    /// 1, 2, 3, 4
    RowNumber,
    /// 1, 2, 2, 4
    Rank,
    /// 1, 2, 2, 3
    DenseRank,
}

/// A run whose retained rows stay in memory may use at most `capacity / IN_MEMORY_RUN_DIVISOR` bytes, because two more
/// copies of those rows exist.
const IN_MEMORY_RUN_DIVISOR: usize = 3;
/// The target ratio of a run's size to the size of its retained rows, which amortizes re-sorting them.
const RUN_TO_RETAINED_RATIO: usize = 4;
/// A run ends at the latest when the total bytes read have grown by this factor since the run started.
const INPUT_GROWTH_FACTOR: usize = 8;
/// Per-group thresholds are updated only while the retained rows use at most `capacity / THRESHOLD_MEMORY_DIVISOR`
/// bytes and at most `MAX_THRESHOLD_BYTES`, so that they fit in the CPU cache.
const THRESHOLD_MEMORY_DIVISOR: usize = 16;
const MAX_THRESHOLD_BYTES: usize = 16 * MB;
/// A run below this size that pruned few rows may just be too small for groups to repeat, so the next run is
/// `SMALL_RUN_GROWTH_FACTOR` times as large.
const SMALL_RUN_BYTES: usize = 4 * MB;
const SMALL_RUN_GROWTH_FACTOR: usize = 16;
/// With more retained rows than this, `GroupTopKFilter` replaces `ThresholdFilter`, with a budget of `capacity /
/// GROUP_FILTER_MEMORY_DIVISOR` bytes.
const GROUP_FILTER_MIN_ROWS: usize = 16 << 10;
const GROUP_FILTER_MEMORY_DIVISOR: usize = 4;

pub fn select_top_rows(
    mut rows: Stream,
    encoder: Arc<KeyEncoder>,
    row_limit: RowLimit,
    rank: Option<Rank>,
    resources: &Resources,
) -> Result<Stream> {
    let mut recycled = RecycledRun::default();
    let mut sorter = Sorter::new(encoder.clone(), &mut recycled, resources);
    let capacity = sorter.get_max_run_bytes();
    // Retained rows are copied out of their run. A run that leaves no memory for the copies gets the full capacity, and
    // is spilled instead.
    let adjust_run_size =
        |max_run_bytes: usize| if max_run_bytes > capacity / IN_MEMORY_RUN_DIVISOR { capacity } else { max_run_bytes };
    let mut max_run_bytes =
        (resources.thread_count * resources.block_size()).min(capacity / RUN_TO_RETAINED_RATIO).max(1);
    let mut threshold_filter = ThresholdFilter::new(encoder.clone(), row_limit);
    let mut group_filter: Option<GroupTopKFilter> = None;
    let mut retained_blocks = Vec::new();
    let bytes_read = AtomicUsize::new(0);
    loop {
        // End even a slowly filling run periodically, to tighten the threshold.
        let max_bytes_read = if max_run_bytes == capacity {
            usize::MAX
        } else {
            (bytes_read.load(Relaxed) * INPUT_GROWTH_FACTOR).max(max_run_bytes)
        };
        let filter = |batch: &mut Batch| {
            bytes_read.fetch_add(batch.block.rows.data.len(), Relaxed);
            match &group_filter {
                Some(group_filter) => group_filter.select_rows(&encoder, batch),
                None => threshold_filter.select_rows(batch),
            }
        };
        let sorted = sorter.sort_run(
            Some(Stream::from_blocks(std::mem::take(&mut retained_blocks))),
            &mut rows,
            if group_filter.is_some() { capacity - capacity / GROUP_FILTER_MEMORY_DIVISOR } else { max_run_bytes },
            || bytes_read.load(Relaxed) >= max_bytes_read,
            Some(&filter),
        )?;
        if rows.is_done() {
            return Ok(limit_sorted_groups(sorter.finish(sorted)?, encoder, row_limit, rank));
        }
        let pruned = limit_sorted_groups(sorted, encoder.clone(), row_limit, None);
        if max_run_bytes == capacity {
            sorter.spill_run(pruned)?;
            continue;
        }
        let mut retained_bytes = 0;
        pruned.for_each_in_order(resources, |block| {
            retained_bytes += estimate_run_size(block.rows.data.len(), block.len());
            let mut retained_rows = ByteStrings::default();
            retained_rows.extend_from(&block.rows, 0..block.len());
            retained_blocks.push(retained_rows);
            Ok(())
        })?;
        let retained_count = retained_blocks.iter().map(ByteStrings::len).sum::<usize>().max(1);
        if encoder.has_groups() && GroupTopKFilter::supports_limit(row_limit) && retained_count > GROUP_FILTER_MIN_ROWS
        {
            group_filter =
                Some(GroupTopKFilter::new(row_limit, capacity / GROUP_FILTER_MEMORY_DIVISOR, resources.thread_count));
            max_run_bytes = capacity;
            continue;
        }
        if !threshold_filter.has_groups()
            || retained_bytes <= (capacity / THRESHOLD_MEMORY_DIVISOR).min(MAX_THRESHOLD_BYTES)
        {
            threshold_filter.update_thresholds(&mut retained_blocks);
        }
        max_run_bytes = adjust_run_size(if retained_bytes <= max_run_bytes - max_run_bytes / RUN_TO_RETAINED_RATIO {
            max_run_bytes.max(retained_bytes * RUN_TO_RETAINED_RATIO)
        } else if !threshold_filter.has_groups() {
            (row_limit.count as usize)
                .saturating_mul(retained_bytes / retained_count * RUN_TO_RETAINED_RATIO)
                .max(max_run_bytes * 2)
        } else if max_run_bytes < SMALL_RUN_BYTES {
            max_run_bytes * SMALL_RUN_GROWTH_FACTOR
        } else {
            // With this many groups, re-sorting the retained rows in every run would cost more than it saves.
            capacity
        });
    }
}

/// Retains the rows within `row_limit` in each group of `sorted`. If `rank` is set, appends it as the last column.
pub fn limit_sorted_groups(
    sorted: Stream,
    encoder: Arc<KeyEncoder>,
    row_limit: RowLimit,
    rank: Option<Rank>,
) -> Stream {
    if row_limit.ties == TiePolicy::CountRows && rank.is_none() && !encoder.has_groups() {
        return sorted.limit(row_limit.count);
    }
    // If ties affect neither the limit nor the rank, only the group key needs to be encoded.
    let needs_only_group_key = encoder.has_groups()
        && !encoder.has_stored_keys
        && row_limit.ties == TiePolicy::CountRows
        && rank.is_none_or(|rank| rank == Rank::RowNumber);
    let encoder = if needs_only_group_key { Arc::new(encoder.to_group_encoder()) } else { encoder };
    sorted.map_in_order(move |batch, context: &mut OperatorContext<(PreviousKey, [u64; 3])>| {
        encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
        if needs_only_group_key {
            compute_whole_key_boundaries(&batch.keys, &mut batch.key_boundaries);
        } else {
            compute_key_boundaries(&batch.keys, &mut batch.key_boundaries, |(key, _)| {
                encoder.find_group_prefix_len(key)
            });
        }
        let mut retained_count = 0;
        let mut ranks = Vec::new();
        let task_context = context.task;
        batch.selection.resize(batch.key_boundaries.len(), 0);
        context.in_order(|(previous_key, rank_counters)| {
            previous_key.fix_first_boundary(&batch.keys, &mut batch.key_boundaries, |(key, _)| {
                encoder.find_group_prefix_len(key)
            });
            let [mut row_number, mut sparse_rank, mut dense_rank] = *rank_counters;
            let select_limited_rank =
                |row_number, sparse_rank, dense_rank| [row_number, sparse_rank, dense_rank][row_limit.ties as usize];
            for (row, &boundary) in batch.key_boundaries.iter().enumerate() {
                if boundary == KeyBoundary::NEW_GROUP {
                    (row_number, dense_rank) = (0, 0);
                }
                row_number += 1;
                if boundary != KeyBoundary::SAME_KEY {
                    (sparse_rank, dense_rank) = (row_number, dense_rank + 1);
                }
                let is_duplicate = row_limit.ties == TiePolicy::Distinct && boundary == KeyBoundary::SAME_KEY;
                let is_retained =
                    select_limited_rank(row_number, sparse_rank, dense_rank) <= row_limit.count && !is_duplicate;
                batch.selection[retained_count] = row as u32;
                retained_count += usize::from(is_retained);
                if let Some(rank) = rank
                    && is_retained
                {
                    ranks.push([row_number, sparse_rank, dense_rank][rank as usize]);
                }
            }
            *rank_counters = [row_number, sparse_rank, dense_rank];
            let stop_rank = row_limit.count.saturating_add((row_limit.ties == TiePolicy::WithTies).into());
            if !encoder.has_groups() && select_limited_rank(row_number, sparse_rank, dense_rank) >= stop_rank {
                batch.is_last = true;
                task_context.cancel_later_tasks();
            }
            Ok(())
        })?;
        batch.block.retain_rows(&batch.selection[..retained_count]);
        if rank.is_none() {
            return Ok(());
        }
        let (mut appender, out) = (ColumnAppender::new(&encoder), &mut batch.scratch_rows);
        out.clear();
        for (row, rank) in batch.block.rows.iter_padded().zip(ranks) {
            appender.start_row(row, &mut out.data);
            appender.push_value(Value::Int(rank as i64), &mut out.data)?;
            appender.finish_row(out);
        }
        batch.swap_in_scratch_rows();
        Ok(())
    })
}
