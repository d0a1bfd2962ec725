//! The commit records of a directory in an object store or in HDFS, neither of which has locks.
//!
//! Commit N is the creation of record N with `If-None-Match` or an exclusive rename, after record N - 1 is finished. Any process may apply
//! the steps of a record, and no delayed or duplicate request can undo a later commit:
//!
//! - Records are never deleted, so a stale writer cannot reuse a record number.
//! - Every object is published by a rename, by a copy whose source is deleted before the record is finished, or by completing a
//!   multipart upload. A delayed copy request finds no source, and an upload can be completed only once.
//! - A deleted name is never used again. Data files have the directory's generation in their names, and a metadata
//!   file with a fixed name is replaced by an empty object instead of being deleted.
//!
//! Timeouts only determine when a process finishes or aborts another's commit. Correctness does not depend on them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::parallel;
use serde::{Deserialize, Serialize};

use super::journal::{checkpoint, is_descendant_path};
use super::names::{COMMIT_LOG, MANIFEST, SUCCESS};
use crate::store::objects::{self, MAX_CONCURRENT_REQUESTS};
use crate::store::{self, FileIdentity, Upload};

/// A record's name is `MAX_RECORD_NUMBER - number`, so that the latest record is the first in a listing.
const MAX_RECORD_NUMBER: u64 = 999_999_999_999;
/// How long a process waits for the writer of an unfinished record before it finishes the record itself.
const TAKEOVER_DELAY: Duration = Duration::from_secs(2);
/// How long a process that cannot finish a record, such as one with read-only credentials, waits for its writer.
const FINISH_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// Unique to one commit attempt. Empty in an abort record and in a discarded record.
    pub transaction_id: String,
    /// The number of commits so far that have deleted objects.
    pub generation: u32,
    /// The directories that received rows or were removed.
    pub directories: Vec<PathBuf>,
    /// Set only in a secondary record that has not been applied. Identifies the primary record, which determines
    /// whether the transaction is committed.
    pub primary: Option<Decision>,
    /// The publications that remain to be applied. They are cleared before any deletion is applied, so their sources
    /// exist for as long as they are listed here.
    pub publications: Vec<Publication>,
    pub deletions: Vec<Deletion>,
    /// When the record was completely applied or discarded. `None` while it is unfinished.
    pub finished_at: Option<SystemTime>,
}

/// A step that makes `source` visible as the object `path`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Publication {
    /// Relative to the record's directory.
    pub path: PathBuf,
    pub source: PublicationSource,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PublicationSource {
    /// The name of an object in the directory's upload directory.
    Staged(String),
    /// The URL of an object in the same bucket.
    Object(PathBuf),
    /// A multipart upload to the final path, for a file that is too large to copy.
    Upload(Upload),
}

/// A step that deletes one object. Paths are relative to the record's directory, except in `ScratchObject`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Deletion {
    Object(PathBuf),
    /// The object `path/`, with which other programs mark a directory.
    DirectoryMarker(PathBuf),
    /// A source object whose rows were copied. It is deleted only if it still has this identity, because another
    /// program may have replaced it.
    ConsumedObject(PathBuf, FileIdentity),
    /// The URL of an object in a temporary directory.
    ScratchObject(PathBuf),
}

/// The number and generation of a directory's latest record, which is finished.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    pub number: u64,
    pub generation: u32,
}

/// A reference to a transaction's primary record. The transaction is committed if record `version.number + 1` in
/// `directory` has this `transaction_id`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Decision {
    pub directory: PathBuf,
    pub version: Version,
    pub transaction_id: String,
}

impl Decision {
    /// Returns whether the transaction is committed. If its primary record does not exist yet, aborts the transaction
    /// by creating an abort record with that number.
    pub fn resolve(&self) -> Result<bool> {
        let number = self.version.number + 1;
        let abort_record =
            Record { generation: self.version.generation, finished_at: Some(SystemTime::now()), ..Record::default() };
        let record = create_record(&self.directory, number, &abort_record)?;
        let is_committed = record.transaction_id == self.transaction_id;
        if is_committed {
            // Finish the primary first: in a table rename, it copies the objects that the secondary deletes.
            finish_record(&self.directory, number, record)?;
        }
        Ok(is_committed)
    }
}

