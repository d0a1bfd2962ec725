//! Parses `--partition-by`, and resolves it to partition columns and directories.

use std::path::PathBuf;

use hpipe_core::error::{Result, quote_value};
use hpipe_core::key::{KeySpec, parse_keys};
use hpipe_core::row::{Column, Schema, unquote_name};
use hpipe_core::syntax::Parser;
use hpipe_core::value::{self, Type};
use hpipe_core::{failure, usage};
use hpipe_storage::table::names::{DEFAULT_PARTITION, format_partition_directory};

pub const NO_DATA_COLUMN_MESSAGE: &str = "--partition-by takes every column, which leaves none for the files";

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub enum PartitionSpec {
    Static { name: String, ty: Option<Type>, value: String },
    Dynamic { column: String, ty: Option<Type>, name: Option<String> },
}

impl PartitionSpec {
    pub fn dynamic_column(&self) -> Option<&str> {
        if let Self::Dynamic { column, .. } = self { Some(unquote_name(column)) } else { None }
    }

    /// If the dynamic column contains `(`, as a function call does, parses it as a list of one key. An input column can
    /// also have such a name, so the caller must check for one.
    pub fn parse_as_call(&self) -> Option<Vec<KeySpec>> {
        let Self::Dynamic { column, .. } = self else { return None };
        column.contains('(').then(|| parse_keys(std::slice::from_ref(column)).ok()).flatten()
    }

    pub fn is_static(&self) -> bool {
        matches!(self, Self::Static { .. })
    }
}

/// Parses `spec_lists` such as `pt=20121023, online, 2 as day`.
pub fn parse_partition_specs(spec_lists: &[String]) -> Result<Vec<PartitionSpec>> {
    let parse_list = |list: &String| {
        let mut parser = Parser::new(list);
        let specs = parser.parse_comma_separated(parse_spec)?;
        parser.expect_end("a comma")?;
        Ok(specs)
    };
    let specs = spec_lists.iter().map(parse_list).collect::<Result<Vec<_>>>();
    Ok(specs.map_err(|error| error.context("--partition-by"))?.concat())
}

fn parse_spec(parser: &mut Parser) -> Result<PartitionSpec> {
    let parse_typed_name = |parser: &mut Parser| {
        let is_name_end = |parser: &mut Parser, has_started| {
            parser.is_at_any(&[",", ":", "="]) || (has_started && parser.is_at("as"))
        };
        let name = parser.consume_text_until(is_name_end).to_owned();
        Ok((
            name,
            parser
                .consume(":")
                .then(|| parser.consume_text_until(is_name_end).parse::<Type>().map(Type::to_physical))
                .transpose()?,
        ))
    };
    let (column, ty): (String, Option<Type>) = parse_typed_name(parser)?;
    if parser.consume("=") {
        let value = parser.consume_text_until(|parser, _| parser.is_at(","));
        let unquoted = ['\'', '"'].iter().find_map(|&quote| value.strip_circumfix(quote, quote));
        return Ok(PartitionSpec::Static { name: column, ty, value: unquoted.unwrap_or(value).into() });
    }
    let (name, alias_type) = parser.consume("as").then(|| parse_typed_name(parser)).transpose()?.unzip();
    Ok(PartitionSpec::Dynamic { column, ty: ty.or(alias_type.flatten()), name })
}

#[derive(Clone, Default)]
pub struct Partitioning {
    /// The partition columns: static, then dynamic.
    pub columns: Vec<Column>,
    /// The directory path of the static partition values, relative to the table.
    pub static_prefix: PathBuf,
    /// The input column index of each dynamic partition column.
    pub dynamic_column_indexes: Vec<usize>,
}

impl Partitioning {
    /// Resolves `specs` against the input `schema`. `existing_columns` are the table's current partition columns.
    pub fn bind(specs: &[PartitionSpec], schema: &Schema, existing_columns: &[Column]) -> Result<Self> {
        let mut partitioning = Self::default();
        for spec in specs {
            partitioning.add_column(spec, schema, existing_columns).map_err(|error| error.context("--partition-by"))?;
        }
        Ok(partitioning)
    }

