//! Expands the inputs on a command line into the files to read, without opening any.

use hpipe_core::error::MessageStyle;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::{Column, Dialect, Format, Schema};
use hpipe_core::runtime::{pipe_status, streams};
use hpipe_core::value::nested::Separators;
use hpipe_core::{failure, usage};
use hpipe_expr::{Expr, PartitionFilter, find_candidate_buckets};
use serde::{Deserialize, Serialize};

use super::explicit_columns::{apply_explicit_columns, apply_explicit_types};
use super::file_version::FileVersion;
use super::{ReadOptions, get_default_separators};
use crate::format::{SerdeOptions, StorageFormat};
use crate::store::{self, FileIdentity, RemoteFile, is_remote};
use crate::table::names::is_table_file;
use crate::table::{Manifest, Partition, ReadSet, Table, describe_columns};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    Stdin,
    Command(String),
    Path(#[serde(with = "crate::table::any_bytes")] PathBuf),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    pub location: Location,
    /// The size in bytes of a regular file or remote object. `None` for a stream.
    pub size: Option<u64>,
    pub dialect: Dialect,
    /// The format inferred before the source is opened. Parquet and ORC may still be detected from its content.
    pub storage: StorageFormat,
    pub separators: Option<Separators>,
    pub serde: SerdeOptions,
    pub matches_columns_by_position: bool,
    /// The minimum and maximum field count of a row, for a table whose column count has changed.
    pub field_count_range: Option<[usize; 2]>,
    /// Whether a `_table.json` describes the file, in which case header detection is skipped.
    pub has_manifest: bool,
    /// The value of each partition column; `None` is NULL.
    pub partition: Vec<Option<Vec<u8>>>,
    /// The identity of a table's file at listing time, used to detect a concurrent overwrite.
    pub identity: Option<FileIdentity>,
    /// The index of the reducer that wrote a table's file, if known.
    pub reducer: Option<u32>,
    /// Whether the layout stamp confirms that the file has the bucketing and sort order in its table's manifest.
    pub is_stamped: bool,
    /// If set, only the rows that start within this byte range are read, and the file must still match `version`.
    pub range: Option<Range<u64>>,
    pub version: Option<FileVersion>,
    /// The remote object, once a prefetch of its first bytes has started.
    #[serde(skip)]
    prefetched: Option<RemoteFile>,
}

impl Source {
    pub fn new(location: Location, size: Option<u64>, dialect: Dialect) -> Self {
        Self {
            location,
            size,
            storage: StorageFormat::Text,
            separators: get_default_separators(&dialect, false),
            serde: SerdeOptions::default(),
            matches_columns_by_position: false,
            field_count_range: None,
            dialect,
            has_manifest: false,
            partition: Vec::new(),
            identity: None,
            reducer: None,
            is_stamped: false,
            range: None,
            version: None,
            prefetched: None,
        }
    }

    pub fn from_file(path: &Path, identity: FileIdentity, dialect: Dialect) -> Self {
        let version = is_remote(path).then(|| FileVersion::from_object(identity));
        Self { version, ..Self::new(Location::Path(path.into()), Some(identity.size), dialect) }
    }

    #[must_use]
    pub fn with_range(&self, range: Option<Range<u64>>, version: Option<FileVersion>) -> Self {
        Self { range, version: version.or(self.version), ..self.clone() }
    }

    pub(super) fn open_remote_file(&self) -> Result<Option<RemoteFile>> {
        let object = self.path().filter(|path| is_remote(path)).zip(self.version);
        object
            .map(|(path, version)| self.prefetched.clone().map_or_else(|| RemoteFile::new(path, version.identity), Ok))
            .transpose()
    }

    /// Starts fetching the first bytes of a remote object that is about to be opened.
    pub(super) fn start_prefetch(&mut self) -> Result<()> {
        if self.prefetched.is_none() {
            self.prefetched = self.open_remote_file()?.inspect(RemoteFile::prefetch_first_bytes);
        }
        Ok(())
    }

    /// The byte range to read, or `None` for a stream.
    pub fn byte_range(&self) -> Option<Range<u64>> {
        self.range.clone().or(self.size.map(|size| 0..size))
    }

