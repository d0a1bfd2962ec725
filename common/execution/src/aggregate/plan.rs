//! Binds the group keys and aggregate calls of a GROUP BY.

use std::rc::Rc;

use hpipe_core::error::{MessageStyle, Result};
use hpipe_core::key::{Key, KeyEncoder};
use hpipe_core::row::{Column, Format, Schema};
use hpipe_core::value::{Type, Vector};
use hpipe_expr::{Binder, BoundExpr, Chunk, EvalResult, Expr, ExprKind, ParseMode, SelectItem, TypeKind, TypedExpr};
use hpipe_storage::table::Manifest;

use super::accumulator::Accumulator;
use super::call::Aggregate;

pub struct GroupKey {
    /// If `item` is an expression rather than a column, `key.column_index` is unused and the type may be unresolved.
    pub key: Key,
    pub item: SelectItem,
}

pub struct Aggregation {
    pub keys: Vec<Key>,
    /// The text of each key, for `--explain`.
    pub key_texts: Vec<String>,
    /// The key encoder. Its projection locates every column that the aggregation reads, not only the keys.
    pub encoder: KeyEncoder,
    /// A filter that is applied to the rows before they are aggregated.
    pub condition: Option<BoundExpr>,
    pub key_exprs: Vec<BoundExpr>,
    /// Whether `encoder` can encode every row's key directly from a text block.
    pub encodes_keys_from_text: bool,
    pub aggregates: Vec<Aggregate>,
    pub has_distinct: bool,
    /// The index of a DISTINCT aggregate, if all of them have the same integer argument and ignore its order.
    pub integer_distinct_index: Option<usize>,
    /// Whether any result depends on the order of the rows.
    pub reads_ordinals: bool,
    /// For each grouping set, whether it includes each of the first keys. The next key is the set's index, and every
    /// set includes any keys after that. Empty for a plain GROUP BY.
    pub grouping_sets: Vec<Vec<bool>>,
    /// The output schema: the group keys, then the aggregate results.
    pub schema: Schema,
}

impl Aggregation {
    /// Each of `calls` must call an aggregate function.
    pub fn bind(
        group_keys: &[GroupKey],
        calls: &[SelectItem],
        condition: Option<&Expr>,
        grouping_sets: Vec<Vec<bool>>,
        format: &Format,
    ) -> Result<Self> {
        let is_column = |group_key: &GroupKey| matches!(group_key.item.expr.kind, ExprKind::ColumnIndex(_));
        let encodes_keys_from_text = condition.is_none()
            && group_keys
                .iter()
                .all(|group_key| is_column(group_key) && !group_key.key.declared_type.is_some_and(Type::is_nested));
        let mut keys: Vec<Key> = group_keys.iter().map(|group_key| group_key.key).collect();
        let mut encoder = KeyEncoder::new(format, if encodes_keys_from_text { &keys } else { &[] }, &[]);
        encoder.projection.reads_rows_once = true;
        let mut binder = Binder::new(&mut encoder.projection);
        let mut key_exprs = Vec::new();
        let mut columns = Vec::new();
        let mut key_texts = Vec::new();
        for (key_index, (group_key, key)) in group_keys.iter().zip(&mut keys).enumerate() {
            let name = if is_column(group_key) {
                let column = BoundExpr::Column(binder.projection.add_column(key.column_index), ParseMode::As(key.ty()));
                key_exprs.push(
                    TypedExpr { expr: column, kind: key.declared_type.map_or(TypeKind::Untyped, TypeKind::Known) }
                        .normalize_nested()?
                        .expr,
                );
                key_texts.push(key.describe(&format.schema));
                format.schema.name(key.column_index)
            } else {
                let mut typed_expr = binder.bind(&group_key.item.expr)?;
                if let Some(ty) = key.declared_type {
                    typed_expr = typed_expr.cast_to(ty)?;
                }
                key.declared_type = typed_expr.kind.known_type();
                key_exprs.push(typed_expr.normalize_nested()?.expr);
                key_texts.push(group_key.item.source_text.clone());
                format!("_c{key_index}")
            };
            columns.push(Column::named(group_key.item.alias().unwrap_or(name), key.declared_type));
        }
        let condition = condition.map(|condition| binder.bind(condition)?.into_condition()).transpose()?;
        let mut aggregates = Vec::new();
        for call in calls {
            let add_context = |error: hpipe_core::error::Error| {
                if format.message_style == MessageStyle::Sql {
                    error.with_statement_offset(call.expr.offset)
                } else {
                    error.context(format_args!("-a {}", call.source_text))
                }
            };
            let aggregate = Aggregate::bind(&call.expr, &call.source_text, &mut binder).map_err(add_context)?;
            columns.push(Column::named(
                call.alias().unwrap_or_else(|| derive_column_name(&call.expr, &binder)),
                aggregate.signature.result_type,
            ));
            aggregates.push(aggregate);
        }
        let has_distinct = aggregates.iter().any(|aggregate| aggregate.is_distinct);
        let integer_distinct_index = find_integer_distinct(&aggregates, calls);
        let reads_ordinals = aggregates.iter().any(|aggregate| aggregate.create_accumulator().reads_ordinals());
        let schema = Schema::exact(columns).with_distinct_names();
        Ok(Self {
            keys,
            key_texts,
            encoder,
            condition,
            key_exprs,
            encodes_keys_from_text,
            aggregates,
            has_distinct,
            integer_distinct_index,
            reads_ordinals,
            grouping_sets,
            schema,
        })
    }

