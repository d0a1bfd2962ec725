//! Variance, covariance and regression aggregates. They are computed from exact sums of values and of products, and
//! rounded once, so results do not depend on row order, and lose no precision to cancellation if the mean is large.

use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::{Buffer, read_length_prefixed, read_varint};
use hpipe_core::value::{Value, Vector};
use num_bigint::BigInt;
use num_traits::{Float, ToPrimitive, Zero};

use super::accumulator::{Accumulator, SerializedState, Signature, for_each_serialized_state};

/// The index of the limb whose lowest bit has the value 1.
const UNIT_LIMB: usize = EXPONENT_BIAS / LIMB_BITS;
/// Every product of two doubles is an integer multiple of `2^-EXPONENT_BIAS`.
const EXPONENT_BIAS: usize = 2176;
const LIMB_BITS: usize = 64;

/// One fixed-point sum per group, in base 2^64. Limbs are `i128`, so carries need no propagation. All groups store the
/// same limb range, `first_limb..first_limb + width`, which grows to cover every value added.
#[derive(Default)]
struct WideSums {
    group_count: usize,
    first_limb: usize,
    limbs_per_group: usize,
    limbs: Vec<i128>,
}

/// A finite double, as `mantissa * 2^exponent`.
#[derive(Clone, Copy)]
struct DecodedDouble {
    mantissa: i64,
    exponent: i32,
}

const ONE: DecodedDouble = DecodedDouble { mantissa: 1, exponent: 0 };

#[inline(always)]
fn decode_double(number: f64) -> DecodedDouble {
    let (mantissa, exponent, sign) = number.integer_decode();
    DecodedDouble { mantissa: mantissa as i64 * i64::from(sign), exponent: exponent.into() }
}

impl WideSums {
    #[inline(always)]
    fn add_product(&mut self, group: usize, a: DecodedDouble, b: DecodedDouble) {
        let product = i128::from(a.mantissa) * i128::from(b.mantissa);
        let bit_offset = (a.exponent + b.exponent + EXPONENT_BIAS as i32) as usize;
        if product != 0 {
            let shift = bit_offset % LIMB_BITS;
            let limbs = self.get_limbs_mut(group, bit_offset / LIMB_BITS, 3);
            let high = product >> (LIMB_BITS - shift);
            limbs[0] += i128::from((product as u64) << shift);
            limbs[1] += i128::from(high as u64);
            limbs[2] += high >> LIMB_BITS;
        }
    }

    #[inline(always)]
    fn add_integer(&mut self, group: usize, number: i64) {
        self.get_limbs_mut(group, UNIT_LIMB, 1)[0] += i128::from(number);
    }

    #[inline(always)]
    fn get_limbs_mut(&mut self, group: usize, start: usize, len: usize) -> &mut [i128] {
        if start < self.first_limb || start + len > self.first_limb + self.limbs_per_group {
            self.widen(start, len);
        }
        &mut self.limbs[group * self.limbs_per_group + start - self.first_limb..][..len]
    }

    #[cold]
    fn widen(&mut self, start: usize, len: usize) {
        let old_first_limb = if self.limbs_per_group == 0 { start } else { self.first_limb };
        let first_limb = start.min(old_first_limb);
        let limbs_per_group = (start + len).max(old_first_limb + self.limbs_per_group) - first_limb;
        let mut limbs = vec![0; self.group_count * limbs_per_group];
        for (group, group_limbs) in limbs.chunks_mut(limbs_per_group).enumerate() {
            group_limbs[old_first_limb - first_limb..][..self.limbs_per_group].copy_from_slice(self.get_limbs(group));
        }
        (self.first_limb, self.limbs_per_group, self.limbs) = (first_limb, limbs_per_group, limbs);
    }

    fn resize(&mut self, group_count: usize) {
        self.group_count = group_count;
        if group_count == 0 {
            self.limbs_per_group = 0;
        }
        self.limbs.resize(group_count * self.limbs_per_group, 0);
    }

