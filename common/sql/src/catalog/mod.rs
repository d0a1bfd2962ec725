//! The interface through which statements read and change definitions, and its implementations.

mod committer;
mod directory;
mod dry_run;
#[cfg(feature = "metastore")]
mod metastore;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Error, Result};
use hpipe_core::usage;
use hpipe_storage::table::{Change, Manifest, Mode, PartitionPredicate, Staging, Transaction};
use serde::{Deserialize, Serialize};

pub use self::committer::Committer;
pub use self::directory::{DirectoryCatalog, ScratchDirectory};
pub use self::dry_run::DryRunCatalog;
#[cfg(feature = "metastore")]
pub use self::metastore::Metastore;
pub use self::table::{Ownership, StoredTable, TableWrite, WriteTarget};
use crate::grammar::OnConflict;

pub const DEFAULT_DATABASE: &str = "default";

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    pub database: String,
    pub name: String,
}

impl fmt::Display for ObjectName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.database, self.name)
    }
}

#[derive(Clone, Default)]
pub struct Database {
    pub comment: Option<String>,
    /// The directory in which a table without a `LOCATION` is created. `None` is the catalog's default.
    pub location: Option<PathBuf>,
    pub properties: BTreeMap<String, String>,
}

#[derive(Clone)]
pub enum CatalogEntry {
    Table(Box<StoredTable>),
    View(View),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// The source text of the view's query.
    pub text: String,
    pub columns: Vec<String>,
    /// The current database at CREATE VIEW, in which the query's unqualified table names are resolved.
    pub database: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub properties: BTreeMap<String, String>,
}

/// A view, with what other engines need in order to read it.
#[cfg_attr(not(feature = "metastore"), expect(dead_code))]
pub struct NewView {
    pub view: View,
    /// The view's text with every table name qualified.
    pub expanded_text: String,
    pub typed_columns: Vec<hpipe_core::row::Column>,
}

pub struct NewTable<'a> {
    pub manifest: Manifest,
    pub is_external: bool,
    pub location: Option<PathBuf>,
    pub on_conflict: OnConflict,
    pub write_rows: Option<RowWriter<'a>>,
}

/// Runs the query of CREATE TABLE AS, and stages its rows for a directory.
pub type RowWriter<'a> = &'a dyn Fn(&Path, Mode) -> Result<(Staging, Change)>;

/// A partition's path, and its location unless that is the default one.
pub type PartitionLocations = BTreeMap<PathBuf, Option<PathBuf>>;

/// Finishes a write after its transaction. The argument is whether the transaction was committed.
pub type Completion<'a> = Box<dyn FnOnce(bool) -> Result<()> + 'a>;

/// Each method that changes a definition is the commit point of its statement, and fails if a concurrent statement has
/// invalidated its arguments.
pub trait Catalog {
    fn list_databases(&self) -> Result<Vec<String>>;

    fn find_database(&self, name: &str) -> Result<Option<Database>>;

    fn create_database(&self, name: &str, database: Database, on_conflict: OnConflict) -> Result<()>;

    fn alter_database(&self, name: &str, change: &dyn Fn(&mut Database)) -> Result<()>;

    fn drop_database(&self, name: &str, cascades: bool) -> Result<()>;

    /// Returns the names of the tables and views.
    fn list_tables(&self, database: &str) -> Result<Vec<String>>;

    fn list_views(&self, database: &str) -> Result<Vec<String>> {
        let mut views = Vec::new();
        for name in self.list_tables(database)? {
            let name = ObjectName { database: database.into(), name };
            if let Some(CatalogEntry::View(_)) = self.find_entry(&name)? {
                views.push(name.name);
            }
        }
        Ok(views)
    }

    fn find_entry(&self, name: &ObjectName) -> Result<Option<CatalogEntry>>;

    fn create_table(&self, name: &ObjectName, table: NewTable) -> Result<()>;

    fn create_view(&self, name: &ObjectName, view: NewView, on_conflict: OnConflict) -> Result<()>;

    fn drop_entry(&self, name: &ObjectName, entry: &CatalogEntry) -> Result<()>;

    fn rename_entry(&self, name: &ObjectName, entry: &CatalogEntry, new_name: &ObjectName) -> Result<()>;

    /// `change` applies to the definition as it is at the commit, so concurrent changes are all retained.
    fn alter_table(&self, table: &StoredTable, change: &TableChange) -> Result<()>;

    /// The existing partitions keep their locations.
    fn set_table_location(&self, table: &StoredTable, location: &Path) -> Result<()>;

    /// Adds `partitions`, or changes the locations of those that exist.
    fn put_partitions(&self, table: &StoredTable, partitions: &PartitionLocations) -> Result<()>;

    /// Deletes the files of the partitions too, unless the table retains its files.
    fn drop_partitions(&self, table: &StoredTable, is_selected: PartitionPredicate) -> Result<()>;

    fn rename_partition(&self, table: &StoredTable, old_path: &Path, new_path: &Path) -> Result<()>;

    /// Adds `writes` to `transaction`, so that their partitions become part of `table`.
    fn stage_writes<'a>(
        &'a self,
        table: &'a StoredTable,
        writes: Vec<TableWrite>,
        transaction: &mut Transaction<'a>,
    ) -> Result<Completion<'a>>;
}

pub struct TableChange<'a> {
    pub update_manifest: &'a dyn Fn(Manifest) -> Result<Manifest>,
    /// Set if the statement assigns the property EXTERNAL.
    pub new_ownership: Option<Ownership>,
    /// Whether a change of columns also applies to the definitions of the partitions.
    #[cfg_attr(not(feature = "metastore"), expect(dead_code))]
    pub cascades: bool,
}

pub fn already_exists_error(name: &ObjectName) -> Error {
    usage!("{} exists already", name.name)
}

pub fn database_exists_error(name: &str) -> Error {
    usage!("the database {name} exists already")
}

fn database_not_empty_error(name: &str, table_name: &str) -> Error {
    usage!("the database {name} still has {table_name}; CASCADE drops its tables too")
}

fn occupied_directory_error(directory: &Path, owner: &Path) -> Error {
    usage!(
        "the directory {} is the location of the partition {}, so nothing was published",
        directory.display(),
        owner.display()
    )
    .hint("add the partition with another LOCATION first")
}

fn relocated_partition_error(path: &Path) -> Error {
    usage!("the partition {} has its own location, so nothing was published", path.display())
        .hint("insert into it with a value for each partition column")
}
