//! Resolves GROUP BY, HAVING and DISTINCT. Later expressions are rewritten to reference the grouping keys and
//! aggregates.

use std::collections::{BTreeSet, HashMap};

use hpipe_core::error::Result;
use hpipe_core::row::is_same_name;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_execution::aggregate::is_aggregate;
use hpipe_execution::functions::validate_scalar_calls;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind, Generator, find_or_insert};

use super::scope::{GROUPING_ID, Scope, find_output};
use super::select::split_conjuncts;
use super::{Relation, Resolver};
use crate::grammar::Select;
use hpipe_planner::logical::{
    ColumnId, ComputedColumn, LogicalPlan, UnaryOperator, extract_equi_join_operands, references_only,
};

#[derive(Default)]
struct Aggregation {
    input: BTreeSet<ColumnId>,
    keys: Vec<ComputedColumn>,
    calls: Vec<ComputedColumn>,
    /// The column of each of `calls`.
    call_ids: HashMap<Expr, ColumnId>,
    /// With grouping sets: the column that holds a row's set index, and for each set a mask of the keys that it
    /// includes.
    sets: Option<(ColumnId, Vec<Vec<bool>>)>,
    /// Whether a later outer join yields NULL for an empty group. That NULL must become the aggregate's result for no
    /// rows, such as 0 for `count`.
    has_null_for_empty_group: bool,
}

pub(super) fn to_int_literal(value: usize) -> Expr {
    Expr::literal(Value::Int(value as i64))
}

/// An aggregate with OVER does not count, but one in its arguments or keys does.
fn has_aggregate(expr: &Expr) -> bool {
    match expr.kind {
        ExprKind::Window(_) => expr.children[0].children.iter().chain(&expr.children[1..]).any(has_aggregate),
        _ => expr.call_name().is_some_and(is_aggregate) || expr.children.iter().any(has_aggregate),
    }
}

/// Appends `new_calls` to the `Aggregate` below the filters and joins of a HAVING clause.
fn add_aggregates(node: &mut LogicalPlan, new_calls: Vec<ComputedColumn>) {
    match node {
        LogicalPlan::Unary(_, UnaryOperator::Aggregate { calls, .. }) => calls.extend(new_calls),
        LogicalPlan::Unary(input, _) => add_aggregates(input, new_calls),
        LogicalPlan::Join(_, sides, _) => add_aggregates(&mut sides[0], new_calls),
        _ => unreachable!("a HAVING clause has an Aggregate below it"),
    }
}

