//! Order-preserving encoding: encoded values compare bytewise in the same order as the values.
//!
//! The encoding is prefix-free, so a multi-column key is the concatenation of its columns. A descending key has every
//! byte inverted.
//!
//! ```text
//! NULL        00 if NULL is the lowest value, FF FF if it is the highest
//! string      its bytes, then 01; 00 01 02 become 02 xx, and FF becomes FF 00
//! integer     80+n (7F-n if negative), then n bytes:  0 = 80   300 = 82 01 2C   -2 = 7E FE
//! double      80, then its 8 bytes with the sign flipped (all bits, if it is negative)
//! decimal     80 for zero, else 81, the point's position, digit pairs + 2, 01; inverted if negative
//! timestamp   seconds, then nanoseconds, as integers; booleans and dates are integers too
//! ```

use crate::value::move_to_arena;
use std::borrow::Cow;

use bumpalo::Bump;
use core::fmt::NumBuffer;
use wide::u8x16;

use super::Key;
use crate::runtime::buffer::{Buffer, copy_unpadded, load_prefix};
use crate::value::{Decimal, Element, Timestamp, Type, Value, Vector};

pub(super) const TERMINATOR: u8 = 1;
const ESCAPE: u8 = 2;

/// Returns the mask to XOR with each encoded byte: 0xFF for a descending key, otherwise 0.
#[inline(always)]
pub fn get_invert_mask(key: &Key) -> u8 {
    0u8.wrapping_sub(key.descending.into())
}

/// Maximum size of an encoded value, excluding the bytes of its text.
pub const MAX_KEY_OVERHEAD_BYTES: usize = 11;

// Each `encode_*` function writes to the start of the padded slice `buffer`, and returns the encoded length.

#[inline(always)]
pub fn encode_null(key: &Key, buffer: &mut [u8]) -> usize {
    let is_lowest = key.nulls_first != key.descending;
    buffer[..2].fill(if is_lowest { get_invert_mask(key) } else { !get_invert_mask(key) });
    2 - usize::from(is_lowest)
}

#[inline(always)]
pub fn encode_int(invert_mask: u8, value: i64, buffer: &mut [u8]) -> usize {
    let value = value ^ i64::from(invert_mask as i8);
    let sign = value >> 63;
    let len = (((value ^ sign) << 1 | 1) as u64).ilog2().div_ceil(8);
    let buffer = &mut buffer[..9];
    buffer[0] = (0x80 + len as u8) ^ sign as u8;
    buffer[1..].copy_from_slice(&value.rotate_right(8 * len).to_be_bytes());
    1 + len as usize
}

#[inline(always)]
pub fn encode_double(invert_mask: u8, value: f64, buffer: &mut [u8]) -> usize {
    let bits = if value.is_nan() { f64::NAN.to_bits() } else { value.to_bits() };
    let ordered_bits = bits ^ ((bits as i64 >> 63) as u64 | 1 << 63);
    let buffer = &mut buffer[..9];
    buffer[0] = 0x80 ^ invert_mask;
    buffer[1..].copy_from_slice(&(ordered_bits ^ invert_mask as i8 as u64).to_be_bytes());
    9
}

/// Returns a bitmask of the bytes that must be escaped in a string key: 00, 01, 02 and FF.
#[inline(always)]
fn find_escaped_bytes(bytes: u8x16) -> u32 {
    let shifted = bytes + u8x16::splat(1);
    shifted.min(u8x16::splat(ESCAPE + 1)).simd_eq(shifted).to_bitmask()
}

/// Number of leading bytes of an encoded string before its first escape or terminator.
#[inline(always)]
fn find_unescaped_prefix_len(bytes: &[u8], invert_mask: u8) -> usize {
    let mut offset = 0;
    while let Some(&chunk) = bytes[offset..].first_chunk() {
        match find_escaped_bytes(u8x16::from_array(chunk) ^ u8x16::splat(invert_mask)) {
            0 => offset += 16,
            escape_mask => return offset + escape_mask.trailing_zeros() as usize,
        }
    }
    offset + bytes[offset..].iter().take_while(|byte| (*byte ^ invert_mask).wrapping_add(1) > ESCAPE + 1).count()
}

