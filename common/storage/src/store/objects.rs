//! The basic operations of a remote file system: get, put, head, delete, publish and list.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::runtime::parallel;

use super::remote::{ListingScope, connect};
use super::{DirectoryAccess, Entry, FileIdentity, has_rename};

/// Requests are bound by latency, so their concurrency is independent of the core count.
pub const MAX_CONCURRENT_REQUESTS: usize = 16;

#[derive(Clone, Copy)]
pub struct Object {
    pub identity: FileIdentity,
    /// The modification time by the object store's clock, with a resolution of one second.
    pub modified: SystemTime,
}

pub fn put(path: &Path, bytes: impl Into<Bytes>) -> Result<()> {
    connect(path)?.put(bytes.into())
}

/// Creates the object at `path` and returns `None`, or returns its contents if it exists. An earlier attempt of this
/// call, whose response was lost, may have written those contents.
pub fn put_if_absent(path: &Path, bytes: Bytes) -> Result<Option<Bytes>> {
    const MAX_ATTEMPTS: usize = 20;
    let object = connect(path)?;
    for _ in 0..MAX_ATTEMPTS {
        if object.try_create(bytes.clone())? {
            return Ok(None);
        }
        // Amazon S3 returns 409 to concurrent conditional writes, even if none of them succeeds.
        if let Some(existing) = object.get()? {
            return Ok(Some(existing));
        }
    }
    Err(failure!("{}: the store rejected {MAX_ATTEMPTS} conditional writes, but has no such object", path.display()))
}

/// Returns the metadata of the object at `path`, or `None` if it does not exist.
pub fn find(path: &Path) -> Result<Option<Object>> {
    let object = connect(path)?;
    if object.is_root() { Ok(None) } else { object.find() }
}

/// Deletes the object at `path`. Succeeds if it does not exist.
pub fn delete(path: &Path) -> Result<()> {
    connect(path)?.delete()
}

/// Deletes the markers of `directories`, each after those of its subdirectories.
pub fn delete_directory_markers(mut directories: Vec<PathBuf>) -> Result<()> {
    let get_depth = |directory: &PathBuf| directory.iter().count();
    directories.sort_by_key(|directory| std::cmp::Reverse(get_depth(directory)));
    directories.chunk_by(|a, b| get_depth(a) == get_depth(b)).try_for_each(|level| {
        parallel::for_each(MAX_CONCURRENT_REQUESTS, level.to_vec(), |_, directory| {
            connect(&directory)?.delete_directory_marker()
        })
    })
}

pub fn create_directory(directory: &Path, access: DirectoryAccess) -> Result<()> {
    if has_rename(directory) { connect(directory)?.create_directory(access) } else { Ok(()) }
}

/// Renames or copies `source` within one file system. Returns whether `destination` now has its contents.
pub fn publish(source: &Path, destination: &Path) -> Result<bool> {
    connect(source)?.publish_at(destination)
}

/// Whether `publish` accepts a file of `size` bytes in the file system of `path`.
pub fn can_publish(path: &Path, size: u64) -> bool {
    /// The size limit of one S3 CopyObject request.
    const MAX_COPY_BYTES: u64 = 5 << 30;
    has_rename(path) || size <= MAX_COPY_BYTES
}

/// The file name of the first object below `directory`, at any depth, in the order of the keys.
pub fn find_first_name(directory: &Path) -> Result<Option<String>> {
    let mut first_name = None;
    // Request two keys per page, because the first may be the directory marker, which is not an entry.
    connect(directory)?.list(ListingScope::Descendants { page_size: 2 }, &mut |page| {
        first_name = page.entries.first().map(|entry| entry.name.to_string_lossy().into_owned());
        first_name.is_none()
    })?;
    Ok(first_name)
}

/// Whether any object has the prefix `path/`. A bucket is a directory even when it is empty.
pub(super) fn is_directory(path: &Path) -> Result<bool> {
    let directory = connect(path)?;
    let mut has_objects = false;
    directory.list(ListingScope::Descendants { page_size: 1 }, &mut |page| {
        has_objects = page.has_marker || !page.entries.is_empty();
        !has_objects
    })?;
    Ok(has_objects || directory.is_root())
}

pub(super) fn list(directory: &Path) -> Result<Vec<Entry>> {
    list_with_marker(directory).map(|(entries, _)| entries)
}

/// Returns the entries of `directory`, and whether the marker object `directory/` exists. The marker is not an entry.
fn list_with_marker(directory: &Path) -> Result<(Vec<Entry>, bool)> {
    let mut entries = Vec::new();
    let mut has_marker = false;
    connect(directory)?.list(ListingScope::Children, &mut |page| {
        entries.extend(page.entries);
        has_marker |= page.has_marker;
        true
    })?;
    Ok((entries, has_marker))
}

/// The result of `list_recursively`. Paths are relative to its `root`.
#[derive(Default)]
pub struct Listing {
    pub objects: Vec<(PathBuf, Object)>,
    pub directory_markers: Vec<PathBuf>,
}

/// Lists `directories` of `root` at any depth, without the entries whose names fail `is_included`.
pub fn list_recursively(
    root: &Path,
    mut directories: Vec<PathBuf>,
    is_included: impl Fn(&OsStr) -> bool,
) -> Result<Listing> {
    let mut listing = Listing::default();
    while !directories.is_empty() {
        let level = std::mem::take(&mut directories);
        let level_entries =
            parallel::map(MAX_CONCURRENT_REQUESTS, level.clone(), |directory| list_with_marker(&root.join(directory)))?;
        for (directory, (entries, has_marker)) in level.into_iter().zip(level_entries) {
            for entry in entries.into_iter().filter(|entry| is_included(&entry.name)) {
                match entry.object {
                    Some(object) => listing.objects.push((directory.join(entry.name), object)),
                    None => directories.push(directory.join(entry.name)),
                }
            }
            if has_marker {
                listing.directory_markers.push(directory);
            }
        }
    }
    Ok(listing)
}

pub fn delete_directory(directory: &Path) -> Result<()> {
    let listing = list_recursively(directory, vec![PathBuf::new()], |_| true)?;
    parallel::for_each(MAX_CONCURRENT_REQUESTS, listing.objects, |_, (path, _)| delete(&directory.join(path)))?;
    delete_directory_markers(listing.directory_markers.iter().map(|path| directory.join(path)).collect())
}
