//! INSERT, as a plan that ends in a shuffle.

use std::path::PathBuf;

use hpipe_core::error::{Result, pluralize};
use hpipe_core::key::KeySpec;
use hpipe_core::row::{Column, NameIndex};
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_execution::shuffle::{PartitionSpec, ShuffleSpec};
use hpipe_expr::{Expr, SortDirection};
use hpipe_planner::{Statement, UnaryPlan};
use hpipe_storage::format::StorageFormat;
use hpipe_storage::output::{StagedOutput, WriteOptions};
use hpipe_storage::table::{Change, Manifest, Mode, Staging, Transaction};

use super::Session;
use super::partitions::{find_partition, format_partition_path, resolve_static_values};
use crate::catalog::{Catalog, StoredTable, TableWrite, WriteTarget};
use crate::grammar::{Destination, Query, QueryBody, TableTarget};
use crate::location::parse_url;
use crate::resolve::{Relation, Resolver};
use crate::storage_format::{SKIP_HEADER_PROPERTY, build_file_manifest, count_header_lines};
use hpipe_planner::logical::{LogicalPlan, UnaryOperator};

/// A resolved query, with the resolver whose registry holds its columns.
pub(super) struct ResolvedQuery<'a> {
    resolver: Resolver<'a>,
    relation: Relation,
}

pub(super) struct InsertTarget<'a> {
    catalog: &'a dyn Catalog,
    table: StoredTable,
    relocated_partition: Option<PathBuf>,
}

/// All of a statement's writes to one table.
pub(super) type TableWrites<'a> = (&'a dyn Catalog, &'a StoredTable, Vec<TableWrite>);

