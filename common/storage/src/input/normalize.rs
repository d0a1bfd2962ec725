//! Converts raw lines to the internal row format: LF terminators, separators inside values escaped, and a validated
//! field count.

use hpipe_core::error::{Result, pluralize};
use hpipe_core::failure;
use hpipe_core::row::scan::{self, ScanSpec};
use hpipe_core::row::{Batch, Dialect, INTERNAL_ESCAPE_BYTE, Style, build_field_count_error};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::stats::STATS;

use super::line_cleanup::{LineCleanup, strip_spaces_after_delimiters};
use super::{csv, escapes};

#[derive(Clone)]
pub struct Normalizer {
    pub dialect: Dialect,
    pub terminator: u8,
    /// The required field count of each row, or `None` to accept any.
    pub column_count: Option<usize>,
    pub blank_lines: BlankLines,
    pub lenient: bool,
    /// Whether a backslash at the end of a line continues the row.
    pub has_line_continuations: bool,
    /// Whether the CSV file quotes every field, including its NULL markers.
    pub has_quoted_nulls: bool,
    pub cleanup: LineCleanup,
    /// Rows whose field count is in this inclusive range are padded or truncated to `column_count`.
    pub field_count_range: Option<[usize; 2]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum BlankLines {
    Skip,
    /// Blank lines are retained, and exempt from the field count check.
    Keep,
    /// A blank line is a row with one empty field.
    SingleEmptyField,
}

impl Normalizer {
    /// Creates a normalizer that retains blank lines and accepts any field count.
    pub fn new(dialect: Dialect, terminator: u8, lenient: bool) -> Self {
        let blank_lines = BlankLines::Keep;
        Self {
            dialect,
            terminator,
            column_count: None,
            blank_lines,
            lenient,
            has_line_continuations: false,
            has_quoted_nulls: false,
            cleanup: LineCleanup::default(),
            field_count_range: None,
        }
    }

    /// Normalizes the block of `batch`, whose data must be raw lines, and sets its row bounds.
    pub fn apply(&self, batch: &mut Batch) {
        if self.cleanup.drops_spaces {
            batch.scratch_rows.clear();
            strip_spaces_after_delimiters(&batch.block.rows.data, &self.dialect, &mut batch.scratch_rows.data);
            batch.swap_in_scratch_rows();
        }
        let raw_len = batch.block.rows.data.len();
        let has_valid_quoting = self.escape_separators(batch);
        let has_escapes = batch.block.rows.data.len() != raw_len || !has_valid_quoting;
        let data = &mut batch.block.rows.data;
        let stray_line_feed = if self.terminator == b'\r' { memchr::memchr(b'\n', data) } else { None };
        if self.terminator == b'\r' {
            data.truncate(stray_line_feed.unwrap_or(data.len()));
            data.iter_mut().for_each(|byte| *byte = if *byte == b'\r' { b'\n' } else { *byte });
        }
        let mut line_properties = scan::split_rows(&mut batch.block.rows);
        self.record_line_counts(batch, has_escapes);
        if !has_valid_quoting || stray_line_feed.is_some() {
            let error = match stray_line_feed {
                Some(_) => failure!("this line has a line feed, but the lines before it end in carriage returns"),
                None => failure!(
                    "text follows a closing quote; CSV writes a quote inside quotes as \"\" (--escaped reads \\\" as a quote, and --no-quote reads all quotes as data)"
                ),
            };
            batch.block.fail_at(batch.block.len(), error);
        }
        if line_properties.has_carriage_return {
            line_properties.may_have_blank_line |= drop_carriage_returns(batch);
        }
        let skips_blank_lines = self.blank_lines == BlankLines::Skip;
        if (line_properties.may_have_blank_line && skips_blank_lines)
            || self.cleanup.comment_prefix.is_some()
            || self.cleanup.splits_on_whitespace
        {
            let delimiter = self.dialect.delimiter;
            let is_blank = |row: &[u8]| {
                if self.cleanup.splits_on_whitespace { row.trim_ascii().is_empty() } else { is_blank(row, delimiter) }
            };
            let is_data_row = |row: &[u8]| !(self.cleanup.is_comment(row) || (skips_blank_lines && is_blank(row)));
            batch.selection.clear();
            batch
                .selection
                .extend((0..).zip(batch.block.rows.iter()).filter(|(_, row)| is_data_row(row)).map(|(index, _)| index));
            batch.block.retain_rows(&batch.selection);
        }
        self.cleanup.rewrite_rows(batch, self.dialect.delimiter);
        if let (Some(column_count), Some([min_count, max_count])) = (self.column_count, self.field_count_range) {
            resize_rows(batch, &self.dialect, min_count..=max_count, column_count);
        }
        if self.has_quoted_nulls {
            unquote_nulls(batch, &self.dialect);
        }
        if let Some(column_count) = self.column_count {
            enforce_field_count(batch, &self.dialect, column_count, self.lenient, self.blank_lines == BlankLines::Keep);
        }
    }

