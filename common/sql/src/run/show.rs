//! SHOW and DESCRIBE. They print their rows as a query result, so the output options apply.

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::Value;
use hpipe_execution::functions::list_function_families;
use hpipe_expr::Expr;

use super::Session;
use super::partitions::{find_partition, list_matching_partitions};
use crate::catalog::CatalogEntry;
use crate::ddl::{format_create_statement, list_property_rows, list_table_details};
use crate::grammar::{PartitionValues, ShowCommand, TableName};
use hpipe_storage::store::format_uri;

/// Whether `name` matches `pattern`, in which `*` matches any text.
pub fn matches_glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, remainder)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = remainder.rsplit_once('*').unwrap_or(("", remainder));
    let Some(mut rest) = name.strip_circumfix(prefix, suffix) else { return false };
    for part in middle.split('*') {
        let Some((_, after_part)) = rest.split_once(part) else { return false };
        rest = after_part;
    }
    true
}

fn filter_names(names: Vec<String>, pattern: Option<String>) -> Vec<Vec<String>> {
    let pattern = pattern.map_or("*".into(), |pattern| pattern.to_lowercase().replace(".*", "*").replace('%', "*"));
    names
        .into_iter()
        .filter(|name| pattern.split('|').any(|alternative| matches_glob(alternative.trim(), name)))
        .map(|name| vec![name])
        .collect()
}

