//! Detects conflicts between writers. A write derived from the rows of a table fails if another writer has changed them
//! since they were read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hpipe_core::error::{Error, Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::pipe_status::get_provenance;

use super::Partition;
use super::commit_log::list_directories_changed_after;
use super::entries::list_data_files;
use super::names::{SUCCESS, is_hidden};
use crate::store::{FileIdentity, find_metadata, is_remote, list_entries, resolve_path};

/// The partitions that a write has read.
#[derive(Clone, Default)]
pub struct ReadSet {
    partitions: Vec<ReadPartition>,
}

#[derive(Clone)]
struct ReadPartition {
    canonical_path: PathBuf,
    /// The data files of the partition when it was listed.
    file_identities: Vec<FileIdentity>,
}

impl ReadSet {
    pub fn add_partitions(&mut self, directory: &Path, partitions: &[Partition]) -> Result<()> {
        let canonical_directory = resolve_path(directory)?;
        for partition in partitions {
            self.partitions.push(ReadPartition {
                canonical_path: partition
                    .location
                    .as_deref()
                    .map_or_else(|| Ok(canonical_directory.join(&partition.path)), resolve_path)?,
                file_identities: partition.files.iter().map(|file| file.identity).collect(),
            });
        }
        Ok(())
    }

    /// Fails if another writer has changed a partition of `table` that was read, or one of `replaced_directories`,
    /// which the write overwrites and which are relative to `table`. `name` is the table's name in messages. The caller
    /// must hold the lock of a local table.
    pub(super) fn validate_unchanged(&self, table: &Path, name: &str, replaced_directories: &[PathBuf]) -> Result<()> {
        for ReadPartition { canonical_path, file_identities } in &self.partitions {
            let Ok(partition) = canonical_path.strip_prefix(table) else { continue };
            if !list_data_files(canonical_path, None, true)?.iter().map(|file| &file.identity).eq(file_identities) {
                return Err(conflict_error(name, partition));
            }
        }
        // Rows piped from another process carry no file list, and a partition may have been created after the listing.
        // Modification times detect both cases.
        let Some(since) = get_provenance().table_listed_at else { return Ok(()) };
        if is_remote(table) && !replaced_directories.is_empty() {
            let changed: BTreeSet<PathBuf> = list_directories_changed_after(table, since)?.into_iter().collect();
            let replaced: BTreeSet<&Path> = replaced_directories.iter().map(PathBuf::as_path).collect();
            let changed_descendant = changed
                .iter()
                .map(PathBuf::as_path)
                .find(|path| path.ancestors().any(|parent| replaced.contains(parent)));
            let find_changed_ancestor =
                || replaced.iter().copied().find(|path| path.ancestors().any(|parent| changed.contains(parent)));
            if let Some(path) = changed_descendant.or_else(find_changed_ancestor) {
                return Err(conflict_error(name, path));
            }
        }
        for directory in replaced_directories {
            if let Some(changed) = find_directory_changed_after(since, &table.join(directory))? {
                return Err(conflict_error(name, changed.strip_prefix(table).unwrap_or(&changed)));
            }
        }
        Ok(())
    }
}

fn conflict_error(table: &str, partition: &Path) -> Error {
    let path = Path::new(table).join(partition);
    failure!(
        "{}: another writer changed it meanwhile, so nothing was published; run the command again",
        path.components().as_path().display()
    )
}

/// Finds a directory at or below `directory` with a file modified after `since`. Every commit sets the exact
/// modification time of its `_SUCCESS` file.
fn find_directory_changed_after(since: SystemTime, directory: &Path) -> Result<Option<PathBuf>> {
    let now = SystemTime::now();
    for entry in list_entries(directory)?.iter().filter(|entry| !is_hidden(&entry.name) || entry.name == SUCCESS) {
        let path = directory.join(&entry.name);
        if entry.is_directory {
            if let Some(changed) = find_directory_changed_after(since, &path)? {
                return Ok(Some(changed));
            }
            continue;
        }
        let time = match entry.object {
            Some(object) => Some(object.modified),
            None => find_metadata(&path)?.map(|file| file.modified()).transpose().context(path.display())?,
        };
        // A modification time in the future comes from a different clock, so it is ignored.
        if time.is_some_and(|time| since < time && time <= now) {
            return Ok(Some(directory.into()));
        }
    }
    Ok(None)
}
