//! Writes an Avro file. Workers encode their rows and compress blocks in parallel. The block boundaries depend only on
//! the encoded rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroBinaryFormat;
use arrow_schema::Schema;
use hpipe_core::error::Result;
use hpipe_core::row::Relation;
use hpipe_core::runtime::reorder::ReorderBuffer;
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::usage;
use hpipe_core::value::SessionZone;

use super::avro_container::{Header, SCHEMA_KEY};
use super::avro_schema::{RecordSchema, generate_schema};
use super::row_groups::convert_library_error;
use super::write::ArrayBuilder;
use crate::codec::Codec;
use crate::format::ByteSink;
use crate::format::sequence_file::SYNC_MARKER;

const BLOCK_BYTES: usize = 128 * KB;

#[derive(Default)]
struct Block {
    records: Vec<u8>,
    record_count: usize,
}

/// `table_schema` is the table's explicit Avro schema, whose fields are the columns of `relation`.
pub fn write(
    Relation { format, rows }: Relation,
    table_schema: Option<&str>,
    codec: Option<Codec>,
    sink: ByteSink,
    resources: &Resources,
) -> Result<()> {
    let schema_text = table_schema.map_or_else(|| generate_schema(&format.schema), |text| Ok(text.into()))?;
    let record_schema = RecordSchema::parse(&schema_text)?;
    let fields = record_schema.to_arrow_fields()?;
    if fields.len() != format.schema.columns.len() {
        return Err(usage!(
            "the rows have {} columns, and the Avro schema has {}",
            format.schema.columns.len(),
            fields.len()
        ));
    }
    let arrow_metadata = HashMap::from([(SCHEMA_KEY.into(), record_schema.to_json())]);
    let arrow_schema = Arc::new(Schema::new_with_metadata(fields.clone(), arrow_metadata));
    let session_zone = SessionZone::get();
    let zone_name = session_zone.as_ref().map_or("UTC", |zone| &zone.name);
    // Without the last two entries, Hive converts timestamps to its own zone, and old dates to the Julian calendar.
    let metadata = [(SCHEMA_KEY, &*schema_text), ("writer.time.zone", zone_name), ("writer.proleptic", "true")];
    let metadata = BTreeMap::from(metadata.map(|(key, value)| (key.into(), value.into())));
    let header = Header { metadata, codec, sync_marker: SYNC_MARKER };
    sink(&header.to_bytes())?;
    let array_builder = ArrayBuilder::new(&format, &fields, session_zone.as_deref(), resources);
    let reorder_buffer = ReorderBuffer::new(resources, sink);
    rows.for_each(resources, Block::default(), |batch, context| {
        let (arrays, _) = array_builder.build_arrays(batch, context.task)?;
        let encoder = WriterBuilder::new(Schema::clone(&arrow_schema)).build_encoder::<AvroBinaryFormat>();
        let mut encoder = encoder.map_err(convert_library_error)?;
        for chunk_index in 0..arrays[0].len() {
            let columns = arrays.iter().map(|chunks| chunks[chunk_index].clone()).collect();
            let chunk = RecordBatch::try_new(arrow_schema.clone(), columns).map_err(convert_library_error)?;
            encoder.encode(&chunk).map_err(convert_library_error)?;
        }
        let records = encoder.flush();
        let blocks =
            context.in_order(|block| Ok(split_blocks(block, records.bytes(), records.offsets(), batch.is_last)))?;
        let mut bytes = Vec::new();
        for Block { records, record_count } in blocks {
            header.write_block(&records, record_count, &mut bytes).map_err(convert_library_error)?;
        }
        reorder_buffer.submit(context.task, &mut bytes[..].into())
    })
}

/// Adds the records at `offsets` in `bytes` to the incomplete `block`, and returns the blocks that they complete.
fn split_blocks(block: &mut Block, bytes: &[u8], mut offsets: &[usize], is_last: bool) -> Vec<Block> {
    let mut blocks = Vec::new();
    while offsets.len() > 1 {
        let record_count =
            offsets.partition_point(|&end| block.records.len() + end - offsets[0] < BLOCK_BYTES).min(offsets.len() - 1);
        block.records.extend_from_slice(&bytes[offsets[0]..offsets[record_count]]);
        block.record_count += record_count;
        offsets = &offsets[record_count..];
        if block.records.len() >= BLOCK_BYTES {
            blocks.push(std::mem::take(block));
        }
    }
    if is_last && block.record_count > 0 {
        blocks.push(std::mem::take(block));
    }
    blocks
}
