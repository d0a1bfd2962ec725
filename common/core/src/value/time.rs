//! Dates and timestamps, in UTC and the proleptic Gregorian calendar.

use jiff::civil::Date;

use crate::runtime::buffer::load_prefix;

/// Days from March 1 of the year -400, the origin of the calendar arithmetic below, to 1970-01-01.
const DAYS_TO_1970: i32 = 719_468 + 146_097;
const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    /// Seconds since the Unix epoch, rounded down.
    pub seconds: i64,
    pub nanos: u32,
}

impl Timestamp {
    /// The current time, to the millisecond.
    pub fn now() -> Self {
        Self::from_nanos(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i128 * 1_000_000)
    }

    pub fn at_midnight(days: i32) -> Self {
        Self { seconds: i64::from(days) * SECONDS_PER_DAY, nanos: 0 }
    }

    #[inline]
    pub fn from_nanos(nanos: i128) -> Self {
        match i64::try_from(nanos) {
            Ok(nanos) => Self::from_ticks::<1_000_000_000>(nanos),
            Err(_) => Self {
                seconds: nanos.div_euclid(1_000_000_000).clamp(i64::MIN.into(), i64::MAX.into()) as i64,
                nanos: nanos.rem_euclid(1_000_000_000) as u32,
            },
        }
    }

    /// `ticks` counts fractions of a second since the Unix epoch.
    #[inline(always)]
    pub fn from_ticks<const TICKS_PER_SECOND: i64>(ticks: i64) -> Self {
        let nanos = ticks.rem_euclid(TICKS_PER_SECOND) * (1_000_000_000 / TICKS_PER_SECOND);
        Self { seconds: ticks.div_euclid(TICKS_PER_SECOND), nanos: nanos as u32 }
    }

    pub fn to_nanos(self) -> i128 {
        i128::from(self.seconds) * 1_000_000_000 + i128::from(self.nanos)
    }

    pub fn epoch_days(self) -> i32 {
        self.seconds.div_euclid(SECONDS_PER_DAY) as i32
    }

    pub fn second_of_day(self) -> i64 {
        self.seconds.rem_euclid(SECONDS_PER_DAY)
    }

    /// Whether the year is in 0 to 9999, the only range that Hive parses.
    pub fn has_four_digit_year(self) -> bool {
        (-62_167_219_200..253_402_300_800).contains(&self.seconds)
    }
}

pub fn to_civil_date(days: i32) -> Date {
    let [year, month, day] = to_year_month_day(days);
    Date::new(year as i16, month as i8, day as i8).unwrap_or(Date::MIN)
}

/// Converts days since 1970 to a year, month and day, for the years 0 to 9999. It inverts
/// `compute_month_start_days`, and is several times faster than jiff's conversion.
#[inline(always)]
pub fn to_year_month_day(days: i32) -> [u32; 3] {
    let quarter_days = 4 * (days + DAYS_TO_1970) as u32 + 3;
    let (century, century_quarter_days) = (quarter_days / 146_097, (quarter_days % 146_097) | 3);
    let (year, day_of_year) = (100 * century + century_quarter_days / 1461, century_quarter_days % 1461 / 4);
    let (month, day) = ((5 * day_of_year + 2) / 153, (5 * day_of_year + 2) % 153 / 5 + 1);
    [(year + u32::from(month >= 10)).wrapping_sub(400), (month + 2) % 12 + 1, day]
}

/// Consumes between `min_digits` and `max_digits` digits, and returns their value.
#[inline(always)]
pub(super) fn take_digits(text: &mut &[u8], min_digits: usize, max_digits: usize) -> Option<u32> {
    let (mut value, mut len) = (0, 0);
    while let Some(digit) = text.get(len).filter(|byte| len < max_digits && byte.is_ascii_digit()) {
        value = value * 10 + u32::from(digit - b'0');
        len += 1;
    }
    *text = &text[len..];
    (len >= min_digits).then_some(value)
}

/// Consumes one of `separators` and then a number of one or two digits.
#[inline(always)]
fn take_component(text: &mut &[u8], separators: &[u8]) -> Option<u32> {
    text.split_off_first().filter(|byte| separators.contains(byte))?;
    take_digits(text, 1, 2)
}

/// Combines eight digit values (bytes with `'0'` subtracted) into four two-digit numbers. `None` if any is above 9.
#[inline(always)]
fn combine_digit_pairs(digits: u64) -> Option<[u32; 4]> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let above_nine = (digits.wrapping_add(ONES * 0x76) | digits) & (ONES * 0x80);
    let pairs = digits.wrapping_mul(10).wrapping_add(digits >> 8);
    (above_nine == 0).then(|| [0, 16, 32, 48].map(|shift| u32::from((pairs >> shift) as u8)))
}

/// Parses a date in the format `2024-01-31` into its year, month and day.
#[inline(always)]
fn parse_fixed_width_date(text: &[u8; 10]) -> Option<(u32, u32, u32)> {
    let first_word = u64::from_le_bytes(load_prefix(text)) ^ u64::from_le_bytes(*b"0000-00-");
    let last_word = u64::from_le_bytes(load_prefix(&text[2..])) ^ u64::from_le_bytes(*b"00-00-00");
    let [century, year, month, day] =
        combine_digit_pairs(first_word & 0xFFFF_FFFF | first_word >> 8 & 0xFFFF << 32 | last_word & 0xFFFF << 48)?;
    (first_word & 0xFF00_00FF << 32 == 0).then_some((century * 100 + year, month, day))
}

