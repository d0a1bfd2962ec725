//! Arithmetic operators. `apply_to_values` defines the semantics; the vector loops are fast paths with identical
//! results.

use bstr::ByteSlice;
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::value::{Decimal, Decimal64, Element, MAX_PRECISION, Type, Value, Vector, VectorData};

use crate::chunk::{Chunk, EvalResult};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArithmeticOperator {
    Add,
    Subtract,
    Multiply,
    Divide,
    IntegerDivide,
    Remainder,
}

/// The symbol of each operator, in the order of the enum's variants, by which it is indexed.
const SYMBOLS: [(&str, ArithmeticOperator); 6] = [
    ("+", ArithmeticOperator::Add),
    ("-", ArithmeticOperator::Subtract),
    ("*", ArithmeticOperator::Multiply),
    ("/", ArithmeticOperator::Divide),
    ("div", ArithmeticOperator::IntegerDivide),
    ("%", ArithmeticOperator::Remainder),
];

impl ArithmeticOperator {
    pub fn from_name(name: &str) -> Option<Self> {
        let name = if name == "mod" { "%" } else { name };
        SYMBOLS.iter().find(|(symbol, _)| *symbol == name).map(|(_, operator)| *operator)
    }

    pub fn apply<'a>(self, a: &Vector<'a>, b: &Vector<'a>, ty: Type, chunk: &Chunk<'a, '_>) -> EvalResult<Vector<'a>> {
        let fast_path_result = match (&a.data, &b.data, self) {
            (VectorData::Any(_), ..) | (_, VectorData::Any(_), _) => None,
            (_, _, Self::Add) if ty == Type::Double => try_zip_map(a, b, |a: f64, b| Some(a + b)),
            (_, _, Self::Subtract) if ty == Type::Double => try_zip_map(a, b, |a: f64, b| Some(a - b)),
            (_, _, Self::Multiply) if ty == Type::Double => try_zip_map(a, b, |a: f64, b| Some(a * b)),
            (_, _, Self::Divide) if ty == Type::Double => {
                try_zip_map(a, b, |a: f64, b| Some(a / b)).map(|quotients| set_null_for_zero_divisors(quotients, b))
            }
            (_, _, Self::Divide) => try_divide_decimals(a, b, ty),
            _ if ty.is_floating_point() => None,
            (VectorData::Int(_), VectorData::Int(_), Self::Add) => try_zip_map(a, b, i64::checked_add),
            (VectorData::Int(_), VectorData::Int(_), Self::Multiply) => try_zip_map(a, b, i64::checked_mul),
            (VectorData::Int(_), VectorData::Int(_), _) => try_zip_map(a, b, |a, b| self.apply_to_ints(a, b)),
            (VectorData::Int(_) | VectorData::Decimal64(_), VectorData::Int(_) | VectorData::Decimal64(_), _) => {
                self.try_apply_unchecked(a, b).or_else(|| try_zip_map(a, b, |a, b| self.apply_to_decimal64s(a, b)))
            }
            _ => None,
        };
        let fits_type = |results: &Vector| match (&results.data, ty) {
            (VectorData::Int(numbers), Type::TinyInt | Type::SmallInt | Type::Int) => {
                numbers.iter().all(|&result| ty.can_represent(result))
            }
            (VectorData::Decimal64(numbers), Type::Decimal(Some((_, scale)))) => {
                numbers.iter().all(|result| result.scale <= scale)
            }
            _ => true,
        };
        let compute_row = |index| {
            let (a, b) = (a.get(index), b.get(index));
            let error = match self.apply_to_values(&a, &b, ty) {
                Ok(result) => return Ok(result),
                Err(error) if chunk.fields.format().lenient => error,
                Err(error) => return Err(error),
            };
            chunk.row(index).null_if_lenient(error).map(|null| self.apply_wrapping(&a, &b, ty).unwrap_or(null))
        };
        fast_path_result.filter(fits_type).map_or_else(|| chunk.compute_vector(ty, compute_row), Ok)
    }

