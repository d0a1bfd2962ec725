//! Floating-point and bitwise functions. As in Hive, an argument outside a function's domain gives NULL or NaN.

use hpipe_core::error::Result;
use hpipe_core::value::{Type, Value, Vector, format_uuid};
use hpipe_core::{failure, usage};
use num_bigint::BigInt;

use super::definition::Parameter::{Double, Integer, Number, Optional};
use super::definition::{Function, bind_kernel, coerce_arguments, define_custom, define_simple};
use crate::call::Call;
use crate::chunk::EvalResult;
use crate::eval::BoundExpr;
use crate::typing::{TypeKind, TypedExpr};

pub const FUNCTIONS: &[Function] = &[
    define_simple("sqrt", "the square root", ("sqrt(16)", "4.0"), &[Double], Type::Double, |call| {
        call.try_map(|x: f64| Ok((x >= 0.0 || x.is_nan()).then(|| x.sqrt())))
    }),
    define_simple("cbrt", "the cube root", ("cbrt(27)", "3.0"), &[Double], Type::Double, |call| call.map(libm::cbrt)),
    define_simple(
        "pow power",
        "a number raised to a power",
        ("pow(2, 10)", "1024.0"),
        &[Double, Double],
        Type::Double,
        |call| call.try_map2(|x: f64, power: f64| Ok(Some(if power == 2.0 { x * x } else { libm::pow(x, power) }))),
    ),
    define_simple("exp", "e raised to a power", ("exp(0)", "1.0"), &[Double], Type::Double, |call| call.map(libm::exp)),
    define_simple("ln", "the natural logarithm", ("ln(1)", "0.0"), &[Double], Type::Double, |call| {
        compute_logarithm(call, libm::log)
    }),
    define_simple("log10", "the logarithm to base 10", ("log10(1000)", "3.0"), &[Double], Type::Double, |call| {
        compute_logarithm(call, libm::log10)
    }),
    define_simple("log2", "the logarithm to base 2", ("log2(8)", "3.0"), &[Double], Type::Double, |call| {
        compute_logarithm(call, |x| libm::log(x) / std::f64::consts::LN_2)
    }),
    define_simple(
        "log",
        "the logarithm to the base in the first argument, by default e",
        ("log(2, 8)", "3.0"),
        &[Double, Optional, Double],
        Type::Double,
        |call| match call.arguments.len() {
            1 => compute_logarithm(call, libm::log),
            _ => call.try_map2(|base: f64, x: f64| Ok((base > 1.0 && x > 0.0).then(|| libm::log(x) / libm::log(base)))),
        },
    ),
    define_simple("sin", "the sine", ("sin(0)", "0.0"), &[Double], Type::Double, |call| call.map(libm::sin)),
    define_simple("cos", "the cosine", ("cos(0)", "1.0"), &[Double], Type::Double, |call| call.map(libm::cos)),
    define_simple("tan", "the tangent", ("tan(0)", "0.0"), &[Double], Type::Double, |call| call.map(libm::tan)),
    define_simple("asin", "the arc sine", ("asin(0)", "0.0"), &[Double], Type::Double, |call| call.map(libm::asin)),
    define_simple("acos", "the arc cosine", ("acos(1)", "0.0"), &[Double], Type::Double, |call| call.map(libm::acos)),
    define_simple("atan", "the arc tangent", ("atan(0)", "0.0"), &[Double], Type::Double, |call| call.map(libm::atan)),
    define_simple("sinh", "the hyperbolic sine", ("sinh(0)", "0.0"), &[Double], Type::Double, |call| {
        call.map(libm::sinh)
    }),
    define_simple("cosh", "the hyperbolic cosine", ("cosh(0)", "1.0"), &[Double], Type::Double, |call| {
        call.map(libm::cosh)
    }),
    define_simple("tanh", "the hyperbolic tangent", ("tanh(0)", "0.0"), &[Double], Type::Double, |call| {
        call.map(libm::tanh)
    }),
    define_simple(
        "degrees",
        "converts radians to degrees",
        ("degrees(pi())", "180.0"),
        &[Double],
        Type::Double,
        |call| call.map(f64::to_degrees),
    ),
    define_simple(
        "radians",
        "converts degrees to radians",
        ("radians(180)", "3.141592653589793"),
        &[Double],
        Type::Double,
        |call| call.map(f64::to_radians),
    ),
    define_simple("pi", "π", ("pi()", "3.141592653589793"), &[], Type::Double, |call| {
        call.map_rows(|_| std::f64::consts::PI)
    }),
    define_simple("e", "the base of natural logarithms", ("e()", "2.718281828459045"), &[], Type::Double, |call| {
        call.map_rows(|_| std::f64::consts::E)
    }),
    define_simple("factorial", "the factorial of 0 to 20", ("factorial(5)", "120"), &[Integer], Type::BigInt, |call| {
        call.try_map(|number: i64| Ok((0..=20).contains(&number).then(|| (1..=number).product::<i64>())))
    }),
    define_custom(
        "width_bucket",
        "the 1-based index of a number's bucket, among N equal ones between two bounds; 0 or N + 1 outside them",
        ("width_bucket(25, 0, 100, 10)", "3"),
        &[Number, Number, Number, Integer],
        bind_width_bucket,
    ),
    define_custom(
        "rand",
        "a pseudorandom number from 0 to 1, determined by a seed, by default 0, and the row's ordinal",
        ("rand(7)", "0.7306990420600421"),
        &[Optional, Integer],
        bind_random,
    ),
    // The parser passes three calls of `rand` with random seeds, so that the optimizer treats `uuid()` like `rand()`.
    define_simple(
        "uuid",
        "a random UUID, which differs in each run",
        ("length(uuid())", "36"),
        &[Double, Double, Double],
        Type::String,
        |call| {
            let fractions = [0, 1, 2].map(|index| call.argument::<f64>(index));
            call.map_rows(|row| call.alloc_text(generate_uuid(fractions.each_ref().map(|fractions| fractions[row]))))
        },
    ),
    define_custom("&", "bitwise AND", ("6 & 3", "2"), &[Number, Number], |arguments| {
        bind_bitwise(arguments, |a, b, _| a & b)
    }),
    define_custom("|", "bitwise OR", ("6 | 3", "7"), &[Number, Number], |arguments| {
        bind_bitwise(arguments, |a, b, _| a | b)
    }),
    define_custom("^", "bitwise XOR", ("6 ^ 3", "5"), &[Number, Number], |arguments| {
        bind_bitwise(arguments, |a, b, _| a ^ b)
    }),
    define_custom("~", "bitwise NOT", ("~5", "-6"), &[Number], |arguments| bind_bitwise(arguments, |a, _, _| !a)),
    define_custom("shiftleft", "bitwise left shift", ("shiftleft(1, 4)", "16"), &[Number, Number], |arguments| {
        bind_shift(arguments, |a, distance, bit_width| a << (distance & (bit_width - 1)))
    }),
    define_custom(
        "shiftright",
        "arithmetic right shift",
        ("shiftright(-16, 2)", "-4"),
        &[Number, Number],
        |arguments| bind_shift(arguments, |a, distance, bit_width| a >> (distance & (bit_width - 1))),
    ),
    define_custom(
        "shiftrightunsigned",
        "logical right shift, which fills with zeros",
        ("shiftrightunsigned(-1, 28)", "15"),
        &[Number, Number],
        |arguments| {
            bind_shift(arguments, |a, distance, bit_width| {
                ((a as u64 & u64::MAX >> (64 - bit_width)) >> (distance & (bit_width - 1))) as i64
            })
        },
    ),
];

