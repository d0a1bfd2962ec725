//! Error hints for rows that do not have the expected fields.

use super::{Dialect, Style};
use crate::error::{Error, Flag, MessagePart, pluralize, quote_value};
use crate::failure;

pub const TITLE_HINT: &str = "if the file starts with a title or comments, --skip-lines N skips the first N lines";
pub const HEADER_HINT: &str = "if the first line is a header, add -H";

/// Builds the error for `line`, which has the wrong number of fields. `expectation` is the clause after "but" in the
/// message.
pub fn build_field_count_error(line: &[u8], dialect: &Dialect, expectation: &str, is_first_line: bool) -> Error {
    let field_count = memchr::memchr_iter(dialect.delimiter, line).count() + 1;
    let error = failure!("the row {} has {}, but {expectation}", quote_value(line), pluralize(field_count, "field"));
    match suggest_delimiter(line) {
        Some(hint) if field_count == 1 => error.hint(hint),
        _ if field_count == 1 && is_first_line => error.hint(TITLE_HINT),
        _ if dialect.style == Style::Plain && line.contains(&b'"') => {
            error.hint("quotes are ordinary characters in this format (--quote reads them as in CSV)")
        }
        _ => error,
    }
}

/// Returns a hint that names the most frequent of the common delimiters in `line`, if any occurs.
pub fn suggest_delimiter(line: &[u8]) -> Option<MessagePart> {
    let candidates = [(b'|', " '|'"), (b',', " ,"), (b';', " ';'"), (b'\t', " '\\t'"), (1, " '\\001'")];
    let count_occurrences = |byte| memchr::memchr_iter(byte, line).count();
    let (byte, option_value) = candidates.into_iter().max_by_key(|&(byte, _)| count_occurrences(byte))?;
    let advice = format!("if fields are separated by {}, add ", quote_value(&[byte]));
    (count_occurrences(byte) > 0).then(|| MessagePart::with_flag(advice, Flag::Delimiter, option_value))
}
