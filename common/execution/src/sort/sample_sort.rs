//! Partitions a run by key into leaves, each of which fits in one core's cache.
//!
//! This is an in-place parallel sample sort: each thread groups one chunk of entries by bucket, and a bucket is the
//! list of its slices in all chunks. Buckets that are still too large are partitioned recursively.

use std::marker::PhantomData;
use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::row::Batch;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::Resources;

use super::buckets::{PartitionScratch, RowLengths, Splitters};
use super::entry::{Entry, Sortable, WINDOW_SHIFT, find_common_prefix, is_truncated, with_window};
use super::store::{RowStore, Segment};

const MAX_BUCKETS: usize = 2048;
const SAMPLES_PER_BUCKET: usize = 32;

/// The index ranges of a leaf's entries in their segment. Entries with equal heads are in input order.
pub type Leaf = Vec<Range<usize>>;

struct EntrySlice<'a, E> {
    /// The index of `entries[0]` among all entries of the segment.
    start: usize,
    entries: &'a mut [E],
}

/// One chunk of a group, to be partitioned by one thread.
struct PartitionTask<'a, 's, E> {
    group_index: usize,
    segment_index: usize,
    splitters: &'s Splitters,
    chunk: Vec<EntrySlice<'a, E>>,
}

/// What all keys of a group are known to have in common.
#[derive(Clone, Copy, PartialEq)]
enum KeyEquality {
    Unknown,
    /// All entries have the same head (`Sortable::get_head`), so splitters cannot separate them.
    SameHead,
    SameKey,
}

/// The entries of a segment that fall in one key range.
pub struct EntryGroup<'a, E> {
    segment_index: usize,
    slices: Vec<EntrySlice<'a, E>>,
    len: usize,
    /// The total size of the rows, excluding their entries.
    byte_count: usize,
    equality: KeyEquality,
}

impl<E: Sortable> EntryGroup<'_, E> {
    fn byte_size(&self) -> usize {
        self.byte_count + self.len * size_of::<E>()
    }

    /// Marks a group with equal heads as having equal keys. Valid only if each head is the complete key.
    pub fn mark_keys_equal(&mut self) {
        if self.equality == KeyEquality::SameHead {
            self.equality = KeyEquality::SameKey;
        }
    }

    fn first_entry(&self) -> E {
        self.slices[0].entries[0]
    }

    /// Returns up to `sample_count` entries at evenly spaced indexes, with pseudorandom jitter to avoid aliasing with
    /// periodic input.
    fn sample_entries(&self, sample_count: usize) -> Vec<E> {
        let sample_count = sample_count.min(self.len);
        let stride = self.len / sample_count;
        let mut slices = self.slices.iter().peekable();
        let mut skipped_count = 0;
        let pick_entry = |sample_index: usize| {
            let index =
                sample_index * self.len / sample_count + ((sample_index + 1).wrapping_mul(0x9E37_79B9) >> 8) % stride;
            while let Some(slice) = slices.next_if(|slice| skipped_count + slice.entries.len() <= index) {
                skipped_count += slice.entries.len();
            }
            slices.peek().map(|slice| slice.entries[index - skipped_count])
        };
        (0..sample_count).filter_map(pick_entry).collect()
    }
}

pub struct LeafPlanner<'a, E, S> {
    /// The row store of each segment.
    stores: Vec<&'a S>,
    thread_count: usize,
    target_leaf_bytes: usize,
    max_chunk_len: usize,
    entry_type: PhantomData<E>,
}

/// Returns the leaves of each segment. Before each partitioning pass, `resolve_equal_heads` must either recompute the
/// windows of each large `SameHead` group or mark it `SameKey`.
pub fn plan_leaves<E: Sortable, S: RowLengths<E>>(
    segments: &mut [Segment<S>],
    resources: &Resources,
    resolve_equal_heads: impl Fn(&LeafPlanner<E, S>, &mut [EntryGroup<E>]) -> Result<()>,
) -> Result<Vec<Vec<Leaf>>> {
    let block_size = resources.block_size();
    let mut planner = LeafPlanner {
        stores: Vec::new(),
        thread_count: resources.thread_count,
        target_leaf_bytes: block_size * 3 / 2,
        max_chunk_len: block_size * 8 / size_of::<E>(),
        entry_type: PhantomData,
    };
    let mut groups = Vec::new();
    for (segment_index, &mut Segment { ref mut entries, row_count: len, ref store, byte_count }) in
        segments.iter_mut().enumerate()
    {
        planner.stores.push(store);
        let slices = vec![EntrySlice { start: 0, entries: &mut bytemuck::cast_slice_mut(entries)[..len] }];
        if len > 0 {
            groups.push(EntryGroup { segment_index, slices, len, byte_count, equality: KeyEquality::Unknown });
        }
    }
    while groups.iter().any(|group| planner.needs_partitioning(group)) {
        resolve_equal_heads(&planner, &mut groups)?;
        groups = planner.partition_groups(groups)?;
    }
    let mut leaves = vec![Vec::new(); planner.stores.len()];
    for group in &groups {
        leaves[group.segment_index].extend(planner.split_into_leaves(group));
    }
    Ok(leaves)
}

