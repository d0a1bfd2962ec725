//! Lowers a `LogicalPlan` to a `Plan`, with column pruning: each operator outputs only the columns that its consumers
//! need.

mod joins;

use hpipe_core::runtime::tuning::get_tuning;
use std::cell::RefCell;
use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_core::key::KeySpec;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::value::{Type, Value};

use hpipe_execution::select::Query;
use hpipe_execution::shuffle::ShuffleSpec;
use hpipe_expr::{Expr, ExprKind, SelectItem, SortDirection, find_or_insert};

use crate::logical::{
    ColumnId, ColumnRegistry, ComputedColumn, LogicalPlan, SharedSubquery, UnaryOperator, collect_column_ids,
    is_row_deterministic, substitute_columns, try_inline_columns,
};
use crate::optimizer::{Optimizer, WindowRewriter};
use crate::tree::{Grouping, Plan, Scan, SplitStrategy, UnaryPlan};

/// The column ids of a plan's output, in order.
type Layout = Vec<ColumnId>;

/// In a `Layout`, the id of a column that no later operator can reference, such as a computed key.
const ANONYMOUS_COLUMN: ColumnId = ColumnId::MAX;

fn derive_layout(exprs: &[Expr]) -> Layout {
    exprs.iter().map(|expr| if let ExprKind::ColumnIndex(id) = expr.kind { id } else { ANONYMOUS_COLUMN }).collect()
}

fn to_column_references(ids: impl IntoIterator<Item = ColumnId>) -> Vec<Expr> {
    ids.into_iter().map(Expr::column_index).collect()
}

/// Substitutes the `Compute` operators at the top of `node` into `exprs`, which saves a pass over the rows. Returns the
/// rest of `node`.
fn inline_projections(mut node: LogicalPlan, exprs: &mut [Expr]) -> Result<LogicalPlan> {
    while let LogicalPlan::Unary(_, UnaryOperator::Compute(computed)) = &node {
        let inlined_exprs = try_inline_columns(exprs, computed);
        let Some(inlined_exprs) =
            inlined_exprs.filter(|_| computed.iter().all(|column| is_row_deterministic(&column.expr)))
        else {
            break;
        };
        exprs.clone_from_slice(&inlined_exprs);
        let LogicalPlan::Unary(input, _) = node else { unreachable!() };
        node = *input;
    }
    Ok(node)
}

impl ColumnRegistry {
    /// Optimizes and lowers `node` to a plan with the named columns `outputs`. If `is_text_output` is false, values may
    /// keep their input text, such as `007`, instead of being canonicalized.
    pub fn build_plan(
        &mut self,
        mut node: LogicalPlan,
        outputs: Vec<(String, Expr)>,
        scheme: Option<HashScheme>,
        is_text_output: bool,
    ) -> Result<Plan> {
        let (names, mut exprs): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
        WindowRewriter::rewrite(self, &mut node, &exprs)?;
        let node = Optimizer { columns: self }.optimize(node, &exprs)?;
        let node = self.inline_output_projections(node, &mut exprs)?;
        let lowering = Lowering { columns: self, scheme, canonical_columns: RefCell::default() };
        let required = collect_column_ids(&exprs);
        let mut skips_canonicalization = !is_text_output;
        let (plan, layout) = match node {
            // A sort copies its input rows anyway, so canonicalize them in that pass.
            LogicalPlan::Unary(input, UnaryOperator::Sort { order, distribute, reducers })
                if is_text_output && input.find_table_scan().is_some() =>
            {
                skips_canonicalization = true;
                lowering.lower_sort(
                    *input,
                    SortOptions { order, distribute, reducers, limit: None, canonicalizes: true },
                    &required,
                )?
            }
            node => lowering.lower(node, &required)?,
        };
        let build_output_item = |(expr, name): (&Expr, String)| {
            let is_canonical =
                matches!(expr.kind, ExprKind::ColumnIndex(id) if lowering.canonical_columns.borrow().contains(&id));
            // An operator may have formatted a decimal with a scale other than its type's.
            let is_unchanged =
                skips_canonicalization || (is_canonical && !matches!(self.infer_type(expr)?, Some(Type::Decimal(_))));
            let output = if is_unchanged { expr.clone() } else { self.canonicalize_text(expr)? };
            Ok(SelectItem {
                aliases: vec![name],
                source_text: self.format_expr(expr),
                ..self.build_item(&output, &layout)?
            })
        };
        Ok(plan.then(UnaryPlan::Select(Query::from_items(
            exprs.iter().zip(names).map(build_output_item).collect::<Result<_>>()?,
        ))))
    }

