//! Hadoop's SequenceFile, version 6, as a container of text rows: each record's value is one line.

use std::io::{self, BufRead, BufReader, Read, Write};

use hpipe_core::row::Dialect;
use hpipe_core::runtime::resources::KB;

use crate::codec::{Codec, MAX_BLOCK_BYTES, NamedDecoder, Reader, block_size_error};

pub const MAGIC: &[u8] = b"SEQ\x06";
/// In place of a record length, this precedes a sync marker.
const SYNC_ESCAPE: [u8; 4] = [0xFF; 4];
/// Hadoop draws a marker at random. A constant one makes the file the same in every run.
pub(super) const SYNC_MARKER: [u8; 16] = *b"\x9D\x3A\xE1\x47\x0B\xC6\xF2\x58\xA4\x1F\x86\xDB\x72\xB9\x05\xEC";
const TEXT_CLASS: &str = "org.apache.hadoop.io.Text";
const BYTES_CLASS: &str = "org.apache.hadoop.io.BytesWritable";
/// An empty `BytesWritable`, which is the key of each record that Hive writes.
const EMPTY_KEY: [u8; 4] = [0; 4];

/// How records become lines.
pub struct RecordOptions {
    /// Hive ignores the keys of a table's records. Otherwise a text key precedes its value, after `dialect`'s delimiter.
    pub ignores_keys: bool,
    pub line_breaks: LineBreakPolicy,
    pub dialect: Dialect,
}

/// How a line break in a record is handled.
#[derive(Clone, Copy, PartialEq)]
pub enum LineBreakPolicy {
    Reject,
    /// For JSON, in which a line break is whitespace.
    ReplaceWithSpace,
    /// Converts each record to the escaped style.
    Escape,
}

#[derive(Clone, Copy)]
enum Compression {
    None,
    Record(Codec),
    Block(Codec),
}

/// Reads Hadoop's variable-length integer, which must be a length or a count.
fn read_length(input: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes[..1])?;
    match std::mem::take(&mut bytes[0]) as i8 {
        length @ 0.. => Ok(length as usize),
        prefix @ -120..=-113 => {
            input.read_exact(&mut bytes[8 - (-112 - prefix) as usize..])?;
            validate_length(u64::from_be_bytes(bytes))
        }
        _ => Err(io::Error::other("a length is negative")),
    }
}

fn validate_length(length: u64) -> io::Result<usize> {
    if length <= MAX_BLOCK_BYTES as u64 { Ok(length as usize) } else { Err(block_size_error()) }
}

fn push_length(length: usize, out: &mut Vec<u8>) {
    if length < 128 {
        return out.push(length as u8);
    }
    let bytes = &length.to_be_bytes()[length.leading_zeros() as usize / 8..];
    out.push((-112 - bytes.len() as i8) as u8);
    out.extend(bytes);
}

fn push_text(text: &[u8], out: &mut Vec<u8>) {
    push_length(text.len(), out);
    out.extend_from_slice(text);
}

fn read_array<const LEN: usize>(input: &mut impl Read) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_text(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut text = vec![0; read_length(input)?];
    input.read_exact(&mut text).map(|()| text)
}

fn read_class_name(input: &mut impl Read) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_text(input)?).into())
}

fn take_bytes<'a>(bytes: &mut &'a [u8], len: usize) -> io::Result<&'a [u8]> {
    bytes.split_off(..len).ok_or_else(|| io::Error::other("a record extends past the end of its block"))
}

/// Returns the contents of a serialized `Text`, or else of a `BytesWritable`.
fn strip_length(mut serialized: &[u8], is_text: bool) -> io::Result<&[u8]> {
    let len =
        if is_text { read_length(&mut serialized)? } else { u32::from_be_bytes(read_array(&mut serialized)?) as usize };
    if len == serialized.len() { Ok(serialized) } else { Err(io::Error::other("a record has the wrong length")) }
}

/// Converts serialized records to lines.
struct LineWriter {
    options: RecordOptions,
    has_text_keys: bool,
    has_text_values: bool,
    lines: io::Cursor<Vec<u8>>,
}

