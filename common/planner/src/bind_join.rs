//! Binds a join. Computed keys and join conditions need columns that are not part of the result, so a projection after
//! the join drops those columns.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, bind_keys, parse_keys};
use hpipe_core::row::{Dialect, Schema};
use hpipe_core::usage;
use hpipe_execution::join::{Join, JoinSpec};
use hpipe_execution::select::Query;
use hpipe_expr::{Expr, ExprKind, SelectItem};

use crate::computed_keys::KeyPosition;
use crate::physical::{PhysicalOperator, PhysicalPlan};

pub(super) fn bind_join(
    [mut left, right]: [PhysicalPlan; 2],
    mut spec: JoinSpec,
    dialect: &Dialect,
) -> Result<PhysicalPlan> {
    if spec.keys[0].is_empty() {
        // With no equality keys, a constant key makes every pair of rows a candidate.
        spec.keys = [parse_keys(&["boolean(1)".into()])?, parse_keys(&["boolean(1)".into()])?];
        spec.null_safe = vec![false];
    }
    left.format
        .schema
        .add_referenced_columns(spec.keys[0].iter().map(|key| &*key.column).filter(|name| !name.contains('(')));
    let [left_keys, right_keys] = &mut spec.keys;
    let (left, left_hidden) =
        left.with_computed_keys(&mut [left_keys], KeyPosition::End).map_err(|error| error.context("left side"))?;
    let (right, right_hidden) = right
        .with_computed_keys(&mut [right_keys], KeyPosition::End)
        .map_err(|error| error.for_right_side().context("right side"))?;
    spec.null_safe.resize(spec.keys[0].len(), spec.null_safe[0]);
    let left_keys = bind_keys(&spec.keys[0], &left.format.schema)?;
    let right_keys = bind_keys(&spec.keys[1], &right.format.schema)?;
    let left_column_count = count_columns(&left, &left_keys);
    let right_column_count = count_columns(&right, &right_keys);
    for condition in &mut spec.conditions {
        let sides = [
            JoinSide { schema: &left_hidden.schema, column_offset: 0 },
            JoinSide { schema: &right_hidden.schema, column_offset: left_column_count },
        ];
        condition.expr = resolve_join_condition(&condition.expr, sides, left_hidden.range.len())
            .map_err(|error| error.context("--on"))?;
    }
    let needs_projection = !(left_hidden.range.is_empty() && right_hidden.range.is_empty())
        || (!spec.conditions.is_empty() && !spec.keeps_right_keys);
    let merges_key_columns = !spec.keeps_right_keys;
    spec.keeps_right_keys |= needs_projection;
    let join = Arc::new(Join::bind([&left.format, &right.format], &spec, dialect)?);
    let [left_schema, right_schema] = [&left, &right].map(|side| side.format.schema.clone());
    let format = join.format.clone();
    let joined = PhysicalPlan::from_inputs(PhysicalOperator::Join(Box::new([left, right]), join), format);
    if !needs_projection || !spec.kind.outputs_right_columns() {
        return Ok(joined.drop_computed_keys(left_hidden));
    }
    // A right key column is omitted only if the matching left key column is in the output.
    let key_column_pairs =
        left_keys.iter().zip(&right_keys).map(|(left, right)| (left.column_index, right.column_index));
    let merged_pairs: Vec<(usize, usize)> = key_column_pairs
        .filter(|(left, right)| {
            merges_key_columns && !left_hidden.range.contains(left) && !right_hidden.range.contains(right)
        })
        .collect();
    let mut items = Vec::new();
    for column in (0..left_column_count).filter(|column| !left_hidden.range.contains(column)) {
        let coalesced_key = merged_pairs.iter().find(|(left, _)| *left == column && spec.kind.keeps_unmatched_right());
        let expr = match coalesced_key {
            Some((_, right)) => {
                Expr::call("coalesce", vec![Expr::column_index(column), Expr::column_index(left_column_count + right)])?
            }
            None => Expr::column_index(column),
        };
        items.push(SelectItem::new(expr, coalesced_key.map(|_| left_schema.name(column)), left_schema.name(column)));
    }
    let right_output_columns = (0..right_column_count)
        .filter(|column| !right_hidden.range.contains(column) && merged_pairs.iter().all(|(_, right)| right != column));
    items.extend(right_output_columns.map(|column| {
        SelectItem::new(
            Expr::column_index(left_column_count + column),
            right_schema.column(column).name,
            right_schema.name(column),
        )
    }));
    joined.bind_select(Query::from_items(items))
}

/// Returns the number of columns of `plan`, including any beyond its schema that `keys` refer to by number.
fn count_columns(plan: &PhysicalPlan, keys: &[Key]) -> usize {
    keys.iter().map(|key| key.column_index + 1).fold(plan.format.schema.columns.len(), usize::max)
}

#[derive(Clone, Copy)]
struct JoinSide<'a> {
    schema: &'a Schema,
    /// The index of this side's first column in the joined row.
    column_offset: usize,
}

/// Resolves `l.x`, `r.x`, and unqualified names that only one side has, to column indices in the joined row. Indices
/// that are already in `condition` do not count the left side's `left_hidden_count` computed keys, and are shifted past
/// them.
fn resolve_join_condition(condition: &Expr, sides: [JoinSide; 2], left_hidden_count: usize) -> Result<Expr> {
    let resolve_column = |JoinSide { schema, column_offset }: JoinSide, name: &str| {
        schema.resolve_name(&schema.build_name_index(), name).map(|column| Expr::column_index(column_offset + column))
    };
    condition.rewrite(&mut |subexpr| match (&subexpr.kind, subexpr.children.first().map(|operand| &operand.kind)) {
        (&ExprKind::ColumnIndex(column), _) => Ok(Some(Expr::column_index(
            column + if column + left_hidden_count >= sides[1].column_offset { left_hidden_count } else { 0 },
        ))),
        (ExprKind::Field(name), Some(ExprKind::Column(qualifier)))
            if let Some(side_index) = ["l", "r"].iter().position(|alias| qualifier.eq_ignore_ascii_case(alias)) =>
        {
            resolve_column(sides[side_index], name).map(Some)
        }
        (ExprKind::Column(name), _) => match sides.map(|side| resolve_column(side, name)) {
            [Ok(_), Ok(_)] => Err(usage!("both sides have {name}; write l.{name} or r.{name}")),
            [Ok(column), _] | [_, Ok(column)] => Ok(Some(column)),
            [Err(_), _] if name.to_ascii_lowercase().starts_with("current_") => Ok(None),
            [Err(error), _] => Err(error),
        },
        _ => Ok(None),
    })
}
