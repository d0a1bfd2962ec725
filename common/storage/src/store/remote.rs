//! The requests that a remote file system must support. Their callers are independent of the client library.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use hpipe_core::error::Result;

use super::objects::Object;
use super::{Entry, FileIdentity};

/// One page of a directory's listing. It may be empty even if more pages follow.
pub(super) struct ListingPage {
    pub entries: Vec<Entry>,
    /// Whether the page has the object `directory/`, with which other programs mark a directory.
    pub has_marker: bool,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "remote"), expect(dead_code, reason = "only a client reads the limit"))]
pub(super) enum ListingScope {
    Children,
    /// The objects at any depth, in key order. Each entry's name is the last segment of its key.
    Descendants {
        page_size: usize,
    },
}

/// The users who may access a new directory.
#[derive(Clone, Copy)]
pub enum DirectoryAccess {
    Owner,
    ParentWriters,
    SameAsParent,
}

/// Blocks until a ranged read has finished, and returns the chunks of its response.
pub(super) type PendingRead = Box<dyn FnOnce() -> Result<Vec<Bytes>> + Send>;

/// An object or a directory. Requests are retried, so each may take effect more than once.
pub(super) trait RemotePath: Send + Sync {
    fn is_root(&self) -> bool;

    fn get(&self) -> Result<Option<Bytes>>;

    fn find(&self) -> Result<Option<Object>>;

    /// The read fails if the object no longer has `identity`.
    fn start_read(&self, range: std::ops::Range<u64>, identity: FileIdentity) -> PendingRead;

    fn put(&self, bytes: Bytes) -> Result<()>;

    /// Creates the object unless it exists. Returns `false` if the store rejects the conditional write.
    fn try_create(&self, bytes: Bytes) -> Result<bool>;

    /// Makes this file appear at `destination` in the same file system, by a rename if there is one and otherwise by a
    /// copy. Returns `false` if the file is missing, unless an earlier call has renamed it.
    fn publish_at(&self, destination: &Path) -> Result<bool>;

    fn delete(&self) -> Result<()>;

    /// In HDFS, deletes the directory if it is empty.
    fn delete_directory_marker(&self) -> Result<()>;

    /// Creates the directory unless it exists. An object store has neither directories nor modes.
    fn create_directory(&self, _access: DirectoryAccess) -> Result<()> {
        Ok(())
    }

    /// Calls `visit` with each page until it returns `false`.
    fn list(&self, scope: ListingScope, visit: &mut dyn FnMut(ListingPage) -> bool) -> Result<()>;

    /// Returns the upload's id. `token` is stored in the object's metadata.
    fn begin_upload(&self, token: &str) -> Result<String>;

    /// Uploads `range` of `file`, and returns the part's ETag.
    fn upload_part(
        &self,
        upload_id: &str,
        part_index: usize,
        file: &File,
        range: std::ops::Range<u64>,
    ) -> Result<String>;

    /// Also succeeds if the object already has `token`, since an earlier attempt has then completed the upload.
    fn complete_upload(&self, upload_id: &str, etags: &[String], token: &str) -> Result<()>;

    fn abort_upload(&self, upload_id: &str) -> Result<()>;
}

pub(super) fn connect(path: &Path) -> Result<Arc<dyn RemotePath>> {
    match super::has_rename(path) {
        #[cfg(feature = "hdfs")]
        true => Ok(Arc::new(super::hdfs::HdfsPath::from_url(path)?)),
        #[cfg(feature = "remote")]
        false => Ok(Arc::new(super::s3::ObjectLocation::from_path(path)?)),
        #[cfg(not(all(feature = "hdfs", feature = "remote")))]
        is_hdfs => {
            let (name, feature) = if is_hdfs { ("HDFS", "hdfs") } else { ("remote storage", "remote") };
            Err(hpipe_core::usage!(
                "{}: this build has no {name}; install hpipe with the feature `{feature}`",
                path.display()
            ))
        }
    }
}
