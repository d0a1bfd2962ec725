//! The columns of a typed block. Filters and joins do not copy them: they add a view with row indices, and a column's
//! values are gathered only when an expression reads them.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bumpalo::Bump;

use crate::error::Error;
use crate::value::{Array, Type, Vector, is_consecutive};

/// An invalid value: its index within the requested rows, and the error.
pub struct BadValue(pub usize, pub Error);

pub enum ColumnError {
    BadValue(BadValue),
    /// The file cannot be read or decoded.
    Fatal(Error),
}

pub type ColumnResult<'a> = Result<Vector<'a>, ColumnError>;

impl From<BadValue> for ColumnError {
    fn from(value: BadValue) -> Self {
        Self::BadValue(value)
    }
}

/// A list of entries that the rows of typed blocks refer to by index. Rows with the same index have the same value.
#[derive(Clone, Copy, PartialEq)]
pub struct Dictionary {
    /// Unique within the process.
    id: u64,
    pub len: usize,
}

impl Dictionary {
    pub fn new(len: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), len }
    }
}

pub trait TypedColumns: Any + Send + Sync {
    /// Returns the values of `column` at the indices `rows`, which may repeat and be in any order. The values need not
    /// have the schema's type: a file may store another type, and an invalid text field stays text until it is used.
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a>;

    /// Like `read_values`, for the scalar field at `path` in the struct `column`. Returns `None` unless the file stores
    /// the field as a separate leaf column.
    fn read_struct_field<'a>(
        &'a self,
        _column: usize,
        _path: &[&str],
        _rows: &[u32],
        _: &'a Bump,
    ) -> Option<ColumnResult<'a>> {
        None
    }

    /// If all values of `column` come from one dictionary, returns it and the index of each of `rows` in it. Columns
    /// with the same dictionary have the same indices.
    fn read_dictionary_indices(&self, _column: usize, _rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        None
    }
}

/// Columns whose rows are the entries of a dictionary, because views refer to each row many times.
pub struct DictionaryColumns(pub ArrayColumns, pub Dictionary);

impl TypedColumns for DictionaryColumns {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        self.0.read_values(column, rows, arena)
    }

    fn read_dictionary_indices(&self, _: usize, rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        Some((self.1, rows.to_vec()))
    }
}

/// Columns that are held in memory, all of the same length.
#[derive(Default)]
pub struct ArrayColumns(pub Vec<Array>);

impl ArrayColumns {
    pub fn memory_size(&self) -> usize {
        self.0.iter().map(Array::memory_size).sum()
    }

    /// Appends each of `arrays` to the column with the same index.
    pub fn append(&mut self, arrays: Vec<Array>) {
        self.0.resize_with(arrays.len(), Array::default);
        for (column, array) in self.0.iter_mut().zip(arrays) {
            column.append(array);
        }
    }
}

impl TypedColumns for ArrayColumns {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], _: &'a Bump) -> ColumnResult<'a> {
        Ok(self.0[column].gather(rows))
    }
}

/// Columns in which every value is NULL.
pub struct NullColumns;

impl TypedColumns for NullColumns {
    fn read_values<'a>(&'a self, _: usize, rows: &[u32], _: &'a Bump) -> ColumnResult<'a> {
        Ok(Vector::all_null(Type::Boolean, rows.len()))
    }
}

/// A view of `source` in which row `i` is the source's row `row_indices[i]`.
pub struct SelectedRows {
    source: Arc<dyn TypedColumns>,
    row_indices: Vec<u32>,
}

impl SelectedRows {
    pub fn create(source: &Arc<dyn TypedColumns>, row_indices: Vec<u32>) -> Arc<dyn TypedColumns> {
        if row_indices.first() == Some(&0) && is_consecutive(&row_indices) {
            return source.clone();
        }
        Arc::new(Self { source: source.clone(), row_indices })
    }

    fn map_rows(&self, rows: &[u32]) -> Cow<'_, [u32]> {
        match rows.first() {
            Some(&first) if is_consecutive(rows) => Cow::Borrowed(&self.row_indices[first as usize..][..rows.len()]),
            _ => rows.iter().map(|&row| self.row_indices[row as usize]).collect(),
        }
    }
}

impl TypedColumns for SelectedRows {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        self.source.read_values(column, &self.map_rows(rows), arena)
    }

    fn read_struct_field<'a>(
        &'a self,
        column: usize,
        path: &[&str],
        rows: &[u32],
        arena: &'a Bump,
    ) -> Option<ColumnResult<'a>> {
        self.source.read_struct_field(column, path, &self.map_rows(rows), arena)
    }

    fn read_dictionary_indices(&self, column: usize, rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        self.source.read_dictionary_indices(column, &self.map_rows(rows))
    }
}

/// For each output column, the index of its source and its index in that source.
pub type ColumnOrigins = Arc<[(usize, usize)]>;

/// A view that takes each column from one of two sources, such as the two sides of a join.
pub struct CombinedColumns {
    pub sources: [Arc<dyn TypedColumns>; 2],
    /// For each column, the index of its source and its index in that source.
    pub column_origins: ColumnOrigins,
}

impl TypedColumns for CombinedColumns {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        let (source_index, source_column) = self.column_origins[column];
        self.sources[source_index].read_values(source_column, rows, arena)
    }

    fn read_struct_field<'a>(
        &'a self,
        column: usize,
        path: &[&str],
        rows: &[u32],
        arena: &'a Bump,
    ) -> Option<ColumnResult<'a>> {
        let (source_index, source_column) = self.column_origins[column];
        self.sources[source_index].read_struct_field(source_column, path, rows, arena)
    }

    fn read_dictionary_indices(&self, column: usize, rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        let (source_index, source_column) = self.column_origins[column];
        self.sources[source_index].read_dictionary_indices(source_column, rows)
    }
}
