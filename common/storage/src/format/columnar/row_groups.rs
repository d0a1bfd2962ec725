//! The interface and helpers shared by the Parquet and ORC readers.

use std::io::{self, BufReader};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, FieldRef};
use bytes::Bytes;
use hpipe_core::error::{Error, Result};
use hpipe_core::row::Column;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::value::Type;
use hpipe_expr::ColumnStatistics;

use super::paged_column::PagedColumn;
use super::values::ValueReader;
use crate::store::{ByteSource, SequentialReader};

pub type Decoder = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// A file's row groups, which ORC calls stripes.
pub trait RowGroups: Send + Sync {
    fn columns(&self) -> &[Column];

    /// Returns the converter for the file's values, which depends on the writer's calendar and time zone.
    fn get_value_reader(&self) -> &ValueReader;

    fn get_row_counts(&self) -> Vec<usize>;

    /// Estimates the memory needed to read `columns` of the row group with index `group`.
    fn estimate_sizes(&self, group: usize, columns: &[usize]) -> SizeEstimate;

    /// The value range of `column` in row group `group`, from the file's statistics.
    fn get_value_range(&self, group: usize, column: usize) -> ColumnStatistics;

    /// Returns a reader that decodes the values of type `ty` on demand. They are the leaf at `leaf_offset` among those of
    /// `column` in row group `group`. Returns `None` if they need `create_decoder`.
    fn create_paged_column(
        &self,
        _group: usize,
        _column: usize,
        _leaf_offset: usize,
        _ty: Type,
    ) -> Option<PagedColumn> {
        None
    }

    /// Creates a decoder for `columns` of row group `group`, which yields up to `batch_rows` rows in each batch.
    /// `columns` must be in ascending order.
    fn create_decoder(&self, group: usize, columns: &[usize], batch_rows: usize) -> Result<Decoder>;
}

pub struct SizeEstimate {
    /// The size of the decoded values.
    pub decoded_bytes: usize,
    /// The working memory of the decoders.
    pub decoder_bytes: usize,
    /// Whether the decoders hold all of `decoder_bytes` until the group's last row, when the next group's have started.
    pub is_held_to_end: bool,
}

pub const MAX_SCHEMA_DEPTH: usize = 200;

pub fn schema_depth_error() -> Error {
    hpipe_core::failure!("its schema is nested more than {MAX_SCHEMA_DEPTH} deep")
}

pub fn convert_library_error(error: impl std::fmt::Display) -> Error {
    hpipe_core::failure!("{error}")
}

/// Copies `field`, replacing each leaf type for which `replace` returns a type.
pub fn replace_leaf_types(field: &FieldRef, replace: &dyn Fn(&DataType) -> Option<DataType>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::List(element) => DataType::List(replace_leaf_types(element, replace)),
        DataType::Map(entry, is_sorted) => DataType::Map(replace_leaf_types(entry, replace), *is_sorted),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| replace_leaf_types(field, replace)).collect())
        }
        DataType::Union(members, mode) => DataType::Union(
            members.iter().map(|(id, member)| (id, replace_leaf_types(member, replace))).collect(),
            *mode,
        ),
        leaf => replace(leaf).unwrap_or_else(|| leaf.clone()),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

/// Adapts a `ByteSource` to the `ChunkReader` traits of the `parquet` and `orc_rust` crates.
#[derive(Clone)]
pub struct ChunkSource(pub Arc<dyn ByteSource>);

impl ChunkSource {
    pub fn read_bytes(&self, start: u64, len: u64) -> io::Result<Bytes> {
        if start.checked_add(len).is_none_or(|end| end > self.0.size()) {
            return Err(io::Error::other(format!("{len} bytes at offset {start} extend past the end of the file")));
        }
        STATS.bytes_in.add(len as usize);
        let mut bytes = vec![0; len as usize];
        self.0.read_at(&mut bytes, start)?;
        Ok(bytes.into())
    }

    pub fn create_reader(&self, start: u64) -> BufReader<SequentialReader> {
        BufReader::new(SequentialReader { source: self.0.clone(), offset: start })
    }
}
