//! Derives conditions from an OR, so that parts of it can become join keys or move below a join.

use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_expr::Expr;

use crate::logical::{ColumnId, is_row_deterministic, references_only};

/// The conjuncts of each disjunct of `condition`. Empty if `condition` is not an OR.
fn split_disjuncts(condition: &Expr) -> Vec<Vec<Expr>> {
    if condition.call_name() != Some("or") {
        return Vec::new();
    }
    condition.clone().into_operands("or").into_iter().map(|disjunct| disjunct.into_operands("and")).collect()
}

/// The conjuncts that every disjunct of `condition` has.
pub(super) fn find_common_conjuncts(condition: &Expr) -> Vec<Expr> {
    let disjuncts = split_disjuncts(condition);
    let is_common = |conjunct: &&Expr| {
        is_row_deterministic(conjunct) && disjuncts.iter().all(|conjuncts| conjuncts.contains(conjunct))
    };
    disjuncts.first().map_or_default(|conjuncts| conjuncts.iter().filter(is_common).cloned().collect())
}

/// Splits an OR into the conjuncts that all of its disjuncts have, and an OR of what remains: `(a AND b) OR (a AND c)`
/// becomes `a` and `b OR c`. Any other condition is returned unchanged.
pub fn factor_disjunction(condition: Expr) -> Result<Vec<Expr>> {
    let mut factors = find_common_conjuncts(&condition);
    if factors.is_empty() {
        return Ok(vec![condition]);
    }
    let remove_factors = |mut conjuncts: Vec<Expr>| {
        conjuncts.retain(|conjunct| !factors.contains(conjunct));
        Expr::conjunction(conjuncts)
    };
    // A disjunct that consists only of the factors makes the remaining OR true.
    if let Some(remainders) = split_disjuncts(&condition).into_iter().map(remove_factors).collect::<Result<_>>()? {
        factors.push(Expr::call("or", remainders)?);
    }
    Ok(factors)
}

/// If `condition` is an OR, derives the weaker predicate that it implies for `columns` alone.
pub(super) fn derive_implied_predicate(condition: &Expr, columns: &BTreeSet<ColumnId>) -> Result<Option<Expr>> {
    let mut implied_disjuncts = Vec::new();
    for mut conjuncts in split_disjuncts(condition) {
        conjuncts.retain(|conjunct| references_only(conjunct, columns));
        let Some(disjunct) = Expr::conjunction(conjuncts)? else { return Ok(None) };
        implied_disjuncts.push(disjunct);
    }
    if implied_disjuncts.is_empty() { Ok(None) } else { Expr::call("or", implied_disjuncts).map(Some) }
}