/// Parses a time in the format `23:59:01` into its hour, minute and second.
#[inline(always)]
fn parse_fixed_width_time(text: [u8; 8]) -> Option<(u32, u32, u32)> {
    let digits = u64::from_le_bytes(text) ^ u64::from_le_bytes(*b"00:00:00");
    let [hour, minute, second, _] =
        combine_digit_pairs(digits & 0xFFFF | digits >> 8 & 0xFFFF << 16 | digits >> 16 & 0xFFFF << 32)?;
    (digits & 0xFF00_00FF << 16 == 0).then_some((hour, minute, second))
}

/// Consumes a date and returns days since 1970. With `roll_over`, February 30 overflows into March, as in Hive.
#[inline(always)]
fn take_date(text: &mut &[u8], roll_over: bool) -> Option<i32> {
    let (year, month, day) = match text.split_first_chunk() {
        Some((date, rest)) if let Some(parts) = parse_fixed_width_date(date) => {
            *text = rest;
            parts
        }
        _ => (take_digits(text, 4, 4)?, take_component(text, b"-")?, take_component(text, b"-")?),
    };
    if roll_over {
        let first_day = to_epoch_days(year, month, 1)?;
        (1..=31).contains(&day).then(|| first_day + day as i32 - 1)
    } else {
        to_epoch_days(year, month, day)
    }
}

/// The days since 1970, or `None` if the date does not exist. `year` has at most four digits, and `month` and `day` at
/// most two.
#[inline(always)]
pub fn to_epoch_days(year: u32, month: u32, day: u32) -> Option<i32> {
    const DAYS_IN_MONTH: [u8; 13] = [0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    let is_valid_in_every_year = day.wrapping_sub(1) < (*DAYS_IN_MONTH.get(month as usize)?).into();
    (is_valid_in_every_year || Date::new(year as i16, month as i8, day as i8).is_ok())
        .then(|| compute_month_start_days(year, month) + day as i32 - 1)
}

/// Consumes the digits of fractional seconds, and returns nanoseconds.
#[inline(always)]
pub(super) fn take_nanos(text: &mut &[u8]) -> Option<u32> {
    let len = text.len();
    Some(take_digits(text, 1, 9)? * 10u32.pow(9 - (len - text.len()) as u32))
}

/// The days from 1970-01-01 to the first day of `month` in `year`. Years are counted from March, which puts the leap
/// day last, and from 400 years before the year 0.
#[inline(always)]
fn compute_month_start_days(year: u32, month: u32) -> i32 {
    const DAYS_SINCE_MARCH: [u32; 13] = [0, 306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275];
    let year = year + 400 - u32::from(month < 3);
    (year * 1461 / 4 - year / 100 + year / 100 / 4 + DAYS_SINCE_MARCH[month as usize]) as i32 - DAYS_TO_1970
}

#[inline]
pub fn parse_date(mut text: &[u8], roll_over: bool) -> Option<i32> {
    let days = take_date(&mut text, roll_over)?;
    text.is_empty().then_some(days)
}

/// Parses Hive's timestamp format. Unless `lenient`, also accepts the `Z` suffix that most logs use and Hive rejects.
#[inline]
pub fn parse_timestamp_field(text: &[u8], lenient: bool) -> Option<Timestamp> {
    parse_timestamp(if lenient { text } else { text.strip_suffix(b"Z").unwrap_or(text) }, false)
}

pub fn parse_timestamp(mut text: &[u8], roll_over: bool) -> Option<Timestamp> {
    let text = &mut text;
    let midnight = Timestamp::at_midnight(take_date(text, roll_over)?);
    let (hour, minute, second) = match text.split_first_chunk::<9>() {
        Some((&[b' ' | b'T', ref time @ ..], rest)) if let Some(parts) = parse_fixed_width_time(*time) => {
            *text = rest;
            parts
        }
        _ => (take_component(text, b" T")?, take_component(text, b":")?, take_component(text, b":")?),
    };
    let mut nanos = 0;
    if let Some(fraction) = text.strip_prefix(b".") {
        *text = fraction;
        nanos = take_nanos(text)?;
    }
    (text.is_empty() && hour < 24 && minute < 60 && second < 60)
        .then(|| Timestamp { seconds: midnight.seconds + i64::from(hour * 3600 + minute * 60 + second), nanos })
}

#[cfg(test)]
mod tests {
    use super::{compute_month_start_days, parse_timestamp, to_civil_date};

    #[test]
    fn parsing_a_mutated_timestamp_matches_jiff() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..100_000 {
            let mut text = *random.choice(&[*b"2024-02-29 23:59:59", *b"1900-12-28 10:00:00"]).unwrap();
            text[random.usize(..19)] = *random.choice(b"01234567890123456789/;x\xb0").unwrap();
            let civil = jiff::civil::DateTime::strptime("%Y-%m-%d %H:%M:%S", text);
            // jiff also accepts a leap second, and no space between the date and the time.
            let expected = match civil {
                Ok(time) if text[17] < b'6' && text[10] == b' ' => {
                    Some(time.duration_since(jiff::civil::date(1970, 1, 1).into()).as_secs())
                }
                _ => None,
            };
            let actual = parse_timestamp(&text, false).map(|time| time.seconds);
            assert_eq!(actual, expected, "{}", text.escape_ascii());
        }
    }

    #[test]
    fn first_day_of_every_month_matches_jiff() {
        for (year, month) in (0..10_000).flat_map(|year| (1..=12).map(move |month| (year, month))) {
            let expected = jiff::civil::date(year as i16, month as i8, 1);
            assert_eq!(to_civil_date(compute_month_start_days(year, month)), expected);
        }
    }
}
