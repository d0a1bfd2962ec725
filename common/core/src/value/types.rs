//! Hive's types, with the parsing and formatting of type names.

use std::fmt;

use super::decimal::MAX_PRECISION;
use crate::error::{Error, Result};
use crate::syntax::Parser;
use crate::usage;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Type {
    String,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    Float,
    Double,
    /// With `Some((precision, scale))`, values are rounded to `scale`, as in Hive. With `None`, they are not rounded.
    Decimal(Option<(u8, u8)>),
    Boolean,
    Date,
    Timestamp,
    /// Text that a cast truncates to this many characters.
    Varchar(u16),
    /// Text that a cast truncates to this many characters and strips of trailing spaces. Query output pads it to this
    /// length.
    Char(u16),
    /// Like a string, but Parquet and ORC do not treat it as UTF-8.
    Binary,
    /// Both interval types exist only in expressions. Their values are stored as the text that Hive prints.
    YearMonthInterval,
    DayTimeInterval,
    // The element types of a nested type are allocated once from a command line and leaked, so that `Type` is `Copy`.
    Array(&'static Type),
    Map(&'static [Type; 2]),
    Struct(&'static [(&'static str, Type)]),
    /// A value of one of these types, with a tag that is the index of its type.
    Union(&'static [Type]),
}

/// A union's tag is a signed byte.
const MAX_UNION_TYPES: usize = i8::MAX as usize;

fn has_generated_names(fields: &[(&str, Type)]) -> bool {
    fields.iter().zip(1..).all(|((name, _), position)| *name == format!("col{position}"))
}

impl Type {
    /// Returns the type as which a field of this type is parsed. In a text row, a nested value is its JSON.
    #[must_use]
    pub fn to_physical(self) -> Self {
        match self {
            Self::Varchar(_)
            | Self::Char(_)
            | Self::Binary
            | Self::YearMonthInterval
            | Self::DayTimeInterval
            | Self::Array(_)
            | Self::Map(_)
            | Self::Struct(_)
            | Self::Union(_) => Self::String,
            _ => self,
        }
    }

    pub fn is_text(self) -> bool {
        self.to_physical() == Self::String && !self.is_nested() && !self.is_interval()
    }

    pub fn is_interval(self) -> bool {
        matches!(self, Self::YearMonthInterval | Self::DayTimeInterval)
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::Array(_) | Self::Map(_) | Self::Struct(_) | Self::Union(_))
    }

    pub fn is_union(self) -> bool {
        matches!(self, Self::Union(_))
    }

    /// The element type of an array, the key and value types of a map, the field types of a struct, or the type of a
    /// union's tag and then its member types.
    #[inline]
    pub fn iter_child_types(self) -> impl Iterator<Item = Self> {
        let (types, fields): (&[Self], &[(&str, Self)]) = match self {
            Self::Array(element) => (std::slice::from_ref(element), &[]),
            Self::Map(types) => (types, &[]),
            Self::Struct(fields) => (&[], fields),
            Self::Union(members) => (members, &[]),
            _ => (&[], &[]),
        };
        let tag_type = self.is_union().then_some(Self::TinyInt);
        tag_type.into_iter().chain(types.iter().copied()).chain(fields.iter().map(|&(_, ty)| ty))
    }

    /// Whether `predicate` holds for this type or for one that is nested in it.
    pub fn contains(self, predicate: fn(Self) -> bool) -> bool {
        predicate(self) || self.iter_child_types().any(|child| child.contains(predicate))
    }

    pub fn new_array(element: Self) -> Self {
        Self::Array(Box::leak(Box::new(element)))
    }

    pub fn new_map(key: Self, value: Self) -> Self {
        Self::Map(Box::leak(Box::new([key, value])))
    }

    pub fn new_struct(fields: impl IntoIterator<Item = (String, Self)>) -> Self {
        Self::Struct(fields.into_iter().map(|(name, ty)| (&*name.leak(), ty)).collect::<Vec<_>>().leak())
    }

    pub fn new_union(members: Vec<Self>) -> Result<Self> {
        if members.len() > MAX_UNION_TYPES {
            return Err(usage!("a union may have at most {MAX_UNION_TYPES} types, not {}", members.len()));
        }
        Ok(Self::Union(members.leak()))
    }

    /// The type that can represent every value of `self` and `other`, for a table whose files have different types.
    pub fn find_supertype(self, other: Self) -> Option<Self> {
        Some(match (self, other) {
            _ if self == other => self,
            _ if self.is_int() && other.is_int() => std::cmp::max_by_key(self, other, |ty| ty.int_width()),
            _ if self.is_floating_point() && other.is_floating_point() => Self::Double,
            _ if let Some((a, b)) = self.precision_and_scale().zip(other.precision_and_scale()) => {
                let (integer_digits, scale) = ((a.0 - a.1).max(b.0 - b.1), a.1.max(b.1));
                Self::Decimal((integer_digits + scale <= MAX_PRECISION).then_some((integer_digits + scale, scale)))
            }
            (Self::Array(&a), Self::Array(&b)) => Self::new_array(a.find_supertype(b)?),
            (Self::Map(&[a_key, a_value]), Self::Map(&[b_key, b_value])) => {
                Self::new_map(a_key.find_supertype(b_key)?, a_value.find_supertype(b_value)?)
            }
            // `struct(…)` has only generated field names, so it takes those of the other struct by position.
            (Self::Struct(named), Self::Struct(anonymous)) | (Self::Struct(anonymous), Self::Struct(named))
                if named.len() == anonymous.len() && has_generated_names(anonymous) =>
            {
                let fields =
                    named.iter().zip(anonymous).map(|(&(name, a), &(_, b))| Some((name.into(), a.find_supertype(b)?)));
                Self::new_struct(fields.collect::<Option<Vec<(String, Self)>>>()?)
            }
            (Self::Struct(a), Self::Struct(b)) => {
                let mut fields: Vec<(String, Self)> = Vec::new();
                for &(name, ty) in a.iter().chain(b) {
                    match fields.iter_mut().find(|(field_name, _)| field_name.eq_ignore_ascii_case(name)) {
                        Some((_, field_type)) => *field_type = field_type.find_supertype(ty)?,
                        None => fields.push((name.into(), ty)),
                    }
                }
                Self::new_struct(fields)
            }
            (Self::Union(a), Self::Union(b)) if a.len() == b.len() => {
                Self::new_union(a.iter().zip(b).map(|(a, &b)| a.find_supertype(b)).collect::<Option<_>>()?).ok()?
            }
            (Self::Char(a), Self::Char(b)) => Self::Char(a.max(b)),
            _ if self.is_text() && other.is_text() => Self::String,
            _ => return None,
        })
    }

    pub const UNBOUNDED_DECIMAL: Self = Self::Decimal(None);

    /// An integer type's width in bytes.
    pub fn int_width(self) -> Option<usize> {
        match self {
            Self::TinyInt => Some(1),
            Self::SmallInt => Some(2),
            Self::Int => Some(4),
            Self::BigInt => Some(8),
            _ => None,
        }
    }

    /// The precision and scale needed for this integer or decimal type. `None` for an unbounded decimal or any other
    /// type.
    pub fn precision_and_scale(self) -> Option<(u8, u8)> {
        match self {
            Self::Decimal(parameters) => parameters,
            _ => Some(([3, 5, 10, 19][self.int_width()?.ilog2() as usize], 0)),
        }
    }

    /// Wraps `value` to this integer type's width, as a Java narrowing cast does.
    pub fn wrap_int(self, value: i64) -> i64 {
        let unused_bits = 64 - 8 * self.int_width().unwrap_or(8);
        value << unused_bits >> unused_bits
    }

    pub fn is_int(self) -> bool {
        self.int_width().is_some()
    }

    /// Whether `value` is within this integer type's range.
    pub fn can_represent(self, value: i64) -> bool {
        self.wrap_int(value) == value
    }

    pub fn is_floating_point(self) -> bool {
        matches!(self, Self::Float | Self::Double)
    }

    pub fn is_number(self) -> bool {
        self.is_int() || self.is_floating_point() || matches!(self, Self::Decimal(_))
    }

    pub fn is_temporal(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp)
    }

    /// The type in which values of both types can be compared, if there is one.
    pub fn find_comparison_type(self, other: Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => Some(self),
            _ if self.is_int() && other.is_int() => Some(Self::BigInt),
            _ if self.is_number() && other.is_number() => {
                Some(if self.is_floating_point() || other.is_floating_point() {
                    Self::Double
                } else {
                    Self::UNBOUNDED_DECIMAL
                })
            }
            _ if self.is_temporal() && other.is_temporal() => Some(Self::Timestamp),
            (Self::Struct(a), Self::Struct(b)) if a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0 == b.0) => {
                let unify_fields = |(&(name, a), &(_, b)): (&(&str, Self), &(&str, Self))| {
                    Some((name.to_owned(), a.find_supertype(b).or(a.find_comparison_type(b))?))
                };
                a.iter().zip(b).map(unify_fields).collect::<Option<Vec<_>>>().map(Self::new_struct)
            }
            _ if self.is_nested() => self.find_supertype(other),
            _ => None,
        }
    }

    /// Rejects interval and nested types: their values would compare as text, which is not Hive's order.
    pub fn validate_orderable(self) -> Result<()> {
        if self.is_interval() {
            return Err(usage!(
                "{} is not orderable; order by its fields, such as day() and second()",
                self.format_with_article()
            ));
        }
        if self.is_nested() {
            Err(usage!(
                "{} is not orderable; use sort_key() to order by an array or a struct",
                self.format_with_article()
            ))
        } else {
            Ok(())
        }
    }

    /// The type's name with its indefinite article, for messages: `an int`, `a double`.
    pub fn format_with_article(self) -> String {
        format!("{} {self}", if matches!(self, Self::Int | Self::Array(_)) || self.is_interval() { "an" } else { "a" })
    }
}

