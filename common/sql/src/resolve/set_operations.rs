//! Resolves VALUES, UNION, INTERSECT and EXCEPT, and coerces their inputs to common column types.

use hpipe_core::error::{Result, pluralize};
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind, Window};

use super::grouping::to_int_literal;
use super::scope::Scope;
use super::{Relation, Resolver};
use crate::grammar::{Query, SetOperator};
use hpipe_planner::logical::LogicalPlan;

/// As in Hive's UNION, text and a number unify to double, and text and any other scalar type to string.
fn find_common_type(a: Type, b: Type) -> Result<Type> {
    match a.find_supertype(b).or(a.find_comparison_type(b)) {
        Some(ty) => Ok(ty),
        None if (a.is_text() && b.is_number()) || (a.is_number() && b.is_text()) => Ok(Type::Double),
        None if (a.is_text() || b.is_text()) && !a.is_nested() && !b.is_nested() => Ok(Type::String),
        None => Err(usage!("{} and {} have no common type", a.format_with_article(), b.format_with_article())),
    }
}

impl Resolver<'_> {
    /// Casts each column of `rows` to its type in `target_types`, or to its values' common type if it has none there.
    /// Returns the column types.
    fn unify_types(&self, rows: &mut [Vec<Expr>], target_types: &[Option<Type>]) -> Result<Vec<Option<Type>>> {
        let column_count = rows[0].len();
        if let Some(row) = rows.iter().find(|row| row.len() != column_count) {
            return Err(usage!(
                "this row or query has {}, but the first has {column_count}",
                pluralize(row.len(), "column")
            )
            .with_statement_offset(row[0].offset));
        }
        let infer_column_type = |index: usize| {
            let mut ty = target_types.get(index).copied().flatten();
            if ty.is_some() {
                return Ok(ty);
            }
            for value in rows.iter().map(|row| &row[index]) {
                ty = match (ty, self.columns.infer_type(value)?) {
                    (Some(a), Some(b)) => {
                        Some(find_common_type(a, b).map_err(|error| error.with_statement_offset(value.offset))?)
                    }
                    (a, b) => a.or(b),
                };
            }
            Ok(ty)
        };
        let types = (0..column_count).map(infer_column_type).collect::<Result<Vec<_>>>()?;
        for (value, &ty) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&types)) {
            *value = self.columns.coerce(value.clone(), ty)?;
        }
        Ok(types)
    }

    /// `target_types` are the types of the destination columns, where known.
    pub fn resolve_values(&mut self, rows: &[Vec<Expr>], target_types: &[Option<Type>]) -> Result<Relation> {
        let resolve_row =
            |row: &Vec<Expr>| row.iter().map(|value| self.resolve_expr(value, &Scope::default())).collect();
        let mut rows = rows.iter().map(resolve_row).collect::<Result<Vec<Vec<Expr>>>>()?;
        let names: Vec<_> =
            (1..=self.unify_types(&mut rows, target_types)?.len()).map(|position| format!("col{position}")).collect();
        let call = Expr::call("stack", [vec![to_int_literal(rows.len())], rows.concat()].concat())?;
        let (node, ids) = self.apply_generator(LogicalPlan::OneRow, call, &names)?;
        Ok(Relation::new(node, self.to_outputs(&ids)))
    }

    pub(super) fn resolve_set_operations(
        &mut self,
        first: &Query,
        operations: &[(SetOperator, Query)],
    ) -> Result<Relation> {
        let mut left = self.resolve_query(first, None)?;
        // Consecutive unions of the same kind become one operator, so they add only one level of depth.
        for (depth, group) in operations.chunk_by(|(a, _), (b, _)| a == b && a.join_type.is_none()).enumerate() {
            self.validate_depth(depth)?;
            let right_operands = group.iter().map(|(_, query)| self.resolve_query(query, None));
            let sides = [Ok(left)].into_iter().chain(right_operands).collect::<Result<Vec<_>>>()?;
            let mut rows: Vec<_> = sides.iter().map(Relation::clone_output_exprs).collect();
            let types = self.unify_types(&mut rows, &[])?;
            let names: Vec<String> = sides[0].outputs.iter().map(|(name, _)| name.clone()).collect();
            let branches: Vec<_> = sides.into_iter().map(|side| side.node).zip(rows).collect();
            let SetOperator { join_type, is_all } = group[0].0;
            let (node, mut exprs) = match join_type {
                Some(kind) => self.plan_intersect_or_except(kind, branches, is_all)?,
                None => {
                    let columns = names.iter().zip(types).map(|(name, ty)| self.columns.add(Column::named(name, ty)));
                    let ids = columns.collect::<Result<Vec<_>>>()?;
                    (LogicalPlan::Union(ids.clone(), branches), ids.into_iter().map(Expr::column_index).collect())
                }
            };
            left = Relation::new(node, Vec::new());
            if !is_all {
                left = self.apply_distinct(left, &exprs.clone(), &mut exprs)?;
            }
            left.outputs = names.into_iter().zip(exprs).collect();
        }
        Ok(left)
    }

    /// Plans INTERSECT as a semi join, or EXCEPT as an anti join, of the two `branches`. With ALL, `row_number`
    /// distinguishes duplicate rows.
    fn plan_intersect_or_except(
        &mut self,
        kind: JoinType,
        branches: Vec<(LogicalPlan, Vec<Expr>)>,
        is_all: bool,
    ) -> Result<(LogicalPlan, Vec<Expr>)> {
        let column_count = branches[0].1.len();
        let mut sides = Vec::new();
        for (node, mut exprs) in branches {
            if is_all {
                let window = [vec![Expr::call("row_number", Vec::new())?], exprs.clone()].concat();
                exprs.push(Expr::new(ExprKind::Window(Window::default()), window)?);
            }
            sides.push(self.columns.add_projection(node, &exprs)?);
        }
        let (right, right_ids) = sides.remove(1);
        let (left, left_ids) = sides.remove(0);
        let build_equality = |(&a, &b)| Expr::call("<=>", vec![Expr::column_index(a), Expr::column_index(b)]);
        let on = left_ids.iter().zip(&right_ids).map(build_equality).collect::<Result<_>>()?;
        Ok((left.join(kind, right, on), left_ids[..column_count].iter().copied().map(Expr::column_index).collect()))
    }
}
