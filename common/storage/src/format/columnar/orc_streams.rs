//! The encodings of ORC's streams, from the ORC v1 specification.

use hpipe_core::error::{Result, ResultExt};
use orc_rust::proto::CompressionKind;

use crate::codec::Codec;

pub const COMPRESSION_BLOCK_SIZE: usize = 256 << 10;

const MIN_RUN_LEN: usize = 3;
const MAX_SHORT_REPEAT_LEN: usize = 10;
const MAX_INTEGER_RUN_LEN: usize = 512;
const MAX_BYTE_LITERAL_LEN: usize = 128;
const MAX_BYTE_RUN_LEN: usize = 127 + MIN_RUN_LEN;
/// The bit widths that are written, each with its code in a run's header. Readers decode these widths fastest.
const BIT_WIDTHS: [(u32, u8); 11] =
    [(1, 0), (2, 1), (4, 3), (8, 7), (16, 15), (24, 23), (32, 27), (40, 28), (48, 29), (56, 30), (64, 31)];

pub fn encode_zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

pub fn write_varint(mut value: u128, output: &mut Vec<u8>) {
    while value >= 0x80 {
        output.push(value as u8 | 0x80);
        value >>= 7;
    }
    output.push(value as u8);
}

/// Splits `values` into literal sequences and runs of one repeated value. Calls `visit` with each slice, and with
/// `true` if the slice is a run.
fn split_runs<T: PartialEq>(
    mut values: &[T],
    min_run_len: usize,
    max_run_len: usize,
    max_literal_len: usize,
    mut visit: impl FnMut(&[T], bool),
) {
    while let Some(first) = values.first() {
        let run_len = values.iter().take(max_run_len).take_while(|value| *value == first).count();
        let is_run = run_len >= min_run_len;
        let len = if is_run {
            run_len
        } else {
            let candidates = &values[..values.len().min(max_literal_len)];
            let starts_run =
                |window: &[T]| window[0] == window[min_run_len - 1] && window.iter().all(|value| *value == window[0]);
            candidates.windows(min_run_len).position(starts_run).unwrap_or(candidates.len())
        };
        visit(&values[..len], is_run);
        values = &values[len..];
    }
}

/// Encodes `values` with ORC's byte run-length encoding.
pub fn encode_bytes(values: &[u8]) -> Vec<u8> {
    let mut output = Vec::new();
    split_runs(values, MIN_RUN_LEN, MAX_BYTE_RUN_LEN, MAX_BYTE_LITERAL_LEN, |bytes, is_run| {
        if is_run {
            output.extend([(bytes.len() - MIN_RUN_LEN) as u8, bytes[0]]);
        } else {
            output.push((bytes.len() as u8).wrapping_neg());
            output.extend(bytes);
        }
    });
    output
}

pub fn encode_booleans(values: &[bool]) -> Vec<u8> {
    let pack_byte =
        |bits: &[bool]| bits.iter().enumerate().fold(0, |byte, (index, &bit)| byte | u8::from(bit) << (7 - index));
    encode_bytes(&values.chunks(8).map(pack_byte).collect::<Vec<u8>>())
}

/// Encodes `values` with ORC's integer run-length encoding, version 2. Signed values must be zigzag-encoded already.
pub fn encode_integers(values: &[u64]) -> Vec<u8> {
    const DIRECT: u8 = 0x40;
    const DELTA: u8 = 0xC0;
    /// A shorter run of narrow values costs more in headers than it saves.
    const MIN_INTEGER_RUN_LEN: usize = 8;
    let mut output = Vec::new();
    split_runs(values, MIN_INTEGER_RUN_LEN, MAX_INTEGER_RUN_LEN, MAX_INTEGER_RUN_LEN, |run, is_run| {
        let [len_high, len_low] = (run.len() as u16 - 1).to_be_bytes();
        let bit_count = run.iter().fold(1, |bits, value| bits | value).ilog2() + 1;
        if is_run && run.len() <= MAX_SHORT_REPEAT_LEN {
            let byte_count = bit_count.div_ceil(8) as usize;
            output.push(((byte_count - 1) << 3 | (run.len() - MIN_RUN_LEN)) as u8);
            output.extend(&run[0].to_be_bytes()[8 - byte_count..]);
        } else if is_run {
            output.extend([DELTA | len_high, len_low]);
            write_varint(run[0].into(), &mut output);
            output.push(0);
        } else {
            let (width, code) = BIT_WIDTHS.into_iter().find(|(width, _)| *width >= bit_count).expect("64 is listed");
            output.extend([DIRECT | code << 1 | len_high, len_low]);
            pack_bits(run, width as usize, &mut output);
        }
    });
    output
}