    fn get_limbs(&self, group: usize) -> &[i128] {
        &self.limbs[group * self.limbs_per_group..][..self.limbs_per_group]
    }

    /// Returns the index of the lowest nonzero limb of `group`, and its limbs from there to the highest nonzero one.
    fn get_significant_limbs(&self, group: usize) -> (usize, &[i128]) {
        let limbs = self.get_limbs(group);
        let limbs = &limbs[..limbs.iter().rposition(|&limb| limb != 0).map_or(0, |last| last + 1)];
        let start = limbs.iter().position(|&limb| limb != 0).unwrap_or(0);
        (self.first_limb + start, &limbs[start..])
    }

    /// Returns the sum of `group` if it is an integer of at most 64 bits.
    fn compute_small_total(&self, group: usize) -> Option<i128> {
        let (first_limb, limbs) = self.get_significant_limbs(group);
        let mut total = 0i128;
        for (limb_index, &limb) in (first_limb..).zip(limbs) {
            let sum = total.checked_add(
                limb.checked_mul(1i128.checked_shl((limb_index.saturating_sub(UNIT_LIMB) * LIMB_BITS) as u32)?)?,
            )?;
            // A limb below the unit must leave no fraction, and carries into the next one.
            total = if limb_index >= UNIT_LIMB { sum } else { (sum as u64 == 0).then_some(sum >> LIMB_BITS)? };
        }
        let is_complete = limbs.is_empty() || first_limb + limbs.len() >= UNIT_LIMB;
        (is_complete && total.unsigned_abs() < 1 << 63).then_some(total)
    }

    fn compute_total(&self, group: usize) -> BigFloat {
        let (first_limb, limbs) = self.get_significant_limbs(group);
        let mantissa = limbs.iter().rfold(BigInt::ZERO, |sum, &limb| (sum << LIMB_BITS) + limb);
        let exponent = if limbs.is_empty() { 0 } else { (first_limb * LIMB_BITS) as i64 - EXPONENT_BIAS as i64 };
        BigFloat { mantissa, exponent }
    }
}

/// The exact value `mantissa * 2^exponent`.
#[derive(Clone)]
struct BigFloat {
    mantissa: BigInt,
    exponent: i64,
}

impl BigFloat {
    fn from_integer(number: u64) -> Self {
        Self { mantissa: number.into(), exponent: 0 }
    }

    fn multiply(&self, other: &Self) -> Self {
        Self { mantissa: &self.mantissa * &other.mantissa, exponent: self.exponent + other.exponent }
    }

    fn subtract(&self, other: &Self) -> Self {
        let exponent = self.exponent.min(other.exponent);
        let mantissa =
            (&self.mantissa << (self.exponent - exponent)) - (&other.mantissa << (other.exponent - exponent));
        Self { mantissa, exponent }
    }

    /// Returns the double nearest to `self / divisor`, or `None` if `divisor` is zero.
    fn divide(&self, divisor: &Self) -> Option<f64> {
        const QUOTIENT_BITS: i64 = 100;
        if divisor.mantissa.is_zero() {
            return None;
        }
        let shift = QUOTIENT_BITS + divisor.mantissa.bits() as i64 - self.mantissa.bits() as i64;
        let numerator = self.mantissa.magnitude() << shift.max(0);
        let denominator = divisor.mantissa.magnitude() << (-shift).max(0);
        // Correct rounding needs only a sticky bit, which is set if the remainder is not zero.
        let sticky_bit = !(&numerator % &denominator).is_zero();
        let quotient = (&numerator / &denominator).to_u128().unwrap_or(0) | u128::from(sticky_bit);
        let magnitude = libm::scalbn(quotient as f64, (self.exponent - divisor.exponent - shift) as i32);
        Some(if quotient > 0 && self.mantissa.sign() != divisor.mantissa.sign() { -magnitude } else { magnitude })
    }
}

#[derive(Clone, Copy, Default)]
struct ObservationCount {
    count: u64,
    has_non_finite: bool,
}

