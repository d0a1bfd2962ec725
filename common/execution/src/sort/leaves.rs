//! Streams an in-memory run in sorted order, as one block for each cache-sized leaf.
//!
//! Keys are not stored. Where windows tie, the rows are fetched and their keys re-encoded, which also loads the rows
//! into the cache just before they are output.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::{Batch, Stream, defer_load};
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::parallel::PerWorker;
use hpipe_core::runtime::resources::Resources;

use super::entry::{self, Entry, Sortable, find_unresolved_ties, get_payload};
use super::radix::RadixSorter;
use super::sample_sort::{Leaf, plan_leaves};
use super::store::{RowStore, Segment};

/// Returns the sorted rows. If the run has a single segment, also returns that segment, so that its memory can be
/// reused after the rows have been read.
pub fn into_sorted(
    mut segments: Vec<Segment<RowStore>>,
    resources: &Resources,
) -> Result<(Stream, Option<Arc<Segment<RowStore>>>)> {
    let leaves = plan_leaves(&mut segments, resources, |planner, groups| planner.resolve_equal_heads(groups))?;
    let segments: Vec<_> = segments.into_iter().map(Arc::new).collect();
    let single_segment = if let [segment] = &segments[..] { Some(segment.clone()) } else { None };
    let sorted = read_leaves(segments, leaves, resources, |sorter: &mut LeafSorter, entries, store, batch| {
        sorter.radix_sorter.sort(entries);
        sorter.break_ties(entries, store, batch);
        store.gather_rows(entries, &mut batch.block.rows);
    });
    Ok((sorted, single_segment))
}

/// Yields one block for each leaf, which `read_leaf` builds from the leaf's entries and per-worker scratch space. A
/// segment's memory is freed after its last leaf has been read.
pub fn read_leaves<E: Sortable, S: Send + Sync + 'static, W: Default + Send + 'static>(
    segments: Vec<Arc<Segment<S>>>,
    leaves: Vec<Vec<Leaf>>,
    resources: &Resources,
    read_leaf: impl Fn(&mut W, &mut [E], &S, &mut Batch) + Send + Sync + 'static,
) -> Stream {
    let reader = Arc::new((read_leaf, PerWorker::new(resources.thread_count, <(W, Vec<E>)>::default)));
    let size_hint = segments.iter().map(|segment| segment.byte_count as u64).sum();
    let mut leaves = segments
        .into_iter()
        .zip(leaves)
        .flat_map(|(segment, leaves)| std::iter::repeat_n(segment, leaves.len()).zip(leaves));
    let rows = Stream::new(move |_, _| {
        let Some((segment, leaf)) = leaves.next() else { return Ok(None) };
        let reader = reader.clone();
        defer_load(move |batch, task_context| {
            let (read_leaf, worker_scratch) = &*reader;
            let segment_entries = bytemuck::cast_slice(&segment.entries);
            let (scratch, entries) = &mut **worker_scratch.lock_for(task_context);
            entries.clear();
            for (index, range) in leaf.iter().enumerate() {
                if let Some(prefetch_range) = leaf.get(index + 2) {
                    prefetch_range
                        .clone()
                        .step_by(64 / size_of::<E>())
                        .take(24)
                        .for_each(|entry_index| prefetch(segment_entries, entry_index));
                }
                entries.extend_from_slice(&segment_entries[range.clone()]);
            }
            read_leaf(scratch, entries, &segment.store, batch);
            batch.deferred_work = Some(Box::new(move |_| drop(segment)));
            Ok(())
        })
    });
    rows.with_size_hint(size_hint)
}

#[derive(Default)]
struct LeafSorter {
    radix_sorter: RadixSorter,
    tie_ranges: Vec<Range<usize>>,
    tied_entries: Vec<Entry>,
    /// The entries of one tie range, each with its index in `tied_entries` as the payload.
    index_entries: Vec<Entry>,
}

impl LeafSorter {
    /// Sorts each range of `entries` that has equal, truncated windows by its full keys.
    fn break_ties(&mut self, entries: &mut [Entry], store: &RowStore, batch: &mut Batch) {
        self.tie_ranges.clear();
        if entry::is_truncated(entries.iter().fold(0, |union, entry| union | entry)) {
            self.tie_ranges.extend(find_unresolved_ties(entries));
        }
        self.tied_entries.clear();
        for tie_range in &self.tie_ranges {
            self.tied_entries.extend_from_slice(&entries[tie_range.clone()]);
        }
        store.encode_keys(&self.tied_entries, batch);
        let mut first_index = 0;
        for tie_range in &self.tie_ranges {
            self.index_entries.clear();
            self.index_entries.extend((first_index..first_index + tie_range.len()).map(|index| index as Entry));
            self.radix_sorter.sort_by_keys(&mut self.index_entries, &batch.keys);
            for (entry, &index) in entries[tie_range.clone()].iter_mut().zip(&self.index_entries) {
                *entry = self.tied_entries[get_payload(index)];
            }
            first_index += tie_range.len();
        }
    }
}
