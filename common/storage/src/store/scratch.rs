//! Temporary directories and files, which processes on several machines may share.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::runtime::spill::SpillFile;

use super::upload::upload_scratch_file;
use super::{ByteSource, DirectoryAccess, FileIdentity, RemoteFile, get_local_staging_directory, is_remote, objects};

const TEMPORARY_PREFIX: &str = ".hpipe-scratch-";

pub fn generate_random_number() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// Whether `path` is below a directory that `create_temporary_directory` has created.
pub fn is_in_temporary_directory(path: &Path) -> bool {
    path.iter().any(|name| name.as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()))
}

/// Creates a hidden directory that is removed when the returned guard is dropped. It has mode 0700 if `is_private`, and
/// otherwise the mode of `parent`.
pub fn create_temporary_directory(parent: &Path, is_private: bool) -> Result<(PathBuf, Guard)> {
    let directory = parent.join(format!("{TEMPORARY_PREFIX}{:016x}", generate_random_number()));
    cleanup::create_with_guard(|| {
        if is_remote(parent) {
            objects::create_directory(
                &directory,
                if is_private { DirectoryAccess::Owner } else { DirectoryAccess::SameAsParent },
            )?;
        } else {
            fs::create_dir_all(parent)
                .and_then(|()| DirBuilder::new().mode(0o700).create(&directory))
                .context(parent.display())?;
        }
        if !is_private {
            copy_parent_permissions(&directory)?;
        }
        let remove_directory = {
            let directory = directory.clone();
            move || {
                if is_remote(&directory) {
                    drop(objects::delete_directory(&directory))
                } else {
                    drop(fs::remove_dir_all(directory))
                }
            }
        };
        Ok((directory, remove_directory))
    })
}

fn copy_parent_permissions(directory: &Path) -> Result<()> {
    if !is_remote(directory)
        && let Some(parent) = directory.parent()
    {
        let permissions = parent.metadata().context(directory.display())?.permissions();
        fs::set_permissions(directory, permissions).context(directory.display())?;
    }
    Ok(())
}

/// Creates `directory` with the mode of its parent, so that the same users can access it.
pub fn create_shared_directory(directory: &Path) -> Result<()> {
    if is_remote(directory) {
        return objects::create_directory(directory, DirectoryAccess::SameAsParent);
    }
    fs::create_dir(directory).context(directory.display())?;
    copy_parent_permissions(directory)
}

/// Creates a file or object without an atomic rename. No reader may open `path` before this function returns.
pub fn write_new_file(path: &Path, write: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
    let file = if is_remote(path) {
        SpillFile::create_anonymous(get_local_staging_directory())?
    } else {
        File::create(path).context(path.display())?
    };
    write(&file).context(path.display())?;
    if is_remote(path) { upload_scratch_file(&file, path) } else { Ok(()) }
}

pub fn get_identity(path: &Path) -> Result<FileIdentity> {
    if !is_remote(path) {
        return Ok((&path.metadata().context(path.display())?).into());
    }
    objects::find(path)?.map(|object| object.identity).ok_or_else(|| failure!("{}: no such object", path.display()))
}

pub fn open_with_identity(path: &Path, identity: FileIdentity) -> Result<Arc<dyn ByteSource>> {
    Ok(if is_remote(path) {
        Arc::new(RemoteFile::new(path, identity)?)
    } else {
        Arc::new(File::open(path).context(path.display())?)
    })
}
