//! The non-NULL values of a flat Parquet column that is being written: their dictionary, plain encoding and range.

use std::hash::BuildHasher;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowPrimitiveType, Date32Type, Decimal128Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use foldhash::fast::RandomState;
use hpipe_core::key::KeySet;
use hpipe_core::row::with_best_instruction_set;
use hpipe_core::runtime::buffer::{ByteStrings, copy_padded};
use hpipe_core::value::{compare_text, filter_by_mask, find_true_indices, flip_negative_bits};
use parquet::data_type::{ByteArray, FixedLenByteArray};
use parquet::file::statistics::{Statistics, ValueStatistics};

use super::times::INT96_LEN;

/// A longer minimum or maximum would inflate the footer, so it is omitted.
const MAX_STATISTIC_BYTES: usize = 256;

/// Holds the values of the current page, and the dictionary and the range of the column chunk.
pub trait ColumnValues: Send {
    fn append_array(&mut self, array: &ArrayRef);

    /// The size of the page's values in the plain encoding.
    fn get_plain_size(&self) -> usize;

    /// Appends the dictionary index of each value of the page that `indices` lacks.
    fn intern_values(&mut self, indices: &mut Vec<u32>);

    /// The number of entries of the dictionary, and their size in the plain encoding.
    fn get_dictionary_size(&self) -> (usize, usize);

    /// Empties the page. If there is an `out`, first appends the plain encoding of the values to it.
    fn finish_page(&mut self, out: Option<&mut Vec<u8>>);

    /// Returns the plain encoding of the first `entry_count` entries, and the statistics.
    fn finish_chunk(self: Box<Self>, entry_count: usize, null_count: u64) -> (Vec<u8>, Statistics);
}

/// Returns `None` for a type that only the library's writer encodes.
pub fn create_column_values(data_type: &DataType, byte_width: usize) -> Option<Box<dyn ColumnValues>> {
    let layout = match *data_type {
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Date32 => WordLayout::Int32,
        DataType::Int64 => WordLayout::Int64,
        DataType::Float64 => WordLayout::Double,
        DataType::Decimal128(..=18, _) => WordLayout::Decimal(byte_width),
        DataType::FixedSizeBinary(INT96_LEN) => return Some(Box::<Int96Values>::default()),
        DataType::Utf8 | DataType::Binary => return Some(Box::<TextValues>::default()),
        _ => return None,
    };
    Some(Box::new(WordValues::new(layout)))
}

fn list_null_flags(array: &ArrayRef) -> Option<Vec<bool>> {
    (array.null_count() > 0).then(|| (0..array.len()).map(|index| array.is_null(index)).collect())
}

#[derive(Clone, Copy, PartialEq)]
enum WordLayout {
    Int32,
    Int64,
    /// The word has the double's bits.
    Double,
    /// A big-endian unscaled value of this many bytes.
    Decimal(usize),
}

impl WordLayout {
    fn get_width(self) -> usize {
        match self {
            Self::Int32 => size_of::<i32>(),
            Self::Int64 | Self::Double => size_of::<i64>(),
            Self::Decimal(width) => width,
        }
    }

    fn write_plain(self, words: &[i64], out: &mut Vec<u8>) {
        match self {
            Self::Int32 => out.extend(words.iter().flat_map(|&word| (word as i32).to_le_bytes())),
            Self::Int64 | Self::Double => out.extend(words.iter().flat_map(|word| word.to_le_bytes())),
            Self::Decimal(width) => {
                let start = out.len();
                out.resize(start + words.len() * width + size_of::<i64>(), 0);
                for (index, word) in words.iter().enumerate() {
                    let bytes = (word << (8 * (size_of::<i64>() - width))).to_be_bytes();
                    out[start + index * width..][..bytes.len()].copy_from_slice(&bytes);
                }
                out.truncate(start + words.len() * width);
            }
        }
    }
}

/// Numbers and dates, each held as 64 bits.
struct WordValues {
    layout: WordLayout,
    words: Vec<i64>,
    entries: Vec<i64>,
    /// Open addressing. A slot is an index in `entries` plus 1, or 0.
    slots: Vec<u32>,
    hasher: RandomState,
    /// The least and the greatest word, or for doubles the result of `flip_negative_bits`.
    range: (i64, i64),
}

impl WordValues {
    const SLOTS_PER_ENTRY: usize = 4;

    fn new(layout: WordLayout) -> Self {
        let (words, entries, slots) = (Vec::new(), Vec::new(), vec![0; 64]);
        Self { layout, words, entries, slots, hasher: RandomState::default(), range: (i64::MAX, i64::MIN) }
    }

    fn append_words<T: ArrowPrimitiveType>(&mut self, array: &ArrayRef, to_word: impl Fn(T::Native) -> i64) {
        let words = array.as_primitive::<T>().values().iter().map(|&value| to_word(value));
        match list_null_flags(array) {
            Some(nulls) => self.words.extend(words.zip(nulls).filter(|(_, is_null)| !is_null).map(|(word, _)| word)),
            None => self.words.extend(words),
        }
    }

