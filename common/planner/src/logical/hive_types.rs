//! Hive's rules for implicit conversions and for the result types of exact arithmetic.

use hpipe_core::value::{Decimal, MAX_PRECISION, Type, Value};
use hpipe_expr::{ArithmeticOperator, TypeKind, TypedExpr};

/// Whether an operand of `kind` is converted to a double where a number is needed.
pub fn is_converted_to_double(kind: TypeKind) -> bool {
    kind.is_text() || kind == TypeKind::Known(Type::Timestamp)
}

/// Returns the type to which each operand of a comparison is cast, if any. Text compared with a date is cast to date.
/// Text, a boolean or a timestamp compared with a number is cast to double. Unless `lenient`, text compared with an
/// exact number stays exact, since a double cannot distinguish large ids.
pub fn find_comparison_casts(operands: &[&TypedExpr], lenient: bool) -> Vec<Option<Type>> {
    /// A cast to this type only removes trailing spaces.
    const UNBOUNDED_CHAR: Type = Type::Char(u16::MAX);
    let has_type =
        |predicate: fn(Type) -> bool| operands.iter().any(|operand| operand.kind.known_type().is_some_and(predicate));
    let (has_number, has_char) = (has_type(Type::is_number), has_type(|ty| matches!(ty, Type::Char(_))));
    let compares_exactly = !lenient && !has_type(Type::is_floating_point);
    let compares_dates = has_type(|ty| ty == Type::Date) && !has_type(|ty| ty == Type::Timestamp);
    let find_cast = |operand: &&TypedExpr| match operand.kind {
        kind if kind.is_text() && has_number && compares_exactly => None,
        kind if kind.is_text() && compares_dates => Some(Type::Date),
        kind if has_number && (is_converted_to_double(kind) || kind == TypeKind::Known(Type::Boolean)) => {
            Some(Type::Double)
        }
        TypeKind::Known(Type::Char(_)) => Some(UNBOUNDED_CHAR),
        _ if has_char && matches!(operand.as_constant(), Some(Value::Text(_))) => Some(UNBOUNDED_CHAR),
        _ => None,
    };
    operands.iter().map(find_cast).collect()
}

/// Returns the precision and scale of an exact `number` when it is combined with a decimal.
fn get_precision_and_scale(number: &TypedExpr) -> Option<(u8, u8)> {
    match (number.as_constant(), number.kind.known_type()?) {
        (Some(Value::Int(integer)), ty) if ty.is_int() => Some((Decimal::from(*integer).precision(), 0)),
        (_, ty) => ty.precision_and_scale(),
    }
}

/// Returns the result type of `operator`, or `None` unless that is an exact number.
pub fn infer_arithmetic_type(operator: ArithmeticOperator, [left, right]: [&TypedExpr; 2]) -> Option<Type> {
    const MIN_ADJUSTED_SCALE: u8 = 6;
    if operator == ArithmeticOperator::IntegerDivide {
        return Some(Type::BigInt);
    }
    let (a, b) = (left.kind.known_type()?, right.kind.known_type()?);
    if a.is_int() && b.is_int() {
        return a.find_supertype(b).filter(|_| operator != ArithmeticOperator::Divide);
    }
    let ((a_precision, a_scale), (b_precision, b_scale)) =
        (get_precision_and_scale(left)?, get_precision_and_scale(right)?);
    let (a_integer_digits, b_integer_digits) = (a_precision - a_scale, b_precision - b_scale);
    let (integer_digits, scale) = match operator {
        ArithmeticOperator::Multiply => (a_integer_digits + b_integer_digits + 1, a_scale + b_scale),
        ArithmeticOperator::Divide => (a_integer_digits + b_scale, MIN_ADJUSTED_SCALE.max(a_scale + b_precision + 1)),
        ArithmeticOperator::Remainder => (a_integer_digits.min(b_integer_digits), a_scale.max(b_scale)),
        _ => (a_integer_digits.max(b_integer_digits) + 1, a_scale.max(b_scale)),
    };
    let adjusted_scale = scale.min(MAX_PRECISION.saturating_sub(integer_digits).max(MIN_ADJUSTED_SCALE));
    Some(Type::Decimal(Some(((integer_digits + adjusted_scale).clamp(1, MAX_PRECISION), adjusted_scale))))
}

/// Returns the result type of the aggregate `name` over `input_type`, or `None` unless that is an exact sum or average.
pub fn infer_aggregate_type(name: &str, input_type: Type) -> Option<Type> {
    let (precision, scale) = match (name, input_type) {
        ("sum", _) if input_type.is_int() => return Some(Type::BigInt),
        ("sum", Type::Decimal(Some((precision, scale)))) => (precision + 10, scale),
        ("avg", Type::Decimal(Some((precision, scale)))) => {
            (precision + 4, (scale + 4).min(MAX_PRECISION - (precision - scale)))
        }
        _ => return None,
    };
    Some(Type::Decimal(Some((precision.min(MAX_PRECISION), scale))))
}
