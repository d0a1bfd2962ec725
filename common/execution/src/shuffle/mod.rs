//! DISTRIBUTE BY, SORT BY and dynamic partitions: distributes rows among the files of a table.
//!
//! Every row gets a file ID, `partition_id * reducer_count + reducer`. For SORT BY, the ID is prepended to the row as a
//! tag, and all rows pass through one sorter. Rows are then written directly to their files, or spooled if each file
//! must first pass through a script or a compressor. If there are many large files, they are instead written unsorted
//! and then sorted in place.

mod frequent_keys;
mod in_place;
mod partition;
mod plan;
mod registry;
mod route;
mod scatter;
mod typed_write;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use partition::{PartitionSpec, parse_partition_specs};
pub use plan::{
    MAX_REDUCERS, Routing, STRICT_MAX_PARTITIONS, Shuffle, ShuffleContext, ShuffleSpec, estimate_reducer_count,
    estimate_reducer_count_with_limits,
};
pub use scatter::DestinationGrouper;
use scatter::spool_by_file;

use self::registry::PartitionRegistry;
use self::scatter::{ScatterTarget, scatter_rows};
use super::script::{Task, TaskFn, get_task_concurrency, run_tasks_ordered};
use super::select::drop_columns;
use super::sort::{RecycledRun, RowLimit, sort_with_limit};
use super::spool::{SpooledRows, create_input_factory, stream_spooled_rows};
use hpipe_core::error::{Result, ResultExt};
use hpipe_core::key::hash::HashScheme;
use hpipe_core::key::{KeyEncoder, check_untyped_keys};
use hpipe_core::row::{Relation, Stream};
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_storage::format::{ROW_GROUP_SIZE, StorageFormat};
use hpipe_storage::output::{Destination, Encoding, StagedOutput, build_empty_header};
use hpipe_storage::table::names::{ReducerFile, SUCCESS};
use hpipe_storage::table::{Change, Mode, ReadSet, Staging, validate_writable};

/// The partitions that one or more calls of `write_files` have written to the staging directory.
#[derive(Default)]
pub struct WriteSummary {
    pub partitions: Vec<PathBuf>,
    pub has_rows: bool,
}

impl Shuffle {
    /// Returns `rows` with a check that fails if an untyped sort key holds numbers, which would be sorted as text.
    pub fn validate_untyped_keys(&self, rows: Stream) -> Stream {
        check_untyped_keys(rows, &self.input_format, &self.keys_to_validate, true)
    }

    /// Returns the output of all reducers, concatenated in reducer order.
    pub fn into_stream(self: Arc<Self>, rows: Stream, resources: &Resources) -> Result<Stream> {
        let downstream_reservation = resources.pool.reserve_spillable();
        let routed = self.distribute_rows(rows, &PartitionRegistry::new(&self, None)?, resources)?;
        if self.script.is_none() && self.limit.is_none() && !self.sort_keys.is_empty() {
            return Ok(route::count_reducer_rows(routed));
        }
        let (files, row_counts) = spool_by_file(routed, self.limit, resources)?;
        drop(downstream_reservation);
        self.record_row_counts(&row_counts);
        let files = files.into_iter();
        if self.script.is_none() {
            return Ok(stream_spooled_rows(files.flat_map(|(_, rows)| rows).collect()));
        }
        let shuffle = self.clone();
        let mut producers = files.map(move |(file_id, rows)| -> TaskFn {
            let shuffle = shuffle.clone();
            Box::new(move |resources| Ok(shuffle.run_reducer(file_id, Path::new(""), rows, resources)?.rows))
        });
        run_tasks_ordered(move || Ok(producers.next()), resources)
    }

    /// Returns a copy of this shuffle that routes every row to `reducer`, for rows that the engine has already
    /// partitioned.
    #[must_use]
    pub fn for_reducer(&self, reducer: u32) -> Arc<Self> {
        let mut shuffle = self.clone();
        shuffle.routing = Routing::Fixed(reducer % self.reducer_count);
        Arc::new(shuffle)
    }

    /// Creates the staging directory for `table_directory`. If the directory to be written does not depend on the rows,
    /// fails now unless `self.mode` permits writing it.
    pub fn begin_write(&self, table_directory: &Path) -> Result<Staging> {
        let staging = Staging::begin(table_directory)?;

        if self.partitioning.dynamic_column_indexes.is_empty() || self.mode == Mode::OverwriteAll {
            validate_writable(&table_directory.join(&self.partitioning.static_prefix), self.mode)?;
        }
        Ok(staging)
    }

