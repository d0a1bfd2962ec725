//! A top-N pre-filter: drops each row that sorts after its group's threshold, the key of the last row retained for that
//! group so far.

use std::sync::Arc;

use hpipe_core::key::encoding::compare_keys;
use hpipe_core::key::{KeyEncoder, KeySet, RowOrdering};
use hpipe_core::row::Batch;
use hpipe_core::runtime::buffer::{ByteStrings, load_prefix};

use super::entry::PaddedKey;
use super::top::{RowLimit, TiePolicy};
use super::{KeyBoundary, PreviousKey, compute_key_boundaries};

pub struct ThresholdFilter {
    encoder: Arc<KeyEncoder>,
    row_limit: RowLimit,
    /// The groups that have reached the row limit. `thresholds` holds the threshold key of each, by group ID.
    groups: KeySet,
    thresholds: ByteStrings,
}

impl ThresholdFilter {
    pub fn new(encoder: Arc<KeyEncoder>, row_limit: RowLimit) -> Self {
        Self { encoder, row_limit, groups: KeySet::default(), thresholds: ByteStrings::default() }
    }

    /// Whether `row_limit` is `-u` with no limit, where each distinct key is a group with a limit of one row.
    fn is_distinct_only(&self) -> bool {
        !self.row_limit.has_limit() && self.row_limit.ties == TiePolicy::Distinct
    }

    pub fn has_groups(&self) -> bool {
        self.encoder.has_groups() || self.is_distinct_only()
    }

    #[inline(always)]
    fn get_group_len(&self, (key, len): PaddedKey) -> usize {
        if self.is_distinct_only() { len } else { self.encoder.find_group_prefix_len(key) }
    }

    /// Recomputes the thresholds from `retained_blocks`, which must be sorted.
    pub fn update_thresholds(&mut self, retained_blocks: &mut [ByteStrings]) {
        let rows_per_group = if self.is_distinct_only() { 1 } else { self.row_limit.count };
        let mut batch = Batch::default();
        let mut previous_key = PreviousKey::default();
        let mut group_row_count = 0;
        let (mut groups, mut thresholds) = (ByteStrings::default(), ByteStrings::default());
        for rows in retained_blocks {
            std::mem::swap(&mut batch.block.rows, rows);
            self.encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
            std::mem::swap(&mut batch.block.rows, rows);
            compute_key_boundaries(&batch.keys, &mut batch.key_boundaries, |key| self.get_group_len(key));
            previous_key.fix_first_boundary(&batch.keys, &mut batch.key_boundaries, |key| self.get_group_len(key));
            for ((key, len), &boundary) in batch.keys.iter_padded().zip(&batch.key_boundaries) {
                group_row_count = if boundary == KeyBoundary::NEW_GROUP { 1 } else { group_row_count + 1 };
                if group_row_count == rows_per_group {
                    groups.push(&key[..self.get_group_len((key, len))]);
                    thresholds.push(&key[..len]);
                }
            }
        }
        self.groups.clear();
        self.groups.insert_all(&groups, &mut Vec::new());
        self.groups.reduce_load_factor();
        self.thresholds = thresholds;
    }

