//! Atomic changes to one or more directories, on disk, in an object store, or both.
//!
//! One directory is the primary, and the creation of its commit record is the commit point. The records of the other
//! directories are written before it and refer to it. Before the commit point nothing is published. After it
//! `commit` succeeds, and the next reader or writer of a directory finishes whatever this process could not.
//!
//! ```text
//! lock ─▶ check preconditions ─▶ record secondaries ─▶ record primary ─▶ apply steps ─▶ retire records
//!         └─────────── recovery discards the transaction ───────────┘└────── recovery finishes it ─────┘
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::usage;

use super::edit::{Action, Deferred, Edit, FileEdit};
use super::local_commit::{self, LocalCommit};
use super::lock::DirectoryLock;
use super::remote_commit::RemoteCommit;
use super::snapshot::find_enclosing_table;
use super::{Change, Manifest, Mode, Staging, Table, commit_log, validate_writable};
use crate::store::{self, FileIdentity, is_remote};

#[derive(Default)]
#[must_use]
pub struct Transaction<'a> {
    /// Keyed by canonical directory path. Locks are acquired in path order, so transactions cannot deadlock.
    edits: BTreeMap<PathBuf, Edit<'a>>,
    /// Directories that the preconditions read.
    read_directories: BTreeSet<PathBuf>,
    preconditions: Vec<Deferred<'a, ()>>,
}

impl<'a> Transaction<'a> {
    /// Adds a `precondition`, whose error fails the commit. It may read `directory` and the edited directories, and
    /// must not lock or recover them.
    pub fn add_precondition(&mut self, directory: &Path, precondition: impl Fn() -> Result<()> + 'a) -> Result<()> {
        if store::is_remote(directory) || store::is_directory(directory)? {
            self.read_directories.insert(store::canonicalize_path(directory)?);
        }
        self.preconditions.push(Box::new(precondition));
        Ok(())
    }

    pub fn write_rows(&mut self, staging: Staging, change: Change) -> Result<()> {
        match self.edits.get_mut(&staging.table) {
            Some(edit) => edit.merge_write(staging, change),
            None => self.add_edit(staging, Action::Write { changes: vec![change], update_manifest: None }),
        }
    }

    /// Applies `update` to the manifest, after the writes that have been added.
    pub fn update_manifest(&mut self, table: &Path, update: impl Fn(Manifest) -> Result<Manifest> + 'a) -> Result<()> {
        let staging = Staging::begin(table)?;
        if let Some(Edit { action: Action::Write { update_manifest, .. }, .. }) = self.edits.get_mut(&staging.table) {
            *update_manifest = Some(Box::new(update));
            return Ok(());
        }
        self.add_edit(staging, Action::Write { changes: Vec::new(), update_manifest: Some(Box::new(update)) })
    }

    pub fn remove_partitions(
        &mut self,
        table: &'a Path,
        definition: Option<&'a Manifest>,
        is_selected: impl Fn(&[Option<Vec<u8>>]) -> bool + 'a,
    ) -> Result<()> {
        let list_directories = move || {
            let mut partitions = Table::open_locked(table, definition)?.list_files(&is_selected)?.partitions;
            partitions.retain(|partition| partition.location.is_none());
            for partition in &partitions {
                validate_writable(&table.join(&partition.path), Mode::Overwrite)?;
            }
            Ok(partitions.into_iter().map(|partition| partition.path).collect())
        };
        self.add_edit(Staging::begin(table)?, Action::RemovePartitions(Box::new(list_directories)))
    }

    /// `old` and `new` are relative to `table`.
    pub fn rename_partition(&mut self, table: &Path, old: PathBuf, new: PathBuf) -> Result<()> {
        self.add_edit(Staging::begin(table)?, Action::RenamePartition { old, new })
    }

    /// Removes `table`. The commit fails if its directory contains anything but table data.
    pub fn drop_table(&mut self, table: &Path) -> Result<()> {
        self.add_edit(Staging::begin(table)?, Action::DropTable)
    }

