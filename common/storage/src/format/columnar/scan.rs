//! The state that the readers of all row groups of one file share.

use bumpalo::Bump;
use hpipe_core::row::ArrayColumns;
use hpipe_core::value::Vector;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use hpipe_core::row::Dictionary;
use hpipe_core::value::{Type, Value};
use hpipe_expr::ColumnStatistics;

use super::row_groups::RowGroups;
use crate::format::{ColumnSource, StorageFormat};

pub struct Scan {
    pub row_groups: Box<dyn RowGroups>,
    pub storage: StorageFormat,
    pub name: String,
    pub sources: Vec<ColumnSource>,
    /// The indices of the file columns that may be read, in ascending order.
    pub projected_columns: Vec<usize>,
    /// The leaves of the projected columns, in order.
    pub leaves: Vec<Leaf>,
    /// The constant columns, as a dictionary of one entry.
    pub constants: Dictionary,
}

/// A scalar column, or a scalar field that is nested only in structs.
pub struct Leaf {
    pub column: usize,
    /// The number of scalars, including those in arrays and maps, that precede this one in the column's type.
    pub offset: usize,
    /// The field names that lead from the column to the leaf.
    pub path: Vec<&'static str>,
    pub ty: Type,
    /// Whether any batch has read it yet. Only those leaves are read ahead.
    pub is_used: AtomicBool,
}

fn count_scalars(ty: Type) -> usize {
    if ty.is_nested() { ty.iter_child_types().map(count_scalars).sum() } else { 1 }
}

/// Appends the leaves of the value of type `ty` that is at `path` and `offset` in `column`.
fn collect_leaves(column: usize, mut offset: usize, path: Vec<&'static str>, ty: Type, leaves: &mut Vec<Leaf>) {
    match ty {
        Type::Struct(fields) => {
            for &(name, field_type) in fields {
                collect_leaves(column, offset, [&path[..], &[name]].concat(), field_type, leaves);
                offset += count_scalars(field_type);
            }
        }
        _ if ty.is_nested() => {}
        _ => leaves.push(Leaf { column, offset, path, ty, is_used: false.into() }),
    }
}

impl Scan {
    pub fn new(
        row_groups: Box<dyn RowGroups>,
        (storage, name): (StorageFormat, String),
        sources: Vec<ColumnSource>,
        projected_columns: Vec<usize>,
    ) -> Self {
        let mut leaves = Vec::new();
        for &column in &projected_columns {
            if let Some(ty) = row_groups.columns()[column].ty {
                collect_leaves(column, 0, Vec::new(), ty, &mut leaves);
            }
        }
        Self { row_groups, storage, name, sources, projected_columns, leaves, constants: Dictionary::new(1) }
    }

    /// The indices of the leaves of the file column `column`.
    pub fn find_leaves(&self, column: usize) -> Range<usize> {
        self.leaves.partition_point(|leaf| leaf.column < column)
            ..self.leaves.partition_point(|leaf| leaf.column <= column)
    }

    pub fn get_stored_type(&self, column: usize) -> Type {
        self.row_groups.columns()[column].ty.unwrap_or(Type::String)
    }

    /// Returns two rows with the minimum and the maximum of each output column in row group `group`, if the statistics have
    /// them. Only those of integers and dates are known to be exact.
    pub fn read_extremes(&self, group: usize) -> Option<ArrayColumns> {
        let arena = Bump::new();
        let read_column = |source: &ColumnSource| match source {
            ColumnSource::Constant(value) => Some(Vector::from_constant(value, 2, &arena).into()),
            &ColumnSource::Stored(column, requested_type) => {
                let ty = requested_type
                    .filter(|&ty| ty == self.get_stored_type(column) && (ty.is_int() || ty == Type::Date))?;
                let ColumnStatistics { min, max, .. } = self.row_groups.get_value_range(group, column);
                let has_bounds = !min.is_null() && !max.is_null();
                has_bounds.then(|| Vector::from_values(ty, [min, max].into_iter(), &arena).into())
            }
        };
        self.sources.iter().map(read_column).collect::<Option<_>>().map(ArrayColumns)
    }

    /// Returns the value range of output column `column` in row group `group`. The statistics describe the stored type,
    /// so the range is unbounded if `ty` orders values differently from that type.
    pub fn get_value_range(&self, group: usize, column: usize, ty: Type) -> ColumnStatistics {
        let ColumnSource::Stored(column, _) = self.sources[column] else { return ColumnStatistics::default() };
        let stored_type = self.get_stored_type(column);
        if stored_type.is_nested() || (stored_type.to_physical() != ty && !(stored_type.is_int() && ty.is_int())) {
            return ColumnStatistics::default();
        }
        let range = self.row_groups.get_value_range(group, column);
        // NaN sorts above all numbers but is omitted from statistics, so a floating-point maximum is not a bound. Some
        // writers also record NaN as the minimum.
        let min = if range.min.as_double().is_some_and(f64::is_nan) { Value::Null } else { range.min };
        ColumnStatistics { min, max: if ty.is_floating_point() { Value::Null } else { range.max }, ..range }
    }
}
