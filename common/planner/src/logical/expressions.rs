//! Properties of, and substitution in, the expressions of a logical plan.

use std::collections::{BTreeSet, HashMap};

use hpipe_core::error::Result;
use hpipe_expr::{Expr, ExprKind};

use super::tree::{ColumnId, ComputedColumn};

pub fn collect_column_ids<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> BTreeSet<ColumnId> {
    exprs.into_iter().flat_map(Expr::column_indices).collect()
}

/// Whether `expr` has no window function and no `rand`. It then depends only on the current row, so the optimizer may
/// evaluate it earlier or later.
pub fn is_row_deterministic(expr: &Expr) -> bool {
    !expr.walk().any(|subexpr| matches!(subexpr.kind, ExprKind::Window(_)) || subexpr.call_name() == Some("rand"))
}

pub fn references_only(expr: &Expr, columns: &BTreeSet<ColumnId>) -> bool {
    expr.column_indices().all(|id| columns.contains(&id))
}

fn index_by_id(computed: &[ComputedColumn]) -> HashMap<ColumnId, &Expr> {
    computed.iter().map(|column| (column.id, &column.expr)).collect()
}

fn substitute_by_id(expr: &Expr, definitions: &HashMap<ColumnId, &Expr>) -> Result<Expr> {
    expr.rewrite(&mut |subexpr| match subexpr.kind {
        ExprKind::ColumnIndex(id) => Ok(definitions.get(&id).map(|&definition| definition.clone())),
        _ => Ok(None),
    })
}

/// Replaces each reference to a column of `computed` with that column's expression.
pub fn substitute_columns(expr: &Expr, computed: &[ComputedColumn]) -> Result<Expr> {
    substitute_by_id(expr, &index_by_id(computed))
}

/// Applies `substitute_columns` to each of `exprs`. Returns `None` if that would repeat much work or exceed the limits of
/// an expression, so that a chain of projections cannot grow exponentially.
pub fn try_inline_columns(exprs: &[Expr], computed: &[ComputedColumn]) -> Option<Vec<Expr>> {
    /// The limit on the total size of the second and later copies of the inlined expressions.
    const MAX_REPEATED_NODES: usize = 48;
    let definitions = index_by_id(computed);
    let mut inlined_ids = BTreeSet::new();
    let repeated_ids = exprs.iter().flat_map(Expr::column_indices).filter(|&id| !inlined_ids.insert(id));
    let repeated_nodes =
        repeated_ids.filter_map(|id| definitions.get(&id)).flat_map(|definition| definition.walk().skip(1));
    if repeated_nodes.take(MAX_REPEATED_NODES + 1).count() > MAX_REPEATED_NODES {
        return None;
    }
    exprs.iter().map(|expr| substitute_by_id(expr, &definitions).ok()).collect()
}

/// If `condition` is an equi-join predicate between `columns` and other columns, returns its operands, with the one
/// over `columns` first.
pub fn extract_equi_join_operands<'a>(condition: &'a Expr, columns: &BTreeSet<ColumnId>) -> Option<[&'a Expr; 2]> {
    let ([a, b], Some("=" | "<=>")) = (&condition.children[..], condition.call_name()) else { return None };
    let has_columns_only_from = |side: &Expr, are_inside: bool| {
        side.column_indices().next().is_some() && side.column_indices().all(|id| columns.contains(&id) == are_inside)
    };
    [[a, b], [b, a]].into_iter().find(|[inside, outside]| {
        has_columns_only_from(inside, true) && has_columns_only_from(outside, false) && is_row_deterministic(condition)
    })
}
