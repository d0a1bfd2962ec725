//! `Value`: a single SQL value of any type.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::{Decimal, Timestamp, Type};

#[derive(Debug, Clone, Default)]
pub enum Value<'a> {
    #[default]
    Null,
    Text(Cow<'a, [u8]>),
    Int(i64),
    Decimal(Decimal),
    Float(f32),
    Double(f64),
    Boolean(bool),
    /// Days since 1970-01-01.
    Date(i32),
    Timestamp(Timestamp),
}

impl Value<'_> {
    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The type that the value has as a literal.
    pub fn ty(&self) -> Option<Type> {
        Some(match *self {
            Self::Null => return None,
            Self::Text(_) => Type::String,
            Self::Int(number) if Type::Int.can_represent(number) => Type::Int,
            Self::Int(_) => Type::BigInt,
            Self::Decimal(_) => Type::UNBOUNDED_DECIMAL,
            Self::Float(_) => Type::Float,
            Self::Double(_) => Type::Double,
            Self::Boolean(_) => Type::Boolean,
            Self::Date(_) => Type::Date,
            Self::Timestamp(_) => Type::Timestamp,
        })
    }

    /// Copies the value, applying `convert` to the bytes of a `Text`.
    #[inline]
    fn map_text<'s, 'b>(&'s self, convert: impl FnOnce(&'s [u8]) -> Cow<'b, [u8]>) -> Value<'b> {
        match *self {
            Self::Null => Value::Null,
            Self::Text(ref bytes) => Value::Text(convert(bytes)),
            Self::Int(value) => Value::Int(value),
            Self::Decimal(value) => Value::Decimal(value),
            Self::Float(value) => Value::Float(value),
            Self::Double(value) => Value::Double(value),
            Self::Boolean(value) => Value::Boolean(value),
            Self::Date(value) => Value::Date(value),
            Self::Timestamp(value) => Value::Timestamp(value),
        }
    }

    pub fn to_static(&self) -> Value<'static> {
        self.map_text(|text| Cow::Owned(text.to_vec()))
    }

    #[inline]
    pub fn as_borrowed(&self) -> Value<'_> {
        self.map_text(Cow::Borrowed)
    }

    #[inline]
    pub fn as_decimal(&self) -> Option<Decimal> {
        match *self {
            Self::Int(value) => Some(value.into()),
            Self::Decimal(value) => Some(value),
            _ => None,
        }
    }

    #[inline]
    pub fn as_double(&self) -> Option<f64> {
        match *self {
            Self::Int(value) => Some(value as f64),
            Self::Decimal(value) => Some(value.to_double()),
            Self::Float(value) => Some(value.into()),
            Self::Double(value) => Some(value),
            _ => None,
        }
    }

    pub fn as_timestamp(&self) -> Option<Timestamp> {
        match *self {
            Self::Date(days) => Some(Timestamp::at_midnight(days)),
            Self::Timestamp(value) => Some(value),
            _ => None,
        }
    }

    /// Compares as SQL does. Returns `None` if either value is NULL or their types are not comparable. NaN equals
    /// itself and is the largest number.
    #[inline]
    pub fn compare(&self, other: &Value) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(a), Value::Int(b)) => Some(a.cmp(b)),
            (Self::Text(a), Value::Text(b)) => Some(compare_text(a, b)),
            _ => self.compare_widened(other),
        }
    }

    fn compare_widened(&self, other: &Value) -> Option<Ordering> {
        if let (Some(a), Some(b)) = (self.as_decimal(), other.as_decimal()) {
            return Some(a.compare(b));
        }
        if let (Some(a), Some(b)) = (self.as_double(), other.as_double()) {
            return Some(a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())));
        }
        match (self, other) {
            (Self::Boolean(a), Value::Boolean(b)) => Some(a.cmp(b)),
            _ => Some(self.as_timestamp()?.cmp(&other.as_timestamp()?)),
        }
    }
}

/// Maps a double's bits to an integer with the order of `f64::total_cmp`. The function is its own inverse.
#[inline(always)]
pub fn flip_negative_bits(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

/// Compares bytewise. Most texts differ in their first bytes or are short, and then need no call of `memcmp`.
#[inline(always)]
pub fn compare_text(a: &[u8], b: &[u8]) -> Ordering {
    const INLINE_BYTES: usize = 8;
    match a.iter().zip(b).take(INLINE_BYTES).find(|(a, b)| a != b) {
        Some((a, b)) => a.cmp(b),
        None if a.len().min(b.len()) <= INLINE_BYTES => a.len().cmp(&b.len()),
        None => a.cmp(b),
    }
}
