//! Formats values as text, as Hive does.

use std::borrow::Cow;

use core::fmt::NumBuffer;

use super::time::to_year_month_day;
use super::{Decimal, Timestamp, Value};
use crate::runtime::buffer::{Buffer, copy_unpadded};

/// Prints the finite `number` with the same digits as `Value::print`.
pub fn print_without_exponent(number: f64, out: &mut Buffer) {
    out.extend(format!("{number}{}", if number.fract() == 0.0 { ".0" } else { "" }).as_bytes());
}

impl<'a> Value<'a> {
    /// Appends the value's text to `out`. NULL appends nothing.
    #[inline(always)]
    pub fn print(&self, out: &mut Buffer) {
        if let Self::Int(value) = *self { print_int(value, out) } else { self.print_general(out) }
    }

    fn print_general(&self, out: &mut Buffer) {
        match *self {
            Self::Null => {}
            Self::Text(ref text) => out.extend(text),
            Self::Int(value) => print_int(value, out),
            Self::Decimal(value) => print_decimal(value, out),
            Self::Float(value) => print_float(zmij::Buffer::new().format(value), value.into(), out),
            Self::Double(value) => print_double(value, out),
            Self::Boolean(value) => out.extend(if value { b"true" } else { b"false" }),
            Self::Date(days) => print_date(days, out),
            Self::Timestamp(value) => print_timestamp(value, out),
        }
    }

    /// The value's text, or `None` for NULL.
    #[inline]
    pub fn into_text(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text),
            other => {
                let mut text = Buffer::default();
                other.print(&mut text);
                Some(Cow::Owned(text.to_vec()))
            }
        }
    }
}

/// A decimal's digits, without sign or point.
pub fn format_magnitude(value: Decimal, digits: &mut NumBuffer<u128>) -> &str {
    value.unscaled().unsigned_abs().format_into(digits)
}

pub const MAX_INT_TEXT_BYTES: usize = 20;
const TEN_POW_8: u64 = 10u64.pow(8);
const ASCII_ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

/// Writes `value` to the start of `buffer`, which must have at least 32 bytes, and returns the length. Digits are
/// written in groups of eight, with no branch on the digit count within a group.
#[inline(always)]
pub fn write_int_text(value: i64, buffer: &mut [u8]) -> usize {
    let (sign_len, magnitude) = (usize::from(value < 0), value.unsigned_abs());
    let buffer: &mut [u8; 32] = buffer.first_chunk_mut().expect("buffers are padded");
    buffer[0] = b'-';
    let mut write_leading_group = |number: u64| {
        let digits = to_eight_digits(number as u32);
        let leading_zero_count = (digits | 1 << 56).trailing_zeros() / 8;
        buffer[sign_len..][..8].copy_from_slice(&((digits | ASCII_ZEROS) >> (8 * leading_zero_count)).to_le_bytes());
        sign_len + 8 - leading_zero_count as usize
    };
    if magnitude < TEN_POW_8 {
        return write_leading_group(magnitude);
    }
    let mut len = write_leading_group(if magnitude < TEN_POW_8 * TEN_POW_8 {
        magnitude / TEN_POW_8
    } else {
        magnitude / (TEN_POW_8 * TEN_POW_8)
    });
    let mut write_group = |number: u64| {
        buffer[len..][..8].copy_from_slice(&(to_eight_digits((number % TEN_POW_8) as u32) | ASCII_ZEROS).to_le_bytes());
        len += 8;
    };
    if magnitude >= TEN_POW_8 * TEN_POW_8 {
        write_group(magnitude / TEN_POW_8);
    }
    write_group(magnitude);
    len
}

/// The eight decimal digits of `number`, one in each byte, with the most significant digit in the lowest byte.
#[inline(always)]
fn to_eight_digits(number: u32) -> u64 {
    static FOUR_DIGIT_TABLE: [u32; 10_000] = {
        let (mut table, mut n) = ([0; 10_000], 0);
        while n < 10_000 {
            table[n as usize] = (n / 1000) | (n / 100 % 10) << 8 | (n / 10 % 10) << 16 | (n % 10) << 24;
            n += 1;
        }
        table
    };
    u64::from(FOUR_DIGIT_TABLE[(number / 10_000) as usize])
        | u64::from(FOUR_DIGIT_TABLE[(number % 10_000) as usize]) << 32
}

#[inline(always)]
fn print_int(value: i64, out: &mut Buffer) {
    let len = write_int_text(value, out.spare_capacity(MAX_INT_TEXT_BYTES));
    out.advance(len);
}

#[inline]
fn print_decimal(value: Decimal, out: &mut Buffer) {
    if let (0, Ok(integer)) = (value.scale(), value.unscaled().try_into()) {
        return print_int(integer, out);
    }
    if value.unscaled() < 0 {
        out.push(b'-');
    }
    let mut digits = NumBuffer::new();
    let digits = format_magnitude(value, &mut digits);
    print_with_point(digits.as_bytes(), digits.len() as isize - isize::from(value.scale()), out);
}

