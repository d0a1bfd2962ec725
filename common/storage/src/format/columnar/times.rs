//! Converts stored dates and timestamps from their writer's calendar and time zone, and validates their range.

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::{BadValue, with_best_instruction_set};
use hpipe_core::value::{Timestamp, Vector, VectorData, ZoneRules, to_epoch_days};

/// A Parquet INT96 is 8 bytes of nanoseconds since midnight, followed by 4 bytes of Julian day number.
pub const INT96_LEN: i32 = 12;
pub const JULIAN_DAY_OF_1970: i32 = 2_440_588;
/// 1582-10-15 in epoch days. The Julian-Gregorian hybrid calendar and the proleptic Gregorian one agree from this date.
pub const GREGORIAN_START_DAYS: i32 = -141_427;
/// 1900-01-01 in epoch seconds. Earlier timestamps also depend on historical time zone offsets.
const YEAR_1900_SECONDS: i64 = -2_208_988_800;

/// The calendar that the writer of a file used for dates before 1582-10-15.
#[derive(Clone, Copy, PartialEq)]
pub enum Calendar {
    Gregorian,
    Julian,
    /// Julian, but only inferred from the writer's metadata, so dates before 1582-10-15 are rejected instead of
    /// converted.
    ProbablyJulian,
}

#[inline(always)]
pub fn decode_int96(bytes: [u8; INT96_LEN as usize]) -> Timestamp {
    let [nanos @ .., day_0, day_1, day_2, day_3] = bytes;
    let days = i64::from(i32::from_le_bytes([day_0, day_1, day_2, day_3])) - i64::from(JULIAN_DAY_OF_1970);
    let time = Timestamp::from_ticks::<1_000_000_000>(i64::from_le_bytes(nanos));
    Timestamp { seconds: days * 86_400 + time.seconds, ..time }
}

/// Computes the year, month and day of the epoch day `days` in the Julian calendar, and returns the epoch day that has
/// the same year, month and day in the Gregorian calendar.
fn convert_julian_date(days: i32) -> Option<i32> {
    let days_since_march = i64::from(days) + i64::from(JULIAN_DAY_OF_1970) + 32_082;
    let years = (4 * days_since_march + 3) / 1461;
    let day_of_year = days_since_march - 1461 * years / 4;
    let months = (5 * day_of_year + 2) / 153;
    let year = u32::try_from(years - 4800 + months / 10).ok()?;
    to_epoch_days(year, (months + 3 - 12 * (months / 10)) as u32, (day_of_year - (153 * months + 2) / 5 + 1) as u32)
}

/// Returns `[min, max]` of `values` together with 0.
#[inline(always)]
fn find_min_max<T: Ord + Copy + Default>(values: impl Iterator<Item = T>) -> [T; 2] {
    with_best_instruction_set(
        #[inline(always)]
        || values.fold([T::default(); 2], |[min, max], value| [min.min(value), max.max(value)]),
    )
}

fn convert_non_null<T: Copy>(
    values: &mut [T],
    nulls: &[bool],
    convert: impl Fn(T) -> Result<T>,
) -> Result<(), BadValue> {
    for (index, value) in values.iter_mut().enumerate().filter(|(index, _)| nulls.get(*index) != Some(&true)) {
        *value = convert(*value).map_err(|error| BadValue(index, error))?;
    }
    Ok(())
}

impl Calendar {
    /// Converts `values`, if they are dates or timestamps. `zone` is the one from which the writer converted timestamps
    /// to UTC. Each value is checked only if the least or the greatest is invalid or changes.
    pub fn convert_times<'a>(self, mut values: Vector<'a>, zone: Option<&ZoneRules>) -> Result<Vector<'a>, BadValue> {
        match &mut values.data {
            VectorData::Date(days) => {
                if find_min_max(days.iter().copied()).into_iter().any(|day| self.rebase_date(day).ok() != Some(day)) {
                    convert_non_null(days, &values.nulls, |day| self.rebase_date(day))?;
                }
            }
            VectorData::Timestamp(times) => {
                if let Some(zone) = zone {
                    times.iter_mut().for_each(|time| *time = zone.to_local(*time));
                }
                let validate = |time: Timestamp| self.validate_time(time, time.seconds < YEAR_1900_SECONDS);
                let bounds = find_min_max(times.iter().map(|time| time.seconds));
                if bounds.into_iter().any(|seconds| validate(Timestamp { seconds, nanos: 0 }).is_err()) {
                    convert_non_null(times, &values.nulls, |time| validate(time).map(|()| time))?;
                }
            }
            _ => {}
        }
        Ok(values)
    }

    /// Converts `days` to the Gregorian calendar.
    fn rebase_date(self, days: i32) -> Result<i32> {
        if days < GREGORIAN_START_DAYS && self == Self::Julian {
            return convert_julian_date(days)
                .ok_or_else(|| failure!("this date of the Julian calendar is not a valid date"));
        }
        self.validate_time(Timestamp::at_midnight(days), days < GREGORIAN_START_DAYS).map(|()| days)
    }

    /// Rejects years outside 0 to 9999, and a `time` that differs between the calendars unless the file is Gregorian.
    fn validate_time(self, time: Timestamp, differs_by_calendar: bool) -> Result<()> {
        if !time.has_four_digit_year() {
            Err(failure!("the value is outside Hive's years, 0 to 9999"))
        } else if differs_by_calendar && self != Self::Gregorian {
            Err(failure!(
                "this date is in the legacy calendar of Spark and Hive, \
                 which is not proleptic Gregorian before 1582-10-15 (1900 for timestamps); \
                 write the file again as Parquet, with Spark's rebase modes set to CORRECTED"
            ))
        } else {
            Ok(())
        }
    }
}