pub struct MomentsAccumulator {
    counts: Vec<ObservationCount>,
    /// The sums of y, y², x, x² and xy, where y is the first argument and x is the second.
    sums: [WideSums; 5],
    function_name: String,
}

impl MomentsAccumulator {
    pub fn new_boxed(signature: Signature) -> Box<dyn Accumulator> {
        Box::new(Self { counts: Vec::new(), sums: Default::default(), function_name: signature.name })
    }

    /// Returns the variance of `group` if that is this function's result, and it is the quotient of two integers that
    /// doubles hold exactly. One division then rounds it correctly, with no big integers.
    fn compute_small_variance(&self, group: usize, is_sample: bool) -> Option<f64> {
        if !(self.function_name.starts_with("std") || self.function_name.starts_with("var")) {
            return None;
        }
        let count = i128::from(self.counts[group].count);
        let (sum, sum_of_squares) =
            (self.sums[0].compute_small_total(group)?, self.sums[1].compute_small_total(group)?);
        let dividend = count.checked_mul(sum_of_squares)? - sum * sum;
        let divisor = count.checked_mul(count - i128::from(is_sample))?;
        (divisor > 0 && dividend.max(divisor) < 1 << f64::MANTISSA_DIGITS)
            .then(|| dividend as i64 as f64 / divisor as i64 as f64)
    }

    /// Like `add_observation`. Sums of integers take one limb each, where a product of doubles takes three.
    #[inline(always)]
    fn add_integer_observation(&mut self, group: usize, y: i32, x: Option<i32>) {
        self.counts[group].count += 1;
        let [sum_y, sum_yy, sum_x, sum_xx, sum_xy] = &mut self.sums;
        let y = i64::from(y);
        sum_y.add_integer(group, y);
        sum_yy.add_integer(group, y * y);
        if let Some(x) = x.map(i64::from) {
            sum_x.add_integer(group, x);
            sum_xx.add_integer(group, x * x);
            sum_xy.add_integer(group, x * y);
        }
    }

    #[inline(always)]
    fn add_observation(&mut self, group: usize, y: f64, x: Option<f64>) {
        self.counts[group].count += 1;
        if !y.is_finite() || x.is_some_and(|x| !x.is_finite()) {
            self.counts[group].has_non_finite = true;
            return;
        }
        let [sum_y, sum_yy, sum_x, sum_xx, sum_xy] = &mut self.sums;
        let y = decode_double(y);
        sum_y.add_product(group, y, ONE);
        sum_yy.add_product(group, y, y);
        if let Some(x) = x.map(decode_double) {
            sum_x.add_product(group, x, ONE);
            sum_xx.add_product(group, x, x);
            sum_xy.add_product(group, x, y);
        }
    }
}

