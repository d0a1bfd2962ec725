//! Partitions that a catalog records, as opposed to those that are discovered as directories of their table.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hpipe_core::error::Result;
use hpipe_expr::Expr;

use super::Manifest;

/// A predicate on the values of a partition, in which `None` is NULL.
pub type PartitionPredicate<'a> = &'a dyn Fn(&[Option<Vec<u8>>]) -> bool;

/// The only source of a table's partitions, if it is not the table's directory.
pub trait PartitionCatalog: Send + Sync {
    /// Returns the paths, such as `day=1/hour=2`, of at least the partitions whose rows can satisfy `condition`.
    fn list_paths(&self, condition: Option<&Expr>) -> Result<Vec<PathBuf>>;

    /// Omits those of `paths` that no longer exist.
    fn fetch_partitions(&self, paths: Vec<PathBuf>) -> Result<BTreeMap<PathBuf, RegisteredPartition>>;
}

#[derive(Clone, PartialEq)]
pub struct RegisteredPartition {
    pub location: PathBuf,
    /// The format of the partition's files, if it differs from the table's.
    pub manifest: Option<Box<Manifest>>,
}
