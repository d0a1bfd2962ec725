//! Reads and validates an ORC file's footers before `orc_rust` parses them.

use std::io::{self, Read};

use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::failure;
use orc_rust::compression::{Compression, Decompressor};
use orc_rust::proto::{self, CompressionKind};
use orc_rust::reader::ChunkReader;
use orc_rust::reader::metadata::{FileMetadata, read_metadata};
use orc_rust::stripe::StripeMetadata;
use prost::Message;

use super::orc_streams::write_block;
use super::row_groups::{ChunkSource, MAX_SCHEMA_DEPTH, convert_library_error, schema_depth_error};

pub struct FileTail {
    pub footer: proto::Footer,
    pub metadata: FileMetadata,
}

impl FileTail {
    pub fn read(chunk_source: &ChunkSource) -> Result<Self> {
        let read_before = |end: u64, len: u64| {
            let start =
                end.checked_sub(len).ok_or_else(|| failure!("a section length of {len} exceeds the file's size"))?;
            let bytes = chunk_source.read_bytes(start, len).map_err(convert_library_error)?;
            Ok::<_, hpipe_core::error::Error>((start, bytes))
        };
        let (postscript_end, last_byte) = read_before(chunk_source.len(), 1)?;
        let (footer_end, postscript_bytes) = read_before(postscript_end, last_byte[0].into())?;
        let mut postscript = proto::PostScript::decode(postscript_bytes).map_err(convert_library_error)?;
        // `orc_rust` requires `metadata_length`, which Hive 0.11 omitted.
        let metadata_length = *postscript.metadata_length.get_or_insert(0);
        let (_, metadata_and_footer) =
            read_before(footer_end, postscript.footer_length().saturating_add(metadata_length))?;
        let footer: proto::Footer =
            decode_message(metadata_and_footer.slice(metadata_length as usize..), find_compression(&postscript)?)?;
        validate_types(&footer.types)?;
        Ok(Self { footer, metadata: parse_tail(&metadata_and_footer, &postscript)? })
    }

    /// Whether dates before 1582-10-15 are in the Julian calendar. If the footer declares no calendar, that is true
    /// only for the Java writer.
    pub fn has_julian_dates(&self) -> bool {
        const JAVA_WRITER_ID: u32 = 0;
        match self.footer.calendar() {
            proto::CalendarKind::UnknownCalendar => self.footer.writer() == JAVA_WRITER_ID,
            calendar => calendar == proto::CalendarKind::JulianGregorian,
        }
    }
}

/// Reassembles a file tail from the raw `metadata_and_footer` and from `postscript`, and parses it with `orc_rust`.
fn parse_tail(metadata_and_footer: &[u8], postscript: &proto::PostScript) -> Result<FileMetadata> {
    let tail = [metadata_and_footer, &postscript.encode_to_vec(), &[postscript.encoded_len() as u8]].concat();
    read_metadata(&mut Bytes::from(tail)).map_err(convert_library_error)
}

/// Returns the `Compression` that `postscript` declares. `orc_rust` constructs that type only while it parses a file
/// tail, so this function passes it a tail with a minimal footer.
fn find_compression(postscript: &proto::PostScript) -> Result<Option<Compression>> {
    if postscript.compression() == CompressionKind::None {
        return Ok(None);
    }
    let root = proto::Type { kind: Some(proto::r#type::Kind::Struct.into()), ..Default::default() };
    let mut footer = Vec::new();
    write_block(&proto::Footer { types: vec![root], ..Default::default() }.encode_to_vec(), true, &mut footer);
    let postscript =
        proto::PostScript { footer_length: Some(footer.len() as u64), metadata_length: Some(0), ..postscript.clone() };
    Ok(parse_tail(&footer, &postscript)?.compression())
}

fn decode_message<M: Message + Default>(bytes: Bytes, compression: Option<Compression>) -> Result<M> {
    let mut decompressed = Vec::new();
    Decompressor::new(bytes, compression, Vec::new()).read_to_end(&mut decompressed).map_err(convert_library_error)?;
    M::decode(&decompressed[..]).map_err(convert_library_error)
}

/// Fails unless `types` form a tree of at most `MAX_SCHEMA_DEPTH` levels, because `orc_rust` traverses them
/// recursively.
fn validate_types(types: &[proto::Type]) -> Result<()> {
    let mut depths = vec![0; types.len()];
    for (id, ty) in types.iter().enumerate() {
        if depths[id] > MAX_SCHEMA_DEPTH {
            return Err(schema_depth_error());
        }
        for child in ty.subtypes.iter().map(|&child| child as usize) {
            if child <= id || depths.get(child) != Some(&0) {
                return Err(failure!("its types do not form a tree"));
            }
            depths[child] = depths[id] + 1;
        }
    }
    Ok(())
}

/// A view of the file in which one stripe's footer is patched to name UTC as the writer's time zone, so that `orc_rust`
/// does not convert timestamps. Its conversion has no daylight saving time after 2099, and rejects names such as
/// `GMT+08:00`.
pub struct StripeSource<'a> {
    chunk_source: &'a ChunkSource,
    footer_offset: u64,
    footer: Bytes,
    /// The time zone in the original stripe footer.
    pub writer_time_zone: Option<String>,
}

impl<'a> StripeSource<'a> {
    pub fn new(
        chunk_source: &'a ChunkSource,
        stripe: &StripeMetadata,
        compression: Option<Compression>,
    ) -> Result<Self> {
        let stored_footer =
            chunk_source.read_bytes(stripe.footer_offset(), stripe.footer_length()).map_err(convert_library_error)?;
        let writer_time_zone =
            decode_message::<proto::StripeFooter>(stored_footer.clone(), compression)?.writer_timezone;
        // In Protocol Buffers, the last occurrence of a field takes precedence, so appending it overrides the time
        // zone.
        let utc_override =
            proto::StripeFooter { writer_timezone: Some("UTC".into()), ..Default::default() }.encode_to_vec();
        let mut footer = stored_footer.to_vec();
        if compression.is_some() {
            write_block(&utc_override, true, &mut footer);
        } else {
            footer.extend(utc_override);
        }
        Ok(Self { chunk_source, footer_offset: stripe.footer_offset(), footer: footer.into(), writer_time_zone })
    }
}

impl ChunkReader for StripeSource<'_> {
    type T = <ChunkSource as ChunkReader>::T;

    fn len(&self) -> u64 {
        self.chunk_source.len()
    }

    fn get_read(&self, start: u64) -> io::Result<Self::T> {
        self.chunk_source.get_read(start)
    }

    fn get_bytes(&self, start: u64, len: u64) -> io::Result<Bytes> {
        if start == self.footer_offset && len > 0 {
            Ok(self.footer.clone())
        } else {
            self.chunk_source.read_bytes(start, len)
        }
    }
}
