//! Date and time functions.

use std::sync::OnceLock;

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::value::{SessionZone, Timestamp, Type, Value, Vector, to_civil_date, to_epoch_days, to_year_month_day};

use super::date_pattern::{WEEKDAYS, get_weekday};
use super::definition::Parameter::{Any, Date, Integer, Number, Optional, Text, Time};
use super::definition::{Function, bind_kernel, coerce_arguments, define_custom, define_simple};
use crate::BoundExpr;
use crate::call::{Call, Kernel};
use crate::chunk::EvalResult;
use crate::typing::{TypeKind, TypedExpr};

static START_TIME: OnceLock<Timestamp> = OnceLock::new();

/// Returns the start time of the run, with millisecond precision.
pub fn get_query_start_time() -> Timestamp {
    *START_TIME.get_or_init(Timestamp::now)
}

fn get_local_start_time() -> Timestamp {
    let instant = get_query_start_time();
    SessionZone::get_rules().map_or(instant, |zone| zone.to_local(instant))
}

/// Sets the start time, unless it is already set. A task of a distributed job calls this with the start time of the
/// process that submitted the job.
pub fn set_query_start_time(time: Timestamp) {
    START_TIME.get_or_init(|| time);
}

pub const FUNCTIONS: &[Function] = &[
    define_simple(
        "current_date",
        "the current date, constant within a run",
        ("current_date > date '2020-01-01'", "true"),
        &[],
        Type::Date,
        |call| {
            let today = get_local_start_time().epoch_days();
            call.map_rows(|_| today)
        },
    ),
    define_simple(
        "current_timestamp",
        "the current timestamp, constant within a run",
        ("current_timestamp = current_timestamp()", "true"),
        &[],
        Type::Timestamp,
        |call| {
            let now = get_local_start_time();
            call.map_rows(|_| now)
        },
    ),
    define_simple("year", "the year", ("year('2024-01-31')", "2024"), &[Date], Type::Int, |call| {
        call.map(|days: i32| i64::from(to_year_month_day(days)[0]))
    }),
    define_simple("quarter", "the quarter, from 1", ("quarter('2024-05-17')", "2"), &[Date], Type::Int, |call| {
        call.map(|days: i32| i64::from(to_year_month_day(days)[1].div_ceil(3)))
    }),
    define_simple("month", "the month, from 1", ("month('2024-01-31')", "1"), &[Date], Type::Int, |call| {
        call.map(|days: i32| i64::from(to_year_month_day(days)[1]))
    }),
    define_simple("day dayofmonth", "the day of the month", ("day('2024-01-31')", "31"), &[Date], Type::Int, |call| {
        call.map(|days: i32| i64::from(to_year_month_day(days)[2]))
    }),
    define_simple(
        "dayofweek",
        "the day of the week, from 1 for Sunday",
        ("dayofweek('2024-01-31')", "4"),
        &[Date],
        Type::Int,
        |call| call.map(|days: i32| i64::from(get_weekday(days + 1) + 1)),
    ),
    define_simple("weekofyear", "the ISO week", ("weekofyear('2024-12-30')", "1"), &[Date], Type::Int, |call| {
        call.map(|days: i32| i64::from(to_civil_date(days).iso_week_date().week()))
    }),
    define_custom(
        "hour",
        "the hour of a timestamp, or of a time such as '10:30:00'",
        ("hour('2024-01-31 23:59:00')", "23"),
        &[Any],
        |arguments| bind_time_field(arguments, |second| second / 3600),
    ),
    define_custom("minute", "the minute", ("minute('10:30:05')", "30"), &[Any], |arguments| {
        bind_time_field(arguments, |second| second / 60 % 60)
    }),
    define_custom("second", "the second", ("second('10:30:05')", "5"), &[Any], |arguments| {
        bind_time_field(arguments, |second| second % 60)
    }),
    define_simple(
        "date_add",
        "adds N days to a date",
        ("date_add('2024-01-31', 1)", "2024-02-01"),
        &[Date, Integer],
        Type::Date,
        |call| call.try_map2(|days: i32, day_count: i64| validate_epoch_days(day_count.saturating_add(days.into()))),
    ),
    define_simple(
        "date_sub",
        "subtracts N days from a date",
        ("date_sub('2024-03-01', 1)", "2024-02-29"),
        &[Date, Integer],
        Type::Date,
        |call| {
            call.try_map2(|days: i32, day_count: i64| validate_epoch_days(i64::from(days).saturating_sub(day_count)))
        },
    ),
    define_simple(
        "datediff",
        "the number of days from the second date to the first",
        ("datediff('2024-03-01', '2024-02-01')", "29"),
        &[Date, Date],
        Type::Int,
        |call| call.try_map2(|end: i32, start: i32| Ok(Some(i64::from(end - start)))),
    ),
    define_custom(
        "add_months",
        "adds N months to a date, with an optional pattern for the result; the last day of a month maps to the last day",
        ("add_months('2024-02-29', 1)", "2024-03-31"),
        &[Any, Integer, Optional, Text],
        bind_add_months,
    ),
    define_simple(
        "months_between",
        "the number of months from the second timestamp to the first",
        ("months_between('2024-03-31', '2024-02-29')", "1.0"),
        &[Time, Time],
        Type::Double,
        |call| call.try_map2(|end: Timestamp, start: Timestamp| Ok(Some(compute_months_between(end, start)))),
    ),
    define_simple(
        "last_day",
        "the last day of the month",
        ("last_day('2024-02-10')", "2024-02-29"),
        &[Date],
        Type::Date,
        |call| call.map(get_month_end),
    ),
    define_simple(
        "next_day",
        "the first later date with that day of the week",
        ("next_day('2024-01-31', 'MO')", "2024-02-05"),
        &[Date, Text],
        Type::Date,
        |call| {
            call.try_map2(|days: i32, name: &[u8]| {
                let matches_name = |day_name: &&str| {
                    [&day_name[..2], &day_name[..3], day_name]
                        .iter()
                        .any(|prefix| name.eq_ignore_ascii_case(prefix.as_bytes()))
                };
                let target_weekday = WEEKDAYS
                    .iter()
                    .position(matches_name)
                    .ok_or_else(|| failure!("{} is not a day of the week", quote_value(name)))?;
                validate_epoch_days((days + 1 + (target_weekday as i32 - get_weekday(days + 1)).rem_euclid(7)).into())
            })
        },
    ),
    define_simple(
        "floor_year",
        "the start of the year",
        ("floor_year('2024-05-17 10:30:05')", "2024-01-01 00:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_days(call, |days| get_period_start(days, 12)),
    ),
    define_simple(
        "floor_quarter",
        "the start of the quarter",
        ("floor_quarter('2024-05-17 10:30:05')", "2024-04-01 00:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_days(call, |days| get_period_start(days, 3)),
    ),
    define_simple(
        "floor_month",
        "the start of the month",
        ("floor_month('2024-05-17 10:30:05')", "2024-05-01 00:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_days(call, |days| get_period_start(days, 1)),
    ),
    define_simple(
        "floor_week",
        "the start of the week, which is Monday",
        ("floor_week('2024-05-17 10:30:05')", "2024-05-13 00:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_days(call, |days| days - get_weekday(days)),
    ),
    define_simple(
        "floor_day",
        "the start of the day",
        ("floor_day('2024-05-17 10:30:05')", "2024-05-17 00:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_seconds(call, 86_400),
    ),
    define_simple(
        "floor_hour",
        "the start of the hour",
        ("floor_hour('2024-05-17 10:30:05')", "2024-05-17 10:00:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_seconds(call, 3600),
    ),
    define_simple(
        "floor_minute",
        "the start of the minute",
        ("floor_minute('2024-05-17 10:30:05')", "2024-05-17 10:30:00"),
        &[Time],
        Type::Timestamp,
        |call| floor_seconds(call, 60),
    ),
    define_simple(
        "floor_second",
        "the start of the second",
        ("floor_second('2024-05-17 10:30:05.5')", "2024-05-17 10:30:05"),
        &[Time],
        Type::Timestamp,
        |call| floor_seconds(call, 1),
    ),
];

/// Internal functions that add the months or the seconds of an interval to a date or timestamp.
pub static INTERVAL_FUNCTIONS: [(&str, Function); 2] = [
    (
        "plus months",
        define_custom("", "", ("", ""), &[Any, Integer], |arguments| match arguments[0].kind {
            TypeKind::Known(Type::Date) => bind_kernel(arguments, Type::Date, |call| {
                call.try_map2(|days: i32, months: i64| add_months(days, months).map(Some))
            }),
            _ => bind_kernel(coerce_arguments("an interval", &[Time, Integer], arguments)?, Type::Timestamp, |call| {
                call.try_map2(|time: Timestamp, months: i64| {
                    add_months(time.epoch_days(), months).map(|days| {
                        Some(Timestamp { seconds: i64::from(days) * 86_400 + time.second_of_day(), ..time })
                    })
                })
            }),
        }),
    ),
    (
        "plus seconds",
        define_simple("", "", ("", ""), &[Time, Number], Type::Timestamp, |call| {
            call.try_map2(|time: Timestamp, seconds: Value| {
                let nanos = seconds
                    .as_decimal()
                    .and_then(|seconds| seconds.with_scale(9))
                    .map_or(i128::MAX / 2, |nanos| nanos.unscaled());
                validate_year(Timestamp::from_nanos(time.to_nanos() + nanos)).map(Some)
            })
        }),
    ),
];

pub fn validate_year(time: Timestamp) -> Result<Timestamp> {
    if time.has_four_digit_year() {
        Ok(time)
    } else {
        Err(failure!("the result is outside Hive's year range, 0 to 9999"))
    }
}

fn validate_epoch_days(days: i64) -> Result<Option<i32>> {
    validate_year(Timestamp { seconds: days.saturating_mul(86_400), nanos: 0 }).map(|time| Some(time.epoch_days()))
}

/// Returns the first day of the period that contains the epoch day `days`, where a year is divided into periods of
/// `months_per_period` months.
fn get_period_start(days: i32, months_per_period: u32) -> i32 {
    let [year, month, _] = to_year_month_day(days);
    to_epoch_days(year, (month - 1) / months_per_period * months_per_period + 1, 1).unwrap_or(days)
}

fn get_month_end(days: i32) -> i32 {
    let date = to_civil_date(days);
    days + i32::from(date.days_in_month() - date.day())
}

/// Adds `months` to the epoch day `days`. The day of the month is clamped to the last day of the resulting month.
fn add_months(days: i32, months: i64) -> Result<i32> {
    let [year, month, day] = to_year_month_day(days);
    let month_index =
        u32::try_from(months.saturating_add((year * 12 + month - 1).into())).ok().filter(|&index| index < 120_000);
    let month_start =
        month_index.and_then(|index| to_epoch_days(index / 12, index % 12 + 1, 1)).map_or(i64::MAX, i64::from);
    validate_epoch_days(month_start).map(|month_start| {
        month_start.map_or(days, |month_start| get_month_end(month_start).min(month_start + day as i32 - 1))
    })
}

fn bind_add_months(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let shift_date = |days: i32, months: i64| {
        add_months(days, months)
            .map(|shifted| if days == get_month_end(days) { get_month_end(shifted) } else { shifted })
    };
    let Some(pattern) = arguments.split_off(2).pop() else {
        return bind_kernel(coerce_arguments("the function", &[Date, Integer], arguments)?, Type::Date, move |call| {
            call.try_map2(|days: i32, months: i64| shift_date(days, months).map(Some))
        });
    };
    let time =
        bind_kernel(coerce_arguments("the function", &[Time, Integer], arguments)?, Type::Timestamp, move |call| {
            call.try_map2(|time: Timestamp, months: i64| {
                let days = shift_date(time.epoch_days(), months)?;
                Ok(Some(Timestamp { seconds: i64::from(days) * 86_400 + time.second_of_day(), ..time }))
            })
        })?;
    Function::from_name("date_format")?.bind("add_months", vec![time, pattern])
}

/// Returns the number of months from `start` to `end`, rounded to eight decimal digits. The fractional part assumes a
/// 31-day month.
fn compute_months_between(end: Timestamp, start: Timestamp) -> f64 {
    struct CalendarPosition {
        month_index: i64,
        day: i64,
        is_last_day: bool,
        second_of_month: i64,
    }
    let decompose = |time: Timestamp| {
        let [year, month, day] = to_year_month_day(time.epoch_days()).map(i64::from);
        CalendarPosition {
            month_index: year * 12 + month,
            day,
            is_last_day: time.epoch_days() == get_month_end(time.epoch_days()),
            second_of_month: day * 86_400 + time.second_of_day(),
        }
    };
    let (end, start) = (decompose(end), decompose(start));
    let is_integer = end.day == start.day || (end.is_last_day && start.is_last_day);
    let fraction =
        if is_integer { 0.0 } else { (end.second_of_month - start.second_of_month) as f64 / (31.0 * 86_400.0) };
    (((end.month_index - start.month_index) as f64 + fraction) * 1e8).round() / 1e8
}

fn floor_days<'a>(call: &Call<'a, '_>, floor: fn(i32) -> i32) -> EvalResult<Vector<'a>> {
    call.try_map(|time: Timestamp| validate_year(Timestamp::at_midnight(floor(time.epoch_days()))).map(Some))
}

#[inline(always)]
fn floor_seconds<'a>(call: &Call<'a, '_>, unit_seconds: i64) -> EvalResult<Vector<'a>> {
    call.map(|time: Timestamp| Timestamp { seconds: time.seconds - time.seconds.rem_euclid(unit_seconds), nanos: 0 })
}

fn bind_time_field(
    arguments: Vec<TypedExpr>,
    extract_field: impl Fn(i64) -> i64 + Send + Sync + 'static,
) -> Result<TypedExpr> {
    if !arguments[0].kind.is_text() {
        return bind_kernel(coerce_arguments("the function", &[Time], arguments)?, Type::Int, move |call| {
            call.map(|time: Timestamp| extract_field(time.second_of_day()))
        });
    }
    // This call is never constant-folded: a date without a time is midnight by default, but NULL under `--lenient`.
    let kernel: Kernel = Box::new(move |call| {
        let lenient = call.chunk.fields.format().lenient;
        call.try_map(|text: &[u8]| {
            let parsed = hpipe_core::value::parse_timestamp_field(text, lenient)
                .or_else(|| hpipe_core::value::parse_timestamp(&[b"1970-01-01 ", text].concat(), false));
            let time = match parsed {
                None if lenient => None,
                None => crate::cast::cast(Value::Text(text.into()), Type::Timestamp, false)?.as_timestamp(),
                time => time,
            };
            Ok(time.map(|time| extract_field(time.second_of_day())))
        })
    });
    let node = BoundExpr::Call(kernel, arguments.into_iter().map(|argument| argument.expr).collect());
    Ok(TypedExpr { expr: node, kind: TypeKind::Known(Type::Int) })
}

pub fn bind_trunc(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    bind_kernel(coerce_arguments("the function", &[Date, Text], arguments)?, Type::Date, |call| {
        call.try_map2(|days: i32, unit: &[u8]| match &unit.to_ascii_uppercase()[..] {
            b"MONTH" | b"MON" | b"MM" => Ok(Some(get_period_start(days, 1))),
            b"QUARTER" | b"Q" => Ok(Some(get_period_start(days, 3))),
            b"YEAR" | b"YYYY" | b"YY" => Ok(Some(get_period_start(days, 12))),
            _ => Err(failure!("the unit of trunc must be 'MM', 'Q' or 'YY', not {}", quote_value(unit))),
        })
    })
}
