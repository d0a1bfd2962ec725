//! Resolves a table's name to its catalog. Lookup order: `--table` tables, temporary tables, the persistent catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::input::ReadOptions;
use hpipe_storage::store;
use hpipe_storage::table::{Manifest, recover};

use crate::catalog::{Catalog, CatalogEntry, DEFAULT_DATABASE, Database, ObjectName, StoredTable};
use crate::grammar::TableName;

pub struct Warehouse {
    pub current_database: String,
    /// The tables that `--table` defines, by lowercase name, which may be qualified.
    pub command_line_tables: BTreeMap<String, (PathBuf, ReadOptions)>,
    pub persistent: Box<dyn Catalog>,
    /// The catalog of temporary tables. It also handles writes to `--table` tables.
    pub temporary: Box<dyn Catalog>,
}

/// A table or a view, and the catalog that has it.
pub struct ResolvedEntry<'a> {
    pub catalog: &'a dyn Catalog,
    pub name: ObjectName,
    pub entry: CatalogEntry,
}

impl Warehouse {
    pub fn new(persistent: Box<dyn Catalog>, temporary: Box<dyn Catalog>) -> Self {
        Self { current_database: DEFAULT_DATABASE.into(), command_line_tables: BTreeMap::new(), persistent, temporary }
    }

    pub fn get_database(&self, name: &str) -> Result<Database> {
        if let Some(database) = self.persistent.find_database(name)? {
            return Ok(database);
        }
        let names = self.persistent.list_databases()?;
        Err(usage!("no database is called {name}").with_suggestions(name, names.iter().map(String::as_str)))
    }

    pub fn list_tables(&self, database: &str) -> Result<Vec<String>> {
        self.get_database(database)?;
        let mut names = BTreeSet::from_iter(self.command_line_tables.keys().cloned());
        for catalog in [&self.temporary, &self.persistent] {
            names.extend(catalog.list_tables(database)?);
        }
        Ok(Vec::from_iter(names))
    }

    /// Qualifies the name of a new table or view. Fails if its database does not exist.
    pub fn qualify_new_name(&self, name: &TableName) -> Result<ObjectName> {
        let database = name.database.clone().unwrap_or(self.current_database.clone());
        self.get_database(&database).map_err(|error| error.with_statement_offset(name.offset))?;
        Ok(ObjectName { database, name: name.name.clone() })
    }

    /// `database` is the default for an unqualified `name`.
    pub fn find_entry(&self, name: &TableName, database: &str) -> Result<Option<ResolvedEntry<'_>>> {
        let is_qualified = name.database.is_some();
        let name =
            ObjectName { database: name.database.as_deref().unwrap_or(database).into(), name: name.name.clone() };
        let unqualified_table = self.command_line_tables.get(&name.name).filter(|_| !is_qualified);
        let qualified_table = self.command_line_tables.get(&format!("{}.{}", name.database, name.name));
        if let Some((path, options)) = unqualified_table.or(qualified_table) {
            recover(path)?;
            let manifest = if store::is_directory(path)? { Manifest::read(path)? } else { None };
            let table = Box::new(StoredTable::from_path(name.clone(), path.clone(), manifest, options));
            return Ok(Some(ResolvedEntry { catalog: &*self.temporary, name, entry: CatalogEntry::Table(table) }));
        }
        for catalog in [&*self.temporary, &*self.persistent] {
            if let Some(entry) = catalog.find_entry(&name)? {
                return Ok(Some(ResolvedEntry { catalog, name, entry }));
            }
        }
        Ok(None)
    }

    pub fn get_entry(&self, name: &TableName, database: &str) -> Result<ResolvedEntry<'_>> {
        if let Some(found) =
            self.find_entry(name, database).map_err(|error| error.with_statement_offset(name.offset))?
        {
            return Ok(found);
        }
        let database = name.database.as_deref().unwrap_or(database);
        let names = self.list_tables(database).map_err(|error| error.with_statement_offset(name.offset))?;
        Err(usage!("no table is called {} in database {database}", name.name)
            .with_suggestions(&name.name, names.iter().map(String::as_str))
            .with_statement_offset(name.offset))
    }

    /// Returns the table `name` and its catalog. Fails for a view, or for a table without column definitions.
    pub fn get_writable_table(&self, name: &TableName) -> Result<(&dyn Catalog, StoredTable)> {
        let ResolvedEntry { catalog, entry, .. } = self.get_entry(name, &self.current_database)?;
        let has_columns = |manifest: &Manifest| !manifest.get_known_columns().is_empty();
        let reason = match entry {
            CatalogEntry::View(_) => "is a view",
            CatalogEntry::Table(table) if table.manifest.as_ref().is_some_and(has_columns) => {
                return Ok((catalog, *table));
            }
            CatalogEntry::Table(_) => {
                "has no column definitions; use CREATE EXTERNAL TABLE to define them for a directory"
            }
        };
        Err(usage!("{} {reason}", name.name).with_statement_offset(name.offset))
    }
}
