//! Writes ORC files. The columns of a stripe are encoded in parallel.

use std::io::Write;
use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use hpipe_core::error::Result;
use hpipe_core::row::Relation;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::Type;
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{self, CompressionKind};
use prost::Message;

use super::arrays::DEFAULT_PRECISION_AND_SCALE;
use super::orc_column::{ColumnWriter, EncodedColumn, list_child_types};
use super::orc_statistics::Statistics;
use super::orc_streams::{COMPRESSION_BLOCK_SIZE, compress_stream, get_compression_kind};
use super::row_groups::convert_library_error;
use super::times::INT96_LEN;
use super::write::{Encoder, EncodingJob, SinkWriter, build_arrow_fields, encode_rows};
use crate::codec::Codec;

const MAGIC: &str = "ORC";
/// The specification assigns hpipe no writer id. Readers assume that an unknown writer has none of the bugs of old
/// versions of the Java writer.
const WRITER_ID: u32 = u32::MAX;
/// The lowest writer version that an implementation other than the Java writer may declare.
const WRITER_VERSION: u32 = 6;
const MAX_ENCODERS: usize = 32;

pub fn write(relation: Relation, codec: Option<Codec>, sink_writer: &SinkWriter, resources: &Resources) -> Result<()> {
    let schema = &relation.format.schema;
    let fields = build_arrow_fields(schema, &DataType::FixedSizeBinary(INT96_LEN));
    let root_type = Type::new_struct(
        schema.columns.iter().enumerate().map(|(index, column)| (schema.name(index), column.stored_type())),
    );
    let compression = get_compression_kind(codec);
    let types = list_child_types(root_type);
    let columns_per_encoder = types.len().div_ceil(MAX_ENCODERS).max(1);
    let mut encoders = Vec::new();
    for (index, types) in types.chunks(columns_per_encoder).enumerate() {
        let writers = types.iter().copied().map(ColumnWriter::new).collect();
        encoders.push(StripeEncoder {
            first_column_index: index * columns_per_encoder,
            types: types.to_vec(),
            writers,
            row_count: 0,
            compression,
        });
    }
    let mut file = FileWriter {
        sink_writer,
        compression,
        root_type,
        offset: 0,
        stripes: Vec::new(),
        stripe_statistics: Vec::new(),
        statistics: Vec::new(),
    };
    encode_rows(relation, (&fields, None), &mut encoders, |parts| file.write_stripe(parts), resources)?;
    file.finish()
}

/// Encodes a range of the top-level columns.
struct StripeEncoder {
    first_column_index: usize,
    types: Vec<Type>,
    writers: Vec<ColumnWriter>,
    row_count: u64,
    compression: CompressionKind,
}

/// The output of one `StripeEncoder` for one stripe.
struct StripePart {
    row_count: u64,
    columns: Vec<EncodedColumn>,
}

impl Encoder for StripeEncoder {
    type Encoded = StripePart;

    fn columns(&self) -> Range<usize> {
        self.first_column_index..self.first_column_index + self.types.len()
    }

    fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        self.row_count += arrays[0].len() as u64;
        self.writers.iter_mut().zip(arrays).try_for_each(|(writer, array)| writer.append(&array))
    }

    fn finish_row_group(&mut self) -> Result<EncodingJob<StripePart>> {
        let writers = std::mem::replace(&mut self.writers, self.types.iter().copied().map(ColumnWriter::new).collect());
        let (row_count, compression) = (std::mem::take(&mut self.row_count), self.compression);
        Ok(Box::new(move || {
            let mut columns = Vec::new();
            for writer in writers {
                writer.finish_stripe(compression, &mut columns)?;
            }
            Ok(StripePart { row_count, columns })
        }))
    }
}

struct FileWriter<'a> {
    sink_writer: &'a SinkWriter<'a>,
    compression: CompressionKind,
    root_type: Type,
    offset: u64,
    stripes: Vec<proto::StripeInformation>,
    stripe_statistics: Vec<proto::StripeStatistics>,
    /// The file-level statistics, indexed by column id. Empty until the first stripe is written.
    statistics: Vec<Statistics>,
}

