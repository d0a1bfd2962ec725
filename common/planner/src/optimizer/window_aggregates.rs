//! Computes aggregates over unordered windows with no sort of the rows:
//!
//! ```text
//! SELECT x, sum(x) OVER (PARTITION BY k) FROM t
//!   => SELECT x, s FROM t JOIN (SELECT k, sum(x) s FROM t GROUP BY k) g ON t.k <=> g.k
//! ```
//!
//! `t` becomes a shared subquery, so it runs once.

use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_execution::aggregate::is_aggregate;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind, find_or_insert};

use crate::logical::{
    ColumnId, ColumnRegistry, ComputedColumn, LogicalPlan, SharedSubquery, UnaryOperator, collect_column_ids,
    is_row_deterministic, substitute_columns,
};

/// Each partitioning has a copy of the input plan, so nested windows would grow exponentially without this limit.
const MAX_COPIED_OPERATORS: usize = 200;

/// The calls that share their PARTITION BY keys.
struct Partitioning {
    keys: Vec<Expr>,
    calls: Vec<ComputedColumn>,
}

pub struct WindowRewriter<'a> {
    columns: &'a mut ColumnRegistry,
    last_shared_number: usize,
}

impl<'a> WindowRewriter<'a> {
    /// `outputs` are the expressions that are evaluated over the rows of `plan`.
    pub fn rewrite(columns: &'a mut ColumnRegistry, plan: &mut LogicalPlan, outputs: &[Expr]) -> Result<()> {
        if !get_tuning().uses_optimizer {
            return Ok(());
        }
        let mut last_shared_number = 0;
        plan.visit(&mut |node| {
            if let LogicalPlan::Unary(_, UnaryOperator::Shared(subquery)) = node {
                last_shared_number = last_shared_number.max(subquery.number);
            }
        });
        Self { columns, last_shared_number }.rewrite_plan(plan, &mut collect_column_ids(outputs))
    }

    /// `referenced_ids` includes every column that the operators above `plan` read.
    fn rewrite_plan(&mut self, plan: &mut LogicalPlan, referenced_ids: &mut BTreeSet<ColumnId>) -> Result<()> {
        // The copies of a shared subquery must stay equal.
        if matches!(plan, LogicalPlan::Unary(_, UnaryOperator::Shared(_))) {
            return Ok(());
        }
        referenced_ids.extend(collect_column_ids(plan.list_expressions()));
        let is_candidate = match plan {
            LogicalPlan::Unary(input, UnaryOperator::Compute(computed)) => {
                self.has_only_unordered_aggregates(computed, referenced_ids)?
                    && input.estimate_size().rows >= get_tuning().min_aggregated_window_rows as f64
            }
            _ => false,
        };
        let ids_read_above = is_candidate.then(|| referenced_ids.clone());
        for input in plan.inputs_mut() {
            self.rewrite_plan(input, referenced_ids)?;
        }
        match (plan, ids_read_above) {
            (LogicalPlan::Unary(input, UnaryOperator::Compute(computed)), Some(ids)) => {
                let shared_ids = &input.output_columns() & &ids;
                self.join_aggregates(input, computed, &shared_ids)
            }
            _ => Ok(()),
        }
    }

    /// Whether `computed` has windows that are used, all of which are aggregates over whole partitions.
    fn has_only_unordered_aggregates(
        &self,
        computed: &[ComputedColumn],
        used_ids: &BTreeSet<ColumnId>,
    ) -> Result<bool> {
        let mut has_used_window = false;
        for column in computed {
            for expr in column.expr.walk() {
                let ExprKind::Window(window) = &expr.kind else { continue };
                let is_whole_partition =
                    window.order.is_empty() && window.frame.is_none_or(|frame| frame.start.or(frame.end).is_none());
                if !is_whole_partition
                    || !expr.children[0].call_name().is_some_and(is_aggregate)
                    || !expr.children.iter().all(is_row_deterministic)
                {
                    return Ok(false);
                }
                for key in &expr.children[1..] {
                    // A sort distinguishes values of these types that a join does not, such as -0.0 and 0.0.
                    if self.columns.infer_type(key)?.is_none_or(|ty| ty.is_floating_point() || ty.is_nested()) {
                        return Ok(false);
                    }
                }
                has_used_window |= used_ids.contains(&column.id);
            }
        }
        Ok(has_used_window)
    }

