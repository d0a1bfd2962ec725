//! Avro's object container format: a header with the schema, then blocks of records that each end in a sync marker.

use std::collections::BTreeMap;
use std::io::{self, Read};

use crate::codec::{Codec, MAX_BLOCK_BYTES, block_size_error, read_limited};

const MAGIC: &[u8; 4] = b"Obj\x01";
pub const SCHEMA_KEY: &str = "avro.schema";
const CODEC_KEY: &str = "avro.codec";
const CODEC_NAMES: [(&str, Option<Codec>); 6] = [
    ("null", None),
    ("deflate", Some(Codec::Deflate)),
    ("snappy", Some(Codec::Snappy)),
    ("zstandard", Some(Codec::Zstd)),
    ("bzip2", Some(Codec::Bzip2)),
    ("xz", Some(Codec::Xz)),
];

pub type SyncMarker = [u8; 16];

pub struct Header {
    pub metadata: BTreeMap<String, String>,
    pub codec: Option<Codec>,
    pub sync_marker: SyncMarker,
}

/// Reads a zigzag variable-length integer.
fn read_long(input: &mut impl Read) -> io::Result<i64> {
    let mut zigzag = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        zigzag |= u64::from(byte[0] & 0x7F) << shift;
        if byte[0] < 0x80 {
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err(io::Error::other("an integer has more than 64 bits"))
}

pub fn read_length(input: &mut impl Read) -> io::Result<usize> {
    usize::try_from(read_long(input)?).ok().filter(|&length| length <= MAX_BLOCK_BYTES).ok_or_else(block_size_error)
}

pub fn push_length(length: usize, out: &mut Vec<u8>) {
    let mut zigzag = length << 1;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

fn read_string(input: &mut impl Read) -> io::Result<String> {
    let mut bytes = vec![0; read_length(input)?];
    input.read_exact(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

impl Header {
    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        input.read_exact(&mut [0; MAGIC.len()])?;
        let mut metadata = BTreeMap::new();
        loop {
            let entry_count = read_long(input)?;
            match entry_count {
                0 => break,
                // A negative count is followed by the size of its entries.
                ..0 => _ = read_long(input)?,
                _ => {}
            }
            for _ in 0..entry_count.unsigned_abs() {
                metadata.insert(read_string(input)?, read_string(input)?);
            }
        }
        let codec_name = metadata.remove(CODEC_KEY).unwrap_or("null".into());
        let &(_, codec) = CODEC_NAMES
            .iter()
            .find(|(name, _)| *name == codec_name)
            .ok_or_else(|| io::Error::other(format!("the codec {codec_name:?} is not supported")))?;
        let mut sync_marker = SyncMarker::default();
        input.read_exact(&mut sync_marker)?;
        Ok(Self { metadata, codec, sync_marker })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let (codec_name, _) =
            CODEC_NAMES.iter().find(|(_, codec)| *codec == self.codec).expect("the codec was validated");
        let entries = self.metadata.iter().map(|(key, value)| [key.as_str(), value]).chain([[CODEC_KEY, codec_name]]);
        let mut bytes = MAGIC.to_vec();
        push_length(self.metadata.len() + 1, &mut bytes);
        for text in entries.flatten() {
            push_length(text.len(), &mut bytes);
            bytes.extend(text.as_bytes());
        }
        push_length(0, &mut bytes);
        bytes.extend(self.sync_marker);
        bytes
    }

    /// Appends the records of a block, whose stored bytes are `data`, to `out`.
    pub fn decompress(&self, data: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self.codec {
            None => out.extend_from_slice(data),
            Some(Codec::Deflate) => read_limited(flate2::bufread::DeflateDecoder::new(data), out)?,
            Some(Codec::Snappy) => {
                let (compressed, checksum) = data.split_last_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
                let (start, len) = (out.len(), snap::raw::decompress_len(compressed)?);
                if len > MAX_BLOCK_BYTES {
                    return Err(block_size_error());
                }
                out.resize(start + len, 0);
                snap::raw::Decoder::new().decompress(compressed, &mut out[start..])?;
                if libdeflater::crc32(&out[start..]) != u32::from_be_bytes(*checksum) {
                    return Err(io::Error::other("a block has the wrong checksum"));
                }
            }
            Some(codec) => codec.decompress(data, out)?,
        }
        Ok(())
    }

    pub fn write_block(&self, records: &[u8], record_count: usize, out: &mut Vec<u8>) -> io::Result<()> {
        /// A zlib stream is a deflate stream between a header and a checksum of these sizes.
        const ZLIB_WRAPPER_LENS: [usize; 2] = [2, 4];
        let mut compressed = Vec::new();
        let data = match self.codec {
            None => records,
            Some(Codec::Snappy) => {
                compressed = snap::raw::Encoder::new().compress_vec(records)?;
                compressed.extend(libdeflater::crc32(records).to_be_bytes());
                &compressed
            }
            Some(codec) => {
                codec.compress(records, &mut compressed)?;
                let [header_len, trailer_len] = if codec == Codec::Deflate { ZLIB_WRAPPER_LENS } else { [0; 2] };
                &compressed[header_len..compressed.len() - trailer_len]
            }
        };
        push_length(record_count, out);
        push_length(data.len(), out);
        out.extend_from_slice(data);
        out.extend(self.sync_marker);
        Ok(())
    }
}
