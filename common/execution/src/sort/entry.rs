//! The sort entry: the 16 bytes that are moved instead of each row.
//!
//! ```text
//!  127           48      47      46        11  10      0
//! [  key window   ] [truncated] [ row offset ] [ length ]
//! ```
//!
//! A key window is a fixed-width abbreviation of a key, relative to the common prefix of a sample of the keys. For a
//! key that starts with the prefix, it is one code byte and the next nine bytes of the key. For any other key, the code
//! byte encodes the offset of the first mismatch and whether the key sorts below or above the prefix. Windows compare
//! in the same order as their keys, and a common prefix of any length uses no window bits. Keys with equal windows are
//! equal unless `TRUNCATED_FLAG` is set; then their windows are recomputed against the common prefix of the tied keys.

use hpipe_core::key::encoding::common_prefix_len;
use hpipe_core::runtime::buffer::load_prefix;

pub type Entry = u128;

pub const WINDOW_SHIFT: u32 = 48;
const TRUNCATED_FLAG: Entry = 1 << 47;
const LEN_BITS: u32 = 11;

/// The maximum value of the length field. Rows of at least this many bytes have their length in `RowStore::long_rows`.
pub const LONG_ROW_LEN: usize = (1 << LEN_BITS) - 1;

/// The maximum size of an in-memory run. It is below the 64 GB that row offsets can address, because the blocks that
/// are in flight when a run reaches this size are still added to it.
pub const MAX_RUN_BYTES: usize = if usize::BITS > 32 { (48u64 << 30) as usize } else { 1 << 30 };

/// The memory in bytes of a run with `row_count` rows totalling `byte_count` bytes. Adds 1/8 of the entries' size for
/// the leaves' range lists.
pub fn estimate_run_size(byte_count: usize, row_count: usize) -> usize {
    byte_count + row_count * (size_of::<Entry>() / 8 * 9)
}

#[inline(always)]
pub fn encode_row_location(offset: usize, len: usize) -> Entry {
    (offset as Entry) << LEN_BITS | len.min(LONG_ROW_LEN) as Entry
}

/// Returns the payload, the bits below `TRUNCATED_FLAG`: either a row's offset and length, or an index.
#[inline(always)]
pub fn get_payload(entry: Entry) -> usize {
    (entry & (TRUNCATED_FLAG - 1)) as usize
}

#[inline(always)]
pub fn with_payload(entry: Entry, payload: Entry) -> Entry {
    entry & !(TRUNCATED_FLAG - 1) | payload
}

#[inline(always)]
pub fn get_row_offset(entry: Entry) -> usize {
    ((entry & (TRUNCATED_FLAG - 1)) >> LEN_BITS) as usize
}

/// The row's length, saturated at `LONG_ROW_LEN`.
#[inline(always)]
pub fn get_inline_len(entry: Entry) -> usize {
    entry as usize & LONG_ROW_LEN
}

/// An `Entry`, or a narrower value that can be widened to one.
pub trait Sortable: bytemuck::Pod + Ord + Send + Sync {
    fn to_entry(self) -> Entry;

    /// Returns the head: the most significant 64 bits of the key window. A head is never `u64::MAX`.
    #[inline(always)]
    fn get_head(self) -> u64 {
        (self.to_entry() >> 64) as u64
    }
}

impl Sortable for Entry {
    #[inline(always)]
    fn to_entry(self) -> Entry {
        self
    }
}

#[inline(always)]
pub fn is_truncated(entry: Entry) -> bool {
    entry & TRUNCATED_FLAG != 0
}

/// A key or key prefix, as a slice that extends into readable padding, and its length without the padding.
pub type PaddedKey<'a> = (&'a [u8], usize);

/// Returns the longest common prefix of `keys`, which must not be empty.
pub fn find_common_prefix<'a>(keys: impl Iterator<Item = PaddedKey<'a>>) -> PaddedKey<'a> {
    keys.reduce(|(prefix, len), (key, key_len)| (prefix, common_prefix_len(prefix, key, len.min(key_len))))
        .expect("`keys` is not empty")
}

/// Returns `entry` with its window recomputed from `key`, relative to `prefix`.
#[inline(always)]
pub fn with_window(entry: Entry, (key, len): PaddedKey, (prefix, prefix_len): PaddedKey) -> Entry {
    const PREFIX_MATCH_CODE: u8 = 0x80;
    let common_len = if prefix_len == 0 { 0 } else { common_prefix_len(key, prefix, prefix_len) };
    let window = if common_len == prefix_len {
        pack_window(PREFIX_MATCH_CODE, &key[common_len..], len - common_len)
    } else {
        compute_mismatch_window((key, len), prefix, common_len)
    };
    window | entry & (TRUNCATED_FLAG - 1)
}

#[inline(always)]
fn pack_window(code_byte: u8, padded_key: &[u8], len: usize) -> Entry {
    /// Indexed by key length: the mask of the window bits that the key fills, and the value of `TRUNCATED_FLAG`.
    const MASKS: [(Entry, Entry); 11] = {
        let mut masks = [(0, 0); 11];
        let mut len = 1;
        while len < masks.len() {
            masks[len] = if len > 9 { (masks[9].0, TRUNCATED_FLAG) } else { (!(Entry::MAX >> (8 * len)) >> 8, 0) };
            len += 1;
        }
        masks
    };
    let (mask, truncated_flag) = MASKS[len.min(10)];
    Entry::from(code_byte) << 120 | Entry::from_be_bytes(load_prefix(padded_key)) >> 8 & mask | truncated_flag
}

/// Computes the window of a key that first differs from `prefix` at offset `common_len`.
#[inline(never)]
fn compute_mismatch_window((key, len): PaddedKey, prefix: &[u8], common_len: usize) -> Entry {
    const MIN_LONG_MATCH_LEN: usize = 0x7D;
    // Among keys below the prefix, a longer match sorts higher; among keys above it, lower. No code byte is 0xFF, so
    // `u64::MAX` is a sentinel above every head.
    let inversion_mask = 0u32.wrapping_sub((key[common_len] > prefix[common_len]).into());
    if common_len < MIN_LONG_MATCH_LEN {
        return pack_window((common_len + 1) as u8 ^ inversion_mask as u8, &key[common_len..], len - common_len);
    }
    let mut window_bytes = [0; 20];
    window_bytes[..4].copy_from_slice(&(common_len as u32 ^ inversion_mask).to_be_bytes());
    window_bytes[4..].copy_from_slice(&key[common_len..common_len + 16]);
    pack_window((MIN_LONG_MATCH_LEN + 1) as u8 ^ inversion_mask as u8, &window_bytes, len - common_len + 4)
}

/// Yields each range of `sorted` whose windows are equal and truncated, so that the full keys may still differ.
pub fn find_unresolved_ties(sorted: &[Entry]) -> impl Iterator<Item = std::ops::Range<usize>> {
    let has_equal_window = |a: Entry, b: Entry| (a ^ b) >> WINDOW_SHIFT == 0;
    let mut scan_index = 0;
    std::iter::from_fn(move || {
        let start = scan_index
            + sorted[scan_index..].array_windows().position(|&[a, b]| is_truncated(a) & has_equal_window(a, b))?;
        scan_index =
            start + sorted[start..].iter().take_while(|&&entry| has_equal_window(entry, sorted[start])).count();
        Some(start..scan_index)
    })
}
