//! A run whose rows are each packed into one 64-bit word. It is partitioned and sorted like any other run, but has no
//! rows to fetch and no ties to break.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::key::WordCodec;
use hpipe_core::row::Stream;
use hpipe_core::runtime::arena::Arena;
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::{lock, unwrap_mutex};

use super::buckets::RowLengths;
use super::entry::{self, Entry, Sortable};
use super::leaves::read_leaves;
use super::radix::RadixSorter;
use super::sample_sort::plan_leaves;
use super::sorter::Sorter;
use super::store::Segment;

impl Sortable for u64 {
    #[inline(always)]
    fn to_entry(self) -> Entry {
        Entry::from(self) << 64
    }
}

/// The average length in bytes of the packed rows as text. They are all short, so the average is accurate enough for
/// planning leaves.
struct AverageRowLen(usize);

impl RowLengths<u64> for AverageRowLen {
    #[inline(always)]
    fn row_len(&self, _: u64) -> usize {
        self.0
    }
}

pub struct PackedRun {
    pub sorted: Stream,
    /// The memory in bytes that these rows would need in a run of text rows.
    pub unpacked_bytes: usize,
    /// The blocks that were read but not included in the run, starting with the first that could not be packed.
    pub unpacked_blocks: Vec<ByteStrings>,
}

impl Sorter<'_> {
    /// Packs rows until the reservation is full or a block cannot be packed, and sorts the packed rows.
    pub(super) fn sort_packed_run(&mut self, word_codec: &Arc<WordCodec>, rows: &mut Stream) -> Result<PackedRun> {
        // A packed run cannot reuse the memory of a run of text rows.
        self.recycled.0 = None;
        let words = Arena::new(0)?;
        let byte_count = AtomicUsize::new(0);
        let unpacked_blocks = Mutex::new(Vec::new());
        let should_stop =
            || !lock(&unpacked_blocks).is_empty() || !self.reservation.resize(words.allocated_bytes() / 4 * 5);
        rows.for_each_until(&self.resources, (), should_stop, |batch, context| {
            let is_packed = word_codec.pack_into_words(&batch.block.rows, &mut batch.scratch_rows.data);
            if !is_packed {
                // Encode the keys now, so that an invalid row is reported while its line number is known.
                self.order.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
            }
            let allocation = context.in_order(|()| {
                let mut unpacked_blocks = lock(&unpacked_blocks);
                if !is_packed || !unpacked_blocks.is_empty() {
                    unpacked_blocks.push(std::mem::take(&mut batch.block.rows));
                    return Ok(None);
                }
                byte_count.fetch_add(batch.block.rows.data.len(), Relaxed);
                Ok(Some(words.allocate(batch.scratch_rows.data.len())))
            })?;
            match allocation {
                Some(allocation) => allocation.fill(|buffer| buffer.copy_from_slice(&batch.scratch_rows.data)),
                None => Ok(()),
            }
        })?;
        let row_count = words.allocated_bytes() / size_of::<u64>();
        let byte_count = byte_count.into_inner();
        self.reservation.resize(words.allocated_bytes() / 4 * 5);
        let mut segments = vec![Segment {
            entries: words.into_memory(),
            row_count,
            store: AverageRowLen(byte_count / row_count.max(1)),
            byte_count,
        }];
        let leaves = plan_leaves(&mut segments, &self.resources, |_, groups| {
            for group in groups {
                group.mark_keys_equal();
            }
            Ok(())
        })?;
        let word_codec = word_codec.clone();
        let segments = segments.into_iter().map(Arc::new).collect();
        let sorted = read_leaves(
            segments,
            leaves,
            &self.resources,
            move |radix_sorter: &mut RadixSorter<u64>, words, _, batch| {
                radix_sorter.sort(words);
                word_codec.unpack_rows(words, &mut batch.block.rows);
            },
        );
        Ok(PackedRun {
            sorted,
            unpacked_bytes: entry::estimate_run_size(byte_count, row_count),
            unpacked_blocks: unwrap_mutex(unpacked_blocks),
        })
    }
}
