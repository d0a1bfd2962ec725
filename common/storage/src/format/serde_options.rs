//! How a Hive SerDe encodes a table's files, beyond the storage format and the dialect.

use std::collections::BTreeMap;
use std::ops::Not;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::{self, Type};
use hpipe_expr::Pattern;
use serde::{Deserialize, Serialize};

use super::OpenCsv;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SerdeOptions {
    #[serde(skip_serializing_if = "Not::not")]
    pub is_binary_base64: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_csv: Option<OpenCsv>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub regex: Option<RegexSerde>,
    /// The field delimiter of MultiDelimitSerDe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub multi_delimiter: Option<String>,
    /// Maps a column name to its JSON key, for the columns in which the two differ.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub json_keys: BTreeMap<String, String>,
    /// Whether the lines are the records of a SequenceFile.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_sequence_file: bool,
    /// Whether the table has an LZO input format, with which Hive skips every file that is not `.lzo`.
    #[serde(skip_serializing_if = "Not::not")]
    pub requires_lzo: bool,
    /// An `encoding_rs` label. `None` is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub footer_line_count: Option<std::num::NonZeroUsize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timestamp_formats: Option<String>,
    /// The JSON of an Avro table's explicit schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub avro_schema: Option<Arc<str>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RegexSerde {
    pub pattern: String,
    pub ignores_case: bool,
    pub output_format: Option<String>,
}

impl RegexSerde {
    pub fn compile(&self) -> Result<Pattern> {
        Pattern::for_entire_text(&format!("{}{}", if self.ignores_case { "(?i)" } else { "" }, self.pattern))
    }
}

impl SerdeOptions {
    /// Whether files that are written with `other` can be read with `self`. An Avro file carries its own schema.
    pub fn has_same_encoding(&self, other: &Self) -> bool {
        *self == Self { avro_schema: self.avro_schema.clone(), ..other.clone() }
    }

    /// Whether a `LineFormat` divides the lines into fields.
    pub fn has_line_format(&self) -> bool {
        self.open_csv.is_some() || self.regex.is_some() || self.multi_delimiter.is_some()
    }

    /// Whether a file is more than rows in the table's dialect. Its values may then not be representable in that dialect.
    pub fn has_field_encoding(&self) -> bool {
        self.is_binary_base64 || self.has_line_format() || self.is_sequence_file || self.timestamp_formats.is_some()
    }

    /// Rejects the options under which written rows would not be read back.
    pub fn validate_writable(&self) -> Result<()> {
        if let Some(list) = &self.timestamp_formats {
            let text = b"2001-02-03 04:05:06";
            let parsed = super::TimestampFormats::parse(list)?.parse_value(text);
            if parsed.is_some() && parsed != value::parse(Type::Timestamp, text).and_then(|time| time.as_timestamp()) {
                return Err(usage!("cannot write to a table whose timestamp.formats misreads yyyy-MM-dd HH:mm:ss"));
            }
        }
        match (&self.encoding, self.footer_line_count) {
            (Some(encoding), _) => Err(usage!("cannot write to a table whose serialization.encoding is {encoding}")),
            (_, Some(_)) => Err(usage!("cannot write to a table whose files are read with skip.footer.line.count")),
            _ => Ok(()),
        }
    }

    pub fn set_encoding(&mut self, label: &str) -> Result<()> {
        let encoding =
            encoding_rs::Encoding::for_label(label.as_bytes()).filter(|encoding| encoding.is_ascii_compatible());
        let encoding = encoding.ok_or_else(|| usage!("serialization.encoding = {label:?} is not supported"))?;
        self.encoding = (encoding != encoding_rs::UTF_8).then(|| label.into());
        Ok(())
    }

    pub fn rename_to_json_keys(&self, columns: &mut [Column]) {
        for name in columns.iter_mut().filter_map(|column| column.name.as_mut()) {
            if let Some(key) = self.json_keys.get(name) {
                name.clone_from(key);
            }
        }
    }
}
