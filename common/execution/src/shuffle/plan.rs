//! Validates a `ShuffleSpec` against the input and the existing table, and resolves its defaults.

use hpipe_core::error::MessageStyle;
use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::key::{Key, KeySpec, bind_keys};
use hpipe_core::row::{Column, Dialect, Format, Schema};
use hpipe_core::value::Type;
use hpipe_core::{failure, usage};
use hpipe_storage::codec::Codec;
use hpipe_storage::input::ExistingTableSample;
use hpipe_storage::output::{FloatFormat, OutputFormat, WriteOptions};
use hpipe_storage::table::{BucketSpec, Manifest, Mode};

use super::partition::{PartitionSpec, Partitioning};
use crate::script::{Script, ScriptSpec, Task};
use crate::select::{Query, Select};

/// The maximum reducer count, which follows from the six digits of the reducer number in a file name.
pub const MAX_REDUCERS: u32 = 1_000_000;
/// The partition limit under `--strict`.
pub const STRICT_MAX_PARTITIONS: usize = 1000;

/// Returns Hive's default reducer count: one for every 256 MB of `input_bytes`.
pub fn estimate_reducer_count(input_bytes: u64) -> u32 {
    estimate_reducer_count_with_limits(input_bytes, None, None)
}

/// Estimates the reducer count for `input_bytes`. `bytes_per_reducer` and `max_reducers` default to Hive's 256 MB and
/// 1009.
pub fn estimate_reducer_count_with_limits(
    input_bytes: u64,
    bytes_per_reducer: Option<u64>,
    max_reducers: Option<u64>,
) -> u32 {
    input_bytes
        .div_ceil(bytes_per_reducer.unwrap_or(256_000_000))
        .min(max_reducers.unwrap_or(1009))
        .clamp(1, MAX_REDUCERS.into()) as u32
}

/// The options of a shuffle, before they are bound to a schema.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct ShuffleSpec {
    pub reducer_count: Option<u32>,
    pub hash_keys: Vec<KeySpec>,
    pub scheme: Option<HashScheme>,
    pub sort_keys: Vec<KeySpec>,
    /// Whether rows are range-partitioned by `sort_keys` (ORDER BY), rather than only sorted within each file (SORT
    /// BY).
    pub is_range_partitioned: bool,
    /// Whether to reject untyped sort keys that hold numbers. It is false if an earlier stage has already checked them.
    pub check_untyped_keys: bool,
    pub limit: Option<u64>,
    pub partition_by: Vec<PartitionSpec>,
    pub max_partitions: usize,
    pub max_files: usize,
    pub script: Option<ScriptSpec>,
    /// The query applied to each reducer's rows before they are piped to `script`.
    pub script_input: Query,
    /// The number of trailing columns that are used only as keys, and are not written.
    pub hidden_key_count: usize,
    pub mode: Mode,
    /// Whether the write may add columns to the existing table (`--add-columns`).
    pub adds_columns: bool,
    /// Whether each task of a distributed write may write its own file, instead of one file for each reducer.
    pub allows_file_per_task: bool,
}

impl Default for ShuffleSpec {
    fn default() -> Self {
        Self {
            reducer_count: None,
            hash_keys: Vec::new(),
            scheme: None,
            sort_keys: Vec::new(),
            is_range_partitioned: false,
            check_untyped_keys: true,
            limit: None,
            partition_by: Vec::new(),
            max_partitions: 10_000,
            max_files: 100_000,
            script: None,
            script_input: Query::default(),
            hidden_key_count: 0,
            mode: Mode::Create,
            adds_columns: false,
            allows_file_per_task: false,
        }
    }
}

impl ShuffleSpec {
    /// Whether the whole table is replaced, so that the output need not match its current schema or layout.
    pub fn redefines_table(&self) -> bool {
        self.mode == Mode::OverwriteAll && !self.partition_by.iter().any(PartitionSpec::is_static)
    }
}

