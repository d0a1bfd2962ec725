//! File system operations that accept both local paths and URLs.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::MB;
use serde::{Deserialize, Serialize};

use super::objects::{self, Object};
use super::{RemoteFile, is_remote};

/// Distinguishes a listed file from another file that has since replaced it at the same path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub size: u64,
    /// The inode number, or a hash of an object's ETag or of an HDFS file's modification time.
    #[serde(rename = "file")]
    file_id: u64,
    /// The modification time in seconds and nanoseconds. Zero for an object.
    modified: (i64, i64),
}

impl FileIdentity {
    #[cfg(any(feature = "hdfs", feature = "remote"))]
    pub(super) fn from_object(size: u64, etag: Option<&str>) -> Self {
        use std::hash::BuildHasher;
        let file_id = foldhash::quality::FixedState::default().hash_one(etag.map(|etag| etag.trim_matches('"')));
        Self { size, file_id, modified: (0, 0) }
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.file_id == other.file_id
    }
}

impl From<&Metadata> for FileIdentity {
    fn from(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), file_id: metadata.ino(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

pub struct Entry {
    pub name: OsString,
    pub is_directory: bool,
    /// The metadata from a remote listing. `None` for a directory or a local file.
    pub object: Option<Object>,
}

/// The entries of `directory`, sorted by name. A missing directory has none.
pub fn list_entries(directory: &Path) -> Result<Vec<Entry>> {
    let mut entries = if is_remote(directory) {
        objects::list(directory)
    } else {
        list_local_entries(directory).context(directory.display())
    }?;
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn list_local_entries(directory: &Path) -> std::io::Result<Vec<Entry>> {
    let to_entry = |entry: fs::DirEntry| {
        let file_type = entry.file_type()?;
        let is_directory = file_type.is_dir()
            || (file_type.is_symlink()
                && not_found_to_none(entry.path().metadata())?.is_some_and(|target| target.is_dir()));
        Ok(Entry { name: entry.file_name(), is_directory, object: None })
    };
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing?.map(|entry| to_entry(entry?)).collect(),
    }
}

/// Maps the errors that mean "no such path" to `None`. Any other error leaves it unknown whether the path exists.
fn not_found_to_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// The metadata of a local path, following symbolic links. `None` if it does not exist.
pub fn find_metadata(path: &Path) -> Result<Option<Metadata>> {
    not_found_to_none(path.metadata()).context(path.display())
}

/// The metadata of a local path, or of the symbolic link that it names. `None` if it does not exist.
pub fn find_link_metadata(path: &Path) -> Result<Option<Metadata>> {
    not_found_to_none(path.symlink_metadata()).context(path.display())
}

/// `None` if the file or object does not exist.
pub fn find_identity(path: &Path) -> Result<Option<FileIdentity>> {
    if is_remote(path) {
        Ok(objects::find(path)?.map(|object| object.identity))
    } else {
        Ok(find_metadata(path)?.as_ref().map(FileIdentity::from))
    }
}

pub fn is_directory(path: &Path) -> Result<bool> {
    if is_remote(path) {
        objects::is_directory(path)
    } else {
        Ok(find_metadata(path)?.is_some_and(|metadata| metadata.is_dir()))
    }
}

pub fn exists(path: &Path) -> Result<bool> {
    Ok(if is_remote(path) {
        objects::is_directory(path)? || objects::find(path)?.is_some()
    } else {
        find_metadata(path)?.is_some()
    })
}

/// Calls `visit` for each path, in parallel if they are in an object store.
pub fn for_each_path(paths: Vec<PathBuf>, visit: impl Fn(&Path) -> Result<()> + Sync) -> Result<()> {
    let concurrency =
        if paths.first().is_some_and(|path| is_remote(path)) { objects::MAX_CONCURRENT_REQUESTS } else { 1 };
    parallel::for_each(concurrency, paths, |_, path| visit(&path))
}

pub fn to_absolute_path(path: &Path) -> Result<PathBuf> {
    if is_remote(path) { Ok(path.into()) } else { std::path::absolute(path).context(path.display()) }
}

/// The canonical path of a file or directory: symbolic links are resolved, and every S3 scheme becomes `s3://`.
pub fn canonicalize_path(path: &Path) -> Result<PathBuf> {
    if !is_remote(path) {
        return path.canonicalize().context(path.display());
    }
    let scheme = if super::has_rename(path) { "hdfs://" } else { "s3://" };
    Ok(path.iter().skip(1).fold(scheme.into(), |canonical: PathBuf, name| canonical.join(name)))
}

/// The canonical path that `path` has, or would have if it were created.
pub fn resolve_path(path: &Path) -> Result<PathBuf> {
    let path = to_absolute_path(path)?;
    match path.parent().zip(path.file_name()) {
        Some((parent, name)) if !is_remote(&path) && find_metadata(&path)?.is_none() => {
            Ok(resolve_path(parent)?.join(name))
        }
        _ => canonicalize_path(&path),
    }
}

/// Reads a whole file or object into memory. `None` if it does not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if is_remote(path) {
        return Ok(super::remote::connect(path)?.get()?.map(Vec::from));
    }
    not_found_to_none(fs::read(path)).context(path.display())
}

pub fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if !is_remote(path) {
        return Ok(Box::new(File::open(path).context(path.display())?));
    }
    Ok(Box::new(RemoteFile::new(path, super::get_identity(path)?)?.create_reader(8 * MB)))
}