    /// Replaces the windows of `computed` with columns that `input` is joined to. Only `shared_ids` remain of its columns.
    fn join_aggregates(
        &mut self,
        input: &mut LogicalPlan,
        computed: &mut [ComputedColumn],
        shared_ids: &BTreeSet<ColumnId>,
    ) -> Result<()> {
        let (mut operator_count, mut runs_scripts) = (0, false);
        input.visit(&mut |node| {
            operator_count += 1;
            runs_scripts |= matches!(
                node,
                LogicalPlan::Unary(_, UnaryOperator::Transform { .. } | UnaryOperator::ScriptCall { .. })
            );
        });
        let mut rewritten_columns = computed.to_vec();
        let partitionings = self.extract_calls(&mut rewritten_columns)?;
        // Spark runs each copy, and a script need not give the same rows twice.
        if runs_scripts || operator_count * partitionings.len() > MAX_COPIED_OPERATORS {
            return Ok(());
        }
        computed.clone_from_slice(&rewritten_columns);
        self.last_shared_number += 1;
        let (rows, number) = (input.take(), self.last_shared_number);
        let build_reference = |ids: &[ColumnId]| {
            let to_output = |(&id, &source)| ComputedColumn { id, expr: Expr::column_index(source) };
            let outputs = ids.iter().zip(shared_ids).map(to_output).collect();
            rows.clone().then(UnaryOperator::Shared(SharedSubquery { number, outputs, estimate: None }))
        };
        *input = build_reference(&Vec::from_iter(shared_ids.iter().copied()));
        for Partitioning { keys, mut calls } in partitionings {
            let (mut copy_ids, mut renames) = (Vec::new(), Vec::new());
            for &id in shared_ids {
                let copy_id = self.columns.add(self.columns.get_column(id).clone())?;
                copy_ids.push(copy_id);
                renames.push(ComputedColumn { id, expr: Expr::column_index(copy_id) });
            }
            let (mut group_keys, mut conditions) = (Vec::new(), Vec::new());
            for key in keys {
                let id = self.columns.add_column_for(&key)?;
                group_keys.push(ComputedColumn { id, expr: substitute_columns(&key, &renames)? });
                conditions.push(Expr::call("<=>", vec![key, Expr::column_index(id)])?);
            }
            for call in &mut calls {
                call.expr = substitute_columns(&call.expr, &renames)?;
            }
            let groups = build_reference(&copy_ids).then(UnaryOperator::group_by(group_keys, calls));
            *input = input.take().join(JoinType::Inner, groups, conditions);
        }
        Ok(())
    }

    /// Replaces each window in `computed` with a new column, and returns the calls that define those columns.
    fn extract_calls(&mut self, computed: &mut [ComputedColumn]) -> Result<Vec<Partitioning>> {
        let (mut key_lists, mut partitionings) = (Vec::new(), Vec::<Partitioning>::new());
        for column in computed {
            column.expr = column.expr.rewrite(&mut |expr| {
                let (ExprKind::Window(_), [call, keys @ ..]) = (&expr.kind, &expr.children[..]) else {
                    return Ok(None);
                };
                let index = find_or_insert(&mut key_lists, keys.to_vec());
                partitionings.resize_with(key_lists.len(), || Partitioning { keys: keys.to_vec(), calls: Vec::new() });
                let id = self.columns.add_column_for(call)?;
                partitionings[index].calls.push(ComputedColumn { id, expr: call.clone() });
                Ok(Some(Expr::column_index(id)))
            })?;
        }
        Ok(partitionings)
    }
}
