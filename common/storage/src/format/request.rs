//! The interface of the readers and writers of binary formats.

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Stream};
use hpipe_core::runtime::resources::{MB, Resources};
use hpipe_core::value::{Type, Value};
use hpipe_expr::RowGroupFilter;

/// The size of a written row group or stripe, as the sum of its values' logical sizes. It is fixed, so the file's bytes never depend on
/// `-S`. A writer buffers at most about this many bytes.
pub const ROW_GROUP_SIZE: usize = 16 * MB;

pub type ByteSink<'a> = &'a (dyn Fn(&[u8]) -> Result<()> + Sync);

/// An open file that declares its own columns, and is read as typed blocks.
pub trait BinaryFile: Send {
    fn columns(&self) -> &[Column];

    fn estimate_row_count(&self) -> usize;

    fn read(self: Box<Self>, request: ReadRequest, resources: &Resources) -> Stream;
}

/// The source of one output column of a scan.
#[derive(Clone)]
pub enum ColumnSource {
    /// The column's index in the file, and its type in the output rows.
    Stored(usize, Option<Type>),
    /// A partition value, or NULL for a column that is missing from the file or is not projected.
    Constant(Value<'static>),
}

pub struct ReadRequest {
    pub columns: Vec<ColumnSource>,
    pub filter: Option<RowGroupFilter>,
    /// See `Layout::needs_only_extremes`.
    pub needs_only_extremes: bool,
    /// A byte range of the file, and the file's size. If set, the row groups are treated as evenly spaced in the file,
    /// and only those that start within the range are read.
    pub split: Option<(std::ops::Range<u64>, u64)>,
}

impl ReadRequest {
    /// The distinct indices of the file columns that are read, in ascending order.
    pub fn list_stored_columns(&self) -> Vec<usize> {
        let get_index =
            |source: &ColumnSource| if let ColumnSource::Stored(index, _) = *source { Some(index) } else { None };
        Vec::from_iter(std::collections::BTreeSet::from_iter(self.columns.iter().filter_map(get_index)))
    }
}
