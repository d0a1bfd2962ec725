//! The syntax tree of a query.

use std::collections::BTreeMap;
use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Dialect};
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind, SelectItem, SortDirection, Window};
use hpipe_storage::input::BucketSample;

#[derive(Clone)]
pub struct TableName {
    pub database: Option<String>,
    pub name: String,
    /// The name's byte offset in the statement, for error messages.
    pub offset: Option<usize>,
}

#[derive(Clone)]
pub struct Query {
    pub ctes: Vec<CommonTableExpr>,
    pub body: QueryBody,
    pub order_limit: OrderLimit,
}

#[derive(Clone)]
pub struct CommonTableExpr {
    pub alias: Alias,
    pub query: Rc<Query>,
}

#[derive(Clone, Default)]
pub struct Alias {
    pub name: Option<String>,
    pub columns: Vec<String>,
}

#[derive(Clone)]
pub enum QueryBody {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
    /// The first operand, and the operators and operands that are applied to it from left to right.
    SetOperations(Box<Query>, Vec<(SetOperator, Query)>),
}

#[derive(Clone, Copy, PartialEq)]
pub struct SetOperator {
    /// `None` for UNION, `Semi` for INTERSECT and `Anti` for EXCEPT.
    pub join_type: Option<JoinType>,
    pub is_all: bool,
}

/// ORDER BY, SORT BY, DISTRIBUTE BY, CLUSTER BY and LIMIT.
#[derive(Clone, Default)]
pub struct OrderLimit {
    pub sort_keys: Vec<(Expr, SortDirection)>,
    /// True for ORDER BY, and false for SORT BY, which orders the rows of each reducer.
    pub is_total_order: bool,
    pub distribute_keys: Vec<Expr>,
    pub offset: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Select {
    pub is_distinct: bool,
    pub items: Vec<SelectItem>,
    pub transform: Option<Transform>,
    pub from: Option<TableReference>,
    pub where_condition: Option<Expr>,
    pub group_by: Vec<Expr>,
    pub grouping_sets: Option<Vec<Vec<Expr>>>,
    pub having: Option<Expr>,
    pub qualify: Option<Expr>,
    /// The WINDOW clause: each window's name, specification, and PARTITION BY keys followed by ORDER BY keys.
    pub windows: Vec<(String, Window, Vec<Expr>)>,
    /// The subqueries in expressions, keyed by the parser checkpoint that `ExprKind::Subquery` holds.
    pub subqueries: BTreeMap<usize, Query>,
}

#[derive(Clone)]
pub struct Transform {
    pub command: String,
    pub columns: Vec<Column>,
    /// The dialects of the script's input and output, in that order.
    pub dialects: [Dialect; 2],
    /// The separators of nested values in the script's output.
    pub separators: hpipe_core::value::nested::Separators,
}

#[derive(Clone)]
pub enum TableReference {
    Table(TableName, Option<TableSample>, Alias),
    Query(Box<Query>, Alias),
    Join { sides: Box<[TableReference; 2]>, kind: JoinType, on: Option<Expr>, using: Vec<String> },
    LateralView { input: Box<TableReference>, call: Expr, alias: Alias },
}

#[derive(Clone)]
pub enum TableSample {
    /// The sampled bucket, and the expressions of the ON clause.
    Bucket(BucketSample, Vec<Expr>),
    Rows(u64),
}

impl Select {
    /// Moves the conjuncts of ON that have a subquery into WHERE, where they are equivalent unless a join is outer.
    pub fn move_join_subqueries_to_filter(&mut self) -> Result<()> {
        let has_subquery = |expr: &Expr| expr.walk().any(|subexpr| matches!(subexpr.kind, ExprKind::Subquery(_)));
        let mut moved_conditions = Vec::new();
        let mut source = self.from.as_mut();
        while let Some(TableReference::Join { sides, kind: kind @ (JoinType::Inner | JoinType::Left), on, .. }) = source
        {
            if let Some(condition) = on.take_if(|condition| *kind == JoinType::Inner && has_subquery(condition)) {
                let (moved, retained): (Vec<_>, Vec<_>) =
                    condition.into_operands("and").into_iter().partition(has_subquery);
                moved_conditions.extend(moved);
                *on = Expr::conjunction(retained)?;
            }
            source = Some(&mut sides[0]);
        }
        if !moved_conditions.is_empty() {
            moved_conditions.extend(self.where_condition.take());
            self.where_condition = Expr::conjunction(moved_conditions)?;
        }
        Ok(())
    }
}

impl OrderLimit {
    /// The sort keys, followed by the distribution keys.
    pub fn keys(&self) -> impl Iterator<Item = &Expr> {
        self.sort_keys.iter().map(|(key, _)| key).chain(&self.distribute_keys)
    }
}

impl From<QueryBody> for Query {
    fn from(body: QueryBody) -> Self {
        Self { ctes: Vec::new(), body, order_limit: OrderLimit::default() }
    }
}
