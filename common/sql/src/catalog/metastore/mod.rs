//! The catalog of a Hive Metastore. The server holds every definition, so no table directory gets a `_table.json`.

mod client;
mod convert;
mod fields;
mod partitions;
mod thrift_value;
mod unregistered;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::{failure, usage};
use hpipe_storage::input::ReadOptions;
use hpipe_storage::store::hadoop_config::get_hadoop_user;
use hpipe_storage::table::{Manifest, Mode, PartitionPredicate, Transaction};

use self::client::Client;
use self::convert::{
    apply_manifest, clear_statistics, format_location, set_location, set_ownership, to_field_schemas, to_manifest,
};
use self::fields::{column, database, partition, serde, storage, table};
use self::partitions::{TablePartitions, format_partition_name};
use self::thrift_value::{Struct, Value};
use super::{
    Catalog, CatalogEntry, Committer, Completion, Database, NewTable, NewView, ObjectName, Ownership,
    PartitionLocations, StoredTable, TableChange, TableWrite, View, already_exists_error, database_exists_error,
};
use crate::grammar::{OnConflict, unsupported_error};
use crate::location::parse_url;
use crate::storage_format::{SKIP_HEADER_PROPERTY, count_header_lines};

const VIEW_TYPE: &str = "VIRTUAL_VIEW";
/// The position of `AlreadyExistsException` among the exceptions of `create_database` and `create_table`.
const ALREADY_EXISTS: i16 = 1;
/// The parameter in which Spark stores the database of a view's unqualified names.
const SPARK_VIEW_DATABASE: &str = "view.catalogAndNamespace.part.1";

pub struct Metastore {
    client: Arc<Client>,
    /// The base read options of every table.
    options: ReadOptions,
    committer: Rc<Committer>,
}

fn build_table(name: &ObjectName) -> Struct {
    Struct::default()
        .with(table::DATABASE, name.database.clone())
        .with(table::NAME, name.name.clone())
        .with(table::OWNER, get_hadoop_user())
}

fn to_view(name: &ObjectName, hive_table: &Struct) -> View {
    let mut properties = hive_table.get_map(table::PARAMETERS);
    let columns = hive_table.get_struct(table::STORAGE).get_list(storage::COLUMNS);
    View {
        text: hive_table.get_text(table::VIEW_EXPANDED_TEXT),
        columns: columns.iter().map(|field| field.as_struct().get_text(column::NAME)).collect(),
        database: properties.remove(SPARK_VIEW_DATABASE).unwrap_or(name.database.clone()),
        properties,
    }
}

fn apply_database(mut hive_database: Struct, Database { comment, location, properties }: Database) -> Struct {
    if let Some(comment) = comment {
        hive_database.set(database::DESCRIPTION, comment);
    }
    if let Some(location) = location {
        hive_database.set(database::LOCATION, format_location(&location));
    }
    hive_database.with(database::PARAMETERS, properties)
}

fn to_database(hive_database: &Struct) -> Result<Database> {
    Ok(Database {
        comment: Some(hive_database.get_text(database::DESCRIPTION)).filter(|comment| !comment.is_empty()),
        location: Some(parse_url(&hive_database.get_text(database::LOCATION))?),
        properties: hive_database.get_map(database::PARAMETERS),
    })
}

impl Metastore {
    pub fn new(urls: &str, options: ReadOptions, committer: Rc<Committer>) -> Result<Self> {
        // Hive on Tez reads subdirectories, and writes them for a UNION ALL.
        let options = ReadOptions { reads_subdirectories: true, ..options };
        Ok(Self { client: Arc::new(Client::new(urls)?), options, committer })
    }

    fn open_partitions(&self, name: &ObjectName, hive_table: Struct) -> Result<TablePartitions> {
        let manifest =
            to_manifest(&hive_table, hive_table.get_struct(table::STORAGE)).map_err(|error| error.context(name))?;
        Ok(TablePartitions {
            client: self.client.clone(),
            name: name.clone(),
            hive_table,
            manifest,
            cache: Default::default(),
        })
    }

    /// Fetches `table` again. Fails if it has been dropped or replaced.
    fn reload(&self, table: &StoredTable) -> Result<TablePartitions> {
        let is_same = |hive_table: &Struct| table.id == Some(hive_table.get_int(table::CREATE_TIME).to_string());
        match self.client.find_table(&table.name)?.filter(is_same) {
            Some(hive_table) => self.open_partitions(&table.name, hive_table),
            None => {
                Err(failure!("another statement dropped, renamed or replaced {}, so nothing was published", table.name))
            }
        }
    }

