//! Converts between a metastore's tables and manifests.

use std::collections::BTreeMap;
use std::path::Path;

use hpipe_core::error::Result;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::row::Column;
use hpipe_core::value::Type;
use hpipe_storage::format::StorageFormat;
use hpipe_storage::store::format_uri;
use hpipe_storage::table::Manifest;

use super::fields::{column, order, serde, storage, table};
use super::thrift_value::{Struct, Value};
use crate::ddl::{format_hive_type, get_key_name, list_table_properties};
use crate::grammar::{Clustering, FileFormat, unsupported_error};
use crate::hive_classes::{HiveStorage, InputFormat, Serde};
use crate::storage_format::{
    adapt_columns_to_serde, apply_avro_schema, apply_clustering, apply_table_properties, build_file_manifest,
};

/// The parameters that hold statistics, and the prefix of Spark's.
const STATISTICS_PARAMETERS: [&str; 7] = [
    "COLUMN_STATS_ACCURATE",
    "numFiles",
    "numFilesErasureCoded",
    "numRows",
    "rawDataSize",
    "totalSize",
    "spark.sql.statistics.",
];
/// The parameters that only the metastore itself acts on.
const SERVER_PARAMETERS: [&str; 3] = ["transient_lastDdlTime", "discover.partitions", "partition.retention.period"];
/// Spark's data sources that lay out their files as Hive does.
/// The DDL of the constraints, which only hql reads.
const CONSTRAINTS_PARAMETER: &str = "hpipe.constraints";
const COMPATIBLE_SPARK_PROVIDERS: [&str; 4] = ["hive", "parquet", "orc", "avro"];

fn is_statistic(name: &str) -> bool {
    STATISTICS_PARAMETERS.iter().any(|prefix| name == *prefix || (prefix.ends_with('.') && name.starts_with(prefix)))
}

/// Removes the statistics from the map in field `parameters_id`, and returns whether there were any.
pub fn clear_statistics(object: &mut Struct, parameters_id: i16) -> bool {
    let mut parameters = object.get_map(parameters_id);
    let removed_count = parameters.extract_if(.., |name, _| is_statistic(name)).count();
    object.set(parameters_id, parameters);
    removed_count > 0
}

pub fn format_location(path: &Path) -> String {
    format_uri(path).to_string_lossy().trim_end_matches('/').into()
}

fn parse_columns(fields: &[Value], comments: &mut BTreeMap<String, String>) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    for field in fields.iter().map(Value::as_struct) {
        let (name, type_name, comment) =
            (field.get_text(column::NAME), field.get_text(column::TYPE), field.get_text(column::COMMENT));
        let ty: Type =
            type_name.parse().map_err(|_| unsupported_error(format_args!("the type {type_name} of column {name}")))?;
        if !comment.is_empty() {
            comments.insert(name.clone(), comment);
        }
        columns.push(Column::named(
            name,
            Some(if ty == Type::UNBOUNDED_DECIMAL { Type::Decimal(Some((10, 0))) } else { ty }),
        ));
    }
    Ok(columns)
}

