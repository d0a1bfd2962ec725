//! The quoting style, which determines how a value can contain a delimiter or a line break.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    /// No quoting or escaping: every byte is data.
    Plain,
    /// Backslash escapes, as in PostgreSQL's dumps.
    Escaped,
    /// Fields enclosed in double quotes, inside which a quote is doubled.
    Csv,
}
