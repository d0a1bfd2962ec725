//! Matches the columns of several files by name.

use std::collections::HashSet;

use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::{Batch, Column, Dialect, Format, Projection, Representation, Schema};
use hpipe_core::value::Type;

use super::header_reader::HeaderReader;
use super::open::OpenedSource;
use super::{Catalog, Layout, Source};
use crate::table::describe_columns;

/// Returns the index in `file_columns` of each column in `expected`, or `None` if it has no match. Duplicate names are
/// matched in order of occurrence, and unnamed columns by position.
fn match_columns(expected: &[Column], file_columns: &[Column]) -> Vec<Option<usize>> {
    let name_index = Schema::exact(file_columns.to_vec()).build_name_index();
    let mut matched_indices = HashSet::new();
    let has_column_names = file_columns.iter().any(|column| column.name.is_some());
    let find_index = |(position, column): (usize, &Column)| match &column.name {
        Some(name) if has_column_names => {
            name_index.get_indices(name).iter().copied().find(|&index| matched_indices.insert(index))
        }
        _ => (position < file_columns.len()).then_some(position),
    };
    expected.iter().enumerate().map(find_index).collect()
}

fn schema_mismatch_error(source: &Source, file_columns: &[Column], expected: &[Column]) -> Error {
    let [file_columns, expected] = [file_columns, expected].map(describe_columns);
    failure!("{}: its columns are ({file_columns}), but the first input's are ({expected})", source.name())
}

/// Merges two definitions of a column. Returns `None` if their types have no common supertype.
fn merge_columns(left: &Column, right: &Column) -> Option<Column> {
    if let (Representation::Json(a), Representation::Json(b)) = (left.representation, right.representation) {
        let ty = left.ty.zip(right.ty).and_then(|(a, b)| a.find_comparison_type(b));
        return Some(Column {
            ty,
            representation: Representation::Json(a.find_comparison_type(b).unwrap_or(Type::String)),
            is_inferred_number: false,
            ..left.clone()
        });
    }
    let ty = match (left.ty, right.ty) {
        (Some(a), Some(b)) => Some(a.find_supertype(b)?),
        (a, b) => a.or(b),
    };
    Some(Column { ty, ..left.clone() })
}

/// Opens the sources that are not yet in `opened_sources`, and widens the types in `schema` to cover those sources'
/// column types. Columns missing from `schema` are appended if the source is a table's file or `--union` is set.
pub fn merge_schemas(
    schema: &mut Schema,
    catalog: &Catalog,
    header_reader: &HeaderReader,
    opened_sources: &mut Vec<Option<OpenedSource>>,
) -> Result<()> {
    for source in &catalog.sources[opened_sources.len()..] {
        let opened_source = OpenedSource::new(source, header_reader)?;
        let file_columns = opened_source.preamble.columns.as_deref().unwrap_or_default();
        for (column, index) in file_columns.iter().zip(match_columns(file_columns, &schema.columns)) {
            match index {
                Some(index) => {
                    schema.columns[index] = merge_columns(&schema.columns[index], column)
                        .ok_or_else(|| schema_mismatch_error(source, file_columns, &schema.columns))?;
                }
                None if header_reader.options.is_union || source.identity.is_some() => {
                    schema.columns.push(column.clone());
                    schema.header_line = None;
                }
                None => {}
            }
        }
        opened_sources.push((!source.is_rereadable()).then_some(opened_source));
    }
    Ok(())
}

impl Layout {
    /// Returns the index in `file_columns` of each data column, or `None` if the file lacks it and it is read as NULL.
    pub(super) fn resolve_column_indices(
        &self,
        file_columns: &[Column],
        source: &Source,
        is_binary: bool,
    ) -> Result<Vec<Option<usize>>> {
        let Some(expected) = &self.source_columns else {
            let is_compatible =
                file_columns.len() == self.data_column_count || !(is_binary || self.format.schema.is_exact);
            return if is_compatible {
                Ok((0..file_columns.len()).map(Some).collect())
            } else {
                Err(schema_mismatch_error(source, file_columns, &self.format.schema.columns))
            };
        };
        // Before version 3, Hive named the columns of ORC files `_col0`, `_col1` and so on, so they are matched by
        // position.
        let has_positional_name = |(index, column): (usize, &Column)| column.has_name(&format!("_col{index}"));
        let unnamed_columns = ((is_binary && source.matches_columns_by_position)
            || (source.has_manifest && file_columns.iter().enumerate().all(has_positional_name)))
        .then(|| vec![Column::default(); file_columns.len()]);
        let indices = match_columns(expected, unnamed_columns.as_deref().unwrap_or(file_columns));
        let is_table_file = is_binary && source.identity.is_some();
        let has_type_conflict = |(column, index): (&Column, &Option<usize>)| {
            index.is_some_and(|index| merge_columns(column, &file_columns[index]).is_none())
        };
        if !source.has_manifest && expected.iter().zip(&indices).any(has_type_conflict) {
            return Err(schema_mismatch_error(source, file_columns, expected));
        }
        let lacks_column =
            indices.iter().zip(self.get_projection_mask()).any(|(index, is_projected)| index.is_none() && is_projected);
        let is_partition = |column: &Column| {
            column.name.as_ref().is_some_and(|name| {
                self.format.schema.columns[self.data_column_count..].iter().any(|partition| partition.has_name(name))
            })
        };
        let partition_column_count = file_columns.iter().filter(|column| is_partition(column)).count();
        let has_extra_column = self.projected_columns.is_none()
            && indices.iter().flatten().count() + partition_column_count < file_columns.len();
        if (lacks_column || has_extra_column) && !is_table_file && !self.header_reader.options.is_union {
            return Err(schema_mismatch_error(source, file_columns, expected)
                .hint("--union reads them all, with NULL where a file lacks one"));
        }
        Ok(indices)
    }
}

/// Returns a function that reorders the fields of each row: output field `i` is input field `indices[i]`, or NULL.
pub fn create_field_reorderer(indices: &[Option<usize>], dialect: &Dialect) -> impl Fn(&mut Batch) + use<> {
    // The field count has already been validated, so only a blank line can have too few fields.
    let mut projection = Projection::new(&Format { dialect: dialect.clone(), lenient: true, ..Format::default() });
    let fields: Vec<_> = indices.iter().map(|index| index.map(|column| projection.add_column(column))).collect();
    move |batch| {
        let Batch { block, spans, scratch_rows: out, .. } = &mut *batch;
        let dialect = &projection.format.dialect;
        out.clear();
        projection.for_each_row(block, spans, |row| {
            for field in fields.iter().filter(|_| !row.line().is_empty() || projection.column_count() == 1) {
                match field.and_then(|field| row.padded_field(field)) {
                    Some((padded, len)) => out.data.extend_padded(padded, len),
                    None => out.data.extend(dialect.null_marker()),
                }
                out.data.push(dialect.delimiter);
            }
            out.data.truncate(out.data.len().saturating_sub(1).max(out.bounds[out.len()] as usize));
            out.push(b"\n");
            Ok(())
        });
        batch.swap_in_scratch_rows();
    }
}
