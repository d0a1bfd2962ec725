//! One pass of a merge. It works in rounds:
//!
//! 1. The round takes all buffered rows up to the minimum of the inputs' last buffered keys.
//! 2. Those rows are split into cache-sized key ranges, and one task radix-sorts each range.
//! 3. Each task then reads about as many bytes ahead for the next round, so that no thread waits between rounds.

use std::sync::{Arc, OnceLock};

use hpipe_core::key::RowOrdering;
use hpipe_core::row::{Batch, Stream, defer_load};
use hpipe_core::runtime::parallel::PerWorker;
use hpipe_core::runtime::resources::Resources;

use super::cursors::{BlockSlice, Cursors, find_partition_points};
use super::entry::{Entry, get_payload};
use super::radix::RadixSorter;

/// Merges all `inputs` in one pass, buffering up to `quota_bytes` bytes of each.
pub fn merge_single_pass(
    inputs: Vec<Stream>,
    order: &Arc<dyn RowOrdering>,
    quota_bytes: usize,
    resources: &Resources,
) -> Stream {
    let cursors = Arc::new(Cursors::new(inputs, order, quota_bytes, resources));
    let scratch = Arc::new(PerWorker::new(resources.thread_count, <(RadixSorter, Vec<Entry>)>::default));
    let size_hint = cursors.size_hint;
    let target_task_bytes = resources.block_size() * 3 / 2;
    let mut key_ranges = Vec::new().into_iter();
    let rows = Stream::new(move |_, task_context| {
        if key_ranges.len() == 0 {
            key_ranges =
                split_into_key_ranges(cursors.take_next_round(task_context)?.into(), target_task_bytes).into_iter();
        }
        let Some(key_range) = key_ranges.next() else { return Ok(None) };
        let cursors = cursors.clone();
        let scratch = scratch.clone();
        defer_load(move |batch, task_context| {
            let (radix_sorter, entries) = &mut **scratch.lock_for(task_context);
            key_range.merge_slices(radix_sorter, entries, batch);
            // `target_task_bytes` is doubled because `read_ahead` counts allocated bytes, and buffers are never full.
            batch.deferred_work =
                Some(Box::new(move |task_context| cursors.read_ahead(target_task_bytes * 2, task_context)));
            Ok(())
        })
    });
    rows.with_size_hint(size_hint)
}

/// The rows of a round between two split points. `None` means unbounded on that side.
struct KeyRange {
    slices: Arc<[BlockSlice]>,
    start: Option<Arc<SplitPoint>>,
    end: Option<Arc<SplitPoint>>,
}

fn split_into_key_ranges(slices: Arc<[BlockSlice]>, target_task_bytes: usize) -> Vec<KeyRange> {
    const SAMPLES_PER_TASK: usize = 16;
    if slices.is_empty() {
        return Vec::new();
    }
    let stride_bytes = (target_task_bytes / SAMPLES_PER_TASK).max(1);
    let mut samples = Vec::new();
    let mut sample_offset = stride_bytes;
    for (slice_index, slice) in slices.iter().enumerate() {
        let byte_size = slice.byte_size();
        while sample_offset < byte_size {
            samples.push((slice_index, slice.rows.start + sample_offset * slice.rows.len() / byte_size));
            sample_offset += stride_bytes;
        }
        sample_offset -= byte_size;
    }
    samples.sort_by_key(|&(slice_index, row_index)| slices[slice_index].block.keys.get(row_index));
    let mut split_points: Vec<_> = samples.into_iter().skip(SAMPLES_PER_TASK).step_by(SAMPLES_PER_TASK).collect();
    split_points.dedup();
    let split_points: Vec<_> = split_points
        .into_iter()
        .map(|(slice_index, row_index)| {
            Some(Arc::new(SplitPoint { slice_index, row_index, row_indexes: OnceLock::new() }))
        })
        .collect();
    let ranges = [None].into_iter().chain(split_points.clone()).zip(split_points.into_iter().chain([None]));
    ranges.map(|(start, end)| KeyRange { slices: slices.clone(), start, end }).collect()
}

/// The row at which one key range ends and the next starts.
struct SplitPoint {
    slice_index: usize,
    row_index: usize,
    /// For each slice, the index of its first row that belongs to the next key range, computed by whichever of the two
    /// adjacent tasks needs it first.
    row_indexes: OnceLock<Vec<usize>>,
}

impl SplitPoint {
    fn resolve_row_indexes(&self, slices: &[BlockSlice]) -> &[usize] {
        let key = slices[self.slice_index].block.keys.padded(self.row_index);
        self.row_indexes.get_or_init(|| {
            let mut row_indexes = find_partition_points(slices, key, self.slice_index);
            row_indexes[self.slice_index] = self.row_index;
            row_indexes
        })
    }
}

impl KeyRange {
    /// Replaces the rows of `batch` with the rows of this key range, in sorted order.
    fn merge_slices(&self, radix_sorter: &mut RadixSorter, entries: &mut Vec<Entry>, batch: &mut Batch) {
        let slices = &*self.slices;
        batch.scratch_rows.clear();
        batch.keys.clear();
        let mut is_sorted = true;
        // Resolve the end first: the previous task has already computed the start, or is computing it.
        let ends = self.end.as_deref().map(|split_point| split_point.resolve_row_indexes(slices));
        let starts = self.start.as_deref().map(|split_point| split_point.resolve_row_indexes(slices));
        for (slice_index, slice) in slices.iter().enumerate() {
            let rows = starts.map_or(slice.rows.start, |starts| starts[slice_index])
                ..ends.map_or(slice.rows.end, |ends| ends[slice_index]);
            if !rows.is_empty() {
                is_sorted &= batch
                    .keys
                    .len()
                    .checked_sub(1)
                    .is_none_or(|last_index| batch.keys.get(last_index) <= slice.block.keys.get(rows.start));
                batch.scratch_rows.extend_from(&slice.block.rows, rows.clone());
                batch.keys.extend_from(&slice.block.keys, rows);
            }
        }
        if is_sorted {
            return batch.swap_in_scratch_rows();
        }
        entries.clear();
        entries.extend((0..batch.keys.len()).map(|index| index as Entry));
        radix_sorter.sort_by_keys(entries, &batch.keys);
        batch.block.rows.gather(&batch.scratch_rows, entries.iter().map(|&entry| get_payload(entry)));
    }
}
