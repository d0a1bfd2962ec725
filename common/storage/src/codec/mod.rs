//! Compression formats. Output is a concatenation of independently compressed members (gzip members, zstd frames and so
//! on), so that threads can compress in parallel.

mod decoders;
mod lzo;
mod lzop;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use hpipe_core::runtime::resources::{KB, MB};
use serde::{Deserialize, Serialize};

pub use decoders::NamedDecoder;
use decoders::{HadoopBlocks, Lz4Frames, ZlibMembers};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    #[value(alias = "gz")]
    Gzip,
    #[value(alias = "zst")]
    Zstd,
    #[value(alias = "bz2")]
    Bzip2,
    /// Hadoop's .deflate
    Deflate,
    /// Hadoop's .snappy
    Snappy,
    Xz,
    Lz4,
    /// The format of lzop
    Lzo,
}

/// The size limit of a block or a record of a container format, before and after decompression.
pub const MAX_BLOCK_BYTES: usize = 256 * MB;

pub type Reader = Box<dyn Read + Send>;

impl Codec {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Gzip => "gz",
            Self::Zstd => "zst",
            Self::Bzip2 => "bz2",
            Self::Deflate => "deflate",
            Self::Snappy => "snappy",
            Self::Xz => "xz",
            Self::Lz4 => "lz4",
            Self::Lzo => "lzo",
        }
    }

    pub fn from_extension(path: &Path) -> Option<Self> {
        let extension = path.extension()?;
        <Self as clap::ValueEnum>::value_variants()
            .iter()
            .copied()
            .find(|codec| extension.eq_ignore_ascii_case(codec.extension()))
    }

    /// Detects an input's codec from the magic bytes in `head`. The extension of `path` is used only for formats that
    /// have no magic bytes.
    pub fn detect(head: &[u8], path: &Path) -> Option<Self> {
        match head {
            [0x1F, 0x8B, ..] => Some(Self::Gzip),
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..]
                if rest.starts_with(b"1AY&SY") || rest.starts_with(b"\x17rE8P\x90") =>
            {
                Some(Self::Bzip2)
            }
            [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x04, 0x22, 0x4D, 0x18, ..] => Some(Self::Lz4),
            _ if head.starts_with(lzop::MAGIC) => Some(Self::Lzo),
            // Hadoop's framing starts with a big-endian 32-bit length far below 16 MB, so its first byte is 0.
            [0, ..] if Self::from_extension(path) == Some(Self::Lz4) => Some(Self::Lz4),
            [] => None,
            _ => Self::from_extension(path).filter(|codec| matches!(codec, Self::Deflate | Self::Snappy)),
        }
    }

    pub fn create_decoder(self, compressed: Reader) -> io::Result<Reader> {
        let decoder = self.wrap_reader(BufReader::with_capacity(64 * KB, compressed))?;
        Ok(Box::new(NamedDecoder(format!("{self:?}").to_lowercase(), decoder)))
    }

    fn wrap_reader<'a>(self, mut compressed: impl BufRead + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
        let has_hadoop_framing = matches!(self, Self::Lz4 | Self::Lzo) && compressed.fill_buf()?.starts_with(&[0]);
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(compressed)?),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(compressed)),
            Self::Deflate => Box::new(ZlibMembers::new(compressed)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(compressed)),
            Self::Lz4 if !has_hadoop_framing => Box::new(Lz4Frames::new(compressed)),
            Self::Lzo if !has_hadoop_framing => Box::new(lzop::Decoder::new(compressed)),
            Self::Snappy | Self::Lz4 | Self::Lzo => Box::new(HadoopBlocks::new(self, compressed)),
        })
    }

    /// Decompresses a complete stream. Fails if it has more than `MAX_BLOCK_BYTES`.
    pub fn decompress(self, compressed: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        read_limited(self.wrap_reader(compressed)?, out)
    }

    /// The bytes that precede the first member of a file, and those that follow the last.
    pub fn build_header_and_trailer(self) -> [Vec<u8>; 2] {
        if self == Self::Lzo { [lzop::build_header(), lzop::TRAILER.into()] } else { Default::default() }
    }

    /// Returns the codec that Hadoop's `class` implements.
    pub fn from_hadoop_class(class: &str) -> Option<Self> {
        Some(match class.rsplit('.').next()? {
            "DefaultCodec" | "DeflateCodec" => Self::Deflate,
            "GzipCodec" => Self::Gzip,
            "BZip2Codec" => Self::Bzip2,
            "SnappyCodec" => Self::Snappy,
            "ZStandardCodec" => Self::Zstd,
            "Lz4Codec" => Self::Lz4,
            "LzoCodec" | "LzopCodec" => Self::Lzo,
            _ => return None,
        })
    }

    /// Estimates a decoder's memory in bytes from `head`, the first bytes of its input.
    pub fn estimate_decoder_memory(self, head: &[u8]) -> usize {
        const BUFFER_BYTES: usize = 256 * KB;
        const SINGLE_SEGMENT_FLAG: u8 = 1 << 5;
        BUFFER_BYTES
            + match (self, head) {
                // Four bytes per byte of block size, which the header gives in units of 100,000 bytes.
                (Self::Bzip2, [_, _, _, level, ..]) => usize::from(level & 0xF) * 400_000,
                // The window descriptor of RFC 8878. A single-segment frame has a content size instead.
                (Self::Zstd, [0x28, _, _, _, flags, window_descriptor, ..]) if flags & SINGLE_SEGMENT_FLAG == 0 => {
                    (KB << (window_descriptor >> 3).min(20)) / 8 * (8 + usize::from(window_descriptor & 7))
                }
                (Self::Zstd, _) => {
                    zstd::zstd_safe::get_frame_content_size(head).ok().flatten().map_or(8 * MB, |len| len as usize)
                }
                (Self::Snappy | Self::Lz4, [0, ..]) => 512 * KB,
                (Self::Lzo, _) => 2 * lzop::BATCH_BYTES,
                // One compressed and one decompressed block. The frame's sixth byte gives the block size.
                (Self::Lz4, [0x04, _, _, _, _, block_descriptor, ..]) => 2 << (8 + 2 * (block_descriptor >> 4 & 7)),

                (Self::Xz, _) => parse_xz_dictionary_size(head).unwrap_or(8 * MB),
                _ => 0,
            }
    }

    /// Uncompressed bytes per member. It is constant, so the output never depends on `-j` or `-S`.
    pub fn member_size(self) -> usize {
        match self {
            Self::Gzip | Self::Deflate | Self::Lzo => 256 * KB,
            Self::Zstd | Self::Xz | Self::Lz4 => 512 * KB,
            Self::Bzip2 => 195 * KB,
            Self::Snappy => 128 * KB,
        }
    }

    /// Compresses `text` as one member and appends it to `out`.
    pub fn compress(self, text: &[u8], out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Gzip | Self::Deflate => {
                // Level 1 compresses about as well as `gzip -2`, and is much faster than zlib at a comparable ratio.
                let mut compressor =
                    libdeflater::Compressor::new(libdeflater::CompressionLvl::new(1).unwrap_or_default());
                let mut member = vec![0; compressor.gzip_compress_bound(text.len())];
                let len = if self == Self::Gzip {
                    compressor.gzip_compress(text, &mut member)
                } else {
                    compressor.zlib_compress(text, &mut member)
                };
                out.write_all(&member[..len.map_err(io::Error::other)?])
            }
            Self::Bzip2 => {
                io::copy(&mut bzip2::bufread::BzEncoder::new(text, bzip2::Compression::new(2)), out).map(drop)
            }
            Self::Zstd => {
                let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
                compressor.include_checksum(true)?;
                out.write_all(&compressor.compress(text)?)
            }
            Self::Lzo => lzop::write_block(text, out),
            Self::Xz => io::copy(&mut liblzma::bufread::XzEncoder::new(text, 1), out).map(drop),
            Self::Lz4 => {
                let mut frame = lz4_flex::frame::FrameEncoder::with_frame_info(
                    lz4_flex::frame::FrameInfo::new().content_checksum(true),
                    out,
                );
                frame.write_all(text)?;
                frame.finish().map(drop).map_err(io::Error::other)
            }
            Self::Snappy => {
                out.write_all(&(text.len() as u32).to_be_bytes())?;
                if !text.is_empty() {
                    let chunk = snap::raw::Encoder::new().compress_vec(text)?;
                    out.write_all(&(chunk.len() as u32).to_be_bytes())?;
                    out.write_all(&chunk)?;
                }
                Ok(())
            }
        }
    }
}

/// Appends all of `reader` to `out`. Fails if it has more than `MAX_BLOCK_BYTES`.
pub fn read_limited(reader: impl Read, out: &mut Vec<u8>) -> io::Result<()> {
    match reader.take(MAX_BLOCK_BYTES as u64 + 1).read_to_end(out)? {
        ..=MAX_BLOCK_BYTES => Ok(()),
        _ => Err(block_size_error()),
    }
}

pub fn block_size_error() -> io::Error {
    io::Error::other(format!("a block exceeds the limit of {} MB", MAX_BLOCK_BYTES / MB))
}

/// Reads the dictionary size from the first block's LZMA2 filter, which is encoded as the filter ID 0x21, a properties
/// length of 1, and one size byte.
fn parse_xz_dictionary_size(head: &[u8]) -> Option<usize> {
    let block_header = head.get(12..)?.get(..4 * usize::from(*head.get(12)?))?;
    let size_code = block_header.windows(3).rfind(|filter| filter[..2] == [0x21, 1] && filter[2] < 40)?[2];
    Some((2 | usize::from(size_code & 1)) << (size_code / 2 + 11))
}
