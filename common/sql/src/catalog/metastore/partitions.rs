//! Lists and fetches the partitions of a table in a metastore.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::runtime::lock;
use hpipe_core::value::{self, Type};
use hpipe_expr::{Expr, ExprKind};
use hpipe_storage::table::names::{DEFAULT_PARTITION, format_partition_directory};
use hpipe_storage::table::{Manifest, PartitionCatalog, RegisteredPartition, parse_partition_values};

use super::client::{Client, PAGE_SIZE};
use super::convert::{set_location, to_manifest};
use super::fields::{partition, storage, table};
use super::thrift_value::{Struct, Value};
use crate::catalog::ObjectName;
use crate::location::parse_url;

pub struct TablePartitions {
    pub client: Arc<Client>,
    pub name: ObjectName,
    pub hive_table: Struct,
    pub manifest: Manifest,
    /// A statement lists a table once to estimate its size, and again to read it.
    pub cache: Mutex<BTreeMap<PathBuf, RegisteredPartition>>,
}

pub fn format_partition_name(path: &Path) -> String {
    path.to_string_lossy().into()
}

impl TablePartitions {
    pub fn get_table_location(&self) -> Result<PathBuf> {
        parse_url(&self.hive_table.get_struct(table::STORAGE).get_text(storage::LOCATION))
    }

    /// Fetches those of `paths` that exist.
    pub fn fetch_structs(&self, paths: &[PathBuf]) -> Result<BTreeMap<PathBuf, Struct>> {
        let mut partitions = BTreeMap::new();
        self.for_each_struct(paths, |path, hive_partition| {
            partitions.insert(path, hive_partition.clone());
            Ok(())
        })?;
        Ok(partitions)
    }

    fn for_each_struct(&self, paths: &[PathBuf], mut visit: impl FnMut(PathBuf, &Struct) -> Result<()>) -> Result<()> {
        for page in paths.chunks(PAGE_SIZE).filter(|_| !self.manifest.partition_columns.is_empty()) {
            let names = Vec::from_iter(page.iter().map(|path| format_partition_name(path)));
            let partitions = self.client.call_for_table("get_partitions_by_names", &self.name, vec![names.into()])?;
            for hive_partition in partitions.as_list().iter().map(Value::as_struct) {
                let mut path = PathBuf::new();
                for (column, value) in
                    self.manifest.partition_columns.iter().zip(hive_partition.get_list(partition::VALUES))
                {
                    path.push(format_partition_directory(
                        column.name.as_deref().unwrap_or_default(),
                        value.to_text().as_bytes(),
                    )?);
                }
                visit(path, hive_partition)?;
            }
        }
        Ok(())
    }

    /// Builds a partition in the table's format. A `location` of `None` is the default one.
    pub fn build_struct(&self, path: &Path, location: Option<&Path>) -> Result<Struct> {
        let to_text = |value: Option<Vec<u8>>| {
            String::from_utf8(value.unwrap_or(DEFAULT_PARTITION.into()))
                .map_err(|_| failure!("{}: a partition value in a metastore must be UTF-8", path.display()))
        };
        let values = parse_partition_values(path).into_iter().map(to_text).collect::<Result<Vec<_>>>()?;
        let mut hive_partition = Struct::default()
            .with(partition::VALUES, values)
            .with(partition::DATABASE, self.name.database.clone())
            .with(partition::TABLE, self.name.name.clone())
            .with(partition::STORAGE, self.hive_table.get_struct(table::STORAGE).clone())
            .with(partition::PARAMETERS, BTreeMap::new());
        set_location(
            &mut hive_partition,
            partition::STORAGE,
            location.unwrap_or(&self.get_table_location()?.join(path)),
        );
        Ok(hive_partition)
    }

    pub fn convert_struct(&self, hive_partition: &Struct) -> Result<RegisteredPartition> {
        let descriptor = hive_partition.get_struct(partition::STORAGE);
        let table_descriptor = self.hive_table.get_struct(table::STORAGE);
        let has_table_format = [storage::INPUT_FORMAT, storage::SERDE, storage::COLUMNS]
            .iter()
            .all(|id| descriptor.0.get(id) == table_descriptor.0.get(id));
        let mut manifest = None;
        if !has_table_format {
            let own_manifest = to_manifest(&self.hive_table, descriptor)?.with_columns(self.manifest.columns.clone());
            let is_different = own_manifest.get_read_settings() != self.manifest.get_read_settings()
                || descriptor.get_list(storage::COLUMNS).len() != self.manifest.columns.len();
            manifest = is_different.then(|| Box::new(own_manifest));
        }
        Ok(RegisteredPartition { location: parse_url(&descriptor.get_text(storage::LOCATION))?, manifest })
    }

    /// Returns the value that `conjunct` requires of the string partition column `name`. Only values that no server
    /// interprets as a pattern are returned.
    fn find_required_value(conjunct: &Expr, name: &str) -> Option<String> {
        let ("=", [left, right]) = (conjunct.call_name()?, &conjunct.children[..]) else { return None };
        let (column, text) = match (&left.kind, &right.kind) {
            (ExprKind::Column(column), ExprKind::Literal(value::Value::Text(text)))
            | (ExprKind::Literal(value::Value::Text(text)), ExprKind::Column(column)) => (column, text),
            _ => return None,
        };
        let has_no_pattern_characters = text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
        (has_no_pattern_characters && column.eq_ignore_ascii_case(name)).then(|| String::from_utf8_lossy(text).into())
    }
}

impl PartitionCatalog for TablePartitions {
    /// The server applies equalities on strings. It would compare ranges in its database's collation, and numbers as text.
    fn list_paths(&self, condition: Option<&Expr>) -> Result<Vec<PathBuf>> {
        const NO_LIMIT: Value = Value::Short(-1);
        let conjuncts = condition.map_or_default(|condition| condition.clone().into_operands("and"));
        let required_values = Vec::from_iter(self.manifest.partition_columns.iter().map(|column| {
            let name = column.name.as_deref().filter(|_| column.ty == Some(Type::String));
            conjuncts.iter().find_map(|conjunct| Self::find_required_value(conjunct, name?)).unwrap_or_default()
        }));
        let names = if required_values.iter().all(String::is_empty) {
            self.client.call_for_table("get_partition_names", &self.name, vec![NO_LIMIT])
        } else {
            self.client.call_for_table("get_partition_names_ps", &self.name, vec![required_values.into(), NO_LIMIT])
        };
        let mut paths = Vec::from_iter(names?.to_texts().into_iter().map(PathBuf::from));
        paths.sort();
        Ok(paths)
    }

    fn fetch_partitions(&self, paths: Vec<PathBuf>) -> Result<BTreeMap<PathBuf, RegisteredPartition>> {
        let mut cache = lock(&self.cache);
        let uncached_paths = Vec::from_iter(paths.iter().filter(|path| !cache.contains_key(*path)).cloned());
        self.for_each_struct(&uncached_paths, |path, hive_partition| {
            let partition = self
                .convert_struct(hive_partition)
                .map_err(|error| error.context(format_args!("the partition {}", path.display())))?;
            cache.insert(path, partition);
            Ok(())
        })?;
        Ok(paths.into_iter().filter_map(|path| cache.get(&path).cloned().map(|partition| (path, partition))).collect())
    }
}
