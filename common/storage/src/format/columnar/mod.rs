//! Reads and writes the formats that are decoded to Arrow arrays: Parquet, ORC and Avro.

mod arrays;
mod avro_container;
mod avro_read;
mod avro_schema;
mod avro_write;
mod hybrid;
mod hybrid_write;
mod orc_column;
mod orc_metadata;
mod orc_read;
mod orc_statistics;
mod orc_streams;
mod orc_write;
mod paged_column;
mod parquet_column;
mod parquet_depth;
mod parquet_pages;
mod parquet_plain;
mod parquet_read;
mod parquet_schema;
mod parquet_values;
mod parquet_write;
mod read;
mod row_group_reader;
mod row_groups;
mod scan;
mod times;
mod typed_batch;
mod values;
mod write;

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::Relation;
use hpipe_core::runtime::resources::Resources;

use self::avro_read::AvroFile;
pub use self::avro_schema::parse_avro_columns;
use self::read::ColumnarFile;
use self::row_group_reader::{create_read_error, run_decoder};
use super::{BinaryFile, ByteSink, SerdeOptions, StorageFormat};
use crate::codec::Codec;
use crate::store::ByteSource;

pub fn open_binary_file(
    storage: StorageFormat,
    serde: &SerdeOptions,
    source: Arc<dyn ByteSource>,
    name: &str,
) -> Result<Box<dyn BinaryFile>> {
    if storage != StorageFormat::Avro {
        return Ok(Box::new(ColumnarFile::open(storage, source, name)?));
    }
    let open = || AvroFile::open(source, name, serde.avro_schema.as_deref());
    Ok(Box::new(run_decoder(&create_read_error(name, storage, "the header"), open)?))
}

/// Writes `relation` to `sink` as one file. All rows must have the same columns.
pub fn write_binary_file(
    relation: Relation,
    (storage, serde): (StorageFormat, &SerdeOptions),
    codec: Option<Codec>,
    sink: ByteSink,
    resources: &Resources,
) -> Result<()> {
    let write_file = match storage {
        StorageFormat::Avro => {
            return avro_write::write(relation, serde.avro_schema.as_deref(), codec, sink, resources);
        }
        StorageFormat::Orc => orc_write::write,
        _ => parquet_write::write,
    };
    let sink_writer = write::SinkWriter::new(sink);
    let write_result = write_file(relation, codec, &sink_writer, resources);
    sink_writer.into_result().and(write_result)
}
