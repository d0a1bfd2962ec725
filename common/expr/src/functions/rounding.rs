//! Rounding and other numeric functions whose return type depends on the argument type.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::value::{Decimal, Decimal64, MAX_PRECISION, Type, Value, Vector, VectorData};

use super::definition::Parameter::{Any, Integer, Number, Optional};
use super::definition::{Function, bind_kernel, define_custom};
use crate::arithmetic::divide_rounding;
use crate::call::Call;
use crate::cast::cast;
use crate::chunk::EvalResult;
use crate::typing::{TypeKind, TypedExpr};

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "round",
        "rounds to N decimal digits, by default 0; ties round away from zero",
        ("round(2.345, 2)", "2.35"),
        &[Number, Optional, Integer],
        |arguments| bind_round(arguments, false),
    ),
    define_custom(
        "bround",
        "rounds to N decimal digits, by default 0; ties round to even",
        ("bround(2.345, 2)", "2.34"),
        &[Number, Optional, Integer],
        |arguments| bind_round(arguments, true),
    ),
    define_custom(
        "floor",
        "the largest integer that is not greater than the argument",
        ("floor(-2.5)", "-3"),
        &[Number],
        |arguments| bind_floor_or_ceil(arguments, -1),
    ),
    define_custom(
        "ceil ceiling",
        "the smallest integer that is not less than the argument",
        ("ceil(2.1)", "3"),
        &[Number],
        |arguments| bind_floor_or_ceil(arguments, 1),
    ),
    define_custom("abs", "the absolute value", ("abs(-3)", "3"), &[Number], |arguments| {
        let ty = widen_type(arguments[0].kind);
        bind_numeric(arguments, ty, |number, _| match number {
            Value::Int(integer) => integer.checked_abs().map(Value::Int),
            Value::Decimal(decimal) => {
                Some(Value::Decimal(if decimal.unscaled() < 0 { decimal.negate() } else { decimal }))
            }
            _ => number.as_double().map(|number| Value::Double(number.abs())),
        })
    }),
    define_custom("sign", "-1, 0 or 1", ("sign(-3)", "-1.0"), &[Number], |arguments| {
        let ty = if matches!(arguments[0].kind, TypeKind::Known(Type::Decimal(Some(_))))
            || matches!(arguments[0].as_constant(), Some(Value::Decimal(_)))
        {
            Type::Int
        } else {
            Type::Double
        };
        bind_numeric(arguments, ty, move |number, _| {
            let sign = number.as_double().map(|number| i8::from(number > 0.0) - i8::from(number < 0.0))?;
            Some(if ty == Type::Int { Value::Int(sign.into()) } else { Value::Double(sign.into()) })
        })
    }),
    define_custom(
        "pmod",
        "the remainder with the sign of the divisor",
        ("pmod(-7, 3)", "2"),
        &[Number, Number],
        |arguments| {
            let ty = widen_type(TypeKind::find_supertype(arguments.iter().map(|argument| argument.kind))?);
            bind_numeric(arguments, ty, move |number, divisor| {
                match (&number, &divisor, number.as_decimal().zip(divisor.as_decimal())) {
                    _ if divisor.as_double()? == 0.0 => Some(Value::Null),
                    (&Value::Int(a), &Value::Int(b), _) if ty.is_int() => {
                        Some(Value::Int(((i128::from(a.wrapping_rem(b)) + i128::from(b)) % i128::from(b)) as i64))
                    }
                    (.., Some((a, b))) if ty != Type::Double => {
                        a.checked_rem(b)?.checked_add(b)?.checked_rem(b).map(Value::Decimal)
                    }
                    _ => number.as_double().zip(divisor.as_double()).map(|(a, b)| Value::Double((a % b + b) % b)),
                }
            })
        },
    ),
    define_custom(
        "trunc",
        "truncates a number to N decimal digits, or a date to 'MM', 'Q' or 'YY'",
        ("trunc('2024-05-17', 'MM')", "2024-05-01"),
        &[Any, Optional, Any],
        |arguments| {
            if arguments.get(1).is_some_and(|unit| unit.kind.is_text()) {
                return super::dates::bind_trunc(arguments);
            }
            let arguments = super::coerce_arguments("the function", &[Number, Optional, Integer], arguments)?;
            let ty = if let ty @ (Type::Decimal(_) | Type::Float) = arguments[0].kind.ty() {
                ty.find_comparison_type(Type::Int).unwrap_or(ty)
            } else {
                widen_type(arguments[0].kind)
            };
            bind_numeric(arguments, ty, move |number, target_scale| {
                let decimal = to_decimal(&number)?;
                let target_scale = get_target_scale(&target_scale);
                let nearest = decimal.round(target_scale.min(decimal.scale().into()), false)?;
                let unit = Decimal::parse(format!("1e{}", -target_scale).as_bytes(), None)?;
                let is_rounded_away = nearest.compare(decimal) == decimal.unscaled().cmp(&0) && decimal.unscaled() != 0;
                let truncated = if is_rounded_away {
                    nearest.checked_add(if decimal.unscaled() < 0 { unit } else { unit.negate() })?
                } else {
                    nearest
                };
                cast(Value::Decimal(truncated), ty, false).ok()
            })
        },
    ),
];

