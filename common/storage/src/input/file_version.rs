//! Detects a file that is rewritten during a read, which would mix old and new rows. Appends are allowed.

use std::fs::File;
use std::hash::{BuildHasher, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hpipe_core::failure;
use hpipe_core::runtime::lock;
use serde::{Deserialize, Serialize};

use crate::store::{ByteSource, FileIdentity};

/// A file that has grown counts as appended to if sample windows of its original bytes are unchanged. Windows of
/// `WINDOW_BYTES` are taken about every `WINDOW_STRIDE_BYTES`, with at most `MAX_WINDOW_GAPS` gaps between them.
const MAX_WINDOW_GAPS: u64 = 64;
const WINDOW_BYTES: u64 = 4096;
const WINDOW_STRIDE_BYTES: u64 = 256 << 10;
/// How long to wait for the size to change. An append updates the modification time before the size, so it briefly
/// looks like a rewrite.
const APPEND_TIMEOUT: Duration = Duration::from_millis(500);

/// A file's identity and a hash of sampled content, at one point in time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileVersion {
    pub identity: FileIdentity,
    sample_hash: u64,
}

impl FileVersion {
    pub fn from_file(file: &File) -> io::Result<Self> {
        let identity = FileIdentity::from(&file.metadata()?);
        Ok(Self { identity, sample_hash: hash_sample_windows(file, identity.size)? })
    }

    /// Remote objects cannot be appended to, so no content is sampled.
    pub fn from_object(identity: FileIdentity) -> Self {
        Self { identity, sample_hash: 0 }
    }

    pub fn size(self) -> u64 {
        self.identity.size
    }
}

/// Hashes evenly spaced windows of the first `size` bytes of `file`.
fn hash_sample_windows(file: &File, size: u64) -> io::Result<u64> {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    let window_len = size.min(WINDOW_BYTES);
    let gap_count = size.div_ceil(WINDOW_STRIDE_BYTES).clamp(1, MAX_WINDOW_GAPS);
    let mut window = vec![0; window_len as usize];
    for window_index in u64::from(size == window_len)..=gap_count {
        // Allow short reads: files in /sys report a size larger than their content.
        let read_len = FileExt::read_at(
            file,
            &mut window,
            ((size - window_len) as u128 * u128::from(window_index) / u128::from(gap_count)) as u64,
        )?;
        hasher.write(&window[..read_len]);
    }
    Ok(hasher.finish())
}

/// A local file whose reads fail if it has been rewritten since `version`.
pub struct WatchedFile {
    pub file: File,
    pub version: FileVersion,
    /// The most recent identity verified to still contain the bytes of `version`.
    verified_identity: Mutex<FileIdentity>,
}

impl WatchedFile {
    /// Pass `version` if other tasks read other ranges of `file`, so that all tasks validate against the same version.
    /// With `None`, the current version of `file` is used.
    pub fn new(file: File, version: Option<FileVersion>) -> io::Result<Arc<Self>> {
        let version = version.map_or_else(|| FileVersion::from_file(&file), Ok)?;
        Ok(Arc::new(Self { file, version, verified_identity: Mutex::new(version.identity) }))
    }

    /// Fails if the bytes of `version` have changed. Call it after a read, to confirm that the bytes read belong to
    /// `version`.
    pub fn validate_unchanged(&self) -> io::Result<()> {
        let mut current = FileIdentity::from(&self.file.metadata()?);
        let original = self.version.identity;
        if current == *lock(&self.verified_identity) {
            return Ok(());
        }
        let detected_at = Instant::now();
        while current.size == original.size && detected_at.elapsed() < APPEND_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
            current = FileIdentity::from(&self.file.metadata()?);
        }
        if !current.is_same_file(&original)
            || current.size <= original.size
            || hash_sample_windows(&self.file, original.size)? != self.version.sample_hash
        {
            return Err(io::Error::other(failure!("the file was changed while it was being read")));
        }
        *lock(&self.verified_identity) = current;
        Ok(())
    }
}

impl ByteSource for WatchedFile {
    fn size(&self) -> u64 {
        self.version.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        // A short read means that the file was truncated, so the validation error takes precedence.
        let read_result = self.file.read_exact_at(buffer, offset);
        self.validate_unchanged().and(read_result)
    }
}

/// Reads sequentially from the file's current offset, and validates each read.
pub struct WatchedReader(pub Arc<WatchedFile>);

impl Read for WatchedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (&self.0.file).read(buffer)?;
        self.0.validate_unchanged()?;
        Ok(len)
    }
}
