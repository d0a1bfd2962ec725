//! The hidden staging directory in which a write is prepared. Its lock file shows that the writer is alive.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::access::AccessControl;
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::{failure, usage};

use super::journal::{Journal, NEW_DATA_DIRECTORY};
use super::names::STAGING_MARKER;
use super::recover;
use super::snapshot::find_enclosing_table;
use super::unsupported_formats::reject_unsupported_table_format;
use crate::store::{self, find_link_metadata, find_metadata, is_remote};

pub struct Staging {
    /// The table as the user named it, for messages.
    pub name: String,
    /// The canonical path of the edited directory.
    pub(super) table: PathBuf,
    /// The staging directory, which is local even if `table` is in an object store.
    pub(super) directory: PathBuf,
    /// The stagings of other writes to `table` in the same transaction, whose files have been moved into `directory`.
    pub(super) merged_stagings: Vec<Self>,
    /// Guards the scratch directory from which the commit copies the files passed to `stage_file`.
    scratch_guard: Option<Guard>,
    is_scratch_retained: AtomicBool,
    _cleanup: Guard,
    _lock: File,
}

impl Staging {
    /// Creates a staging directory for `table`, and cleans up after writers that died.
    pub fn begin(table: &Path) -> Result<Self> {
        let name = table.display().to_string();
        let table = resolve_directory(table)?;
        for path in [name.as_ref(), &*table] {
            if let Some((root, partition)) = find_enclosing_table(path)? {
                let partition = partition.display().to_string().replace('/', ",");
                let root = root.display();
                return Err(usage!("{name} is a partition; write to it with -o {root} --partition-by {partition}"));
            }
        }
        reject_unsupported_table_format(name.as_ref(), &table)?;
        Self::create(name, table, true)
    }

    /// Like `begin`, for a `directory` that is never replaced as a whole and whose parent must not be written to.
    pub(super) fn begin_inside(directory: &Path) -> Result<Self> {
        let canonical_directory = resolve_directory(directory)?;
        let prefers_parent = !is_remote(directory) && !store::exists(&canonical_directory)?;
        Self::create(directory.display().to_string(), canonical_directory, prefers_parent)
    }

    fn create(name: String, table: PathBuf, prefers_parent: bool) -> Result<Self> {
        let is_local = !is_remote(&table);
        if is_local {
            recover(&table)?;
        }
        let existing = if is_local { find_metadata(&table)? } else { None };
        if existing.is_some() {
            rustix::fs::access(&table, rustix::fs::Access::WRITE_OK).context(&name)?;
        }
        let parent = if is_local { table.parent().unwrap_or(&table) } else { store::get_local_staging_directory() };
        let stem: String = table.file_name().unwrap_or_default().to_string_lossy().chars().take(50).collect();
        let sibling_prefix = format!(".{stem}{STAGING_MARKER}");
        remove_abandoned_stagings(&table, parent, &sibling_prefix);
        if existing.is_some() {
            remove_abandoned_stagings(&table, &table, STAGING_MARKER);
        }
        // A staging directory that is a sibling of the table can be exchanged with it atomically. That requires a
        // parent that is writable and on the same file system.
        let uses_parent = match &existing {
            Some(existing) => prefers_parent && parent.metadata().context(&name)?.dev() == existing.dev(),
            None => true,
        };
        let ((staging_directory, lock), cleanup) = cleanup::create_with_guard(|| {
            let (staging_directory, lock) = match uses_parent.then(|| create_locked_directory(parent, &sibling_prefix))
            {
                Some(created) if created.is_ok() || existing.is_none() => created,
                _ => create_locked_directory(&table, STAGING_MARKER),
            }
            .context(&name)?;
            let table = table.clone();
            let staging = staging_directory.clone();
            Ok(((staging_directory, lock), move || remove_unless_committing(&table, &staging)))
        })?;
        // Copies the table's access control, so that staged rows are equally protected and new files inherit the same
        // permissions.
        if existing.is_some() {
            let access = AccessControl::from_path(&table).context(&name)?;
            File::open(&staging_directory)
                .and_then(|staging_directory| access.apply(&staging_directory))
                .context(&name)?;
        }
        if !is_local {
            fs::set_permissions(&staging_directory, fs::Permissions::from_mode(0o700)).context(&name)?;
        }
        fs::create_dir(staging_directory.join(NEW_DATA_DIRECTORY)).context(&name)?;
        Ok(Self {
            name,
            table,
            directory: staging_directory,
            merged_stagings: Vec::new(),
            scratch_guard: None,
            is_scratch_retained: AtomicBool::default(),
            _cleanup: cleanup,
            _lock: lock,
        })
    }

    pub(super) fn is_inside_table(&self) -> bool {
        self.directory.starts_with(&self.table)
    }

    /// The path of the staging directory relative to `table`.
    pub(super) fn get_path_from_table(&self) -> PathBuf {
        let name = Path::new(self.directory.file_name().unwrap_or_default());
        if self.is_inside_table() { name.into() } else { Path::new("..").join(name) }
    }

    /// Keeps the scratch directory of the files passed to `stage_file` until the commit has copied them.
    pub fn attach_scratch_guard(&mut self, guard: Guard) {
        self.scratch_guard = Some(guard);
    }