    /// Writes the non-empty files under `root`. `table_name` is used in error messages.
    pub fn write_files(
        self: &Arc<Self>,
        rows: Stream,
        root: &Path,
        table_name: &str,
        resources: &Resources,
    ) -> Result<WriteSummary> {
        let partitions = PartitionRegistry::new(self, Some((root, table_name)))?;
        let get_file_path = |file_id: u32| {
            root.join(partitions.get_path(file_id / self.reducer_count))
                .join(self.get_file_name(file_id % self.reducer_count))
        };
        let storage_format = self.manifest.format;
        let can_write_directly = self.script.is_none()
            && self.codec.is_none()
            && storage_format.is_text()
            && !self.table_schema.has_nested_column()
            && !self.manifest.serde.has_field_encoding();
        let row_counts = if can_write_directly
            && self.hidden_columns.is_empty()
            && self.should_sort_in_place(rows.size_hint, resources)
        {
            self.sort_in_place(
                self.convert_to_storage_format(self.route_rows(rows, &partitions)),
                &get_file_path,
                table_name,
                resources,
            )?
        } else if can_write_directly {
            let row_counts = scatter_rows(
                self.distribute_rows(rows, &partitions, resources)?,
                &ScatterTarget::Files {
                    get_path: &get_file_path,
                    table_name,
                    final_dialect: Some(&self.stored_format.dialect),
                },
                self.limit,
                !self.sort_keys.is_empty(),
                resources,
            )?;
            STATS.rows_out.add(row_counts.iter().sum::<u64>() as usize);
            row_counts
        } else {
            let downstream_reservation = resources.pool.reserve_spillable();
            let (files, row_counts) =
                spool_by_file(self.distribute_rows(rows, &partitions, resources)?, self.limit, resources)?;
            drop(downstream_reservation);
            let divided_resources = resources.divide_among(files.len());
            parallel::map(self.get_write_concurrency(resources), files, |(file_id, rows)| {
                let task_resources = divided_resources.for_task();
                let mut reducer_output = self.run_reducer(
                    file_id % self.reducer_count,
                    &partitions.get_path(file_id / self.reducer_count),
                    rows,
                    &task_resources,
                )?;
                if self.script.is_some() {
                    reducer_output.rows = self.enforce_table_schema(reducer_output.rows, &reducer_output.format);
                }
                self.write_file(reducer_output, &get_file_path(file_id), table_name, &task_resources)
            })?;
            row_counts
        };
        Ok(self.summarize_write(&partitions, &row_counts))
    }

    /// The number of files that may be encoded at the same time.
    fn get_write_concurrency(&self, resources: &Resources) -> usize {
        get_task_concurrency(resources).min(match self.codec {
            _ if self.manifest.format.is_binary() => (resources.memory_budget_bytes / (2 * ROW_GROUP_SIZE)).max(1),
            Some(_) => resources.compression_thread_count(),
            None => resources.thread_count,
        })
    }

    fn summarize_write(&self, partitions: &PartitionRegistry, rows_per_file: &[u64]) -> WriteSummary {
        self.record_row_counts(rows_per_file);
        WriteSummary {
            partitions: partitions.list_paths(),
            has_rows: rows_per_file.iter().any(|&row_count| row_count > 0),
        }
    }

    fn write_file(&self, mut relation: Relation, path: &Path, table_name: &str, resources: &Resources) -> Result<()> {
        let file = File::create(path).context(table_name)?;
        let destination = Destination {
            file: &file,
            name: table_name,
            codec: self.codec,
            allows_broken_pipe: false,
            has_manifest: !self.appends_to_unmanaged_table,
        };
        let representations: Vec<_> =
            relation.format.schema.columns.iter().map(|column| column.representation).collect();
        relation.format.schema = self.table_schema.clone();
        if self.manifest.format == StorageFormat::Jsonl {
            for (column, representation) in relation.format.schema.columns.iter_mut().zip(representations) {
                column.representation = representation;
            }
        }
        Encoding::from_manifest(&self.manifest).write(relation, build_empty_header, &destination, resources)
    }

    /// Returns the content of a file with no rows, which is not empty for compressed and columnar formats.
    fn encode_empty_file(&self, staging: &Staging, resources: &Resources) -> Result<Vec<u8>> {
        if self.codec.is_none() && !self.manifest.has_internal_compression() {
            return Ok(Vec::new());
        }
        let path = staging.get_scratch_directory().join("empty");
        self.write_file(
            Relation { format: self.stored_format.clone(), rows: Stream::from_blocks(Vec::new()) },
            &path,
            &staging.name,
            resources,
        )?;
        std::fs::read(path).context(&staging.name)
    }