    pub fn name(&self) -> String {
        match &self.location {
            Location::Stdin => "stdin".into(),
            Location::Command(command) => {
                format!("--from {}", hpipe_core::error::quote_truncated(300, command.as_bytes()))
            }
            Location::Path(path) => path.display().to_string(),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        if let Location::Path(path) = &self.location { Some(path) } else { None }
    }

    pub fn is_rereadable(&self) -> bool {
        self.path().is_some() && self.size.is_some()
    }
}

/// `TABLESAMPLE(BUCKET bucket + 1 OUT OF bucket_count)`; `bucket` is zero-based.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BucketSample {
    pub bucket: u32,
    pub bucket_count: u32,
}

impl std::str::FromStr for BucketSample {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text
            .split_once('/')
            .map(|(bucket, bucket_count)| (bucket.trim().parse::<u32>(), bucket_count.trim().parse::<u32>()))
        {
            Some((Ok(bucket), Ok(bucket_count)))
                if (1..=bucket_count).contains(&bucket) && bucket_count <= i32::MAX as u32 =>
            {
                Ok(Self { bucket: bucket - 1, bucket_count })
            }
            _ => Err("expected X/Y, with X from 1 to Y"),
        }
    }
}

/// The predicate and the sample by which partitions and buckets are pruned.
#[derive(Clone, Copy, Default)]
pub struct PruningSpec<'a> {
    pub condition: Option<&'a Expr>,
    pub sample: Option<BucketSample>,
}

pub struct TableInfo {
    pub directory: PathBuf,
    pub manifest: Option<Manifest>,
    /// The partitions left after pruning, with all their files, including those of pruned buckets.
    pub partitions_read: Vec<Partition>,
    pub total_partition_count: usize,
}

/// The files, streams and tables of one input, after partition and bucket pruning.
#[derive(Default)]
pub struct Catalog {
    pub sources: Vec<Source>,
    pub tables: Vec<TableInfo>,
    pub partition_columns: Vec<Column>,
    /// Whether the first input is a table.
    pub starts_with_table: bool,
    /// A file of a pruned partition, opened only to infer the schema when no selected file has rows.
    pub(super) schema_source: Option<Source>,
    /// The number of locations listed so far. A table counts as one.
    input_count: usize,
    pub(super) options: ReadOptions,
}

impl Catalog {
    pub fn list(locations: &[Location], options: &ReadOptions, pruning: PruningSpec) -> Result<Self> {
        let mut catalog = Self { options: options.clone(), ..Self::default() };
        if locations.iter().filter(|location| **location == Location::Stdin).count() > 1 {
            return Err(usage!("standard input can be read only once"));
        }
        for location in locations {
            let (path, metadata) = match location {
                Location::Command(_) => (Path::new(""), None),
                Location::Stdin => {
                    (Path::new(""), Some(streams::open_stdin().and_then(|file| file.metadata()).context("stdin")?))
                }
                Location::Path(path) if options.partition_catalog.is_some() => {
                    catalog.add_table(path, options, pruning)?;
                    continue;
                }
                Location::Path(path) if is_remote(path) => {
                    catalog.add_remote(path, options, pruning)?;
                    continue;
                }
                Location::Path(path) => (&**path, Some(path.metadata().context(path.display())?)),
            };
            if *location != Location::Stdin && metadata.as_ref().is_some_and(std::fs::Metadata::is_dir) {
                catalog.add_table(path, options, pruning)?;
                continue;
            }
            let size = metadata.filter(std::fs::Metadata::is_file).map(|metadata| metadata.len());
            catalog.add_file(Source::new(location.clone(), size, options.resolve_dialect(path)?))?;
        }
        Ok(catalog)
    }

    fn add_remote(&mut self, path: &Path, options: &ReadOptions, pruning: PruningSpec) -> Result<()> {
        match store::objects::find(path)? {
            Some(object) => self.add_file(Source::from_file(path, object.identity, options.resolve_dialect(path)?)),
            None if store::is_directory(path)? => self.add_table(path, options, pruning),
            None => Err(failure!("{}: no such object or directory", path.display())),
        }
    }

