//! The catalog of a warehouse directory: `t` is `DIR/t`, and `db.t` is `DIR/db.db/t`. A view, or a table that is
//! external or has a location, is the file `t.json` there instead.

mod alter;
mod create;
mod definition;
mod drop;
mod entries;
mod partitions;
mod scratch;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::input::ReadOptions;
use hpipe_storage::store;
use hpipe_storage::table::{Manifest, PartitionPredicate, Transaction, recover};

use self::definition::DatabaseRecord;
use self::entries::{get_database_directory, is_live_database, list_table_names, read_entry, validate_name};
pub use self::scratch::ScratchDirectory;
use super::{
    Catalog, CatalogEntry, Committer, Completion, DEFAULT_DATABASE, Database, NewTable, NewView, ObjectName,
    PartitionLocations, StoredTable, TableChange, TableWrite,
};
use crate::grammar::OnConflict;

pub struct DirectoryCatalog {
    root: Root,
    /// The base read options of every table.
    options: ReadOptions,
    committer: Rc<Committer>,
}

enum Root {
    Warehouse(PathBuf),
    Scratch(Rc<ScratchDirectory>),
}

impl DirectoryCatalog {
    pub fn for_warehouse(root: PathBuf, options: ReadOptions, committer: Rc<Committer>) -> Self {
        Self { root: Root::Warehouse(root), options, committer }
    }

    pub fn for_temporary_tables(scratch: Rc<ScratchDirectory>, options: ReadOptions, committer: Rc<Committer>) -> Self {
        Self { root: Root::Scratch(scratch), options, committer }
    }

    fn get_root(&self) -> Result<&Path> {
        match &self.root {
            Root::Warehouse(root) => Ok(root),
            Root::Scratch(scratch) => scratch.get_path(),
        }
    }

    /// Whether the catalog is known to be empty, so that a lookup need not create the scratch directory.
    fn is_unused(&self) -> bool {
        matches!(&self.root, Root::Scratch(scratch) if !scratch.exists())
    }

    fn get_database_path(&self, name: &str) -> Result<PathBuf> {
        let root = self.get_root()?;
        let is_root = name == DEFAULT_DATABASE && matches!(self.root, Root::Warehouse(_));
        Ok(if is_root { root.into() } else { root.join(format!("{}.db", validate_name(name)?)) })
    }

    /// Returns the database's directory joined with the table's name, after recovering interrupted commits there.
    fn prepare_entry_path(&self, name: &ObjectName) -> Result<PathBuf> {
        let entry_path = self.get_database_path(&name.database)?.join(validate_name(&name.name)?);
        recover(get_database_directory(&entry_path))?;
        recover(&entry_path)?;
        Ok(entry_path)
    }

    /// Like `validate_managed_location`, for a location that the table with `id` does not have yet.
    fn validate_new_managed_location(&self, location: &Path, id: Option<&str>) -> Result<()> {
        let manifest = if store::is_directory(location)? { Manifest::read(location)? } else { None };
        if manifest.and_then(|manifest| manifest.managed_id).is_some_and(|other_id| Some(other_id.as_str()) != id) {
            return Err(usage!("{} belongs to another managed table; use CREATE EXTERNAL TABLE", location.display()));
        }
        self.validate_managed_location(location)
    }

    /// Rejects a location whose deletion would remove a database.
    fn validate_managed_location(&self, location: &Path) -> Result<()> {
        let location = store::resolve_path(location)?;
        let warehouse = match &self.root {
            Root::Warehouse(root) => root,
            Root::Scratch(scratch) => &scratch.warehouse,
        };
        let root = store::resolve_path(warehouse)?;
        let is_database = location.parent() == Some(&root) && location.extension().is_some_and(|suffix| suffix == "db");
        if root.starts_with(&location) || is_database {
            return Err(usage!(
                "{} contains a database, so a managed table cannot have that location",
                location.display()
            ));
        }
        Ok(())
    }
}

impl Catalog for DirectoryCatalog {
    fn list_databases(&self) -> Result<Vec<String>> {
        let mut names = BTreeSet::from([DEFAULT_DATABASE.to_owned()]);
        for entry in store::list_entries(self.get_root()?)? {
            if let Some(name) = entry.name.to_str().and_then(|name| name.strip_suffix(".db"))
                && validate_name(name).is_ok()
                && self.find_database(name)?.is_some()
            {
                names.insert(name.into());
            }
        }
        Ok(Vec::from_iter(names))
    }

    fn find_database(&self, name: &str) -> Result<Option<Database>> {
        let directory = self.get_database_path(name)?;
        recover(&directory)?;
        if name != DEFAULT_DATABASE && !is_live_database(&directory)? {
            return Ok(None);
        }
        let database = DatabaseRecord::read(&directory)?.to_database();
        Ok(Some(Database { location: database.location.or(Some(store::to_absolute_path(&directory)?)), ..database }))
    }

    fn create_database(&self, name: &str, database: Database, on_conflict: OnConflict) -> Result<()> {
        create::create_database(self, name, &database, on_conflict)
    }

    fn alter_database(&self, name: &str, change: &dyn Fn(&mut Database)) -> Result<()> {
        alter::alter_database(self, name, change)
    }

    fn drop_database(&self, name: &str, cascades: bool) -> Result<()> {
        drop::drop_database(self, name, cascades)
    }

    fn list_tables(&self, database: &str) -> Result<Vec<String>> {
        if self.is_unused() { Ok(Vec::new()) } else { list_table_names(&self.get_database_path(database)?) }
    }

    fn find_entry(&self, name: &ObjectName) -> Result<Option<CatalogEntry>> {
        if self.is_unused() { Ok(None) } else { read_entry(name, &self.prepare_entry_path(name)?, &self.options) }
    }

    fn create_table(&self, name: &ObjectName, table: NewTable) -> Result<()> {
        create::create_table(self, name, &table)
    }

    fn create_view(&self, name: &ObjectName, view: NewView, on_conflict: OnConflict) -> Result<()> {
        create::create_view(self, name, view.view, on_conflict)
    }

    fn drop_entry(&self, name: &ObjectName, entry: &CatalogEntry) -> Result<()> {
        drop::drop_entry(self, name, entry)
    }

    fn rename_entry(&self, name: &ObjectName, entry: &CatalogEntry, new_name: &ObjectName) -> Result<()> {
        alter::rename_entry(self, name, entry, new_name)
    }

    fn alter_table(&self, table: &StoredTable, change: &TableChange) -> Result<()> {
        alter::alter_table(self, table, change)
    }

    fn set_table_location(&self, table: &StoredTable, location: &Path) -> Result<()> {
        alter::set_table_location(self, table, location)
    }

    fn put_partitions(&self, table: &StoredTable, partitions: &PartitionLocations) -> Result<()> {
        partitions::put_partitions(self, table, partitions)
    }

    fn drop_partitions(&self, table: &StoredTable, is_selected: PartitionPredicate) -> Result<()> {
        partitions::drop_partitions(self, table, is_selected)
    }

    fn rename_partition(&self, table: &StoredTable, old_path: &Path, new_path: &Path) -> Result<()> {
        partitions::rename_partition(self, table, old_path, new_path)
    }

    fn stage_writes<'a>(
        &'a self,
        table: &'a StoredTable,
        writes: Vec<TableWrite>,
        transaction: &mut Transaction<'a>,
    ) -> Result<Completion<'a>> {
        partitions::stage_writes(table, writes, transaction)?;
        Ok(Box::new(|_| Ok(())))
    }
}
