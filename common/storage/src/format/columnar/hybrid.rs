//! Parquet's hybrid of run-length encoding and bit packing, with random access to the values.

use std::ops::Range;

use bytes::Bytes;
use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::with_best_instruction_set;
use hpipe_core::runtime::buffer::load_prefix;
use hpipe_core::value::is_consecutive;

/// Bit-packed values come in groups of this size, which take a whole number of bytes.
const GROUP_LEN: usize = 8;
/// A short run is written as this many values, of which later runs overwrite the excess. That avoids a loop whose
/// length the CPU cannot predict.
const MIN_FILL_LEN: usize = 16;
/// Decoding a whole range is faster than locating each value if at least one in this many is needed.
const MAX_DECODED_PER_NEEDED: usize = 12;

pub fn create_truncation_error() -> Error {
    failure!("a page has too few values")
}

#[derive(Clone, Copy)]
enum RunData {
    Repeated(u32),
    /// The byte offset of the packed values.
    Packed(u32),
}

/// Calls `visit` with the value range and the data of each run, until the runs have `value_count` values.
#[inline(always)]
fn parse_runs(
    bytes: &[u8],
    bit_width: usize,
    value_count: usize,
    mut visit: impl FnMut(Range<usize>, RunData),
) -> Result<()> {
    let (mut offset, mut start) = (0, 0);
    while start < value_count {
        let mut header = 0;
        for shift in (0..u32::BITS).step_by(7) {
            let byte = *bytes.get(offset).ok_or_else(create_truncation_error)?;
            header |= usize::from(byte & 0x7F) << shift;
            offset += 1;
            if byte < 0x80 {
                break;
            }
        }
        let (len, byte_count, data) = match header & 1 {
            0 => (header >> 1, bit_width.div_ceil(8), RunData::Repeated(load_bits(bytes, offset * 8, bit_width))),
            // Some writers omit the bytes of the last group's padding.
            _ => {
                let len = ((header >> 1) * GROUP_LEN).min(value_count - start);
                (len, (len * bit_width).div_ceil(8), RunData::Packed(offset as u32))
            }
        };
        offset += byte_count;
        if offset > bytes.len() {
            return Err(create_truncation_error());
        }
        let end = value_count.min(start + len);
        if end > start {
            visit(start..end, data);
        }
        start = end;
    }
    Ok(())
}

/// Loads `N` bytes at `offset`. Bytes past the end of `bytes` are zero.
#[inline(always)]
fn load_bytes<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    #[cold]
    fn load_tail<const N: usize>(tail: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| tail.get(index).copied().unwrap_or(0))
    }
    let tail = bytes.get(offset..).unwrap_or_default();
    tail.first_chunk().copied().unwrap_or_else(|| load_tail(tail))
}

#[inline(always)]
fn load_bits(bytes: &[u8], bit_offset: usize, bit_width: usize) -> u32 {
    (u64::from_le_bytes(load_bytes(bytes, bit_offset / 8)) >> (bit_offset % 8) & ((1 << bit_width) - 1)) as u32
}

/// The dictionary indices of one page.
pub struct HybridValues {
    bytes: Bytes,
    bit_width: usize,
    /// The index of each run's first value, followed by the value count.
    run_starts: Vec<u32>,
    runs: Vec<RunData>,
}

impl HybridValues {
    pub fn parse(bytes: Bytes, bit_width: usize, value_count: usize) -> Result<Self> {
        if bit_width > u32::BITS as usize {
            return Err(failure!("a page has dictionary indices of {bit_width} bits"));
        }
        let (mut run_starts, mut runs) = (Vec::new(), Vec::new());
        parse_runs(&bytes, bit_width, value_count, |values, data| {
            run_starts.push(values.start as u32);
            runs.push(data);
        })?;
        run_starts.push(value_count as u32);
        Ok(Self { bytes, bit_width, run_starts, runs })
    }

