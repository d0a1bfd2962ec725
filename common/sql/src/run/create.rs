//! CREATE TABLE, CREATE VIEW and CREATE DATABASE.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_execution::shuffle::{PartitionSpec, ShuffleSpec};
use hpipe_storage::table::{Manifest, Mode};

use super::Session;
use crate::catalog::{CatalogEntry, Database, NewTable, NewView, View};
use crate::ddl::quote_identifier;
use crate::grammar::{CreateTableCommand, CreateViewCommand, FileFormat, OnConflict};
use crate::storage_format::{
    adapt_columns_to_serde, apply_avro_schema, apply_clustering, apply_table_properties, build_file_manifest,
    validate_serde,
};

/// The prefixes of the properties that describe one table, and so are not copied by CREATE TABLE LIKE.
const UNCOPIED_PROPERTIES: [&str; 5] =
    ["EXTERNAL", "external.table.purge", "TRANSLATED_TO_EXTERNAL", "comment", "spark.sql."];

pub fn validate_column_names(manifest: &Manifest) -> Result<()> {
    let mut seen_names = BTreeSet::new();
    let mut names =
        manifest.columns.iter().chain(&manifest.partition_columns).filter_map(|column| column.name.as_deref());
    if let Some(name) = names.find(|name| !seen_names.insert(name.to_lowercase())) {
        return Err(usage!("two columns are called {name}"));
    }
    for column in &manifest.partition_columns {
        let name = column.name.as_deref().unwrap_or_default();
        if column.ty.is_some_and(Type::is_nested) || name.starts_with(['_', '.']) {
            return Err(usage!(
                "{name} cannot be a partition column, as it is nested or its directories would be hidden"
            ));
        }
    }
    Ok(())
}

