//! A hash set that assigns consecutive IDs from 0 to distinct keys. Lookups are batched, so that their cache misses
//! overlap.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use foldhash::fast::RandomState;

use super::encoding::common_prefix_len;
use crate::runtime::arena::prefetch;
use crate::runtime::buffer::{Buffer, ByteStrings, load_prefix};

/// A table with at most this many slots fits in the CPU cache and needs no prefetching.
const MAX_CACHED_SLOTS: usize = 1 << 14;
const PREFETCH_DISTANCE: usize = 12;

/// Hashes keys for in-memory tables. Each hasher has a random seed, so no result may depend on hash values.
#[derive(Default)]
pub struct KeyHasher(RandomState);

impl KeyHasher {
    /// `key` must be padded. Short keys are hashed without branching on their exact length.
    #[inline(always)]
    pub fn hash(&self, (key, len): (&[u8], usize)) -> u64 {
        let mut hasher = self.0.build_hasher();
        if len <= MAX_SHORT_KEY_BYTES {
            hasher.write_u128(pack_short_key((key, len)));
        } else {
            hasher.write(&key[..len]);
        }
        hasher.finish()
    }
}

/// Maximum length of a key that fits in a `u128` together with its length.
pub const MAX_SHORT_KEY_BYTES: usize = 15;

/// Packs a padded key and its length into a `u128`. For keys of up to `MAX_SHORT_KEY_BYTES`, words are equal only if
/// the keys are.
#[inline(always)]
pub fn pack_short_key((key, len): (&[u8], usize)) -> u128 {
    static MASK_BYTES: [[u8; 16]; 2] = [[0xFF; 16], [0; 16]];
    let mask = u128::from_le_bytes(load_prefix(&MASK_BYTES.as_flattened()[16 - len.min(MAX_SHORT_KEY_BYTES)..]));
    u128::from_le_bytes(load_prefix(key)) & mask | (len.min(MAX_SHORT_KEY_BYTES + 1) as u128) << 120
}

pub struct KeySet {
    pub keys: ByteStrings,
    /// The result of `pack_short_key` for each key, so that comparing a short key takes one load.
    words: Vec<u128>,
    /// Open addressing with a load factor of at most 0.5. A slot is `hash << 32 | (id + 1)`, or 0 if empty.
    slots: Vec<u64>,
    /// The number of occupied slots.
    indexed_count: usize,
    hasher: KeyHasher,
}

impl Default for KeySet {
    fn default() -> Self {
        Self {
            keys: ByteStrings::default(),
            words: Vec::new(),
            slots: vec![0; 16],
            indexed_count: 0,
            hasher: KeyHasher::default(),
        }
    }
}

impl KeySet {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn memory_size(&self) -> usize {
        self.keys.data.len()
            + self.len() * size_of::<u32>()
            + size_of_val(&self.words[..])
            + size_of_val(&self.slots[..])
    }

    pub fn clear(&mut self) {
        self.keys.clear();
        self.words.clear();
        self.slots.fill(0);
        self.indexed_count = 0;
    }

    /// Replaces `ids` with the ID of each of `keys`, inserting the keys that are absent.
    pub fn insert_all(&mut self, keys: &ByteStrings, ids: &mut Vec<u32>) {
        self.insert_range(keys, 0..keys.len(), ids);
    }

    /// Replaces `ids` with the ID of each of `keys` in `range`, inserting the keys that are absent.
    pub fn insert_range(&mut self, keys: &ByteStrings, range: Range<usize>, ids: &mut Vec<u32>) {
        let data = keys.data.padded();
        let bounds = &keys.bounds[range.start..=range.end];
        let get_key = |&[start, end]: &[u32; 2]| (&data[start as usize..], (end - start) as usize);
        ids.clear();
        ids.extend(bounds.array_windows().map(|bounds| self.hash(get_key(bounds))));
        let should_prefetch = self.slots.len() > MAX_CACHED_SLOTS;
        for (index, bounds) in bounds.array_windows().enumerate() {
            if should_prefetch && index + 2 * PREFETCH_DISTANCE < ids.len() {
                // Two-stage prefetch: the slot of a key `2 * PREFETCH_DISTANCE` ahead, then the word that the slot of a
                // key `PREFETCH_DISTANCE` ahead refers to.
                let get_slot_index =
                    |steps: usize| ids[index + steps * PREFETCH_DISTANCE] as usize & (self.slots.len() - 1);
                prefetch(&self.slots, get_slot_index(2));
                prefetch(&self.words, (self.slots[get_slot_index(1)] as u32).saturating_sub(1) as usize);
            }
            let (hash, key) = (ids[index], get_key(bounds));
            ids[index] = self.probe(hash, key).unwrap_or_else(|empty_slot| self.insert_new(hash, key, empty_slot));
        }
    }