    /// Adds, subtracts or multiplies decimals if each operand has one scale, and their magnitudes rule out an overflow.
    fn try_apply_unchecked<'a>(self, a: &Vector<'a>, b: &Vector<'a>) -> Option<Vector<'a>> {
        let ((a_scale, a_bits), (b_scale, b_bits)) = (a.measure_exact_numbers()?, b.measure_exact_numbers()?);
        if self == Self::Multiply {
            let scale = a_scale + b_scale;
            return (a_bits + b_bits < i64::BITS && scale <= MAX_PRECISION)
                .then(|| zip_unscaled(a, b, scale, |a, b| a * b));
        }
        let scale = a_scale.max(b_scale);
        let (a_factor, b_factor) =
            (10i64.checked_pow((scale - a_scale).into())?, 10i64.checked_pow((scale - b_scale).into())?);
        let term_bits = (a_bits + a_factor.ilog2() + 1).max(b_bits + b_factor.ilog2() + 1);
        let b_factor = match self {
            Self::Add => b_factor,
            Self::Subtract => -b_factor,
            _ => return None,
        };
        (term_bits + 1 < i64::BITS).then(|| zip_unscaled(a, b, scale, |a, b| a * a_factor + b * b_factor))
    }

    /// Returns Hive's result for integer overflow, which wraps around. Returns `None` unless the operands and `ty` are
    /// integers.
    fn apply_wrapping(self, a: &Value, b: &Value, ty: Type) -> Option<Value<'static>> {
        let (&Value::Int(a), &Value::Int(b), true) = (a, b, ty.is_int()) else { return None };
        let operation = [i64::wrapping_add, i64::wrapping_sub, i64::wrapping_mul]
            .get(self as usize)
            .copied()
            .unwrap_or(i64::wrapping_div);
        Some(Value::Int(ty.wrap_int(operation(a, b))))
    }

    /// Applies the operator to one pair of values. Division by zero gives NULL, as in Hive. Overflow is an error,
    /// unlike in Hive.
    fn apply_to_values(self, a: &Value, b: &Value, ty: Type) -> Result<Value<'static>> {
        let is_division = matches!(self, Self::Divide | Self::IntegerDivide | Self::Remainder);
        if a.is_null() || b.is_null() || (is_division && b.as_double() == Some(0.0)) {
            return Ok(Value::Null);
        }
        let result = match (a, b, a.as_decimal().zip(b.as_decimal())) {
            _ if ty == Type::Float => {
                let [a, b] = [a, b].map(|operand| f64::from(operand.as_double().unwrap_or_default() as f32));
                self.apply_to_doubles(a, b).and_then(|result| Some(Value::Float(result.as_double()? as f32)))
            }
            (_, _, Some((a, b))) if let Type::Decimal(Some((precision, scale))) = ty => {
                let exact = if self == Self::Divide { a.checked_div(b, scale) } else { self.apply_to_decimals(a, b) };
                exact
                    .and_then(|exact| exact.with_scale(scale))
                    .filter(|result| result.fits_precision(precision))
                    .map(Value::Decimal)
            }
            (Value::Int(a), Value::Int(b), _) if let Some(result) = self.apply_to_ints(*a, *b) => {
                ty.can_represent(result).then_some(Value::Int(result))
            }
            (_, _, Some((a, b))) if self == Self::IntegerDivide => a.checked_div_integer(b).map(Value::Int),
            (_, _, Some(_)) if self != Self::Divide && ty.is_int() => None,
            (_, _, Some((a, b))) if self != Self::Divide => self.apply_to_decimals(a, b).map(Value::Decimal),
            _ => a.as_double().zip(b.as_double()).and_then(|(a, b)| self.apply_to_doubles(a, b)),
        };
        result.ok_or_else(|| {
            let [a, b] = [a, b].map(|operand| operand.as_borrowed().into_text().unwrap_or_default());
            let (limit, wider_type) = match ty {
                Type::BigInt => (ty.format_with_article(), "decimal(38,0)"),
                _ if ty.is_int() => (ty.format_with_article(), "bigint"),
                _ => ("38 digits".into(), "double"),
            };
            let symbol = SYMBOLS[self as usize].0;
            failure!(
                "{} {symbol} {} does not fit in {limit}; cast one operand to {wider_type}",
                a.as_bstr(),
                b.as_bstr()
            )
        })
    }

    #[inline(always)]
    fn apply_to_ints(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => None,
            Self::IntegerDivide => a.checked_div(b),
            Self::Remainder => (b != 0).then(|| a.wrapping_rem(b)),
        }
    }

    #[inline(always)]
    fn apply_to_decimal64s(self, a: Decimal64, b: Decimal64) -> Option<Decimal64> {
        let scale = match self {
            Self::Multiply => Some(a.scale + b.scale).filter(|&scale| scale <= MAX_PRECISION)?,
            Self::IntegerDivide => return None,
            _ => a.scale.max(b.scale),
        };
        let rescale = |operand: Decimal64| match scale - operand.scale {
            scale_difference if scale_difference == 0 || self == Self::Multiply => Some(operand.unscaled),
            scale_difference => operand.unscaled.checked_mul(10i64.checked_pow(scale_difference.into())?),
        };
        Some(Decimal64 { unscaled: self.apply_to_ints(rescale(a)?, rescale(b)?)?, scale })
    }

    fn apply_to_decimals(self, a: Decimal, b: Decimal) -> Option<Decimal> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_add(b.negate()),
            Self::Multiply => a.checked_mul(b),
            _ => a.checked_rem(b),
        }
    }

    fn apply_to_doubles(self, a: f64, b: f64) -> Option<Value<'static>> {
        Some(Value::Double(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder => a % b,
            Self::IntegerDivide => return ((a / b).abs() < i64::MAX as f64).then_some(Value::Int((a / b) as i64)),
        }))
    }
}