impl FileWriter<'_> {
    /// Returns the number of bytes written.
    fn write_bytes(&mut self, bytes: &[u8]) -> Result<u64> {
        self.sink_writer.write_all(bytes).map_err(convert_library_error)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len() as u64)
    }

    fn write_message(&mut self, message: &impl Message) -> Result<u64> {
        self.write_bytes(&compress_stream(message.encode_to_vec(), self.compression)?)
    }

    /// Writes the magic number if nothing has been written yet. It is deferred until the first stripe or the footer, so
    /// that a job that fails early writes nothing.
    fn write_header_once(&mut self) -> Result<()> {
        if self.offset == 0 {
            self.write_bytes(MAGIC.as_bytes())?;
        }
        Ok(())
    }

    fn write_stripe(&mut self, parts: Vec<StripePart>) -> Result<()> {
        self.write_header_once()?;
        let (stripe_offset, row_count) = (self.offset, parts[0].row_count);
        let mut root = EncodedColumn {
            ty: self.root_type,
            encoding: proto::ColumnEncoding::default(),
            streams: Vec::new(),
            statistics: Statistics { value_count: row_count, ..Statistics::default() },
        };
        root.encoding.set_kind(proto::column_encoding::Kind::Direct);
        let mut footer = proto::StripeFooter { writer_timezone: Some("UTC".into()), ..Default::default() };
        let mut stripe_statistics = proto::StripeStatistics::default();
        for (id, column) in [root].into_iter().chain(parts.into_iter().flat_map(|part| part.columns)).enumerate() {
            for (kind, bytes) in column.streams {
                let length = Some(self.write_bytes(&bytes)?);
                footer.streams.push(proto::Stream { kind: Some(kind.into()), column: Some(id as u32), length });
            }
            footer.columns.push(column.encoding);
            stripe_statistics.col_stats.push(column.statistics.to_proto(column.ty));
            self.statistics.resize_with(self.statistics.len().max(id + 1), Statistics::default);
            self.statistics[id].merge(&column.statistics);
        }
        let data_length = Some(self.offset - stripe_offset);
        let footer_length = Some(self.write_message(&footer)?);
        self.stripe_statistics.push(stripe_statistics);
        self.stripes.push(proto::StripeInformation {
            offset: Some(stripe_offset),
            index_length: Some(0),
            data_length,
            footer_length,
            number_of_rows: Some(row_count),
            ..Default::default()
        });
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.write_header_once()?;
        let mut types = Vec::new();
        flatten_type(self.root_type, &mut types);
        self.statistics.resize_with(types.len(), Statistics::default);
        let footer = proto::Footer {
            header_length: Some(MAGIC.len() as u64),
            content_length: Some(self.offset),
            number_of_rows: Some(self.statistics[0].value_count),
            stripes: std::mem::take(&mut self.stripes),
            statistics: self
                .statistics
                .iter()
                .zip(&types)
                .map(|(statistics, (ty, _))| statistics.to_proto(*ty))
                .collect(),
            types: types.into_iter().map(|(_, proto_type)| proto_type).collect(),
            row_index_stride: Some(0),
            writer: Some(WRITER_ID),
            calendar: Some(proto::CalendarKind::ProlepticGregorian.into()),
            ..Default::default()
        };
        let metadata = proto::Metadata { stripe_stats: std::mem::take(&mut self.stripe_statistics) };
        let postscript = proto::PostScript {
            metadata_length: Some(self.write_message(&metadata)?),
            footer_length: Some(self.write_message(&footer)?),
            compression: Some(self.compression.into()),
            compression_block_size: Some(COMPRESSION_BLOCK_SIZE as u64),
            version: vec![0, 12],
            writer_version: Some(WRITER_VERSION),
            magic: Some(MAGIC.into()),
            ..Default::default()
        };
        let mut tail = postscript.encode_to_vec();
        tail.push(tail.len() as u8);
        self.write_bytes(&tail).map(drop)
    }
}

/// Appends `ty` and its descendants in preorder, so that each type's index in `types` is its column id.
fn flatten_type(ty: Type, types: &mut Vec<(Type, proto::Type)>) {
    let mut proto_type = proto::Type::default();
    let kind = match ty {
        Type::Boolean => Kind::Boolean,
        Type::TinyInt => Kind::Byte,
        Type::SmallInt => Kind::Short,
        Type::Int => Kind::Int,
        Type::BigInt => Kind::Long,
        Type::Float => Kind::Float,
        Type::Double => Kind::Double,
        Type::Date => Kind::Date,
        Type::Timestamp => Kind::Timestamp,
        Type::Binary => Kind::Binary,
        Type::Array(_) => Kind::List,
        Type::Map(_) => Kind::Map,
        Type::Union(_) => Kind::Union,
        Type::Struct(fields) => {
            proto_type.field_names = fields.iter().map(|&(name, _)| name.into()).collect();
            Kind::Struct
        }
        Type::Decimal(size) => {
            let (precision, scale) = size.unwrap_or(DEFAULT_PRECISION_AND_SCALE);
            (proto_type.precision, proto_type.scale) = (Some(precision.into()), Some(scale.into()));
            Kind::Decimal
        }
        Type::String | Type::Varchar(_) | Type::Char(_) | Type::YearMonthInterval | Type::DayTimeInterval => {
            Kind::String
        }
    };
    proto_type.set_kind(kind);
    let id = types.len();
    types.push((ty, proto_type));
    for child_type in list_child_types(ty) {
        let child_id = types.len() as u32;
        types[id].1.subtypes.push(child_id);
        flatten_type(child_type, types);
    }
}
