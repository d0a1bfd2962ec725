//! The syntax tree of a statement.

use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_expr::Expr;
use hpipe_storage::format::StorageFormat;
use hpipe_storage::table::Annotations;

use super::{Query, TableName};
use crate::hive_classes::{InputFormat, Serde};

pub enum Command {
    Query(Query),
    Insert(Vec<(Destination, Query)>),
    Explain {
        command: Box<Command>,
        is_analyze: bool,
    },
    Load {
        path: String,
        is_local: bool,
        target: TableTarget,
    },
    CreateTable(Box<CreateTableCommand>),
    CreateView(Box<CreateViewCommand>),
    CreateDatabase {
        name: String,
        comment: Option<String>,
        location: Option<String>,
        properties: BTreeMap<String, String>,
        on_conflict: OnConflict,
    },
    AlterDatabase {
        name: String,
        location: Option<String>,
        properties: BTreeMap<String, String>,
    },
    CreateMacro {
        name: String,
        parameters: Vec<Column>,
        body: Expr,
    },
    CreateFunction {
        name: String,
        class: String,
    },
    CreateScriptFunction {
        name: String,
        return_type: hpipe_core::value::Type,
        command: String,
    },
    DropFunction {
        name: String,
        is_macro: bool,
        has_if_exists: bool,
    },
    Drop {
        name: TableName,
        is_view: bool,
        has_if_exists: bool,
    },
    DropDatabase {
        name: String,
        has_if_exists: bool,
        cascades: bool,
    },
    Use(String),
    Truncate(TableName, PartitionValues),
    Alter(TableName, AlterAction),
    Show(ShowCommand),
    /// ANALYZE, TOUCH and CONCATENATE, which change no result.
    CheckTableExists(TableName),
}

/// What CREATE or ADD PARTITION does if the object exists already.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    /// For ALTER VIEW, which also fails if the view does not exist.
    ReplaceExisting,
    Fail,
    Ignore,
    Replace,
}

/// One entry of a `PARTITION (...)` clause.
pub struct PartitionValue {
    pub column: String,
    /// `None` for a dynamic partition column.
    pub value: Option<String>,
}

pub type PartitionValues = Vec<PartitionValue>;

pub struct TableTarget {
    pub name: TableName,
    pub partition: PartitionValues,
    /// The explicit column list. It is empty if the statement has none.
    pub columns: Vec<String>,
    pub overwrites: bool,
    pub has_if_not_exists: bool,
}

pub enum Destination {
    Table(TableTarget),
    Directory { path: String, is_local: bool, format: FileFormat },
}

/// `ROW FORMAT` and `STORED AS`.
#[derive(Clone)]
pub struct FileFormat {
    pub serde: Option<Serde>,
    pub input_format: Option<InputFormat>,
    /// The field delimiter if `properties` sets none.
    pub default_delimiter: u8,
    /// SERDEPROPERTIES, or the properties that the clauses of `ROW FORMAT DELIMITED` stand for.
    pub properties: BTreeMap<String, String>,
}

impl FileFormat {
    pub fn new(default_delimiter: u8) -> Self {
        Self { serde: None, input_format: None, default_delimiter, properties: BTreeMap::new() }
    }

    pub fn set_serde(&mut self, serde: Serde) {
        self.serde = Some(serde);
        self.default_delimiter = if serde == Serde::OpenCsv { b',' } else { 1 };
    }

    /// Returns `None` if neither clause names a format.
    pub fn resolve_storage(&self) -> Result<Option<StorageFormat>> {
        Ok(match (self.serde.map(Serde::get_storage), self.input_format) {
            (None | Some(StorageFormat::Text), Some(InputFormat::Binary(storage)))
                if self.serde.is_none_or(|serde| serde == Serde::LazySimple) =>
            {
                Some(storage)
            }
            (Some(storage), Some(InputFormat::Binary(input_storage))) if storage != input_storage => {
                return Err(usage!("the SerDe is for {storage}, but the file format is {input_storage}"));
            }
            (Some(storage), Some(InputFormat::SequenceFile | InputFormat::Lzo)) if storage.is_binary() => {
                return Err(usage!("the SerDe is for {storage}, but the file format holds text"));
            }
            (storage, input_format) => storage.or(input_format.map(|_| StorageFormat::Text)),
        })
    }
}

