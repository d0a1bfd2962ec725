//! Byte buffers with padding after their end, so that hot loops may read and write whole words.

use std::ops::{Deref, DerefMut};

/// Number of bytes past the end of a buffer's contents that are safe to access.
pub const PADDING_BYTES: usize = 128;

#[derive(Clone)]
pub struct Buffer {
    /// At least `len + PADDING_BYTES` bytes long. The bytes past `len` are arbitrary.
    bytes: Vec<u8>,
    len: usize,
}

impl Default for Buffer {
    fn default() -> Self {
        Self { bytes: vec![0; PADDING_BYTES], len: 0 }
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        let mut buffer = Self::default();
        buffer.extend(bytes);
        buffer
    }
}

impl Buffer {
    /// Returns the contents, followed by at least `PADDING_BYTES` bytes of padding.
    #[inline]
    pub fn padded(&self) -> &[u8] {
        &self.bytes
    }

    /// Bytes allocated for contents, excluding the padding.
    pub fn capacity(&self) -> usize {
        self.bytes.len() - PADDING_BYTES
    }

    /// Number of bytes that `try_spare_capacity(additional)` would allocate.
    pub fn compute_growth(&self, additional: usize) -> usize {
        (self.len + additional).saturating_sub(self.capacity())
    }

    /// Returns at least `additional + PADDING_BYTES` writable bytes after the contents. Call `advance` to append what
    /// was written there.
    #[inline(always)]
    pub fn spare_capacity(&mut self, additional: usize) -> &mut [u8] {
        if self.bytes.len() < self.len + additional + PADDING_BYTES {
            self.grow(additional);
        }
        &mut self.bytes[self.len..]
    }

    /// Returns exactly `additional` writable bytes after the contents, or `None` if allocation fails. Use it when
    /// `additional` comes from the input and may be too large to allocate.
    pub fn try_spare_capacity(&mut self, additional: usize) -> Option<&mut [u8]> {
        let padded_len = (self.len + additional + PADDING_BYTES).max(self.bytes.len());
        self.bytes.try_reserve_exact(padded_len - self.bytes.len()).ok()?;
        self.bytes.resize(padded_len, 0);
        Some(&mut self.bytes[self.len..][..additional])
    }

    #[cold]
    fn grow(&mut self, additional: usize) {
        let padded_len = (self.len + additional + PADDING_BYTES).max(self.bytes.len() + self.bytes.len() / 8);
        self.bytes.resize(padded_len, 0);
    }

