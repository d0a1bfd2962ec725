//! Formats and parses the patterns of Java's `SimpleDateFormat`, in the English locale.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{
    MONTH_NAMES, Timestamp, Type, Value, ZoneRules, to_civil_date, to_epoch_days, to_year_month_day,
};
use hpipe_core::{failure, usage};

pub const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

enum Token {
    Literal(Vec<u8>),
    /// A pattern letter and its repeat count.
    Field(u8, usize),
}

pub struct DatePattern {
    tokens: Vec<Token>,
    source_text: Vec<u8>,
    /// Whether `S` is a fraction of a second, as in `java.time`. In `SimpleDateFormat`, it is a count of milliseconds.
    has_fractions: bool,
}

/// Parses a string leniently, as Hive's date functions do: 2014-01-34 rolls over into February.
pub fn parse_time_lenient(value: &Value, ty: Type) -> Option<Value<'static>> {
    let Value::Text(text) = value else { return None };
    let parse_with = |pattern: &str| DatePattern::new(pattern.as_bytes()).ok()?.parse(text, true).ok();
    match ty {
        Type::Date => parse_with("yyyy-MM-dd").map(|time| Value::Date(time.epoch_days())),
        _ => parse_with("yyyy-MM-dd HH:mm:ss").or_else(|| parse_with("yyyy-MM-dd")).map(Value::Timestamp),
    }
}

/// Returns the day of the week of an epoch day, where Monday is 0.
pub fn get_weekday(days: i32) -> i32 {
    (days + 3).rem_euclid(7)
}

impl DatePattern {
    pub fn new(source_text: &[u8]) -> Result<Self> {
        let mut tokens = Vec::new();
        let mut is_quoted = false;
        for run in source_text.chunk_by(|a, b| a == b) {
            match run[0] {
                b'\'' => {
                    tokens.push(Token::Literal(run[..run.len() / 2].into()));
                    is_quoted ^= run.len() % 2 == 1;
                }
                letter if is_quoted || !letter.is_ascii_alphabetic() => tokens.push(Token::Literal(run.into())),
                letter if b"GyYMLwWDdFEuaHkKhmsSzZX".contains(&letter) => tokens.push(Token::Field(letter, run.len())),
                letter => {
                    return Err(usage!(
                        "unknown letter {} in the date pattern {}",
                        char::from(letter),
                        quote_value(source_text)
                    ));
                }
            }
        }
        if is_quoted {
            Err(usage!("unterminated quote in the date pattern {}", quote_value(source_text)))
        } else {
            Ok(Self { tokens, source_text: source_text.into(), has_fractions: false })
        }
    }

    #[must_use]
    pub fn with_fractions(self) -> Self {
        Self { has_fractions: true, ..self }
    }

    /// Whether the pattern has a time zone field, in which case it parses to an instant instead of a local time.
    pub fn has_zone(&self) -> bool {
        self.tokens.iter().any(|token| matches!(token, Token::Field(b'z' | b'Z' | b'X', _)))
    }

