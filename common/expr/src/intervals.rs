//! Intervals, and arithmetic on dates and timestamps. An interval is represented by the text that Hive prints, and is
//! converted to a number of months or seconds for each computation.

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::value::{Decimal, Type, Value, Vector, parse_number};
use hpipe_core::{failure, usage};

use crate::call::Call;
use crate::chunk::EvalResult;
use crate::functions::{Function, bind_kernel};
use crate::typing::{TypeKind, TypedExpr};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

fn format_months(months: i128) -> String {
    format!("{}{}-{}", if months < 0 { "-" } else { "" }, months.abs() / 12, months.abs() % 12)
}

fn format_nanos(nanos: i128) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let (days, seconds) = (nanos.abs() / NANOS_PER_DAY, nanos.abs() % NANOS_PER_DAY / NANOS_PER_SECOND);
    let fraction = nanos.abs() % NANOS_PER_SECOND;
    format!("{sign}{days} {:02}:{:02}:{:02}.{fraction:09}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn to_nanos(seconds: &Value) -> Option<i128> {
    Some(seconds.as_decimal()?.with_scale(9)?.unscaled())
}

/// Parses a year-month interval such as `1-2` to months, or a day-time interval such as `1 02:03:04.5` to seconds.
pub fn parse_interval(text: &[u8], ty: Type) -> Result<Value<'static>> {
    let parse = || {
        let text = text.trim_ascii().to_str().ok()?;
        let (sign, text) = text.strip_prefix('-').map_or((1, text.trim_prefix('+')), |rest| (-1, rest));
        let parse_field =
            |digits: &str, limit: u32| digits.parse().ok().filter(|&number: &u32| number < limit).map(i64::from);
        if ty == Type::YearMonthInterval {
            let (years, months) = text.split_once('-')?;
            return Some(Value::Int(sign * (parse_field(years, u32::MAX)? * 12 + parse_field(months, 12)?)));
        }
        let (days, time) = text.split_once(' ')?;
        let [hours, minutes, seconds] = time.split(':').collect::<Vec<_>>()[..] else { return None };
        let total_minutes =
            (parse_field(days, u32::MAX)? * 24 + parse_field(hours, 24)?) * 60 + parse_field(minutes, 60)?;
        let nanos =
            to_nanos(&parse_number(seconds.as_bytes())?).filter(|nanos| (0..60 * NANOS_PER_SECOND).contains(nanos))?;
        Decimal::new(i128::from(sign) * (i128::from(total_minutes) * 60 * NANOS_PER_SECOND + nanos), 9)
            .map(Value::Decimal)
    };
    parse().ok_or_else(|| failure!("{} is not {}", quote_value(text), ty.format_with_article()))
}

/// Returns the type of an interval's amount: its number of months, or of seconds.
fn get_amount_type(interval_type: Type) -> Type {
    if interval_type == Type::YearMonthInterval { Type::BigInt } else { Type::UNBOUNDED_DECIMAL }
}

fn map_values<'a>(
    call: &Call<'a, '_>,
    ty: Type,
    map: impl Fn(Value<'a>) -> Result<Value<'a>>,
) -> EvalResult<Vector<'a>> {
    call.compute_vector(ty, |index| match call.arguments[0].get(index) {
        Value::Null => Ok(Value::Null),
        value => map(value),
    })
}

/// Binds the conversion of `amount`, in months or seconds, to an interval of type `ty`.
pub fn bind_interval(amount: TypedExpr, ty: Type) -> Result<TypedExpr> {
    bind_kernel(vec![amount], ty, move |call| {
        map_values(call, Type::String, |amount| {
            let text = match amount {
                Value::Int(months) if ty == Type::YearMonthInterval => format_months(months.into()),
                seconds => format_nanos(to_nanos(&seconds).ok_or_else(|| failure!("the interval is too long"))?),
            };
            Ok(Value::Text(text.into_bytes().into()))
        })
    })
}