    fn add_column(&mut self, spec: &PartitionSpec, schema: &Schema, existing_columns: &[Column]) -> Result<()> {
        let (name, ty) = match spec {
            PartitionSpec::Static { name, .. } if !self.dynamic_column_indexes.is_empty() => {
                return Err(usage!("static {name} must come before the dynamic columns"));
            }
            PartitionSpec::Static { name, value, .. } if value.is_empty() => {
                return Err(usage!("{name} has an empty value"));
            }
            PartitionSpec::Static { name, ty, .. } => (name.clone(), *ty),
            PartitionSpec::Dynamic { column, ty, name } => {
                let index = schema.resolve_column(column)?;
                self.dynamic_column_indexes.push(index);
                let default_name = if schema.has_no_rows && column.parse::<usize>().is_err() {
                    column.clone()
                } else {
                    schema.name(index)
                };
                (name.clone().unwrap_or(default_name), ty.or(schema.column(index).ty.map(Type::to_physical)))
            }
        };
        let name = unquote_name(&name).to_lowercase();
        if name.is_empty() || name.starts_with(['_', '.']) {
            return Err(usage!(
                "Hive would skip a directory for a column called \"{name}\"; give it another name with `as`"
            ));
        }
        if self.columns.iter().any(|column| column.has_name(&name)) {
            return Err(usage!("{name} is given twice"));
        }
        // Reuse the existing name's case. Spark preserves case, and `day=1` must not be created next to `Day=1`.
        let existing = existing_columns.iter().find(|column| column.has_name(&name)).cloned().unwrap_or_default();
        let column = Column::named(existing.name.unwrap_or(name), ty.or(existing.ty));
        if let PartitionSpec::Static { value, .. } = spec {
            self.static_prefix.push(format_directory_name(&column, value.as_bytes(), false)?);
        }
        self.columns.push(column);
        Ok(())
    }

    /// Returns the relative directory of the partition whose dynamic columns have `values`.
    pub fn build_path(&self, values: &[impl AsRef<[u8]>], lenient: bool) -> Result<PathBuf> {
        let column_values = self.columns[self.columns.len() - self.dynamic_column_indexes.len()..].iter().zip(values);
        column_values
            .map(|(column, value)| format_directory_name(column, value.as_ref(), lenient))
            .try_fold(self.static_prefix.clone(), |path, directory| Ok(path.join(directory?)))
    }

    /// Maps the index of an input column to its index after the dynamic partition columns are removed. Returns `None`
    /// for a dynamic partition column.
    pub fn to_data_index(&self, input_index: usize) -> Option<usize> {
        (!self.dynamic_column_indexes.contains(&input_index)).then(|| {
            input_index - self.get_sorted_dynamic_columns().iter().filter(|&&removed| removed < input_index).count()
        })
    }

    /// Maps a data column index to its input column index; the inverse of `to_data_index`.
    pub fn to_input_index(&self, data_index: usize) -> usize {
        self.get_sorted_dynamic_columns()
            .iter()
            .fold(data_index, |input_index, &removed| input_index + usize::from(removed <= input_index))
    }

    /// The input indices of the dynamic partition columns, sorted and deduplicated.
    pub fn get_sorted_dynamic_columns(&self) -> Vec<usize> {
        std::collections::BTreeSet::from_iter(self.dynamic_column_indexes.iter().copied()).into_iter().collect()
    }

    pub fn remove_dynamic_columns(&self, input_schema: &Schema) -> Result<Schema> {
        if self.dynamic_column_indexes.is_empty() {
            return Ok(input_schema.clone());
        }
        let retained =
            input_schema.columns.iter().enumerate().filter(|(index, _)| !self.dynamic_column_indexes.contains(index));
        let columns: Vec<Column> = retained.map(|(_, column)| column.clone()).collect();
        if columns.is_empty() && input_schema.is_exact {
            return Err(usage!("{NO_DATA_COLUMN_MESSAGE}"));
        }
        Ok(Schema { columns, ..input_schema.clone() }.without_source_header())
    }

    pub fn validate_distinct_names(&self, data_schema: &Schema) -> Result<()> {
        let mut column_names = self.columns.iter().filter_map(|column| column.name.as_deref());
        match column_names.find(|name| data_schema.columns.iter().any(|column| column.has_name(name))) {
            Some(name) => {
                Err(usage!("{name} would be both a partition column and a data column; drop one, or use another name"))
            }
            None => Ok(()),
        }
    }
}

fn format_directory_name(column: &Column, value: &[u8], lenient: bool) -> Result<std::ffi::OsString> {
    let name = column.name.as_deref().unwrap_or_default();
    if let Some(ty) = column.ty
        && !lenient
        && value != DEFAULT_PARTITION
        && value::parse(ty, value).is_none()
    {
        return Err(failure!("partition {name}: {} is not {}", quote_value(value), ty.format_with_article()));
    }
    format_partition_directory(name, value)
}