/// Encodes the first `len` bytes of `padded` as a string. Returns `None` if any of them must be escaped.
#[inline(always)]
pub fn encode_unescaped_text(invert_mask: u8, padded: &[u8], len: usize, buffer: &mut [u8]) -> Option<usize> {
    // Copies 16 bytes, and returns a bitmask of those that must be escaped.
    let mut copy_chunk = |offset: usize| {
        let bytes = u8x16::from_array(load_prefix(&padded[offset..]));
        buffer[offset..offset + 16].copy_from_slice(&(bytes ^ u8x16::splat(invert_mask)).to_array());
        find_escaped_bytes(bytes)
    };
    let unescaped_len = if len < 16 {
        copy_chunk(0).trailing_zeros() as usize
    } else {
        let mut offset = 0;
        loop {
            let run_len = (copy_chunk(offset) | copy_chunk(offset + 16) << 16).trailing_zeros() as usize;
            offset += run_len;
            if run_len < 32 || offset >= len {
                break offset;
            }
        }
    };
    buffer[len] = TERMINATOR ^ invert_mask;
    (unescaped_len >= len).then_some(len + 1)
}

/// Encodes `text` as a string without reading past its end. Returns `None` if any byte must be escaped.
#[inline(always)]
pub fn encode_unpadded_text(invert_mask: u8, text: &[u8], buffer: &mut [u8]) -> Option<usize> {
    let len = copy_unpadded(buffer, text);
    let is_unescaped = match (text.as_chunks::<16>().0, text.last_chunk::<16>()) {
        (chunks, Some(last_chunk)) => {
            chunks.iter().chain([last_chunk]).all(|&chunk| find_escaped_bytes(u8x16::from_array(chunk)) == 0)
        }
        _ if len >= 8 => {
            let halves: [[u8; 8]; 2] = [load_prefix(text), load_prefix(&text[len - 8..])];
            find_escaped_bytes(bytemuck::cast(halves)) == 0
        }
        _ => text.iter().all(|byte| byte.wrapping_add(1) > ESCAPE + 1),
    };
    invert_bytes(&mut buffer[..len], invert_mask != 0);
    buffer[len] = TERMINATOR ^ invert_mask;
    is_unescaped.then_some(len + 1)
}

#[inline(always)]
fn push_encoded(out: &mut Buffer, encode: impl FnOnce(&mut [u8]) -> usize) {
    let len = encode(out.spare_capacity(MAX_KEY_OVERHEAD_BYTES));
    out.advance(len);
}

#[inline(never)]
pub fn push_text(key: &Key, text: &[u8], out: &mut Buffer) {
    let start = out.len();
    if text.iter().fold(true, |is_unescaped, byte| is_unescaped & (byte.wrapping_add(1) > ESCAPE + 1)) {
        out.extend(text);
    } else {
        for &byte in text {
            match byte {
                ..=ESCAPE => out.extend(&[ESCAPE, byte]),
                0xFF => out.extend(&[0xFF, 0]),
                _ => out.push(byte),
            }
        }
    }
    out.push(TERMINATOR);
    invert_bytes(&mut out[start..], key.descending);
}

fn invert_bytes(bytes: &mut [u8], should_invert: bool) {
    if should_invert {
        for byte in bytes {
            *byte = !*byte;
        }
    }
}

fn push_decimal(key: &Key, value: Decimal, out: &mut Buffer) {
    let start = out.len();
    if value.unscaled() == 0 {
        return out.push(0x80 ^ get_invert_mask(key));
    }
    let mut digits = NumBuffer::new();
    let digits = crate::value::format_magnitude(value, &mut digits);
    out.extend(&[0x81, 0x80 + digits.len() as u8 - value.scale()]);
    for pair in digits.trim_end_matches('0').as_bytes().chunks(2) {
        out.push(2 + (pair[0] - b'0') * 10 + pair.get(1).map_or(0, |digit| digit - b'0'));
    }
    out.push(TERMINATOR);
    invert_bytes(&mut out[start..], key.descending != (value.unscaled() < 0));
}

