//! Lists a consistent snapshot of a table, which includes each commit entirely or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::Column;
use hpipe_core::runtime::parallel;
use hpipe_expr::Expr;

use super::entries::{list_data_files, list_visible_entries, not_a_partition_error};
use super::journal::Journal;
use super::lock::DirectoryLock;
use super::names::{COMMIT_LOG, MANIFEST, ReducerFile, is_commit_metadata, parse_partition_directory};
use super::unsupported_formats::reject_unsupported_table_format;
use super::{Manifest, PartitionCatalog, RegisteredPartition, commit_log};
use crate::store::{self, Entry, FileIdentity, canonicalize_path, is_remote, list_entries, objects};

/// An open table. It is isolated from concurrent commits until it is listed or dropped.
pub struct Table {
    directory: PathBuf,
    /// The table's root, which is an ancestor of `directory` if that is one of its partitions.
    root: PathBuf,
    /// The path of `directory` relative to `root`.
    relative_path: PathBuf,
    pub manifest: Option<Manifest>,
    pub partition_columns: Vec<Column>,
    /// The discovered partitions, relative to `directory`.
    partitions: Vec<PathBuf>,
    /// The partitions that a catalog records, by their paths. `None` hides a discovered partition.
    registered: BTreeMap<PathBuf, Option<RegisteredPartition>>,
    discovers_partitions: bool,
    isolation: Isolation,
    reads_subdirectories: bool,
}

enum Isolation {
    SharedLock {
        _lock: DirectoryLock,
        /// Why the journal of a dead writer, if there is one, could not be recovered.
        recovery_error: Option<hpipe_core::error::Error>,
    },
    /// The caller is the committing transaction, or provides isolation itself.
    Exclusive,
    /// An object store has no locks, so the table is listed again if a commit has started since `version`.
    Optimistic { version: u64, stored_manifest: Box<Option<Manifest>> },
}

type PartitionValues = [Option<Vec<u8>>];

pub fn parse_partition_values(partition: &Path) -> Vec<Option<Vec<u8>>> {
    partition.iter().filter_map(parse_partition_directory).map(|(_, value)| value).collect()
}

pub struct Snapshot {
    pub manifest: Option<Manifest>,
    pub partition_columns: Vec<Column>,
    pub partitions: Vec<Partition>,
    /// The number of partitions before pruning.
    pub total_partition_count: usize,
}

#[derive(PartialEq)]
pub struct Partition {
    /// Relative to the table; empty if the table is not partitioned.
    pub path: PathBuf,
    pub values: Vec<Option<Vec<u8>>>,
    pub files: Vec<DataFile>,
    /// The directory of the files, unless it is `path` in the table.
    pub location: Option<PathBuf>,
    /// The format of the files, if it differs from the table's.
    pub manifest: Option<Box<Manifest>>,
}

#[derive(Clone, PartialEq)]
pub struct DataFile {
    pub path: PathBuf,
    pub identity: FileIdentity,
    /// `None` unless the file's name parses as a `ReducerFile`.
    pub reducer_index: Option<u32>,
    /// Whether the file is known to have the table's bucketing and sort order: it has a valid `LayoutStamp`, or is
    /// empty.
    pub is_stamped: bool,
}

/// Whether `path`, given as an individual input file, is a data file that hpipe wrote in a table.
pub fn is_hpipe_data_file(path: &Path) -> Result<bool> {
    if path.is_empty() || (!is_remote(path) && !store::find_metadata(path)?.is_some_and(|file| file.is_file())) {
        return Ok(false);
    }
    let canonical_path = canonicalize_path(path)?;
    match canonical_path.parent() {
        Some(directory) if canonical_path.file_name().and_then(ReducerFile::parse).is_some() => {
            Ok(has_manifest(directory)? || find_enclosing_table(directory)?.is_some())
        }
        _ => Ok(false),
    }
}

/// If `directory` is a partition of a table with a manifest, returns the table's root and the partition's path relative
/// to it.
pub(super) fn find_enclosing_table(directory: &Path) -> Result<Option<(&Path, &Path)>> {
    let partitions =
        directory.ancestors().take_while(|path| path.file_name().and_then(parse_partition_directory).is_some());
    for root in partitions.filter_map(Path::parent) {
        if has_manifest(root)? {
            let partition = directory.strip_prefix(root).expect("the root is an ancestor");
            return Ok((!has_manifest(directory)?).then_some((root, partition)));
        }
    }
    Ok(None)
}

fn has_manifest(directory: &Path) -> Result<bool> {
    Ok(store::read(&directory.join(MANIFEST))?.is_some_and(|text| !text.is_empty()))
}

/// Whether `directory` has any entry other than commit metadata and the empty manifest of a dropped table.
pub fn has_contents(directory: &Path) -> Result<bool> {
    Ok(store::is_directory(directory)? && list_entries(directory)?.iter().any(is_content))
}

