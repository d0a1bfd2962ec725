//! Decodes encoded keys into text fields.

use super::Key;
use super::encoding::{TERMINATOR, decode_int, decode_value, starts_with_null};
use crate::error::Result;
use crate::row::Dialect;
use crate::runtime::buffer::Buffer;
use crate::value::{MAX_INT_TEXT_BYTES, Type, write_int_text};

pub struct KeyPrinter {
    keys: Vec<Key>,
    dialect: Dialect,
    /// Whether all keys are ascending strings or integers, and the dialect prints numbers unchanged.
    has_fast_path: bool,
}

impl KeyPrinter {
    pub fn new(keys: &[Key], dialect: &Dialect) -> Self {
        let has_fast_path = dialect.writes_numbers_verbatim()
            && keys.iter().all(|key| !key.descending && (key.ty() == Type::String || key.ty().is_int()));
        Self { keys: keys.to_vec(), dialect: dialect.clone(), has_fast_path }
    }

    /// Appends each value of the padded `encoded_key` to `out`, followed by a delimiter.
    #[inline(always)]
    pub fn print(&self, (mut encoded_key, len): (&[u8], usize), out: &mut Buffer) -> Result<()> {
        let max_bytes = len + self.keys.len() * MAX_INT_TEXT_BYTES;
        if self.has_fast_path
            && let Some(len) = self.print_fast(encoded_key, out.spare_capacity(max_bytes))
        {
            out.advance(len);
            return Ok(());
        }
        for key in &self.keys {
            self.dialect.write_value(&decode_value(key, &mut encoded_key), out)?;
            out.push(self.dialect.delimiter);
        }
        Ok(())
    }

    /// Writes the fields to `buffer` and returns their length. Returns `None` if a value is NULL, or is text that the
    /// dialect may have to quote or escape.
    #[inline(always)]
    fn print_fast(&self, mut encoded_key: &[u8], buffer: &mut [u8]) -> Option<usize> {
        let mut end = 0;
        for key in &self.keys {
            if key.ty() == Type::String {
                let (text, rest) =
                    encoded_key.split_at(self.dialect.copy_unescaped_prefix(encoded_key, &mut buffer[end..]));
                if text.is_empty() || rest[0] != TERMINATOR || self.dialect.is_null(text) {
                    return None;
                }
                (end, encoded_key) = (end + text.len(), &rest[1..]);
            } else if starts_with_null(key, encoded_key) {
                return None;
            } else {
                end += write_int_text(decode_int(&mut encoded_key), &mut buffer[end..]);
            }
            buffer[end] = self.dialect.delimiter;
            end += 1;
        }
        Some(end)
    }
}
