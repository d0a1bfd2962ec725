//! Executes a common table expression once if a statement reads it several times. Each reference has its own copy of
//! the plan. This rule makes the copies equal: each gets the OR of all references' filters, and outputs the columns
//! that any reference uses.

use std::collections::{BTreeMap, BTreeSet};

use hpipe_core::error::Result;
use hpipe_expr::{Expr, find_or_insert};

use super::Optimizer;
use crate::logical::{
    ColumnId, ComputedColumn, LogicalPlan, SharedSubquery, SizeEstimate, UnaryOperator, is_row_deterministic,
    substitute_columns,
};

/// The number of references to each subquery, and the subqueries in post-order.
#[derive(Default)]
struct References {
    counts: BTreeMap<usize, usize>,
    post_order: Vec<usize>,
}

impl References {
    fn add_plan(&mut self, plan: &mut LogicalPlan) {
        let number = plan.as_shared_mut().map(|(_, subquery)| subquery.number);
        if let Some(number) = number {
            let count = self.counts.entry(number).or_default();
            *count += 1;
            // Only one copy runs, so the references in the other copies do not count.
            if *count > 1 {
                return;
            }
        }
        plan.inputs_mut().into_iter().for_each(|input| self.add_plan(input));
        self.post_order.extend(number);
    }
}

impl LogicalPlan {
    fn as_shared_mut(&mut self) -> Option<(&mut Self, &mut SharedSubquery)> {
        if let Self::Unary(input, UnaryOperator::Shared(subquery)) = self { Some((input, subquery)) } else { None }
    }

    /// If this is a reference to a shared subquery, replaces it with its own copy of the plan.
    fn inline_reference(&mut self) {
        if let Some((input, subquery)) = self.as_shared_mut() {
            *self = input.take().then(UnaryOperator::Compute(std::mem::take(&mut subquery.outputs)));
        }
    }

    pub(super) fn inline_shared_subqueries(&mut self) {
        self.inputs_mut().into_iter().for_each(Self::inline_shared_subqueries);
        self.inline_reference();
    }

    /// Calls `visit` for each reference to the subquery `number`, with the conditions that filter the reference.
    fn visit_references(
        &mut self,
        number: usize,
        filters: &[Expr],
        visit: &mut impl FnMut(&mut Self, &mut SharedSubquery, &[Expr]) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Unary(input, UnaryOperator::Shared(subquery)) if subquery.number == number => {
                visit(input, subquery, filters)
            }
            Self::Unary(input, UnaryOperator::Filter(conditions)) => input.visit_references(number, conditions, visit),
            _ => self.inputs_mut().into_iter().try_for_each(|input| input.visit_references(number, &[], visit)),
        }
    }

    fn add_referenced_columns(&mut self, ids: &mut BTreeSet<ColumnId>) {
        ids.extend(self.list_expressions().into_iter().flat_map(Expr::column_indices));
        self.inputs_mut().into_iter().for_each(|input| input.add_referenced_columns(ids));
    }
}

impl Optimizer<'_> {
    /// Inlines the subqueries that have one reference, and estimates the sizes of the others. Returns the numbers of the
    /// others, each before those that it reads.
    pub(super) fn prepare_shared_subqueries(&self, plan: &mut LogicalPlan) -> Result<Vec<usize>> {
        let mut references = References::default();
        references.add_plan(plan);
        self.inline_or_estimate(plan, &references.counts, &mut BTreeMap::new())?;
        Ok(references.post_order.into_iter().rev().filter(|number| references.counts[number] > 1).collect())
    }

    fn inline_or_estimate(
        &self,
        plan: &mut LogicalPlan,
        reference_counts: &BTreeMap<usize, usize>,
        estimates: &mut BTreeMap<usize, SizeEstimate>,
    ) -> Result<()> {
        for input in plan.inputs_mut() {
            self.inline_or_estimate(input, reference_counts, estimates)?;
        }
        let Some((input, subquery)) = plan.as_shared_mut() else { return Ok(()) };
        if reference_counts[&subquery.number] == 1 {
            plan.inline_reference();
        } else if let Some(&estimate) = estimates.get(&subquery.number) {
            subquery.estimate = Some(estimate);
        } else {
            let estimate = self.push_down_filters(input.clone(), Vec::new())?.estimate_size();
            estimates.insert(subquery.number, estimate);
            subquery.estimate = Some(estimate);
        }
        Ok(())
    }

    /// Optimizes every copy of the subquery `number`. The filters must already have moved down to its references.
    pub(super) fn optimize_shared_subquery(
        &self,
        plan: &mut LogicalPlan,
        outputs: &[Expr],
        number: usize,
    ) -> Result<()> {
        let mut referenced_ids = BTreeSet::from_iter(outputs.iter().flat_map(Expr::column_indices));
        plan.add_referenced_columns(&mut referenced_ids);
        let mut used_positions = BTreeSet::new();
        // Each reference's filter, in which a column is identified by its position among the outputs.
        let mut disjuncts = Vec::new();
        plan.visit_references(number, &[], &mut |_, subquery, filters| {
            let to_position = |(position, output): (usize, &ComputedColumn)| ComputedColumn {
                id: output.id,
                expr: Expr::column_index(position),
            };
            let positions = Vec::from_iter(subquery.outputs.iter().enumerate().map(to_position));
            used_positions.extend((0..positions.len()).filter(|&index| referenced_ids.contains(&positions[index].id)));
            let conjuncts =
                filters.iter().map(|filter| substitute_columns(filter, &positions)).collect::<Result<_>>()?;
            let filter = if filters.iter().all(is_row_deterministic) { Expr::conjunction(conjuncts)? } else { None };
            find_or_insert(&mut disjuncts, filter);
            Ok(())
        })?;
        let disjuncts: Option<Vec<Expr>> = disjuncts.into_iter().collect();
        plan.visit_references(number, &[], &mut |input, subquery, _| {
            let from_position =
                |(id, output): (usize, &ComputedColumn)| ComputedColumn { id, expr: output.expr.clone() };
            let output_exprs = Vec::from_iter(subquery.outputs.iter().enumerate().map(from_position));
            let mut conditions = Vec::new();
            if let Some(disjuncts) = &disjuncts {
                let filter = substitute_columns(&Expr::call("or", disjuncts.clone())?, &output_exprs)?;
                conditions = self.weaken_disjunction(filter)?;
            }
            *input = self.push_down_filters(input.take(), conditions)?;
            subquery.outputs = used_positions.iter().map(|&position| subquery.outputs[position].clone()).collect();
            Ok(())
        })
    }

    /// Returns conditions that cannot fail, and that every row passes for which the OR `filter` is true or fails.
    fn weaken_disjunction(&self, filter: Expr) -> Result<Vec<Expr>> {
        let mut disjuncts = Vec::new();
        for disjunct in filter.into_operands("or") {
            let conjuncts = disjunct.into_operands("and").into_iter().map(|conjunct| self.make_tolerant(conjunct));
            disjuncts.extend(Expr::conjunction(conjuncts.collect::<Result<_>>()?)?);
        }
        super::factor_disjunction(Expr::call("or", disjuncts)?)
    }
}
