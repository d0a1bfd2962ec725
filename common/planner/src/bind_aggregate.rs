//! Binds GROUP BY. Expressions over aggregates, and HAVING, become a query over the aggregate operator's output.

use std::collections::HashMap;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeySpec};
use hpipe_core::row::{Dialect, Format, Projection, is_same_name};
use hpipe_core::usage;
use hpipe_execution::aggregate::{Aggregation, GroupKey, derive_column_name, is_aggregate};
use hpipe_execution::functions::validate_scalar_calls;
use hpipe_execution::select::{Query, add_option_context};
use hpipe_expr::{Binder, Expr, ExprKind, SelectItem};

use crate::computed_keys::{build_collation_keys, parse_key_expression};
use crate::physical::{PhysicalOperator, PhysicalPlan};
use crate::tree::Grouping;

/// Collects the aggregate operator's output columns: the group keys, followed by the aggregate calls.
struct AggregateColumns<'a> {
    binder: Binder<'a>,
    group_keys: Vec<GroupKey>,
    aggregate_calls: Vec<SelectItem>,
    /// The index of each of `aggregate_calls`.
    call_indices: HashMap<Expr, usize>,
}

impl AggregateColumns<'_> {
    fn resolve_columns(&self, expr: &Expr) -> Result<Expr> {
        expr.rewrite(&mut |subexpr| Ok(self.binder.resolve_column(subexpr)?.map(Expr::column_index)))
    }

    /// Adds the group key `spec`, and returns the select item that outputs it.
    fn add_key(&mut self, spec: &KeySpec) -> Result<SelectItem> {
        let schema = &self.binder.projection.format.schema;
        let name_index = &self.binder.name_index;
        let (item, key) = match parse_key_expression(spec, schema, name_index)? {
            Some(item) => {
                validate_scalar_calls(&item.expr)?;
                let expr = self.resolve_columns(&item.expr)?;
                let column = if let ExprKind::ColumnIndex(column) = expr.kind { column } else { usize::MAX - 1 };
                (SelectItem { expr, ..item }, spec.with_column_index(column).bind(schema, name_index)?)
            }
            None => {
                let key = spec.bind(schema, name_index)?;
                (SelectItem::new(Expr::column_index(key.column_index), None, schema.name(key.column_index)), key)
            }
        };
        let Some(collation) = spec.collation else {
            self.group_keys.push(GroupKey { key, item: item.clone() });
            return Ok(SelectItem { aliases: Vec::new(), ..item });
        };
        // Distinct values can be equal under a collation, so the output is the first value of each group.
        for expr in build_collation_keys(&item.expr, collation)? {
            self.group_keys.push(GroupKey {
                key,
                item: SelectItem::new(expr.cast(hpipe_core::value::Type::String)?, None, &*item.source_text),
            });
        }
        Ok(SelectItem::new(
            Expr::call("first", vec![item.expr.clone()])?,
            item.alias().or(Some(item.source_text.clone())),
            item.source_text,
        ))
    }

    /// Rewrites `expr` over the aggregate operator's output columns, and collects its aggregate calls. `expr` may refer
    /// to `named_outputs` by name.
    fn rewrite_over_aggregate(
        &mut self,
        expr: &Expr,
        source_text: &str,
        named_outputs: &[(String, Expr)],
    ) -> Result<Expr> {
        expr.rewrite(&mut |subexpr| {
            let find_named_output = |name: &str| {
                named_outputs
                    .iter()
                    .find(|(output_name, _)| is_same_name(output_name, name))
                    .map(|(_, expr)| expr.clone())
            };
            let matches_subexpr = |group_key: &GroupKey| match &subexpr.kind {
                ExprKind::Column(name) if group_key.item.alias().is_some_and(|alias| is_same_name(&alias, name)) => {
                    true
                }
                _ => self.resolve_columns(subexpr).is_ok_and(|subexpr| subexpr == group_key.item.expr),
            };
            Ok(Some(match &subexpr.kind {
                _ if let Some(index) = self.group_keys.iter().position(matches_subexpr) => Expr::column_index(index),
                ExprKind::Call(name) if is_aggregate(name) => {
                    subexpr.children.iter().try_for_each(validate_scalar_calls)?;
                    let index = *self.call_indices.entry(subexpr.clone()).or_insert(self.aggregate_calls.len());
                    if index == self.aggregate_calls.len() {
                        self.aggregate_calls.push(SelectItem::new(subexpr.clone(), None, source_text));
                    }
                    Expr::column_index(self.group_keys.len() + index)
                }
                // An unknown function is probably a misspelled aggregate, so it is reported before its arguments are.
                ExprKind::Call(name) if let Err(error) = validate_scalar_calls(&Expr::call(name, Vec::new())?) => {
                    return Err(error.with_statement_offset(subexpr.offset));
                }
                ExprKind::Window(_) => {
                    // The first child is the window function. Even if it is an aggregate such as `sum`, it is evaluated
                    // over the window, so only its arguments are rewritten.
                    let mut is_first_child = true;
                    subexpr.map_children(|child| {
                        if std::mem::take(&mut is_first_child) {
                            child.map_children(|argument| {
                                self.rewrite_over_aggregate(argument, source_text, named_outputs)
                            })
                        } else {
                            self.rewrite_over_aggregate(child, source_text, named_outputs)
                        }
                    })?
                }
                ExprKind::Column(name) if let Some(expr) = find_named_output(name) => expr,
                _ => match self.binder.resolve_column(subexpr)? {
                    Some(column) => {
                        let name = self.binder.projection.format.schema.name(column);
                        return Err(usage!("{name} is neither a key nor inside an aggregate, such as first({name})"));
                    }
                    None => return Ok(None),
                },
            }))
        })
    }
}