    /// Extends `inline_projections` to window functions, if `exprs` are all column references. Decimal results are
    /// excluded, since a window does not format them with their type's scale.
    fn inline_output_projections(&self, node: LogicalPlan, exprs: &mut [Expr]) -> Result<LogicalPlan> {
        let is_inlinable = |ComputedColumn { id, expr }: &ComputedColumn| {
            expr.walk().all(|subexpr| subexpr.call_name() != Some("rand"))
                && self.infer_type(&Expr::column_index(*id)).is_ok_and(|ty| !matches!(ty, Some(Type::Decimal(_))))
        };
        match inline_projections(node, exprs)? {
            LogicalPlan::Unary(input, UnaryOperator::Compute(computed))
                if computed.iter().all(is_inlinable)
                    && exprs.iter().all(|expr| matches!(expr.kind, ExprKind::ColumnIndex(_))) =>
            {
                for expr in exprs.iter_mut() {
                    *expr = substitute_columns(expr, &computed)?;
                }
                inline_projections(*input, exprs)
            }
            node => Ok(node),
        }
    }
}

struct SortOptions {
    order: Vec<(Expr, SortDirection)>,
    distribute: Vec<Expr>,
    reducers: Option<u32>,
    limit: Option<u64>,
    /// Whether the input columns are converted to their canonical text before the sort.
    canonicalizes: bool,
}

struct Lowering<'a> {
    columns: &'a ColumnRegistry,
    scheme: Option<HashScheme>,
    /// The columns whose text is canonical already, because an aggregate has formatted them.
    canonical_columns: RefCell<BTreeSet<ColumnId>>,
}