    fn get_table(&self, name: &ObjectName) -> Result<Struct> {
        self.client.find_table(name)?.ok_or_else(|| failure!("another statement dropped {name}"))
    }

    /// Returns `false` if an object of that name exists.
    fn commit_creation(&self, method: &str, object: Struct) -> Result<bool> {
        let mut is_created = false;
        self.committer.commit_request(|| {
            self.client
                .call_unless(ALREADY_EXISTS, method, vec![object.into()])
                .map(|result| is_created = result.is_some())
        })?;
        Ok(is_created)
    }

    /// Commits the rows of CREATE TABLE AS at `location`. Returns the path of their marker.
    fn write_new_table(&self, name: &ObjectName, table: &NewTable, location: &Path) -> Result<Option<PathBuf>> {
        let Some(write_rows) = table.write_rows else { return Ok(None) };
        if !table.manifest.partition_columns.is_empty() {
            return Err(unsupported_error("CREATE TABLE AS with partitions in a metastore"));
        }
        if count_header_lines(&table.manifest)? > 0 {
            return Err(unsupported_error(format_args!("CREATE TABLE AS in a metastore with {SKIP_HEADER_PROPERTY}")));
        }
        unregistered::roll_back(location, &[PathBuf::new()], |_| Ok(self.client.find_table(name)?.is_some()))?;
        if !unregistered::list_data_files(location)?.is_empty() {
            return Err(usage!(
                "{} holds files already; move them, or give {} another LOCATION",
                location.display(),
                name.name
            ));
        }
        let (staging, mut change) = write_rows(location, Mode::AppendIfEmpty)?;
        let marker = unregistered::stage_marker(&staging, Path::new(""))?;
        change.omits_manifest = true;
        let mut transaction = Transaction::default();
        transaction.write_rows(staging, change)?;
        transaction.commit()?;
        Ok(Some(marker))
    }
}

impl Catalog for Metastore {
    fn list_databases(&self) -> Result<Vec<String>> {
        let mut names = self.client.call("get_all_databases", Vec::new())?.to_texts();
        names.sort();
        Ok(names)
    }

    fn find_database(&self, name: &str) -> Result<Option<Database>> {
        const NO_SUCH_OBJECT: i16 = 1;
        let hive_database = self.client.call_unless(NO_SUCH_OBJECT, "get_database", vec![name.into()])?;
        hive_database.map(|hive_database| to_database(hive_database.as_struct())).transpose()
    }

    fn create_database(&self, name: &str, database: Database, on_conflict: OnConflict) -> Result<()> {
        const USER_PRINCIPAL: i32 = 1;
        let hive_database = Struct::default()
            .with(database::NAME, name)
            .with(database::OWNER_NAME, get_hadoop_user())
            .with(database::OWNER_TYPE, USER_PRINCIPAL);
        let is_created = self.find_database(name)?.is_none()
            && self.commit_creation("create_database", apply_database(hive_database, database))?;
        if is_created || on_conflict == OnConflict::Ignore { Ok(()) } else { Err(database_exists_error(name)) }
    }

    fn alter_database(&self, name: &str, change: &dyn Fn(&mut Database)) -> Result<()> {
        let hive_database = self.client.call("get_database", vec![name.into()])?.as_struct().clone();
        let mut database = to_database(&hive_database)?;
        change(&mut database);
        let arguments = vec![name.into(), apply_database(hive_database, database).into()];
        self.committer.commit_request(|| self.client.call("alter_database", arguments).map(drop))
    }

    fn drop_database(&self, name: &str, cascades: bool) -> Result<()> {
        if let Some(table_name) = self.list_tables(name)?.first().filter(|_| !cascades) {
            return Err(crate::catalog::database_not_empty_error(name, table_name));
        }
        // The server would delete the database's whole directory, with any files of external tables in it.
        for table_name in self.list_tables(name)? {
            let name = ObjectName { database: name.into(), name: table_name };
            self.committer
                .commit_request(|| self.client.call_for_table("drop_table", &name, vec![true.into()]).map(drop))?;
        }
        let location = self.find_database(name)?.and_then(|database| database.location);
        let deletes_directory = location.map_or(Ok(false), |location| {
            hpipe_storage::store::list_entries(&location).map(|entries| entries.is_empty())
        })?;
        let arguments = vec![name.into(), deletes_directory.into(), false.into()];
        self.committer.commit_request(|| self.client.call("drop_database", arguments).map(drop))
    }

