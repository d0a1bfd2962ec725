//! Detects an input's format from its first bytes, and decompresses and transcodes it to UTF-8 text if possible.

use std::io::{self, Cursor, Read};
use std::path::Path;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::resources::KB;

use super::charset::Charset;
use super::pipe::FillingReader;
use crate::codec::{Codec, Reader};
use crate::format::StorageFormat;

pub const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

pub fn starts_with_bom(text: &[u8]) -> bool {
    text.starts_with(UTF8_BOM) || matches!(text, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..])
}

/// Returns the first bytes of `reader`, and a reader that yields the whole input including them.
pub fn peek_head(mut reader: Reader) -> io::Result<(Vec<u8>, Reader)> {
    const MAX_SIGNATURE_BYTES: usize = 16;
    let mut head = vec![0; 4 * KB];
    let mut len = 0;
    // Stop at a line ending, so that a slow writer's first row is processed without waiting for its second row.
    while len < MAX_SIGNATURE_BYTES && !head[..len].ends_with(b"\n") {
        match reader.read(&mut head[len..])? {
            0 => reader = Box::new(io::empty()),
            read_len => {
                len += read_len;
                continue;
            }
        }
        break;
    }
    head.truncate(len);
    Ok((head.clone(), Box::new(Cursor::new(head).chain(reader))))
}

/// What is known about an input's content, which determines the format checks that apply.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpectedContent {
    /// A table file written by hpipe. hpipe writes no byte-order mark (BOM), so bytes that look like one are data.
    HpipeText,
    /// For `--lenient`: any content that has no known file signature.
    AnyBytes,
    Text,
    /// Text in this encoding, unless a BOM indicates another.
    Encoded(Charset),
}

/// Returns a reader of UTF-8 text without a BOM. The second value is the length of the skipped BOM, or `None` if the
/// input is decompressed or transcoded, so that text offsets differ from file offsets.
pub fn decode_text(
    head: &[u8],
    raw: Reader,
    path: &Path,
    name: &str,
    expected_content: ExpectedContent,
) -> Result<(Reader, Option<u64>)> {
    if let Some(codec) = Codec::detect(head, path) {
        let (head, text) =
            peek_head(Box::new(FillingReader::new(codec.create_decoder(raw).context(name)?))).context(name)?;
        if Codec::detect(&head, Path::new("")).is_some() {
            return Err(failure!("{name}: this file is compressed twice; unpack it once"));
        }
        return Ok((decode_text(&head, text, Path::new(""), name, expected_content)?.0, None));
    }
    if let Some(description) = detect_unsupported_format(head)
        && (expected_content != ExpectedContent::HpipeText || StorageFormat::from_magic_bytes(head).is_none())
    {
        return Err(failure!("{name}: this is {description}, not delimited text"));
    }
    if expected_content == ExpectedContent::Text
        && let Some(description) = detect_binary_data(head, path)
    {
        return Err(failure!(
            "{name}: this looks like {description}, not delimited text (--lenient reads it as it is)"
        ));
    }
    Ok(match head {
        _ if expected_content == ExpectedContent::HpipeText => (raw, Some(0)),
        _ if let ExpectedContent::Encoded(charset) = expected_content
            && !starts_with_bom(head) =>
        {
            (charset.create_decoder(raw), None)
        }
        // The BOM overrides the byte order that is passed to the decoder.
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => (Charset::from(encoding_rs::UTF_16LE).create_decoder(raw), None),
        _ if head.starts_with(UTF8_BOM) => {
            let mut text = raw;
            text.read_exact(&mut [0; UTF8_BOM.len()]).context(name)?;
            (text, Some(UTF8_BOM.len() as u64))
        }
        _ => (raw, Some(0)),
    })
}

/// Returns a description for an error message if `head` looks like binary data that has no file signature. The
/// heuristic is that text in any encoding has few distinct control bytes.
fn detect_binary_data(head: &[u8], path: &Path) -> Option<String> {
    const CODEC_EXTENSIONS: [&str; 7] = ["lz4", "lzo", "lzo_deflate", "lzma", "br", "zz", "zlib"];
    const MAX_DISTINCT_CONTROL_BYTES: u32 = 3;
    // Bytes 1 to 8 (Hive's separators) and 0x1C to 0x1F (ASCII's separators) occur in text, so they are not counted.
    let is_non_text_control = |byte: &&u8| matches!(byte, 0 | 0x0E..=0x19);
    let distinct_control_count =
        head.iter().filter(is_non_text_control).fold(0u32, |byte_mask, byte| byte_mask | 1 << byte).count_ones();
    let is_utf8 = std::str::from_utf8(head).err().is_none_or(|error| error.error_len().is_none());
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let has_zeros_at_parity =
        |parity: usize| head.iter().enumerate().all(|(offset, &byte)| (byte == 0) == (offset % 2 == parity));
    if starts_with_bom(head) {
        None
    } else if CODEC_EXTENSIONS.contains(&&*extension) && (distinct_control_count > 0 || !is_utf8) {
        Some(format!("{extension} data"))
    } else if head.len() >= 16 && [0, 1].into_iter().any(has_zeros_at_parity) {
        Some("UTF-16 with no byte-order mark".into())
    } else if distinct_control_count > MAX_DISTINCT_CONTROL_BYTES && !is_utf8 {
        Some("compressed or binary data".into())
    } else {
        None
    }
}

fn detect_unsupported_format(head: &[u8]) -> Option<&'static str> {
    const SIGNATURES: &[(&[u8], &str)] = &[
        (b"PARE\x15", "encrypted Parquet"),
        (b"\x1F\x9D", "data packed by compress (--from 'gzip -dc FILE' reads it)"),
        (b"\xFF\x06\0\0sNaPpY", "framed snappy data"),
        (b"\x02\x21\x4C\x18", "lz4 data (--from 'lz4 -dc FILE' reads it)"),
        (b"PAR1\x15", "compressed Parquet"),
        (b"SEQ\x06", "a compressed SequenceFile"),
        (b"RCF\x01", "a Hive RCFile"),
        (b"Obj\x01\x02", "compressed Avro"),
        (b"Obj\x01\x04", "compressed Avro"),
        (b"ARROW1\0", "an Arrow file"),
        (b"PK\x03\x04", "a zip archive or a spreadsheet (xlsx, ods)"),
        (b"\xD0\xCF\x11\xE0", "an Excel 97 spreadsheet (xls) or another Office file"),
        (b"7z\xBC\xAF", "a 7z archive"),
        (b"SQLite format 3\0", "an SQLite database"),
        (b"%PDF-1.", "a PDF file"),
        (b"\xFF\xFE\0\0", "UTF-32 (iconv converts it)"),
        (b"\0\0\xFE\xFF", "UTF-32 (iconv converts it)"),
    ];
    if StorageFormat::from_magic_bytes(head) == Some(StorageFormat::Orc) {
        return Some("compressed ORC");
    }
    // An encrypted Parquet page starts with its 4-byte little-endian length, whose high byte is 0 below 16 MB.
    if matches!(head, [b'P', b'A', b'R', b'E' | b'1', _, _, _, 0, ..]) {
        return Some("encrypted Parquet");
    }
    if head.get(257..262) == Some(b"ustar") && head[..257].contains(&0) {
        return Some("a tar archive");
    }
    SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature)).map(|(_, description)| *description)
}
