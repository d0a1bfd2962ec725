//! Reads the sources of an input as rows that conform to its `Layout`.

use std::collections::VecDeque;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{Batch, Column, Dialect, FieldRewriter, Format, Representation, Stream, is_same_name, rejects};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::resources::{Resources, get_open_file_budget};
use hpipe_core::runtime::stats::STATS;
use hpipe_core::value::nested::{HiveTextCodec, TimestampParser};
use hpipe_core::value::{self, Type, Value};
use hpipe_core::{failure, usage};
use hpipe_expr::{RowGroupFilter, convert_to_text};

use super::open::{Body, OpenedSource};
use super::schema_merge::create_field_reorderer;
use super::{BlankLines, Catalog, ColumnUse, Layout, Source};
use crate::format::{
    BinaryFile, ColumnSource, FieldCounts, JsonReader, LineFormat, ReadRequest, StorageFormat, TimestampFormats,
};
use crate::store::objects::MAX_CONCURRENT_REQUESTS;
use crate::store::{self};

/// Hive's virtual column, whose value is the URI of the row's file, or NULL for a stream.
pub const FILE_NAME_COLUMN: &str = "INPUT__FILE__NAME";

pub struct Input {
    pub layout: Arc<Layout>,
    pub catalog: Catalog,
    /// The sources opened to infer the layout, retained because a pipe cannot be reopened.
    opened_sources: Vec<Option<OpenedSource>>,
}

impl Input {
    pub fn open(mut catalog: Catalog, column_use: ColumnUse) -> Result<Self> {
        rejects::register_files(catalog.sources.iter().map(Source::name));
        let reads_file_name = catalog.options.reads_file_name
            || column_use.column_names.iter().any(|name| is_same_name(name, FILE_NAME_COLUMN));
        let (mut layout, opened_sources) = Layout::resolve(&catalog, column_use)?;
        let schema = &mut layout.format.schema;
        // A stored column with that name takes precedence. The virtual one is read like a partition column.
        if reads_file_name && !schema.columns.iter().any(|column| column.has_name(FILE_NAME_COLUMN)) {
            schema.columns.push(Column::named(FILE_NAME_COLUMN, Some(Type::String)));
            (schema.is_exact, schema.header_line) = (!schema.has_no_rows, None);
            layout.has_file_name_column = true;
            for source in &mut catalog.sources {
                source.partition.push(source.path().map(|path| store::format_uri(path).into_encoded_bytes()));
            }
        }
        Ok(Self { layout: Arc::new(layout), catalog, opened_sources })
    }

    /// Creates an input from a subset of the `sources` whose `layout` another process has resolved.
    pub fn from_sources(layout: Arc<Layout>, sources: Vec<Source>, table: Option<crate::table::Manifest>) -> Self {
        Self { layout, catalog: Catalog::from_sources(sources, table), opened_sources: Vec::new() }
    }

    pub fn format(&self) -> &Format {
        &self.layout.format
    }

    /// Adds the input's size to the total of the progress bar.
    pub fn record_expected_bytes(&self) {
        STATS.bytes_expected.add(self.catalog.total_size().unwrap_or(0) as usize);
    }

    /// Estimates the total row count from the footer of the largest file. Returns `None` unless that file is columnar.
    pub fn estimate_row_count(&self) -> Result<Option<f64>> {
        let Some(source) = self.catalog.sources.iter().max_by_key(|source| source.size) else { return Ok(None) };
        let Body::Binary(file, _) = OpenedSource::new(source, &self.layout.header_reader)?.body else {
            return Ok(None);
        };
        let sizes = self.catalog.total_size().zip(source.size);
        Ok(sizes.map(|(total_bytes, file_bytes)| {
            file.estimate_row_count() as f64 * total_bytes as f64 / file_bytes.max(1) as f64
        }))
    }

    pub fn has_escaped_quotes(&self) -> bool {
        self.catalog.options.has_escaped_quotes()
    }

