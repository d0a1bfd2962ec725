//! Keys that are expressions or have a collation. Their values are added to an operator's input as hidden columns, and
//! dropped from its output, so every operator's keys are columns.

use std::ops::Range;

use hpipe_core::error::{Error, Result};
use hpipe_core::key::{Collation, KeySpec};
use hpipe_core::row::{NameIndex, Schema};
use hpipe_execution::select::Query;
use hpipe_execution::shuffle::PartitionSpec;
use hpipe_expr::{Expr, ExprKind, SelectItem, parse_select_items};

use crate::physical::{PhysicalOperator, PhysicalPlan};

/// Parses `spec` as an expression, or returns `None` if it names a column. Columns take precedence, because a header
/// name can look like an expression.
pub fn parse_key_expression(spec: &KeySpec, schema: &Schema, name_index: &NameIndex) -> Result<Option<SelectItem>> {
    let is_call = spec.column.contains('(');
    let error = match spec.bind(schema, name_index) {
        Ok(_) if !(schema.has_no_rows && is_call && name_index.get_indices(&spec.column).is_empty()) => {
            return Ok(None);
        }
        result => result.err(),
    };
    match (parse_select_items(&spec.column), error) {
        (Ok(mut items), _)
            if !items[0].expr.children.is_empty()
                || items[0].expr.call_name().is_some()
                || !items[0].aliases.is_empty() =>
        {
            Ok(Some(items.remove(0)))
        }
        (Err(error), _) if is_call => Err(error.context(format_args!("key {}", spec.column))),
        (_, Some(error)) => Err(error),
        (_, None) => Ok(None),
    }
}

/// Returns the column names that `keys` refer to, as far as they can be determined without a schema.
pub fn collect_key_columns(keys: &[KeySpec]) -> Vec<String> {
    let get_column_names = |key: &KeySpec| match parse_select_items(&key.column) {
        Ok(items) if key.column.contains(['(', '[']) && !key.column.contains(" (") => {
            items[0].expr.column_names().map(String::from).collect()
        }
        _ if key.column.is_empty() => Vec::new(),
        _ => vec![hpipe_core::row::unquote_name(&key.column).into()],
    };
    keys.iter().flat_map(get_column_names).collect()
}

/// Returns expressions whose byte order is the order of `text` under `collation`. `:natural` has ties, such as 01 and
/// 1, so `text` itself is added as a tiebreaker.
pub fn build_collation_keys(text: &Expr, collation: Collation) -> Result<Vec<Expr>> {
    let function_name = ["natural_key", "lower", "upper", "version_key"][collation as usize];
    let mut keys = vec![Expr::call(function_name, vec![text.clone()])?];
    if collation == Collation::Natural {
        keys.push(text.clone());
    }
    Ok(keys)
}

/// Where the hidden columns of computed keys are inserted in a row.
#[derive(PartialEq)]
pub enum KeyPosition {
    /// After the other columns, which keep their indices. Rows with no column names must then all have as many fields
    /// as the first row.
    End,
    /// After the other columns if the schema is exact, and otherwise before them.
    EndOrStart,
}

pub struct HiddenColumns {
    pub range: Range<usize>,
    /// The schema before the hidden columns were added.
    pub schema: Schema,
}

/// Where a key's value comes from.
enum KeySource {
    /// The index of an input column.
    InputColumn(usize),
    /// An index among the hidden columns.
    Computed(usize),
}

