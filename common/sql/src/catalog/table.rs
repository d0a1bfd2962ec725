//! A table that a catalog has returned: its definition, its partitions, and the directories that a write targets.

use std::fs;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::Column;
use hpipe_planner::{Plan, Scan};
use hpipe_storage::input::{Location, ReadOptions};
use hpipe_storage::store::resolve_path;
use hpipe_storage::table::{Change, Manifest, Mode, Partition, PartitionPredicate, Staging, parse_partition_values};

use super::ObjectName;
use crate::storage_format::count_header_lines;

#[derive(Clone)]
pub struct StoredTable {
    pub name: ObjectName,
    pub path: PathBuf,
    pub options: ReadOptions,
    pub manifest: Option<Manifest>,
    pub ownership: Ownership,
    /// Distinguishes the table from an earlier one of the same name.
    pub id: Option<String>,
    /// Whether the definition is stored outside the table's directory, as for a table that is external or has a
    /// `LOCATION`.
    pub is_located: bool,
    /// Whether the table's files keep their header lines, which every read skips.
    pub retains_header_lines: bool,
    /// In a warehouse directory: the database's directory joined with the table's name.
    pub entry_path: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    Managed,
    External,
    /// A directory that another tool or an earlier release wrote.
    Unrecorded,
}

/// The directory to which a write is committed: that of the table, or the location of one partition.
pub struct WriteTarget {
    pub root: PathBuf,
    /// The definition of the files in `root`.
    pub manifest: Manifest,
    /// The path of the partition whose location is `root`.
    pub relocated_partition: Option<PathBuf>,
}

/// The staged files of one write.
pub struct TableWrite {
    pub staging: Staging,
    pub change: Change,
    pub relocated_partition: Option<PathBuf>,
}

impl StoredTable {
    /// Creates a table whose `manifest` is stored outside its directory `path`.
    pub fn new_located(
        name: ObjectName,
        path: PathBuf,
        manifest: Manifest,
        is_external: bool,
        options: &ReadOptions,
    ) -> Result<Self> {
        // Earlier releases stored the EXTERNAL property without acting on it.
        let is_external = is_external || manifest.has_property("EXTERNAL", "true");
        let definition = Some(Box::new(manifest.clone()));
        Ok(Self {
            name,
            path,
            options: ReadOptions { skip_lines: count_header_lines(&manifest)?, definition, ..options.clone() },
            manifest: Some(manifest),
            ownership: if is_external { Ownership::External } else { Ownership::Managed },
            id: None,
            is_located: true,
            retains_header_lines: true,
            entry_path: None,
        })
    }

    /// Creates an external table from the file or directory `path`, which describes itself.
    pub fn from_path(name: ObjectName, path: PathBuf, manifest: Option<Manifest>, options: &ReadOptions) -> Self {
        Self {
            name,
            path,
            options: options.clone(),
            manifest,
            ownership: Ownership::External,
            id: None,
            is_located: false,
            retains_header_lines: false,
            entry_path: None,
        }
    }

    /// Only a table that `Warehouse::get_writable_table` has returned is certain to have a manifest.
    pub fn get_manifest(&self) -> &Manifest {
        self.manifest.as_ref().expect("a writable table has a manifest")
    }

    /// Returns the data columns, then the partition columns. An unnamed column is named by position: `c1`, `c2`, ...
    pub fn list_columns(&self) -> Result<Vec<Column>> {
        let mut columns = match &self.manifest {
            Some(manifest) if manifest.has_column_names() && self.options.columns.is_none() => {
                [&manifest.columns[..], &manifest.partition_columns].concat()
            }
            _ => Plan::from(Scan::new(vec![Location::Path(self.path.clone())], self.options.clone()))
                .resolve_columns()?,
        };
        for (index, column) in columns.iter_mut().enumerate() {
            column.name.get_or_insert_with(|| format!("c{}", index + 1));
        }
        Ok(columns)
    }

    pub fn is_from_command_line(&self) -> bool {
        !self.is_located && self.entry_path.is_none()
    }

    /// Whether the table's files must not be deleted: it is external, and `external.table.purge` does not apply.
    pub fn retains_files(&self) -> bool {
        let is_purged = self.is_located && self.get_manifest().has_property("external.table.purge", "true");
        self.ownership == Ownership::External && !is_purged
    }

    /// Whether a directory of the table is a partition even if it has not been added.
    pub fn discovers_partitions(&self) -> bool {
        self.options.partition_catalog.is_none() && self.get_manifest().discovers_partitions()
    }

