//! The rows of Hive's OpenCSVSerde. A row is one line, every field is a string, and there is no NULL.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;

use hpipe_core::runtime::buffer::Buffer;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct OpenCsv {
    pub quote: u8,
    pub escape: u8,
}

impl Default for OpenCsv {
    fn default() -> Self {
        Self { quote: b'"', escape: b'\\' }
    }
}

impl OpenCsv {
    /// Sets the escape character. As in Hive, `"` selects the default, which is the backslash.
    pub fn set_escape(&mut self, escape: u8) {
        self.escape = if escape == b'"' { b'\\' } else { escape };
    }

    /// Calls `visit` with each field of `line`, by the rules of opencsv's `CSVParser`. Unlike that parser, this
    /// function retains an escape character that escapes nothing. `field` is a scratch buffer.
    pub(super) fn split_line(
        self,
        line: &[u8],
        delimiter: u8,
        field: &mut Vec<u8>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        let (mut is_quoted, mut is_in_field) = (false, false);
        let mut index = 0;
        field.clear();
        while let Some(&byte) = line.get(index) {
            let next_byte = line.get(index + 1).copied();
            let is_escape = byte == self.escape && [self.quote, self.escape, delimiter].map(Some).contains(&next_byte);
            let is_doubled_quote = byte == self.quote && next_byte == Some(self.quote) && (is_quoted || is_in_field);
            if is_escape || is_doubled_quote {
                field.extend(next_byte);
                is_in_field = true;
                index += 1;
            } else if byte == self.quote {
                is_quoted = !is_quoted;
                // A quote that is neither at the start nor at the end of its field is data.
                let is_embedded =
                    index > 2 && line[index - 1] != delimiter && next_byte.is_some_and(|next| next != delimiter);
                if is_embedded && !field.is_empty() && field.iter().all(u8::is_ascii_whitespace) {
                    field.clear();
                } else if is_embedded {
                    field.push(byte);
                }
                is_in_field = !is_in_field;
            } else if byte == delimiter && !is_quoted {
                visit(field);
                field.clear();
                is_in_field = false;
            } else {
                field.push(byte);
                is_in_field = true;
            }
            index += 1;
        }
        if is_quoted {
            return Err(failure!("a quote is not closed in {}; a row of OpenCSVSerde is one line", quote_value(line)));
        }
        visit(field);
        Ok(())
    }

    pub(super) fn write_field(self, text: &[u8], output: &mut Buffer) -> Result<()> {
        output.push(self.quote);
        for &byte in text {
            if byte == b'\n' || byte == b'\r' {
                return Err(failure!(
                    "the value {} has a line break, which OpenCSVSerde cannot read",
                    quote_value(text)
                ));
            }
            if byte == self.quote || byte == self.escape {
                output.push(byte);
            }
            output.push(byte);
        }
        output.push(self.quote);
        Ok(())
    }
}
