//! An MSD radix sort for arrays of entries that fit in one core's cache.

use std::hint::select_unpredictable;
use std::ops::Range;

use hpipe_core::key::encoding::compare_keys;
use hpipe_core::runtime::buffer::ByteStrings;

use super::entry::{Entry, Sortable, WINDOW_SHIFT, find_common_prefix, find_unresolved_ties, get_payload, with_window};

/// Up to this many entries, insertion sort is faster than another radix pass.
const MAX_INSERTION_SORT_LEN: usize = 24;
const MAX_DIGIT_BITS: u32 = 14;

#[derive(Default)]
pub struct RadixSorter<E = Entry> {
    scratch: Vec<E>,
    digits: Vec<u16>,
    digit_counts: Vec<u32>,
    unsorted_ranges: Vec<Range<usize>>,
    tied_ranges: Vec<Range<usize>>,
}

impl RadixSorter {
    /// Sorts by full keys. Each entry's payload must be its index in `keys`, and the payloads must be ascending.
    pub fn sort_by_keys(&mut self, entries: &mut [Entry], keys: &ByteStrings) {
        self.tied_ranges.push(0..entries.len());
        while let Some(range) = self.tied_ranges.pop() {
            let entries = &mut entries[range.clone()];
            let get_key = |entry| keys.padded(get_payload(entry));
            if entries.len() <= 3 {
                insertion_sort(entries, |a, b| compare_keys(get_key(a), get_key(b)).is_lt());
                continue;
            }
            let sample_indexes = (1..entries.len().ilog2().min(7) as usize)
                .map(|sample_index| ((sample_index * 0x9E37_79B9) as u32 as usize * entries.len()) >> 32);
            let prefix = find_common_prefix(
                [0, entries.len() - 1].into_iter().chain(sample_indexes).map(|index| get_key(entries[index])),
            );
            entries.iter_mut().for_each(|entry| *entry = with_window(*entry, get_key(*entry), prefix));
            self.sort(entries);
            self.tied_ranges
                .extend(find_unresolved_ties(entries).map(|tie| range.start + tie.start..range.start + tie.end));
        }
    }
}

impl<E: Sortable> RadixSorter<E> {
    /// Sorts by key window. Entries with equal windows must already be in ascending order, which is preserved.
    pub fn sort(&mut self, entries: &mut [E]) {
        if entries.is_sorted() {
            return;
        }
        if entries.len() > MAX_INSERTION_SORT_LEN {
            self.unsorted_ranges.push(0..entries.len());
        }
        while let Some(range) = self.unsorted_ranges.pop() {
            self.run_radix_pass(&mut entries[range.clone()], range.start);
        }
        presort_adjacent(entries);
        insertion_sort(entries, |a, b| a < b);
    }

