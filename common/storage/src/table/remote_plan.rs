//! Converts an `Edit` of a directory in an object store into the publications and deletions of a commit record.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::parallel;

use super::change::find_next_copy_numbers;
use super::commit_log::{Deletion, Record, Version};
use super::edit::{Action, Edit, FileEdit};
use super::names::{
    HADOOP_DIRECTORY_SUFFIX, MANIFEST, PARTITION_MARKER_PREFIX, ReducerFile, SUCCESS, is_commit_metadata, is_hidden,
    parse_checksum_name,
};
use super::uploads::{Contents, MAX_UPLOAD_AGE, Uploads};
use super::{Change, Mode, Staging};
use crate::store::objects::{self, Listing, MAX_CONCURRENT_REQUESTS};
use crate::store::{self, list_entries};

/// Accumulates the steps of one commit record. `table` is the table's URL; the map keys and `changed_directories` are
/// relative to it.
struct Plan<'a> {
    table: &'a Path,
    /// Files to publish that a later commit may delete. `add_generation_to_names` gives the data files among them names
    /// that no earlier commit has deleted.
    new_files: BTreeMap<PathBuf, Contents>,
    /// Files to publish under exactly these paths, overwriting any existing object.
    replacements: BTreeMap<PathBuf, Contents>,
    deletions: Vec<Deletion>,
    /// The directories that receive rows or are removed, for `Record::directories`.
    changed_directories: Vec<PathBuf>,
}

/// Validates `edit` against the directory's current contents, uploads its new files, and returns the record that
/// follows `version`. Nothing is published.
pub(super) fn plan_record(edit: &Edit, version: Version, uploads: &mut Uploads) -> Result<Record> {
    let table = &edit.staging.table;
    let mut plan = Plan {
        table,
        new_files: BTreeMap::new(),
        replacements: BTreeMap::new(),
        deletions: Vec::new(),
        changed_directories: Vec::new(),
    };
    let manifest_change =
        matches!(edit.action, Action::Write { .. }).then(|| edit.compute_manifest_transition()).transpose()?;
    edit.validate()?;
    if let Some(manifest_change) = manifest_change
        && manifest_change.new != manifest_change.old
        && let Some(manifest) = manifest_change.new
    {
        plan.replacements.insert(MANIFEST.into(), Contents::Bytes(manifest.to_json().into()));
    }
    let mut min_upload_age = MAX_UPLOAD_AGE;
    match &edit.action {
        Action::Write { changes, .. } => changes.iter().try_for_each(|change| plan.add_write(&edit.staging, change))?,
        Action::RemovePartitions(list_directories) => plan.remove_directories(list_directories()?)?,
        Action::RenamePartition { old, new } => {
            plan.copy_directory(&table.join(old), new)?;
            plan.remove_directories(vec![old.clone()])?;
        }
        Action::DropTable | Action::MoveTo(_) => {
            plan.remove_directories(vec![PathBuf::new()])?;
            plan.replacements.insert(MANIFEST.into(), Contents::Bytes(Vec::new()));
        }
        Action::MoveFrom(old) => plan.copy_directory(old, Path::new(""))?,
        Action::EditFiles(list_edits) => {
            for FileEdit { name, contents } in list_edits()? {
                plan.replacements.insert(name.into(), Contents::Bytes(contents.unwrap_or_default()));
            }
        }
        Action::ConsumeFiles(files) => {
            plan.deletions
                .extend(files.iter().map(|(path, identity)| Deletion::ConsumedObject(path.clone(), *identity)));
        }
        Action::RemoveUploads => min_upload_age = Duration::ZERO,
    }
    let generation = version.generation + u32::from(!plan.deletions.is_empty());
    let Plan { new_files, replacements: mut files, mut deletions, changed_directories: directories, .. } = plan;
    files.extend(add_generation_to_names(new_files, generation));
    for contents in files.values() {
        if let Contents::Object(object_url) = contents
            && store::is_in_temporary_directory(object_url)
            && matches!(edit.action, Action::Write { .. })
        {
            deletions.push(Deletion::ScratchObject(object_url.clone()));
        }
    }
    // A path such as `_SUCCESS` may be both deleted and published. Deletions run last and would remove the new object,
    // so omit them for published paths.
    deletions.retain(|deletion| !matches!(deletion, Deletion::Object(path) if files.contains_key(path)));
    let publications = uploads.upload(files)?;
    deletions.extend(uploads.list_deletions(min_upload_age)?);
    Ok(Record { generation, directories, publications, deletions, ..Record::default() })
}

