//! Commits to local directories. A partition is replaced by exchanging its whole directory, so it is entirely old or
//! entirely new at each moment; an append first links the old files into the new directory. Where that is impossible
//! or slow, the files are renamed one by one under the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::{cleanup, parallel, sys};

use super::commit_log::Decision;
use super::edit::{Action, Edit, FileEdit, ManifestTransition, renumber_copies};
use super::inherit::copy_access_control;
use super::journal::{
    Journal, JournalEntry, JournalReference, Primary, UndoLog, checkpoint, remove_journal, sync_path, warn_after_commit,
};
use super::layout_stamp::LayoutStamp;
use super::names::{MANIFEST, ReducerFile, SUCCESS, is_commit_metadata, parse_checksum_name};
use super::{Change, Manifest, Mode, Staging};
use crate::store::{self, find_link_metadata, find_metadata, list_entries};

/// An append to a directory with more entries than this renames the new files one by one, instead of hard-linking every
/// existing file into the staged directory.
const MAX_LINKED_FILES: usize = 64;

/// The local part of a transaction, prepared under its locks. The first participant is the primary, unless the
/// transaction also has a remote part.
pub(super) struct LocalCommit<'a> {
    participants: Vec<Participant<'a>>,
}

struct Participant<'a> {
    staging: &'a Staging,
    journal: Journal,
    /// A single system call that commits the edit without a journal. Used only if there is no other participant.
    atomic_operation: Option<AtomicOperation<'a>>,
}

enum AtomicOperation<'a> {
    ExchangeRoot,
    RenameTable(&'a Path),
}

/// Publishes a new table with one rename. Returns `false` if the table exists, or unless `edit` is a write with one
/// `Change` and no `update_manifest`.
pub(super) fn try_create_table(edit: &Edit) -> Result<bool> {
    let Action::Write { changes, update_manifest: None } = &edit.action else { return Ok(false) };
    let (staging, [change]) = (&edit.staging, &changes[..]) else { return Ok(false) };
    if store::exists(&staging.table)? {
        return Ok(false);
    }
    let manifest = change.manifest.clone().map(|manifest| Manifest { managed_id: None, ..manifest });
    stage_manifest(staging, manifest.as_ref())?;
    stamp_files(staging, Path::new(""), manifest.as_ref().and_then(LayoutStamp::from_manifest).as_ref(), changes)?;
    checkpoint();
    cleanup::try_publish_result(|| match fs::rename(staging.get_staged_root(), &staging.table) {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => Ok(false),
        Err(error) => Err(error).context(&staging.name),
    })
}

/// Whether `edits` may remove or move existing rows, in which case the new files must be synced before the commit.
pub(super) fn discards_data(edits: &[&Edit]) -> Result<bool> {
    for edit in edits {
        match &edit.action {
            Action::Write { changes, .. } => {
                for change in changes.iter().filter(|change| change.mode.is_overwrite() || change.mode == Mode::Rewrite)
                {
                    for directory in &change.directories {
                        if store::exists(&edit.staging.table.join(directory))? {
                            return Ok(true);
                        }
                    }
                }
            }
            Action::EditFiles(_) => {}
            _ => return Ok(true),
        }
    }
    Ok(false)
}

pub(super) fn sync_staged_files(edits: &[&Edit]) -> Result<()> {
    let mut writes = edits.iter().filter(|edit| matches!(edit.action, Action::Write { .. }));
    writes.try_for_each(|edit| sync_tree(&edit.staging.get_staged_root()))
}

