//! The logical operators and their output columns.

use std::collections::BTreeSet;

use hpipe_execution::join::JoinType;
use hpipe_execution::script::ScriptSpec;
use hpipe_expr::{Expr, SortDirection};

use super::table_scan::TableScan;

pub type ColumnId = usize;

/// The estimated size of a relation, used to order joins.
#[derive(Clone, Copy)]
pub struct SizeEstimate {
    pub rows: f64,
    /// The row count if no condition or join dropped a row. It does reflect partition pruning.
    pub input_rows: f64,
}

/// A column and the expression that computes it.
#[derive(Clone, PartialEq)]
pub struct ComputedColumn {
    pub id: ColumnId,
    pub expr: Expr,
}

#[derive(Clone)]
pub enum LogicalPlan {
    OneRow,
    Scan(Box<TableScan>),
    /// The output columns, and each branch with its expressions for those columns.
    Union(Vec<ColumnId>, Vec<(LogicalPlan, Vec<Expr>)>),
    Join(JoinType, Box<[LogicalPlan; 2]>, Vec<Expr>),
    Unary(Box<LogicalPlan>, UnaryOperator),
}

/// Every operator except `Aggregate`, `Shared` and `Transform` also outputs the columns of its input.
#[derive(Clone)]
pub enum UnaryOperator {
    Filter(Vec<Expr>),
    Compute(Vec<ComputedColumn>),
    Generate(Vec<ColumnId>, Expr),
    Aggregate {
        keys: Vec<ComputedColumn>,
        calls: Vec<ComputedColumn>,
        /// See `Aggregation::grouping_sets`.
        grouping_sets: Vec<Vec<bool>>,
    },
    Shared(SharedSubquery),
    Transform {
        columns: Vec<ColumnId>,
        arguments: Vec<Expr>,
        script: Box<ScriptSpec>,
        /// A table of more bytes than this is split among several script processes.
        split_size: usize,
    },
    /// Computes `column` with a script that reads `arguments`. The last of them is the guard, which selects its rows.
    ScriptCall {
        column: ColumnId,
        arguments: Vec<Expr>,
        script: Box<ScriptSpec>,
    },
    /// A total order if `reducers` is `None`, and otherwise an order within each reducer.
    Sort {
        order: Vec<(Expr, SortDirection)>,
        distribute: Vec<Expr>,
        reducers: Option<u32>,
    },
    Limit {
        offset: u64,
        count: u64,
    },
}

/// One reference to a common table expression, whose other references may read the same result.
#[derive(Clone)]
pub struct SharedSubquery {
    /// Identifies the common table expression within the statement.
    pub number: usize,
    pub outputs: Vec<ComputedColumn>,
    /// The size of the result, once the optimizer has estimated it.
    pub estimate: Option<SizeEstimate>,
}

impl UnaryOperator {
    pub fn list_expressions_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Self::Filter(exprs)
            | Self::Transform { arguments: exprs, .. }
            | Self::ScriptCall { arguments: exprs, .. } => exprs.iter_mut().collect(),
            Self::Compute(computed) | Self::Shared(SharedSubquery { outputs: computed, .. }) => {
                computed.iter_mut().map(|column| &mut column.expr).collect()
            }
            Self::Generate(_, call) => vec![call],
            Self::Aggregate { keys, calls, .. } => {
                keys.iter_mut().chain(calls).map(|column| &mut column.expr).collect()
            }
            Self::Sort { order, distribute, .. } => order.iter_mut().map(|(key, _)| key).chain(distribute).collect(),
            Self::Limit { .. } => Vec::new(),
        }
    }

    pub fn group_by(keys: Vec<ComputedColumn>, calls: Vec<ComputedColumn>) -> Self {
        Self::Aggregate { keys, calls, grouping_sets: Vec::new() }
    }
}

impl LogicalPlan {
    /// Returns the distinct values of `columns`, which keep their IDs.
    #[must_use]
    pub fn group_by_columns(self, columns: &BTreeSet<ColumnId>) -> Self {
        let keys = columns.iter().map(|&id| ComputedColumn { id, expr: Expr::column_index(id) }).collect();
        self.then(UnaryOperator::Aggregate { keys, calls: Vec::new(), grouping_sets: Vec::new() })
    }

