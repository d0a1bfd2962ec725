//! A top-N pre-filter for inputs with too many groups to re-sort the retained rows repeatedly.
//!
//! For each group, the filter tracks the prefixes of the `RowLimit::count` smallest keys so far. A row is dropped only
//! if its key prefix is greater than all of them. The set of rows that pass depends on thread timing, but always
//! includes the top rows of each group.

use std::sync::Mutex;

use hpipe_core::key::{KeyEncoder, KeyHasher, KeySet};
use hpipe_core::row::Batch;
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::{ByteStrings, copy_padded, load_prefix};
use hpipe_core::runtime::lock;
use hpipe_core::value::filter_by_mask;

use super::top::{RowLimit, TiePolicy};

/// Above this limit per group, the tracked prefixes would use about as much memory as the rows.
const MAX_ROWS_PER_GROUP: u64 = 16;
const SHARDS_PER_THREAD: usize = 4;
/// With more shards than this, each block would have too few rows per shard to amortize the lock.
const MAX_SHARDS: usize = 64;

/// The first 16 bytes of a key after its group key. Unequal prefixes compare in the same order as their keys.
type KeyPrefix = u128;

pub struct GroupTopKFilter {
    rows_per_group: usize,
    hasher: KeyHasher,
    shards: Vec<Mutex<Shard>>,
    /// A shard that exceeds this size is cleared.
    max_shard_bytes: usize,
}

#[derive(Default)]
struct Shard {
    groups: KeySet,
    /// `rows_per_group` prefixes for each group, in ascending order.
    top_prefixes: Vec<KeyPrefix>,
}

/// A row to test: its index in the block, and the length in bytes of its group key.
#[derive(Default, Clone, Copy)]
struct Candidate {
    row_index: u32,
    group_len: u32,
}

impl GroupTopKFilter {
    pub fn supports_limit(row_limit: RowLimit) -> bool {
        (1..=MAX_ROWS_PER_GROUP).contains(&row_limit.count) && row_limit.ties != TiePolicy::Distinct
    }

    pub fn new(row_limit: RowLimit, memory_budget_bytes: usize, thread_count: usize) -> Self {
        let shard_count = (thread_count * SHARDS_PER_THREAD).min(MAX_SHARDS);
        Self {
            rows_per_group: row_limit.count as usize,
            hasher: KeyHasher::default(),
            shards: (0..shard_count).map(|_| Mutex::default()).collect(),
            // The budget is halved because a growing vector can allocate twice its length.
            max_shard_bytes: memory_budget_bytes / shard_count / 2,
        }
    }

    /// Stores the indexes of the rows that pass in `Batch::selection`.
    pub fn select_rows(&self, encoder: &KeyEncoder, Batch { keys, scratch_rows, selection, .. }: &mut Batch) {
        let allocate_candidates = || Vec::with_capacity(2 * keys.len() / self.shards.len());
        let mut pending_shards = Vec::from_iter(self.shards.iter().map(|shard| (shard, allocate_candidates())));
        for (row_index, (key, _)) in (0..).zip(keys.iter_padded()) {
            let group_len = encoder.find_group_prefix_len(key);
            let shard_index =
                (u64::from(self.hasher.hash((key, group_len)) as u32) * pending_shards.len() as u64) >> 32;
            pending_shards[shard_index as usize].1.push(Candidate { row_index, group_len: group_len as u32 });
        }
        let mut pass_mask = vec![false; keys.len()];
        while !pending_shards.is_empty() {
            let available_shard =
                pending_shards.iter().enumerate().find_map(|(index, (shard, _))| Some((index, shard.try_lock().ok()?)));
            let (index, mut shard) = available_shard.unwrap_or_else(|| (0, lock(pending_shards[0].0)));
            let (_, candidates) = pending_shards.swap_remove(index);
            self.filter_candidates(&mut shard, &candidates, (keys, scratch_rows), &mut pass_mask);
        }
        *selection = filter_by_mask(0.., &pass_mask, true);
    }

    /// Inserts each candidate's prefix into its group's sorted list, and sets `pass_mask` for the rows that may be
    /// among the top rows. `group_keys` is scratch space.
    fn filter_candidates(
        &self,
        Shard { groups, top_prefixes }: &mut Shard,
        candidates: &[Candidate],
        (keys, group_keys): (&ByteStrings, &mut ByteStrings),
        pass_mask: &mut [bool],
    ) {
        const PREFETCH_DISTANCE: usize = 12;
        if groups.memory_size() + size_of_val(&top_prefixes[..]) > self.max_shard_bytes {
            groups.clear();
            top_prefixes.clear();
        }
        group_keys.clear();
        group_keys.fill(keys.data.len(), candidates.iter(), |candidate, buffer| {
            Some(copy_padded(buffer, keys.padded(candidate.row_index as usize).0, candidate.group_len as usize))
        });
        let mut group_ids = Vec::new();
        let last_index = self.rows_per_group - 1;
        groups.insert_all(group_keys, &mut group_ids);
        top_prefixes.resize(groups.len() * self.rows_per_group, KeyPrefix::MAX);
        for (index, (&group_id, &Candidate { row_index, group_len })) in group_ids.iter().zip(candidates).enumerate() {
            if let Some(&prefetch_group_id) = group_ids.get(index + PREFETCH_DISTANCE) {
                for offset in [0, last_index] {
                    prefetch(top_prefixes, prefetch_group_id as usize * self.rows_per_group + offset);
                }
            }
            let prefix = extract_key_prefix(keys.padded(row_index as usize), group_len as usize);
            let group_prefixes = &mut top_prefixes[group_id as usize * self.rows_per_group..][..=last_index];
            pass_mask[row_index as usize] = prefix <= group_prefixes[last_index];
            group_prefixes
                .iter_mut()
                .fold(prefix, |displaced, slot| std::mem::replace(slot, displaced.min(*slot)).max(displaced));
        }
    }
}

#[inline(always)]
fn extract_key_prefix((key, len): (&[u8], usize), group_len: usize) -> KeyPrefix {
    let padding_mask = KeyPrefix::MAX.unbounded_shr(8 * (len - group_len).min(size_of::<KeyPrefix>()) as u32);
    KeyPrefix::from_be_bytes(load_prefix(&key[group_len..])) & !padding_mask
}