impl LineWriter {
    fn push_record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        if !self.options.ignores_keys && self.has_text_keys {
            self.push_fields(strip_length(key, true)?)?;
            self.lines.get_mut().push(self.options.dialect.delimiter);
        } else if !self.options.ignores_keys && !key.is_empty() && key != EMPTY_KEY {
            return Err(io::Error::other("its keys are not text; a table in hql reads only its values"));
        }
        self.push_fields(strip_length(value, self.has_text_values)?)?;
        self.lines.get_mut().push(b'\n');
        Ok(())
    }

    fn push_fields(&mut self, text: &[u8]) -> io::Result<()> {
        let (out, dialect) = (self.lines.get_mut(), &self.options.dialect);
        match self.options.line_breaks {
            LineBreakPolicy::Escape if memchr::memchr3(b'\\', b'\n', b'\r', text).is_some() => {
                for field in text.split(|&byte| byte == dialect.delimiter) {
                    let is_null = dialect.is_null(field);
                    for &byte in field {
                        match byte {
                            b'\\' if !is_null => out.extend(br"\\"),
                            b'\n' => out.extend(br"\n"),
                            b'\r' => out.extend(br"\r"),
                            _ => out.push(byte),
                        }
                    }
                    out.push(dialect.delimiter);
                }
                out.pop();
            }
            LineBreakPolicy::Reject if memchr::memchr(b'\n', text).is_some() => {
                return Err(io::Error::other(
                    "a record has a line feed, which only a table of delimited text can read",
                ));
            }
            LineBreakPolicy::ReplaceWithSpace => {
                out.extend(text.iter().map(|&byte| if byte == b'\n' { b' ' } else { byte }))
            }
            _ => out.extend_from_slice(text),
        }
        Ok(())
    }
}

struct RecordReader {
    input: BufReader<Reader>,
    compression: Compression,
    sync_marker: [u8; 16],
    record: Vec<u8>,
    /// The decompressed key lengths, keys, value lengths and values of a block.
    sections: [Vec<u8>; 4],
    writer: LineWriter,
}

/// Returns a reader of the records of `file` as lines.
pub fn create_line_reader(file: Reader, options: RecordOptions) -> io::Result<Reader> {
    const FORMAT_NAME: &str = "SequenceFile";
    let reader = RecordReader::open(BufReader::with_capacity(256 * KB, file), options)
        .map_err(|error| NamedDecoder::describe_error(FORMAT_NAME, error))?;
    Ok(Box::new(NamedDecoder(FORMAT_NAME.into(), Box::new(reader))))
}

impl RecordReader {
    fn open(mut input: BufReader<Reader>, options: RecordOptions) -> io::Result<Self> {
        read_array::<{ MAGIC.len() }>(&mut input)?;
        let (key_class, value_class) = (read_class_name(&mut input)?, read_class_name(&mut input)?);
        if value_class != TEXT_CLASS && value_class != BYTES_CLASS {
            return Err(io::Error::other(format!("its values have the class {value_class:?}, which is not text")));
        }
        let compression = match read_array(&mut input)? {
            [0, _] => Compression::None,
            [_, has_blocks] => {
                let class = read_class_name(&mut input)?;
                let codec = Codec::from_hadoop_class(&class)
                    .ok_or_else(|| io::Error::other(format!("the codec {class:?} is not supported")))?;
                if has_blocks == 0 { Compression::Record(codec) } else { Compression::Block(codec) }
            }
        };
        let metadata_count = u32::from_be_bytes(read_array(&mut input)?);
        for _ in 0..2 * u64::from(metadata_count) {
            read_text(&mut input)?;
        }
        let sync_marker = read_array(&mut input)?;
        let (has_text_keys, has_text_values) = (key_class == TEXT_CLASS, value_class == TEXT_CLASS);
        let writer = LineWriter { options, has_text_keys, has_text_values, lines: io::Cursor::default() };
        Ok(Self { input, compression, sync_marker, record: Vec::new(), sections: Default::default(), writer })
    }

    /// Reads a record, a sync marker, or a sync marker with its block.
    fn read_item(&mut self) -> io::Result<()> {
        let length_bytes = read_array(&mut self.input)?;
        let is_sync = length_bytes == SYNC_ESCAPE;
        if is_sync && read_array(&mut self.input)? != self.sync_marker {
            return Err(io::Error::other("a sync marker differs from that of the header"));
        }
        match self.compression {
            Compression::Block(_) if !is_sync => Err(io::Error::other("a block has no sync marker")),
            Compression::Block(codec) if !self.input.fill_buf()?.is_empty() => self.read_block(codec),
            _ if is_sync => Ok(()),
            _ => self.read_record(validate_length(u32::from_be_bytes(length_bytes).into())?),
        }
    }

