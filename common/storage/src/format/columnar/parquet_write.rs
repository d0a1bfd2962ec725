//! Writes Parquet with physical types that Hive 2 can read: INT96 for timestamps, and fixed-length byte arrays for
//! decimals.

use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::Type;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, FieldRef, Fields, Schema};
use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::row::Relation;
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::value::SessionZone;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, ConvertedType, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::parquet_column::FlatColumnWriter;
use super::parquet_schema::{create_leaf_builder, replace_leaves};
use super::row_groups::convert_library_error;
use super::times::INT96_LEN;
use super::write::{Encoder, EncodingJob, SinkWriter, build_arrow_fields, encode_rows};
use crate::codec::Codec;

const MAX_ENCODERS: usize = 16;
/// In the library's writer, a column whose dictionary exceeds this size falls back to PLAIN encoding, which is much faster to write.
const MAX_DICTIONARY_BYTES: usize = 64 * KB;

pub fn write(relation: Relation, codec: Option<Codec>, sink_writer: &SinkWriter, resources: &Resources) -> Result<()> {
    let mut types = relation.format.schema.columns.iter().map(Column::stored_type);
    if let Some(ty) = types.find(|ty| ty.contains(Type::is_union)) {
        return Err(usage!("Parquet cannot store {}; extract_union converts it", ty.format_with_article()));
    }
    // The `parquet` crate cannot encode INT96, so timestamps are encoded as 12-byte fixed-length arrays, and the chunk
    // metadata is then changed to INT96.
    let fields = build_arrow_fields(&relation.format.schema, &DataType::FixedSizeBinary(INT96_LEN));
    let is_int96 = |leaf: &parquet::schema::types::Type| {
        leaf.get_physical_type() == Physical::FIXED_LEN_BYTE_ARRAY
            && leaf.get_basic_info().converted_type() == ConvertedType::NONE
    };
    let schema = build_encoding_schema(&fields).and_then(|schema| {
        replace_leaves(&schema, |leaf| is_int96(leaf).then(|| create_leaf_builder(leaf, Physical::INT96)))
    });
    let schema = schema.map_err(convert_library_error)?;
    let properties = Arc::new(build_writer_properties(codec));
    let columns_per_encoder = fields.len().div_ceil(MAX_ENCODERS).max(1);
    let encoders = (0..fields.len()).step_by(columns_per_encoder).map(|first_column| {
        let columns = first_column..fields.len().min(first_column + columns_per_encoder);
        ColumnRangeEncoder::new(&fields, columns, &properties)
    });
    let mut encoders = Vec::from_iter(encoders);
    let mut file =
        SerializedFileWriter::new(sink_writer, schema.root_schema_ptr(), properties).map_err(convert_library_error)?;
    let mut append_row_group = |chunks: Vec<Vec<EncodedChunk>>| {
        let mut group = file.next_row_group()?;
        for (mut chunk, leaf) in chunks.into_iter().flatten().zip(schema.columns()) {
            if leaf.physical_type() == Physical::INT96 {
                let result = match &mut chunk {
                    EncodedChunk::Flat(_, result) => result,
                    EncodedChunk::General(chunk) => chunk.close_mut(),
                };
                result.metadata = retype_chunk_metadata(&result.metadata, leaf)?;
            }
            match chunk {
                EncodedChunk::Flat(bytes, result) => group.append_column(&bytes, result)?,
                EncodedChunk::General(chunk) => chunk.append_to_row_group(&mut group)?,
            }
        }
        group.close().map(drop)
    };
    encode_rows(
        relation,
        (&fields, SessionZone::get().as_deref()),
        &mut encoders,
        |chunks| append_row_group(chunks).map_err(convert_library_error),
        resources,
    )?;
    file.close().map(drop).map_err(convert_library_error)
}

fn build_writer_properties(codec: Option<Codec>) -> WriterProperties {
    let compression = match codec {
        None => Compression::UNCOMPRESSED,
        Some(Codec::Gzip) => Compression::GZIP(Default::default()),
        Some(Codec::Zstd) => Compression::ZSTD(Default::default()),
        Some(Codec::Lz4) => Compression::LZ4_RAW,
        Some(_) => Compression::SNAPPY,
    };
    // Without this property, Hive reads dates before 1582 in the Julian calendar.
    let mut properties = vec![KeyValue::new("writer.date.proleptic".into(), "true".to_owned())];
    let mut builder = WriterProperties::builder();
    if let Some(zone) = SessionZone::get() {
        properties.push(KeyValue::new("writer.time.zone".into(), zone.name.clone()));
        // Hive converts an INT96 from UTC only if the writer's name starts like this.
        builder = builder.set_created_by("parquet-mr-compatible hpipe".into());
    }
    builder
        .set_compression(compression)
        .set_dictionary_page_size_limit(MAX_DICTIONARY_BYTES)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_key_value_metadata(Some(properties))
        .build()
}

