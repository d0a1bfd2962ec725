//! Creates tables, views and databases in a warehouse directory.

use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::store;
use hpipe_storage::table::{Manifest, Mode, Table, Transaction, has_contents};

use super::DirectoryCatalog;
use super::definition::{DatabaseRecord, Definition, LocatedTable};
use super::entries::{get_database_directory, is_live_database, is_name_defined, validate_database_not_dropped};
use crate::catalog::{
    Catalog, Database, NewTable, ObjectName, View, WriteTarget, already_exists_error, database_exists_error,
};
use crate::grammar::{OnConflict, unsupported_error};
use crate::storage_format::{SKIP_HEADER_PROPERTY, count_header_lines};

fn has_rows(directory: &Path) -> Result<bool> {
    let partitions = Table::open(directory)?.list_files(|_| true)?.partitions;
    Ok(partitions.iter().flat_map(|partition| &partition.files).any(|file| file.identity.size > 0))
}

pub fn create_table(catalog: &DirectoryCatalog, name: &ObjectName, table: &NewTable) -> Result<()> {
    let NewTable { ref manifest, is_external, .. } = *table;
    let entry_path = &catalog.prepare_entry_path(name)?;
    let database_directory = get_database_directory(entry_path);
    let explicit_location = match &table.location {
        Some(location) => Some(location.clone()),
        None => DatabaseRecord::read(database_directory)?.location.map(|parent| parent.join(&name.name)),
    };
    // A directory that Hive wrote has no definition of either kind.
    let adopts_directory = explicit_location.is_none()
        && table.write_rows.is_none()
        && has_contents(entry_path)?
        && Manifest::read(entry_path)?.is_none()
        && Definition::read(entry_path)?.is_none();
    let is_located = is_external || explicit_location.is_some() || adopts_directory;
    let location = &explicit_location.unwrap_or(entry_path.clone());
    // The location may be the directory `entry_path` itself, unless that directory is a managed table.
    let is_location_entry_path = is_located && store::resolve_path(location)? == store::resolve_path(entry_path)?;
    let is_name_in_use = || match Definition::read(entry_path)? {
        None if is_location_entry_path => {
            Ok(Manifest::read(entry_path)?.is_some_and(|manifest| manifest.managed_id.is_some()))
        }
        _ => is_name_defined(entry_path),
    };
    if is_name_in_use()? {
        return if table.on_conflict == OnConflict::Ignore { Ok(()) } else { Err(already_exists_error(name)) };
    }

    if is_located && (!is_external || manifest.has_property("external.table.purge", "true")) {
        catalog.validate_new_managed_location(location, None)?;
    }
    // In a database with a LOCATION, these files may belong to a table that was renamed.
    if is_located
        && table.location.is_none()
        && !is_external
        && !adopts_directory
        && (has_contents(location)? || Manifest::read(location)?.is_some())
    {
        return Err(usage!("{} holds the files of another table; give {} a LOCATION", location.display(), name.name));
    }
    let mut transaction = Transaction::default();
    stage_new_table(&mut transaction, table, location, is_located)?;
    if !is_located {
        transaction.update_manifest(location, |manifest| {
            let managed_id = Some(DatabaseRecord::read(database_directory)?.allocate_table_id(entry_path));
            Ok(Manifest { managed_id, ..manifest })
        })?;
    }
    transaction.edit_files(database_directory, || {
        let mut record = DatabaseRecord::read(database_directory)?;
        let id = Some(record.allocate_table_id(entry_path));
        let mut edits = vec![record.to_edit()?];
        if is_located {
            let location = store::to_absolute_path(location)?;
            let manifest = Box::new(manifest.clone());
            let located = LocatedTable { id, location, is_external, are_headers_removed: false, manifest };
            edits.push(Definition::Table(located).to_edit(entry_path)?);
        } else if Definition::read(entry_path)?.is_some() {
            edits.push(Definition::build_removal_edit(entry_path));
        }
        Ok(edits)
    })?;
    transaction.add_precondition(database_directory, || {
        if is_name_in_use()? { Err(already_exists_error(name)) } else { validate_database_not_dropped(entry_path) }
    })?;
    match catalog.committer.commit(transaction) {
        Err(_) if table.on_conflict == OnConflict::Ignore && is_name_in_use()? => Ok(()),
        result => result,
    }
}

