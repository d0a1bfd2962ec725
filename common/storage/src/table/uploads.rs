//! The objects that a transaction uploads before its commit point.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::runtime::{lock, parallel};

use super::Staging;
use super::commit_log::{Deletion, Publication, PublicationSource, get_upload_directory};
use super::names::COMMIT_LOG;
use crate::store::objects::{self, MAX_CONCURRENT_REQUESTS};
use crate::store::{self, DirectoryAccess, Upload, generate_random_number, list_entries};

/// A commit deletes the uploads of other writers that are older than this.
pub(super) const MAX_UPLOAD_AGE: Duration = Duration::from_hours(24);

/// The source of the bytes of a file to publish.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Contents {
    Bytes(Vec<u8>),
    LocalFile {
        path: PathBuf,
        size: u64,
    },
    /// The URL of an object in the same bucket, which is copied server-side.
    Object(PathBuf),
}

/// Identifies an upload across commit attempts, so that a retry reuses it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct UploadKey {
    contents: Contents,
    /// Set only for a file that is too large for S3 to copy. It is uploaded directly to this path,
    /// relative to the table.
    final_path: Option<PathBuf>,
    /// Set if a publication renames its source, so that each path needs its own upload.
    renamed_to: Option<PathBuf>,
}

/// One transaction's uploads to one directory. Even small files use multipart uploads: unlike a PUT, a duplicate
/// completion request cannot recreate an object that has since been deleted.
pub(super) struct Uploads<'a> {
    staging: &'a Staging,
    /// The publication source of each file that this or an earlier commit attempt has prepared.
    sources: BTreeMap<UploadKey, PublicationSource>,
    /// The object URL and upload of each started upload, for the cleanup guard to abort.
    started_uploads: Arc<Mutex<Vec<(PathBuf, Upload)>>>,
    is_retained: Arc<AtomicBool>,
    _cleanup: Guard,
}

impl<'a> Uploads<'a> {
    pub fn new(staging: &'a Staging) -> Result<Self> {
        let started_uploads = Arc::<Mutex<Vec<(PathBuf, Upload)>>>::default();
        let is_retained = Arc::<AtomicBool>::default();
        let upload_directory = staging.table.join(get_upload_directory());
        let log_directory = staging.table.join(COMMIT_LOG);
        let is_new_directory = store::has_rename(&staging.table) && !store::is_directory(&staging.table)?;
        let new_directories = if is_new_directory {
            vec![staging.table.clone(), log_directory.clone(), upload_directory.clone()]
        } else {
            Vec::new()
        };
        let remove_uploads = {
            let upload_directory = upload_directory.clone();
            let (started_uploads, is_retained) = (started_uploads.clone(), is_retained.clone());
            move || {
                if !is_retained.load(Ordering::SeqCst) {
                    let uploads = lock(&started_uploads).clone();
                    // Errors are ignored: readers skip the upload directory, and a later commit deletes leftover objects in
                    // it.
                    drop(parallel::for_each(MAX_CONCURRENT_REQUESTS, uploads, |_, (object_url, upload)| {
                        upload.abort(&object_url)?;
                        if object_url.starts_with(&upload_directory) { objects::delete(&object_url) } else { Ok(()) }
                    }));
                    drop(objects::delete_directory_markers(new_directories));
                }
            }
        };
        let ((), _cleanup) = cleanup::create_with_guard(|| Ok(((), remove_uploads)))?;
        objects::create_directory(&log_directory, DirectoryAccess::SameAsParent)?;
        objects::create_directory(&upload_directory, DirectoryAccess::ParentWriters)?;
        Ok(Self { staging, sources: BTreeMap::new(), started_uploads, is_retained, _cleanup })
    }

    /// Retained uploads belong to a commit record, and are not removed when the transaction ends.
    pub fn set_retained(&self, is_retained: bool) {
        self.is_retained.store(is_retained, Ordering::SeqCst);
    }

