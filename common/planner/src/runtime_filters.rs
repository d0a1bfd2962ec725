//! Pushes the keys of one side of a join down its other side, toward the scans.

use std::sync::Arc;

use hpipe_execution::join::{Join, JoinType, LEFT, RIGHT};
use hpipe_execution::select::Select;
use hpipe_expr::{BoundExpr, IntSet};

use crate::{PhysicalOperator, PhysicalPlan};

impl PhysicalPlan {
    /// Whether this operator or one below it removes rows by a condition, a runtime filter or a limit.
    pub fn is_filtered(&self) -> bool {
        let removes_rows = match &self.operator {
            PhysicalOperator::Scan(scan) => scan.select.is_filter() || !scan.delegated_conditions.is_empty(),
            PhysicalOperator::Select(_, select) => select.is_filter(),
            PhysicalOperator::Limit(..) | PhysicalOperator::Sort { row_limit: Some(_), .. } => true,
            PhysicalOperator::Aggregate { aggregation, .. } => aggregation.keys.is_empty(),
            _ => false,
        };
        removes_rows || self.inputs().iter().any(Self::is_filtered)
    }

    /// Pushes down a filter that drops the rows whose integer `column` is not in `keys`. The caller must drop those rows
    /// too, since some may remain. Returns whether any operator applies the filter.
    pub fn push_down_runtime_filter(&mut self, column: usize, keys: &Arc<IntSet>) -> bool {
        match &mut self.operator {
            PhysicalOperator::Scan(scan) => {
                let Some(source_column) = add_to_select(&mut scan.select, column, keys) else { return false };
                scan.input.prune_by_keys(source_column, keys);
                true
            }
            PhysicalOperator::Select(input, select) => {
                select.find_source_column(column).is_some_and(|source| input.push_down_runtime_filter(source, keys))
                    || add_to_select(select, column, keys).is_some()
            }
            PhysicalOperator::Union(branches) => {
                let applied_count: usize =
                    branches.iter_mut().map(|branch| usize::from(branch.push_down_runtime_filter(column, keys))).sum();
                applied_count == branches.len()
            }
            PhysicalOperator::Join(inputs, join) => push_through_join(inputs, join, column, keys),
            PhysicalOperator::Aggregate { input, aggregation, is_input_sorted: false }
                if aggregation.grouping_sets.is_empty()
                    && !aggregation.encoder.projection.needs_row_ordinals
                    && let Some(BoundExpr::Column(field, _)) = aggregation.key_exprs.get(column) =>
            {
                input.push_down_runtime_filter(field.column, keys)
            }
            _ => false,
        }
    }
}

/// Adds the filter to `select` if its output `column` is a copy of an integer input column, and returns that column.
fn add_to_select(select: &mut Arc<Select>, column: usize, keys: &Arc<IntSet>) -> Option<usize> {
    select.format.schema.column(column).ty.filter(|ty| ty.is_int())?;
    let source_column = select.find_source_column(column)?;
    Arc::get_mut(select)?.add_runtime_filter(source_column, keys);
    Some(source_column)
}

/// Pushes the filter into the side that has the output `column`. If that column is a join key, the other side's rows
/// with other keys could match only rows that are dropped, so that side is filtered too.
fn push_through_join(inputs: &mut [PhysicalPlan; 2], join: &Join, column: usize, keys: &Arc<IntSet>) -> bool {
    let left_column_count = inputs[LEFT].format.schema.columns.len();
    let (side, side_column) = match column.checked_sub(left_column_count) {
        None if !join.kind.keeps_unmatched_right() => (LEFT, column),
        Some(index) if matches!(join.kind, JoinType::Inner | JoinType::Right) => {
            let mut right_columns = (0..).filter(|&right_column| join.outputs_right_column(right_column));
            (RIGHT, right_columns.nth(index).unwrap_or_default())
        }
        _ => return false,
    };
    for key_columns in join.iter_int_key_columns().filter(|key_columns| key_columns[side] == side_column) {
        inputs[1 - side].push_down_runtime_filter(key_columns[1 - side], keys);
    }
    inputs[side].push_down_runtime_filter(side_column, keys)
}
