//! A direct-mapped cache from raw key values to group indices. A hit needs no parsing, key encoding or hash table
//! probe.
//!
//! Each short value is packed into one 128-bit word. Every stage is a branch-free loop over one column:
//!
//! ```text
//! values ──▶ words ── hash ──▶ slots ──▶ entries ── same words? ──▶ groups, and the misses
//! ```
//!
//! Equal words mean equal keys. Equal keys may have different words, as `7` and `007` do. Each distinct word then has a
//! separate entry for the same group.

use hpipe_core::key::{MAX_SHORT_KEY_BYTES, pack_short_key};
use hpipe_core::row::scan::Span;
use hpipe_core::runtime::buffer::load_prefix;
use hpipe_core::value::{VectorData, find_true_indices};
use hpipe_expr::Chunk;

use super::keys::KeyColumn;

const SLOT_COUNT: usize = 1 << 16;
/// Limits the load factor to 1/4. Above that, too many keys would collide with an occupied slot.
const MAX_ENTRIES: usize = SLOT_COUNT / 4;
/// The initial and maximum value of `GroupCache::hit_balance`. The cache is dropped once misses exceed hits by this
/// count.
const MAX_HIT_BALANCE: isize = 2 * MAX_ENTRIES as isize;

/// Up to 15 bytes of text with the length in the top byte, or a typed value with one of the tags below in the top byte.
type Word = u128;
const NULL_TAG: Word = 0x20 << 120;
const INT_TAG: Word = 0x21 << 120;
const DOUBLE_TAG: Word = 0x22 << 120;
const DECIMAL_TAG: Word = 0x23 << 120;
const TIME_TAG: Word = 0x24 << 120;
/// Marks parsed text. It must not match raw field bytes, which differ from the parsed text if the field is quoted.
const PARSED_FLAG: Word = 0x40 << 120;
/// Marks a value that does not fit in a word. Such a word is never inserted into the cache.
const TOO_LONG_FLAG: Word = (MAX_SHORT_KEY_BYTES as Word + 1) << 120;

/// The words of one key column. A constant key has no words.
#[derive(Default)]
struct ColumnWords {
    row_words: Vec<Word>,
    entry_words: Vec<Word>,
}

pub struct GroupCache {
    /// The entry index for each hash slot, or 0 if the slot is empty. Entries are not evicted, so a key whose slot is
    /// occupied always misses.
    slots: Box<[u16; SLOT_COUNT]>,
    columns: Vec<ColumnWords>,
    /// The group index of each entry. Entry 0 is a sentinel for a miss.
    entry_groups: Vec<u32>,
    /// Incremented for each hit, up to `MAX_HIT_BALANCE`, and decremented for each miss.
    hit_balance: isize,
    /// The key hash of each row of the current chunk.
    hashes: Vec<u64>,
    /// The entry index of each row of the current chunk, or 0 for a miss.
    row_entries: Vec<u16>,
}

impl GroupCache {
    pub fn new(key_count: usize) -> Self {
        Self {
            slots: Box::new([0; SLOT_COUNT]),
            columns: (0..key_count)
                .map(|_| ColumnWords { entry_words: vec![TOO_LONG_FLAG], ..ColumnWords::default() })
                .collect(),
            entry_groups: vec![0],
            hit_balance: MAX_HIT_BALANCE,
            hashes: Vec::new(),
            row_entries: Vec::new(),
        }
    }

    /// Estimates the maximum size in bytes of a cache for `key_count` key columns.
    pub fn max_memory_size(key_count: usize) -> usize {
        SLOT_COUNT * size_of::<u16>() + MAX_ENTRIES * (key_count * size_of::<Word>() + size_of::<u32>())
    }

    pub fn is_effective(&self) -> bool {
        self.hit_balance > 0
    }

    /// Removes all entries. Must be called whenever group indices are reassigned.
    pub fn clear(&mut self) {
        self.slots.fill(0);
        self.entry_groups.truncate(1);
        self.columns.iter_mut().for_each(|column| column.entry_words.truncate(1));
    }

    /// Replaces `groups` with the group index of each row of `chunk`. Returns the positions of the cache misses, for
    /// which the values in `groups` are unspecified.
    pub fn look_up(&mut self, keys: &[KeyColumn], chunk: &Chunk, groups: &mut Vec<u32>) -> Vec<u32> {
        let Self { slots, columns, hashes, row_entries, .. } = self;
        hashes.clear();
        hashes.resize(chunk.len(), 0);
        for (ColumnWords { row_words, .. }, key) in columns.iter_mut().zip(keys) {
            pack_column(key, chunk, row_words);
            hashes.iter_mut().zip(&*row_words).for_each(|(hash, &word)| *hash = mix_hash(*hash, word));
        }
        row_entries.clear();
        let slots = &**slots;
        row_entries.extend(hashes.iter().map(move |&hash| slots[compute_slot(hash)]));
        for ColumnWords { row_words, entry_words } in &*columns {
            let cached_words = &entry_words[..];
            for (entry, &word) in row_entries.iter_mut().zip(row_words) {
                *entry = std::hint::select_unpredictable(cached_words[usize::from(*entry)] == word, *entry, 0);
            }
        }
        groups.clear();
        let entry_groups = &self.entry_groups[..];
        groups.extend(row_entries.iter().map(move |&entry| entry_groups[usize::from(entry)]));
        let build_miss_mask = || Vec::from_iter(row_entries.iter().map(|&entry| entry == 0));
        let miss_positions = if row_entries.contains(&0) { find_true_indices(&build_miss_mask()) } else { Vec::new() };
        self.hit_balance =
            MAX_HIT_BALANCE.min(self.hit_balance + chunk.len() as isize - 2 * miss_positions.len() as isize);
        miss_positions
    }

