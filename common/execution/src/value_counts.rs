//! Counts the most frequent values of a stream in bounded memory, with the same result at any thread count.

use std::hash::BuildHasher;

use foldhash::HashMap;

/// Only this many bytes of a value are retained for display.
const MAX_LABEL_BYTES: usize = 200;

/// A distinct value of a block. Values are identified by a 64-bit hash.
pub struct DistinctValue {
    pub hash: u64,
    /// The first row that has the value.
    pub row: u32,
    count: u32,
}

/// The distinct values of one block, in order of first occurrence.
#[derive(Default)]
pub struct BlockValues {
    indices: HashMap<u64, u32>,
    values: Vec<DistinctValue>,
}

impl BlockValues {
    /// Counts `value`, which occurs in `row`. Returns its hash if it is new to the block.
    #[inline]
    pub fn insert(&mut self, value: &[u8], row: usize) -> Option<u64> {
        let hash = foldhash::quality::FixedState::default().hash_one(value);
        let index = *self.indices.entry(hash).or_insert(self.values.len() as u32) as usize;
        if let Some(distinct) = self.values.get_mut(index) {
            distinct.count += 1;
            return None;
        }
        self.values.push(DistinctValue { hash, row: row as u32, count: 1 });
        Some(hash)
    }

    /// Returns the values, and starts a new block.
    pub fn take(&mut self) -> Vec<DistinctValue> {
        self.indices.clear();
        let capacity = self.values.len();
        std::mem::replace(&mut self.values, Vec::with_capacity(capacity))
    }
}

/// The exact counts of the first distinct values of a stream.
#[derive(Default)]
pub struct ValueCounts {
    counts: HashMap<u64, (Box<[u8]>, u64)>,
    has_exceeded_capacity: bool,
}

impl ValueCounts {
    /// Adds the `values` of the next block, and retains at most `capacity` distinct ones. `get_value` returns the value
    /// of a row.
    pub fn add_block<V: AsRef<[u8]>>(
        &mut self,
        values: &[DistinctValue],
        capacity: usize,
        get_value: impl Fn(usize) -> V,
    ) {
        for &DistinctValue { hash, row, count } in values {
            if let Some((_, total)) = self.counts.get_mut(&hash) {
                *total += u64::from(count);
            } else if self.counts.len() < capacity {
                let value = get_value(row as usize);
                self.counts.insert(hash, (truncate_label(value.as_ref()).into(), count.into()));
            } else {
                self.has_exceeded_capacity = true;
            }
        }
    }

    /// The number of distinct values, unless it exceeds the capacity.
    pub fn get_distinct_count(&self) -> Option<usize> {
        (!self.has_exceeded_capacity).then_some(self.counts.len())
    }

    /// Returns up to `max_count` values that occur more than once, the most frequent first.
    pub fn list_most_frequent(&self, max_count: usize) -> Vec<(String, u64)> {
        let mut repeated: Vec<_> = self.counts.values().filter(|(_, count)| *count > 1).collect();
        repeated.sort_unstable_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)));
        repeated.iter().take(max_count).map(|(label, count)| (String::from_utf8_lossy(label).into(), *count)).collect()
    }
}

pub fn truncate_label(value: &[u8]) -> &[u8] {
    &value[..value.len().min(MAX_LABEL_BYTES)]
}
