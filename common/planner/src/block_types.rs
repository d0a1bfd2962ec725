//! Chooses where blocks are typed columns and where they are text rows. Rows stay text for as long as they only move,
//! and stay typed up to the first operator that needs text.

use std::sync::Arc;

use hpipe_core::key::Key;
use hpipe_execution::join::JoinStrategy;
use hpipe_execution::select::Select;
use hpipe_execution::sort::{RowLimit, can_filter_top_columns, can_sort_records};

use crate::physical::{PhysicalOperator, PhysicalPlan};

impl PhysicalPlan {
    /// Sets `is_typed` in this plan. `accepts_columns` is whether its consumer can read typed blocks.
    pub(super) fn choose_block_types(&mut self, accepts_columns: bool) {
        let accepts_columns = accepts_columns && self.format.schema.is_exact;
        self.is_typed = match &mut self.operator {
            PhysicalOperator::Scan(scan) => {
                let is_binary = scan.input.layout.storage.is_binary()
                    && scan.select.query.sample.is_none()
                    && scan.merge_keys.is_none();
                let reads_columns = is_binary && (accepts_columns || !scan.select.is_identity());
                configure_select(&mut scan.select, reads_columns, accepts_columns)
            }
            PhysicalOperator::Select(input, select) => {
                // An aggregation prints its keys faster than it builds columns from them, and a sort moves text faster.
                let only_prints = select.only_copies_columns()
                    && matches!(input.operator, PhysicalOperator::Aggregate { .. } | PhysicalOperator::Sort { .. });
                input.choose_block_types(accepts_columns || !(select.is_identity() || only_prints));
                configure_select(select, input.is_typed, accepts_columns)
            }
            PhysicalOperator::Limit(input, _) => {
                input.choose_block_types(accepts_columns && !input.runs_commands);
                input.is_typed
            }
            PhysicalOperator::Union(branches) => {
                branches.iter_mut().for_each(|branch| branch.choose_block_types(accepts_columns));
                branches.iter().any(|branch| branch.is_typed)
            }
            PhysicalOperator::Join(inputs, join) if join.strategy != JoinStrategy::TextRows => {
                inputs.iter_mut().for_each(|input| input.choose_block_types(true));
                accepts_columns
            }
            PhysicalOperator::Aggregate { input, .. } | PhysicalOperator::Shared(input, _) => {
                input.choose_block_types(true);
                accepts_columns
            }
            PhysicalOperator::Shuffle(input, shuffle) => {
                input.choose_block_types(accepts_columns && shuffle.can_write_columns());
                false
            }
            PhysicalOperator::Sort { input, keys, row_limit: Some(row_limit) } => {
                input.choose_top_input_types(keys, *row_limit);
                false
            }
            PhysicalOperator::Sort { input, keys, row_limit: None } => {
                input.choose_record_input_types(accepts_columns && !keys.is_empty(), keys);
                input.is_typed
            }
            PhysicalOperator::Window { input, windows, .. } => {
                input.choose_record_input_types(true, &[&windows.partition_keys[..], &windows.order_keys].concat());
                input.is_typed && accepts_columns
            }
            PhysicalOperator::TopPerGroup { input, group_keys, keys, row_limit, .. } if group_keys.is_empty() => {
                input.choose_top_input_types(keys, *row_limit);
                false
            }
            _ => {
                self.inputs_mut().iter_mut().for_each(|input| input.choose_block_types(false));
                false
            }
        };
    }

    /// Keeps the input of a top-N typed, if its rows can then be filtered before they are printed.
    fn choose_top_input_types(&mut self, keys: &[Key], row_limit: RowLimit) {
        let can_filter = can_filter_top_columns(&self.format, keys, row_limit) && !self.is_sorted_by(keys);
        self.choose_block_types(self.has_columnar_source() && can_filter);
    }

    /// Keeps the input of a sort by `keys` typed if `is_preferred`, so that it is sorted as records.
    fn choose_record_input_types(&mut self, is_preferred: bool, keys: &[Key]) {
        self.choose_block_types(is_preferred && self.has_columnar_source() && can_sort_records(&self.format, keys));
    }

    /// Whether this plan's rows are typed columns before they are printed.
    fn has_columnar_source(&self) -> bool {
        match &self.operator {
            PhysicalOperator::Scan(scan) => scan.input.layout.storage.is_binary(),
            PhysicalOperator::Select(input, _) | PhysicalOperator::Window { input, .. } => input.has_columnar_source(),
            PhysicalOperator::Union(branches) => branches.iter().all(Self::has_columnar_source),
            PhysicalOperator::Aggregate { .. } | PhysicalOperator::Shared(..) => self.format.is_reformattable,
            PhysicalOperator::Join(_, join) => join.strategy != JoinStrategy::TextRows,
            _ => false,
        }
    }
}

/// Returns whether `select` writes typed blocks. Parsing loses a value's original text, such as `007`.
fn configure_select(select: &mut Arc<Select>, reads_columns: bool, accepts_columns: bool) -> bool {
    let select = Arc::get_mut(select).expect("a plan's operators are not shared before it runs");
    let may_parse_text = select.format.is_reformattable && !select.query.select_lists.is_empty();
    select.reads_typed_blocks = reads_columns;
    select.writes_typed_blocks = accepts_columns && (reads_columns || may_parse_text);
    select.writes_typed_blocks
}