impl std::str::FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser::new(text);
        let ty = Self::parse(&mut parser)?;
        if parser.peek().is_none() { Ok(ty) } else { Err(build_unknown_type_error(text)) }
    }
}

fn build_unknown_type_error(text: &str) -> Error {
    usage!(
        "unknown type \"{text}\"; the types are string, tinyint, smallint, int, bigint, float, \
         double, decimal, decimal(p,s), boolean, date and timestamp"
    )
}

impl Type {
    pub fn parse(parser: &mut Parser) -> Result<Self> {
        const SIMPLE_TYPES: [(&str, Type); 14] = [
            ("interval_year_month", Type::YearMonthInterval),
            ("interval_day_time", Type::DayTimeInterval),
            ("string", Type::String),
            ("binary", Type::Binary),
            ("tinyint", Type::TinyInt),
            ("smallint", Type::SmallInt),
            ("int", Type::Int),
            ("integer", Type::Int),
            ("bigint", Type::BigInt),
            ("float", Type::Float),
            ("double", Type::Double),
            ("boolean", Type::Boolean),
            ("date", Type::Date),
            ("timestamp", Type::Timestamp),
        ];
        let start = parser.checkpoint();
        if parser.consume_sequence(&["double", "precision"]) {
            return Ok(Self::Double);
        }
        if let Some((_, ty)) = SIMPLE_TYPES.into_iter().find(|(name, _)| parser.consume(name)) {
            return Ok(ty);
        }
        if let Some(name) = parser.consume_any(&["varchar", "char"]) {
            let constructor = if name == "char" { Self::Char } else { Self::Varchar };
            return Ok(parse_type_parameters(parser)?
                .first()
                .and_then(|len| len.parse().ok())
                .map_or(Self::String, constructor));
        }
        if parser.consume("decimal") || parser.consume("numeric") {
            let parameters = parse_type_parameters(parser)?;
            return match parameters.iter().map(|text| text.parse::<u8>().ok()).collect::<Vec<_>>()[..] {
                [] => Ok(if parser.is_script { Self::Decimal(Some((10, 0))) } else { Self::UNBOUNDED_DECIMAL }),
                [Some(precision @ 1..=MAX_PRECISION)] => Ok(Self::Decimal(Some((precision, 0)))),
                [Some(precision @ 1..=MAX_PRECISION), Some(scale)] if scale <= precision => {
                    Ok(Self::Decimal(Some((precision, scale))))
                }
                _ => {
                    Err(usage!("{}: the precision must be 1 to 38, and the scale no larger", parser.text_since(start)))
                }
            };
        }
        match ["array", "map", "struct", "uniontype"].into_iter().find(|name| parser.consume_sequence(&[name, "<"])) {
            Some(name) => parser.with_depth_limit(|parser| Self::parse_nested(name, parser)),
            None => Err(build_unknown_type_error(
                parser.consume_text_until(|parser, _| parser.is_at_any(&[",", ":", ")", ">"])),
            )),
        }
    }