    fn find_run(&self, position: u32) -> usize {
        self.run_starts.partition_point(|&start| start <= position) - 1
    }

    /// Replaces each of `positions`, which must be ascending and less than the value count, with the value there.
    pub fn gather_in_place(&self, positions: &mut [u32]) {
        let (Some(&first), Some(&last)) = (positions.first(), positions.last()) else { return };
        if (last - first) as usize / MAX_DECODED_PER_NEEDED >= positions.len() {
            return self.gather_sparse(positions);
        }
        let (decoded, decoded_start) = with_best_instruction_set(
            #[inline(always)]
            || self.decode_range(first, last + 1),
        );
        if is_consecutive(positions) {
            let len = positions.len();
            positions.copy_from_slice(&decoded[(first - decoded_start) as usize..][..len]);
        } else {
            positions.iter_mut().for_each(|position| *position = decoded[(*position - decoded_start) as usize]);
        }
    }

    fn gather_sparse(&self, positions: &mut [u32]) {
        let mut run_index = self.find_run(positions[0]);
        for position in positions {
            while self.run_starts[run_index + 1] <= *position {
                run_index += 1;
            }
            let bit_offset = (*position - self.run_starts[run_index]) as usize * self.bit_width;
            *position = match self.runs[run_index] {
                RunData::Repeated(value) => value,
                RunData::Packed(offset) => load_bits(&self.bytes, offset as usize * 8 + bit_offset, self.bit_width),
            };
        }
    }

    /// Decodes at least the values from `start` to `end`. Returns them, and the position of the first one.
    #[inline(always)]
    fn decode_range(&self, start: u32, end: u32) -> (Vec<u32>, u32) {
        let first_run = self.find_run(start);
        let decoded_start = start - (start - self.run_starts[first_run]) % GROUP_LEN as u32;
        let mut decoded = vec![0; (end - decoded_start) as usize + MIN_FILL_LEN];
        for (&[run_start, run_end], &data) in self.run_starts[first_run..].array_windows().zip(&self.runs[first_run..])
        {
            if run_start >= end {
                break;
            }
            let from = run_start.max(decoded_start);
            let len = (run_end.min(end) - from) as usize;
            let out = &mut decoded[(from - decoded_start) as usize..];
            match data {
                RunData::Repeated(value) if len <= MIN_FILL_LEN => out[..MIN_FILL_LEN].fill(value),
                RunData::Repeated(value) => out[..len].fill(value),
                RunData::Packed(offset) => {
                    let skipped_bytes = (from - run_start) as usize / GROUP_LEN * self.bit_width;
                    let groups = out[..len.next_multiple_of(GROUP_LEN)].as_chunks_mut().0;
                    unpack_groups(&self.bytes[offset as usize + skipped_bytes..], self.bit_width, groups);
                }
            }
        }
        (decoded, decoded_start)
    }
}

#[inline(always)]
fn unpack_groups(bytes: &[u8], bit_width: usize, groups: &mut [[u32; GROUP_LEN]]) {
    /// A group takes at most 32 bytes, and its last value is loaded as 8 bytes.
    const WINDOW_BYTES: usize = 40;
    let mask = (1u64 << bit_width) - 1;
    let bit_offsets: [usize; GROUP_LEN] = std::array::from_fn(|index| index * bit_width % 256);
    for (group_index, group) in groups.iter_mut().enumerate() {
        let tail = &bytes[group_index * bit_width..];
        let padded: [u8; WINDOW_BYTES];
        let window = match tail.first_chunk::<WINDOW_BYTES>() {
            Some(window) => window,
            None => {
                padded = load_bytes(tail, 0);
                &padded
            }
        };
        for index in 0..GROUP_LEN {
            let offset = bit_offsets[index];
            group[index] = (u64::from_le_bytes(load_prefix(&window[offset / 8..])) >> (offset % 8) & mask) as u32;
        }
    }
}

