//! Files are committed before they are registered, and no transaction covers both. So a write that adds rows to a new
//! partition or table commits a marker with them, and removes it after the registration. The next such write deletes
//! the files beside a marker that is still there, so that a statement that is run again gives each row once.
//!
//! Both deletions are commits that require the marker. So if the first writer is only slow, exactly one of them succeeds.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_storage::store::{self, FileIdentity};
use hpipe_storage::table::names::UNREGISTERED_MARKER_PREFIX;
use hpipe_storage::table::{Manifest, Staging, Table, Transaction, recover};

/// How long a write waits for another writer to register its files.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Stages a marker in `directory`, and returns its path relative to the table.
pub fn stage_marker(staging: &Staging, directory: &Path) -> Result<PathBuf> {
    let path = directory.join(format!("{UNREGISTERED_MARKER_PREFIX}{:016x}", store::generate_random_number()));
    let staged_path = staging.get_staged_root().join(&path);
    std::fs::create_dir_all(staging.get_staged_root().join(directory))
        .and_then(|()| std::fs::write(staged_path, ""))
        .context(&staging.name)?;
    Ok(path)
}

fn delete_files(root: &Path, files: Vec<(PathBuf, FileIdentity)>) -> Result<()> {
    let mut transaction = Transaction::default();
    transaction.delete_source_files(root, files)?;
    transaction.commit()
}

/// Fails if another writer has deleted the files of `markers`, which are relative to the table at `root`.
pub fn remove_markers(root: &Path, markers: &[PathBuf]) -> Result<()> {
    let mut files = Vec::new();
    for marker in markers {
        let identity = store::find_identity(&root.join(marker))?;
        let missing_marker_error = || {
            failure!(
                "{}: another writer replaced the rows before they were registered; run the statement again",
                root.display()
            )
        };
        files.push((marker.clone(), identity.ok_or_else(missing_marker_error)?));
    }
    if files.is_empty() { Ok(()) } else { delete_files(root, files) }
}

fn list_markers(directory: &Path) -> Result<Vec<(PathBuf, FileIdentity)>> {
    let mut markers = Vec::new();
    for entry in store::list_entries(directory)? {
        if entry.name.as_encoded_bytes().starts_with(UNREGISTERED_MARKER_PREFIX.as_bytes()) {
            let path = directory.join(entry.name);
            markers.extend(store::find_identity(&path)?.map(|identity| (path, identity)));
        }
    }
    Ok(markers)
}

pub fn list_data_files(directory: &Path) -> Result<Vec<(PathBuf, FileIdentity)>> {
    let table = Table::open_registered(directory, &Manifest::new(Default::default(), Vec::new()))?;
    let partitions = table.with_subdirectories(true).list_files(|_| true)?.partitions;
    Ok(partitions.into_iter().flat_map(|partition| partition.files).map(|file| (file.path, file.identity)).collect())
}

/// Deletes the files that crashed writers have left in `directories` of the table at `root`. `is_registered` tells whether a
/// directory has been registered meanwhile.
pub fn roll_back(root: &Path, directories: &[PathBuf], is_registered: impl Fn(&Path) -> Result<bool>) -> Result<()> {
    recover(root)?;
    let start_time = Instant::now();
    let mut files = Vec::new();
    for relative_path in directories {
        let directory = root.join(relative_path);
        let mut has_marker = !list_markers(&directory)?.is_empty();
        while has_marker && start_time.elapsed() < REGISTRATION_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
            has_marker = !list_markers(&directory)?.is_empty();
        }
        if has_marker {
            // The markers are listed last, so that they include those of all listed files.
            let (data_files, markers) = (list_data_files(&directory)?, list_markers(&directory)?);
            if !markers.is_empty() && !is_registered(relative_path)? {
                files.extend([data_files, markers].concat());
            }
        }
    }
    let to_relative =
        |(path, identity): (PathBuf, _)| (path.strip_prefix(root).expect("the file is in the table").into(), identity);
    if files.is_empty() { Ok(()) } else { delete_files(root, files.into_iter().map(to_relative).collect()) }
}
