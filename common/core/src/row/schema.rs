//! Column names and types, and the resolution of column references.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::dialect::Dialect;
use super::hints::{TITLE_HINT, suggest_delimiter};
use super::names::name_to_bytes;
use crate::error::{Error, Flag, MessagePart, Result, pluralize, quote_value};
use crate::runtime::buffer::Buffer;
use crate::usage;
use crate::value::Type;

const MAX_COLUMN_NUMBER: usize = 1_000_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub ty: Option<Type>,
    #[serde(rename = "spelling", default, skip_serializing_if = "is_standard")]
    pub representation: Representation,
    /// Whether a numeric `ty` was inferred from a sample, so that a later value such as `007` does not fit it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inferred_number: bool,
}

/// The text format that a column's fields retain from their source file. A computed column is `Standard`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Representation {
    #[default]
    #[serde(rename = "usual")]
    Standard,
    DecimalComma,
    /// It is unknown whether the point in `1.200` is a decimal or a thousands separator, so such a number is rejected.
    #[serde(rename = "unclear_point")]
    AmbiguousPoint,
    /// An unquoted field is JSON if it parses as JSON. Contains the type inferred from the file's first values.
    Json(Type),
}

fn is_standard(representation: &Representation) -> bool {
    *representation == Representation::Standard
}

impl Column {
    pub fn named(name: impl Into<String>, ty: Option<Type>) -> Self {
        Self { name: Some(name.into()), ty, ..Self::default() }
    }

    /// Resets `DecimalComma` on a numeric column, after its values have been rewritten in the standard format.
    pub fn reset_decimal_comma(&mut self) {
        if self.representation == Representation::DecimalComma && self.ty.is_some_and(Type::is_number) {
            self.representation = Representation::Standard;
        }
    }

    fn reset_json(&mut self) {
        if matches!(self.representation, Representation::Json(_)) {
            if self.ty.is_some() {
                self.ty = Some(self.stored_type());
            }
            self.representation = Representation::Standard;
        }
    }

    /// The column as it is recorded in a table's metadata.
    #[must_use]
    pub fn to_stored(&self) -> Self {
        let mut stored = self.clone();
        stored.is_inferred_number = false;
        stored.reset_json();
        stored.reset_decimal_comma();
        if stored.representation == Representation::AmbiguousPoint {
            stored.representation = Representation::Standard;
        }
        Self {
            ty: stored.ty.map(|ty| if matches!(ty, Type::Varchar(_) | Type::Char(_)) { Type::String } else { ty }),
            ..stored
        }
    }

    /// The column's type in a file format that requires one.
    pub fn stored_type(&self) -> Type {
        match self.representation {
            Representation::Json(inferred_type) => inferred_type,
            _ => self.ty.unwrap_or(Type::String),
        }
    }

    /// Whether `left` and `right` have equal lengths, and match in every name and type that both specify.
    pub fn are_compatible(left: &[Self], right: &[Self]) -> bool {
        let is_compatible = |(a, b): (&Self, &Self)| {
            a.name.as_ref().zip(b.name.as_ref()).is_none_or(|(a, b)| is_same_name(a, b))
                && a.ty.zip(b.ty).is_none_or(|(a, b)| {
                    a.to_physical() == b.to_physical() && (a == b || !a.is_nested() || !b.is_nested())
                })
        };
        left.len() == right.len() && left.iter().zip(right).all(is_compatible)
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name.as_deref().is_some_and(|column_name| is_same_name(column_name, name))
    }
}

/// A map from a normalized name to column indices, for repeated lookups.
#[derive(Clone, Default)]
pub struct NameIndex(HashMap<String, Vec<usize>>);

impl NameIndex {
    /// Indexes each name that is present by its position in `names`.
    pub fn new<'a>(names: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut indices: HashMap<_, Vec<_>> = HashMap::new();
        for (index, name) in names.enumerate().filter_map(|(index, name)| Some((index, name?))) {
            indices.entry(normalize_name(name)).or_default().push(index);
        }
        Self(indices)
    }

    pub fn get_indices(&self, name: &str) -> &[usize] {
        self.0.get(&normalize_name(name)).map_or(&[], Vec::as_slice)
    }
}

fn normalize_name(name: &str) -> String {
    let name = name.trim();
    if name.is_ascii() { name.to_ascii_lowercase() } else { name.chars().flat_map(char::to_lowercase).collect() }
}