    /// Stores the indexes of the rows that pass in `Batch::selection`.
    pub fn select_rows(&self, batch: &mut Batch) {
        let Batch { keys, selection, .. } = batch;
        // The sort is stable, so a later row that equals the threshold is dropped, except under `TiePolicy::WithTies`.
        let max_ordering = if self.row_limit.ties == TiePolicy::WithTies {
            std::cmp::Ordering::Equal
        } else {
            std::cmp::Ordering::Less
        };
        selection.clear();
        let rows = 0..keys.len() as u32;
        if self.row_limit.count == 0 {
            // No row passes, but all keys have been encoded, so invalid rows are still reported.
        } else if self.groups.is_empty() {
            selection.extend(rows);
        } else if self.has_groups() {
            self.select_by_group(keys, max_ordering, selection);
        } else {
            let threshold = self.thresholds.padded(0);
            // Most keys are rejected by their first 8 bytes. A shorter threshold is padded with 0xFF.
            let load_first_word = |(key, _): (&[u8], usize)| u64::from_be_bytes(load_prefix(key));
            let max_first_word = load_first_word(threshold) | u64::MAX.unbounded_shr(8 * threshold.1.min(8) as u32);
            for (row, key) in rows.zip(keys.iter_padded()) {
                if load_first_word(key) <= max_first_word && compare_keys(key, threshold) <= max_ordering {
                    selection.push(row);
                }
            }
        }
        if !self.has_groups()
            && self.row_limit.ties != TiePolicy::Distinct
            && selection.len() as u64 / 4 > self.row_limit.count
        {
            self.retain_block_top_rows(keys, selection);
        }
    }

    /// Appends the indexes of the rows that pass to `selection`. A branch on whether a row's group has a threshold
    /// would be unpredictable, so a branchless pass first collects the rows whose group may have one.
    fn select_by_group(&self, keys: &ByteStrings, max_ordering: std::cmp::Ordering, selection: &mut Vec<u32>) {
        const BATCH_SIZE: usize = 64;
        for batch_start in (0..keys.len()).step_by(BATCH_SIZE) {
            let batch_len = BATCH_SIZE.min(keys.len() - batch_start);
            let mut candidates = [(0, 0, 0); BATCH_SIZE];
            let mut candidate_count = 0;
            for offset in 0..batch_len {
                let key = keys.padded(batch_start + offset);
                let group_len = self.get_group_len(key);
                let hash = self.groups.hash((key.0, group_len));
                candidates[candidate_count % BATCH_SIZE] = (offset, group_len, hash);
                candidate_count += usize::from(self.groups.may_contain(hash));
            }
            let mut pass_mask = u64::MAX >> (BATCH_SIZE - batch_len);
            for &(offset, group_len, hash) in &candidates[..candidate_count] {
                let key = keys.padded(batch_start + offset);
                if let Some(group_id) = self.groups.find(hash, (key.0, group_len)) {
                    let threshold = self.thresholds.padded(group_id as usize);
                    pass_mask ^= u64::from(compare_keys(key, threshold) > max_ordering) << offset;
                }
            }
            selection.extend((0..pass_mask.count_ones()).map(|_| {
                let offset = pass_mask.trailing_zeros();
                pass_mask &= pass_mask - 1;
                batch_start as u32 + offset
            }));
        }
    }

    /// Reduces `selection` to the top rows of this block. In reverse-sorted input every row passes the threshold, but
    /// only a block's top `row_limit.count` rows can be in the result.
    fn retain_block_top_rows(&self, keys: &ByteStrings, selection: &mut Vec<u32>) {
        let compare_rows = |a: u32, b: u32| compare_keys(keys.padded(a as usize), keys.padded(b as usize));
        let row_count = self.row_limit.count as usize;
        // In reverse-sorted input the last `row_count` rows are nearly the top rows, so their maximum is a tight bound.
        let mut last_rows = selection[selection.len() - row_count..].to_vec();
        let bound_row = *last_rows.select_nth_unstable_by(row_count - 1, |&a, &b| compare_rows(a, b)).1;
        selection.retain(|&row| compare_rows(row, bound_row).is_le());
        let mut candidates = selection.clone();
        let last_retained_row =
            *candidates.select_nth_unstable_by(row_count - 1, |&a, &b| compare_rows(a, b).then(a.cmp(&b))).1;
        selection.retain(|&row| {
            compare_rows(row, last_retained_row)
                .then(if self.row_limit.ties == TiePolicy::WithTies {
                    std::cmp::Ordering::Equal
                } else {
                    row.cmp(&last_retained_row)
                })
                .is_le()
        });
    }
}
