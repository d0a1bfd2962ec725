//! The spill file format for rows: a sequence of frames.
//!
//! ```text
//! [ size of the lengths: u32 ] [ size of the rows: u32 ] [ each row's length, as a varint ] [ the rows ]
//! ```

use std::ops::Range;

use super::Batch;
use crate::error::Result;
use crate::runtime::buffer::{Buffer, ByteStrings, load_prefix, read_varint};

const HEADER_BYTES: usize = 8;
/// The approximate per-row memory overhead in a merge. It limits the row count of frames and blocks with short rows.
const ROW_OVERHEAD_BYTES: usize = 16;

/// Appends frames of about `frame_size` bytes each.
pub fn write_frames(rows: &ByteStrings, frame_size: usize, out: &mut Buffer) {
    write_frames_for_range(rows, 0..rows.len(), frame_size, out);
}

pub fn write_frames_for_range(rows: &ByteStrings, row_range: Range<usize>, frame_size: usize, out: &mut Buffer) {
    let mut bounds = &rows.bounds[row_range.start..=row_range.end];
    while let [start, ends @ ..] = bounds
        && !ends.is_empty()
    {
        let row_count = ends.partition_point(|end| (end - start) as usize <= frame_size);
        let row_count = row_count.min(frame_size / ROW_OVERHEAD_BYTES).max(1);
        let header_offset = out.len();
        out.extend(&[0; HEADER_BYTES]);
        bounds[..=row_count].windows(2).for_each(|pair| out.write_varint((pair[1] - pair[0]).into()));
        let section_sizes = [(out.len() - header_offset - HEADER_BYTES) as u32, bounds[row_count] - start];
        out[header_offset..header_offset + HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&section_sizes));
        out.extend(&rows.data[*start as usize..bounds[row_count] as usize]);
        bounds = &bounds[row_count..];
    }
}

/// Decodes complete frames into `rows` until they fill a block of `block_size`. Returns the number of bytes consumed,
/// and the number of bytes after those that are required to continue.
pub fn read_frames(frames: &[u8], block_size: usize, rows: &mut ByteStrings) -> (usize, usize) {
    let mut unread_bytes = frames;
    let mut required_len = HEADER_BYTES;
    while unread_bytes.len() >= HEADER_BYTES && rows.len() * ROW_OVERHEAD_BYTES < block_size {
        let [encoded_lengths_len, data_len] =
            bytemuck::cast::<[u8; HEADER_BYTES], [u32; 2]>(load_prefix(unread_bytes)).map(|size| size as usize);
        required_len = HEADER_BYTES + encoded_lengths_len + data_len;
        let Some(frame) = unread_bytes.split_off(..required_len) else { break };
        let (mut encoded_lengths, data) = frame[HEADER_BYTES..].split_at(encoded_lengths_len);
        let mut end = rows.data.len() as u32;
        rows.data.extend(data);
        while !encoded_lengths.is_empty() {
            end += read_varint(&mut encoded_lengths) as u32;
            rows.bounds.push(end);
        }
    }
    (frames.len() - unread_bytes.len(), required_len)
}

/// Reads the frames in a byte range of a file, one block at a time.
pub struct FrameReader {
    unread_range: Range<u64>,
}

impl FrameReader {
    pub fn new(byte_range: Range<u64>) -> Self {
        Self { unread_range: byte_range }
    }

    pub fn is_done(&self) -> bool {
        self.unread_range.is_empty()
    }

    /// Fills the batch's block, which must be empty. It stays empty only if the reader `is_done`.
    pub fn read_block(
        &mut self,
        batch: &mut Batch,
        block_size: usize,
        read_at: impl Fn(&mut [u8], u64) -> Result<()>,
    ) -> Result<()> {
        let (rows, frames) = (&mut batch.block.rows, &mut batch.scratch_rows.data);
        let mut target_len = block_size;
        frames.clear();
        while rows.is_empty() && !self.is_done() {
            let read_len = (target_len.min((self.unread_range.end - self.unread_range.start) as usize))
                .saturating_sub(frames.len());
            if read_len == 0 {
                return Err(crate::failure!(
                    "a temporary file is corrupt: the frame at offset {} is truncated",
                    self.unread_range.start
                ));
            }
            let offset = self.unread_range.start + frames.len() as u64;
            read_at(&mut frames.spare_capacity(read_len)[..read_len], offset)?;
            frames.advance(read_len);
            let (consumed_len, required_len) = read_frames(frames, block_size, rows);
            self.unread_range.start += consumed_len as u64;
            target_len = required_len;
        }
        Ok(())
    }
}