fn compute_logarithm<'a>(call: &Call<'a, '_>, log: impl Fn(f64) -> f64) -> EvalResult<Vector<'a>> {
    call.try_map(|x: f64| Ok((x > 0.0 || x.is_nan()).then(|| log(x))))
}

fn bind_width_bucket(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    bind_kernel(arguments, Type::Int, |call| {
        let bucket_counts = call.argument::<i64>(3);
        call.try_map_rows(|row| {
            let operands = [0, 1, 2].map(|index| call.arguments[index].get(row));
            compute_bucket_index(&operands, bucket_counts[row]).map(Some)
        })
    })
}

fn compute_bucket_index(operands @ [value, start, end]: &[Value; 3], bucket_count: i64) -> Result<i64> {
    if !(1..i32::MAX.into()).contains(&bucket_count) {
        return Err(failure!("the bucket count of width_bucket must be a positive int, not {bucket_count}"));
    }
    let Some(direction) = start.compare(end).filter(|order| order.is_ne()) else {
        return Err(failure!("the bounds of width_bucket must differ"));
    };
    if value.compare(start) == Some(direction) {
        return Ok(0);
    }
    if value.compare(end) != Some(direction) {
        return Ok(bucket_count + 1);
    }
    let index = if let [Some(value), Some(start), Some(end)] = operands.each_ref().map(Value::as_decimal) {
        let scale = value.scale().max(start.scale()).max(end.scale());
        let [value, start, end] = [value, start, end]
            .map(|number| BigInt::from(number.unscaled()) * BigInt::from(10).pow((scale - number.scale()).into()));
        i64::try_from((value - &start) * bucket_count / (end - start)).expect("the value is between the bounds")
    } else {
        let [value, start, end] = operands.each_ref().map(|number| number.as_double().unwrap_or_default());
        (bucket_count as f64 * (value - start) / (end - start)) as i64
    };
    Ok(index + 1)
}

