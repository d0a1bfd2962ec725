//! Registers the partitions that a statement writes, and clears the statistics that the write makes stale.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::store::resolve_path;
use hpipe_storage::table::{PartitionCatalog, Transaction};

use super::convert::{clear_statistics, set_location};
use super::fields::{partition, storage, table};
use super::partitions::{TablePartitions, format_partition_name};
use super::thrift_value::Struct;
use super::unregistered::{list_data_files, remove_markers, roll_back, stage_marker};
use crate::catalog::{Completion, StoredTable, TableWrite, occupied_directory_error, relocated_partition_error};
use crate::grammar::unsupported_error;

fn list_partition_paths(write: &TableWrite) -> Vec<PathBuf> {
    write.relocated_partition.clone().map_or(write.change.directories.clone(), |path| vec![path])
}

/// Fails if the directory of one of `new_paths` holds the files of another partition, as after RENAME PARTITION of an
/// external table.
fn validate_unoccupied(partitions: &TablePartitions, table: &StoredTable, new_paths: &[PathBuf]) -> Result<()> {
    let mut occupied_paths = Vec::new();
    for path in new_paths {
        if !list_data_files(&table.path.join(path))?.is_empty() {
            occupied_paths.push(path);
        }
    }
    if occupied_paths.is_empty() {
        return Ok(());
    }
    let registered = partitions.fetch_partitions(partitions.list_paths(None)?)?;
    let mut owners = BTreeMap::new();
    for (owner, partition) in registered {
        owners.insert(resolve_path(&partition.location)?, owner);
    }
    for path in occupied_paths {
        if let Some(owner) = owners.get(&resolve_path(&table.path.join(path))?) {
            return Err(occupied_directory_error(path, owner));
        }
    }
    Ok(())
}

pub fn stage_writes<'a>(
    partitions: TablePartitions,
    table: &'a StoredTable,
    writes: Vec<TableWrite>,
    transaction: &mut Transaction<'a>,
) -> Result<Completion<'a>> {
    let TablePartitions { client, name, manifest, .. } = &partitions;
    if manifest.properties.contains_key("spark.sql.sources.schema.numBuckets") {
        return Err(unsupported_error("writing to a table with Spark's buckets"));
    }
    let paths = BTreeSet::from_iter(writes.iter().flat_map(list_partition_paths).filter(|path| !path.is_empty()));
    let paths = Vec::from_iter(paths);
    let find_new_appended_paths = |existing: &dyn Fn(&PathBuf) -> bool| {
        let appended_paths = writes.iter().filter(|write| write.change.mode.is_append()).flat_map(list_partition_paths);
        Vec::from_iter(BTreeSet::from_iter(appended_paths.filter(|path| !path.is_empty() && !existing(path))))
    };
    let mut existing = partitions.fetch_structs(&paths)?;
    let is_registered = |path: &std::path::Path| Ok(!partitions.fetch_structs(&[path.into()])?.is_empty());
    let new_appended_paths = find_new_appended_paths(&|path| existing.contains_key(path));
    if !new_appended_paths.is_empty() {
        roll_back(&table.path, &new_appended_paths, is_registered)?;
        existing = partitions.fetch_structs(&paths)?;
    }
    let new_appended_paths = find_new_appended_paths(&|path| existing.contains_key(path));

    // If an appended row is visible from the commit on, or is in a directory with another program's files, the statement cannot be rolled
    // back. Its new partitions are then registered first, so that the commit is its only step that adds rows.
    let mut registers_first = false;
    let mut reformatted_partitions = Vec::new();
    for write in &writes {
        for path in list_partition_paths(write) {
            let Some(hive_partition) = existing.get(&path) else { continue };
            let registered = partitions.convert_struct(hive_partition)?;
            if write.relocated_partition.is_none() && !table.is_default_location(&path, &registered.location)? {
                return Err(relocated_partition_error(&path));
            }
            registers_first |= write.change.mode.is_append();
            match registered.manifest {
                Some(partition_manifest)
                    if write.change.mode.is_append()
                        && partition_manifest.get_read_settings() != manifest.get_read_settings() =>
                {
                    return Err(usage!(
                        "the partition {} has another format than its table, so it can only be overwritten",
                        path.display()
                    ));
                }
                Some(_) => {
                    let mut updated = hive_partition
                        .clone()
                        .with(partition::STORAGE, partitions.hive_table.get_struct(table::STORAGE).clone());
                    set_location(&mut updated, partition::STORAGE, &registered.location);
                    clear_statistics(&mut updated, partition::PARAMETERS);
                    if !write.change.mode.is_append()
                        || hive_partition.get_struct(partition::STORAGE).get_list(storage::COLUMNS).len()
                            < manifest.columns.len()
                    {
                        reformatted_partitions.push(updated);
                    }
                }
                None => {}
            }
        }
    }
    for path in &new_appended_paths {
        registers_first = registers_first || !list_data_files(&table.path.join(path))?.is_empty();
    }
    let new_paths = Vec::from_iter(paths.into_iter().filter(|path| !existing.contains_key(path)));
    validate_unoccupied(&partitions, table, &new_paths)?;
    let new_partitions =
        new_paths.iter().map(|path| partitions.build_struct(path, None)).collect::<Result<Vec<Struct>>>()?;

    // Statistics are cleared before the commit, so that they are never wrong.
    let mut hive_table = partitions.hive_table.clone();
    if clear_statistics(&mut hive_table, table::PARAMETERS) {
        client.alter_table(name, hive_table, false)?;
    }
    existing.retain(|_, hive_partition| clear_statistics(hive_partition, partition::PARAMETERS));
    client.alter_partitions(name, &Vec::from_iter(existing.into_values()))?;

    let mut markers = Vec::new();
    for TableWrite { staging, mut change, .. } in writes {
        for directory in
            change.directories.iter().filter(|path| !registers_first && new_appended_paths.binary_search(path).is_ok())
        {
            markers.push(stage_marker(&staging, directory)?);
        }
        change.omits_manifest = true;
        transaction.write_rows(staging, change)?;
    }
    if registers_first && !new_partitions.is_empty() {
        client.add_partitions(name, new_partitions.clone())?;
    }
    Ok(Box::new(move |is_committed| {
        let TablePartitions { client, name, .. } = &partitions;
        if !is_committed {
            let mut empty_names = Vec::new();
            for path in new_paths.iter().filter(|_| registers_first) {
                if list_data_files(&table.path.join(path))?.is_empty() {
                    empty_names.push(format_partition_name(path));
                }
            }
            return if empty_names.is_empty() { Ok(()) } else { client.drop_partitions(name, empty_names, false) };
        }
        let register = || {
            client.alter_partitions(name, &reformatted_partitions)?;
            if registers_first || new_partitions.is_empty() {
                Ok(())
            } else {
                client.add_partitions(name, new_partitions)
            }
        };
        register().map_err(|error| error.hint("the files are written but not registered; run the statement again"))?;
        remove_markers(&table.path, &markers)
    }))
}