/// Adds the creation of the table's directory to `transaction`, with the query's rows for CREATE TABLE AS.
fn stage_new_table(transaction: &mut Transaction, table: &NewTable, location: &Path, is_located: bool) -> Result<()> {
    let mut mode = Mode::Create;
    if !is_located && has_contents(location)? {
        if has_rows(location)? {
            return Err(usage!(
                "{} holds the files of a dropped external table; move them, or use CREATE EXTERNAL TABLE",
                location.display()
            ));
        }
        mode = Mode::OverwriteAll;
    }

    let (staging, mut change) = match table.write_rows {
        Some(_) if is_located && count_header_lines(&table.manifest)? > 0 => {
            return Err(unsupported_error(format_args!("CREATE TABLE AS with a location and {SKIP_HEADER_PROPERTY}")));
        }
        Some(_) if !table.manifest.discovers_partitions() && !table.manifest.partition_columns.is_empty() => {
            return Err(unsupported_error("CREATE TABLE AS with discover.partitions = false"));
        }
        Some(_) if is_located && has_contents(location)? && has_rows(location)? => {
            return Err(usage!("{} has rows, so it cannot be the location of CREATE TABLE AS", location.display()));
        }
        Some(write_rows) => write_rows(location, mode)?,
        None if !is_located || !store::exists(location)? => {
            let target =
                WriteTarget { root: location.into(), manifest: table.manifest.clone(), relocated_partition: None };
            let write = target.stage_directories(vec![PathBuf::new()], mode)?;
            (write.staging, write.change)
        }
        None if store::is_directory(location)? => return Ok(()),
        None => return Err(usage!("{}: a table's location must be a directory", location.display())),
    };
    if let Some(manifest) = change.manifest.as_mut().filter(|_| is_located) {
        manifest.properties.remove("discover.partitions");
    }
    transaction.write_rows(staging, change)
}

pub fn create_view(catalog: &DirectoryCatalog, name: &ObjectName, view: View, on_conflict: OnConflict) -> Result<()> {
    let entry_path = &catalog.prepare_entry_path(name)?;
    let view = Definition::View(view);
    let mut transaction = Transaction::default();
    transaction.edit_files(get_database_directory(entry_path), || {
        validate_database_not_dropped(entry_path)?;
        let is_replaced = matches!(on_conflict, OnConflict::Replace | OnConflict::ReplaceExisting)
            && matches!(Definition::read(entry_path)?, Some(Definition::View(_)));
        if !is_replaced && on_conflict == OnConflict::ReplaceExisting {
            Err(usage!("no view is called {}", name.name))
        } else if is_replaced || !is_name_defined(entry_path)? {
            Ok(vec![view.to_edit(entry_path)?])
        } else if on_conflict == OnConflict::Ignore {
            Ok(Vec::new())
        } else {
            Err(already_exists_error(name))
        }
    })?;
    catalog.committer.commit(transaction)
}

pub fn create_database(
    catalog: &DirectoryCatalog,
    name: &str,
    database: &Database,
    on_conflict: OnConflict,
) -> Result<()> {
    let handle_conflict = || if on_conflict == OnConflict::Ignore { Ok(()) } else { Err(database_exists_error(name)) };
    if catalog.find_database(name)?.is_some() {
        return handle_conflict();
    }
    let directory = &catalog.get_database_path(name)?;
    let mut transaction = Transaction::default();
    transaction.edit_files(directory, || {
        // The commit itself creates the directory, so a concurrent CREATE is detected by its contents.
        if has_contents(directory)? && is_live_database(directory)? {
            return handle_conflict().map(|()| Vec::new());
        }
        let mut record = DatabaseRecord::read(directory)?;
        record.is_dropped = false;
        record.set_database(database.clone(), directory)?;
        Ok(vec![record.to_edit()?])
    })?;
    catalog.committer.commit(transaction)
}