    /// Moves the plan out of `self`, and leaves a placeholder.
    #[must_use]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::OneRow)
    }

    pub fn inputs_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::OneRow | Self::Scan(_) => Vec::new(),
            Self::Union(_, branches) => branches.iter_mut().map(|(branch, _)| branch).collect(),
            Self::Join(_, sides, _) => sides.iter_mut().collect(),
            Self::Unary(input, _) => vec![input],
        }
    }

    /// Calls `visit` for this operator and each one below it.
    pub fn visit(&mut self, visit: &mut impl FnMut(&Self)) {
        visit(self);
        self.inputs_mut().into_iter().for_each(|input| input.visit(visit));
    }

    /// The expressions that this operator evaluates.
    pub fn list_expressions(&self) -> Vec<&Expr> {
        match self {
            Self::OneRow | Self::Scan(_) => Vec::new(),
            Self::Union(_, branches) => branches.iter().flat_map(|(_, exprs)| exprs).collect(),
            Self::Join(_, _, exprs) => exprs.iter().collect(),
            Self::Unary(_, operator) => match operator {
                UnaryOperator::Filter(exprs)
                | UnaryOperator::Transform { arguments: exprs, .. }
                | UnaryOperator::ScriptCall { arguments: exprs, .. } => exprs.iter().collect(),
                UnaryOperator::Compute(computed) | UnaryOperator::Shared(SharedSubquery { outputs: computed, .. }) => {
                    computed.iter().map(|column| &column.expr).collect()
                }
                UnaryOperator::Generate(_, call) => vec![call],
                UnaryOperator::Aggregate { keys, calls, .. } => {
                    keys.iter().chain(calls).map(|column| &column.expr).collect()
                }
                UnaryOperator::Sort { order, distribute, .. } => {
                    order.iter().map(|(key, _)| key).chain(distribute).collect()
                }
                UnaryOperator::Limit { .. } => Vec::new(),
            },
        }
    }

    /// Whether an aggregate produces the rows, with at most filters, projections, unions and lookups after it. Storing
    /// such rows usually costs less than computing them again.
    pub fn is_aggregated(&self) -> bool {
        match self {
            Self::OneRow | Self::Scan(_) | Self::Unary(_, UnaryOperator::Shared(_) | UnaryOperator::Generate(..)) => {
                false
            }
            Self::Union(_, branches) => branches.iter().all(|(branch, _)| branch.is_aggregated()),
            Self::Join(_, sides, _) => sides.iter().any(Self::is_aggregated),
            Self::Unary(_, UnaryOperator::Aggregate { .. }) => true,
            Self::Unary(input, _) => input.is_aggregated(),
        }
    }

    #[must_use]
    pub fn then(self, operator: UnaryOperator) -> Self {
        match &operator {
            UnaryOperator::Filter(conditions) if conditions.is_empty() => self,
            UnaryOperator::Compute(columns) if columns.is_empty() => self,
            _ => Self::Unary(Box::new(self), operator),
        }
    }

    #[must_use]
    pub fn join(self, kind: JoinType, right: Self, conditions: Vec<Expr>) -> Self {
        Self::Join(kind, Box::new([self, right]), conditions)
    }

    #[must_use]
    pub fn limit(self, count: u64) -> Self {
        self.then(UnaryOperator::Limit { offset: 0, count })
    }

    pub fn output_columns(&self) -> BTreeSet<ColumnId> {
        let collect_ids =
            |computed: &[ComputedColumn]| computed.iter().map(|column| column.id).collect::<BTreeSet<_>>();
        match self {
            Self::OneRow => BTreeSet::new(),
            Self::Scan(scan) => scan.columns.iter().copied().collect(),
            Self::Union(columns, _) | Self::Unary(_, UnaryOperator::Transform { columns, .. }) => {
                columns.iter().copied().collect()
            }
            Self::Join(kind, sides, _) if kind.outputs_right_columns() => {
                sides.iter().flat_map(Self::output_columns).collect()
            }
            Self::Join(_, sides, _) => sides[0].output_columns(),
            Self::Unary(_, UnaryOperator::Shared(subquery)) => collect_ids(&subquery.outputs),
            Self::Unary(_, UnaryOperator::Aggregate { keys, calls, .. }) => &collect_ids(keys) | &collect_ids(calls),
            Self::Unary(input, UnaryOperator::Compute(computed)) => &input.output_columns() | &collect_ids(computed),
            Self::Unary(input, UnaryOperator::Generate(columns, _)) => {
                input.output_columns().into_iter().chain(columns.clone()).collect()
            }
            Self::Unary(input, UnaryOperator::ScriptCall { column, .. }) => {
                &input.output_columns() | &BTreeSet::from([*column])
            }
            Self::Unary(input, _) => input.output_columns(),
        }
    }

    /// Whether its rows come only from literals in the statement, and not from a table.
    pub fn is_constant(&self) -> bool {
        match self {
            Self::OneRow => true,
            Self::Unary(input, _) => input.is_constant(),
            _ => false,
        }
    }

    /// The scan below this node, if only `Filter` and `Compute` operators are in between.
    pub fn find_table_scan(&self) -> Option<&TableScan> {
        match self {
            Self::Scan(table) => Some(table),
            Self::Unary(input, UnaryOperator::Filter(_) | UnaryOperator::Compute(_)) => input.find_table_scan(),
            _ => None,
        }
    }
}
