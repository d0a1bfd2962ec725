//! Finds the groups of integer keys by indexing an array, with no key encoding and no hashing. A row's slot is a
//! mixed-radix number with one digit for each key.
//!
//! When a key leaves its range, the range grows and the slots are cleared. A key may then get a second group, which is
//! harmless, because the final aggregation merges equal keys.

use std::rc::Rc;

use hpipe_core::row::with_best_instruction_set;
use hpipe_core::value::{Vector, VectorData};

/// The slots for each group so far. A sparser array would miss the cache more often than the hash table does.
const MAX_SLOTS_PER_GROUP: usize = 32;
/// This many slots are allowed for any number of groups.
const MIN_SLOT_LIMIT: usize = 1 << 16;
/// A range of up to this many values grows only as far as needed, since the sizes of all keys' ranges multiply.
const MAX_EXACT_RANGE_LEN: i128 = 16;

/// The values of one key that have a digit: `len` integers from `min`, and NULL if `has_null`.
#[derive(Clone, Copy, Default)]
struct KeyRange {
    min: i64,
    len: u64,
    has_null: bool,
}

impl KeyRange {
    fn count_digits(self) -> u64 {
        self.len.saturating_add(self.has_null.into())
    }

    /// Appends each row's digit to its number in `slots`. Returns false if a value has no digit.
    #[inline(always)]
    fn append_digits<T: Copy + Into<i64>>(self, numbers: &[T], nulls: &[bool], slots: &mut [u32]) -> bool {
        let radix = self.count_digits() as u32;
        let mut is_in_range = true;
        let mut append_digit = |slot: &mut u32, number: T, is_null: bool| {
            let digit = number.into().wrapping_sub(self.min) as u64;
            is_in_range &= if is_null { self.has_null } else { digit < self.len };
            *slot = slot.wrapping_mul(radix).wrapping_add(if is_null { self.len } else { digit } as u32);
        };
        let rows = slots.iter_mut().zip(numbers);
        if nulls.is_empty() {
            rows.for_each(|(slot, &number)| append_digit(slot, number, false));
        } else {
            rows.zip(nulls).for_each(|((slot, &number), &is_null)| append_digit(slot, number, is_null));
        }
        is_in_range
    }

    /// Returns a range that also has the `values`. It grows geometrically, so ascending keys clear the slots rarely.
    fn extend_to(self, values: &Vector) -> Self {
        let has_null = self.has_null || values.nulls.contains(&true);
        let get_number = |index: usize| match &values.data {
            _ if values.is_null(index) => None,
            VectorData::Date(days) => Some(i64::from(days[index])),
            VectorData::Int(numbers) => Some(numbers[index]),
            _ => unreachable!("compute_slots has checked the type"),
        };
        let numbers = || (0..values.len()).filter_map(get_number).map(i128::from);
        let Some((mut min, mut max)) = numbers().min().zip(numbers().max()) else { return Self { has_null, ..self } };
        if self.len > 0 {
            let (old_min, old_max) = (i128::from(self.min), i128::from(self.min) + i128::from(self.len) - 1);
            let len = max.max(old_max) - min.min(old_min) + 1;
            let headroom = if len > MAX_EXACT_RANGE_LEN { len / 2 } else { 0 };
            min = if min < old_min { (min - headroom).max(i64::MIN.into()) } else { old_min };
            max = if max > old_max { (max + headroom).min(i64::MAX.into()) } else { old_max };
        }
        Self { min: min as i64, len: (max - min + 1).try_into().unwrap_or(u64::MAX), has_null }
    }
}

pub enum SlotsError {
    /// The index may be usable for a later chunk.
    Skipped,
    /// The keys are too far apart for the memory limit.
    TooSparse,
}

pub struct DirectIndex {
    ranges: Vec<KeyRange>,
    /// Each slot's group index plus 1, or 0. Empty until a chunk has been accepted.
    slots: Vec<u32>,
    max_slot_count: usize,
    /// The keys were too sparse for the groups so far, and are not examined again before there are this many groups.
    min_group_count: usize,
}

impl DirectIndex {
    pub fn new(key_count: usize, max_bytes: usize) -> Self {
        Self {
            ranges: vec![KeyRange::default(); key_count],
            slots: Vec::new(),
            max_slot_count: max_bytes / size_of::<u32>(),
            min_group_count: 0,
        }
    }

    pub fn memory_size(&self) -> usize {
        size_of_val(&self.slots[..])
    }

    /// Must be called whenever group indices are reassigned.
    pub fn clear(&mut self) {
        *self = Self::new(self.ranges.len(), self.max_slot_count * size_of::<u32>());
    }

    /// Replaces `slots` with the slot of each of the `row_count` rows of `keys`. The table has `group_count` groups.
    pub fn compute_slots(
        &mut self,
        keys: &[Rc<Vector>],
        (row_count, group_count): (usize, usize),
        slots: &mut Vec<u32>,
    ) -> Result<(), SlotsError> {
        if !keys.iter().all(|values| matches!(values.data, VectorData::Int(_) | VectorData::Date(_))) {
            return Err(SlotsError::Skipped);
        }

        if !self.slots.is_empty() && self.try_compute_slots(keys, row_count, slots) {
            return Ok(());
        }
        if group_count < self.min_group_count {
            return Err(SlotsError::Skipped);
        }
        let ranges = Vec::from_iter(self.ranges.iter().zip(keys).map(|(range, values)| range.extend_to(values)));
        let slot_count = ranges.iter().fold(1u64, |count, range| count.saturating_mul(range.count_digits()));
        if slot_count > self.max_slot_count as u64 {
            return Err(SlotsError::TooSparse);
        }
        if slot_count as usize > MIN_SLOT_LIMIT.max(group_count * MAX_SLOTS_PER_GROUP) {
            self.min_group_count = slot_count as usize / MAX_SLOTS_PER_GROUP;
            return Err(SlotsError::Skipped);
        }
        (self.ranges, self.slots) = (ranges, vec![0; slot_count as usize]);
        assert!(self.try_compute_slots(keys, row_count, slots), "the ranges have been extended to these keys");
        Ok(())
    }

    fn try_compute_slots(&self, keys: &[Rc<Vector>], row_count: usize, slots: &mut Vec<u32>) -> bool {
        slots.clear();
        slots.resize(row_count, 0);
        with_best_instruction_set(
            #[inline(always)]
            || {
                let mut is_in_range = true;
                for (range, values) in self.ranges.iter().zip(keys) {
                    is_in_range &= match &values.data {
                        VectorData::Date(days) => range.append_digits(days, &values.nulls, slots),
                        _ => range.append_digits(&values.elements::<i64>(), &values.nulls, slots),
                    };
                }
                is_in_range
            },
        )
    }

    /// Replaces each of `slots` with its group index. For an empty slot, `add_group` receives the row's position and
    /// returns the index of a new group.
    #[inline(always)]
    pub fn find_groups(&mut self, slots: &mut [u32], mut add_group: impl FnMut(usize) -> u32) {
        // These loads are independent and have no branch between them, so their cache misses overlap.
        let entries = Vec::from_iter(slots.iter().map(|&slot| self.slots[slot as usize]));
        if !entries.contains(&0) {
            return slots.iter_mut().zip(entries).for_each(|(slot, entry)| *slot = entry - 1);
        }
        for (position, slot) in slots.iter_mut().enumerate() {
            let entry = &mut self.slots[*slot as usize];
            if *entry == 0 {
                *entry = add_group(position) + 1;
            }
            *slot = *entry - 1;
        }
    }
}