/// The target table, write options and input properties against which a `ShuffleSpec` is planned.
pub struct ShuffleContext<'a> {
    pub existing_manifest: Option<&'a Manifest>,
    /// The table's definition from a HiveQL script. Unlike `existing_manifest`, it applies even if the whole table is
    /// replaced.
    pub definition: Option<&'a Manifest>,
    /// The partition columns of the existing table, with or without a manifest.
    pub partition_columns: &'a [Column],
    /// A sample row of the existing table, if another program wrote the table.
    pub table_sample: Option<&'a ExistingTableSample>,
    pub input_size: Option<u64>,
    /// The output dialect if neither the options nor the table specify one.
    pub default_dialect: &'a Dialect,
    pub write_options: &'a WriteOptions,
    /// The number of trailing columns that are computed keys, and are not written.
    pub hidden_column_count: usize,
}

impl ShuffleContext<'_> {
    /// Returns a manifest with the format, dialect and compression in which to write rows of `schema`.
    fn resolve_file_format(
        &self,
        schema: &Schema,
        default_dialect: &Dialect,
        existing: Option<&Manifest>,
    ) -> Result<Manifest> {
        let write_options = self.write_options;
        if write_options.path.is_none() {
            return Ok(Manifest::new(write_options.resolve_operator_dialect(default_dialect)?, Vec::new()));
        }
        if write_options.float_format == Some(FloatFormat::Plain) {
            return Err(usage!("--float-format plain does not apply to a table, whose numbers have Hive's format"));
        }
        if let Some(output_format @ (OutputFormat::Typed | OutputFormat::Pretty)) = write_options.format {
            return Err(usage!(
                "a table cannot be {}, and its _table.json has the names and types",
                format!("{output_format:?}").to_lowercase()
            ));
        }
        let existing_format = existing.map(|table| table.format).or(self.table_sample.map(|row| row.storage));
        // Without `--to`, the format of the existing files takes precedence over the directory name's extension.
        let format = if write_options.format.is_some() {
            write_options.resolve_storage(schema)
        } else {
            existing_format.or(write_options.resolve_storage(schema))
        }
        .unwrap_or_default();
        let mut dialect =
            match existing.map(|table| table.dialect.clone()).or_else(|| self.table_sample?.detect_dialect()) {
                _ if !format.is_text() => Dialect::lossless(),
                Some(table_dialect) => write_options.override_dialect(&table_dialect)?,
                None => write_options.resolve_text_dialect(default_dialect)?,
            };
        dialect.nulls = dialect.nulls.to_output_only();
        let serde = existing.map(|table| table.serde.clone()).unwrap_or_default();
        serde.validate_writable()?;
        let compression =
            write_options.resolve_codec(format, existing.map_or(format.default_codec(), |table| table.compression))?;
        if !format.is_binary()
            && let Some(codec @ (Codec::Xz | Codec::Lz4)) = compression
        {
            return Err(usage!(
                "Hive and Spark could not read a table of {} files; use zstd or snappy",
                codec.extension()
            ));
        }
        let separators = existing.map(|table| table.separators).unwrap_or_default();
        let properties = existing.map(|table| table.properties.clone()).unwrap_or_default();
        let compression = if serde.requires_lzo { Some(Codec::Lzo) } else { compression };
        let annotations = existing.map(|table| table.annotations.clone()).unwrap_or_default();
        Ok(Manifest {
            format,
            compression,
            separators,
            serde,
            properties,
            annotations,
            ..Manifest::new(dialect, Vec::new())
        })
    }
}

#[derive(Clone, PartialEq)]
pub enum Routing {
    Hash(BucketSpec),
    RoundRobin,
    Ranges,
    /// The engine has already routed all rows to this reducer.
    Fixed(u32),
}

