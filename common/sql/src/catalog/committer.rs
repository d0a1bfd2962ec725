//! Commits statements, and tracks which have committed, for the message of a run that fails later.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;

use hpipe_core::error::Result;
use hpipe_core::runtime::{cleanup, interrupt};
use hpipe_storage::table::Transaction;

#[derive(Default)]
pub struct Committer {
    report: RefCell<CommitReport>,
    /// Whether `-o` has a result that is published after the last statement.
    pub has_unpublished_output: Cell<bool>,
}

impl Committer {
    pub fn start_statement(&self, location: String, is_last: bool) {
        self.report.borrow_mut().start_statement(location, is_last);
    }

    pub fn commit(&self, transaction: Transaction) -> Result<()> {
        self.run_commit(|| transaction.commit())
    }

    /// Like `commit`, for a `request` to a server.
    #[cfg(feature = "metastore")]
    pub fn commit_request(&self, request: impl FnOnce() -> Result<()>) -> Result<()> {
        self.run_commit(|| cleanup::publish_result(request))
    }

    fn run_commit(&self, publish: impl FnOnce() -> Result<()>) -> Result<()> {
        interrupt::check_since_reset()?;
        self.report.borrow_mut().commit(publish, self.has_unpublished_output.get())
    }
}

#[derive(Default)]
struct CommitReport {
    /// The 1-based number of the running statement.
    statement_number: usize,
    /// The running statement's `file:line`.
    statement_location: String,
    is_last_statement: bool,
    /// The numbers of the committed statements, as ranges of consecutive numbers.
    committed_ranges: Vec<RangeInclusive<usize>>,
}

impl CommitReport {
    fn start_statement(&mut self, location: String, is_last: bool) {
        self.statement_number += 1;
        self.statement_location = location;
        self.is_last_statement = is_last;
    }

    /// Calls `publish`, and records the running statement as committed. After the last statement's commit, a
    /// signal no longer terminates the run, unless `has_unpublished_output`.
    fn commit(&mut self, publish: impl FnOnce() -> Result<()>, has_unpublished_output: bool) -> Result<()> {
        let mut committed_ranges = self.committed_ranges.clone();
        let range_start =
            committed_ranges.pop_if(|last| last.end() + 1 >= self.statement_number).map(|last| *last.start());
        committed_ranges.push(range_start.unwrap_or(self.statement_number)..=self.statement_number);
        let is_final = self.is_last_statement && !has_unpublished_output;
        cleanup::configure_next_publication(is_final, Some(self.format_report(&committed_ranges)))?;
        let result = publish();
        cleanup::configure_next_publication(false, None)?;
        if result.is_ok() {
            self.committed_ranges = committed_ranges;
        }
        result
    }

    fn format_report(&self, committed_ranges: &[RangeInclusive<usize>]) -> String {
        let location = &self.statement_location;
        let format_range = |range: &RangeInclusive<usize>| match (range.start(), range.end()) {
            (start, end) if start == end => start.to_string(),
            (start, end) => format!("{start}-{end}"),
        };
        match committed_ranges {
            [only] if only.start() == only.end() => format!("statement {} was committed, at {location}", only.end()),
            _ => {
                let ranges: Vec<String> = committed_ranges.iter().map(format_range).collect();
                format!("statements {} were committed, the last at {location}", ranges.join(", "))
            }
        }
    }
}
