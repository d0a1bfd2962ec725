//! Locks on local directories, and the recovery that precedes any use of a directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};

use super::commit_log;
use super::journal::Journal;
use super::names::JOURNAL;
use crate::store::{self, is_remote};

/// An `flock` on a directory. A writer holds its exclusive lock until it has removed its journal, so a journal that
/// another process finds while holding a lock is abandoned.
pub(super) struct DirectoryLock {
    _directory: File,
    /// Set if the directory was created only to be locked. It is removed on drop if it is still empty.
    created_directory: Option<PathBuf>,
}

impl DirectoryLock {
    /// Acquires an exclusive lock, and recovers any abandoned journal. Creates `directory` if it is missing.
    pub fn for_commit(directory: &Path) -> Result<Self> {
        let mut created_directory = None;
        loop {
            match lock_directory(directory, File::lock) {
                Err(error) if error.kind() == ErrorKind::NotFound => match fs::create_dir(directory) {
                    Ok(()) => created_directory = Some(directory.into()),
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    Err(error) => return Err(error).context(directory.display()),
                },
                result => {
                    let lock = Self { _directory: result.context(directory.display())?, created_directory };
                    // Recovering a DROP removes the directory, which must then be created and locked again.
                    if Journal::recover(directory)?.is_none() {
                        return Ok(lock);
                    }
                    created_directory = None;
                }
            }
        }
    }

    /// Acquires a shared lock, after recovering any abandoned journal in `directory`.
    pub fn for_reading(directory: &Path) -> Result<Self> {
        loop {
            let lock = Self::for_reading_without_recovery(directory)?;
            if !store::exists(&directory.join(JOURNAL))? {
                return Ok(lock);
            }
            drop(lock);
            recover_local_directory(directory)?;
        }
    }

    pub fn for_reading_without_recovery(directory: &Path) -> Result<Self> {
        let file = lock_directory(directory, File::lock_shared).context(directory.display())?;
        Ok(Self { _directory: file, created_directory: None })
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        if let Some(directory) = &self.created_directory {
            // The error is ignored: a non-empty directory must remain, and a leftover empty one is not a table.
            drop(fs::remove_dir(directory));
        }
    }
}

fn lock_directory(directory: &Path, lock: fn(&File) -> io::Result<()>) -> io::Result<File> {
    loop {
        let file = File::open(directory)?;
        lock(&file)?;
        // A commit may have exchanged or removed the directory while `lock` blocked. Retry if the inode has changed.
        if file.metadata()?.ino() == directory.metadata()?.ino() {
            return Ok(file);
        }
    }
}

/// Recovers the journal of `directory`, if any, and returns the directories of its primary or secondaries.
fn recover_local_directory(directory: &Path) -> Result<Vec<PathBuf>> {
    let _lock = match lock_directory(directory, File::lock) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.context(directory.display())?,
    };
    Ok(Journal::recover(directory)?.unwrap_or_default())
}

/// Waits for a commit in progress, and finishes or discards one whose writer has died.
pub fn recover(directory: &Path) -> Result<()> {
    if is_remote(directory) {
        return commit_log::recover(directory).map(drop);
    }
    if store::exists(&directory.join(JOURNAL))? {
        for related_directory in recover_local_directory(directory)? {
            recover(&related_directory)?;
        }
    }
    Ok(())
}

/// Atomically removes a local `directory` if it has exactly one entry, a marker file, and `is_marker_set` returns
/// `true`.
pub fn remove_directory_with_marker(directory: &Path, is_marker_set: impl Fn() -> Result<bool>) -> Result<()> {
    let _lock = lock_directory(directory, File::lock).context(directory.display())?;
    if store::list_entries(directory)?.len() == 1 && is_marker_set()? {
        let (temporary_directory, _cleanup) =
            store::create_temporary_directory(directory.parent().unwrap_or(directory), true)?;
        fs::rename(directory, temporary_directory.join("removed")).context(directory.display())?;
    }
    Ok(())
}