#[derive(Clone)]
pub struct Shuffle {
    pub input_format: Format,
    pub allows_file_per_task: bool,
    /// The format of the rows that are sorted and passed to files or scripts. It has no partition columns.
    pub stored_format: Format,
    /// The columns of `stored_format` that are computed keys. They are dropped after the sort.
    pub(super) hidden_columns: Range<usize>,
    /// The schema that readers of the table rely on, to which written rows must conform.
    pub(super) table_schema: Schema,
    pub reducer_count: u32,
    pub routing: Routing,
    /// The sort keys, with column indices into `stored_format`.
    pub sort_keys: Vec<Key>,
    pub check_untyped_keys: bool,
    /// The sort keys that `validate_untyped_keys` checks, with column indices into `input_format`.
    pub(super) keys_to_validate: Vec<Key>,
    pub limit: Option<u64>,
    pub partitioning: Partitioning,
    max_partitions: usize,
    max_files: usize,
    pub script: Option<Arc<Script>>,
    pub script_input: Arc<Select>,
    pub codec: Option<Codec>,
    pub mode: Mode,
    /// Whether the rows are appended to another program's table, which gets no manifest.
    pub(super) appends_to_unmanaged_table: bool,
    /// The manifest that describes the files to be written.
    pub manifest: Manifest,
    /// The job properties passed to every reducer script.
    pub task_template: Task,
}

