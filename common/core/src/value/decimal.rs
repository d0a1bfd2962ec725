//! Fixed-point decimals of up to 38 digits.

use std::cmp::Ordering;

use num_bigint::BigInt;

pub const MAX_PRECISION: u8 = 38;

const POWERS_OF_TEN: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// The number `unscaled / 10^scale`. The layout is packed, so that a `Value` stays small.
#[derive(Debug, Clone, Copy)]
#[repr(Rust, packed(8))]
pub struct Decimal {
    unscaled: i128,
    scale: u8,
}

impl From<i64> for Decimal {
    #[inline]
    fn from(value: i64) -> Self {
        Self { unscaled: value.into(), scale: 0 }
    }
}

impl Decimal {
    /// `None` if the number needs more than 38 digits.
    #[inline]
    pub fn new(unscaled: i128, scale: u8) -> Option<Self> {
        let fits =
            unscaled.unsigned_abs() < POWERS_OF_TEN[usize::from(MAX_PRECISION)] as u128 && scale <= MAX_PRECISION;
        fits.then_some(Self { unscaled, scale })
    }

    #[inline]
    pub fn unscaled(self) -> i128 {
        self.unscaled
    }

    #[inline]
    pub fn scale(self) -> u8 {
        self.scale
    }

    /// Parses `-1.50` or `1e-3`. Rounds half away from zero to `target_scale` if that is set; otherwise never rounds.
    pub fn parse(text: &[u8], target_scale: Option<u8>) -> Option<Self> {
        let (is_negative, text) = split_sign(text);
        let (mantissa, exponent) = match text.iter().position(|byte| matches!(byte, b'e' | b'E')) {
            Some(offset) => (&text[..offset], std::str::from_utf8(&text[offset + 1..]).ok()?.parse::<i16>().ok()?),
            None => (text, 0),
        };
        let (integer, fraction) = split_at_decimal_point(mantissa)?;
        let source_scale = fraction.len() as i64 - i64::from(exponent);
        let all_digits = || integer.iter().chain(fraction).map(|digit| digit - b'0');
        if integer.len() + fraction.len() <= 18 && (0..=18).contains(&source_scale) {
            let unscaled = all_digits().fold(0, |sum, digit| sum * 10 + i64::from(digit));
            let exact = Self {
                unscaled: i128::from(if is_negative { -unscaled } else { unscaled }),
                scale: source_scale as u8,
            };
            return target_scale.map_or(Some(exact), |target_scale| exact.with_scale(target_scale));
        }
        let significant_digits = all_digits().skip_while(|&digit| digit == 0).count() as i64;
        let scale = target_scale.map_or_else(
            || {
                // Drop trailing zeros only if the number would otherwise exceed `MAX_PRECISION`.
                let trailing_zeros = all_digits().rev().take_while(|&digit| digit == 0).count() as i64;
                let excess_digits = (significant_digits.max(source_scale) - i64::from(MAX_PRECISION)).max(0);
                (source_scale - if significant_digits == 0 { excess_digits } else { excess_digits.min(trailing_zeros) })
                    .max(0)
            },
            i64::from,
        );
        let retained_digits = (integer.len() + fraction.len()) as i64 - (source_scale - scale);
        let mut unscaled = all_digits()
            .chain(std::iter::repeat(0))
            .take(retained_digits.max(0) as usize)
            .try_fold(0i128, |sum, digit| sum.checked_mul(10)?.checked_add(digit.into()))?;
        if retained_digits >= 0 && all_digits().nth(retained_digits as usize).is_some_and(|digit| digit >= 5) {
            unscaled = unscaled.checked_add(1)?;
        }
        Self::new(if is_negative { -unscaled } else { unscaled }, u8::try_from(scale).ok()?)
    }

    /// Rescales to `scale` by padding with zeros or rounding half away from zero. `None` on overflow.
    #[inline]
    pub fn with_scale(self, scale: u8) -> Option<Self> {
        if scale == self.scale {
            return Some(self);
        }
        let factor = *POWERS_OF_TEN.get(usize::from(scale.abs_diff(self.scale)))?;
        if scale >= self.scale {
            return Self::new(self.unscaled.checked_mul(factor)?, scale);
        }
        Self::new((self.unscaled + self.unscaled.signum() * (factor / 2)) / factor, scale)
    }

    /// Rounds to `target_scale` fractional digits; a negative `target_scale` rounds to tens, hundreds and so on. Ties
    /// round to even if `to_even`, and otherwise away from zero.
    pub fn round(self, target_scale: i64, to_even: bool) -> Option<Self> {
        let scale = target_scale.clamp(0, MAX_PRECISION.into()) as u8;
        let dropped_digits = i64::from(self.scale).saturating_sub(target_scale);
        let Some(&factor) = POWERS_OF_TEN.get(dropped_digits.max(0) as usize) else { return Self::new(0, scale) };
        if dropped_digits <= 0 {
            return self.with_scale(scale);
        }
        let (quotient, remainder) = (self.unscaled / factor, (self.unscaled % factor).abs());
        let rounds_up = remainder > factor / 2 || (remainder == factor / 2 && (!to_even || quotient % 2 != 0));
        let quotient = quotient + self.unscaled.signum() * i128::from(rounds_up);
        Self::new(quotient.checked_mul(POWERS_OF_TEN[(-target_scale).max(0) as usize])?, scale)
    }

