//! Runtime filters: the integer keys of one side of a join, by which the other side drops rows before it is joined.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::row::Field;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::value::{Type, Vector, VectorData, find_true_indices, gather_slice};

use crate::column_parser::{PartialVector, parse_column_fast};
use crate::{Chunk, ParseMode};

/// A filter's selectivity is measured on this many rows. Later rows do not update the shared counters.
const MAX_MEASURED_ROWS: usize = 1 << 16;

/// A set of integers. If they are too far apart for a bitmap, it also contains every integer between them.
pub struct IntSet {
    /// The least and the greatest member. In the empty set, `min` is greater than `max`.
    pub min: i64,
    pub max: i64,
    /// Bit `i` is set if the set contains `min + i`. The last word is 0, and stands for every number out of range.
    bitmap: Option<Vec<u64>>,
}

impl IntSet {
    /// Builds the set of `numbers`, with a bitmap if that takes at most `max_bytes`.
    pub fn from_values(numbers: impl Iterator<Item = i64> + Clone, max_bytes: usize) -> Self {
        let (min, max) = numbers.clone().fold((i64::MAX, i64::MIN), |(min, max), n| (min.min(n), max.max(n)));
        let word_count = if min <= max { max.abs_diff(min) / 64 + 2 } else { 1 };
        let bitmap = (word_count <= max_bytes as u64 / 8).then(|| {
            let mut words = vec![0; word_count as usize];
            for bit_index in numbers.map(|number| number.abs_diff(min)) {
                words[bit_index as usize / 64] |= 1 << (bit_index % 64);
            }
            words
        });
        Self { min, max, bitmap }
    }

    /// The fraction of the integers from `min` to `max` that the set contains.
    pub fn compute_density(&self) -> f64 {
        let Some(words) = &self.bitmap else { return 1.0 };
        let member_count: u64 = words.iter().map(|word| u64::from(word.count_ones())).sum();
        member_count as f64 / (self.max.abs_diff(self.min) as f64 + 1.0)
    }

    pub fn memory_size(&self) -> usize {
        self.bitmap.as_deref().map_or(0, size_of_val)
    }

    /// Returns whether the set contains each of `numbers`.
    pub fn test_membership(&self, numbers: &[i64]) -> Vec<bool> {
        let Some(words) = self.bitmap.as_deref() else {
            return numbers.iter().map(|number| (self.min..=self.max).contains(number)).collect();
        };
        let (min, last_word_index) = (self.min, words.len() - 1);
        let contains = |&number: &i64| {
            let bit_index = number.wrapping_sub(min) as u64;
            words[((bit_index / 64) as usize).min(last_word_index)] >> (bit_index % 64) & 1 == 1
        };
        numbers.iter().map(contains).collect()
    }
}

struct RuntimeFilter {
    field: Field,
    keys: Arc<IntSet>,
    tested_row_count: AtomicUsize,
    passed_row_count: AtomicUsize,
}

/// The runtime filters of one operator. A filter never fails: an invalid value passes it, and the join reports that
/// value. So the order of the filters cannot affect the result, and the most selective one runs first.
#[derive(Default)]
pub struct RuntimeFilters(Vec<RuntimeFilter>);

impl RuntimeFilters {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a filter that drops the rows whose integer `field` is NULL or not in `keys`.
    pub fn add(&mut self, field: Field, keys: Arc<IntSet>) {
        self.0.push(RuntimeFilter { field, keys, tested_row_count: 0.into(), passed_row_count: 0.into() });
    }

    /// Runs `evaluate` on the rows of `chunk` that pass every filter.
    pub fn with_matching_rows<'a, R>(&self, chunk: &Chunk<'a, '_>, evaluate: impl FnOnce(&Chunk<'a, '_>) -> R) -> R {
        if self.is_empty() {
            return evaluate(chunk);
        }
        record_code_path("a runtime filter");
        let mut filters = Vec::from_iter(&self.0);
        filters.sort_by_cached_key(|filter| filter.compute_pass_rate().to_bits());
        let mut selected = Vec::from_iter(0..chunk.len() as u32);
        for filter in filters {
            let mask = chunk.with_selection(&selected, |remaining| filter.test_rows(remaining));
            let matches = find_true_indices(&mask);
            selected = if selected.len() == chunk.len() { matches } else { gather_slice(&selected, &matches) };
            if filter.tested_row_count.load(Relaxed) < MAX_MEASURED_ROWS {
                filter.tested_row_count.fetch_add(mask.len(), Relaxed);
                filter.passed_row_count.fetch_add(selected.len(), Relaxed);
            }
        }
        chunk.with_selection(&selected, evaluate)
    }
}

impl RuntimeFilter {
    /// An untested filter has the rate 0, so that it runs first and is measured.
    fn compute_pass_rate(&self) -> f64 {
        self.passed_row_count.load(Relaxed) as f64 / self.tested_row_count.load(Relaxed).max(1) as f64
    }

    fn test_rows(&self, chunk: &Chunk) -> Vec<bool> {
        let PartialVector { vector, unparsed_indices } = match chunk.fields.block.typed {
            None => parse_column_fast(chunk, self.field, ParseMode::As(Type::BigInt)),
            Some(_) => match chunk.read_stored_column(self.field.column) {
                Ok(vector) => PartialVector { vector, unparsed_indices: Vec::new() },
                Err(_) => return vec![true; chunk.len()],
            },
        };
        let Vector { data: VectorData::Int(numbers), nulls } = vector else { return vec![true; chunk.len()] };
        let mut mask = self.keys.test_membership(&numbers);
        mask.iter_mut().zip(nulls).for_each(|(is_match, is_null)| *is_match &= !is_null);
        for index in unparsed_indices {
            let span = chunk.fields.span_accessor(self.field)(chunk.rows[index]);
            let text = chunk.fields.data.get(span.start as usize..span.end as usize);
            mask[index] = text.is_none_or(|text| !chunk.fields.dialect.is_null(text));
        }
        mask
    }
}
