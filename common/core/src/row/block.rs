//! `Block`: a sequence of complete rows, with the source location needed to report a bad row's line number.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

use super::TypedColumns;
use super::rejects::{RawBlockReader, RawRowLookup};
use crate::error::Error;
use crate::failure;
use crate::runtime::buffer::ByteStrings;
use crate::runtime::lock;
use crate::runtime::stats::STATS;

#[derive(Default, Clone)]
pub struct Block {
    /// Text rows, each ending in a line feed, or binary records in an operator-specific format.
    pub rows: ByteStrings,
    /// Columnar values. If present, `rows` contains one empty item for each row.
    pub typed: Option<Arc<dyn TypedColumns>>,
    /// The file and lines that the rows were read from. `None` once the rows have been reordered.
    pub source_location: Option<SourceLocation>,
    /// The number of rows that precede this block in the stream. Set only by `Stream::with_row_offsets`.
    pub row_offset: u64,
    /// The error of the bad row that follows the block's last row. The rows before a bad row are still processed, so
    /// neither the reported error nor the output of `--limit` depends on block boundaries.
    pub deferred_error: Option<Error>,
    /// The line index and column index of each invalid value that `--lenient` accepted.
    lenient_values: Vec<(u32, usize)>,
    /// The number of CSV fields with text after their closing quote that `--lenient` accepted.
    pub stray_quote_count: usize,
}

#[derive(Clone)]
pub struct SourceLocation {
    pub line_counts: Arc<LineCounts>,
    /// The block's index within its file.
    pub block_index: usize,
    /// Each row's line index within the block. Empty while row `i` is line `i`.
    pub line_indices: Vec<u32>,
    /// Present while `--rejects` may drop one of the rows.
    pub raw_rows: Option<RawRowLookup>,
    /// Present under `--rejects` until the block is normalized, if its bytes are one range of a local file.
    pub raw_block_reader: Option<RawBlockReader>,
}

impl SourceLocation {
    pub fn new(line_counts: Arc<LineCounts>, block_index: usize) -> Self {
        Self { line_counts, block_index, line_indices: Vec::new(), raw_rows: None, raw_block_reader: None }
    }

    fn with_line_indices(&self, line_indices: Vec<u32>) -> Self {
        Self { line_indices, raw_rows: self.raw_rows.clone(), ..Self::new(self.line_counts.clone(), self.block_index) }
    }

    pub(super) fn locate_line(&self, line_index: u32) -> LineLocation {
        LineLocation { line_counts: self.line_counts.clone(), block_index: self.block_index, line_index }
    }

    /// The location of a block that contains only the range `rows`.
    #[must_use]
    pub fn slice_rows(&self, rows: std::ops::Range<usize>) -> Self {
        let is_identity_mapping = rows.start == 0 && self.line_indices.is_empty();
        let lines = if is_identity_mapping { Vec::new() } else { rows.map(|row| self.line_index(row)).collect() };
        self.with_line_indices(lines)
    }

    /// The location of a block that contains only the rows whose indices are in `rows`.
    #[must_use]
    pub fn select_rows(&self, rows: &[u32]) -> Self {
        let lines = rows.iter().map(|&row| self.line_index(row as usize)).collect();
        self.with_line_indices(lines)
    }

    pub(super) fn line_index(&self, row: usize) -> u32 {
        self.line_indices.get(row).copied().unwrap_or(row as u32)
    }
}

impl Block {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Clears the block for reuse, keeping its allocations.
    pub fn reset(&mut self) {
        self.flush_lenient_count();
        self.rows.clear();
        self.typed = None;
        self.source_location = None;
        self.deferred_error = None;
    }

    /// Replaces the rows with `row_count` rows of typed `columns`.
    pub fn set_columns(&mut self, columns: Arc<dyn TypedColumns>, row_count: usize) {
        self.rows.clear();
        self.rows.bounds.resize(row_count + 1, 0);
        self.typed = Some(columns);
    }

    /// Truncates the block before `row`, and stores `error` as its deferred error.
    #[cold]
    pub fn fail_at(&mut self, row: usize, error: Error) {
        self.deferred_error = Some(self.attach_location(row, error));
        self.rows.truncate(row);
    }

    /// Truncates the block with a deferred error at the first row whose last value ends in CR, which a reader would
    /// parse as part of a CRLF line terminator. Call this when the rows have a new last column.
    pub fn reject_trailing_carriage_return(&mut self) {
        if memchr::memchr(b'\r', &self.rows.data).is_some()
            && let Some(row) = (0..self.len()).find(|&row| self.rows.get(row).ends_with(b"\r\n"))
        {
            self.fail_at(
                row,
                failure!("the value that would end this row ends in a carriage return, which would be lost"),
            );
        }
    }

