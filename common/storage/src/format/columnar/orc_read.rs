//! Reads the stripes of an ORC file.

use std::io::{self, BufReader};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{Array, ArrayRef, RecordBatch, make_array};
use arrow_schema::{DataType, FieldRef, Fields, Schema};
use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::value::{Timestamp, Type, Value, ZoneRules};
use hpipe_expr::ColumnStatistics;
use orc_rust::array_decoder::NaiveStripeDecoder;
use orc_rust::projection::ProjectionMask;
use orc_rust::reader::ChunkReader;
use orc_rust::reader::metadata::FileMetadata;
use orc_rust::statistics::TypeStatistics;
use orc_rust::stripe::Stripe;

use super::orc_column::ORC_EPOCH_SECONDS;
use super::orc_metadata::{FileTail, StripeSource};
use super::row_groups::{ChunkSource, Decoder, RowGroups, SizeEstimate, convert_library_error, replace_leaf_types};
use super::times::{Calendar, GREGORIAN_START_DAYS};
use super::values::{ValueReader, convert_arrow_type};
use crate::store::SequentialReader;

/// The estimated ratio of decoded size to stored size.
const DECODED_SIZE_RATIO: usize = 4;

pub struct OrcFile {
    chunk_source: ChunkSource,
    metadata: FileMetadata,
    /// The Arrow types to which `orc_rust` decodes the columns by default.
    stored_fields: Fields,
    /// The Arrow types requested from `orc_rust`: `stored_fields` with 128-bit timestamps.
    fields: Fields,
    columns: Vec<Column>,
    value_reader: ValueReader,
}

impl OrcFile {
    pub fn open(chunk_source: ChunkSource) -> Result<Self> {
        let tail = FileTail::read(&chunk_source)?;
        let calendar = if tail.has_julian_dates() { Calendar::Julian } else { Calendar::Gregorian };
        let FileTail { footer, metadata } = tail;
        // `orc_rust` would decode the integers of a later format version as if it were 0.12.
        if !metadata.file_format_version().starts_with("0.") && metadata.number_of_rows() > 0 {
            return Err(hpipe_core::failure!(
                "the ORC format version is {}, and only 0.11 and 0.12 are read",
                metadata.file_format_version()
            ));
        }
        let schema = metadata.root_data_type().create_arrow_schema(&Default::default());
        let mut columns = Vec::new();
        for (field, child) in schema.fields().iter().zip(metadata.root_data_type().children()) {
            // Column ids are assigned in preorder, and `convert_arrow_type` visits the leaves in the same order.
            let descendants = &footer.types[child.data_type().column_index()..];
            let mut leaves = descendants.iter().filter(|ty| ty.subtypes.is_empty());
            let mut find_leaf_type = || leaves.next().is_some_and(is_spark_timestamp).then_some(Type::Timestamp);
            columns.push(Column::named(field.name(), Some(convert_arrow_type(field.data_type(), &mut find_leaf_type))));
        }
        let fields = schema.fields().iter().map(with_128_bit_timestamps).collect();
        let value_reader = ValueReader { calendar, int96_zone: None, instant_zone: None };
        Ok(Self { chunk_source, metadata, stored_fields: schema.fields().clone(), fields, columns, value_reader })
    }

    /// The ORC column id of the top-level column with index `column`. Ids also count nested columns.
    fn get_column_id(&self, column: usize) -> usize {
        self.metadata.root_data_type().children()[column].data_type().column_index()
    }
}

/// Replaces each timestamp type in `field` with `Decimal128(38, 9)`, for which `orc_rust` decodes 128-bit nanoseconds.
/// No other type covers every year.
fn with_128_bit_timestamps(field: &FieldRef) -> FieldRef {
    replace_leaf_types(field, &|data_type| {
        matches!(data_type, DataType::Timestamp(..)).then_some(DataType::Decimal128(38, 9))
    })
}

/// Whether `ty` is Spark's TIMESTAMP_NTZ, which is stored as an integer count of microseconds.
fn is_spark_timestamp(ty: &orc_rust::proto::Type) -> bool {
    ty.attributes
        .iter()
        .any(|attribute| attribute.key() == "spark.sql.catalyst.type" && attribute.value() == "timestamp_ntz")
}

