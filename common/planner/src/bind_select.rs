//! Binds a query. A query with window functions becomes three layers: an input projection of the values that the
//! windows and the result need, one window operator for each distinct `WindowOrder`, and the final select list.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeySpec, bind_keys};
use hpipe_core::row::Projection;
use hpipe_core::usage;
use hpipe_core::value::Value;
use hpipe_execution::select::{Query, add_option_context};
use hpipe_execution::window::Windows;
use hpipe_expr::{Binder, Expr, ExprKind, SelectItem, SortDirection, WindowFrame, find_or_insert};

use crate::physical::{PhysicalOperator, PhysicalPlan};

/// A window's partition and order keys, as columns of the input projection. Calls with equal keys share an operator.
#[derive(PartialEq, Clone)]
struct WindowOrder {
    partition_keys: Vec<usize>,
    order_keys: Vec<(usize, SortDirection)>,
}

#[derive(PartialEq)]
struct WindowExpr {
    order: WindowOrder,
    function: Expr,
    frame: Option<WindowFrame>,
}

/// Collects the window calls of a select list, and the input values that the list needs.
#[derive(Default)]
struct WindowCollector {
    /// The expressions of the input projection.
    input_exprs: Vec<Expr>,
    /// The distinct window orders, sorted by their last use in the select list.
    orders: Vec<WindowOrder>,
    calls: Vec<WindowExpr>,
    /// For each of `calls`, the source text of the select item that contains it.
    source_texts: Vec<String>,
}

impl WindowCollector {
    fn add_input(&mut self, expr: &Expr) -> usize {
        find_or_insert(&mut self.input_exprs, expr.clone())
    }

    /// Rewrites `item` over the output of the last window operator, and collects its inputs and window calls.
    /// `result_columns` has each call's output column. It is empty in the first pass, because those column indices are
    /// known only after all items are collected.
    fn rewrite_item(&mut self, item: &Expr, source_text: &str, result_columns: &[usize]) -> Result<Expr> {
        item.rewrite(&mut |subexpr| {
            let ExprKind::Window(window) = &subexpr.kind else {
                return Ok(matches!(subexpr.kind, ExprKind::ColumnIndex(_))
                    .then(|| Expr::column_index(self.add_input(subexpr))));
            };
            if let Some(name) = &window.base {
                return Err(usage!("window {name} is not defined"));
            }
            let (partition_keys, order_keys) =
                subexpr.children[1..].split_at(subexpr.children.len() - 1 - window.order.len());
            let partition_keys = partition_keys.iter().map(|key| self.add_input(key)).collect();
            let order = WindowOrder {
                partition_keys,
                order_keys: order_keys
                    .iter()
                    .map(|key| self.add_input(key))
                    .zip(window.order.iter().copied())
                    .collect(),
            };
            let is_non_constant = |argument: &Expr| {
                argument.walk().any(|subexpr| {
                    matches!(subexpr.kind, ExprKind::ColumnIndex(_) | ExprKind::Window(_))
                        || subexpr.call_name() == Some("rand")
                })
            };
            let function = subexpr.children[0].map_children(|argument| {
                Ok(if is_non_constant(argument) {
                    Expr::column_index(self.add_input(argument))
                } else {
                    argument.clone()
                })
            })?;
            self.orders.retain(|previous| *previous != order);
            self.orders.push(order.clone());
            let call_index = find_or_insert(&mut self.calls, WindowExpr { order, function, frame: window.frame });
            self.source_texts.resize(self.calls.len(), source_text.into());
            Ok(Some(Expr::column_index(result_columns.get(call_index).copied().unwrap_or(0))))
        })
    }
}

impl PhysicalPlan {
    pub(super) fn bind_select(mut self, query: Query) -> Result<Self> {
        if query.has_windows() {
            return self.bind_windowed_select(query);
        }
        if let PhysicalOperator::Scan(scan) = &mut self.operator
            && scan.select.query.can_merge(&query)
        {
            let mut merged_query = scan.select.query.clone();
            merged_query.merge(query);
            scan.set_query(&merged_query)?;
            return Ok(Self { format: scan.select.format.clone(), ..self });
        }
        if !query.needs_row_ordinals() {
            for condition in &query.conditions {
                self.push_down_rank_limit(&condition.expr);
            }
        }
        let select = Arc::new(query.bind(&self.format, None)?);
        Ok(Self { format: select.format.clone(), ..self.add_parent(|input| PhysicalOperator::Select(input, select)) })
    }

    /// Pushes an upper bound on a rank, such as `n <= 3`, from `condition` into the window operator, which can then run
    /// as a top-N.
    fn push_down_rank_limit(&mut self, condition: &Expr) {
        let (column, max_rank) = match (condition.call_name(), &condition.children[..]) {
            (Some("<=" | "<" | "="), [column, max_rank]) | (Some(">=" | ">"), [max_rank, column]) => (column, max_rank),
            (Some("and"), conjuncts) => {
                for conjunct in conjuncts {
                    self.push_down_rank_limit(conjunct);
                }
                return;
            }
            _ => return,
        };
        if let (&ExprKind::ColumnIndex(column), &ExprKind::Literal(Value::Int(max_rank @ 0..))) =
            (&column.kind, &max_rank.kind)
            && let PhysicalOperator::Select(input, select) = &mut self.operator
            && select.find_source_column(column).is_some_and(|source| source + 1 == input.format.schema.columns.len())
            && let PhysicalOperator::Window { windows, .. } = &mut input.operator
            && let Some(windows) = Arc::get_mut(windows)
        {
            windows.max_rank = Some(windows.max_rank.unwrap_or(u64::MAX).min(max_rank as u64));
        }
    }

