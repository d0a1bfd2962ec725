//! Converts between a value's text and its field, which a dialect may quote or escape.

use std::borrow::Cow;

use wide::u8x16;

use super::scan::Span;
use super::{Dialect, HIVE_NULL, INTERNAL_ESCAPE_BYTE, Style};
use crate::error::{Result, quote_value};
use crate::failure;
use crate::runtime::buffer::{Buffer, load_prefix};
use crate::value::Value;

impl Dialect {
    /// Whether any field in `rows` may be quoted or escaped, and so need decoding.
    pub fn has_quoting(&self, rows: &[u8]) -> bool {
        let escape_byte = if self.style == Style::Csv { b'"' } else { b'\\' };
        self.style != Style::Plain && memchr::memchr2(escape_byte, INTERNAL_ESCAPE_BYTE, rows).is_some()
    }

    /// Returns the text of `field`, with quotes and escapes removed.
    #[inline(always)]
    pub fn decode_text<'a>(&self, field: &'a [u8]) -> Cow<'a, [u8]> {
        if self.style == Style::Plain { Cow::Borrowed(field) } else { self.decode_quoted(field) }
    }

    fn decode_quoted<'a>(&self, field: &'a [u8]) -> Cow<'a, [u8]> {
        let (field, escape_byte) = self.strip_quotes(field);
        if memchr::memchr2(escape_byte, INTERNAL_ESCAPE_BYTE, field).is_none() {
            return Cow::Borrowed(field);
        }
        let mut text = vec![0; field.len()];
        let len = self.decode_into(field, escape_byte, &mut text);
        text.truncate(len);
        Cow::Owned(text)
    }

    /// Returns `field` without its enclosing quotes, and the escape byte that applies inside it.
    #[inline(always)]
    fn strip_quotes<'a>(&self, field: &'a [u8]) -> (&'a [u8], u8) {
        match (self.style, field) {
            (Style::Csv, [b'"', content @ .., b'"']) => (content, b'"'),
            (Style::Csv, _) => (field, INTERNAL_ESCAPE_BYTE),
            _ => (field, b'\\'),
        }
    }

    /// Decodes `field` in this dialect, and appends it to `out` encoded in `target`. `scratch` is a temporary buffer.
    #[inline(always)]
    pub fn transcode_field(&self, field: &[u8], target: &Self, scratch: &mut Buffer, out: &mut Buffer) -> Result<()> {
        let (content, escape_byte) = self.strip_quotes(field);
        if target.write_if_unescaped(content, out) {
            return Ok(());
        }
        if self.style == Style::Plain {
            return target.write_special_text(field, out);
        }
        let buffer = scratch.spare_capacity(content.len());
        let len = self.decode_into(content, escape_byte, buffer);
        target.write_special_text(&buffer[..len], out)
    }

    /// Decodes the escapes in `content` into `buffer`, and returns the decoded length, which is at most
    /// `content.len()`.
    #[inline(always)]
    fn decode_into(&self, mut content: &[u8], escape_byte: u8, buffer: &mut [u8]) -> usize {
        let decode_escape = |letter| {
            BACKSLASH_ESCAPES.iter().find(|(candidate, _)| *candidate == letter).map_or(letter, |&(_, decoded)| decoded)
        };
        for (len, slot) in buffer.iter_mut().enumerate() {
            (*slot, content) = match *content {
                [] => return len,
                [byte, ref rest @ ..] if byte != escape_byte && byte != INTERNAL_ESCAPE_BYTE => (byte, rest),
                [INTERNAL_ESCAPE_BYTE, code, ref rest @ ..] | [_, INTERNAL_ESCAPE_BYTE, code, ref rest @ ..] => {
                    (self.decode_internal_escape(code), rest)
                }
                [b'"', b'"', ref rest @ ..] => (b'"', rest),
                [_, letter, ref rest @ ..] => (decode_escape(letter), rest),
                [last_byte] => (last_byte, &[][..]),
            };
        }
        buffer.len()
    }

    /// Whether CSV must quote `text`. Readers may parse an unquoted empty field or `\N` as NULL.
    fn needs_quotes(&self, text: &[u8]) -> bool {
        self.has_separator(text)
            || (text.is_empty() && self.delimiter != b'\t')
            || text == HIVE_NULL.as_bytes()
            || self.is_null(text)
            || memchr::memchr2(b'"', INTERNAL_ESCAPE_BYTE, text).is_some()
    }

    /// Whether the delimiter is a control character, `,`, `;` or `|`, none of which occurs in a formatted number or
    /// date.
    fn has_non_numeric_delimiter(&self) -> bool {
        matches!(self.delimiter, ..b' ' | b',' | b';' | b'|')
    }

    /// Whether a formatted number or date is always a valid field, with no quoting or escaping.
    pub fn writes_numbers_verbatim(&self) -> bool {
        self.has_non_numeric_delimiter() && !self.nulls.may_parse_as_value()
    }

    /// Appends a value as a field.
    #[inline(always)]
    pub fn write_value(&self, value: &Value, out: &mut Buffer) -> Result<()> {
        match value {
            Value::Null => out.extend(self.null_marker()),
            Value::Text(text) => return self.write_text(text, out),
            _ => {
                let start = out.len();
                value.print(out);
                if (!self.has_non_numeric_delimiter() && out[start..].contains(&self.delimiter))
                    || self.is_null(&out[start..])
                {
                    let text = out[start..].to_vec();
                    out.truncate(start);
                    return self.write_special_text(&text, out);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn write_text(&self, text: &[u8], out: &mut Buffer) -> Result<()> {
        if self.write_if_unescaped(text, out) { Ok(()) } else { self.write_special_text(text, out) }
    }

    /// The fast path: appends `text` if it is not empty, is not a NULL marker, and has no byte that a dialect or JSON
    /// would quote or escape. Returns whether `text` was appended.
    #[inline(always)]
    pub fn write_if_unescaped(&self, text: &[u8], out: &mut Buffer) -> bool {
        let is_unescaped = !self.is_null(text) && self.copy_if_unescaped(text, out.spare_capacity(text.len()));
        out.advance(if is_unescaped { text.len() } else { 0 });
        is_unescaped
    }

    /// Copies `text` to `buffer`. Returns whether it is non-empty and has no byte that any style would quote or escape.
    #[inline(always)]
    fn copy_if_unescaped(&self, text: &[u8], buffer: &mut [u8]) -> bool {
        /// Copies the first and the last `N` bytes, which cover all of `text`, and returns them repeated to fill 16
        /// bytes.
        #[inline(always)]
        fn copy_ends<const N: usize>(text: &[u8], buffer: &mut [u8]) -> [u8; 16] {
            let (ends, suffix_offset) =
                ([load_prefix::<N>(text), load_prefix(&text[text.len() - N..])], text.len() - N);
            buffer[..N].copy_from_slice(&ends[0]);
            buffer[suffix_offset..][..N].copy_from_slice(&ends[1]);
            std::array::from_fn(|offset| ends[offset / N % 2][offset % N])
        }
        let find_special = |bytes| self.find_special_bytes(bytes);
        let special_mask = match text.len() {
            0 => return false,
            1 => find_special(copy_ends::<1>(text, buffer)),
            2..4 => find_special(copy_ends::<2>(text, buffer)),
            4..8 => find_special(copy_ends::<4>(text, buffer)),
            8..16 => find_special(copy_ends::<8>(text, buffer)),
            len => (0..len).step_by(16).fold(u8x16::splat(0), |special_mask, offset| {
                let offset = offset.min(len - 16);
                let bytes = load_prefix(&text[offset..]);
                buffer[offset..offset + 16].copy_from_slice(&bytes);
                special_mask | find_special(bytes)
            }),
        };
        special_mask.to_bitmask() == 0
    }

    /// Copies `padded` to `buffer` up to the first byte that any style would quote or escape, and returns the length of
    /// that prefix.
    #[inline(always)]
    pub fn copy_unescaped_prefix(&self, padded: &[u8], buffer: &mut [u8]) -> usize {
        let mut len = 0;
        loop {
            let bytes = load_prefix(&padded[len..]);
            buffer[len..len + 16].copy_from_slice(&bytes);
            match self.find_special_bytes(bytes).to_bitmask() {
                0 => len += 16,
                special_mask => return len + special_mask.trailing_zeros() as usize,
            }
        }
    }

    /// Returns the span of a field's text without its enclosing quotes, or `None` if the text has a special byte.
    /// `data` must include its buffer's padding.
    #[inline(always)]
    pub fn find_unescaped_span(&self, data: &[u8], Span { start, end }: Span) -> Option<Span> {
        let quote_len = u32::from(self.style == Style::Csv && data.get(start as usize) == Some(&b'"'));
        let mut offset = (start + quote_len) as usize;
        let first_special_offset = loop {
            match self.find_special_bytes(*data.get(offset..)?.first_chunk()?).to_bitmask() {
                0 => offset += 16,
                special_mask => break offset + special_mask.trailing_zeros() as usize,
            }
        };
        let is_entire_field =
            first_special_offset as u32 + quote_len == end && (quote_len == 0 || data[first_special_offset] == b'"');
        is_entire_field.then_some(Span { start: start + quote_len, end: first_special_offset as u32 })
    }

    /// Returns a lane mask of the special bytes: those that any style may quote or escape.
    #[inline(always)]
    fn find_special_bytes(&self, bytes: [u8; 16]) -> u8x16 {
        let bytes = u8x16::from_array(bytes);
        let equals = |byte| bytes.simd_eq(u8x16::splat(byte));
        bytes.min(u8x16::splat(b'\r')).simd_eq(bytes)
            | equals(self.delimiter)
            | equals(b'"')
            | equals(b'\\')
            | equals(INTERNAL_ESCAPE_BYTE)
    }

    pub fn write_quoted(&self, mut text: &[u8], out: &mut Buffer) {
        let is_special =
            |&byte: &u8| (byte <= b'\r') | (byte == b'"') | (byte == self.delimiter) | (byte == INTERNAL_ESCAPE_BYTE);
        out.push(b'"');
        while let Some(offset) = text.iter().position(is_special) {
            out.extend(&text[..offset]);
            if text[offset] == b'"' {
                out.extend(b"\"\"")
            } else {
                self.push_escaped(text[offset], out)
            }
            text = &text[offset + 1..];
        }
        out.extend(text);
        out.push(b'"');
    }

    /// The slow path: appends `text` with the quoting or escaping of this dialect. Fails if the dialect cannot
    /// represent `text`.
    fn write_special_text(&self, text: &[u8], out: &mut Buffer) -> Result<()> {
        let start = out.len();
        match self.style {
            Style::Plain if memchr::memchr2(self.delimiter, b'\n', text).is_some() || text.ends_with(b"\r") => {
                return Err(unwritable_value_error(text, "contains the output delimiter or a line break"));
            }
            Style::Plain => out.extend(text),
            Style::Csv if self.needs_quotes(text) => self.write_quoted(text, out),
            Style::Csv => out.extend(text),
            Style::Escaped => {
                for &byte in text {
                    let letter =
                        BACKSLASH_ESCAPES[..3].iter().find(|(_, decoded)| *decoded == byte).map(|(letter, _)| *letter);
                    if letter.is_some() || byte == b'\\' || byte == self.delimiter {
                        out.push(b'\\');
                    }
                    self.push_escaped(letter.unwrap_or(byte), out);
                }
            }
        }
        // If the empty string is a NULL marker, the user has accepted that empty text and NULL are indistinguishable.
        if !text.is_empty() && self.is_null(&out[start..]) {
            return Err(unwritable_value_error(text, "would be read back as NULL"));
        }
        Ok(())
    }
}

/// The backslash escapes, as (letter, decoded byte). Only the first three are ever written.
const BACKSLASH_ESCAPES: [(u8, u8); 6] =
    [(b't', b'\t'), (b'n', b'\n'), (b'r', b'\r'), (b'b', 8), (b'f', 12), (b'0', 0)];

#[cold]
fn unwritable_value_error(text: &[u8], reason: &str) -> crate::error::Error {
    failure!("the value {} {reason}", quote_value(text)).hint("--escaped or --to csv can write it")
}