/// Returns the definition of `hive_table`, with `descriptor` as its storage: the table's own, or that of a partition.
pub fn to_manifest(hive_table: &Struct, descriptor: &Struct) -> Result<Manifest> {
    let mut properties = hive_table.get_map(table::PARAMETERS);
    properties.retain(|name, _| !is_statistic(name) && !SERVER_PARAMETERS.contains(&name.as_str()));
    let constraints = properties.remove(CONSTRAINTS_PARAMETER).and_then(|json| serde_json::from_str(&json).ok());
    if properties.get("transactional").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Err(unsupported_error("a transactional table"));
    }
    if let Some(handler) = properties.get("storage_handler") {
        return Err(unsupported_error(format_args!("the storage handler {handler}")));
    }
    let (serde_info, columns) = (descriptor.get_struct(storage::SERDE), descriptor.get_list(storage::COLUMNS));
    let serde = Serde::from_class(&serde_info.get_text(serde::CLASS))?;
    if let Some(provider) = properties.get("spark.sql.sources.provider").map(|provider| provider.to_lowercase()) {
        // Spark describes a table that Hive cannot read with a placeholder column and SerDe.
        let is_placeholder = provider != "hive" && !matches!(serde, Serde::Binary(_));
        if is_placeholder || !COMPATIBLE_SPARK_PROVIDERS.contains(&provider.as_str()) {
            return Err(unsupported_error(format_args!(
                "a table of Spark's data source {provider} that Hive cannot read"
            )));
        }
        if provider != "hive"
            && !hive_table.get_list(table::PARTITION_KEYS).is_empty()
            && properties.get("spark.sql.partitionProvider").is_none_or(|source| source != "catalog")
        {
            return Err(unsupported_error("a Spark table whose partitions are not in the metastore")
                .hint("run MSCK REPAIR TABLE in Spark"));
        }
    }
    let mut format = FileFormat::new(1);
    format.set_serde(serde);
    format.input_format = Some(InputFormat::from_name(&descriptor.get_text(storage::INPUT_FORMAT))?);
    format.properties = serde_info.get_map(serde::PARAMETERS);
    let mut manifest = build_file_manifest(&format, StorageFormat::Text)?;
    manifest.annotations.constraints = constraints.unwrap_or_default();
    let comments = &mut manifest.annotations.column_comments;
    manifest.columns = parse_columns(columns, comments)?;
    manifest.partition_columns = parse_columns(hive_table.get_list(table::PARTITION_KEYS), comments)?;
    apply_table_properties(&mut manifest, &properties)?;
    apply_avro_schema(&mut manifest, false)?;
    adapt_columns_to_serde(&mut manifest, &[]);
    // ADD and REPLACE COLUMNS rewrite no file, and the metastore keeps no record of it, so a row may have any number of fields.
    manifest.row_widths = manifest.format.is_text().then_some([1, usize::MAX]);
    let bucket_columns = Vec::from_iter(descriptor.get_list(storage::BUCKET_COLUMNS).iter().map(Value::to_text));
    if let Ok(bucket_count @ 1..) = descriptor.get_int(storage::BUCKET_COUNT).try_into()
        && !bucket_columns.is_empty()
    {
        let to_sort_key =
            |key: &Value| (key.as_struct().get_text(order::COLUMN), key.as_struct().get_int(order::DIRECTION) == 0);
        let sort_keys = descriptor.get_list(storage::SORT_COLUMNS).iter().map(to_sort_key).collect();
        apply_clustering(
            &mut manifest,
            &Clustering { columns: bucket_columns, sort_keys, bucket_count },
            Some(HashScheme::HiveV1),
        )?;
    }
    Ok(manifest)
}

pub fn to_field_schemas(columns: &[Column], comments: &BTreeMap<String, String>) -> Vec<Struct> {
    let to_field = |column: &Column| {
        let name = column.name.clone().unwrap_or_default();
        let mut field = Struct::default().with(column::TYPE, format_hive_type(column.ty));
        if let Some(comment) = comments.get(&name) {
            field.set(column::COMMENT, comment.clone());
        }
        field.with(column::NAME, name)
    };
    columns.iter().map(to_field).collect()
}

/// Applies the difference between `old` and `new` to `parameters`, so that the entries that neither has remain.
fn apply_difference(
    mut parameters: BTreeMap<String, String>,
    old: &BTreeMap<String, String>,
    new: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    parameters.retain(|name, _| !old.contains_key(name) || new.contains_key(name));
    parameters.extend(new.into_iter().filter(|(name, value)| old.get(name) != Some(value)));
    parameters
}

