//! The file format of lzop: a header, checksummed LZO blocks, and an empty block.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read, Write};

use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::MB;

use super::{MAX_BLOCK_BYTES, block_size_error, lzo};

pub const MAGIC: &[u8] = b"\x89LZO\0\r\n\x1A\n";
pub const TRAILER: [u8; 4] = [0; 4];

/// The first version whose header has the required version, the level and a 64-bit time.
const EXTENDED_HEADER_VERSION: u32 = 0x0940;
const UNCOMPRESSED_ADLER_FLAG: u32 = 0x1;
const COMPRESSED_ADLER_FLAG: u32 = 0x2;
const EXTRA_FIELD_FLAG: u32 = 0x40;
const UNCOMPRESSED_CRC_FLAG: u32 = 0x100;
const COMPRESSED_CRC_FLAG: u32 = 0x200;
const MULTIPART_FLAG: u32 = 0x400;
const FILTER_FLAG: u32 = 0x800;
const UNIX_FLAG: u32 = 0x0300_0000;
/// Blocks with about this many uncompressed bytes are decoded in parallel.
pub const BATCH_BYTES: usize = 2 * MB;

/// The header has no name and no time, so that the file is the same in every run.
pub fn build_header() -> Vec<u8> {
    const FILE_MODE: u32 = 0o100_644;
    // lzop 1.01, LZO 2.06 and lzop 0.94, which Hadoop accepts; then the method LZO1X-1 and its level.
    let mut fields = vec![0x10, 0x10, 0x20, 0x60, 0x09, 0x40, 1, 5];
    fields.extend([UNIX_FLAG | UNCOMPRESSED_ADLER_FLAG, FILE_MODE, 0, 0].map(u32::to_be_bytes).as_flattened());
    fields.push(0);
    [MAGIC, &fields, &libdeflater::adler32(&fields).to_be_bytes()].concat()
}

pub fn write_block(text: &[u8], out: &mut impl Write) -> io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let compressed = lzo::compress_block(text);
    let stored = if compressed.len() < text.len() { &compressed } else { text };
    let fields = [text.len() as u32, stored.len() as u32, libdeflater::adler32(text)];
    out.write_all(fields.map(u32::to_be_bytes).as_flattened())?;
    out.write_all(stored)
}

struct StoredBlock {
    bytes: Vec<u8>,
    uncompressed_len: usize,
    adler: Option<u32>,
    crc: Option<u32>,
}

impl StoredBlock {
    fn decode(self) -> io::Result<Vec<u8>> {
        let mut text = self.bytes;
        if text.len() != self.uncompressed_len {
            let compressed = std::mem::replace(&mut text, vec![0; self.uncompressed_len]);
            if lzo::decompress_block(&compressed, &mut text)? != self.uncompressed_len {
                return Err(io::Error::other("a block is shorter than its header declares"));
            }
        }
        if self.adler.is_some_and(|sum| sum != libdeflater::adler32(&text))
            || self.crc.is_some_and(|sum| sum != libdeflater::crc32(&text))
        {
            return Err(io::Error::other("a block has the wrong checksum"));
        }
        Ok(text)
    }
}

/// Decodes concatenated lzop files.
pub struct Decoder<R> {
    input: R,
    /// The flags of the current file's header. `None` between files.
    flags: Option<u32>,
    /// The blocks after `block`. An error is returned only after the bytes that precede it.
    decoded_blocks: VecDeque<io::Result<Vec<u8>>>,

    block: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R) -> Self {
        Self { input, flags: None, decoded_blocks: VecDeque::new(), block: io::Cursor::default() }
    }

    fn read_integer(&mut self, len: usize) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.input.read_exact(&mut bytes[4 - len..])?;
        Ok(u32::from_be_bytes(bytes))
    }

    fn skip_bytes(&mut self, len: u32) -> io::Result<()> {
        self.input.read_exact(&mut vec![0; len as usize])
    }

    /// Returns the header's flags.
    fn read_header(&mut self) -> io::Result<u32> {
        let mut magic = [0; MAGIC.len()];
        self.input.read_exact(&mut magic)?;
        if magic != MAGIC {
            return Err(io::Error::other("other data follows the end of the file"));
        }
        let is_extended = self.read_integer(2)? >= EXTENDED_HEADER_VERSION;
        self.skip_bytes(if is_extended { 6 } else { 3 })?;
        let flags = self.read_integer(4)?;
        if flags & (EXTRA_FIELD_FLAG | MULTIPART_FLAG | FILTER_FLAG) != 0 {
            return Err(io::Error::other("filters, extra fields and multipart files are not supported"));
        }
        self.skip_bytes(if is_extended { 12 } else { 8 })?;
        let name_len = self.read_integer(1)?;
        self.skip_bytes(name_len + 4)?;
        Ok(flags)
    }

    /// Returns `None` at the end of the input.
    fn read_block(&mut self) -> io::Result<Option<StoredBlock>> {
        let (flags, uncompressed_len) = loop {
            match self.flags {
                Some(flags) => match self.read_integer(4)? {
                    0 => self.flags = None,
                    len => break (flags, len as usize),
                },
                None if self.input.fill_buf()?.is_empty() => return Ok(None),
                None => self.flags = Some(self.read_header()?),
            }
        };
        let stored_len = self.read_integer(4)? as usize;
        if uncompressed_len.max(stored_len) > MAX_BLOCK_BYTES {
            return Err(block_size_error());
        }
        let mut read_checksum = |flag: u32| (flags & flag != 0).then(|| self.read_integer(4)).transpose();
        let (adler, crc) = (read_checksum(UNCOMPRESSED_ADLER_FLAG)?, read_checksum(UNCOMPRESSED_CRC_FLAG)?);
        if stored_len != uncompressed_len {
            read_checksum(COMPRESSED_ADLER_FLAG)?;
            read_checksum(COMPRESSED_CRC_FLAG)?;
        }
        let mut bytes = vec![0; stored_len];
        self.input.read_exact(&mut bytes)?;
        Ok(Some(StoredBlock { bytes, uncompressed_len, adler, crc }))
    }

    fn decode_batch(&mut self) -> io::Result<()> {
        let (mut blocks, mut batch_bytes) = (Vec::new(), 0);
        while batch_bytes < BATCH_BYTES
            && let Some(block) = self.read_block().transpose()
        {
            batch_bytes += block.as_ref().map_or(BATCH_BYTES, |block| block.uncompressed_len);
            blocks.push(block);
        }
        let thread_count = crate::store::get_resources().thread_count;
        let decoded_blocks = parallel::map(thread_count, blocks, |block| Ok(block.and_then(StoredBlock::decode)));
        self.decoded_blocks = decoded_blocks.map_err(io::Error::other)?.into();
        Ok(())
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.block.fill_buf()?.is_empty() {
            if self.decoded_blocks.is_empty() {
                self.decode_batch()?;
            }
            self.block = io::Cursor::new(self.decoded_blocks.pop_front().transpose()?.unwrap_or_default());
        }
        self.block.read(buffer)
    }
}
