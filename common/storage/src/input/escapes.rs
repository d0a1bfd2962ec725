//! Backslash escapes in raw text. A backslash before a line end continues the row, as MySQL writes it.

use hpipe_core::row::{Dialect, INTERNAL_ESCAPE_BYTE};
use hpipe_core::runtime::buffer::Buffer;

/// Whether a line feed after `preceding_bytes` is escaped, that is, preceded by an odd number of backslashes.
pub fn continues_row(preceding_bytes: &[u8]) -> bool {
    let preceding_bytes = preceding_bytes.trim_suffix(b"\r");
    preceding_bytes.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
}

/// Copies the complete rows in `data` to `out`, replacing each backslash-escaped delimiter with its internal escape
/// sequence. Escaped line endings are replaced too if `has_line_continuations` is set.
pub fn escape_separators(data: &[u8], dialect: &Dialect, has_line_continuations: bool, out: &mut Buffer) {
    let (mut copied_len, mut escaped_offset) = (0, usize::MAX);
    for offset in memchr::memchr2_iter(b'\\', INTERNAL_ESCAPE_BYTE, data) {
        let separator_range = match data[offset..] {
            [INTERNAL_ESCAPE_BYTE, ..] => offset..offset + 1,
            _ if offset == escaped_offset => continue,
            [_, next, ..] if next == dialect.delimiter => offset + 1..offset + 2,
            [_, b'\n', _, ..] if has_line_continuations => offset + 1..offset + 2,
            [_, b'\r', b'\n', _, ..] if has_line_continuations => offset + 1..offset + 3,
            // A trailing backslash is literal. It is doubled so that it stays literal if a field is appended.
            [_, b'\n', ..] | [_, b'\r', b'\n', ..] | [_, b'\r'] => {
                out.extend(&data[copied_len..=offset]);
                copied_len = offset;
                continue;
            }
            _ => {
                escaped_offset = offset + 1;
                continue;
            }
        };
        out.extend(&data[copied_len..separator_range.start]);
        copied_len = separator_range.end;
        for (index, &byte) in data[separator_range].iter().enumerate() {
            // Each escaped byte needs a backslash before it, so one is inserted before the LF of a CRLF.
            out.extend(&b"\\"[..index]);
            dialect.push_escaped(byte, out);
        }
    }
    out.extend(&data[copied_len..]);
}
