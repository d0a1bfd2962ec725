//! Hive's `timestamp.formats`: the patterns that a text table's timestamps may have besides the standard one.

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::{self, Timestamp, Type};
use hpipe_expr::DatePattern;

/// The pattern that stands for milliseconds since 1970.
const EPOCH_MILLISECONDS: &str = "millis";

pub struct TimestampFormats {
    /// `None` is `EPOCH_MILLISECONDS`.
    patterns: Vec<Option<DatePattern>>,
}

impl TimestampFormats {
    /// `list` has patterns between commas. A comma in a pattern follows a backslash.
    pub fn parse(list: &str) -> Result<Self> {
        let parse_pattern = |text: &str| {
            if text.eq_ignore_ascii_case(EPOCH_MILLISECONDS) {
                return Ok(None);
            }
            let pattern = DatePattern::new(text.replace('\0', ",").as_bytes())?.with_fractions();
            if pattern.has_zone() {
                return Err(usage!("a time zone in timestamp.formats is not supported"));
            }
            pattern.validate_parsable().map(|()| Some(pattern))
        };
        Ok(Self { patterns: list.replace(r"\,", "\0").split(',').map(parse_pattern).collect::<Result<_>>()? })
    }

    pub fn parse_value(&self, text: &[u8]) -> Option<Timestamp> {
        let parse_with = |pattern: &Option<DatePattern>| match pattern {
            Some(pattern) => pattern.try_parse(text, false),
            None => {
                let milliseconds = value::parse(Type::Decimal(Some((24, 6))), text)?.as_decimal()?;
                Some(Timestamp::from_nanos(milliseconds.with_scale(6)?.unscaled()))
            }
        };
        self.patterns.iter().find_map(parse_with).filter(|time| time.has_four_digit_year())
    }
}
