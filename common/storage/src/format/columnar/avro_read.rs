//! Reads an Avro file. The dispatcher reads only the headers of the blocks; workers decompress and decode runs of them.

use std::io::{BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_avro::reader::ReaderBuilder;
use arrow_avro::schema::AvroSchema;
use bumpalo::Bump;
use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::{Column, ColumnResult, LineCounts, SourceLocation, Stream, TypedColumns, defer_load};
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{SessionZone, Type, Vector, ZoneRules};

use super::avro_container::{Header, SCHEMA_KEY, SyncMarker, push_length, read_length};
use super::avro_schema::RecordSchema;
use super::row_group_reader::{create_read_error, run_decoder};
use super::row_groups::{ChunkSource, convert_library_error};
use super::times::Calendar;
use super::typed_batch::convert_nested_values;
use super::values::ValueReader;
use crate::format::{BinaryFile, ColumnSource, ReadRequest, StorageFormat};
use crate::store::ByteSource;

/// Two variable-length integers.
const MAX_BLOCK_HEADER_LEN: u64 = 20;
const SYNC_MARKER_LEN: u64 = size_of::<SyncMarker>() as u64;
/// The assumed ratio of decoded size to stored size.
const EXPANSION_RATIO: usize = 4;

pub struct AvroFile {
    source: Arc<dyn ByteSource>,
    name: String,
    header: Header,
    header_len: u64,
    /// The header of an uncompressed file with the writer's schema, for `arrow_avro`.
    decoder_header: Vec<u8>,
    /// The table's schema, if it must be resolved against the writer's.
    reader_schema: Option<RecordSchema>,
    columns: Vec<Column>,
    value_reader: ValueReader,
    read_error: Error,
}

/// Consecutive blocks that are decoded together.
struct BlockRun {
    byte_range: Range<u64>,
    /// The range of each block's data, relative to `byte_range`.
    data_ranges: Vec<Range<usize>>,
    row_count: usize,
}

impl AvroFile {
    pub fn open(source: Arc<dyn ByteSource>, name: &str, table_schema: Option<&str>) -> Result<Self> {
        let mut reader = BufReader::new(crate::store::SequentialReader { source: source.clone(), offset: 0 });
        let header = Header::read(&mut reader).map_err(convert_library_error)?;
        let header_len = reader.get_ref().offset - reader.buffer().len() as u64;
        let get_metadata = |key: &str| header.metadata.get(key).map(String::as_str);
        let writer_schema = RecordSchema::parse(get_metadata(SCHEMA_KEY).unwrap_or_default())?;
        let table_schema = table_schema.map(RecordSchema::parse).transpose()?;
        let reader_schema = table_schema.and_then(|schema| schema.find_reader_schema(&writer_schema));
        let is_julian = get_metadata("writer.proleptic") == Some("false")
            || get_metadata("org.apache.spark.legacyDateTime").is_some();
        let session_zone = SessionZone::get();
        let zone_name = get_metadata("writer.time.zone")
            .or(session_zone.as_ref().map(|zone| zone.name.as_str()))
            .filter(|name| *name != "UTC");
        let value_reader = ValueReader {
            calendar: if is_julian { Calendar::Julian } else { Calendar::Gregorian },
            int96_zone: None,
            instant_zone: zone_name.map(|name| ZoneRules::parse(name.as_bytes())).transpose()?,
        };
        Ok(Self {
            source,
            name: name.into(),
            header_len,
            decoder_header: writer_schema.build_header().to_bytes(),
            columns: reader_schema.as_ref().unwrap_or(&writer_schema).to_columns()?,
            reader_schema,
            value_reader,
            header,
            read_error: create_read_error(name, StorageFormat::Avro, "a block"),
        })
    }

    /// Returns the offset of the first block that starts at or after `offset`.
    fn find_block_start(&self, offset: u64) -> Result<u64> {
        let mut window_start = offset.max(self.header_len) - SYNC_MARKER_LEN;
        loop {
            let mut window = vec![0; self.source.size().saturating_sub(window_start).min(64 * KB as u64) as usize];
            self.source.read_at(&mut window, window_start).map_err(convert_library_error)?;
            match memchr::memmem::find(&window, &self.header.sync_marker) {
                Some(index) => return Ok(window_start + index as u64 + SYNC_MARKER_LEN),
                None if window_start + window.len() as u64 == self.source.size() => return Ok(self.source.size()),
                None => window_start += window.len() as u64 - SYNC_MARKER_LEN,
            }
        }
    }

    /// Lists the first blocks that start in `range`, until they have `max_bytes` or the rows of a batch.
    fn list_blocks(&self, range: Range<u64>, max_bytes: usize) -> Result<BlockRun> {
        let mut run = BlockRun { byte_range: range.start..range.start, data_ranges: Vec::new(), row_count: 0 };
        while run.byte_range.end < range.end.min(range.start + max_bytes as u64)
            && run.row_count < get_tuning().block_rows
        {
            let block_start = run.byte_range.end;
            let mut bytes = vec![0; MAX_BLOCK_HEADER_LEN.min(self.source.size() - block_start) as usize];
            self.source.read_at(&mut bytes, block_start).map_err(convert_library_error)?;
            let mut rest = &bytes[..];
            run.row_count += read_length(&mut rest).map_err(convert_library_error)?;
            let data_len = read_length(&mut rest).map_err(convert_library_error)?;
            let data_start = (block_start - range.start) as usize + bytes.len() - rest.len();
            run.data_ranges.push(data_start..data_start + data_len);
            run.byte_range.end = range.start + (data_start + data_len) as u64 + SYNC_MARKER_LEN;
        }
        Ok(run)
    }

    /// Returns an array for each of `projection`.
    fn decode_blocks(&self, run: &BlockRun, projection: &[usize]) -> Result<Vec<ArrayRef>> {
        let Range { start, end } = run.byte_range;
        let bytes = ChunkSource(self.source.clone()).read_bytes(start, end - start).map_err(convert_library_error)?;
        let mut records = Vec::new();
        for range in &run.data_ranges {
            if !bytes[range.end..].starts_with(&self.header.sync_marker) {
                return Err(failure!("a sync marker differs from that of the header"));
            }
            self.header.decompress(&bytes[range.clone()], &mut records).map_err(convert_library_error)?;
        }
        let count_error = || failure!("a block does not have the number of records that it declares");
        if run.row_count == 0 || records.is_empty() {
            return if run.row_count == 0 && records.is_empty() { Ok(Vec::new()) } else { Err(count_error()) };
        }
        if projection.is_empty() {
            return Ok(Vec::new());
        }
        // `arrow_avro` loops forever on a block with more data than records. With one more record declared, it reports
        // that data as a second batch.
        let mut block_header = Vec::new();
        push_length(run.row_count + 1, &mut block_header);
        push_length(records.len(), &mut block_header);
        let file =
            self.decoder_header.chain(&block_header[..]).chain(&records[..]).chain(&[0; SYNC_MARKER_LEN as usize][..]);
        let mut builder = ReaderBuilder::new().with_batch_size(run.row_count);
        if projection.len() < self.columns.len() {
            builder = builder.with_projection(projection.to_vec());
        }
        if let Some(schema) = &self.reader_schema {
            builder = builder.with_reader_schema(AvroSchema::new(schema.to_json()));
        }
        let mut batches = builder.build(file).map_err(convert_library_error)?;
        let batch = batches.next().ok_or_else(count_error)?.map_err(convert_library_error)?;
        if batch.num_rows() != run.row_count || batches.next().is_some() {
            return Err(count_error());
        }
        Ok(batch.columns().to_vec())
    }
}

impl BinaryFile for AvroFile {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn estimate_row_count(&self) -> usize {
        let size = self.source.size();
        // The scan reports an unreadable block.
        self.list_blocks(self.header_len..size, 64 * KB).map_or(0, |BlockRun { byte_range, row_count, .. }| {
            (row_count as f64 * (size - byte_range.start) as f64 / (byte_range.end - byte_range.start) as f64) as usize
        })
    }

    fn read(mut self: Box<Self>, request: ReadRequest, resources: &Resources) -> Stream {
        let size = self.source.size();
        let split = request.split.as_ref().map_or(0..size, |(range, _)| range.clone());
        self.source = self.source.with_prefetch(split.clone(), resources.read_ahead_bytes()).unwrap_or(self.source);
        let line_counts = Arc::new(LineCounts { file_name: self.name.clone(), ..LineCounts::default() });
        let max_bytes = resources.max_batch_bytes() / EXPANSION_RATIO;
        let scan =
            Arc::new(AvroScan { projection: request.list_stored_columns(), sources: request.columns, file: *self });
        let mut next_offset = None;
        let mut block_indices = 0..;
        Stream::new(move |batch, _| {
            let file = &scan.file;
            let run = run_decoder(&file.read_error, || {
                let start = next_offset.map_or_else(|| file.find_block_start(split.start), Ok)?;
                file.list_blocks(start..split.end, max_bytes)
            })?;
            if run.byte_range.is_empty() {
                return Ok(None);
            }
            next_offset = Some(run.byte_range.end);
            let block_index = block_indices.next().unwrap_or_default();
            line_counts.record_line_count(block_index, run.row_count);
            batch.block.source_location = Some(SourceLocation::new(line_counts.clone(), block_index));
            let scan = scan.clone();
            defer_load(move |batch, _| {
                let arrays = run_decoder(&scan.file.read_error, || scan.file.decode_blocks(&run, &scan.projection))?;
                if run.row_count > 0 {
                    batch.block.set_columns(Arc::new(AvroBatch { scan, arrays }), run.row_count);
                }
                Ok(())
            })
        })
    }
}

struct AvroScan {
    file: AvroFile,
    sources: Vec<ColumnSource>,
    projection: Vec<usize>,
}

struct AvroBatch {
    scan: Arc<AvroScan>,
    arrays: Vec<ArrayRef>,
}

impl TypedColumns for AvroBatch {
    fn read_values<'a>(&'a self, column: usize, rows: &[u32], arena: &'a Bump) -> ColumnResult<'a> {
        let AvroScan { file, sources, projection } = &*self.scan;
        let (file_column, requested_type) = match &sources[column] {
            ColumnSource::Constant(value) => return Ok(Vector::from_constant(value, rows.len(), arena)),
            &ColumnSource::Stored(file_column, requested_type) => (file_column, requested_type),
        };
        let array = &self.arrays[projection.partition_point(|&projected| projected < file_column)];
        let stored_type = file.columns[file_column].ty.unwrap_or(Type::String);
        convert_nested_values(
            file.value_reader.read_vector(array, stored_type, rows, arena)?,
            stored_type,
            requested_type,
            arena,
        )
    }
}