impl Session<'_> {
    fn build_table_manifest(&self, table: &CreateTableCommand) -> Result<Manifest> {
        let default_storage = self.settings.get_default_storage_format(table.is_external);
        let mut manifest = build_file_manifest(table.format.as_ref().unwrap_or(&FileFormat::new(1)), default_storage)?;
        manifest.columns.clone_from(&table.columns);
        manifest.partition_columns.clone_from(&table.partition_columns);
        let database = &self.warehouse.current_database;
        let like_entry = table.like_table.as_ref().map(|like| self.warehouse.get_entry(like, database)).transpose()?;
        manifest.annotations.clone_from(&table.annotations);
        if let Some(CatalogEntry::Table(like_table)) = like_entry.map(|found| found.entry)
            && let Some(like_manifest) = like_table.manifest.filter(Manifest::has_column_names)
        {
            let Manifest { columns, partition_columns, buckets, sort_keys, reducer_count, .. } = like_manifest.clone();
            let format_manifest = if table.format.is_some() { manifest } else { like_manifest };
            manifest = Manifest {
                columns,
                partition_columns,
                buckets,
                sort_keys,
                reducer_count,
                row_widths: None,
                partition_locations: BTreeMap::new(),
                ..format_manifest
            };
            manifest.managed_id = None;
            manifest.properties.retain(|name, _| !UNCOPIED_PROPERTIES.iter().any(|prefix| name.starts_with(prefix)));
        } else if table.query.is_some() || table.like_table.is_some() {
            let mut resolver = self.create_resolver();
            let relation = match (&table.query, &table.like_table) {
                (Some(query), _) => resolver.resolve(query)?,
                (_, like) => resolver.resolve_table_name(like.as_ref().unwrap_or(&table.name), None)?,
            };
            for (name, expr) in &relation.outputs {
                let ty = Some(resolver.columns.infer_stored_type(expr)?);
                match manifest.partition_columns.iter_mut().find(|column| column.ty.is_none() && column.has_name(name))
                {
                    Some(partition_column) => partition_column.ty = ty,
                    None => manifest.columns.push(Column::named(name, ty)),
                }
            }
        }
        apply_table_properties(&mut manifest, &table.properties)?;
        apply_avro_schema(&mut manifest, false)?;
        if manifest.columns.is_empty() {
            return Err(usage!("CREATE TABLE needs a column list, LIKE, AS or an Avro schema"));
        }
        if let Some(name) =
            manifest.partition_columns.iter().find(|column| column.ty.is_none()).and_then(|column| column.name.as_ref())
        {
            return Err(usage!("the partition column {name} needs a type, or a column of that name in the query"));
        }
        adapt_columns_to_serde(&mut manifest, &[]);
        validate_serde(&manifest)?;
        if let Some(clustering) = &table.clustering {
            apply_clustering(&mut manifest, clustering, self.settings.hash_scheme)?;
        }
        validate_column_names(&manifest)?;
        Ok(manifest)
    }

    pub(super) fn create_table(&self, table: &CreateTableCommand) -> Result<()> {
        let name = self.warehouse.qualify_new_name(&table.name)?;
        let catalog = if table.is_temporary { &self.warehouse.temporary } else { &self.warehouse.persistent };
        // The query of a table that exists is not resolved.
        if table.on_conflict == OnConflict::Ignore
            && table.columns.is_empty()
            && catalog
                .find_entry(&name)?
                .is_some_and(|entry| !matches!(entry, CatalogEntry::Table(table) if table.manifest.is_none()))
        {
            return Ok(());
        }
        let manifest =
            &self.build_table_manifest(table).map_err(|error| error.with_statement_offset(table.name.offset))?;
        if let Some(query) = table.query.as_ref().filter(|_| self.is_dry_run) {
            self.validate_statement(self.plan_query(query)?)?;
        }
        let write_rows = table.query.as_ref().map(|query| {
            move |location: &Path, mode: Mode| {
                let columns = [&manifest.columns[..], &manifest.partition_columns].concat();
                let names = match manifest.partition_columns.is_empty() {
                    true => Vec::new(),
                    false => self.create_resolver().resolve(query)?.outputs.into_iter().map(|(name, _)| name).collect(),
                };
                let to_spec = |column: &Column| PartitionSpec::Dynamic {
                    column: format!("`{}`", column.name.as_deref().unwrap_or_default()),
                    ty: column.ty.map(Type::to_physical),
                    name: None,
                };
                let spec = ShuffleSpec {
                    mode,
                    partition_by: manifest.partition_columns.iter().map(to_spec).collect(),
                    ..ShuffleSpec::default()
                };
                let rows = self.resolve_insert_query(&columns, &names, query)?;
                let mut statement = self.plan_write(rows, spec, location.into(), manifest.clone())?;
                statement.ignores_stored_manifest = true;
                self.stage_rows(statement)
            }
        });
        let new_table = NewTable {
            manifest: manifest.clone(),
            is_external: table.is_external || manifest.has_property("EXTERNAL", "true"),
            location: table.location.as_deref().map(|location| self.parse_path(location)).transpose()?,
            on_conflict: table.on_conflict,
            write_rows: write_rows.as_ref().map(|write_rows| write_rows as _),
        };
        catalog.create_table(&name, new_table).map_err(|error| match error.kind() {
            hpipe_core::error::Kind::Usage => error.with_statement_offset(table.name.offset),
            _ => error,
        })
    }

    pub(super) fn create_view(&self, command: CreateViewCommand) -> Result<()> {
        let CreateViewCommand { name, mut columns, text, text_offset, query, properties, on_conflict } = command;
        let qualified_name = self.warehouse.qualify_new_name(&name)?;
        let mut resolver = self.create_resolver();
        let outputs = resolver.resolve(&query)?.outputs;
        if columns.is_empty() {
            columns.extend(outputs.iter().map(|(name, _)| name.clone()));
        } else if columns.len() != outputs.len() {
            return Err(usage!("the view names {} columns, and its query has {}", columns.len(), outputs.len()));
        }
        let mut typed_columns = Vec::new();
        for (name, (_, expr)) in columns.iter().zip(&outputs) {
            typed_columns.push(Column::named(name, resolver.columns.infer_type(expr)?));
        }
        let database = self.warehouse.current_database.clone();
        let mut expanded_text = text.clone();
        for offset in resolver.unqualified_table_offsets.iter().rev() {
            expanded_text.insert_str(offset - text_offset, &format!("`{database}`."));
        }
        let output_names = Vec::from_iter(outputs.into_iter().map(|(name, _)| name));
        let expanded_text = rename_outputs(expanded_text, &output_names, &columns);
        let view = NewView { view: View { text, columns, database, properties }, expanded_text, typed_columns };
        self.warehouse
            .persistent
            .create_view(&qualified_name, view, on_conflict)
            .map_err(|error| error.with_statement_offset(name.offset))
    }

    pub(super) fn create_database(
        &self,
        name: &str,
        (comment, location): (Option<String>, Option<String>),
        properties: BTreeMap<String, String>,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let location = location.map(|location| self.parse_path(&location)).transpose()?;
        self.warehouse.persistent.create_database(name, Database { comment, location, properties }, on_conflict)
    }
}

/// Returns a query whose outputs are called `new_names`, because other engines match a view's columns by name.
fn rename_outputs(query_text: String, output_names: &[String], new_names: &[String]) -> String {
    if output_names == new_names {
        return query_text;
    }
    // Each engine generates other names for expressions. Hive before version 4 has no column list in WITH.
    let is_ambiguous = BTreeSet::from_iter(output_names).len() < output_names.len();
    if is_ambiguous || output_names.iter().any(|name| name.starts_with("_c")) {
        let column_list = Vec::from_iter(new_names.iter().map(|name| quote_identifier(name))).join(", ");
        return format!("WITH view_query ({column_list}) AS (\n{query_text}\n) SELECT * FROM view_query");
    }
    let format_item =
        |(old, new): (&String, &String)| format!("{} AS {}", quote_identifier(old), quote_identifier(new));
    let items = Vec::from_iter(output_names.iter().zip(new_names).map(format_item)).join(", ");
    format!("SELECT {items} FROM (\n{query_text}\n) view_query")
}
