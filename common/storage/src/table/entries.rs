//! Lists the entries of one directory of a table.

use std::path::Path;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;

use super::layout_stamp::LayoutStamp;
use super::names::{LZO_INDEX_SUFFIX, ReducerFile, is_hidden};
use super::unsupported_formats::reject_unsupported_entries;
use super::{DataFile, Manifest};
use crate::store::{self, Entry, FileIdentity, list_entries, objects};

pub(super) fn not_a_partition_error(path: &Path) -> hpipe_core::error::Error {
    failure!(
        "{}: this directory is not a partition of the table; \
         name the files to read, start its name with _ to have it skipped, \
         or in hql read it with SET mapred.input.dir.recursive=true",
        path.display()
    )
}

/// Lists the entries of `directory` that belong to the table. hpipe writes no partition whose name starts with `_`, so
/// such a directory is skipped if `is_hpipe_table`.
pub(super) fn list_visible_entries(directory: &Path, is_hpipe_table: bool) -> Result<Vec<Entry>> {
    let listing = list_entries(directory)?;
    reject_unsupported_entries(&listing, directory)?;
    let mut visible_entries = Vec::new();
    for entry in listing {
        let name = entry.name.as_encoded_bytes();
        let is_excluded = (name.starts_with(b"_") && (is_hpipe_table || !entry.is_directory))
            || (!entry.is_directory && name.ends_with(LZO_INDEX_SUFFIX.as_bytes()));
        let is_incomplete_upload = !entry.is_directory && name.ends_with(b"._COPYING_");
        // Hadoop marks a directory in an object store with an empty file, such as `day=1_$folder$`.
        let is_directory_marker = !entry.is_directory
            && name.ends_with(b"$folder$")
            && match entry.object {
                Some(object) => object.identity.size == 0,
                None => store::find_metadata(&directory.join(&entry.name))?.is_some_and(|file| file.len() == 0),
            };
        if !is_hidden(&entry.name) && !is_excluded && !is_incomplete_upload && !is_directory_marker {
            visible_entries.push(entry);
        }
    }
    Ok(visible_entries)
}

/// Lists a partition's files by reducer index and copy number, so `_copy_2` precedes `_copy_10`. Other files follow by
/// name.
pub(super) fn list_data_files(
    directory: &Path,
    manifest: Option<&Manifest>,
    reads_subdirectories: bool,
) -> Result<Vec<DataFile>> {
    let mut visible_entries = list_visible_entries(directory, true)?;
    let stamp = manifest.and_then(LayoutStamp::from_manifest);
    visible_entries.sort_by_cached_key(|entry| {
        ReducerFile::parse(&entry.name).map_or((u32::MAX, 0), |file| (file.reducer_index, file.copy_number))
    });
    let to_data_file = |entry: Entry| {
        let path = directory.join(&entry.name);
        let reducer_index = ReducerFile::parse(&entry.name).map(|file| file.reducer_index);
        if let Some(objects::Object { identity, .. }) = entry.object {
            return Ok(DataFile { path, identity, reducer_index, is_stamped: identity.size == 0 });
        }
        let metadata = path.metadata().context(path.display())?;
        let is_stamped = metadata.len() == 0
            || stamp.as_ref().zip(reducer_index).is_some_and(|(stamp, index)| stamp.is_valid_for(index, &metadata));
        Ok(DataFile { path, identity: FileIdentity::from(&metadata), reducer_index, is_stamped })
    };
    let mut files = Vec::new();
    for entry in visible_entries {
        if !entry.is_directory {
            files.push(to_data_file(entry)?);
        } else if reads_subdirectories {
            files.extend(list_data_files(&directory.join(&entry.name), None, true)?);
        } else {
            return Err(not_a_partition_error(&directory.join(&entry.name)));
        }
    }
    Ok(files)
}
