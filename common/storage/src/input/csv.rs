//! Finds row boundaries in CSV text, and escapes the separators inside quoted fields.

use std::ops::ControlFlow::{Break, Continue};

use hpipe_core::row::quotes::{QuoteMasks, iter_set_bits, scan_quotes};
use hpipe_core::row::{Dialect, INTERNAL_ESCAPE_BYTE, OperatorContext, SourceLocation, Stream, rejects};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::resources::MB;

use super::limits::{MAX_ROW_BYTES, unclosed_quote_error};

fn iter_row_ends<'a>(data: &'a [u8], masks: &QuoteMasks, terminator: u8) -> impl Iterator<Item = usize> + use<'a> {
    iter_set_bits(masks.start, masks.unquoted_separators)
        .filter(move |&offset| data[offset] == terminator)
        .map(|offset| offset + 1)
}

/// Returns the offset after the first row, or `None` if `data` has no complete row.
pub fn find_first_row_end(data: &[u8], delimiter: u8, terminator: u8) -> Option<usize> {
    scan_quotes(data, delimiter, |masks| iter_row_ends(data, &masks, terminator).next().map_or(Continue(()), Break))
        .break_value()
}

/// Returns the offset after the last complete row in `data`, which must start at a row boundary.
pub fn find_last_row_end(mut data: &[u8], delimiter: u8, terminator: u8) -> Option<usize> {
    loop {
        data = &data[..=memchr::memrchr(terminator, data)?];
        // An undoubled `"` in the middle of a field is either a closing quote or a stray one. In both cases the
        // next byte is outside quotes, so the scan can start there.
        let is_sync_point = |&offset: &usize| {
            offset > 0 && ![b'"', delimiter, b'\n', b'\r'].contains(&data[offset - 1]) && data[offset + 1] != b'"'
        };
        let mut quotes = memchr::memrchr_iter(b'"', data).peekable();
        if quotes.peek().is_none() {
            return Some(data.len());
        }
        let (prefix, rest) = data.split_at(quotes.find(is_sync_point).map_or(0, |offset| offset + 1));
        let mut last_end = None;
        let _ = scan_quotes::<!>(rest, delimiter, |masks| {
            last_end = iter_row_ends(rest, &masks, terminator).last().or(last_end);
            Continue(())
        });
        match last_end {
            Some(end) => return Some(prefix.len() + end),
            None => data = prefix,
        }
    }
}

/// The start of a row whose quotes are still open at the end of a block.
#[derive(Default)]
struct PartialRow {
    bytes: Buffer,
    /// The length of `bytes` when it was last searched for a row end.
    searched_len: usize,
    last_location: Option<SourceLocation>,
}

/// Realigns `blocks`, which were split at arbitrary line feeds, so that no boundary falls inside a quoted field.
pub fn align_blocks_to_rows(blocks: Stream, delimiter: u8) -> Stream {
    blocks.map_in_order(move |batch, context: &mut OperatorContext<PartialRow>| {
        let is_last = batch.is_last;
        let block = &mut batch.block;
        let get_complete_len = |data: &[u8]| find_last_row_end(data, delimiter, b'\n').unwrap_or(0);
        // `complete_len` is computed speculatively outside the ordered section. It is valid if the block starts at a
        // row boundary, as nearly all blocks do.
        let mut complete_len = get_complete_len(&block.rows.data);
        context.in_order(|partial_row| {
            let advance_location =
                |location: SourceLocation| SourceLocation { block_index: location.block_index + 1, ..location };
            block.source_location =
                block.source_location.take().or_else(|| partial_row.last_location.take().map(advance_location));
            partial_row.last_location.clone_from(&block.source_location);
            let data = &mut block.rows.data;
            if !partial_row.bytes.is_empty() {
                // The block now starts before its range of the file.
                if let Some(location) = &mut block.source_location {
                    location.raw_block_reader = None;
                }

                partial_row.bytes.extend(data);
                data.clear();
                // To avoid quadratic time, a partial row over 1 MB is searched again only when it has grown by half.
                let partial_len = partial_row.bytes.len();
                if !is_last
                    && partial_row.searched_len > MB
                    && partial_len < (partial_row.searched_len / 2 * 3).min(MAX_ROW_BYTES)
                {
                    return Ok(());
                }
                std::mem::swap(data, &mut partial_row.bytes);
                complete_len = get_complete_len(data);
            }
            // The normalizer rejects a last row whose quote is not closed.
            if is_last && data.len() <= MAX_ROW_BYTES && rejects::is_enabled() {
                complete_len = data.len();
            }
            partial_row.bytes.extend(&data[complete_len..]);
            partial_row.searched_len = partial_row.bytes.len();
            data.truncate(complete_len);
            if partial_row.searched_len > if is_last { 0 } else { MAX_ROW_BYTES } {
                let line_count = memchr::memchr_iter(b'\n', data).count();
                block.deferred_error = Some(block.attach_location(line_count, unclosed_quote_error()));
            }
            Ok(())
        })
    })
}

/// Copies the complete rows in `data` to `out`, replacing delimiters and line breaks inside quotes with internal escape
/// sequences. Stops and returns `None` if text follows a closing quote. If `lenient` is set, such a field is tolerated
/// unless it spans lines: its opening quote is then probably a stray one, which would merge several rows. Returns the
/// number of tolerated fields.
pub fn escape_separators(data: &[u8], dialect: &Dialect, lenient: bool, out: &mut Buffer) -> Option<usize> {
    let has_escape_bytes = memchr::memchr(INTERNAL_ESCAPE_BYTE, data).is_some();
    let copy_text = |text: &[u8], out: &mut Buffer| {
        if !has_escape_bytes {
            return out.extend(text);
        }
        text.iter().for_each(|&byte| {
            if byte == INTERNAL_ESCAPE_BYTE { dialect.push_escaped(byte, out) } else { out.push(byte) }
        });
    };
    let mut copied_len = 0;
    let mut field_start = 0;
    let mut tolerated_count = 0;
    let scan_result = scan_quotes(
        data,
        dialect.delimiter,
        |QuoteMasks { start, quoted_separators, unquoted_separators, after_closing_quotes }| {
            let error_offset = iter_set_bits(start, after_closing_quotes).find(|&offset| {
                let field_start = iter_set_bits(start, unquoted_separators)
                    .take_while(|&end| end < offset)
                    .last()
                    .map_or(field_start, |end| end + 1);
                let is_tolerated = lenient && memchr::memchr2(b'\n', b'\r', &data[field_start..offset]).is_none();
                tolerated_count += usize::from(is_tolerated);
                !is_tolerated
            });
            field_start = unquoted_separators.highest_one().map_or(field_start, |bit| start + bit as usize + 1);
            for offset in iter_set_bits(start, quoted_separators)
                .take_while(|&offset| error_offset.is_none_or(|error_offset| offset < error_offset))
            {
                copy_text(&data[copied_len..offset], out);
                dialect.push_escaped(data[offset], out);
                copied_len = offset + 1;
            }
            error_offset.map_or(Continue(()), Break)
        },
    );
    copy_text(&data[copied_len..scan_result.break_value().unwrap_or(data.len())], out);
    (scan_result == Continue(false)).then_some(tolerated_count)
}
