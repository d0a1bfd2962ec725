//! The scanner: finds line ends and delimiters 64 bytes at a time.

use super::simd::{Baseline, InstructionSet, Kernel, Simd, run_kernel};
use crate::runtime::buffer::{ByteStrings, load_prefix};

/// A field's byte range in its block. `start > end` means that the row does not have the field.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    #[inline(always)]
    pub fn is_missing(self) -> bool {
        self.start > self.end
    }
}

/// The fields to locate in each row.
#[derive(Clone, Default)]
pub struct ScanSpec {
    pub delimiter: u8,
    /// Bytes at the start of each row that belong to no field.
    pub prefix_len: usize,
    /// Pairs of a column index and its slot among a row's spans, in ascending column order.
    pub columns: Vec<(usize, usize)>,
}

/// Properties of the lines that `split_rows` detects during its scan.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct LineProperties {
    pub has_carriage_return: bool,
    /// Whether a line is empty or starts with a space.
    pub may_have_blank_line: bool,
}

/// Sets the bounds of `rows` from the line feeds in its data.
pub fn split_rows(rows: &mut ByteStrings) -> LineProperties {
    run_kernel(InstructionSet::detect_best(), SplitRows(rows))
}

/// Fills `spans` with the fields in `spec` for every row, in row-major order. Returns whether any field is missing.
pub fn locate_fields(rows: &ByteStrings, spec: &ScanSpec, spans: &mut Vec<Span>) -> bool {
    run_kernel(InstructionSet::detect_best(), LocateFields { rows, spec, spans })
}

/// Whether every row has `field_count` fields. This only counts separators, which is several times faster than
/// `locate_fields`.
pub fn has_field_count(rows: &mut ByteStrings, delimiter: u8, field_count: usize) -> bool {
    // Pad the last chunk with a byte that is not a field terminator.
    rows.data.spare_capacity(0)[..64].fill(if delimiter == 0 { 1 } else { 0 });
    let chunks = &rows.data.padded().as_chunks::<64>().0[..rows.data.len().div_ceil(64)];
    run_kernel(InstructionSet::detect_best(), CheckFieldCount { chunks, delimiter, field_count })
}

/// The offsets in `data` of any of `bytes`. Faster than `memchr` for frequent bytes, because `memchr` restarts after
/// each match.
#[inline(always)]
pub fn find_positions<const N: usize>(data: &[u8], bytes: [u8; N]) -> impl Iterator<Item = usize> {
    let (mut chunk_offset, mut next_offset, mut match_mask) = (0, 0, 0u64);
    std::iter::from_fn(move || {
        while match_mask == 0 {
            let rest = data.get(next_offset..).filter(|rest| !rest.is_empty())?;
            let chunk = rest.first_chunk().copied().unwrap_or_else(|| {
                let mut chunk = [0; 64];
                chunk[..rest.len()].copy_from_slice(rest);
                chunk
            });
            let valid_mask = u64::MAX >> 64usize.saturating_sub(rest.len());
            match_mask =
                bytes.iter().fold(0, |match_mask, &byte| match_mask | Baseline.match_byte(chunk, byte)) & valid_mask;
            (chunk_offset, next_offset) = (next_offset, next_offset + 64);
        }
        let offset = chunk_offset + match_mask.trailing_zeros() as usize;
        match_mask &= match_mask - 1;
        Some(offset)
    })
}

/// Whether any field in `data`, which contains complete rows, is empty.
pub fn has_empty_field(data: &[u8], delimiter: u8) -> bool {
    let is_terminator = |byte: u8| (byte == delimiter) | (byte == b'\n');
    data.first().is_some_and(|&first| {
        is_terminator(first)
            || data
                .iter()
                .zip(&data[1..])
                .fold(false, |has_empty, (&a, &b)| has_empty | (is_terminator(a) & is_terminator(b)))
    })
}

struct CheckFieldCount<'a> {
    chunks: &'a [[u8; 64]],
    delimiter: u8,
    field_count: usize,
}

