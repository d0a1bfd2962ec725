//! One worker's evaluated keys and arguments, which are buffered while a hash table would have too many groups to stay in
//! the CPU cache. Every key is held as an integer: its value, or the code of its interned encoding. The argument of
//! DISTINCT aggregates is held as one more key.

use std::rc::Rc;

use foldhash::HashSet;
use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::key::encoding::push_value;
use hpipe_core::row::with_best_instruction_set;
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::resources::MB;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{Array, Type, Value, Vector, gather_slice};
use hpipe_expr::{Chunk, EvalResult};

use super::group_table::{EncodedRows, GroupTable};
use super::interner::InternedKeys;
use super::plan::Aggregation;
use super::record_writer::{RecordWriter, TableMemory};

/// A segment is later reordered within the CPU cache. It has this many blocks of rows, or `MAX_SEGMENT_BYTES`.
const SEGMENT_BLOCKS: usize = 8;
const MAX_SEGMENT_BYTES: usize = 4 * MB;
/// With more rows than this for each group, a hash table is faster, since few of its rows become records.
const MAX_ROWS_PER_GROUP: usize = 16;
/// The groups are estimated from those whose hash has this many leading zeros.
const SAMPLE_BITS: u32 = 6;
/// One thread sorts the distinct values of an interned key.
const MAX_INTERNED_VALUES: usize = 32 << 10;
/// The limit on the keys that are not integers.
const MAX_INTERNED_KEYS: usize = 2;

fn is_integer_key(key: &Key) -> bool {
    key.ty().is_int() || key.ty() == Type::Date
}

/// Returns the group keys, followed by a key for the argument of any DISTINCT aggregates.
pub fn list_buffered_keys(aggregation: &Aggregation) -> Vec<Key> {
    let distinct_key = aggregation.integer_distinct_index.map(|_| Key::ascending(0, Some(Type::BigInt)));
    aggregation.keys.iter().copied().chain(distinct_key).collect()
}

/// Whether the rows of `aggregation` can be buffered and partitioned.
pub fn can_buffer_rows(aggregation: &Aggregation) -> bool {
    let keys = list_buffered_keys(aggregation);
    let interned_count = keys.iter().filter(|key| !is_integer_key(key)).count();
    interned_count < keys.len()
        && interned_count <= MAX_INTERNED_KEYS
        && aggregation.has_distinct == aggregation.integer_distinct_index.is_some()
        && aggregation.grouping_sets.is_empty()
        && get_tuning().uses_partitioned_aggregation
}

/// The values that a key has had.
#[derive(Clone, Copy)]
pub struct KeyBounds {
    /// Greater than `max` while every value is NULL.
    pub min: i64,
    pub max: i64,
    pub has_null: bool,
}

impl KeyBounds {
    pub const EMPTY: Self = Self { min: i64::MAX, max: i64::MIN, has_null: false };

    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self { min: self.min.min(other.min), max: self.max.max(other.max), has_null: self.has_null || other.has_null }
    }

    pub fn compute_span(self) -> u64 {
        if self.min > self.max { 0 } else { self.max.abs_diff(self.min) }
    }

    /// The number of bits that distinguish the values. It may be 65.
    pub fn count_bits(self) -> u32 {
        (u128::from(self.compute_span()) + u128::from(self.has_null)).bit_width()
    }
}

/// The values of one key. The number of a NULL is 0.
#[derive(Default)]
pub struct KeyValues {
    pub numbers: Vec<i64>,
    /// Empty if no value is NULL.
    pub nulls: Vec<bool>,
}

impl KeyValues {
    fn from_vector(values: &Vector, ty: Type) -> Self {
        let mut numbers = match ty {
            Type::Date => values.elements::<i32>().iter().map(|&days| days.into()).collect(),
            _ => values.elements::<i64>().into_owned(),
        };
        let nulls = if values.nulls.contains(&true) { values.nulls.clone() } else { Vec::new() };
        numbers.iter_mut().zip(&nulls).for_each(|(number, &is_null)| *number = if is_null { 0 } else { *number });
        Self { numbers, nulls }
    }

    fn compute_bounds(&self) -> KeyBounds {
        let extend = |(min, max): (i64, i64), &number: &i64| (min.min(number), max.max(number));
        let empty_range = (KeyBounds::EMPTY.min, KeyBounds::EMPTY.max);
        let (min, max) = match &self.nulls[..] {
            [] => with_best_instruction_set(
                #[inline(always)]
                || self.numbers.iter().fold(empty_range, extend),
            ),
            nulls => {
                let non_null = self.numbers.iter().zip(nulls).filter(|(_, is_null)| !**is_null);
                non_null.map(|(number, _)| number).fold(empty_range, extend)
            }
        };
        KeyBounds { min, max, has_null: !self.nulls.is_empty() }
    }