/// The directory of uploaded but unpublished objects, relative to the edited directory. Its name sorts after those of
/// the records, so it does not affect `find_latest_record_number`.
pub(super) fn get_upload_directory() -> PathBuf {
    Path::new(COMMIT_LOG).join("uploads")
}

fn get_record_path(directory: &Path, number: u64) -> PathBuf {
    directory.join(COMMIT_LOG).join(format!("{:012}", MAX_RECORD_NUMBER - number))
}

/// Returns the number of the latest record in `directory`, or 0 if it has none.
pub(super) fn find_latest_record_number(directory: &Path) -> Result<u64> {
    let name = objects::find_first_name(&directory.join(COMMIT_LOG))?;
    let inverted_number = name.and_then(|name| name.parse::<u64>().ok());
    Ok(inverted_number.map_or(0, |inverted_number| MAX_RECORD_NUMBER.saturating_sub(inverted_number)))
}

fn read_record(directory: &Path, number: u64) -> Result<Record> {
    let path = get_record_path(directory, number);
    let text = store::read(&path)?.ok_or_else(|| failure!("{}: the commit record is missing", path.display()))?;
    parse_record(&text, &path)
}

fn parse_record(text: &[u8], path: &Path) -> Result<Record> {
    let record: Record = serde_json::from_slice(text).context(path.display())?;
    let has_valid_path = |deletion: &Deletion| match deletion {
        Deletion::Object(path) | Deletion::ConsumedObject(path, _) => is_descendant_path(path),
        Deletion::DirectoryMarker(path) => path.is_empty() || is_descendant_path(path),
        Deletion::ScratchObject(object_url) => store::is_in_temporary_directory(object_url),
    };
    if record.publications.iter().all(|step| is_descendant_path(&step.path))
        && record.deletions.iter().all(has_valid_path)
    {
        Ok(record)
    } else {
        Err(failure!("{}: it names a path outside the table", path.display()))
    }
}

fn serialize_record(directory: &Path, record: &Record) -> Result<Vec<u8>> {
    serde_json::to_vec(record).context(directory.display())
}

/// Creates record `number` unless it exists. Returns the stored record, which may be another writer's.
pub(super) fn create_record(directory: &Path, number: u64, record: &Record) -> Result<Record> {
    let path = get_record_path(directory, number);
    checkpoint();
    match objects::put_if_absent(&path, serialize_record(directory, record)?.into())? {
        Some(existing) => parse_record(&existing, &path),
        None => Ok(record.clone()),
    }
}

/// Overwrites record `number`. A delayed duplicate of this request can restore an earlier state of the record, which is
/// safe because its steps are idempotent.
fn update_record(directory: &Path, number: u64, record: &Record) -> Result<()> {
    checkpoint();
    objects::put(&get_record_path(directory, number), serialize_record(directory, record)?)
}

/// Finishes a secondary whose transaction was aborted, without applying its steps.
pub(super) fn discard_record(directory: &Path, number: u64, record: &Record) -> Result<()> {
    let discarded_record =
        Record { generation: record.generation, finished_at: Some(SystemTime::now()), ..Record::default() };
    update_record(directory, number, &discarded_record)
}

