//! The key syntax, `COLUMN[:TYPE][:asc|desc][:nulls-first|nulls-last]`, and its SQL form.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::row::{NameIndex, Schema};
use crate::syntax::Parser;
use crate::usage;
use crate::value::Type;

/// A parsed key whose column has not been resolved.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KeySpec {
    pub(super) source_text: String,
    /// A column name, a column number or an expression.
    pub column: String,
    /// The column's index, if it has already been resolved.
    pub(super) column_index: Option<usize>,
    pub(super) ty: Option<Type>,
    pub(super) descending: bool,
    pub(super) nulls_first: Option<bool>,
    pub collation: Option<Collation>,
    /// As in GNU sort's `-k2`: all later columns are keys too.
    pub includes_later_columns: bool,
}

/// A string ordering other than bytewise comparison.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Collation {
    Natural,
    NoCase,
    /// GNU sort's `-f`.
    UpperCase,
    /// GNU sort's `-V`.
    Version,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub column_index: usize,
    /// `None` for an untyped key, which is compared as a string.
    pub declared_type: Option<Type>,
    pub descending: bool,
    pub nulls_first: bool,
    /// Whether the user specified the column by number instead of by name.
    pub is_positional: bool,
}

/// Parses the values of a repeatable option, each of which is a comma-separated list of keys.
pub fn parse_keys(key_lists: &[String]) -> Result<Vec<KeySpec>> {
    let mut keys = Vec::new();
    for list in key_lists {
        keys.extend(Parser::new(list).parse_comma_separated(KeySpec::parse)?);
    }
    Ok(keys)
}

/// Formats `keys` in the command-line key syntax.
pub fn describe_keys(keys: &[Key], schema: &Schema) -> String {
    keys.iter().map(|key| key.describe(schema)).collect::<Vec<_>>().join(",")
}

pub fn bind_keys(specs: &[KeySpec], schema: &Schema) -> Result<Vec<Key>> {
    let name_index = schema.build_name_index();
    specs.iter().map(|spec| spec.bind(schema, &name_index)).collect()
}

impl KeySpec {
    pub fn from_column_index(column_index: usize, descending: bool, nulls_first: Option<bool>) -> Self {
        Self { descending, nulls_first, ..Self::default() }.with_column_index(column_index)
    }

    pub(super) fn from_column_number(number: u16, ty: Option<Type>) -> Self {
        Self { source_text: number.to_string(), column: number.to_string(), ty, ..Self::default() }
    }

    /// Returns a key with this direction, type and NULL ordering for the column at `column_index`.
    #[must_use]
    pub fn with_column_index(&self, column_index: usize) -> Self {
        Self { column_index: Some(column_index), collation: None, includes_later_columns: false, ..self.clone() }
    }

    pub fn is_whole_line(&self) -> bool {
        self.column_index == Some(Key::WHOLE_LINE)
    }

    fn parse(parser: &mut Parser) -> Result<Self> {
        let key_text = parser.consume_text_until(|parser, _| parser.is_at(","));
        let parser = &mut Parser::new(key_text);
        let mut key = Self { source_text: key_text.into(), ..Self::default() };
        let is_end_of_part = |parser: &mut Parser, has_started: bool| {
            let is_after_space = key_text[parser.text_since(0).len()..].starts_with(char::is_whitespace);
            parser.is_at(":") || (has_started && is_after_space && Self::default().consume_ordering(parser))
        };
        key.column = parser.consume_text_until(is_end_of_part).into();
        if key.column.is_empty() {
            return Err(usage!("a key has no column; keys look like 2:int:desc,name"));
        }
        while parser.peek().is_some() {
            parser.consume(":");
            if key.consume_ordering(parser) {
                continue;
            }
            let part = parser.consume_text_until(is_end_of_part);
            let collations = [("natural", Collation::Natural), ("nocase", Collation::NoCase)];
            if let Some((_, collation)) = collations
                .into_iter()
                .find(|(keyword, _)| part.eq_ignore_ascii_case(keyword) && key.collation.is_none())
            {
                key.collation = Some(collation);
                continue;
            }
            if key.ty.is_some() {
                return Err(usage!("key {key_text}: expected asc, desc, nulls-first or nulls-last, not \"{part}\""));
            }
            key.ty = Some(part.parse().map_err(|error: Error| error.context(format_args!("key {key_text}")))?);
        }
        if key.collation.is_some() && key.ty.is_some_and(|ty| !ty.is_text()) {
            return Err(usage!("key {key_text}: the collations natural and nocase require a string type"));
        }
        Ok(key)
    }

