//! Gives staged directories and files the group, mode and ACLs that they would get if they were written directly into
//! the table.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::access::AccessControl;

use crate::store::{is_directory, list_entries};

/// Recursively copies the access control of each `existing` directory to the `staged` one that will replace it. If that
/// is not permitted, the existing directory is added to `mismatched_directories`, because replacing it would change who
/// can access the table.
pub(super) fn copy_access_control(
    staged: &Path,
    existing: &Path,
    mismatched_directories: &mut BTreeSet<PathBuf>,
) -> Result<()> {
    let existing_access = AccessControl::from_path(existing).context(existing.display())?;
    let staged_access = AccessControl::from_path(staged).context(existing.display())?;
    if existing_access != staged_access {
        if !File::open(staged).and_then(|directory| existing_access.apply(&directory)).context(existing.display())? {
            mismatched_directories.insert(existing.into());
        }
        if !existing_access.has_same_inheritance(&staged_access) {
            reapply_inheritance(staged)?;
        }
    }
    for entry in list_entries(staged)? {
        if entry.is_directory && is_directory(&existing.join(&entry.name))? {
            copy_access_control(&staged.join(&entry.name), &existing.join(&entry.name), mismatched_directories)?;
        }
    }
    Ok(())
}

/// Recursively gives the entries of `directory` the access control that they would inherit if they were created now. It
/// is determined by creating a probe file and a probe directory.
fn reapply_inheritance(directory: &Path) -> Result<()> {
    let probe_path = directory.join(".probe");
    let probe_access = |is_directory: bool| -> io::Result<AccessControl> {
        if is_directory { fs::create_dir(&probe_path) } else { fs::write(&probe_path, "") }?;
        let access = AccessControl::from_path(&probe_path);
        if is_directory { fs::remove_dir(&probe_path) } else { fs::remove_file(&probe_path) }.and(access)
    };
    let inherited =
        [probe_access(false).context(directory.display())?, probe_access(true).context(directory.display())?];
    for entry in list_entries(directory)? {
        let path = directory.join(&entry.name);
        File::open(&path)
            .and_then(|file| inherited[usize::from(entry.is_directory)].apply(&file))
            .context(path.display())?;
        if entry.is_directory {
            reapply_inheritance(&path)?;
        }
    }
    Ok(())
}