    /// Normalizes one `raw` line, such as a header or a sampled row, and returns it without its terminator.
    pub fn normalize_line(&self, raw: &[u8]) -> Result<Vec<u8>> {
        let mut batch = Batch::default();
        batch.block.rows.data.extend(raw);
        let cleanup = LineCleanup { comment_prefix: None, ..self.cleanup.clone() };
        Self { column_count: None, blank_lines: BlankLines::Keep, cleanup, ..self.clone() }.apply(&mut batch);
        let text = &batch.block.rows.data;
        batch.block.deferred_error.map_or_else(|| Ok(text[..text.len() - 1].to_vec()), Err)
    }

    /// Replaces the separators inside values with internal escape sequences. Returns `false` if the CSV quoting is
    /// invalid.
    fn escape_separators(&self, batch: &mut Batch) -> bool {
        let special_byte = match self.dialect.style {
            Style::Plain => return true,
            Style::Csv => b'"',
            Style::Escaped => b'\\',
        };
        let data = &batch.block.rows.data;
        if memchr::memchr2(special_byte, INTERNAL_ESCAPE_BYTE, data).is_none() {
            return true;
        }
        batch.scratch_rows.clear();
        let has_valid_quoting = match self.dialect.style {
            Style::Csv => {
                let tolerated_count =
                    csv::escape_separators(data, &self.dialect, self.lenient, &mut batch.scratch_rows.data);
                batch.block.stray_quote_count += tolerated_count.unwrap_or(0);
                tolerated_count.is_some()
            }
            _ => {
                escapes::escape_separators(
                    data,
                    &self.dialect,
                    self.has_line_continuations,
                    &mut batch.scratch_rows.data,
                );
                true
            }
        };
        batch.swap_in_scratch_rows();
        has_valid_quoting
    }

