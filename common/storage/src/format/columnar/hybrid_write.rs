//! Writes Parquet's hybrid of run-length encoding and bit packing, for values of up to 16 bits.

use super::orc_streams::write_varint;

const GROUP_LEN: usize = 8;
/// A shorter run saves too few bytes to be worth interrupting the bit-packed values for.
const MIN_RUN_GROUPS: usize = 4;
/// The limit of parquet-java's writer, which keeps a header in one byte.
const MAX_PACKED_GROUPS: usize = 63;

pub fn write_run(value: u16, len: usize, bit_width: usize, out: &mut Vec<u8>) {
    write_varint((len as u128) << 1, out);
    out.extend(&value.to_le_bytes()[..bit_width.div_ceil(8)]);
}

/// Unless `values` ends the page, its length must be a multiple of `GROUP_LEN`.
fn write_packed(values: &[u16], bit_width: usize, out: &mut Vec<u8>) {
    let pack_half = |half: &[u16]| half.iter().rev().fold(0u64, |word, &value| word << bit_width | u64::from(value));
    for values in values.chunks(MAX_PACKED_GROUPS * GROUP_LEN) {
        let group_count = values.len().div_ceil(GROUP_LEN);
        out.push((group_count << 1 | 1) as u8);
        let start = out.len();
        out.resize(start + group_count * bit_width + size_of::<u128>(), 0);
        let (groups, tail) = values.as_chunks::<GROUP_LEN>();
        let padded_tail = std::array::from_fn(|index| tail.get(index).copied().unwrap_or(0));
        for (index, group) in groups.iter().chain([&padded_tail]).enumerate() {
            let word = u128::from(pack_half(&group[..4])) | u128::from(pack_half(&group[4..])) << (4 * bit_width);
            out[start + index.min(group_count) * bit_width..][..size_of::<u128>()].copy_from_slice(&word.to_le_bytes());
        }
        out.truncate(start + group_count * bit_width);
    }
}

pub fn write_hybrid(values: &[u16], bit_width: usize, out: &mut Vec<u8>) {
    let groups = values.as_chunks::<GROUP_LEN>().0;
    let (mut packed_start, mut index) = (0, 0);
    while let Some(&[value, ..]) = groups.get(index) {
        let run_groups = groups[index..].iter().take_while(|group| **group == [value; GROUP_LEN]).count();
        if run_groups >= MIN_RUN_GROUPS {
            write_packed(&values[packed_start * GROUP_LEN..index * GROUP_LEN], bit_width, out);
            write_run(value, run_groups * GROUP_LEN, bit_width, out);
            packed_start = index + run_groups;
        }
        index += run_groups.max(1);
    }
    write_packed(&values[packed_start * GROUP_LEN..], bit_width, out);
}

#[cfg(test)]
mod tests {
    use super::super::hybrid::HybridValues;
    use super::write_hybrid;

    #[test]
    fn the_reader_decodes_runs_and_packed_values_of_every_width() {
        let mut random = fastrand::Rng::with_seed(4);
        for bit_width in (1..=16).cycle().take(160) {
            let mut values = Vec::new();
            for _ in 0..random.usize(1..600) {
                let run_len = if random.u8(..50) == 0 { random.usize(..200) } else { 1 };
                values.extend(std::iter::repeat_n(random.u16(..) >> (16 - bit_width), run_len));
            }
            let mut bytes = Vec::new();
            write_hybrid(&values, bit_width, &mut bytes);
            let mut decoded = Vec::from_iter(0..values.len() as u32);
            HybridValues::parse(bytes.into(), bit_width, values.len()).unwrap().gather_in_place(&mut decoded);
            assert_eq!(decoded, Vec::from_iter(values.into_iter().map(u32::from)));
        }
    }
}