impl LeafPlanner<'_, Entry, RowStore> {
    /// Recomputes the windows of each large `SameHead` group against the group's common prefix, or marks the group
    /// `SameKey` if all its keys are equal.
    pub fn resolve_equal_heads(&self, groups: &mut [EntryGroup<Entry>]) -> Result<()> {
        let tied_groups =
            groups.iter_mut().filter(|group| group.equality == KeyEquality::SameHead && self.is_large(group)).collect();
        let compute_group_prefix = |batch: &mut Batch, group: &mut EntryGroup<Entry>| {
            let has_first_window = |entry: &Entry| (entry ^ group.first_entry()) >> WINDOW_SHIFT == 0;
            let has_equal_keys = !is_truncated(group.first_entry())
                && group.slices.iter().all(|slice| slice.entries.iter().all(has_first_window));
            group.equality = if has_equal_keys { KeyEquality::SameKey } else { KeyEquality::Unknown };
            self.stores[group.segment_index].encode_keys(
                &group.sample_entries(if group.byte_count / group.len < self.target_leaf_bytes / 8 { 8 } else { 2 }),
                batch,
            );
            let (prefix, len) = find_common_prefix(batch.keys.iter_padded());
            (!has_equal_keys).then(|| Buffer::from(&prefix[..len]))
        };
        let mut prefixes = parallel::map_with_scratch(self.thread_count, tied_groups, |batch, group| {
            Ok((compute_group_prefix(batch, group), group))
        })?;
        let mut tasks = Vec::new();
        for (prefix, group) in prefixes.iter_mut().filter_map(|(prefix, group)| Some((prefix.as_ref()?, group))) {
            let segment_index = group.segment_index;
            tasks.extend(group.slices.iter_mut().map(|slice| (segment_index, &mut *slice.entries, prefix)));
        }
        let recompute_windows =
            |batch: &mut Batch, (segment_index, mut entries, prefix): (usize, &mut [Entry], &Buffer)| {
                for (len, _) in self.measure_spans(segment_index, entries) {
                    let span = entries.split_off_mut(..len).unwrap_or_default();
                    self.stores[segment_index].encode_keys(span, batch);
                    for (entry, key) in span.iter_mut().zip(batch.keys.iter_padded()) {
                        *entry = with_window(*entry, key, (prefix.padded(), prefix.len()));
                    }
                }
                Ok(())
            };
        parallel::map_with_scratch(self.thread_count, tasks, recompute_windows).map(drop)
    }
}