/// Fast path for a decimal of at most 18 digits with a scale of at most 8. Returns the length written to `buffer`, or
/// `None` for any other value.
#[inline(always)]
pub fn write_decimal_fast(super::Decimal64 { unscaled, scale }: super::Decimal64, buffer: &mut [u8]) -> Option<usize> {
    let (scale, magnitude, sign_len) = (usize::from(scale), unscaled.unsigned_abs(), usize::from(unscaled < 0));
    let divisor = *[1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, TEN_POW_8].get(scale)?;
    if magnitude >= 10u64.pow(18) {
        return None;
    }
    // A constant divisor needs no division instruction, and most decimals have a scale of 2.
    let integer = if scale == 2 { magnitude / 100 } else { magnitude / divisor };
    buffer[0] = b'-';
    let len = sign_len + write_int_text(integer as i64, &mut buffer[sign_len..]);
    buffer[len] = b'.';
    let fraction =
        (to_eight_digits((magnitude - integer * divisor) as u32) | ASCII_ZEROS).unbounded_shr(8 * (8 - scale as u32));
    buffer[len + 1..][..8].copy_from_slice(&fraction.to_le_bytes());
    Some(len + scale + usize::from(scale > 0))
}

/// Prints `digits` with a decimal point after the first `point_offset` of them, adding zeros as needed.
fn print_with_point(digits: &[u8], point_offset: isize, out: &mut Buffer) {
    let (integer, fraction) = digits.split_at(point_offset.clamp(0, digits.len() as isize) as usize);
    out.extend_short(if integer.is_empty() { b"0" } else { integer });
    (digits.len() as isize..point_offset).for_each(|_| out.push(b'0'));
    if !fraction.is_empty() {
        out.push(b'.');
        (point_offset..0).for_each(|_| out.push(b'0'));
        out.extend_short(fraction);
    }
}

#[inline(always)]
fn print_double(value: f64, out: &mut Buffer) {
    match write_double_fast(value, out.spare_capacity(MAX_INT_TEXT_BYTES)) {
        Some(len) => out.advance(len),
        None => print_float(zmij::Buffer::new().format(value), value, out),
    }
}

/// Fast path for a double with at most eight fractional digits and no exponent, which covers most data. Returns the
/// length written to `buffer`. No two 15-digit numbers parse to the same double, so digits that round-trip are the
/// shortest representation.
#[inline(always)]
pub fn write_double_fast(value: f64, buffer: &mut [u8]) -> Option<usize> {
    let (magnitude, sign_len) = (value.abs(), usize::from(value.is_sign_negative()));
    let scaled = (magnitude * TEN_POW_8 as f64 + 0.5) as i64;
    let has_no_exponent = (1e-3..1e7).contains(&magnitude) | (magnitude == 0.0);
    if !has_no_exponent || scaled as f64 / TEN_POW_8 as f64 != magnitude {
        return None;
    }
    let (integer, fraction) = (scaled as u64 / TEN_POW_8, to_eight_digits((scaled as u64 % TEN_POW_8) as u32));
    buffer[0] = b'-';
    let point_offset = sign_len + write_int_text(integer as i64, &mut buffer[sign_len..]);
    buffer[point_offset] = b'.';
    buffer[point_offset + 1..][..8].copy_from_slice(&(fraction | ASCII_ZEROS).to_le_bytes());
    Some(point_offset + 9 - (fraction | 1).leading_zeros() as usize / 8)
}

/// Formats the shortest round-trip digits as Java does: `100.0`, `0.001`, `1.0E7`, `9.9E-4`.
fn print_float(shortest_text: &str, value: f64, out: &mut Buffer) {
    if (1e-3..1e7).contains(&value.abs()) {
        return out.extend_short(shortest_text.as_bytes());
    }
    if value.is_nan() {
        return out.extend(b"NaN");
    }
    if value.is_sign_negative() {
        out.push(b'-');
    }
    if value.is_infinite() || value == 0.0 {
        return out.extend(if value == 0.0 { b"0.0" } else { b"Infinity" });
    }
    let text = shortest_text.as_bytes().trim_prefix(b"-");
    // An exponent has at most a sign and three digits.
    let exponent_offset = (text.len().saturating_sub(5)..text.len()).find(|&offset| text[offset] == b'e');
    let (mantissa, exponent) = text.split_at(exponent_offset.unwrap_or(text.len()));
    let exponent_magnitude =
        exponent.iter().filter(|byte| byte.is_ascii_digit()).fold(0, |sum, digit| sum * 10 + isize::from(digit - b'0'));
    let integer_len = mantissa.iter().position(|&byte| byte == b'.').unwrap_or(mantissa.len());
    let mut all_digits = [0; 32];
    let fraction = mantissa.get(integer_len + 1..).unwrap_or_default();
    let digit_count = copy_unpadded(&mut all_digits, &mantissa[..integer_len])
        + copy_unpadded(&mut all_digits[integer_len..], fraction);
    let all_digits = &all_digits[..digit_count];
    let leading_zero_count = all_digits.iter().take_while(|&&digit| digit == b'0').count();
    let trailing_zero_count = all_digits.iter().rev().take_while(|&&digit| digit == b'0').count();
    let digits = &all_digits[leading_zero_count..digit_count - trailing_zero_count];
    let point_offset = integer_len as isize - leading_zero_count as isize
        + if exponent.contains(&b'-') { -exponent_magnitude } else { exponent_magnitude };
    let is_fixed_notation = (-2..=7).contains(&point_offset);
    let output_point = if is_fixed_notation { point_offset } else { 1 };
    print_with_point(digits, output_point, out);
    if digits.len() as isize <= output_point {
        out.extend(b".0");
    }
    if !is_fixed_notation {
        out.push(b'E');
        Value::Int(point_offset as i64 - 1).print(out);
    }
}

