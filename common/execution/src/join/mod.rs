//! Equi-joins. The right input is the build side and the left input is the probe side. The output is in the order of
//! the left input.
//!
//! If the build side fits in memory, a hash join is used, over text rows or typed columns. Otherwise a sort-merge join is used, and its output is sorted
//! back into the left input's order.

mod columnar;
mod hash_join;
mod plan;
mod residual;
mod sort_merge;
mod table;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use columnar::execute_columnar_join;
pub use plan::{Join, JoinSpec, JoinStrategy, JoinType, LEFT, RIGHT};
pub use sort_merge::{
    compute_shuffle_partition, encode_sort_records, get_source_task, merge_records, restore_left_order,
};

use self::hash_join::HashJoinProbe;
use self::table::{MAX_TABLE_BYTES, TableBuilder};
use hpipe_core::error::Result;
use hpipe_core::row::Stream;
use hpipe_core::runtime::resources::Resources;

/// If a build row is longer than this, an output batch can be many times larger than its probe batch.
const EXPANDING_ROW_BYTES: usize = 256;

/// Joins the text rows that `open_left` returns with `right`. `open_left` is called only after `right` has been read, so
/// that the two inputs do not compete for memory.
pub fn execute_text_join(
    join: Arc<Join>,
    open_left: impl FnOnce() -> Result<Stream>,
    right: Stream,
    resources: &Resources,
) -> Result<Stream> {
    let reservation = resources.pool.reserve_spillable();
    let table = TableBuilder::new(resources.thread_count)?;
    let mut right = join.prepare_right(right);
    // Reserve 1.5 times the table's size, to cover the matched-row bitmap and the construction of duplicate-key lists.
    let is_full = || !reservation.resize(table.memory_size() / 2 * 3) || table.memory_size() as u64 > MAX_TABLE_BYTES;
    right.for_each_until(resources, (), is_full, |batch, context| {
        join.encode_build_rows(batch);
        table.add_batch(batch, context)
    })?;
    if right.is_done() {
        drop(right);
        let reservation = reservation.into_fixed(table.memory_size());
        let has_long_rows = table.max_row_len.load(Relaxed) > EXPANDING_ROW_BYTES;
        let table = table.build(resources)?;
        let may_expand = join.kind.outputs_right_columns()
            && (has_long_rows || table.has_duplicate_keys() || join.kind.keeps_unmatched_right());
        let rows = join.prepare_left(open_left()?).apply(HashJoinProbe::new(
            join,
            table,
            resources.max_batch_bytes(),
            reservation,
        ));
        Ok(if may_expand { rows.mark_expanding(resources) } else { rows }
            .map(|batch| batch.block.reject_trailing_carriage_return()))
    } else {
        let spilled_rows = sort_merge::spill_build_rows(table.into_records(), resources)?;
        drop(reservation);
        sort_merge::sort_merge_join(join.clone(), open_left, spilled_rows, right.into_remainder(), resources)
    }
}