    #[inline(always)]
    fn find_first_slot(&self, word: i64) -> usize {
        self.hasher.hash_one(word) as usize & (self.slots.len() - 1)
    }

    /// Returns the index of the slot that has `word`, or of the empty slot where it belongs.
    #[inline(always)]
    fn find_slot(&self, word: i64) -> usize {
        let mask = self.slots.len() - 1;
        let mut index = self.find_first_slot(word);
        while self.slots[index] != 0 && self.entries[self.slots[index] as usize - 1] != word {
            index = (index + 1) & mask;
        }
        index
    }

    #[inline(never)]
    fn insert_entry(&mut self, word: i64, slot_index: usize) -> u32 {
        self.entries.push(word);
        self.slots[slot_index] = self.entries.len() as u32;
        if self.entries.len() * Self::SLOTS_PER_ENTRY > self.slots.len() {
            self.slots = vec![0; self.slots.len() * 4];
            for index in 0..self.entries.len() {
                let slot_index = self.find_slot(self.entries[index]);
                self.slots[slot_index] = index as u32 + 1;
            }
        }
        self.entries.len() as u32
    }

    fn build_statistics(&self, null_count: u64) -> Statistics {
        fn build<T>(range: Option<[T; 2]>, null_count: u64, has_signed_order: bool) -> ValueStatistics<T> {
            let (min, max) = range.map(|[min, max]| (min, max)).unzip();
            ValueStatistics::new(min, max, None, Some(null_count), false)
                .with_backwards_compatible_min_max(has_signed_order)
        }
        let range = Some(self.range).filter(|(min, max)| min <= max).map(<[i64; 2]>::from);
        match self.layout {
            WordLayout::Int32 => {
                Statistics::Int32(build(range.map(|words| words.map(|word| word as i32)), null_count, true))
            }
            WordLayout::Int64 => Statistics::Int64(build(range, null_count, true)),
            WordLayout::Double => {
                // The specification has no order for NaN, and requires a zero minimum negative and a zero maximum positive.
                let numbers = range.map(|keys| keys.map(|key| f64::from_bits(flip_negative_bits(key) as u64)));
                let numbers = numbers.filter(|[min, max]| !min.is_nan() && !max.is_nan());
                Statistics::Double(build(numbers.map(|[min, max]| [-(0.0 - min), max + 0.0]), null_count, true))
            }
            WordLayout::Decimal(width) => {
                let to_bytes =
                    |word: i64| FixedLenByteArray::from(word.to_be_bytes()[size_of::<i64>() - width..].to_vec());
                Statistics::FixedLenByteArray(build(range.map(|words| words.map(to_bytes)), null_count, false))
            }
        }
    }
}

impl ColumnValues for WordValues {
    fn append_array(&mut self, array: &ArrayRef) {
        let start = self.words.len();
        match array.data_type() {
            DataType::Int8 => self.append_words::<Int8Type>(array, i64::from),
            DataType::Int16 => self.append_words::<Int16Type>(array, i64::from),
            DataType::Int32 => self.append_words::<Int32Type>(array, i64::from),
            DataType::Date32 => self.append_words::<Date32Type>(array, i64::from),
            DataType::Int64 => self.append_words::<Int64Type>(array, i64::from),
            DataType::Float64 => self.append_words::<Float64Type>(array, |number| number.to_bits() as i64),
            _ => self.append_words::<Decimal128Type>(array, |unscaled| unscaled as i64),
        }
        let (words, range, is_double) = (&self.words[start..], self.range, self.layout == WordLayout::Double);
        self.range = with_best_instruction_set(
            #[inline(always)]
            || {
                let keys = words.iter().map(|&word| if is_double { flip_negative_bits(word) } else { word });
                keys.fold(range, |(min, max), key| (min.min(key), max.max(key)))
            },
        );
    }

    fn get_plain_size(&self) -> usize {
        self.words.len() * self.layout.get_width()
    }

    fn intern_values(&mut self, indices: &mut Vec<u32>) {
        // Most words are in their first slot. This pass has no branch that depends on them, so its cache misses overlap.
        let start = indices.len();

        let Self { words, entries, slots, .. } = &*self;
        indices.extend(words[start..].iter().map(|&word| slots[self.find_first_slot(word)].saturating_sub(1)));
        let misses = Vec::from_iter(
            words[start..]
                .iter()
                .zip(&indices[start..])
                .map(|(word, &index)| entries.get(index as usize) != Some(word)),
        );
        for position in find_true_indices(&misses).into_iter().map(|offset| start + offset as usize) {
            let slot_index = self.find_slot(self.words[position]);
            indices[position] = match self.slots[slot_index] {
                0 => self.insert_entry(self.words[position], slot_index) - 1,
                slot => slot - 1,
            };
        }
    }

    fn get_dictionary_size(&self) -> (usize, usize) {
        (self.entries.len(), self.entries.len() * self.layout.get_width())
    }

    fn finish_page(&mut self, out: Option<&mut Vec<u8>>) {
        if let Some(out) = out {
            self.layout.write_plain(&self.words, out);
        }
        self.words.clear();
    }