#[inline]
pub fn push_value(key: &Key, value: &Value, out: &mut Buffer) {
    let push_int =
        |value: i64, out: &mut Buffer| push_encoded(out, |buffer| encode_int(get_invert_mask(key), value, buffer));
    match *value {
        Value::Null => push_encoded(out, |buffer| encode_null(key, buffer)),
        Value::Text(ref text) => push_text(key, text, out),
        Value::Int(value) => push_int(value, out),
        Value::Decimal(value) => push_decimal(key, value, out),
        Value::Float(value) => push_encoded(out, |buffer| encode_double(get_invert_mask(key), value.into(), buffer)),
        Value::Double(value) => push_encoded(out, |buffer| encode_double(get_invert_mask(key), value, buffer)),
        Value::Boolean(value) => push_int(value.into(), out),
        Value::Date(days) => push_int(days.into(), out),
        Value::Timestamp(value) => {
            push_int(value.seconds, out);
            push_int(value.nanos.into(), out);
        }
    }
}

/// Length of the first encoded value in `bytes`. This function is fastest if `bytes` is padded.
#[inline(always)]
pub fn find_encoded_len(key: &Key, bytes: &[u8]) -> usize {
    let invert_mask = get_invert_mask(key);
    if key.ty() == Type::String
        && let offset = find_unescaped_prefix_len(bytes, invert_mask)
        && bytes[offset] ^ invert_mask == TERMINATOR
    {
        return offset + 1;
    }
    let mut rest = bytes;
    decode_value(key, &mut rest);
    bytes.len() - rest.len()
}

#[inline(always)]
pub fn starts_with_null(key: &Key, bytes: &[u8]) -> bool {
    bytes[0] == get_invert_mask(key) || bytes.starts_with(&[!get_invert_mask(key); 2])
}

/// Decodes the first value in `bytes`, and advances `bytes` past it.
#[inline(always)]
pub fn decode_value<'a>(key: &Key, bytes: &mut &'a [u8]) -> Value<'a> {
    let invert_mask = get_invert_mask(key);
    if starts_with_null(key, bytes) {
        *bytes = &bytes[if bytes[0] == invert_mask { 1 } else { 2 }..];
        return Value::Null;
    }
    let mut decode_next_int = || decode_int(bytes) ^ i64::from(invert_mask as i8);
    match key.ty() {
        Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => Value::Int(decode_next_int()),
        Type::Boolean => Value::Boolean(decode_next_int() != 0),
        Type::Date => Value::Date(decode_next_int() as i32),
        Type::Timestamp => Value::Timestamp(Timestamp { seconds: decode_next_int(), nanos: decode_next_int() as u32 }),
        Type::Float => Value::Float(decode_double(bytes, invert_mask) as f32),
        Type::Double => Value::Double(decode_double(bytes, invert_mask)),
        Type::Decimal(parameters) => {
            let value = decode_decimal(bytes, invert_mask);
            Value::Decimal(parameters.and_then(|(_, scale)| value.with_scale(scale)).unwrap_or(value))
        }
        _ => Value::Text(decode_text(bytes, invert_mask)),
    }
}