#[inline]
pub fn print_date(days: i32, out: &mut Buffer) {
    let len = write_date_text(to_yyyymmdd(days), out.spare_capacity(MAX_INT_TEXT_BYTES));
    out.advance(len);
}

/// Converts days since 1970 to a YYYYMMDD integer, such as 20240131.
#[inline(always)]
pub fn to_yyyymmdd(days: i32) -> u32 {
    let [year, month, day] = to_year_month_day(days);
    year % 10_000 * 10_000 + month * 100 + day
}

#[inline(always)]
pub fn write_date_text(yyyymmdd: u32, buffer: &mut [u8]) -> usize {
    const DASHES: u64 = u64::from_le_bytes(*b"0000-00-");
    let digits = to_eight_digits(yyyymmdd);
    buffer[..8].copy_from_slice(&(digits & 0xFFFF_FFFF | (digits >> 32 & 0xFFFF) << 40 | DASHES).to_le_bytes());
    buffer[8..10].copy_from_slice(&((digits >> 48) as u16 | u16::from_le_bytes(*b"00")).to_le_bytes());
    10
}

/// Writes `value` to `buffer` without its fractional seconds, and returns the length.
#[inline(always)]
pub fn write_timestamp_text(value: Timestamp, buffer: &mut [u8]) -> usize {
    let (len, second) = (write_date_text(to_yyyymmdd(value.epoch_days()), buffer), value.second_of_day() as u32);
    let digits = to_eight_digits(second / 3600 * 10_000 + second / 60 % 60 * 100 + second % 60);
    let [_, _, h0, h1, m0, m1, s0, s1] = (digits | ASCII_ZEROS).to_le_bytes();
    buffer[len..][..9].copy_from_slice(&[b' ', h0, h1, b':', m0, m1, b':', s0, s1]);
    len + 9
}

fn print_timestamp(value: Timestamp, out: &mut Buffer) {
    let len = write_timestamp_text(value, out.spare_capacity(MAX_INT_TEXT_BYTES));
    out.advance(len);
    if value.nanos > 0 {
        out.extend(format!(".{:09}", value.nanos).trim_end_matches('0').as_bytes());
    }
}

/// Formats `bits` as a UUID, with hyphens.
pub fn format_uuid(bits: u128) -> String {
    let hex = format!("{bits:032x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

#[cfg(test)]
mod tests {
    use super::{Buffer, print_int, write_double_fast};

    #[test]
    fn fast_double_formatter_matches_std() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut buffer = [0; 64];
        let mut fast_path_count = 0;
        for _ in 0..300_000 {
            let source_text = format!("{}e-{}", random.i64(..) >> random.u32(8..64), random.u32(0..11));
            let value: f64 = source_text.parse().unwrap();
            let Some(len) = write_double_fast(value, &mut buffer) else { continue };
            assert_eq!(&buffer[..len], format!("{value:?}").as_bytes());
            fast_path_count += 1;
        }
        assert!(fast_path_count > 100_000, "{fast_path_count}");
    }

    #[test]
    fn fast_int_formatter_matches_std() {
        let mut random = fastrand::Rng::with_seed(5);
        let near_powers_of_ten = (0..19).flat_map(|power| [-1, 0, 1].map(|delta| 10i64.pow(power) + delta));
        let random_values = (0..200_000).map(|_| random.i64(..) >> random.u32(0..64));
        for value in
            near_powers_of_ten.chain(random_values).flat_map(|value| [value, !value]).chain([i64::MIN, i64::MAX])
        {
            let mut text = Buffer::default();
            print_int(value, &mut text);
            assert_eq!(&text[..], value.to_string().as_bytes());
        }
    }
}
