//! Renames and redefines the tables, views and databases of a warehouse directory.

use std::path::Path;

use hpipe_core::error::Result;
use hpipe_core::{failure, usage};
use hpipe_storage::store;
use hpipe_storage::table::names::{MANIFEST, SUCCESS};
use hpipe_storage::table::{FileEdit, Manifest, Transaction, has_contents};

use super::DirectoryCatalog;
use super::definition::{DatabaseRecord, Definition, LocatedTable};
use super::drop::is_symbolic_link;
use super::entries::{
    get_database_directory, is_name_defined, require_definition, require_identity, validate_database_not_dropped,
};
use crate::catalog::{CatalogEntry, Database, ObjectName, Ownership, StoredTable, TableChange, already_exists_error};

fn validate_new_name(entry_path: &Path, name: &ObjectName) -> Result<()> {
    if is_name_defined(entry_path)? {
        Err(already_exists_error(name))
    } else {
        validate_database_not_dropped(entry_path)
    }
}

pub fn rename_entry(
    catalog: &DirectoryCatalog,
    name: &ObjectName,
    catalog_entry: &CatalogEntry,
    new_name: &ObjectName,
) -> Result<()> {
    let old_entry_path = &catalog.prepare_entry_path(name)?;
    let new_entry_path = &catalog.prepare_entry_path(new_name)?;
    validate_new_name(new_entry_path, new_name)?;
    let old_database_directory = get_database_directory(old_entry_path);
    let new_database_directory = get_database_directory(new_entry_path);
    let mut transaction = Transaction::default();
    if let CatalogEntry::Table(table) = catalog_entry {
        if !table.is_located {
            return rename_directory(catalog, table, new_entry_path, new_name);
        }
        require_identity(table, &mut transaction)?;
    }
    transaction.edit_files(new_database_directory, || {
        validate_new_name(new_entry_path, new_name)?;
        let mut edits = match Definition::read(old_entry_path)? {
            None | Some(Definition::Dropped {}) => return Err(failure!("another statement dropped {}", name.name)),
            Some(definition) => vec![definition.to_edit(new_entry_path)?],
        };
        if old_database_directory == new_database_directory {
            edits.push(Definition::release_name(old_entry_path, false)?);
        }
        Ok(edits)
    })?;
    if old_database_directory != new_database_directory {
        transaction
            .edit_files(old_database_directory, || Ok(vec![Definition::release_name(old_entry_path, false)?]))?;
    }
    catalog.committer.commit(transaction)
}

fn rename_directory(
    catalog: &DirectoryCatalog,
    table: &StoredTable,
    new_entry_path: &Path,
    new_name: &ObjectName,
) -> Result<()> {
    if table.manifest.as_ref().is_some_and(|manifest| {
        manifest
            .partition_locations
            .values()
            .flatten()
            .any(|location| store::resolve_path(&table.path).is_ok_and(|path| location.starts_with(path)))
    }) {
        return Err(usage!(
            "{} cannot be renamed, as the recorded location of a partition is in its directory",
            table.name.name
        ));
    }
    if is_symbolic_link(&table.path)? {
        return Err(usage!("{} is a symbolic link, which ALTER TABLE does not rename", table.path.display()));
    }
    let database_directory = get_database_directory(new_entry_path);
    let has_stale_definition = || {
        validate_new_name(new_entry_path, new_name)?;
        if has_contents(new_entry_path)? {
            return Err(usage!(
                "{} holds the files of a dropped external table; move them first",
                new_entry_path.display()
            ));
        }
        Ok(Definition::read(new_entry_path)?.is_some())
    };
    if has_stale_definition()? {
        // The stale definition shadows no directory, so removing it has no visible effect and is not the
        // statement's commit point.
        let mut cleanup_transaction = Transaction::default();
        cleanup_transaction.edit_files(database_directory, || {
            Ok(if has_stale_definition()? { vec![Definition::build_removal_edit(new_entry_path)] } else { Vec::new() })
        })?;
        cleanup_transaction.commit()?;
    }
    let mut transaction = Transaction::default();
    require_identity(table, &mut transaction)?;
    transaction.add_precondition(database_directory, || {
        if has_stale_definition()? { Err(already_exists_error(new_name)) } else { Ok(()) }
    })?;
    transaction.edit_files(database_directory, || Ok(Vec::new()))?;
    transaction.rename_table(&table.path, new_entry_path)?;
    catalog.committer.commit(transaction)
}

/// Stages `update` of the definition file at `entry_path`. The caller must require the table's identity.
fn stage_definition_update<'a>(
    transaction: &mut Transaction<'a>,
    entry_path: &'a Path,
    update: impl Fn(&mut LocatedTable) -> Result<()> + 'a,
) -> Result<()> {
    transaction.edit_files(get_database_directory(entry_path), move || {
        let Some(Definition::Table(mut located)) = Definition::read(entry_path)? else {
            return Err(failure!("{}: another statement dropped the table", entry_path.display()));
        };
        update(&mut located)?;
        Ok(vec![Definition::Table(located).to_edit(entry_path)?])
    })
}