impl Kernel for CheckFieldCount<'_> {
    type Output = bool;

    /// Every `field_count`th field terminator must be a line feed, and all others must be delimiters.
    #[inline(always)]
    fn run(self, simd: impl Simd) -> bool {
        let Self { chunks, delimiter, field_count } = self;
        let row_end_pattern = (0..64).step_by(field_count).fold(0u64, |bits, bit| bits | 1 << bit);
        let (mut remaining_delimiters, mut mismatches) = (field_count - 1, 0);
        for &chunk in chunks {
            let line_feeds = simd.match_byte(chunk, b'\n');
            let terminators = line_feeds | simd.match_byte(chunk, delimiter);
            let expected_line_feeds = row_end_pattern.unbounded_shl(remaining_delimiters as u32)
                & !u64::MAX.unbounded_shl(terminators.count_ones());
            mismatches |= simd.extract_bits(line_feeds, terminators) ^ expected_line_feeds;
            remaining_delimiters = (remaining_delimiters + line_feeds.count_ones() as usize * field_count)
                .wrapping_sub(terminators.count_ones() as usize)
                % (1 << 31);
        }
        mismatches == 0
    }
}

struct SplitRows<'a>(&'a mut ByteStrings);

impl Kernel for SplitRows<'_> {
    type Output = LineProperties;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> LineProperties {
        const CHUNKS_PER_GROUP: usize = 32;
        let ByteStrings { data, bounds } = self.0;
        bounds.truncate(1);
        // Zero padding matches nothing, so the last chunk needs no special case.
        data.spare_capacity(0)[..64].fill(0);
        let chunks = &data.padded().as_chunks::<64>().0[..data.len().div_ceil(64)];
        let (mut carriage_returns, mut blank_lines, mut after_line_end, mut base) = (0, 0, 1, 1);
        let mut line_ends = [0u32; CHUNKS_PER_GROUP * 64 + 64];
        for group in chunks.chunks(CHUNKS_PER_GROUP) {
            let mut group_line_count = 0;
            for &chunk in group {
                let mut line_feeds = simd.match_byte(chunk, b'\n');
                carriage_returns |= simd.match_byte(chunk, b'\r');
                blank_lines |= (line_feeds | simd.match_byte(chunk, b' ')) & (line_feeds << 1 | after_line_end);
                after_line_end = line_feeds >> 63;
                // Writing more slots than there are line feeds is cheaper than a mispredicted branch.
                let line_feed_count = line_feeds.count_ones() as usize;
                let slots = &mut line_ends[group_line_count % (CHUNKS_PER_GROUP * 64)..][..64];
                let mut fill_slots = |slots: &mut [u32]| {
                    for slot in slots {
                        *slot = base + line_feeds.trailing_zeros();
                        line_feeds &= line_feeds.wrapping_sub(1);
                    }
                };
                fill_slots(&mut slots[..2]);
                if line_feed_count > 2 {
                    fill_slots(&mut slots[2..8]);
                    if line_feed_count > 8 {
                        fill_slots(&mut slots[8..line_feed_count]);
                    }
                }
                (group_line_count, base) = (group_line_count + line_feed_count, base + 64);
            }
            bounds.extend_from_slice(&line_ends[..group_line_count]);
        }
        LineProperties { has_carriage_return: carriage_returns != 0, may_have_blank_line: blank_lines != 0 }
    }
}

struct LocateFields<'a> {
    rows: &'a ByteStrings,
    spec: &'a ScanSpec,
    spans: &'a mut Vec<Span>,
}

impl Kernel for LocateFields<'_> {
    type Output = bool;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> bool {
        let Self { rows, spec: &ScanSpec { delimiter, prefix_len, ref columns }, spans } = self;
        spans.resize(rows.len() * columns.len(), Span::default());
        let lines = rows.bounds.array_windows().map(|&[start, next_start]| (start + prefix_len as u32, next_start - 1));
        let data = rows.data.padded();
        match columns[..] {
            [] => false,
            [(0, _)] if memchr::memchr(delimiter, &rows.data).is_none() => {
                spans.iter_mut().zip(lines).for_each(|(span, (start, end))| *span = Span { start, end });
                false
            }
            // With the number of columns known, the loop over them is unrolled.
            [a] => locate_rows(simd, data, delimiter, &[a], lines, spans),
            [a, b] => locate_rows(simd, data, delimiter, &[a, b], lines, spans),
            _ => locate_rows(simd, data, delimiter, columns, lines, spans),
        }
    }
}