/// Decodes the first value of each of `encoded_keys`, and advances each past it.
pub fn decode_column<'a>(key: &Key, encoded_keys: &mut [&'a [u8]], arena: &'a Bump) -> Vector<'a> {
    #[inline(always)]
    fn decode_each<'a, T: Element<'a>>(
        key: &Key,
        encoded_keys: &mut [&'a [u8]],
        decode: impl Fn(&mut &'a [u8]) -> T,
    ) -> Vector<'a> {
        let (row_count, mut nulls) = (encoded_keys.len(), Vec::new());
        let decode_row = |(row, bytes): (usize, &mut &'a [u8])| {
            if !starts_with_null(key, bytes) {
                return decode(bytes);
            }
            decode_value(key, bytes);
            nulls.resize(row_count, false);
            nulls[row] = true;
            T::default()
        };
        let elements = encoded_keys.iter_mut().enumerate().map(decode_row).collect();
        Vector::new(elements, nulls)
    }
    let invert_mask = get_invert_mask(key);
    let decode_next_int = |bytes: &mut &[u8]| decode_int(bytes) ^ i64::from(invert_mask as i8);
    match key.ty() {
        ty if ty.is_int() => decode_each(key, encoded_keys, decode_next_int),
        Type::Date => decode_each(key, encoded_keys, |bytes| decode_next_int(bytes) as i32),
        Type::String => {
            decode_each::<&[u8]>(key, encoded_keys, |bytes| move_to_arena(decode_text(bytes, invert_mask), arena))
        }
        ty => Vector::from_values(ty, encoded_keys.iter_mut().map(|bytes| decode_value(key, bytes)), arena),
    }
}

#[inline(always)]
pub(super) fn decode_int(bytes: &mut &[u8]) -> i64 {
    let sign = !(bytes[0] as i8 >> 7);
    let len = u32::from((bytes[0] ^ sign as u8) - 0x80);
    let payload = &bytes[1..];
    *bytes = &payload[len as usize..];
    match payload.first_chunk() {
        Some(&word) => {
            i64::from(sign).unbounded_shl(8 * len) | u64::from_be_bytes(word).unbounded_shr(64 - 8 * len) as i64
        }
        None => payload[..len as usize].iter().fold(sign.into(), |value, &byte| value << 8 | i64::from(byte)),
    }
}

fn decode_double(bytes: &mut &[u8], invert_mask: u8) -> f64 {
    let ordered_bits = u64::from_be_bytes(load_prefix(&bytes[1..])) ^ invert_mask as i8 as u64;
    *bytes = &bytes[9..];
    f64::from_bits(ordered_bits ^ ((!ordered_bits as i64 >> 63) as u64 | 1 << 63))
}

fn decode_decimal(bytes: &mut &[u8], invert_mask: u8) -> Decimal {
    if bytes[0] ^ invert_mask == 0x80 {
        *bytes = &bytes[1..];
        return 0.into();
    }
    let is_negative = bytes[0] ^ invert_mask < 0x80;
    let invert_mask = if is_negative { !invert_mask } else { invert_mask };
    let pair_count = bytes[2..].iter().take_while(|&byte| byte ^ invert_mask != TERMINATOR).count();
    let mut magnitude =
        bytes[2..][..pair_count].iter().fold(0, |sum, byte| sum * 100 + i128::from((byte ^ invert_mask) - 2));
    // The number of digits after the point. The last pair has a padding zero if the digit count is odd.
    let mut scale = 2 * pair_count as i32 - (i32::from(bytes[1] ^ invert_mask) - 0x80);
    if scale > 0 && ((bytes[1 + pair_count] ^ invert_mask) - 2).is_multiple_of(10) {
        (magnitude, scale) = (magnitude / 10, scale - 1);
    }
    if scale < 0 {
        (magnitude, scale) = (magnitude * 10i128.pow(scale.unsigned_abs()), 0);
    }
    *bytes = &bytes[3 + pair_count..];
    Decimal::new(if is_negative { -magnitude } else { magnitude }, scale as u8)
        .expect("an encoded decimal key is a valid decimal")
}

#[inline(always)]
fn decode_text<'a>(bytes: &mut &'a [u8], invert_mask: u8) -> Cow<'a, [u8]> {
    let unescaped_len = find_unescaped_prefix_len(bytes, invert_mask);
    if invert_mask == 0 && bytes[unescaped_len] == TERMINATOR {
        let text = &bytes[..unescaped_len];
        *bytes = &bytes[unescaped_len + 1..];
        return Cow::Borrowed(text);
    }
    Cow::Owned(decode_escaped_text(bytes, invert_mask))
}

fn decode_escaped_text(bytes: &mut &[u8], invert_mask: u8) -> Vec<u8> {
    let mut text = Vec::new();
    let mut read_byte = || bytes.split_off_first().map_or(TERMINATOR, |byte| byte ^ invert_mask);
    loop {
        match read_byte() {
            TERMINATOR => return text,
            ESCAPE => text.push(read_byte()),
            0xFF => text.push(!read_byte()),
            byte => text.push(byte),
        }
    }
}

