//! The header line of `--to typed` text, which declares the columns and the dialect of the rows.

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::row::{Column, Dialect, Format, name_from_bytes, name_to_bytes};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct TypedLine {
    /// Empty if the columns are unknown, as for the output of a script.
    pub columns: Vec<Column>,
    pub dialect: Dialect,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    comments: String,
    /// Whether the writing tool added this header line without `--to typed`. If true, the reading tool's output does
    /// not inherit the typed format.
    #[serde(rename = "unasked", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_implicit: bool,
}

impl TypedLine {
    const PREFIX: &[u8] = b"#hpipe ";

    pub fn from_format(format: &Format, is_implicit: bool) -> Self {
        let columns = if format.schema.is_exact { format.schema.columns.clone() } else { Vec::new() };
        Self {
            columns,
            dialect: format.dialect.clone(),
            comments: name_from_bytes(&format.schema.comments),
            is_implicit,
        }
    }

    pub fn comments(&self) -> Vec<u8> {
        name_to_bytes(&self.comments)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [Self::PREFIX, &serde_json::to_vec(self).expect("a typed header line is always serializable"), b"\n"].concat()
    }

    pub fn is_at_start_of(text: &[u8]) -> bool {
        text.strip_prefix(Self::PREFIX).is_some_and(|rest| rest.starts_with(b"{\""))
    }

    pub fn parse(line: &[u8]) -> Result<Self> {
        const ERROR_CONTEXT: &str = "the typed header line is invalid";
        let typed_line: Self = serde_json::from_slice(&line[Self::PREFIX.len()..]).context(ERROR_CONTEXT)?;
        match typed_line.dialect.find_conflict() {
            Some(reason) => Err(failure!("{ERROR_CONTEXT}: {reason}")),
            None => Ok(typed_line),
        }
    }
}