    /// Appends the local time `time` to `out`. `zone` holds the zone's rules and the instant that corresponds to
    /// `time`; `None` means UTC.
    pub fn format(&self, time: Timestamp, zone: Option<(&ZoneRules, Timestamp)>, out: &mut Buffer) {
        let epoch_days = time.epoch_days();
        let second_of_day = time.second_of_day();
        let [year, month, day] = to_year_month_day(epoch_days).map(i64::from);
        let hour = second_of_day / 3600;
        // In the US, a week starts on Sunday and belongs to the year of its Saturday.
        let get_saturday = || to_civil_date(epoch_days + (12 - get_weekday(epoch_days)) % 7);
        let write_name = |name: &str, repeat_count: usize, out: &mut Buffer| {
            out.push(name.as_bytes()[0].to_ascii_uppercase());
            out.extend(&name.as_bytes()[1..if repeat_count < 4 { 3 } else { name.len() }]);
        };
        for token in &self.tokens {
            let (number, repeat_count) = match *token {
                Token::Literal(ref text) => {
                    out.extend_short(text);
                    continue;
                }
                Token::Field(b'M' | b'L', repeat_count @ 3..) => {
                    write_name(MONTH_NAMES[month as usize - 1], repeat_count, out);
                    continue;
                }
                Token::Field(b'E', repeat_count) => {
                    write_name(WEEKDAYS[get_weekday(epoch_days) as usize], repeat_count, out);
                    continue;
                }
                Token::Field(letter @ (b'z' | b'Z' | b'X'), repeat_count)
                    if let Some((rules, instant)) = zone
                        && (letter == b'z' || instant != time) =>
                {
                    let offset_minutes = (time.seconds - instant.seconds) / 60;
                    let sign = if offset_minutes < 0 { '-' } else { '+' };
                    let (hours, minutes) = (offset_minutes.abs() / 60, offset_minutes.abs() % 60);
                    let text = match (letter, repeat_count) {
                        (b'z', _) => rules.get_abbreviation(instant),
                        (b'X', 1) => format!("{sign}{hours:02}"),
                        (b'X', 3..) => format!("{sign}{hours:02}:{minutes:02}"),
                        _ => format!("{sign}{hours:02}{minutes:02}"),
                    };
                    out.extend(text.as_bytes());
                    continue;
                }
                Token::Field(letter @ (b'G' | b'a' | b'z' | b'Z' | b'X'), repeat_count) => {
                    out.extend(match letter {
                        b'G' => &b"AD"[..],
                        b'a' => {
                            if hour < 12 {
                                b"AM"
                            } else {
                                b"PM"
                            }
                        }
                        b'z' => {
                            if repeat_count < 4 {
                                b"UTC"
                            } else {
                                b"Coordinated Universal Time"
                            }
                        }
                        b'Z' => b"+0000",
                        _ => b"Z",
                    });
                    continue;
                }
                Token::Field(letter, repeat_count) => (
                    match letter {
                        b'y' | b'Y' => {
                            (if letter == b'y' { year } else { get_saturday().year().into() })
                                % if repeat_count == 2 { 100 } else { 10_000 }
                        }
                        b'M' | b'L' => month,
                        b'w' => (i64::from(get_saturday().day_of_year()) + 6) / 7,
                        b'W' => (day + i64::from((12 - get_weekday(epoch_days)) % 7) + 6) / 7,
                        b'D' => to_civil_date(epoch_days).day_of_year().into(),
                        b'd' => day,
                        b'F' => (day + 6) / 7,
                        b'u' => i64::from(get_weekday(epoch_days)) + 1,
                        b'H' => hour,
                        b'k' => (hour + 23) % 24 + 1,
                        b'K' => hour % 12,
                        b'h' => (hour + 11) % 12 + 1,
                        b'm' => second_of_day / 60 % 60,
                        b's' => second_of_day % 60,
                        _ => (time.nanos / 1_000_000).into(),
                    },
                    repeat_count,
                ),
            };
            let to_digit_pair = |number: i64| [b'0' + (number / 10) as u8, b'0' + (number % 10) as u8];
            match (number, repeat_count) {
                (0..100, 2) => out.extend(&to_digit_pair(number)),
                (0..10_000, 4) => out.extend([number / 100, number % 100].map(to_digit_pair).as_flattened()),
                _ => {
                    (number.checked_ilog10().unwrap_or(0) as usize + 1..repeat_count).for_each(|_| out.push(b'0'));
                    Value::Int(number).print(out);
                }
            }
        }
    }

    /// Rejects a pattern with a field that can only be formatted (`G`, `Y`, `w`, `W` or `F`).
    pub fn validate_parsable(&self) -> Result<()> {
        match self.tokens.iter().find_map(|token| {
            if let Token::Field(letter @ (b'G' | b'Y' | b'w' | b'W' | b'F'), _) = token { Some(letter) } else { None }
        }) {
            Some(&letter) => Err(usage!(
                "{} in {} can be formatted but not parsed; use yyyy for the year",
                char::from(letter),
                quote_value(&self.source_text)
            )),
            None => Ok(()),
        }
    }

    /// Parses `text` with this pattern. If `lenient` is true, trailing text is ignored and out-of-range fields roll
    /// over, as in Hive.
    pub fn parse(&self, text: &[u8], lenient: bool) -> Result<Timestamp> {
        self.try_parse(text, lenient).filter(|time| time.has_four_digit_year()).ok_or_else(|| {
            failure!("{} does not match the date pattern {}", quote_value(text), quote_value(&self.source_text))
        })
    }

