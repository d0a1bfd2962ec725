//! The SerDes in which a row is one line that a dialect cannot describe: OpenCSVSerde, RegexSerDe and MultiDelimitSerDe.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use bstr::ByteSlice;
use hpipe_core::error::{Result, pluralize, quote_value};
use hpipe_core::row::{Batch, Dialect};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::{failure, usage};
use hpipe_expr::{Matcher, Pattern};

use super::{OpenCsv, SerdeOptions};

pub struct LineFormat {
    kind: Kind,
    /// The table's dialect, which has the delimiter of OpenCSVSerde and the NULL marker of MultiDelimitSerDe.
    dialect: Dialect,
}

enum Kind {
    OpenCsv(OpenCsv),
    Regex { pattern: Box<Pattern>, output_format: Option<String> },
    MultiDelimited(String),
}

/// The rules for a row's field count.
pub struct FieldCounts {
    pub column_count: usize,
    /// A row with one of these counts is padded with NULL or truncated. Any other is an error, unless `lenient`.
    pub allowed_counts: RangeInclusive<usize>,
    pub lenient: bool,
}

impl LineFormat {
    /// Returns `None` if `dialect` alone describes the rows.
    pub fn new(serde: &SerdeOptions, dialect: &Dialect) -> Result<Option<Self>> {
        let kind = match (serde.open_csv, &serde.regex, &serde.multi_delimiter) {
            (Some(csv), ..) => Kind::OpenCsv(csv),
            (_, Some(regex), _) => {
                Kind::Regex { pattern: Box::new(regex.compile()?), output_format: regex.output_format.clone() }
            }
            (_, _, Some(delimiter)) => Kind::MultiDelimited(delimiter.clone()),
            _ => return Ok(None),
        };
        Ok(Some(Self { kind, dialect: dialect.clone() }))
    }