impl Accumulator for MomentsAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.counts.resize(group_count, ObservationCount::default());
        self.sums.iter_mut().for_each(|sums| sums.resize(group_count));
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.counts[..]) + self.sums.iter().map(|sums| size_of_val(&sums.limbs[..])).sum::<usize>()
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        if !arguments.iter().any(Value::is_null)
            && let Some(y) = arguments[0].as_double()
        {
            self.add_observation(group, y, arguments.get(1).and_then(Value::as_double));
        }
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        const PREFETCH_DISTANCE: usize = 16;
        let y_values = arguments[0].elements::<f64>();
        let nulls = Vector::union_null_masks(arguments.iter().map(Rc::as_ref));
        let x_values = arguments.get(1).map(|x_values| x_values.elements::<f64>());
        let is_integer = |&number: &f64| f64::from(number as i32) == number;
        let are_integers = y_values.iter().chain(x_values.iter().flat_map(|values| &**values)).all(is_integer);
        hpipe_core::row::with_best_instruction_set(
            #[inline(always)]
            || {
                for (row_index, (&group, &y)) in groups.iter().zip(&*y_values).enumerate() {
                    if let Some(&upcoming_group) = groups.get(row_index + PREFETCH_DISTANCE) {
                        self.sums[..2].iter().for_each(|sums| {
                            prefetch(
                                &sums.limbs,
                                upcoming_group as usize * sums.limbs_per_group + sums.limbs_per_group / 2,
                            )
                        });
                    }
                    let x = x_values.as_ref().map(|x_values| x_values[row_index]);
                    match nulls.get(row_index) {
                        Some(true) => {}
                        _ if are_integers => {
                            self.add_integer_observation(group as usize, y as i32, x.map(|x| x as i32))
                        }
                        _ => self.add_observation(group as usize, y, x),
                    }
                }
            },
        );
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        out.write_varints([self.counts[group].count, self.counts[group].has_non_finite.into()]);
        for (first_limb, limbs) in self.sums.iter().map(|sums| sums.get_significant_limbs(group)) {
            out.write_varint(first_limb as u64);
            out.write_length_prefixed(bytemuck::cast_slice(limbs));
        }
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            let observations = &mut self.counts[group];
            observations.count += read_varint(serialized);
            observations.has_non_finite |= read_varint(serialized) > 0;
            for sums in &mut self.sums {
                if let (first_limb, limbs @ [_, ..]) =
                    (read_varint(serialized) as usize, read_length_prefixed(serialized).as_chunks().0)
                {
                    sums.get_limbs_mut(group, first_limb, limbs.len())
                        .iter_mut()
                        .zip(limbs)
                        .for_each(|(limb, &bytes)| *limb += i128::from_ne_bytes(bytes));
                }
            }
        });
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        let ObservationCount { count, has_non_finite } = self.counts[group];
        if count == 0 || has_non_finite {
            return Ok(if count == 0 { Value::Null } else { Value::Double(f64::NAN) });
        }
        let is_sample = self.function_name.ends_with("_samp");
        if let Some(variance) = self.compute_small_variance(group, is_sample) {
            return Ok(Value::Double(if self.function_name.starts_with("std") { variance.sqrt() } else { variance }));
        }
        let n = BigFloat::from_integer(count);
        let [y, yy, x, xx, xy] = self.sums.each_ref().map(|sums| sums.compute_total(group));
        // Each of `syy`, `sxx` and `sxy` is `n` times a sum of products of deviations from the means.
        let [syy, sxx, sxy] = [(&yy, &y, &y), (&xx, &x, &x), (&xy, &x, &y)]
            .map(|(products, a, b)| n.multiply(products).subtract(&a.multiply(b)));
        // As in Hive, a sample of one row has a variance of 0 and a NULL covariance.
        let compute_covariance = |sum: &BigFloat| {
            sum.divide(&n.multiply(&BigFloat::from_integer(count - u64::from(is_sample)))).unwrap_or(0.0)
        };
        let compute_r_squared = || sxy.multiply(&sxy).divide(&sxx.multiply(&syy));
        let result = match &*self.function_name {
            "covar_samp" if count == 1 => None,
            "covar_pop" | "covar_samp" => Some(compute_covariance(&sxy)),
            "corr" => compute_r_squared().zip(sxy.divide(&n)).map(|(square, sign)| square.sqrt().copysign(sign)),
            "regr_slope" => sxy.divide(&sxx),
            "regr_intercept" => y.multiply(&sxx).subtract(&x.multiply(&sxy)).divide(&n.multiply(&sxx)),
            "regr_r2" => (!sxx.mantissa.is_zero()).then(|| compute_r_squared().unwrap_or(1.0)),
            "regr_avgx" => x.divide(&n),
            "regr_avgy" => y.divide(&n),
            "regr_sxx" => sxx.divide(&n),
            "regr_syy" => syy.divide(&n),
            "regr_sxy" => sxy.divide(&n),
            name if name.starts_with("std") => Some(compute_covariance(&syy).sqrt()),
            _ => Some(compute_covariance(&syy)),
        };
        Ok(result.map_or(Value::Null, Value::Double))
    }
}