    fn list_tables(&self, database: &str) -> Result<Vec<String>> {
        if self.find_database(database)?.is_none() {
            return Ok(Vec::new());
        }
        Ok(self.client.call("get_all_tables", vec![database.into()])?.to_texts())
    }

    fn list_views(&self, database: &str) -> Result<Vec<String>> {
        let mut names =
            self.client.call("get_tables_by_type", vec![database.into(), "*".into(), VIEW_TYPE.into()])?.to_texts();
        names.sort();
        Ok(names)
    }

    fn find_entry(&self, name: &ObjectName) -> Result<Option<CatalogEntry>> {
        let Some(hive_table) = self.client.find_table(name)? else { return Ok(None) };
        let table_type = hive_table.get_text(table::TYPE);
        if table_type == VIEW_TYPE {
            return Ok(Some(CatalogEntry::View(to_view(name, &hive_table))));
        }
        let id = Some(hive_table.get_int(table::CREATE_TIME).to_string());
        let partitions = self.open_partitions(name, hive_table)?;
        let (location, manifest) = (partitions.get_table_location()?, partitions.manifest.clone());
        let options = ReadOptions { partition_catalog: Some(Arc::new(partitions)), ..self.options.clone() };
        let table =
            StoredTable::new_located(name.clone(), location, manifest, table_type == "EXTERNAL_TABLE", &options)?;
        Ok(Some(CatalogEntry::Table(Box::new(StoredTable { id, ..table }))))
    }

    fn create_table(&self, name: &ObjectName, table: NewTable) -> Result<()> {
        let handle_conflict =
            || if table.on_conflict == OnConflict::Ignore { Ok(()) } else { Err(already_exists_error(name)) };
        if self.client.find_table(name)?.is_some() {
            return handle_conflict();
        }
        let mut hive_table = build_table(name);
        apply_manifest(&mut hive_table, None, &table.manifest)?;
        set_ownership(&mut hive_table, table.is_external);
        let mut location = table.location.clone();
        if location.is_none() && table.write_rows.is_some() {
            location =
                self.find_database(&name.database)?.and_then(|database| Some(database.location?.join(&name.name)));
        }
        let mut marker = None;
        if let Some(location) = &location {
            set_location(&mut hive_table, table::STORAGE, location);
            marker = self.write_new_table(name, &table, location)?;
        }
        match (self.commit_creation("create_table", hive_table)?, location.zip(marker)) {
            (true, Some((location, marker))) => unregistered::remove_markers(&location, &[marker]),
            (true, None) => Ok(()),
            (false, Some((location, _))) => {
                Err(failure!("another statement created {name} while its rows were written to {}", location.display()))
            }
            (false, None) => handle_conflict(),
        }
    }

    fn create_view(&self, name: &ObjectName, new_view: NewView, on_conflict: OnConflict) -> Result<()> {
        let NewView { view, expanded_text, typed_columns } = new_view;
        let descriptor = Struct::default()
            .with(storage::COLUMNS, to_field_schemas(&typed_columns, &BTreeMap::new()))
            .with(storage::SERDE, Struct::default().with(serde::PARAMETERS, BTreeMap::new()))
            .with(storage::BUCKET_COUNT, -1);
        let hive_table = build_table(name)
            .with(table::TYPE, VIEW_TYPE)
            .with(table::STORAGE, descriptor)
            .with(table::PARTITION_KEYS, Vec::<Struct>::new())
            .with(table::PARAMETERS, view.properties)
            .with(table::VIEW_ORIGINAL_TEXT, view.text)
            .with(table::VIEW_EXPANDED_TEXT, expanded_text);
        let existing_type = self.client.find_table(name)?.map(|existing| existing.get_text(table::TYPE));
        match (existing_type.as_deref(), on_conflict) {
            (Some(VIEW_TYPE), OnConflict::Replace | OnConflict::ReplaceExisting) => {
                self.committer.commit_request(|| self.client.alter_table(name, hive_table, false))
            }
            (_, OnConflict::ReplaceExisting) => Err(usage!("no view is called {}", name.name)),
            (None, _) if self.commit_creation("create_table", hive_table)? => Ok(()),
            (_, OnConflict::Ignore) => Ok(()),
            _ => Err(already_exists_error(name)),
        }
    }