/// Widens tinyint and smallint to int, and float and untyped values to double.
fn widen_type(kind: TypeKind) -> Type {
    match kind.known_type() {
        Some(Type::TinyInt | Type::SmallInt) => Type::Int,
        Some(Type::Float) | None => Type::Double,
        Some(ty) => ty,
    }
}

fn get_target_scale(value: &Value) -> i64 {
    if let Value::Int(target_scale) = *value { target_scale.clamp(-400, 400) } else { 0 }
}

/// Converts `number` to a decimal. A double is converted by its shortest round-trip representation, as by Java's
/// `BigDecimal.valueOf`.
fn to_decimal(number: &Value) -> Option<Decimal> {
    number.as_decimal().or_else(|| Decimal::parse(&number.as_borrowed().into_text()?, None))
}

/// Binds a numeric function with the return type `ty`. `compute` receives the first argument and the second (NULL if
/// omitted), and returns `None` on overflow.
fn bind_numeric(
    arguments: Vec<TypedExpr>,
    ty: Type,
    compute: impl Fn(Value, Value) -> Option<Value<'static>> + Send + Sync + 'static,
) -> Result<TypedExpr> {
    bind_kernel(arguments, ty, move |call| compute_numeric(call, ty, &compute))
}

fn compute_numeric<'a>(
    call: &Call<'a, '_>,
    ty: Type,
    compute: impl Fn(Value, Value) -> Option<Value<'static>>,
) -> EvalResult<Vector<'a>> {
    call.compute_vector(ty, |row| {
        if call.arguments.iter().any(|values| values.is_null(row)) {
            return Ok(Value::Null);
        }
        let get_number = || call.arguments[0].get(row);
        compute(get_number(), call.arguments.get(1).map_or(Value::Null, |values| values.get(row))).ok_or_else(|| {
            failure!(
                "the result for {} does not fit in {}",
                quote_value(&get_number().into_text().unwrap_or_default()),
                ty.format_with_article()
            )
        })
    })
}

/// Rounds the first argument half away from zero, if it has decimals of one scale that is at least `target_scale`.
fn try_round_decimals<'a>(call: &Call<'a, '_>, target_scale: i64) -> Option<Vector<'a>> {
    let VectorData::Decimal64(numbers) = &call.arguments[0].data else { return None };
    let (source_scale, _) = call.arguments[0].measure_exact_numbers().filter(|&(_, bits)| bits < 62)?;
    let scale = u8::try_from(target_scale).ok()?;
    let divisor = 10i64.checked_pow(source_scale.checked_sub(scale)?.into())?;
    let rounded = numbers.iter().map(|number| Decimal64 { unscaled: divide_rounding(number.unscaled, divisor), scale });
    Some(Vector::new(rounded.collect(), Vector::union_null_masks(call.arguments.iter().map(AsRef::as_ref))))
}

#[inline]
fn round_double(number: f64, target_scale: i64, half_even: bool) -> f64 {
    const POWERS_OF_TEN: [f64; 10] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];
    // Unless the scaled value is close to a tie, the floating-point error of scaling cannot change the nearest integer.
    if let Some(factor) = POWERS_OF_TEN.get(target_scale as usize)
        && let scaled @ ..1e11 = (number * factor).abs()
    {
        let nearest = (scaled + 0.5) as i64 as f64;
        if (nearest - scaled).abs() < 0.499 {
            return (nearest / factor).copysign(number) + 0.0;
        }
    }
    let rounded_number = format!("{number:e}").split_once('e').and_then(|(digits, exponent)| {
        let decimal = Decimal::parse(digits.as_bytes(), None)?;
        let exponent = exponent.parse::<i64>().ok()?;
        let rounded = decimal.round((target_scale + exponent).min(decimal.scale().into()), half_even)?;
        format!("{}e{}", rounded.unscaled(), exponent - i64::from(rounded.scale())).parse().ok()
    });
    rounded_number.unwrap_or(number)
}

