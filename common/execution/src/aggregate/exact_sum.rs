//! Exact sums. No addition rounds, so the result does not depend on the order of the values.

use hpipe_core::runtime::buffer::{Buffer, load_prefix, read_length_prefixed, read_varint};
use hpipe_core::value::Decimal;
use num_bigint::{BigInt, Sign};

/// The radix of a sum's scale: ten for integers and decimals, two for doubles.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    Two = 2,
    Ten = 10,
}

/// The value `(small + overflow.large) / base^scale`. The struct takes 32 bytes, half a cache line.
pub struct Sum {
    small: i128,
    /// The value count in the high bits, and the scale in the low `SCALE_BITS` bits.
    count_and_scale: u64,
    overflow: Option<Box<Overflow>>,
}

#[derive(Default)]
struct Overflow {
    /// The part of the sum that overflowed `Sum::small`.
    large: BigInt,
    /// The non-finite values that have been added, as a bit set of `NAN`, `POSITIVE_INFINITY` and `NEGATIVE_INFINITY`.
    non_finite_flags: u8,
}

const SCALE_BITS: u32 = 12;
const NAN: u8 = 1;
const POSITIVE_INFINITY: u8 = 2;
const NEGATIVE_INFINITY: u8 = 4;

/// A normal double equals `mantissa * 2^(exponent_field - EXPONENT_BIAS)`, where `mantissa` is an integer.
const EXPONENT_BIAS: i32 = 1075;
const MANTISSA_BITS: u32 = 52;
/// Extra bits of scale, so that doubles up to `2^HEADROOM_BITS` times smaller than the double that set the scale need
/// no rescaling.
const HEADROOM_BITS: i32 = 20;

impl Sum {
    pub fn new(base: Base) -> Self {
        let scale = if base == Base::Two { MANTISSA_BITS as i32 + HEADROOM_BITS } else { 0 };
        Self { small: 0, count_and_scale: scale as u64, overflow: None }
    }

    pub fn count(&self) -> u64 {
        self.count_and_scale >> SCALE_BITS
    }

    fn scale(&self) -> i32 {
        (self.count_and_scale % (1 << SCALE_BITS)) as i32
    }

    fn set_scale(&mut self, scale: i32) {
        self.count_and_scale = self.count() << SCALE_BITS | scale as u64;
    }

    /// Adds the value `digits / 10^scale` to a `Base::Ten` sum.
    #[inline(always)]
    pub fn add_decimal(&mut self, digits: i128, scale: u8) {
        self.count_and_scale += 1 << SCALE_BITS;
        match self.small.checked_add(digits) {
            Some(sum) if self.scale() == i32::from(scale) => self.small = sum,
            _ => self.add_scaled(digits, scale.into(), Base::Ten),
        }
    }

    /// Adds `value_count` decimals of `scale` whose unscaled values have the sum `digits`.
    pub fn add_decimal_subtotal(&mut self, digits: i64, scale: u8, value_count: u64) {
        if value_count > 0 {
            self.add_decimal(digits.into(), scale);
            self.count_and_scale += (value_count - 1) << SCALE_BITS;
        }
    }

    #[inline(always)]
    pub fn add_double(&mut self, number: f64) {
        self.count_and_scale += 1 << SCALE_BITS;
        let bits = number.to_bits() as i64;
        let (exponent, sign) = ((bits >> MANTISSA_BITS) as i32 & 0x7FF, bits >> 63);
        let mantissa = bits & ((1 << MANTISSA_BITS) - 1) | 1 << MANTISSA_BITS;
        // Zeros are frequent and unpredictable, so they take the fast path too, without a branch.
        let (mantissa, shift) =
            std::hint::select_unpredictable(number == 0.0, (0, 0), (mantissa, exponent - EXPONENT_BIAS + self.scale()));
        match self.small.checked_add(i128::from((mantissa ^ sign) - sign) << (shift & 63)) {
            Some(sum) if (0..64).contains(&shift) && (exponent > 0) | (mantissa == 0) => self.small = sum,
            _ => self.add_double_slow(number),
        }
    }

    /// Adds `value_count` doubles whose exact sum is `parts[0] + parts[1]`.
    #[inline]
    pub fn add_subtotal(&mut self, parts: [f64; 2], value_count: u64) {
        // Trailing zero bits are removed from each mantissa, so that they do not increase the scale.
        for (mantissa, exponent, sign) in
            parts.map(num_traits::Float::integer_decode).into_iter().filter(|part| part.0 != 0)
        {
            let trailing_zeros = mantissa.trailing_zeros();
            let (digits, scale) = (
                i128::from(mantissa >> trailing_zeros) * i128::from(sign),
                -i32::from(exponent) - trailing_zeros as i32,
            );
            self.add_scaled(digits, scale, Base::Two);
        }
        self.count_and_scale += value_count << SCALE_BITS;
    }