    /// Rejects a text format option that would be ignored because all `inputs` are self-describing.
    pub fn validate_text_options(inputs: &[&Self]) -> Result<()> {
        let find_ignored_option = |input: &&Self| {
            let Catalog { tables, sources, options, .. } = &input.catalog;
            let layout = &input.layout;
            let table_dialect =
                tables.first().and_then(|table| table.manifest.as_ref()).map(|manifest| &manifest.dialect);
            let table_dialect = if sources.iter().all(|source| source.has_manifest) { table_dialect } else { None };
            let explicit_typed_line =
                layout.typed_line.as_ref().filter(|typed| !typed.is_implicit && sources.len() == 1);
            match table_dialect.or(explicit_typed_line.map(|typed| &typed.dialect)) {
                _ if !layout.storage.is_text() => options
                    .find_conflicting_option(None)
                    .or((options.decimal_separator == Some(b',')).then_some("--decimal-comma")),
                dialect => options.find_conflicting_option(Some(dialect?)),
            }
        };
        match inputs.iter().map(find_ignored_option).collect::<Option<Vec<_>>>().as_deref() {
            Some([option, ..]) => Err(usage!("the input describes itself, and so does not take {option}")),
            _ => Ok(()),
        }
    }

    /// Removes the sources for which `is_needed` is false.
    pub(super) fn retain_sources(&mut self, is_needed: impl Fn(&Source) -> bool) {
        let mut sources = self.catalog.sources.iter();
        self.opened_sources.retain(|_| sources.next().is_some_and(&is_needed));
        self.catalog.sources.retain(is_needed);
    }

    /// Returns one reader for each source, and moves the sources that are already open into them.
    pub fn create_source_readers(&mut self) -> Vec<SourceReader> {
        let mut opened_sources = std::mem::take(&mut self.opened_sources).into_iter();
        let create_reader = |source: &Source| SourceReader {
            opened: opened_sources.next().flatten(),
            ..SourceReader::new(self.layout.clone(), source.clone())
        };
        self.catalog.sources.iter().map(create_reader).collect()
    }

    /// Concatenates the rows of all sources. If `accepts_typed_blocks` is set, columnar sources yield typed blocks that
    /// have no text.
    pub fn read(&mut self, accepts_typed_blocks: bool, resources: &Resources) -> Stream {
        let mut pending_readers = VecDeque::from(self.create_source_readers());
        let reader_resources = resources.clone();
        let mut open_streams: VecDeque<Result<Stream>> = VecDeque::new();
        let is_binary = self.layout.storage.is_binary();
        let concurrency = resources
            .thread_count
            .min(get_open_file_budget() / 8)
            .clamp(1, if is_binary { 1 } else { 1 + resources.memory_budget_bytes / (16 << 20) });
        let rows = Stream::concat_lazily(move || {
            for reader in pending_readers.iter_mut().take(MAX_CONCURRENT_REQUESTS) {
                reader.source.start_prefetch()?;
            }
            // Each compressed file is decoded on a dedicated thread, so up to `concurrency` files are opened in
            // advance.
            while let Some(reader) = pending_readers.pop_front_if(|reader| {
                open_streams.is_empty() || (open_streams.len() < concurrency && reader.source.size.is_some())
            }) {
                open_streams.push_back(reader.create_stream(
                    accepts_typed_blocks,
                    &reader_resources,
                    reader_resources.read_ahead_bytes() / concurrency,
                ));
            }
            open_streams.pop_front().transpose()
        });
        let get_size = |source: &Source| source.byte_range().map(|bytes| bytes.end - bytes.start);
        let size = self.catalog.sources.iter().map(get_size).sum::<Option<u64>>();
        let rows = rows.with_size_hint(
            size.map_or(Stream::UNKNOWN_SIZE, |size| if is_binary { size * COLUMNAR_EXPANSION_RATIO } else { size }),
        );
        let rows = if is_binary { rows.with_slow_start() } else { rows };
        // With dictionary encoding, a few stored bytes can expand to any amount of text, so mark the stream as
        // expanding.
        if is_binary && !accepts_typed_blocks { rows.mark_expanding(resources) } else { rows }
    }
}

/// The estimated ratio of a columnar file's size as text to its stored size.
const COLUMNAR_EXPANSION_RATIO: u64 = 4;

/// Reads one source as rows that conform to `layout`.
pub struct SourceReader {
    pub layout: Arc<Layout>,
    pub source: Source,
    opened: Option<OpenedSource>,
}

impl SourceReader {
    pub fn new(layout: Arc<Layout>, source: Source) -> Self {
        Self { layout, source, opened: None }
    }