    /// Consumes a sort direction or NULL ordering (`desc`, `nulls-last`, `DESC NULLS LAST`), if it is followed by `:`
    /// or the end of the key. Returns whether it did.
    fn consume_ordering(&mut self, parser: &mut Parser) -> bool {
        let start = parser.checkpoint();
        let descending = [("asc", false), ("desc", true)].into_iter().find(|(keyword, _)| parser.consume(keyword));
        let nulls_first = [("first", true), ("last", false)].into_iter().find(|(keyword, _)| {
            parser.consume(&format!("nulls_{keyword}"))
                || parser.consume_sequence(&["nulls", keyword])
                || parser.consume_sequence(&["nulls", "-", keyword])
        });
        if parser.checkpoint() == start || !(parser.peek().is_none() || parser.is_at(":")) {
            parser.rewind(start);
            return false;
        }
        self.descending = descending.map_or(self.descending, |(_, descending)| descending);
        self.nulls_first = nulls_first.map(|(_, first)| first).or(self.nulls_first);
        true
    }

    pub fn bind(&self, schema: &Schema, name_index: &NameIndex) -> Result<Key> {
        // The whole key text may be a column name, such as "time:utc" or "item desc".
        if self.column_index.is_none()
            && self.source_text != self.column
            && self.ty.is_none()
            && schema.resolve_column_with_index(name_index, &self.column).is_err()
            && let Ok(column_index) = schema.resolve_name(name_index, &self.source_text)
        {
            return Ok(Key::ascending(column_index, schema.column(column_index).ty));
        }
        let column_index =
            self.column_index.map_or_else(|| schema.resolve_column_with_index(name_index, &self.column), Ok)?;
        Ok(Key {
            column_index,
            declared_type: self.ty.or(schema.column(column_index).ty).or(self.is_whole_line().then_some(Type::String)),
            descending: self.descending,
            nulls_first: self.nulls_first.unwrap_or(!self.descending),
            is_positional: self.column.parse::<usize>().is_ok(),
        })
    }
}

impl Key {
    /// The column index that denotes the whole line. It is valid only as the sole key.
    pub const WHOLE_LINE: usize = usize::MAX;

    pub fn ascending(column_index: usize, declared_type: Option<Type>) -> Self {
        Self { column_index, declared_type, descending: false, nulls_first: true, is_positional: false }
    }

    pub fn ty(&self) -> Type {
        self.declared_type.map_or(Type::String, Type::to_physical)
    }

    /// If this key has no declared type, copies the type of the key in `table_keys` on the same column.
    pub fn inherit_type(&mut self, table_keys: &[Self]) {
        self.declared_type = self
            .declared_type
            .or_else(|| table_keys.iter().find(|table_key| table_key.column_index == self.column_index)?.declared_type);
    }

    /// Whether both keys put rows in the same order.
    pub fn has_same_ordering(&self, other: &Self) -> bool {
        let is_same_type = self.ty() == other.ty() || (self.ty().is_int() && other.ty().is_int());
        is_same_type
            && (self.column_index, self.descending, self.nulls_first)
                == (other.column_index, other.descending, other.nulls_first)
    }

    /// Formats the key in the command-line key syntax.
    pub fn describe(&self, schema: &Schema) -> String {
        let name = if self.column_index == Self::WHOLE_LINE {
            "whole line".into()
        } else {
            schema.format_reference(self.column_index)
        };
        let nulls_suffix = match (self.descending, self.nulls_first) {
            (false, false) => ":nulls-last",
            (true, true) => ":nulls-first",
            _ => "",
        };
        format!("{name}:{}{}{nulls_suffix}", self.ty(), if self.descending { ":desc" } else { "" })
    }
}

/// The serialized form of a key in `_table.json`, where column numbers start at 1.
#[derive(Serialize, Deserialize)]
struct SerializedKey {
    column: std::num::NonZeroUsize,
    #[serde(rename = "type")]
    ty: Type,
    descending: bool,
    nulls_first: bool,
}

impl Serialize for Key {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let column = std::num::NonZeroUsize::MIN.saturating_add(self.column_index);
        SerializedKey { column, ty: self.ty(), descending: self.descending, nulls_first: self.nulls_first }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let SerializedKey { column, ty, descending, nulls_first } = SerializedKey::deserialize(deserializer)?;
        Ok(Self { descending, nulls_first, ..Self::ascending(column.get() - 1, Some(ty)) })
    }
}
