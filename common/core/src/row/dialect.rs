//! The text encoding of a row: its delimiter, NULL markers and quoting style.
//!
//! Operators split rows at every delimiter and line feed. If quoting lets a value contain such a byte, the reader
//! replaces it with a two-byte internal escape that starts with `INTERNAL_ESCAPE_BYTE`, and the writer restores it. All
//! other bytes, including quotes and backslashes, are unchanged.

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::nulls::{HIVE_NULL, NullMarkers};
use super::style::Style;
use crate::error::{Result, quote_value};
use crate::runtime::buffer::{Buffer, ByteStrings};
use crate::usage;

/// The first byte of a two-byte internal escape. It never occurs in valid UTF-8.
pub const INTERNAL_ESCAPE_BYTE: u8 = 0xFF;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    #[serde(rename = "null")]
    pub nulls: NullMarkers,
    pub style: Style,
}

impl Default for Dialect {
    fn default() -> Self {
        Self::tab_separated(Style::Plain)
    }
}

impl Dialect {
    pub fn tab_separated(style: Style) -> Self {
        Self { delimiter: b'\t', nulls: NullMarkers::default_for(b'\t', style), style }
    }

    /// Packs the delimiter and the style into the code that one tool passes to the next through a pipe.
    pub fn to_code(&self) -> u16 {
        u16::from_le_bytes([self.delimiter, self.style as u8])
    }

    pub fn from_code(code: u16) -> Option<Self> {
        let [delimiter, style] = code.to_le_bytes();
        let style =
            [Style::Plain, Style::Escaped, Style::Csv].into_iter().find(|candidate| *candidate as u8 == style)?;
        Some(Self { delimiter, style, nulls: NullMarkers::default_for(delimiter, style) })
    }

    /// The dialect for rows whose source or destination is not text. Its quoting can represent any value.
    pub fn lossless() -> Self {
        Self::tab_separated(Style::Csv)
    }

    /// Returns `self`, or `lossless()` if the delimiter could occur unquoted in the JSON of a nested value.
    #[must_use]
    pub fn with_json_support(self) -> Self {
        if self.style == Style::Plain && self.delimiter >= b' ' { Self::lossless() } else { self }
    }

    /// The default dialect of a script's input and output: tab-delimited with `\N` for NULL, and with backslash escapes
    /// if this dialect's values can contain a tab or a line break.
    #[must_use]
    pub fn for_scripts(&self) -> Self {
        Self::tab_separated(if self.style == Style::Plain { Style::Plain } else { Style::Escaped })
    }

    pub fn describe(&self) -> String {
        let style = match self.style {
            Style::Plain => "plain",
            Style::Escaped => "escaped",
            Style::Csv => "CSV",
        };
        format!("{style}, delimiter {}, NULL {}", quote_value(&[self.delimiter]), quote_value(self.null_marker()))
    }

