//! DROP TABLE, DROP VIEW and DROP DATABASE. Files are deleted only for a table that is recorded as managed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_storage::store;
use hpipe_storage::table::{FileEdit, Transaction, remove_directory_with_marker};

use super::DirectoryCatalog;
use super::definition::{DatabaseRecord, Definition};
use super::entries::{get_database_directory, is_name_defined, list_entry_names, require_definition};
use crate::catalog::{Catalog, CatalogEntry, ObjectName, Ownership, StoredTable};

/// The edit that removes a dropped table's or view's name from its database's directory.
enum NameRemoval {
    /// No edit: the table has no definition file, so deleting its directory removes the name.
    None,
    Definition {
        entry_path: PathBuf,
        is_directory_dropped: bool,
    },
    /// The table is a symbolic link. The link is removed, and its target is not.
    Link(PathBuf),
}

impl NameRemoval {
    fn to_edit(&self) -> Result<Option<FileEdit>> {
        Ok(match self {
            Self::None => None,
            Self::Definition { entry_path, is_directory_dropped } => {
                Some(Definition::release_name(entry_path, *is_directory_dropped)?)
            }
            Self::Link(entry_path) => Some(FileEdit {
                name: entry_path.file_name().unwrap_or_default().display().to_string(),
                contents: None,
            }),
        })
    }
}

pub(super) fn is_symbolic_link(path: &Path) -> Result<bool> {
    Ok(!store::is_remote(path) && store::find_link_metadata(path)?.is_some_and(|metadata| metadata.is_symlink()))
}

pub fn drop_entry(catalog: &DirectoryCatalog, name: &ObjectName, catalog_entry: &CatalogEntry) -> Result<()> {
    let entry_path = &catalog.prepare_entry_path(name)?;
    let mut transaction = Transaction::default();
    let removal = stage_drop(catalog, &mut transaction, catalog_entry, entry_path)?;
    if !matches!(removal, NameRemoval::None) {
        transaction.edit_files(get_database_directory(entry_path), move || Ok(Vec::from_iter(removal.to_edit()?)))?;
    }
    catalog.committer.commit(transaction)
}

fn stage_drop<'a>(
    catalog: &DirectoryCatalog,
    transaction: &mut Transaction<'a>,
    catalog_entry: &'a CatalogEntry,
    entry_path: &Path,
) -> Result<NameRemoval> {
    let remove_definition =
        |is_directory_dropped| NameRemoval::Definition { entry_path: entry_path.into(), is_directory_dropped };
    let table: &StoredTable = match catalog_entry {
        CatalogEntry::Table(table) => table,
        CatalogEntry::View(_) => {
            let view_entry_path = entry_path.to_owned();
            transaction.add_precondition(get_database_directory(entry_path), move || {
                match Definition::read(&view_entry_path)? {
                    Some(Definition::View(_)) => Ok(()),
                    _ => Err(failure!("{}: another statement dropped the view", view_entry_path.display())),
                }
            })?;
            return Ok(remove_definition(false));
        }
    };
    require_definition(table, transaction)?;
    if is_symbolic_link(&table.path)? {
        return Ok(if table.is_located { remove_definition(false) } else { NameRemoval::Link(entry_path.into()) });
    }
    if table.retains_files() || !store::exists(&table.path)? {
        return Ok(remove_definition(false));
    }
    let name = entry_path.file_name().unwrap_or_default().display();
    match table.ownership {
        Ownership::Unrecorded if table.manifest.is_none() => {
            return Err(failure!("{}: hpipe did not write this directory, so it is not deleted", table.path.display()));
        }
        Ownership::Unrecorded => {
            let error = failure!("{name} is not recorded as managed or external, so it is not dropped");
            return Err(error.hint(format_args!(
                "first run ALTER TABLE {name} SET TBLPROPERTIES ('EXTERNAL'='FALSE') to have its files deleted, \
                     or 'TRUE' to keep them"
            )));
        }
        Ownership::Managed | Ownership::External => catalog.validate_managed_location(&table.path)?,
    }
    transaction.drop_table(&table.path)?;
    Ok(match table.is_located {
        true => remove_definition(store::resolve_path(&table.path)? == store::resolve_path(entry_path)?),
        false => NameRemoval::None,
    })
}

pub fn drop_database(catalog: &DirectoryCatalog, name: &str, cascades: bool) -> Result<()> {
    let directory = &catalog.get_database_path(name)?;
    let entry_names = list_entry_names(directory)?;
    let mut catalog_entries = Vec::new();
    let mut table_locations = BTreeSet::new();
    for table_name in &entry_names {
        if let Some(catalog_entry) =
            catalog.find_entry(&ObjectName { database: name.into(), name: table_name.clone() })?
        {
            if let CatalogEntry::Table(table) = &catalog_entry
                && table.is_located
            {
                table_locations.insert((store::resolve_path(&table.path)?, table.retains_files()));
            }
            catalog_entries.push((table_name, catalog_entry));
        }
    }
    let mut removals = Vec::new();
    let mut transaction = Transaction::default();
    for (table_name, catalog_entry) in &catalog_entries {
        if !cascades {
            return Err(crate::catalog::database_not_empty_error(name, table_name));
        }
        let entry_path = directory.join(table_name);
        let resolved_entry_path = store::resolve_path(&entry_path)?;
        let nested_location = table_locations.iter().find(|(location, _)| location.starts_with(&resolved_entry_path));
        removals.push(match (catalog_entry, nested_location) {
            // This directory is not a table itself. It contains the location of another table, which is dropped
            // under that table's name.
            (CatalogEntry::Table(table), Some((location, retains_files)))
                if table.ownership == Ownership::Unrecorded =>
            {
                NameRemoval::Definition {
                    is_directory_dropped: !retains_files && *location == resolved_entry_path,
                    entry_path,
                }
            }
            _ => stage_drop(catalog, &mut transaction, catalog_entry, &entry_path)?,
        });
    }
    transaction.edit_files(directory, || {
        for table_name in list_entry_names(directory)? {
            let is_dropped = catalog_entries.iter().any(|(dropped_name, _)| **dropped_name == table_name);
            if !is_dropped && is_name_defined(&directory.join(&table_name))? {
                return Err(failure!("another statement created {name}.{table_name}, so nothing was dropped"));
            }
        }
        let mut record = DatabaseRecord::read(directory)?;
        record.is_dropped = true;
        let mut edits = vec![record.to_edit()?];
        for removal in &removals {
            edits.extend(removal.to_edit()?);
        }
        Ok(edits)
    })?;
    catalog.committer.commit(transaction)?;
    if !store::is_remote(directory) {
        // The database is dropped whether or not its directory can be removed.
        drop(remove_directory_with_marker(directory, || Ok(DatabaseRecord::read(directory)?.is_dropped)));
    }
    Ok(())
}