    fn parse_nested(type_name: &str, parser: &mut Parser) -> Result<Self> {
        let parse_field = |parser: &mut Parser| {
            let name = parser.consume_text_until(|parser, _| parser.is_at(":"));
            let name =
                name.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')).unwrap_or(name).replace("``", "`");
            parser.expect(":")?;
            let ty = Self::parse(parser)?;
            if parser.consume("comment") {
                parser.advance();
            }
            Ok((name, ty))
        };
        let ty = match type_name {
            "array" => Self::new_array(Self::parse(parser)?),
            "map" => {
                let key = Self::parse(parser)?;
                parser.expect(",")?;
                Self::new_map(key, Self::parse(parser)?)
            }
            "struct" => Self::new_struct(parser.parse_comma_separated(parse_field)?),
            _ => Self::new_union(parser.parse_comma_separated(Self::parse)?)?,
        };
        parser.expect(">")?;
        Ok(ty)
    }
}

/// Parses the optional parenthesized parameters of a type, as in `decimal(10,2)`.
fn parse_type_parameters<'a>(parser: &mut Parser<'a>) -> Result<Vec<&'a str>> {
    if !parser.consume("(") {
        return Ok(Vec::new());
    }
    let parameters = parser
        .parse_comma_separated(|parser| Ok(parser.consume_text_until(|parser, _| parser.is_at_any(&[",", ")"]))))?;
    parser.expect(")")?;
    Ok(parameters)
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::String => "string",
            Self::TinyInt => "tinyint",
            Self::SmallInt => "smallint",
            Self::Int => "int",
            Self::BigInt => "bigint",
            Self::Float => "float",
            Self::Double => "double",
            Self::Decimal(None) => "decimal",
            Self::Decimal(Some((precision, scale))) => return write!(f, "decimal({precision},{scale})"),
            Self::Boolean => "boolean",
            Self::Binary => "binary",
            Self::YearMonthInterval => "interval_year_month",
            Self::DayTimeInterval => "interval_day_time",
            Self::Date => "date",
            Self::Timestamp => "timestamp",
            Self::Varchar(len) => return write!(f, "varchar({len})"),
            Self::Char(len) => return write!(f, "char({len})"),
            Self::Array(element) => return write!(f, "array<{element}>"),
            Self::Map([key, value]) => return write!(f, "map<{key},{value}>"),
            Self::Union(members) => {
                return write!(f, "uniontype<{}>", Vec::from_iter(members.iter().map(Self::to_string)).join(","));
            }
            Self::Struct(fields) => {
                let format_field = |(name, ty): &(&str, Self)| {
                    let is_identifier = name.chars().all(|character| character.is_alphanumeric() || character == '_');
                    if is_identifier { format!("{name}:{ty}") } else { format!("`{}`:{ty}", name.replace('`', "``")) }
                };
                let fields: Vec<String> = fields.iter().map(format_field).collect();
                return write!(f, "struct<{}>", fields.join(","));
            }
        })
    }
}

impl From<Type> for String {
    fn from(ty: Type) -> Self {
        ty.to_string()
    }
}

impl TryFrom<String> for Type {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