/// Stages `update` of the table's manifest, wherever that is stored.
pub fn stage_manifest_update<'a>(
    transaction: &mut Transaction<'a>,
    table: &'a StoredTable,
    update: impl Fn(Manifest) -> Result<Manifest> + 'a,
) -> Result<()> {
    match table.entry_path.as_ref().filter(|_| table.is_located) {
        Some(entry_path) => stage_definition_update(transaction, entry_path, move |located| {
            *located.manifest = update(*located.manifest.clone())?;
            Ok(())
        }),
        None => transaction.update_manifest(&table.path, update),
    }
}

pub fn alter_table(catalog: &DirectoryCatalog, table: &StoredTable, change: &TableChange) -> Result<()> {
    let update_manifest = change.update_manifest;
    let mut transaction = Transaction::default();
    require_identity(table, &mut transaction)?;
    match table.entry_path.as_ref().zip(change.new_ownership) {
        Some((entry_path, ownership)) if table.is_located => {
            stage_definition_update(&mut transaction, entry_path, move |located| {
                *located.manifest = update_manifest(*located.manifest.clone())?;
                located.is_external = ownership == Ownership::External;
                Ok(())
            })
        }
        Some((entry_path, ownership)) => {
            stage_ownership_change(&mut transaction, entry_path, update_manifest, ownership)
        }
        None => stage_manifest_update(&mut transaction, table, update_manifest),
    }?;
    catalog.committer.commit(transaction)
}

/// Stages an ownership change for the table in the directory `entry_path`, which has no definition file. One is
/// written if the table becomes external.
fn stage_ownership_change<'t>(
    transaction: &mut Transaction<'t>,
    entry_path: &'t Path,
    update_manifest: &'t dyn Fn(Manifest) -> Result<Manifest>,
    ownership: Ownership,
) -> Result<()> {
    let database_directory = get_database_directory(entry_path);
    transaction.update_manifest(entry_path, move |manifest| {
        let mut manifest = update_manifest(manifest)?;
        if ownership == Ownership::External {
            // The definition file records the partitions from now on.
            manifest.partition_locations.clear();
            manifest.properties.remove("discover.partitions");
        }
        manifest.managed_id = match (ownership, manifest.managed_id) {
            (Ownership::Managed, None) => Some(DatabaseRecord::read(database_directory)?.allocate_table_id(entry_path)),
            (Ownership::Managed, id) => id,
            _ => None,
        };
        Ok(manifest)
    })?;
    transaction.edit_files(database_directory, move || {
        let mut record = DatabaseRecord::read(database_directory)?;
        let new_id = record.allocate_table_id(entry_path);
        let mut edits = vec![record.to_edit()?];
        if ownership == Ownership::External
            && let Some(manifest) = Manifest::read(entry_path)?
        {
            let mut manifest = Box::new(update_manifest(manifest)?);
            let id = Some(manifest.managed_id.take().unwrap_or(new_id));
            let location = store::to_absolute_path(entry_path)?;
            let located = LocatedTable { id, location, is_external: true, are_headers_removed: true, manifest };
            edits.push(Definition::Table(located).to_edit(entry_path)?);
        }
        Ok(edits)
    })
}

pub fn set_table_location(catalog: &DirectoryCatalog, table: &StoredTable, location: &Path) -> Result<()> {
    let entry_path = &catalog.prepare_entry_path(&table.name)?;
    if !table.retains_files() {
        catalog.validate_new_managed_location(location, table.id.as_deref())?;
    }
    let mut manifest = Box::new(Manifest { managed_id: None, ..table.get_manifest().clone() });
    for partition in table.list_partitions(&|values| !values.is_empty())? {
        let location = partition.location.unwrap_or(store::resolve_path(&table.path)?.join(&partition.path));
        manifest.partition_locations.insert(partition.path, Some(location));
    }
    let mut transaction = Transaction::default();
    require_definition(table, &mut transaction)?;

    // The old directory is no longer a table, so that its partitions can be written by themselves.
    if !table.is_located && !manifest.partition_columns.is_empty() {
        transaction.edit_files(&table.path, || Ok(vec![FileEdit { name: MANIFEST.into(), contents: None }]))?;
    }
    if !store::exists(location)? {
        transaction.edit_files(location, || Ok(vec![FileEdit { name: SUCCESS.into(), contents: Some(Vec::new()) }]))?;
    }
    let definition = Definition::Table(LocatedTable {
        id: table.id.clone(),
        location: store::to_absolute_path(location)?,
        is_external: table.ownership != Ownership::Managed,
        are_headers_removed: !table.retains_header_lines,
        manifest,
    });
    transaction.edit_files(get_database_directory(entry_path), move || Ok(vec![definition.to_edit(entry_path)?]))?;
    catalog.committer.commit(transaction)
}

pub fn alter_database(catalog: &DirectoryCatalog, name: &str, change: &dyn Fn(&mut Database)) -> Result<()> {
    let directory = &catalog.get_database_path(name)?;
    let mut transaction = Transaction::default();
    transaction.edit_files(directory, || {
        let mut record = DatabaseRecord::read(directory)?;
        let mut database = record.to_database();
        change(&mut database);
        record.set_database(database, directory)?;
        Ok(vec![record.to_edit()?])
    })?;
    catalog.committer.commit(transaction)
}
