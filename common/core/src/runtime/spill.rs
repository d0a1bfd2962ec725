//! An anonymous temporary file for data that does not fit in memory. It is deleted when the process exits, even after
//! SIGKILL.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::buffer::Buffer;
use super::metrics::get_current_operator;
use super::resources::get_open_file_budget;
use super::stats::STATS;
use super::{lock, sys};
use crate::error::{Result, ResultExt};

static OPEN_FILE_COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct SpillFile {
    file: File,
    len: AtomicU64,
    error_context: String,
    released_ranges: Mutex<Vec<Range<u64>>>,
}

fn format_error_context(directory: &Path) -> String {
    format!("cannot spill to {} (-T sets the spill directory)", directory.display())
}

impl SpillFile {
    /// Creates an anonymous `File` in `directory`, for a caller that tracks offsets itself.
    pub fn create_anonymous(directory: &Path) -> Result<File> {
        tempfile::tempfile_in(directory).context(format_error_context(directory))
    }

    pub fn create(directory: &Path) -> Result<Self> {
        let file = Self::create_anonymous(directory)?;
        let error_context = format_error_context(directory);
        OPEN_FILE_COUNT.fetch_add(1, SeqCst);
        Ok(Self { file, len: AtomicU64::new(0), error_context, released_ranges: Mutex::default() })
    }

    /// Whether the open-file budget allows another spill file that is not strictly needed.
    pub fn can_open_optional_file() -> bool {
        OPEN_FILE_COUNT.load(SeqCst) < get_open_file_budget() / 16
    }

    /// Appends `bytes` and returns their range in the file.
    pub fn append(&self, bytes: &[u8]) -> Result<Range<u64>> {
        self.punch_holes();
        STATS.spilled_bytes.add(bytes.len());
        if let Some(operator) = get_current_operator() {
            operator.spilled_bytes.add(bytes.len());
        }
        let start = self.len.fetch_add(bytes.len() as u64, SeqCst);
        self.file.write_all_at(bytes, start).context(&self.error_context)?;
        Ok(start..start + bytes.len() as u64)
    }

    /// Reads `len` bytes at `offset` and appends them to `buffer`.
    pub fn read_at(&self, buffer: &mut Buffer, offset: u64, len: usize) -> Result<()> {
        self.read_exact_at(&mut buffer.spare_capacity(len)[..len], offset)?;
        buffer.advance(len);
        Ok(())
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(buffer, offset).context(&self.error_context)
    }

    /// Marks `range` as unused. Its hole is punched only at the next `append`, because a file system may first write
    /// back the pages that a hole replaces, whereas closing the file discards them.
    pub fn release(&self, range: Range<u64>) {
        lock(&self.released_ranges).push(range);
    }

    /// Frees the disk space of `released_ranges`. Adjacent ranges are merged first, because a hole frees only whole
    /// pages.
    fn punch_holes(&self) {
        let mut released_ranges = std::mem::take(&mut *lock(&self.released_ranges));
        released_ranges.sort_by_key(|range| range.start);
        for hole in released_ranges.chunk_by(|a, b| a.end == b.start) {
            sys::punch_hole(&self.file, hole[0].start, hole[hole.len() - 1].end - hole[0].start);
        }
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        OPEN_FILE_COUNT.fetch_sub(1, SeqCst);
    }
}
