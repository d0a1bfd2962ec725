//! Reads an uncompressed regular file in parallel.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::row::{LineCounts, SourceLocation, Stream, defer_load, rejects, scan};
use hpipe_core::runtime::resources::KB;

use super::escapes::continues_row;
use super::limits::{MAX_ROW_BYTES, row_too_long_error};
use crate::store::{ByteSource, is_remote};

/// Reads the rows in `byte_range` of a file that this process wrote in its internal row format, so they need no
/// normalization.
pub fn read_internal_rows(
    file: Arc<dyn ByteSource>,
    byte_range: Range<u64>,
    name: &str,
    block_size: usize,
) -> Result<Stream> {
    let file = TextFile { file, data_range: byte_range.clone(), has_line_continuations: false };
    let lines = read_file_blocks(
        file,
        byte_range,
        LineCounts { file_name: name.into(), ..LineCounts::default() },
        block_size,
        |_| (),
    )?;
    Ok(lines.map(|batch| {
        scan::split_rows(&mut batch.block.rows);
        batch.block.source_location = None;
    }))
}

pub struct TextFile {
    pub file: Arc<dyn ByteSource>,
    /// The byte range that holds rows, which excludes the byte-order mark and the header.
    pub data_range: Range<u64>,
    /// Whether a backslash at the end of a line continues the row.
    pub has_line_continuations: bool,
}

/// Returns the rows that start within `range`, in blocks of about `block_size` bytes whose row bounds are not yet set.
/// The dispatcher finds each block's end with one small read; a worker loads the block and passes its length to
/// `report_bytes_read`.
pub fn read_file_blocks(
    file: TextFile,
    range: Range<u64>,
    mut line_counts: LineCounts,
    block_size: usize,
    report_bytes_read: fn(usize),
) -> Result<Stream> {
    let Range { start: data_start, end } = file.data_range;
    let mut start = data_start;
    if range.start > data_start {
        start = file.find_row_start(range.start).context(&line_counts.file_name)?.unwrap_or(end);
        line_counts.leading_line_count = 0;
        if let Some(path) = line_counts.path.clone() {
            line_counts.count_skipped_lines = Some(Box::new(move || count_lines_before(&path, start)));
        }
        line_counts.may_start_with_header = false;
    }
    let line_counts = Arc::new(line_counts);
    let can_reread_rejected_rows =
        rejects::is_enabled() && line_counts.path.as_deref().is_some_and(|path| !is_remote(path));
    let mut block_indices = 0..;

    Ok(Stream::new(move |batch, _| {
        if start >= range.end.min(end) {
            return Ok(None);
        }
        batch.block.source_location = block_indices.next().map(|block| SourceLocation::new(line_counts.clone(), block));
        let block_end =
            file.find_row_start(range.end.min(start + block_size as u64)).context(&line_counts.file_name)?;
        let file = file.file.clone();
        let line_counts = line_counts.clone();
        let block_start = start;
        let len = block_end.map_or(block_size, |block_end| (block_end - start) as usize);
        start = block_end.unwrap_or(end);
        defer_load(move |batch, _| {
            let data = &mut batch.block.rows.data;
            let buffer = data
                .try_spare_capacity(len)
                .ok_or_else(|| failure!("{}: a row is too long for the memory allowed", line_counts.file_name))?;
            file.read_at(buffer, block_start).context(&line_counts.file_name)?;
            data.advance(len);
            if block_end.is_none() {
                let line_index = memchr::memchr_iter(b'\n', data).count();
                return Err(batch.block.attach_location(line_index, row_too_long_error()));
            }
            report_bytes_read(len);
            if data.last() != Some(&b'\n') {
                data.push(b'\n');
            } else if can_reread_rejected_rows && let Some(location) = &mut batch.block.source_location {
                location.raw_block_reader = Some(Arc::new(move |buffer| file.read_at(buffer, block_start)));
            }

            Ok(())
        })
    }))
}

impl TextFile {
    /// Returns the start of the first row at or after `offset`, or `None` if the preceding row exceeds `MAX_ROW_BYTES`.
    fn find_row_start(&self, offset: u64) -> io::Result<Option<u64>> {
        let mut window = vec![0; 256];
        let end = self.data_range.end;
        let mut window_start = offset - 1;
        while window_start + 1 < end {
            if window_start > offset + MAX_ROW_BYTES as u64 {
                return Ok(None);
            }
            window.truncate((end - window_start) as usize);
            self.file.read_at(&mut window, window_start)?;
            for line_feed_offset in memchr::memchr_iter(b'\n', &window).map(|index| window_start + index as u64) {
                if !(self.has_line_continuations && self.is_escaped(line_feed_offset)?) {
                    return Ok(Some(line_feed_offset + 1));
                }
            }
            window_start += window.len() as u64;
            window.resize((window.len() * 4).min(64 * KB), 0);
        }
        Ok(Some(end))
    }

    /// Whether the line feed at `line_feed_offset` is escaped. Widens the lookbehind until it covers the whole run of
    /// backslashes.
    fn is_escaped(&self, line_feed_offset: u64) -> io::Result<bool> {
        let mut lookbehind_len = 16;
        loop {
            let start = line_feed_offset.saturating_sub(lookbehind_len).max(self.data_range.start);
            let mut preceding_bytes = vec![0; (line_feed_offset - start) as usize];
            self.file.read_at(&mut preceding_bytes, start)?;
            if start == self.data_range.start
                || preceding_bytes[..preceding_bytes.len() - 1].iter().any(|&byte| byte != b'\\')
            {
                return Ok(continues_row(&preceding_bytes));
            }
            lookbehind_len *= 4;
        }
    }
}

/// Counts the lines in the first `offset` bytes of `path`. The count is used only in an error message, so after a read
/// error the partial count is returned.
fn count_lines_before(path: &std::path::Path, offset: u64) -> u64 {
    use std::io::{BufRead, BufReader, Read};
    let Ok(file) = crate::store::open(path) else { return 0 };
    BufReader::new(file.take(offset)).split(b'\n').map_while(Result::ok).count() as u64
}