    /// Returns the reason why rows in this dialect could not be parsed unambiguously, if there is one.
    pub fn find_conflict(&self) -> Option<&'static str> {
        let has_conflict = match self.style {
            Style::Plain => false,
            Style::Escaped => {
                !self.delimiter.is_ascii() || self.delimiter == b'\\' || self.delimiter.is_ascii_alphanumeric()
            }
            Style::Csv => !self.delimiter.is_ascii() || self.delimiter == b'"',
        };
        if has_conflict || b"\n\r".contains(&self.delimiter) {
            Some("this delimiter conflicts with line terminators, quotes or escapes")
        } else if self.nulls.markers().any(|marker| marker != HIVE_NULL.as_bytes() && self.has_separator(marker)) {
            Some("the NULL marker cannot contain the delimiter or a line break")
        } else {
            None
        }
    }

    pub fn validate(self) -> Result<Self> {
        self.find_conflict().map_or(Ok(self), |message| Err(usage!("{message}")))
    }

    /// The marker that is written for NULL.
    #[inline]
    pub fn null_marker(&self) -> &[u8] {
        self.nulls.output_marker()
    }

    #[inline(always)]
    pub fn is_null(&self, field: &[u8]) -> bool {
        self.nulls.contains(field)
    }

    #[inline]
    pub(super) fn has_separator(&self, text: &[u8]) -> bool {
        memchr::memchr3(self.delimiter, b'\n', b'\r', text).is_some()
    }

    /// The bytes that have an internal escape, indexed by the low two bits of the escape's second byte.
    fn get_escaped_bytes(&self) -> [u8; 4] {
        [b'\n', b'\r', self.delimiter, INTERNAL_ESCAPE_BYTE]
    }

    pub(super) fn decode_internal_escape(&self, code: u8) -> u8 {
        self.get_escaped_bytes()[usize::from(code & 3)]
    }

    /// Appends one byte of a value, as an internal escape if it is the delimiter, a line break or
    /// `INTERNAL_ESCAPE_BYTE`.
    #[inline]
    pub fn push_escaped(&self, byte: u8, out: &mut Buffer) {
        match self.get_escaped_bytes().iter().position(|&escaped| escaped == byte) {
            Some(code) => out.extend(&[INTERNAL_ESCAPE_BYTE, 0x80 | code as u8]),
            None => out.push(byte),
        }
    }

    /// Escapes lines that are not rows, such as comments, so that `unescape_separators` restores them exactly.
    pub fn escape_lines(&self, lines: &[u8]) -> Vec<u8> {
        if self.style == Style::Plain {
            lines.to_vec()
        } else {
            lines.replace([INTERNAL_ESCAPE_BYTE], [INTERNAL_ESCAPE_BYTE, 0x83])
        }
    }

    /// Counts the line feeds that are internally escaped in `row`.
    pub fn count_escaped_line_feeds(row: &[u8]) -> usize {
        memchr::memchr_iter(INTERNAL_ESCAPE_BYTE, row).filter(|&offset| row.get(offset + 1) == Some(&0x80)).count()
    }

    /// Replaces each internal escape in `data` with its original byte, in place.
    pub fn unescape_separators(&self, data: &mut Buffer) {
        if self.style == Style::Plain {
            return;
        }
        let (mut read_offset, mut write_offset) = (0, 0);
        while let Some(run_len) = memchr::memchr(INTERNAL_ESCAPE_BYTE, &data[read_offset..]) {
            data.copy_within(read_offset..read_offset + run_len, write_offset);
            data[write_offset + run_len] = self.decode_internal_escape(data[read_offset + run_len + 1]);
            (read_offset, write_offset) = (read_offset + run_len + 2, write_offset + run_len + 1);
        }
        if read_offset > 0 {
            data.copy_within(read_offset.., write_offset);
            data.truncate(data.len() - (read_offset - write_offset));
        }
    }

    /// Applies `unescape_separators` to `rows`, and adjusts the row boundaries.
    pub fn unescape_rows(&self, rows: &mut ByteStrings) {
        if self.style != Style::Plain {
            let (mut escape_offsets, mut escape_count) =
                (memchr::memchr_iter(INTERNAL_ESCAPE_BYTE, &rows.data).peekable(), 0);
            for bound in &mut rows.bounds {
                escape_count +=
                    std::iter::from_fn(|| escape_offsets.next_if(|&offset| offset < *bound as usize)).count() as u32;
                *bound -= escape_count;
            }
            self.unescape_separators(&mut rows.data);
        }
    }

    /// Like `unescape_separators`, but writes an escaped tab or line break as `\t`, `\n` or `\r`, so that a script can
    /// split fields and rows at every literal tab and line feed.
    pub fn unescape_for_script(&self, data: &mut Buffer) {
        for (code, letter) in [(0x80, "n"), (0x81, "r"), (0x82, "t")] {
            if self.style != Style::Plain && data.contains_str([INTERNAL_ESCAPE_BYTE, code]) {
                *data = data.replace([INTERNAL_ESCAPE_BYTE, code], letter)[..].into();
            }
        }
        self.unescape_separators(data);
    }
}