    /// Makes the reader yield only the data columns, as they are stored in the file.
    #[must_use]
    pub fn without_partition_columns(mut self) -> Self {
        self.source.partition.clear();
        let layout = Arc::make_mut(&mut self.layout);
        layout.format.schema.columns.truncate(layout.data_column_count);
        layout.projected_columns = layout.discards_content.then(|| (0..layout.data_column_count).collect());
        self
    }

    /// Returns the file's current version if it can be split into byte ranges. A columnar file is splittable only if
    /// `by_row_groups` is set.
    pub fn get_splittable_version(&self, by_row_groups: bool) -> Result<Option<super::file_version::FileVersion>> {
        let whole_file = self.source.with_range(self.source.size.map(|size| 0..size), None);
        Ok(OpenedSource::new(&whole_file, &self.layout.header_reader)?.get_splittable_version(by_row_groups))
    }

    pub fn read(self, resources: &Resources) -> Result<Stream> {
        self.create_stream(false, resources, resources.read_ahead_bytes())
    }

    fn create_stream(
        mut self,
        accepts_typed_blocks: bool,
        resources: &Resources,
        read_ahead_bytes: usize,
    ) -> Result<Stream> {
        let opened =
            self.opened.take().map_or_else(|| OpenedSource::new(&self.source, &self.layout.header_reader), Ok)?;
        STATS.files_read.add(usize::from(self.source.range.as_ref().is_none_or(|range| range.start == 0)));
        let rows = match opened.body {
            Body::Binary(file, _) if accepts_typed_blocks => self.read_binary(file, resources)?,
            Body::Binary(file, _) => {
                convert_to_text(self.read_binary(file, resources)?, &self.layout.format, resources)
            }
            _ => self.read_text(opened, resources, read_ahead_bytes)?,
        };
        Ok(rows.map(|batch| STATS.rows_in.add(batch.block.len())))
    }

    fn read_binary(&self, file: Box<dyn BinaryFile>, resources: &Resources) -> Result<Stream> {
        let Self { layout, source, .. } = self;
        if file.columns().is_empty() {
            return Ok(Stream::from_blocks(Vec::new()));
        }
        let indices =
            layout.resolve_column_indices(file.columns(), source, true)?.into_iter().zip(layout.get_projection_mask());
        let data_columns =
            indices.zip(&layout.format.schema.columns).map(|((index, is_projected), column)| match index {
                Some(index) if is_projected => ColumnSource::Stored(index, column.ty),
                _ => ColumnSource::Constant(Value::Null),
            });
        let partition_values = source.partition.iter().zip(&layout.format.schema.columns[layout.data_column_count..]);
        let partition_columns =
            partition_values.map(|(text, column)| ColumnSource::Constant(parse_partition_value(text, column)));
        let columns = data_columns.chain(partition_columns).collect();
        let filter = layout.condition.as_ref().and_then(|condition| RowGroupFilter::new(condition, &layout.format));
        Ok(file.read(
            ReadRequest {
                columns,
                filter,
                needs_only_extremes: layout.needs_only_extremes,
                split: source.range.clone().zip(source.size),
            },
            resources,
        ))
    }

