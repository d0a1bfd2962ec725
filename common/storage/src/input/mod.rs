//! Reads files, pipes, commands and tables as rows of a single format.

mod catalog;
mod charset;
mod csv;
mod decimal_separator;
mod escapes;
mod explicit_columns;
mod file;
mod file_version;
mod footer;
mod header;
mod header_reader;
mod key_pruning;
mod layout;
mod limits;
mod line_cleanup;
mod lines;
mod normalize;
mod open;
mod options;
mod pipe;
mod raw_rows;
mod reader;
mod schema_merge;
mod sniff;
mod table_sample;
mod type_sample;

pub use catalog::{BucketSample, Catalog, Location, PruningSpec, Source, TableInfo};
pub use file::read_internal_rows;
pub use layout::{ColumnUse, Layout};
pub use lines::Lines;
pub use normalize::{BlankLines, Normalizer, enforce_field_count};
pub use options::{InputFormat, ReadOptions, get_data_extension, get_default_separators};
pub use pipe::{InputPipe, Pipe, PipeTrust};
pub use reader::{FILE_NAME_COLUMN, Input, SourceReader};
pub use sniff::{UTF8_BOM, starts_with_bom};
pub use table_sample::ExistingTableSample;
