//! Removes the last lines of a text, for Hive's `skip.footer.line.count`.

use std::io::{self, Read};

use hpipe_core::runtime::resources::KB;

use super::limits::MAX_ROW_BYTES;
use crate::codec::Reader;

pub struct FooterSkipper {
    text: Reader,
    footer_line_count: usize,
    buffered: Vec<u8>,
    /// The bytes of `buffered` that are known to precede the footer and have not been returned yet.
    available: std::ops::Range<usize>,
}

impl FooterSkipper {
    /// `footer_line_count` must be positive.
    pub fn new(text: Reader, footer_line_count: usize) -> Self {
        Self { text, footer_line_count, buffered: Vec::new(), available: 0..0 }
    }
}

impl Read for FooterSkipper {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.available.is_empty() {
            self.buffered.drain(..std::mem::take(&mut self.available).end);
            if self.buffered.len() > MAX_ROW_BYTES {
                return Err(io::Error::other("the lines of skip.footer.line.count exceed the size limit of a row"));
            }
            let requested_len = self.buffered.len().max(256 * KB);
            if self.text.by_ref().take(requested_len as u64).read_to_end(&mut self.buffered)? == 0 {
                return Ok(0);
            }
            let without_last_byte = &self.buffered[..self.buffered.len() - 1];
            let terminator = if memchr::memchr(b'\n', &self.buffered).is_some() { b'\n' } else { b'\r' };
            let last_row_end = memchr::memrchr_iter(terminator, without_last_byte).nth(self.footer_line_count - 1);
            self.available = 0..last_row_end.map_or(0, |offset| offset + 1);
        }
        let len = (&self.buffered[self.available.clone()]).read(buffer)?;
        self.available.start += len;
        Ok(len)
    }
}