    /// Uploads the `files` that no earlier commit attempt has uploaded, and returns a publication for each of `files`.
    pub fn upload(&mut self, files: BTreeMap<PathBuf, Contents>) -> Result<Vec<Publication>> {
        let mut keys = Vec::new();
        for (path, contents) in files {
            let is_too_large_to_copy = matches!(contents, Contents::LocalFile { size, .. } if !objects::can_publish(&self.staging.table, size));
            let renamed_to = store::has_rename(&self.staging.table).then(|| path.clone());
            keys.push((
                path.clone(),
                UploadKey { contents, renamed_to, final_path: is_too_large_to_copy.then_some(path) },
            ));
        }
        let distinct_keys: BTreeSet<&UploadKey> = keys.iter().map(|(_, key)| key).collect();
        let mut pending = Vec::new();
        for key in distinct_keys.into_iter().filter(|key| !self.sources.contains_key(key)).cloned().collect::<Vec<_>>()
        {
            let name = format!("{:016x}", generate_random_number());
            let (local_path, size) = match &key.contents {
                Contents::Object(object_url) => {
                    self.sources.insert(key.clone(), PublicationSource::Object(object_url.clone()));
                    continue;
                }
                Contents::LocalFile { path, size } => (path.clone(), *size),
                Contents::Bytes(bytes) => {
                    let path = self.staging.get_scratch_directory().join(&name);
                    fs::write(&path, bytes).context(&self.staging.name)?;
                    (path, bytes.len() as u64)
                }
            };
            let object_url =
                self.staging.table.join(key.final_path.clone().unwrap_or(get_upload_directory().join(&name)));
            pending.push(PendingUpload { key, name, local_path, size, object_url });
        }
        self.upload_pending(pending)?;
        Ok(keys.into_iter().map(|(path, key)| Publication { path, source: self.sources[&key].clone() }).collect())
    }

    fn upload_pending(&mut self, pending: Vec<PendingUpload>) -> Result<()> {
        let started_uploads = &self.started_uploads;
        let mut uploads = parallel::map(MAX_CONCURRENT_REQUESTS, pending.iter().collect(), |file| {
            let upload = Upload::begin(&file.object_url, file.size)?;
            lock(started_uploads).push((file.object_url.clone(), upload.clone()));
            Ok(upload)
        })?;
        let mut transfers: Vec<(&Path, &mut Upload)> =
            pending.iter().map(|file| &*file.object_url).zip(&mut uploads).collect();
        Upload::upload_parts(&mut transfers, |index| File::open(&pending[index].local_path))?;
        // MinIO can lose an upload whose completion is interrupted, so complete uploads before the commit point. An
        // upload to a final path must wait, because completing it publishes the file.
        let copyable_uploads = pending.iter().zip(&uploads).filter(|(file, _)| file.key.final_path.is_none());
        parallel::for_each(MAX_CONCURRENT_REQUESTS, copyable_uploads.collect(), |_, (file, upload)| {
            upload.complete(&file.object_url)
        })?;
        for (PendingUpload { key, name, .. }, upload) in pending.into_iter().zip(uploads) {
            let source = match key.final_path {
                Some(_) => PublicationSource::Upload(upload),
                None => PublicationSource::Staged(name),
            };
            self.sources.insert(key, source);
        }
        Ok(())
    }

    /// Returns the deletions of this transaction's objects in the upload directory, and of other writers' objects that are
    /// at least `min_age` old. Fails if one of this transaction's objects is missing. Deleting another writer's uploads
    /// is safe: the deletion is part of a commit, so that writer must plan again, and then fails here.
    pub fn list_deletions(&self, min_age: Duration) -> Result<Vec<Deletion>> {
        let mut missing_names: BTreeSet<OsString> = BTreeSet::new();
        for source in self.sources.values() {
            if let PublicationSource::Staged(name) = source {
                missing_names.insert(name.into());
            }
        }
        let mut deletions = Vec::new();
        for entry in list_entries(&self.staging.table.join(get_upload_directory()))? {
            let age = entry.object.and_then(|object| object.modified.elapsed().ok()).unwrap_or_default();
            if missing_names.remove(&entry.name) || age >= min_age {
                deletions.push(Deletion::Object(get_upload_directory().join(entry.name)));
            }
        }
        if missing_names.is_empty() {
            Ok(deletions)
        } else {
            let name = &self.staging.name;
            Err(failure!("{name}: another process deleted the uploaded files as abandoned, so nothing was published"))
        }
    }
}

struct PendingUpload {
    key: UploadKey,
    /// The object's name in the upload directory, unless `key.final_path` is set.
    name: String,
    local_path: PathBuf,
    size: u64,
    object_url: PathBuf,
}
