//! Encodes rows as the bytes of one file, in any storage format.

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Dialect, FieldRewriter, Format, Relation, Stream};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::value::nested::{HiveTextCodec, Separators};

use super::framing::Framing;
use super::write::{Destination, write_framed_rows, write_rows};
use crate::format::{LineFormat, SerdeOptions, StorageFormat, to_json_lines, write_binary_file};
use crate::input::enforce_field_count;
use crate::table::Manifest;

pub struct Encoding {
    pub storage: StorageFormat,
    /// Applies only to text storage.
    pub dialect: Dialect,
    /// Applies only to text storage. If `None`, nested values are written as JSON.
    pub separators: Option<Separators>,
    pub serde: SerdeOptions,
    /// `--float-format plain`.
    pub has_plain_floats: bool,
    /// Whether a value that `dialect` cannot represent is written unchanged, instead of being an error.
    pub allows_ambiguous_values: bool,
}

impl Encoding {
    pub fn from_manifest(manifest: &Manifest) -> Self {
        Self {
            storage: manifest.format,
            dialect: manifest.dialect.clone(),
            separators: Some(manifest.separators),
            serde: manifest.serde.clone(),
            has_plain_floats: false,
            allows_ambiguous_values: false,
        }
    }

    /// `build_header` returns the bytes that precede the rows of a text file.
    pub fn write(
        &self,
        mut relation: Relation,
        build_header: impl FnOnce(&Format) -> Result<Buffer>,
        destination: &Destination,
        resources: &Resources,
    ) -> Result<()> {
        if self.has_plain_floats && self.storage.is_text() {
            relation.rows = FieldRewriter::for_plain_floats(&relation.format).apply(relation.rows);
        }
        let framing = match destination.codec {
            codec if self.serde.is_sequence_file => Some(Framing::SequenceFile(codec)),
            codec => codec.map(Framing::Compressed),
        };
        let write_lines = |rows| {
            write_framed_rows(
                Relation { format: Format::default(), rows },
                Buffer::default(),
                destination,
                framing,
                resources,
            )
        };
        match self.storage {
            StorageFormat::Text => {
                if let Some(separators) = self.separators {
                    let text_codec = HiveTextCodec::new(
                        separators,
                        self.dialect.null_marker(),
                        relation.format.lenient,
                        self.serde.is_binary_base64,
                    );
                    relation.rows =
                        FieldRewriter::for_hive_text_encoding(&relation.format, text_codec).apply(relation.rows);
                }
                if let Some(line_format) = LineFormat::new(&self.serde, &self.dialect)? {
                    let dialect = relation.format.dialect;
                    return write_lines(relation.rows.map(move |batch| line_format.encode_rows(batch, &dialect)));
                }
                let relation = match self.allows_ambiguous_values {
                    true => relation.into_ambiguous_dialect(&self.dialect),
                    false => relation.into_dialect(&self.dialect),
                };
                let header = build_header(&relation.format)?;
                write_framed_rows(relation, header, destination, framing, resources)
            }
            StorageFormat::Jsonl => {
                self.serde.rename_to_json_keys(&mut relation.format.schema.columns);
                write_lines(to_json_lines(enforce_column_count(relation), self.has_plain_floats))
            }
            storage => {
                let write_bytes = |bytes: &[u8]| {
                    STATS.bytes_out.add(bytes.len());
                    destination.write(bytes)
                };
                write_binary_file(
                    enforce_column_count(relation),
                    (storage, &self.serde),
                    destination.codec,
                    &write_bytes,
                    resources,
                )
            }
        }
    }
}

pub fn build_empty_header(_: &Format) -> Result<Buffer> {
    Ok(Buffer::default())
}

pub(super) fn write_lines(rows: Stream, destination: &Destination, resources: &Resources) -> Result<()> {
    write_rows(Relation { format: Format::default(), rows }, Buffer::default(), destination, resources)
}

/// Unless the schema is exact, fits every row to the schema's column count, which for unnamed columns is that of the
/// first row. Adds a column to an empty schema, because even an empty file needs one.
fn enforce_column_count(Relation { mut format, mut rows }: Relation) -> Relation {
    if format.schema.columns.is_empty() {
        format.schema.columns.push(Column::default());
    }
    let column_count = format.schema.columns.len();
    let dialect = format.dialect.clone();
    let lenient = format.lenient;
    if !format.schema.is_exact {
        rows = rows.map(move |batch| enforce_field_count(batch, &dialect, column_count, lenient, false));
    }
    Relation { format, rows }
}
