//! Copies a comparison with constants from one side of an equi-join predicate to the other. From `a.day = b.day` and
//! `a.day = '2024-01-31'` follows `b.day = '2024-01-31'`, which prunes the partitions of `b`.

use hpipe_core::error::Result;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind};

use super::Optimizer;
use crate::logical::{ColumnId, ComputedColumn, LogicalPlan, UnaryOperator, is_row_deterministic, substitute_columns};

/// Bounds the planning time of a statement with very many conditions on its join keys.
const MAX_DERIVED_CONDITIONS: usize = 256;

fn as_column(expr: &Expr) -> Option<ColumnId> {
    if let ExprKind::ColumnIndex(id) = expr.kind { Some(id) } else { None }
}

impl LogicalPlan {
    /// Appends conditions that hold for every output row, and whose columns are outputs.
    pub(super) fn collect_known_conditions<'a>(&'a self, conditions: &mut Vec<&'a Expr>) {
        match self {
            Self::Unary(input, UnaryOperator::Filter(filters)) => {
                conditions.extend(filters);
                input.collect_known_conditions(conditions);
            }
            Self::Unary(input, UnaryOperator::Compute(_)) => input.collect_known_conditions(conditions),
            Self::Join(JoinType::Left | JoinType::Semi | JoinType::Anti, sides, _) => {
                sides[0].collect_known_conditions(conditions)
            }
            Self::Join(JoinType::Inner, sides, on) => {
                conditions.extend(on);
                sides.iter().for_each(|side| side.collect_known_conditions(conditions));
            }
            _ => {}
        }
    }
}

impl Optimizer<'_> {
    /// Returns the comparisons with constants that follow from `conditions` through their equalities of columns, and are
    /// not among them.
    pub(super) fn derive_transitive_conditions(&self, conditions: &[&Expr]) -> Result<Vec<Expr>> {
        let mut equalities = Vec::new();
        for condition in conditions.iter().filter(|condition| condition.call_name() == Some("=")) {
            // Equal values give the same result in a comparison only if they have one type.
            if let [a, b] = &condition.children[..]
                && let Some((a_id, b_id)) = as_column(a).zip(as_column(b))
                && let Some(ty) = self.columns.infer_type(a)?
                && self.columns.infer_type(b)? == Some(ty)
            {
                equalities.extend([(a_id, b_id), (b_id, a_id)]);
            }
        }
        let is_key_comparison = |condition: &&&Expr| {
            let mut ids = condition.column_indices();
            matches!(condition.call_name(), Some("=" | "<" | "<=" | ">" | ">=" | "in"))
                && condition.children.iter().any(|operand| as_column(operand).is_some())
                && ids.next().is_some_and(|id| equalities.iter().any(|&(source, _)| source == id))
                && ids.next().is_none()
                && is_row_deterministic(condition)
                && !self.may_fail(condition)
        };
        let mut comparisons = Vec::from_iter(conditions.iter().filter(is_key_comparison).map(|&known| known.clone()));
        let (known_count, mut next_index) = (comparisons.len(), 0);
        while next_index < comparisons.len() && comparisons.len() < known_count + MAX_DERIVED_CONDITIONS {
            let id = comparisons[next_index].column_indices().next();
            for &(source, target) in equalities.iter().filter(|&&(source, _)| Some(source) == id) {
                let renaming = [ComputedColumn { id: source, expr: Expr::column_index(target) }];
                let derived = substitute_columns(&comparisons[next_index], &renaming)?;
                if !comparisons.contains(&derived) {
                    comparisons.push(derived);
                }
            }
            next_index += 1;
        }
        Ok(comparisons.split_off(known_count))
    }
}