/// `CLUSTERED BY (columns) SORTED BY (...) INTO bucket_count BUCKETS`.
#[derive(Clone, Default)]
pub struct Clustering {
    pub columns: Vec<String>,
    /// The SORTED BY columns, as `(name, is_descending)`.
    pub sort_keys: Vec<(String, bool)>,
    pub bucket_count: u32,
}

#[derive(Clone, Default)]
pub struct ColumnList {
    pub columns: Vec<Column>,
    pub annotations: Annotations,
}

pub struct CreateViewCommand {
    pub name: TableName,
    pub columns: Vec<String>,
    /// The source text of `query`, and its offset in the statement.
    pub text: String,
    pub text_offset: usize,
    pub query: Query,
    pub properties: BTreeMap<String, String>,
    pub on_conflict: OnConflict,
}

pub struct CreateTableCommand {
    pub name: TableName,
    pub on_conflict: OnConflict,
    pub is_external: bool,
    pub is_temporary: bool,
    pub columns: Vec<Column>,
    /// In CREATE TABLE AS, a partition column may have no type.
    pub partition_columns: Vec<Column>,
    pub annotations: Annotations,
    pub clustering: Option<Clustering>,
    pub format: Option<FileFormat>,
    pub location: Option<String>,
    pub properties: BTreeMap<String, String>,
    pub like_table: Option<TableName>,
    pub query: Option<Query>,
}

pub enum AlterAction {
    Rename(TableName),
    /// Each partition is paired with its optional LOCATION.
    AddPartitions(Vec<(PartitionValues, Option<String>)>, OnConflict),
    /// Drops the partitions that satisfy any of the conditions.
    DropPartitions(Vec<Expr>),
    /// The old and the new partition values, in that order.
    RenamePartition([PartitionValues; 2]),
    /// The values are empty for the table's own location.
    SetLocation(PartitionValues, String),
    RepairPartitions {
        adds_missing: bool,
        drops_stale: bool,
    },
    ChangeDefinition {
        change: DefinitionChange,
        cascades: bool,
    },
}

#[derive(Clone)]
pub enum ColumnPosition {
    Unchanged,
    First,
    After(String),
}

#[derive(Clone)]
pub enum DefinitionChange {
    AddColumns(ColumnList),
    ReplaceColumns(ColumnList),

    ChangeColumn {
        name: String,
        column: Column,
        comment: Option<String>,
        position: ColumnPosition,
    },
    /// Changes the type of the partition column with this name.
    ChangePartitionColumn(Column),
    SetClustering(Clustering),
    SetTableProperties(BTreeMap<String, String>),
    SetSerdeProperties(BTreeMap<String, String>),
    UnsetProperties(Vec<String>),
    SetFormat(FileFormat),
    AddConstraint(String),
    DropConstraint(String),
}

pub enum ShowCommand {
    Databases(Option<String>),
    Tables {
        database: Option<String>,
        pattern: Option<String>,
    },
    Views {
        database: Option<String>,
        pattern: Option<String>,
    },
    CreateTable(TableName),
    Database(String),
    Details(TableName, PartitionValues),
    Functions(Option<String>),
    Function(String),
    Partitions(TableName, PartitionValues),
    Columns {
        name: TableName,
        has_types: bool,
    },
    /// The second field selects one property.
    Properties(TableName, Option<String>),
}

/// The default field delimiter of a text table: Ctrl-A.
pub const HIVE_DELIMITER: u8 = 1;