    /// Adds an empty file for each reducer without rows and the `_SUCCESS` markers, and returns the output to commit.
    pub fn finish_write(
        &self,
        staging: Staging,
        summary: WriteSummary,
        read_set: ReadSet,
        resources: &Resources,
    ) -> Result<StagedOutput> {
        let mut directories = summary.partitions;
        self.validate_partition_count(directories.len())?;
        let root = staging.get_staged_root();
        let prefix = &self.partitioning.static_prefix;
        let table_name = &staging.name;
        let empty_file_bytes = self.encode_empty_file(&staging, resources)?;
        parallel::map(resources.thread_count, directories.iter().collect(), |directory| {
            for reducer in 0..self.reducer_count {
                let path = root.join(directory).join(self.get_file_name(reducer));
                if hpipe_storage::store::find_link_metadata(&path)?.is_none() {
                    std::fs::write(path, &empty_file_bytes).context(table_name)?;
                }
            }
            File::create(root.join(directory).join(SUCCESS)).map(drop).context(table_name)
        })?;
        if self.mode == Mode::OverwriteAll {
            std::fs::create_dir_all(root.join(prefix))
                .and_then(|()| File::create(root.join(prefix).join(SUCCESS)))
                .context(table_name)?;
            directories = vec![prefix.clone()];
        }
        directories.sort();
        let manifest = Some(if summary.has_rows { self.manifest.clone() } else { self.manifest.without_rows() });
        Ok(StagedOutput::from_table(staging, Change { read_set, ..Change::new(self.mode, directories, manifest) }))
    }

    fn get_file_name(&self, reducer: u32) -> String {
        let has_spark_suffix = self.manifest.buckets.as_ref().is_some_and(|buckets| buckets.hash == HashScheme::Spark);
        ReducerFile {
            reducer_index: reducer,
            attempt_number: 0,
            has_spark_suffix,
            copy_number: 0,
            storage: self.manifest.format,
            codec: self.codec.filter(|_| !self.manifest.has_internal_compression()),
        }
        .format_name()
    }

    fn record_row_counts(&self, rows_per_file: &[u64]) {
        // Adding 0 rows to the last reducer makes the statistics include every reducer, even those with no rows.
        STATS.add_reducer_rows(self.reducer_count as usize - 1, 0);
        for (file_id, &row_count) in rows_per_file.iter().enumerate() {
            STATS.add_reducer_rows(file_id % self.reducer_count as usize, row_count);
        }
    }

    /// Returns `rows` in the stored format and in final order, without hidden columns, and with their file IDs in
    /// `Batch::destinations`.
    fn distribute_rows(
        self: &Arc<Self>,
        rows: Stream,
        partitions: &Arc<PartitionRegistry>,
        resources: &Resources,
    ) -> Result<Stream> {
        self.route_and_sort(rows, partitions, resources)
            .map(|rows| drop_columns(rows, &self.stored_format, self.hidden_columns.clone()))
    }

    fn route_and_sort(
        self: &Arc<Self>,
        rows: Stream,
        partitions: &Arc<PartitionRegistry>,
        resources: &Resources,
    ) -> Result<Stream> {
        let rows = self.convert_to_storage_format(self.route_rows(rows, partitions));
        if self.sort_keys.is_empty() {
            return Ok(rows);
        }
        let encoder = Arc::new(KeyEncoder::new(&self.stored_format, &[], &self.sort_keys).with_tag(route::TAG_LEN));
        if self.routing == Routing::Ranges {
            return route::sort_into_ranges(rows, encoder, self.reducer_count, resources);
        }
        sort_with_limit(
            route::prepend_file_tags(rows),
            encoder,
            RowLimit::from_flags(false, self.limit),
            &mut RecycledRun::default(),
            resources,
        )
        .map(route::strip_file_tags)
    }

    /// Returns the output of `reducer` in `partition`: `rows`, piped through the reducer script if there is one.
    fn run_reducer(
        &self,
        reducer: u32,
        partition: &Path,
        rows: Vec<SpooledRows>,
        resources: &Resources,
    ) -> Result<Relation> {
        let Some(script) = &self.script else {
            return Ok(Relation { format: self.build_reducer_format(), rows: stream_spooled_rows(rows) });
        };
        let partition_label = if partition.is_empty() { String::new() } else { format!(" of {}", partition.display()) };
        let task = Task {
            label: format!("reducer {reducer}{partition_label}"),
            is_map: false,
            index: reducer.into(),
            reducer_count: self.reducer_count,
            ..self.task_template.clone()
        };
        let mut open_input = create_input_factory(rows, script.spec.retries > 0);
        let input_select = self.script_input.clone();
        let select_resources = resources.clone();
        let input = Box::new(move || Ok(input_select.clone().apply(open_input()?, &select_resources)));
        Ok(Relation { format: script.output_format.clone(), rows: script.run(input, task, resources)? })
    }
}
