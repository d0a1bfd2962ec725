//! Reads the row groups of a Parquet file.

use std::io::BufReader;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields};
use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::runtime::resources::MB;
use hpipe_core::value::{SessionZone, Type, ZoneRules};
use hpipe_expr::ColumnStatistics;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{self, ParquetRecordBatchReader};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema};
use parquet::basic::{ConvertedType, LogicalType, SortOrder, Type as Physical};
use parquet::column::page::{PageIterator, PageReader};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};

use super::paged_column::PagedColumn;
use super::parquet_depth::read_validated_footer;
use super::parquet_pages::DataPageReader;
use super::parquet_plain::ValueLayout;
use super::parquet_schema::{create_leaf_builder, replace_leaves};
use super::row_groups::{ChunkSource, Decoder, RowGroups, SizeEstimate, convert_library_error, replace_leaf_types};
use super::times::{Calendar, INT96_LEN};
use super::values::{ValueReader, convert_arrow_type};
use crate::store::SequentialReader;

pub struct ParquetFile {
    chunk_source: Arc<ChunkSource>,
    metadata: ParquetMetaData,
    /// The schema used for decoding, in which text and INT96 are raw bytes. `fields` is its Arrow equivalent.
    schema: SchemaDescriptor,
    fields: Fields,
    columns: Vec<Column>,
    /// The index of each column's first leaf, followed by the total leaf count.
    first_leaf_indices: Vec<usize>,
    value_reader: ValueReader,
}

impl ParquetFile {
    pub fn open(chunk_source: ChunkSource) -> Result<Self> {
        let metadata = match read_validated_footer(&chunk_source)? {
            Some(footer) => ParquetMetaDataReader::decode_metadata(&footer),
            // The last 8 bytes (footer length and magic number) are invalid. Let the `parquet` crate parse them, to
            // produce a specific error.
            None => ParquetMetaDataReader::new().parse_and_finish(&chunk_source),
        };
        let metadata = metadata.map_err(convert_library_error)?;
        let stored_schema = metadata.file_metadata().schema_descr();
        // Decodes text and INT96 as raw bytes: the `parquet` crate rejects text that is not UTF-8, and INT96 overflows
        // outside the years 1677 to 2262.
        let schema = replace_leaves(stored_schema, |leaf| match leaf.get_physical_type() {
            Physical::INT96 => Some(create_leaf_builder(leaf, Physical::FIXED_LEN_BYTE_ARRAY).with_length(INT96_LEN)),
            Physical::BYTE_ARRAY if leaf.get_basic_info().converted_type() != ConvertedType::DECIMAL => {
                Some(create_leaf_builder(leaf, Physical::BYTE_ARRAY))
            }
            _ => None,
        });
        let schema = schema.map_err(convert_library_error)?;
        let converted_schema = parquet_to_arrow_schema(&schema, None).map_err(convert_library_error)?;
        let mut leaves = stored_schema.columns().iter();
        let to_column = |field: &FieldRef| {
            let ty =
                convert_arrow_type(field.data_type(), &mut || leaves.next().and_then(|leaf| get_original_type(leaf)));
            Column::named(field.name(), (!field.data_type().is_null()).then_some(ty))
        };
        let columns = converted_schema.fields().iter().map(to_column).collect();
        let starts_column =
            |leaf: &usize| *leaf == 0 || schema.get_column_root_idx(*leaf) != schema.get_column_root_idx(leaf - 1);
        let first_leaf_indices =
            (0..schema.num_columns()).filter(starts_column).chain([schema.num_columns()]).collect();
        let fields = converted_schema.fields().iter().map(with_binary_views).collect();
        // As in Hive, an INT96 with no recorded zone is an instant only if parquet-mr has written it.
        let session_zone = SessionZone::get();
        let is_instant = is_from_parquet_mr(metadata.file_metadata());
        let writer_zone = find_property(metadata.file_metadata(), "writer.time.zone")
            .or(session_zone.as_ref().filter(|_| is_instant).map(|zone| zone.name.as_str()));
        let value_reader = ValueReader {
            instant_zone: session_zone.as_ref().map(|zone| zone.rules.clone()),
            calendar: if has_legacy_calendar(metadata.file_metadata()) {
                Calendar::ProbablyJulian
            } else {
                Calendar::Gregorian
            },
            int96_zone: writer_zone.map(|name| ZoneRules::parse(name.as_bytes())).transpose()?,
        };
        Ok(Self {
            chunk_source: Arc::new(chunk_source),
            metadata,
            schema,
            fields,
            columns,
            first_leaf_indices,
            value_reader,
        })
    }

