//! Infers a column's type from the text of its values.

use super::{Type, Value, parse};

/// The narrowest class of a value's text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextClass {
    /// Blank text, which is NULL in every type but string.
    Blank,
    Integer,
    Decimal,
    /// A number with an exponent, an infinity or NaN.
    Double,
    /// A number with a leading zero or plus sign, such as a postal code or a phone number, which parsing would alter.
    NumericCode,
    Boolean,
    Date,
    Timestamp,
    Other,
}

impl TextClass {
    /// `number_text` is `text` in Hive's number format, or `None` if it is not valid in the file's number format.
    pub fn classify(text: &[u8], number_text: Option<&[u8]>) -> Self {
        let parses_as = |ty| parse(ty, text).is_some();
        match text.trim_ascii().first() {
            None => Self::Blank,
            Some(b't' | b'T' | b'f' | b'F') if parses_as(Type::Boolean) => Self::Boolean,
            Some(b'0'..=b'9' | b'+' | b'-' | b'.' | b'I' | b'N') => {
                match number_text.and_then(|text| Self::classify_number(text.trim_ascii())) {
                    Some(class) => class,
                    None if parses_as(Type::Date) => Self::Date,
                    None if parses_as(Type::Timestamp) => Self::Timestamp,
                    None => Self::Other,
                }
            }
            _ => Self::Other,
        }
    }

    fn classify_number(text: &[u8]) -> Option<Self> {
        let parses_as = |ty| parse(ty, text).is_some_and(|value: Value| !value.is_null());
        let class = if text.iter().any(u8::is_ascii_alphabetic) {
            parses_as(Type::Double).then_some(Self::Double)?
        } else if !text.contains(&b'.') && parses_as(Type::BigInt) {
            Self::Integer
        } else {
            parses_as(Type::UNBOUNDED_DECIMAL).then_some(Self::Decimal)?
        };
        Some(if Self::starts_like_code(text) { Self::NumericCode } else { class })
    }

    /// Whether `text` is a `NumericCode`, if it is a number.
    #[inline]
    pub fn starts_like_code(text: &[u8]) -> bool {
        matches!(text.trim_prefix(b"-"), [b'+', ..] | [b'0', b'0'..=b'9', ..])
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Decimal | Self::Double | Self::NumericCode)
    }
}

/// The classes that occur in a column.
#[derive(Clone, Copy, Default)]
pub struct TextClassSet(u16);

impl TextClassSet {
    pub fn insert(&mut self, class: TextClass) {
        self.0 |= u16::from(class != TextClass::Blank) << class as u16;
    }

    pub fn merge(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// Whether the column has values, all of which are in `classes`.
    fn is_within(self, classes: &[TextClass]) -> bool {
        self.0 != 0 && classes.iter().fold(self.0, |remaining, &class| remaining & !(1 << class as u16)) == 0
    }

    /// Returns `None` for general text. Such a column stays untyped, so that a key of numbers in an unknown format,
    /// such as `1,200`, is still reported and not sorted as text.
    pub fn infer_type(self) -> Option<Type> {
        use TextClass::{Boolean, Date, Decimal, Double, Integer, NumericCode, Timestamp};
        let candidates: [(&[TextClass], Type); 7] = [
            (&[Integer], Type::BigInt),
            (&[Integer, Decimal], Type::UNBOUNDED_DECIMAL),
            (&[Integer, Decimal, Double], Type::Double),
            (&[Integer, Decimal, Double, NumericCode], Type::String),
            (&[Boolean], Type::Boolean),
            (&[Date], Type::Date),
            (&[Timestamp], Type::Timestamp),
        ];
        candidates.into_iter().find(|(classes, _)| self.is_within(classes)).map(|(_, ty)| ty)
    }
}
