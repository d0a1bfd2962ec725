//! Rewrites each subquery in an expression as a join.

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_execution::aggregate::is_aggregate;
use hpipe_execution::join::JoinType;
use hpipe_expr::{ANY_SUBQUERY_CALL, Expr, ExprKind};

use super::grouping::to_int_literal;
use super::scope::Scope;
use super::{Relation, Resolver};
use crate::grammar::Select;
use hpipe_planner::logical::{ComputedColumn, LogicalPlan, UnaryOperator, references_only};

fn has_subquery(expr: &Expr) -> bool {
    expr.walk().any(|subexpr| matches!(subexpr.kind, ExprKind::Subquery(_)))
}

impl Resolver<'_> {
    /// Filters `node` by `conditions`, the conjuncts of a WHERE or HAVING clause.
    pub(super) fn apply_filter(
        &mut self,
        node: LogicalPlan,
        conditions: Vec<Expr>,
        select: &Select,
        scope: &Scope,
    ) -> Result<LogicalPlan> {
        let (with_subqueries, without_subqueries): (Vec<_>, Vec<_>) = conditions.into_iter().partition(has_subquery);
        for condition in &without_subqueries {
            self.columns.validate_condition(condition)?;
        }
        let mut node = node.then(UnaryOperator::Filter(without_subqueries));
        for condition in with_subqueries {
            let mut predicate = &condition;
            let mut is_negated = false;
            while predicate.call_name() == Some("not") {
                predicate = &predicate.children[0];
                is_negated = !is_negated;
            }
            node = match (predicate.call_name(), &predicate.children[..]) {
                (Some("exists"), [query]) => {
                    let subquery = self.resolve_subquery(query, select, scope)?;
                    if subquery.is_single_row {
                        node.then(UnaryOperator::Filter(vec![Expr::literal(Value::Boolean(!is_negated))]))
                    } else {
                        subquery.join_as_exists(node, if is_negated { JoinType::Anti } else { JoinType::Semi })
                    }
                }
                (Some("in subquery"), [operand, query]) => {
                    let subquery = self.resolve_subquery(query, select, scope)?;
                    self.plan_in_subquery(node, operand, subquery, is_negated)
                        .map_err(|error| error.with_statement_offset(query.offset))?
                }
                _ => {
                    let mut exprs = [condition];
                    let node = self.join_scalar_subqueries(node, &mut exprs, select, scope)?;
                    self.columns.validate_condition(&exprs[0])?;
                    node.then(UnaryOperator::Filter(exprs.into()))
                }
            };
        }
        Ok(node)
    }

    fn resolve_subquery(&mut self, query: &Expr, select: &Select, scope: &Scope) -> Result<Relation> {
        let ExprKind::Subquery(checkpoint) = query.kind else {
            unreachable!("the parser guarantees a subquery operand")
        };
        let parsed = select
            .subqueries
            .get(&checkpoint)
            .ok_or_else(|| usage!("a subquery is not allowed here").with_statement_offset(query.offset))?;
        let mut outer_aggregates = self.outer_aggregates.take();
        let mut relation =
            self.resolve_query(parsed, Some(scope)).map_err(|error| error.with_statement_offset(query.offset))?;
        let inner_ids = relation.node.output_columns();
        for condition in &mut relation.correlated_conditions {
            *condition = condition.rewrite(&mut |subexpr| {
                let is_outer_aggregate = subexpr.call_name().is_some_and(is_aggregate)
                    && !subexpr.column_indices().any(|id| inner_ids.contains(&id));
                if !is_outer_aggregate {
                    return Ok(None);
                }
                let Some(outer_aggregates) = &mut outer_aggregates else { return Ok(None) };
                let id = self.columns.get_or_add_column(subexpr)?;
                outer_aggregates.push(ComputedColumn { id, expr: subexpr.clone() });
                Ok(Some(Expr::column_index(id)))
            })?;
        }
        self.outer_aggregates = outer_aggregates;
        for condition in &relation.correlated_conditions {
            self.columns.validate_condition(condition)?;
        }
        Ok(relation)
    }

    fn plan_in_subquery(
        &mut self,
        node: LogicalPlan,
        operand: &Expr,
        mut subquery: Relation,
        is_negated: bool,
    ) -> Result<LogicalPlan> {
        let [value] = &subquery.clone_output_exprs()[..] else {
            return Err(usage!("the subquery of IN must have one column"));
        };
        let build_equality = |value: &Expr| Expr::call("=", vec![operand.clone(), value.clone()]);
        if subquery.is_single_row {
            let predicate =
                if is_negated { Expr::call("not", vec![build_equality(value)?])? } else { build_equality(value)? };
            return Ok(node
                .join(JoinType::Left, subquery.node, subquery.correlated_conditions)
                .then(UnaryOperator::Filter(vec![predicate])));
        }
        let (projection, ids) = self.columns.add_projection(subquery.node, std::slice::from_ref(value))?;
        let value = Expr::column_index(ids[0]);
        self.columns.validate_condition(&build_equality(&value)?)?;
        subquery.node = projection;
        let join_conditions = [subquery.correlated_conditions.clone(), vec![build_equality(&value)?]].concat();
        if !is_negated {
            return Ok(node.join(JoinType::Semi, subquery.node, join_conditions));
        }
        // NOT IN also rejects a row if the subquery has a NULL, or if the subquery is not empty and `operand` is NULL.
        let null_rows = subquery.node.clone().then(UnaryOperator::Filter(vec![Expr::call("isnull", vec![value])?]));
        let node = node.join(JoinType::Anti, subquery.node.clone(), join_conditions);
        let node = Relation { node: null_rows, ..subquery.clone() }.join_as_exists(node, JoinType::Anti);
        if subquery.correlated_conditions.is_empty() {
            subquery.node = subquery.node.limit(1);
        }
        subquery.correlated_conditions.push(Expr::call("isnull", vec![operand.clone()])?);
        Ok(subquery.join_as_exists(node, JoinType::Anti))
    }

    /// Joins each subquery in `exprs` to `node`, and replaces it with an expression for its result.
    pub(super) fn join_scalar_subqueries(
        &mut self,
        mut node: LogicalPlan,
        exprs: &mut [Expr],
        select: &Select,
        scope: &Scope,
    ) -> Result<LogicalPlan> {
        for expr in exprs.iter_mut().filter(|expr| has_subquery(expr)) {
            *expr = expr.rewrite(&mut |subexpr| match (&subexpr.kind, subexpr.call_name()) {
                (_, Some("exists" | "in subquery")) => {
                    self.plan_subquery_predicate(&mut node, subexpr, select, scope).map(Some)
                }
                (_, Some(ANY_SUBQUERY_CALL)) => self.plan_any_comparison(&mut node, subexpr, select, scope).map(Some),
                (ExprKind::Subquery(_), _) => {
                    let subquery = self
                        .resolve_subquery(subexpr, select, scope)
                        .and_then(|subquery| self.enforce_single_row(subquery))?;
                    node = node.take().join(JoinType::Left, subquery.node, subquery.correlated_conditions);
                    Ok(Some(subquery.outputs[0].1.clone()))
                }
                _ => Ok(None),
            })?;
        }
        Ok(node)
    }

    /// Plans an IN or EXISTS that is not a top-level conjunct, such as one under OR. Joins row counts to `node`, and
    /// returns an expression over them for the predicate's three-valued result.
    fn plan_subquery_predicate(
        &mut self,
        node: &mut LogicalPlan,
        predicate: &Expr,
        select: &Select,
        scope: &Scope,
    ) -> Result<Expr> {
        let query = &predicate.children[predicate.children.len() - 1];
        let subquery = self.resolve_subquery(query, select, scope)?;
        let [operand, _] = &predicate.children[..] else {
            return if subquery.is_single_row {
                Ok(Expr::literal(Value::Boolean(true)))
            } else {
                self.join_row_count(node, subquery)
            };
        };
        let get_single_output = |subquery: &Relation| match &subquery.clone_output_exprs()[..] {
            [value] => Ok(value.clone()),
            _ => Err(usage!("the subquery of IN must have one column").with_statement_offset(query.offset)),
        };
        let equality = Expr::call("=", vec![get_single_output(&subquery)?, operand.clone()])?;
        if subquery.is_single_row {
            *node = node.take().join(JoinType::Left, subquery.node, subquery.correlated_conditions);
            return Ok(equality);
        }
        self.columns.validate_condition(&equality)?;
        let has_match = self.join_row_count(node, subquery.with_condition(equality))?;
        // Each join needs distinct column ids, so the subquery is resolved again.
        let subquery = self.resolve_subquery(query, select, scope)?;
        let is_null = Expr::call("isnull", vec![get_single_output(&subquery)?])?;
        let has_null = self.join_row_count(node, subquery.with_condition(is_null))?;
        let subquery = self.resolve_subquery(query, select, scope)?;
        let null_operand_conditions =
            vec![Expr::call("isnull", vec![operand.clone()])?, self.join_row_count(node, subquery)?];
        let is_unknown = Expr::call("or", vec![has_null, Expr::call("and", null_operand_conditions)?])?;
        Expr::call("or", vec![has_match, Expr::call("and", vec![is_unknown, Expr::literal(Value::Null)])?])
    }

    /// Plans a comparison other than `=` with ANY row of a subquery, which is true for some row if it is for the minimum or
    /// the maximum.
    fn plan_any_comparison(
        &mut self,
        node: &mut LogicalPlan,
        predicate: &Expr,
        select: &Select,
        scope: &Scope,
    ) -> Result<Expr> {
        let [operand, Expr { kind: ExprKind::Literal(Value::Text(operator)), .. }, query] = &predicate.children[..]
        else {
            unreachable!("the parser builds the call")
        };
        let operator = String::from_utf8_lossy(operator);
        let mut subquery = self.resolve_subquery(query, select, scope)?;
        let [value] = &subquery.clone_output_exprs()[..] else {
            return Err(usage!("the subquery of ANY or ALL must have one column").with_statement_offset(query.offset));
        };
        let compare_with = |value: Expr| Expr::call(&operator, vec![operand.clone(), value]);
        if subquery.is_single_row {
            *node = node.take().join(JoinType::Left, subquery.node, subquery.correlated_conditions);
            return compare_with(value.clone());
        }
        // The extremes must be those of the type in which the comparison is made.
        let operand_type = self.columns.infer_type(operand)?.filter(|ty| !ty.is_text());
        let value = match (self.columns.infer_type(value)?.is_none_or(Type::is_text), operand_type) {
            (true, Some(ty)) => value.clone().cast(if ty.is_number() { Type::Double } else { ty })?,
            _ => value.clone(),
        };
        let mut keys = Vec::new();
        self.group_by_correlation(&mut subquery.correlated_conditions, &subquery.node.output_columns(), &mut keys)?;
        let mut calls = Vec::new();
        for (name, arguments) in
            [("min", vec![value.clone()]), ("max", vec![value.clone()]), ("count", vec![value]), ("count", Vec::new())]
        {
            let call = Expr::call(name, arguments)?;
            calls.push(ComputedColumn { id: self.columns.add_column_for(&call)?, expr: call });
        }
        let [min, max, value_count, row_count] = [0, 1, 2, 3].map(|index| Expr::column_index(calls[index].id));
        *node = node.take().join(
            JoinType::Left,
            subquery.node.then(UnaryOperator::group_by(keys, calls)),
            subquery.correlated_conditions,
        );
        let has_null = Expr::call(
            "and",
            vec![Expr::call("<", vec![value_count, row_count.clone()])?, Expr::literal(Value::Null)],
        )?;
        let has_rows =
            Expr::call(">", vec![Expr::call("coalesce", vec![row_count, to_int_literal(0)])?, to_int_literal(0)])?;
        Expr::call("and", vec![has_rows, Expr::call("or", vec![compare_with(min)?, compare_with(max)?, has_null])?])
    }

    /// Joins the row count of `subquery` to `node`, and returns an expression that is true if the count is positive.
    fn join_row_count(&mut self, node: &mut LogicalPlan, mut subquery: Relation) -> Result<Expr> {
        let mut keys = Vec::new();
        let count = Expr::call("count", Vec::new())?;
        self.group_by_correlation(&mut subquery.correlated_conditions, &subquery.node.output_columns(), &mut keys)?;
        let id = self.columns.get_or_add_column(&count)?;
        let row_counts = subquery.node.then(UnaryOperator::group_by(keys, vec![ComputedColumn { id, expr: count }]));
        *node = node.take().join(JoinType::Left, row_counts, subquery.correlated_conditions);
        Expr::call(
            ">",
            vec![Expr::call("coalesce", vec![Expr::column_index(id), to_int_literal(0)])?, to_int_literal(0)],
        )
    }

    /// Aggregates a scalar subquery to at most one row for each outer row. If it had more, evaluating its value fails.
    fn enforce_single_row(&mut self, mut subquery: Relation) -> Result<Relation> {
        let [value] = &subquery.clone_output_exprs()[..] else {
            return Err(usage!("a scalar subquery must have one column"));
        };
        if subquery.is_single_row {
            return Ok(subquery);
        }
        let mut keys = Vec::new();
        self.group_by_correlation(&mut subquery.correlated_conditions, &subquery.node.output_columns(), &mut keys)?;
        let calls = [Expr::call("first", vec![value.clone()])?, Expr::call("count", Vec::new())?];
        let calls =
            calls.into_iter().map(|call| self.columns.build_computed_column(call)).collect::<Result<Vec<_>>>()?;
        let [first, count] = [0, 1].map(|index| Expr::column_index(calls[index].id));
        let has_at_most_one_row =
            Expr::call("<=", vec![Expr::call("coalesce", vec![count, to_int_literal(0)])?, to_int_literal(1)])?;
        let message = Expr::literal(Value::Text(b"a scalar subquery returned more than one row".into()));
        let assertion = Expr::call("isnull", vec![Expr::call("assert_true", vec![has_at_most_one_row, message])?])?;
        subquery.outputs[0].1 = Expr::call("if", vec![assertion, first, Expr::literal(Value::Null)])?;
        Ok(Relation { node: subquery.node.then(UnaryOperator::group_by(keys, calls)), ..subquery })
    }
}

impl Relation {
    fn with_condition(mut self, condition: Expr) -> Self {
        if references_only(&condition, &self.node.output_columns()) {
            self.node = self.node.then(UnaryOperator::Filter(vec![condition]));
        } else {
            self.correlated_conditions.push(condition);
        }
        self
    }

    /// Joins `node` with this subquery: `kind` is `Semi` for EXISTS and `Anti` for NOT EXISTS.
    fn join_as_exists(self, node: LogicalPlan, kind: JoinType) -> LogicalPlan {
        node.join(
            kind,
            if self.correlated_conditions.is_empty() { self.node.limit(1) } else { self.node },
            self.correlated_conditions,
        )
    }
}
