//! Pruning: determines from a condition which partitions, buckets and row groups cannot contain a matching row.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use hpipe_core::key::Key;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::row::{Block, Column, Dialect, Format, Projection, Schema, Style};
use hpipe_core::value::{Type, Value};

use crate::bind::Binder;
use crate::column_parser::ParseMode;
use crate::compare::Comparison;
use crate::eval::BoundExpr;
use crate::tree::{Expr, ExprKind, TRUE_ON_ERROR_CALL};

/// The part of a condition that references only partition columns.
pub struct PartitionFilter {
    projection: Projection,
    predicate: Option<BoundExpr>,
}

impl PartitionFilter {
    pub fn new(condition: &Expr, partition_columns: &[Column]) -> Self {
        // The predicate is evaluated on a text row of partition values. The escaped style can represent any value.
        let format = Format {
            schema: Schema::exact(partition_columns.to_vec()),
            dialect: Dialect::tab_separated(Style::Escaped),
            ..Format::default()
        };
        let mut projection = Projection::new(&format);
        let predicate = extract_partition_predicate(condition, partition_columns, &mut projection);
        Self { projection, predicate }
    }

    /// Uses all of `condition` as the predicate. Fails if it references a column outside `partition_columns`.
    pub fn from_entire_condition(condition: &Expr, partition_columns: &[Column]) -> hpipe_core::error::Result<Self> {
        let mut filter = Self::new(condition, partition_columns);
        filter.predicate = Some(Binder::new(&mut filter.projection).bind(condition)?.into_condition()?);
        Ok(filter)
    }

    pub fn has_predicate(&self) -> bool {
        self.predicate.is_some()
    }

    /// Whether the partition with `values` may contain a matching row. Returns `true` if evaluation fails, so that
    /// scanning the partition reports the error.
    pub fn may_match(&self, values: &[Option<Vec<u8>>]) -> bool {
        self.evaluate(values).unwrap_or(true)
    }

    pub fn definitely_matches(&self, values: &[Option<Vec<u8>>]) -> bool {
        self.evaluate(values).unwrap_or(false)
    }

    /// Returns whether the predicate is TRUE for `values`, or `None` if there is no predicate or evaluation fails.
    fn evaluate(&self, values: &[Option<Vec<u8>>]) -> Option<bool> {
        let predicate = self.predicate.as_ref()?;
        let mut block = Block::default();
        for value in values {
            let value = value.as_deref().map_or(Value::Null, |text| Value::Text(text.into()));
            self.projection.format.dialect.write_value(&value, &mut block.rows.data).ok()?;
            block.rows.data.push(b'\t');
        }
        block.rows.data.push(b'\n');
        block.rows.finish_item();
        predicate
            .evaluate_single_row(&self.projection, &mut block)
            .ok()
            .map(|value| matches!(value, Value::Boolean(true)))
    }
}

/// Extracts a predicate that references only `columns`, and is true for every row for which `condition` is true.
fn extract_partition_predicate(condition: &Expr, columns: &[Column], projection: &mut Projection) -> Option<BoundExpr> {
    let operands = &condition.children;
    match &condition.kind {
        ExprKind::Call(name) if name == "and" => {
            let operands: Vec<BoundExpr> = operands
                .iter()
                .filter_map(|operand| extract_partition_predicate(operand, columns, projection))
                .collect();
            (!operands.is_empty()).then_some(BoundExpr::And(operands))
        }
        ExprKind::Call(name) if name == TRUE_ON_ERROR_CALL => {
            extract_partition_predicate(&operands[0], columns, projection)
        }
        ExprKind::Call(name) if name == "or" => operands
            .iter()
            .map(|operand| extract_partition_predicate(operand, columns, projection))
            .collect::<Option<_>>()
            .map(BoundExpr::Or),
        _ => {
            let column_names: Vec<&str> = condition.column_names().collect();
            if condition
                .walk()
                .any(|operand| matches!(operand.kind, ExprKind::ColumnIndex(_)) || operand.call_name() == Some("rand"))
            {
                return None;
            }
            let uses_only_partition_columns = !column_names.is_empty()
                && column_names.iter().all(|name| columns.iter().any(|column| column.has_name(name)));
            uses_only_partition_columns.then(|| Binder::new(projection).bind(condition).ok()?.into_condition().ok())?
        }
    }
}

/// The statistics of one column in one row group. An unknown `min` or `max` is NULL.
#[derive(Default)]
pub struct ColumnStatistics {
    pub min: Value<'static>,
    pub max: Value<'static>,
    pub is_all_null: bool,
    pub has_no_null: bool,
}

/// Uses column statistics to skip row groups that cannot contain a matching row.
pub struct RowGroupFilter(BoundExpr);

impl RowGroupFilter {
    pub fn new(condition: &Expr, format: &Format) -> Option<Self> {
        Binder::new(&mut Projection::new(format)).bind(condition).ok()?.into_condition().ok().map(Self)
    }

    /// Whether the row group may contain a matching row. `get_statistics` takes a column index and the type that the
    /// column is read as.
    pub fn may_match(&self, get_statistics: &dyn Fn(usize, Type) -> ColumnStatistics) -> bool {
        may_be_true(&self.0, get_statistics)
    }
}

