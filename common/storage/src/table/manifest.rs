//! `_table.json`: the metadata that tools need to read a table. Every property that it declares is true of the whole
//! table.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::key::Key;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::row::{Column, Dialect, Schema};
use hpipe_core::value::nested::Separators;
use serde::{Deserialize, Serialize};

use super::names::MANIFEST;
use crate::codec::Codec;
use crate::format::{SerdeOptions, StorageFormat};

const MAX_FORMAT_VERSION: u64 = 3;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// `to_json` writes the lowest version that can describe the table.
    pub format_version: u64,
    /// The identity of a managed table of a warehouse. Without it, DROP TABLE deletes no files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed_id: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: StorageFormat,
    /// The data columns. Empty until a write has rows whose columns are known.
    pub columns: Vec<Column>,
    /// While `columns` is empty: the named columns of a write that had no rows. Readers use them, but they do not
    /// constrain later writes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expected_columns: Vec<Column>,
    pub dialect: Dialect,
    #[serde(default, skip_serializing_if = "is_default")]
    pub separators: Separators,
    #[serde(default, skip_serializing_if = "is_default")]
    pub serde: SerdeOptions,
    /// The minimum and maximum field count of a text row. Set once columns have been added or dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row_widths: Option<[usize; 2]>,
    /// In the manifest of a write: whether it may append columns after the table's existing ones.
    #[serde(skip)]
    pub adds_columns: bool,
    pub compression: Option<Codec>,
    pub partition_columns: Vec<Column>,
    /// The reducer count of the last write.
    #[serde(rename = "reducers")]
    pub reducer_count: u32,
    /// If present, each row is in the file whose reducer index equals the row's bucket, out of `reducer_count` buckets.
    pub buckets: Option<BucketSpec>,
    /// The keys by which every data file is sorted.
    pub sort_keys: Vec<Key>,
    /// Whether the concatenation of each partition's files is sorted too.
    pub files_in_order: bool,
    /// Hive's TBLPROPERTIES.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub properties: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Annotations,
    /// The location of each registered partition, by its path. `None` hides the directory of a dropped partition.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partition_locations: BTreeMap<PathBuf, Option<PathBuf>>,
}

