//! Parses short numbers in batches. The last bytes of each field are gathered as 64-bit words, and the loop that
//! converts them is branchless, so the compiler vectorizes it.

use hpipe_core::row::scan::Span;
use hpipe_core::row::with_best_instruction_set;
use hpipe_core::value::Decimal64;

pub const WORD_LEN: usize = 8;
const BATCH_SIZE: usize = 64;
/// A word with the lowest bit of each byte set.
const BYTE_LOW_BITS: u64 = u64::from_ne_bytes([1; WORD_LEN]);
/// A number is packed as `unscaled << 8 | scale`. This scale marks a field that was not parsed.
const UNPARSED_SCALE: u8 = u8::MAX;

pub struct ParsedNumbers(Vec<i64>);

impl ParsedNumbers {
    /// Yields each field's number, or `None` if the field was not parsed.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Option<Decimal64>> {
        self.0.iter().map(|&packed| {
            (packed as u8 != UNPARSED_SCALE).then_some(Decimal64 { unscaled: packed >> 8, scale: packed as u8 })
        })
    }
}

/// Parses each span as an optional `-`, then digits with at most one decimal point. The part after the sign must fit in
/// `WORDS` (1 or 2) words. Negative zero is left unparsed, since an exact number cannot represent it.
pub fn parse<const WORDS: usize>(data: &[u8], spans: &[Span]) -> ParsedNumbers {
    with_best_instruction_set(
        #[inline(always)]
        || {
            let mut parsed = Vec::with_capacity(spans.len());
            // A 0 in `lengths` marks a field that is left unparsed.
            let (mut low_words, mut high_words, mut lengths, mut first_bytes) =
                ([0; BATCH_SIZE], [0; BATCH_SIZE], [0; BATCH_SIZE], [0; BATCH_SIZE]);
            for spans in spans.chunks(BATCH_SIZE) {
                for (index, span) in spans.iter().enumerate().take(BATCH_SIZE) {
                    let (start, end) = (span.start as usize, span.end as usize);
                    let trailing_bytes = data.get(..end).and_then(<[u8]>::last_chunk::<{ 2 * WORD_LEN }>);
                    let (Some(trailing_bytes), Some(&first_byte)) = (trailing_bytes, data.get(start)) else {
                        lengths[index] = 0;
                        continue;
                    };
                    let [high, low] = bytemuck::cast::<_, [u64; 2]>(*trailing_bytes).map(u64::from_le);
                    (low_words[index], first_bytes[index], lengths[index]) =
                        (low, i64::from(first_byte), end as i64 - start as i64);
                    if WORDS == 2 {
                        high_words[index] = high;
                    }
                }
                let mut numbers = [0; BATCH_SIZE];
                for index in 0..BATCH_SIZE {
                    numbers[index] = parse_words::<WORDS>(
                        [high_words[index], low_words[index]],
                        lengths[index],
                        first_bytes[index] == i64::from(b'-'),
                    );
                }
                parsed.extend_from_slice(&numbers[..spans.len()]);
            }
            ParsedNumbers(parsed)
        },
    )
}

#[inline(always)]
fn parse_words<const WORDS: usize>([high_word, low_word]: [u64; 2], len: i64, is_negative: bool) -> i64 {
    let sign_mask = -i64::from(is_negative);
    let max_len = (WORDS * WORD_LEN) as i64;
    let len = len + sign_mask;
    let low = ParsedWord::parse(low_word, len);
    let high = if WORDS == 2 { ParsedWord::parse(high_word, len - WORD_LEN as i64) } else { ParsedWord::default() };
    let has_point = low.point_bit | high.point_bit != 0;
    let magnitude =
        u64::from(high.value as u32) * if low.point_bit != 0 { 10_000_000u64 } else { 100_000_000 } + low.value;
    let scale = low.scale + if high.point_bit != 0 { high.scale + WORD_LEN as u64 } else { 0 };
    let is_invalid = (low.invalid_bits | high.invalid_bits != 0)
        | (len <= i64::from(has_point))
        | (len > max_len)
        | ((low.point_bit != 0) & (high.point_bit != 0))
        | (is_negative & (magnitude == 0));
    if is_invalid { UNPARSED_SCALE.into() } else { ((magnitude as i64 ^ sign_mask) - sign_mask) << 8 | scale as i64 }
}