impl<'a> LocalCommit<'a> {
    pub fn prepare(edits: &[&'a Edit], is_durable: bool) -> Result<Self> {
        let mut participants = Vec::new();
        for edit in edits {
            let participant = Participant::prepare(edit, is_durable)?;
            if !participant.journal.steps.is_empty() || participant.atomic_operation.is_some() {
                participants.push(participant);
            }
        }
        Ok(Self { participants })
    }

    /// Commits a transaction that has no remote part.
    pub fn commit(mut self) -> Result<()> {
        let Some((primary, secondaries)) = self.participants.split_first_mut() else { return Ok(()) };
        for secondary in secondaries {
            let [primary_table, secondary_table] = [&primary.staging.table, &secondary.staging.table];
            let to_secondary = JournalReference::new(primary_table, secondary_table, &secondary.journal.staging);
            let to_primary = JournalReference::new(secondary_table, primary_table, &primary.journal.staging);
            primary.journal.secondaries.push(to_secondary);
            secondary.journal.primary = Some(Primary::Local(to_primary));
        }
        cleanup::publish_result(|| match &self.participants[..] {
            [participant] if participant.try_atomic_operation()? => Ok(()),
            _ => self.commit_with_journals(),
        })
    }

    fn commit_with_journals(&self) -> Result<()> {
        let (primary, secondaries) = (&self.participants[0], &self.participants[1..]);
        let write_result = write_secondary_journals(secondaries).and_then(|()| primary.write_journal());
        if let Err(error) = write_result {
            remove_secondary_journals(secondaries);
            return Err(error);
        }
        let mut undo_log = UndoLog::default();
        let apply_result = primary.journal.sync_directory(&primary.staging.table).and_then(|()| {
            let mut participants = self.participants.iter();
            participants
                .try_for_each(|participant| participant.journal.apply(&participant.staging.table, Some(&mut undo_log)))
        });
        match apply_result {
            Ok(()) => warn_after_commit(self.retire_journals()),
            // The locks have kept hpipe's readers from seeing the applied steps, so the transaction can still be
            // aborted.
            Err(error) if undo_log.roll_back().is_ok() && remove_journal(&primary.staging.table).is_ok() => {
                remove_secondary_journals(secondaries);
                return Err(error);
            }
            Err(_) => warn_after_commit(self.finish()),
        }
        Ok(())
    }

    /// Writes every journal as a secondary of the remote primary record that `decision` identifies.
    pub fn record_as_secondaries(&mut self, decision: &Decision) -> Result<()> {
        for participant in &mut self.participants {
            participant.journal.primary = Some(Primary::Remote(decision.clone()));
        }
        write_secondary_journals(&self.participants)
    }

    pub fn abort(&self) {
        remove_secondary_journals(&self.participants);
    }

    /// Applies the steps of a transaction that can no longer be aborted.
    pub fn finish(&self) -> Result<()> {
        for participant in &self.participants {
            participant.journal.apply(&participant.staging.table, None)?;
        }
        self.retire_journals()
    }

    fn retire_journals(&self) -> Result<()> {
        for participant in self.participants.iter().rev() {
            participant.journal.retire(&participant.staging.table)?;
            participant.journal.prune_directories(&participant.staging.table);
        }
        Ok(())
    }
}

fn write_secondary_journals(secondaries: &[Participant]) -> Result<()> {
    for secondary in secondaries {
        secondary.write_journal()?;
        secondary.journal.sync_directory(&secondary.staging.table)?;
    }
    Ok(())
}

fn remove_secondary_journals(secondaries: &[Participant]) {
    for secondary in secondaries {
        // If this removal fails, recovery discards the journal, because its primary was not committed.
        drop(remove_journal(&secondary.staging.table));
    }
}

impl<'a> Participant<'a> {
    fn prepare(edit: &'a Edit, is_durable: bool) -> Result<Self> {
        let staging = &edit.staging;
        let journal = Journal { staging: staging.get_path_from_table(), is_durable, ..Journal::default() };
        let mut participant = Self { staging, journal, atomic_operation: None };
        let manifest_change =
            matches!(edit.action, Action::Write { .. }).then(|| edit.compute_manifest_transition()).transpose()?;
        edit.validate()?;
        let steps = &mut participant.journal.steps;
        match &edit.action {
            Action::Write { changes, .. } => {
                participant.prepare_write(changes, &manifest_change.expect("a write has its manifests computed"))?;
            }
            Action::RemovePartitions(list_directories) => {
                let directories = list_directories()?;
                steps.extend(directories.iter().cloned().map(JournalEntry::Remove));
                steps.extend(list_pruning_steps(&directories));
            }
            Action::RenamePartition { old, new } => {
                steps.push(JournalEntry::Rename(old.clone(), new.clone()));
                steps.extend(list_pruning_steps(std::slice::from_ref(old)));
            }
            Action::DropTable => {
                let names = list_entries(&staging.table)?.into_iter().map(|entry| entry.name);
                steps.extend(
                    names.filter(|name| !is_commit_metadata(name)).map(|name| JournalEntry::Remove(name.into())),
                );
                steps.push(JournalEntry::Prune(PathBuf::new()));
            }
            Action::MoveTo(new) => participant.atomic_operation = Some(AtomicOperation::RenameTable(new)),
            Action::MoveFrom(_) | Action::RemoveUploads => unreachable!("only a remote directory has this action"),
            Action::EditFiles(list_edits) => {
                for FileEdit { name, contents } in list_edits()? {
                    steps.push(match contents {
                        Some(contents) => {
                            write_synced(&staging.get_staged_root().join(&name), &contents).context(&staging.name)?;
                            JournalEntry::Install(name.into())
                        }
                        None => JournalEntry::Remove(name.into()),
                    });
                }
                participant.journal.is_durable = true;
            }
            Action::ConsumeFiles(files) => {
                steps.extend(files.iter().map(|(path, identity)| JournalEntry::Consume(path.clone(), *identity)));
            }
        }
        Ok(participant)
    }