fn may_be_true(predicate: &BoundExpr, get_statistics: &dyn Fn(usize, Type) -> ColumnStatistics) -> bool {
    let get_operand_statistics = |node: &BoundExpr| match *node {
        BoundExpr::Column(field, ParseMode::As(ty)) => get_statistics(field.column, ty),
        _ => ColumnStatistics::default(),
    };
    // `orient` maps the ordering of the column relative to `value` to that of the comparison's left and right operands.
    let may_satisfy =
        |statistics: &ColumnStatistics, comparison: Comparison, value: &Value, orient: fn(Ordering) -> Ordering| {
            let min_order = statistics.min.compare(value).unwrap_or(Ordering::Less);
            let max_order = statistics.max.compare(value).unwrap_or(Ordering::Greater);
            let mut orders = [Ordering::Less, Ordering::Equal, Ordering::Greater].into_iter();
            value.is_null()
                || (!statistics.is_all_null
                    && orders.any(|order| {
                        (min_order..=max_order).contains(&order) && comparison.is_satisfied_by(orient(order))
                    }))
        };
    match predicate {
        BoundExpr::And(operands) => operands.iter().all(|operand| may_be_true(operand, get_statistics)),
        BoundExpr::Or(operands) => operands.iter().any(|operand| may_be_true(operand, get_statistics)),
        BoundExpr::TrueOnError(condition) | BoundExpr::Memoized(condition, _) => may_be_true(condition, get_statistics),
        BoundExpr::Compare(comparison, operands) => match &**operands {
            [column, BoundExpr::Constant(value)] => {
                may_satisfy(&get_operand_statistics(column), *comparison, value, |order| order)
            }
            [BoundExpr::Constant(value), column] => {
                may_satisfy(&get_operand_statistics(column), *comparison, value, Ordering::reverse)
            }
            _ => true,
        },
        BoundExpr::In { subject, constants, other_items } if other_items.is_empty() => {
            let statistics = get_operand_statistics(subject);
            constants
                .sorted_values
                .iter()
                .any(|value| may_satisfy(&statistics, Comparison::EQUAL, value, |order| order))
        }
        BoundExpr::IsNull(subject) => !get_operand_statistics(subject).has_no_null,
        _ => true,
    }
}

/// Returns the buckets that can contain matching rows, or `None` unless `condition` restricts each of `keys` to a
/// finite set of values.
pub fn find_candidate_buckets(
    condition: &Expr,
    format: &Format,
    keys: &[Key],
    scheme: HashScheme,
    bucket_count: u32,
) -> Option<BTreeSet<u32>> {
    const MAX_COMBINATIONS: usize = 100_000;
    let predicate = Binder::new(&mut Projection::new(format)).bind(condition).ok()?.into_condition().ok()?;
    let mut combinations = vec![Vec::new()];
    for key in keys {
        let values = find_candidate_values(&predicate, key)
            .filter(|values| values.len() * combinations.len() <= MAX_COMBINATIONS)?;
        let extend_combination =
            |prefix: &Vec<_>| values.iter().map(|&value| [&prefix[..], &[value]].concat()).collect::<Vec<_>>();
        combinations = combinations.iter().flat_map(extend_combination).collect();
    }
    let hash = |values: Vec<&Value>| scheme.hash_values(keys.iter().map(Key::ty).zip(values));
    combinations.into_iter().map(|values| Some(scheme.compute_bucket(hash(values)?, bucket_count))).collect()
}

/// Returns the values that `key` can have in a row that satisfies `predicate`, or `None` if they are not a finite set
/// of constants that can be hashed as `key`.
fn find_candidate_values<'a>(predicate: &'a BoundExpr, key: &Key) -> Option<Vec<&'a Value<'static>>> {
    let reads_key = |node: &BoundExpr| match *node {
        BoundExpr::Column(field, ParseMode::As(ty)) => {
            field.column == key.column_index && (ty == key.ty() || (ty.is_int() && key.ty().is_int()))
        }
        BoundExpr::Column(field, ParseMode::Number) => field.column == key.column_index && key.ty().is_int(),
        _ => false,
    };
    // Equal doubles and decimals can hash differently, so they never prune.
    let is_hash_compatible = |value: &Value| match *value {
        Value::Int(number) => key.ty().is_int() && key.ty().can_represent(number),
        Value::Date(_) => key.ty() == Type::Date,
        Value::Timestamp(_) => key.ty() == Type::Timestamp,
        Value::Text(_) | Value::Boolean(_) | Value::Null => true,
        _ => false,
    };
    let values = match predicate {
        BoundExpr::And(operands) => {
            return operands.iter().filter_map(|operand| find_candidate_values(operand, key)).min_by_key(Vec::len);
        }
        BoundExpr::Or(operands) => {
            return operands
                .iter()
                .map(|operand| find_candidate_values(operand, key))
                .collect::<Option<Vec<_>>>()
                .map(|value_lists| value_lists.concat());
        }
        BoundExpr::TrueOnError(condition) | BoundExpr::Memoized(condition, _) => {
            return find_candidate_values(condition, key);
        }
        BoundExpr::Compare(Comparison::EQUAL | Comparison::NULL_SAFE, operands) => match &**operands {
            [column, BoundExpr::Constant(value)] | [BoundExpr::Constant(value), column] if reads_key(column) => {
                vec![value]
            }
            _ => return None,
        },
        BoundExpr::In { subject, constants, other_items } if reads_key(subject) && other_items.is_empty() => {
            constants.sorted_values.iter().collect()
        }
        BoundExpr::IsNull(subject) if reads_key(subject) => vec![&Value::Null],
        _ => return None,
    };
    values.iter().all(|value| is_hash_compatible(value)).then_some(values)
}
