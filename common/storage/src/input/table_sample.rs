//! Samples a table written by another program, so that rows added to it can use the same format.

use std::path::Path;

use hpipe_core::error::{Error, Result, pluralize, quote_value};
use hpipe_core::failure;
use hpipe_core::row::{Column, Dialect, Schema, Style, name_from_bytes};
use serde::{Deserialize, Serialize};

use super::header_reader::HeaderReader;
use super::open::OpenedSource;
use super::{Normalizer, ReadOptions, Source, get_data_extension};
use crate::format::StorageFormat;
use crate::table::{Snapshot, describe_columns};

const HIVE_DELIMITER: u8 = 1;
const MISMATCH_HINT: &str = "write to another directory, or replace the whole table with --overwrite=all";

/// A sample of a table that has no `_table.json`: the first row of a text file, or the columns of a columnar file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExistingTableSample {
    file: String,
    line: Vec<u8>,
    pub storage: StorageFormat,
    pub columns: Option<Vec<Column>>,
}

impl ExistingTableSample {
    /// Returns `None` if `table` has no rows. Fails if its files are in a format that cannot be appended to.
    pub fn sample_table(table: &Snapshot) -> Result<Option<Self>> {
        let header_reader = HeaderReader {
            options: ReadOptions { delimiter: Some(b'\t'), ..ReadOptions::default() },
            ..HeaderReader::default()
        };
        for file in table.partitions.iter().flat_map(|partition| &partition.files) {
            let source = Source::from_file(&file.path, file.identity, Dialect::default());
            let add_format_hint =
                |error: Error| error.hint(format_args!("text files cannot be added to this table: {MISMATCH_HINT}"));
            let opened = OpenedSource::new(&source, &header_reader).map_err(add_format_hint)?;
            let is_json = ["json", "jsonl", "ndjson"].contains(&&*get_data_extension(&file.path));
            let storage = if is_json { StorageFormat::Jsonl } else { opened.storage };
            if opened.preamble.typed_line.is_some() {
                return Err(add_format_hint(failure!("{}: this file starts with names and types", source.name())));
            }
            if opened.preamble.column_count().is_some() {
                return Ok(Some(Self {
                    file: source.name(),
                    line: opened.preamble.first_row.unwrap_or_default(),
                    storage,
                    columns: opened.preamble.columns,
                }));
            }
        }
        Ok(None)
    }

    /// Returns Hive's default dialect if the row contains `HIVE_DELIMITER`. No other dialect can be detected from one
    /// row.
    pub fn detect_dialect(&self) -> Option<Dialect> {
        self.line
            .contains(&HIVE_DELIMITER)
            .then(|| Dialect { delimiter: HIVE_DELIMITER, ..Dialect::tab_separated(Style::Plain) })
    }

    /// Returns the columns that new rows must have. Fails if `schema`, `storage` or `dialect` is incompatible with the
    /// table's existing files.
    pub fn resolve_columns(&self, schema: &Schema, storage: StorageFormat, dialect: &Dialect) -> Result<Vec<Column>> {
        match &self.columns {
            _ if storage != self.storage => Err(failure!(
                "{}: this is {}, so {storage} files cannot be added to its table; {MISMATCH_HINT}",
                self.file,
                self.storage
            )),
            Some(file_columns) if schema.has_no_rows || Column::are_compatible(file_columns, &schema.columns) => {
                Ok(file_columns.clone())
            }
            Some(file_columns) => {
                let [file_columns, new_columns] =
                    [file_columns, &schema.columns].map(|columns| describe_columns(columns));
                Err(failure!(
                    "{}: its columns are ({file_columns}), unlike those written, ({new_columns}); {MISMATCH_HINT}",
                    self.file
                ))
            }
            None if storage.is_text() => {
                Ok((0..self.infer_column_count(schema, dialect)?).map(|column| schema.column(column)).collect())
            }
            None => Ok(schema.columns.clone()),
        }
    }

    /// Returns the table's column count. Fails if the sampled row is a header, or does not match `schema` when parsed
    /// as `dialect`.
    fn infer_column_count(&self, schema: &Schema, dialect: &Dialect) -> Result<usize> {
        let row_error =
            |reason: String| failure!("{}: the row {} {reason}; {MISMATCH_HINT}", self.file, quote_value(&self.line));
        let line = Normalizer::new(dialect.clone(), b'\n', true).normalize_line(&[&self.line[..], b"\n"].concat());
        let line = line.unwrap_or_else(|_| self.line.clone());
        let fields: Vec<&[u8]> = line.split(|&byte| byte == dialect.delimiter).collect();
        let has_csv_extension = get_data_extension(Path::new(&self.file)) == "csv";
        let is_delimiter = |&byte: &u8| byte == HIVE_DELIMITER || byte == b'\t' || (has_csv_extension && byte == b',');
        let is_column_name =
            |(field, column): (&&[u8], &Column)| column.has_name(&name_from_bytes(&dialect.decode_text(field)));
        let field_count = fields.len();
        let column_count = schema.columns.len();
        if (column_count > 0 && column_count != field_count)
            || (field_count == 1 && dialect.style == Style::Plain && line.iter().any(is_delimiter))
        {
            let fields = pluralize(field_count, "field");
            let delimiter = quote_value(&[dialect.delimiter]);
            return Err(row_error(format!(
                "has {fields} between {delimiter}, unlike the {} written",
                pluralize(column_count, "column")
            )));
        }
        if column_count > 0 && fields.iter().zip(&schema.columns).all(is_column_name) {
            return Err(row_error("is a header, which the files written would lack".into()));
        }
        Ok(field_count)
    }
}