    /// Runs one counting sort pass on the most significant bits that vary, and queues each bucket of more than
    /// `MAX_INSERTION_SORT_LEN` entries for another pass. `start` is the index of `entries[0]` in the whole array.
    fn run_radix_pass(&mut self, entries: &mut [E], start: usize) {
        let varying_bits =
            entries.iter().fold(0, |varying_bits, entry| varying_bits | (entry.to_entry() ^ entries[0].to_entry()))
                >> WINDOW_SHIFT
                << WINDOW_SHIFT;
        if varying_bits == 0 {
            return;
        }
        let extractor = DigitExtractor::new(varying_bits, (entries.len().ilog2() + 1).min(MAX_DIGIT_BITS));
        self.digits.resize(entries.len(), 0);
        if self.digit_counts.is_empty() {
            // Allocated as zeros, so that a small sort touches only the pages that it uses.
            self.digit_counts = vec![0; 1 << MAX_DIGIT_BITS];
        }
        let digit_counts: &mut [u32; 1 << MAX_DIGIT_BITS] =
            (&mut self.digit_counts[..]).try_into().expect("`digit_counts` has 1 << MAX_DIGIT_BITS elements");
        digit_counts[..1 << extractor.bit_count].fill(0);
        match extractor.field_count {
            1 if extractor.bit_count > 8 && !extractor.uses_low_bits => {
                let extract_digit = make_scaled_extractor(entries, extractor.bit_count);
                count_digits(entries, &mut self.digits, digit_counts, extract_digit)
            }
            1 => count_digits(entries, &mut self.digits, digit_counts, |entry| extractor.extract::<1>(entry)),
            2 => count_digits(entries, &mut self.digits, digit_counts, |entry| extractor.extract::<2>(entry)),
            _ => count_digits(entries, &mut self.digits, digit_counts, |entry| extractor.extract::<4>(entry)),
        }
        let mut prefix_sum = 0;
        for count in &mut digit_counts[..1 << extractor.bit_count] {
            let bucket_len = std::mem::replace(count, prefix_sum);
            if bucket_len as usize > MAX_INSERTION_SORT_LEN {
                self.unsorted_ranges.push(start + prefix_sum as usize..start + (prefix_sum + bucket_len) as usize);
            }
            prefix_sum += bucket_len;
        }
        self.scratch.clear();
        self.scratch.extend_from_slice(entries);
        for (&entry, &digit) in self.scratch.iter().zip(&self.digits) {
            let next_offset = &mut digit_counts[usize::from(digit) % (1 << MAX_DIGIT_BITS)];
            entries[*next_offset as usize] = entry;
            *next_offset += 1;
        }
    }
}

/// Extracts a radix digit from the most significant varying bits, in up to four bit fields. Several fields are needed
/// because, in text keys, about half the bits of each byte are constant.
struct DigitExtractor {
    /// Whether the digit comes from the window's low 64 bits, because none of its high 16 bits vary.
    uses_low_bits: bool,
    /// The right rotation and the mask of each bit field.
    fields: [(u32, u64); 4],
    field_count: usize,
    bit_count: u32,
}

impl DigitExtractor {
    fn new(varying_bits: Entry, requested_bits: u32) -> Self {
        let uses_low_bits = varying_bits >> 112 == 0 && (varying_bits >> 64).count_ones() < requested_bits;
        let mut varying_bits = (varying_bits >> if uses_low_bits { WINDOW_SHIFT } else { 64 }) as u64;
        let mut extractor = Self { uses_low_bits, fields: [(0, 0); 4], field_count: 0, bit_count: 0 };
        while varying_bits != 0 && extractor.field_count < 4 && extractor.bit_count < requested_bits {
            let field_end = 64 - varying_bits.leading_zeros();
            let len = (varying_bits << (64 - field_end)).leading_ones().min(requested_bits - extractor.bit_count);
            extractor.fields[..extractor.field_count]
                .iter_mut()
                .for_each(|(rotation, mask)| (*rotation, *mask) = (rotation.wrapping_sub(len), *mask << len));
            extractor.fields[extractor.field_count] = (field_end - len, (1 << len) - 1);
            varying_bits &= (1 << (field_end - len)) - 1;
            (extractor.field_count, extractor.bit_count) = (extractor.field_count + 1, extractor.bit_count + len);
        }
        extractor
    }

    #[inline(always)]
    fn extract<const FIELD_COUNT: usize>(&self, entry: impl Sortable) -> u16 {
        let window_bits = if self.uses_low_bits { (entry.to_entry() >> WINDOW_SHIFT) as u64 } else { entry.get_head() };
        self.fields[..FIELD_COUNT]
            .iter()
            .fold(0, |digit, &(rotation, mask)| digit | window_bits.rotate_right(rotation) & mask) as u16
    }
}