    #[inline(always)]
    pub fn advance(&mut self, written_bytes: usize) {
        self.len += written_bytes;
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    #[inline(always)]
    pub fn push(&mut self, byte: u8) {
        self.spare_capacity(1)[0] = byte;
        self.len += 1;
    }

    #[inline(always)]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.spare_capacity(bytes.len())[..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    /// Like `extend`, but faster for `bytes` that are usually short.
    #[inline(always)]
    pub fn extend_short(&mut self, bytes: &[u8]) {
        self.len += copy_unpadded(self.spare_capacity(bytes.len()), bytes);
    }

    /// Appends the first `len` bytes of `padded`, a slice that extends into its buffer's padding.
    #[inline(always)]
    pub fn extend_padded(&mut self, padded: &[u8], len: usize) {
        copy_padded(self.spare_capacity(len), padded, len);
        self.len += len;
    }

    /// Appends `value` as a varint, which `read_varint` decodes.
    #[inline(always)]
    pub fn write_varint(&mut self, value: u64) {
        self.write_varints([value]);
    }

    #[inline(always)]
    pub fn write_varints<const N: usize>(&mut self, values: [u64; N]) {
        let buffer = self.spare_capacity(MAX_VARINT_BYTES * N);
        self.len += values.into_iter().fold(0, |len, value| len + encode_varint(value, &mut buffer[len..]));
    }

    /// Appends `bytes` with a varint length prefix, which `read_length_prefixed` decodes.
    #[inline]
    pub fn write_length_prefixed(&mut self, bytes: &[u8]) {
        self.write_varint(bytes.len() as u64);
        self.extend(bytes);
    }
}

/// Copies `len` bytes and returns `len`. A short value is copied as 32 bytes, which avoids a `memcpy` call.
#[inline(always)]
pub fn copy_padded(destination: &mut [u8], source: &[u8], len: usize) -> usize {
    match (destination.first_chunk_mut::<32>(), source.first_chunk()) {
        (Some(destination), Some(source)) if len <= 32 => *destination = *source,
        _ => destination[..len].copy_from_slice(&source[..len]),
    }
    len
}

/// Copies `source` to the start of `destination`, and returns its length. A short source is copied with two overlapping
/// moves, which is faster than a call of `memcpy`.
#[inline(always)]
pub fn copy_unpadded(destination: &mut [u8], source: &[u8]) -> usize {
    #[inline(always)]
    fn copy_ends<const N: usize>(destination: &mut [u8], source: &[u8]) {
        let tail_start = source.len() - N;
        destination[..N].copy_from_slice(&source[..N]);
        destination[tail_start..][..N].copy_from_slice(&source[tail_start..]);
    }
    let len = source.len();
    match len {
        0 => {}
        1..4 => {
            (destination[0], destination[len / 2], destination[len - 1]) = (source[0], source[len / 2], source[len - 1])
        }
        4..8 => copy_ends::<4>(destination, source),
        8..16 => copy_ends::<8>(destination, source),
        16..=32 => copy_ends::<16>(destination, source),
        _ => destination[..len].copy_from_slice(source),
    }
    len
}

pub const MAX_VARINT_BYTES: usize = 10;

/// Encodes `value` as an unsigned LEB128 varint and returns its length. `buffer` must have at least 16 bytes.
#[inline(always)]
pub fn encode_varint(mut value: u64, buffer: &mut [u8]) -> usize {
    let buffer: &mut [u8; 16] = buffer.first_chunk_mut().expect("buffers are padded");
    let mut offset = 0;
    while value >= 0x80 {
        buffer[offset % 16] = value as u8 | 0x80;
        value >>= 7;
        offset += 1;
    }
    buffer[offset % 16] = value as u8;
    offset + 1
}

#[inline(always)]
pub fn read_varint(bytes: &mut &[u8]) -> u64 {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes[0];
        *bytes = &bytes[1..];
        value |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            break;
        }
    }
    value
}

#[inline]
pub fn read_length_prefixed<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let len = read_varint(bytes) as usize;
    let (value, rest) = bytes.split_at(len);
    *bytes = rest;
    value
}

/// Returns the first `N` bytes as an array.
#[inline(always)]
pub fn load_prefix<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("buffers are padded")
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl std::io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Byte strings stored contiguously, such as the rows of a block or their keys.
#[derive(Clone)]
pub struct ByteStrings {
    pub data: Buffer,
    /// Item `i` is `data[bounds[i]..bounds[i + 1]]`. The first bound is 0.
    pub bounds: Vec<u32>,
}

impl Default for ByteStrings {
    fn default() -> Self {
        Self { data: Buffer::default(), bounds: vec![0] }
    }
}