    /// Records the block's number of physical lines, for line numbers in messages. If any row spans several lines, also
    /// records the first line of each row.
    fn record_line_counts(&self, batch: &mut Batch, has_escapes: bool) {
        let rows = &batch.block.rows;
        let Some(location) = &mut batch.block.source_location else { return };
        let mut line_count = rows.len();
        if (has_escapes || self.dialect.style == Style::Escaped) && Dialect::count_escaped_line_feeds(&rows.data) > 0 {
            line_count = 0;
            for row in rows.iter() {
                location.line_indices.push(line_count as u32);
                line_count += 1 + Dialect::count_escaped_line_feeds(row);
            }
            location.line_indices.push(line_count as u32);
        }
        location.line_counts.record_line_count(location.block_index, line_count);
    }
}

/// Whether `line` consists only of spaces and line terminators, none of which is `delimiter`.
pub fn is_blank(line: &[u8], delimiter: u8) -> bool {
    line.iter().all(|&byte| matches!(byte, b' ' | b'\r' | b'\n') && byte != delimiter)
}

/// Whether a row has quotes around every field.
pub fn is_all_quoted(line: &[u8], delimiter: u8) -> bool {
    line.split(|&byte| byte == delimiter).all(|field| matches!(field, [b'"', .., b'"']))
}

/// Unquotes the NULL markers in rows that quote every field. In a row with an unquoted field, a quoted marker is text.
fn unquote_nulls(batch: &mut Batch, dialect: &Dialect) {
    batch.scratch_rows.clear();
    for row in batch.block.rows.iter().map(|row| &row[..row.len() - 1]) {
        let may_have_nulls = is_all_quoted(row, dialect.delimiter);
        for field in row.split(|&byte| byte == dialect.delimiter) {
            let null_marker =
                may_have_nulls.then(|| &field[1..field.len() - 1]).filter(|inside| dialect.is_null(inside));
            batch.scratch_rows.data.extend(null_marker.unwrap_or(field));
            batch.scratch_rows.data.push(dialect.delimiter);
        }
        batch.scratch_rows.data.truncate(batch.scratch_rows.data.len() - 1);
        batch.scratch_rows.push(b"\n");
    }
    batch.swap_in_scratch_rows();
}

/// Replaces each CRLF with LF. Returns whether any line is blank.
fn drop_carriage_returns(batch: &mut Batch) -> bool {
    let mut has_blank_line = false;
    batch.scratch_rows.clear();
    for row in 0..batch.block.len() {
        let (padded, len) = batch.block.rows.padded(row);
        let len = len - 1 - usize::from(len > 1 && padded[len - 2] == b'\r');
        has_blank_line |= len == 0;
        batch.scratch_rows.data.extend_padded(padded, len);
        batch.scratch_rows.data.push(b'\n');
        batch.scratch_rows.finish_item();
    }
    batch.swap_in_scratch_rows();
    has_blank_line
}

/// Pads with NULL or truncates to `column_count` each row whose field count is in `allowed_counts`. Such rows were
/// written before the table's columns changed.
fn resize_rows(
    batch: &mut Batch,
    dialect: &Dialect,
    allowed_counts: std::ops::RangeInclusive<usize>,
    column_count: usize,
) {
    if scan::has_field_count(&mut batch.block.rows, dialect.delimiter, column_count) {
        return;
    }
    batch.scratch_rows.clear();
    for row in batch.block.rows.iter().map(|row| &row[..row.len() - 1]) {
        let actual_count = memchr::memchr_iter(dialect.delimiter, row).count() + 1;
        let target_count = if allowed_counts.contains(&actual_count) { column_count } else { actual_count };
        batch
            .scratch_rows
            .data
            .extend(&row[..memchr::memchr_iter(dialect.delimiter, row).nth(target_count - 1).unwrap_or(row.len())]);
        push_nulls(target_count.saturating_sub(actual_count), dialect, &mut batch.scratch_rows.data);
        batch.scratch_rows.push(b"\n");
    }
    batch.swap_in_scratch_rows();
}

fn push_nulls(null_count: usize, dialect: &Dialect, out: &mut Buffer) {
    for _ in 0..null_count {
        out.push(dialect.delimiter);
        out.extend(dialect.null_marker());
    }
}

/// Fails the block at the first row that does not have `column_count` fields. If `lenient` is set, pads or truncates
/// such rows instead. Blank lines are exempt if `allows_blank_lines` is set. Under `--rejects`, such rows are removed.
pub fn enforce_field_count(
    batch: &mut Batch,
    dialect: &Dialect,
    column_count: usize,
    lenient: bool,
    allows_blank_lines: bool,
) {
    let Batch { block, scratch_rows, spans, selection, .. } = batch;
    if scan::has_field_count(&mut block.rows, dialect.delimiter, column_count) {
        return;
    }
    scan::locate_fields(
        &block.rows,
        &ScanSpec { delimiter: dialect.delimiter, prefix_len: 0, columns: vec![(column_count - 1, 0)] },
        spans,
    );
    let has_expected_count = |row: usize| {
        let end = block.rows.bounds[row + 1] - 1;
        (spans[row].end == end && !spans[row].is_missing())
            || (allows_blank_lines && is_blank(block.rows.get(row), dialect.delimiter))
    };
    if (0..block.len()).all(has_expected_count) {
        return;
    }
    if !lenient {
        let expectation = format!(
            "{} expected",
            if column_count == 1 { "1 column is".into() } else { pluralize(column_count, "column") + " are" }
        );
        selection.clear();
        for row in 0..block.len() {
            if has_expected_count(row) {
                selection.push(row as u32);
                continue;
            }
            let line = block.rows.get(row);
            let error =
                build_field_count_error(&line[..line.len() - 1], dialect, &expectation, block.may_be_header(row));
            if !block.try_reject_row(row, &error) {
                block.fail_at(row, error);
                break;
            }
        }
        return block.retain_rows(selection);
    }
    scratch_rows.clear();
    for (row, span) in spans.iter().enumerate() {
        let retained = &block.rows.data[block.rows.bounds[row] as usize..span.end as usize];
        scratch_rows.data.extend(retained);
        if !has_expected_count(row) {
            STATS.lenient_rows.add(1);
            push_nulls(
                column_count - 1 - memchr::memchr_iter(dialect.delimiter, retained).count(),
                dialect,
                &mut scratch_rows.data,
            );
        }
        scratch_rows.data.push(b'\n');
        scratch_rows.finish_item();
    }
    batch.swap_in_scratch_rows();
}