    /// The server deletes the files of a managed table, or moves them to the trash.
    fn drop_entry(&self, name: &ObjectName, entry: &CatalogEntry) -> Result<()> {
        let deletes_files = matches!(entry, CatalogEntry::Table(table) if !table.retains_files());
        self.committer
            .commit_request(|| self.client.call_for_table("drop_table", name, vec![deletes_files.into()]).map(drop))
    }

    fn rename_entry(&self, name: &ObjectName, _: &CatalogEntry, new_name: &ObjectName) -> Result<()> {
        let hive_table = self
            .get_table(name)?
            .with(table::DATABASE, new_name.database.clone())
            .with(table::NAME, new_name.name.clone());
        self.committer.commit_request(|| self.client.alter_table(name, hive_table, false))
    }

    fn alter_table(&self, table: &StoredTable, change: &TableChange) -> Result<()> {
        let TablePartitions { mut hive_table, manifest, .. } = self.reload(table)?;
        apply_manifest(&mut hive_table, Some(&manifest), &(change.update_manifest)(manifest.clone())?)?;
        if let Some(ownership) = change.new_ownership {
            set_ownership(&mut hive_table, ownership == Ownership::External);
        }
        self.committer.commit_request(|| self.client.alter_table(&table.name, hive_table, change.cascades))
    }

    fn set_table_location(&self, table: &StoredTable, location: &Path) -> Result<()> {
        let mut hive_table = self.reload(table)?.hive_table;
        set_location(&mut hive_table, table::STORAGE, location);
        clear_statistics(&mut hive_table, table::PARAMETERS);
        self.committer.commit_request(|| self.client.alter_table(&table.name, hive_table, false))
    }

    fn put_partitions(&self, table: &StoredTable, locations: &PartitionLocations) -> Result<()> {
        let partitions = self.reload(table)?;
        let mut existing = partitions.fetch_structs(&Vec::from_iter(locations.keys().cloned()))?;
        let mut new_partitions = Vec::new();
        for (path, location) in locations {
            match existing.get_mut(path) {
                Some(hive_partition) => {
                    set_location(
                        hive_partition,
                        partition::STORAGE,
                        location.as_ref().unwrap_or(&table.path.join(path)),
                    );
                    clear_statistics(hive_partition, partition::PARAMETERS);
                }
                None => new_partitions.push(partitions.build_struct(path, location.as_deref())?),
            }
        }
        self.committer.commit_request(|| {
            self.client.alter_partitions(&table.name, &Vec::from_iter(existing.into_values()))?;
            new_partitions
                .chunks(client::PAGE_SIZE)
                .try_for_each(|page| self.client.add_partitions(&table.name, page.into()))
        })
    }

    fn drop_partitions(&self, table: &StoredTable, is_selected: PartitionPredicate) -> Result<()> {
        let names =
            Vec::from_iter(table.list_partition_paths(is_selected)?.iter().map(|path| format_partition_name(path)));
        if names.is_empty() {
            return Ok(());
        }
        self.committer.commit_request(|| self.client.drop_partitions(&table.name, names, !table.retains_files()))
    }

    fn rename_partition(&self, table: &StoredTable, old_path: &Path, new_path: &Path) -> Result<()> {
        let partitions = self.reload(table)?;
        let hive_partition = partitions.fetch_structs(&[old_path.into()])?.remove(old_path);
        let mut hive_partition =
            hive_partition.ok_or_else(|| usage!("the partition {} does not exist", old_path.display()))?;
        let new_values =
            partitions.build_struct(new_path, None)?.0.remove(&partition::VALUES).expect("a partition has values");
        let old_values = hive_partition.0.insert(partition::VALUES, new_values);
        let arguments = Vec::from_iter(old_values.into_iter().chain([Value::from(hive_partition)]));
        self.committer
            .commit_request(|| self.client.call_for_table("rename_partition", &table.name, arguments).map(drop))
    }

    fn stage_writes<'a>(
        &'a self,
        table: &'a StoredTable,
        writes: Vec<TableWrite>,
        transaction: &mut Transaction<'a>,
    ) -> Result<Completion<'a>> {
        let partitions = self.reload(table)?;
        let get_layout = |manifest: &Manifest| (manifest.buckets.clone(), manifest.sort_keys.clone());
        if partitions.manifest.get_read_settings() != table.get_manifest().get_read_settings()
            || get_layout(&partitions.manifest) != get_layout(table.get_manifest())
            || partitions.get_table_location()? != table.path
        {
            return Err(failure!(
                "another statement changed the definition of {}, so nothing was published",
                table.name
            ));
        }
        write::stage_writes(partitions, table, writes, transaction)
    }
}