/// Stores in `hive_table` the parts of `manifest` that differ from `old_manifest`, or all parts if that is `None`.
pub fn apply_manifest(hive_table: &mut Struct, old_manifest: Option<&Manifest>, manifest: &Manifest) -> Result<()> {
    if manifest.buckets.as_ref().is_some_and(|buckets| ![HashScheme::Hive, HashScheme::HiveV1].contains(&buckets.hash))
    {
        return Err(unsupported_error("a table in a metastore with buckets that are not Hive's"));
    }
    let mut descriptor = hive_table.get_struct(table::STORAGE).clone();
    let comments = &manifest.annotations.column_comments;
    if old_manifest.is_none_or(|old| {
        (&old.columns, &old.partition_columns, &old.annotations)
            != (&manifest.columns, &manifest.partition_columns, &manifest.annotations)
    }) {
        if old_manifest.is_some()
            && manifest.properties.get("spark.sql.sources.provider").is_some_and(|provider| provider != "hive")
        {
            return Err(unsupported_error("changing the columns of a Spark data source table"));
        }
        descriptor.set(storage::COLUMNS, to_field_schemas(&manifest.columns, comments));
        hive_table.set(table::PARTITION_KEYS, to_field_schemas(&manifest.partition_columns, comments));
    }
    let (old_storage, new_storage) =
        (old_manifest.map(HiveStorage::from_manifest), HiveStorage::from_manifest(manifest));
    let mut serde_info = descriptor.get_struct(storage::SERDE).clone();
    if old_storage
        .as_ref()
        .is_none_or(|old| (old.serde_class, old.input_class) != (new_storage.serde_class, new_storage.input_class))
    {
        serde_info.set(serde::CLASS, new_storage.serde_class);
        descriptor.set(storage::INPUT_FORMAT, new_storage.input_class);
        descriptor.set(storage::OUTPUT_FORMAT, new_storage.output_class);
    }
    let old_properties = old_storage.map_or_default(|old| old.serde_properties);
    serde_info.set(
        serde::PARAMETERS,
        apply_difference(serde_info.get_map(serde::PARAMETERS), &old_properties, new_storage.serde_properties),
    );
    descriptor.set(storage::SERDE, serde_info);
    descriptor.set(storage::PARAMETERS, descriptor.get_map(storage::PARAMETERS));
    let bucket_keys = manifest.buckets.as_ref().map_or(&[][..], |buckets| &buckets.keys);
    let to_order = |key| {
        Struct::default()
            .with(order::COLUMN, get_key_name(manifest, key))
            .with(order::DIRECTION, i32::from(!key.descending))
    };
    descriptor.set(storage::BUCKET_COUNT, if bucket_keys.is_empty() { -1 } else { manifest.reducer_count as i32 });
    descriptor.set(
        storage::BUCKET_COLUMNS,
        Vec::from_iter(bucket_keys.iter().map(|key| get_key_name(manifest, key).to_owned())),
    );
    descriptor.set(storage::SORT_COLUMNS, Vec::from_iter(manifest.sort_keys.iter().map(to_order)));
    hive_table.set(table::STORAGE, descriptor);
    let old_properties = old_manifest.map_or_default(list_table_properties);
    let mut parameters =
        apply_difference(hive_table.get_map(table::PARAMETERS), &old_properties, list_table_properties(manifest));
    parameters.remove(CONSTRAINTS_PARAMETER);
    if !manifest.annotations.constraints.is_empty() {
        parameters
            .insert(CONSTRAINTS_PARAMETER.into(), serde_json::json!(manifest.annotations.constraints).to_string());
    }
    hive_table.set(table::PARAMETERS, parameters);
    Ok(())
}

/// The metastore has the ownership both as the table's type and as a parameter.
pub fn set_ownership(hive_table: &mut Struct, is_external: bool) {
    let mut parameters = hive_table.get_map(table::PARAMETERS);
    parameters.remove("EXTERNAL");
    // Hive 4 stores a managed table as an external one with these two parameters.
    if parameters.remove("TRANSLATED_TO_EXTERNAL").is_some() {
        parameters.remove("external.table.purge");
    }
    if is_external {
        parameters.insert("EXTERNAL".into(), "TRUE".into());
    }
    hive_table.set(table::PARAMETERS, parameters);
    hive_table.set(table::TYPE, if is_external { "EXTERNAL_TABLE" } else { "MANAGED_TABLE" });
}

/// Sets the location in the storage descriptor that is field `descriptor_id` of a table or a partition.
pub fn set_location(object: &mut Struct, descriptor_id: i16, location: &Path) {
    let mut descriptor = object.get_struct(descriptor_id).clone().with(storage::LOCATION, format_location(location));
    // Spark's data sources read this parameter instead.
    let mut parameters = descriptor.get_struct(storage::SERDE).get_map(serde::PARAMETERS);
    if let Some(path) = parameters.get_mut("path") {
        *path = format_location(location);
        descriptor
            .set(storage::SERDE, descriptor.get_struct(storage::SERDE).clone().with(serde::PARAMETERS, parameters));
    }
    object.set(descriptor_id, descriptor);
}
