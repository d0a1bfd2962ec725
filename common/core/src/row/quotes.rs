//! Computes which bytes of CSV text are inside quotes, 64 bytes at a time. A quote opens a quoted field only at the
//! start of a field.
//!
//! ```text
//! text     1,"a,""b""",5" disk
//! quotes   ..1..11.111.........      the last quote is in mid-field, so its bit is cleared
//! inside   ..111.11.1..........      the parity of the quotes so far
//! ```

use std::ops::ControlFlow;

use super::simd::{InstructionSet, Kernel, Simd, run_kernel};

/// Bit `i` of each mask describes the byte at `start + i`.
pub struct QuoteMasks {
    pub start: usize,
    /// Delimiters, line feeds and carriage returns inside quotes.
    pub quoted_separators: u64,
    pub unquoted_separators: u64,
    /// Bytes that follow a closing quote and are neither a separator nor a quote.
    pub after_closing_quotes: u64,
}

/// Calls `visit` for each 64-byte chunk of `data`, until `visit` returns `Break`. The `Continue` value is whether
/// `data` ends inside quotes or with a closing quote.
#[inline(always)]
pub fn scan_quotes<B>(
    data: &[u8],
    delimiter: u8,
    visit: impl FnMut(QuoteMasks) -> ControlFlow<B>,
) -> ControlFlow<B, bool> {
    run_kernel(InstructionSet::detect_best(), QuoteScanner { data, delimiter, visit })
}

/// The positions of the set bits of `mask`, in ascending order and offset by `start`.
#[inline(always)]
pub fn iter_set_bits(start: usize, mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let offset = mask.lowest_one()?;
        mask &= mask - 1;
        Some(start + offset as usize)
    })
}

struct QuoteScanner<'a, V> {
    data: &'a [u8],
    delimiter: u8,
    visit: V,
}

impl<B, V: FnMut(QuoteMasks) -> ControlFlow<B>> Kernel for QuoteScanner<'_, V> {
    type Output = ControlFlow<B, bool>;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> Self::Output {
        let Self { data, delimiter, mut visit } = self;
        // The state of the byte before the current chunk, each flag as 0 or 1.
        let (mut was_inside_quotes, mut was_separator, mut was_closing_quote) = (0u64, 1, 0);
        for (start, bytes) in (0..).step_by(64).zip(data.chunks(64)) {
            let chunk = bytes.first_chunk().copied().unwrap_or_else(|| {
                let mut chunk = [0; 64];
                chunk[..bytes.len()].copy_from_slice(bytes);
                chunk
            });
            let last_index = bytes.len() - 1;
            let valid_mask = u64::MAX >> (64 - bytes.len());
            let separators =
                (simd.match_byte(chunk, delimiter) | simd.match_byte(chunk, b'\n') | simd.match_byte(chunk, b'\r'))
                    & valid_mask;
            let mut quotes = simd.match_byte(chunk, b'"');
            let (inside, after_closing) = loop {
                let inside = prefix_xor(quotes) ^ was_inside_quotes.wrapping_neg();
                let after_closing = (quotes & !inside) << 1 | was_closing_quote;
                match quotes & inside & !(separators << 1 | was_separator | after_closing) {
                    0 => break (inside, after_closing),
                    literal_quotes => quotes ^= literal_quotes.isolate_lowest_one(),
                }
            };
            visit(QuoteMasks {
                start,
                quoted_separators: separators & inside,
                unquoted_separators: separators & !inside,
                after_closing_quotes: after_closing & !(separators | quotes) & valid_mask,
            })?;
            [was_inside_quotes, was_separator, was_closing_quote] =
                [inside, separators, quotes & !inside].map(|mask| mask >> last_index & 1);
        }
        ControlFlow::Continue(was_inside_quotes | was_closing_quote == 1)
    }
}

/// Each output bit is the XOR of the input bit at that position and all lower bits.
#[inline(always)]
fn prefix_xor(mask: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(mask, |mask, shift| mask ^ mask << shift)
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::{iter_set_bits, scan_quotes};

    #[test]
    fn masks_match_a_scalar_scan() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let text: Vec<u8> = (0..random.usize(..200)).map(|_| *random.choice(b"\"\"\",,\n\rab").unwrap()).collect();
            let mut expected = [const { Vec::new() }; 3];
            let (mut is_inside, mut may_open, mut was_closing_quote) = (false, true, false);
            for (offset, &byte) in text.iter().enumerate() {
                let (is_separator, is_quote) = (b",\n\r".contains(&byte), byte == b'"' && (is_inside || may_open));
                if is_separator {
                    expected[usize::from(!is_inside)].push(offset);
                } else if was_closing_quote && !is_quote {
                    expected[2].push(offset);
                }
                is_inside ^= is_quote;
                was_closing_quote = is_quote && !is_inside;
                may_open = is_separator || was_closing_quote;
            }
            let mut actual = [const { Vec::new() }; 3];
            let end_state = scan_quotes(&text, b',', |masks| {
                for (positions, mask) in actual.iter_mut().zip([
                    masks.quoted_separators,
                    masks.unquoted_separators,
                    masks.after_closing_quotes,
                ]) {
                    positions.extend(iter_set_bits(masks.start, mask));
                }
                ControlFlow::<()>::Continue(())
            });
            assert_eq!(
                (actual, end_state),
                (expected, ControlFlow::Continue(is_inside || was_closing_quote)),
                "{}",
                text.escape_ascii()
            );
        }
    }
}
