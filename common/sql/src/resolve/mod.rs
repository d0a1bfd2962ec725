//! Resolves a query's table and column names, and builds its `LogicalPlan`.

mod from_clause;
mod grouping;
mod scope;
mod select;
mod set_operations;
mod stars;
mod subqueries;
mod user_calls;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_expr::Expr;
use hpipe_planner::{Optimizer, Plan};

use self::scope::Scope;
use super::grammar::{CommonTableExpr, OrderLimit, Query, QueryBody};
use super::settings::Settings;
use super::user_functions::UserFunctions;
use super::warehouse::Warehouse;
use hpipe_planner::logical::{
    ColumnId, ColumnRegistry, ComputedColumn, LogicalPlan, SizeCache, UnaryOperator, is_row_deterministic,
};

/// This limit also ends the expansion of a recursive view.
const MAX_QUERY_DEPTH: usize = 100;

pub struct Resolver<'a> {
    pub columns: ColumnRegistry,
    /// The statement offset of each table name that has no database, outside the views that the statement reads.
    pub unqualified_table_offsets: std::collections::BTreeSet<usize>,
    warehouse: &'a Warehouse,
    settings: &'a Settings,
    functions: &'a UserFunctions,
    /// The default database. Inside a view, it is the database that was current when the view was created.
    database: String,
    /// The common table expressions in scope. The innermost is last.
    ctes: Vec<ScopedCte>,
    /// The number of each common table expression, by its `CtePosition`.
    cte_numbers: HashMap<CtePosition, usize>,
    next_cte_position: CtePosition,
    depth: usize,
    /// The cache of each table, by its path.
    size_caches: HashMap<PathBuf, Rc<SizeCache>>,
    partition_column_ids: BTreeSet<ColumnId>,
    /// `Some` while a HAVING clause is resolved: the outer query's aggregates that its subqueries reference.
    outer_aggregates: Option<Vec<ComputedColumn>>,
}

/// The location of a common table expression's definition. Each reference resolves the definition again, and the
/// definitions that are nested in it must then get the same numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct CtePosition {
    /// The number of the enclosing definition, or 0.
    parent_number: usize,
    index: usize,
}

#[derive(Clone)]
struct ScopedCte {
    definition: CommonTableExpr,
    depth: usize,
    /// Identifies the definition within the statement.
    number: usize,
}

#[derive(Clone)]
pub struct Relation {
    pub node: LogicalPlan,
    /// The name and expression of each output column. No expression has a window function or `rand`, so each may be
    /// evaluated in a later operator.
    pub outputs: Vec<(String, Expr)>,
    /// A subquery's correlated predicates, which reference the outer query and are not yet applied to `node`.
    correlated_conditions: Vec<Expr>,
    /// Whether it has exactly one row for each row of the outer query.
    is_single_row: bool,
}

impl Relation {
    fn new(node: LogicalPlan, outputs: Vec<(String, Expr)>) -> Self {
        Self { node, outputs, correlated_conditions: Vec::new(), is_single_row: false }
    }

    fn clone_output_exprs(&self) -> Vec<Expr> {
        self.outputs.iter().map(|(_, expr)| expr.clone()).collect()
    }
}

impl<'a> Resolver<'a> {
    pub fn new(warehouse: &'a Warehouse, settings: &'a Settings, functions: &'a UserFunctions) -> Self {
        let columns = ColumnRegistry::new(settings.lenient);
        let database = warehouse.current_database.clone();
        Self {
            columns,
            unqualified_table_offsets: Default::default(),
            warehouse,
            settings,
            functions,
            database,
            ctes: Vec::new(),
            cte_numbers: HashMap::new(),
            next_cte_position: CtePosition::default(),
            size_caches: HashMap::new(),
            partition_column_ids: BTreeSet::new(),
            depth: 0,
            outer_aggregates: None,
        }
    }

    pub fn resolve(&mut self, query: &Query) -> Result<Relation> {
        self.resolve_query(query, None)
    }

    /// Resolves `query`, and pads each `char` output as Hive prints it.
    pub fn resolve_for_printing(&mut self, query: &Query) -> Result<Relation> {
        let mut relation = self.resolve(query)?;
        for (_, expr) in &mut relation.outputs {
            *expr = self.columns.pad_char(expr)?;
        }
        Ok(relation)
    }

    pub fn build_plan(&mut self, mut relation: Relation, is_text_output: bool) -> Result<Plan> {
        self.extract_script_calls(&mut relation)?;
        self.columns.build_plan(relation.node, relation.outputs, self.settings.hash_scheme, is_text_output)
    }