impl ByteStrings {
    #[inline]
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.data.padded()[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    /// Returns the padded slice that starts at item `index`, and the item's length.
    #[inline(always)]
    pub fn padded(&self, index: usize) -> (&[u8], usize) {
        let (start, end) = (self.bounds[index] as usize, self.bounds[index + 1] as usize);
        (&self.data.padded()[start..], end - start)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.bounds.windows(2).map(|pair| &self.data.padded()[pair[0] as usize..pair[1] as usize])
    }

    /// Completes an item from the bytes appended to `data` since the previous item.
    #[inline(always)]
    pub fn finish_item(&mut self) {
        let end = u32::try_from(self.data.len).expect("a block stays under 4 GB");
        self.bounds.push(end);
    }

    #[inline]
    pub fn push(&mut self, item: &[u8]) {
        self.data.extend(item);
        self.finish_item();
    }

    #[inline(always)]
    pub fn push_from(&mut self, other: &Self, index: usize) {
        let (padded, len) = other.padded(index);
        self.data.extend_padded(padded, len);
        self.finish_item();
    }

    /// Appends an item for each of `items` until `write` returns `None`, and returns the number appended. `write`
    /// receives padded spare capacity and returns the item's length. The lengths may total at most `max_bytes`.
    ///
    /// Use this in hot loops: the write offset stays in a register, and no capacity check is needed per item.
    #[inline(always)]
    pub fn fill<T>(
        &mut self,
        max_bytes: usize,
        mut items: impl ExactSizeIterator<Item = T>,
        mut write: impl FnMut(T, &mut [u8]) -> Option<usize>,
    ) -> usize {
        let mut end = self.data.len;
        let initial_bound_count = self.bounds.len();
        assert!(u32::try_from(end + max_bytes).is_ok(), "a block stays under 4 GB");
        self.data.spare_capacity(max_bytes);
        self.bounds.reserve(items.len());
        let bytes = &mut self.data.bytes[..];
        let mut is_stopped = false;
        while !is_stopped && items.len() > 0 {
            let mut ends = [0; 64];
            let mut item_count = 0;
            for (slot, item) in ends.iter_mut().zip(&mut items) {
                let Some(len) = write(item, &mut bytes[end..]) else {
                    is_stopped = true;
                    break;
                };
                end += len;
                *slot = end as u32;
                item_count += 1;
            }
            self.bounds.extend_from_slice(&ends[..item_count]);
        }
        self.data.len = end;
        self.bounds.len() - initial_bound_count
    }

    /// Replaces the items with those of `other` at `indices`, which must be distinct.
    pub fn gather(&mut self, other: &Self, indices: impl ExactSizeIterator<Item = usize>) {
        let (data, bounds) = (other.data.padded(), &other.bounds[..]);
        self.clear();
        self.fill(other.data.len, indices, |index, buffer| {
            let (start, end) = (bounds[index] as usize, bounds[index + 1] as usize);
            Some(copy_padded(buffer, &data[start..], end - start))
        });
    }

    /// Yields the padded slice that starts at each item, and the item's length.
    #[inline(always)]
    pub fn iter_padded(&self) -> impl ExactSizeIterator<Item = (&[u8], usize)> {
        let data = self.data.padded();
        self.bounds.array_windows().map(move |&[start, end]| (&data[start as usize..], (end - start) as usize))
    }

    pub fn extend_from(&mut self, other: &Self, indices: std::ops::Range<usize>) {
        let (start, end) = (other.bounds[indices.start], other.bounds[indices.end]);
        let offset_delta = (self.data.len as u32).wrapping_sub(start);
        self.data.extend(&other.data[start as usize..end as usize]);
        let ends = &other.bounds[indices.start + 1..=indices.end];
        self.bounds.extend(ends.iter().map(|end| end.wrapping_add(offset_delta)));
    }

    /// Appends each of `items`, which need no padding.
    pub fn extend_slices(&mut self, items: &[&[u8]]) {
        let byte_count = items.iter().map(|item| item.len()).sum();
        self.fill(byte_count, items.iter(), |item, buffer| Some(copy_unpadded(buffer, item)));
    }

    /// Retains the first `len` items, and discards the bytes of an unfinished item.
    pub fn truncate(&mut self, len: usize) {
        self.bounds.truncate(len + 1);
        self.data.truncate(self.bounds[self.len()] as usize);
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Retains the items at `indices`, which must be ascending.
    pub fn retain_indices(&mut self, indices: &[u32]) {
        if indices.len() == self.len() {
            return;
        }
        let mut end = 0;
        for (new_index, &index) in indices.iter().enumerate() {
            let source_range = self.bounds[index as usize] as usize..self.bounds[index as usize + 1] as usize;
            self.bounds[new_index] = end as u32;
            self.data.bytes.copy_within(source_range.clone(), end);
            end += source_range.len();
        }
        self.bounds[indices.len()] = end as u32;
        self.truncate(indices.len());
    }

    /// Allocated memory in bytes.
    pub fn memory_size(&self) -> usize {
        self.data.capacity() + self.bounds.capacity() * 4
    }
}