/// Applies the remaining steps of a record that is known to be committed.
pub(super) fn apply_record(directory: &Path, number: u64, mut record: Record) -> Result<()> {
    record.primary = None;
    if !record.publications.is_empty() {
        if let Err(error) = publish_objects(directory, std::mem::take(&mut record.publications)) {
            // A source may be missing because another process has completed the publications and deleted it.
            let stored_record = read_record(directory, number)?;
            if !stored_record.publications.is_empty() {
                return Err(error);
            }
            return finish_record(directory, number, stored_record);
        }
        update_record(directory, number, &record)?;
    }
    let get_marker = |deletion: &Deletion| {
        if let Deletion::DirectoryMarker(path) = deletion { Some(directory.join(path)) } else { None }
    };
    let markers = record.deletions.iter().filter_map(get_marker).collect();
    parallel::for_each(MAX_CONCURRENT_REQUESTS, std::mem::take(&mut record.deletions), |_, deletion| {
        checkpoint();
        match deletion {
            Deletion::Object(path) => objects::delete(&directory.join(path)),
            Deletion::DirectoryMarker(_) => Ok(()),
            Deletion::ScratchObject(object_url) => objects::delete(&object_url),
            Deletion::ConsumedObject(path, identity) => {
                let is_unchanged = store::find_identity(&directory.join(&path))? == Some(identity);
                if is_unchanged { objects::delete(&directory.join(path)) } else { Ok(()) }
            }
        }
    })?;
    objects::delete_directory_markers(markers)?;
    update_record(directory, number, &Record { finished_at: Some(SystemTime::now()), ..record })
}

/// Publishes `_table.json`, then the data files, then `_SUCCESS`, which tells other programs that the data files are
/// complete.
fn publish_objects(directory: &Path, publications: Vec<Publication>) -> Result<()> {
    let (success_markers, files): (Vec<_>, Vec<_>) =
        publications.into_iter().partition(|step| step.path.ends_with(SUCCESS));
    let (manifests, files): (Vec<_>, Vec<_>) = files.into_iter().partition(|step| step.path.ends_with(MANIFEST));
    for phase in [manifests, files, success_markers] {
        parallel::for_each(MAX_CONCURRENT_REQUESTS, phase, |_, Publication { path, source }| {
            checkpoint();
            let source = match source {
                PublicationSource::Upload(upload) => return upload.complete(&directory.join(path)),
                PublicationSource::Staged(name) => directory.join(get_upload_directory()).join(name),
                PublicationSource::Object(object_url) => object_url,
            };
            if objects::publish(&source, &directory.join(path))? {
                Ok(())
            } else {
                Err(failure!("{}: an unfinished commit needs this object, which is missing", source.display()))
            }
        })?;
    }
    Ok(())
}

/// Applies an unfinished `record`, or discards it if it is a secondary of an aborted transaction.
fn finish_record(directory: &Path, number: u64, record: Record) -> Result<()> {
    match &record.primary {
        _ if record.finished_at.is_some() => Ok(()),
        Some(primary) if !primary.resolve()? => discard_record(directory, number, &record),
        _ => apply_record(directory, number, record),
    }
}

/// Waits until the latest record is finished, and returns its version. If its writer has not finished it after
/// `TAKEOVER_DELAY`, this process does.
pub(super) fn recover(directory: &Path) -> Result<Version> {
    let number = find_latest_record_number(directory)?;
    if number == 0 {
        return Ok(Version::default());
    }
    let start_time = Instant::now();
    let mut takeover_error = None;
    loop {
        let record = read_record(directory, number)?;
        let version = Version { number, generation: record.generation };
        if record.finished_at.is_some() {
            return Ok(version);
        }
        match takeover_error {
            None if start_time.elapsed() >= TAKEOVER_DELAY => match finish_record(directory, number, record) {
                Ok(()) => return Ok(version),
                Err(error) => takeover_error = Some(error),
            },
            Some(error) if start_time.elapsed() >= FINISH_TIMEOUT => {
                return Err(error.context(format_args!("{}: cannot finish commit {number}", directory.display())));
            }
            _ => std::thread::sleep((start_time.elapsed() / 2).min(MAX_POLL_INTERVAL)),
        }
    }
}

/// The directories that were changed by commits which finished after `since`.
pub(super) fn list_directories_changed_after(directory: &Path, since: SystemTime) -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for number in (1..=find_latest_record_number(directory)?).rev() {
        let record = read_record(directory, number)?;
        // A `finished_at` in the future comes from another machine's clock, and is treated as not after `since`.
        if record.finished_at.is_some_and(|time| time <= since || time > SystemTime::now()) {
            break;
        }
        directories.extend(record.directories);
    }
    Ok(directories)
}