    pub fn try_parse(&self, mut text: &[u8], lenient: bool) -> Option<Timestamp> {
        let (mut year, mut month, mut day) = (1970, 1, 1);
        let mut max_day = None;
        let (mut seconds, mut nanos) = (0, 0);
        let is_numeric = |token: &Token| match *token {
            Token::Field(b'M' | b'L', repeat_count) => repeat_count < 3,
            Token::Field(letter, _) => b"yDduHkKhmsS".contains(&letter),
            Token::Literal(_) => false,
        };
        for (index, token) in self.tokens.iter().enumerate() {
            let (letter, repeat_count) = match *token {
                Token::Literal(ref literal) => {
                    text = text.strip_prefix(&literal[..])?;
                    continue;
                }
                Token::Field(letter, repeat_count) => (letter, repeat_count),
            };
            text = text.trim_ascii_start();
            if !is_numeric(token) {
                match letter {
                    b'M' | b'L' => month = consume_name(&mut text, &MONTH_NAMES)? + 1,
                    b'E' => drop(consume_name(&mut text, &WEEKDAYS)?),
                    b'a' => seconds += consume_name(&mut text, &["am", "pm"])? * 12 * 3600,
                    _ => seconds -= hpipe_core::value::take_utc_offset(&mut text)?,
                }
                continue;
            }
            // A numeric field has a fixed width only if another numeric field follows it directly.
            let max_digits = if self.tokens.get(index + 1).is_some_and(is_numeric) { repeat_count } else { 9 };
            let digits = text
                .split_off(..text.iter().take(max_digits.min(9)).take_while(|byte| byte.is_ascii_digit()).count())
                .filter(|digits| !digits.is_empty())?;
            let number = digits.iter().fold(0, |number, digit| number * 10 + i64::from(digit - b'0'));
            let validate_range = |max: i64| (lenient || number <= max).then_some(number);
            match letter {
                b'y' if repeat_count <= 2 && digits.len() == 2 => {
                    year = number + if number < PIVOT_YEAR { 2000 } else { 1900 }
                }
                b'y' => year = number,
                b'M' | b'L' => month = number,
                b'd' => day = number,
                b'D' => (day, max_day) = (number, Some(366)),
                b'H' => seconds += validate_range(23)? * 3600,
                b'k' => seconds += validate_range(24)? % 24 * 3600,
                b'K' | b'h' => seconds += validate_range(12)? % 12 * 3600,
                b'm' => seconds += validate_range(59)? * 60,
                b's' => seconds += validate_range(59)?,
                b'S' if self.has_fractions => nanos = number * 10i64.pow(9 - digits.len() as u32),
                b'S' => nanos = validate_range(999)? * 1_000_000,
                _ => {}
            }
        }
        let month_index = u32::try_from(year * 12 + month - 1).ok().filter(|month_index| *month_index < 120_000)?;
        let month_start = to_epoch_days(month_index / 12, month_index % 12 + 1, 1)?;
        let is_valid = text.trim_ascii().is_empty()
            && (1..=12).contains(&month)
            && (1..=max_day.unwrap_or(to_civil_date(month_start).days_in_month().into())).contains(&day);
        (lenient || is_valid).then(|| {
            Timestamp::from_nanos(
                i128::from((i64::from(month_start) + day - 1) * 86_400 + seconds) * 1_000_000_000 + i128::from(nanos),
            )
        })
    }
}

/// A two-digit year below this value is in the 2000s. Java derives the pivot from the current date, which would make
/// results depend on the clock.
const PIVOT_YEAR: i64 = 50;

/// Consumes one of `names`, or its three-letter abbreviation, from `text` and returns its index.
fn consume_name(text: &mut &[u8], names: &[&str]) -> Option<i64> {
    let candidates =
        names.iter().zip(0..).flat_map(|(name, index)| [(*name, index), (&name[..name.len().min(3)], index)]);
    let (name, index) = candidates
        .into_iter()
        .find(|(name, _)| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes())))?;
    *text = &text[name.len()..];
    Some(index)
}