/// Appends each of `values` as `bit_width` bits, most significant bit first. `bit_width` must be a divisor or a
/// multiple of 8.
fn pack_bits(values: &[u64], bit_width: usize, output: &mut Vec<u8>) {
    if bit_width < 8 {
        output.extend(values.chunks(8 / bit_width).map(|group| {
            group
                .iter()
                .enumerate()
                .fold(0, |byte, (index, &value)| byte | (value as u8) << (8 - bit_width * (index + 1)))
        }));
        return;
    }
    for value in values {
        output.extend_from_slice(&(value << (64 - bit_width)).to_be_bytes());
        output.truncate(output.len() - (8 - bit_width / 8));
    }
}

pub fn get_compression_kind(codec: Option<Codec>) -> CompressionKind {
    match codec {
        None => CompressionKind::None,
        Some(Codec::Snappy) => CompressionKind::Snappy,
        Some(Codec::Zstd) => CompressionKind::Zstd,
        Some(Codec::Lz4) => CompressionKind::Lz4,
        Some(_) => CompressionKind::Zlib,
    }
}

/// Appends a block of a compressed stream with its header, which says whether the block is stored uncompressed.
pub fn write_block(block: &[u8], is_uncompressed: bool, output: &mut Vec<u8>) {
    output.extend(&((block.len() as u32) << 1 | u32::from(is_uncompressed)).to_le_bytes()[..3]);
    output.extend(block);
}

pub fn compress_stream(bytes: Vec<u8>, kind: CompressionKind) -> Result<Vec<u8>> {
    if kind == CompressionKind::None {
        return Ok(bytes);
    }
    let mut output = Vec::new();
    for block in bytes.chunks(COMPRESSION_BLOCK_SIZE) {
        let compressed = match kind {
            CompressionKind::Snappy => snap::raw::Encoder::new().compress_vec(block).context("Snappy")?,
            CompressionKind::Zstd => zstd::bulk::compress(block, 1).context("zstd")?,
            CompressionKind::Lz4 => lz4_flex::block::compress(block),
            _ => {
                let mut compressor =
                    libdeflater::Compressor::new(libdeflater::CompressionLvl::new(1).expect("level 1 is valid"));
                let mut deflated = vec![0; compressor.deflate_compress_bound(block.len())];
                let len = compressor.deflate_compress(block, &mut deflated).expect("the buffer is large enough");
                deflated.truncate(len);
                deflated
            }
        };
        let is_uncompressed = compressed.len() >= block.len();
        write_block(if is_uncompressed { block } else { &compressed }, is_uncompressed, &mut output);
    }
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodings_match_the_examples_of_the_specification() {
        assert_eq!(encode_bytes(&[0; 100]), [0x61, 0x00]);
        assert_eq!(encode_bytes(&[0x44, 0x45]), [0xFE, 0x44, 0x45]);
        assert_eq!(encode_booleans(&[true, false, false, false, false, false, false, false]), [0xFF, 0x80]);
        assert_eq!(encode_integers(&[10_000; 8]), [0x0D, 0x27, 0x10]);
        assert_eq!(
            encode_integers(&[23713, 43806, 57005, 48879]),
            [0x5E, 0x03, 0x5C, 0xA1, 0xAB, 0x1E, 0xDE, 0xAD, 0xBE, 0xEF]
        );
    }
}