    fn prepare_write(&mut self, changes: &[Change], manifest_change: &ManifestTransition) -> Result<()> {
        let (staging, staged_root) = (self.staging, self.staging.get_staged_root());
        validate_directories(staging, changes)?;
        let mut unexchangeable_directories = BTreeSet::new();
        copy_access_control(&staged_root, &staging.table, &mut unexchangeable_directories)?;
        stamp_files(
            staging,
            Path::new(""),
            manifest_change.new.as_ref().and_then(LayoutStamp::from_manifest).as_ref(),
            changes,
        )?;
        let mut steps = Vec::new();
        for change in changes {
            steps.extend(change.list_equivalent_directories(&staging.table)?.into_iter().map(JournalEntry::Remove));
            for directory in &change.directories {
                let (existing, staged) = (staging.table.join(directory), staged_root.join(directory));
                if store::exists(&existing)? {
                    if change.mode.is_append() && renumber_copies(&existing, &staged)? > MAX_LINKED_FILES {
                        unexchangeable_directories.insert(existing.clone());
                    }
                    if !unexchangeable_directories.contains(&existing) && !change.mode.is_overwrite() {
                        link_retained_files(&existing, &staged)?;
                    }
                }
                if directory.is_empty() || unexchangeable_directories.contains(&existing) {
                    steps.extend(list_file_steps(staging, directory, change.mode)?);
                } else {
                    steps.push(JournalEntry::Install(directory.clone()));
                }
            }
        }
        let writes_table_root = changes.iter().any(Change::writes_table_root);
        stage_manifest(staging, manifest_change.new.as_ref())?;
        if manifest_change.new.is_some() && (manifest_change.new != manifest_change.old || writes_table_root) {
            if self.journal.is_durable || manifest_change.old.is_some() {
                sync_path(&staged_root.join(MANIFEST))?;
            }
            steps.insert(0, JournalEntry::Install(MANIFEST.into()));
        }
        if writes_table_root && !unexchangeable_directories.contains(&staging.table) && !staging.is_inside_table() {
            self.atomic_operation = Some(AtomicOperation::ExchangeRoot);
        }
        self.journal.steps = steps;
        Ok(())
    }

    fn write_journal(&self) -> Result<()> {
        self.journal.write(&self.staging.table)
    }