/// Which rows of a page have a value. Only those rows' values are stored.
pub struct Validity {
    /// For each 64 rows: one bit for each that has a value, and the number of values in the earlier rows.
    words: Vec<(u64, u32)>,
    pub value_count: usize,
}

impl Validity {
    /// Parses the definition levels of `row_count` rows, in which `max_level` marks a value. Returns `None` if every row has
    /// a value.
    pub fn parse(levels: &[u8], max_level: u32, row_count: usize) -> Result<Option<Self>> {
        /// The number of bits that are copied at a time.
        const STEP_BITS: usize = 32;
        let mut words = Vec::new();
        let bit_width = max_level.bit_width() as usize;
        parse_runs(levels, bit_width, row_count, |rows, data| {
            if matches!(data, RunData::Repeated(level) if level == max_level) && rows.len() == row_count {
                return;
            }
            if words.is_empty() {
                words = vec![(0u64, 0); row_count / 64 + 2];
            }
            for row in rows.clone().step_by(STEP_BITS) {
                let bits = match data {
                    RunData::Repeated(level) => u32::from(level == max_level).wrapping_neg(),
                    RunData::Packed(offset) if bit_width > 1 => {
                        (0..STEP_BITS.min(rows.end - row)).fold(0, |bits, index| {
                            let level = load_bits(
                                levels,
                                offset as usize * 8 + (row - rows.start + index) * bit_width,
                                bit_width,
                            );
                            bits | u32::from(level == max_level) << index
                        })
                    }
                    RunData::Packed(offset) => {
                        u32::from_le_bytes(load_bytes(levels, offset as usize + (row - rows.start) / 8))
                    }
                };
                let bits = u128::from(u64::from(bits) & ((1 << STEP_BITS.min(rows.end - row)) - 1)) << (row % 64);
                words[row / 64].0 |= bits as u64;
                words[row / 64 + 1].0 |= (bits >> 64) as u64;
            }
        })?;
        let mut value_count = 0;
        for (bits, rank) in &mut words {
            *rank = value_count as u32;
            value_count += bits.count_ones() as usize;
        }
        Ok((!words.is_empty() && value_count < row_count).then_some(Self { words, value_count }))
    }

    /// Replaces each of `rows` with the position of its value, and returns the null mask. A NULL gets the position of a
    /// neighbouring value.
    pub fn map_to_positions(&self, rows: &mut [u32]) -> Vec<bool> {
        let last_position = self.value_count.saturating_sub(1) as u32;
        let mut nulls = vec![false; rows.len()];
        let words = &self.words[..];
        // Consecutive rows are mapped eight at a time.
        let group_count = if is_consecutive(rows) { rows.len() / GROUP_LEN } else { 0 };
        let (grouped_rows, other_rows) = rows.split_at_mut(group_count * GROUP_LEN);
        let (grouped_nulls, other_nulls) = nulls.split_at_mut(group_count * GROUP_LEN);
        let compute_rank = |row: u32| {
            let (bits, rank) = words[row as usize / 64];
            rank + (bits & ((1 << (row % 64)) - 1)).count_ones()
        };
        with_best_instruction_set(
            #[inline(always)]
            || {
                let first_row = grouped_rows.first().map_or(0, |&row| row as usize);
                let mut rank = compute_rank(first_row as u32);
                let groups =
                    grouped_rows.as_chunks_mut::<GROUP_LEN>().0.iter_mut().zip(grouped_nulls.as_chunks_mut().0);
                for (row, (positions, nulls)) in (first_row..).step_by(GROUP_LEN).zip(groups) {
                    let two_words = u128::from(words[row / 64].0) | u128::from(words[row / 64 + 1].0) << 64;
                    let bits = (two_words >> (row % 64)) as u8;
                    let (offsets, group_nulls) = &BYTE_EXPANSIONS[usize::from(bits)];
                    for index in 0..GROUP_LEN {
                        positions[index] = (rank + u32::from(offsets[index])).min(last_position);
                    }
                    *nulls = *group_nulls;
                    rank += bits.count_ones();
                }
                for (row, is_null) in other_rows.iter_mut().zip(other_nulls) {
                    *is_null = words[*row as usize / 64].0 >> (*row % 64) & 1 == 0;
                    *row = compute_rank(*row).min(last_position);
                }
            },
        );
        nulls
    }
}

