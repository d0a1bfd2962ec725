//! A staged write to a table: its mode, its directories, and its effect on `_table.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::Column;

use super::names::{
    ReducerFile, UNION_DIRECTORY_PREFIX, is_commit_metadata, is_hidden, is_table_file, normalize_partition_value,
    parse_partition_directory,
};
use super::{Manifest, ReadSet, Table, describe_columns};
use crate::store::{Entry, find_identity, list_entries};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mode {
    /// Existing data is an error.
    Create,
    Append,
    /// Like `Create`, but existing empty files are allowed. Used for immutable tables.
    AppendIfEmpty,
    Overwrite,
    /// Like `Overwrite`, but a file of any name is table data, because a catalog assigns the directories to the table.
    OverwriteRegistered,
    /// Like `Overwrite`, but the directories may contain deeper partitions.
    OverwriteAll,
    /// New files replace existing files of the same name. Other existing files are retained.
    Rewrite,
}

impl Mode {
    pub fn is_append(self) -> bool {
        matches!(self, Self::Append | Self::AppendIfEmpty)
    }

    pub(super) fn is_overwrite(self) -> bool {
        matches!(self, Self::Overwrite | Self::OverwriteRegistered | Self::OverwriteAll)
    }
}

pub struct Change {
    pub mode: Mode,
    /// The directories to publish, relative to the table. An empty path is the table itself.
    pub directories: Vec<PathBuf>,
    /// Describes the new data. `None` for files that start with a header.
    pub manifest: Option<Manifest>,
    /// The partitions that the write has read, which must be unchanged at the commit.
    pub read_set: ReadSet,
    /// New files, relative to the table, that are not known to have the table's bucketing and sort order, and so get no
    /// `LayoutStamp`.
    pub unstamped_files: BTreeSet<PathBuf>,
    /// Whether `_table.json` is left as it is, because the definition is stored elsewhere.
    pub omits_manifest: bool,
    /// Whether the writer has made the catalog show the written partitions, even if `_table.json` hides them.
    pub is_registered: bool,
}

impl Change {
    pub fn new(mode: Mode, directories: Vec<PathBuf>, manifest: Option<Manifest>) -> Self {
        Self {
            mode,
            directories,
            manifest,
            read_set: ReadSet::default(),
            unstamped_files: BTreeSet::new(),
            omits_manifest: false,
            is_registered: false,
        }
    }

    /// The directories in which a concurrent write conflicts with this change, because its rows would be lost or would
    /// violate the new sort order.
    pub(super) fn list_replaced_directories(&self) -> Vec<PathBuf> {
        match self.mode {
            Mode::Create | Mode::Append | Mode::AppendIfEmpty => Vec::new(),
            Mode::Overwrite | Mode::OverwriteRegistered | Mode::OverwriteAll => self.directories.clone(),
            Mode::Rewrite => vec![PathBuf::new()],
        }
    }

    pub(super) fn writes_table_root(&self) -> bool {
        self.directories == [PathBuf::new()]
    }

    /// Returns the existing partitions that an overwrite must also remove, because their directory names represent the
    /// same typed values as a written one, such as `hour=06` and `hour=6`.
    pub(super) fn list_equivalent_directories(&self, table: &Path) -> Result<Vec<PathBuf>> {
        let columns = self.manifest.as_ref().map_or(&[][..], |manifest| &manifest.partition_columns);
        let depth = self.directories.first().map_or(0, |directory| directory.iter().count());
        let has_typed_column = columns.iter().take(depth).any(|column| column.ty.is_some_and(|ty| !ty.is_text()));
        if !self.mode.is_overwrite() || !has_typed_column {
            return Ok(Vec::new());
        }
        let normalize = |path: &Path| -> Option<Vec<Option<Vec<u8>>>> {
            let normalize_level = |(name, column): (_, &Column)| {
                let (_, value) =
                    parse_partition_directory(name).filter(|(column_name, _)| column.has_name(column_name))?;
                Some(value.map(|text| normalize_partition_value(column.ty, &text).into_owned()))
            };
            path.iter().zip(columns).map(normalize_level).collect()
        };
        let written_prefixes: BTreeSet<_> =
            self.directories.iter().flat_map(|directory| directory.ancestors()).filter_map(normalize).collect();
        let mut equivalent_directories = vec![PathBuf::new()];
        for _ in 0..depth {
            for parent in std::mem::take(&mut equivalent_directories) {
                let children = list_entries(&table.join(&parent))?.into_iter().filter(|entry| entry.is_directory);
                let paths = children.map(|entry| parent.join(entry.name));
                equivalent_directories.extend(
                    paths.filter(|path| normalize(path).is_some_and(|values| written_prefixes.contains(&values))),
                );
            }
        }
        let written_directories: BTreeSet<&PathBuf> = self.directories.iter().collect();
        equivalent_directories.retain(|path| !written_directories.contains(path));
        equivalent_directories.iter().try_for_each(|path| validate_writable(&table.join(path), self.mode))?;
        Ok(equivalent_directories)
    }

