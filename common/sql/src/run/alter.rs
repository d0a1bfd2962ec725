//! ALTER TABLE for a table's name, definition, location and ownership. No row is rewritten.

use crate::grammar::ColumnPosition;
use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_storage::table::Manifest;

use super::Session;
use super::create::validate_column_names;
use crate::catalog::{CatalogEntry, Ownership, TableChange};
use crate::grammar::{AlterAction, ColumnList, DefinitionChange, TableName, unsupported_error};
use crate::properties::affects_results;
use crate::storage_format::{
    SKIP_HEADER_PROPERTY, adapt_columns_to_serde, apply_avro_schema, apply_clustering, apply_serde_properties,
    apply_table_properties, change_file_format, count_header_lines, validate_serde,
};

impl Session<'_> {
    pub(super) fn alter_table(&self, name: &TableName, action: AlterAction) -> Result<()> {
        match action {
            AlterAction::Rename(new_name) => self.rename_entry(name, &new_name),
            AlterAction::AddPartitions(partitions, on_conflict) => self.add_partitions(name, partitions, on_conflict),
            AlterAction::DropPartitions(conditions) => self.drop_partitions(name, conditions),
            AlterAction::RenamePartition([old, new]) => self.rename_partition(name, &old, &new),
            AlterAction::SetLocation(values, location) => self.set_location(name, &values, &location),
            AlterAction::RepairPartitions { adds_missing, drops_stale } => {
                self.repair_partitions(name, adds_missing, drops_stale)
            }
            AlterAction::ChangeDefinition { change, cascades } => self.change_definition(name, &change, cascades),
        }
    }

    fn rename_entry(&self, name: &TableName, new_name: &TableName) -> Result<()> {
        let found = self.warehouse.get_entry(name, &self.warehouse.current_database)?;
        if matches!(&found.entry, CatalogEntry::Table(table) if table.is_from_command_line()) {
            return Err(usage!("{} is from --table, and cannot be renamed", name.name));
        }
        let qualified_name = self.warehouse.qualify_new_name(new_name)?;
        if found.catalog.find_entry(&qualified_name)?.is_some() {
            return Err(crate::catalog::already_exists_error(&qualified_name).with_statement_offset(new_name.offset));
        }
        found.catalog.rename_entry(&found.name, &found.entry, &qualified_name)
    }

    fn change_definition(&self, name: &TableName, change: &DefinitionChange, cascades: bool) -> Result<()> {
        let (catalog, table) = &self.warehouse.get_writable_table(name)?;
        let manifest = table.get_manifest();
        let new_manifest = self.apply_definition_change(manifest.clone(), change)?;
        let has_rows = || -> Result<bool> {
            let partitions = table.list_partitions(&|_| true)?;
            Ok(partitions.iter().flat_map(|partition| &partition.files).any(|file| file.identity.size > 0))
        };
        if count_header_lines(&new_manifest)? != count_header_lines(manifest)?
            && !table.retains_header_lines
            && has_rows()?
        {
            return Err(usage!(
                "{SKIP_HEADER_PROPERTY} cannot change while {} has rows, as LOAD DATA applies it",
                name.name
            )
            .hint("truncate the table, set the property, and load the files again"));
        }
        // In a metastore, each partition keeps its own format.
        let has_partition_formats = table.options.partition_catalog.is_some() && !manifest.partition_columns.is_empty();
        let get_file_format = |manifest: &Manifest| (manifest.format, manifest.serde.is_sequence_file);
        if get_file_format(&new_manifest) != get_file_format(manifest) && !has_partition_formats && has_rows()? {
            return Err(usage!(
                "the file format cannot change while {} has rows, which could no longer be read",
                name.name
            ));
        }
        let new_ownership = match change {
            DefinitionChange::SetTableProperties(properties) if properties.contains_key("EXTERNAL") => {
                Some(if new_manifest.has_property("EXTERNAL", "true") {
                    Ownership::External
                } else {
                    Ownership::Managed
                })
            }
            DefinitionChange::SetTableProperties(properties)
                if properties.iter().any(|(name, _)| name.eq_ignore_ascii_case("external")) =>
            {
                return Err(usage!("the property EXTERNAL must be in upper case to change a table's ownership"));
            }
            _ => None,
        };
        if new_ownership.is_some() && table.is_from_command_line() {
            return Err(usage!("{} is from --table, and is always external", name.name));
        }
        // The partitions that have been discovered so far remain.
        let mut discovered_partitions = Vec::new();
        if table.discovers_partitions() && !new_manifest.discovers_partitions() {
            let directory = hpipe_storage::store::resolve_path(&table.path)?;
            for partition in table.list_partitions(&|values| !values.is_empty())? {
                let location = partition.location.unwrap_or(directory.join(&partition.path));
                discovered_partitions.push((partition.path, Some(location)));
            }
        }
        let update_manifest = &|manifest| {
            let mut manifest = self.apply_definition_change(manifest, change)?;
            manifest.partition_locations.extend(discovered_partitions.iter().cloned());
            Ok(manifest)
        };
        catalog.alter_table(table, &TableChange { update_manifest, new_ownership, cascades })
    }

    fn apply_definition_change(&self, mut manifest: Manifest, change: &DefinitionChange) -> Result<Manifest> {
        let old_columns = manifest.get_known_columns().to_vec();
        let mut columns = old_columns.clone();
        let find_column_index = |columns: &[Column], name: &str| {
            let unknown_column_error = || {
                usage!("the table has no column {name}")
                    .with_suggestions(name, columns.iter().filter_map(|column| column.name.as_deref()))
            };
            columns.iter().position(|column| column.has_name(name)).ok_or_else(unknown_column_error)
        };
        let comments = &mut manifest.annotations.column_comments;
        match change.clone() {
            DefinitionChange::AddColumns(added) => {
                columns.extend(added.columns);
                comments.extend(added.annotations.column_comments);
            }
            DefinitionChange::ReplaceColumns(ColumnList { columns: new_columns, annotations }) => {
                comments.retain(|name, _| manifest.partition_columns.iter().any(|column| column.has_name(name)));
                comments.extend(annotations.column_comments);
                // Hive would continue to match ORC columns by position, but hpipe matches them by name.
                let is_renamed =
                    |(old, new): (&Column, &Column)| !new.has_name(old.name.as_deref().unwrap_or_default());
                if manifest.format == hpipe_storage::format::StorageFormat::Orc
                    && old_columns.iter().zip(&new_columns).any(is_renamed)
                {
                    return Err(usage!(
                        "ORC columns are matched by name, so REPLACE COLUMNS cannot rename or reorder them"
                    ));
                }
                columns = new_columns;
            }
            DefinitionChange::ChangeColumn { name, column, comment, position } => {
                let old_comment = comments.remove(&name);
                if let (Some(new_name), Some(comment)) = (&column.name, comment.or(old_comment)) {
                    comments.insert(new_name.clone(), comment);
                }
                if !manifest.format.is_text() && !column.has_name(&name) {
                    return Err(usage!(
                        "{} columns are matched by name, so renaming {name} would lose its values",
                        manifest.format
                    ));
                }
                let index = find_column_index(&columns, &name)?;
                columns.remove(index);
                let new_index = match position {
                    ColumnPosition::Unchanged => index,
                    ColumnPosition::First => 0,
                    ColumnPosition::After(previous_name) => find_column_index(&columns, &previous_name)? + 1,
                };
                columns.insert(new_index, column);
            }
            DefinitionChange::ChangePartitionColumn(column) => {
                let index = find_column_index(&manifest.partition_columns, column.name.as_deref().unwrap_or_default())?;
                manifest.partition_columns[index].ty = column.ty;
            }
            DefinitionChange::SetClustering(clustering) => {
                apply_clustering(&mut manifest, &clustering, self.settings.hash_scheme)?
            }
            DefinitionChange::SetTableProperties(properties) => apply_table_properties(&mut manifest, &properties)?,
            DefinitionChange::SetSerdeProperties(properties) => apply_serde_properties(&mut manifest, &properties)?,
            DefinitionChange::UnsetProperties(names) => {
                if let Some(name) = names.iter().find(|name| affects_results(name)) {
                    return Err(
                        unsupported_error(format_args!("UNSET of {name}")).hint("set it to its default instead")
                    );
                }
                manifest.properties.retain(|name, _| !names.contains(name));
            }
            DefinitionChange::SetFormat(format) => manifest = change_file_format(manifest, format)?,
            DefinitionChange::AddConstraint(constraint) => manifest.annotations.constraints.push(constraint),
            DefinitionChange::DropConstraint(name) => {
                manifest
                    .annotations
                    .constraints
                    .retain(|constraint| !constraint.starts_with(&format!("CONSTRAINT `{name}` ")));
            }
        }
        // A bucketing or sort key stays valid only if its column keeps its physical type, and also its name in formats
        // that match columns by name.
        let get_physical_signature = |column: &Column| {
            let name = if manifest.format.is_text() { None } else { column.name.clone() };
            (column.ty.map(|ty| ty.to_physical()), name)
        };
        let is_key_valid = |key: &Key| {
            columns.get(key.column_index).map(get_physical_signature)
                == old_columns.get(key.column_index).map(get_physical_signature)
        };
        let buckets = manifest.buckets.clone().filter(|buckets| buckets.keys.iter().all(is_key_valid));
        let sort_keys = manifest.sort_keys.iter().copied().take_while(is_key_valid).collect();
        let files_in_order = manifest.files_in_order && sort_keys == manifest.sort_keys;
        let mut manifest = Manifest {
            buckets,
            sort_keys,
            files_in_order,
            expected_columns: Vec::new(),
            ..manifest.with_columns(columns)
        };
        let changes_columns = manifest.columns != old_columns;
        if apply_avro_schema(&mut manifest, false)? && changes_columns {
            return Err(usage!("the columns are those of the table's Avro schema, so change that instead"));
        }
        adapt_columns_to_serde(&mut manifest, &old_columns);
        validate_serde(&manifest)?;
        validate_column_names(&manifest)?;
        Ok(manifest)
    }
}