    fn iter_leaves(&self, columns: &[usize]) -> impl Iterator<Item = usize> {
        columns.iter().flat_map(|&column| self.first_leaf_indices[column]..self.first_leaf_indices[column + 1])
    }
}

/// The type of a leaf that is decoded as raw bytes, from its original physical or logical type.
fn get_original_type(leaf: &ColumnDescriptor) -> Option<Type> {
    match (leaf.physical_type(), leaf.converted_type()) {
        (Physical::INT96, _) => Some(Type::Timestamp),
        (_, ConvertedType::UTF8 | ConvertedType::ENUM | ConvertedType::JSON) => Some(Type::String),
        _ => matches!(leaf.logical_type_ref(), Some(LogicalType::Uuid)).then_some(Type::String),
    }
}

/// Replaces `Binary` with `BinaryView`. Views reference pages and dictionaries, so repeated text is not copied.
fn with_binary_views(field: &FieldRef) -> FieldRef {
    replace_leaf_types(field, &|data_type| (*data_type == DataType::Binary).then_some(DataType::BinaryView))
}

fn find_property<'a>(file: &'a FileMetaData, key: &str) -> Option<&'a str> {
    let pair = file.key_value_metadata()?.iter().find(|pair| pair.key == key)?;
    Some(pair.value.as_deref().unwrap_or_default())
}

fn is_from_parquet_mr(file: &FileMetaData) -> bool {
    file.created_by().is_some_and(|writer| writer.starts_with("parquet-mr"))
}

/// Whether the metadata of `file` indicates a writer that uses the Julian-Gregorian hybrid calendar.
fn has_legacy_calendar(file: &FileMetaData) -> bool {
    let get_property = |key: &str| find_property(file, key);
    let has_int96 = file.schema_descr().columns().iter().any(|column| column.physical_type() == Physical::INT96);

    let has_legacy_property =
        ["legacyDateTime", "legacyINT96"].iter().any(|key| get_property(&format!("org.apache.spark.{key}")).is_some());
    match (get_property("org.apache.spark.version"), get_property("writer.date.proleptic")) {
        (Some(version), _) => {
            has_legacy_property || version.starts_with("2.") || (has_int96 && version.starts_with("3.0."))
        }
        (None, Some(is_proleptic)) => is_proleptic == "false",
        // Early versions of Hive and Spark wrote INT96 and did not record their calendar.
        (None, None) => {
            is_from_parquet_mr(file)
                && (has_int96 || get_property("org.apache.spark.sql.parquet.row.metadata").is_some())
        }
    }
}

impl RowGroups for ParquetFile {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn get_value_reader(&self) -> &ValueReader {
        &self.value_reader
    }

    fn get_row_counts(&self) -> Vec<usize> {
        self.metadata.row_groups().iter().map(|group| group.num_rows().max(0) as usize).collect()
    }

    /// The decoder of a leaf buffers one page and one dictionary, which writers limit to about 1 MB each.
    fn estimate_sizes(&self, group: usize, columns: &[usize]) -> SizeEstimate {
        let get_leaf_size =
            |leaf| self.metadata.row_group(group).column(leaf).uncompressed_size().clamp(0, 1 << 40) as usize;
        SizeEstimate {
            decoded_bytes: self.iter_leaves(columns).map(get_leaf_size).sum(),
            decoder_bytes: self.iter_leaves(columns).map(|leaf| get_leaf_size(leaf).min(2 * MB)).sum(),
            is_held_to_end: false,
        }
    }