/// Converts timestamps that were decoded as UTC to local times in `zone`, the writer's time zone.
fn convert_from_zone(array: &ArrayRef, stored_type: &DataType, zone: &ZoneRules) -> Result<ArrayRef> {
    let child_types: Vec<&DataType> = match stored_type {
        DataType::Timestamp(_, None) => {
            let epoch_shift_seconds =
                zone.to_utc(Timestamp { seconds: ORC_EPOCH_SECONDS, nanos: 0 }).seconds - ORC_EPOCH_SECONDS;
            let converted = array.as_primitive::<Decimal128Type>().unary::<_, Decimal128Type>(|nanos| {
                // ORC adds one second to a negative time whose fraction is at least 1 ms. `epoch_shift_seconds` may
                // change the sign, so undo that adjustment, shift, and apply it again.
                let time = Timestamp::from_nanos(nanos);
                let get_adjustment = |seconds: i64| i64::from(seconds < 0 && time.nanos >= 1_000_000);
                let shifted = (time.seconds + get_adjustment(time.seconds)).saturating_add(epoch_shift_seconds);
                let instant = Timestamp { seconds: shifted - get_adjustment(shifted), ..time };
                if instant.seconds.abs() < 1 << 40 { zone.to_local(instant).to_nanos() } else { nanos }
            });
            return Ok(Arc::new(converted.with_data_type(array.data_type().clone())));
        }
        DataType::List(child) | DataType::Map(child, _) => vec![child.data_type()],
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        DataType::Union(members, _) => members.iter().map(|(_, member)| member.data_type()).collect(),
        _ => return Ok(array.clone()),
    };
    let data = array.to_data();
    let mut children = Vec::new();
    for (child, child_type) in data.child_data().iter().zip(child_types) {
        children.push(convert_from_zone(&make_array(child.clone()), child_type, zone)?.to_data());
    }
    data.into_builder().child_data(children).build().map(make_array).map_err(convert_library_error)
}

impl RowGroups for OrcFile {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn get_value_reader(&self) -> &ValueReader {
        &self.value_reader
    }

    fn get_row_counts(&self) -> Vec<usize> {
        self.metadata.stripe_metadatas().iter().map(|stripe| stripe.number_of_rows() as usize).collect()
    }

    /// `orc_rust` loads the projected columns of a stripe entirely. Their sizes are only in the stripe footer, so all
    /// columns are assumed to have the same size.
    fn estimate_sizes(&self, stripe: usize, columns: &[usize]) -> SizeEstimate {
        let stored_bytes = self.metadata.stripe_metadatas()[stripe].data_length().min(1 << 40) as usize
            / self.columns.len().max(1)
            * columns.len();
        SizeEstimate {
            decoded_bytes: stored_bytes * DECODED_SIZE_RATIO,
            decoder_bytes: stored_bytes,
            is_held_to_end: true,
        }
    }

    /// Ignores the statistics of text and timestamps, for which old writers used other sort orders and time zones.
    fn get_value_range(&self, stripe: usize, column: usize) -> ColumnStatistics {
        let statistics = self.metadata.stripe_metadatas()[stripe].column_statistics().get(self.get_column_id(column));
        // The bounds of a column with only NULLs are placeholders.
        let statistics = statistics.filter(|statistics| statistics.number_of_values() > 0);
        let (min_value, max_value) = match statistics.and_then(|statistics| statistics.type_statistics()) {
            Some(&TypeStatistics::Integer { min, max, .. }) => (Value::Int(min), Value::Int(max)),
            Some(&TypeStatistics::Double { min, max, .. }) => (Value::Double(min), Value::Double(max)),
            Some(&TypeStatistics::Date { min, max })
                if self.value_reader.calendar == Calendar::Gregorian || min >= GREGORIAN_START_DAYS =>
            {
                (Value::Date(min), Value::Date(max))
            }
            _ => Default::default(),
        };
        ColumnStatistics { min: min_value, max: max_value, ..ColumnStatistics::default() }
    }

    fn create_decoder(&self, stripe: usize, columns: &[usize], batch_rows: usize) -> Result<Decoder> {
        let root = self.metadata.root_data_type();
        let projected =
            root.project(&ProjectionMask::roots(root, columns.iter().map(|&column| self.get_column_id(column))));
        let stripe = &self.metadata.stripe_metadatas()[stripe];
        let mut source = StripeSource::new(&self.chunk_source, stripe, self.metadata.compression())?;
        let stored_types: Vec<DataType> =
            columns.iter().map(|&column| self.stored_fields[column].data_type().clone()).collect();
        let has_timestamps = columns.iter().any(|&column| self.stored_fields[column] != self.fields[column]);
        let zone_name = source.writer_time_zone.take().filter(|name| has_timestamps && name != "UTC");
        let zone = zone_name.map(|name| ZoneRules::parse(name.as_bytes())).transpose()?;
        let stripe = Stripe::new(&mut source, &self.metadata, &projected, stripe);
        let schema = Schema::new(columns.iter().map(|&column| self.fields[column].clone()).collect::<Fields>());
        let decoder = stripe.and_then(|stripe| NaiveStripeDecoder::new(stripe, Arc::new(schema), batch_rows));
        Ok(Box::new(decoder.map_err(convert_library_error)?.map(move |batch| {
            let batch = batch.map_err(convert_library_error)?;
            let Some(zone) = &zone else { return Ok(batch) };
            let arrays =
                batch.columns().iter().zip(&stored_types).map(|(array, ty)| convert_from_zone(array, ty, zone));
            RecordBatch::try_new(batch.schema(), arrays.collect::<Result<_>>()?).map_err(convert_library_error)
        })))
    }
}

impl ChunkReader for ChunkSource {
    type T = BufReader<SequentialReader>;

    fn len(&self) -> u64 {
        self.0.size()
    }

    fn get_read(&self, start: u64) -> io::Result<Self::T> {
        Ok(self.create_reader(start))
    }

    fn get_bytes(&self, start: u64, len: u64) -> io::Result<Bytes> {
        self.read_bytes(start, len)
    }
}
