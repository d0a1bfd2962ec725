//! The CAST operator. A value that the target type cannot represent is an error, whereas Hive returns NULL.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::json::Json;
use hpipe_core::value::nested::{MapKeyStyle, write_canonical};
use hpipe_core::value::{self, Timestamp, Type, Value};

pub fn can_cast(from: Type, to: Type) -> bool {
    match (from, to) {
        _ if from.is_interval() || to.is_interval() => from == to || to.is_text(),
        _ if from.is_text() || to.is_text() => true,
        _ if from.is_nested() || to.is_nested() => std::mem::discriminant(&from) == std::mem::discriminant(&to),
        (Type::Date, _) | (_, Type::Date) => from.is_temporal() == to.is_temporal(),
        _ => true,
    }
}

/// Returns Hive's result for a value that `cast` rejects, if that result is not NULL: integers wrap around,
/// floating-point numbers saturate, and most text is true.
pub fn cast_lenient(value: &Value, ty: Type) -> Option<Value<'static>> {
    let integer = match *value {
        Value::Int(integer) => integer,
        Value::Timestamp(time) => time.seconds,
        Value::Float(_) | Value::Double(_) if ty == Type::BigInt => value.as_double()? as i64,
        Value::Float(_) | Value::Double(_) => (value.as_double()? as i32).into(),
        Value::Text(ref text) if ty == Type::Boolean => {
            let is_false = ["off", "no", "0"].iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
            return Some(Value::Boolean(!is_false));
        }
        Value::Text(ref text) if !ty.is_int() => return Some(value::parse_lenient(ty, text)),
        _ => return None,
    };
    ty.is_int().then(|| Value::Int(ty.wrap_int(integer)))
}