    /// Returns `false` if the journal must be used instead.
    fn try_atomic_operation(&self) -> Result<bool> {
        let table = &self.staging.table;
        match self.atomic_operation {
            None => return Ok(false),
            Some(AtomicOperation::RenameTable(new)) => {
                checkpoint();
                fs::rename(table, new).context(new.display())?;
            }
            Some(AtomicOperation::ExchangeRoot) => {
                // A shell whose working directory is in the table would be left in a deleted directory.
                let contains_working_directory =
                    std::env::current_dir().is_ok_and(|directory| directory.starts_with(table));
                checkpoint();
                if contains_working_directory || sys::exchange_paths(&self.staging.get_staged_root(), table).is_err() {
                    return Ok(false);
                }
            }
        }
        checkpoint();
        warn_after_commit(self.journal.sync_directory(table.parent().unwrap_or(table)));
        Ok(true)
    }
}

/// Steps that remove the parents of `directories` if they become empty, deepest first.
fn list_pruning_steps(directories: &[PathBuf]) -> Vec<JournalEntry> {
    let parents: BTreeSet<&Path> = directories.iter().flat_map(|directory| directory.ancestors().skip(1)).collect();
    parents.into_iter().rev().filter(|path| !path.is_empty()).map(|path| JournalEntry::Prune(path.into())).collect()
}

fn write_synced(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(contents)?;
    file.sync_all()
}

fn stage_manifest(staging: &Staging, manifest: Option<&Manifest>) -> Result<()> {
    let path = staging.get_staged_root().join(MANIFEST);
    // `path` may be a hard link to the published manifest. Unlink it, so that the write does not modify that file.
    if find_link_metadata(&path)?.is_some() {
        fs::remove_file(&path).context(&staging.name)?;
    }
    manifest.map_or(Ok(()), |manifest| fs::write(&path, manifest.to_json()).context(&staging.name))
}

/// Applies `stamp` to the staged data files under `directory`. Also sets the modification time of each `_SUCCESS` to
/// the current time, because the kernel's timestamps are too coarse for conflict detection.
fn stamp_files(staging: &Staging, directory: &Path, stamp: Option<&LayoutStamp>, changes: &[Change]) -> Result<()> {
    for entry in list_entries(&staging.get_staged_root().join(directory))? {
        let relative_path = directory.join(&entry.name);
        let path = staging.get_staged_root().join(&relative_path);
        if entry.is_directory {
            stamp_files(staging, &relative_path, stamp, changes)?;
        } else if entry.name == SUCCESS {
            match File::open(&path).and_then(|file| file.set_modified(SystemTime::now())) {
                Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {}
                result => result.context(&staging.name)?,
            }
        } else if let Some((stamp, file)) = stamp.zip(ReducerFile::parse(&entry.name))
            && !changes.iter().any(|change| change.unstamped_files.contains(&relative_path))
        {
            // The error is ignored: readers cannot prune a file without a stamp, which only affects speed.
            drop(stamp.apply_to_file(file.reducer_index, &path));
        }
    }
    Ok(())
}

/// Checks that each written path and each of its ancestors below the table, if it exists, is a directory on the staging
/// directory's file system and has exactly that name, including case.
fn validate_directories(staging: &Staging, changes: &[Change]) -> Result<()> {
    let device = staging.directory.metadata().context(&staging.name)?.dev();
    let mut listings: BTreeMap<&Path, BTreeSet<OsString>> = BTreeMap::new();
    for level in changes.iter().flat_map(|change| &change.directories).flat_map(|path| path.ancestors()) {
        let (Some(parent), Some(name)) = (level.parent(), level.file_name()) else { continue };
        let Some(existing) = find_metadata(&staging.table.join(level))? else { continue };
        if !listings.contains_key(parent) {
            let names = list_entries(&staging.table.join(parent))?.into_iter().map(|entry| entry.name);
            listings.insert(parent, names.collect());
        }
        let problem = if !listings[parent].contains(name) {
            "this file system does not distinguish it from another partition, whose name differs in case"
        } else if existing.dev() != device {
            "it is on another file system than the table"
        } else if !existing.is_dir() {
            "not a directory"
        } else {
            continue;
        };
        return Err(failure!("{}/{}: {problem}", staging.name, level.display()));
    }
    Ok(())
}

/// The steps that publish a directory entry by entry, with `_SUCCESS` last.
fn list_file_steps(staging: &Staging, directory: &Path, mode: Mode) -> Result<Vec<JournalEntry>> {
    let list_names = |root: &Path| -> Result<BTreeSet<OsString>> {
        let names = list_entries(&root.join(directory))?.into_iter().map(|entry| entry.name);
        Ok(names.filter(|name| !is_commit_metadata(name) && name != MANIFEST).collect())
    };
    let (old_names, new_names) = (list_names(&staging.table)?, list_names(&staging.get_staged_root())?);
    let mut steps = Vec::new();
    for name in old_names.difference(&new_names) {
        if mode.is_overwrite() || parse_checksum_name(name).is_some_and(|file| new_names.contains(file)) {
            steps.push(JournalEntry::Remove(directory.join(name)));
        }
    }
    let (success_markers, other_names): (Vec<_>, Vec<_>) = new_names.iter().partition(|name| *name == SUCCESS);
    for name in other_names.into_iter().chain(success_markers) {
        let path = directory.join(name);
        // An entry that `link_retained_files` has linked into the staged directory is already published.
        let is_retained = !mode.is_overwrite()
            && old_names.contains(name)
            && (store::is_directory(&staging.get_staged_root().join(&path))?
                || store::find_identity(&staging.get_staged_root().join(&path))?
                    == store::find_identity(&staging.table.join(&path))?);
        if !is_retained {
            steps.push(JournalEntry::Install(path));
        }
    }
    Ok(steps)
}

/// Links the entries of `existing` that the write does not replace into `staged`.
fn link_retained_files(existing: &Path, staged: &Path) -> Result<()> {
    let new_entries = list_entries(staged)?;
    let is_new = |name: &OsStr| new_entries.binary_search_by(|entry| entry.name.as_os_str().cmp(name)).is_ok();
    for entry in list_entries(existing)?.iter().filter(|entry| !is_commit_metadata(&entry.name)) {
        if is_new(&entry.name) || parse_checksum_name(&entry.name).is_some_and(is_new) {
            continue;
        }
        let (source, destination) = (existing.join(&entry.name), staged.join(&entry.name));
        if entry.is_directory && find_link_metadata(&source)?.is_some_and(|metadata| metadata.is_dir()) {
            fs::create_dir(&destination).context(source.display())?;
            copy_access_control(&destination, &source, &mut BTreeSet::new())?;
            link_retained_files(&source, &destination)?;
        } else if fs::hard_link(&source, &destination).is_err() {
            // The copy replaces published rows, so it must be durable.
            fs::copy(&source, &destination).context(source.display())?;
            sync_path(&destination)?;
        }
    }
    Ok(())
}

/// Makes everything under `root` durable.
fn sync_tree(root: &Path) -> Result<()> {
    const MAX_INDIVIDUAL_SYNCS: usize = 256;
    const SYNC_THREAD_COUNT: usize = 8;
    let mut paths = vec![root.to_owned()];
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in list_entries(&directory)? {
            paths.push(directory.join(&entry.name));
            if entry.is_directory {
                directories.push(directory.join(entry.name));
            }
        }
        if paths.len() > MAX_INDIVIDUAL_SYNCS {
            return File::open(root).and_then(|file| sys::sync_file_system(&file)).context(root.display());
        }
    }
    // The threads block on I/O, and the file system batches concurrent syncs, so their count is independent of the core
    // count.
    parallel::for_each(SYNC_THREAD_COUNT, paths, |_, path| sync_path(&path))
}