/// Binds the conversion of `interval` to months or seconds. `interval` has the type `ty`, or is text in that type's
/// format.
pub fn bind_amount(interval: TypedExpr, ty: Type) -> Result<TypedExpr> {
    if !interval.kind.is_text() && ![TypeKind::Null, TypeKind::Known(ty)].contains(&interval.kind) {
        return Err(usage!(
            "{} cannot be combined with {}",
            ty.format_with_article(),
            interval.kind.ty().format_with_article()
        ));
    }
    bind_kernel(vec![interval], get_amount_type(ty), move |call| {
        map_values(call, get_amount_type(ty), |value| parse_interval(&value.into_text().unwrap_or_default(), ty))
    })
}

pub fn find_interval_type(operands: &[TypedExpr]) -> Option<Type> {
    operands.iter().filter_map(|operand| operand.kind.known_type()).find(|ty| ty.is_interval())
}

/// Returns the `(unit, modulus)` with which `function` (`year`, `month`, `day`, `hour`, `minute` or `second`) extracts
/// its field from an interval of type `ty`. Returns `None` for any other function.
pub fn find_field_divisors(function: &str, ty: Type) -> Option<(i64, i64)> {
    Some(match (ty, function) {
        (Type::YearMonthInterval, "year") => (12, i64::MAX),
        (Type::YearMonthInterval, "month") => (1, 12),
        (Type::DayTimeInterval, "day") => (86_400, i64::MAX),
        (Type::DayTimeInterval, "hour") => (3600, 24),
        (Type::DayTimeInterval, "minute") => (60, 60),
        (Type::DayTimeInterval, "second") => (1, 60),
        _ => return None,
    })
}

pub fn bind_interval_field(interval: TypedExpr, (unit, modulus): (i64, i64)) -> Result<TypedExpr> {
    let ty = interval.kind.ty();
    let amount = bind_amount(interval, ty)?.cast_to(Type::BigInt)?;
    bind_kernel(vec![amount], Type::Int, move |call| call.map(|amount: i64| amount / unit % modulus))
}

/// Whether any operand is a date, a timestamp or an interval, in which case `+` and `-` are not numeric operators.
pub fn has_temporal_operand(operands: &[TypedExpr]) -> bool {
    operands.iter().filter_map(|operand| operand.kind.known_type()).any(|ty| ty.is_temporal() || ty.is_interval())
}

/// Binds `left + right` or `left - right`. `bind_operator` binds an operator on numbers.
pub fn bind_temporal_sum(
    operator: &str,
    [left, right]: [TypedExpr; 2],
    bind_operator: &dyn Fn(&str, Vec<TypedExpr>) -> Result<TypedExpr>,
) -> Result<TypedExpr> {
    let bind_function = |name: &str, arguments| Function::from_name(name)?.bind(name, arguments);
    let with_sign = |amount| bind_operator(if operator == "-" { "negative" } else { "positive" }, vec![amount]);
    let (left_type, right_type) = (left.kind.ty(), right.kind.ty());
    let may_be_time = |ty: Type| ty.is_temporal() || ty.is_text();
    if left_type.is_interval() && left_type == right_type {
        let amounts = vec![bind_amount(left, left_type)?, bind_amount(right, right_type)?];
        bind_interval(bind_operator(operator, amounts)?, left_type)
    } else if may_be_time(left_type) && right_type.is_interval() {
        let name = if right_type == Type::YearMonthInterval { "plus months" } else { "plus seconds" };
        bind_function(name, vec![left, with_sign(bind_amount(right, right_type)?)?])
    } else if left_type == Type::Date && right_type.is_int() {
        bind_function("date_add", vec![left, with_sign(right)?])
    } else if operator == "+" && may_be_time(right_type) && (left_type.is_interval() || left_type.is_int()) {
        bind_temporal_sum(operator, [right, left], bind_operator)
    } else if operator == "-" && may_be_time(left_type) && may_be_time(right_type) {
        let to_seconds = |time: TypedExpr| time.cast_to(Type::Timestamp)?.cast_to(Type::Decimal(Some((30, 9))));
        bind_interval(bind_operator("-", vec![to_seconds(left)?, to_seconds(right)?])?, Type::DayTimeInterval)
    } else {
        let error = usage!(
            "{operator} cannot combine {} and {}",
            left_type.format_with_article(),
            right_type.format_with_article()
        );
        Err(error.hint("write an interval such as 7 days"))
    }
}