    /// Caches `group` for the row at `row_index`, which the last `look_up` missed. Does nothing if the cache is full,
    /// the slot is occupied or a key value is too long.
    #[inline]
    pub fn insert(&mut self, row_index: usize, group: u32) {
        if self.entry_groups.len() < MAX_ENTRIES
            && let slot @ 0 = &mut self.slots[compute_slot(self.hashes[row_index])]
            && self
                .columns
                .iter()
                .all(|column| column.row_words.get(row_index).is_none_or(|word| word & TOO_LONG_FLAG == 0))
        {
            *slot = self.entry_groups.len() as u16;
            self.entry_groups.push(group);
            self.columns.iter_mut().for_each(|column| column.entry_words.extend(column.row_words.get(row_index)));
        }
    }
}

/// Mixes `word` into `hash`. No random seed is needed, since a collision only causes a cache miss.
#[inline(always)]
fn mix_hash(hash: u64, word: Word) -> u64 {
    let [low, high] = [hash ^ word as u64 ^ 0x243F_6A88_85A3_08D3, (word >> 64) as u64 ^ 0x9E37_79B9_7F4A_7C15];
    let product = u128::from(low) * u128::from(high);
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn compute_slot(hash: u64) -> usize {
    (hash.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - SLOT_COUNT.ilog2())) as usize
}

/// Replaces `words` with one word for each row of `chunk`. Leaves `words` unchanged for a constant `key`.
fn pack_column(key: &KeyColumn, chunk: &Chunk, words: &mut Vec<Word>) {
    let values = match key {
        KeyColumn::Values(values) => values,
        KeyColumn::Constant(_) => return,
        KeyColumn::RawField(field, _) => {
            let (data, get_span) = (chunk.fields.data, chunk.fields.span_accessor(*field));
            words.resize(chunk.len(), 0);
            for (word, &row) in words.iter_mut().zip(&chunk.rows) {
                let Span { start, end } = get_span(row);
                *word = pack_short_key((&data[start as usize..], (end - start) as usize));
            }
            return;
        }
    };
    words.clear();
    let to_word = |number: i64| Word::from(number as u64);
    match &values.data {
        VectorData::Text(elements) => words.extend(elements.iter().map(|text| PARSED_FLAG | pack_text(text))),
        VectorData::Boolean(elements) => words.extend(elements.iter().map(|&value| INT_TAG | Word::from(value))),
        VectorData::Int(elements) => words.extend(elements.iter().map(|&number| INT_TAG | to_word(number))),
        VectorData::Double(elements) => {
            words.extend(elements.iter().map(|number| DOUBLE_TAG | Word::from(number.to_bits())))
        }
        VectorData::Decimal64(elements) => words
            .extend(elements.iter().map(|value| DECIMAL_TAG | Word::from(value.scale) << 64 | to_word(value.unscaled))),
        VectorData::Date(elements) => {
            words.extend(elements.iter().map(|&days| TIME_TAG | to_word(i64::from(days) * 86_400)))
        }
        VectorData::Timestamp(elements) => {
            words.extend(elements.iter().map(|value| TIME_TAG | Word::from(value.nanos) << 64 | to_word(value.seconds)))
        }
        VectorData::Any(_) | VectorData::Nested(_) => words.resize(values.len(), TOO_LONG_FLAG),
    }
    words.iter_mut().zip(&values.nulls).for_each(|(word, &is_null)| *word = if is_null { NULL_TAG } else { *word });
}

/// Packs `text` into a word without reading past its end. The loads from its start and end overlap, and together cover
/// every byte.
#[inline(always)]
fn pack_text(text: &[u8]) -> Word {
    let len = text.len();
    let bytes = match len {
        0 => 0,
        1..4 => u32::from_le_bytes([text[0], text[len / 2], text[len - 1], 0]).into(),
        4..8 => {
            Word::from(u32::from_le_bytes(load_prefix(text)))
                | Word::from(u32::from_le_bytes(load_prefix(&text[len - 4..]))) << 64
        }
        8..=MAX_SHORT_KEY_BYTES => {
            Word::from(u64::from_le_bytes(load_prefix(text)))
                | Word::from(u64::from_le_bytes(load_prefix(&text[len - 8..])) >> 8) << 64
        }
        _ => return TOO_LONG_FLAG,
    };
    bytes | (len as Word) << 120
}
