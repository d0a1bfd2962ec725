//! Common value formats that Hive does not parse. Only unambiguous ones are accepted.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::time::{take_digits, take_nanos, to_epoch_days};
use super::{Timestamp, Type, Value};

pub const MONTH_NAMES: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// Parses a boolean, date or timestamp in a non-Hive format. A fallback for text that `parse` rejected.
pub fn parse_alternate_format(ty: Type, text: &[u8]) -> Option<Value<'static>> {
    let text = &mut text.trim_ascii();
    let value = match ty {
        Type::Boolean => {
            return [b"f", b"t"]
                .iter()
                .position(|word| text.eq_ignore_ascii_case(*word))
                .map(|index| Value::Boolean(index == 1));
        }
        Type::Date => Value::Date(take_date(text)?),
        Type::Timestamp => Value::Timestamp(take_timestamp(text)?),
        _ => return None,
    };
    text.is_empty().then_some(value)
}

/// Whether `text` starts with a date like `01/02/2024`, in which the order of day and month is ambiguous.
pub fn is_ambiguous_date(mut text: &[u8]) -> bool {
    take_numeric_date(&mut text)
        .is_some_and(|([first, second, _], _)| (1..=12).contains(&first) && (1..=12).contains(&second))
}

/// Consumes two numbers of up to two digits and a four-digit year. Returns the numbers and their separator.
fn take_numeric_date(text: &mut &[u8]) -> Option<([u32; 3], u8)> {
    let (first, separator) = (take_digits(text, 1, 2)?, take_byte(text, b"./-")?);
    let second = take_digits(text, 1, 2)?;
    take_byte(text, &[separator])?;
    Some(([first, second, take_digits(text, 4, 4)?], separator))
}

fn take_byte(text: &mut &[u8], allowed_bytes: &[u8]) -> Option<u8> {
    text.first().filter(|byte| allowed_bytes.contains(byte))?;
    text.split_off_first().copied()
}

fn take_month_name(text: &mut &[u8]) -> Option<u32> {
    let word = text.split_off(..text.iter().take_while(|byte| byte.is_ascii_alphabetic()).count())?;
    let matches_month =
        |month: &&str| [&month[..3], month].iter().any(|name| word.eq_ignore_ascii_case(name.as_bytes()));
    MONTH_NAMES.iter().position(matches_month).map(|month| month as u32 + 1)
}

fn take_date(text: &mut &[u8]) -> Option<i32> {
    // Each parser consumes one date format, and returns the year, month and day.
    type DateParser = fn(&mut &[u8]) -> Option<[u32; 3]>;
    const DATE_PARSERS: [DateParser; 4] = [
        |text| {
            let (year, separator, month) =
                (take_digits(text, 4, 4)?, take_byte(text, b"./-")?, take_digits(text, 1, 2)?);
            take_byte(text, &[separator])?;
            Some([year, month, take_digits(text, 1, 2)?])
        },
        |text| match take_numeric_date(text)? {
            ([day, month, year], separator) if separator == b'.' || day > 12 || day == month => {
                Some([year, month, day])
            }
            ([month, day, year], _) => (day > 12).then_some([year, month, day]),
        },
        |text| {
            let (day, separator, month) = (take_digits(text, 1, 2)?, take_byte(text, b" -/")?, take_month_name(text)?);
            take_byte(text, &[separator])?;
            Some([take_digits(text, 4, 4)?, month, day])
        },
        |text| {
            let month = take_month_name(text)?;
            take_byte(text, b" ")?;
            let day = take_digits(text, 1, 2)?;
            take_byte(text, b",");
            take_byte(text, b" ")?;
            Some([take_digits(text, 4, 4)?, month, day])
        },
    ];
    DATE_PARSERS.iter().find_map(|parse_format| {
        let mut rest = *text;
        let [year, month, day] = parse_format(&mut rest)?;
        let days = to_epoch_days(year, month, day)?;
        *text = rest;
        Some(days)
    })
}

fn take_timestamp(text: &mut &[u8]) -> Option<Timestamp> {
    let midnight = Timestamp::at_midnight(take_date(text)?);
    take_byte(text, b" T:")?;
    let hour = take_digits(text, 1, 2)?;
    take_byte(text, b":")?;
    let minute = take_digits(text, 2, 2)?;
    let second = if take_byte(text, b":").is_some() { take_digits(text, 2, 2)? } else { 0 };
    let nanos = if take_byte(text, b".,").is_some() { take_nanos(text)? } else { 0 };
    let seconds = midnight.seconds + i64::from(hour * 3600 + minute * 60 + second) - take_utc_offset(text)?;
    Some(Timestamp { seconds, nanos })
        .filter(|time| hour < 24 && minute < 60 && second < 60 && time.has_four_digit_year())
}

/// Consumes an optional time zone suffix, and returns its offset east of UTC in seconds.
pub fn take_utc_offset(text: &mut &[u8]) -> Option<i64> {
    take_byte(text, b" ");
    if let Some(rest) = ["Z", "UTC", "GMT"].iter().find_map(|name| text.strip_prefix(name.as_bytes())) {
        *text = rest;
    }
    let Some(sign) = take_byte(text, b"+-") else { return Some(0) };
    let hours = take_digits(text, 2, 2)?;
    let minutes = if take_byte(text, b":").is_some() || text.first().is_some_and(u8::is_ascii_digit) {
        take_digits(text, 2, 2)?
    } else {
        0
    };
    (hours <= 18 && minutes < 60).then(|| i64::from(hours * 3600 + minutes * 60) * if sign == b'-' { -1 } else { 1 })
}

/// Whether `text` is valid both with a decimal point and with a decimal comma, with different values, as `1.200` is.
pub fn has_ambiguous_decimal_point(text: &[u8]) -> bool {
    text.contains(&b'.') && super::parse_number(text).is_some() && normalize_decimal_comma(text).is_some()
}

/// Converts `1.234,5` to `1234.5`. `None` if `text` has a point that is not a thousands separator.
pub fn normalize_decimal_comma(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    if memchr::memchr2(b',', b'.', text).is_none() {
        return Some(text.into());
    }
    let text = text.trim_ascii();
    let (integer, fraction) = text.split_once_str(",").unwrap_or((text, b""));
    let mut groups = integer.split_str(".");
    let first_group = groups.next()?.trim_start_with(|sign| "+-".contains(sign));
    let is_grouped =
        (1..=3).contains(&first_group.len()) && first_group[0] != b'0' && groups.all(|group| group.len() == 3);
    (is_grouped || !integer.contains(&b'.')).then(|| [&integer.replace(".", "")[..], b".", fraction].concat().into())
}
