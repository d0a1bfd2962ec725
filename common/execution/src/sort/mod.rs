//! Sorting, merging and top-N, all stable.
//!
//! Rows are loaded into an in-memory run until the memory reservation is full. If the input fits in one run, that run
//! is sorted and streamed out. Otherwise each run is sorted and spilled, and the runs are merged.

mod adjacent;
mod buckets;
mod column_filter;
mod cursors;
mod each;
mod entry;
mod group_filter;
mod leaves;
mod load;
mod merge;
mod order_by;
mod packed_run;
mod radix;
mod records;
mod rounds;
mod runs;
mod sample_sort;
mod sorter;
mod store;
mod thresholds;
mod top;
mod typed_rows;

pub use adjacent::{KeyBoundary, PreviousKey, compute_key_boundaries, compute_whole_key_boundaries, validate_order};
pub use column_filter::{can_filter_top_columns, filter_top_columns};
pub use each::sort_each_file;
pub use merge::{merge_input, resolve_merge_keys};
pub use order_by::{order_by, select_top_per_group, sort_reusing_memory, sort_rows, sort_with_limit, with_rank_column};
pub use records::decode_records;
pub use runs::SpilledRuns;
pub use sorter::RecycledRun;
pub use top::{Rank, RowLimit, TiePolicy, limit_sorted_groups, select_top_rows};
pub use typed_rows::{ColumnAppender, can_sort_records, convert_from_records, convert_to_records};