    pub fn iter_distinct_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.aggregates.len()).filter(|&index| self.aggregates[index].is_distinct)
    }

    /// Returns the arguments of each aggregate.
    pub fn evaluate_arguments<'a>(&self, chunk: &Chunk<'a, '_>) -> EvalResult<Vec<Vec<Rc<Vector<'a>>>>> {
        self.aggregates.iter().map(|aggregate| aggregate.evaluate_arguments(chunk)).collect()
    }

    pub fn create_accumulators(&self) -> Vec<Box<dyn Accumulator>> {
        self.aggregates.iter().map(Aggregate::create_accumulator).collect()
    }

    /// Whether the result depends only on the minimum and the maximum of some columns.
    pub fn needs_only_extremes(&self) -> bool {
        let is_extreme = |Aggregate { signature, arguments, .. }: &Aggregate| {
            matches!((&*signature.name, &arguments[..]), ("min" | "max", [BoundExpr::Column(..)]))
        };
        self.keys.is_empty() && self.condition.is_none() && self.aggregates.iter().all(is_extreme)
    }

    /// Whether merging the files that `manifest` describes makes each group's rows adjacent and in key order, so that
    /// the aggregation needs no sort.
    pub fn can_skip_sort(&self, manifest: &Manifest) -> bool {
        let are_keys_columns = self
            .key_exprs
            .iter()
            .zip(&self.keys)
            .all(|(expr, key)| matches!(expr, BoundExpr::Column(field, _) if field.column == key.column_index));
        are_keys_columns && !self.has_distinct && manifest.is_grouped_by(&self.keys)
    }
}

fn find_integer_distinct(aggregates: &[Aggregate], calls: &[SelectItem]) -> Option<usize> {
    let index = aggregates.iter().position(|aggregate| aggregate.is_distinct)?;
    let is_supported = |(aggregate, call): (&Aggregate, &SelectItem)| {
        !aggregate.is_distinct
            || (call.expr.children == calls[index].expr.children
                && aggregate.arguments.len() == 1
                && aggregate.signature.input_type.is_int()
                && !aggregate.create_accumulator().reads_ordinals())
    };
    aggregates.iter().zip(calls).all(is_supported).then_some(index)
}

/// Returns the default column name of an aggregate call: `sum_cost` for `sum(cost)`, and `count` for `count(*)`.
pub fn derive_column_name(call: &Expr, binder: &Binder) -> String {
    let schema = &binder.projection.format.schema;
    let argument_names = call.children.iter().filter_map(|argument| match &argument.kind {
        ExprKind::Column(name) if schema.has_no_rows => Some(name.clone()),
        _ => binder.resolve_column(argument).ok()?.map(|column| schema.name(column)),
    });
    let name = call.call_name().unwrap_or_default().replace(' ', "_");
    std::iter::once(name).chain(argument_names.map(|name| name.trim().to_owned())).collect::<Vec<_>>().join("_")
}