impl Shuffle {
    pub fn plan(spec: &ShuffleSpec, input: &Format, context: &ShuffleContext) -> Result<Self> {
        let is_redefined = spec.redefines_table();
        let partitioning = Partitioning::bind(
            &spec.partition_by,
            &input.schema,
            if is_redefined { &[] } else { context.partition_columns },
        )?;
        let existing = if is_redefined { context.definition } else { context.definition.or(context.existing_manifest) };
        let keys = ShuffleKeys::resolve(spec, input, &partitioning, existing)?;
        if spec.scheme.is_some() && keys.buckets.is_none() && !input.schema.has_no_rows {
            return Err(usage!("--hash needs keys to hash, from -k or --cluster-by"));
        }
        let has_no_routing_keys = keys.buckets.is_none() && !keys.is_range_partitioned;
        let reducer_count = match (spec.reducer_count, existing, context.input_size) {
            (Some(reducer_count), ..) => reducer_count,
            (None, ..) if has_no_routing_keys && !spec.partition_by.is_empty() => 1,
            (None, Some(table), _) => table.reducer_count,
            (None, None, Some(size)) => estimate_reducer_count(size),
            (None, None, None) => {
                return Err(usage!("the size of a stream is unknown, so give the number of reducers with -n"));
            }
        };

        let mut data_format = Format { schema: partitioning.remove_dynamic_columns(&input.schema)?, ..input.clone() };
        let hidden_columns =
            data_format.schema.columns.len() - context.hidden_column_count..data_format.schema.columns.len();
        let reducer_format = remove_hidden_columns(&data_format, &hidden_columns);
        let script_input = Arc::new(spec.script_input.bind(&reducer_format, None)?);
        let script = spec.script.as_ref().map(|script| script.bind_input(&script_input.format));
        let (output_schema, default_dialect) =
            script.as_ref().map_or((&reducer_format.schema, context.default_dialect), |script| {
                (&script.output_format.schema, &script.output_format.dialect)
            });
        let mut manifest = Manifest {
            reducer_count,
            adds_columns: spec.adds_columns,
            ..context.resolve_file_format(output_schema, default_dialect, existing)?
        };
        manifest.partition_columns.clone_from(&partitioning.columns);
        let dialect = manifest.dialect.clone();
        let codec = manifest.compression;
        let to_data_keys = |keys: &[Key]| -> Vec<Key> {
            keys.iter()
                .filter_map(|key| Some(Key { column_index: partitioning.to_data_index(key.column_index)?, ..*key }))
                .collect()
        };
        let sort_keys = to_data_keys(&keys.sort_keys);
        if keys.is_range_partitioned && sort_keys.is_empty() {
            return Err(usage!("--order-by needs a key that is not a partition column"));
        }

        if let Some(script) = &script {
            partitioning.validate_distinct_names(&script.output_format.schema)?;
            manifest.columns = script.output_format.schema.columns.clone();
        } else {
            partitioning.validate_distinct_names(&data_format.schema)?;
            // The manifest records a key only if its values hash and sort identically when they are read back.
            let is_preserved = |key: &Key| {
                let ty = input.schema.column(key.column_index).stored_type();
                let changes_representation =
                    (!manifest.format.is_text() && ty.to_physical() != Type::String) || ty.is_temporal();
                let is_hidden =
                    partitioning.to_data_index(key.column_index).is_some_and(|index| hidden_columns.contains(&index));
                !is_hidden && !ty.is_nested() && (!changes_representation || key.ty() != Type::String)
            };
            let is_bucketing_preserved = |buckets: &BucketSpec| {
                buckets
                    .keys
                    .iter()
                    .all(|key| is_preserved(key) && partitioning.to_data_index(key.column_index).is_some())
            };
            let preserved_sort_keys =
                to_data_keys(&keys.sort_keys.iter().copied().take_while(is_preserved).collect::<Vec<_>>());
            manifest.buckets = keys
                .buckets
                .clone()
                .filter(is_bucketing_preserved)
                .map(|buckets| BucketSpec { keys: to_data_keys(&buckets.keys), ..buckets });
            manifest.columns = reducer_format.schema.columns.clone();
            manifest.files_in_order = keys.is_range_partitioned && !preserved_sort_keys.is_empty();
            manifest.sort_keys = preserved_sort_keys;
            let storage_dialect = match data_format.schema.has_nested_column() {
                _ if manifest.serde.has_field_encoding() => Dialect::lossless(),
                true => dialect.with_json_support(),
                false => dialect,
            };
            data_format = data_format.into_dialect(&storage_dialect);
            data_format.schema.columns.iter_mut().for_each(Column::reset_decimal_comma);
        }
        for column in &mut manifest.columns {
            *column = column.to_stored();
        }
        let merged_manifest = existing
            .map_or_else(|| Ok(manifest.clone()), |table| table.merge_write(&manifest))
            .map_err(|error| error.hint("to change that, write the whole table again with --overwrite=all"))?;
        if let Some(table) = context.definition.filter(|table| table.has_column_names()) {
            (manifest.columns, manifest.partition_columns) = (table.columns.clone(), table.partition_columns.clone());
        }
        // Readers append partition values after the last column, so all rows of a partitioned table need the same
        // column count.
        let is_exact = !merged_manifest.columns.is_empty()
            && (merged_manifest.has_column_names()
                || !merged_manifest.partition_columns.is_empty()
                || !merged_manifest.format.is_text());
        let mut table_schema = Schema { is_exact, ..Schema::exact(merged_manifest.columns) };
        let has_no_rows = input.schema.has_no_rows;
        if let Some(row) = context.table_sample {
            table_schema = Schema::exact(row.resolve_columns(
                &Schema { has_no_rows, ..table_schema },
                manifest.format,
                &manifest.dialect,
            )?);
        }
        if context.write_options.path.is_some() && (existing.is_none() || !manifest.format.is_text()) {
            context.write_options.validate(manifest.format, &Schema { has_no_rows, ..table_schema.clone() })?;
        }

        let is_hashed_as_text = |key: &&Key| {
            keys.buckets
                .iter()
                .flat_map(|buckets| &buckets.keys)
                .any(|hash_key| hash_key.column_index == key.column_index && hash_key.declared_type.is_none())
        };
        let validated_keys = keys
            .sort_keys
            .iter()
            .filter(|key| {
                spec.check_untyped_keys
                    && !is_hashed_as_text(key)
                    && partitioning.to_data_index(key.column_index).is_some()
            })
            .copied()
            .collect();
        let routing = if keys.is_range_partitioned {
            Routing::Ranges
        } else {
            keys.buckets.map_or(Routing::RoundRobin, Routing::Hash)
        };
        let shuffle = Self {
            input_format: input.clone(),
            allows_file_per_task: spec.allows_file_per_task,
            stored_format: data_format,
            hidden_columns,
            table_schema,
            reducer_count,
            routing,
            sort_keys,
            check_untyped_keys: spec.check_untyped_keys,
            keys_to_validate: validated_keys,
            limit: spec.limit,
            partitioning,
            max_partitions: spec.max_partitions,
            max_files: spec.max_files.min(u32::MAX as usize),
            script,
            script_input,
            codec,
            mode: spec.mode,
            appends_to_unmanaged_table: context.table_sample.is_some() && spec.mode == Mode::Append,
            manifest,
            task_template: Task::default(),
        };
        shuffle.validate_partition_count(1)?;
        Ok(shuffle)
    }

