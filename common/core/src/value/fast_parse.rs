//! Fast paths that parse common number formats with few branches. On `None`, callers fall back to `parse`.

use bytemuck::cast;
use wide::{i16x8, u8x16, u16x8};

use super::decimal::split_sign;
use crate::runtime::buffer::load_prefix;

/// Parses a float or double. Accepts only Java's special values: `NaN` and `Infinity`, but not `nan` or `inf`.
#[inline]
pub(super) fn parse_float<F: fast_float2::FastFloat>(text: &[u8]) -> Option<F> {
    let ends_with_letter = text.last().is_some_and(u8::is_ascii_alphabetic);
    if ends_with_letter && !matches!(split_sign(text).1, b"NaN" | b"Infinity") {
        return None;
    }
    fast_float2::parse(text).ok()
}

/// Parses a double in `data[start..end]` with no surrounding whitespace. `data` must include the buffer's padding.
/// `None` does not mean invalid: the caller must fall back to `parse`.
#[inline(always)]
pub fn parse_double_fast(data: &[u8], start: usize, end: usize) -> Option<f64> {
    let apply_sign =
        |magnitude: f64, is_negative: bool| f64::from_bits(magnitude.to_bits() | u64::from(is_negative) << 63);
    let fast_path_result = parse_short_decimal(data, start, end).and_then(|(unscaled, scale, is_negative)| {
        Some(apply_sign(decimal_to_double_fast(unscaled, scale as u8)?, is_negative))
    });
    fast_path_result.or_else(|| parse_long_double(data, start, end))
}

#[inline(never)]
fn parse_long_double(data: &[u8], start: usize, end: usize) -> Option<f64> {
    let text = data.get(start..end)?;
    parse_fixed_point(data, start, end).or_else(|| parse_float(text))
}

/// The double nearest to `unscaled / 10^scale`, for a `scale` of at most 15. `None` if `unscaled` is not exactly
/// representable as a double.
#[inline(always)]
pub fn decimal_to_double_fast(unscaled: i64, scale: u8) -> Option<f64> {
    const POWERS: [f64; 16] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    // `unscaled` and `10^scale` are exact as doubles, so the quotient is rounded only once.
    (unscaled.unsigned_abs() < 1 << 53).then(|| unscaled as f64 / POWERS[usize::from(scale) % POWERS.len()])
}

/// Parses an optional `-` and up to 16 bytes of digits and a point. Returns the unscaled value, the scale, and whether
/// it is negative.
#[inline(always)]
fn parse_short_decimal(data: &[u8], start: usize, end: usize) -> Option<(i64, usize, bool)> {
    let window: &[u8; 17] = data.get(..end)?.last_chunk()?;
    let is_negative = *data.get(start)? == b'-';
    let len = Some(end.wrapping_sub(start + usize::from(is_negative))).filter(|len| (1..=16).contains(len))?;
    let (trailing_bytes, shifted_bytes) =
        (u8x16::from_array(load_prefix(&window[1..])), u8x16::from_array(load_prefix(window)));
    let fraction_len = (trailing_bytes.simd_eq(u8x16::splat(b'.')).to_bitmask() as u16).leading_zeros() as usize;
    let has_point = fraction_len < len;
    // Shift the digits before the point by one byte, overwriting the point.
    let fraction_mask = build_suffix_mask(if has_point { fraction_len } else { 16 });
    let digit_count = Some(len - usize::from(has_point)).filter(|&digit_count| digit_count > 0)?;
    let unscaled = parse_trailing_digits(
        &(trailing_bytes & fraction_mask | shifted_bytes & !fraction_mask).to_array(),
        digit_count,
    )?;
    Some((unscaled, if has_point { fraction_len } else { 0 }, is_negative))
}

/// A mask with all bits set in the last `byte_count` bytes.
#[inline(always)]
fn build_suffix_mask(byte_count: usize) -> u8x16 {
    static MASKS: [[u8; 16]; 2] = [[0; 16], [0xFF; 16]];
    u8x16::from_array(load_prefix(&MASKS.as_flattened()[byte_count..]))
}

/// Parses up to 19 digits with a decimal point, with no branch on the digit count.
#[inline(always)]
fn parse_fixed_point(data: &[u8], start: usize, end: usize) -> Option<f64> {
    let is_negative = data[start] == b'-';
    let start = start + usize::from(is_negative);
    let decimal_point_mask = u8x16::from_array(*data[start..].first_chunk()?).simd_eq(u8x16::splat(b'.')).to_bitmask();
    let point_offset = end.min(start + decimal_point_mask.trailing_zeros() as usize);
    let (integer_len, fraction_len) = (point_offset.wrapping_sub(start), end.saturating_sub(point_offset + 1));
    if !(1..=16).contains(&integer_len) || fraction_len > 16 || integer_len + fraction_len > 19 {
        return None;
    }
    let parse_part =
        |end: usize, digit_count| Some(parse_trailing_digits(data[..end].last_chunk()?, digit_count)? as u64);
    let unscaled =
        parse_part(point_offset, integer_len)? * POWERS_OF_TEN[fraction_len] + parse_part(end, fraction_len)?;
    let magnitude = divide_to_nearest(unscaled, POWERS_OF_TEN[fraction_len]);
    Some(f64::from_bits(magnitude.to_bits() | u64::from(is_negative) << 63))
}