    /// The quotient with `scale` fractional digits, rounded half away from zero. `other` must not be zero.
    pub fn checked_div(self, other: Self, scale: u8) -> Option<Self> {
        // Only the difference of the two powers of ten matters, so one operand keeps its scale.
        let shifts = [(scale + other.scale).saturating_sub(self.scale), self.scale.saturating_sub(scale + other.scale)];
        let shift_up =
            |number: Self, shift: u8| number.unscaled.abs().checked_mul(*POWERS_OF_TEN.get(usize::from(shift))?);
        let quotient = match shift_up(self, shifts[0]).zip(shift_up(other, shifts[1])) {
            Some((dividend, divisor)) => {
                let rounded_dividend = dividend as u128 + divisor as u128 / 2;
                match (u64::try_from(rounded_dividend), u64::try_from(divisor)) {
                    (Ok(dividend), Ok(divisor)) => (dividend / divisor).into(),
                    _ => (rounded_dividend / divisor as u128) as i128,
                }
            }
            None => {
                let [dividend, divisor] = [(self, shifts[0]), (other, shifts[1])]
                    .map(|(number, shift)| number.unscaled.abs() * BigInt::from(10).pow(shift.into()));
                i128::try_from((dividend + &divisor / 2) / divisor).ok()?
            }
        };
        Self::new(quotient * self.unscaled.signum() * other.unscaled.signum(), scale)
    }

    /// The number of digits in the unscaled value, or the scale if that is larger.
    pub fn precision(self) -> u8 {
        (self.unscaled().unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1).max(self.scale)
    }

    pub fn fits_precision(self, precision: u8) -> bool {
        self.unscaled.abs() < POWERS_OF_TEN[usize::from(precision)]
    }

    /// Removes trailing zeros from the fraction, without changing the numeric value.
    #[must_use]
    pub fn strip_trailing_zeros(mut self) -> Self {
        while self.scale > 0 && self.unscaled % 10 == 0 {
            self = Self { unscaled: self.unscaled / 10, scale: self.scale - 1 };
        }
        self
    }

    /// The integer part, truncated toward zero.
    pub fn integer_part(self) -> i128 {
        self.unscaled / POWERS_OF_TEN[usize::from(self.scale)]
    }

    #[inline]
    pub fn compare(self, other: Self) -> Ordering {
        match self.align_scales(other) {
            Some((a, b, _)) => a.cmp(&b),
            // The operand that overflowed during rescaling has the larger magnitude.
            None if self.scale < other.scale => self.unscaled().cmp(&0),
            None => 0.cmp(&other.unscaled()),
        }
    }

    #[inline]
    fn align_scales(self, other: Self) -> Option<(i128, i128, u8)> {
        if self.scale == other.scale {
            return Some((self.unscaled, other.unscaled, self.scale));
        }
        let scale = self.scale.max(other.scale);
        let rescale = |number: Self| number.unscaled.checked_mul(POWERS_OF_TEN[usize::from(scale - number.scale)]);
        Some((rescale(self)?, rescale(other)?, scale))
    }

    pub fn checked_add(self, other: Self) -> Option<Self> {
        let (a, b, scale) = self.align_scales(other)?;
        Self::new(a.checked_add(b)?, scale)
    }

    pub fn checked_mul(self, other: Self) -> Option<Self> {
        Self::new(self.unscaled.checked_mul(other.unscaled)?, self.scale + other.scale)
    }

    pub fn checked_rem(self, other: Self) -> Option<Self> {
        let (a, b, scale) = self.align_scales(other)?;
        Self::new(a.checked_rem(b)?, scale)
    }

    /// The integer part of the quotient.
    pub fn checked_div_integer(self, other: Self) -> Option<i64> {
        let (a, b, _) = self.align_scales(other)?;
        a.checked_div(b)?.try_into().ok()
    }

    #[must_use]
    pub fn negate(self) -> Self {
        Self { unscaled: -self.unscaled, ..self }
    }

    /// The nearest double.
    pub fn to_double(self) -> f64 {
        if self.unscaled.unsigned_abs() < 1 << 53 && self.scale <= 18 {
            // `unscaled` and `10^scale` are exact as doubles, so the quotient is rounded only once.
            return self.unscaled as i64 as f64 / POWERS_OF_TEN[usize::from(self.scale)] as i64 as f64;
        }
        fast_float2::parse(format!("{}e-{}", self.unscaled(), self.scale)).expect("digits and an exponent are a number")
    }
}

/// Strips an optional sign from `text`. Returns whether it was `-`, and the remaining text.
pub(super) fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    }
}

/// Splits `text` into the digits before and after the decimal point. There must be at least one digit.
pub(super) fn split_at_decimal_point(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (integer, rest) = text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let fraction = if rest.is_empty() { rest } else { rest.strip_prefix(b".")? };
    (integer.len() + fraction.len() > 0 && fraction.iter().all(u8::is_ascii_digit)).then_some((integer, fraction))
}
