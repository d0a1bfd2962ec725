//! Reads the preamble of a text file: skipped lines, comments, and the header or the typed header line.

use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::{Column, Dialect, Style, TITLE_HINT, suggest_delimiter};
use hpipe_core::value::TextClassSet;

use super::decimal_separator::find_ambiguous_point_columns;
use super::header::{HeaderSearch, has_spaced_delimiters, is_one_quoted_field, split_column_names};
use super::line_cleanup::LineCleanup;
use super::normalize::is_all_quoted;
use super::type_sample::sample_classes;
use super::{Lines, Normalizer, ReadOptions, Source, get_data_extension};
use crate::format::{KeySample, StorageFormat, TypedLine};

/// The settings for reading the preamble of each file that has no `_table.json`.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct HeaderReader {
    pub options: ReadOptions,
    /// The column names that the command references, which identify the header line and its dialect.
    pub referenced_names: Vec<String>,
    /// Whether the first lines of a JSON lines file are sampled to infer its columns.
    pub samples_json_keys: bool,
    /// Whether the first rows of a text file are sampled to infer its types.
    pub samples_types: bool,
}

/// The columns and dialect detected from the first lines of a file.
pub struct Preamble {
    /// The normalizer for the rows after the preamble.
    pub normalizer: Normalizer,
    pub columns: Option<Vec<Column>>,
    pub header_line: Option<Vec<u8>>,
    pub comments: Vec<u8>,
    /// The first data row, normalized and without its terminator.
    pub first_row: Option<Vec<u8>>,
    pub typed_line: Option<TypedLine>,
    /// The indices of the columns in which a point could be a thousands separator.
    pub ambiguous_point_columns: Vec<usize>,
    pub sampled_classes: Vec<TextClassSet>,
}

impl Preamble {
    pub fn new(normalizer: Normalizer) -> Self {
        Self {
            normalizer,
            columns: None,
            header_line: None,
            comments: Vec::new(),
            first_row: None,
            typed_line: None,
            ambiguous_point_columns: Vec::new(),
            sampled_classes: Vec::new(),
        }
    }

    /// The column count from the header or else the first row; `None` if the file has neither.
    pub fn column_count(&self) -> Option<usize> {
        let count_fields = |row: &Vec<u8>| memchr::memchr_iter(self.normalizer.dialect.delimiter, row).count() + 1;
        self.columns.as_ref().map(Vec::len).or_else(|| self.first_row.as_ref().map(count_fields))
    }
}

impl HeaderReader {
    pub fn read_preamble(&self, lines: &mut Lines, source: &Source) -> Result<Preamble> {
        if source.storage == StorageFormat::Jsonl {
            return self.sample_json_keys(lines, source);
        }
        let mut preamble = self.read_text_preamble(lines, source)?;
        if self.samples_types {
            let has_decimal_comma = self.options.decimal_separator == Some(b',');
            preamble.sampled_classes = sample_classes(lines, &preamble, has_decimal_comma)?;
        }
        Ok(preamble)
    }

    fn read_text_preamble(&self, lines: &mut Lines, source: &Source) -> Result<Preamble> {
        let typed_line = if source.has_manifest { None } else { lines.take_comment(TypedLine::is_at_start_of)? };
        let typed_line = typed_line
            .map(|line| TypedLine::parse(&line))
            .transpose()
            .map_err(|error| error.context(format_args!("{}:1", source.name())))?;
        if !source.has_manifest && typed_line.is_none() {
            return self.read_untyped_preamble(lines, source);
        }
        if let Some(typed) = &typed_line {
            (lines.dialect, lines.has_line_continuations) =
                (typed.dialect.clone(), typed.dialect.style == Style::Escaped);
        }
        let normalizer = self.create_normalizer(lines);
        Ok(Preamble {
            first_row: lines
                .peek_first_data_row(|_| false)?
                .and_then(|raw_line| normalizer.normalize_line(&raw_line).ok()),
            columns: typed_line.as_ref().map(|typed| typed.columns.clone()).filter(|columns| !columns.is_empty()),
            comments: typed_line.as_ref().map_or_default(TypedLine::comments),
            typed_line,
            ..Preamble::new(normalizer)
        })
    }

