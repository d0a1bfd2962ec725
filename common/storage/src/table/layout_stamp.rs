//! Layout stamps, by which a reader verifies that a file has the bucketing and sort order that `_table.json` declares.
//!
//! Other programs add and rewrite files without updating the manifest. The commit therefore stamps each file whose
//! layout it knows: the six sub-millisecond digits of its modification time become a checksum of the declared layout,
//! the file's bucket and its size. Any write invalidates the stamp, as does a copy that does not preserve the time.
//! That only affects speed: a file without a valid stamp is never skipped, and its order is checked. The stamp is not
//! in the file's contents, so they are identical in every run.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::Manifest;

/// The number of nanoseconds in a millisecond, so a stamp occupies the last six digits of the modification time.
const STAMP_MODULUS: u32 = 1_000_000;

pub(super) struct LayoutStamp {
    serialized_layout: Vec<u8>,
}

impl LayoutStamp {
    /// `None` if `manifest` declares neither buckets nor sort keys.
    pub fn from_manifest(manifest: &Manifest) -> Option<Self> {
        let buckets = manifest.buckets.as_ref().map(|buckets| (buckets, manifest.reducer_count));
        let serialized_layout =
            serde_json::to_vec(&(buckets, &manifest.sort_keys)).expect("a manifest is always serializable");
        (buckets.is_some() || !manifest.sort_keys.is_empty()).then_some(Self { serialized_layout })
    }

    /// Returns a checksum in `1..STAMP_MODULUS`. It excludes 0, because a file system with coarse timestamps reports
    /// sub-millisecond digits of 0 for every file.
    fn compute_checksum(&self, reducer_index: u32, metadata: &Metadata) -> u32 {
        let mut checksum = flate2::Crc::new();
        checksum.update(&self.serialized_layout);
        checksum.update(&reducer_index.to_le_bytes());
        checksum.update(&metadata.len().to_le_bytes());
        checksum.sum() % (STAMP_MODULUS - 1) + 1
    }

    pub fn is_valid_for(&self, reducer_index: u32, metadata: &Metadata) -> bool {
        metadata.mtime_nsec() as u32 % STAMP_MODULUS == self.compute_checksum(reducer_index, metadata)
    }

    /// Stamps the file at `path` by moving its modification time back by less than a millisecond.
    pub fn apply_to_file(&self, reducer_index: u32, path: &Path) -> io::Result<()> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let adjustment_nanos = (metadata.mtime_nsec() as u32 + STAMP_MODULUS
            - self.compute_checksum(reducer_index, &metadata))
            % STAMP_MODULUS;
        file.set_modified(metadata.modified()? - Duration::from_nanos(adjustment_nanos.into()))
    }
}