fn is_content(entry: &Entry) -> bool {
    let is_empty_manifest = entry.name == MANIFEST && entry.object.is_some_and(|object| object.identity.size == 0);
    !is_commit_metadata(&entry.name) && !is_empty_manifest
}

impl Table {
    /// Blocks while a commit is in progress.
    pub fn open(directory: &Path) -> Result<Self> {
        Self::open_with_definition(directory, None)
    }

    /// If present, `definition` overrides the manifest stored in `directory`.
    pub fn open_with_definition(directory: &Path, definition: Option<&Manifest>) -> Result<Self> {
        let isolation = Self::isolate(directory, definition)?;
        Ok(Self { isolation, ..Self::open_locked(directory, definition)? })
    }

    /// Opens a table that has only the partitions that `load_partitions` adds. Its directory need not exist.
    pub fn open_registered(directory: &Path, definition: &Manifest) -> Result<Self> {
        let canonical_path = store::resolve_path(directory)?;
        let exists = is_remote(directory) || store::is_directory(directory)?;
        Ok(Self {
            directory: directory.into(),
            root: find_enclosing_table(&canonical_path)?.map_or(&*canonical_path, |(root, _)| root).into(),
            relative_path: PathBuf::new(),
            manifest: Some(definition.clone()),
            partition_columns: definition.partition_columns.clone(),
            partitions: Vec::from_iter(definition.partition_columns.is_empty().then(PathBuf::new)),
            registered: BTreeMap::new(),
            discovers_partitions: false,
            isolation: if exists { Self::isolate(directory, Some(definition))? } else { Isolation::Exclusive },
            reads_subdirectories: false,
        })
    }

    /// Adds the partitions of `catalog` that can satisfy `condition`, and whose values satisfy `is_selected`.
    pub fn load_partitions(
        &mut self,
        catalog: &dyn PartitionCatalog,
        condition: Option<&Expr>,
        is_selected: impl Fn(&PartitionValues) -> bool,
    ) -> Result<()> {
        if !self.partition_columns.is_empty() {
            let mut paths = catalog.list_paths(condition)?;
            paths.retain(|path| is_selected(&parse_partition_values(path)));
            self.registered
                .extend(catalog.fetch_partitions(paths)?.into_iter().map(|(path, partition)| (path, Some(partition))));
        }
        Ok(())
    }

    fn isolate(directory: &Path, definition: Option<&Manifest>) -> Result<Isolation> {
        let canonical_path = canonicalize_path(directory)?;
        let root = find_enclosing_table(&canonical_path)?.map_or(&*canonical_path, |(root, _)| root);
        Ok(if is_remote(directory) {
            let version = commit_log::recover(root)?.number;
            let stored_manifest = Box::new(Manifest::read(root)?);
            if version > 0 && stored_manifest.is_none() && definition.is_none() {
                let listing = list_entries(root)?;
                if listing.iter().any(|entry| entry.name == COMMIT_LOG) && !listing.iter().any(is_content) {
                    return Err(failure!("{}: no such object or directory", directory.display()));
                }
            }
            Isolation::Optimistic { version, stored_manifest }
        } else {
            match DirectoryLock::for_reading(root) {
                Ok(_lock) => Isolation::SharedLock { _lock, recovery_error: None },
                // A user without write access can still read the partitions that the commit does not change.
                Err(error) => Isolation::SharedLock {
                    _lock: DirectoryLock::for_reading_without_recovery(root)?,
                    recovery_error: Some(error),
                },
            }
        })
    }

    /// Opens the table without locking or recovering it. The caller must isolate it from concurrent commits.
    pub(super) fn open_locked(directory: &Path, definition: Option<&Manifest>) -> Result<Self> {
        let canonical_path = canonicalize_path(directory)?;
        let (root, relative_path) = find_enclosing_table(&canonical_path)?.unwrap_or((directory, Path::new("")));
        reject_unsupported_table_format(directory, &canonical_path)?;
        let mut manifest = Manifest::read(root)?;
        if let Some(manifest) = &mut manifest {
            manifest.partition_columns.drain(..relative_path.iter().count().min(manifest.partition_columns.len()));
        }
        let manifest = definition.cloned().or(manifest);
        let partition_columns =
            manifest.as_ref().map(|manifest| manifest.partition_columns.clone()).unwrap_or_default();
        // A partition that is opened by its own path is read as a directory.
        let whole_table = manifest.as_ref().filter(|_| relative_path.is_empty() && !partition_columns.is_empty());
        let register = |(path, location): (&PathBuf, &Option<PathBuf>)| {
            (path.clone(), location.clone().map(|location| RegisteredPartition { location, manifest: None }))
        };
        let mut table = Self {
            registered: whole_table.iter().flat_map(|manifest| &manifest.partition_locations).map(register).collect(),
            discovers_partitions: whole_table.is_none_or(Manifest::discovers_partitions),
            directory: directory.into(),
            root: root.into(),
            relative_path: relative_path.into(),
            manifest,
            partition_columns,
            partitions: vec![PathBuf::new()],
            isolation: Isolation::Exclusive,
            reads_subdirectories: false,
        };
        // In an object store, one path from the root to a leaf is enough to infer the partition columns. `list_files`
        // later lists only the directories that it needs.
        if !is_remote(&table.directory) {
            table.discover_partitions(|_| true)?;
        } else if table.manifest.is_none() {
            let mut visited_depths = BTreeSet::new();
            table.discover_partitions(|values| visited_depths.insert(values.len()))?;
        }
        Ok(table)
    }

