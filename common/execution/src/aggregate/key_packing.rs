//! Packs the keys of buffered rows into 64-bit codes, whose order is that of the encoded keys. Each key has a range of
//! bits, and the first key has the highest.

use hpipe_core::key::encoding::push_value;
use hpipe_core::key::{Key, KeySet};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::value::{Element, Value, Vector};

use super::interner::FIRST_CODE;
use super::row_buffer::{KeyBounds, KeyValues, RowBuffer};

pub struct KeyPacking(Vec<PackedKey>);

struct PackedKey {
    key: Key,
    bounds: KeyBounds,
    ranking: Option<Ranking>,
}

/// The order of an interned key's values, over all buffers.
struct Ranking {
    sorted_values: ByteStrings,
    /// For each buffer, the index in `sorted_values` of each of its codes.
    ranks: Vec<Vec<u32>>,
}

impl Ranking {
    fn new<'a>(value_lists: impl Iterator<Item = &'a ByteStrings>) -> Self {
        let mut distinct_values = KeySet::default();
        let mut ranks = Vec::new();
        for values in value_lists {
            distinct_values.insert_all(values, ranks.push_mut(Vec::new()));
        }
        let mut sorted_ids = Vec::from_iter(0..distinct_values.len());
        sorted_ids.sort_unstable_by_key(|&id| distinct_values.keys.get(id));
        let mut id_ranks = vec![0; sorted_ids.len()];
        (0..).zip(&sorted_ids).for_each(|(rank, &id)| id_ranks[id] = rank);
        ranks.iter_mut().flatten().for_each(|id| *id = id_ranks[*id as usize]);
        let mut sorted_values = ByteStrings::default();
        sorted_values.gather(&distinct_values.keys, sorted_ids.into_iter());
        Self { sorted_values, ranks }
    }
}

impl KeyPacking {
    /// Returns `None` if the keys of `buffers` need more than 64 bits.
    pub fn try_new(keys: &[Key], buffers: &[&RowBuffer]) -> Option<Self> {
        let pack_key = |(index, &key): (usize, &Key)| {
            if buffers[0].interned_keys[index].is_none() {
                let bounds = buffers.iter().fold(KeyBounds::EMPTY, |all, buffer| all.union(buffer.key_bounds[index]));
                return PackedKey { key, bounds, ranking: None };
            }
            let interned_keys = buffers.iter().flat_map(|buffer| &buffer.interned_keys[index]);
            let ranking = Ranking::new(interned_keys.map(|key| key.get_values()));
            let bounds = KeyBounds { min: 0, max: ranking.sorted_values.len() as i64 - 1, has_null: false };
            PackedKey { key, bounds, ranking: Some(ranking) }
        };
        let packed_keys = Vec::from_iter(keys.iter().enumerate().map(pack_key));
        (packed_keys.iter().map(|key| key.bounds.count_bits()).sum::<u32>() <= u64::BITS).then_some(Self(packed_keys))
    }

    /// Returns the code of each row of `keys`, which come from the buffer at `buffer_index`.
    pub fn pack_keys(&self, keys: Vec<KeyValues>, buffer_index: usize) -> Vec<u64> {
        let mut digit_lists = self.0.iter().zip(keys).map(|(key, values)| (key, key.to_digits(values, buffer_index)));
        let (_, mut codes) = digit_lists.next().expect("there is a key");
        for (key, digits) in digit_lists {
            let bit_count = key.bounds.count_bits();
            codes.iter_mut().zip(digits).for_each(|(code, digit)| *code = code.unbounded_shl(bit_count) | digit);
        }
        codes
    }

    /// Splits `codes` before their last key, which is an integer. Returns the code of each with that key's bits cleared, and
    /// its values.
    pub fn split_last_key(&self, codes: &[u64]) -> (Vec<u64>, Vector<'static>) {
        let key = self.0.last().expect("there is a key");
        let mask = !u64::MAX.unbounded_shl(key.bounds.count_bits());
        let numbers = codes.iter().map(|code| i64::from_value(key.to_value(code & mask)));
        (codes.iter().map(|code| code & !mask).collect(), Vector::from_options(numbers.collect()))
    }

    /// Replaces `out` with the encoding of the first `key_count` keys of each of `codes`.
    pub fn encode_keys(&self, codes: &[u64], key_count: usize, out: &mut ByteStrings) {
        let mut shift: u32 = self.0.iter().map(|key| key.bounds.count_bits()).sum();
        let bit_ranges = Vec::from_iter(self.0.iter().map(|key| {
            shift -= key.bounds.count_bits();
            (shift, !u64::MAX.unbounded_shl(key.bounds.count_bits()))
        }));
        out.clear();
        for code in codes {
            for (key, &(shift, mask)) in self.0[..key_count].iter().zip(&bit_ranges) {
                let digit = code.unbounded_shr(shift) & mask;
                match &key.ranking {
                    Some(ranking) => out.data.extend_short(ranking.sorted_values.get(digit as usize)),
                    None => push_value(&key.key, &key.to_value(digit), &mut out.data),
                }
            }
            out.finish_item();
        }
    }
}

impl PackedKey {
    /// Returns the digit of NULL, which is unused if there is no NULL, and that of the first number in the key's order.
    fn get_special_digits(&self) -> (u64, u64) {
        match self.key.nulls_first {
            true => (0, self.bounds.has_null.into()),
            false => (self.bounds.compute_span().wrapping_add(1), 0),
        }
    }

    fn to_digits(&self, KeyValues { numbers, nulls }: KeyValues, buffer_index: usize) -> Vec<u64> {
        let (KeyBounds { min, max, .. }, (null_digit, first_digit)) = (self.bounds, self.get_special_digits());
        let to_digit = |distance: i64| (distance as u64).wrapping_add(first_digit);
        let numbers = numbers.into_iter();
        let mut digits: Vec<u64> = match &self.ranking {
            Some(Ranking { ranks, .. }) => {
                numbers.map(|code| ranks[buffer_index][code as usize - FIRST_CODE as usize].into()).collect()
            }
            None if self.key.descending => numbers.map(|number| to_digit(max.wrapping_sub(number))).collect(),
            None => numbers.map(|number| to_digit(number.wrapping_sub(min))).collect(),
        };
        digits.iter_mut().zip(nulls).for_each(|(digit, is_null)| *digit = if is_null { null_digit } else { *digit });
        digits
    }

    /// A date is returned as its day number, which has the same encoding.
    #[inline(always)]
    fn to_value(&self, digit: u64) -> Value<'static> {
        let (null_digit, first_digit) = self.get_special_digits();
        let distance = digit.wrapping_sub(first_digit);
        match self.bounds {
            KeyBounds { has_null: true, .. } if digit == null_digit => Value::Null,
            KeyBounds { max, .. } if self.key.descending => Value::Int(max.wrapping_sub_unsigned(distance)),
            KeyBounds { min, .. } => Value::Int(min.wrapping_add_unsigned(distance)),
        }
    }
}
