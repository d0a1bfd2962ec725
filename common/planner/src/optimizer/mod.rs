//! The optimizer. Each rule rewrites a `LogicalPlan` into one with the same rows.

mod disjunctions;
mod equivalences;
mod guards;
mod join_order;
mod outer_joins;
mod push_down;
mod semi_joins;
mod shared_subqueries;
mod window_aggregates;

pub use disjunctions::factor_disjunction;
use hpipe_core::error::Result;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_expr::Expr;

pub use window_aggregates::WindowRewriter;

use crate::logical::{ColumnRegistry, LogicalPlan};

pub struct Optimizer<'a> {
    pub columns: &'a ColumnRegistry,
}

impl Optimizer<'_> {
    /// `outputs` are the expressions that are evaluated over the rows of `plan`.
    pub fn optimize(&self, mut plan: LogicalPlan, outputs: &[Expr]) -> Result<LogicalPlan> {
        if !get_tuning().uses_optimizer {
            plan.inline_shared_subqueries();
            return Ok(plan);
        }
        let shared_numbers = self.prepare_shared_subqueries(&mut plan)?;
        let mut plan = self.push_down_filters(plan, Vec::new())?;
        for number in shared_numbers {
            self.optimize_shared_subquery(&mut plan, outputs, number)?;
        }
        Ok(plan)
    }
}
