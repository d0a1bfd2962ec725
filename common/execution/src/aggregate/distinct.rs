//! A byte encoding for DISTINCT: two values have the same encoding if and only if DISTINCT treats them as equal.

use std::hash::BuildHasher;

use hpipe_core::key::Key;
use hpipe_core::key::encoding::{decode_value, push_value};
use hpipe_core::runtime::buffer::{Buffer, read_length_prefixed};
use hpipe_core::value::{Type, Value};

const HASH_PREFIX_BYTES: usize = 4;

#[inline(always)]
pub fn encode_distinct_value(value: Value, out: &mut Buffer) {
    let value = match value {
        Value::Text(text) => {
            // The sort only has to make equal strings adjacent. A hash prefix separates unequal strings in fewer bytes
            // than their text, which may share a long prefix.
            out.extend(&foldhash::fast::FixedState::default().hash_one(&*text).to_le_bytes()[..HASH_PREFIX_BYTES]);
            return out.write_length_prefixed(&text);
        }
        // Adding zero turns -0.0 into 0.0.
        Value::Double(number) => Value::Double(number + 0.0),
        Value::Float(number) => Value::Float(number + 0.0),
        // An untyped column yields both integers and decimals, so a decimal with an integer value is encoded as an
        // integer.
        Value::Decimal(number)
            if let (0, Ok(integer)) = (number.strip_trailing_zeros().scale(), number.integer_part().try_into()) =>
        {
            Value::Int(integer)
        }
        value => value,
    };
    // The type tag is 1 for a double, 2 for a decimal and 0 for any other type.
    out.push(u8::from(matches!(value, Value::Double(_))) + 2 * u8::from(matches!(value, Value::Decimal(_))));
    push_value(&Key::ascending(0, None), &value, out);
}

/// Decodes the output of `encode_distinct_value` for a value of type `ty`.
pub fn decode_distinct_value(bytes: &[u8], ty: Type) -> Value<'_> {
    let encoded_type = match (ty.to_physical(), bytes[0]) {
        (Type::String, _) => return Value::Text(read_length_prefixed(&mut &bytes[HASH_PREFIX_BYTES..]).into()),
        (_, 1) => Type::Double,
        (Type::Decimal(_), 0) => Type::BigInt,
        _ => ty,
    };
    match (decode_value(&Key::ascending(0, Some(encoded_type)), &mut &bytes[1..]), ty) {
        (integer @ Value::Int(_), Type::Decimal(Some((_, scale)))) => {
            integer.as_decimal().and_then(|integer| integer.with_scale(scale)).map_or(integer, Value::Decimal)
        }
        (value, _) => value,
    }
}
