//! Decodes text in another character set to UTF-8.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use hpipe_core::runtime::resources::KB;

use crate::codec::{NamedDecoder, Reader};

#[derive(Clone, Copy, PartialEq)]
pub struct Charset {
    encoding: &'static Encoding,
    /// Whether the bytes 0x80 to 0x9F are the control characters with those codes.
    has_c1_controls: bool,
}

impl From<&'static Encoding> for Charset {
    fn from(encoding: &'static Encoding) -> Self {
        Self { encoding, has_c1_controls: false }
    }
}

impl Charset {
    /// `encoding_rs` reads ISO-8859-1, ISO-8859-9 and ISO-8859-11 as the Windows code pages that extend them. Java does not.
    pub fn from_java_name(name: &str) -> Option<Self> {
        let encoding = Encoding::for_label(name.as_bytes())?;
        let code_page = encoding.name().strip_prefix("windows-");
        Some(Self { encoding, has_c1_controls: code_page.is_some_and(|number| !name.contains(number)) })
    }

    pub fn create_decoder(self, encoded_reader: Reader) -> Reader {
        let encoded_reader = BufReader::with_capacity(256 * KB, encoded_reader);
        if self.has_c1_controls {
            let decode_byte = |byte: u8| match byte {
                0x80..=0x9F => char::from(byte).to_string(),
                _ => self.encoding.decode_without_bom_handling(&[byte]).0.into_owned(),
            };
            let decoding_table = (0..=u8::MAX).map(decode_byte).collect();
            return Box::new(SingleByteDecoder { encoded_reader, decoding_table, decoded: io::Cursor::default() });
        }
        let text = encoding_rs_rw::DecodingReader::new(encoded_reader, self.encoding.new_decoder());
        Box::new(NamedDecoder(self.encoding.name().trim_end_matches("LE").into(), Box::new(text)))
    }
}

struct SingleByteDecoder {
    encoded_reader: BufReader<Reader>,
    /// The character of each byte.
    decoding_table: Vec<String>,
    decoded: io::Cursor<String>,
}

impl Read for SingleByteDecoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            let bytes = self.encoded_reader.fill_buf()?;
            let len = bytes.len();
            self.decoded =
                io::Cursor::new(bytes.iter().map(|&byte| &*self.decoding_table[usize::from(byte)]).collect());
            self.encoded_reader.consume(len);
        }
        self.decoded.read(buffer)
    }
}
