//! Detects unsupported table formats, in which a transaction log or marker files define the set of data files. Listing
//! such a directory would return deleted and uncommitted rows, and a write to it would be invisible or would corrupt
//! the table.

use std::ffi::OsStr;
use std::path::Path;

use hpipe_core::error::Result;
use hpipe_core::failure;

use super::names::{JOURNAL, parse_partition_directory};
use crate::store::{Entry, is_directory, is_remote, list_entries};

/// Fails if `canonical_path` is a table in an unsupported format, or a partition or data directory of one.
/// `display_path` is used in messages.
pub fn reject_unsupported_table_format(display_path: &Path, canonical_path: &Path) -> Result<()> {
    for ancestor in canonical_path.ancestors() {
        // An ancestor that this user cannot list is not a table that a write could corrupt.
        if ancestor == canonical_path || is_listable(ancestor) {
            reject_unsupported_entries(
                &list_if_directory(ancestor)?,
                if ancestor == canonical_path { display_path } else { ancestor },
            )?;
        }
        let is_table_subdirectory =
            |name: &OsStr| name == "data" || parse_partition_directory(name).is_some() || is_acid_directory(name);
        if !ancestor.file_name().is_some_and(is_table_subdirectory) {
            break;
        }
    }
    Ok(())
}

fn is_listable(directory: &Path) -> bool {
    is_remote(directory) || rustix::fs::access(directory, rustix::fs::Access::READ_OK) != Err(rustix::io::Errno::ACCESS)
}

fn list_if_directory(path: &Path) -> Result<Vec<Entry>> {
    if is_remote(path) || is_directory(path)? { list_entries(path) } else { Ok(Vec::new()) }
}

pub(super) fn reject_unsupported_entries(listing: &[Entry], directory: &Path) -> Result<()> {
    for entry in listing {
        if entry.name == JOURNAL && entry.object.is_some() {
            return Err(failure!(
                "{}: an earlier release of hpipe has an unfinished commit here; run its `htable --recover`",
                directory.display()
            ));
        }
        if let Some(table_format) = detect_table_format(entry, directory)? {
            return Err(failure!(
                "{}: this is {table_format}, whose data files are defined by a log or by marker files; \
                 hpipe can neither read nor write it",
                directory.display()
            ));
        }
    }
    Ok(())
}

fn detect_table_format(entry: &Entry, directory: &Path) -> Result<Option<&'static str>> {
    let has_child = |is_marker: fn(&str) -> bool| -> Result<bool> {
        let children = list_if_directory(&directory.join(&entry.name))?;
        Ok(children.iter().any(|child| child.name.to_str().is_some_and(is_marker)))
    };
    Ok(Some(match entry.name.to_str().unwrap_or_default() {
        "_delta_log" => "a Delta Lake table",
        ".hoodie" | ".hoodie_partition_metadata" => "a Hudi table",
        "_spark_metadata" => "the output of Spark's structured streaming",
        "metadata" if has_child(|name| name.contains(".metadata.json"))? => "an Iceberg table",
        "snapshot"
            if has_child(|name| name.starts_with("snapshot-"))? && is_directory(&directory.join("manifest"))? =>
        {
            "a Paimon table"
        }
        "_versions" if has_child(|name| name.ends_with(".manifest"))? => "a Lance table",
        "_symlink_format_manifest" => "a table with a symlink manifest",
        "_orc_acid_version" | "_metadata_acid" => "a transactional Hive table",
        _ if entry.is_directory && is_acid_directory(&entry.name) => "a transactional Hive table",
        name if name.starts_with("_started_") || name.starts_with("_committed_") => "a Databricks directory commit",
        name if name.starts_with("ducklake-") && name.ends_with(".parquet") => "a DuckLake table",
        _ => return Ok(None),
    }))
}

/// Matches the directory names of Hive ACID tables, such as `base_0000005` and `delta_0000001_0000001_0000`.
fn is_acid_directory(name: &OsStr) -> bool {
    const WRITE_ID_DIGITS: usize = 7;
    let name = name.to_string_lossy();
    let write_id = ["base_", "delta_", "delete_delta_"].iter().find_map(|prefix| name.strip_prefix(prefix));
    write_id
        .and_then(|write_id| write_id.split('_').next())
        .is_some_and(|write_id| write_id.len() == WRITE_ID_DIGITS && write_id.bytes().all(|byte| byte.is_ascii_digit()))
}