    fn validate_depth(&self, extra_depth: usize) -> Result<()> {
        if self.depth + extra_depth >= MAX_QUERY_DEPTH {
            return Err(usage!("queries, views and set operations are nested more than {MAX_QUERY_DEPTH} deep"));
        }
        Ok(())
    }

    fn resolve_query(&mut self, query: &Query, outer: Option<&Scope>) -> Result<Relation> {
        self.validate_depth(0)?;
        let outer_cte_count = self.ctes.len();
        for definition in &query.ctes {
            let unused_number = self.cte_numbers.len() + 1;
            let number = *self.cte_numbers.entry(self.next_cte_position).or_insert(unused_number);
            self.next_cte_position.index += 1;
            self.ctes.push(ScopedCte { definition: definition.clone(), depth: self.depth, number });
        }
        self.depth += 1;
        let relation = match &query.body {
            QueryBody::Select(select) => self.resolve_select(select, &query.order_limit, outer),
            QueryBody::Values(rows) => self
                .resolve_values(rows, &[])
                .and_then(|relation| self.apply_order_limit_to_outputs(relation, &query.order_limit, None)),
            QueryBody::SetOperations(first, operations) => self
                .resolve_set_operations(first, operations)
                .and_then(|relation| self.apply_order_limit_to_outputs(relation, &query.order_limit, None)),
        };
        self.depth -= 1;
        self.ctes.truncate(outer_cte_count);
        relation
    }

    /// Applies `order_limit`, whose keys can reference only the output columns of `relation` or the columns of `input`.
    fn apply_order_limit_to_outputs(
        &mut self,
        relation: Relation,
        order_limit: &OrderLimit,
        input: Option<&Scope>,
    ) -> Result<Relation> {
        let empty_scope = Scope::default();
        let keys = order_limit
            .keys()
            .map(|key| self.resolve_sort_key(key, &relation.outputs, input.unwrap_or(&empty_scope)))
            .collect::<Result<_>>()?;
        self.apply_order_limit(relation, order_limit, keys)
    }

    /// Adds the sort and the limit of `order_limit` to `relation`. `keys` are its resolved sort and distribution keys.
    fn apply_order_limit(
        &mut self,
        mut relation: Relation,
        order_limit: &OrderLimit,
        mut keys: Vec<Expr>,
    ) -> Result<Relation> {
        if order_limit.is_total_order
            && order_limit.limit.is_none()
            && self.settings.is_check_enabled("hive.strict.checks.orderby.no.limit")
        {
            return Err(usage!("in strict mode, ORDER BY needs a LIMIT")
                .with_statement_offset(order_limit.sort_keys[0].0.offset));
        }
        for key in &keys {
            self.columns.infer_type(key)?;
        }

        if !keys.is_empty() {
            let distribute = keys.split_off(order_limit.sort_keys.len());
            let mut order = Vec::new();
            for (key, (_, direction)) in keys.iter().zip(&order_limit.sort_keys) {
                order.push((self.columns.build_sort_key(key)?, self.resolve_direction(*direction)));
            }
            let reducers = if order_limit.is_total_order {
                None
            } else {
                let optimizer = Optimizer { columns: &self.columns };
                let input_bytes = optimizer.optimize(relation.node.clone(), &[])?.estimate_input_bytes();
                Some(self.settings.choose_reducer_count(input_bytes)?)
            };
            relation.node = relation.node.then(UnaryOperator::Sort { order, distribute, reducers });
        }
        match order_limit.limit {
            Some(_) if !relation.correlated_conditions.is_empty() => {
                Err(usage!("a correlated subquery cannot have a LIMIT"))
            }
            Some(count) => Ok(Relation {
                node: relation.node.then(UnaryOperator::Limit { offset: order_limit.offset, count }),
                is_single_row: false,
                ..relation
            }),
            None => Ok(relation),
        }
    }

    /// Computes each distinct expression of `exprs` that has a window function or `rand` once, on top of `node`, and
    /// replaces it with a column reference.
    fn materialize_volatile(&mut self, node: LogicalPlan, exprs: &mut [Expr]) -> Result<LogicalPlan> {
        let mut volatile = Vec::new();
        let mut replacements = Vec::new();
        for (index, expr) in exprs.iter().enumerate().filter(|(_, expr)| !is_row_deterministic(expr)) {
            replacements.push((index, hpipe_expr::find_or_insert(&mut volatile, expr.clone())));
        }
        let (node, ids) = self.columns.add_projection(node, &volatile)?;
        for (expr_index, id_index) in replacements {
            exprs[expr_index] = Expr::column_index(ids[id_index]);
        }
        Ok(node)
    }
}
