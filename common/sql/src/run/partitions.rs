//! Partition specifications, and the statements that add, drop, rename, move and truncate partitions.

use hpipe_planner::logical::apply_hive_typing;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, quote_value};
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::{self, Type, Value};
use hpipe_expr::{Expr, ExprKind, PartitionFilter};
use hpipe_storage::store;
use hpipe_storage::table::names::{DEFAULT_PARTITION, format_partition_directory, normalize_partition_value};
use hpipe_storage::table::{Manifest, Table};

use super::Session;
use crate::catalog::{CatalogEntry, PartitionLocations, StoredTable};
use crate::grammar::{OnConflict, PartitionValue, PartitionValues, TableName};

/// Returns each partition column's value in `values`, in the canonical format of the column's type, or `None` if it has
/// no value. Fails if `values` names an unknown column.
pub fn resolve_static_values(manifest: &Manifest, values: &PartitionValues) -> Result<Vec<Option<String>>> {
    let columns = &manifest.partition_columns;
    let mut names = values.iter().map(|entry| &entry.column);
    if let Some(name) = names.find(|name| !columns.iter().any(|column| column.has_name(name))) {
        return Err(usage!("the table has no partition column {name}")
            .with_suggestions(name, columns.iter().filter_map(|column| column.name.as_deref())));
    }
    let resolve_value = |column: &Column| {
        let Some(PartitionValue { column: name, value: Some(text) }) =
            values.iter().find(|entry| column.has_name(&entry.column))
        else {
            return Ok(None);
        };
        match column.ty {
            Some(ty) if !ty.is_text() && text.as_bytes() != DEFAULT_PARTITION => {
                let canonical_text = value::parse(ty, text.as_bytes()).and_then(Value::into_text).ok_or_else(|| {
                    usage!("partition {name}: {} is not {}", quote_value(text.as_bytes()), ty.format_with_article())
                })?;
                Ok(Some(String::from_utf8_lossy(&canonical_text).into()))
            }
            _ => Ok(Some(text.clone())),
        }
    };
    columns.iter().map(resolve_value).collect()
}

/// The directory of one partition, relative to its table.
pub fn format_partition_path(manifest: &Manifest, values: &PartitionValues) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for (column, value) in manifest.partition_columns.iter().zip(resolve_static_values(manifest, values)?) {
        let name = column.name.as_deref().unwrap_or_default();
        let value = value.ok_or_else(|| usage!("the partition column {name} needs a value"))?;
        path.push(format_partition_directory(name, value.as_bytes())?);
    }
    Ok(path)
}

/// The partitions that match all of `values`. Values are normalized first, so `hour=06` matches 6.
pub fn list_matching_partitions(table: &StoredTable, values: &PartitionValues) -> Result<Vec<PathBuf>> {
    let manifest = table.get_manifest();
    let expected_values = resolve_static_values(manifest, values)?;
    let is_match = |actual_values: &[Option<Vec<u8>>]| {
        manifest.partition_columns.iter().zip(&expected_values).zip(actual_values).all(
            |((column, expected), actual)| {
                let actual = actual
                    .as_deref()
                    .map_or(DEFAULT_PARTITION.into(), |text| normalize_partition_value(column.ty, text));
                expected.as_ref().is_none_or(|expected| *actual == *expected.as_bytes())
            },
        )
    };
    table.list_partition_paths(&is_match)
}

/// The path of the partition with `values`, if it exists.
pub fn find_partition(table: &StoredTable, values: &PartitionValues) -> Result<Option<PathBuf>> {
    let manifest = table.get_manifest();
    let path = format_partition_path(manifest, values)?;
    let exists = match (&table.options.partition_catalog, manifest.partition_locations.get(&path)) {
        _ if path.is_empty() => store::exists(&table.path)?,
        (Some(catalog), _) => !catalog.fetch_partitions(vec![path.clone()])?.is_empty(),
        (None, Some(location)) => location.is_some(),
        (None, None) => manifest.discovers_partitions() && store::exists(&table.path.join(&path))?,
    };
    if exists {
        return Ok(Some(path));
    }
    let has_typed_column = manifest.partition_columns.iter().any(|column| column.ty.is_some_and(|ty| !ty.is_text()));
    if !has_typed_column || !store::exists(&table.path)? {
        return Ok(None);
    }
    Ok(list_matching_partitions(table, values)?.pop())
}

