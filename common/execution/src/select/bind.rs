//! Binds a query to its input's columns, and names the output columns.

use hpipe_core::error::MessageStyle;
use std::sync::Arc;

use hpipe_core::error::{Error, Result, pluralize};
use hpipe_core::key::hash::RowHasher;
use hpipe_core::row::{Column, Field, Format, Projection, Schema, unquote_name};
use hpipe_core::usage;
use hpipe_expr::{Binder, BoundExpr, ExprKind, Generator, IntSet, RuntimeFilters, SelectItem};
use hpipe_storage::input::BucketSample;
use hpipe_storage::table::Manifest;

use super::query::Query;
use crate::functions::validate_scalar_calls;

pub struct Select {
    pub query: Query,
    /// The format of the result.
    pub format: Format,
    pub(super) projection: Projection,
    pub(super) sample: Option<(RowHasher, BucketSample)>,
    pub(super) condition: Option<BoundExpr>,
    /// The bound select list. `None` if the query has none, in which case input rows are output unchanged.
    pub(super) outputs: Option<Vec<Output>>,
    pub(super) runtime_filters: RuntimeFilters,
    /// Whether input blocks may have typed columns and no text.
    pub reads_typed_blocks: bool,
    /// Whether the result is output as typed columns.
    pub writes_typed_blocks: bool,
}

pub(super) enum Output {
    /// An input field, copied verbatim.
    Field(Field),
    /// Adjacent input fields, copied as one byte range. Used only if no field can be missing and NULL has a single
    /// representation.
    AdjacentFields(Vec<Field>),
    /// The entire input row, for `*`.
    WholeRow,
    Computed(BoundExpr),
    Generated(Generator),
}

/// Returns a function that adds the command-line `option` to an error as context. An error in an SQL statement is
/// returned unchanged.
pub fn add_option_context(format: &Format, option: &str) -> impl Fn(Error) -> Error {
    move |error| if format.message_style == MessageStyle::Sql { error } else { error.context(option) }
}

impl Query {
    pub fn bind_condition(&self, projection: &mut Projection, option: &str) -> Result<Option<BoundExpr>> {
        let format = projection.format.clone();
        let bind =
            |expr| validate_scalar_calls(&expr).and_then(|()| Binder::new(projection).bind(&expr)?.into_condition());
        self.combine_conditions()?.map(bind).transpose().map_err(add_option_context(&format, option))
    }

    /// `manifest` is set if the input is a table with a `_table.json`.
    pub fn bind(&self, format: &Format, manifest: Option<&Manifest>) -> Result<Select> {
        let mut projection = Projection::new(format);
        let mut query = self.clone();
        projection.reads_rows_once = true;
        let sample = self.sample.map(|sample| match manifest.and_then(|manifest| manifest.buckets.as_ref()) {
            Some(buckets) => Ok((RowHasher::new(buckets.hash, &buckets.keys, &mut projection), sample)),
            None => Err(usage!("--bucket needs one bucketed table, as hshuffle -k writes")),
        });
        let sample = sample.transpose()?;
        let condition = self.bind_condition(&mut projection, "--where")?;
        let mut outputs = None;
        let mut output_format = format.clone();
        if !self.select_lists.is_empty() {
            let mut binder = Binder::new(&mut projection);
            let expanded = self.expand_items(&binder, format.is_reformattable);
            let (items, has_expanded_star) = expanded.map_err(add_option_context(format, "--select"))?;
            let (bound_outputs, schema) =
                bind_items(&items, &mut binder).map_err(add_option_context(format, "--select"))?;
            output_format = Format { schema, ..output_format }.into_dialect(&format.dialect_for_computed_rows());
            let is_verbatim = !format.lenient && format.dialect.nulls.markers().count() == 1;
            let has_same_representation = (output_format.dialect.delimiter, &output_format.dialect.nulls)
                == (format.dialect.delimiter, &format.dialect.nulls);
            outputs = Some(if is_verbatim && has_same_representation {
                coalesce_adjacent_fields(bound_outputs)
            } else {
                bound_outputs
            });
            query.has_fixed_column_count |= has_expanded_star;
        }
        Ok(Select {
            query,
            format: output_format,
            projection,
            sample,
            condition,
            outputs,
            runtime_filters: RuntimeFilters::default(),
            reads_typed_blocks: false,
            writes_typed_blocks: false,
        })
    }
}

fn coalesce_adjacent_fields(outputs: Vec<Output>) -> Vec<Output> {
    let mut coalesced = Vec::new();
    for output in outputs {
        match (output, coalesced.last_mut()) {
            (Output::Field(field), Some(Output::AdjacentFields(fields)))
                if fields[fields.len() - 1].column + 1 == field.column =>
            {
                fields.push(field)
            }
            (Output::Field(field), _) => coalesced.push(Output::AdjacentFields(vec![field])),
            (other, _) => coalesced.push(other),
        }
    }
    coalesced
}

