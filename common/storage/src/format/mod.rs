//! Readers and writers for the file formats other than plain delimited text.

#[cfg_attr(not(feature = "columnar"), path = "without_columnar.rs")]
mod columnar;
mod jsonl_read;
mod jsonl_write;
mod line_format;
mod open_csv;
mod pretty;
mod request;
pub mod sequence_file;
mod serde_options;
mod storage;
mod timestamp_formats;
mod typed_line;

pub use columnar::{open_binary_file, parse_avro_columns, write_binary_file};
pub use jsonl_read::{JsonReader, KeySample};
pub use jsonl_write::to_json_lines;
pub use line_format::{FieldCounts, LineFormat};
pub use open_csv::OpenCsv;
pub use pretty::{PrettyStyle, to_pretty};
pub use request::{BinaryFile, ByteSink, ColumnSource, ROW_GROUP_SIZE, ReadRequest};
pub use serde_options::{RegexSerde, SerdeOptions};
pub use storage::StorageFormat;
pub use timestamp_formats::TimestampFormats;
pub use typed_line::TypedLine;
