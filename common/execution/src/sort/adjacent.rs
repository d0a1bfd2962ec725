//! Compares each row's key with the previous row's, also across block boundaries.

use std::sync::Arc;

use hpipe_core::error::Error;
use hpipe_core::failure;
use hpipe_core::key::RowOrdering;
use hpipe_core::key::encoding::{common_prefix_len, compare_keys};
use hpipe_core::row::{Batch, OperatorContext, Stream};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};

use super::entry::PaddedKey;

/// How a row's key differs from the previous row's. `compute_key_boundaries` stores one such value per row.
pub struct KeyBoundary;

impl KeyBoundary {
    pub const SAME_KEY: u32 = 0;
    pub const SAME_GROUP: u32 = 1;
    pub const NEW_GROUP: u32 = 2;
}

#[inline(always)]
fn classify_boundary((previous, previous_len): PaddedKey<'_>, (key, key_len): PaddedKey<'_>, group_len: usize) -> u32 {
    let common_len = common_prefix_len(previous, key, previous_len.min(key_len));
    u32::from(common_len < previous_len) + u32::from(common_len < group_len)
}

/// Fills `boundaries` with one `KeyBoundary` value per key. `group_len` returns the length of a key's group prefix. Row
/// 0 is marked `NEW_GROUP` until `PreviousKey::fix_first_boundary` corrects it.
#[inline(always)]
pub fn compute_key_boundaries(keys: &ByteStrings, boundaries: &mut Vec<u32>, group_len: impl Fn(PaddedKey) -> usize) {
    boundaries.clear();
    let mut current_group_len = 0;
    boundaries.extend((0..keys.len()).map(|row| {
        let boundary = if row == 0 {
            KeyBoundary::NEW_GROUP
        } else {
            classify_boundary(keys.padded(row - 1), keys.padded(row), current_group_len)
        };
        if boundary == KeyBoundary::NEW_GROUP {
            current_group_len = group_len(keys.padded(row));
        }
        boundary
    }));
}

/// A variant of `compute_key_boundaries` in which the entire key is the group key.
pub fn compute_whole_key_boundaries(keys: &ByteStrings, boundaries: &mut Vec<u32>) {
    boundaries.clear();
    if !keys.is_empty() {
        boundaries.push(KeyBoundary::NEW_GROUP);
    }
    boundaries.extend(keys.iter_padded().zip(keys.iter_padded().skip(1)).map(|(a, b)| classify_boundary(a, b, a.1)));
}

/// The last key of the most recent non-empty block.
#[derive(Default)]
pub struct PreviousKey(Option<Buffer>);

impl PreviousKey {
    pub fn key(&self) -> Option<PaddedKey<'_>> {
        self.0.as_ref().map(|key| (key.padded(), key.len()))
    }

    /// Recomputes `boundaries[0]` against the stored key, then stores the last of `keys`.
    pub fn fix_first_boundary(
        &mut self,
        keys: &ByteStrings,
        boundaries: &mut [u32],
        group_len: impl Fn(PaddedKey) -> usize,
    ) {
        if let Some(previous) = self.key()
            && !keys.is_empty()
        {
            boundaries[0] = classify_boundary(previous, keys.padded(0), group_len(keys.padded(0)));
        }
        self.store_last_key(keys);
    }

    fn store_last_key(&mut self, keys: &ByteStrings) {
        if let Some(last_index) = keys.len().checked_sub(1) {
            let key = self.0.get_or_insert_default();
            key.clear();
            key.extend(keys.get(last_index));
        }
    }
}

/// Fails at the first row that sorts before the previous row or, if `is_strict`, has an equal key. Leaves each block's
/// encoded keys in `Batch::keys`.
pub fn validate_order(rows: Stream, row_ordering: Arc<dyn RowOrdering>, is_strict: bool) -> Stream {
    let check_adjacent_keys = move |previous_key: PaddedKey<'_>, key: PaddedKey<'_>| -> Option<Error> {
        match compare_keys(previous_key, key) {
            std::cmp::Ordering::Greater => Some(failure!("out of order: this row sorts before the previous row")),
            std::cmp::Ordering::Equal if is_strict => {
                Some(failure!("not unique: this row has the same key as the previous row"))
            }
            _ => None,
        }
    };
    rows.map_in_order(move |Batch { block, spans, keys, .. }, context: &mut OperatorContext<PreviousKey>| {
        row_ordering.encode(block, spans, keys);
        let later_row_violation =
            (1..keys.len()).find_map(|row| Some((row, check_adjacent_keys(keys.padded(row - 1), keys.padded(row))?)));
        let first_row_violation = context.in_order(|previous| {
            let first_row_violation = match previous.key() {
                Some(previous_key) if !keys.is_empty() => {
                    check_adjacent_keys(previous_key, keys.padded(0)).map(|error| (0, error))
                }
                _ => None,
            };
            previous.store_last_key(keys);
            Ok(first_row_violation)
        })?;
        if let Some((row, error)) = first_row_violation.or(later_row_violation) {
            block.fail_at(row, error);
            keys.truncate(row);
        }
        Ok(())
    })
}
