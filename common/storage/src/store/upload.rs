//! Multipart uploads. The object is invisible until its upload is completed, and then appears atomically.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::{cleanup, parallel};
use serde::{Deserialize, Serialize};

use super::has_rename;
use super::objects::{self, MAX_CONCURRENT_REQUESTS};
use super::remote::connect;
use super::transfer_limits::get_upload_memory_limit;

/// The limits of S3 on multipart uploads.
const MIN_PART_BYTES: u64 = 5 << 20;
const MAX_PART_COUNT: u64 = 10_000;
/// The unacknowledged packets of one file that is being written to HDFS.
const HDFS_BUFFER_BYTES: u64 = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    id: String,
    /// A random token stored in the object's metadata, which distinguishes it from an older object with the same key.
    #[serde(rename = "mark")]
    token: String,
    size: u64,
    /// The ETags of the uploaded parts.
    parts: Vec<String>,
}

impl Upload {
    pub fn begin(path: &Path, size: u64) -> Result<Self> {
        let token = format!("{:016x}", RandomState::new().hash_one(path));
        let id = connect(path)?.begin_upload(&token)?;
        Ok(Self { id, token, size, parts: Vec::new() })
    }

    /// A file in HDFS is one part, which is streamed.
    fn compute_part_size(&self, path: &Path) -> u64 {
        if has_rename(path) { self.size.max(1) } else { self.size.div_ceil(MAX_PART_COUNT).max(MIN_PART_BYTES) }
    }

    /// Uploads the parts of all `uploads` in parallel. `open_file` opens the source file of the upload with the given
    /// index.
    pub fn upload_parts(
        uploads: &mut [(&Path, &mut Self)],
        open_file: impl Fn(usize) -> std::io::Result<File> + Sync,
    ) -> Result<()> {
        let mut parts = Vec::new();
        for (upload_index, (path, upload)) in uploads.iter().enumerate() {
            let part_count = upload.size.div_ceil(upload.compute_part_size(path)).max(1);
            parts.extend((0..part_count).map(|part_index| (upload_index, part_index)));
        }
        let get_buffer_bytes = |(path, upload): &(&Path, &mut Self)| {
            if has_rename(path) { HDFS_BUFFER_BYTES } else { upload.compute_part_size(path) }.min(upload.size)
        };
        let max_part_bytes = uploads.iter().map(get_buffer_bytes).max().unwrap_or(0);
        let concurrency =
            (get_upload_memory_limit() / max_part_bytes.max(1) as usize).clamp(1, MAX_CONCURRENT_REQUESTS);
        let etags = parallel::map(concurrency, parts, |(upload_index, part_index)| {
            let (path, upload) = &uploads[upload_index];
            let part_size = upload.compute_part_size(path);
            let range = part_index * part_size..upload.size.min((part_index + 1) * part_size);
            let file = open_file(upload_index).context(path.display())?;
            Ok((upload_index, connect(path)?.upload_part(&upload.id, part_index as usize, &file, range)?))
        })?;
        for (upload_index, etag) in etags {
            uploads[upload_index].1.parts.push(etag);
        }
        Ok(())
    }

    /// Idempotent: if the request fails but the object already has this upload's `token`, an earlier attempt succeeded.
    pub fn complete(&self, path: &Path) -> Result<()> {
        connect(path)?.complete_upload(&self.id, &self.parts, &self.token)
    }

    pub fn abort(&self, path: &Path) -> Result<()> {
        connect(path)?.abort_upload(&self.id)
    }
}

/// Uploads `file` to `path`, with a single PUT if it fits in one part. `path` must never be written again, because a
/// delayed retry of the PUT would replace the newer object.
pub(super) fn upload_scratch_file(file: &File, path: &Path) -> Result<()> {
    let size = file.metadata().context(path.display())?.len();
    if size > MIN_PART_BYTES {
        return upload_file(file, path, |complete| complete());
    }
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0).context(path.display())?;
    objects::put(path, bytes)
}

/// Uploads `file` to `path` as a multipart upload, and calls `publish` with a function that completes it. Unlike a PUT,
/// a delayed retry of the completion request cannot replace a newer object.
pub fn upload_file(
    file: &File,
    path: &Path,
    publish: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<()>,
) -> Result<()> {
    let size = file.metadata().context(path.display())?.len();
    let (mut upload, abort_guard) = cleanup::create_with_guard(|| {
        let upload = Upload::begin(path, size)?;
        let upload_to_abort = upload.clone();
        let path = path.to_owned();
        Ok((upload, move || drop(upload_to_abort.abort(&path))))
    })?;
    Upload::upload_parts(&mut [(path, &mut upload)], |_| file.try_clone())?;
    publish(&|| upload.complete(path))?;
    abort_guard.dismiss();
    Ok(())
}
