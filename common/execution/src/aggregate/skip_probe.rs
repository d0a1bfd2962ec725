//! Decides when a hash table of partial aggregation is flushed, and when rows bypass it.

use hpipe_core::key::KeySet;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::tuning::get_tuning;

/// After a failed probe of N rows, skip partial aggregation for `N * SKIP_FACTOR` rows, then probe again.
const SKIP_FACTOR: usize = 30;

/// The keys inserted since the last flush, with the counts that decide whether partial aggregation is effective.
#[derive(Default)]
pub struct SkipAggregationProbe {
    pub keys: KeySet,
    row_count: usize,
    /// The number of upcoming rows that bypass the hash table and become partial records directly.
    pub rows_to_skip: usize,
    /// Set if keys come from a dictionary. Sorted input may list all its entries before the first repeats, so only a full
    /// table shows that aggregation is ineffective.
    pub expects_repeats: bool,
}

impl SkipAggregationProbe {
    /// Counts `new_row_count` more rows, and returns whether to flush the keys. `used_bytes` is the size of the keys
    /// and their states, and `max_bytes` is its limit. Starts skipping aggregation if too few keys repeat.
    pub fn should_flush(&mut self, used_bytes: usize, max_bytes: usize, new_row_count: usize) -> bool {
        let probe_rows = get_tuning().aggregation_probe_rows;
        let is_probe_complete =
            !self.expects_repeats && self.row_count < probe_rows && self.row_count + new_row_count >= probe_rows;
        self.row_count += new_row_count;
        let row_count = self.row_count;
        let repeat_count = row_count - self.keys.len();
        let is_full = used_bytes > max_bytes;
        // By the birthday problem, n rows drawn from g equally likely keys have about n² / 2g repeats. That gives an
        // estimate of g, and so of the size of a table with all keys.
        let estimated_total_bytes = used_bytes * row_count / (2 * repeat_count + 1);
        // Hashing a row costs about a third of sorting it.
        let should_skip =
            repeat_count * 5 < row_count * 2 && (is_full || (is_probe_complete && estimated_total_bytes > max_bytes));
        if should_skip {
            record_code_path("a bypass of the hash table");
            self.rows_to_skip = row_count * SKIP_FACTOR;
        }
        should_skip || is_full
    }

    /// Returns whether the next `row_count` rows bypass the hash table, and deducts them from `rows_to_skip`.
    pub fn try_skip_rows(&mut self, row_count: usize) -> bool {
        let is_skipping = self.rows_to_skip > 0;
        self.rows_to_skip = self.rows_to_skip.saturating_sub(row_count);
        is_skipping
    }

    pub fn clear(&mut self) {
        self.keys.clear();
        self.row_count = 0;
    }
}