    fn create_normalizer(&self, lines: &Lines) -> Normalizer {
        Normalizer {
            has_line_continuations: lines.has_line_continuations,
            ..Normalizer::new(lines.dialect.clone(), lines.terminator, self.options.lenient)
        }
    }

    fn sample_json_keys(&self, lines: &mut Lines, source: &Source) -> Result<Preamble> {
        let mut sample = KeySample::default();
        let mut offset = 0;
        let mut line_number = 0;
        while self.samples_json_keys
            && sample.needs_more_lines()
            && let Some(line) = lines.peek_row_at(offset)?
        {
            offset += line.len();
            line_number += 1;
            // Once a key has been sampled, invalid lines are ignored here. The scan reports them after it has processed
            // the preceding rows.
            if let Err(error) = sample.add_line(&line)
                && sample.is_empty()
                && !self.options.lenient
            {
                return Err(error.context(format_args!("{}:{line_number}", source.name())));
            }
        }
        Ok(Preamble {
            columns: (!sample.is_empty()).then(|| sample.into_columns()),
            ..Preamble::new(self.create_normalizer(lines))
        })
    }

    fn read_untyped_preamble(&self, lines: &mut Lines, source: &Source) -> Result<Preamble> {
        let options = &self.options;
        let has_csv_extension = source.path().is_some_and(|path| get_data_extension(path) == "csv");
        let comment = options.comment.clone().map(String::into_bytes);
        let mut cleanup = LineCleanup {
            comment_prefix: comment,
            splits_on_whitespace: options.splits_on_whitespace,
            ..LineCleanup::default()
        };
        while lines.lines_taken < options.skip_lines && lines.take_line()?.is_some() {}
        let mut comments = Vec::new();
        while cleanup.comment_prefix.is_some()
            && let Some(line) = lines.take_comment(|line| cleanup.is_comment(line))?
        {
            comments.push(line);
        }
        let header_search = HeaderSearch { options, referenced_names: &self.referenced_names, has_csv_extension };
        let commented_header = if options.has_header {
            take_commented_header(&header_search, &mut comments, lines, &cleanup)?
        } else {
            None
        };
        let header = if options.has_header && commented_header.is_none() {
            header_search.take_header(lines)?
        } else {
            commented_header.clone()
        };
        let line_number = lines.lines_taken + u64::from(header.is_none());
        let add_location = |error: Error| error.context(format_args!("{}:{line_number}", source.name()));

        let first_row = lines.peek_first_data_row(|line| cleanup.is_comment(line))?;
        cleanup.drops_spaces =
            header.is_some() && header.iter().chain(&first_row).all(|line| has_spaced_delimiters(line, &lines.dialect));
        let mut normalizer = Normalizer { cleanup, ..self.create_normalizer(lines) };
        let mut header =
            header.map(|raw_line| normalizer.normalize_line(&raw_line).map_err(add_location)).transpose()?;
        let mut first_row = first_row.and_then(|raw_line| normalizer.normalize_line(&raw_line).ok());
        let dialect = &normalizer.dialect;
        if options.delimiter.is_none()
            && let Some(line) = header.as_ref().or(first_row.as_ref())
        {
            validate_delimiter(line, dialect, has_csv_extension, header.is_some()).map_err(add_location)?;
        }
        normalizer.cleanup.drops_trailing_delimiter =
            header.as_mut().is_some_and(|header| strip_trailing_delimiter(header, &mut first_row, dialect.delimiter));
        normalizer.has_quoted_nulls = !options.nulls.is_empty()
            && dialect.style == Style::Csv
            && first_row.is_some()
            && header.iter().chain(&first_row).all(|line| is_all_quoted(line, dialect.delimiter));
        let is_decimal_separator_unknown = options.decimal_separator.is_none() && !options.lenient;
        let ambiguous_point_columns = match &header {
            Some(_) if is_decimal_separator_unknown && dialect.delimiter == b';' => {
                find_ambiguous_point_columns(lines, &normalizer)?
            }
            _ => Vec::new(),
        };
        let comment_prefix = commented_header.and(normalizer.cleanup.comment_prefix.as_deref()).unwrap_or_default();
        let parse_columns = |line: &Vec<u8>| {
            let names = line.trim_prefix(comment_prefix);
            let names = if comment_prefix.is_empty() { names } else { names.trim_ascii_start() };
            split_column_names(names, dialect).into_iter().map(|name| Column::named(name, None)).collect()
        };
        Ok(Preamble {
            columns: header.as_ref().map(parse_columns),
            header_line: header.map(|line| [&line[..], b"\n"].concat()),
            comments: comments.iter().flat_map(|line| [strip_line_ending(line), b"\n"].concat()).collect(),
            first_row,
            ambiguous_point_columns,
            ..Preamble::new(normalizer)
        })
    }
}