    fn append(&mut self, other: &Self) {
        if !self.nulls.is_empty() || !other.nulls.is_empty() {
            self.nulls.resize(self.numbers.len(), false);
            self.nulls.extend_from_slice(&other.nulls);
            self.nulls.resize(self.numbers.len() + other.numbers.len(), false);
        }
        self.numbers.extend_from_slice(&other.numbers);
    }
}

/// The arguments of consecutive buffered rows.
#[derive(Default)]
pub struct ArgumentRows {
    /// The arguments of each aggregate, or none for a DISTINCT one.
    pub arrays: Vec<Vec<Array>>,
    /// Empty unless an aggregate reads them.
    pub ordinals: Vec<u64>,
}

impl ArgumentRows {
    pub fn memory_size(&self) -> usize {
        self.arrays.iter().flatten().map(Array::memory_size).sum::<usize>() + size_of_val(&self.ordinals[..])
    }

    /// Returns the arguments of each aggregate at the indices `rows`, and those rows' ordinals.
    pub fn gather(&self, rows: &[u32]) -> (Vec<Vec<Rc<Vector<'_>>>>, Vec<u64>) {
        let arguments =
            self.arrays.iter().map(|arrays| arrays.iter().map(|array| Rc::new(array.gather(rows))).collect());
        let ordinals = if self.ordinals.is_empty() { Vec::new() } else { gather_slice(&self.ordinals, rows) };
        (arguments.collect(), ordinals)
    }
}

#[derive(Default)]
pub struct Segment {
    pub keys: Vec<KeyValues>,
    pub arguments: ArgumentRows,
}

impl Segment {
    fn len(&self) -> usize {
        self.keys.first().map_or(0, |key| key.numbers.len())
    }

    fn memory_size(&self) -> usize {
        self.keys.iter().map(|key| size_of_val(&key.numbers[..]) + key.nulls.len()).sum::<usize>()
            + self.arguments.memory_size()
    }
}

pub struct RowBuffer {
    pub segments: Vec<Segment>,
    pub key_bounds: Vec<KeyBounds>,
    /// For each key, its distinct values unless it is an integer.
    pub interned_keys: Vec<Option<InternedKeys>>,
    sampled_hashes: HashSet<u64>,
    row_count: usize,
    segment_bytes: usize,
}

impl RowBuffer {
    pub fn new(aggregation: &Aggregation) -> Self {
        let keys = list_buffered_keys(aggregation);
        let create_interned_key =
            |(index, key): (usize, &Key)| (!is_integer_key(key)).then(|| InternedKeys::for_key(aggregation, index));
        Self {
            segments: Vec::new(),
            key_bounds: vec![KeyBounds::EMPTY; keys.len()],
            interned_keys: keys.iter().enumerate().map(create_interned_key).collect(),
            sampled_hashes: HashSet::default(),
            row_count: 0,
            segment_bytes: 0,
        }
    }

    pub fn memory_size(&self) -> usize {
        self.segment_bytes + self.interned_keys.iter().flatten().map(InternedKeys::memory_size).sum::<usize>()
    }

    /// Whether more rows should be buffered, and not aggregated in a hash table.
    pub fn is_effective(&self, memory: &TableMemory) -> bool {
        let estimated_group_count = (self.sampled_hashes.len() + 1) << SAMPLE_BITS;
        self.row_count <= estimated_group_count * MAX_ROWS_PER_GROUP
            && self.memory_size() <= memory.max_buffered_bytes
            && self.key_bounds.iter().map(|bounds| bounds.count_bits()).sum::<u32>() <= u64::BITS
            && self.interned_keys.iter().flatten().all(|key| key.get_values().len() <= MAX_INTERNED_VALUES)
    }

