//! Normalizes blocks under `--rejects`, which needs the raw bytes of each row and continues after an invalid row.

use std::sync::{Arc, LazyLock};

use hpipe_core::error::{Error, Result, ResultExt};
use hpipe_core::row::{Batch, Block, SourceLocation, Style, rejects};
use hpipe_core::runtime::buffer::Buffer;

use super::limits::unclosed_quote_error;
use super::lines::find_first_row_end;
use super::{Normalizer, csv};

impl Normalizer {
    /// Like `apply`, but rejects the invalid rows, and lets later operators reject the others.
    pub fn apply_with_rejects(self: &Arc<Self>, batch: &mut Batch) {
        let Some(location) = &mut batch.block.source_location else { return self.apply(batch) };
        // Most blocks have no invalid row, so reading a block again on demand costs less than copying each one.
        let (reader, raw_len) = (location.raw_block_reader.take(), batch.block.rows.data.len());
        let copied_text = if reader.is_none() { batch.block.rows.data.to_vec() } else { Vec::new() };
        let line_counts = location.line_counts.clone();
        let raw_text = LazyLock::new(move || -> Result<_> {
            let Some(read_block) = reader else { return Ok(copied_text) };
            let mut text = vec![0; raw_len];
            read_block(&mut text).map(|()| text).context(&line_counts.file_name)
        });
        let location = location.clone();
        let read_error = batch.block.deferred_error.take();
        self.apply(batch);
        if batch.block.deferred_error.take().is_some() {
            match &*raw_text {
                Ok(raw_text) => self.normalize_each_row(raw_text, location, &mut batch.block),
                Err(error) => batch.block.deferred_error = Some(error.clone()),
            }
        }

        rejects::count_read_rows(batch.block.len());
        batch.block.deferred_error = batch.block.deferred_error.take().or(read_error);
        let normalizer = self.clone();
        if let Some(location) = &mut batch.block.source_location {
            location.raw_rows = Some(Arc::new(move |line_index| {
                let raw_text = raw_text.as_deref().ok()?;
                let line_starts = memchr::memchr_iter(normalizer.terminator, raw_text).map(|end| end + 1);
                let text = &raw_text[std::iter::once(0).chain(line_starts).nth(line_index as usize).unwrap_or(0)..];
                Some(strip_terminator(normalizer.get_first_row(text)))
            }));
        }
    }

    /// Returns the first row of `text` with its terminator, or all of `text` if the row has no end.
    fn get_first_row<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[..find_first_row_end(text, &self.dialect, self.terminator, self.has_line_continuations)
            .unwrap_or(text.len())]
    }

    /// The slow path, for a block that has an invalid row: replaces the rows of `block` with the valid ones of `text`.
    fn normalize_each_row(&self, text: &[u8], mut location: SourceLocation, block: &mut Block) {
        let count_lines = |text: &[u8]| memchr::memchr_iter(self.terminator, text).count();
        location.line_counts.record_line_count(location.block_index, count_lines(text));
        block.rows.clear();
        let mut row_batch = Batch::default();
        let (mut offset, mut line_index) = (0, 0);
        // The end offset of the last multi-line row with invalid quoting. Its remaining lines are reparsed only up to
        // this offset, so that the result does not depend on block boundaries.
        let mut extended_row_end = 0;
        while offset < text.len() {
            let end = if offset < extended_row_end { extended_row_end } else { text.len() };
            let mut row = self.get_first_row(&text[offset..end]);
            row_batch.block.reset();
            row_batch.block.rows.data.extend(row);
            self.apply(&mut row_batch);
            let mut error = row_batch.block.deferred_error.take();
            if error.is_some()
                && let Some((line, quote_error)) = self.find_truncated_line(row)
            {
                extended_row_end = extended_row_end.max(offset + row.len());
                (row, error) = (line, Some(quote_error));
            }
            if let Some(error) = error {
                rejects::count_read_rows(1);
                if !rejects::record_rejected_row(&location, line_index, &error, strip_terminator(row)) {
                    block.deferred_error = Some(error);
                    break;
                }
            } else {
                block.rows.extend_from(&row_batch.block.rows, 0..row_batch.block.len());
                location.line_indices.resize(block.len(), line_index);
            }
            offset += row.len();
            line_index += count_lines(row) as u32;
        }
        block.source_location = Some(location);
    }

    /// If the CSV quoting of `row` is invalid and its first line ends inside quotes, returns that line and its error.
    /// The line was probably truncated, so the lines after it are rows of their own.
    fn find_truncated_line<'a>(&self, row: &'a [u8]) -> Option<(&'a [u8], Error)> {
        let line = &row[..=memchr::memchr(self.terminator, row)?];
        let is_truncated = self.dialect.style == Style::Csv
            && csv::find_first_row_end(line, self.dialect.delimiter, self.terminator).is_none()
            && csv::escape_separators(row, &self.dialect, false, &mut Buffer::default()).is_none();
        is_truncated.then(|| (line, unclosed_quote_error()))
    }
}

fn strip_terminator(row: &[u8]) -> Vec<u8> {
    row.trim_suffix(b"\n").trim_suffix(b"\r").to_vec()
}