impl Resolver<'_> {
    pub(super) fn apply_aggregation(
        &mut self,
        mut relation: Relation,
        exprs: &mut [Expr],
        select: &Select,
        scope: &Scope,
    ) -> Result<Relation> {
        let having = select
            .having
            .as_ref()
            .map(|having| self.resolve_expr_with_aliases(having, scope, &relation.outputs))
            .transpose()?;
        if select.group_by.is_empty()
            && select.grouping_sets.is_none()
            && !exprs.iter().chain(&having).any(has_aggregate)
        {
            return Ok(Relation {
                node: self.apply_filter(relation.node, split_conjuncts(having), select, scope)?,
                ..relation
            });
        }
        // In a valid query where Hive treats an integer key as a constant, the output at that position depends only on
        // other keys, so grouping by it gives the same groups.
        let resolve_key = |unresolved_key: &Expr| match unresolved_key.kind {
            ExprKind::Literal(Value::Int(position))
                if self.settings.has_position_aliases("hive.groupby.position.alias") =>
            {
                Ok(find_output(&relation.outputs, position)
                    .filter(|key| !has_aggregate(key))
                    .unwrap_or(unresolved_key.clone()))
            }
            _ => self.resolve_expr_with_aliases(unresolved_key, scope, &relation.outputs),
        };
        let mut keys = Vec::new();
        let mut add_keys = |exprs: &Vec<Expr>| {
            exprs.iter().map(|expr| Ok(find_or_insert(&mut keys, resolve_key(expr)?))).collect::<Result<Vec<_>>>()
        };
        add_keys(&select.group_by)?;
        let sets = select
            .grouping_sets
            .as_ref()
            .map(|sets| sets.iter().map(&mut add_keys).collect::<Result<Vec<_>>>())
            .transpose()?;

        let is_single_row = keys.is_empty() && sets.is_none();
        let mut aggregation = Aggregation {
            input: relation.node.output_columns(),
            has_null_for_empty_group: is_single_row && !relation.correlated_conditions.is_empty(),
            ..Aggregation::default()
        };
        if aggregation.has_null_for_empty_group && having.is_some() {
            return Err(usage!("a correlated subquery cannot have HAVING without GROUP BY"));
        }
        let mut computed = Vec::new();
        let mut grouping_sets = Vec::new();
        let mut empty_sets = None;
        if let Some(sets) = sets {
            // A key is NULL in the sets that exclude it, so it needs a column of its own.
            for expr in keys.iter().cloned().chain([to_int_literal(0)]) {
                computed.push(ComputedColumn { id: self.columns.add_column_for(&expr)?, expr });
            }
            grouping_sets =
                sets.iter().map(|set| (0..keys.len()).map(|key_index| set.contains(&key_index)).collect()).collect();
            let empty_set_indices: Vec<usize> = (0..sets.len()).filter(|&set| sets[set].is_empty()).collect();
            let mut set_id = computed[keys.len()].id;
            if !empty_set_indices.is_empty() && relation.correlated_conditions.is_empty() {
                let merged_id = self.columns.add(hpipe_core::row::Column::named("set", Some(Type::Int)))?;
                aggregation.has_null_for_empty_group = true;
                empty_sets = Some((empty_set_indices, std::mem::replace(&mut set_id, merged_id), merged_id));
            }
            aggregation.sets = Some((set_id, grouping_sets.clone()));
        } else {
            for key in &keys {
                computed.push(self.columns.build_computed_column(key.clone())?);
            }
        }
        aggregation.keys =
            computed.iter().zip(keys).map(|(column, expr)| ComputedColumn { id: column.id, expr }).collect();
        self.group_by_correlation(&mut relation.correlated_conditions, &aggregation.input, &mut computed)?;

        for expr in exprs {
            *expr = self.rewrite_over_aggregation(expr, &mut aggregation)?;
        }
        let having = having.map(|having| self.rewrite_over_aggregation(&having, &mut aggregation)).transpose()?;
        let mut node =
            relation.node.then(UnaryOperator::Aggregate { keys: computed, calls: aggregation.calls, grouping_sets });
        if let Some((empty_set_indices, set_id, merged_id)) = empty_sets {
            node = self.add_empty_sets(node, &empty_set_indices, set_id, merged_id)?;
        }
        let is_single_row = is_single_row && having.is_none();
        let saved_aggregates = self.outer_aggregates.replace(Vec::new());
        let mut node = self.apply_filter(node, split_conjuncts(having), select, scope)?;
        add_aggregates(&mut node, std::mem::replace(&mut self.outer_aggregates, saved_aggregates).unwrap_or_default());
        Ok(Relation { node, is_single_row, ..relation })
    }

    /// Decorrelates an aggregate subquery: adds the inner operand of each correlated equality in `conditions` to
    /// `keys`, and rewrites the equality to reference that key.
    pub(super) fn group_by_correlation(
        &mut self,
        conditions: &mut [Expr],
        input: &BTreeSet<ColumnId>,
        keys: &mut Vec<ComputedColumn>,
    ) -> Result<()> {
        for condition in
            conditions.iter_mut().filter(|condition| condition.column_indices().any(|id| input.contains(&id)))
        {
            let non_equality_error = || {
                usage!(
                    "a correlated aggregate subquery supports only equality predicates; found {}",
                    self.columns.format_expr(condition)
                )
                .with_statement_offset(condition.offset)
            };
            let [inner, outer] =
                extract_equi_join_operands(condition, input).ok_or_else(non_equality_error)?.map(Expr::clone);
            // Inner values that equal the same outer value must be in one group, as the strings `1` and `01` are when
            // compared with an int.
            let [inner_type, outer_type] = [&inner, &outer].map(|side| self.columns.infer_type(side));
            let conversion = self
                .columns
                .find_equality_conversion(inner_type?.unwrap_or(Type::String), outer_type?.unwrap_or(Type::String));
            let inner = self.columns.coerce(inner, conversion)?;
            let id = self.columns.get_or_add_column(&inner)?;
            find_or_insert(keys, ComputedColumn { id, expr: inner });
            *condition = Expr::new(condition.kind.clone(), vec![Expr::column_index(id), outer])?;
        }
        Ok(())
    }

    /// Keeps one row for each value of `keys`, and rewrites `exprs` over them.
    pub(super) fn apply_distinct(&mut self, relation: Relation, keys: &[Expr], exprs: &mut [Expr]) -> Result<Relation> {
        if relation.is_single_row {
            return Ok(relation);
        }
        let mut aggregation = Aggregation { input: relation.node.output_columns(), ..Aggregation::default() };
        let mut unique_keys = Vec::new();
        let correlated_columns = relation
            .correlated_conditions
            .iter()
            .flat_map(Expr::column_indices)
            .map(Expr::column_index)
            .filter(|column| references_only(column, &aggregation.input));
        for key in keys.iter().cloned().chain(correlated_columns) {
            find_or_insert(&mut unique_keys, key);
        }
        aggregation.keys =
            unique_keys.into_iter().map(|key| self.columns.build_computed_column(key)).collect::<Result<_>>()?;
        for expr in exprs {
            *expr = self.rewrite_over_aggregation(expr, &mut aggregation)?;
        }
        let node: LogicalPlan = relation.node.then(UnaryOperator::group_by(aggregation.keys, Vec::new()));
        Ok(Relation { node, ..relation })
    }

    /// The result of the aggregate `name` over no rows, unless that is NULL. `id` is its column.
    fn find_empty_result(&self, name: &str, id: ColumnId) -> Result<Option<Expr>> {
        Ok(match self.columns.infer_type(&Expr::column_index(id))? {
            Some(ty) if name.starts_with("collect_") => Some(Expr::literal(Value::Text(b"[]".into())).cast(ty)?),
            _ => name.contains("count").then(|| to_int_literal(0)),
        })
    }

    /// An empty grouping set has one group even if there are no rows. This joins each such set to the groups, and
    /// computes the column `merged_id` as the set of every row. `set_id` is the set's column in `node`.
    fn add_empty_sets(
        &mut self,
        node: LogicalPlan,
        empty_sets: &[usize],
        set_id: ColumnId,
        merged_id: ColumnId,
    ) -> Result<LogicalPlan> {
        let sets = Expr::call("array", empty_sets.iter().copied().map(to_int_literal).collect())?;
        let (empty_set_rows, ids) =
            self.apply_generator(LogicalPlan::OneRow, Expr::call("explode", vec![sets])?, &[])?;
        let set_columns = vec![Expr::column_index(set_id), Expr::column_index(ids[0])];
        let joined = node.join(JoinType::Full, empty_set_rows, vec![Expr::call("=", set_columns.clone())?]);
        Ok(joined.then(UnaryOperator::Compute(vec![ComputedColumn {
            id: merged_id,
            expr: Expr::call("coalesce", set_columns)?,
        }])))
    }

    fn rewrite_over_aggregation(&mut self, expr: &Expr, aggregation: &mut Aggregation) -> Result<Expr> {
        expr.rewrite(&mut |subexpr| {
            let is_constant = subexpr.column_indices().next().is_none() && subexpr.call_name() != Some("rand");
            Ok(Some(match &subexpr.kind {
                // A constant argument is not replaced by an equal key, since a function may require a literal.
                _ if let Some(key) = aggregation.keys.iter().find(|key| {
                    key.expr == *subexpr && (!is_constant || aggregation.sets.is_some() && subexpr == expr)
                }) =>
                {
                    Expr::column_index(key.id)
                }
                ExprKind::Call(name) if is_aggregate(name) => {
                    let id = match aggregation.call_ids.get(subexpr) {
                        Some(&id) => id,
                        None => {
                            let id = self.columns.add_column_for(subexpr)?;
                            aggregation.call_ids.insert(subexpr.clone(), id);
                            aggregation.calls.push(ComputedColumn { id, expr: subexpr.clone() });
                            id
                        }
                    };
                    match self.find_empty_result(name, id)? {
                        Some(empty_result) if aggregation.has_null_for_empty_group => {
                            Expr::call("coalesce", vec![Expr::column_index(id), empty_result])?
                        }
                        _ => Expr::column_index(id),
                    }
                }
                ExprKind::Column(name) if is_same_name(name, GROUPING_ID) => {
                    aggregation.build_grouping_bitmask(aggregation.keys.iter().map(|key| &key.expr))?
                }
                ExprKind::Call(name) if name == "grouping" => {
                    aggregation.build_grouping_bitmask(subexpr.children.iter())?
                }
                // An unknown function is probably a misspelled aggregate, so it is reported instead of its arguments.
                ExprKind::Call(name) if let Err(name_error) = validate_scalar_calls(&Expr::call(name, Vec::new())?) => {
                    let is_misspelled = !Generator::is_generator_name(name) && name != "exists";
                    subexpr.map_children(|child| self.rewrite_over_aggregation(child, aggregation)).map_err(
                        |error| {
                            if is_misspelled { name_error.with_statement_offset(subexpr.offset) } else { error }
                        },
                    )?
                }
                ExprKind::Window(_) => {
                    let mut is_call = true;
                    subexpr.map_children(|child| {
                        if std::mem::take(&mut is_call) {
                            child.map_children(|argument| self.rewrite_over_aggregation(argument, aggregation))
                        } else {
                            self.rewrite_over_aggregation(child, aggregation)
                        }
                    })?
                }
                ExprKind::ColumnIndex(id) if aggregation.input.contains(id) => {
                    return Err(usage!(
                        "{} is neither a grouping key nor inside an aggregate",
                        self.columns.get_name(*id)
                    ));
                }
                _ => return Ok(None),
            }))
        })
    }
}

impl Aggregation {
    /// The value of `grouping(keys)` as in Hive 2.3 and later: one bit for each key, with the first key most
    /// significant. A bit is set if the row's grouping set excludes that key.
    fn build_grouping_bitmask<'a>(&self, keys: impl Iterator<Item = &'a Expr>) -> Result<Expr> {
        let find_key_index = |key: &Expr| {
            self.keys
                .iter()
                .position(|candidate| candidate.expr == *key)
                .ok_or_else(|| usage!("each argument of grouping() must be a grouping key"))
        };
        let key_indices = keys.map(find_key_index).collect::<Result<Vec<_>>>()?;
        let Some((set_id, key_masks)) = &self.sets else { return Ok(to_int_literal(0)) };
        let compute_bitmask = |key_mask: &Vec<bool>| {
            to_int_literal(key_indices.iter().fold(0, |bits, &index| bits << 1 | usize::from(!key_mask[index])))
        };
        Expr::call(
            "index",
            vec![Expr::call("array", key_masks.iter().map(compute_bitmask).collect())?, Expr::column_index(*set_id)],
        )
    }
}
