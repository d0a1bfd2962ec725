//! LZO1X blocks. `lzokay` decompresses them. Its compressor searches exhaustively, so the greedy one here replaces it.

use std::io;

const MIN_MATCH_LEN: usize = 4;
/// The distance limits of the three match instructions, which the format calls M2, M3 and M4.
const M2_MAX_DISTANCE: usize = 0x800;
const M3_MAX_DISTANCE: usize = 0x4000;
const M4_MAX_DISTANCE: usize = 0xBFFF;
const HASH_BITS: u32 = 14;
const END_OF_STREAM: [u8; 3] = [0x11, 0, 0];

pub fn decompress_block(compressed: &[u8], uncompressed: &mut [u8]) -> io::Result<usize> {
    lzokay::decompress::decompress(compressed, uncompressed).map_err(|_| io::Error::other("an LZO block is invalid"))
}

pub fn compress_block(uncompressed: &[u8]) -> Vec<u8> {
    let load_word = |offset: usize| u32::from_le_bytes(*uncompressed[offset..].first_chunk().expect("4 bytes remain"));
    let mut out = Vec::with_capacity(uncompressed.len() / 2);
    let mut last_offsets = vec![0u32; 1 << HASH_BITS];
    let (mut offset, mut literal_start) = (1, 0);
    while offset + MIN_MATCH_LEN <= uncompressed.len() {
        let word = load_word(offset);
        let slot = &mut last_offsets[(word.wrapping_mul(0x9E37_79B1) >> (u32::BITS - HASH_BITS)) as usize];
        let candidate = std::mem::replace(slot, offset as u32) as usize;
        if offset - candidate > M4_MAX_DISTANCE || load_word(candidate) != word {
            // The step grows with the distance from the last match, so incompressible data is skipped quickly.
            offset += 1 + (offset - literal_start) / 32;
            continue;
        }
        let len = count_equal_bytes(&uncompressed[candidate..], &uncompressed[offset..]);
        push_literals(&uncompressed[literal_start..offset], &mut out);
        push_match(offset - candidate, len, &mut out);
        offset += len;
        literal_start = offset;
    }
    push_literals(&uncompressed[literal_start..], &mut out);
    out.extend(END_OF_STREAM);
    out
}

fn count_equal_bytes(left: &[u8], right: &[u8]) -> usize {
    let mut len = 0;
    for (left_word, right_word) in left.as_chunks().0.iter().zip(right.as_chunks().0) {
        let difference = u64::from_le_bytes(*left_word) ^ u64::from_le_bytes(*right_word);
        len += difference.trailing_zeros() as usize / 8;
        if difference != 0 {
            return len;
        }
    }
    len + left[len..].iter().zip(&right[len..]).take_while(|(left, right)| left == right).count()
}

/// Appends `opcode` with `len` in its low bits, or followed by the excess if `len` is above `max_inline_len`.
fn push_length(opcode: u8, len: usize, max_inline_len: usize, out: &mut Vec<u8>) {
    if len <= max_inline_len {
        return out.push(opcode | len as u8);
    }
    let excess = len - max_inline_len - 1;
    out.push(opcode);
    out.resize(out.len() + excess / 255, 0);
    out.push((excess % 255 + 1) as u8);
}

fn push_literals(literals: &[u8], out: &mut Vec<u8>) {
    match (literals.len(), &mut out[..]) {
        (0, _) => {}
        (len @ ..=238, []) => out.push(17 + len as u8),
        // The length of up to 3 literals is stored in the low bits of the preceding match instruction.
        (len @ ..=3, [.., state_byte, _]) => *state_byte |= len as u8,
        (len, _) => push_length(0, len - 3, 15, out),
    }
    out.extend_from_slice(literals);
}

fn push_match(distance: usize, len: usize, out: &mut Vec<u8>) {
    if len <= 8 && distance <= M2_MAX_DISTANCE {
        return out.extend([((len - 1) << 5 | ((distance - 1) & 7) << 2) as u8, ((distance - 1) >> 3) as u8]);
    }
    let encoded_distance = if distance <= M3_MAX_DISTANCE {
        push_length(32, len - 2, 31, out);
        distance - 1
    } else {
        let excess = distance - M3_MAX_DISTANCE;
        push_length(16 | (excess >> 11) as u8 & 8, len - 2, 7, out);
        excess
    };
    out.extend(((encoded_distance << 2) as u16).to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut uncompressed = vec![random.u8(..)];
            for _ in 0..random.usize(..60) {
                let max_len = [4, 12, 600, 9000][random.usize(..4)];
                let (start, len) = (random.usize(..uncompressed.len()), random.usize(..max_len));
                let is_copy = random.bool();
                for index in start..start + len {
                    uncompressed.push(if is_copy { uncompressed[index] } else { random.u8(..) });
                }
            }
            let mut decompressed = vec![0; uncompressed.len()];
            assert_eq!(
                decompress_block(&compress_block(&uncompressed), &mut decompressed).unwrap(),
                uncompressed.len()
            );
            assert_eq!(decompressed, uncompressed);
        }
    }
}