/// Returns a function that computes a digit by scaling a head linearly between the minimum and maximum head, for keys
/// that are binary numbers. Extracting bits would leave most digit values unused when the range straddles a multiple of
/// a large power of two.
#[inline(always)]
fn make_scaled_extractor<E: Sortable>(entries: &[E], bit_count: u32) -> impl Fn(E) -> u16 + use<E> {
    let (min, max) =
        entries.iter().fold((u64::MAX, 0), |(min, max), &entry| (min.min(entry.get_head()), max.max(entry.get_head())));
    // With 63 fractional bits the factor can be exactly 1, which a narrow range needs so that its minimum and maximum
    // get different digits.
    let factor = ((1u128 << (63 + bit_count)) / (u128::from(max - min) + 1)).min(1 << 63) as u64;
    move |entry| ((u128::from(entry.get_head() - min) * u128::from(factor)) >> 63) as u16
}

#[inline(always)]
fn count_digits<E: Copy>(
    entries: &[E],
    digits: &mut [u16],
    digit_counts: &mut [u32; 1 << MAX_DIGIT_BITS],
    extract_digit: impl Fn(E) -> u16,
) {
    for (&entry, digit) in entries.iter().zip(digits) {
        *digit = extract_digit(entry);
        digit_counts[usize::from(*digit) % (1 << MAX_DIGIT_BITS)] += 1;
    }
}

/// A branchless pre-pass that moves each entry back by up to three positions. The insertion sort that follows then
/// moves few entries, so its branches are rarely mispredicted.
#[inline(always)]
fn presort_adjacent<E: Sortable>(entries: &mut [E]) {
    let sort_pair = |a: E, b: E| (select_unpredictable(b < a, b, a), select_unpredictable(b < a, a, b));
    let [mut a, mut b, mut c, ..] = *entries else { return };
    (a, b) = sort_pair(a, b);
    (b, c) = sort_pair(b, c);
    (a, b) = sort_pair(a, b);
    let tail_start = entries.len() - 3;
    for index in 0..tail_start {
        let next = entries[index + 3];
        let ((min, max_a), (min_b, max_b), (min_c, max)) = (sort_pair(a, next), sort_pair(b, next), sort_pair(c, next));
        entries[index] = min;
        (a, b, c) = (select_unpredictable(next < a, max_a, min_b), select_unpredictable(next < b, max_b, min_c), max);
    }
    entries[tail_start..].copy_from_slice(&[a, b, c]);
}

#[inline(always)]
fn insertion_sort<E: Copy>(entries: &mut [E], is_less: impl Fn(E, E) -> bool) {
    for unsorted_index in 1..entries.len() {
        let entry = entries[unsorted_index];
        let mut index = unsorted_index;
        while index > 0 && is_less(entry, entries[index - 1]) {
            entries[index] = entries[index - 1];
            index -= 1;
        }
        entries[index] = entry;
    }
}

#[cfg(test)]
mod tests {
    use super::{ByteStrings, Entry, RadixSorter, get_payload};

    #[test]
    fn sorts_consecutive_values_that_differ_in_every_bit() {
        let mut words: Vec<u64> = (0..1000).map(|index| (1 << 63) - index % 2).collect();
        RadixSorter::default().sort(&mut words);
        assert_eq!(words, [[(1 << 63) - 1; 500], [1 << 63; 500]].concat());
    }

    #[test]
    fn sort_by_keys_matches_std_stable_sort() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..400 {
            let alphabet_size = random.u8(1..=254);
            let prefix_len = random.usize(0..3) * random.usize(0..100);
            let max_suffix_len = random.usize(1..30);
            let mut keys = ByteStrings::default();
            for _ in 0..1 << random.u32(0..12) {
                keys.data.extend(&vec![7; prefix_len.saturating_sub(random.usize(0..3) * random.usize(0..50))]);
                for _ in 0..random.usize(0..max_suffix_len) {
                    keys.data.push(random.u8(1..=alphabet_size));
                }
                keys.push(&[0]);
            }
            let mut expected: Vec<usize> = (0..keys.len()).collect();
            expected.sort_by_key(|&index| keys.get(index));
            let mut entries: Vec<Entry> = (0..keys.len() as Entry).collect();
            RadixSorter::default().sort_by_keys(&mut entries, &keys);
            assert_eq!(entries.into_iter().map(get_payload).collect::<Vec<_>>(), expected);
        }
    }
}
