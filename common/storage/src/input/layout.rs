//! Resolves the schema and dialect that all sources of an input must conform to.

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::{Column, Dialect, Format, Representation, Schema, Style, is_same_name};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::Type;
use hpipe_expr::Expr;
use serde::{Deserialize, Serialize};

use super::explicit_columns::{apply_explicit_columns, apply_explicit_types};
use super::header_reader::HeaderReader;
use super::open::OpenedSource;
use super::schema_merge::merge_schemas;
use super::type_sample::infer_column_types;
use super::{BlankLines, Catalog, FILE_NAME_COLUMN, ReadOptions, Source};
use crate::format::{StorageFormat, TypedLine};
use crate::table::describe_columns;

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    /// Data columns first, then partition columns.
    pub format: Format,
    pub data_column_count: usize,
    /// The default dialect of the output.
    pub output_dialect: Dialect,
    /// The storage format of the first non-empty file.
    pub storage: StorageFormat,
    pub typed_line: Option<TypedLine>,
    /// Whether reading discards part of the files, such as a title or a stored copy of a partition column.
    pub discards_content: bool,
    /// Whether the last column is the virtual `FILE_NAME_COLUMN`.
    pub has_file_name_column: bool,
    pub(super) header_reader: HeaderReader,
    /// The data columns before `--columns` is applied, against which each file's columns are matched by name.
    pub(super) source_columns: Option<Vec<Column>>,
    pub(super) blank_lines: BlankLines,
    /// The indices of the columns that the command reads, or `None` for all. Readers may leave other columns empty.
    #[serde(skip)]
    pub projected_columns: Option<Vec<usize>>,
    /// A pushed-down predicate. Readers may skip rows that do not satisfy it.
    #[serde(skip)]
    pub condition: Option<Expr>,
    /// Whether only each column's minimum and maximum matter, so that a reader may replace rows with those.
    pub needs_only_extremes: bool,
}

/// The references that the command makes to an input's columns.
#[derive(Clone, Default)]
pub struct ColumnUse {
    /// Whether the command references any column. If false, and the input has no partition columns, the scan retains
    /// blank lines.
    pub references_any_column: bool,
    pub column_names: Vec<String>,
}

