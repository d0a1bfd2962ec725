//! Flushes hash tables as partial records.

use super::row_buffer::can_buffer_rows;
use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::row::OperatorContext;
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::resources::{MB, Resources};

use super::accumulator::Accumulator;
use super::interner::{ExpandedKey, KeyInterner};
use super::plan::Aggregation;

/// A larger hash table would mostly miss the CPU cache, and sorting is then about as fast.
const MAX_TABLE_BYTES: usize = 20 * MB;
/// With grouping sets, each record that a table flushes is merged once for every set, which costs more than a cache miss.
const MAX_GROUPING_SET_TABLE_BYTES: usize = 128 * MB;
/// The limit for groups that are found by a `DirectIndex`, whose cache misses overlap.
const MAX_DIRECT_TABLE_BYTES: usize = 128 * MB;

/// The limit on one worker's `RowBuffer`.
const MAX_BUFFERED_BYTES: usize = 512 * MB;

/// The memory limits of an operator that has one hash table for each worker.
pub struct TableMemory {
    pub max_table_bytes: usize,
    pub max_direct_table_bytes: usize,
    pub max_interner_bytes: usize,
    pub max_buffered_bytes: usize,
    pub max_batch_bytes: usize,
    _reservation: Reservation,
}

impl TableMemory {
    pub fn reserve(aggregation: &Aggregation, resources: &Resources) -> Self {
        /// Reserve this multiple of a table's size, to cover copies made while it grows and while its records are
        /// sorted.
        const RESERVATION_FACTOR: usize = 4;
        let reservation = resources.pool.reserve_spillable();
        let worker_share = reservation.capacity() / RESERVATION_FACTOR / resources.thread_count;
        let has_grouping_sets = !aggregation.grouping_sets.is_empty();
        let max_table_bytes =
            worker_share.min(if has_grouping_sets { MAX_GROUPING_SET_TABLE_BYTES } else { MAX_TABLE_BYTES });

        let max_direct_table_bytes = worker_share.min(MAX_DIRECT_TABLE_BYTES);
        let max_buffered_bytes = if can_buffer_rows(aggregation) { worker_share.min(MAX_BUFFERED_BYTES) } else { 0 };
        // A direct table and a buffer are never rehashed, so they need half of the factor.
        let worker_bytes = max_table_bytes.max(max_direct_table_bytes.max(max_buffered_bytes) / 2) * RESERVATION_FACTOR;
        Self {
            max_table_bytes,
            max_direct_table_bytes,
            max_interner_bytes: max_table_bytes.max(max_direct_table_bytes / 2),
            max_buffered_bytes,
            max_batch_bytes: resources.max_batch_bytes(),
            _reservation: reservation.into_fixed(worker_bytes * resources.thread_count),
        }
    }
}

/// Appends partial records to `out`. If there is a `context`, emits them whenever `out` reaches `max_batch_bytes`.
pub struct RecordWriter<'a, 's> {
    out: &'a mut ByteStrings,
    context: Option<&'a mut OperatorContext<'s, ()>>,
    pub aggregation: &'a Aggregation,
    pub memory: &'a TableMemory,
    pub bytes_written: usize,
    expanded_key: ExpandedKey,
}

impl<'a, 's> RecordWriter<'a, 's> {
    pub fn new(
        out: &'a mut ByteStrings,
        context: Option<&'a mut OperatorContext<'s, ()>>,
        aggregation: &'a Aggregation,
        memory: &'a TableMemory,
    ) -> Self {
        Self { out, context, aggregation, memory, bytes_written: 0, expanded_key: ExpandedKey::default() }
    }

    #[inline(always)]
    pub fn write_record(&mut self, key: &[u8], states: &[u8]) -> Result<()> {
        self.out.data.write_length_prefixed(key);
        self.out.data.extend(states);
        self.finish_record()
    }

    /// Writes one record for each key in `range`. The first has the states of `first_group`.
    pub fn write_group_records(
        &mut self,
        (keys, interner): (&ByteStrings, Option<&KeyInterner>),
        range: Range<usize>,
        (accumulators, first_group): (&[Box<dyn Accumulator>], usize),
    ) -> Result<()> {
        let has_distinct = self.aggregation.has_distinct;
        for (group, index) in (first_group..).zip(range) {
            self.write_key(keys.padded(index), interner, if has_distinct { &[0] } else { &[] });
            accumulators.iter().for_each(|accumulator| accumulator.serialize(group, &mut self.out.data));
            self.finish_record()?;
        }
        Ok(())
    }

    /// Like `write_group_records` from group 0, and then clears `accumulators`.
    pub fn drain_groups(
        &mut self,
        keys: (&ByteStrings, Option<&KeyInterner>),
        range: Range<usize>,
        accumulators: &mut [Box<dyn Accumulator>],
    ) -> Result<()> {
        self.write_group_records(keys, range, (accumulators, 0))?;
        accumulators.iter_mut().for_each(|accumulator| accumulator.resize(0));
        Ok(())
    }

    pub fn write_distinct_records(
        &mut self,
        (keys, interner): (&ByteStrings, Option<&KeyInterner>),
        mut range: Range<usize>,
    ) -> Result<()> {
        range.try_for_each(|index| {
            self.write_key(keys.padded(index), interner, &[]);
            self.finish_record()
        })
    }

    /// Starts a record with the padded `key`, which is compact if there is an `interner`, followed by `suffix`.
    #[inline(always)]
    fn write_key(&mut self, key: (&[u8], usize), interner: Option<&KeyInterner>, suffix: &[u8]) {
        let (key, len) = match interner {
            Some(interner) => {
                interner.expand_key(self.aggregation, key, &mut self.expanded_key);
                (self.expanded_key.bytes.padded(), self.expanded_key.bytes.len())
            }
            None => key,
        };
        self.out.data.write_varint((len + suffix.len()) as u64);
        self.out.data.extend_padded(key, len);
        suffix.iter().for_each(|&byte| self.out.data.push(byte));
    }

    #[inline(always)]
    fn finish_record(&mut self) -> Result<()> {
        self.bytes_written += self.out.data.len() - self.out.bounds[self.out.len()] as usize;
        self.out.finish_item();
        match &mut self.context {
            Some(context) if self.out.data.len() >= self.memory.max_batch_bytes => context.emit(self.out, None),
            _ => Ok(()),
        }
    }
}