impl Session<'_> {
    pub(super) fn run_show(&mut self, command: ShowCommand) -> Result<()> {
        let (column_names, rows): (&[&str], _) = match command {
            ShowCommand::Databases(pattern) => {
                (&["database_name"], filter_names(self.warehouse.persistent.list_databases()?, pattern))
            }
            ShowCommand::Tables { database, pattern } => (
                &["tab_name"],
                filter_names(
                    self.warehouse.list_tables(database.as_ref().unwrap_or(&self.warehouse.current_database))?,
                    pattern,
                ),
            ),
            ShowCommand::Functions(pattern) => {
                let names = list_function_families()
                    .into_iter()
                    .flat_map(|(_, functions)| functions)
                    .flat_map(|function| Vec::from_iter(function.names().map(String::from)));
                (&["function"], filter_names(Vec::from_iter(std::collections::BTreeSet::from_iter(names)), pattern))
            }
            ShowCommand::Function(name) => {
                let mut functions = list_function_families().into_iter().flat_map(|(_, functions)| functions);
                let function = functions.find(|function| function.has_name(&name));
                let help = function.ok_or_else(|| usage!("no built-in function is called {name}"))?.help;
                (&["description"], vec![vec![format!("{name}: {help}")]])
            }
            ShowCommand::Partitions(name, values) => {
                let (_, table) = self.warehouse.get_writable_table(&name)?;
                if table.get_manifest().partition_columns.is_empty() {
                    return Err(usage!("{} has no partitions", name.name).with_statement_offset(name.offset));
                }
                (
                    &["partition"],
                    list_matching_partitions(&table, &values)?
                        .iter()
                        .map(|path| vec![path.display().to_string()])
                        .collect(),
                )
            }
            ShowCommand::Columns { name, has_types } => {
                let column_count = 1 + usize::from(has_types);
                let rows = self.describe_columns(&name)?.into_iter().map(|row| row[..column_count].to_vec());
                (&["col_name", "data_type"][..column_count], rows.collect())
            }
            ShowCommand::Details(name, values) => {
                (&["col_name", "data_type", "comment"], self.describe_details(&name, &values)?)
            }
            ShowCommand::Views { database, pattern } => {
                let database = database.as_ref().unwrap_or(&self.warehouse.current_database);
                self.warehouse.get_database(database)?;
                (&["tab_name"], filter_names(self.warehouse.persistent.list_views(database)?, pattern))
            }
            ShowCommand::CreateTable(name) => {
                let found = self.warehouse.get_entry(&name, &self.warehouse.current_database)?;
                if matches!(found.entry, CatalogEntry::Table(_)) {
                    self.warehouse.get_writable_table(&name)?;
                }
                (
                    &["createtab_stmt"],
                    format_create_statement(&found.name, &found.entry)?.into_iter().map(|line| vec![line]).collect(),
                )
            }
            ShowCommand::Database(name) => {
                let database = self.warehouse.get_database(&name)?;
                let location =
                    database.location.map_or_default(|location| format_uri(&location).to_string_lossy().into());
                let properties =
                    Vec::from_iter(database.properties.iter().map(|(name, value)| format!("{name}={value}")));
                let properties =
                    if properties.is_empty() { String::new() } else { format!("{{{}}}", properties.join(", ")) };
                (
                    &["db_name", "comment", "location", "parameters"],
                    vec![vec![name, database.comment.unwrap_or_default(), location, properties]],
                )
            }
            ShowCommand::Properties(name, selected_name) => {
                let mut properties = match self.warehouse.get_entry(&name, &self.warehouse.current_database)?.entry {
                    CatalogEntry::View(view) => view.properties,
                    CatalogEntry::Table(_) => {
                        self.warehouse.get_writable_table(&name)?.1.get_manifest().properties.clone()
                    }
                };
                properties.retain(|name, _| selected_name.as_ref().is_none_or(|selected_name| selected_name == name));
                (&["prpt_name", "prpt_value"], properties.into_iter().map(|(name, value)| vec![name, value]).collect())
            }
        };
        self.show_rows(column_names, rows)
    }

    /// Returns the name and the type of each column.
    fn describe_columns(&self, name: &TableName) -> Result<Vec<Vec<String>>> {
        let mut resolver = self.create_resolver();
        let outputs = resolver.resolve_table_name(name, None)?.outputs;
        let describe_column =
            |(name, expr)| Ok(vec![name, resolver.columns.infer_type(&expr)?.map_or("string".into(), String::from)]);
        outputs.into_iter().map(describe_column).collect()
    }

    fn describe_details(&self, name: &TableName, values: &PartitionValues) -> Result<Vec<Vec<String>>> {
        let mut rows = self.describe_columns(name)?;
        match self.warehouse.get_entry(name, &self.warehouse.current_database)?.entry {
            CatalogEntry::View(view) => {
                let text = view.text.split_whitespace().collect::<Vec<_>>().join(" ");
                rows.extend([
                    Vec::new(),
                    vec!["Table Type:".into(), "VIRTUAL_VIEW".into()],
                    vec!["Original Query:".into(), text],
                ]);
                if !view.properties.is_empty() {
                    rows.extend(list_property_rows(&view.properties));
                }
            }
            CatalogEntry::Table(table) => {
                let mut location = table.path.clone();
                if let Some(manifest) = &table.manifest {
                    for row in &mut rows {
                        row.extend(
                            manifest
                                .annotations
                                .column_comments
                                .get(&row[0])
                                .map(|comment| comment.replace(char::is_control, " ")),
                        );
                    }
                    if !manifest.partition_columns.is_empty() {
                        let first_partition_row = rows.len() - manifest.partition_columns.len();
                        rows.splice(
                            first_partition_row..first_partition_row,
                            [Vec::new(), vec!["# Partition Information".into()]],
                        );
                    }
                    if !values.is_empty() && !self.is_dry_run {
                        let path =
                            find_partition(&table, values)?.ok_or_else(|| usage!("the partition does not exist"))?;
                        location = table.find_partition_location(&path)?.unwrap_or(table.path.join(path));
                    }
                }
                rows.extend(list_table_details(&table, &location));
            }
        }
        rows.iter_mut().for_each(|row| row.resize(3, String::new()));
        Ok(rows)
    }

    pub(super) fn show_rows(&mut self, column_names: &[&str], rows: Vec<Vec<String>>) -> Result<()> {
        let to_literal = |text: String| Expr::literal(Value::Text(text.into_bytes().into()));
        // VALUES needs at least one row, so a placeholder row is appended and then removed by a limit.
        let row_count = rows.len() as u64;
        let mut resolver = self.create_resolver();
        let rows: Vec<_> = rows
            .into_iter()
            .chain([vec![String::new(); column_names.len()]])
            .map(|row| row.into_iter().map(to_literal).collect())
            .collect();
        let mut relation = resolver.resolve_values(&rows, &[])?;
        relation.node = relation.node.limit(row_count);
        for ((output_name, _), name) in relation.outputs.iter_mut().zip(column_names) {
            *output_name = (*name).into();
        }
        let statement = self.build_statement(resolver.build_plan(relation, true)?, self.write_options.clone());
        self.print_result(statement)
    }
}
