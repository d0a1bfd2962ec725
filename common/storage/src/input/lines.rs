//! Splits a byte stream into blocks of complete rows.

use std::io::Read;
use std::sync::Arc;

use hpipe_core::error::{Error, Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::row::{Block, Dialect, LineCounts, SourceLocation, Style, rejects};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::resources::{KB, MB};

use super::csv;
use super::escapes::continues_row;
use super::limits::{MAX_ROW_BYTES, row_too_long_error, unclosed_quote_error};
use super::normalize::is_blank;
use crate::codec::Reader;

pub struct Lines {
    reader: Reader,
    name: String,
    pub dialect: Dialect,
    /// The read buffer. The bytes from `consumed_len` onward have not been returned yet.
    read_buffer: Buffer,
    consumed_len: usize,
    is_at_eof: bool,
    /// The line terminator: LF, or CR if the first megabyte has a CR and no LF.
    pub terminator: u8,
    /// Whether a backslash at the end of a line continues the row.
    pub has_line_continuations: bool,
    /// The number of lines and of bytes consumed by `take_line`.
    pub lines_taken: u64,
    pub bytes_taken: u64,
    block_count: usize,
}

impl Lines {
    /// Creates the splitter, and reads from `reader` until the line terminator is detected.
    pub fn new(reader: Reader, name: &str, dialect: &Dialect, may_join_lines: bool) -> Result<Self> {
        let mut lines = Self {
            reader,
            name: name.into(),
            dialect: dialect.clone(),
            read_buffer: Buffer::default(),
            consumed_len: 0,
            is_at_eof: false,
            terminator: b'\n',
            has_line_continuations: false,
            lines_taken: 0,
            bytes_taken: 0,
            block_count: 0,
        };
        while lines.find_first_row_end(0, b'\n').is_none() {
            if lines.is_at_eof || lines.read_buffer.len() > MB {
                lines.terminator = if lines.find_first_row_end(0, b'\r').is_some() { b'\r' } else { b'\n' };
                break;
            }
            lines.fill_read_buffer()?;
        }
        lines.has_line_continuations = may_join_lines && dialect.style == Style::Escaped && lines.terminator == b'\n';
        Ok(lines)
    }

    fn find_first_row_end(&self, offset: usize, terminator: u8) -> Option<usize> {
        find_first_row_end(&self.read_buffer[offset..], &self.dialect, terminator, self.has_line_continuations)
    }

    fn find_last_row_end(&self, data: &[u8]) -> Option<usize> {
        match self.dialect.style {
            Style::Csv => csv::find_last_row_end(data, self.dialect.delimiter, self.terminator),
            _ => memchr::memrchr_iter(self.terminator, data)
                .find(|&index| ends_row(&data[..index], self.has_line_continuations))
                .map(|index| index + 1),
        }
    }

    fn fill_read_buffer(&mut self) -> Result<()> {
        let mut read_buffer = std::mem::take(&mut self.read_buffer);
        let result = self.read_more(&mut read_buffer, 8 * KB);
        self.read_buffer = read_buffer;
        result
    }

    /// Appends to `data` with one read of up to `requested_len` bytes. If `data` exceeds 1 MB, reads until it has grown
    /// by half, so that a long row is not rescanned often.
    fn read_more(&mut self, data: &mut Buffer, requested_len: usize) -> Result<()> {
        let is_long = data.len() > MB;
        let target_len =
            data.len() + requested_len.max(data.len() / 2).min((MAX_ROW_BYTES + 2).saturating_sub(data.len())).max(1);
        loop {
            let buffer = data
                .try_spare_capacity(target_len - data.len())
                .ok_or_else(|| failure!("{}: a row is too long for the memory allowed", self.name))?;
            let len = self.reader.read(buffer).context(&self.name)?;
            data.advance(len);
            self.is_at_eof = len == 0;
            if self.is_at_eof || !is_long || data.len() == target_len {
                return Ok(());
            }
        }
    }

    /// Returns the row that starts at `consumed_len + offset` in the read buffer, including its terminator.
    fn read_row_at(&mut self, offset: usize) -> Result<Option<&[u8]>> {
        let offset = self.consumed_len + offset;
        loop {
            if let Some(len) = self.find_first_row_end(offset, self.terminator) {
                return Ok(Some(&self.read_buffer[offset..offset + len]));
            }
            if offset == self.read_buffer.len() && self.is_at_eof {
                return Ok(None);
            }
            let mut read_buffer = std::mem::take(&mut self.read_buffer);
            let result = self.extend_row(&mut read_buffer, offset, 8 * KB);
            self.read_buffer = read_buffer;
            if let Some(error) = result? {
                return Err(error.context(format_args!("{}:{}", self.name, self.lines_taken + 1)));
            }
        }
    }

    /// Reads more of the row at `offset` in `data`, or terminates it at the end of the input. Returns `Ok(Some(error))`
    /// if the row is invalid, so that the caller can attach its location.
    fn extend_row(&mut self, data: &mut Buffer, offset: usize, requested_len: usize) -> Result<Option<Error>> {
        if data.len() - offset > MAX_ROW_BYTES + 1 {
            return Ok(Some(if data[offset..].contains(&self.terminator) {
                unclosed_quote_error()
            } else {
                row_too_long_error()
            }));
        }
        if !self.is_at_eof {
            self.read_more(data, requested_len)?;
        } else if data.last() == Some(&self.terminator) && self.has_line_continuations {
            // No line follows, so the trailing backslash is literal. Double it, so that it no longer escapes the line
            // feed.
            data.truncate(memchr::memrchr(b'\\', data).unwrap_or(offset));
            data.extend(b"\\\\\n");
        } else if data.last() == Some(&self.terminator) {
            return Ok(Some(unclosed_quote_error()));
        } else {
            data.push(self.terminator);
        }
        Ok(None)
    }

    pub fn take_line(&mut self) -> Result<Option<Vec<u8>>> {
        if self.consumed_len > MB {
            self.read_buffer = Buffer::from(&self.read_buffer[self.consumed_len..]);
            self.consumed_len = 0;
        }
        let Some(line) = self.read_row_at(0)?.map(<[u8]>::to_vec) else { return Ok(None) };
        self.consumed_len += line.len();
        self.bytes_taken += line.len() as u64;
        self.lines_taken += memchr::memchr_iter(self.terminator, &line).count() as u64;
        Ok(Some(line))
    }

    /// Returns the row that starts `offset` bytes after the last consumed byte, without consuming it.
    pub fn peek_row_at(&mut self, offset: usize) -> Result<Option<Vec<u8>>> {
        Ok(self.read_row_at(offset)?.map(<[u8]>::to_vec))
    }

    /// Like `peek_row_at`, but returns `None` for a row that does not end within 1 MB, so that only I/O can fail.
    pub fn peek_bounded_row_at(&mut self, offset: usize) -> Result<Option<Vec<u8>>> {
        let row_start = self.consumed_len + offset;
        loop {
            match self.find_first_row_end(row_start, self.terminator) {
                None if !self.is_at_eof && self.read_buffer.len() - row_start < MB => self.fill_read_buffer()?,
                None if self.is_at_eof
                    && self.read_buffer[row_start..].last().is_some_and(|&last| last != self.terminator) =>
                {
                    self.read_buffer.push(self.terminator)
                }
                len => return Ok(len.map(|len| self.read_buffer[row_start..row_start + len].to_vec())),
            }
        }
    }

    /// Consumes and returns the next line if `is_comment` accepts it. Quotes in the line are not interpreted.
    pub fn take_comment(&mut self, is_comment: impl Fn(&[u8]) -> bool) -> Result<Option<Vec<u8>>> {
        let style = std::mem::replace(&mut self.dialect.style, Style::Plain);
        let line = self
            .read_row_at(0)
            .map(|line| line.is_some_and(is_comment))
            .and_then(|has_comment| if has_comment { self.take_line() } else { Ok(None) });
        self.dialect.style = style;
        line
    }

    /// Returns the first row within 1 MB that is neither blank nor a comment, without consuming it.
    pub fn peek_first_data_row(&mut self, is_comment: impl Fn(&[u8]) -> bool) -> Result<Option<Vec<u8>>> {
        let delimiter = self.dialect.delimiter;
        let mut offset = 0;
        while offset < MB
            && let Some(row) = self.read_row_at(offset)?
        {
            if !is_blank(row, delimiter) && !is_comment(row) {
                return Ok(Some(row.to_vec()));
            }
            offset += row.len();
        }
        Ok(None)
    }

    /// Whether all remaining input is buffered. Pass `can_read` if a read cannot block: one more read may then be made
    /// to detect the end of the input.
    pub fn is_fully_buffered(&mut self, can_read: bool) -> Result<bool> {
        if can_read && !self.is_at_eof && self.read_buffer.len() < 8 * KB {
            self.fill_read_buffer()?;
        }
        Ok(self.is_at_eof)
    }

    /// Fills the empty `block` with about `block_size` bytes of complete rows. Returns `false` at the end of the input.
    pub fn read_block(&mut self, block: &mut Block, block_size: usize, line_counts: &Arc<LineCounts>) -> Result<bool> {
        block.source_location = Some(SourceLocation::new(line_counts.clone(), self.block_count));
        self.block_count += 1;
        let buffered = &self.read_buffer[self.consumed_len..];
        if buffered.len() >= block_size
            && let Some(len) = self
                .find_last_row_end(&buffered[..block_size])
                .or_else(|| self.find_first_row_end(self.consumed_len, self.terminator))
        {
            block.rows.data.extend(&buffered[..len]);
            self.consumed_len += len;
            return Ok(true);
        }
        let data = &mut block.rows.data;
        data.extend(buffered);
        (self.read_buffer, self.consumed_len) = (Buffer::default(), 0);
        loop {
            if let Some(len) = self.find_last_row_end(data) {
                self.read_buffer.extend(&data[len..]);
                data.truncate(len);
                return Ok(true);
            }
            if data.is_empty() && self.is_at_eof {
                return Ok(false);
            }
            // Filling to the same size each time lets a recycled buffer be reused without growing.
            let requested_len = block_size.saturating_sub(data.len()).max(block_size / 2);
            if let Some(error) = self.extend_row(data, 0, requested_len)? {
                // The normalizer rejects a last row whose quote is not closed.
                if self.is_at_eof && data.len() <= MAX_ROW_BYTES && rejects::is_enabled() {
                    return Ok(true);
                }
                return Err(block.attach_location(0, error));
            }
        }
    }
}

/// Returns the offset after the first row of `data`, or `None` if `data` has no complete row.
pub(super) fn find_first_row_end(
    data: &[u8],
    dialect: &Dialect,
    terminator: u8,
    has_line_continuations: bool,
) -> Option<usize> {
    match dialect.style {
        Style::Csv => csv::find_first_row_end(data, dialect.delimiter, terminator),
        _ => memchr::memchr_iter(terminator, data)
            .find(|&index| ends_row(&data[..index], has_line_continuations))
            .map(|index| index + 1),
    }
}

fn ends_row(before_line_end: &[u8], has_line_continuations: bool) -> bool {
    !(has_line_continuations && continues_row(before_line_end))
}
