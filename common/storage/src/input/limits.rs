//! The maximum row length, and the errors for unterminated rows.

use hpipe_core::error::Error;
use hpipe_core::failure;

pub use hpipe_core::row::MAX_ROW_BYTES;

pub fn row_too_long_error() -> Error {
    failure!("a row is longer than the limit of 256 MB; is this a text file, with line ends?")
}

pub fn unclosed_quote_error() -> Error {
    failure!("a quote is never closed; if quotes are data here, add --no-quote")
}
