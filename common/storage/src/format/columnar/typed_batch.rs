//! One batch of a row group, as the columns of a typed block.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use arrow_array::ArrayRef;
use bumpalo::Bump;
use hpipe_core::error::{Error, Result};
use hpipe_core::row::{BadValue, ColumnError, ColumnResult, Dictionary, TypedColumns};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::value::{Type, Vector};
use hpipe_expr::{build_maps, cast};

use super::paged_column::PageRun;
use super::parquet_plain::ValueLayout;
use super::row_group_reader::{ColumnReader, LaterGroups, RowGroupReader};
use crate::format::ColumnSource;

struct RowGroupBatch {
    group: Arc<RowGroupReader>,
    batch_index: usize,
    later_groups: LaterGroups,
    /// The arrays of the columns with `ColumnReader::Decoded`.
    arrays: Vec<ArrayRef>,
    /// For each projected column with `ColumnReader::OnDemand`, its array once it is needed.
    on_demand_arrays: Vec<OnceLock<Result<Vec<ArrayRef>>>>,
    /// For each paged leaf, its pages for this batch's rows once they are needed.
    pages: Vec<OnceLock<Result<PageRun>>>,
}

pub fn read_batch(
    group: Arc<RowGroupReader>,
    batch_index: usize,
    later_groups: LaterGroups,
) -> Result<Arc<dyn TypedColumns>> {
    if batch_index == 0 {
        group.open_paged_columns();
        later_groups.iter().filter_map(Weak::upgrade).for_each(|later_group| later_group.open_paged_columns());
    }
    Ok(Arc::new(RowGroupBatch {
        arrays: group.decode_arrays(batch_index, &later_groups)?,
        on_demand_arrays: group.column_readers.iter().map(|_| OnceLock::new()).collect(),
        pages: group.paged_leaves.iter().map(|_| OnceLock::new()).collect(),
        group,
        batch_index,
        later_groups,
    }))
}

impl Drop for RowGroupBatch {
    fn drop(&mut self) {
        self.group.finish_batch(self.batch_index);
    }
}

/// Converts `values` to a nested `requested_type`, since a struct may have gained or lost fields after a file was written.
/// As in Hive, a stored list of structs can be read as a map from their first field to their second.
pub fn convert_nested_values<'a>(
    values: Vector<'a>,
    stored_type: Type,
    requested_type: Option<Type>,
    arena: &'a Bump,
) -> ColumnResult<'a> {
    let Some(ty) = requested_type.filter(|&ty| ty.is_nested() && ty != stored_type) else { return Ok(values) };
    let values = match (stored_type, ty) {
        (Type::Array(Type::Struct([_, _, ..])), Type::Map(_)) => {
            let entries = &values.as_nested().children[0];
            let ranges = (0..values.len()).map(|row| values.get_items(row));
            let maps = build_maps(ty, [&entries.get_field(0), &entries.get_field(1)], ranges, arena);
            Vector { nulls: values.nulls, ..maps }
        }
        _ => values,
    };
    let mut converted = Vector::with_len(ty, values.len());
    for index in 0..values.len() {
        converted.set(index, cast(values.get(index), ty, false).map_err(|error| BadValue(index, error))?, arena);
    }
    Ok(converted)
}

fn to_fatal_error(error: &Error) -> ColumnError {
    ColumnError::Fatal(error.clone())
}

impl RowGroupBatch {
    fn get_first_row(&self) -> usize {
        self.group.get_batch_rows(self.batch_index).start
    }

    /// The index of the file column `column` among the projected ones.
    fn find_projected_index(&self, column: usize) -> usize {
        self.group.scan.projected_columns.partition_point(|&projected| projected < column)
    }

    fn get_pages(&self, leaf_index: usize) -> &Result<PageRun> {
        self.pages[leaf_index].get_or_init(|| {
            self.group.scan.leaves[leaf_index].is_used.store(true, Relaxed);
            let column = self.group.paged_leaves[leaf_index].as_ref().expect("the leaf is paged");
            self.group.read_pages(column, self.batch_index, &self.later_groups)
        })
    }

    fn read_leaf<'a>(&'a self, leaf_index: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        let RowGroupReader { scan, read_error, .. } = &*self.group;
        let ty = scan.leaves[leaf_index].ty;
        if rows.is_empty() {
            return Ok(Vector::with_len(ty, 0));
        }
        let pages = self.get_pages(leaf_index).as_ref().map_err(to_fatal_error)?;
        let values = pages.gather(self.get_first_row(), rows, ty, arena);
        let values = values.map_err(|error| ColumnError::Fatal(read_error.clone().hint(error)))?;
        let value_reader = scan.row_groups.get_value_reader();
        let zone = match pages.get_layout() {
            Some(ValueLayout::Int96) => value_reader.int96_zone.as_ref(),
            Some(ValueLayout::Timestamp { is_instant: true, .. }) => value_reader.instant_zone.as_ref(),
            _ => None,
        };
        Ok(value_reader.calendar.convert_times(values, zone)?)
    }

    fn read_file_column<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        let (scan, index) = (&self.group.scan, self.find_projected_index(column));
        let array = match &self.group.column_readers[index] {
            &ColumnReader::Paged(leaf_index) => return self.read_leaf(leaf_index, rows, arena),
            &ColumnReader::Decoded(array_index) => &self.arrays[array_index],
            ColumnReader::OnDemand(decoder) => {
                let decode = || self.group.take_arrays(&mut lock(decoder), self.batch_index);
                &self.on_demand_arrays[index].get_or_init(decode).as_ref().map_err(to_fatal_error)?[0]
            }
        };
        Ok(scan.row_groups.get_value_reader().read_vector(array, scan.get_stored_type(column), rows, arena)?)
    }
}

impl TypedColumns for RowGroupBatch {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        let (file_column, requested_type) = match &self.group.scan.sources[column] {
            ColumnSource::Constant(value) => return Ok(Vector::from_constant(value, rows.len(), arena)),
            &ColumnSource::Stored(file_column, requested_type) => (file_column, requested_type),
        };
        let values = self.read_file_column(file_column, rows, arena)?;
        convert_nested_values(values, self.group.scan.get_stored_type(file_column), requested_type, arena)
    }

    fn read_struct_field<'a>(
        &'a self,
        column: usize,
        path: &[&str],
        rows: &[u32],
        arena: &'a Bump,
    ) -> Option<ColumnResult<'a>> {
        let scan = &self.group.scan;
        let ColumnSource::Stored(file_column, _) = scan.sources[column] else { return None };
        let has_path = |&leaf_index: &usize| {
            let leaf_path = &scan.leaves[leaf_index].path;
            leaf_path.len() == path.len() && leaf_path.iter().zip(path).all(|(a, b)| a.eq_ignore_ascii_case(b))
        };
        let leaf_index = scan.find_leaves(file_column).find(has_path)?;
        self.group.paged_leaves[leaf_index].as_ref()?;
        record_code_path("a struct field by itself");
        Some(self.read_leaf(leaf_index, rows, arena))
    }

    fn read_dictionary_indices(&self, column: usize, rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        let scan = &self.group.scan;
        let ColumnSource::Stored(file_column, _) = scan.sources[column] else {
            return Some((scan.constants, vec![0; rows.len()]));
        };
        match self.group.column_readers[self.find_projected_index(file_column)] {
            ColumnReader::Paged(leaf_index) if !rows.is_empty() => {
                self.get_pages(leaf_index).as_ref().ok()?.read_dictionary_indices(self.get_first_row(), rows)
            }
            _ => None,
        }
    }
}
