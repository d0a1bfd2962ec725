//! Finds the header line and infers the dialect from it. Data rows are too ambiguous for dialect inference, so it runs
//! only with `-H`.

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Dialect, NameIndex, NullMarkers, Schema, Style, name_from_bytes};

use super::line_cleanup::strip_spaces_after_delimiters;
use super::normalize::is_blank;
use super::{Lines, Normalizer, ReadOptions};

/// The maximum number of title lines above the header.
const MAX_TITLE_LINES: usize = 100;

pub struct HeaderSearch<'a> {
    pub options: &'a ReadOptions,
    /// The column names that the command references.
    pub referenced_names: &'a [String],
    pub has_csv_extension: bool,
}

impl HeaderSearch<'_> {
    /// Consumes `lines` through the header, sets `lines.dialect` to the inferred dialect, and returns the header line.
    pub fn take_header(&self, lines: &mut Lines) -> Result<Option<Vec<u8>>> {
        let mut may_infer_delimiter = self.options.delimiter.is_none() && !self.options.splits_on_whitespace;
        while let Some(line) = lines.take_line()? {
            match line.trim_ascii() {
                _ if is_blank(&line, lines.dialect.delimiter) => {}
                // Excel declares the delimiter with a `sep=` line.
                &[b's', b'e', b'p', b'=', delimiter @ (b',' | b';' | b'|')] if lines.dialect.style == Style::Csv => {
                    (lines.dialect.delimiter, may_infer_delimiter) = (delimiter, false);
                }
                _ => return self.select_header(lines, line, may_infer_delimiter).map(Some),
            }
        }
        Ok(None)
    }

    /// Returns `first_line` as the header, unless it lacks one of `referenced_names` and a later line contains all of
    /// them. That line is then the header, and the lines above it are skipped as a title.
    fn select_header(&self, lines: &mut Lines, first_line: Vec<u8>, may_infer_delimiter: bool) -> Result<Vec<u8>> {
        let base_dialect = lines.dialect.clone();
        let find_matching_dialect = |line: &[u8]| {
            self.iter_candidate_dialects(&base_dialect, line, may_infer_delimiter)
                .find(|dialect| self.has_referenced_names(line, dialect))
        };
        lines.dialect = find_matching_dialect(&first_line)
            .unwrap_or_else(|| self.infer_dialect(&base_dialect, &first_line, may_infer_delimiter));
        let mut title_lines = vec![first_line.clone()];
        let mut offset = 0;
        while find_matching_dialect(&first_line).is_none()
            && title_lines.len() <= MAX_TITLE_LINES
            && let Ok(Some(line)) = lines.peek_row_at(offset)
        {
            // A data row can contain a referenced name too. To exclude data rows, accept `line` only if every line
            // above it has fewer non-empty fields.
            let count_non_empty_fields = |line: &[u8], dialect: &Dialect| {
                self.parse_column_names(line, dialect).iter().filter(|name| !name.is_empty()).count()
            };
            let is_below_title = |dialect: &Dialect| {
                title_lines
                    .iter()
                    .all(|title| count_non_empty_fields(title, dialect) < count_non_empty_fields(&line, dialect))
            };
            if let Some(dialect) = find_matching_dialect(&line).filter(is_below_title) {
                // Consume the rest of the title, and the header.
                for _ in 0..title_lines.len() {
                    lines.take_line()?;
                }
                lines.dialect = dialect;
                return Ok(line);
            }
            offset += line.len();
            title_lines.push(line);
        }
        Ok(first_line)
    }

    /// The dialects in which `line` could be the header, most likely first.
    fn iter_candidate_dialects(
        &self,
        base_dialect: &Dialect,
        line: &[u8],
        may_infer_delimiter: bool,
    ) -> impl Iterator<Item = Dialect> {
        let inferred = self.infer_dialect(base_dialect, line, may_infer_delimiter);
        let may_try_other_delimiters = may_infer_delimiter && self.parse_column_names(line, &inferred).len() <= 1;
        let with_delimiter = move |delimiter: u8| {
            let is_quoted = self.options.is_quoted.unwrap_or(self.has_csv_extension || b",;".contains(&delimiter));
            let unquoted_style = if self.options.is_escaped { Style::Escaped } else { Style::Plain };
            let style = if is_quoted { Style::Csv } else { unquoted_style };
            let nulls = if self.options.nulls.is_empty() {
                NullMarkers::default_for(delimiter, style)
            } else {
                base_dialect.nulls.clone()
            };
            self.infer_dialect(&Dialect { delimiter, style, nulls }, line, false)
        };
        let alternatives = b",;|\t"
            .iter()
            .copied()
            .filter(move |byte| may_try_other_delimiters && line.contains(byte))
            .map(with_delimiter);
        std::iter::once(inferred).chain(alternatives.filter(|dialect| dialect.find_conflict().is_none()))
    }

    /// Refines the delimiter and quoting of `base_dialect` from the header `line` alone, without using
    /// `referenced_names`.
    fn infer_dialect(&self, base_dialect: &Dialect, line: &[u8], may_infer_delimiter: bool) -> Dialect {
        let mut dialect = base_dialect.clone();
        let trimmed_line = line.trim_ascii();
        // In locales with a decimal comma, spreadsheets save `.csv` files with semicolons.
        if may_infer_delimiter
            && self.has_csv_extension
            && !trimmed_line.contains(&b',')
            && !is_one_quoted_field(trimmed_line)
        {
            dialect.delimiter =
                (*b";\t").into_iter().find(|byte| trimmed_line.contains(byte)).unwrap_or(dialect.delimiter);
        }
        // R and some other writers quote every column name, and quote text values too, so a fully quoted header implies
        // CSV quoting.
        let is_all_quoted = trimmed_line.split(|&byte| byte == dialect.delimiter).all(is_one_quoted_field);
        if is_all_quoted
            && self.options.is_quoted.is_none()
            && dialect.style == Style::Plain
            && dialect.delimiter.is_ascii()
        {
            dialect.style = Style::Csv;
        }
        dialect
    }

    /// Returns the column names in the raw `line`, or an empty list if it is invalid in `dialect`.
    pub fn parse_column_names(&self, line: &[u8], dialect: &Dialect) -> Vec<String> {
        let mut normalizer = Normalizer::new(dialect.clone(), line.last().copied().unwrap_or(b'\n'), false);
        normalizer.cleanup.splits_on_whitespace = self.options.splits_on_whitespace;
        normalizer.cleanup.drops_spaces = dialect.style == Style::Csv;
        normalizer.normalize_line(line).map_or_default(|line| split_column_names(&line, dialect))
    }

    pub fn has_referenced_names(&self, line: &[u8], dialect: &Dialect) -> bool {
        let schema = Schema::exact(
            self.parse_column_names(line, dialect).into_iter().map(|name| Column::named(name, None)).collect(),
        );
        let index: NameIndex = schema.build_name_index();
        self.referenced_names
            .iter()
            .all(|name| schema.resolve_name(&index, name).is_ok() || !index.get_indices(name).is_empty())
    }
}

/// Splits a normalized header `line` into trimmed column names.
pub fn split_column_names(line: &[u8], dialect: &Dialect) -> Vec<String> {
    line.split(|&byte| byte == dialect.delimiter)
        .map(|field| name_from_bytes(&dialect.decode_text(field)).trim().to_owned())
        .collect()
}

/// Whether a space follows each delimiter of a raw line, as in `id, name`.
pub fn has_spaced_delimiters(line: &[u8], dialect: &Dialect) -> bool {
    let (spaced_count, delimiter_count) = strip_spaces_after_delimiters(line, dialect, &mut Default::default());
    delimiter_count > 0 && spaced_count == delimiter_count && dialect.delimiter != b' '
}

pub fn is_one_quoted_field(text: &[u8]) -> bool {
    matches!(text, [b'"', inside @ .., b'"'] if !inside.contains(&b'"'))
}
