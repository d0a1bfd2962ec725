//! The metadata that `Statement::open` collects about the inputs and the target table.

use std::sync::Arc;

use hpipe_core::row::Column;
use hpipe_storage::input::{ExistingTableSample, Input, Layout, Source};
use hpipe_storage::table::{Manifest, ReadSet};
use serde::{Deserialize, Serialize};

/// The layout, size and splits of a scan's input.
#[derive(Serialize, Deserialize)]
pub struct ScanMetadata {
    pub layout: Arc<Layout>,
    pub size_bytes: Option<u64>,
    /// The table's manifest, if the input is exactly one table that has a `_table.json`.
    pub manifest: Option<Manifest>,
    /// Empty unless the plan or the engine needs splits, because listing them opens every large file.
    pub splits: Vec<FileSplit>,
    /// The open input. It is `None` in every process but the one that opened the statement.
    #[serde(skip)]
    pub input: Option<Input>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileSplit {
    /// The source, with a byte range if the split covers only part of it.
    pub source: Source,
    /// The index of `source` among the input's sources.
    pub source_index: usize,
    /// Whether the source can only be read sequentially, and so must be split while it is read.
    pub is_split_on_read: bool,
}

/// The state of the table that a statement writes to, at the time when the statement was opened.
#[derive(Default, Serialize, Deserialize)]
pub struct TargetTable {
    pub existing_manifest: Option<Manifest>,
    /// The table's definition, if a HiveQL script declared one.
    pub definition: Option<Manifest>,
    pub partition_columns: Vec<Column>,
    /// A sample row of the table, if another program wrote the table.
    pub table_sample: Option<ExistingTableSample>,
    #[serde(skip)]
    pub read_set: ReadSet,
}