    /// A retained scratch directory outlives the process, because an unfinished commit copies from it.
    pub(super) fn set_scratch_retained(&self, is_retained: bool) {
        self.is_scratch_retained.store(is_retained, Ordering::SeqCst);
        for staging in &self.merged_stagings {
            staging.set_scratch_retained(is_retained);
        }
    }

    /// The directory in which new files are written, with the same layout as the table.
    pub fn get_staged_root(&self) -> PathBuf {
        self.directory.join(NEW_DATA_DIRECTORY)
    }

    /// A directory in which other machines can write files for `stage_file`.
    pub fn get_shared_directory(&self) -> &Path {
        if is_remote(&self.table) {
            self.table.parent().filter(|parent| is_remote(parent)).unwrap_or(&self.table)
        } else {
            &self.directory
        }
    }

    /// Stages the complete `file` at `path`, relative to the table. A file that the server can publish is staged as
    /// a symbolic link to its URL, and must exist until the commit.
    pub fn stage_file(&self, file: &Path, size: u64, path: &Path) -> Result<()> {
        let staged = self.get_staged_root().join(path);
        fs::create_dir_all(staged.parent().unwrap_or(&staged)).context(&self.name)?;
        if store::is_same_file_system(file, &self.table) && store::objects::can_publish(file, size) {
            return std::os::unix::fs::symlink(file, staged).context(&self.name);
        }
        if file.starts_with(&self.directory) {
            return fs::rename(file, staged).context(&self.name);
        }
        let mut reader = store::open(file)?;
        File::create(staged)
            .and_then(|mut staged| std::io::copy(&mut reader, &mut staged))
            .map(drop)
            .context(&self.name)
    }

    /// A directory for temporary files, which is removed when the write ends.
    pub fn get_scratch_directory(&self) -> &Path {
        &self.directory
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(guard) = self.scratch_guard.take()
            && self.is_scratch_retained.load(Ordering::SeqCst)
        {
            guard.dismiss();
        }
    }
}

/// The canonical path of a directory that need not exist. Its parents are created.
fn resolve_directory(path: &Path) -> Result<PathBuf> {
    let not_a_directory_error = || Err(failure!("{}: not a directory", path.display()));
    if is_remote(path) {
        return if store::objects::find(path)?.is_some() {
            not_a_directory_error()
        } else {
            store::canonicalize_path(path)
        };
    }
    let absolute = store::to_absolute_path(path)?;
    match (find_metadata(path)?, absolute.parent().zip(absolute.file_name())) {
        (Some(metadata), _) if !metadata.is_dir() => not_a_directory_error(),
        (None, Some((parent, name)))
            if find_link_metadata(&parent.join(name))?.is_some_and(|link| link.is_symlink()) =>
        {
            resolve_directory(&parent.join(parent.join(name).read_link().context(path.display())?))
        }
        (None, Some((parent, name))) => {
            fs::create_dir_all(parent).context(path.display())?;
            Ok(store::canonicalize_path(parent)?.join(name))
        }
        _ => store::canonicalize_path(path),
    }
}

fn open_lock_file(staging_directory: &Path) -> std::io::Result<File> {
    File::options().append(true).create(true).open(staging_directory.join("lock"))
}

fn create_locked_directory(parent: &Path, prefix: &str) -> std::io::Result<(PathBuf, File)> {
    loop {
        let staging_directory = tempfile::Builder::new()
            .prefix(prefix)
            .tempdir_in(parent)
            .map_err(|error| std::io::Error::from(error.kind()))?
            .keep();
        // Until the lock is acquired, another writer may consider the directory abandoned and remove it.
        match open_lock_file(&staging_directory)
            .and_then(|lock| lock.lock().and_then(|()| staging_directory.metadata()).map(|_| lock))
        {
            Ok(lock) => return Ok((staging_directory, lock)),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                drop(fs::remove_dir_all(&staging_directory));
                return Err(error);
            }
            _ => drop(fs::remove_dir_all(&staging_directory)),
        }
    }
}

/// Removes the unlocked staging directories in `parent` whose names start with `prefix`, unless the journal of `table`
/// refers to them. Errors are ignored: a leftover directory is hidden, and the next writer retries.
fn remove_abandoned_stagings(table: &Path, parent: &Path, prefix: &str) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix)
            && let Ok(lock) = open_lock_file(&entry.path())
            && lock.try_lock().is_ok()
        {
            // The process that created the directory may be about to lock it. After an atomic rename, that process sees
            // either the intact directory or none.
            let path_to_delete = entry.path().with_added_extension("abandoned");
            if !is_committing(table, &entry.path()) && fs::rename(entry.path(), &path_to_delete).is_ok() {
                drop(fs::remove_dir_all(path_to_delete));
            }
        }
    }
}

/// Whether the table's journal refers to `staging_directory`. Also `true` if the journal cannot be read.
fn is_committing(table: &Path, staging_directory: &Path) -> bool {
    !Journal::read(table)
        .is_ok_and(|journal| journal.is_none_or(|journal| journal.staging.file_name() != staging_directory.file_name()))
}

fn remove_unless_committing(table: &Path, staging_directory: &Path) {
    if !is_committing(table, staging_directory) {
        // Retry, because other threads may still be creating files in `staging_directory`.
        for _ in 0..100 {
            if !fs::remove_dir_all(staging_directory).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                break;
            }
        }
    }
}
