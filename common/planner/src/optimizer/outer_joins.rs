//! Simplifies outer joins, and chooses their build side.

use std::collections::BTreeSet;

use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind};

use crate::logical::{ColumnId, LogicalPlan, UnaryOperator};

/// Operators whose result is NULL if any operand is.
const NULL_PROPAGATING_OPERATORS: [&str; 11] = ["=", "!=", "<", "<=", ">", ">=", "+", "-", "*", "/", "like"];

/// Whether `expr` is NULL if all of `columns` are.
fn propagates_null(expr: &Expr, columns: &BTreeSet<ColumnId>) -> bool {
    let has_null_operand = || expr.children.iter().any(|operand| propagates_null(operand, columns));
    match &expr.kind {
        ExprKind::ColumnIndex(id) => columns.contains(id),
        ExprKind::Cast(_) => has_null_operand(),
        ExprKind::Call(name) if name == "in" => propagates_null(&expr.children[0], columns),
        ExprKind::Call(name) => NULL_PROPAGATING_OPERATORS.contains(&&**name) && has_null_operand(),
        _ => false,
    }
}

/// Whether `condition` is never true if all of `columns` are NULL.
fn rejects_null(condition: &Expr, columns: &BTreeSet<ColumnId>) -> bool {
    match (condition.call_name(), &condition.children[..]) {
        (Some("and"), operands) => operands.iter().any(|operand| rejects_null(operand, columns)),
        (Some("or"), operands) => operands.iter().all(|operand| rejects_null(operand, columns)),
        (Some("isnotnull"), [operand]) => propagates_null(operand, columns),
        (Some("not"), [operand]) if operand.call_name() == Some("isnull") => {
            propagates_null(&operand.children[0], columns)
        }
        _ => propagates_null(condition, columns),
    }
}

impl LogicalPlan {
    fn has_exactly_one_row(&self) -> bool {
        match self {
            Self::Unary(_, UnaryOperator::Aggregate { keys, .. }) => keys.is_empty(),
            Self::Unary(input, UnaryOperator::Compute(_)) => input.has_exactly_one_row(),
            _ => matches!(self, Self::OneRow),
        }
    }

    /// If this is an outer join, stops it from producing the NULL-extended rows that `filters` would drop.
    pub(super) fn simplify_outer_join(&mut self, filters: &[Expr]) {
        let Self::Join(kind @ (JoinType::Left | JoinType::Right | JoinType::Full), sides, on) = self else { return };
        let [drops_null_left, drops_null_right] = sides.each_ref().map(|side| {
            let columns = side.output_columns();
            filters.iter().any(|filter| rejects_null(filter, &columns))
        });
        let has_unmatched_left = !(on.is_empty() && sides[1].has_exactly_one_row());
        let keeps_left = kind.keeps_unmatched_left() && has_unmatched_left && !drops_null_right;
        *kind = match (keeps_left, kind.keeps_unmatched_right() && !drops_null_left) {
            (true, true) => JoinType::Full,
            (true, false) => JoinType::Left,
            (false, true) => JoinType::Right,
            (false, false) => JoinType::Inner,
        };
    }
}

/// Joins `left` with `right`. The right side is the build side, so the sides are swapped if it is much larger.
pub(super) fn build_outer_join(kind: JoinType, [left, right]: [LogicalPlan; 2], on: Vec<Expr>) -> LogicalPlan {
    let is_right_larger = !right.is_constant() && right.estimate_size().rows > 2.0 * left.estimate_size().rows;
    match kind {
        JoinType::Left if is_right_larger => right.join(JoinType::Right, left, on),
        JoinType::Right if is_right_larger => right.join(JoinType::Left, left, on),
        JoinType::Full if is_right_larger => right.join(kind, left, on),
        _ => left.join(kind, right, on),
    }
}