fn strip_line_ending(line: &[u8]) -> &[u8] {
    let line = line.trim_suffix(b"\n");
    line.trim_suffix(b"\r")
}

/// Removes and returns the last of `comments` if it is the header: it must have as many fields as the next row, and
/// that row must not itself contain all of `header_search.referenced_names`.
fn take_commented_header(
    header_search: &HeaderSearch,
    comments: &mut Vec<Vec<u8>>,
    lines: &mut Lines,
    cleanup: &LineCleanup,
) -> Result<Option<Vec<u8>>> {
    let next_row = lines.peek_first_data_row(|line| cleanup.is_comment(line))?;
    let dialect = &lines.dialect;
    Ok(comments.pop_if(|last_comment| {
        let field_count = header_search
            .parse_column_names(&last_comment[cleanup.comment_prefix.as_ref().map_or(0, Vec::len)..], dialect)
            .len();
        next_row.map_or(field_count > 1, |next_row| {
            header_search.parse_column_names(&next_row, dialect).len() == field_count
                && (header_search.referenced_names.is_empty()
                    || !header_search.has_referenced_names(&next_row, dialect))
        })
    }))
}

/// Returns whether rows end in a trailing `delimiter` for which `header` has no column name. If so, removes it from
/// `header` and `first_row`.
fn strip_trailing_delimiter(header: &mut Vec<u8>, first_row: &mut Option<Vec<u8>>, delimiter: u8) -> bool {
    let count_delimiters = |line: &[u8]| memchr::memchr_iter(delimiter, line).count();
    let names = header.trim_suffix(&[delimiter]);
    let has_trailing_delimiter = match first_row {
        Some(row) => row.ends_with(&[delimiter]) && count_delimiters(row) == count_delimiters(names) + 1,
        None => names.len() < header.len(),
    };
    if has_trailing_delimiter {
        header.truncate(names.len());
        if let Some(row) = first_row {
            row.pop();
        }
    }
    has_trailing_delimiter
}

/// For input without `-d`: rejects a first `line` that evidently uses a different delimiter than `dialect`.
fn validate_delimiter(line: &[u8], dialect: &Dialect, has_csv_extension: bool, is_header: bool) -> Result<()> {
    let candidate_delimiters: &[u8] = match (has_csv_extension, is_header) {
        (true, _) => b"\x01;\t|",
        // A data row can contain a comma, but the name of a single column is unlikely to.
        (false, true) => b"\x01,;",
        (false, false) => b"\x01",
    };
    let has_other_delimiter = line.iter().any(|byte| candidate_delimiters.contains(byte))
        && !line.contains(&dialect.delimiter)
        && !is_one_quoted_field(line);
    if !has_other_delimiter {
        return Ok(());
    }
    match suggest_delimiter(line) {
        Some(_) if is_header && line.starts_with(b"{\"") => {
            Err(failure!("the first row is JSON; --format jsonl reads JSON lines"))
        }
        Some(hint) => {
            let error = failure!("the first row has no {}", if has_csv_extension { "comma" } else { "tab" }).hint(hint);
            Err(if is_header && line.contains(&b' ') { error.hint(TITLE_HINT) } else { error })
        }
        None => Ok(()),
    }
}