    fn create_matcher(&self) -> Option<Matcher<'_>> {
        if let Kind::Regex { pattern, .. } = &self.kind { Some(pattern.matcher()) } else { None }
    }

    /// Calls `visit` with each field of `line`. It is not called if a regular expression does not match.
    fn split_line(
        &self,
        line: &[u8],
        (matcher, scratch): &mut (Option<Matcher>, Vec<u8>),
        mut visit: impl FnMut(Option<&[u8]>),
    ) -> Result<()> {
        match (&self.kind, matcher) {
            (Kind::OpenCsv(csv), _) => csv.split_line(line, self.dialect.delimiter, scratch, |text| visit(Some(text))),
            (Kind::MultiDelimited(delimiter), _) => {
                line.split_str(delimiter).for_each(|field| visit((!self.dialect.is_null(field)).then_some(field)));
                Ok(())
            }
            (Kind::Regex { .. }, matcher) => {
                matcher.as_mut().expect("a regex has a matcher").for_each_match(line, true, |line_match| {
                    let groups = (1..).map_while(|group| line_match.get_group(group));
                    groups.for_each(|range| visit(range.map(|range| &line[range])));
                    Ok(())
                })
            }
        }
    }

    /// Converts lines to rows in `Dialect::lossless`.
    pub fn decode_rows(&self, batch: &mut Batch, counts: &FieldCounts) {
        let dialect = Dialect::lossless();
        let mut state = (self.create_matcher(), Vec::new());
        batch.scratch_rows.clear();
        batch.selection.clear();
        for index in 0..batch.block.len() {
            let row = batch.block.rows.get(index);
            let line = &row[..row.len() - 1];
            let output = &mut batch.scratch_rows.data;
            let row_start = output.len();
            let mut field_count = 0;
            let result = self.split_line(line, &mut state, |field| {
                if field_count < counts.column_count {
                    match field {
                        Some(text) => dialect.write_text(text, output).expect("the lossless dialect holds any text"),
                        None => output.extend(dialect.null_marker()),
                    }
                    output.push(dialect.delimiter);
                }
                field_count += 1;
            });
            if let Err(error) = result.and_then(|()| counts.validate(field_count, line)) {
                output.truncate(row_start);
                if batch.block.try_reject_row(index, &error) {
                    continue;
                }
                batch.block.fail_at(index, error);
                break;
            }
            batch.selection.push(index as u32);
            for _ in field_count..counts.column_count {
                output.extend(dialect.null_marker());
                output.push(dialect.delimiter);
            }
            output.truncate(output.len() - 1);
            batch.scratch_rows.push(b"\n");
        }
        batch.block.retain_line_numbers(&batch.selection);
        batch.swap_in_scratch_rows();
    }

    /// Converts rows in `dialect` to lines.
    pub fn encode_rows(&self, batch: &mut Batch, dialect: &Dialect) {
        let mut state = (self.create_matcher(), Vec::new());
        batch.scratch_rows.clear();
        for index in 0..batch.block.len() {
            let row = batch.block.rows.get(index);
            let fields = row[..row.len() - 1].split(|&byte| byte == dialect.delimiter);
            let fields =
                Vec::from_iter(fields.map(|field| (!dialect.is_null(field)).then(|| dialect.decode_text(field))));
            let output = &mut batch.scratch_rows.data;
            let row_start = output.len();
            let result = self.write_line(&fields, output);
            if let Err(error) = result.and_then(|()| self.validate_line(&output[row_start..], &fields, &mut state)) {
                output.truncate(row_start);
                batch.block.fail_at(index, error);
                break;
            }
            batch.scratch_rows.push(b"\n");
        }
        batch.swap_in_scratch_rows();
    }

    fn write_line(&self, fields: &[Option<Cow<[u8]>>], output: &mut Buffer) -> Result<()> {
        for (index, field) in fields.iter().enumerate() {
            match &self.kind {
                Kind::Regex { output_format, .. } => return format_line(output_format.as_deref(), fields, output),
                // As in Hive, every value is quoted and NULL is an empty field.
                Kind::OpenCsv(csv) => {
                    output.extend(&[self.dialect.delimiter][..index.min(1)]);
                    if let Some(text) = field {
                        csv.write_field(text, output)?;
                    }
                }
                Kind::MultiDelimited(delimiter) => {
                    output.extend(if index == 0 { b"" } else { delimiter.as_bytes() });
                    output.extend(field.as_deref().unwrap_or(self.dialect.null_marker()));
                }
            }
        }
        Ok(())
    }

    /// Fails unless `line` is read as `fields`. Only OpenCSVSerde has a way to escape its delimiter.
    fn validate_line(
        &self,
        line: &[u8],
        fields: &[Option<Cow<[u8]>>],
        state: &mut (Option<Matcher>, Vec<u8>),
    ) -> Result<()> {
        if matches!(self.kind, Kind::OpenCsv(_)) {
            return Ok(());
        }
        let mut expected_fields = fields.iter().map(Option::as_deref);
        let mut is_equal = memchr::memchr2(b'\n', b'\r', line).is_none();
        self.split_line(line, state, |field| is_equal &= expected_fields.next() == Some(field))?;
        if is_equal && expected_fields.next().is_none() {
            Ok(())
        } else {
            Err(failure!("the table's SerDe would read the line {} as other values", quote_value(line)))
        }
    }
}

/// Expands the `%s`, `%N$s` and `%%` of Java's `output_format`.
fn format_line(output_format: Option<&str>, fields: &[Option<Cow<[u8]>>], output: &mut Buffer) -> Result<()> {
    let mut rest =
        output_format.ok_or_else(|| usage!("a table with RegexSerDe needs output.format.string to be written"))?;
    let mut implicit_numbers = 1..;
    while let Some((literal, specifier)) = rest.split_once('%') {
        output.extend(literal.as_bytes());
        if let Some(remainder) = specifier.strip_prefix('%') {
            output.push(b'%');
            rest = remainder;
            continue;
        }
        let field = specifier.split_once('s').and_then(|(position, remainder)| {
            rest = remainder;
            let number = if position.is_empty() {
                implicit_numbers.next()?
            } else {
                position.strip_suffix('$')?.parse().ok()?
            };
            fields.get(usize::checked_sub(number, 1)?)
        });
        let field = field.ok_or_else(|| usage!("output.format.string may have only %s or %N$s, for a column N"))?;
        output.extend(field.as_deref().unwrap_or(b"null"));
    }
    output.extend(rest.as_bytes());
    Ok(())
}

impl FieldCounts {
    fn validate(&self, field_count: usize, line: &[u8]) -> Result<()> {
        if self.allowed_counts.contains(&field_count) {
            Ok(())
        } else if self.lenient {
            STATS.lenient_rows.add(1);
            Ok(())
        } else if field_count == 0 {
            Err(failure!("{} does not match input.regex", quote_value(line)).hint("--lenient reads it as NULLs"))
        } else {
            let (actual, expected) = (pluralize(field_count, "field"), pluralize(self.column_count, "column"));
            Err(failure!("the row has {actual}, but the table has {expected}"))
        }
    }
}
