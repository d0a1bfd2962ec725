//! Exact per-group sums of one chunk's numbers, using only 64-bit additions. Used for at most `MAX_GROUPS` groups.
//!
//! A double is split into a high and a low part, each an integer multiple of a fixed power of two. The parts leave
//! enough unused mantissa bits that summing them over a chunk never rounds.

use hpipe_core::row::with_best_instruction_set;

pub const MAX_GROUPS: usize = 128;
const MAX_ROWS: usize = 4096;
/// The significant bits per part, out of a double's 53.
const PART_BITS: i32 = 40;
/// Consecutive rows add to different lanes, which breaks the dependency chain between one group's additions.
const LANE_COUNT: usize = 4;
/// The number of values that are split into parts in one vectorized loop, before the parts are added to their groups.
const SPLIT_BATCH_ROWS: usize = 64;

/// The sum of the high parts, the sum of the low parts, the value count, and padding to fill a SIMD register.
type Subtotal = [f64; 4];

fn compute_power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// Returns for each group two doubles whose exact sum is that of its `values`, and the value count. Returns `None` if
/// the magnitudes differ too much for an exact split, or if `MAX_ROWS` or `MAX_GROUPS` is exceeded.
pub fn compute_subtotals(
    values: &[f64],
    groups: &[u32],
    group_count: usize,
) -> Option<impl Iterator<Item = ([f64; 2], u64)>> {
    let lane_count = if group_count * LANE_COUNT <= MAX_GROUPS { LANE_COUNT } else { 1 };
    let totals = with_best_instruction_set(
        #[inline(always)]
        || {
            let max_magnitude_bits =
                values.iter().fold(0, |max_magnitude_bits, value| value.abs().to_bits().max(max_magnitude_bits));
            let exponent = (max_magnitude_bits >> 52) as i32 - 1022;
            if values.len() > MAX_ROWS || group_count > MAX_GROUPS || exponent.abs() > 900 {
                return None;
            }
            // Adding and then subtracting one of these constants rounds a value to the unit of the high or the low
            // part.
            let [high_rounder, low_rounder] =
                [1, 2].map(|part_count| 1.5 * compute_power_of_two(exponent + 52 - part_count * PART_BITS));
            let mut totals = vec![Subtotal::default(); group_count * lane_count];
            let mut is_exact = true;
            let mut parts = [[0.0; 2]; SPLIT_BATCH_ROWS];
            for (values, groups) in values.chunks(SPLIT_BATCH_ROWS).zip(groups.chunks(SPLIT_BATCH_ROWS)) {
                for (parts, &value) in parts.iter_mut().zip(values) {
                    let high = (value + high_rounder) - high_rounder;
                    is_exact &= ((value - high) + low_rounder) - low_rounder == value - high;
                    *parts = [high, value - high];
                }
                for (index, (&group, &[high, low])) in groups.iter().zip(&parts).enumerate() {
                    let total = &mut totals[group as usize * lane_count + (index & (lane_count - 1))];
                    *total = add_subtotals(*total, [high, low, 1.0, 0.0]);
                }
            }
            is_exact.then_some(totals)
        },
    )?;
    Some((0..group_count).map(move |group| {
        let [high, low, value_count, _] =
            totals[group * lane_count..][..lane_count].iter().copied().fold(Subtotal::default(), add_subtotals);
        ([high, low], value_count as u64)
    }))
}

/// Returns for each group the sum and the count of its `values`, whose magnitudes have at most `value_bits`. Returns
/// `None` if a sum may overflow, or if `MAX_GROUPS` is exceeded.
#[inline(always)]
pub fn compute_integer_subtotals(
    values: impl Iterator<Item = i64>,
    value_bits: u32,
    groups: &[u32],
    group_count: usize,
) -> Option<impl Iterator<Item = (i64, u64)>> {
    if group_count > MAX_GROUPS || value_bits + groups.len().bit_width() >= i64::BITS {
        return None;
    }
    let mut totals = vec![[[0; 2]; LANE_COUNT]; group_count];
    for (index, (&group, value)) in groups.iter().zip(values).enumerate() {
        let total = &mut totals[group as usize][index % LANE_COUNT];
        *total = [total[0] + value, total[1] + 1];
    }
    Some(
        totals
            .into_iter()
            .map(|lanes| lanes.iter().fold((0, 0), |(sum, count), lane| (sum + lane[0], count + lane[1] as u64))),
    )
}

#[inline(always)]
fn add_subtotals(a: Subtotal, b: Subtotal) -> Subtotal {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]]
}
