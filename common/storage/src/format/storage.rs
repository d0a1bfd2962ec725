//! The storage formats of a table's data files.

use hpipe_core::error::Result;
use hpipe_core::row::Schema;
use hpipe_core::usage;
use serde::{Deserialize, Serialize};

use crate::codec::Codec;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StorageFormat {
    #[default]
    Text,
    Jsonl,
    Parquet,
    Orc,
    Avro,
}

impl StorageFormat {
    pub fn is_text(&self) -> bool {
        *self == Self::Text
    }

    /// A binary file declares its columns and is compressed internally, so no codec wraps the whole file.
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Parquet | Self::Orc | Self::Avro)
    }

    pub fn extension(self) -> Option<&'static str> {
        [None, Some("jsonl"), Some("parquet"), Some("orc"), Some("avro")][self as usize]
    }

    pub fn from_extension(extension: &str) -> Self {
        match extension {
            "jsonl" | "ndjson" => Self::Jsonl,
            "parquet" | "pq" => Self::Parquet,
            "orc" => Self::Orc,
            "avro" => Self::Avro,
            _ => Self::Text,
        }
    }

    /// Detects a binary format from `head`, the first bytes of a file. Text can also start with `PAR1` or `ORC`, so
    /// binary bytes must follow the magic number.
    pub fn from_magic_bytes(head: &[u8]) -> Option<Self> {
        let has_control_byte = || head[..head.len().min(256)].iter().any(|byte| matches!(byte, 0 | 0x0E..=0x19));
        match head {
            [b'P', b'A', b'R', b'1', 0x15, ..] => Some(Self::Parquet),
            [b'O', b'R', b'C', ..] if has_control_byte() => Some(Self::Orc),
            [b'O', b'b', b'j', 1, rest @ ..]
                if memchr::memmem::find(rest, b"avro.").is_some()
                    || rest.starts_with(&[2])
                    || rest.starts_with(&[4]) =>
            {
                Some(Self::Avro)
            }
            _ => None,
        }
    }

    pub fn default_codec(self) -> Option<Codec> {
        [None, None, Some(Codec::Snappy), Some(Codec::Deflate), Some(Codec::Snappy)][self as usize]
    }

    /// Rejects a `schema` with unknown columns, unless the format is text or there are no rows.
    pub fn validate_columns(self, schema: &Schema) -> Result<()> {
        if !self.is_text() && schema.columns.is_empty() && !schema.has_no_rows {
            return Err(usage!("{self} needs to know its columns; use --as to name the output columns of a script"));
        }
        Ok(())
    }

    pub fn validate_codec(self, codec: Option<Codec>) -> Result<()> {
        match (self, codec) {
            (Self::Parquet | Self::Orc, Some(codec @ (Codec::Bzip2 | Codec::Xz | Codec::Lzo)))
            | (Self::Parquet, Some(codec @ Codec::Deflate)) => {
                Err(usage!("{self} has no {} compression; it has snappy, gzip, zstd, lz4 and none", codec.extension()))
            }
            (Self::Avro, Some(codec @ (Codec::Gzip | Codec::Lz4 | Codec::Lzo))) => Err(usage!(
                "{self} has no {} compression; it has snappy, deflate, zstd, bzip2, xz and none",
                codec.extension()
            )),
            _ => Ok(()),
        }
    }
}

impl std::fmt::Display for StorageFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["delimited text", "JSON lines", "Parquet", "ORC", "Avro"][*self as usize])
    }
}