    /// Adds the rows of `chunk`, or none of them if one has an invalid value.
    pub fn add_rows(
        &mut self,
        aggregation: &Aggregation,
        chunk: &Chunk,
        ordinals: &[u64],
        memory: &TableMemory,
    ) -> EvalResult<()> {
        let mut keys = Vec::new();
        for (index, interned_key) in self.interned_keys[..aggregation.keys.len()].iter_mut().enumerate() {
            keys.push(match interned_key {
                Some(key) => {
                    let max_dictionary_len = memory.max_interner_bytes / MAX_INTERNED_KEYS / size_of::<u64>();
                    KeyValues { numbers: key.compute_codes(aggregation, chunk, max_dictionary_len)?, nulls: Vec::new() }
                }
                None => KeyValues::from_vector(
                    &*aggregation.key_exprs[index].evaluate(chunk)?,
                    aggregation.keys[index].ty(),
                ),
            });
        }
        let mut arguments = aggregation.evaluate_arguments(chunk)?;
        if let Some(index) = aggregation.integer_distinct_index {
            keys.push(KeyValues::from_vector(&arguments[index][0], Type::BigInt));
            aggregation.iter_distinct_indices().for_each(|index| arguments[index].clear());
        }
        self.sample_groups(&keys);
        for (bounds, key) in self.key_bounds.iter_mut().zip(&keys) {
            *bounds = bounds.union(key.compute_bounds());
        }
        self.row_count += chunk.len();

        let row_bytes = self.segment_bytes.div_ceil((self.row_count - chunk.len()).max(1)).max(1);
        let max_rows = (SEGMENT_BLOCKS * get_tuning().block_rows).min(MAX_SEGMENT_BYTES / row_bytes);
        let has_capacity =
            |segment: &Segment| segment.len() + chunk.len() <= max_rows && segment.memory_size() < MAX_SEGMENT_BYTES;
        let mut segment = self.segments.pop_if(|segment| has_capacity(segment)).unwrap_or_default();
        self.segment_bytes -= segment.memory_size();
        segment.keys.resize_with(keys.len(), KeyValues::default);
        // Growing by doubling would copy every row again. The first segment does grow, since the input may be small.
        let remaining_rows = if self.segments.is_empty() { 0 } else { max_rows.saturating_sub(segment.len()) };
        segment.keys.iter_mut().for_each(|buffered| buffered.numbers.reserve_exact(remaining_rows));
        segment.arguments.ordinals.reserve_exact(if ordinals.is_empty() { 0 } else { remaining_rows });
        segment.keys.iter_mut().zip(&keys).for_each(|(buffered, key)| buffered.append(key));
        segment.arguments.arrays.resize_with(arguments.len(), Vec::new);
        for (arrays, vectors) in segment.arguments.arrays.iter_mut().zip(arguments) {
            arrays.resize_with(vectors.len(), Array::default);
            for (array, values) in arrays.iter_mut().zip(vectors) {
                array.append(Rc::unwrap_or_clone(values).into());
                array.reserve(remaining_rows.saturating_sub(chunk.len()));
            }
        }
        segment.arguments.ordinals.extend_from_slice(ordinals);
        self.segment_bytes += segment.memory_size();
        self.segments.push(segment);
        Ok(())
    }

    fn sample_groups(&mut self, keys: &[KeyValues]) {
        const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
        // With a nonzero seed, the common key 0 is not always sampled.
        let mut hashes = vec![MULTIPLIER; keys[0].numbers.len()];
        for key in keys {
            for (hash, &number) in hashes.iter_mut().zip(&key.numbers) {
                *hash = (hash.rotate_left(u32::BITS) ^ number as u64).wrapping_mul(MULTIPLIER);
            }
        }
        self.sampled_hashes.extend(hashes.into_iter().filter(|hash| hash.leading_zeros() >= SAMPLE_BITS));
    }

    /// Aggregates the rows in `table`, which must have had no rows.
    pub fn drain_into(self, table: &mut GroupTable, writer: &mut RecordWriter) -> Result<()> {
        /// The size of a chunk, for which the table's limits are chosen.
        const STEP_ROWS: usize = 2048;
        let aggregation = writer.aggregation;
        let has_interned_keys = self.interned_keys.iter().any(Option::is_some);
        let mut encoded_keys = ByteStrings::default();
        for segment in self.segments {
            for rows in Vec::from_iter(0..segment.len() as u32).chunks(STEP_ROWS) {
                let gather_key = |key: &KeyValues| {
                    let numbers = gather_slice(&key.numbers, rows);
                    Rc::new(Vector::new(numbers, Vector::gather_nulls(&key.nulls, rows)))
                };
                let keys = Vec::from_iter(segment.keys.iter().map(gather_key));
                let (keys, distinct_argument) = keys.split_at(aggregation.keys.len());
                let encoded_rows = table.try_compute_slots(keys, rows.len()).unwrap_or_else(|| {
                    encode_buffered_keys((keys, &self.interned_keys), rows.len(), aggregation, &mut encoded_keys);
                    EncodedRows::All(0..rows.len())
                });
                let (mut arguments, ordinals) = segment.arguments.gather(rows);
                aggregation.iter_distinct_indices().for_each(|index| arguments[index] = distinct_argument.to_vec());
                table.add_rows(&encoded_keys, encoded_rows, &arguments, &ordinals, writer)?;
            }
        }
        if has_interned_keys {
            // Only an empty table can start to intern keys, and only without bypassing its hash table.
            table.flush_all(writer)?;
            *table = GroupTable::new(aggregation, false, writer.memory);
        } else {
            table.forgo_interner();
        }
        Ok(())
    }
}

fn encode_buffered_keys(
    (columns, interned_keys): (&[Rc<Vector>], &[Option<InternedKeys>]),
    row_count: usize,
    aggregation: &Aggregation,
    out: &mut ByteStrings,
) {
    out.clear();
    for row in 0..row_count {
        for ((values, interned_key), key) in columns.iter().zip(interned_keys).zip(&aggregation.keys) {
            match (interned_key, values.get(row)) {
                (Some(interned_key), Value::Int(code)) => out.data.extend(interned_key.get_value(code)),
                (_, value) => push_value(key, &value, &mut out.data),
            }
        }
        out.finish_item();
    }
}