#[inline(always)]
fn locate_rows(
    simd: impl Simd,
    data: &[u8],
    delimiter: u8,
    columns: &[(usize, usize)],
    lines: impl Iterator<Item = (u32, u32)>,
    spans: &mut [Span],
) -> bool {
    let last_column = columns[columns.len() - 1].0;
    let mut rows = spans.chunks_exact_mut(columns.len()).zip(lines).enumerate();
    let mut has_missing_field = false;
    // Fast path: fields in a row's first 64 bytes need only one mask. The fast path is abandoned once more than about
    // one row in eight needs a `Window`.
    let mut miss_count = 0;
    for (row, (spans, (start, end))) in rows.by_ref() {
        let row_end_bit = 1u64.unbounded_shl(end - start);
        let terminators = simd.match_byte(load_prefix(&data[start as usize..]), delimiter)
            & row_end_bit.wrapping_sub(1)
            | row_end_bit;
        if terminators.count_ones() as usize > last_column {
            for &(column, slot) in columns {
                let (start_offset, end_offset) =
                    (simd.select_bit(terminators << 1 | 1, column as u32), simd.select_bit(terminators, column as u32));
                spans[slot] = Span { start: start + start_offset, end: start + end_offset };
            }
            continue;
        }
        has_missing_field |= Window::new(simd, data, delimiter, start, end).locate_fields(columns, spans);
        miss_count += 1;
        if miss_count > 2 + row / 8 {
            break;
        }
    }
    for (_, (spans, (start, end))) in rows {
        has_missing_field |= Window::new(simd, data, delimiter, start, end).locate_fields(columns, spans);
    }
    has_missing_field
}

/// The delimiters in 128 bytes of a row. Most rows fit in one window, and need no loop.
struct Window<'a, S> {
    simd: S,
    data: &'a [u8],
    delimiter: u8,
    /// The offset in `data` of the window's first byte.
    base: u32,
    row_end: u32,
    delimiter_masks: [u64; 2],
    delimiter_counts: [u32; 2],
    /// The number of delimiters in the row before `base`.
    preceding_delimiters: usize,
}

impl<'a, S: Simd> Window<'a, S> {
    #[inline(always)]
    fn new(simd: S, data: &'a [u8], delimiter: u8, base: u32, row_end: u32) -> Self {
        let mut window = Self {
            simd,
            data,
            delimiter,
            base,
            row_end,
            delimiter_masks: [0; 2],
            delimiter_counts: [0; 2],
            preceding_delimiters: 0,
        };
        window.load_masks();
        window
    }

    #[inline(always)]
    fn load_masks(&mut self) {
        let bytes = &self.data[self.base as usize..][..128];
        let low = self.simd.match_byte(load_prefix(bytes), self.delimiter);
        let high = self.simd.match_byte(load_prefix(&bytes[64..]), self.delimiter);
        self.delimiter_masks = [low, high];
        self.delimiter_counts = [low.count_ones(), high.count_ones()];
    }

    /// Stores the span of each of `columns` in `spans`, and returns whether the row lacks any of them.
    #[inline(always)]
    fn locate_fields(mut self, columns: &[(usize, usize)], spans: &mut [Span]) -> bool {
        let (mut next_column, mut span) = (0, Span { start: 0, end: self.base.wrapping_sub(1) });
        for &(column, slot) in columns {
            let start = if column == next_column { span.end } else { self.find_column_end(column - 1) }.wrapping_add(1);
            (next_column, span) = (column + 1, Span { start, end: self.find_column_end(column) });
            spans[slot] = span;
        }
        span.is_missing()
    }