impl Lowering<'_> {
    fn is_one_integer_column(&self, columns: &BTreeSet<ColumnId>) -> Result<bool> {
        let Some(&id) = columns.first().filter(|_| columns.len() == 1) else { return Ok(false) };
        Ok(self.columns.infer_type(&Expr::column_index(id))?.is_some_and(Type::is_int))
    }

    /// If all `calls` are DISTINCT over one integer column, groups `input` by that column and removes their DISTINCT. A
    /// group key can use a direct index, which a DISTINCT argument cannot.
    fn convert_distinct_calls(&self, input: LogicalPlan, calls: &mut [ComputedColumn]) -> Result<LogicalPlan> {
        let get_plain_name = |call: &Expr| match &call.children[..] {
            [Expr { kind: ExprKind::ColumnIndex(_), .. }] => call
                .call_name()?
                .strip_suffix(" distinct")
                .filter(|name| ["count", "sum", "avg"].contains(name))
                .map(String::from),
            _ => None,
        };
        let columns = collect_column_ids(calls.iter().map(|call| &call.expr));
        match calls.iter().map(|call| get_plain_name(&call.expr)).collect::<Option<Vec<_>>>() {
            Some(names) if get_tuning().uses_optimizer && self.is_one_integer_column(&columns)? => {
                calls.iter_mut().zip(names).for_each(|(call, name)| call.expr.kind = ExprKind::Call(name));
                Ok(input.group_by_columns(&columns))
            }
            _ => Ok(input),
        }
    }

    fn build_items(&self, exprs: &[Expr], layout: &Layout) -> Result<Vec<SelectItem>> {
        exprs.iter().map(|expr| self.columns.build_item(expr, layout)).collect()
    }

    /// Lowers `node` to a plan whose output columns are exactly `exprs`.
    fn lower_projection(&self, node: LogicalPlan, mut exprs: Vec<Expr>) -> Result<Plan> {
        if exprs.is_empty() {
            exprs.push(Expr::literal(Value::Int(1)));
        }
        let node = inline_projections(node, &mut exprs)?;
        let (plan, layout) = self.lower(node, &collect_column_ids(&exprs))?;
        let has_same_layout = layout == derive_layout(&exprs) && !layout.contains(&ANONYMOUS_COLUMN);
        // A scan or a script always needs a projection, which converts its rows to the dialect that can represent any
        // value.
        if has_same_layout && matches!(plan, Plan::Unary(UnaryPlan::Aggregate(_), _) | Plan::Join(..) | Plan::Union(_))
        {
            return Ok(plan);
        }
        Ok(plan.then(UnaryPlan::Select(Query::from_items(self.build_items(&exprs, &layout)?))))
    }

    /// Lowers `node` to a plan whose output includes the `required` columns, and returns it with its layout.
    fn lower(&self, node: LogicalPlan, required: &BTreeSet<ColumnId>) -> Result<(Plan, Layout)> {
        match node {
            LogicalPlan::OneRow => Ok((self.columns.plan_one_row(&[]), vec![ANONYMOUS_COLUMN])),
            LogicalPlan::Scan(table) => {
                table.check_listing_error()?;
                let mut scan = Scan::new(vec![table.location], table.options);
                scan.query.sample = table.sample;
                Ok((scan.into(), table.columns))
            }
            LogicalPlan::Union(columns, branches) => {
                let required_indices: Vec<usize> =
                    (0..columns.len()).filter(|&index| required.contains(&columns[index])).collect();
                let lower_branch = |(node, exprs): (LogicalPlan, Vec<Expr>)| {
                    self.lower_projection(node, required_indices.iter().map(|&index| exprs[index].clone()).collect())
                };
                let plans = branches.into_iter().map(lower_branch).collect::<Result<_>>()?;
                Ok((
                    Plan::Union(plans),
                    pad_empty_layout(required_indices.iter().map(|&index| columns[index]).collect()),
                ))
            }
            LogicalPlan::Join(kind, sides, conditions) => self.lower_join(kind, *sides, conditions, required),
            LogicalPlan::Unary(input, operator) => self.lower_unary(*input, operator, required),
        }
    }

    fn lower_unary(
        &self,
        input: LogicalPlan,
        operator: UnaryOperator,
        required: &BTreeSet<ColumnId>,
    ) -> Result<(Plan, Layout)> {
        match operator {
            UnaryOperator::Filter(conditions) => {
                let named_conditions = match &input {
                    LogicalPlan::Scan(table) => {
                        conditions.iter().map(|condition| table.resolve_condition(condition)).collect::<Result<_>>()?
                    }
                    _ => Vec::new(),
                };
                let (plan, layout) = self.lower(input, &(required | &collect_column_ids(&conditions)))?;
                let mut items = self.build_items(&conditions, &layout)?;
                for (item, named_condition) in items.iter_mut().zip(named_conditions) {
                    item.expr = named_condition;
                }
                Ok((plan.then(UnaryPlan::Select(Query::from_conditions(items))), layout))
            }
            UnaryOperator::Compute(computed) if computed.iter().all(|column| !required.contains(&column.id)) => {
                self.lower(input, required)
            }
            UnaryOperator::Compute(computed) => {
                let exprs = to_column_references(required.clone())
                    .iter()
                    .map(|column| substitute_columns(column, &computed))
                    .collect::<Result<_>>()?;
                Ok((self.lower_projection(input, exprs)?, required.iter().copied().collect()))
            }
            UnaryOperator::Generate(generated_ids, call) => {
                let pass_through_ids: Layout =
                    required.iter().copied().filter(|id| !generated_ids.contains(id)).collect();
                Ok((
                    self.lower_projection(
                        input,
                        [to_column_references(pass_through_ids.clone()), vec![call]].concat(),
                    )?,
                    [pass_through_ids, generated_ids].concat(),
                ))
            }
            UnaryOperator::Shared(SharedSubquery { number, outputs, .. }) => {
                let (ids, exprs): (Layout, Vec<Expr>) =
                    outputs.into_iter().map(|column| (column.id, column.expr)).unzip();
                Ok((self.lower_projection(input, exprs)?.then(UnaryPlan::Shared(number)), pad_empty_layout(ids)))
            }
            UnaryOperator::Aggregate { keys, mut calls, grouping_sets } => {
                calls.retain(|call| required.contains(&call.id));
                if keys.is_empty() && calls.is_empty() {
                    calls.push(ComputedColumn { id: ANONYMOUS_COLUMN, expr: Expr::call("count", Vec::new())? });
                }
                let input = if keys.is_empty() { self.convert_distinct_calls(input, &mut calls)? } else { input };
                let key_count = keys.len();
                let (ids, mut exprs): (Layout, Vec<Expr>) =
                    keys.into_iter().chain(calls).map(|column| (column.id, column.expr)).unzip();
                self.canonical_columns.borrow_mut().extend(&ids);
                let (plan, layout) = self.lower(inline_projections(input, &mut exprs)?, &collect_column_ids(&exprs))?;
                let mut computed_keys = self.build_items(&exprs, &layout)?;
                let items = computed_keys.split_off(key_count);
                Ok((
                    plan.then(UnaryPlan::Aggregate(Grouping {
                        computed_keys,
                        grouping_sets,
                        items,
                        ..Grouping::default()
                    })),
                    ids,
                ))
            }
            UnaryOperator::ScriptCall { column, .. } if !required.contains(&column) => self.lower(input, required),
            UnaryOperator::ScriptCall { column, arguments, mut script } => {
                /// The input of one process. It is small, so that a table of any size keeps many cores busy.
                const SPLIT_BYTES: usize = 8 << 20;
                let pass_through_ids: Layout = required.iter().copied().filter(|&id| id != column).collect();
                let layout = [vec![ANONYMOUS_COLUMN; arguments.len()], pass_through_ids.clone(), vec![column]].concat();
                script.function_argument_count = Some(arguments.len() - 1);
                let plan =
                    self.lower_projection(input, [arguments, to_column_references(pass_through_ids)].concat())?;
                let split_strategy = SplitStrategy::BySize { size: SPLIT_BYTES, keys: Vec::new() };
                Ok((plan.then(UnaryPlan::Transform { mapper: Some(*script), combiner: None, split_strategy }), layout))
            }
            UnaryOperator::Transform { columns, arguments, script, split_size } => {
                let is_large = input.find_table_scan().is_some() && input.estimate_input_bytes() > split_size as u64;
                let plan = self.lower_projection(input, arguments)?.apply_rewrites();
                let is_split = is_large && matches!(&plan, Plan::Scan(scan) if !scan.query.needs_row_ordinals());
                let division =
                    if is_split { SplitStrategy::ByByteRange { size: split_size } } else { SplitStrategy::Single };
                Ok((
                    plan.then(UnaryPlan::Transform { mapper: Some(*script), combiner: None, split_strategy: division }),
                    columns,
                ))
            }
            UnaryOperator::Sort { order, distribute, reducers } => self.lower_sort(
                input,
                SortOptions { order, distribute, reducers, limit: None, canonicalizes: false },
                required,
            ),
            UnaryOperator::Limit { offset, count } => {
                let fetch_count = offset.saturating_add(count);
                let (plan, layout) = match input {
                    LogicalPlan::Unary(input, UnaryOperator::Sort { order, distribute, reducers }) => self.lower_sort(
                        *input,
                        SortOptions { order, distribute, reducers, limit: Some(fetch_count), canonicalizes: false },
                        required,
                    )?,
                    input => self.lower(input, required)?,
                };
                let plan = plan.with_limit(Some(fetch_count));
                Ok((if offset > 0 { plan.then(UnaryPlan::Skip(offset)) } else { plan }, layout))
            }
        }
    }

    fn lower_sort(
        &self,
        input: LogicalPlan,
        SortOptions { order, distribute, reducers, limit, canonicalizes }: SortOptions,
        required: &BTreeSet<ColumnId>,
    ) -> Result<(Plan, Layout)> {
        let mut exprs = to_column_references(required.clone());
        let mut add_key = |(expr, direction): (Expr, SortDirection)| {
            KeySpec::from_column_index(find_or_insert(&mut exprs, expr), direction.descending, direction.nulls_first)
        };
        let sort_keys: Vec<_> = order.into_iter().map(&mut add_key).collect();
        let hash_keys: Vec<_> = distribute.into_iter().map(|expr| add_key((expr, SortDirection::default()))).collect();
        let layout = derive_layout(&exprs);
        if canonicalizes {
            for expr in &mut exprs[..required.len()] {
                *expr = self.columns.canonicalize_text(expr)?;
            }
        }
        let plan = self.lower_projection(input, exprs)?;
        let plan = match reducers {
            None => plan.then(UnaryPlan::Sort { keys: sort_keys, row_limit: None, check_untyped_keys: true }),
            Some(_) => {
                let scheme = if hash_keys.is_empty() { None } else { self.scheme };
                plan.add_shuffle_with_global_limit(ShuffleSpec {
                    reducer_count: reducers,
                    hash_keys,
                    scheme,
                    sort_keys,
                    limit,
                    ..ShuffleSpec::default()
                })
            }
        };
        Ok((plan, layout))
    }
}

/// A row has at least one column, even if none is required.
fn pad_empty_layout(layout: Layout) -> Layout {
    if layout.is_empty() { vec![ANONYMOUS_COLUMN] } else { layout }
}
