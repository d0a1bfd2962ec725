//! `--rejects`: collects the input rows that cannot be read, so that the run can continue without them.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use super::block::LineLocation;
use super::{Block, SourceLocation};
use crate::error::{Error, Result, pluralize};
use crate::failure;
use crate::runtime::lock;
use crate::runtime::stats::Counter;

/// Returns the bytes of the row that starts at a line index of a block, as they are in the file, or `None` if they
/// cannot be read.
pub type RawRowLookup = Arc<dyn Fn(u32) -> Option<Vec<u8>> + Send + Sync>;

/// Fills a buffer with the first bytes of a block, as they are in the file.
pub type RawBlockReader = Arc<dyn Fn(&mut [u8]) -> std::io::Result<()> + Send + Sync>;

pub struct RejectedRow {
    pub file_name: String,
    pub line_number: u64,
    pub error: String,
    pub raw_row: Vec<u8>,
}

struct Collector {
    max_count: usize,
    /// The position of each file in input order.
    file_indices: Mutex<HashMap<String, usize>>,
    /// In no particular order. A file that is read twice contributes its rows twice.
    rejected_rows: Mutex<Vec<(LineLocation, String, Vec<u8>)>>,
    /// The number of rows read, including the rejected ones.
    row_count: Counter,
}

static COLLECTOR: OnceLock<Collector> = OnceLock::new();

pub fn enable(max_count: usize) {
    COLLECTOR.get_or_init(|| Collector {
        max_count,
        file_indices: Mutex::default(),
        rejected_rows: Mutex::default(),
        row_count: Counter::default(),
    });
}

pub fn is_enabled() -> bool {
    COLLECTOR.get().is_some()
}

/// Appends `file_names` to the input order. It is called during planning, because files are read in parallel.
pub fn register_files(file_names: impl Iterator<Item = String>) {
    let Some(collector) = COLLECTOR.get() else { return };
    let mut file_indices = lock(&collector.file_indices);
    for name in file_names {
        let index = file_indices.len();
        file_indices.entry(name).or_insert(index);
    }
}

pub fn list_files() -> Vec<String> {
    COLLECTOR.get().map_or_default(|collector| lock(&collector.file_indices).keys().cloned().collect())
}

pub fn count_read_rows(row_count: usize) {
    if let Some(collector) = COLLECTOR.get() {
        collector.row_count.add(row_count);
    }
}

/// Records `raw_row`, which starts at `line_index` of the block at `location`. Returns `false` if its file has now
/// exceeded `--max-rejects`, in which case the caller must fail.
#[must_use]
pub fn record_rejected_row(location: &SourceLocation, line_index: u32, error: &Error, raw_row: Vec<u8>) -> bool {
    let Some(collector) = COLLECTOR.get() else { return false };
    lock(&collector.rejected_rows).push((location.locate_line(line_index), error.format_without_location(), raw_row));
    location.line_counts.rejected_row_count.fetch_add(1, Relaxed) < collector.max_count
}

/// Returns the rejected rows in input order. All reads must have ended, because a line number depends on the line
/// counts of all earlier blocks.
pub fn list_rows() -> Vec<RejectedRow> {
    let Some(collector) = COLLECTOR.get() else { return Vec::new() };
    let to_row = |(location, error, raw_row): &(LineLocation, String, Vec<u8>)| RejectedRow {
        file_name: location.line_counts.file_name.clone(),
        line_number: location.get_line_number(),
        error: error.clone(),
        raw_row: raw_row.clone(),
    };
    let mut rows: Vec<_> = lock(&collector.rejected_rows).iter().map(to_row).collect();
    let file_indices = lock(&collector.file_indices);
    let get_position =
        |row: &RejectedRow| (file_indices.get(&row.file_name).copied(), row.file_name.clone(), row.line_number);
    // A script may rewrite a file between two reads, so equal positions do not imply the same row.
    rows.sort_by_cached_key(|row| (get_position(row), row.raw_row.clone(), row.error.clone()));
    rows.dedup_by(|a, b| get_position(a) == get_position(b) && a.raw_row == b.raw_row);
    rows
}

/// Returns `result`, the outcome of a statement, unless too many rows were rejected or every row was.
pub fn validate_rejected_count<T>(result: Result<T>) -> Result<T> {
    let Some(collector) = COLLECTOR.get() else { return result };
    let rows = list_rows();
    let reason = if rows.len() > collector.max_count {
        format!("--max-rejects allows only {}", pluralize(collector.max_count, "rejected row"))
    } else if result.is_ok() && lock(&collector.rejected_rows).len() as u64 >= collector.row_count.get() {
        "every row was rejected".into()
    } else {
        return result;
    };
    match rows.first() {
        Some(RejectedRow { file_name, line_number, error, .. }) => {
            Err(failure!("{reason}; the first is {file_name}:{line_number}: {error}"))
        }
        None => result,
    }
}

impl Block {
    /// Under `--rejects`, records the input row from which `row` derives. If it returns `true`, the caller must omit
    /// `row` from its output and continue. Otherwise the caller must fail at `row`.
    #[cold]
    #[must_use]
    pub fn try_reject_row(&self, row: usize, error: &Error) -> bool {
        let Some(location @ SourceLocation { raw_rows: Some(raw_rows), .. }) = &self.source_location else {
            return false;
        };
        let line_index = location.line_index(row);
        error.is_rejectable()
            && raw_rows(line_index).is_some_and(|raw_row| record_rejected_row(location, line_index, error, raw_row))
    }

    /// Removes `row` if `try_reject_row` accepts it, and otherwise fails at it. Returns whether it was removed.
    #[cold]
    pub fn reject_or_fail_at(&mut self, row: usize, error: Error) -> bool {
        let is_rejected = self.typed.is_none() && self.try_reject_row(row, &error);
        if is_rejected {
            self.retain_rows(&Vec::from_iter((0..self.len() as u32).filter(|&other| other as usize != row)));
        } else {
            self.fail_at(row, error);
        }
        is_rejected
    }

    pub fn can_reject_rows(&self) -> bool {
        self.source_location.as_ref().is_some_and(|location| location.raw_rows.is_some())
    }

    /// Makes any later error in these rows fatal. Call it once an input row may have contributed to the result, or
    /// once other data is indexed by row.
    pub fn disable_rejects(&mut self) {
        if let Some(location) = &mut self.source_location {
            location.raw_rows = None;
        }
    }
}
