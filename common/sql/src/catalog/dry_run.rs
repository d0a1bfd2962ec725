//! The catalog of `--dry-run`, which keeps its changes in memory, on top of the definitions of a real catalog.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_expr::Expr;
use hpipe_storage::input::ReadOptions;
use hpipe_storage::table::{Manifest, PartitionCatalog, PartitionPredicate, RegisteredPartition, Transaction};

use super::{
    Catalog, CatalogEntry, Completion, Database, NewTable, NewView, ObjectName, Ownership, PartitionLocations,
    StoredTable, TableChange, TableWrite, already_exists_error, database_exists_error,
};
use crate::grammar::OnConflict;

/// Overlays `base` with the changes of a dry run. In `databases` and `entries`, `None` marks a dropped object.
pub struct DryRunCatalog {
    /// `None` for the temporary tables.
    base: Option<Box<dyn Catalog>>,
    options: ReadOptions,
    databases: RefCell<BTreeMap<String, Option<Database>>>,
    entries: RefCell<BTreeMap<ObjectName, Option<CatalogEntry>>>,
}

struct NoPartitions;

impl PartitionCatalog for NoPartitions {
    fn list_paths(&self, _: Option<&Expr>) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    fn fetch_partitions(&self, _: Vec<PathBuf>) -> Result<BTreeMap<PathBuf, RegisteredPartition>> {
        Ok(BTreeMap::new())
    }
}

impl DryRunCatalog {
    pub fn new(base: Option<Box<dyn Catalog>>, options: ReadOptions) -> Self {
        let options = ReadOptions { partition_catalog: Some(Arc::new(NoPartitions)), ..options };
        Self { base, options, databases: RefCell::default(), entries: RefCell::default() }
    }

    fn set_entry(&self, name: &ObjectName, entry: Option<CatalogEntry>) {
        self.entries.borrow_mut().insert(name.clone(), entry);
    }

    /// Defines a table with no rows.
    fn define_table(&self, name: &ObjectName, manifest: Manifest, is_external: bool) -> Result<()> {
        // The path has a random name and is never created, so a scan of the table finds no files.
        let path = std::env::temp_dir().join(format!("{name}.{:x}", hpipe_storage::store::generate_random_number()));
        let mut table = StoredTable::new_located(name.clone(), path, manifest, is_external, &self.options)?;
        table.retains_header_lines = is_external;
        self.set_entry(name, Some(CatalogEntry::Table(Box::new(table))));
        Ok(())
    }
}

impl Catalog for DryRunCatalog {
    fn list_databases(&self) -> Result<Vec<String>> {
        let mut names = BTreeSet::from_iter(self.base.as_ref().map_or(Ok(Vec::new()), |base| base.list_databases())?);
        for (name, database) in &*self.databases.borrow() {
            _ = if database.is_some() { names.insert(name.clone()) } else { names.remove(name) };
        }
        Ok(Vec::from_iter(names))
    }

    fn find_database(&self, name: &str) -> Result<Option<Database>> {
        match (self.databases.borrow().get(name), &self.base) {
            (None, Some(base)) => base.find_database(name),
            (database, _) => Ok(database.cloned().flatten()),
        }
    }

    fn create_database(&self, name: &str, database: Database, on_conflict: OnConflict) -> Result<()> {
        match self.find_database(name)? {
            Some(_) if on_conflict == OnConflict::Fail => return Err(database_exists_error(name)),
            existing => self.databases.borrow_mut().insert(name.into(), existing.or(Some(database))),
        };
        Ok(())
    }

    fn alter_database(&self, _: &str, _: &dyn Fn(&mut Database)) -> Result<()> {
        Ok(())
    }

    fn drop_database(&self, name: &str, cascades: bool) -> Result<()> {
        for table_name in self.list_tables(name)? {
            if !cascades {
                return Err(crate::catalog::database_not_empty_error(name, &table_name));
            }
            self.set_entry(&ObjectName { database: name.into(), name: table_name }, None);
        }
        self.databases.borrow_mut().insert(name.into(), None);
        Ok(())
    }