    fn finish_chunk(self: Box<Self>, entry_count: usize, null_count: u64) -> (Vec<u8>, Statistics) {
        let mut dictionary = Vec::new();
        self.layout.write_plain(&self.entries[..entry_count], &mut dictionary);
        (dictionary, self.build_statistics(null_count))
    }
}

/// The plain encoding of a page of timestamps. They have no dictionary and no range.
#[derive(Default)]
struct Int96Values(Vec<u8>);

impl ColumnValues for Int96Values {
    fn append_array(&mut self, array: &ArrayRef) {
        let array = array.as_fixed_size_binary();
        match array.null_count() {
            0 => self.0.extend_from_slice(&array.value_data()[..array.len() * INT96_LEN as usize]),
            _ => array.iter().flatten().for_each(|bytes| self.0.extend_from_slice(bytes)),
        }
    }

    fn get_plain_size(&self) -> usize {
        self.0.len()
    }

    fn intern_values(&mut self, _: &mut Vec<u32>) {
        unreachable!("fixed-length arrays have no dictionary")
    }

    fn get_dictionary_size(&self) -> (usize, usize) {
        (0, 0)
    }

    fn finish_page(&mut self, out: Option<&mut Vec<u8>>) {
        out.expect("fixed-length arrays have no dictionary").append(&mut self.0);
    }

    fn finish_chunk(self: Box<Self>, _: usize, null_count: u64) -> (Vec<u8>, Statistics) {
        (Vec::new(), Statistics::fixed_len_byte_array(None, None, None, Some(null_count), false))
    }
}

#[derive(Default)]
struct TextValues {
    texts: ByteStrings,
    entries: KeySet,
    range: Option<[Vec<u8>; 2]>,
}

/// Appends the first `count` of `texts` in the plain encoding, and extends `range` to them.
fn write_plain_texts(texts: &ByteStrings, count: usize, range: &mut Option<[Vec<u8>; 2]>, out: &mut Vec<u8>) {
    let mut end = out.len();
    out.resize(end + texts.bounds[count] as usize + count * size_of::<u32>() + 32, 0);
    for (text, len) in texts.iter_padded().take(count) {
        out[end..][..size_of::<u32>()].copy_from_slice(&(len as u32).to_le_bytes());
        end += size_of::<u32>() + copy_padded(&mut out[end + size_of::<u32>()..], text, len);
    }
    out.truncate(end);
    for text in texts.iter().take(count) {
        let [min, max] = range.get_or_insert_with(|| [text.to_vec(), text.to_vec()]);
        if compare_text(text, min).is_lt() {
            text.clone_into(min);
        } else if compare_text(text, max).is_gt() {
            text.clone_into(max);
        }
    }
}

impl ColumnValues for TextValues {
    fn append_array(&mut self, array: &ArrayRef) {
        let (offsets, bytes) = match array.as_string_opt::<i32>() {
            Some(strings) => (strings.value_offsets(), strings.value_data()),
            None => (array.as_binary::<i32>().value_offsets(), array.as_binary::<i32>().value_data()),
        };
        // `build_array` gives a NULL no bytes, so the other values are contiguous.
        let shift = (self.texts.data.len() as u32).wrapping_sub(offsets[0] as u32);
        self.texts.data.extend(&bytes[offsets[0] as usize..offsets[array.len()] as usize]);
        let ends = offsets[1..].iter().map(|&end| (end as u32).wrapping_add(shift));
        match list_null_flags(array) {
            Some(nulls) => self.texts.bounds.extend(filter_by_mask(ends, &nulls, false)),
            None => self.texts.bounds.extend(ends),
        }
    }

    fn get_plain_size(&self) -> usize {
        self.texts.data.len() + self.texts.len() * size_of::<u32>()
    }

    fn intern_values(&mut self, indices: &mut Vec<u32>) {
        let mut new_indices = Vec::new();
        self.entries.insert_range(&self.texts, indices.len()..self.texts.len(), &mut new_indices);
        indices.extend(new_indices);
    }

    fn get_dictionary_size(&self) -> (usize, usize) {
        (self.entries.len(), self.entries.keys.data.len() + self.entries.len() * size_of::<u32>())
    }

    fn finish_page(&mut self, out: Option<&mut Vec<u8>>) {
        if let Some(out) = out {
            write_plain_texts(&self.texts, self.texts.len(), &mut self.range, out);
        }
        self.texts.clear();
    }

    fn finish_chunk(self: Box<Self>, entry_count: usize, null_count: u64) -> (Vec<u8>, Statistics) {
        let Self { entries, mut range, .. } = *self;
        let mut dictionary = Vec::new();
        write_plain_texts(&entries.keys, entry_count, &mut range, &mut dictionary);
        let range = range.filter(|bounds| bounds.iter().all(|bound| bound.len() <= MAX_STATISTIC_BYTES));
        let (min, max) = range.map(|[min, max]| (ByteArray::from(min), ByteArray::from(max))).unzip();
        (dictionary, Statistics::byte_array(min, max, None, Some(null_count), false))
    }
}
