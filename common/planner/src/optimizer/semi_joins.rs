//! Moves a semi join below inner joins, to the one table that it filters.

use std::collections::BTreeSet;

use hpipe_execution::join::JoinType;

use super::Optimizer;
use crate::logical::{ColumnId, LogicalPlan, UnaryOperator, collect_column_ids, is_row_deterministic};

impl LogicalPlan {
    /// Returns the lowest input that has all of `columns`, and from which only filters and inner joins lead to `self`.
    fn find_filtered_input(&mut self, columns: &BTreeSet<ColumnId>) -> &mut Self {
        let input_index = match &*self {
            Self::Unary(_, UnaryOperator::Filter(conditions)) if conditions.iter().all(is_row_deterministic) => Some(0),
            Self::Join(JoinType::Inner, sides, on) if on.iter().all(is_row_deterministic) => {
                sides.iter().position(|side| side.output_columns().is_superset(columns))
            }
            _ => None,
        };
        match input_index {
            Some(index) => self.inputs_mut().swap_remove(index).find_filtered_input(columns),
            None => self,
        }
    }
}

impl Optimizer<'_> {
    /// If `plan` is a semi join that filters a small input of an inner join, such as a dimension table, applies it to
    /// that input. A large input is better filtered by the inner joins first.
    pub(super) fn push_down_semi_join(&self, plan: LogicalPlan) -> LogicalPlan {
        let LogicalPlan::Join(JoinType::Semi, sides, on) = plan else { return plan };
        let [left, right] = *sides;
        let mut left = self.push_down_semi_join(left);
        let left_rows = left.estimate_size().input_rows;
        let left_columns = &collect_column_ids(&on) - &right.output_columns();
        let input = left.find_filtered_input(&left_columns);
        let is_movable_early = on.iter().all(|condition| is_row_deterministic(condition) && !self.may_fail(condition));
        let input_rows = input.estimate_size().input_rows;
        if !is_movable_early || input_rows.max(right.estimate_size().input_rows) >= left_rows {
            return left.join(JoinType::Semi, right, on);
        }
        *input = input.take().join(JoinType::Semi, right, on);
        left
    }
}
