//! The commit record of a local directory. It lists the steps, so that any process can finish them.
//!
//! Each step is one rename, and is idempotent.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::stats::print_diagnostic;
use hpipe_core::runtime::sys;
use serde::{Deserialize, Serialize};

use super::commit_log::Decision;
use super::edit::source_changed_error;
use super::names::{JOURNAL, MANIFEST, STAGING_MARKER};
use crate::store::{self, FileIdentity, find_link_metadata, find_metadata};

/// The name of the subdirectory of a staging directory that contains the new files.
pub(super) const NEW_DATA_DIRECTORY: &str = "new";
/// The name of a marker file in a secondary's staging directory. It records that the transaction is committed, even
/// after the primary's journal has been removed.
const COMMITTED_MARKER: &str = "committed";

/// The contents of `_commit.json`. Paths are relative to the directory that contains it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Journal {
    #[serde(with = "any_bytes")]
    pub staging: PathBuf,
    pub steps: Vec<JournalEntry>,
    /// Whether to sync the journal and its steps to disk. Required if old data is discarded, so that a power failure
    /// cannot lose both the old and the new data.
    pub is_durable: bool,
    /// `None` if this journal is the primary.
    #[serde(default)]
    pub primary: Option<Primary>,
    #[serde(default)]
    pub secondaries: Vec<JournalReference>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum JournalEntry {
    Remove(#[serde(with = "any_bytes")] PathBuf),
    /// Moves the staged file or directory with this path into the table, replacing any existing one.
    Install(#[serde(with = "any_bytes")] PathBuf),
    Rename(#[serde(with = "any_bytes")] PathBuf, #[serde(with = "any_bytes")] PathBuf),
    /// Removes a file that must still have this identity.
    Consume(#[serde(with = "any_bytes")] PathBuf, FileIdentity),
    /// Removes the directory if it is empty, after the journal has been removed. An empty path denotes the table's
    /// root.
    Prune(#[serde(with = "any_bytes")] PathBuf),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Primary {
    Local(JournalReference),
    Remote(Decision),
}

/// A reference to another journal of the same transaction. `staging` has a unique name, so it distinguishes that
/// journal from a later one in `directory`.
#[derive(Serialize, Deserialize)]
pub(super) struct JournalReference {
    #[serde(with = "any_bytes")]
    pub directory: PathBuf,
    #[serde(with = "any_bytes")]
    pub staging: PathBuf,
}

impl JournalEntry {
    fn list_paths(&self) -> Vec<&PathBuf> {
        match self {
            Self::Remove(path) | Self::Install(path) | Self::Consume(path, _) => vec![path],
            Self::Rename(old, new) => vec![old, new],
            Self::Prune(path) if path.is_empty() => Vec::new(),
            Self::Prune(path) => vec![path],
        }
    }
}

impl Journal {
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        const STICKY_BIT: u32 = 0o1000;
        let path = directory.join(JOURNAL);
        let Some(text) = store::read(&path)? else { return Ok(None) };
        let journal: Self = serde_json::from_slice(&text).context(path.display())?;
        let is_valid = is_staging_path(&journal.staging)
            && journal.secondaries.iter().all(|secondary| is_staging_path(&secondary.staging))
            && journal.steps.iter().flat_map(JournalEntry::list_paths).all(|path| is_descendant_path(path));
        if !is_valid {
            return Err(failure!("{}: it names a path outside the table", path.display()));
        }
        // In a sticky directory such as /tmp, applying another user's journal could remove this user's files, which
        // that user is not permitted to remove.
        let is_sticky = directory.metadata().context(directory.display())?.mode() & STICKY_BIT != 0;
        if is_sticky && find_metadata(&path)?.is_some_and(|file| file.uid() != rustix::process::geteuid().as_raw()) {
            return Err(failure!("{}: only its owner can finish this commit", path.display()));
        }
        Ok(Some(journal))
    }

    /// The paths that the steps change, other than the manifest.
    pub fn list_changed_data_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.steps.iter().flat_map(JournalEntry::list_paths).filter(|path| **path != Path::new(MANIFEST))
    }

    /// Writes the journal into `directory` atomically. The rename is the last system call, so after an error
    /// `directory` does not contain this journal.
    pub fn write(&self, directory: &Path) -> Result<()> {
        let staged_path = directory.join(&self.staging).join(JOURNAL);
        let mut file = File::create(&staged_path).context(directory.display())?;
        file.write_all(&serde_json::to_vec(self).context(directory.display())?).context(directory.display())?;
        if self.is_durable {
            file.sync_all().context(directory.display())?;
        }
        checkpoint();
        fs::rename(&staged_path, directory.join(JOURNAL)).context(directory.display())
    }

    pub fn sync_directory(&self, directory: &Path) -> Result<()> {
        if self.is_durable { sync_path(directory) } else { Ok(()) }
    }

    /// Applies the steps of a committed transaction. Without an `undo_log` the commit is irrevocable, so a consumed
    /// file that has changed is retained instead of being an error.
    pub fn apply(&self, directory: &Path, mut undo_log: Option<&mut UndoLog>) -> Result<()> {
        let is_revocable = undo_log.is_some();
        let mut unused_log = UndoLog::default();
        let log = undo_log.take().unwrap_or(&mut unused_log);
        let staging = directory.join(&self.staging);
        if !store::is_directory(&staging.join(NEW_DATA_DIRECTORY))? {
            return Err(failure!(
                "{}: an unfinished commit needs {}, which is missing; restore it, or delete {JOURNAL} and write again",
                directory.display(),
                staging.display()
            ));
        }
        for secondary in &self.secondaries {
            let secondary_staging = directory.join(&secondary.directory).join(&secondary.staging);
            if store::is_directory(&secondary_staging)? {
                log.create_file(&secondary_staging.join(COMMITTED_MARKER)).context(secondary_staging.display())?;
                self.sync_directory(&secondary_staging)?;
            }
        }
        for (index, step) in self.steps.iter().enumerate() {
            let backup_path = staging.join(format!("old-{index}"));
            checkpoint();
            match step {
                JournalEntry::Remove(path) => log.move_to_backup(&directory.join(path), &backup_path)?,
                JournalEntry::Install(path) => {
                    install_path(
                        &staging,
                        &staging.join(NEW_DATA_DIRECTORY).join(path),
                        &directory.join(path),
                        &backup_path,
                        log,
                    )?;
                }
                JournalEntry::Rename(old, new) if find_link_metadata(&directory.join(new))?.is_none() => {
                    log.create_parents(&directory.join(new))?;
                    log.rename(&directory.join(old), &directory.join(new))?;
                }
                JournalEntry::Consume(path, identity) => {
                    let file = directory.join(path);
                    let is_unchanged = store::find_identity(&file)? == Some(*identity);
                    if is_unchanged {
                        log.move_to_backup(&file, &backup_path)?;
                    }
                    if is_revocable && !is_unchanged {
                        return Err(source_changed_error(&file));
                    }
                }
                JournalEntry::Rename(..) | JournalEntry::Prune(_) => {}
            }
        }
        Ok(())
    }

    /// Makes the applied steps durable, and removes the journal.
    pub fn retire(&self, directory: &Path) -> Result<()> {
        let paths = self.steps.iter().flat_map(JournalEntry::list_paths);
        let parents: BTreeSet<&Path> = paths.flat_map(|path| path.ancestors().skip(1)).collect();
        for parent in parents {
            self.sync_directory(&directory.join(parent))?;
        }
        checkpoint();
        remove_journal(directory)?;
        checkpoint();
        Ok(())
    }

    pub fn prune_directories(&self, directory: &Path) {
        for step in &self.steps {
            if let JournalEntry::Prune(path) = step {
                // The error is ignored: a non-empty directory must remain, and a leftover empty one has no rows.
                drop(fs::remove_dir(directory.join(path)));
            }
        }
    }

    /// Finishes or discards the journal of a dead writer. The caller holds the exclusive lock on `directory`.
    /// Returns `None` if there is no journal, and otherwise the directories of its primary or secondaries.
    pub fn recover(directory: &Path) -> Result<Option<Vec<PathBuf>>> {
        let Some(journal) = Self::read(directory)? else { return Ok(None) };
        let directory = &store::canonicalize_path(directory)?;
        let is_committed = journal.is_committed(directory)?;
        if is_committed {
            journal.apply(directory, None)?;
            journal.retire(directory)?;
        } else {
            remove_journal(directory)?;
        }
        // If this removal fails, the next writer removes the staging directory.
        drop(fs::remove_dir_all(directory.join(&journal.staging)));
        if is_committed {
            journal.prune_directories(directory);
        }
        let mut related_journals = Vec::from_iter(&journal.secondaries);
        if let Some(Primary::Local(primary)) = &journal.primary {
            related_journals.push(primary);
        }
        Ok(Some(related_journals.iter().map(|reference| reference.resolve(directory)).collect()))
    }

    fn is_committed(&self, directory: &Path) -> Result<bool> {
        match &self.primary {
            None => Ok(true),
            Some(Primary::Remote(decision)) => decision.resolve(),
            // The primary creates `COMMITTED_MARKER` before it removes its journal. Read the journal first, because
            // checking in the opposite order could miss both.
            Some(Primary::Local(primary)) => Ok(Self::read(&primary.resolve(directory))?
                .is_some_and(|journal| journal.staging == primary.staging)
                || store::exists(&directory.join(&self.staging).join(COMMITTED_MARKER))?),
        }
    }
}

impl JournalReference {
    /// Stores `directory` relative to `origin`, so that the reference stays valid if the whole warehouse is moved. Both
    /// must be canonical paths.
    pub fn new(origin: &Path, directory: &Path, staging: &Path) -> Self {
        let common_prefix_len = origin.iter().zip(directory).take_while(|(left, right)| left == right).count();
        let parent_components = origin.iter().skip(common_prefix_len).map(|_| Component::ParentDir);
        Self {
            directory: parent_components.chain(directory.components().skip(common_prefix_len)).collect(),
            staging: staging.into(),
        }
    }

    /// Resolves `..` lexically, since `origin` may have been removed.
    fn resolve(&self, origin: &Path) -> PathBuf {
        let mut path = origin.to_owned();
        for component in self.directory.components() {
            if component == Component::ParentDir {
                path.pop();
            } else {
                path.push(component);
            }
        }
        path
    }
}

pub(super) fn remove_journal(directory: &Path) -> Result<()> {
    fs::remove_file(directory.join(JOURNAL)).context(directory.display())
}

fn is_staging_path(path: &Path) -> bool {
    let name = path.strip_prefix("..").unwrap_or(path);
    is_descendant_path(name) && name.iter().count() == 1 && name.to_string_lossy().contains(STAGING_MARKER)
}

/// Whether `path` is non-empty and has only normal components, so that it names a descendant of its base directory.
pub(super) fn is_descendant_path(path: &Path) -> bool {
    path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
}

pub(super) fn sync_path(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).context(path.display())
}

/// Prints an error in `result` as a warning, because a statement must not fail after its commit point.
pub(super) fn warn_after_commit(result: Result<()>) {
    if let Err(error) = result {
        print_diagnostic(format_args!(
            "warning: the write is committed, and its next reader or writer finishes it: {error}"
        ));
    }
}

/// The file system operations applied so far, so that a failed commit can be rolled back while its locks are held.
#[derive(Default)]
pub(super) struct UndoLog(Vec<UndoEntry>);

enum UndoEntry {
    CreatedFile(PathBuf),
    CreatedDirectory(PathBuf),
    Renamed { from: PathBuf, to: PathBuf },
    Exchanged(PathBuf, PathBuf),
}

impl UndoLog {
    pub fn roll_back(&self) -> io::Result<()> {
        self.0.iter().rev().try_for_each(|entry| match entry {
            UndoEntry::CreatedFile(path) => fs::remove_file(path),
            UndoEntry::CreatedDirectory(path) => fs::remove_dir(path),
            UndoEntry::Renamed { from, to } => fs::rename(to, from),
            UndoEntry::Exchanged(left, right) => sys::exchange_paths(left, right),
        })
    }

    fn create_file(&mut self, path: &Path) -> io::Result<()> {
        File::create(path)?;
        self.0.push(UndoEntry::CreatedFile(path.into()));
        Ok(())
    }

    fn create_parents(&mut self, path: &Path) -> Result<()> {
        if let Some(parent) = path.parent()
            && find_metadata(parent)?.is_none()
        {
            self.create_parents(parent)?;
            fs::create_dir(parent).context(parent.display())?;
            self.0.push(UndoEntry::CreatedDirectory(parent.into()));
        }
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).context(from.display())?;
        self.0.push(UndoEntry::Renamed { from: from.into(), to: to.into() });
        Ok(())
    }

    /// Moves `target`, if it exists, to `backup_path`. If `backup_path` exists, the step has already run, and `target`
    /// is a newer file that must be retained.
    fn move_to_backup(&mut self, target: &Path, backup_path: &Path) -> Result<()> {
        if find_link_metadata(target)?.is_some() && find_link_metadata(backup_path)?.is_none() {
            self.rename(target, backup_path)?;
        }
        Ok(())
    }
}

/// Moves `staged` to `target`, replacing any existing file or directory. Does nothing if the step has already run.
fn install_path(staging: &Path, staged: &Path, target: &Path, backup_path: &Path, log: &mut UndoLog) -> Result<()> {
    // After an exchange, `staged` is the old directory. `marker` is created in that directory beforehand, so that
    // recovery does not exchange the two again.
    let marker = format!(".replaced-by{}", staging.file_name().unwrap_or_default().display());
    if find_link_metadata(staged)?.is_none() || store::exists(&staged.join(&marker))? {
        return Ok(());
    }
    match find_metadata(target)? {
        None => log.create_parents(target)?,
        Some(metadata) if metadata.is_dir() => {
            log.create_file(&target.join(&marker)).context(target.display())?;
            checkpoint();
            if sys::exchange_paths(staged, target).is_ok() {
                log.0.push(UndoEntry::Exchanged(staged.into(), target.into()));
                return Ok(());
            }
            // Some file systems, such as NFS, cannot exchange directories.
            log.move_to_backup(target, backup_path)?;
        }
        // A hard link retains the replaced file for a rollback, without a moment at which `target` is missing.
        Some(_) if fs::hard_link(target, backup_path).is_ok() => {
            log.0.push(UndoEntry::Renamed { from: target.into(), to: backup_path.into() });
        }
        Some(_) => log.move_to_backup(target, backup_path)?,
    }
    log.rename(staged, target)
}

/// Lets tests halt a commit at each of its steps: `HPIPE_HALT_AT_STEP=3` raises SIGSTOP at the third.
#[cfg(debug_assertions)]
pub(super) fn checkpoint() {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;
    static STEP: AtomicU32 = AtomicU32::new(1);
    if std::env::var("HPIPE_HALT_AT_STEP").is_ok_and(|step| step.parse() == Ok(STEP.fetch_add(1, SeqCst))) {
        drop(signal_hook::low_level::raise(signal_hook::consts::SIGSTOP));
    }
}

#[cfg(not(debug_assertions))]
pub(super) fn checkpoint() {}

/// A serde adapter that stores paths with `\xFF` escapes, because partition values need not be UTF-8.
pub mod any_bytes {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use bstr::{ByteSlice, ByteVec};
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&path.as_os_str().as_bytes().escape_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(OsString::from_vec(Vec::unescape_bytes(String::deserialize(deserializer)?)).into())
    }
}