/// Casts `value` to `ty`. If `lenient`, text is parsed only in Hive's formats, not in the alternate ones.
pub fn cast(value: Value<'_>, ty: Type, lenient: bool) -> Result<Value<'_>> {
    if let (true, Value::Text(text)) = (ty.is_nested(), &value) {
        let mut canonical = Buffer::default();
        write_canonical(Json::parse(text)?, ty, MapKeyStyle::Unquoted, &mut canonical)?;
        return Ok(Value::Text(canonical.to_vec().into()));
    }
    if let Type::Varchar(_) | Type::Char(_) = ty {
        return Ok(value.into_text().map_or(Value::Null, |text| Value::Text(limit_length(&text, ty).to_vec().into())));
    }
    if ty.to_physical() == Type::String || value.is_null() {
        return Ok(value.into_text().map_or(Value::Null, Value::Text));
    }
    convert_scalar(&value, ty, lenient).ok_or_else(|| {
        let text = value.into_text().unwrap_or_default();
        let error = failure!("{} is not {}", quote_value(&text), ty.format_with_article());
        match value::suggest_parse_hint(ty, &text) {
            Some(hint) => error.hint(hint),
            None => error,
        }
    })
}

/// Truncates `text` to the length of a `char` or `varchar` type `ty`. A `char` also loses its trailing spaces.
#[inline(always)]
pub fn limit_length(mut text: &[u8], ty: Type) -> &[u8] {
    if let Type::Varchar(len) | Type::Char(len) = ty
        && text.len() > len.into()
    {
        text = &text[..iter_character_offsets(text).nth(len.into()).unwrap_or(text.len())];
    }
    while let (Type::Char(_), [prefix @ .., b' ']) = (ty, text) {
        text = prefix;
    }
    text
}

/// Iterates over the byte offset of each character. As in Hive, every byte that is not a UTF-8 continuation byte starts
/// a character.
pub fn iter_character_offsets(text: &[u8]) -> impl Iterator<Item = usize> {
    text.iter().enumerate().filter(|(_, byte)| *byte & 0xC0 != 0x80).map(|(offset, _)| offset)
}

/// Returns the decimal of `scale` that has the value of the text of `number`, if it has at most 15 digits. No two such
/// decimals parse to the same double, so one that converts back to `number` is that value.
fn find_exact_decimal(number: f64, scale: u8) -> Option<value::Decimal> {
    let factor = 10u64.checked_pow(scale.into())? as f64;
    let unscaled = (number * factor).round();
    value::Decimal::new((unscaled as i64).into(), scale)
        .filter(|_| unscaled.abs() < 1e15 && unscaled / factor == number)
}

fn convert_scalar(value: &Value, ty: Type, lenient: bool) -> Option<Value<'static>> {
    let convert_scalar = |value: &Value, ty| convert_scalar(value, ty, lenient);
    let parse = |ty, text: &[u8]| match value::parse(ty, text) {
        Some(value) => Some(value.to_static()),
        None if lenient => None,
        None => value::parse_alternate_format(ty, text),
    };
    let to_int = |number: i128| i64::try_from(number).ok().filter(|&number| ty.can_represent(number)).map(Value::Int);
    let from_epoch_nanos =
        |nanos| Some(Timestamp::from_nanos(nanos)).filter(|time| time.has_four_digit_year()).map(Value::Timestamp);
    match (value, ty) {
        (Value::Null, _) => Some(Value::Null),
        (Value::Text(text), _) if ty.is_int() => convert_scalar(&value::parse_number(text)?, ty),
        (Value::Text(text), _) if ty.is_temporal() => {
            convert_scalar(&parse(Type::Date, text).or_else(|| parse(Type::Timestamp, text))?, ty)
        }
        (Value::Text(text), _) => parse(ty, text),
        (_, Type::Date) => Some(Value::Date(value.as_timestamp()?.epoch_days())),
        (Value::Date(_) | Value::Timestamp(_), Type::Timestamp) => value.as_timestamp().map(Value::Timestamp),
        // As in Hive, an integer is milliseconds since the epoch, and any other number is seconds.
        (Value::Int(millis), Type::Timestamp) => from_epoch_nanos(i128::from(*millis) * 1_000_000),
        (Value::Boolean(boolean), Type::Timestamp) => from_epoch_nanos(i128::from(*boolean) * 1_000_000),
        (_, Type::Timestamp) => {
            from_epoch_nanos(convert_scalar(value, Type::Decimal(Some((38, 9))))?.as_decimal()?.unscaled())
        }
        (Value::Timestamp(time), Type::Boolean) => Some(Value::Boolean(time.to_nanos() != 0)),
        (Value::Boolean(boolean), _) => convert_scalar(&Value::Int((*boolean).into()), ty),
        (Value::Timestamp(time), _) if ty.is_int() => to_int(time.seconds.into()),
        (Value::Timestamp(time), _) => {
            let seconds = value::Decimal::new(time.to_nanos(), 9)?;
            convert_scalar(&Value::Decimal(seconds.strip_trailing_zeros()), ty)
        }
        (_, Type::Boolean) => Some(Value::Boolean(value.as_double()? != 0.0)),
        (_, Type::Float) => Some(Value::Float(value.as_double()? as f32)),
        (_, Type::Double) => value.as_double().map(Value::Double),
        (_, Type::Decimal(Some((precision, scale)))) if let Some(number) = value.as_decimal() => {
            number.with_scale(scale).filter(|number| number.fits_precision(precision)).map(Value::Decimal)
        }
        (&Value::Double(number), Type::Decimal(Some((precision, scale))))
            if let Some(decimal) = find_exact_decimal(number, scale) =>
        {
            decimal.fits_precision(precision).then_some(Value::Decimal(decimal))
        }
        (_, Type::Decimal(_)) => parse(ty, &value.as_borrowed().into_text()?),
        (Value::Int(_) | Value::Decimal(_), _) => to_int(value.as_decimal()?.integer_part()),
        _ => to_int(value.as_double().filter(|number| number.is_finite())? as i128),
    }
}