/// Takes the two operands and the bit width of the result type.
type BitwiseOp = fn(i64, i64, i64) -> i64;

fn bind_bitwise(arguments: Vec<TypedExpr>, operation: BitwiseOp) -> Result<TypedExpr> {
    let ty =
        TypeKind::find_supertype(arguments.iter().map(|argument| argument.kind))?.known_type().unwrap_or(Type::Int);
    bind_bitwise_with_type(arguments, ty, operation)
}

fn bind_shift(arguments: Vec<TypedExpr>, operation: BitwiseOp) -> Result<TypedExpr> {
    let ty = arguments[0]
        .kind
        .known_type()
        .and_then(|ty| if ty.is_int() { ty.find_supertype(Type::Int) } else { Some(ty) })
        .unwrap_or(Type::Int);
    bind_bitwise_with_type(arguments, ty, operation)
}

fn bind_bitwise_with_type(arguments: Vec<TypedExpr>, ty: Type, operation: BitwiseOp) -> Result<TypedExpr> {
    // An untyped column binds as an unbounded decimal, and is treated as a bigint here.
    let ty = if ty == Type::UNBOUNDED_DECIMAL { Type::BigInt } else { ty };
    let bit_width =
        ty.int_width().ok_or_else(|| usage!("expected integers, found {}", ty.format_with_article()))? as i64 * 8;
    bind_kernel(coerce_arguments("the function", &[Integer, Optional, Integer], arguments)?, ty, move |call| {
        let (left, right) = (call.argument::<i64>(0), call.argument_or(1, 0i64));
        call.map_rows(|row| ty.wrap_int(operation(left[row], right[row], bit_width)))
    })
}

/// Formats a version 4 UUID from 43 bits of each of `fractions`.
fn generate_uuid(fractions: [f64; 3]) -> String {
    let bits = fractions.iter().fold(0u128, |bits, fraction| bits << 43 | (fraction * (1u64 << 43) as f64) as u128);
    format_uuid(bits & !(0xF << 76 | 0b11 << 62) | 4 << 76 | 0b10 << 62)
}

/// The linear congruential generator of `java.util.Random`, so the sequence matches that of a single Hive task.
#[derive(Clone, Copy)]
struct JavaRandom(u64);

impl JavaRandom {
    const MULTIPLIER: u64 = 0x5_DEEC_E66D;
    const INCREMENT: u64 = 0xB;

    /// Advances the state by `step_count` steps in O(log `step_count`) time.
    fn skip(&mut self, mut step_count: u64) {
        let mut multiplier = Self::MULTIPLIER;
        let mut increment = Self::INCREMENT;
        while step_count > 0 {
            if step_count & 1 == 1 {
                self.0 = self.0.wrapping_mul(multiplier).wrapping_add(increment);
            }
            (multiplier, increment, step_count) = (
                multiplier.wrapping_mul(multiplier),
                increment.wrapping_mul(multiplier.wrapping_add(1)),
                step_count >> 1,
            );
        }
    }

    fn next_bits(&mut self, bit_count: u32) -> u64 {
        self.skip(1);
        self.0 << 16 >> (64 - bit_count)
    }
}

pub fn bind_random(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let seed = match coerce_arguments("rand", &[Optional, Integer], arguments)?.first().map(TypedExpr::as_constant) {
        None | Some(Some(Value::Null)) => 0,
        Some(Some(&Value::Int(seed))) => seed as u64,
        Some(_) => return Err(usage!("the seed of rand must be a constant")),
    };
    bind_kernel(
        vec![TypedExpr { expr: BoundExpr::RowOrdinal, kind: TypeKind::Known(Type::BigInt) }],
        Type::Double,
        move |call| {
            let row_ordinals = call.argument::<i64>(0);
            let mut random = JavaRandom(seed ^ JavaRandom::MULTIPLIER);
            let mut next_ordinal = 0;
            call.map_rows(|row| {
                random.skip(2 * (row_ordinals[row] - next_ordinal) as u64);
                next_ordinal = row_ordinals[row] + 1;
                ((random.next_bits(26) << 27) + random.next_bits(27)) as f64 / (1u64 << 53) as f64
            })
        },
    )
}