    /// If `reads_subdirectories`, a partition also includes the files in its subdirectories.
    #[must_use]
    pub fn with_subdirectories(self, reads_subdirectories: bool) -> Self {
        Self { reads_subdirectories, ..self }
    }

    /// Finds the partitions. An intermediate directory is listed only if `may_match_prefix` accepts its partition
    /// values.
    fn discover_partitions(&mut self, mut may_match_prefix: impl FnMut(&PartitionValues) -> bool) -> Result<()> {
        if !self.discovers_partitions {
            self.partitions.retain(|_| self.partition_columns.is_empty());
            return Ok(());
        }
        self.partitions = vec![PathBuf::new()];
        let mut depth = 0;
        while self.manifest.is_none() || depth < self.partition_columns.len() {
            let all_partitions = self.partitions.clone();
            self.partitions.retain(|partition| depth == 0 || may_match_prefix(&parse_partition_values(partition)));
            if !self.descend_one_level(depth)? {
                self.partitions = all_partitions;
                break;
            }
            depth += 1;
        }
        Ok(())
    }

    fn get_listing_concurrency(&self) -> usize {
        if is_remote(&self.directory) { objects::MAX_CONCURRENT_REQUESTS } else { 1 }
    }

    /// Replaces `partitions` with their subdirectories and returns `true`. Returns `false` if they are the leaf level.
    fn descend_one_level(&mut self, depth: usize) -> Result<bool> {
        let mut subdirectories = Vec::new();
        let mut unpartitioned_file = None;
        let table = &self.directory;
        let is_hpipe_table = self.manifest.is_some();
        let listings = parallel::map(self.get_listing_concurrency(), self.partitions.clone(), |partition| {
            list_visible_entries(&table.join(partition), is_hpipe_table)
        })?;
        for (partition, listing) in self.partitions.iter().zip(listings) {
            let directory = self.directory.join(partition);
            for entry in listing {
                let path = directory.join(&entry.name);
                if !entry.is_directory {
                    unpartitioned_file.get_or_insert(path);
                    continue;
                }
                let Some((column, _)) = parse_partition_directory(&entry.name) else {
                    // Such a directory may be the location of a partition, or of one that has not been added yet.
                    if self.registered.values().flatten().next().is_some() {
                        continue;
                    }
                    return Err(not_a_partition_error(&path));
                };
                match self.partition_columns.get(depth) {
                    None => self.partition_columns.push(Column::named(column, None)),
                    Some(expected) if expected.has_name(&column) => {}
                    Some(expected) => {
                        let expected = expected.name.as_deref().unwrap_or_default();
                        return Err(failure!(
                            "{}: the table's directories at this level are named {expected}=...",
                            path.display()
                        ));
                    }
                }
                subdirectories.push(partition.join(entry.name));
            }
        }
        if depth == self.partition_columns.len() {
            return Ok(false);
        }
        self.partitions = subdirectories;
        match unpartitioned_file {
            None => Ok(true),
            Some(path) => Err(failure!(
                "{}: this file is in no partition; move it, or start its name with _ to have it skipped",
                path.display()
            )),
        }
    }

    /// Lists the files of the partitions whose values satisfy `is_selected`.
    pub fn list_files(self, is_selected: impl Fn(&PartitionValues) -> bool) -> Result<Snapshot> {
        self.list_files_with_pruning(|_| true, is_selected)
    }