    fn read_text(&self, mut opened: OpenedSource, resources: &Resources, read_ahead_bytes: usize) -> Result<Stream> {
        let Self { layout, source, .. } = self;
        let Format { schema, dialect, lenient, .. } = &layout.format;
        let mut source_dialect = opened.dialect();
        let target_dialect = dialect.clone();
        let has_typed_line = opened.preamble.typed_line.is_some();
        let normalizer = &mut opened.preamble.normalizer;
        let mut rows = if opened.storage == StorageFormat::Jsonl {
            if !schema.is_exact && !schema.has_no_rows {
                return Err(failure!("{}: JSON lines cannot follow rows whose columns have no names", source.name()));
            }
            normalizer.blank_lines = BlankLines::Skip;
            let mut columns = schema.columns[..layout.data_column_count].to_vec();
            source.serde.rename_to_json_keys(&mut columns);
            let are_columns_inferred =
                columns.iter().all(|column| matches!(column.representation, Representation::Json(_)));
            let rejects_unknown_keys =
                are_columns_inferred && layout.projected_columns.is_none() && !layout.discards_content;
            let reader = JsonReader::new(
                &columns,
                layout.get_projection_mask(),
                rejects_unknown_keys,
                *lenient,
                resources.max_batch_bytes(),
            );
            opened.into_lines(source, resources, read_ahead_bytes)?.apply(reader)
        } else if let Some(line_format) = LineFormat::new(&source.serde, &source.dialect)? {
            normalizer.blank_lines = layout.blank_lines;
            source_dialect = Dialect::lossless();
            let column_count = layout.data_column_count;
            let [min_count, max_count] = source.field_count_range.unwrap_or([column_count, column_count]);
            let counts = FieldCounts { column_count, allowed_counts: min_count..=max_count, lenient: *lenient };
            opened
                .into_lines(source, resources, read_ahead_bytes)?
                .map(move |batch| line_format.decode_rows(batch, &counts))
        } else {
            let file_columns = opened.preamble.columns.as_deref();
            let column_indices = file_columns
                .map(|file_columns| layout.resolve_column_indices(file_columns, source, false))
                .transpose()?;
            // No reordering is needed if the mapping is the identity.
            let column_indices = column_indices
                .filter(|indices| !indices.iter().copied().eq((0..file_columns.map_or(0, <[_]>::len)).map(Some)));
            normalizer.column_count = Some(file_columns.map_or(layout.data_column_count, <[_]>::len))
                .filter(|&column_count| schema.is_exact && column_count > 0);
            (normalizer.blank_lines, normalizer.field_count_range) = (layout.blank_lines, source.field_count_range);
            let rows = opened.into_lines(source, resources, read_ahead_bytes)?;
            match &column_indices {
                Some(column_indices) => rows.map(create_field_reorderer(column_indices, &source_dialect)),
                None => rows,
            }
        };
        let mut partition_suffix = Buffer::default();
        for value in &source.partition {
            partition_suffix.push(dialect.delimiter);
            let value = value.as_deref().map_or(Value::Null, |text| Value::Text(text.into()));
            dialect.write_value(&value, &mut partition_suffix).map_err(|error| error.context(source.name()))?;
        }
        let column_count = layout.data_column_count;
        rows = rows.map(move |batch| {
            convert_batch(batch, &source_dialect, &target_dialect, column_count);
            append_to_rows(batch, &partition_suffix);
        });
        let formats = source.serde.timestamp_formats.as_deref().map(TimestampFormats::parse).transpose()?;
        let parse_timestamp =
            formats.map(|formats| -> TimestampParser { Arc::new(move |text| formats.parse_value(text)) });
        if let Some(parse) = &parse_timestamp {
            rows = FieldRewriter::for_timestamp_formats(&layout.format, parse.clone()).apply(rows);
        }
        let rows = match source.separators {
            Some(separators) if source.storage.is_text() && !has_typed_line => {
                let mut text_codec = HiveTextCodec::new(
                    separators,
                    source.dialect.null_marker(),
                    *lenient,
                    source.serde.is_binary_base64,
                );
                text_codec.parse_timestamp = parse_timestamp;
                FieldRewriter::for_hive_text_decoding(&layout.format, text_codec).apply(rows)
            }
            _ => rows,
        };
        // Validate types in the scan: a copied value is never parsed later, and a row has no source location after a
        // sort.
        let validates_types =
            layout.header_reader.options.infers_types || (rejects::is_enabled() && layout.projected_columns.is_none());
        Ok(if validates_types {
            FieldRewriter::for_validation(&layout.get_projected_format()).apply(rows)
        } else {
            rows
        })
    }
}

/// Parses `text` as the type of `column` if the value prints as the same text, and otherwise keeps it as text.
fn parse_partition_value(text: &Option<Vec<u8>>, column: &Column) -> Value<'static> {
    let Some(text) = text else { return Value::Null };
    match column.ty.and_then(|ty| value::parse(ty, text)) {
        Some(value) if value.as_borrowed().into_text().as_deref() == Some(text) => value.to_static(),
        _ => Value::Text(text.clone().into()),
    }
}

fn append_to_rows(batch: &mut Batch, suffix: &Buffer) {
    if suffix.is_empty() {
        return;
    }
    batch.scratch_rows.clear();
    for row in 0..batch.block.len() {
        let (padded, len) = batch.block.rows.padded(row);
        batch.scratch_rows.data.extend_padded(padded, len - 1);
        batch.scratch_rows.data.extend_padded(suffix.padded(), suffix.len());
        batch.scratch_rows.data.push(b'\n');
        batch.scratch_rows.finish_item();
    }
    batch.swap_in_scratch_rows();
}