impl PhysicalPlan {
    /// Adds a hidden column for each computed key in `key_lists`, and rewrites the keys to refer to the resulting
    /// columns.
    pub(super) fn with_computed_keys(
        self,
        key_lists: &mut [&mut Vec<KeySpec>],
        position: KeyPosition,
    ) -> Result<(Self, HiddenColumns)> {
        let schema = self.format.schema.clone();
        let name_index = schema.build_name_index();
        let mut items = Vec::new();
        let mut resolved_lists = Vec::new();
        for key_list in key_lists.iter() {
            let mut keys = Vec::new();
            for spec in expand_open_ended_keys(key_list, &schema, &name_index)? {
                let item = parse_key_expression(&spec, &schema, &name_index)?;
                let column = if item.is_none() { spec.bind(&schema, &name_index)?.column_index } else { 0 };
                let computed_exprs = match (item.map(|item| item.expr), spec.collation) {
                    (expr, Some(collation)) => {
                        build_collation_keys(&expr.unwrap_or(Expr::column_index(column)), collation)?
                    }
                    (Some(expr), None) => vec![expr],
                    (None, None) => Vec::new(),
                };
                if computed_exprs.is_empty() {
                    keys.push((spec.clone(), KeySource::InputColumn(column)));
                }
                for expr in computed_exprs {
                    keys.push((spec.clone(), KeySource::Computed(items.len())));
                    let expr =
                        if spec.collation.is_some() { expr.cast(hpipe_core::value::Type::String)? } else { expr };
                    items.push(SelectItem::new(expr, Some(format!("key {}", items.len() + 1)), spec.column.clone()));
                }
            }
            resolved_lists.push(keys);
        }
        let is_at_end = position == KeyPosition::End || schema.is_exact;
        let first_hidden_index = if is_at_end { schema.columns.len() } else { 0 };
        let hidden_count = items.len();
        for (key_list, keys) in key_lists.iter_mut().zip(resolved_lists) {
            let remap_key = |(spec, source): (KeySpec, KeySource)| match source {
                KeySource::Computed(index) => spec.with_column_index(first_hidden_index + index),
                KeySource::InputColumn(column) if !is_at_end && hidden_count > 0 => {
                    spec.with_column_index(column + hidden_count)
                }
                KeySource::InputColumn(_) => spec,
            };
            **key_list = keys.into_iter().map(remap_key).collect();
        }
        let hidden = HiddenColumns { range: first_hidden_index..first_hidden_index + hidden_count, schema };
        if hidden_count == 0 {
            return Ok((self, hidden));
        }
        if is_at_end && hidden.schema.columns.is_empty() && !hidden.schema.has_no_rows {
            return Err(hpipe_core::usage!(
                "an expression key needs known input columns; declare a script's columns with --as or --map-as"
            ));
        }
        items.insert(if is_at_end { 0 } else { hidden_count }, SelectItem::new(Expr::leaf(ExprKind::Star), None, "*"));
        let mut plan = self.bind_select(Query { has_fixed_column_count: is_at_end, ..Query::from_items(items) })?;
        plan.format.schema.is_exact |= is_at_end;
        Ok((plan, hidden))
    }

    /// If the dynamic partition `spec` is an expression, adds a column that computes it and makes `spec` refer to it.
    pub(super) fn with_computed_partition(self, spec: &mut PartitionSpec) -> Result<Self> {
        let (Some(mut keys), PartitionSpec::Dynamic { column, name, .. }) = (spec.parse_as_call(), spec) else {
            return Ok(self);
        };
        let add_context = |error: Error| error.context("--partition-by");
        let (plan, hidden) = self.with_computed_keys(&mut [&mut keys], KeyPosition::End).map_err(add_context)?;
        if !hidden.range.is_empty() {
            if name.is_none() {
                return Err(add_context(hpipe_core::usage!("{column} needs a name, as in `{column} as day`")));
            }
            *column = format!("`{}`", plan.format.schema.name(hidden.range.start));
        }
        Ok(plan)
    }

    /// Removes the hidden columns that `with_computed_keys` added.
    pub(super) fn drop_computed_keys(self, HiddenColumns { range, mut schema }: HiddenColumns) -> Self {
        if range.is_empty() {
            return self;
        }
        let appended_columns =
            &self.format.schema.columns[(schema.columns.len() + range.len()).min(self.format.schema.columns.len())..];
        if !appended_columns.is_empty() {
            schema.columns.extend_from_slice(appended_columns);
            schema = schema.without_source_header();
        }
        let format = hpipe_core::row::Format { schema, ..self.format.clone() };
        Self { format, ..self.add_parent(|input| PhysicalOperator::DropColumns(input, range)) }
    }
}

/// Expands each GNU sort key that extends to the end of the line into one key for each column.
fn expand_open_ended_keys(specs: &[KeySpec], schema: &Schema, name_index: &NameIndex) -> Result<Vec<KeySpec>> {
    let mut expanded = Vec::new();
    for spec in specs {
        expanded.push(spec.clone());
        if spec.includes_later_columns {
            let later_columns = spec.bind(schema, name_index)?.column_index + 1..schema.columns.len();
            for mut key in later_columns.map(|column| spec.with_column_index(column)) {
                key.collation = spec.collation;
                expanded.push(key);
            }
        }
    }
    Ok(expanded)
}