    fn read_record(&mut self, len: usize) -> io::Result<()> {
        let key_len = u32::from_be_bytes(read_array(&mut self.input)?) as usize;
        self.record.resize(len, 0);
        self.input.read_exact(&mut self.record)?;
        let mut value = &self.record[..];
        let key = take_bytes(&mut value, key_len)?;
        if let Compression::Record(codec) = self.compression {
            self.sections[0].clear();
            codec.decompress(value, &mut self.sections[0])?;
            value = &self.sections[0];
        }
        self.writer.push_record(key, value)
    }

    fn read_block(&mut self, codec: Codec) -> io::Result<()> {
        let record_count = read_length(&mut self.input)?;
        for section in &mut self.sections {
            section.clear();
            codec.decompress(&read_text(&mut self.input)?, section)?;
        }
        let [mut key_lengths, mut keys, mut value_lengths, mut values] = self.sections.each_ref().map(Vec::as_slice);
        for _ in 0..record_count {
            let key = take_bytes(&mut keys, read_length(&mut key_lengths)?)?;
            self.writer.push_record(key, take_bytes(&mut values, read_length(&mut value_lengths)?)?)?;
        }
        if values.is_empty() { Ok(()) } else { Err(io::Error::other("a block has more records than it declares")) }
    }
}

impl Read for RecordReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.writer.lines.fill_buf()?.is_empty() {
            self.writer.lines.set_position(0);
            self.writer.lines.get_mut().clear();
            while self.writer.lines.get_ref().len() < buffer.len() && !self.input.fill_buf()?.is_empty() {
                self.read_item()?;
            }
        }
        self.writer.lines.read(buffer)
    }
}

/// Returns the header of a file whose blocks are compressed with `codec`.
pub fn build_header(codec: Option<Codec>) -> io::Result<Vec<u8>> {
    let mut header = MAGIC.to_vec();
    push_text(BYTES_CLASS.as_bytes(), &mut header);
    push_text(TEXT_CLASS.as_bytes(), &mut header);
    header.extend([u8::from(codec.is_some()); 2]);
    if let Some(codec) = codec {
        let class = match codec {
            Codec::Deflate => "DefaultCodec",
            Codec::Gzip => "GzipCodec",
            Codec::Bzip2 => "BZip2Codec",
            Codec::Snappy => "SnappyCodec",
            Codec::Zstd => "ZStandardCodec",
            Codec::Xz | Codec::Lz4 | Codec::Lzo => {
                return Err(io::Error::other(format!("hpipe writes no SequenceFile with {}", codec.extension())));
            }
        };
        push_text(format!("org.apache.hadoop.io.compress.{class}").as_bytes(), &mut header);
    }
    let metadata_count = 0u32;
    header.extend(metadata_count.to_be_bytes());
    header.extend(SYNC_MARKER);
    Ok(header)
}

/// Writes a sync marker and a record for each of `lines`, as one block if there is a `codec`.
pub fn write_records(lines: &[u8], codec: Option<Codec>, out: &mut impl Write) -> io::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    let mut encoded = [&SYNC_ESCAPE[..], &SYNC_MARKER].concat();
    let [mut key_lengths, mut keys, mut value_lengths, mut values] = Default::default();
    let mut line_start = 0;
    for line_end in memchr::memchr_iter(b'\n', lines) {
        let value_start = Vec::len(&values);
        push_text(&lines[std::mem::replace(&mut line_start, line_end + 1)..line_end], &mut values);
        if codec.is_some() {
            push_length(EMPTY_KEY.len(), &mut key_lengths);
            keys.extend(EMPTY_KEY);
            push_length(values.len() - value_start, &mut value_lengths);
        } else {
            let lengths = [EMPTY_KEY.len() + values.len(), EMPTY_KEY.len()].map(|len| (len as u32).to_be_bytes());
            encoded.extend_from_slice([lengths[0], lengths[1], EMPTY_KEY].as_flattened());
            encoded.append(&mut values);
        }
    }
    if let Some(codec) = codec {
        push_length(key_lengths.len(), &mut encoded);
        for section in [key_lengths, keys, value_lengths, values] {
            // Hadoop's decoders of the other codecs accept only one member, and that of Snappy only small ones.
            let member_size = if codec == Codec::Snappy { codec.member_size() } else { usize::MAX };
            let mut compressed = Vec::new();
            section.chunks(member_size).try_for_each(|member| codec.compress(member, &mut compressed))?;
            push_text(&compressed, &mut encoded);
        }
    }
    out.write_all(&encoded)
}