    fn add_file(&mut self, source: Source) -> Result<()> {
        let path = source.path().unwrap_or(Path::new(""));
        if path.file_name().is_some_and(is_table_file) {
            pipe_status::record_table_listing_time(SystemTime::now());
        }
        self.register_input(&source.name(), &[])?;
        self.sources.push(Source { storage: self.options.resolve_storage(path), ..source });
        Ok(())
    }

    /// Creates a catalog from already listed `sources`. They may be byte ranges of files, so their bucketing and sort
    /// order are treated as unknown.
    pub(super) fn from_sources(mut sources: Vec<Source>, manifest: Option<Manifest>) -> Self {
        for source in &mut sources {
            source.is_stamped = false;
        }
        let table =
            TableInfo { directory: PathBuf::new(), manifest, partitions_read: Vec::new(), total_partition_count: 0 };
        Self { sources, tables: vec![table], input_count: 1, ..Self::default() }
    }

    /// The manifest, if the input is exactly one table and that table has one.
    pub fn manifest(&self) -> Option<&Manifest> {
        if self.input_count == 1 { self.tables.first()?.manifest.as_ref() } else { None }
    }

    /// Returns `manifest()` if every file is stamped as having the table's bucketing and sort order.
    pub fn get_stamped_manifest(&self) -> Option<&Manifest> {
        if self.sources.iter().all(|source| source.is_stamped) { self.manifest() } else { None }
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.tables.iter().filter_map(|table| table.manifest.as_ref())
    }

    /// Adds the partitions read from each table to `read_set`, which the commit checks for conflicts.
    pub fn add_to_read_set(&self, mut read_set: ReadSet) -> Result<ReadSet> {
        for table in &self.tables {
            read_set.add_partitions(&table.directory, &table.partitions_read)?;
        }
        Ok(read_set)
    }

    /// The total size of the sources in bytes, or `None` if any source is a stream.
    pub fn total_size(&self) -> Option<u64> {
        self.sources.iter().map(|source| source.size).sum()
    }

    /// Counts the input `name`, and fails if its `partition_columns` are incompatible with the first input's.
    fn register_input(&mut self, name: &str, partition_columns: &[Column]) -> Result<()> {
        self.input_count += 1;
        if self.input_count == 1 {
            self.partition_columns = partition_columns.to_vec();
        } else if !Column::are_compatible(&self.partition_columns, partition_columns) {
            let [actual, expected] = [partition_columns, &self.partition_columns].map(describe_columns);
            return Err(failure!(
                "{name}: its partition columns are ({actual}), but the first input's are ({expected})"
            ));
        }
        Ok(())
    }