/// The parts of a definition that change no result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Annotations {
    pub column_comments: BTreeMap<String, String>,
    /// The DDL of each constraint. None is enforced.
    pub constraints: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BucketSpec {
    pub hash: HashScheme,
    pub keys: Vec<Key>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl BucketSpec {
    /// Whether both specs assign every row to the same bucket, given equal bucket counts.
    fn has_same_assignment(&self, other: &Self) -> bool {
        let get_column_and_type = |key: &Key| (key.column_index, key.ty());
        self.hash == other.hash
            && self.keys.iter().map(get_column_and_type).eq(other.keys.iter().map(get_column_and_type))
    }
}

impl Manifest {
    pub fn new(dialect: Dialect, partition_columns: Vec<Column>) -> Self {
        Self {
            format_version: 1,
            managed_id: None,
            format: StorageFormat::Text,
            separators: Separators::default(),
            serde: SerdeOptions::default(),
            row_widths: None,
            adds_columns: false,
            columns: Vec::new(),
            expected_columns: Vec::new(),
            dialect,
            compression: None,
            partition_columns,
            reducer_count: 1,
            buckets: None,
            sort_keys: Vec::new(),
            files_in_order: false,
            properties: BTreeMap::new(),
            annotations: Annotations::default(),
            partition_locations: BTreeMap::new(),
        }
    }

    pub fn read(table: &Path) -> Result<Option<Self>> {
        let path = table.join(MANIFEST);
        // In an object store, a dropped table leaves an empty manifest.
        match crate::store::read(&path)? {
            Some(text) if text.is_empty() && crate::store::is_remote(table) => Ok(None),
            Some(text) => Self::parse(&text).map(Some).map_err(|error| error.context(path.display())),
            None => Ok(None),
        }
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        const ERROR_CONTEXT: &str = "not a valid table description";
        let version = serde_json::from_slice::<Versioned>(text).context(ERROR_CONTEXT)?.format_version;
        if version > MAX_FORMAT_VERSION {
            return Err(failure!(
                "the table has format version {version}, and this hpipe reads up to {MAX_FORMAT_VERSION}; upgrade hpipe"
            ));
        }
        let manifest: Self = serde_json::from_slice(text).context(ERROR_CONTEXT)?;
        match manifest.find_violation() {
            Some(violation) => Err(failure!("{ERROR_CONTEXT}: {violation}")),
            None => Ok(manifest),
        }
    }

    fn find_violation(&self) -> Option<&'static str> {
        let mut keys = self.buckets.iter().flat_map(|buckets| &buckets.keys).chain(&self.sort_keys);
        let column_count = if self.has_column_names() { self.columns.len() } else { 1_000_000 };
        if self.format_version == 0 || !(1..=i32::MAX as u32).contains(&self.reducer_count) {
            Some("format_version and reducers start at 1")
        } else if keys.any(|key| key.column_index >= column_count) {
            Some("a key names a column that the table does not have")
        } else if self.partition_columns.iter().any(|column| column.name.is_none()) {
            Some("a partition column has no name")
        } else {
            self.dialect.find_conflict()
        }
    }

    pub fn to_json(&self) -> String {
        let is_version_1_column =
            |column: &Column| column.ty.is_none_or(|ty| ty == ty.to_physical()) && is_default(&column.representation);
        let fits_version_1 = self.format.is_text()
            && is_default(&self.separators)
            && self.row_widths.is_none()
            && self.properties.is_empty()
            && self.get_known_columns().iter().chain(&self.partition_columns).all(is_version_1_column);
        let format_version =
            if !is_default(&self.serde) || !self.partition_locations.is_empty() || !self.discovers_partitions() {
                3
            } else if fits_version_1 {
                1
            } else {
                2
            };
        let versioned = Self { format_version, ..self.clone() };
        serde_json::to_string_pretty(&versioned).expect("a manifest is always serializable") + "\n"
    }

    /// Replaces the columns, and widens `row_widths` so that the existing text files remain readable.
    #[must_use]
    pub fn with_columns(&self, columns: Vec<Column>) -> Self {
        let old_column_count = self.columns.len();
        let [old_min, old_max] = self.row_widths.unwrap_or([old_column_count, old_column_count]);
        let min_width = old_min.min(columns.len());
        let max_width = old_max.max(columns.len());
        let has_mixed_widths = old_column_count > 0 && min_width < max_width && self.format.is_text();
        let row_widths = has_mixed_widths.then_some([min_width, max_width]);
        Self { columns, row_widths, ..self.clone() }
    }

    /// The settings that determine how the rows of a data file are parsed, for comparing two manifests.
    pub fn get_read_settings(&self) -> impl PartialEq {
        (self.format, &self.dialect, self.separators, &self.serde, self.get_known_columns(), &self.partition_columns)
    }

    /// Compares the table definitions, ignoring the fields that each write sets, such as `compression`.
    pub fn has_same_definition(&self, other: &Self) -> bool {
        self.get_read_settings() == other.get_read_settings()
            && (&self.properties, &self.buckets, &self.sort_keys, &self.partition_locations)
                == (&other.properties, &other.buckets, &other.sort_keys, &other.partition_locations)
    }

    /// The property that makes the format's files match the table's columns by position instead of by name.
    pub fn get_positional_property(&self) -> Option<&'static str> {
        match self.format {
            StorageFormat::Parquet => Some("parquet.column.index.access"),
            StorageFormat::Orc => Some("orc.force.positional.evolution"),
            StorageFormat::Text | StorageFormat::Jsonl | StorageFormat::Avro => None,
        }
    }

    /// Whether `compression` applies inside the files, and so does not appear in their names.
    pub fn has_internal_compression(&self) -> bool {
        self.format.is_binary() || self.serde.is_sequence_file
    }

    /// Whether a directory of the table is a partition even if it is not in `partition_locations`.
    pub fn discovers_partitions(&self) -> bool {
        !self.has_property("discover.partitions", "false")
    }

    /// `value` is compared case-insensitively.
    pub fn has_property(&self, name: &str, value: &str) -> bool {
        self.properties.get(name).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    }

    pub fn has_column_names(&self) -> bool {
        self.columns.iter().any(|column| column.name.is_some())
    }

    /// Returns `columns`, or `expected_columns` if `columns` is empty.
    pub fn get_known_columns(&self) -> &[Column] {
        if self.columns.is_empty() { &self.expected_columns } else { &self.columns }
    }

    /// The manifest that a write records if it produces no rows.
    #[must_use]
    pub fn without_rows(&self) -> Self {
        let expected_columns = if self.has_column_names() { self.columns.clone() } else { Vec::new() };
        Self { columns: Vec::new(), expected_columns, ..self.clone() }
    }

    pub fn schema(&self) -> Schema {
        let columns = self.get_known_columns().to_vec();
        Schema { is_exact: columns.iter().any(|column| column.name.is_some()), columns, ..Schema::default() }
    }

    pub fn describe_keys(&self, keys: &[Key]) -> String {
        keys.iter().map(|key| key.describe(&self.schema())).collect::<Vec<_>>().join(",")
    }

    pub fn describe_buckets(&self) -> Option<String> {
        let BucketSpec { hash, keys } = self.buckets.as_ref()?;
        Some(format!("{} by {} (--hash {hash})", self.reducer_count, self.describe_keys(keys)))
    }

    /// Whether `keys` is a prefix of the table's sort keys.
    pub fn is_sorted_by(&self, keys: &[Key]) -> bool {
        keys.len() <= self.sort_keys.len() && keys.iter().zip(&self.sort_keys).all(|(a, b)| a.has_same_ordering(b))
    }

    /// Whether rows with equal `keys` are adjacent in each file. Floating-point keys are excluded, because -0.0 and 0.0
    /// sort separately but form one group.
    pub fn is_grouped_by(&self, keys: &[Key]) -> bool {
        !keys.is_empty() && !keys.iter().any(|key| key.ty().is_floating_point()) && self.is_sorted_by(keys)
    }

    /// Returns the manifest of this table after `write` is added to it. Fails if `write` is incompatible with the
    /// table.
    pub fn merge_write(&self, write: &Self) -> Result<Self> {
        let mismatch_error = |property: &str, table_value: String, write_value: Option<String>| {
            let write_value = write_value.filter(|text| !text.is_empty()).unwrap_or_else(|| "none".into());
            let table_value = if table_value.is_empty() { "none".into() } else { table_value };
            Err(failure!("the table has {property}: {table_value}; this write has: {write_value}"))
        };
        if !Column::are_compatible(&self.partition_columns, &write.partition_columns) {
            return mismatch_error(
                "partition columns",
                describe_columns(&self.partition_columns),
                Some(describe_columns(&write.partition_columns)),
            );
        }
        let columns = match (&self.columns[..], &write.columns[..]) {
            ([], known) | (known, []) => known.to_vec(),
            (old, new) if Column::are_compatible(old, new) => old.to_vec(),
            (old, new)
                if new.get(..old.len()).is_some_and(|prefix| Column::are_compatible(old, prefix))
                    && self.has_column_names()
                    && write.has_column_names() =>
            {
                if !write.adds_columns {
                    return mismatch_error("columns", describe_columns(old), Some(describe_columns(new)))
                        .map_err(|error| error.hint("--add-columns adds the others"));
                }
                [old, &new[old.len()..]].concat()
            }
            (old, new) => return mismatch_error("columns", describe_columns(old), Some(describe_columns(new))),
        };
        if self.format != write.format {
            return mismatch_error("the format", self.format.to_string(), Some(write.format.to_string()));
        }
        if self.dialect != write.dialect {
            return mismatch_error("the dialect", self.dialect.describe(), Some(write.dialect.describe()));
        }
        if !self.serde.has_same_encoding(&write.serde) {
            let [table_options, write_options] =
                [self, write].map(|manifest| serde_json::to_string(&manifest.serde).unwrap_or_default());
            return mismatch_error("the SerDe options", table_options, Some(write_options));
        }
        if let Some(buckets) = &self.buckets
            && !write
                .buckets
                .as_ref()
                .is_some_and(|new| new.has_same_assignment(buckets) && self.reducer_count == write.reducer_count)
        {
            return mismatch_error("buckets", self.describe_buckets().unwrap_or_default(), write.describe_buckets());
        }
        if !write.is_sorted_by(&self.sort_keys) {
            return mismatch_error(
                "sort keys",
                self.describe_keys(&self.sort_keys),
                Some(write.describe_keys(&write.sort_keys)),
            );
        }
        let expected_columns = if !columns.is_empty() {
            Vec::new()
        } else if !write.expected_columns.is_empty() {
            write.expected_columns.clone()
        } else {
            self.expected_columns.clone()
        };
        Ok(Self {
            expected_columns,
            reducer_count: write.reducer_count,
            compression: write.compression,
            files_in_order: self.files_in_order && write.files_in_order,
            ..self.with_columns(columns)
        })
    }
}

pub fn describe_columns(columns: &[Column]) -> String {
    let schema = Schema::exact(columns.to_vec());
    let describe_column = |(index, column): (usize, &Column)| {
        schema.name(index) + &column.ty.map(|ty| format!(":{ty}")).unwrap_or_default()
    };
    columns.iter().enumerate().map(describe_column).collect::<Vec<_>>().join(", ")
}
