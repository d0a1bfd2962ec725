//! The partitions of a table in a warehouse directory. They are its subdirectories, except as `partition_locations`
//! records otherwise.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::store;
use hpipe_storage::table::{Manifest, Mode, PartitionPredicate, Transaction};

use super::DirectoryCatalog;
use super::alter::stage_manifest_update;
use super::entries::require_definition;
use crate::catalog::{
    PartitionLocations, StoredTable, TableWrite, occupied_directory_error, relocated_partition_error,
};

/// Stages the changes to `partition_locations` after which each of `partitions` is visible at its location.
fn stage_registration<'a>(
    table: &'a StoredTable,
    partitions: &PartitionLocations,
    transaction: &mut Transaction<'a>,
) -> Result<()> {
    let manifest = table.get_manifest();
    let table_path = store::resolve_path(&table.path)?;
    let mut changed_entries = Vec::new();
    for (path, location) in partitions.iter().filter(|(path, _)| !path.is_empty()) {
        let location = location.clone().or((!manifest.discovers_partitions()).then(|| table_path.join(path)));
        if manifest.partition_locations.get(path) != location.is_some().then_some(&location) {
            changed_entries.push((path.clone(), location));
        }
    }
    if changed_entries.is_empty() {
        return Ok(());
    }
    stage_manifest_update(transaction, table, move |mut manifest| {
        for (path, location) in changed_entries.iter().cloned() {
            match location {
                Some(_) => manifest.partition_locations.insert(path, location),
                None => manifest.partition_locations.remove(&path),
            };
        }
        Ok(manifest)
    })
}

fn add_write(table: &StoredTable, write: TableWrite, transaction: &mut Transaction) -> Result<()> {
    let TableWrite { staging, mut change, relocated_partition } = write;
    change.omits_manifest = table.ignores_directory_manifest(relocated_partition.as_deref())?;
    change.is_registered = true;
    // The `_table.json` of a located table describes only its directory.
    if let Some(Manifest { properties, partition_locations, .. }) =
        change.manifest.as_mut().filter(|_| table.is_located)
    {
        properties.remove("discover.partitions");
        partition_locations.clear();
    }
    transaction.write_rows(staging, change)
}

pub fn stage_writes<'a>(
    table: &'a StoredTable,
    writes: Vec<TableWrite>,
    transaction: &mut Transaction<'a>,
) -> Result<()> {
    require_definition(table, transaction)?;
    let table_path = store::resolve_path(&table.path)?;
    let locations = &table.get_manifest().partition_locations;
    let owners = BTreeMap::from_iter(locations.iter().filter_map(|(path, location)| {
        Some((location.as_ref()?.strip_prefix(&table_path).ok().filter(|directory| directory != path)?, path))
    }));
    let mut partitions = PartitionLocations::new();
    for write in writes {
        for path in write.change.directories.iter().filter(|_| write.relocated_partition.is_none()) {
            if table.find_partition_location(path)?.is_some() {
                return Err(relocated_partition_error(path));
            }
            if let Some(owner) = owners.get(path.as_path()) {
                return Err(occupied_directory_error(path, owner));
            }
            partitions.insert(path.clone(), None);
        }
        add_write(table, write, transaction)?;
    }
    stage_registration(table, &partitions, transaction)
}

pub fn put_partitions(catalog: &DirectoryCatalog, table: &StoredTable, partitions: &PartitionLocations) -> Result<()> {
    let mut new_directories: Vec<PathBuf> = Vec::new();
    for (path, location) in partitions {
        if location.is_none() && !store::exists(&table.path.join(path))? {
            new_directories.push(path.clone());
        }
    }
    let mut transaction = Transaction::default();
    require_definition(table, &mut transaction)?;
    if !new_directories.is_empty() {
        let write = table.choose_write_target(None)?.stage_directories(new_directories, Mode::Append)?;
        add_write(table, write, &mut transaction)?;
    }
    stage_registration(table, partitions, &mut transaction)?;
    catalog.committer.commit(transaction)
}

/// Files at a partition's own location are never deleted.
pub fn drop_partitions(catalog: &DirectoryCatalog, table: &StoredTable, is_selected: PartitionPredicate) -> Result<()> {
    let manifest = table.get_manifest();
    let has_entries = !manifest.partition_locations.is_empty();
    let partitions =
        if table.retains_files() || has_entries { table.list_partitions(is_selected)? } else { Vec::new() };
    let mut transaction = Transaction::default();
    require_definition(table, &mut transaction)?;
    if !table.retains_files() {
        transaction.remove_partitions(&table.path, table.options.definition.as_deref(), is_selected)?;
    }
    let mut changed_entries = Vec::new();
    for partition in partitions {
        let is_directory_kept = table.retains_files() || partition.location.is_some();
        if is_directory_kept && manifest.discovers_partitions() && store::exists(&table.path.join(&partition.path))? {
            changed_entries.push((partition.path, true));
        } else if manifest.partition_locations.contains_key(&partition.path) {
            changed_entries.push((partition.path, false));
        }
    }
    if !changed_entries.is_empty() {
        if !table.is_located && !table.retains_files() {
            // One commit cannot both remove directories of a table and change its `_table.json`.
            catalog.committer.commit(std::mem::take(&mut transaction))?;
            require_definition(table, &mut transaction)?;
        }
        stage_manifest_update(&mut transaction, table, move |mut manifest| {
            for (path, is_hidden) in changed_entries.iter().cloned() {
                match is_hidden {
                    true => manifest.partition_locations.insert(path, None),
                    false => manifest.partition_locations.remove(&path),
                };
            }
            Ok(manifest)
        })?;
    }
    catalog.committer.commit(transaction)
}

/// Moves the partition's directory, unless the catalog records the location of the old or the new partition.
pub fn rename_partition(
    catalog: &DirectoryCatalog,
    table: &StoredTable,
    old_path: &Path,
    new_path: &Path,
) -> Result<()> {
    let locations = &table.get_manifest().partition_locations;
    let mut transaction = Transaction::default();
    require_definition(table, &mut transaction)?;
    if !table.retains_files() && !locations.contains_key(old_path) && !locations.contains_key(new_path) {
        transaction.rename_partition(&table.path, old_path.into(), new_path.into())?;
        return catalog.committer.commit(transaction);
    }
    let paths = table.list_partition_paths(&|_| true)?;
    match [old_path, new_path].map(|path| paths.iter().any(|existing| existing == path)) {
        [false, _] => return Err(usage!("the partition {} does not exist", old_path.display())),
        [_, true] => return Err(usage!("the partition {} exists already", new_path.display())),
        _ => {}
    }
    let location = table.find_partition_location(old_path)?.unwrap_or(store::resolve_path(&table.path)?.join(old_path));
    stage_manifest_update(&mut transaction, table, move |mut manifest| {
        manifest.partition_locations.extend([(old_path.into(), None), (new_path.into(), Some(location.clone()))]);
        Ok(manifest)
    })?;
    catalog.committer.commit(transaction)
}