    #[inline(never)]
    fn insert_new(&mut self, hash: u32, (key, len): (&[u8], usize), empty_slot: usize) -> u32 {
        self.keys.data.extend_padded(key, len);
        self.words.resize(self.keys.len(), 0);
        self.keys.finish_item();
        self.words.push(pack_short_key((key, len)));
        self.slots[empty_slot] = u64::from(hash) << 32 | self.keys.len() as u64;
        self.indexed_count += 1;
        self.reserve(self.indexed_count);
        self.len() as u32 - 1
    }

    /// Returns a new ID for the key that `write_key` appends. No lookup finds that key.
    #[inline(always)]
    pub fn push_unindexed(&mut self, write_key: impl FnOnce(&mut Buffer)) -> u32 {
        write_key(&mut self.keys.data);
        self.keys.finish_item();
        self.len() as u32 - 1
    }

    /// Grows the table, so that `may_contain` has few false positives.
    pub fn reduce_load_factor(&mut self) {
        self.reserve((self.len() * 8).min(1 << 16));
    }

    /// Ensures capacity for a total of `key_count` keys.
    #[inline(always)]
    fn reserve(&mut self, key_count: usize) {
        // A small table has a lower load factor, because each collision costs a mispredicted branch.
        let required_slots = (key_count * 8).min(MAX_CACHED_SLOTS).max(key_count * 2);
        if required_slots > self.slots.len() {
            self.grow(required_slots.next_power_of_two());
        }
    }

    /// Branch-free pre-check: `false` means that no key with `hash` is present.
    #[inline(always)]
    pub fn may_contain(&self, hash: u32) -> bool {
        self.slots[hash as usize & (self.slots.len() - 1)] != 0
    }

    /// Returns the ID of `key`, if it is present.
    #[inline(always)]
    pub fn find(&self, hash: u32, key: (&[u8], usize)) -> Option<u32> {
        self.probe(hash, key).ok()
    }

    #[inline(always)]
    pub fn hash(&self, key: (&[u8], usize)) -> u32 {
        self.hasher.hash(key) as u32
    }

    /// Returns the ID of `key`, or as `Err` the index of the empty slot where it would be inserted.
    #[inline(always)]
    fn probe(&self, hash: u32, (key, len): (&[u8], usize)) -> Result<u32, usize> {
        let mut slot_index = hash as usize;
        loop {
            slot_index &= self.slots.len() - 1;
            let slot = self.slots[slot_index];
            if slot == 0 {
                return Err(slot_index);
            }
            let id = slot as u32 - 1;
            if (slot >> 32) as u32 == hash && self.words[id as usize] == pack_short_key((key, len)) {
                let is_equal = |(stored, stored_len)| stored_len == len && common_prefix_len(stored, key, len) == len;
                if len <= MAX_SHORT_KEY_BYTES || is_equal(self.keys.padded(id as usize)) {
                    return Ok(id);
                }
            }
            slot_index += 1;
        }
    }

    #[cold]
    fn grow(&mut self, slot_count: usize) {
        // Write the zeros explicitly: lazily zeroed pages that are read before they are written would fault twice.
        let mut slots = Vec::new();
        slots.resize(slot_count, std::hint::black_box(0));
        let mask = slots.len() - 1;
        for &slot in self.slots.iter().filter(|&&slot| slot != 0) {
            let mut slot_index = (slot >> 32) as usize & mask;
            while slots[slot_index] != 0 {
                slot_index = (slot_index + 1) & mask;
            }
            slots[slot_index] = slot;
        }
        self.slots = slots;
    }
}
