//! Removes comments, padding and trailing delimiters from lines, and converts backslash-escaped quotes.

use std::io::{self, BufRead, Read};

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::row::{Batch, Dialect, Style};
use hpipe_core::runtime::buffer::Buffer;

#[derive(Clone, Default, PartialEq)]
pub struct LineCleanup {
    pub comment_prefix: Option<Vec<u8>>,
    /// Whether each run of spaces and tabs is replaced with one delimiter.
    pub splits_on_whitespace: bool,
    /// Whether the spaces after a delimiter are removed.
    pub drops_spaces: bool,
    /// Whether every row ends in a trailing delimiter, which is removed.
    pub drops_trailing_delimiter: bool,
}

impl LineCleanup {
    pub fn is_comment(&self, line: &[u8]) -> bool {
        self.comment_prefix.as_ref().is_some_and(|prefix| line.starts_with(prefix))
    }

    pub fn rewrite_rows(&self, batch: &mut Batch, delimiter: u8) {
        if !self.splits_on_whitespace && !self.drops_trailing_delimiter {
            return;
        }
        batch.scratch_rows.clear();
        for row in 0..batch.block.len() {
            let line = batch.block.rows.get(row);
            if let Err(error) = self.rewrite_line(&line[..line.len() - 1], delimiter, &mut batch.scratch_rows.data) {
                batch.block.fail_at(row, error);
                break;
            }
            batch.scratch_rows.push(b"\n");
        }
        batch.swap_in_scratch_rows();
    }

    fn rewrite_line(&self, line: &[u8], delimiter: u8, out: &mut Buffer) -> Result<()> {
        if self.splits_on_whitespace {
            for (index, field) in line.split(|byte| b" \t".contains(byte)).filter(|field| !field.is_empty()).enumerate()
            {
                out.extend(&[delimiter][..index.min(1)]);
                out.extend(field);
            }
            return Ok(());
        }
        let fields = line.strip_suffix(&[delimiter]).or(line.is_empty().then_some(line)).ok_or_else(|| {
            failure!("the row {} does not end in the delimiter, as the first row does", quote_value(line))
                .hint("if its last value is meant, give that column a name in the header")
        })?;
        out.extend(fields);
        Ok(())
    }
}

/// Copies the raw lines in `data` to `out`, without the spaces after delimiters. Returns the number of delimiters
/// followed by a space, and the total number of delimiters.
pub fn strip_spaces_after_delimiters(data: &[u8], dialect: &Dialect, out: &mut Buffer) -> (usize, usize) {
    let mut is_quoted = false;
    let mut may_open_quote = true;
    let mut follows_delimiter = false;
    let mut spaced_count = 0;
    let mut delimiter_count = 0;
    for (offset, &byte) in data.iter().enumerate() {
        if follows_delimiter && byte == b' ' {
            continue;
        }
        let is_quote = byte == b'"' && dialect.style == Style::Csv && (is_quoted || may_open_quote);
        is_quoted ^= is_quote;
        follows_delimiter = byte == dialect.delimiter && !is_quoted;
        may_open_quote = follows_delimiter || is_quote || byte == b'\n' || byte == b'\r';
        // A delimiter at the end of a line is not counted, because no value follows it.
        if follows_delimiter && let Some(next) = data.get(offset + 1).filter(|next| !b"\r\n".contains(next)) {
            spaced_count += usize::from(*next == b' ');
            delimiter_count += 1;
        }
        out.push(byte);
    }
    (spaced_count, delimiter_count)
}

/// Converts CSV with backslash escapes, as Spark and MySQL write it, to standard CSV with doubled quotes.
pub struct EscapedQuoteReader<R> {
    reader: R,
    delimiter: u8,
    is_quoted: bool,
    may_open_quote: bool,
    follows_backslash: bool,
    /// The converted bytes. Those after the cursor have not been returned yet.
    converted: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> EscapedQuoteReader<R> {
    pub fn new(reader: R, delimiter: u8) -> Self {
        Self {
            reader,
            delimiter,
            is_quoted: false,
            may_open_quote: true,
            follows_backslash: false,
            converted: io::Cursor::default(),
        }
    }
}

impl<R: BufRead> Read for EscapedQuoteReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.converted.fill_buf()?.is_empty()
            && let raw @ [_, ..] = self.reader.fill_buf()?
        {
            let mut out = Vec::with_capacity(raw.len());
            for &byte in raw {
                match (std::mem::take(&mut self.follows_backslash), byte) {
                    (true, b'"') => out.extend(b"\"\""),
                    (true, b'\\' | b'\n' | b'\r') => out.push(byte),
                    (true, _) => out.extend([b'\\', byte]),
                    (false, b'\\') if self.is_quoted => self.follows_backslash = true,
                    (false, _) => {
                        let is_quote = byte == b'"' && (self.is_quoted || self.may_open_quote);
                        self.is_quoted ^= is_quote;
                        self.may_open_quote = is_quote || [self.delimiter, b'\n', b'\r'].contains(&byte);
                        out.push(byte);
                    }
                }
            }
            let len = raw.len();
            self.reader.consume(len);
            self.converted = io::Cursor::new(out);
        }
        self.converted.read(buffer)
    }
}
