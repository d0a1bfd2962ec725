//! Files and directories, on the local file system, in HDFS or in an S3-compatible object store.
//!
//! A path that starts with `s3://` names an object, or the directory of all objects with that key prefix. HDFS is used
//! through the same operations, and its directories are the directory markers. Every call blocks.

mod address;
mod files;
pub mod hadoop_config;
#[cfg(feature = "hdfs")]
mod hdfs;
pub mod objects;
mod reader;
mod remote;
#[cfg(any(feature = "hdfs", feature = "remote"))]
mod runtime;
#[cfg(feature = "remote")]
mod s3;
mod scratch;
mod transfer_limits;
mod upload;

pub use address::{has_rename, is_remote, is_same_file_system, parse_location, require_local_path};
pub use files::{
    Entry, FileIdentity, canonicalize_path, exists, find_identity, find_link_metadata, find_metadata, for_each_path,
    is_directory, list_entries, open, read, resolve_path, to_absolute_path,
};
pub use reader::{ByteSource, RemoteFile, SequentialReader};
pub use remote::DirectoryAccess;
pub use scratch::{
    create_shared_directory, create_temporary_directory, generate_random_number, get_identity,
    is_in_temporary_directory, open_with_identity, write_new_file,
};
pub(crate) use transfer_limits::get_resources;
pub use transfer_limits::{configure_transfers, get_local_staging_directory};
pub use upload::{Upload, upload_file};

/// Formats `path` as the absolute URI by which Hadoop names the file.
pub fn format_uri(path: &std::path::Path) -> std::ffi::OsString {
    let scheme = if is_remote(path) { "" } else { "file:" };
    [scheme.as_ref(), to_absolute_path(path).as_deref().unwrap_or(path).as_os_str()].into_iter().collect()
}