fn build_encoding_schema(fields: &Fields) -> Result<SchemaDescriptor, ParquetError> {
    let schema = ArrowSchemaConverter::new().schema_root("hive_schema").convert(&Schema::new(fields.clone()))?;
    replace_leaves(&schema, |leaf| {
        (leaf.get_basic_info().converted_type() == ConvertedType::DECIMAL).then(|| {
            create_leaf_builder(leaf, Physical::FIXED_LEN_BYTE_ARRAY)
                .with_length(compute_decimal_len(leaf.get_precision() as u32))
                .with_logical_type(leaf.get_basic_info().logical_type_ref().cloned())
                .with_precision(leaf.get_precision())
                .with_scale(leaf.get_scale())
        })
    })
}

/// The minimum number of bytes for a signed integer of `precision` decimal digits.
fn compute_decimal_len(precision: u32) -> i32 {
    (10u128.pow(precision).ilog2() + 2).div_ceil(8) as i32
}

/// Copies the metadata of `chunk` with `leaf` as its column. Statistics are omitted, because they were computed in the
/// sort order of the original type.
fn retype_chunk_metadata(
    chunk: &ColumnChunkMetaData,
    leaf: &ColumnDescPtr,
) -> Result<ColumnChunkMetaData, ParquetError> {
    ColumnChunkMetaData::builder(leaf.clone())
        .set_compression(chunk.compression())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset())
        .set_dictionary_page_offset(chunk.dictionary_page_offset())
        .build()
}

enum EncodedChunk {
    Flat(Bytes, ColumnCloseResult),
    General(ArrowColumnChunk),
}

/// Encodes the `arrays` of the top-level column `field` in one row group. Returns one chunk for each leaf.
fn encode_column(
    field: &FieldRef,
    arrays: Vec<ArrayRef>,
    properties: &Arc<WriterProperties>,
) -> Result<Vec<EncodedChunk>, ParquetError> {
    let fields = Fields::from([field.clone()]);
    let schema = build_encoding_schema(&fields)?;
    let compression = properties.compression(schema.column(0).path());
    if let Some(mut writer) = FlatColumnWriter::try_new(field.data_type(), schema.column(0), compression) {
        arrays.into_iter().try_for_each(|array| writer.write(&array))?;
        let (bytes, result) = writer.finish_chunk()?;
        return Ok(vec![EncodedChunk::Flat(bytes, result)]);
    }
    let template_writer = SerializedFileWriter::new(std::io::sink(), schema.root_schema_ptr(), properties.clone())?;
    let factory = ArrowRowGroupWriterFactory::new(&template_writer, Arc::new(Schema::new(fields)));
    let mut writers = factory.create_column_writers(0)?;
    for array in arrays {
        compute_leaves(field, &array)?.iter().zip(&mut writers).try_for_each(|(leaf, writer)| writer.write(leaf))?;
    }
    writers.into_iter().map(|writer| writer.close().map(EncodedChunk::General)).collect()
}

/// Collects a row group of a contiguous range of columns. One job then encodes each column from start to end, so that
/// its dictionary stays in one core's cache.
struct ColumnRangeEncoder {
    columns: Range<usize>,
    fields: Fields,
    properties: Arc<WriterProperties>,
    /// The arrays of each column.
    arrays: Vec<Vec<ArrayRef>>,
}

impl ColumnRangeEncoder {
    fn new(fields: &Fields, columns: Range<usize>, properties: &Arc<WriterProperties>) -> Self {
        let fields = Fields::from(&fields[columns.clone()]);
        Self { arrays: vec![Vec::new(); columns.len()], columns, fields, properties: properties.clone() }
    }
}

impl Encoder for ColumnRangeEncoder {
    type Encoded = Vec<EncodedChunk>;

    fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        self.arrays.iter_mut().zip(arrays).for_each(|(column_arrays, array)| column_arrays.push(array));
        Ok(())
    }

    fn finish_row_group(&mut self) -> Result<EncodingJob<Self::Encoded>> {
        let (fields, properties) = (self.fields.clone(), self.properties.clone());
        let arrays = Vec::from_iter(self.arrays.iter_mut().map(std::mem::take));
        Ok(Box::new(move || {
            let mut chunks = Vec::new();
            for (field, arrays) in fields.iter().zip(arrays) {
                chunks.extend(encode_column(field, arrays, &properties).map_err(convert_library_error)?);
            }
            Ok(chunks)
        }))
    }
}
