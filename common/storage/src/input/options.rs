//! The options that describe how to read an input.

use hpipe_core::error::MessageStyle;
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::row::{Dialect, NullMarkers, Schema, Style};
use hpipe_core::value::nested::Separators;

use super::PipeTrust;
use crate::codec::Codec;
use crate::format::StorageFormat;
use crate::table::Table;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ReadOptions {
    pub has_header: bool,
    pub skip_lines: u64,
    pub columns: Option<Schema>,
    /// `--columns auto`.
    pub infers_types: bool,
    /// Whether the rows end with `FILE_NAME_COLUMN`, even if no operator refers to it by name.
    pub reads_file_name: bool,
    pub delimiter: Option<u8>,
    pub nulls: Vec<String>,
    pub is_escaped: bool,
    pub is_quoted: Option<bool>,
    pub lenient: bool,
    pub strict: bool,
    /// See `Format::is_reformattable`.
    pub is_reformattable: bool,
    pub message_style: MessageStyle,
    /// The table's definition from a HiveQL script, which overrides its `_table.json`.
    pub definition: Option<Box<crate::table::Manifest>>,
    /// The source of the partitions of a table with a `definition`, if it is not the table's directory.
    #[serde(skip)]
    pub partition_catalog: Option<std::sync::Arc<dyn crate::table::PartitionCatalog>>,
    pub pipe_trust: PipeTrust,
    pub format: Option<InputFormat>,
    pub comment: Option<String>,
    /// An encoding label that `encoding_rs` accepts.
    pub encoding: Option<String>,
    pub splits_on_whitespace: bool,
    /// `.` or `,`, if set explicitly.
    pub decimal_separator: Option<u8>,
    pub is_union: bool,
    /// For a table: whether the files in a partition's subdirectories are read too.
    pub reads_subdirectories: bool,
    /// For a table of Parquet or ORC files: whether columns are matched by position, ignoring the column names in the
    /// files.
    pub matches_columns_by_position: bool,
    /// The directory to which a piped columnar file is copied, because its footer must be read first.
    pub spill_directory: Option<PathBuf>,
    /// For a temporary copy of a stream: the stream's name. Messages then give row numbers, not the copy's line numbers.
    pub copied_stream_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum InputFormat {
    Text,
    #[value(alias = "ndjson")]
    Jsonl,
}

impl ReadOptions {
    /// Adapts these options to a table of an SQL statement.
    #[must_use]
    pub fn for_sql(self) -> Self {
        Self { is_reformattable: true, message_style: MessageStyle::Sql, ..self }
    }

    pub fn open_table(&self, directory: &Path) -> Result<Table> {
        let table = match (&self.partition_catalog, &self.definition) {
            (Some(_), Some(definition)) => Table::open_registered(directory, definition),
            (_, definition) => Table::open_with_definition(directory, definition.as_deref()),
        };
        Ok(table?.with_subdirectories(self.reads_subdirectories))
    }

    /// The dialect of a file that no `_table.json` describes.
    pub fn resolve_dialect(&self, path: &Path) -> Result<Dialect> {
        let has_csv_extension = get_data_extension(path) == "csv";
        let delimiter = self.delimiter.unwrap_or(if has_csv_extension { b',' } else { b'\t' });
        let style = match self.is_quoted {
            Some(true) => Style::Csv,
            None if has_csv_extension || b",;".contains(&delimiter) => Style::Csv,
            _ if self.is_escaped => Style::Escaped,
            _ => Style::Plain,
        };
        let nulls = if self.nulls.is_empty() {
            NullMarkers::default_for(delimiter, style)
        } else {
            NullMarkers::new(self.nulls.clone())
        };
        Dialect { delimiter, style, nulls }.validate()
    }

    /// Whether to use `announced`, the dialect declared by the hpipe tool that writes to the input pipe. Options that
    /// describe the input take precedence.
    pub(super) fn accepts_dialect(&self, announced: &Dialect) -> bool {
        let is_tab_separated = announced.delimiter == b'\t';
        self.delimiter.is_none_or(|delimiter| is_tab_separated && delimiter == b'\t')
            && (self.is_quoted.is_none() || (self.is_quoted == Some(false) && announced.style == Style::Escaped))
            && !self.is_escaped
            && !self.splits_on_whitespace
    }

    /// Chooses text or JSON lines from `--format` or the extension of `path`. Parquet and ORC are detected from the
    /// content instead.
    pub(super) fn resolve_storage(&self, path: &Path) -> StorageFormat {
        let has_jsonl_extension =
            self.has_header && StorageFormat::from_extension(&get_data_extension(path)) == StorageFormat::Jsonl;
        if self.format.map_or(has_jsonl_extension, |format| format == InputFormat::Jsonl) {
            StorageFormat::Jsonl
        } else {
            StorageFormat::Text
        }
    }

    /// Whether a backslash escapes a quote inside quotes.
    pub fn has_escaped_quotes(&self) -> bool {
        self.is_escaped && self.is_quoted == Some(true)
    }

    /// Returns the first option that conflicts with a self-describing input. `dialect` is that input's dialect, or
    /// `None` if it is not delimited text.
    pub(super) fn find_conflicting_option(&self, dialect: Option<&Dialect>) -> Option<&'static str> {
        let is_quoted = dialect.map(|dialect| dialect.style == Style::Csv);
        let is_null = |marker: &String| dialect.is_some_and(|dialect| dialect.is_null(marker.as_bytes()));
        if !self.nulls.iter().all(is_null) {
            Some("--null (--null-out sets the output's NULL marker, and nullif() converts a value to NULL)")
        } else if self.delimiter.is_some_and(|explicit| dialect.is_none_or(|dialect| dialect.delimiter != explicit)) {
            Some("-d (--to sets the output's dialect)")
        } else if self.is_quoted == Some(true) && is_quoted != Some(true) {
            Some("--quote")
        } else if self.is_quoted == Some(false) && is_quoted == Some(true) {
            Some("--no-quote")
        } else if self.splits_on_whitespace {
            Some("-d blanks")
        } else if self.comment.is_some() {
            Some("--comment")
        } else if self.encoding.is_some() {
            Some("--encoding")
        } else if self.skip_lines > 0 {
            Some("--skip-lines")
        } else {
            None
        }
    }
}

/// The separators of nested values in a text file that has no `_table.json`. `None` means that nested values are
/// written as JSON.
pub fn get_default_separators(dialect: &Dialect, is_in_table: bool) -> Option<Separators> {
    (dialect.delimiter == 1 || (is_in_table && dialect.style != Style::Csv)).then(Separators::default)
}

/// Returns the lowercase extension of `path`, ignoring a compression extension: `csv` for both `a.CSV` and `a.csv.gz`.
pub fn get_data_extension(path: &Path) -> String {
    let uncompressed_path = if Codec::from_extension(path).is_some() { &path.with_extension("") } else { path };
    uncompressed_path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}