/// Length of the common prefix of the padded keys `a` and `b`, up to `shorter_len`.
#[inline(always)]
pub fn common_prefix_len(a: &[u8], b: &[u8], shorter_len: usize) -> usize {
    let mut offset = 0;
    loop {
        let equal_mask = u8x16::from_array(load_prefix(&a[offset..]))
            .simd_eq(u8x16::from_array(load_prefix(&b[offset..])))
            .to_bitmask();
        let run_len = equal_mask.trailing_ones() as usize;
        // For short keys the first condition is always true, so the branch is predictable.
        if shorter_len <= offset + 16 || run_len < 16 {
            return (offset + run_len).min(shorter_len);
        }
        offset += 16;
    }
}

/// Compares two keys, each passed as a padded slice and a length.
#[inline(always)]
pub fn compare_keys((a, a_len): (&[u8], usize), (b, b_len): (&[u8], usize)) -> std::cmp::Ordering {
    let shorter_len = a_len.min(b_len);
    let offset = common_prefix_len(a, b, shorter_len);
    if offset == shorter_len { a_len.cmp(&b_len) } else { a[offset].cmp(&b[offset]) }
}

#[cfg(test)]
mod tests {
    use std::cmp::Ordering;

    use super::{compare_keys, decode_value, encode_unescaped_text, find_encoded_len, get_invert_mask, push_value};
    use crate::key::Key;
    use crate::runtime::buffer::Buffer;
    use crate::value::{Type, Value};

    fn generate_text(ty: Type, random: &mut fastrand::Rng) -> Vec<u8> {
        let int = random.i64(..) >> random.u32(0..64);
        match ty {
            Type::String => (0..random.usize(0..3) * 20 + random.usize(0..3))
                .map(|_| {
                    *random
                        .choice(b"\0\x01\x02\x03aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa\xfe\xff")
                        .unwrap()
                })
                .collect(),
            Type::BigInt => int.to_string().into(),
            Type::Double if random.u8(..8) == 0 => {
                (*random.choice(&["NaN", "Infinity", "-Infinity", "0"]).unwrap()).into()
            }
            Type::Double => format!("{}e{}", int | 1, random.i32(-300..280)).into(),
            Type::Decimal(_) => format!("{int}e{}", random.i32(-19..19)).into(),
            _ => format!("{:04}-01-02 03:04:05.{}", random.u32(1965..1975), random.u32(..200)).into(),
        }
    }

    #[test]
    fn encoding_preserves_order_and_round_trips() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..100_000 {
            let ty = *random
                .choice(&[Type::String, Type::BigInt, Type::Double, Type::UNBOUNDED_DECIMAL, Type::Timestamp])
                .unwrap();
            let key = Key { descending: random.bool(), nulls_first: random.bool(), ..Key::ascending(0, Some(ty)) };
            let texts = [(); 2].map(|()| Buffer::from(&generate_text(ty, &mut random)[..]));
            let values = texts
                .each_ref()
                .map(|text| if random.u8(..10) == 0 { Value::Null } else { crate::value::parse(ty, text).unwrap() });
            let [a, b] = [0, 1].map(|side| {
                let mut bytes = Buffer::default();
                match values[side] {
                    Value::Text(_)
                        if let Some(len) = encode_unescaped_text(
                            get_invert_mask(&key),
                            texts[side].padded(),
                            texts[side].len(),
                            bytes.spare_capacity(99),
                        ) =>
                    {
                        bytes.advance(len)
                    }
                    ref value => push_value(&key, value, &mut bytes),
                }
                let mut rest = &bytes[..];
                let decoded = decode_value(&key, &mut rest);
                assert_eq!((rest.len(), find_encoded_len(&key, bytes.padded())), (0, bytes.len()));
                assert!(
                    decoded.compare(&values[side]).map_or(decoded.is_null() && values[side].is_null(), Ordering::is_eq),
                    "{values:?}"
                );
                bytes
            });
            let expected = match values[0].compare(&values[1]) {
                Some(order) if key.descending => order.reverse(),
                Some(order) => order,
                None if key.nulls_first => values[1].is_null().cmp(&values[0].is_null()),
                None => values[0].is_null().cmp(&values[1].is_null()),
            };
            assert_eq!(compare_keys((a.padded(), a.len()), (b.padded(), b.len())), expected, "{key:?} {values:?}");
            assert_eq!(a.starts_with(&b), expected.is_eq(), "{key:?} {values:?}");
        }
    }
}
