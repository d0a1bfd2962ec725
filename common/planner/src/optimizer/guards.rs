//! An expression that can fail must see only the rows that reach it in the statement. So when a condition moves ahead of
//! an operator that drops rows, only a tolerant copy moves: it is true for a row on which the condition fails. The
//! condition itself stays, and fails if that row arrives.

use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_core::value::Type;
use hpipe_expr::{Expr, ExprKind, TRUE_ON_ERROR_CALL};

use super::Optimizer;
use super::disjunctions::derive_implied_predicate;
use crate::logical::{ColumnId, references_only};

/// Functions that have a result for all values of their arguments' types.
const TOTAL_FUNCTIONS: [&str; 12] =
    ["and", "or", "not", "isnull", "isnotnull", "upper", "lower", "length", "trim", "ltrim", "rtrim", "concat"];
/// Functions that convert their arguments to a common type, and otherwise cannot fail.
const COMPARING_FUNCTIONS: [&str; 11] = ["=", "!=", "<", "<=", ">", ">=", "<=>", "in", "coalesce", "nvl", "nullif"];
/// Functions of one text argument that cannot fail if their other arguments are constants.
const TEXT_FUNCTIONS: [&str; 4] = ["substr", "substring", "like", "rlike"];

/// Functions that cannot fail if their arguments are dates or timestamps, and not text.
const CALENDAR_FUNCTIONS: [&str; 8] =
    ["year", "quarter", "month", "day", "dayofmonth", "weekofyear", "to_date", "datediff"];

/// A constant fails, if at all, when it is bound.
fn is_constant(expr: &Expr) -> bool {
    expr.column_indices().next().is_none()
}

impl Optimizer<'_> {
    /// Whether `expr` may fail for some row whose fields are valid values of their columns.
    pub(super) fn may_fail(&self, expr: &Expr) -> bool {
        let is_safe_node = match &expr.kind {
            _ if self.columns.is_lenient() || is_constant(expr) => return false,
            ExprKind::Call(name) if name == TRUE_ON_ERROR_CALL => return false,
            ExprKind::ColumnIndex(_) | ExprKind::Field(_) => true,
            ExprKind::Cast(ty) => ty.is_text(),
            ExprKind::Call(name) if TEXT_FUNCTIONS.contains(&&**name) => expr.children[1..].iter().all(is_constant),
            ExprKind::Call(name) if COMPARING_FUNCTIONS.contains(&&**name) => !self.parses_text(&expr.children),
            ExprKind::Call(name) if CALENDAR_FUNCTIONS.contains(&&**name) => expr.children.iter().all(|argument| {
                is_constant(argument)
                    || self.columns.infer_type(argument).is_ok_and(|ty| ty.is_some_and(Type::is_temporal))
            }),
            ExprKind::Call(name) => TOTAL_FUNCTIONS.contains(&&**name),
            _ => false,
        };
        !is_safe_node || expr.children.iter().any(|child| self.may_fail(child))
    }

    /// Whether comparing `operands` converts non-constant text to another type.
    fn parses_text(&self, operands: &[Expr]) -> bool {
        let is_text = |operand: &Expr| match &operand.kind {
            ExprKind::Literal(value) => value.ty().is_none_or(Type::is_text),
            _ => self.columns.infer_type(operand).is_ok_and(|ty| ty.is_none_or(Type::is_text)),
        };
        operands.iter().any(|operand| !is_constant(operand) && is_text(operand)) && !operands.iter().all(is_text)
    }

    /// Returns the conditions that can be evaluated early on an input with `columns`. Removes those that are then
    /// redundant from `conditions`.
    pub(super) fn extract_pushable_conditions(
        &self,
        conditions: &mut Vec<Expr>,
        columns: &BTreeSet<ColumnId>,
    ) -> Result<Vec<Expr>> {
        let mut early_conditions = Vec::new();
        let mut implied_conditions = Vec::new();
        for condition in std::mem::take(conditions) {
            if !references_only(&condition, columns) {
                implied_conditions.extend(derive_implied_predicate(&condition, columns)?);
            } else if self.may_fail(&condition) {
                early_conditions.push(self.make_tolerant(condition.clone())?);
            } else {
                early_conditions.push(condition);
                continue;
            }
            conditions.push(condition);
        }
        for condition in implied_conditions {
            early_conditions.push(self.make_tolerant(condition)?);
        }
        Ok(early_conditions)
    }

    /// Returns a condition that cannot fail, and is true wherever `condition` is true or fails.
    pub(super) fn make_tolerant(&self, condition: Expr) -> Result<Expr> {
        if self.may_fail(&condition) { Expr::call(TRUE_ON_ERROR_CALL, vec![condition]) } else { Ok(condition) }
    }
}