    /// The format of the reducers' input: `stored_format` without the hidden columns.
    pub fn build_reducer_format(&self) -> Format {
        remove_hidden_columns(&self.stored_format, &self.hidden_columns)
    }

    /// The sort keys, with column indices into `input_format`.
    pub fn get_input_sort_keys(&self) -> Vec<Key> {
        self.sort_keys
            .iter()
            .map(|key| Key { column_index: self.partitioning.to_input_index(key.column_index), ..*key })
            .collect()
    }

    pub(super) fn validate_partition_count(&self, partition_count: usize) -> Result<()> {
        let (partitions_option, files_option) = match self.input_format.message_style {
            MessageStyle::Sql => ("hive.exec.max.dynamic.partitions", "hive.exec.max.created.files"),
            MessageStyle::CommandLine if self.max_partitions == STRICT_MAX_PARTITIONS => {
                ("--max-partitions (which --strict holds to 1000)", "--max-files")
            }
            MessageStyle::CommandLine => ("--max-partitions", "--max-files"),
        };
        if partition_count > self.max_partitions && !self.partitioning.dynamic_column_indexes.is_empty() {
            return Err(failure!(
                "there are more than {} partitions; if the column is the right one, raise {partitions_option}",
                self.max_partitions
            ));
        }
        if partition_count * self.reducer_count as usize > self.max_files {
            return Err(failure!(
                "there would be more than {} files, at {} for each partition; if that is meant, raise {files_option}",
                self.max_files,
                self.reducer_count
            ));
        }
        Ok(())
    }
}

fn remove_hidden_columns(format: &Format, hidden_columns: &Range<usize>) -> Format {
    let mut visible_format = format.clone();
    visible_format.schema.columns.truncate(hidden_columns.start);
    visible_format
}

/// A shuffle's keys, with column indices into the input.
struct ShuffleKeys {
    buckets: Option<BucketSpec>,
    sort_keys: Vec<Key>,
    is_range_partitioned: bool,
}

impl ShuffleKeys {
    fn resolve(
        spec: &ShuffleSpec,
        input: &Format,
        partitioning: &Partitioning,
        existing: Option<&Manifest>,
    ) -> Result<Self> {
        // With a script, the table's keys refer to the script's output columns, so they cannot be the default keys for
        // its input.
        let table = if spec.script.is_none() { existing } else { None };
        let table_buckets = table.and_then(|table| table.buckets.as_ref());
        let resolve_keys = |key_specs: &[KeySpec], table_keys: &[Key]| -> Result<Vec<Key>> {
            let table_keys: Vec<Key> = table_keys
                .iter()
                .map(|key| Key { column_index: partitioning.to_input_index(key.column_index), ..*key })
                .collect();
            let mut keys = bind_keys(key_specs, &input.schema)?;
            // An input with no rows and no header cannot resolve a column name, so the table's keys are used.
            if keys.is_empty() || (input.schema.has_no_rows && keys.iter().any(|key| !key.is_positional)) {
                return Ok(table_keys);
            }
            for key in &mut keys {
                key.inherit_type(&table_keys);
            }
            Ok(keys)
        };
        let hash_keys = resolve_keys(&spec.hash_keys, table_buckets.map_or(&[], |buckets| &buckets.keys))?;
        let sort_keys = resolve_keys(&spec.sort_keys, table.map_or(&[], |table| &table.sort_keys))?;
        let hash = spec.scheme.or(table_buckets.map(|buckets| buckets.hash)).unwrap_or_default();
        let keys =
            hash_keys.into_iter().map(|key| Key::ascending(key.column_index, key.declared_type)).collect::<Vec<_>>();
        let buckets = (!keys.is_empty() && !spec.is_range_partitioned).then_some(BucketSpec { hash, keys });
        let is_ordered_table =
            spec.sort_keys.is_empty() && buckets.is_none() && table.is_some_and(|table| table.files_in_order);
        Ok(Self {
            buckets,
            is_range_partitioned: (spec.is_range_partitioned || is_ordered_table) && !sort_keys.is_empty(),
            sort_keys,
        })
    }
}
