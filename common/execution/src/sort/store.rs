//! In-memory row storage, and fetching rows by their sort entries.

use std::sync::Arc;

use hpipe_core::key::RowOrdering;
use hpipe_core::row::Batch;
use hpipe_core::runtime::arena::{ArenaMemory, prefetch};
use hpipe_core::runtime::buffer::{ByteStrings, copy_padded};

use super::buckets::RowLengths;
use super::entry::{self, Entry, LONG_ROW_LEN};

/// The rows of a run that fall in one key range.
pub struct Segment<S> {
    pub entries: ArenaMemory,
    pub row_count: usize,
    pub store: S,
    /// The total size of the rows as text.
    pub byte_count: usize,
}

/// The text of a segment's rows, and the ordering that encodes their keys.
pub struct RowStore {
    pub rows: ArenaMemory,
    /// The offset and length of each row of at least `LONG_ROW_LEN` bytes, sorted by offset.
    pub long_rows: Vec<(usize, usize)>,
    pub order: Arc<dyn RowOrdering>,
}

impl RowLengths<Entry> for RowStore {
    #[inline(always)]
    fn row_len(&self, entry: Entry) -> usize {
        match entry::get_inline_len(entry) {
            LONG_ROW_LEN => {
                self.long_rows[self.long_rows.partition_point(|&(offset, _)| offset < entry::get_row_offset(entry))].1
            }
            len => len,
        }
    }
}

impl RowStore {
    fn sum_row_lens(&self, entries: &[Entry]) -> usize {
        if self.long_rows.is_empty() {
            entries.iter().map(|&entry| entry::get_inline_len(entry)).sum()
        } else {
            entries.iter().map(|&entry| self.row_len(entry)).sum()
        }
    }

    /// Replaces the contents of `output` with the rows of `entries`, in that order.
    pub fn gather_rows(&self, entries: &[Entry], output: &mut ByteStrings) {
        const PREFETCH_DISTANCE: usize = 40;
        let rows = &self.rows[..];
        let byte_count = self.sum_row_lens(entries);
        let has_wide_rows = byte_count > 48 * entries.len();
        let last_copied_offset = if byte_count > 14 * entries.len() { 31 } else { 15 };
        let prefetch_row = |entry: &Entry| {
            prefetch(rows, entry::get_row_offset(*entry));
            if has_wide_rows {
                prefetch(rows, entry::get_row_offset(*entry) + 64);
                prefetch(rows, entry::get_row_offset(*entry) + entry::get_inline_len(*entry).min(192));
            } else {
                prefetch(rows, entry::get_row_offset(*entry) + entry::get_inline_len(*entry).max(last_copied_offset));
            }
        };
        let (initial_entries, mut upcoming_entries) = entries.split_at(PREFETCH_DISTANCE.min(entries.len()));
        initial_entries.iter().for_each(prefetch_row);
        output.clear();
        output.fill(byte_count, entries.iter(), |&entry, buffer| {
            if let Some(upcoming_entry) = upcoming_entries.split_off_first() {
                prefetch_row(upcoming_entry);
            }
            let (row, len) = (&rows[entry::get_row_offset(entry)..], entry::get_inline_len(entry));
            // Copy only 16 bytes for short rows, which touches fewer cache lines.
            if let (Some(destination), Some(source), 15, ..=16) =
                (buffer.first_chunk_mut::<16>(), row.first_chunk(), last_copied_offset, len)
            {
                *destination = *source;
                return Some(len);
            }
            Some(copy_padded(buffer, row, self.row_len(entry)))
        });
    }

    /// Fetches the rows of `entries` into `batch.block` and encodes their keys into `batch.keys`.
    pub fn encode_keys(&self, entries: &[Entry], batch: &mut Batch) {
        self.gather_rows(entries, &mut batch.block.rows);
        self.order.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
    }
}