impl Session<'_> {
    /// Every insert reads the tables' state from before the statement, and all are published in one commit.
    pub(super) fn run_inserts(&self, inserts: &[(Destination, Query)]) -> Result<()> {
        let (mut statements, targets): (Vec<_>, Vec<_>) = self.plan_inserts(inserts)?.into_iter().unzip();
        if self.is_dry_run {
            return statements.into_iter().try_for_each(|statement| self.validate_statement(statement));
        }
        if statements.len() > 1 {
            self.materialize_common_subplans(&mut statements)?;
        }
        let mut transaction = Transaction::default();
        let mut table_writes: Vec<TableWrites> = Vec::new();
        for (statement, target) in statements.into_iter().zip(&targets) {
            let (staging, change) = self.stage_rows(statement)?;
            let Some(InsertTarget { catalog, table, relocated_partition }) = target else {
                transaction.write_rows(staging, change)?;
                continue;
            };
            let write = TableWrite { staging, change, relocated_partition: relocated_partition.clone() };
            match table_writes.iter_mut().find(|(_, other, _)| (&other.name, &other.path) == (&table.name, &table.path))
            {
                Some((_, _, writes)) => writes.push(write),
                None => table_writes.push((*catalog, table, vec![write])),
            }
        }
        self.commit_writes(table_writes, transaction)
    }

    /// Runs a `statement` that writes a table directory.
    pub(super) fn stage_rows(&self, statement: Statement) -> Result<(Staging, Change)> {
        const TABLE_HINT: &str = "a ROW FORMAT with ESCAPED BY can write it, and so can Parquet and ORC";
        match self
            .execute_statement(statement)
            .map_err(|error| error.replace_option_hints(&["--to csv"], TABLE_HINT))?
        {
            StagedOutput::Table(write) => Ok(*write),
            StagedOutput::Empty | StagedOutput::File(_) => unreachable!("the plan ends in a shuffle to a directory"),
        }
    }

    /// Commits `table_writes` together with the edits that `transaction` has already.
    pub(super) fn commit_writes<'t>(
        &self,
        table_writes: Vec<TableWrites<'t>>,
        mut transaction: Transaction<'t>,
    ) -> Result<()> {
        let mut completions = Vec::new();
        let staging_result = table_writes.into_iter().try_for_each(|(catalog, table, writes)| {
            completions.push(catalog.stage_writes(table, writes, &mut transaction)?);
            Ok(())
        });
        let mut result = staging_result.and_then(|()| self.committer.commit(transaction));
        let is_committed = result.is_ok();
        for complete in completions {
            result = result.and(complete(is_committed));
        }
        result
    }

    /// Returns the plan of each insert, and its table unless it writes a directory.
    pub(super) fn plan_inserts(
        &self,
        inserts: &[(Destination, Query)],
    ) -> Result<Vec<(Statement, Option<InsertTarget<'_>>)>> {
        let mut statements = Vec::new();
        for (destination, query) in inserts {
            match destination {
                Destination::Table(target) => {
                    let planned = self
                        .plan_insert(target, query)
                        .map_err(|error| error.with_statement_offset(target.name.offset))?;
                    if let Some((statement, target)) = planned {
                        statements.push((statement, Some(target)));
                    }
                }
                Destination::Directory { path, is_local, format } => {
                    let spec = ShuffleSpec { mode: Mode::OverwriteAll, ..ShuffleSpec::default() };
                    let manifest = build_file_manifest(format, StorageFormat::Text)?;
                    let mut resolver = self.create_resolver();
                    let relation = resolver.resolve_for_printing(query)?;
                    let path = if *is_local { parse_url(path) } else { self.parse_path(path) }?;
                    statements
                        .push((self.plan_write(ResolvedQuery { resolver, relation }, spec, path, manifest)?, None));
                }
            }
        }
        Ok(statements)
    }

    /// Returns `None` if the insert has IF NOT EXISTS and its partition exists.
    fn plan_insert(&self, target: &TableTarget, query: &Query) -> Result<Option<(Statement, InsertTarget<'_>)>> {
        let (catalog, table) = self.warehouse.get_writable_table(&target.name)?;
        let manifest = table.get_manifest();
        if table.retains_header_lines && count_header_lines(manifest)? > 0 {
            return Err(usage!("cannot insert into a table whose files are read with {SKIP_HEADER_PROPERTY}"));
        }
        if target.has_if_not_exists && find_partition(&table, &target.partition)?.is_some() {
            return Ok(None);
        }
        let mut columns = table.list_columns()?;
        let partition_columns = columns.split_off(manifest.get_known_columns().len());
        let mut partition_by = Vec::new();
        for (column, value) in partition_columns.into_iter().zip(resolve_static_values(manifest, &target.partition)?) {
            let name = column.name.clone().unwrap_or_default();
            let ty = column.ty.map(|ty| ty.to_physical());
            partition_by.push(match value {
                Some(value) => PartitionSpec::Static { name, ty, value },
                None => {
                    columns.push(column);
                    PartitionSpec::Dynamic { column: format!("`{name}`"), ty, name: None }
                }
            });
        }
        let is_strict =
            self.settings.strict || self.settings.value_equals("hive.exec.dynamic.partition.mode", "strict");
        if is_strict && partition_by.first().is_some_and(|first| !first.is_static()) {
            return Err(usage!("in strict mode, the first partition column needs a value"));
        }
        if self.settings.value_equals("hive.exec.dynamic.partition", "false")
            && !partition_by.iter().all(PartitionSpec::is_static)
        {
            return Err(usage!("hive.exec.dynamic.partition is false, so every partition column needs a value"));
        }
        let mode = match (target.overwrites, manifest.has_property("immutable", "true")) {
            (true, _) if !target.has_if_not_exists => table.get_overwrite_mode(),
            (false, false) => Mode::Append,
            _ => Mode::AppendIfEmpty,
        };
        let is_static = partition_by.iter().all(PartitionSpec::is_static);
        let partition_path = is_static.then(|| format_partition_path(manifest, &target.partition)).transpose()?;
        let WriteTarget { root, manifest, relocated_partition } =
            table.choose_write_target(partition_path.as_deref())?;
        partition_by.truncate(manifest.partition_columns.len());
        let defaults = ShuffleSpec::default();
        let spec = ShuffleSpec {
            partition_by,
            mode,
            max_partitions: self
                .settings
                .get_positive_integer("hive.exec.max.dynamic.partitions")?
                .map_or(defaults.max_partitions, |limit| limit as usize),
            max_files: self
                .settings
                .get_positive_integer("hive.exec.max.created.files")?
                .map_or(defaults.max_files, |limit| limit as usize),
            adds_columns: table.is_located,
            ..defaults
        };
        let mut statement =
            self.plan_write(self.resolve_insert_query(&columns, &target.columns, query)?, spec, root, manifest)?;
        statement.ignores_stored_manifest = table.ignores_directory_manifest(relocated_partition.as_deref())?;
        Ok(Some((statement, InsertTarget { catalog, table, relocated_partition })))
    }

    /// Resolves `query`, and casts its outputs to the table's `columns`. If `explicit_names` is not empty, the query
    /// supplies those columns and the others are NULL.
    pub(super) fn resolve_insert_query(
        &self,
        columns: &[Column],
        explicit_names: &[String],
        query: &Query,
    ) -> Result<ResolvedQuery<'_>> {
        let column_names: Vec<String> = columns.iter().map(|column| column.name.clone().unwrap_or_default()).collect();
        let name_index = NameIndex::new(column_names.iter().map(|name| Some(name.as_str())));
        let find_column_index = |name: &String| {
            let unknown_column_error = || {
                usage!("the table has no column {name}").with_suggestions(name, column_names.iter().map(String::as_str))
            };
            name_index.get_indices(name).first().copied().ok_or_else(unknown_column_error)
        };
        let column_indices = if explicit_names.is_empty() { &column_names } else { explicit_names }
            .iter()
            .map(find_column_index)
            .collect::<Result<Vec<_>>>()?;
        let mut is_named = vec![false; columns.len()];
        if let Some(&index) = column_indices.iter().find(|&&index| std::mem::replace(&mut is_named[index], true)) {
            return Err(usage!("{} is named twice in the column list", column_names[index]));
        }
        let mut resolver = self.create_resolver();
        let mut relation = match &query.body {
            QueryBody::Values(rows) if query.order_limit.limit.is_none() => {
                resolver.resolve_values(rows, &Vec::from_iter(column_indices.iter().map(|&index| columns[index].ty)))?
            }
            _ => resolver.resolve(query)?,
        };
        if relation.outputs.len() != column_indices.len() {
            return Err(usage!(
                "the query has {}, and the table takes {}",
                pluralize(relation.outputs.len(), "column"),
                column_indices.len()
            ));
        }
        let mut exprs = vec![Expr::literal(Value::Null); columns.len()];
        for (index, (_, expr)) in column_indices.into_iter().zip(relation.outputs) {
            exprs[index] = expr;
        }
        let converted_exprs = exprs.into_iter().zip(columns).map(|(expr, column)| {
            let expr = if column.ty == Some(Type::String) { resolver.columns.pad_char(&expr)? } else { expr };
            resolver.columns.convert_for_storage(expr, column.ty)
        });
        relation.outputs = column_names.into_iter().zip(converted_exprs.collect::<Result<Vec<_>>>()?).collect();
        Ok(ResolvedQuery { resolver, relation })
    }

    /// Moves the final DISTRIBUTE BY and SORT BY of `relation` into the write's shuffle `spec`, so that each reducer
    /// writes one file. The keys are appended after the table's columns.
    fn merge_sort_into_shuffle(&self, mut relation: Relation, spec: &mut ShuffleSpec) -> Relation {
        let LogicalPlan::Unary(input, UnaryOperator::Sort { order, distribute, reducers: reducers @ Some(2..) }) =
            relation.node
        else {
            return relation;
        };
        let column_count = relation.outputs.len();
        let mut add_key = |(expr, direction): (Expr, SortDirection)| {
            relation.outputs.push((format!("key {}", relation.outputs.len()), expr));
            KeySpec::from_column_index(relation.outputs.len() - 1, direction.descending, direction.nulls_first)
        };
        spec.sort_keys = order.into_iter().map(&mut add_key).collect();
        spec.hash_keys = distribute.into_iter().map(|expr| add_key((expr, SortDirection::default()))).collect();
        spec.scheme = if spec.hash_keys.is_empty() { None } else { self.settings.hash_scheme };
        spec.reducer_count = reducers;
        spec.hidden_key_count = relation.outputs.len() - column_count;
        relation.node = *input;
        relation
    }

    pub(super) fn plan_write(
        &self,
        ResolvedQuery { mut resolver, mut relation }: ResolvedQuery,
        spec: ShuffleSpec,
        table_path: PathBuf,
        manifest: Manifest,
    ) -> Result<Statement> {
        let compression = self.settings.choose_compression(&manifest)?;
        let mut spec =
            ShuffleSpec { reducer_count: manifest.buckets.is_none().then_some(1), allows_file_per_task: true, ..spec };
        // With dynamic partitions the sort stays separate: each partition would get a file for every reducer, and most
        // of those files would be empty.
        if manifest.buckets.is_none() && spec.partition_by.iter().all(PartitionSpec::is_static) {
            relation = self.merge_sort_into_shuffle(relation, &mut spec);
        }
        let plan = resolver.build_plan(
            relation,
            !manifest.format.is_binary() || !spec.partition_by.iter().all(PartitionSpec::is_static),
        )?;
        let write_options = WriteOptions { path: Some(table_path), compression, ..WriteOptions::default() };
        let mut statement = self.build_statement(plan.then(UnaryPlan::Shuffle(Box::new(spec))), write_options);
        statement.table_definition = Some(manifest);
        Ok(statement)
    }
}