    /// The manifest of `table` after this change. A write never changes `managed_id`, and it changes
    /// `properties` only if it redefines the whole table.
    pub(super) fn merge_manifest(&self, table: &Path, current: Option<&Manifest>) -> Result<Option<Manifest>> {
        let Some(write_manifest) = self.manifest.as_ref().filter(|_| !self.omits_manifest) else {
            let keeps_order = |current: &Manifest| current.files_in_order && !self.omits_manifest;
            return Ok(current.map(|current| Manifest { files_in_order: keeps_order(current), ..current.clone() }));
        };
        let managed_id = current.and_then(|current| current.managed_id.clone());
        if self.writes_table_root() && matches!(self.mode, Mode::OverwriteAll) {
            return Ok(Some(Manifest { managed_id, ..write_manifest.clone() }));
        }
        let Some(current) = current else {
            let describes_all_rows =
                self.mode == Mode::Rewrite || !self.retains_undescribed_rows(table, write_manifest)?;
            return Ok(describes_all_rows.then(|| Manifest { managed_id, ..write_manifest.clone() }));
        };
        let mut merged = if self.mode == Mode::Rewrite {
            if current.get_read_settings() != write_manifest.get_read_settings() {
                return Err(failure!("another statement changed its definition, so nothing was published"));
            }
            write_manifest.clone()
        } else {
            current.merge_write(write_manifest)?
        };
        merged.files_in_order &= !self.mode.is_append();
        if self.mode == Mode::Overwrite && self.writes_table_root() {
            // No old row remains, so the buckets and order of the new rows hold for the table.
            let columns = if write_manifest.has_column_names() && !merged.has_column_names() {
                write_manifest.columns.clone()
            } else {
                merged.columns
            };
            merged = Manifest { columns, expected_columns: merged.expected_columns, ..write_manifest.clone() };
        }
        let is_visible = |directory: &&PathBuf| match current.partition_locations.get(*directory) {
            Some(location) => location.as_ref() == Some(&table.join(directory)),
            None => current.discovers_partitions() || directory.is_empty(),
        };
        if !self.is_registered
            && let Some(directory) = self.directories.iter().find(|directory| !is_visible(directory))
        {
            return Err(failure!(
                "the partition {} has its own location or is not registered, so only hql can write it",
                directory.display()
            ));
        }
        let Manifest { properties, annotations, partition_locations, .. } = current.clone();
        Ok(Some(Manifest { managed_id, properties, annotations, partition_locations, ..merged }))
    }

    /// For a table without a manifest: whether rows that another program wrote remain after this change.
    fn retains_undescribed_rows(&self, table: &Path, write_manifest: &Manifest) -> Result<bool> {
        let snapshot = Table::open_locked(table, None)?.list_files(|_| true)?;
        let mut nonempty_partitions = snapshot.partitions.iter().filter(|partition| !partition.files.is_empty());
        let has_existing_layout =
            nonempty_partitions.clone().next().is_some() || !snapshot.partition_columns.is_empty();
        if has_existing_layout
            && !Column::are_compatible(&snapshot.partition_columns, &write_manifest.partition_columns)
        {
            let [existing, new] = [&snapshot.partition_columns, &write_manifest.partition_columns]
                .map(|columns| if columns.is_empty() { "nothing".into() } else { describe_columns(columns) });
            return Err(failure!(
                "the directory contains data that is partitioned by {existing}, but this write is by {new}"
            ));
        }
        let directories: BTreeSet<&Path> = self.directories.iter().map(PathBuf::as_path).collect();
        let is_replaced =
            |path: &Path| !self.mode.is_append() && path.ancestors().any(|parent| directories.contains(parent));
        Ok(nonempty_partitions.any(|partition| !is_replaced(&partition.path)))
    }
}

/// Fails if the existing contents of `directory` do not permit a write with `mode`.
pub fn validate_writable(directory: &Path, mode: Mode) -> Result<()> {
    if matches!(mode, Mode::Append | Mode::Rewrite) {
        return Ok(());
    }
    let directory_name = directory.components().as_path().display();
    for entry in list_entries(directory)? {
        let path = directory.join(&entry.name);
        let is_partition = entry.is_directory && parse_partition_directory(&entry.name).is_some();
        match mode {
            _ if is_commit_metadata(&entry.name) => {}
            Mode::Create | Mode::AppendIfEmpty if is_hidden(&entry.name) && !is_partition => {}
            Mode::AppendIfEmpty if !entry.is_directory && find_identity(&path)?.is_some_and(|file| file.size == 0) => {}
            Mode::AppendIfEmpty => {
                return Err(failure!(
                    "{directory_name} already holds data, and is immutable or was written concurrently"
                ));
            }
            Mode::Create => return Err(failure!("{directory_name} already holds data; add --overwrite or --append")),
            Mode::OverwriteAll if is_partition => validate_writable(&path, mode)?,
            _ if is_partition => {
                return Err(failure!("{directory_name} holds partitions; --overwrite=all replaces them too"));
            }
            Mode::OverwriteRegistered
                if !entry.is_directory
                    || entry.name.as_encoded_bytes().starts_with(UNION_DIRECTORY_PREFIX)
                    || is_hidden(&entry.name) => {}
            _ if !entry.is_directory && is_table_file(&entry.name) => {}
            _ => return Err(failure!("{} is not table data, so its directory is not replaced", path.display())),
        }
    }
    Ok(())
}

/// Maps each reducer index to one more than the highest copy number of its files in `listing`.
pub(super) fn find_next_copy_numbers(listing: &[Entry]) -> BTreeMap<u32, u32> {
    let mut next_copy_numbers = BTreeMap::new();
    for file in listing.iter().filter_map(|entry| ReducerFile::parse(&entry.name)) {
        let next = next_copy_numbers.entry(file.reducer_index).or_insert(0);
        *next = u32::max(*next, file.copy_number + 1);
    }
    next_copy_numbers
}