impl Layout {
    /// Infers the layout of `catalog`. Also returns the sources opened to do so, because a pipe cannot be reopened.
    pub(super) fn resolve(catalog: &Catalog, column_use: ColumnUse) -> Result<(Self, Vec<Option<OpenedSource>>)> {
        let options = &catalog.options;
        let is_partition = |name: &str| catalog.partition_columns.iter().any(|column| column.has_name(name));
        let explicit_names =
            options.columns.iter().flat_map(|schema| &schema.columns).filter_map(|column| column.name.clone());
        let referenced_names = column_use
            .column_names
            .into_iter()
            .chain(explicit_names)
            .filter(|name| {
                !is_partition(name) && !Schema::is_column_number(name) && !is_same_name(name, FILE_NAME_COLUMN)
            })
            .collect();
        let manifest_schema = get_manifest_schema(catalog)?;
        let mut header_reader = HeaderReader {
            options: options.clone(),
            referenced_names,
            samples_json_keys: manifest_schema.is_none() && options.columns.is_none(),
            samples_types: options.infers_types,
        };

        let mut opened =
            if manifest_schema.is_none() { open_until_non_empty(catalog, &header_reader)? } else { Vec::new() };
        let has_non_empty_source =
            opened.last().is_some_and(|file| file.as_ref().is_some_and(|file| file.preamble.column_count().is_some()));
        let schema_source = match &catalog.schema_source {
            Some(source) if !has_non_empty_source => Some(OpenedSource::new(source, &header_reader)?),
            _ => None,
        };
        let first_non_empty = if has_non_empty_source { opened.pop().flatten() } else { None };
        let sample = first_non_empty.as_ref().or(schema_source.as_ref());
        let is_first_source = opened.is_empty();
        let table_manifest = catalog.tables.first().and_then(|table| table.manifest.as_ref());
        let storage = sample.map(|sample| sample.storage).or(catalog.sources.first().map(|source| source.storage));
        let storage = storage.or(table_manifest.map(|table| table.format)).unwrap_or_default();
        let dialect = match (sample, catalog.sources.first(), table_manifest) {
            _ if !storage.is_text() => Dialect::lossless(),
            (Some(sample), ..) if is_first_source || sample.preamble.typed_line.is_some() => sample.dialect(),
            (_, Some(source), _) => source.dialect.clone(),
            (_, None, Some(manifest)) => manifest.dialect.clone(),
            (_, None, None) => options.resolve_dialect("".as_ref())?,
        };
        let typed_line = sample.and_then(|sample| sample.preamble.typed_line.clone());
        let mut file_schema = manifest_schema.or_else(|| sample.map(|sample| infer_schema(sample, &dialect)));
        let ambiguous_column_names: Vec<String> = sample
            .iter()
            .flat_map(|OpenedSource { preamble, .. }| {
                preamble
                    .ambiguous_point_columns
                    .iter()
                    .filter_map(|&index| preamble.columns.as_ref()?.get(index)?.name.clone())
            })
            .collect();
        if first_non_empty.is_some() {
            opened.push(first_non_empty);
        }
        if has_non_empty_source
            && let Some(file_schema) = &mut file_schema
            && file_schema.is_exact
            && (options.is_union || !storage.is_text())
        {
            merge_schemas(file_schema, catalog, &header_reader, &mut opened)?;
        }
        if options.infers_types
            && let Some(file_schema) = &mut file_schema
        {
            infer_column_types(file_schema, catalog, &header_reader, &mut opened)?;
            // As with an explicit `--columns`, every row must have these columns.
            file_schema.is_exact |= !file_schema.columns.is_empty();
        }
        (header_reader.samples_json_keys, header_reader.samples_types) = (false, false);

        let mut discards_content = catalog.sources.iter().any(|source| source.serde.validate_writable().is_err())
            || options.skip_lines > 0
            || options.comment.is_some()
            || options.encoding.is_some();
        if let Some(file_schema) = &mut file_schema {
            let column_count = file_schema.columns.len();
            file_schema.columns.retain(|column| !column.name.as_deref().is_some_and(is_partition));
            discards_content |= file_schema.columns.len() < column_count;
        }
        let source_columns = file_schema.as_ref().filter(|schema| schema.is_exact).map(|schema| schema.columns.clone());
        let (mut schema, data_column_count) = build_schema(file_schema, options, &catalog.partition_columns)?;
        let is_ambiguous =
            |column: &&mut Column| column.name.as_ref().is_some_and(|name| ambiguous_column_names.contains(name));
        for column in schema.columns.iter_mut().filter(is_ambiguous) {
            column.representation = Representation::AmbiguousPoint;
        }
        let has_partition_columns = data_column_count < schema.columns.len();
        let blank_lines = match (column_use.references_any_column || has_partition_columns, data_column_count) {
            (false, _) => BlankLines::Keep,
            (true, 2..) => BlankLines::Skip,
            (true, _) => BlankLines::SingleEmptyField,
        };
        let unquoted_style =
            if dialect.style == Style::Escaped || options.is_escaped { Style::Escaped } else { Style::Plain };
        let output_dialect = if catalog.starts_with_table
            || !storage.is_text()
            || (typed_line.is_some() && dialect == Dialect::lossless())
        {
            Dialect::tab_separated(unquoted_style)
        } else {
            dialect.clone()
        };
        let has_separators = catalog.sources.iter().any(|source| source.separators.is_some());
        let dialect = if has_separators && schema.has_nested_column() { dialect.with_json_support() } else { dialect };
        let are_values_representable = |source: &Source| {
            let mut values = source.partition.iter().flatten();
            !source.serde.has_field_encoding()
                && values.all(|value| dialect.write_text(value, &mut Buffer::default()).is_ok())
        };
        let dialect = if catalog.sources.iter().all(are_values_representable) { dialect } else { Dialect::lossless() };
        let format = Format {
            schema,
            dialect,
            lenient: options.lenient,
            is_reformattable: options.is_reformattable,
            message_style: options.message_style,
        };
        Ok((
            Self {
                format,
                data_column_count,
                output_dialect,
                storage,
                typed_line,
                discards_content,
                has_file_name_column: false,
                header_reader,
                source_columns,
                blank_lines,
                projected_columns: None,
                condition: None,
                needs_only_extremes: false,
            },
            opened,
        ))
    }

    pub fn is_partition_column(&self, column: usize) -> bool {
        (self.data_column_count..self.format.schema.columns.len()).contains(&column)
    }