impl Plan<'_> {
    fn add_write(&mut self, staging: &Staging, change: &Change) -> Result<()> {
        self.changed_directories.extend(change.directories.iter().cloned());
        let table = self.table;
        self.remove_directories(change.list_equivalent_directories(table)?)?;
        let next_copy_numbers =
            parallel::map(MAX_CONCURRENT_REQUESTS, change.directories.iter().collect(), |directory| {
                let listing = if change.mode.is_append() { list_entries(&table.join(directory))? } else { Vec::new() };
                Ok(find_next_copy_numbers(&listing))
            })?;
        for (directory, next_copy_numbers) in change.directories.iter().zip(next_copy_numbers) {
            // An object store has no empty directories. Write `_SUCCESS` so that the directory exists without data
            // files.
            self.new_files.insert(directory.join(SUCCESS), Contents::Bytes(Vec::new()));
            for (mut path, contents) in list_staged_files(staging, directory)? {
                if let Some(mut file) = path.file_name().and_then(ReducerFile::parse)
                    && let Some(first_copy_number) = next_copy_numbers.get(&file.reducer_index)
                {
                    file.copy_number += first_copy_number;
                    path.set_file_name(file.format_name());
                }
                let files = if change.mode == Mode::Rewrite { &mut self.replacements } else { &mut self.new_files };
                files.insert(path, contents);
            }
        }
        if change.mode.is_overwrite() || change.mode == Mode::Rewrite {
            let Listing { objects, directory_markers } = list_table_objects(table, change.directories.clone())?;
            for (path, _) in objects.into_iter().filter(|(path, _)| path != Path::new(MANIFEST)) {
                let checksummed_file =
                    path.file_name().and_then(parse_checksum_name).map(|name| path.with_file_name(name));
                let is_stale_checksum = checksummed_file.is_some_and(|file| self.replacements.contains_key(&file));
                let is_republished = path.ends_with(SUCCESS) && self.new_files.contains_key(&path);
                if (change.mode.is_overwrite() && !is_republished) || is_stale_checksum {
                    self.deletions.push(Deletion::Object(path));
                }
            }
            if change.mode == Mode::OverwriteAll {
                self.deletions.extend(directory_markers.into_iter().map(Deletion::DirectoryMarker));
            }
        }
        Ok(())
    }

    fn remove_directories(&mut self, directories: Vec<PathBuf>) -> Result<()> {
        let Listing { objects, directory_markers } = list_table_objects(self.table, directories.clone())?;
        let paths = objects.into_iter().map(|(path, _)| path);
        self.deletions.extend(paths.filter(|path| path != Path::new(MANIFEST)).map(Deletion::Object));
        self.deletions.extend(directory_markers.into_iter().map(Deletion::DirectoryMarker));
        for directory in directories.iter().filter(|directory| !directory.is_empty()) {
            let mut hadoop_marker = directory.clone().into_os_string();
            hadoop_marker.push(HADOOP_DIRECTORY_SUFFIX);
            self.deletions.push(Deletion::Object(hadoop_marker.into()));
        }
        self.changed_directories.extend(directories);
        Ok(())
    }

    /// Plans a server-side copy of the objects under the URL `source` to `destination`, which is relative to the table.
    /// Partition markers are skipped, because `add_generation_to_names` creates the ones that are needed.
    fn copy_directory(&mut self, source: &Path, destination: &Path) -> Result<()> {
        self.changed_directories.push(destination.into());
        for (path, object) in list_table_objects(source, vec![PathBuf::new()])?.objects {
            let object_url = source.join(&path);
            // Upload `_table.json` and empty objects, such as `_SUCCESS`, instead of copying them. A new table at
            // `source` reuses their names, so a delayed copy request could publish that table's object.
            let contents = if object.identity.size == 0 || path == Path::new(MANIFEST) {
                Contents::Bytes(store::read(&object_url)?.unwrap_or_default())
            } else if !objects::can_publish(source, object.identity.size) {
                return Err(failure!("{}: S3 cannot move a file of more than 5 GB", object_url.display()));
            } else {
                Contents::Object(object_url)
            };
            if !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(PARTITION_MARKER_PREFIX.as_bytes())
            {
                self.new_files.insert(destination.join(path), contents);
            }
        }
        Ok(())
    }
}

