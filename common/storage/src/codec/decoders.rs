//! Readers for the stream formats that the compression libraries do not decode themselves.

use std::io::{self, BufRead, Read};

use hpipe_core::error::Error;
use hpipe_core::runtime::resources::MB;

use super::{Codec, Reader, lzo};

/// Decodes concatenated lz4 frames. `FrameDecoder` returns 0 after each frame, and also if its input ends inside a
/// frame, so truncation is detected with `EofTracker`.
pub struct Lz4Frames<R: BufRead> {
    frames: lz4_flex::frame::FrameDecoder<EofTracker<R>>,
    is_between_frames: bool,
}

struct EofTracker<R> {
    compressed: R,
    /// Whether a read into a non-empty buffer has returned 0 bytes.
    reached_eof: bool,
}

impl<R: Read> Read for EofTracker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.compressed.read(buffer).inspect(|&len| self.reached_eof |= len == 0 && !buffer.is_empty())
    }
}

impl<R: BufRead> Lz4Frames<R> {
    pub fn new(compressed: R) -> Self {
        Self {
            frames: lz4_flex::frame::FrameDecoder::new(EofTracker { compressed, reached_eof: false }),
            is_between_frames: false,
        }
    }
}

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.is_between_frames && self.frames.get_mut().compressed.fill_buf()?.is_empty() {
                return Ok(0);
            }
            let len = self.frames.read(buffer)?;
            self.is_between_frames = len == 0;
            match len {
                0 if self.frames.get_mut().reached_eof => return Err(io::ErrorKind::UnexpectedEof.into()),
                0 => {}
                _ => return Ok(len),
            }
        }
    }
}

/// Wraps a decoder, and adds the name of its format (the first field) to decoding errors.
pub struct NamedDecoder(pub String, pub Reader);

impl NamedDecoder {
    pub fn describe_error(name: &str, error: io::Error) -> io::Error {
        match error.kind() {
            _ if error.raw_os_error().is_some() || error.get_ref().is_some_and(|cause| cause.is::<Error>()) => error,
            io::ErrorKind::UnexpectedEof => io::Error::other(format!("the {name} data is truncated")),
            _ => io::Error::other(format!("cannot decode the input as {name}: {error}")),
        }
    }
}

impl Read for NamedDecoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| Self::describe_error(&self.0, error))
    }
}

/// Decodes concatenated zlib streams.
pub struct ZlibMembers<R> {
    compressed: R,
    /// `None` between members.
    inflater: Option<flate2::Decompress>,
}

impl<R> ZlibMembers<R> {
    pub fn new(compressed: R) -> Self {
        Self { compressed, inflater: None }
    }
}

impl<R: BufRead> Read for ZlibMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let input = self.compressed.fill_buf()?;
            if buffer.is_empty() || (input.is_empty() && self.inflater.is_none()) {
                return Ok(0);
            }
            let inflater = self.inflater.get_or_insert_with(|| flate2::Decompress::new(true));
            let (input_before, output_before) = (inflater.total_in(), inflater.total_out());
            let status = inflater.decompress(input, buffer, flate2::FlushDecompress::None)?;
            let consumed_bytes = (inflater.total_in() - input_before) as usize;
            let produced_bytes = (inflater.total_out() - output_before) as usize;
            self.compressed.consume(consumed_bytes);
            if status == flate2::Status::StreamEnd {
                self.inflater = None;
            } else if consumed_bytes == 0 && produced_bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if produced_bytes > 0 {
                return Ok(produced_bytes);
            }
        }
    }
}

/// Decodes Hadoop's framing: each block is its uncompressed length, followed by length-prefixed chunks of raw snappy,
/// lz4 or LZO.
pub struct HadoopBlocks<R> {
    codec: Codec,
    compressed: R,
    remaining_block_bytes: usize,
    chunk: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> HadoopBlocks<R> {
    pub fn new(codec: Codec, compressed: R) -> Self {
        Self { codec, compressed, remaining_block_bytes: 0, chunk: io::Cursor::default() }
    }

    fn read_length(&mut self) -> io::Result<usize> {
        let mut bytes = [0; 4];
        self.compressed.read_exact(&mut bytes)?;
        Ok(u32::from_be_bytes(bytes) as usize)
    }

    fn decode_next_chunk(&mut self) -> io::Result<()> {
        const MAX_CHUNK_BYTES: usize = 64 * MB;
        let framing_error = |len: usize| io::Error::other(format!("invalid chunk length {len} in Hadoop's framing"));
        let compressed_len = self.read_length()?;
        if compressed_len > MAX_CHUNK_BYTES {
            return Err(framing_error(compressed_len));
        }
        let mut chunk = vec![0; compressed_len];
        self.compressed.read_exact(&mut chunk)?;
        let max_len =
            if self.codec != Codec::Snappy { self.remaining_block_bytes } else { snap::raw::decompress_len(&chunk)? };
        if max_len > MAX_CHUNK_BYTES.min(self.remaining_block_bytes) {
            return Err(framing_error(max_len));
        }
        let mut text = vec![0; max_len];
        let len = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(&chunk, &mut text).map_err(io::Error::other)?,
            Codec::Lzo => lzo::decompress_block(&chunk, &mut text)?,
            _ => snap::raw::Decoder::new().decompress(&chunk, &mut text)?,
        };
        text.truncate(len);
        self.remaining_block_bytes -= len;
        self.chunk = io::Cursor::new(text);
        Ok(())
    }
}

impl<R: BufRead> Read for HadoopBlocks<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() {
            if self.remaining_block_bytes > 0 {
                self.decode_next_chunk()?;
            } else if self.compressed.fill_buf()?.is_empty() {
                break;
            } else {
                self.remaining_block_bytes = self.read_length()?;
            }
        }
        self.chunk.read(buffer)
    }
}