    pub fn has_header(&self) -> bool {
        self.header_reader.options.has_header
    }

    /// Returns `format` with a type only for the data columns that the command reads.
    pub(super) fn get_projected_format(&self) -> Format {
        let mut format = self.format.clone();
        let mask = self.get_projection_mask().into_iter().chain(std::iter::repeat(false));
        for (column, is_projected) in format.schema.columns.iter_mut().zip(mask) {
            column.ty = column.ty.filter(|_| is_projected);
        }
        format
    }

    /// Returns, for each data column, whether the command reads it.
    pub(super) fn get_projection_mask(&self) -> Vec<bool> {
        let mut mask = vec![self.projected_columns.is_none(); self.data_column_count];
        for &column in self.projected_columns.iter().flatten().filter(|&&column| column < self.data_column_count) {
            mask[column] = true;
        }
        mask
    }
}

/// Opens sources until one has a header or a row, from which the columns can be inferred. Earlier sources stay open
/// only if they cannot be reopened.
fn open_until_non_empty(catalog: &Catalog, header_reader: &HeaderReader) -> Result<Vec<Option<OpenedSource>>> {
    let mut opened = Vec::new();
    for source in &catalog.sources {
        let file = OpenedSource::new(source, header_reader)?;
        if file.preamble.column_count().is_some() {
            opened.push(Some(file));
            break;
        }
        opened.push((!source.is_rereadable()).then_some(file));
        if source.storage == StorageFormat::Jsonl && !header_reader.samples_json_keys {
            break;
        }
    }
    Ok(opened)
}

fn infer_schema(OpenedSource { preamble, .. }: &OpenedSource, dialect: &Dialect) -> Schema {
    let schema =
        preamble.columns.clone().map_or_else(|| Schema::unnamed(preamble.column_count().unwrap_or(0)), Schema::exact);
    let header_line = if preamble.normalizer.dialect == *dialect { preamble.header_line.clone() } else { None };
    Schema { header_line, comments: preamble.comments.clone(), ..schema }
}

/// Applies `--columns` and `--decimal-comma` to `file_schema`, and appends `partition_columns`. Returns the schema and
/// the number of data columns.
fn build_schema(
    file_schema: Option<Schema>,
    options: &ReadOptions,
    partition_columns: &[Column],
) -> Result<(Schema, usize)> {
    let is_schema_unknown = file_schema.is_none() && options.columns.is_none();
    let mut partition_columns = partition_columns.to_vec();
    if let Some(explicit_schema) = &options.columns {
        apply_explicit_types(&mut partition_columns, explicit_schema);
    }
    let mut schema =
        apply_explicit_columns(file_schema.unwrap_or_default(), options.columns.as_ref(), &partition_columns)?;
    schema.has_no_rows = is_schema_unknown;
    if options.decimal_separator == Some(b',') {
        let may_hold_numbers = |column: &&mut Column| column.ty.is_none_or(|ty| ty.is_number() || ty == Type::String);
        for column in schema.columns.iter_mut().filter(may_hold_numbers) {
            column.representation = Representation::DecimalComma;
        }
    }
    let data_column_count = schema.columns.len();
    if !partition_columns.is_empty() {
        schema.columns.extend(partition_columns);
        schema = Schema { is_exact: !is_schema_unknown, ..schema }.without_source_header();
    }
    Ok((schema, data_column_count))
}

/// Returns the data columns from the first manifest that lists any. Fails if another table's columns are incompatible
/// with them.
fn get_manifest_schema(catalog: &Catalog) -> Result<Option<Schema>> {
    let mut manifests = catalog.tables.iter().filter_map(|table| {
        Some((&table.directory, table.manifest.as_ref().filter(|manifest| !manifest.get_known_columns().is_empty())?))
    });
    let Some((_, first)) = manifests.next() else { return Ok(None) };
    if let Some((directory, other)) =
        manifests.find(|(_, other)| !Column::are_compatible(first.get_known_columns(), other.get_known_columns()))
    {
        let [actual, expected] = [other, first].map(|manifest| describe_columns(manifest.get_known_columns()));
        return Err(failure!(
            "{}: its columns are ({actual}), but the first table's are ({expected})",
            directory.display()
        ));
    }
    Ok(Some(first.schema()))
}
