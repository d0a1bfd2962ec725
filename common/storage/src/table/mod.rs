//! Table directories: their file names, `_table.json`, listing and commits.

mod change;
mod commit_log;
mod conflict;
mod edit;
mod entries;
mod inherit;
mod journal;
mod layout_stamp;
mod local_commit;
mod lock;
mod manifest;
pub mod names;
mod registered;
mod remote_commit;
mod remote_plan;
mod snapshot;
mod staging;
mod transaction;
mod unsupported_formats;
mod uploads;

pub use change::{Change, Mode, validate_writable};
pub use conflict::ReadSet;
pub use edit::FileEdit;
pub use journal::any_bytes;
pub use lock::{recover, remove_directory_with_marker};
pub use manifest::{Annotations, BucketSpec, Manifest, describe_columns};
pub use registered::{PartitionCatalog, PartitionPredicate, RegisteredPartition};
pub use remote_commit::remove_abandoned_uploads;
pub use snapshot::{DataFile, Partition, Snapshot, Table, has_contents, is_hpipe_data_file, parse_partition_values};
pub use staging::Staging;
pub use transaction::Transaction;
pub use unsupported_formats::reject_unsupported_table_format;
