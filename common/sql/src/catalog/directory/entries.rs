//! Reads the tables and views of a database's directory, and checks at a commit that they are unchanged.

use std::collections::BTreeSet;
use std::path::Path;

use hpipe_core::error::Result;
use hpipe_core::runtime::parallel;
use hpipe_core::{failure, usage};
use hpipe_storage::input::ReadOptions;
use hpipe_storage::store;
use hpipe_storage::table::{Manifest, Transaction, has_contents, recover};

use super::definition::{DatabaseRecord, Definition};
use crate::catalog::{CatalogEntry, ObjectName, Ownership, StoredTable};
use crate::storage_format::apply_avro_schema;

/// A table with one of these names would collide with the catalog's or the commit's own files.
const RESERVED_NAMES: [&str; 4] = ["_database", "_commit", "_commits", "_table"];

/// Validates a table or database name, so that it cannot refer to a path outside its parent directory.
pub fn validate_name(name: &str) -> Result<&str> {
    if name.is_empty() || !name.chars().all(|character| character.is_alphanumeric() || character == '_') {
        return Err(usage!("{name:?} cannot name a table or a database; only letters, digits and _ can"));
    }
    if RESERVED_NAMES.contains(&name) {
        return Err(usage!("{name} cannot name a table or a database, since the warehouse uses that name"));
    }
    Ok(name)
}

pub fn get_database_directory(entry_path: &Path) -> &Path {
    entry_path.parent().unwrap_or(entry_path)
}

/// Lists the names of the definition files and subdirectories in a database's `directory`, including non-tables.
pub fn list_entry_names(directory: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in store::list_entries(directory)? {
        let file_name = entry.name.to_str().unwrap_or_default();
        let name = if entry.is_directory { file_name } else { file_name.strip_suffix(".json").unwrap_or_default() };
        if validate_name(name).is_ok() {
            names.insert(name.into());
        }
    }
    Ok(names)
}

/// Whether a table or a view exists at `entry_path`. Takes no lock, and does not recover interrupted commits.
pub fn is_name_defined(entry_path: &Path) -> Result<bool> {
    match Definition::read(entry_path)? {
        Some(definition) => Ok(!matches!(definition, Definition::Dropped {})),
        None => has_contents(entry_path),
    }
}

pub fn list_table_names(directory: &Path) -> Result<Vec<String>> {
    recover(directory)?;
    let concurrency = if store::is_remote(directory) { store::objects::MAX_CONCURRENT_REQUESTS } else { 1 };
    let names = parallel::map(concurrency, Vec::from_iter(list_entry_names(directory)?), |name| {
        let entry_path = directory.join(&name);
        recover(&entry_path)?;
        Ok(is_name_defined(&entry_path)?.then_some(name))
    })?;
    Ok(names.into_iter().flatten().collect())
}

/// Whether the non-default database at `directory` exists and is not marked as dropped. Takes no lock, and does not
/// recover interrupted commits.
pub fn is_live_database(directory: &Path) -> Result<bool> {
    Ok(store::is_directory(directory)? && !DatabaseRecord::read(directory)?.is_dropped)
}

/// Reads the table or view at `entry_path`. Takes no lock and does not recover interrupted commits, so that a
/// transaction's preconditions can call it.
pub fn read_entry(name: &ObjectName, entry_path: &Path, options: &ReadOptions) -> Result<Option<CatalogEntry>> {
    let mut table = match Definition::read(entry_path)? {
        Some(Definition::Dropped {}) => return Ok(None),
        Some(Definition::View(view)) => return Ok(Some(CatalogEntry::View(view))),
        Some(Definition::Table(located)) => {
            let mut table = StoredTable::new_located(
                name.clone(),
                located.location,
                *located.manifest,
                located.is_external,
                options,
            )?;
            table.id = located.id;
            if located.are_headers_removed {
                (table.retains_header_lines, table.options.skip_lines) = (false, 0);
            }
            table
        }
        None => {
            let manifest = Manifest::read(entry_path)?;
            let id = manifest.as_ref().and_then(|manifest| manifest.managed_id.clone());
            let ownership = match &manifest {
                None if !has_contents(entry_path)? => return Ok(None),
                Some(manifest) if manifest.has_property("EXTERNAL", "true") => Ownership::External,
                _ if id.is_none() => Ownership::Unrecorded,
                _ => Ownership::Managed,
            };
            StoredTable { id, ownership, ..StoredTable::from_path(name.clone(), entry_path.into(), manifest, options) }
        }
    };
    // As in Hive, the schema at `avro.schema.url` is read for each statement. If it is gone, the last one applies.
    if let Some(manifest) = table.manifest.as_mut().filter(|manifest| manifest.serde.avro_schema.is_some())
        && apply_avro_schema(manifest, true)?
    {
        table.options.definition = Some(Box::new(manifest.clone()));
    }
    table.entry_path = Some(entry_path.into());
    Ok(Some(CatalogEntry::Table(Box::new(table))))
}

/// Reads the entry of `table` again. Fails if its identity (path, id and ownership) has changed.
fn reload(table: &StoredTable, entry_path: &Path) -> Result<StoredTable> {
    match read_entry(&table.name, entry_path, &table.options)? {
        Some(CatalogEntry::Table(current))
            if (&current.path, &current.id, current.ownership) == (&table.path, &table.id, table.ownership) =>
        {
            Ok(*current)
        }
        _ => Err(failure!(
            "{}: another statement dropped, renamed or replaced the table, so nothing was published",
            entry_path.display()
        )),
    }
}

/// Makes `transaction` fail unless `table` still has its identity.
pub fn require_identity<'a>(table: &'a StoredTable, transaction: &mut Transaction<'a>) -> Result<()> {
    let Some(entry_path) = &table.entry_path else { return Ok(()) };
    transaction.add_precondition(get_database_directory(entry_path), || reload(table, entry_path).map(drop))
}

/// Makes `transaction` fail unless `table` still has its identity and its definition.
pub fn require_definition<'a>(table: &'a StoredTable, transaction: &mut Transaction<'a>) -> Result<()> {
    let Some(entry_path) = &table.entry_path else { return Ok(()) };
    transaction.add_precondition(get_database_directory(entry_path), || {
        match (&table.manifest, reload(table, entry_path)?.manifest) {
            (Some(expected), Some(current)) if !current.has_same_definition(expected) => Err(failure!(
                "{}: another statement changed the table's definition, so nothing was published",
                table.path.display()
            )),
            _ => Ok(()),
        }
    })
}

/// Fails if a concurrent DROP DATABASE has dropped the database that contains `entry_path`.
pub fn validate_database_not_dropped(entry_path: &Path) -> Result<()> {
    let directory = get_database_directory(entry_path);
    if DatabaseRecord::read(directory)?.is_dropped {
        return Err(failure!("{}: another statement dropped the database", directory.display()));
    }
    Ok(())
}
