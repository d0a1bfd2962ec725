//! The resources that transfers to and from an object store may use.

use std::path::Path;
use std::sync::OnceLock;

use hpipe_core::runtime::resources::{MB, Resources};

static RESOURCES: OnceLock<Resources> = OnceLock::new();

/// Sets the thread count, memory limit and spill directory for transfers. Only the first call has an effect.
pub fn configure_transfers(resources: &Resources) {
    RESOURCES.get_or_init(|| resources.clone());
}

pub(crate) fn get_resources() -> &'static Resources {
    RESOURCES.get_or_init(|| Resources::new(None, None, None))
}

/// The local directory in which files are written before they are uploaded.
pub fn get_local_staging_directory() -> &'static Path {
    &get_resources().spill_directory
}

/// The memory limit for upload buffers, in bytes. Operators have released their memory before uploads start.
pub(super) fn get_upload_memory_limit() -> usize {
    (get_resources().memory_budget_bytes / 4).min(256 * MB)
}