/// Recursively lists `directories` of `table`, excluding commit metadata.
fn list_table_objects(table: &Path, directories: Vec<PathBuf>) -> Result<Listing> {
    objects::list_recursively(table, directories, |name| !is_commit_metadata(name))
}

/// Recursively lists the files staged under `directory`, with paths relative to the table. A symbolic link represents
/// the object at its target URL; see `Staging::stage_file`.
fn list_staged_files(staging: &Staging, directory: &Path) -> Result<Vec<(PathBuf, Contents)>> {
    let mut files = Vec::new();
    for entry in list_entries(&staging.get_staged_root().join(directory))? {
        let relative_path = directory.join(entry.name);
        if entry.is_directory {
            files.extend(list_staged_files(staging, &relative_path)?);
            continue;
        }
        let path = staging.get_staged_root().join(&relative_path);
        let metadata = path.symlink_metadata().context(&staging.name)?;
        let contents = match metadata.len() {
            _ if metadata.is_symlink() => Contents::Object(path.read_link().context(&staging.name)?),
            0 => Contents::Bytes(Vec::new()),
            size => Contents::LocalFile { path, size },
        };
        files.push((relative_path, contents));
    }
    Ok(files)
}

/// Adds `generation` to the names of data files, so that a delayed DELETE request from an earlier commit cannot remove
/// them. It replaces the attempt number in a Hive name (`000000_0` becomes `000000_2`). Any other name gets it as a
/// prefix (`a.csv` becomes `2_a.csv`), except in generation 0 if the name cannot be taken for a prefixed one.
fn add_generation_to_names(files: BTreeMap<PathBuf, Contents>, generation: u32) -> BTreeMap<PathBuf, Contents> {
    let mut renamed_files = BTreeMap::new();
    let mut success_directories = BTreeSet::new();
    let mut data_directories = BTreeSet::new();
    for (mut path, contents) in files {
        let name = path.file_name().unwrap_or_default().to_owned();
        let directory = path.parent().unwrap_or(&path).to_owned();
        if name == SUCCESS {
            success_directories.insert(directory);
        } else if !is_hidden(&name) && !name.as_encoded_bytes().ends_with(HADOOP_DIRECTORY_SUFFIX.as_bytes()) {
            data_directories.extend(directory.ancestors().map(Path::to_owned));
            if let Some(mut file) = ReducerFile::parse(&name) {
                file.attempt_number = generation;
                path.set_file_name(file.format_name());
                // Two files of a renamed table collide here if their names differed only in the attempt number.
                // Increment the copy number until the path is unique.
                while renamed_files.contains_key(&path) {
                    file.copy_number += 1;
                    path.set_file_name(file.format_name());
                }
            } else if generation > 0 || name.as_encoded_bytes().first().is_some_and(u8::is_ascii_digit) {
                path.set_file_name(format!("{generation}_{}", name.display()));
            }
        }
        renamed_files.insert(path, contents);
    }
    // A delayed DELETE request from an earlier commit can remove `_SUCCESS`, and with it a partition that has no data
    // files. Add the marker `_partition_{generation}` so that the partition still exists. In generation 0, no DELETE
    // request has been sent.
    for directory in success_directories.difference(&data_directories) {
        if generation > 0 && !directory.is_empty() {
            renamed_files
                .insert(directory.join(format!("{PARTITION_MARKER_PREFIX}{generation}")), Contents::Bytes(Vec::new()));
        }
    }
    renamed_files
}