fn bind_round(arguments: Vec<TypedExpr>, half_even: bool) -> Result<TypedExpr> {
    let constant_scale =
        arguments.get(1).map_or(Some(0), |target_scale| target_scale.as_constant().map(get_target_scale));
    let ty = match (arguments[0].kind.known_type().unwrap_or(Type::Double), constant_scale) {
        (Type::Decimal(Some((precision, scale))), Some(target_scale)) => {
            let integer_digits = precision - scale + u8::from(target_scale < scale.into());
            let result_scale = target_scale.clamp(0, MAX_PRECISION.into()) as u8;
            Type::Decimal(Some(((integer_digits + result_scale).clamp(1, MAX_PRECISION), result_scale)))
        }
        (Type::Decimal(_), _) => Type::UNBOUNDED_DECIMAL,
        (ty, _) => ty,
    };
    if ty == Type::Double {
        return bind_kernel(arguments, ty, move |call| {
            let (numbers, target_scales) = (call.argument::<f64>(0), call.argument_or(1, 0i64));
            call.map_rows(|row| round_double(numbers[row], target_scales[row].clamp(-400, 400), half_even))
        });
    }
    let round_value =
        move |number: Value, target_scale: Value| match (number.as_decimal(), get_target_scale(&target_scale)) {
            (Some(decimal), target_scale) if ty.is_int() => {
                decimal.round(target_scale.min(0), half_even)?.unscaled().try_into().ok().map(Value::Int)
            }
            (Some(decimal), target_scale) => decimal.round(target_scale, half_even).map(Value::Decimal),
            (None, target_scale) if ty == Type::Float => {
                Some(Value::Float(round_double(number.as_double()?, target_scale, half_even) as f32))
            }
            (None, target_scale) => Some(Value::Double(round_double(number.as_double()?, target_scale, half_even))),
        };
    let fast_path_scale = constant_scale.filter(|_| !half_even && matches!(ty, Type::Decimal(_)));
    bind_kernel(arguments, ty, move |call| {
        let fast_path_result = fast_path_scale.and_then(|scale| try_round_decimals(call, scale));
        fast_path_result.map_or_else(|| compute_numeric(call, ty, round_value), Ok)
    })
}

/// Binds `floor` if `direction` is -1, and `ceil` if it is 1.
fn bind_floor_or_ceil(arguments: Vec<TypedExpr>, direction: i8) -> Result<TypedExpr> {
    let ty = match arguments[0].kind.ty() {
        Type::Decimal(precision_and_scale) => {
            Type::Decimal(precision_and_scale.map(|(precision, scale)| ((precision - scale + 1).min(MAX_PRECISION), 0)))
        }
        _ => Type::BigInt,
    };
    let round_to_integer = move |number: f64| {
        let truncated = number as i64;
        let is_in_range = number.abs() < i64::MAX as f64;
        is_in_range.then(|| {
            truncated + if (number - truncated as f64) * f64::from(direction) > 0.0 { direction.into() } else { 0 }
        })
    };
    bind_kernel(arguments, ty, move |call| {
        let overflow_error = |number: &Value| {
            failure!(
                "{} does not fit in {}",
                quote_value(&number.as_borrowed().into_text().unwrap_or_default()),
                ty.format_with_article()
            )
        };
        if matches!(call.arguments[0].data, VectorData::Double(_)) {
            return call.try_map(|number: f64| {
                round_to_integer(number).map(Some).ok_or_else(|| overflow_error(&Value::Double(number)))
            });
        }
        call.compute_vector(ty, |row| match call.arguments[0].get(row) {
            Value::Decimal(decimal) => {
                let needs_adjustment =
                    decimal.strip_trailing_zeros().scale() > 0 && decimal.unscaled().signum() == direction.into();
                Ok(Decimal::new(decimal.integer_part() + if needs_adjustment { direction.into() } else { 0 }, 0)
                    .map_or(Value::Null, Value::Decimal))
            }
            integer @ (Value::Int(_) | Value::Null) => Ok(integer),
            number => {
                number.as_double().and_then(round_to_integer).map(Value::Int).ok_or_else(|| overflow_error(&number))
            }
        })
    })
}