    /// Adds a row's file and line to an error.
    pub fn attach_location(&self, row: usize, mut error: Error) -> Error {
        if self.source_location.as_ref().is_some_and(|location| location.line_counts.has_table_definition) {
            error = error.replace_option_hints(
                &[" -d ", " -H", "--null", "--quote", "--no-quote", "--skip-lines"],
                "the table's ROW FORMAT, NULL marker or header setting may not match this file",
            );
        }
        match &self.source_location {
            Some(location) => error.with_location(Arc::new(location.locate_line(location.line_index(row)))),
            None => error,
        }
    }

    /// Whether `row` is the first line of a file for which no header was declared.
    pub fn may_be_header(&self, row: usize) -> bool {
        self.source_location
            .as_ref()
            .is_some_and(|location| location.line_counts.may_start_with_header && location.block_index == 0 && row == 0)
    }

    /// Retains only the rows whose indices are in `rows`, which must be ascending.
    pub fn retain_rows(&mut self, rows: &[u32]) {
        self.retain_line_numbers(rows);
        self.rows.retain_indices(rows);
    }

    /// Filters only the line numbers by `rows`, for a caller that is about to replace the rows with derived ones.
    pub fn retain_line_numbers(&mut self, rows: &[u32]) {
        match &mut self.source_location {
            _ if rows.len() == self.rows.len() => {}
            Some(location) if location.line_indices.is_empty() => location.line_indices.extend(rows),
            Some(location) => {
                location.line_indices = rows.iter().map(|&row| location.line_index(row as usize)).collect()
            }
            None => {}
        }
    }

    /// Records an invalid value that `--lenient` accepted. Repeated reads of one value are counted once. Reordered rows
    /// have no line number to deduplicate by, and a sorter reads its keys repeatedly, so they are recorded only if
    /// `is_first_read`.
    pub fn record_lenient_value(&mut self, row: usize, column: usize, is_first_read: bool) {
        match &self.source_location {
            Some(location) => self.lenient_values.push((location.line_index(row), column)),
            None if is_first_read => self.lenient_values.push((row as u32, column)),
            None => {}
        }
    }

    /// Adds the number of distinct recorded values to the statistics, and clears them.
    pub fn flush_lenient_count(&mut self) {
        self.lenient_values.sort_unstable();
        self.lenient_values.dedup();
        STATS.lenient_values.add(self.lenient_values.drain(..).len() + std::mem::take(&mut self.stray_quote_count));
    }
}

/// The number of lines in each block of one file. Blocks are read in parallel, so the numbers are
/// added up only when a message is printed.
#[derive(Default)]
pub struct LineCounts {
    pub file_name: String,
    /// The number of lines that precede the first block, such as a header.
    pub leading_line_count: u64,
    pub path: Option<PathBuf>,
    /// For a reader that begins in mid-file: counts the lines before its start offset.
    pub count_skipped_lines: Option<Box<dyn Fn() -> u64 + Send + Sync>>,
    /// The cached result of `count_skipped_lines`.
    pub skipped_line_count: OnceLock<u64>,
    pub rejected_row_count: AtomicUsize,
    /// Whether the first row is the first line of a text file for which no header was declared.
    pub may_start_with_header: bool,
    /// Whether the file's format comes from its table, and not from options.
    pub has_table_definition: bool,
    /// The line count of each block, by block index.
    pub block_line_counts: Mutex<Vec<u32>>,
}

impl LineCounts {
    pub fn record_line_count(&self, block_index: usize, line_count: usize) {
        let mut counts = lock(&self.block_line_counts);
        if counts.len() <= block_index {
            counts.resize(block_index + 1, 0);
        }
        counts[block_index] = line_count as u32;
    }
}

pub(super) struct LineLocation {
    pub line_counts: Arc<LineCounts>,
    block_index: usize,
    line_index: u32,
}

impl LineLocation {
    pub fn get_line_number(&self) -> u64 {
        let line_counts = &self.line_counts;
        let count_skipped_lines = || line_counts.count_skipped_lines.as_ref().map_or(0, |count_lines| count_lines());
        let skipped_lines = line_counts.skipped_line_count.get_or_init(count_skipped_lines);
        let earlier_block_lines: u64 =
            lock(&line_counts.block_line_counts).iter().take(self.block_index).map(|&count| u64::from(count)).sum();
        line_counts.leading_line_count + skipped_lines + earlier_block_lines + u64::from(self.line_index) + 1
    }
}

impl fmt::Display for LineLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line_counts.file_name, self.get_line_number())
    }
}