    pub fn list_partitions(&self, is_selected: PartitionPredicate) -> Result<Vec<Partition>> {
        let mut table = self.options.open_table(&self.path)?.with_subdirectories(true);
        if let Some(catalog) = &self.options.partition_catalog {
            table.load_partitions(&**catalog, None, is_selected)?;
        }
        let depth = table.partition_columns.len();
        Ok(table.list_files_with_pruning(|values| values.len() < depth || is_selected(values), is_selected)?.partitions)
    }

    /// Like `list_partitions`, but faster in a metastore.
    pub fn list_partition_paths(&self, is_selected: PartitionPredicate) -> Result<Vec<PathBuf>> {
        Ok(match &self.options.partition_catalog {
            Some(catalog) => catalog
                .list_paths(None)?
                .into_iter()
                .filter(|path| is_selected(&parse_partition_values(path)))
                .collect(),
            None => self.list_partitions(is_selected)?.into_iter().map(|partition| partition.path).collect(),
        })
    }

    /// Returns the location of the partition with `path`, if it is not the default one.
    pub fn find_partition_location(&self, path: &Path) -> Result<Option<PathBuf>> {
        let location = match &self.options.partition_catalog {
            Some(catalog) => {
                catalog.fetch_partitions(vec![path.into()])?.remove(path).map(|partition| partition.location)
            }
            None => self.get_manifest().partition_locations.get(path).cloned().flatten(),
        };
        match location {
            Some(location) if !self.is_default_location(path, &location)? => Ok(Some(location)),
            _ => Ok(None),
        }
    }

    pub fn is_default_location(&self, partition_path: &Path, location: &Path) -> Result<bool> {
        Ok(resolve_path(location)? == resolve_path(&self.path.join(partition_path))?)
    }

    /// `partition_path` is set if the write has exactly that partition.
    pub fn choose_write_target(&self, partition_path: Option<&Path>) -> Result<WriteTarget> {
        let manifest = self.get_manifest().clone();
        let partition_path = partition_path.filter(|path| !path.is_empty());
        Ok(match partition_path.map(|path| self.find_partition_location(path)).transpose()?.flatten() {
            Some(root) => WriteTarget {
                root,
                manifest: Manifest {
                    partition_columns: Vec::new(),
                    partition_locations: Default::default(),
                    ..manifest
                },
                relocated_partition: partition_path.map(Into::into),
            },
            None => WriteTarget { root: self.path.clone(), manifest, relocated_partition: None },
        })
    }

    /// Whether `_table.json` cannot describe the directory of a write. That of a located table may contain the locations
    /// of partitions, and an Avro schema changes without a statement.
    pub fn ignores_directory_manifest(&self, relocated_partition: Option<&Path>) -> Result<bool> {
        if relocated_partition.is_some() || self.options.partition_catalog.is_some() {
            return Ok(true);
        }
        let (manifest, table_path) = (self.get_manifest(), resolve_path(&self.path)?);
        // The stored locations are resolved.
        let is_nested = |(path, location): (&PathBuf, &Option<PathBuf>)| {
            let directory = location.as_ref().and_then(|location| location.strip_prefix(&table_path).ok());
            directory.is_some_and(|directory| directory != path)
        };
        let has_nested_location = manifest.partition_locations.iter().any(is_nested);
        Ok(self.is_located && (manifest.serde.avro_schema.is_some() || has_nested_location))
    }

    /// The mode in which a write replaces the files of a partition.
    pub fn get_overwrite_mode(&self) -> Mode {
        if self.options.partition_catalog.is_some() { Mode::OverwriteRegistered } else { Mode::Overwrite }
    }
}

impl WriteTarget {
    /// The directory of the partition with `path`, relative to `root`.
    pub fn to_directory(&self, path: &Path) -> PathBuf {
        if self.relocated_partition.is_some() { PathBuf::new() } else { path.into() }
    }

    /// Stages `directories` without data files.
    pub fn stage_directories(self, directories: Vec<PathBuf>, mode: Mode) -> Result<TableWrite> {
        let staging = Staging::begin(&self.root)?;
        for directory in &directories {
            fs::create_dir_all(staging.get_staged_root().join(directory)).context(self.root.display())?;
        }
        let change = Change::new(mode, directories, Some(self.manifest));
        Ok(TableWrite { staging, change, relocated_partition: self.relocated_partition })
    }
}