/// Rounds half away from zero. The magnitude of `dividend` must be below 2^62. Returns 0 if `divisor` is 0.
#[inline(always)]
pub fn divide_rounding(dividend: i64, divisor: i64) -> i64 {
    let magnitude = (dividend.unsigned_abs() + divisor.unsigned_abs() / 2) / divisor.unsigned_abs().max(1);
    magnitude as i64 * dividend.signum() * divisor.signum()
}

/// Divides exact numbers if each operand has one scale, and the dividend fits in 62 bits at the scale of the quotient.
fn try_divide_decimals<'a>(a: &Vector<'a>, b: &Vector<'a>, ty: Type) -> Option<Vector<'a>> {
    let Type::Decimal(Some((_, scale))) = ty else { return None };
    let ((a_scale, a_bits), (b_scale, _)) = (a.measure_exact_numbers()?, b.measure_exact_numbers()?);
    let factor = 10i64.checked_pow((scale + b_scale).checked_sub(a_scale)?.into())?;
    (a_bits + factor.ilog2() < 62)
        .then(|| set_null_for_zero_divisors(zip_unscaled(a, b, scale, |a, b| divide_rounding(a * factor, b)), b))
        .filter(|quotients| quotients.has_type(ty))
}

fn set_null_for_zero_divisors<'a>(mut quotients: Vector<'a>, divisors: &Vector) -> Vector<'a> {
    let is_zero: Vec<bool> = match &divisors.data {
        VectorData::Decimal64(divisors) => divisors.iter().map(|divisor| divisor.unscaled == 0).collect(),
        _ => divisors.elements::<f64>().iter().map(|&divisor| divisor == 0.0).collect(),
    };
    if is_zero.contains(&true) {
        quotients.nulls.resize(is_zero.len(), false);
        quotients.nulls.iter_mut().zip(is_zero).for_each(|(is_null, is_zero)| *is_null |= is_zero);
    }
    quotients
}

/// Applies `operation` to the unscaled values of integers or decimals, and returns decimals of `scale`.
#[inline(always)]
fn zip_unscaled<'a>(a: &Vector<'a>, b: &Vector<'a>, scale: u8, operation: impl Fn(i64, i64) -> i64) -> Vector<'a> {
    let compute = |a, b| Decimal64 { unscaled: operation(a, b), scale };
    let results = match (&a.data, &b.data) {
        (VectorData::Int(a), VectorData::Decimal64(b)) => {
            a.iter().zip(b).map(|(&a, b)| compute(a, b.unscaled)).collect()
        }
        (VectorData::Decimal64(a), VectorData::Int(b)) => {
            a.iter().zip(b).map(|(a, &b)| compute(a.unscaled, b)).collect()
        }
        _ => {
            let (a, b) = (a.elements::<Decimal64>(), b.elements::<Decimal64>());
            a.iter().zip(&*b).map(|(a, b)| compute(a.unscaled, b.unscaled)).collect()
        }
    };
    Vector::new(results, Vector::union_null_masks([a, b]))
}

/// Applies `operation` element-wise. Returns `None` if `operation` returns `None` for any row.
#[inline(always)]
fn try_zip_map<'a, T: Element<'a> + Copy>(
    a: &Vector<'a>,
    b: &Vector<'a>,
    operation: impl Fn(T, T) -> Option<T>,
) -> Option<Vector<'a>> {
    let mut all_succeeded = true;
    let (left, right) = (a.elements(), b.elements());
    let results = left.iter().zip(right.iter()).map(|(&a, &b)| {
        let result = operation(a, b);
        all_succeeded &= result.is_some();
        result.unwrap_or_default()
    });
    let results = results.collect();
    all_succeeded.then(|| Vector::new::<T>(results, Vector::union_null_masks([a, b])))
}