    /// The end offset of `column`: its delimiter, or the row's end. `column` must not decrease between calls.
    #[inline(always)]
    fn find_column_end(&mut self, column: usize) -> u32 {
        loop {
            let rank = column - self.preceding_delimiters;
            let delimiter_count = (self.delimiter_counts[0] + self.delimiter_counts[1]) as usize;
            if rank < delimiter_count {
                let (mask, rank, offset) = std::hint::select_unpredictable(
                    (rank as u32) < self.delimiter_counts[0],
                    (self.delimiter_masks[0], rank as u32, 0),
                    (self.delimiter_masks[1], (rank as u32).wrapping_sub(self.delimiter_counts[0]), 64),
                );
                // A delimiter past `row_end` belongs to a later row.
                return self.row_end.min(self.base + offset + self.simd.select_bit(mask, rank));
            }
            if self.base + 128 >= self.row_end {
                return self.row_end;
            }
            self.preceding_delimiters += delimiter_count;
            self.base += 128;
            self.load_masks();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ByteStrings, CheckFieldCount, InstructionSet, LocateFields, ScanSpec, SplitRows, run_kernel};

    #[test]
    fn field_count_check_detects_extra_and_missing_fields() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..3000 {
            let (field_count, max_field_len) = (random.usize(1..12).pow(2), random.usize(1..20));
            let mut field_counts = vec![field_count; random.usize(2..30)];
            let removed_fields = random.usize(0..field_count.min(3));
            (field_counts[0], field_counts[1]) =
                (field_count - removed_fields, field_count + removed_fields * random.usize(0..2));
            random.shuffle(&mut field_counts);
            let mut generate_row = |&field_count| {
                (0..field_count).map(|_| "a".repeat(random.usize(0..max_field_len))).collect::<Vec<_>>().join("\t")
                    + "\n"
            };
            let text = field_counts.iter().map(&mut generate_row).collect::<String>() + &"\0".repeat(63);
            for instruction_set in InstructionSet::detect_supported() {
                assert_eq!(
                    run_kernel(
                        instruction_set,
                        CheckFieldCount { chunks: text.as_bytes().as_chunks().0, delimiter: b'\t', field_count }
                    ),
                    removed_fields == 0,
                    "{instruction_set:?}"
                );
            }
        }
    }

    #[test]
    fn every_instruction_set_matches_scalar_splitting() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..1500 {
            let (letter_count, tab_count) = (random.usize(0..300), random.usize(0..40));
            let alphabet =
                ["a".repeat(letter_count), "\t".repeat(tab_count), "\r ".repeat(random.usize(0..2)), "\n".into()]
                    .concat();
            let text: Vec<u8> = (0..random.usize(0..9000))
                .map(|_| *random.choice(alphabet.as_bytes()).unwrap())
                .chain(*b"\n")
                .collect();
            let lines: Vec<&[u8]> = text.split_inclusive(|&byte| byte == b'\n').collect();
            let columns: Vec<_> = (0..50).filter(|&column| random.usize(0..2 + column) == 0).zip(0..).collect();
            let spec = ScanSpec { delimiter: b'\t', prefix_len: 0, columns };
            for instruction_set in InstructionSet::detect_supported() {
                let mut rows = ByteStrings::default();
                rows.data.spare_capacity(text.len()).fill(*random.choice(b"\n\t\r").unwrap());
                rows.data.extend(&text);
                let properties = run_kernel(instruction_set, SplitRows(&mut rows));
                assert_eq!(rows.iter().collect::<Vec<_>>(), lines, "{instruction_set:?}");
                assert_eq!(properties.has_carriage_return, text.contains(&b'\r'), "{instruction_set:?}");
                assert_eq!(
                    properties.may_have_blank_line,
                    lines.iter().any(|line| b" \n".contains(&line[0])),
                    "{instruction_set:?}"
                );
                let mut spans = Vec::new();
                let has_missing_field =
                    run_kernel(instruction_set, LocateFields { rows: &rows, spec: &spec, spans: &mut spans });
                assert_eq!(has_missing_field, spans.iter().any(|span| span.is_missing()), "{instruction_set:?}");
                let actual = spans.iter().map(|span| text.get(span.start as usize..span.end as usize));
                let expected = lines.iter().flat_map(|line| {
                    spec.columns
                        .iter()
                        .map(|&(column, _)| line[..line.len() - 1].split(|&byte| byte == b'\t').nth(column))
                });
                assert!(actual.eq(expected), "{instruction_set:?}");
            }
        }
    }
}