const POWERS_OF_TEN: [u64; 17] = {
    let (mut powers, mut exponent) = ([1; 17], 1);
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

#[inline(always)]
fn divide_to_nearest(dividend: u64, divisor: u64) -> f64 {
    // The quotient has 62 or 63 bits. Its lowest bit is set if the remainder is non-zero (a sticky bit), so the
    // conversion to a double is the only rounding.
    let shift = 62 + divisor.ilog2() - (dividend | 1).ilog2().min(62 + divisor.ilog2());
    let scaled = u128::from(dividend) << shift;
    let quotient = (scaled / u128::from(divisor)) as u64;
    let is_inexact = quotient.wrapping_mul(divisor) != scaled as u64;
    (quotient | u64::from(is_inexact)) as f64 * f64::from_bits(u64::from(1023 - shift) << 52)
}

/// Parses an optional `-` and up to 19 digits in `data[start..end]`. The last 16 digits are parsed with SIMD, with no
/// branch on their count. `None` does not mean invalid: the caller must fall back to `parse`.
#[inline(always)]
pub fn parse_int_fast(data: &[u8], start: usize, end: usize) -> Option<i64> {
    let trailing_bytes: &[u8; 16] = data.get(..end)?.last_chunk()?;
    let is_negative = *data.get(start)? == b'-';
    let digit_count = end.wrapping_sub(start + usize::from(is_negative));
    let magnitude = match digit_count {
        1..=16 => parse_trailing_digits(trailing_bytes, digit_count)?,
        17..=19 => {
            let high = data[end - digit_count..end - 16]
                .iter()
                .try_fold(0, |sum, byte| Some(sum * 10 + u64::from(char::from(*byte).to_digit(10)?)))?;
            i64::try_from(high * 10u64.pow(16) + parse_trailing_digits(trailing_bytes, 16)? as u64).ok()?
        }
        _ => return None,
    };
    let sign = -i64::from(is_negative);
    Some((magnitude ^ sign) - sign)
}

/// Parses the last `digit_count` bytes as digits, combining them in groups of two, four and eight.
#[inline(always)]
fn parse_trailing_digits(bytes: &[u8; 16], digit_count: usize) -> Option<i64> {
    let digits = (u8x16::from_array(*bytes) ^ u8x16::splat(b'0')) & build_suffix_mask(digit_count);
    if digits.min(u8x16::splat(9)).simd_eq(digits).to_bitmask() != 0xFFFF || cfg!(target_endian = "big") {
        return None;
    }
    let two_digit_groups: i16x8 = cast((cast::<_, u16x8>(digits) * u16x8::splat(10 << 8 | 1)) >> 8);
    let four_digit_groups = two_digit_groups.dot(cast([[100i16, 1]; 4]));
    let [high, low, ..] =
        i16x8::from_i32x8_saturate(cast([four_digit_groups; 2])).dot(cast([[10_000i16, 1]; 4])).to_array();
    Some(i64::from(high) * 100_000_000 + i64::from(low))
}

#[cfg(test)]
mod tests {
    use bstr::ByteSlice;

    use super::{parse_double_fast, parse_int_fast};

    #[test]
    fn fast_double_parser_matches_std() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut fast_path_count = 0;
        for _ in 0..500_000 {
            let alphabet = *random.choice(&[&b"0123456789"[..], b"0000000059", b"01234567890123456789-+.e "]).unwrap();
            let mut text: Vec<u8> = (0..80).map(|_| *random.choice(alphabet).unwrap()).collect();
            let len = random.usize(0..23);
            // Odd numbers just above 2^53 lie halfway between two doubles.
            if random.u8(..8) == 0 {
                text[20..36].copy_from_slice(((1u64 << 53) + random.u64(..1000)).to_string().as_bytes());
            }
            text[20 + random.usize(0..20)] = b'.';
            text[20] = if random.bool() { b'-' } else { text[20] };
            let Some(actual) = parse_double_fast(&text, 20, 20 + len) else { continue };
            let text = text[20..20 + len].to_str().unwrap();
            assert_eq!(Ok(actual.to_bits()), text.parse().map(f64::to_bits), "{text}");
            fast_path_count += 1;
        }
        assert!(fast_path_count > 200_000, "{fast_path_count}");
    }

    #[test]
    fn fast_int_parser_matches_std() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let alphabet: &[u8] = if random.bool() { b"0123456789" } else { b"0123456789012345678909-+./: \xb0\xff" };
            let mut text: Vec<u8> = (0..60).map(|_| *random.choice(alphabet).unwrap()).collect();
            text[0] = if random.bool() { b'-' } else { text[0] };
            let len = random.usize(0..22);
            let digits = text[..len].strip_prefix(b"-").unwrap_or(&text[..len]);
            let is_canonical = digits.len() <= 19 && digits.iter().all(u8::is_ascii_digit);
            let expected = if is_canonical { text[..len].to_str().unwrap().parse().ok() } else { None };
            let padded_text = [&text[40..], &text[..]].concat();
            assert_eq!(parse_int_fast(&padded_text, 20, 20 + len), expected, "{:?}", text[..len].as_bstr());
        }
    }
}
