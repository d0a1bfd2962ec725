//! Encodes each row that consists of one short key as a 64-bit word, losslessly and preserving order. A column of IDs
//! or codes can then be sorted without retaining its text.

use super::Key;
use crate::row::Dialect;
use crate::runtime::buffer::{Buffer, ByteStrings, copy_padded, load_prefix};
use crate::value::{MAX_INT_TEXT_BYTES, Type, parse_int_fast, write_int_text};

/// `u64::MAX` is excluded, because the sorter needs an exclusive upper bound for every word.
const MAX_WORD: u64 = u64::MAX - 1;
const SIGN_BIT: u64 = 1 << 63;

pub struct WordCodec {
    kind: WordKind,
    /// XORed with each word: `u64::MAX` for a descending key, otherwise 0.
    invert_mask: u64,
    dialect: Dialect,
}

enum WordKind {
    /// Up to eight bytes, padded with zeros.
    Text { is_whole_line: bool },
    /// An integer with no `+` or leading zero. NULL is encoded as `null_word`, which is 0 or `MAX_WORD`, and decoded as
    /// `null_row`.
    Int { null_word: u64, null_row: Buffer },
}

impl WordCodec {
    /// Returns the codec for an ordering by `key`, or by the whole line if `key` is `None`. Returns `None` if the key
    /// is unsupported.
    pub fn new(key: Option<&Key>, dialect: &Dialect) -> Option<Self> {
        let kind = match key {
            None => WordKind::Text { is_whole_line: true },
            Some(key) if key.column_index > 0 => return None,
            Some(key) if key.ty() == Type::String => WordKind::Text { is_whole_line: false },
            Some(key) if key.ty().is_int() && !dialect.nulls.may_parse_as_value() => WordKind::Int {
                null_word: if key.nulls_first { 0 } else { MAX_WORD },
                null_row: Buffer::from(&[dialect.null_marker(), b"\n"].concat()[..]),
            },
            Some(_) => return None,
        };
        let invert_mask = if key.is_some_and(|key| key.descending) { u64::MAX } else { 0 };
        Some(Self { kind, invert_mask, dialect: dialect.clone() })
    }

    /// Replaces `words` with one word per row. Returns `false` if any row cannot be encoded.
    pub fn pack_into_words(&self, rows: &ByteStrings, words: &mut Buffer) -> bool {
        let has_multiple_fields = !matches!(self.kind, WordKind::Text { is_whole_line: true })
            && memchr::memchr(self.dialect.delimiter, &rows.data).is_some();
        if has_multiple_fields || self.dialect.has_quoting(&rows.data) {
            return false;
        }
        let data = rows.data.padded();
        match self.kind {
            WordKind::Text { is_whole_line } => pack_rows(rows, words, |start, end| {
                let text = &data[start..end];
                let is_null = !is_whole_line && self.dialect.is_null(text);
                let padding_mask = u64::MAX.unbounded_shr(8 * text.len().min(8) as u32);
                let word = u64::from_be_bytes(load_prefix(&data[start..])) & !padding_mask;
                (get_packed_text_len(word) == text.len() && !is_null && word ^ self.invert_mask <= MAX_WORD)
                    .then_some(word ^ self.invert_mask)
            }),
            WordKind::Int { null_word, .. } => pack_rows(rows, words, |start, end| {
                let Some(value) =
                    parse_int_fast(data, start, end).or_else(|| parse_int_at_block_start(&data[start..end]))
                else {
                    return (self.dialect.null_marker() == &data[start..end]).then_some(null_word);
                };
                let has_leading_zero = data[start + usize::from(data[start] == b'-')] == b'0' && end - start > 1;
                let word = value as u64 ^ SIGN_BIT ^ self.invert_mask;
                (!has_leading_zero && (1..MAX_WORD).contains(&word)).then_some(word)
            }),
        }
    }

    /// Replaces `rows` with the rows decoded from `words`.
    pub fn unpack_rows(&self, words: &[u64], rows: &mut ByteStrings) {
        rows.clear();
        let append_newline = |buffer: &mut [u8], len: usize| {
            buffer[len] = b'\n';
            Some(len + 1)
        };
        match &self.kind {
            WordKind::Text { .. } => rows.fill(words.len() * 9, words.iter(), |word, buffer| {
                buffer[..8].copy_from_slice(&(word ^ self.invert_mask).to_be_bytes());
                append_newline(buffer, get_packed_text_len(word ^ self.invert_mask))
            }),
            WordKind::Int { null_word, null_row } => {
                rows.fill(words.len() * null_row.len().max(MAX_INT_TEXT_BYTES + 1), words.iter(), |word, buffer| {
                    if word == null_word {
                        return Some(copy_padded(buffer, null_row.padded(), null_row.len()));
                    }
                    let len = write_int_text((word ^ self.invert_mask ^ SIGN_BIT) as i64, buffer);
                    append_newline(buffer, len)
                })
            }
        };
    }
}

#[inline(always)]
fn pack_rows(rows: &ByteStrings, words: &mut Buffer, encode_row: impl Fn(usize, usize) -> Option<u64>) -> bool {
    words.clear();
    for (slot, &[start, next_start]) in
        words.spare_capacity(rows.len() * 8).as_chunks_mut().0.iter_mut().zip(rows.bounds.array_windows())
    {
        let Some(word) = encode_row(start as usize, next_start as usize - 1) else { return false };
        *slot = word.to_ne_bytes();
    }
    words.advance(rows.len() * 8);
    true
}

#[inline(always)]
fn get_packed_text_len(word: u64) -> usize {
    8 - word.trailing_zeros() as usize / 8
}

/// Parses an integer in the first 16 bytes of a block. The fast parser loads the 16 bytes that end at the number's end,
/// so `text` is first copied to a buffer of that size.
#[inline(never)]
fn parse_int_at_block_start(text: &[u8]) -> Option<i64> {
    let mut padded = [0; 16];
    let start = padded.len().checked_sub(text.len())?;
    padded[start..].copy_from_slice(text);
    parse_int_fast(&padded, start, padded.len())
}
