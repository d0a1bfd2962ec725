//! Resolves the FROM clause: tables, views, subqueries, joins and lateral views.

use hpipe_core::error::{Error, Result, pluralize};
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind};
use hpipe_storage::input::{FILE_NAME_COLUMN, Location, ReadOptions};

use super::grouping::to_int_literal;
use super::scope::{Scope, ScopeColumn};
use super::select::split_conjuncts;
use super::{CtePosition, Relation, Resolver, ScopedCte};

use crate::catalog::{CatalogEntry, StoredTable, View};
use crate::grammar::{Alias, TableName, TableReference, TableSample, parse_query};
use hpipe_planner::logical::{
    ComputedColumn, LogicalPlan, SharedSubquery, TableScan, UnaryOperator, extract_equi_join_operands,
};

impl Resolver<'_> {
    pub(super) fn resolve_table_reference(
        &mut self,
        source: &TableReference,
    ) -> Result<(LogicalPlan, Vec<ScopeColumn>)> {
        match source {
            TableReference::Table(name, sample, alias) => {
                let relation = self
                    .resolve_table_name(name, sample.as_ref())
                    .map_err(|error| error.with_statement_offset(name.offset))?;
                let alias = Alias { name: alias.name.clone().or(Some(name.name.clone())), ..alias.clone() };
                let has_virtual_column =
                    relation.node.find_table_scan().is_some_and(|scan| scan.options.reads_file_name)
                        && relation.outputs.last().is_some_and(|(name, _)| name == FILE_NAME_COLUMN);
                let (node, mut columns) = self.apply_alias(relation, &alias)?;
                if let Some(column) = columns.last_mut() {
                    column.is_virtual = has_virtual_column;
                }
                self.apply_sample(node, sample.as_ref(), Scope::from_columns(columns))
            }
            TableReference::Query(query, alias) => {
                self.resolve_query(query, None).and_then(|relation| self.apply_alias(relation, alias))
            }
            TableReference::LateralView { input, call, alias } => {
                let (node, mut columns) = self.resolve_table_reference(input)?;
                let call = self.resolve_expr(call, &Scope::from_columns(columns.clone()))?;
                let (node, ids) = self.apply_generator(node, call, &alias.columns)?;
                let (node, generated_columns) = self.apply_alias(Relation::new(node, self.to_outputs(&ids)), alias)?;
                columns.extend(generated_columns);
                Ok((node, columns))
            }
            TableReference::Join { sides, kind, on, using } => self.resolve_join(sides, *kind, on.as_ref(), using),
        }
    }

    fn apply_alias(&mut self, relation: Relation, alias: &Alias) -> Result<(LogicalPlan, Vec<ScopeColumn>)> {
        let exprs = relation.clone_output_exprs();
        let outputs = rename_outputs(relation.outputs, &alias.columns)?;
        let (node, ids) = self.columns.add_projection(relation.node, &exprs)?;
        let to_scope_column =
            |((name, _), id)| ScopeColumn { table: alias.name.clone(), name, id, is_merged: false, is_virtual: false };
        Ok((node, outputs.into_iter().zip(ids).map(to_scope_column).collect()))
    }

    /// Resolves `name` as a common table expression, a view or a table.
    pub fn resolve_table_name(&mut self, name: &TableName, sample: Option<&TableSample>) -> Result<Relation> {
        let is_match = |cte_name: &Option<String>| name.database.is_none() && cte_name.as_ref() == Some(&name.name);
        if let Some(index) = self.ctes.iter().rposition(|cte| is_match(&cte.definition.alias.name)) {
            return self.resolve_cte(index);
        }
        self.unqualified_table_offsets.extend(name.offset.filter(|_| name.database.is_none()));
        match self.warehouse.get_entry(name, &self.database)?.entry {
            CatalogEntry::Table(table) => self.build_scan(&table, sample),
            // Drop the error's offset, which refers to the view's text and not to this statement's.
            CatalogEntry::View(view) => self
                .resolve_view(view)
                .map_err(|error| Error::new(error.kind(), format!("the view {}: {error}", name.name))),
        }
    }

    fn resolve_cte(&mut self, index: usize) -> Result<Relation> {
        // As in Hive, a CTE can reference every other CTE of its WITH clause, including later ones.
        let outer_ctes = self.ctes.clone();
        let ScopedCte { definition, depth, number } = self.ctes.remove(index);
        self.ctes.retain(|other| other.depth <= depth);
        let outer_position =
            std::mem::replace(&mut self.next_cte_position, CtePosition { parent_number: number, index: 0 });
        let Relation { node, outputs, .. } = self.resolve_query(&definition.query, None)?;
        self.next_cte_position = outer_position;
        let mut outputs = rename_outputs(outputs, &definition.alias.columns)?;
        self.ctes = outer_ctes;
        if !node.is_aggregated() {
            return Ok(Relation::new(node, outputs));
        }
        let mut shared_outputs = Vec::new();
        for (_, expr) in &mut outputs {
            let id = self.columns.add_column_for(expr)?;
            shared_outputs.push(ComputedColumn { id, expr: std::mem::replace(expr, Expr::column_index(id)) });
        }
        let subquery = SharedSubquery { number, outputs: shared_outputs, estimate: None };
        Ok(Relation::new(node.then(UnaryOperator::Shared(subquery)), outputs))
    }

    fn resolve_view(&mut self, View { text, columns, database, .. }: View) -> Result<Relation> {
        let outer_ctes = std::mem::take(&mut self.ctes);
        let outer_database = std::mem::replace(&mut self.database, database);
        let outer_offsets = std::mem::take(&mut self.unqualified_table_offsets);
        let mut relation = self.resolve_query(&parse_query(&text)?, None)?;
        self.unqualified_table_offsets = outer_offsets;
        self.ctes = outer_ctes;
        self.database = outer_database;
        // As in Hive, `*` expands to the columns that existed when the view was created.
        if relation.outputs.len() > columns.len()
            && columns.iter().all(|name| relation.outputs.iter().any(|(output_name, _)| output_name == name))
        {
            relation.outputs.retain(|(output_name, _)| columns.contains(output_name));
        }
        Ok(Relation::new(relation.node, rename_outputs(relation.outputs, &columns)?))
    }

    fn build_scan(&mut self, table: &StoredTable, sample: Option<&TableSample>) -> Result<Relation> {
        let mut columns = table.list_columns()?;
        let reads_file_name =
            self.settings.statement_reads_file_name && !columns.iter().any(|column| column.has_name(FILE_NAME_COLUMN));
        if reads_file_name {
            columns.push(Column::named(FILE_NAME_COLUMN, Some(Type::String)));
        }
        let is_bucketed = table.manifest.as_ref().is_some_and(|manifest| manifest.buckets.is_some());
        let sample = match sample {
            Some(TableSample::Bucket(_, keys)) if keys.is_empty() && !is_bucketed => {
                return Err(usage!("the table has no buckets, so TABLESAMPLE needs ON"));
            }
            Some(TableSample::Bucket(sample, keys)) if keys.is_empty() => Some(*sample),
            _ => None,
        };
        let mut ids = Vec::new();
        let mut outputs = Vec::new();
        for column in columns {
            // A file may hold longer text than the column's type allows.
            let length_limited_type = column.ty.filter(|ty| matches!(ty, Type::Char(_) | Type::Varchar(_)));
            let name = column.name.clone().unwrap_or_default();
            let ty = if length_limited_type.is_some() { Some(Type::String) } else { column.ty };
            let id = self.columns.add(Column { ty, ..column })?;
            let output = match length_limited_type {
                Some(ty) => Expr::column_index(id).cast(ty)?,
                None => Expr::column_index(id),
            };
            let mut partition_columns = table.manifest.iter().flat_map(|manifest| &manifest.partition_columns);
            if partition_columns.any(|column| column.has_name(&name)) {
                self.partition_column_ids.insert(id);
            }
            ids.push(id);
            outputs.push((name, output));
        }
        let options = self
            .settings
            .apply_to_scan(ReadOptions { reads_file_name, ..table.options.clone() }, table.manifest.as_ref());
        let definitions = ids.iter().map(|&id| self.columns.get_column(id).clone()).collect();
        let scan = TableScan {
            location: Location::Path(table.path.clone()),
            options,
            sample,
            columns: ids,
            definitions,
            partition_column_count: table
                .manifest
                .as_ref()
                .map(|manifest| manifest.partition_columns.len() + usize::from(reads_file_name)),
            size_cache: self.size_caches.entry(table.path.clone()).or_default().clone(),
        };
        Ok(Relation::new(LogicalPlan::Scan(Box::new(scan)), outputs))
    }

    fn apply_sample(
        &mut self,
        node: LogicalPlan,
        sample: Option<&TableSample>,
        scope: Scope,
    ) -> Result<(LogicalPlan, Vec<ScopeColumn>)> {
        let node = match sample {
            Some(TableSample::Rows(count)) => node.limit(*count),
            Some(TableSample::Bucket(sample, keys)) if !keys.is_empty() => {
                let hash = self.resolve_expr(&Expr::call("hash", keys.clone())?, &scope)?;
                let non_negative_hash = Expr::call("&", vec![hash, to_int_literal(i32::MAX as usize)])?;
                let bucket = Expr::call("%", vec![non_negative_hash, to_int_literal(sample.bucket_count as usize)])?;
                node.then(UnaryOperator::Filter(vec![Expr::call(
                    "=",
                    vec![bucket, to_int_literal(sample.bucket as usize)],
                )?]))
            }
            _ => node,
        };
        Ok((node, scope.columns))
    }

    fn resolve_join(
        &mut self,
        sides: &[TableReference; 2],
        kind: JoinType,
        on: Option<&Expr>,
        using: &[String],
    ) -> Result<(LogicalPlan, Vec<ScopeColumn>)> {
        let (left, left_columns) = self.resolve_table_reference(&sides[0])?;
        let (right, right_columns) = self.resolve_table_reference(&sides[1])?;
        let mut joined_columns = [&left_columns[..], &right_columns].concat();
        let left_count = left_columns.len();
        let mut conditions = split_conjuncts(
            on.map(|on| self.resolve_expr(on, &Scope::from_columns(joined_columns.clone()))).transpose()?,
        );
        let scopes = [left_columns, right_columns].map(Scope::from_columns);
        let mut merged = Vec::new();
        for name in using {
            let column = Expr::leaf(ExprKind::Column(name.clone()));
            let operands = scopes.iter().map(|scope| self.resolve_expr(&column, scope)).collect::<Result<Vec<_>>>()?;
            merged.push(if kind.keeps_unmatched_right() {
                Expr::call("coalesce", operands.clone())?
            } else {
                operands[0].clone()
            });
            conditions.push(Expr::call("=", operands)?);
            for column in &mut joined_columns {
                column.is_merged |= column.name == *name;
            }
        }
        for condition in &conditions {
            if let Some(query) = condition.walk().find(|subexpr| matches!(subexpr.kind, ExprKind::Subquery(_))) {
                return Err(usage!(
                    "a subquery in ON is supported only for an inner join that no RIGHT or FULL JOIN follows"
                )
                .with_statement_offset(query.offset));
            }
            self.columns.validate_condition(condition)?;
        }
        let left_ids = left.output_columns();
        if self.settings.is_check_enabled("hive.strict.checks.cartesian.product")
            && on.is_some()
            && !conditions.iter().any(|condition| extract_equi_join_operands(condition, &left_ids).is_some())
        {
            return Err(usage!("in strict mode, a join needs an equality condition")
                .with_statement_offset(on.and_then(|on| on.offset)));
        }
        joined_columns.truncate(if kind.outputs_right_columns() { joined_columns.len() } else { left_count });
        let (node, ids) = self.columns.add_projection(left.join(kind, right, conditions), &merged)?;
        let merged = using.iter().zip(ids).map(|(name, id)| ScopeColumn {
            table: None,
            name: name.clone(),
            id,
            is_merged: false,
            is_virtual: false,
        });
        Ok((node, merged.chain(joined_columns).collect()))
    }
}

fn rename_outputs(outputs: Vec<(String, Expr)>, names: &[String]) -> Result<Vec<(String, Expr)>> {
    match names.len() {
        0 => Ok(outputs),
        count if count == outputs.len() => {
            Ok(names.iter().cloned().zip(outputs.into_iter().map(|(_, expr)| expr)).collect())
        }
        count => {
            Err(usage!("the column list has {} for {}", pluralize(count, "name"), pluralize(outputs.len(), "column")))
        }
    }
}