/// Rewrites a DROP PARTITION `condition` as Hive does. A constant compared with a text column is cast to STRING,
/// whereas a query would cast the column. A comparison with the default partition's name becomes a NULL test.
fn convert_constants(condition: &Expr, columns: &[Column]) -> Result<Expr> {
    condition.rewrite(&mut |subexpr| {
        let (Some(operator), [Expr { kind: ExprKind::Column(name), .. }, constant]) =
            (subexpr.call_name(), &subexpr.children[..])
        else {
            return Ok(None);
        };
        let column = subexpr.children[0].clone();
        if matches!(&constant.kind, ExprKind::Literal(Value::Text(text)) if **text == *DEFAULT_PARTITION) {
            let is_null = Expr::call("isnull", vec![column])?;
            return match operator {
                "=" | "<=>" => Ok(Some(is_null)),
                "!=" => Expr::call("not", vec![is_null]).map(Some),
                _ => Err(usage!("the default partition can only be compared with = or !=")),
            };
        }
        let is_text =
            columns.iter().any(|candidate| candidate.has_name(name) && candidate.ty.is_none_or(Type::is_text));
        is_text.then(|| Expr::call(operator, vec![column, constant.clone().cast(Type::String)?])).transpose()
    })
}

impl Session<'_> {
    pub(super) fn truncate_table(&self, name: &TableName, values: &PartitionValues) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        if table.retains_files() {
            return Err(usage!(
                "{} is external, and TRUNCATE needs a managed table or external.table.purge = true",
                name.name
            )
            .with_statement_offset(name.offset));
        }
        let is_partitioned = !table.get_manifest().partition_columns.is_empty();
        let paths = if is_partitioned || !values.is_empty() {
            list_matching_partitions(&table, values)?
        } else {
            vec![PathBuf::new()]
        };
        if self.is_dry_run {
            return Ok(());
        }
        let mode = table.get_overwrite_mode();
        let (mut writes, mut directories) = (Vec::new(), Vec::new());
        for path in paths {
            match table.choose_write_target(Some(&path))? {
                target if target.relocated_partition.is_some() => {
                    writes.push(target.stage_directories(vec![PathBuf::new()], mode)?)
                }
                _ => directories.push(path),
            }
        }
        writes.push(table.choose_write_target(None)?.stage_directories(directories, mode)?);
        self.commit_writes(vec![(catalog, &table, writes)], Default::default())
    }

    /// Returns `None` for the default location of the partition with `path`. A relative `location` is in the table, unless
    /// it is the default location relative to the working directory.
    fn resolve_location(&self, table: &StoredTable, path: &Path, location: &str) -> Result<Option<PathBuf>> {
        let mut resolved = self.parse_path(location)?;
        if !location.contains(":/") && !location.starts_with('/') && !table.is_default_location(path, &resolved)? {
            resolved = table.path.join(location);
        }
        if store::find_identity(&resolved)?.is_some() && !store::is_directory(&resolved)? {
            return Err(usage!("{}: a partition's location must be a directory", resolved.display()));
        }
        (!table.is_default_location(path, &resolved)?).then(|| store::resolve_path(&resolved)).transpose()
    }

    /// Each element of `partitions` is a partition's values and its optional LOCATION.
    pub(super) fn add_partitions(
        &self,
        name: &TableName,
        partitions: Vec<(PartitionValues, Option<String>)>,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        let manifest = table.get_manifest();
        let mut new_partitions = PartitionLocations::new();
        for (values, location) in partitions {
            let path = format_partition_path(manifest, &values)?;
            let location =
                location.map(|location| self.resolve_location(&table, &path, &location)).transpose()?.flatten();
            // Every directory of a located table is a partition already. Hive scripts must still register it with ADD
            // PARTITION, so such a directory is not a conflict.
            let is_only_discovered =
                table.is_located && table.discovers_partitions() && !manifest.partition_locations.contains_key(&path);
            match find_partition(&table, &values)? {
                Some(existing_path) if is_only_discovered => _ = new_partitions.insert(existing_path, location),
                Some(_) if on_conflict == OnConflict::Fail && !self.is_dry_run => {
                    return Err(usage!("the partition {} exists already", path.display()));
                }
                Some(_) => {}
                None => _ = new_partitions.insert(path, location),
            }
        }
        if new_partitions.is_empty() { Ok(()) } else { catalog.put_partitions(&table, &new_partitions) }
    }

    /// Sets the location of the partition with `values`, or of the table if there are none.
    pub(super) fn set_location(&self, name: &TableName, values: &PartitionValues, location: &str) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        if table.is_from_command_line() {
            return Err(usage!("{} is from --table, and cannot be moved", name.name));
        }
        if values.is_empty() {
            return catalog.set_table_location(&table, &self.parse_path(location)?);
        }
        let path = format_partition_path(table.get_manifest(), values)?;
        let path = find_partition(&table, values)?
            .or(self.is_dry_run.then(|| path.clone()))
            .ok_or_else(|| usage!("the partition {} does not exist", path.display()))?;
        let location = self.resolve_location(&table, &path, location)?;
        catalog.put_partitions(&table, &PartitionLocations::from([(path, location)]))
    }

    /// MSCK REPAIR. If `adds_missing`, the table's directories become partitions. If `drops_stale`, those without a directory are dropped.
    pub(super) fn repair_partitions(&self, name: &TableName, adds_missing: bool, drops_stale: bool) -> Result<()> {
        let entry = self.warehouse.get_entry(name, &self.warehouse.current_database)?.entry;
        let is_partitioned =
            |manifest: &Manifest| !manifest.partition_columns.is_empty() && !manifest.get_known_columns().is_empty();
        if !matches!(entry, CatalogEntry::Table(table) if table.manifest.as_ref().is_some_and(is_partitioned)) {
            return Ok(());
        }
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        let partitions = table.list_partitions(&|_| true)?;
        if adds_missing && store::is_directory(&table.path)? {
            let mut definition = table.get_manifest().clone();
            definition.properties.remove("discover.partitions");
            definition.partition_locations = partitions
                .iter()
                .filter(|partition| partition.location.is_some())
                .map(|partition| (partition.path.clone(), partition.location.clone()))
                .collect();
            let directories = Table::open_with_definition(&table.path, Some(&definition))?
                .with_subdirectories(true)
                .list_files(|_| true)?
                .partitions;
            let mut new_partitions: PartitionLocations =
                directories.into_iter().map(|partition| (partition.path, None)).collect();
            for partition in &partitions {
                new_partitions.remove(&partition.path);
            }
            if !new_partitions.is_empty() {
                catalog.put_partitions(&table, &new_partitions)?;
            }
        }
        let mut missing_values = Vec::new();
        for partition in partitions.into_iter().filter(|partition| drops_stale && partition.files.is_empty()) {
            if !store::exists(&partition.location.unwrap_or(table.path.join(partition.path)))? {
                missing_values.push(partition.values);
            }
        }
        if missing_values.is_empty() {
            return Ok(());
        }
        catalog.drop_partitions(&self.warehouse.get_writable_table(name)?.1, &|values| {
            missing_values.iter().any(|missing| missing == values)
        })
    }

    /// Drops the partitions that meet any of `conditions`.
    pub(super) fn drop_partitions(&self, name: &TableName, conditions: Vec<Expr>) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        let manifest = table.get_manifest();
        let condition = Expr::call("or", conditions)?;
        resolve_static_values(
            manifest,
            &condition.column_names().map(|name| PartitionValue { column: name.into(), value: None }).collect(),
        )?;
        let columns = &manifest.partition_columns;
        let (condition, _) = apply_hive_typing(&convert_constants(&condition, columns)?, columns.clone(), false)?;
        let filter = PartitionFilter::from_entire_condition(&condition, columns)?;
        catalog.drop_partitions(&table, &|values| filter.definitely_matches(values))
    }

    pub(super) fn rename_partition(
        &self,
        name: &TableName,
        old: &PartitionValues,
        new: &PartitionValues,
    ) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(name)?;
        let resolve_path = |values| {
            find_partition(&table, values)?.map_or_else(|| format_partition_path(table.get_manifest(), values), Ok)
        };
        catalog.rename_partition(&table, &resolve_path(old)?, &resolve_path(new)?)
    }
}