    /// Like `list_files`, but also prunes directories with `may_match_prefix`, which receives the values of the leading
    /// partition columns. That saves list requests in an object store.
    pub fn list_files_with_pruning(
        mut self,
        may_match_prefix: impl Fn(&PartitionValues) -> bool,
        is_selected: impl Fn(&PartitionValues) -> bool,
    ) -> Result<Snapshot> {
        let root = self.root.clone();
        let relative_path = self.relative_path.clone();
        let depth = self.partition_columns.len();
        let affects_listing =
            |changed_path: &Path| match changed_path.strip_prefix(&relative_path).map(parse_partition_values) {
                Ok(values) => values.len() != depth || is_selected(&values),
                Err(_) => relative_path.starts_with(changed_path),
            };
        if let Isolation::SharedLock { recovery_error: Some(error), .. } = &self.isolation
            && Journal::read(&root)?
                .is_some_and(|journal| journal.list_changed_data_paths().any(|path| affects_listing(path)))
        {
            let context = format!("{}: a writer died during its commit, which cannot be finished", root.display());
            return Err(error.clone().context(context).hint("run `htable --recover` on it with write access"));
        }
        let mut partitions = self.list_partitions(&may_match_prefix, &is_selected, depth);
        // List again until the version is unchanged or two consecutive listings are equal. `recover` finishes the
        // latest commit between them, so equal listings include each commit entirely or not at all.
        while let Isolation::Optimistic { version, stored_manifest } = &mut self.isolation {
            let latest_version = commit_log::recover(&root)?.number;
            if std::mem::replace(version, latest_version) == latest_version {
                break;
            }
            let manifest = Manifest::read(&root)?;
            if manifest.as_ref().map(Manifest::get_read_settings)
                != stored_manifest.as_ref().as_ref().map(Manifest::get_read_settings)
            {
                return Err(schema_changed_error(&root));
            }
            let previous_partitions =
                std::mem::replace(&mut partitions, self.list_partitions(&may_match_prefix, &is_selected, depth));
            if matches!((&previous_partitions, &partitions), (Ok(previous), Ok(latest)) if previous == latest) {
                break;
            }
        }
        let Self { manifest, partition_columns, partitions: all_partitions, .. } = self;
        Ok(Snapshot {
            manifest,
            partition_columns,
            partitions: partitions?,
            total_partition_count: all_partitions.len(),
        })
    }

    fn list_partitions(
        &mut self,
        may_match_prefix: impl Fn(&PartitionValues) -> bool,
        is_selected: impl Fn(&PartitionValues) -> bool,
        depth: usize,
    ) -> Result<Vec<Partition>> {
        if is_remote(&self.directory) {
            self.discover_partitions(|values| values.len() <= depth && may_match_prefix(values))?;
        }
        if self.partition_columns.len() != depth {
            return Err(schema_changed_error(&self.root));
        }
        let registered_locations: BTreeSet<&PathBuf> =
            self.registered.values().flatten().map(|partition| &partition.location).collect();
        let canonical_directory = store::resolve_path(&self.directory)?;
        if !self.registered.is_empty() {
            self.partitions.retain(|path| {
                !self.registered.contains_key(path) && !registered_locations.contains(&canonical_directory.join(path))
            });
            self.partitions.extend(
                self.registered.iter().filter(|(_, partition)| partition.is_some()).map(|(path, _)| path.clone()),
            );
            self.partitions.sort();
        }
        let selected_paths = self.partitions.iter().filter(|path| is_selected(&parse_partition_values(path))).collect();
        let Self { directory, manifest, registered, reads_subdirectories, .. } = &*self;
        parallel::map(self.get_listing_concurrency(), selected_paths, |path: &PathBuf| {
            let registered = registered.get(path).and_then(Option::as_ref);
            let is_default = |location: &&PathBuf| {
                **location == directory.join(path) || **location == canonical_directory.join(path)
            };
            let location = registered.map(|partition| &partition.location).filter(|location| !is_default(location));
            let files = match location {
                // This table's lock or version also covers a location that is one of its own partition directories.
                Some(location)
                    if find_enclosing_table(location)?.is_some_and(|(root, _)| root == canonical_directory) =>
                {
                    list_data_files(location, None, *reads_subdirectories)?
                }
                Some(location) => list_separate_directory(location, *reads_subdirectories)?,
                None => list_data_files(&directory.join(path), manifest.as_ref(), *reads_subdirectories)?,
            };
            let manifest = registered.and_then(|partition| partition.manifest.clone());
            Ok(Partition {
                files,
                path: path.clone(),
                values: parse_partition_values(path),
                location: location.cloned(),
                manifest,
            })
        })
    }
}

/// Lists the files of a partition whose `location` has its own commits.
fn list_separate_directory(location: &Path, reads_subdirectories: bool) -> Result<Vec<DataFile>> {
    let table = Table::open_registered(location, &Manifest::new(Default::default(), Vec::new()))?;
    let partitions = table.with_subdirectories(reads_subdirectories).list_files(|_| true)?.partitions;
    Ok(partitions.into_iter().flat_map(|partition| partition.files).collect())
}

fn schema_changed_error(table: &Path) -> hpipe_core::error::Error {
    failure!("{}: its columns changed while it was being listed; run the command again", table.display())
}