pub fn is_same_name(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        a.trim().eq_ignore_ascii_case(b.trim())
    } else {
        normalize_name(a) == normalize_name(b)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Schema {
    /// The known columns. If `is_exact` is false, they describe only the first row.
    pub columns: Vec<Column>,
    /// Whether every row has these columns and no others.
    pub is_exact: bool,
    /// Set for an empty input with no header. Its columns are unknown, so every name resolves.
    pub has_no_rows: bool,
    /// The header line as it was read. Cleared when it no longer matches the columns or the dialect.
    pub header_line: Option<Vec<u8>>,
    /// The comment lines at the top of the first file. Cleared when the columns change.
    pub comments: Vec<u8>,
}

impl Schema {
    pub fn exact(columns: Vec<Column>) -> Self {
        Self { columns, is_exact: true, ..Self::default() }
    }

    pub fn unnamed(column_count: usize) -> Self {
        Self { columns: vec![Column::default(); column_count], ..Self::default() }
    }

    /// Whether a reference may be a column's number, like `3` or `c3`.
    pub fn is_column_number(reference: &str) -> bool {
        reference.trim_start_matches(['c', 'C']).parse::<usize>().is_ok()
    }

    pub fn has_nested_column(&self) -> bool {
        self.columns.iter().any(|column| column.ty.is_some_and(Type::is_nested))
    }

    pub fn build_name_index(&self) -> NameIndex {
        NameIndex::new(self.columns.iter().map(|column| column.name.as_deref()))
    }

    /// Resolves `reference`, a 1-based column number or a name, to a column index.
    pub fn resolve_column(&self, reference: &str) -> Result<usize> {
        self.resolve_column_with_index(&self.build_name_index(), reference)
    }

    pub fn resolve_column_with_index(&self, name_index: &NameIndex, reference: &str) -> Result<usize> {
        match reference.trim().parse::<usize>() {
            Ok(number) => {
                match (self.resolve_column_number(number), name_index.get_indices(reference).first().copied()) {
                    (Ok(column), Some(by_name)) if column != by_name => Err(usage!(
                        "{number} is both a column's number and the name of column {}; write c{number} or `{number}`",
                        by_name + 1
                    )),
                    (by_number, by_name) => by_name.map_or(by_number, Ok),
                }
            }
            Err(_) => self.resolve_name(name_index, unquote_name(reference)),
        }
    }

    pub fn resolve_name(&self, name_index: &NameIndex, name: &str) -> Result<usize> {
        let mut candidates = name_index.get_indices(name).to_vec();
        let matches_case = |index: &usize| self.name(*index).trim() == name.trim();
        if candidates.iter().any(matches_case) {
            candidates.retain(matches_case);
        }
        let number = name.strip_prefix(['c', 'C']).and_then(|digits| digits.parse().ok());
        match (&candidates[..], number) {
            (&[index], _) => Ok(index),
            (&[first_index, second_index, ..], _) => Err(usage!(
                "columns {} and {} are both called \"{name}\"; give a number instead",
                first_index + 1,
                second_index + 1
            )),
            ([], Some(number)) => self.resolve_column_number(number),
            // The leading `#` of a header line that is also a comment was stripped.
            ([], None)
                if let Some(stripped) = name.strip_prefix('#')
                    && let &[index] = name_index.get_indices(stripped) =>
            {
                Ok(index)
            }
            ([], None) if self.has_no_rows => Ok(self.columns.len()),
            ([], None) => Err(self.add_column_hints(usage!("no column is called \"{name}\""))),
        }
    }

    /// If the input is empty, adds a column for each name in `references`, so that the output header has those names.
    pub fn add_referenced_columns<'a>(&mut self, references: impl Iterator<Item = &'a str>) {
        if !self.has_no_rows {
            return;
        }
        for name in references.map(unquote_name) {
            if !Self::is_column_number(name) && !self.columns.iter().any(|column| column.has_name(name)) {
                self.columns.push(Column::named(name, None));
            }
        }
    }

    fn resolve_column_number(&self, number: usize) -> Result<usize> {
        if !(1..=MAX_COLUMN_NUMBER).contains(&number) {
            return Err(usage!("there is no column {number}; columns count from 1 to {MAX_COLUMN_NUMBER}"));
        }
        if self.is_exact && number > self.columns.len() {
            return Err(self.add_column_hints(usage!(
                "there is no column {number} among {}",
                pluralize(self.columns.len(), "column")
            )));
        }
        Ok(number - 1)
    }

    /// Adds hints to `error` that list the columns and suggest why they may differ from the expected ones.
    fn add_column_hints(&self, error: Error) -> Error {
        const MAX_LISTED_COLUMNS: usize = 30;
        let names: Vec<&str> = self.columns.iter().filter_map(|column| column.name.as_deref()).collect();
        let non_blank_count = names.iter().filter(|name| !name.trim().is_empty()).count();
        let mut quoted_names: Vec<String> =
            names.iter().take(MAX_LISTED_COLUMNS).map(|name| quote_value(&name_to_bytes(name))).collect();
        if names.len() > MAX_LISTED_COLUMNS {
            quoted_names.push("...".into());
        }
        let error = match names[..] {
            [] => {
                return error.hint(MessagePart::with_flag(
                    "the columns have no names (-H reads them from a header, ",
                    Flag::Columns,
                    " gives them)",
                ));
            }
            _ => error.hint(format_args!("the columns are {}", quoted_names.join(", "))),
        };
        match suggest_delimiter(names[0].as_bytes()) {
            Some(hint) if names.len() == 1 => error.hint(hint),
            _ if non_blank_count <= 1 && self.header_line.is_some() => error.hint(TITLE_HINT),
            _ => error,
        }
    }

    pub fn column(&self, index: usize) -> Column {
        self.columns.get(index).cloned().unwrap_or_default()
    }

    pub fn name(&self, index: usize) -> String {
        self.column(index).name.unwrap_or_else(|| format!("c{}", index + 1))
    }

    /// Formats the column at `index` as a command-line reference.
    pub fn format_reference(&self, index: usize) -> String {
        let Some(name) = self.column(index).name else { return (index + 1).to_string() };
        let is_identifier = !name.trim().starts_with(|first: char| first.is_ascii_digit())
            && name.trim().chars().all(|character| character.is_alphanumeric() || character == '_');
        if is_identifier { name.trim().into() } else { format!("`{}`", name.trim()) }
    }

    /// Formats the column at `index` for messages, as in `column 7 (mediaid)`.
    pub fn format_label(&self, index: usize) -> String {
        match self.column(index).name {
            Some(name) => format!("column {} ({})", index + 1, name.trim()),
            None => format!("column {}", index + 1),
        }
    }

    /// Renames later columns that share a name with an earlier one: `id`, `id_2`.
    #[must_use]
    pub fn with_distinct_names(mut self) -> Self {
        let mut next_suffixes = HashMap::new();
        let mut used_names: HashSet<_> =
            self.columns.iter().filter_map(|column| column.name.as_deref().map(normalize_name)).collect();
        let mut seen_names = HashSet::new();
        for name in self.columns.iter_mut().filter_map(|column| column.name.as_mut()) {
            if !seen_names.insert(normalize_name(name)) {
                let suffixes = next_suffixes.entry(normalize_name(name)).or_insert(2..);
                let mut candidates = suffixes.map(|number| format!("{}_{number}", name.trim()));
                *name = candidates.find(|candidate| used_names.insert(normalize_name(candidate))).unwrap_or_default();
            }
        }
        self
    }

    /// Resets the `Json` representation of every column, for rows that lose the quotes that distinguish JSON strings
    /// from other values.
    pub fn reset_json(&mut self) {
        self.columns.iter_mut().for_each(Column::reset_json);
    }

    /// Drops the source file's header line and comments, for rows whose columns no longer match that file.
    #[must_use]
    pub fn without_source_header(self) -> Self {
        Self { header_line: None, comments: Vec::new(), ..self }
    }

    /// Formats the header row in `dialect`. The result is empty if there are no columns.
    pub fn format_header(&self, dialect: &Dialect) -> Result<Buffer> {
        if let Some(line) = &self.header_line {
            return Ok(line[..].into());
        }
        let mut line = Buffer::default();
        for index in 0..self.columns.len() {
            dialect
                .write_text(&name_to_bytes(&self.name(index)), &mut line)
                .map_err(|error| error.context("header"))?;
            line.push(if index + 1 == self.columns.len() { b'\n' } else { dialect.delimiter });
        }
        Ok(line)
    }
}

pub fn unquote_name(name: &str) -> &str {
    let name = name.trim();
    name.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')).unwrap_or(name)
}