    #[inline(never)]
    fn add_double_slow(&mut self, number: f64) {
        if !number.is_finite() {
            let flag = if number.is_nan() {
                NAN
            } else if number > 0.0 {
                POSITIVE_INFINITY
            } else {
                NEGATIVE_INFINITY
            };
            self.overflow.get_or_insert_default().non_finite_flags |= flag;
            return;
        }
        let (mantissa, exponent, sign) = num_traits::Float::integer_decode(number);
        let scale = -i32::from(exponent);
        let scale_with_headroom = (HEADROOM_BITS + scale).max(0);
        if self.small == 0 && self.overflow.is_none() {
            self.set_scale(scale_with_headroom);
        } else if scale > self.scale() {
            self.rescale(scale_with_headroom, Base::Two);
        }
        self.add_scaled((mantissa as i64 * i64::from(sign)).into(), scale, Base::Two);
    }

    #[inline]
    fn add_scaled(&mut self, digits: i128, scale: i32, base: Base) {
        if scale > self.scale() {
            self.rescale(scale, base);
        }
        match checked_scale_up(digits, self.scale() - scale, base).and_then(|digits| self.small.checked_add(digits)) {
            Some(sum) => self.small = sum,
            None => self.add_large(digits.into(), scale, base),
        }
    }

    fn rescale(&mut self, scale: i32, base: Base) {
        let scale_difference = scale - self.scale();
        self.set_scale(scale);
        if let Some(overflow) = &mut self.overflow {
            overflow.large *= BigInt::from(base as u32).pow(scale_difference as u32);
        }
        let small = std::mem::take(&mut self.small);
        match checked_scale_up(small, scale_difference, base) {
            Some(small) => self.small = small,
            None => self.add_large(small.into(), scale - scale_difference, base),
        }
    }

    /// Adds `digits / base^scale` to `Overflow::large`. Also moves `small` there, so that later values fit in `small`
    /// again.
    #[cold]
    fn add_large(&mut self, digits: BigInt, scale: i32, base: Base) {
        let scale_difference = (self.scale() - scale) as u32;
        let aligned_digits = if base == Base::Two {
            digits << scale_difference
        } else {
            digits * BigInt::from(10).pow(scale_difference)
        };
        self.overflow.get_or_insert_default().large += aligned_digits + std::mem::take(&mut self.small);
    }

    /// Returns the digits and scale if the digits fit in an `i64`. For `Base::Two`, trailing zero bits are removed
    /// first.
    #[inline(always)]
    pub fn to_i64(&self, base: Base) -> Option<(i64, i32)> {
        let trailing_zeros =
            if base == Base::Two { (self.small.trailing_zeros() as i32).min(self.scale()).min(127) } else { 0 };
        if self.overflow.is_some() {
            return None;
        }
        Some(((self.small >> trailing_zeros).try_into().ok()?, self.scale() - trailing_zeros))
    }

    #[inline(always)]
    pub fn serialize(&self, base: Base, out: &mut Buffer) {
        let encode_header = |scale: i32, non_finite_flags: u8, fits_i64: bool| {
            (scale as u64) << 4 | u64::from(non_finite_flags) << 1 | u64::from(fits_i64)
        };
        match self.to_i64(base) {
            Some((digits, scale)) if base == Base::Ten => {
                out.write_varints([self.count(), encode_header(scale, 0, true), (digits << 1 ^ digits >> 63) as u64]);
            }
            Some((digits, scale)) => {
                out.write_varints([self.count(), encode_header(scale, 0, true)]);
                out.extend(&digits.to_le_bytes());
            }
            None => {
                out.write_varints([self.count(), encode_header(self.scale(), self.non_finite_flags(), false)]);
                match &self.overflow {
                    None => out.write_length_prefixed(&self.small.to_le_bytes()),
                    Some(_) => out.write_length_prefixed(&self.to_big_int().to_signed_bytes_le()),
                }
            }
        }
    }

