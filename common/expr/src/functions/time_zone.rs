//! Functions that parse and format timestamps, convert Unix time and convert between time zones.

use hpipe_core::error::Result;
use hpipe_core::value::{SessionZone, Timestamp, Type, Value, ZoneRules};

use super::date_pattern::DatePattern;
use super::dates::{get_query_start_time, validate_year};
use super::definition::Parameter::{Any, Integer, Optional, Text, Time};
use super::definition::{Function, bind_kernel, coerce_arguments, define_custom, define_simple};
use super::prepared::Prepared;
use crate::typing::TypedExpr;

const DEFAULT_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "to_date",
        "the date of a timestamp, or of a string parsed with a pattern",
        ("to_date('31/01/2024', 'dd/MM/yyyy')", "2024-01-31"),
        &[Any, Optional, Text],
        |arguments| bind_to_timestamp(arguments)?.cast_to(Type::Date),
    ),
    define_custom(
        "to_timestamp",
        "converts a value to a timestamp, or parses a string with a pattern",
        ("to_timestamp('31.1.24 9:05', 'd.M.yy H:mm')", "2024-01-31 09:05:00"),
        &[Any, Optional, Text],
        bind_to_timestamp,
    ),
    define_custom(
        "unix_timestamp to_unix_timestamp",
        "the Unix time in seconds of a timestamp, of a string parsed with a pattern, or of the current time",
        ("unix_timestamp('1970-01-02 00:00:00')", "86400"),
        &[Optional, Any, Text],
        bind_unix_timestamp,
    ),
    define_simple(
        "to_epoch_milli",
        "the milliseconds from 1970 to a timestamp, which is taken as UTC",
        ("to_epoch_milli(timestamp '1970-01-01 00:00:01.5')", "1500"),
        &[Time],
        Type::BigInt,
        |call| call.map(|time: Timestamp| time.to_nanos().div_euclid(1_000_000) as i64),
    ),
    define_custom(
        "from_unixtime",
        "formats Unix time in seconds, with an optional pattern",
        ("from_unixtime(86400, 'yyyyMMdd')", "19700102"),
        &[Integer, Optional, Text],
        bind_from_unixtime,
    ),
    define_custom(
        "date_format",
        "formats a timestamp with a pattern of Java's SimpleDateFormat",
        ("date_format('2024-01-31', 'EEE d MMM')", "Wed 31 Jan"),
        &[Time, Text],
        bind_date_format,
    ),
    define_custom(
        "from_utc_timestamp",
        "converts a timestamp from UTC to a time zone",
        ("from_utc_timestamp('2024-07-01 12:00:00', 'Europe/Paris')", "2024-07-01 14:00:00"),
        &[Any, Text],
        |arguments| bind_zone_conversion(arguments, ZoneRules::to_local),
    ),
    define_custom(
        "to_utc_timestamp",
        "converts a timestamp from a time zone to UTC",
        ("to_utc_timestamp('2024-01-01 00:00:00', 'PST')", "2024-01-01 08:00:00"),
        &[Any, Text],
        |arguments| bind_zone_conversion(arguments, ZoneRules::to_utc),
    ),
];

fn bind_unix_timestamp(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    if arguments.is_empty() {
        return TypedExpr::constant(Value::Int(get_query_start_time().seconds)).cast_to(Type::BigInt);
    }
    match SessionZone::get_rules() {
        None => bind_to_timestamp(arguments)?.cast_to(Type::BigInt),
        zone if uses_pattern(&arguments) => bind_parse_timestamp(arguments, zone)?.cast_to(Type::BigInt),
        Some(zone) => bind_kernel(vec![bind_to_timestamp(arguments)?], Type::BigInt, move |call| {
            call.map(|time: Timestamp| zone.to_utc(time).seconds)
        }),
    }
}

fn bind_from_unixtime(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let zone = SessionZone::get_rules();
    let pattern = Prepared::new(&arguments, 1, DEFAULT_PATTERN, DatePattern::new)?;
    bind_kernel(arguments, Type::String, move |call| {
        let seconds = call.argument::<i64>(0);
        let mut pattern = pattern.for_call(call);
        call.build_text(|index, out| {
            let instant = validate_year(Timestamp { seconds: seconds[index], nanos: 0 })?;
            match &zone {
                Some(zone) => {
                    pattern.get(index)?.format(validate_year(zone.to_local(instant))?, Some((zone, instant)), out)
                }
                None => pattern.get(index)?.format(instant, None, out),
            }
            Ok(true)
        })
    })
}

fn bind_date_format(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let zone = SessionZone::get_rules();
    let pattern = Prepared::new(&arguments, 1, "", DatePattern::new)?;
    bind_kernel(arguments, Type::String, move |call| {
        let times = call.argument::<Timestamp>(0);
        let mut pattern = pattern.for_call(call);
        call.build_text(|index, out| {
            pattern.get(index)?.format(times[index], zone.as_ref().map(|zone| (zone, zone.to_utc(times[index]))), out);
            Ok(true)
        })
    })
}

/// Whether `arguments` are a string and the pattern that parses it. A date or a timestamp needs no pattern.
fn uses_pattern(arguments: &[TypedExpr]) -> bool {
    arguments.len() > 1 && !arguments[0].kind.known_type().is_some_and(Type::is_temporal)
}

fn bind_to_timestamp(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    if !uses_pattern(&arguments) {
        arguments.truncate(1);
        if arguments[0].kind.is_text() {
            return arguments.remove(0).cast_to(Type::Timestamp);
        }
        return Ok(coerce_arguments("the function", &[Time], arguments)?.remove(0));
    }
    bind_parse_timestamp(arguments, None)
}

/// Binds the parsing of a string with a date pattern. If `zone` is set and the pattern has no zone field, the parsed
/// time is converted from `zone` to UTC.
fn bind_parse_timestamp(arguments: Vec<TypedExpr>, zone: Option<ZoneRules>) -> Result<TypedExpr> {
    let arguments = coerce_arguments("the function", &[Text, Text], arguments)?;
    let pattern = Prepared::new(&arguments, 1, "", |text| {
        let pattern = DatePattern::new(text)?;
        pattern.validate_parsable()?;
        Ok(pattern)
    })?;
    bind_kernel(arguments, Type::Timestamp, move |call| {
        let texts = call.text_argument(0);
        let mut pattern = pattern.for_call(call);
        let lenient = call.chunk.fields.format().lenient;
        call.try_map_rows(|row| {
            if texts[row].trim_ascii().is_empty() {
                Ok(None)
            } else {
                let pattern = pattern.get(row)?;
                let time = pattern.parse(texts[row], lenient)?;
                Ok(Some(match &zone {
                    Some(zone) if !pattern.has_zone() => zone.to_utc(time),
                    _ => time,
                }))
            }
        })
    })
}

fn bind_zone_conversion(
    mut arguments: Vec<TypedExpr>,
    convert: fn(&ZoneRules, Timestamp) -> Timestamp,
) -> Result<TypedExpr> {
    let zone = Prepared::new(&arguments, 1, "", ZoneRules::parse)?;
    let time = arguments.remove(0);
    arguments.insert(0, time.cast_to(Type::Timestamp)?);
    bind_kernel(arguments, Type::Timestamp, move |call| {
        let times = call.argument::<Timestamp>(0);
        let mut zone = zone.for_call(call);
        call.try_map_rows(|index| validate_year(convert(zone.get(index)?, times[index])).map(Some))
    })
}