    /// On disk this is a single `rename`, so the transaction must change nothing else.
    pub fn rename_table(&mut self, old: &Path, new: &Path) -> Result<()> {
        if is_remote(new) {
            self.add_edit(Staging::begin(new)?, Action::MoveFrom(store::canonicalize_path(old)?))?;
        }
        self.add_edit(Staging::begin(old)?, Action::MoveTo(new.into()))
    }

    /// Writes and removes small files in `directory`. Even if `list_edits` returns no edits, the commit is serialized
    /// with those of the directory's other writers. Several calls for one directory must edit different files.
    pub fn edit_files(&mut self, directory: &Path, list_edits: impl Fn() -> Result<Vec<FileEdit>> + 'a) -> Result<()> {
        let staging = Staging::begin_inside(directory)?;
        if let Some(Edit { action: Action::EditFiles(list_all), .. }) = self.edits.get_mut(&staging.table) {
            let list_earlier = std::mem::replace(list_all, Box::new(|| Ok(Vec::new())));
            *list_all = Box::new(move || Ok(list_earlier()?.into_iter().chain(list_edits()?).collect()));
            return Ok(());
        }
        self.add_edit(staging, Action::EditFiles(Box::new(list_edits)))
    }

    /// Removes `files` from `directory`. The commit fails if a file no longer has its listed `FileIdentity`.
    pub fn delete_source_files(&mut self, directory: &Path, files: Vec<(PathBuf, FileIdentity)>) -> Result<()> {
        let canonical_directory = store::canonicalize_path(directory)?;
        let (root, partition) = find_enclosing_table(&canonical_directory)?.unwrap_or((directory, Path::new("")));
        let files = files.into_iter().map(|(name, identity)| (partition.join(name), identity)).collect();
        self.add_edit(Staging::begin_inside(root)?, Action::ConsumeFiles(files))
    }

    pub(super) fn add_edit(&mut self, staging: Staging, action: Action<'a>) -> Result<()> {
        if self.edits.contains_key(&staging.table) {
            return Err(usage!("{}: this statement would change the directory in two ways", staging.name));
        }
        self.edits.insert(staging.table.clone(), Edit { staging, action });
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        if self.edits.is_empty() {
            return Ok(());
        }
        let (remote_edits, local_edits): (Vec<_>, Vec<_>) =
            self.edits.values().partition(|edit| is_remote(&edit.staging.table));
        if let [edit] = local_edits[..]
            && remote_edits.is_empty()
            && self.preconditions.is_empty()
            && local_commit::try_create_table(edit)?
        {
            return Ok(());
        }
        let is_durable = !remote_edits.is_empty() || local_commit::discards_data(&local_edits)?;
        if is_durable {
            local_commit::sync_staged_files(&local_edits)?;
        }
        let _locks = self.lock_local_directories()?;
        let check_preconditions = || {
            for directory in self.read_directories.iter().filter(|directory| is_remote(directory)) {
                commit_log::recover(directory)?;
            }
            self.preconditions.iter().try_for_each(|precondition| precondition())
        };
        if remote_edits.is_empty() {
            check_preconditions()?;
            return LocalCommit::prepare(&local_edits, is_durable)?.commit();
        }
        RemoteCommit::new(&remote_edits)?.commit(&check_preconditions, &local_edits)
    }

    fn lock_local_directories(&self) -> Result<Vec<DirectoryLock>> {
        let directories: BTreeSet<&PathBuf> = self.edits.keys().chain(&self.read_directories).collect();
        let mut locks = Vec::new();
        for directory in directories.into_iter().filter(|directory| !is_remote(directory)) {
            locks.push(if self.edits.contains_key(directory) {
                DirectoryLock::for_commit(directory)?
            } else {
                DirectoryLock::for_reading(directory)?
            });
        }
        Ok(locks)
    }
}