impl PhysicalPlan {
    /// Adds an aggregate operator over `self`. Its output rows use `dialect`, unless a select list or HAVING condition
    /// must still be applied to them.
    pub(super) fn bind_aggregate(mut self, grouping: Grouping, dialect: Dialect) -> Result<Self> {
        let Grouping { keys, computed_keys, grouping_sets, items, having } = grouping;
        let mut input_format = self.format.clone();
        input_format
            .schema
            .add_referenced_columns(keys.iter().map(|key| &*key.column).filter(|name| !name.contains('(')));
        let mut projection = Projection::new(&input_format);
        let mut columns = AggregateColumns {
            binder: Binder::new(&mut projection),
            group_keys: Vec::new(),
            aggregate_calls: Vec::new(),
            call_indices: HashMap::new(),
        };
        let mut key_items = keys.iter().map(|spec| columns.add_key(spec)).collect::<Result<Vec<_>>>()?;
        for item in computed_keys {
            validate_scalar_calls(&item.expr)?;
            let expr = columns.resolve_columns(&item.expr)?;
            let key = if let ExprKind::ColumnIndex(column) = expr.kind {
                Key::ascending(column, input_format.schema.column(column).ty)
            } else {
                Key::ascending(usize::MAX, None)
            };
            let item = SelectItem { expr, ..item };
            key_items.push(item.clone());
            columns.group_keys.push(GroupKey { key, item });
        }

        let key_count = key_items.len();
        let mut output_items = Vec::new();
        for (index, item) in key_items.into_iter().chain(items).enumerate() {
            let add_context = |error| add_option_context(&input_format, &format!("-a {}", item.source_text))(error);
            // A key column can occur twice with different types, so it is matched by index instead of by expression.
            let is_direct_key = index < key_count
                && columns.group_keys.len() == key_count
                && columns.group_keys[index].item.expr == item.expr;
            let expr = if is_direct_key {
                Expr::column_index(index)
            } else {
                columns.rewrite_over_aggregate(&item.expr, &item.source_text, &[]).map_err(add_context)?
            };
            output_items.push(SelectItem { expr, ..item });
        }
        let aliases = output_items.iter().filter_map(|item| Some((item.alias()?, item.expr.clone())));
        let default_names = columns.aggregate_calls.iter().enumerate().map(|(index, call)| {
            (derive_column_name(&call.expr, &columns.binder), Expr::column_index(columns.group_keys.len() + index))
        });
        let named_outputs: Vec<(String, Expr)> = aliases.chain(default_names).collect();
        let rewrite_condition = |item: SelectItem| {
            Ok(SelectItem {
                expr: columns.rewrite_over_aggregate(&item.expr, &item.source_text, &named_outputs)?,
                ..item
            })
        };
        let conditions = having
            .into_iter()
            .map(rewrite_condition)
            .collect::<Result<Vec<_>>>()
            .map_err(add_option_context(&input_format, "--having"))?;
        let AggregateColumns { group_keys, mut aggregate_calls, .. } = columns;
        let is_identity_projection = conditions.is_empty()
            && output_items
                .iter()
                .map(|item| &item.expr)
                .cloned()
                .eq((0..group_keys.len() + aggregate_calls.len()).map(Expr::column_index));
        if is_identity_projection {
            for (call, output) in aggregate_calls.iter_mut().zip(&output_items[group_keys.len()..]) {
                call.aliases.clone_from(&output.aliases);
            }
        }
        if group_keys.is_empty() && aggregate_calls.is_empty() {
            aggregate_calls.push(SelectItem::new(Expr::call("count", Vec::new())?, None, "count(*)"));
        }

        let condition = self.take_scan_condition()?;
        let aggregation = Arc::new(Aggregation::bind(
            &group_keys,
            &aggregate_calls,
            condition.as_ref(),
            grouping_sets,
            &input_format,
        )?);
        let mut is_input_sorted = false;
        if let PhysicalOperator::Scan(scan) = &mut self.operator
            && scan.select.query.select_lists.is_empty()
        {
            is_input_sorted =
                scan.input.catalog.get_stamped_manifest().is_some_and(|table| aggregation.can_skip_sort(table));
            scan.merge_keys = is_input_sorted.then(|| aggregation.keys.clone());
            // A conversion may change the order of values, so the reader checks that there is none.
            Arc::make_mut(&mut scan.input.layout).needs_only_extremes =
                scan.select.is_identity() && aggregation.needs_only_extremes();
        }
        let dialect = if is_identity_projection { dialect } else { input_format.dialect_for_computed_rows() };
        let format = Format { schema: aggregation.schema.clone(), dialect, ..input_format };
        let plan = Self {
            format,
            ..self.add_parent(|input| PhysicalOperator::Aggregate { input, aggregation, is_input_sorted })
        };
        if is_identity_projection {
            Ok(plan)
        } else {
            plan.bind_select(Query { conditions, ..Query::from_items(output_items) })
        }
    }

    /// If `self` is a scan that only filters, moves its condition out, so that the aggregate operator can evaluate it
    /// without copying the matching rows.
    fn take_scan_condition(&mut self) -> Result<Option<Expr>> {
        let PhysicalOperator::Scan(scan) = &mut self.operator else { return Ok(None) };
        let query = scan.select.query.clone();
        if !query.select_lists.is_empty() || query.sample.is_some() || query.needs_row_ordinals() {
            return Ok(None);
        }
        scan.set_query(&Query::default())?;
        scan.delegated_conditions.clone_from(&query.conditions);
        query.combine_conditions()
    }
}
