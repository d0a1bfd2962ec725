//! Estimates the number of rows that a logical plan produces.

use std::collections::BTreeSet;

use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, TRUE_ON_ERROR_CALL};

use super::tree::{ColumnId, LogicalPlan, SizeEstimate, UnaryOperator};

const ROWS_PER_GROUP: f64 = 10.0;
const ROW_BYTES: u64 = 100;

/// The fraction of rows for which `condition` is assumed to be true.
fn estimate_selectivity(condition: &Expr) -> f64 {
    const EQUALITY_SELECTIVITY: f64 = 0.15;
    let operand_selectivities = condition.children.iter().map(estimate_selectivity);
    match condition.call_name() {
        _ if condition.column_indices().next().is_none() => 1.0,
        Some("=" | "<=>" | "like" | "isnull") => EQUALITY_SELECTIVITY,
        Some("in") => (EQUALITY_SELECTIVITY * ((condition.children.len() - 1) as f64).sqrt()).min(0.5),
        Some("and" | TRUE_ON_ERROR_CALL) => operand_selectivities.product(),
        Some("or") => 1.0 - operand_selectivities.map(|selectivity| 1.0 - selectivity).product::<f64>(),
        Some("not") => 1.0 - operand_selectivities.product::<f64>(),
        Some("!=" | "isnotnull") => 1.0 - EQUALITY_SELECTIVITY,
        _ => 0.5,
    }
}

impl SizeEstimate {
    fn from_rows(rows: f64) -> Self {
        Self { rows, input_rows: rows }
    }

    pub fn compute_selectivity(self) -> f64 {
        if self.input_rows > 0.0 { self.rows / self.input_rows } else { 1.0 }
    }

    fn scale_rows(self, factor: f64) -> Self {
        Self { rows: self.rows * factor, ..self }
    }
}

impl LogicalPlan {
    /// The size of the plan's rows after partition pruning but before row filters, from which Hive derives a reducer count.
    pub fn estimate_input_bytes(&self) -> u64 {
        match self {
            Self::OneRow => 0,
            Self::Scan(scan) => scan.get_pruned_size(&[]).bytes,
            Self::Union(_, branches) => branches.iter().map(|(branch, _)| branch.estimate_input_bytes()).sum(),
            Self::Join(_, sides, _) => sides[0].estimate_input_bytes().max(sides[1].estimate_input_bytes()),
            Self::Unary(input, operator) => match (&**input, operator) {
                (Self::Scan(scan), UnaryOperator::Filter(conditions)) => scan.get_pruned_size(conditions).bytes,
                (_, UnaryOperator::Aggregate { keys, .. }) if keys.is_empty() => 0,
                (_, UnaryOperator::Aggregate { .. }) => input.estimate_input_bytes() / ROWS_PER_GROUP as u64,
                (_, UnaryOperator::Limit { count, .. }) => {
                    input.estimate_input_bytes().min(count.saturating_mul(ROW_BYTES))
                }
                _ => input.estimate_input_bytes(),
            },
        }
    }

    /// An upper bound on the distinct values of `columns`: the row count of the lowest input from which they all derive.
    pub fn estimate_distinct_rows(&self, columns: &BTreeSet<ColumnId>) -> f64 {
        match self {
            Self::Unary(input, UnaryOperator::Filter(_)) => input.estimate_distinct_rows(columns),
            Self::Unary(input, UnaryOperator::Compute(computed)) => {
                let mut source_columns = columns.clone();
                for column in computed.iter().rev() {
                    if source_columns.remove(&column.id) {
                        source_columns.extend(column.expr.column_indices());
                    }
                }
                input.estimate_distinct_rows(&source_columns)
            }
            Self::Join(_, sides, _)
                if let Some(side) = sides.iter().find(|side| side.output_columns().is_superset(columns)) =>
            {
                side.estimate_distinct_rows(columns)
            }
            _ => self.estimate_size().input_rows,
        }
    }

    /// Assumes that a join matches one row for each row of its larger side.
    pub fn estimate_size(&self) -> SizeEstimate {
        match self {
            Self::OneRow => SizeEstimate::from_rows(1.0),
            Self::Scan(scan) => SizeEstimate::from_rows(scan.get_pruned_size(&[]).rows),
            Self::Union(_, branches) => {
                SizeEstimate::from_rows(branches.iter().map(|(branch, _)| branch.estimate_size().rows).sum())
            }
            Self::Join(kind, sides, _) => {
                let [left, right] = sides.each_ref().map(Self::estimate_size);
                match kind {
                    JoinType::Inner => SizeEstimate::from_rows(left.input_rows.max(right.input_rows))
                        .scale_rows(left.compute_selectivity() * right.compute_selectivity()),
                    JoinType::Semi | JoinType::Anti => left.scale_rows(0.5),
                    _ => SizeEstimate::from_rows(left.rows.max(right.rows)),
                }
            }
            Self::Unary(_, UnaryOperator::Shared(subquery)) if let Some(estimate) = subquery.estimate => estimate,
            Self::Unary(input, operator) => {
                if let (Self::Scan(scan), UnaryOperator::Filter(conditions)) = (&**input, operator) {
                    let is_row_filter =
                        |condition: &&Expr| !condition.column_indices().all(|id| scan.is_partition_column(id));
                    return SizeEstimate::from_rows(scan.get_pruned_size(conditions).rows)
                        .scale_rows(conditions.iter().filter(is_row_filter).map(estimate_selectivity).product());
                }
                let input = input.estimate_size();
                match operator {
                    UnaryOperator::Filter(conditions) => {
                        input.scale_rows(conditions.iter().map(estimate_selectivity).product())
                    }
                    UnaryOperator::Aggregate { keys, .. } if keys.is_empty() => SizeEstimate::from_rows(1.0),
                    UnaryOperator::Aggregate { .. } => SizeEstimate {
                        rows: input.rows / ROWS_PER_GROUP,
                        input_rows: input.input_rows / ROWS_PER_GROUP,
                    },
                    UnaryOperator::Limit { count, .. } => SizeEstimate::from_rows(input.rows.min(*count as f64)),
                    _ => input,
                }
            }
        }
    }
}
