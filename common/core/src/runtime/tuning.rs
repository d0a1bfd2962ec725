//! The thresholds and switches of adaptive code paths. Tests override them through `HPIPE_TUNING`, such as
//! `block_rows=3,optimizer=0`, so that small inputs reach every path. No result depends on them, except for a row order
//! that the query leaves open.

use std::sync::OnceLock;

use super::resources::KB;
use crate::error::Result;
use crate::usage;

pub struct Tuning {
    /// An input up to this size runs on one thread, because it is finished before a second thread would have started.
    pub serial_input_bytes: usize,
    /// The maximum row count of a typed block that a scan or a join produces.
    pub block_rows: usize,
    /// The number of rows after which a partial aggregation decides whether it is effective.
    pub aggregation_probe_rows: usize,
    /// Indexing this many build rows takes less time than starting another thread.
    pub join_rows_per_thread: usize,
    /// The estimated row count from which unordered windows are computed by an aggregation and a join.
    pub min_aggregated_window_rows: usize,
    /// Whether a join or an aggregation indexes an array by dense integer keys.
    pub uses_direct_index: bool,
    pub uses_dictionaries: bool,
    /// Whether an aggregation with many groups buffers and partitions its rows.
    pub uses_partitioned_aggregation: bool,
    pub uses_runtime_filters: bool,
    pub uses_optimizer: bool,
}

const DEFAULT_TUNING: Tuning = Tuning {
    serial_input_bytes: 32 * KB,
    block_rows: 8192,
    aggregation_probe_rows: 32 << 10,
    join_rows_per_thread: 16 << 10,
    min_aggregated_window_rows: 100_000,
    uses_direct_index: true,
    uses_dictionaries: true,
    uses_partitioned_aggregation: true,
    uses_runtime_filters: true,
    uses_optimizer: true,
};

static OVERRIDDEN_TUNING: OnceLock<Tuning> = OnceLock::new();

#[inline]
pub fn get_tuning() -> &'static Tuning {
    OVERRIDDEN_TUNING.get().unwrap_or(&DEFAULT_TUNING)
}

/// Applies `HPIPE_TUNING`, if it is set. Call it before any operator runs.
pub fn load_tuning() -> Result<()> {
    let Ok(assignments) = std::env::var("HPIPE_TUNING") else { return Ok(()) };
    let mut tuning = DEFAULT_TUNING;
    for assignment in assignments.split_terminator(',') {
        match assignment.split_once('=').and_then(|(name, value)| Some((name, value.parse::<usize>().ok()?))) {
            Some(("serial_input_bytes", bytes)) => tuning.serial_input_bytes = bytes,
            Some(("block_rows", rows @ 1..)) => tuning.block_rows = rows,
            Some(("aggregation_probe_rows", rows)) => tuning.aggregation_probe_rows = rows,
            Some(("join_rows_per_thread", rows @ 1..)) => tuning.join_rows_per_thread = rows,
            Some(("min_aggregated_window_rows", rows)) => tuning.min_aggregated_window_rows = rows,
            Some(("direct_index", switch)) => tuning.uses_direct_index = switch > 0,
            Some(("dictionaries", switch)) => tuning.uses_dictionaries = switch > 0,
            Some(("partitioned_aggregation", switch)) => tuning.uses_partitioned_aggregation = switch > 0,
            Some(("runtime_filters", switch)) => tuning.uses_runtime_filters = switch > 0,
            Some(("optimizer", switch)) => tuning.uses_optimizer = switch > 0,
            _ => return Err(usage!("HPIPE_TUNING has the invalid assignment {assignment}")),
        }
    }
    OVERRIDDEN_TUNING.get_or_init(|| tuning);
    Ok(())
}