/// For the validity bits of eight rows: the number of values before each row, and whether each row is NULL.
static BYTE_EXPANSIONS: [([u8; GROUP_LEN], [bool; GROUP_LEN]); 256] = {
    let mut table = [([0; GROUP_LEN], [false; GROUP_LEN]); 256];
    let mut entry = 0;
    while entry < 256 * GROUP_LEN {
        let (bits, row) = (entry / GROUP_LEN, entry % GROUP_LEN);
        table[bits].0[row] = (bits & ((1 << row) - 1)).count_ones() as u8;
        table[bits].1[row] = bits >> row & 1 == 0;
        entry += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::{GROUP_LEN, HybridValues, Validity};

    /// Returns random runs of `bit_width`-bit values, encoded and decoded.
    fn generate_runs(bit_width: usize, random: &mut fastrand::Rng) -> (Vec<u8>, Vec<u32>) {
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..20) {
            let mut generate_value = || (random.u64(..) & ((1 << bit_width) - 1)) as u32;
            let group_values: Vec<u32> = (0..3 * GROUP_LEN).map(|_| generate_value()).collect();
            if random.bool() {
                let len = random.usize(1..64);
                bytes.push((len << 1) as u8);
                bytes.extend(&group_values[0].to_le_bytes()[..bit_width.div_ceil(8)]);
                values.extend(std::iter::repeat_n(group_values[0], len));
            } else {
                let get_bit = |bit: usize| (group_values[bit / bit_width] >> (bit % bit_width) & 1) as u8;
                bytes.push(3 << 1 | 1);
                bytes.extend(
                    (0..3 * bit_width).map(|byte| (0..8).map(|bit| get_bit(byte * 8 + bit) << bit).sum::<u8>()),
                );
                values.extend(&group_values);
            }
        }
        (bytes, values)
    }

    #[test]
    fn gathers_dense_and_sparse_positions_at_every_width() {
        let mut random = fastrand::Rng::with_seed(4);
        for bit_width in (0..=32).cycle().take(2000) {
            let (bytes, values) = generate_runs(bit_width, &mut random);
            let (start, step) = (random.usize(..values.len()), *random.choice(&[1, 2, 30]).unwrap());
            let mut positions = Vec::from_iter((start as u32..values.len() as u32).step_by(step));
            let expected = Vec::from_iter(positions.iter().map(|&position| values[position as usize]));
            HybridValues::parse(bytes.clone().into(), bit_width, values.len()).unwrap().gather_in_place(&mut positions);
            assert_eq!(positions, expected, "{bit_width} bits");
            assert!(HybridValues::parse(bytes.into(), bit_width, values.len() + 1).is_err());
        }
    }

    #[test]
    fn maps_rows_to_the_positions_of_their_values() {
        let mut random = fastrand::Rng::with_seed(5);
        for max_level in [1, 3].into_iter().cycle().take(2000) {
            let (bytes, levels) = generate_runs(u32::bit_width(max_level) as usize, &mut random);
            let Some(validity) = Validity::parse(&bytes, max_level, levels.len()).unwrap() else {
                assert!(levels.iter().all(|&level| level == max_level));
                continue;
            };
            let mut rows = Vec::from_iter(0..levels.len() as u32);
            let nulls = validity.map_to_positions(&mut rows);
            assert_eq!(nulls, Vec::from_iter(levels.iter().map(|&level| level != max_level)));
            rows.retain({
                let mut nulls = nulls.iter();
                move |_| nulls.next() == Some(&false)
            });
            assert_eq!(rows, Vec::from_iter(0..validity.value_count as u32));
        }
    }
}