    fn bind_windowed_select(mut self, query: Query) -> Result<Self> {
        self.format.schema.add_referenced_columns(query.items().flat_map(|item| item.expr.column_names()));
        let input_format = self.format.clone();
        let mut collector = WindowCollector::default();
        let add_context = add_option_context(&input_format, "--select");
        let mut projection = Projection::new(&input_format);
        let binder = Binder::new(&mut projection);
        let (mut items, has_fixed_column_count) = query.expand_items(&binder, true).map_err(&add_context)?;
        items.retain(|item| item.expr.kind != ExprKind::Star);
        for item in &mut items {
            item.expr = item
                .expr
                .rewrite(&mut |subexpr| Ok(binder.resolve_column(subexpr)?.map(Expr::column_index)))
                .map_err(&add_context)?;
            collector.rewrite_item(&item.expr, &item.source_text, &[]).map_err(&add_context)?;
        }
        // A row needs at least one column, so project a constant if no input is used, as in `count(*) over ()`.
        if collector.input_exprs.is_empty() {
            collector.input_exprs.push(Expr::literal(Value::Boolean(true)));
        }
        let mut call_indices = Vec::from_iter(0..collector.calls.len());
        call_indices
            .sort_by_key(|&index| collector.orders.iter().position(|order| *order == collector.calls[index].order));
        let mut result_columns = vec![0; call_indices.len()];
        for (&index, column) in call_indices.iter().zip(collector.input_exprs.len()..) {
            result_columns[index] = column;
        }

        let mut current_order =
            self.merge_if_sorted(&collector.orders[0], &collector.input_exprs)?.then(|| collector.orders[0].clone());
        let describe_expr = |expr: &Expr| {
            if let ExprKind::ColumnIndex(column) = expr.kind {
                input_format.schema.name(column)
            } else {
                "a window's key or argument".into()
            }
        };
        let input_items =
            collector.input_exprs.iter().map(|expr| SelectItem::new(expr.clone(), None, describe_expr(expr))).collect();
        let mut plan = self.bind_select(Query {
            conditions: query.conditions,
            sample: query.sample,
            has_fixed_column_count,
            ..Query::from_items(input_items)
        })?;
        for order in &collector.orders {
            let operator_call_indices = call_indices.iter().filter(|&&index| collector.calls[index].order == *order);
            let calls: Vec<_> = operator_call_indices
                .map(|&index| {
                    (
                        collector.calls[index].function.clone(),
                        collector.calls[index].frame,
                        collector.source_texts[index].clone(),
                    )
                })
                .collect();
            let [partition_keys, order_keys] = order.bind(Some, &plan)?.unwrap_or_default();
            let windows =
                Arc::new(Windows::bind(partition_keys, order_keys, &calls, &plan.format).map_err(&add_context)?);
            let has_no_keys = order.partition_keys.is_empty() && order.order_keys.is_empty();
            let is_input_sorted = has_no_keys || current_order.as_ref().is_some_and(|previous| previous == order);
            if !has_no_keys {
                current_order = Some(order.clone());
            }
            plan = Self {
                format: windows.format.clone(),
                ..plan.add_parent(|input| PhysicalOperator::Window { input, windows, is_input_sorted })
            };
        }
        for item in &mut items {
            item.expr = collector.rewrite_item(&item.expr, &item.source_text, &result_columns)?;
        }
        let is_window_result = |item: &SelectItem| matches!(item.expr.kind, ExprKind::ColumnIndex(column) if column >= collector.input_exprs.len());
        for (index, item) in
            items.iter_mut().enumerate().filter(|(_, item)| item.aliases.is_empty() && is_window_result(item))
        {
            item.aliases.push(format!("_c{index}"));
        }
        plan.bind_select(Query::from_items(items))
    }

    /// If `self` scans a table whose files are each sorted by `order`, makes the scan merge them and returns true.
    fn merge_if_sorted(&mut self, order: &WindowOrder, input_exprs: &[Expr]) -> Result<bool> {
        let map_column = |index: usize| {
            if let ExprKind::ColumnIndex(column) = input_exprs[index].kind { Some(column) } else { None }
        };
        let keys: Vec<Key> = order.bind(map_column, self)?.unwrap_or_default().concat();
        let PhysicalOperator::Scan(scan) = &mut self.operator else { return Ok(false) };
        let is_sorted = scan.select.query.select_lists.is_empty()
            && scan.input.catalog.get_stamped_manifest().is_some_and(|table| table.is_grouped_by(&keys));
        scan.merge_keys = is_sorted.then_some(keys);
        Ok(is_sorted)
    }
}

impl WindowOrder {
    /// Binds the partition keys and the order keys. `map_column` maps a column of the input projection to one of
    /// `plan`; the result is `None` if it fails for any key.
    fn bind(&self, map_column: impl Fn(usize) -> Option<usize>, plan: &PhysicalPlan) -> Result<Option<[Vec<Key>; 2]>> {
        let to_key_spec = |(index, direction): (usize, SortDirection)| {
            Some(KeySpec::from_column_index(map_column(index)?, direction.descending, direction.nulls_first))
        };
        let partition_keys: Option<Vec<_>> =
            self.partition_keys.iter().map(|&index| to_key_spec((index, SortDirection::default()))).collect();
        let order_keys: Option<Vec<_>> = self.order_keys.iter().copied().map(to_key_spec).collect();
        let (Some(partition_keys), Some(order_keys)) = (partition_keys, order_keys) else { return Ok(None) };
        Ok(Some([bind_keys(&partition_keys, &plan.format.schema)?, plan.bind_sort_keys(&order_keys)?]))
    }
}