    fn get_value_range(&self, group: usize, column: usize) -> ColumnStatistics {
        let group = self.metadata.row_group(group);
        let leaf = self.first_leaf_indices[column];
        let Some(statistics) = group.column(leaf).statistics() else { return ColumnStatistics::default() };
        let descriptor = group.column(leaf).column_descr();
        let ty = self.columns[column].ty.unwrap_or(Type::String);
        // Old writers compared byte arrays and unsigned integers as signed values, so those statistics are unusable.
        let has_numeric_physical_type =
            !matches!(descriptor.physical_type(), Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY);
        let has_valid_sort_order = match descriptor.sort_order() {
            SortOrder::SIGNED => has_numeric_physical_type,
            SortOrder::UNSIGNED => {
                !statistics.is_min_max_deprecated() && descriptor.physical_type() == Physical::BYTE_ARRAY
            }
            _ => false,
        };
        let converter = if has_valid_sort_order {
            StatisticsConverter::from_column_index(leaf, &self.fields[column], &self.schema).ok()
        } else {
            None
        };
        let read_bound = |is_min: bool| {
            let converter = converter.as_ref()?;
            let bounds =
                if is_min { converter.row_group_mins([group]) } else { converter.row_group_maxes([group]) }.ok()?;
            self.value_reader.read_value(&bounds, 0, ty).ok().map(|value| value.to_static())
        };

        let null_count = statistics.null_count_opt();
        ColumnStatistics {
            min: read_bound(true).unwrap_or_default(),
            max: read_bound(false).unwrap_or_default(),
            is_all_null: null_count == Some(group.num_rows() as u64),
            has_no_null: null_count == Some(0),
        }
    }

    fn create_paged_column(&self, group: usize, column: usize, leaf_offset: usize, ty: Type) -> Option<PagedColumn> {
        let group = self.metadata.row_group(group);
        let chunk = group.columns().get(self.first_leaf_indices[column] + leaf_offset)?.clone();
        let layout = ValueLayout::find(&chunk, ty)?;
        let (source, row_count) = (self.chunk_source.clone(), group.num_rows().max(0) as usize);
        let open_reader = move || {
            let pages = open_pages(&source, &chunk, row_count).map_err(convert_library_error)?;
            Ok(DataPageReader::new(pages, layout, chunk.column_descr().max_def_level() as u32))
        };
        Some(PagedColumn::new(Box::new(open_reader), row_count))
    }

    fn create_decoder(&self, group: usize, columns: &[usize], batch_rows: usize) -> Result<Decoder> {
        let mask = ProjectionMask::leaves(&self.schema, self.iter_leaves(columns));
        let levels =
            parquet_to_arrow_field_levels(&self.schema, mask, Some(&self.fields)).map_err(convert_library_error)?;
        let reader = ParquetRecordBatchReader::try_new_with_row_groups(
            &levels,
            &SingleRowGroup { file: self, row_group: self.metadata.row_group(group) },
            batch_rows,
            None,
        );
        Ok(Box::new(reader.map_err(convert_library_error)?.map(|batch| batch.map_err(convert_library_error))))
    }
}

fn open_pages(
    source: &Arc<ChunkSource>,
    chunk: &ColumnChunkMetaData,
    row_count: usize,
) -> parquet::errors::Result<Box<dyn PageReader>> {
    let (start, len) = chunk.byte_range();
    let prefetching_source = source.0.with_prefetch(start..start.saturating_add(len), 2 * MB);
    let source = prefetching_source.map_or_else(|| source.clone(), |source| Arc::new(ChunkSource(source)));
    Ok(Box::new(SerializedPageReader::new(source, chunk, row_count, None)?))
}

struct SingleRowGroup<'a> {
    file: &'a ParquetFile,
    row_group: &'a RowGroupMetaData,
}

impl arrow_reader::RowGroups for SingleRowGroup<'_> {
    fn num_rows(&self) -> usize {
        self.row_group.num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> parquet::errors::Result<Box<dyn PageIterator>> {
        let pages = open_pages(&self.file.chunk_source, self.row_group.column(leaf), self.num_rows())?;
        Ok(Box::new(SingleColumnChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.row_group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.file.metadata
    }
}

struct SingleColumnChunk(Option<Box<dyn PageReader>>);

impl Iterator for SingleColumnChunk {
    type Item = parquet::errors::Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for SingleColumnChunk {}

impl Length for ChunkSource {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for ChunkSource {
    type T = BufReader<SequentialReader>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.create_reader(start))
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.read_bytes(start, len as u64)?)
    }
}