    fn add_table(&mut self, directory: &Path, options: &ReadOptions, pruning: PruningSpec) -> Result<()> {
        let mut table = options.open_table(directory)?;
        pipe_status::record_table_listing_time(SystemTime::now());
        self.starts_with_table |= self.input_count == 0;
        self.register_input(&directory.display().to_string(), &table.partition_columns)?;
        let mut columns = table.partition_columns.clone();
        if let Some(explicit_schema) = &options.columns {
            apply_explicit_types(&mut columns, explicit_schema);
        }
        // `filters[depth]` prunes directories by the values of the first `depth` partition columns.
        let build_filter =
            |depth| pruning.condition.map(|condition| PartitionFilter::new(condition, &columns[..depth]));
        let filters = Vec::from_iter((0..=columns.len()).map(build_filter));
        let filter = &filters[columns.len()];
        if options.strict && !columns.is_empty() && !filter.as_ref().is_some_and(PartitionFilter::has_predicate) {
            let columns = describe_columns(&columns);
            let (mode, example) = if options.message_style == MessageStyle::Sql {
                ("strict mode", "")
            } else {
                ("--strict", ", as in hmap --where")
            };
            return Err(usage!(
                "{}: {mode} needs a filter on a partition column ({columns}){example}",
                directory.display()
            ));
        }
        let is_selected_bucket = build_bucket_filter(table.manifest.as_ref(), options, pruning);
        let needs_schema_source =
            table.manifest.as_ref().is_none_or(|manifest| manifest.get_known_columns().is_empty());
        let may_match =
            |values: &[Option<Vec<u8>>]| filters[values.len()].as_ref().is_none_or(|filter| filter.may_match(values));
        if let Some(catalog) = &options.partition_catalog {
            table.load_partitions(&**catalog, pruning.condition, may_match)?;
        }
        let snapshot = table.list_files_with_pruning(may_match, may_match)?;
        let create_source =
            |file: &crate::table::DataFile, partition: &[Option<Vec<u8>>], manifest: Option<&Manifest>| {
                let dialect = manifest
                    .map_or_else(|| options.resolve_dialect(&file.path), |manifest| Ok(manifest.dialect.clone()))?;
                Ok(Source {
                    storage: manifest.map_or_else(|| options.resolve_storage(&file.path), |manifest| manifest.format),
                    separators: manifest
                        .map_or_else(|| get_default_separators(&dialect, true), |manifest| Some(manifest.separators)),
                    serde: manifest.map_or_default(|manifest| manifest.serde.clone()),
                    matches_columns_by_position: options.matches_columns_by_position
                        || manifest.is_some_and(|manifest| {
                            manifest.get_positional_property().is_some_and(|name| manifest.has_property(name, "true"))
                        }),
                    field_count_range: manifest.and_then(|manifest| manifest.row_widths),
                    has_manifest: manifest.is_some() && (options.definition.is_none() || options.skip_lines == 0),
                    partition: partition.to_vec(),
                    identity: Some(file.identity),
                    reducer: file.reducer_index,
                    is_stamped: file.is_stamped,
                    ..Source::from_file(&file.path, file.identity, dialect.clone())
                })
            };
        for partition in &snapshot.partitions {
            for file in partition
                .files
                .iter()
                .filter(|file| !file.is_stamped || file.reducer_index.is_none_or(&is_selected_bucket))
            {
                self.sources.push(create_source(
                    file,
                    &partition.values,
                    partition.manifest.as_deref().or(snapshot.manifest.as_ref()),
                )?);
            }
        }
        if needs_schema_source
            && self.total_size() == Some(0)
            && snapshot.partitions.len() < snapshot.total_partition_count
        {
            let unpruned_snapshot = Table::open(directory)?.list_files(|_| true)?;
            let mut files = unpruned_snapshot.partitions.iter().flat_map(|partition| &partition.files);
            self.schema_source = files
                .find(|file| file.identity.size > 0)
                .map(|file| create_source(file, &[], snapshot.manifest.as_ref()))
                .transpose()?;
        }

        self.tables.push(TableInfo {
            directory: directory.into(),
            manifest: snapshot.manifest,
            partitions_read: snapshot.partitions,
            total_partition_count: snapshot.total_partition_count,
        });
        Ok(())
    }
}

/// Returns a predicate on the bucket number that is false if `pruning` excludes all rows of that bucket.
fn build_bucket_filter(
    manifest: Option<&Manifest>,
    options: &ReadOptions,
    pruning: PruningSpec,
) -> impl Fn(u32) -> bool + use<> {
    let bucketed_table = manifest.and_then(|manifest| Some((manifest, manifest.buckets.as_ref()?)));
    let candidate_buckets = bucketed_table.zip(pruning.condition).and_then(|((manifest, buckets), condition)| {
        let data_schema =
            apply_explicit_columns(manifest.schema(), options.columns.as_ref(), &manifest.partition_columns).ok()?;
        let schema =
            Schema { columns: [&data_schema.columns[..], &manifest.partition_columns].concat(), ..data_schema };
        find_candidate_buckets(
            condition,
            &Format { schema, ..Format::default() },
            &buckets.keys,
            buckets.hash,
            manifest.reducer_count,
        )
    });
    // A row's table bucket and its sample bucket are congruent modulo any common divisor of the two bucket counts, so
    // only the buckets that match the sample modulo their greatest common divisor are read.
    let sample_constraint = bucketed_table.zip(pruning.sample).map(|((manifest, _), sample)| {
        let divisor = (1..=manifest.reducer_count.min(sample.bucket_count))
            .rfind(|divisor| manifest.reducer_count % divisor == 0 && sample.bucket_count % divisor == 0);
        (divisor.unwrap_or(1), sample.bucket)
    });
    move |bucket| {
        candidate_buckets.as_ref().is_none_or(|candidate_buckets| candidate_buckets.contains(&bucket))
            && sample_constraint.is_none_or(|(divisor, sample_bucket)| bucket % divisor == sample_bucket % divisor)
    }
}
