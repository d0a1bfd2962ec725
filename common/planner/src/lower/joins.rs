//! Lowers a join: separates its keys from its other conditions, and chooses its strategy.

use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_core::key::KeySpec;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{Type, Value};
use hpipe_execution::join::{JoinSpec, JoinStrategy, JoinType};
use hpipe_expr::{Expr, find_or_insert};

use super::{Layout, Lowering, derive_layout, to_column_references};
use crate::logical::{ColumnId, LogicalPlan, collect_column_ids, extract_equi_join_operands};
use crate::tree::Plan;

impl Lowering<'_> {
    pub(super) fn lower_join(
        &self,
        kind: JoinType,
        [left, right]: [LogicalPlan; 2],
        conditions: Vec<Expr>,
        required: &BTreeSet<ColumnId>,
    ) -> Result<(Plan, Layout)> {
        let left_columns = left.output_columns();
        let (right, strategy) = match kind.outputs_right_columns() {
            true => (right, JoinStrategy::Columns),
            false => self.plan_existence_test(&left, right, &(&collect_column_ids(&conditions) - &left_columns))?,
        };
        let mut keys = Vec::new();
        let mut null_safe = Vec::new();
        let mut residual = Vec::new();
        for condition in conditions {
            match extract_equi_join_operands(&condition, &left_columns)
                .map(|sides| self.coerce_join_keys(sides))
                .transpose()?
                .flatten()
            {
                Some(key_pair) => {
                    keys.push(key_pair);
                    null_safe.push(condition.call_name() == Some("<=>"));
                }
                None => residual.push(condition),
            }
        }
        if keys.is_empty() {
            // A cross join: with a constant key, every pair of rows is a candidate.
            keys.push([0; 2].map(|constant| Expr::literal(Value::Int(constant))));
            null_safe.push(false);
        }
        let referenced_ids = required | &collect_column_ids(&residual);
        let (left_ids, right_ids): (Layout, Layout) = referenced_ids.iter().partition(|id| left_columns.contains(id));
        let right_ids = right_ids
            .into_iter()
            .filter(|id| kind.outputs_right_columns() || collect_column_ids(&residual).contains(id));
        let mut sides = [to_column_references(left_ids), to_column_references(right_ids)];
        let right_output_count = sides[1].len();
        let key_indices = [0, 1].map(|side| {
            keys.iter().map(|key_pair| find_or_insert(&mut sides[side], key_pair[side].clone())).collect::<Vec<_>>()
        });
        let keeps_right_keys = !residual.is_empty()
            || kind.keeps_unmatched_right()
            || key_indices[1].iter().any(|&index| index < right_output_count);
        let [left_layout, right_layout] = sides.each_ref().map(|exprs| derive_layout(exprs));
        let joined_layout =
            [&left_layout[..], &right_layout[..if keeps_right_keys { right_layout.len() } else { right_output_count }]]
                .concat();
        let keys = key_indices.map(|key_indices| {
            key_indices.into_iter().map(|index| KeySpec::from_column_index(index, false, None)).collect()
        });
        let spec = JoinSpec {
            keys,
            kind,
            null_safe,
            conditions: self.build_items(&residual, &joined_layout)?,
            keeps_right_keys,
            strategy,
        };
        let [left_exprs, right_exprs] = sides;
        let plan = Plan::Join(
            Box::new([self.lower_projection(left, left_exprs)?, self.lower_projection(right, right_exprs)?]),
            spec,
        );
        Ok((plan, if kind.outputs_right_columns() { joined_layout } else { left_layout }))
    }

    /// Chooses the strategy of a semi or anti join, and groups its `right` side by its `used_columns` if those must repeat.
    fn plan_existence_test(
        &self,
        left: &LogicalPlan,
        mut right: LogicalPlan,
        used_columns: &BTreeSet<ColumnId>,
    ) -> Result<(LogicalPlan, JoinStrategy)> {
        const MIN_ROWS_PER_VALUE: f64 = 4.0;
        let (left_size, right_rows) = (left.estimate_size(), right.estimate_size().rows);
        let distinct_rows = right.estimate_distinct_rows(used_columns);
        // A left side with fewer rows than that table makes a better runtime filter.
        let is_from_small_table = distinct_rows * MIN_ROWS_PER_VALUE < right_rows && distinct_rows <= left_size.rows;
        // The runtime filter leaves no more distinct keys than the left side has rows.
        let is_limited_by_left =
            left_size.input_rows * MIN_ROWS_PER_VALUE < right_rows && self.is_one_integer_column(used_columns)?;
        if get_tuning().uses_optimizer
            && !used_columns.is_empty()
            && (is_from_small_table || is_limited_by_left)
            && self.are_preserved_by_grouping(used_columns)?
        {
            right = right.group_by_columns(used_columns);
        }
        let is_right_larger = is_limited_by_left || right.estimate_size().input_rows > left_size.rows;
        Ok((right, if is_right_larger { JoinStrategy::ColumnsLeftFirst } else { JoinStrategy::Columns }))
    }

    /// Grouping normalizes -0.0, a decimal with no fixed scale and nested values, and a join's condition may observe that.
    fn are_preserved_by_grouping(&self, columns: &BTreeSet<ColumnId>) -> Result<bool> {
        let is_normalized = |ty: Type| ty.is_floating_point() || ty.is_nested() || ty == Type::UNBOUNDED_DECIMAL;
        for &id in columns {
            if self.columns.infer_type(&Expr::column_index(id))?.is_some_and(is_normalized) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Converts nested operands of `=` to `common_type`, in the representation in which equal values have equal text.
    fn normalize_nested_keys(&self, sides: [&Expr; 2], common_type: Option<Type>) -> Result<Option<[Expr; 2]>> {
        let [a, b] =
            sides.map(|side| Expr::call("normalize nested", vec![self.columns.coerce(side.clone(), common_type)?]));
        Ok(common_type.and(Some([a?, b?])))
    }

    /// Casts the operands of `=` to types whose encoded keys are equal exactly when the operands are. Returns `None` if
    /// there are no such types, so that the predicate must be evaluated as a residual.
    fn coerce_join_keys(&self, sides: [&Expr; 2]) -> Result<Option<[Expr; 2]>> {
        let [a, b] = sides.map(|side| self.columns.infer_type(side).map(|ty| ty.unwrap_or(Type::String)));
        let (a, b) = (a?, b?);
        let common_type = match (a, b) {
            _ if a.is_nested() || b.is_nested() => return self.normalize_nested_keys(sides, a.find_comparison_type(b)),
            _ if a == b || (a.is_int() && b.is_int()) => None,
            // A `char` value has no trailing spaces, whatever its declared length.
            (Type::Char(_), Type::Char(_)) => None,
            (Type::Char(_), _) | (_, Type::Char(_)) => return Ok(None),

            _ if a.is_text() && b.is_text() => None,
            _ if a.is_text() && b.is_number() => self.columns.find_equality_conversion(a, b),
            _ if a.is_number() && b.is_text() => self.columns.find_equality_conversion(b, a),
            _ if a.is_text() && b.is_temporal() => Some(b),
            _ if a.is_temporal() && b.is_text() => Some(a),
            _ if a.find_comparison_type(b).is_some() => None,
            _ => return Ok(None),
        };
        let [a, b] = sides.map(|side| self.columns.coerce(side.clone(), common_type));
        Ok(Some([a?, b?]))
    }
}