impl<E: Sortable, S: RowLengths<E>> LeafPlanner<'_, E, S> {
    fn is_large(&self, group: &EntryGroup<E>) -> bool {
        group.byte_size() > self.target_leaf_bytes * 5 / 2 && group.len > 1
    }

    fn needs_partitioning(&self, group: &EntryGroup<E>) -> bool {
        self.is_large(group) && group.equality != KeyEquality::SameKey
    }

    /// Returns the leaves of `group`: one, unless it is large. A group that is still large after partitioning has equal
    /// keys, so it is already sorted and can be split at any index.
    fn split_into_leaves(&self, group: &EntryGroup<E>) -> Vec<Leaf> {
        if !self.is_large(group) {
            return vec![
                group.slices.iter().map(|EntrySlice { start, entries }| *start..start + entries.len()).collect(),
            ];
        }
        let mut leaves = vec![Leaf::new()];
        let mut byte_size = 0;
        for EntrySlice { start, entries } in &group.slices {
            let mut start = *start;
            for (span_len, span_bytes) in self.measure_spans(group.segment_index, entries) {
                if byte_size >= self.target_leaf_bytes / 2 {
                    leaves.push(Leaf::new());
                    byte_size = 0;
                }
                if let Some(leaf) = leaves.last_mut() {
                    leaf.push(start..start + span_len);
                }
                start += span_len;
                byte_size += span_bytes;
            }
        }
        leaves
    }

    /// Splits `entries` into consecutive spans of about `target_leaf_bytes`, and returns each span's entry count and
    /// size in bytes.
    fn measure_spans(&self, segment_index: usize, entries: &[E]) -> Vec<(usize, usize)> {
        let mut spans = Vec::new();
        let (mut len, mut byte_size) = (0, 0);
        for &entry in entries {
            (len, byte_size) = (len + 1, byte_size + self.stores[segment_index].row_len(entry) + size_of::<E>());
            if byte_size >= self.target_leaf_bytes {
                spans.push((std::mem::take(&mut len), std::mem::take(&mut byte_size)));
            }
        }
        if len > 0 {
            spans.push((len, byte_size));
        }
        spans
    }

    /// Runs one partitioning pass, which replaces each group that `needs_partitioning` with its buckets.
    fn partition_groups<'a>(&self, mut groups: Vec<EntryGroup<'a, E>>) -> Result<Vec<EntryGroup<'a, E>>> {
        let choose_group_splitters =
            |group: &EntryGroup<E>| Ok(self.needs_partitioning(group).then(|| self.choose_splitters(group)));
        let splitters = parallel::map(self.thread_count, groups.iter().collect(), choose_group_splitters)?;
        let mut tasks = Vec::new();
        for (group_index, (group, splitters)) in groups.iter_mut().zip(&splitters).enumerate() {
            if let Some(splitters) = splitters {
                for chunk in self.split_into_chunks(std::mem::take(&mut group.slices)) {
                    tasks.push(PartitionTask { group_index, segment_index: group.segment_index, splitters, chunk });
                }
            }
        }
        let run_task = |scratch: &mut PartitionScratch<E>, task: PartitionTask<'a, '_, E>| {
            let PartitionTask { group_index, segment_index, splitters, mut chunk } = task;
            let mut slices: Vec<&mut [E]> = chunk.iter_mut().map(|slice| &mut *slice.entries).collect();
            Ok((group_index, scratch.partition_chunk(&mut slices, splitters, self.stores[segment_index]), chunk))
        };
        let mut chunks = parallel::map_with_scratch(self.thread_count, tasks, run_task)?.into_iter().peekable();
        let mut partitioned = Vec::new();
        for (group_index, (group, splitters)) in groups.into_iter().zip(&splitters).enumerate() {
            let Some(splitters) = splitters else {
                partitioned.push(group);
                continue;
            };

            let mut buckets: Vec<_> = (0..splitters.bucket_count())
                .map(|bucket| EntryGroup {
                    segment_index: group.segment_index,
                    equality: if splitters.is_equality_bucket(bucket) {
                        KeyEquality::SameHead
                    } else {
                        KeyEquality::Unknown
                    },
                    slices: Vec::new(),
                    len: 0,
                    byte_count: 0,
                })
                .collect();
            while let Some((_, bucket_sizes, chunk)) =
                chunks.next_if(|(chunk_group_index, ..)| *chunk_group_index == group_index)
            {
                let mut chunk = chunk.into_iter().rev().collect();
                for (bucket, size) in buckets.iter_mut().zip(bucket_sizes) {
                    bucket.len += size.row_count;
                    bucket.byte_count += size.byte_count;
                    move_entries(&mut chunk, size.row_count, &mut bucket.slices);
                }
            }
            partitioned.extend(self.coalesce_small_buckets(buckets));
        }
        Ok(partitioned)
    }

    /// Merges adjacent small buckets. Threads take leaves in order, so a small leaf between two large ones would leave
    /// a thread idle.
    fn coalesce_small_buckets<'a>(&self, buckets: Vec<EntryGroup<'a, E>>) -> Vec<EntryGroup<'a, E>> {
        let mut coalesced: Vec<EntryGroup<E>> = Vec::new();
        for mut bucket in buckets.into_iter().filter(|bucket| bucket.len > 0) {
            match coalesced
                .last_mut()
                .filter(|previous| previous.byte_size() + bucket.byte_size() <= self.target_leaf_bytes * 5 / 4)
            {
                Some(previous) => {
                    previous.slices.append(&mut bucket.slices);
                    previous.len += bucket.len;
                    previous.byte_count += bucket.byte_count;
                    previous.equality = KeyEquality::Unknown;
                }
                None => coalesced.push(bucket),
            }
        }
        coalesced
    }

    fn choose_splitters(&self, group: &EntryGroup<E>) -> Splitters {
        let bucket_count = (group.byte_size() / self.target_leaf_bytes).clamp(2, MAX_BUCKETS).min(group.len);
        Splitters::new(
            group.sample_entries(bucket_count * SAMPLES_PER_BUCKET).into_iter().map(E::get_head).collect(),
            bucket_count,
        )
    }

    fn split_into_chunks<'a>(&self, mut slices: Vec<EntrySlice<'a, E>>) -> Vec<Vec<EntrySlice<'a, E>>> {
        let len: usize = slices.iter().map(|slice| slice.entries.len()).sum();
        // Aim for two chunks per thread, but at least `max_chunk_len / 16` entries each to amortize scheduling.
        let chunk_len = len.div_ceil(self.thread_count * 2).max(self.max_chunk_len / 16).min(self.max_chunk_len);
        slices.reverse();
        let take_chunk = |_| {
            let mut chunk = Vec::new();
            move_entries(&mut slices, chunk_len, &mut chunk);
            chunk
        };
        (0..len.div_ceil(chunk_len)).map(take_chunk).collect()
    }
}

/// Moves up to `entry_count` entries from the top of `stack` to `destination`, splitting the last slice if necessary.
fn move_entries<'a, E>(
    stack: &mut Vec<EntrySlice<'a, E>>,
    mut entry_count: usize,
    destination: &mut Vec<EntrySlice<'a, E>>,
) {
    while entry_count > 0
        && let Some(EntrySlice { start, entries }) = stack.pop()
    {
        let (taken, remainder) = entries.split_at_mut(entry_count.min(entries.len()));
        entry_count -= taken.len();
        if !remainder.is_empty() {
            stack.push(EntrySlice { start: start + taken.len(), entries: remainder });
        }
        destination.push(EntrySlice { start, entries: taken });
    }
}