fn bind_items(items: &[SelectItem], binder: &mut Binder) -> Result<(Vec<Output>, Schema)> {
    let input = binder.projection.format.schema.clone();
    let mut outputs = Vec::new();
    let mut schema = Schema::exact(Vec::new());
    for (item_index, item) in items.iter().enumerate() {
        if item.expr.kind == ExprKind::Star {
            outputs.push(Output::WholeRow);
            schema.columns.extend_from_slice(&input.columns);
            (schema.is_exact, schema.has_no_rows) = (input.is_exact, input.has_no_rows);
            continue;
        }
        let is_generator = item.expr.call_name().is_some_and(Generator::is_generator_name);
        if is_generator {
            item.expr.children.iter().try_for_each(validate_scalar_calls)
        } else {
            validate_scalar_calls(&item.expr)
        }?;
        let (output, mut columns) =
            match binder.resolve_column(&item.expr).map_err(|error| error.with_statement_offset(item.expr.offset))? {
                Some(index) if input.has_no_rows => (
                    Output::Field(binder.projection.add_column(index)),
                    vec![Column::named(unquote_name(&item.source_text), None)],
                ),
                Some(index) => (Output::Field(binder.projection.add_column(index)), vec![input.column(index)]),
                None if is_generator && outputs.iter().any(|output| matches!(output, Output::Generated(_))) => {
                    return Err(usage!("a select list can have only one table-generating function")
                        .with_statement_offset(item.expr.offset));
                }
                None => match Generator::bind(&item.expr, binder)? {
                    Some(generator) => {
                        let columns = generator.columns.clone();
                        (Output::Generated(generator), columns)
                    }
                    None => {
                        let bound = binder.bind(&item.expr)?;
                        (
                            Output::Computed(bound.expr),
                            vec![Column::named(format!("_c{item_index}"), bound.kind.known_type())],
                        )
                    }
                },
            };
        if !item.aliases.is_empty() && item.aliases.len() != columns.len() {
            let error = usage!(
                "{} returns {}, but AS names {}",
                item.source_text,
                pluralize(columns.len(), "column"),
                item.aliases.len()
            );
            return Err(error.with_statement_offset(item.expr.offset));
        }
        columns.iter_mut().zip(&item.aliases).for_each(|(column, alias)| column.name = Some(alias.clone()));
        outputs.push(output);
        schema.columns.extend(columns);
    }
    Ok((outputs, schema.with_distinct_names()))
}

impl Select {
    /// Returns the input columns that this operator reads, given the output columns that are read downstream. In both
    /// the argument and the result, `None` means all columns.
    pub fn get_required_columns(&self, downstream_columns: Option<Vec<usize>>) -> Option<Vec<usize>> {
        let passthrough_columns = match &self.outputs {
            None => downstream_columns?,
            Some(outputs) if outputs.iter().any(|output| matches!(output, Output::WholeRow)) => return None,
            Some(_) => Vec::new(),
        };
        Some(self.projection.columns().chain(passthrough_columns).collect())
    }

    pub fn is_identity(&self) -> bool {
        self.query.is_empty() && !self.is_filter()
    }

    pub fn only_copies_columns(&self) -> bool {
        let is_copy = |output: &Output| !matches!(output, Output::Computed(_) | Output::Generated(_));
        !self.is_filter() && self.outputs.iter().flatten().all(is_copy)
    }

    pub fn is_filter(&self) -> bool {
        self.condition.is_some() || !self.runtime_filters.is_empty()
    }

    /// Returns the input column that output `column` is a copy of. Returns `None` if it is computed, or if any
    /// expression depends on row ordinals.
    pub fn find_source_column(&self, column: usize) -> Option<usize> {
        if self.projection.needs_row_ordinals {
            return None;
        }
        let Some(outputs) = &self.outputs else { return Some(column) };
        let mut source_columns = Vec::new();
        for output in outputs {
            match output {
                Output::Field(field) => source_columns.push(Some(field.column)),
                Output::AdjacentFields(fields) => source_columns.extend(fields.iter().map(|field| Some(field.column))),
                Output::Computed(_) => source_columns.push(None),
                Output::WholeRow | Output::Generated(_) => break,
            }
        }
        *source_columns.get(column)?
    }

    /// Adds a runtime filter that drops the rows whose input `column` is not in `keys`.
    pub fn add_runtime_filter(&mut self, column: usize, keys: &Arc<IntSet>) {
        self.runtime_filters.add(self.projection.add_column(column), keys.clone());
    }
}
