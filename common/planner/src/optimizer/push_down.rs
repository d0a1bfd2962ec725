//! Predicate pushdown: moves each condition as close to its table scan as possible.

use hpipe_core::error::Result;
use hpipe_execution::join::JoinType;
use hpipe_expr::Expr;

use super::Optimizer;
use super::outer_joins::build_outer_join;
use crate::logical::{
    ComputedColumn, LogicalPlan, UnaryOperator, is_row_deterministic, references_only, try_inline_columns,
};

impl Optimizer<'_> {
    /// Returns `plan` filtered by `conditions`, with all filters pushed down. The conditions keep their order, since an
    /// earlier one may guard a later one against an error.
    pub(super) fn push_down_filters(&self, plan: LogicalPlan, mut conditions: Vec<Expr>) -> Result<LogicalPlan> {
        let mut plan = self.push_down_semi_join(plan);
        plan.simplify_outer_join(&conditions);
        let plan = match plan {
            LogicalPlan::OneRow | LogicalPlan::Scan(_) | LogicalPlan::Unary(_, UnaryOperator::Shared(_)) => plan,
            LogicalPlan::Union(columns, branches) => {
                let mut pushed_branches = Vec::new();
                for (branch, exprs) in branches {
                    let computed: Vec<_> =
                        columns.iter().zip(exprs.clone()).map(|(&id, expr)| ComputedColumn { id, expr }).collect();
                    let branch = match try_inline_columns(&conditions, &computed) {
                        Some(branch_conditions) => self.push_down_filters(branch, branch_conditions)?,
                        None => {
                            let branch =
                                self.push_down_filters(branch, Vec::new())?.then(UnaryOperator::Compute(computed));
                            let column_references = columns.iter().copied().map(Expr::column_index).collect();
                            pushed_branches
                                .push((branch.then(UnaryOperator::Filter(conditions.clone())), column_references));
                            continue;
                        }
                    };
                    pushed_branches.push((branch, exprs));
                }
                return Ok(LogicalPlan::Union(columns, pushed_branches));
            }
            LogicalPlan::Join(JoinType::Inner, _, ref on) if on.iter().all(is_row_deterministic) => {
                return self.reorder_joins(plan, conditions);
            }
            LogicalPlan::Join(kind, sides, on) => self.push_through_join(kind, *sides, on, &mut conditions)?,
            LogicalPlan::Unary(input, UnaryOperator::Filter(filters)) => {
                if filters.iter().all(is_row_deterministic) {
                    return self.push_down_filters(*input, [filters, conditions].concat());
                }
                // `conditions` stay above a filter that calls `rand`: removing rows first would change its values.
                let (deterministic, volatile) = filters.into_iter().partition(is_row_deterministic);
                self.push_down_filters(*input, deterministic)?.then(UnaryOperator::Filter(volatile))
            }
            LogicalPlan::Unary(input, operator) => {
                let input_conditions = self.extract_input_conditions(&input, &operator, &mut conditions)?;
                self.push_down_filters(*input, input_conditions)?.then(operator)
            }
        };
        Ok(plan.then(UnaryOperator::Filter(conditions)))
    }

    /// Returns the conditions for the input of `operator`, and removes those that are then redundant from `conditions`.
    fn extract_input_conditions(
        &self,
        input: &LogicalPlan,
        operator: &UnaryOperator,
        conditions: &mut Vec<Expr>,
    ) -> Result<Vec<Expr>> {
        let are_deterministic =
            |computed: &[ComputedColumn]| computed.iter().all(|column| is_row_deterministic(&column.expr));
        let mut remaining = conditions.clone();
        let input_conditions = match operator {
            _ if conditions.is_empty() => None,
            UnaryOperator::Compute(computed) if are_deterministic(computed) => {
                try_inline_columns(&std::mem::take(&mut remaining), computed)
            }
            UnaryOperator::Generate(_, call) if is_row_deterministic(call) => {
                Some(self.extract_pushable_conditions(&mut remaining, &input.output_columns())?)
            }
            UnaryOperator::ScriptCall { arguments, .. } if arguments.iter().all(is_row_deterministic) => {
                Some(self.extract_pushable_conditions(&mut remaining, &input.output_columns())?)
            }
            UnaryOperator::Aggregate { keys, calls, grouping_sets }
                if !keys.is_empty()
                    && grouping_sets.is_empty()
                    && are_deterministic(keys)
                    && are_deterministic(calls) =>
            {
                let key_ids = keys.iter().map(|key| key.id).collect();
                try_inline_columns(&self.extract_pushable_conditions(&mut remaining, &key_ids)?, keys)
            }
            UnaryOperator::Sort { order, distribute, .. }
                if order.iter().map(|(key, _)| key).chain(distribute).all(is_row_deterministic) =>
            {
                Some(std::mem::take(&mut remaining))
            }
            _ => None,
        };
        if input_conditions.is_some() {
            *conditions = remaining;
        }
        Ok(input_conditions.unwrap_or_default())
    }

    /// Pushes `filters`, which apply above the join, into a side that is never null-extended, and the `on` conditions
    /// into a side whose unmatched rows are dropped. Leaves the `filters` that must stay above the join.
    fn push_through_join(
        &self,
        kind: JoinType,
        sides: [LogicalPlan; 2],
        mut on: Vec<Expr>,
        filters: &mut Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let is_preserved = [!kind.keeps_unmatched_right(), kind == JoinType::Right];
        let can_push_down = kind != JoinType::Full && on.iter().all(is_row_deterministic);
        if can_push_down && let Some(preserved_index) = is_preserved.iter().position(|&is_preserved| is_preserved) {
            let (preserved_side, other_side) = (&sides[preserved_index], &sides[1 - preserved_index]);
            let (preserved_columns, other_columns) = (preserved_side.output_columns(), other_side.output_columns());
            // These hold for every pair of rows that match, and whose result is not filtered out.
            let mut known_conditions =
                Vec::from_iter(filters.iter().filter(|filter| references_only(filter, &preserved_columns)).chain(&on));
            sides.iter().for_each(|side| side.collect_known_conditions(&mut known_conditions));
            let derived = self.derive_transitive_conditions(&known_conditions)?;
            on.extend(derived.into_iter().filter(|condition| references_only(condition, &other_columns)));
        }
        let mut pushed_sides = Vec::new();
        for (side, is_preserved) in sides.into_iter().zip(is_preserved) {
            let conditions = if is_preserved { &mut *filters } else { &mut on };
            let side_conditions = if can_push_down {
                self.extract_pushable_conditions(conditions, &side.output_columns())?
            } else {
                Vec::new()
            };
            pushed_sides.push(self.push_down_filters(side, side_conditions)?);
        }
        Ok(build_outer_join(kind, [pushed_sides.remove(0), pushed_sides.remove(0)], on))
    }
}