/// The result of parsing the last `len` bytes of one word.
#[derive(Default)]
struct ParsedWord {
    value: u64,
    /// The lowest bit of the decimal point's byte, or 0 if there is no point.
    point_bit: u64,
    /// The number of digits after the decimal point.
    scale: u64,
    /// Non-zero if the bytes contain anything other than digits and one decimal point.
    invalid_bits: u64,
}

impl ParsedWord {
    #[inline(always)]
    fn parse(word: u64, len: i64) -> Self {
        let padding_mask = if len >= WORD_LEN as i64 { 0 } else { u64::MAX >> (8 * len.max(0) as u64 % 64) };
        let bytes = (word ^ (BYTE_LOW_BITS * u64::from(b'0'))) & !padding_mask;
        // After the XOR with b'0', the decimal point is the only valid byte with bit 4 set. Replace it by a zero digit.
        let point_bit = bytes >> 4 & BYTE_LOW_BITS;
        let bytes = bytes ^ (point_bit << 5).wrapping_sub(point_bit << 1);
        let above_nine = (bytes.wrapping_add(BYTE_LOW_BITS * 0x76) | bytes) & (BYTE_LOW_BITS * 0x80);
        let invalid_bits =
            above_nine | (bytes & (point_bit << 8).wrapping_sub(point_bit)) | (point_bit & point_bit.wrapping_sub(1));
        // Shift the digits before the point by one byte to close the gap, then combine them in groups of 2, 4 and 8.
        let integer_digits = if point_bit == 0 { 0 } else { bytes & (point_bit - 1) };
        let digits = bytes ^ integer_digits | integer_digits << 8;
        let two_digit_groups = (digits.wrapping_mul(10).wrapping_add(digits >> 8)) & 0x00FF_00FF_00FF_00FF;
        let four_digit_groups =
            (two_digit_groups.wrapping_mul(100).wrapping_add(two_digit_groups >> 16)) & 0x0000_FFFF_0000_FFFF;
        let value = u64::from(four_digit_groups as u32) * 10_000 + (four_digit_groups >> 32);
        Self { value, point_bit, scale: point_bit.wrapping_mul(0x0706_0504_0302_0100) >> 56, invalid_bits }
    }
}

#[cfg(test)]
mod tests {
    use super::parse;
    use hpipe_core::row::scan::Span;
    use hpipe_core::value::Decimal;

    #[test]
    fn matches_general_parser_on_supported_input() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut data: Vec<u8> = (0..400_000).map(|_| random.digit(10) as u8).collect();
        (0..60_000).for_each(|_| data[random.usize(..400_000)] = *random.choice(b"......---+e /:\0\x1e>\xff").unwrap());
        let spans: Vec<Span> = (16..399_000).map(|start| Span { start, end: start + random.u32(0..20) - 1 }).collect();
        for (parsed, max_len) in [(parse::<1>(&data, &spans), 8), (parse::<2>(&data, &spans), 16)] {
            for (actual, span) in parsed.iter().zip(&spans) {
                let text = data.get(span.start as usize..span.end as usize).unwrap_or_default();
                let unsigned = text.trim_prefix(b"-");
                let is_supported =
                    unsigned.len() <= max_len && unsigned.iter().all(|byte| b"0123456789.".contains(byte));
                let expected = Decimal::parse(text, None)
                    .filter(|number| is_supported && (number.unscaled() != 0 || unsigned == text));
                assert_eq!(
                    actual.map(|number| (number.unscaled.into(), number.scale)),
                    expected.map(|number| (number.unscaled(), number.scale())),
                    "{}",
                    text.escape_ascii()
                );
            }
        }
    }
}
