//! Process-wide counters, for `--stats`, the progress bar and the warnings printed at exit.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};

use serde::{Deserialize, Serialize};

use super::lock;

pub static STATS: LazyLock<Stats> = LazyLock::new(Stats::default);

/// The tool's name, which prefixes every diagnostic.
pub static TOOL_NAME: OnceLock<String> = OnceLock::new();

#[derive(Default, Serialize, Deserialize)]
pub struct Stats {
    pub rows_in: Counter,
    pub bytes_in: Counter,
    pub rows_out: Counter,
    pub bytes_out: Counter,
    pub files_read: Counter,
    pub spills: Counter,
    pub spilled_bytes: Counter,
    pub scripts_run: Counter,
    pub retries: Counter,
    /// Values that `--lenient` read as NULL or coerced to an approximate value.
    pub lenient_values: Counter,
    /// Rows that `--lenient` padded or truncated.
    pub lenient_rows: Counter,
    /// Values that `--lenient` printed although they contain a separator or look like NULL.
    #[serde(skip)]
    pub lenient_outputs: Counter,
    pub rows_per_reducer: Mutex<Vec<u64>>,
    pub counters: Mutex<ScriptCounters>,
    /// One entry for each script process.
    pub tasks: Mutex<Vec<TaskStats>>,
    /// The most frequent keys of the last shuffle. They are counted only if `has_details` is set.
    pub frequent_keys: Mutex<Vec<FrequentKey>>,
    /// The message of the error that ended the run.
    pub error: Mutex<Option<String>>,
    #[serde(skip)]
    has_details: AtomicBool,
    /// The input that mappers and reducers have received so far, for the progress bar.
    #[serde(skip)]
    pub mapper_input_bytes: Counter,
    #[serde(skip)]
    pub reducer_input_rows: Counter,
    /// The total size of the input files, for the progress bar. It is 0 if any input is a stream.
    #[serde(skip)]
    pub bytes_expected: Counter,
    /// The text of the last `reporter:status:` line that a script wrote to stderr.
    #[serde(skip)]
    pub status: Mutex<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TaskStats {
    pub is_reducer: bool,
    pub index: u64,
    /// The task's name in error messages.
    pub name: String,
    pub command: String,
    pub rows_in: u64,
    pub rows_out: u64,
    pub seconds: f64,
    pub is_success: bool,
}

#[derive(Serialize, Deserialize)]
pub struct FrequentKey {
    pub key: String,
    pub rows: u64,
}

/// Script counters, by group and name.
pub type ScriptCounters = BTreeMap<String, BTreeMap<String, i128>>;

impl Stats {
    /// Requests the statistics that take time to collect.
    pub fn enable_details(&self) {
        self.has_details.store(true, Relaxed);
    }

    pub fn has_details(&self) -> bool {
        self.has_details.load(Relaxed)
    }

    /// Records the outcome of the run, and sorts the tasks, which end in no particular order.
    pub fn finish(&self, error: Option<&crate::error::Error>) {
        *lock(&self.error) = error.map(ToString::to_string);
        lock(&self.tasks).sort_by_key(|task| (task.is_reducer, task.command.clone(), task.index, task.name.clone()));
    }

    pub fn add_counters(&self, counters: &ScriptCounters) {
        let mut totals = lock(&self.counters);
        for (group, group_counters) in counters {
            for (name, amount) in group_counters {
                *totals.entry(group.clone()).or_default().entry(name.clone()).or_default() += amount;
            }
        }
    }

    pub fn add_reducer_rows(&self, reducer: usize, row_count: u64) {
        let mut totals = lock(&self.rows_per_reducer);
        if totals.len() <= reducer {
            totals.resize(reducer + 1, 0);
        }
        totals[reducer] += row_count;
    }

    /// Adds the statistics of another process.
    pub fn merge(&self, other: &Self) {
        for (total, other_counter) in self.list_summed_counters().into_iter().zip(other.list_summed_counters()) {
            total.add(other_counter.get() as usize);
        }
        for (reducer, &row_count) in lock(&other.rows_per_reducer).iter().enumerate() {
            self.add_reducer_rows(reducer, row_count);
        }
        self.add_counters(&lock(&other.counters));
        lock(&self.tasks).extend_from_slice(&lock(&other.tasks));
    }

    fn list_summed_counters(&self) -> [&Counter; 11] {
        [
            &self.rows_in,
            &self.bytes_in,
            &self.rows_out,
            &self.bytes_out,
            &self.files_read,
            &self.spills,
            &self.spilled_bytes,
            &self.scripts_run,
            &self.retries,
            &self.lenient_values,
            &self.lenient_rows,
        ]
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        if amount > 0 {
            self.0.fetch_add(amount as u64, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A terminal display, such as the progress bar, that must be hidden while a line is printed.
pub trait Overlay: Send {
    fn hide_during(&self, print: &mut dyn FnMut());

    /// Called before rows are written to standard output, which may reach the terminal.
    fn prepare_for_stdout(&self);
}

pub static OVERLAY: Mutex<Option<Box<dyn Overlay>>> = Mutex::new(None);

pub fn prepare_for_stdout() {
    if let Some(overlay) = &*lock(&OVERLAY) {
        overlay.prepare_for_stdout();
    }
}

/// Writes complete `lines` to stderr in a single write.
pub fn write_stderr(lines: &[u8]) {
    // A closed stderr does not fail the job.
    let mut print = || drop(super::streams::write_all(std::io::stderr(), lines));
    match &*lock(&OVERLAY) {
        Some(overlay) => overlay.hide_during(&mut print),
        None => print(),
    }
}

pub fn print_diagnostic(message: impl std::fmt::Display) {
    write_stderr(format!("{}: {message}\n", TOOL_NAME.get().map_or("hpipe", String::as_str)).as_bytes());
}
