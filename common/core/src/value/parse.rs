//! Parses text as a typed value.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::alternate_formats::{is_ambiguous_date, parse_alternate_format};
use super::decimal::{split_at_decimal_point, split_sign};
use super::fast_parse::parse_float;
use super::time::{parse_date, parse_timestamp};
use super::{Decimal, Type, Value};
use crate::error::{Flag, MessagePart};

/// Parses `text` as type `ty`, or returns `None` if it is invalid. For every type but string, surrounding whitespace is
/// ignored and empty text is NULL.
pub fn parse(ty: Type, text: &[u8]) -> Option<Value<'_>> {
    let trimmed = text.trim_ascii();
    Some(match ty {
        Type::String
        | Type::Binary
        | Type::YearMonthInterval
        | Type::DayTimeInterval
        | Type::Varchar(_)
        | Type::Char(_)
        | Type::Array(_)
        | Type::Map(_)
        | Type::Struct(_)
        | Type::Union(_) => Value::Text(Cow::Borrowed(text)),
        _ if trimmed.is_empty() => Value::Null,
        Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => {
            let (integer, fraction) = parse_int_and_fraction(trimmed)?;
            fraction.iter().all(|&digit| digit == b'0').then_some(Value::Int(integer))?
        }
        Type::Float => Value::Float(parse_float(trimmed)?),
        Type::Double => Value::Double(parse_float(trimmed)?),
        Type::Decimal(None) => Value::Decimal(Decimal::parse(trimmed, None)?),
        Type::Decimal(Some((precision, scale))) => {
            Value::Decimal(Decimal::parse(trimmed, Some(scale)).filter(|number| number.fits_precision(precision))?)
        }
        Type::Boolean if trimmed.eq_ignore_ascii_case(b"true") => Value::Boolean(true),
        Type::Boolean if trimmed.eq_ignore_ascii_case(b"false") => Value::Boolean(false),
        Type::Boolean => return None,
        Type::Date => Value::Date(parse_date(trimmed, false)?),
        Type::Timestamp => Value::Timestamp(parse_timestamp(trimmed, false)?),
    })
}

/// Parses a number with no declared type: a decimal if it is exactly representable, otherwise a double.
pub fn parse_number(text: &[u8]) -> Option<Value<'static>> {
    parse(Type::UNBOUNDED_DECIMAL, text).or_else(|| parse(Type::Double, text)).map(|number| number.to_static())
}

/// Returns Hive's result for text that `parse` rejects: usually NULL, but `5.7` as an int is 5.
pub fn parse_lenient(ty: Type, text: &[u8]) -> Value<'static> {
    let text = text.trim_ascii();
    let without_suffix = text.split_last().filter(|(last, _)| b"dDfF".contains(last)).map(|(_, number)| number);
    match ty {
        _ if ty.is_int() => parse_int_and_fraction(text).map(|(integer, _)| Value::Int(integer)),
        Type::Float => without_suffix.and_then(parse_float).map(Value::Float),
        Type::Double => without_suffix.and_then(parse_float).map(Value::Double),
        Type::Date => parse_date(text, true).map(Value::Date),
        Type::Timestamp => parse_timestamp(text, true).map(Value::Timestamp),
        _ => None,
    }
    .unwrap_or_default()
}

fn parse_int_and_fraction(text: &[u8]) -> Option<(i64, &[u8])> {
    let (is_negative, text) = split_sign(text);
    let (integer, fraction) = split_at_decimal_point(text)?;
    // Accumulate the negated value, so that `i64::MIN` does not overflow.
    let negated =
        integer.iter().try_fold(0i64, |sum, digit| sum.checked_mul(10)?.checked_sub(i64::from(digit - b'0')))?;
    Some((if is_negative { negated } else { negated.checked_neg()? }, fraction))
}

/// Returns a hint on why `text` may have failed to parse as `ty`, and how to fix it.
pub fn suggest_parse_hint(ty: Type, text: &[u8]) -> Option<MessagePart> {
    let build_lenient_hint = |advice: &str, invalid_values: &str| {
        Some(MessagePart::with_flag(format!("{advice} ("), Flag::Lenient, format!(" reads {invalid_values} as NULL)")))
    };
    let text = text.trim_ascii();
    let parses_as = |ty, text: &[u8]| parse(ty, text).or_else(|| parse_alternate_format(ty, text)).is_some();
    let null_markers = ["null", "none", "na", "nil", "\\n", "-"];
    if null_markers.iter().any(|marker| text.eq_ignore_ascii_case(marker.as_bytes())) {
        return Some(format!("if that means NULL, add --null '{}'", text.as_bstr()).into());
    }
    let has_digit = text.iter().any(u8::is_ascii_digit);
    let hint = match ty {
        _ if ty.is_number() && text.contains(&b',') && parses_as(Type::Double, &text.replace(",", "")) => {
            return build_lenient_hint(
                "numbers have no thousands separator, and a decimal comma needs --decimal-comma",
                "them",
            );
        }
        _ if ty.is_int() && parses_as(Type::BigInt, text) => "use a wider type",
        _ if ty.is_int() && parse_int_and_fraction(text).is_none() && parses_as(Type::UNBOUNDED_DECIMAL, text) => {
            "use the type decimal"
        }
        _ if ty.is_int() && parses_as(Type::Double, text) => "use the type decimal or double",
        Type::Decimal(Some(_)) if parses_as(Type::UNBOUNDED_DECIMAL, text) => "it has too many digits before the point",
        Type::Decimal(None) if parses_as(Type::Double, text) => {
            "it cannot be represented exactly in 38 digits, so use the type double"
        }
        _ if ty.is_floating_point() && fast_float2::parse::<f64, _>(text).is_ok() => {
            "Hive writes these values as NaN and Infinity"
        }
        Type::Boolean => "a boolean is true or false",
        _ if ty.is_temporal() && is_ambiguous_date(text) && parse_alternate_format(Type::Date, text).is_none() => {
            "the order of day and month is ambiguous, so specify a format, as in to_date(x, 'dd/MM/yyyy')"
        }
        Type::Date if parses_as(Type::Timestamp, text) => "use the type timestamp",
        Type::Timestamp if parses_as(Type::Date, text) => "use the type date",
        Type::Date if parse_date(text, true).is_some() => "that month has no such day",
        Type::Date if has_digit => return build_lenient_hint("dates have the format 2024-01-31", "others"),
        Type::Timestamp if has_digit => {
            return build_lenient_hint("timestamps have the format 2024-01-31 23:59:00", "others");
        }
        _ => return None,
    };
    Some(hint.into())
}