    /// Adds a sum that `serialize` wrote, and advances `serialized` past it.
    #[inline(always)]
    pub fn merge(&mut self, base: Base, serialized: &mut &[u8]) {
        self.count_and_scale += read_varint(serialized) << SCALE_BITS;
        let header = read_varint(serialized);
        let (scale, non_finite_flags) = ((header >> 4) as i32, (header >> 1) as u8 & 7);
        if self.small == 0 && self.overflow.is_none() && base == Base::Two {
            self.set_scale(scale);
        }
        if header & 1 == 1 {
            let digits = match base {
                Base::Two => i64::from_le_bytes(load_prefix(serialized.split_off(..8).unwrap_or_default())),
                Base::Ten => {
                    let zigzag = read_varint(serialized);
                    (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
                }
            };
            // Most groups have only one record.
            if self.small == 0 && self.overflow.is_none() && scale >= self.scale() {
                self.set_scale(scale);
                self.small = digits.into();
                return;
            }
            return self.add_scaled(digits.into(), scale, base);
        }
        let bytes = read_length_prefixed(serialized);
        match bytes.try_into() {
            Ok(small) => self.add_scaled(i128::from_le_bytes(small), scale, base),
            Err(_) => {
                self.add_scaled(0, scale, base);
                self.add_large(BigInt::from_signed_bytes_le(bytes), scale, base);
            }
        }
        if non_finite_flags != 0 {
            self.overflow.get_or_insert_default().non_finite_flags |= non_finite_flags;
        }
    }

    fn non_finite_flags(&self) -> u8 {
        self.overflow.as_ref().map_or(0, |overflow| overflow.non_finite_flags)
    }

    fn to_big_int(&self) -> BigInt {
        self.overflow.as_ref().map(|overflow| overflow.large.clone()).unwrap_or_default() + self.small
    }

    /// Returns a `Base::Ten` sum as a decimal, or `None` if it has more than 38 digits.
    #[inline]
    pub fn to_decimal(&self) -> Option<Decimal> {
        let digits = if self.overflow.is_none() { self.small } else { self.to_big_int().try_into().ok()? };
        Decimal::new(digits, self.scale() as u8)
    }

    /// Returns the double nearest to a `Base::Ten` sum.
    pub fn decimal_sum_to_double(&self) -> f64 {
        let parse_from_text =
            || fast_float2::parse(format!("{}e-{}", self.to_big_int(), self.scale())).unwrap_or(f64::NAN);
        self.to_decimal().map_or_else(parse_from_text, Decimal::to_double)
    }

    /// Returns the double nearest to a `Base::Two` sum.
    pub fn binary_sum_to_double(&self) -> f64 {
        let (rounded, exponent) = match self.non_finite_flags() {
            0 if let Some((digits, scale)) = self.to_i64(Base::Two) => (digits as f64, -scale),
            0 if self.overflow.is_none() => (self.small as f64, -self.scale()),
            0 => {
                let total = self.to_big_int();
                let dropped_bits = total.bits().saturating_sub(100);
                // Correct rounding needs only a sticky bit, which is set if any dropped bit is set.
                let sticky_bit = total.trailing_zeros().is_some_and(|trailing_zeros| trailing_zeros < dropped_bits);
                let high_bits =
                    u128::try_from(total.magnitude() >> dropped_bits).unwrap_or_default() | u128::from(sticky_bit);
                (
                    if total.sign() == Sign::Minus { -(high_bits as f64) } else { high_bits as f64 },
                    dropped_bits as i32 - self.scale(),
                )
            }
            POSITIVE_INFINITY => return f64::INFINITY,
            NEGATIVE_INFINITY => return f64::NEG_INFINITY,
            _ => return f64::NAN,
        };
        // Scale in two exact multiplications, because 2^-1074 is subnormal and `power_of_two` cannot represent it.
        let power_of_two = |exponent: i32| f64::from_bits(((1023 + exponent) as u64) << MANTISSA_BITS);
        rounded * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2)
    }
}

/// Returns `digits * base^scale_difference`, or `None` on overflow.
#[inline]
fn checked_scale_up(digits: i128, scale_difference: i32, base: Base) -> Option<i128> {
    match base {
        _ if digits == 0 || scale_difference == 0 => Some(digits),
        Base::Two => {
            ((scale_difference as u32) < digits.unsigned_abs().leading_zeros()).then(|| digits << scale_difference)
        }
        Base::Ten => digits.checked_mul(10i128.checked_pow(scale_difference as u32)?),
    }
}

#[cfg(test)]
mod tests {
    use super::{Base, Sum};
    use hpipe_core::runtime::buffer::Buffer;

    #[test]
    fn doubles_of_any_magnitude_cancel_exactly_for_any_partitioning() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..3000 {
            let center_exponent = random.u64(..2047);
            let exponent_range = 1 << random.u32(..12);
            let mut random_double = || {
                f64::from_bits(
                    random.u64(..) & !(0x7FF << 52)
                        | (center_exponent + random.u64(..exponent_range)).saturating_sub(exponent_range / 2).min(2046)
                            << 52,
                )
            };
            let expected_sum = random_double();
            let mut numbers: Vec<f64> = (0..20)
                .map(|_| random_double())
                .flat_map(|number| [number, -number, 0.0])
                .chain([expected_sum])
                .collect();
            random.shuffle(&mut numbers);
            let mut total = Sum::new(Base::Two);
            let mut serialized = Buffer::default();
            for part in numbers.chunks(random.usize(1..70)) {
                let mut sum = Sum::new(Base::Two);
                part.iter().for_each(|&number| sum.add_double(number));
                serialized.clear();
                sum.serialize(Base::Two, &mut serialized);
                total.merge(Base::Two, &mut &serialized[..]);
            }
            assert_eq!((total.binary_sum_to_double(), total.count()), (expected_sum, 61));
        }
    }
}
