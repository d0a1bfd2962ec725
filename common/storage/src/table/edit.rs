//! A transaction's edit of one directory, whether local or in an object store.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::{failure, usage};

use super::change::find_next_copy_numbers;
use super::names::ReducerFile;
use super::{Change, Manifest, Mode, Staging, validate_writable};
use crate::store::{self, FileIdentity, list_entries};

/// A value that depends on the stored state. It is computed under the transaction's locks, and again in each retry.
pub(super) type Deferred<'a, T> = Box<dyn Fn() -> Result<T> + 'a>;

/// The new contents of a small file, or `None` to remove it.
pub struct FileEdit {
    pub name: String,
    pub contents: Option<Vec<u8>>,
}

pub(super) struct Edit<'a> {
    pub staging: Staging,
    pub action: Action<'a>,
}

/// Paths are relative to the edited directory, except in `MoveTo` and `MoveFrom`.
pub(super) enum Action<'a> {
    /// The `directories` of the `changes` are disjoint. `update_manifest` is applied after all the changes.
    Write {
        changes: Vec<Change>,
        update_manifest: Option<ManifestUpdate<'a>>,
    },
    RemovePartitions(Deferred<'a, Vec<PathBuf>>),
    RenamePartition {
        old: PathBuf,
        new: PathBuf,
    },
    DropTable,
    /// Moves the edited table to this path.
    MoveTo(PathBuf),
    /// Copies the table at this URL into the edited directory. Used only in an object store, which has no rename.
    MoveFrom(PathBuf),
    EditFiles(Deferred<'a, Vec<FileEdit>>),
    /// Removes files whose rows the transaction has copied, provided that they are unchanged.
    ConsumeFiles(Vec<(PathBuf, FileIdentity)>),
    /// Removes the uploads that other writers have left in an object store.
    RemoveUploads,
}

pub(super) type ManifestUpdate<'a> = Box<dyn Fn(Manifest) -> Result<Manifest> + 'a>;

/// The table's manifest before and after an edit. `None` means that the table has no manifest.
pub(super) struct ManifestTransition {
    pub old: Option<Manifest>,
    pub new: Option<Manifest>,
}

impl Edit<'_> {
    /// Checks the action against the directory's current contents.
    pub fn validate(&self) -> Result<()> {
        let table = Path::new(&self.staging.name);
        match &self.action {
            Action::Write { changes, .. } => {
                for change in changes {
                    let directories = change.directories.iter().map(|directory| table.join(directory)).collect();
                    store::for_each_path(directories, |directory| validate_writable(directory, change.mode))?;
                    let replaced_directories = change.list_replaced_directories();
                    change.read_set.validate_unchanged(
                        &self.staging.table,
                        &self.staging.name,
                        &replaced_directories,
                    )?;
                }
            }
            Action::RenamePartition { old, new } => {
                if !store::exists(&table.join(old))? {
                    return Err(failure!("{}: the partition does not exist", table.join(old).display()));
                }
                if store::exists(&table.join(new))? {
                    return Err(failure!("{}: the partition exists already", table.join(new).display()));
                }
            }
            Action::DropTable => validate_writable(table, Mode::OverwriteAll)?,
            Action::ConsumeFiles(files) => {
                for (file, identity) in files {
                    if store::find_identity(&table.join(file))? != Some(*identity) {
                        return Err(source_changed_error(&table.join(file)));
                    }
                }
            }
            Action::RemovePartitions(_)
            | Action::MoveTo(_)
            | Action::MoveFrom(_)
            | Action::EditFiles(_)
            | Action::RemoveUploads => {}
        }
        Ok(())
    }

    pub fn compute_manifest_transition(&self) -> Result<ManifestTransition> {
        let old = Manifest::read(&self.staging.table)?;
        let mut new = old.clone();
        if let Action::Write { changes, update_manifest } = &self.action {
            for change in changes {
                new = change
                    .merge_manifest(&self.staging.table, new.as_ref())
                    .map_err(|error| error.context(&self.staging.name))?;
            }
            if let Some(update) = update_manifest {
                let manifest = new.ok_or_else(|| failure!("{}: the table has no _table.json", self.staging.name))?;
                new = Some(update(manifest)?);
            }
        }
        Ok(ManifestTransition { old, new })
    }

    /// Adds a later write to the same table, by moving its files into this edit's staging directory.
    pub fn merge_write(&mut self, later_staging: Staging, mut later_change: Change) -> Result<()> {
        let Action::Write { changes, .. } = &mut self.action else {
            return Err(usage!("{}: one statement cannot both change it and write rows to it", self.staging.name));
        };
        let earlier_directories: BTreeSet<&PathBuf> = changes.iter().flat_map(|change| &change.directories).collect();
        let is_redefinition = |change: &Change| change.mode == Mode::OverwriteAll;
        let has_redefinition = is_redefinition(&later_change) || changes.iter().any(is_redefinition);
        for directory in &later_change.directories {
            if has_redefinition || (earlier_directories.contains(directory) && !later_change.mode.is_append()) {
                return Err(usage!(
                    "{}: one insert of this statement would overwrite the rows of another",
                    Path::new(&self.staging.name).join(directory).components().as_path().display()
                ));
            }
            let source = later_staging.get_staged_root().join(directory);
            let destination = self.staging.get_staged_root().join(directory);
            fs::create_dir_all(&destination).context(&self.staging.name)?;
            renumber_copies(&destination, &source)?;
            for entry in list_entries(&source)? {
                fs::rename(source.join(&entry.name), destination.join(&entry.name)).context(&self.staging.name)?;
            }
        }
        later_change.directories.retain(|directory| !earlier_directories.contains(directory));
        changes.push(later_change);
        self.staging.merged_stagings.push(later_staging);
        Ok(())
    }
}

pub(super) fn source_changed_error(path: &Path) -> hpipe_core::error::Error {
    failure!("{}: another process changed or removed it during the load, so nothing was loaded", path.display())
}

/// Renames the files in `staged` so that their copy numbers follow those in `existing`.
/// Returns the number of entries in `existing`.
pub(super) fn renumber_copies(existing: &Path, staged: &Path) -> Result<usize> {
    let listing = list_entries(existing)?;
    let next_copy_numbers = find_next_copy_numbers(&listing);
    let mut files: Vec<_> = list_entries(staged)?.iter().filter_map(|entry| ReducerFile::parse(&entry.name)).collect();
    // Rename in descending order of copy number, so that no rename overwrites a staged file.
    files.sort_by_key(|file| std::cmp::Reverse(file.copy_number));
    for file in files {
        if let Some(&first_copy_number) = next_copy_numbers.get(&file.reducer_index) {
            let old_name = file.format_name();
            let new_name = ReducerFile { copy_number: first_copy_number + file.copy_number, ..file }.format_name();
            fs::rename(staged.join(old_name), staged.join(new_name)).context(existing.display())?;
        }
    }
    Ok(listing.len())
}