    fn list_tables(&self, database: &str) -> Result<Vec<String>> {
        let mut names =
            BTreeSet::from_iter(self.base.as_ref().map_or(Ok(Vec::new()), |base| base.list_tables(database))?);
        for (name, entry) in self.entries.borrow().iter().filter(|(name, _)| name.database == database) {
            _ = if entry.is_some() { names.insert(name.name.clone()) } else { names.remove(&name.name) };
        }
        Ok(Vec::from_iter(names))
    }

    fn find_entry(&self, name: &ObjectName) -> Result<Option<CatalogEntry>> {
        match (self.entries.borrow().get(name), &self.base) {
            (None, Some(base)) => base.find_entry(name),
            (entry, _) => Ok(entry.cloned().flatten()),
        }
    }

    fn create_table(&self, name: &ObjectName, table: NewTable) -> Result<()> {
        match self.find_entry(name)? {
            // A directory without a definition is adopted.
            Some(CatalogEntry::Table(existing)) if existing.manifest.is_none() && table.write_rows.is_none() => {}
            Some(_) if table.on_conflict == OnConflict::Ignore => return Ok(()),
            Some(_) => return Err(already_exists_error(name)),
            None => {}
        }
        self.define_table(name, table.manifest, table.is_external)
    }

    fn create_view(&self, name: &ObjectName, view: NewView, on_conflict: OnConflict) -> Result<()> {
        match (self.find_entry(name)?, on_conflict) {
            (None, OnConflict::ReplaceExisting) => return Err(usage!("no view is called {}", name.name)),
            (None, _) | (Some(CatalogEntry::View(_)), OnConflict::Replace | OnConflict::ReplaceExisting) => {
                self.set_entry(name, Some(CatalogEntry::View(view.view)));
            }
            (_, OnConflict::Ignore) => {}
            _ => return Err(already_exists_error(name)),
        }
        Ok(())
    }

    fn drop_entry(&self, name: &ObjectName, _: &CatalogEntry) -> Result<()> {
        self.set_entry(name, None);
        Ok(())
    }

    fn rename_entry(&self, name: &ObjectName, entry: &CatalogEntry, new_name: &ObjectName) -> Result<()> {
        if self.find_entry(new_name)?.is_some() {
            return Err(already_exists_error(new_name));
        }
        let mut entry = entry.clone();
        if let CatalogEntry::Table(table) = &mut entry {
            table.name = new_name.clone();
        }
        self.set_entry(new_name, Some(entry));
        self.set_entry(name, None);
        Ok(())
    }

    fn alter_table(&self, table: &StoredTable, change: &TableChange) -> Result<()> {
        let is_external = change.new_ownership.unwrap_or(table.ownership) == Ownership::External;
        self.define_table(&table.name, (change.update_manifest)(table.get_manifest().clone())?, is_external)
    }

    // The remaining methods do nothing: locations, partitions and rows do not affect the resolution of later statements.

    fn set_table_location(&self, _: &StoredTable, _: &Path) -> Result<()> {
        Ok(())
    }

    fn put_partitions(&self, _: &StoredTable, _: &PartitionLocations) -> Result<()> {
        Ok(())
    }

    fn drop_partitions(&self, _: &StoredTable, _: PartitionPredicate) -> Result<()> {
        Ok(())
    }

    fn rename_partition(&self, _: &StoredTable, _: &Path, _: &Path) -> Result<()> {
        Ok(())
    }

    fn stage_writes<'a>(
        &'a self,
        _: &'a StoredTable,
        _: Vec<TableWrite>,
        _: &mut Transaction<'a>,
    ) -> Result<Completion<'a>> {
        unreachable!("a dry run stages no files")
    }
}
