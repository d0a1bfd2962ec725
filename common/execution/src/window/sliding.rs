//! A sliding-window aggregate (the two-stacks algorithm), whose amortized cost per row is independent of the frame
//! size.
//!
//! ```text
//!   frame.start           middle            frame.end
//!        │◀────── suffix ──────▶│◀──── back ────▶│
//! ```
//!
//! New rows are added to the back state. When the frame's start passes `middle`, the back's rows are aggregated again
//! from last to first, and the state is serialized after each row, which gives one state per suffix. A result merges
//! one suffix with the back state, so no value is ever removed from a state. To bound memory, only every
//! `CHECKPOINT_INTERVAL`th suffix is stored, and those between two checkpoints are computed when the frame's start
//! reaches them.

use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::value::Value;

use super::pages::PagedRows;
use crate::aggregate::{Accumulator, Aggregate, SerializedState, encode_distinct_value};

const CHECKPOINT_INTERVAL: usize = 1024;
// The accumulator has two groups: the back state, and a scratch state for computing suffixes and merging results.
const BACK_GROUP: usize = 0;
const SCRATCH_GROUP: usize = 1;

pub struct SlidingAggregate {
    accumulator: Box<dyn Accumulator>,
    /// The index range of the call's arguments within a row's evaluated values.
    argument_range: Range<usize>,
    /// Set if the state is too large to serialize for each row, or cannot be merged (DISTINCT). The aggregate is then
    /// recomputed whenever the frame's start moves.
    must_recompute: bool,
    /// For DISTINCT: the encoded values of `back_rows`.
    distinct_values: Option<foldhash::HashSet<Vec<u8>>>,
    /// The rows that are aggregated in `BACK_GROUP`. The start of this range is `middle` in the module's diagram.
    back_rows: Range<usize>,
    /// The serialized states of the suffixes whose lengths are multiples of `CHECKPOINT_INTERVAL`, starting with length
    /// 0.
    checkpoints: ByteStrings,
    /// The serialized states of the suffixes between one checkpoint and the next.
    suffixes: ByteStrings,
    /// The index of the checkpoint that `suffixes` extends, or `None` if `suffixes` is stale.
    current_checkpoint: Option<usize>,
    scratch_buffer: Buffer,
}

impl SlidingAggregate {
    pub fn new(aggregate: &Aggregate, argument_range: Range<usize>) -> Self {
        Self {
            accumulator: aggregate.create_accumulator(),
            argument_range,
            must_recompute: aggregate.is_distinct || aggregate.function.properties.buffers_values,
            distinct_values: aggregate.is_distinct.then(Default::default),
            back_rows: 0..0,
            checkpoints: ByteStrings::default(),
            suffixes: ByteStrings::default(),
            current_checkpoint: None,
            scratch_buffer: Buffer::default(),
        }
    }

    /// Clears the state, and restarts with an empty frame at `row`.
    #[inline]
    pub fn reset_to(&mut self, row: usize) {
        self.accumulator.resize(0);
        self.accumulator.resize(BACK_GROUP + 1);
        if let Some(distinct_values) = &mut self.distinct_values {
            *distinct_values = Default::default();
        }
        self.back_rows = row..row;
    }

    #[inline]
    pub fn evaluate(&mut self, frame: Range<usize>, rows: &mut PagedRows) -> Result<Value<'_>> {
        if frame.start >= self.back_rows.end.max(self.back_rows.start + 1)
            || (self.must_recompute && frame.start > self.back_rows.start)
        {
            self.reset_to(frame.start);
        } else if frame.start > self.back_rows.start {
            self.build_checkpoints(frame.start, rows)?;
        }
        while self.back_rows.end < frame.end {
            self.add_row(BACK_GROUP, self.back_rows.end, rows)?;
            self.back_rows.end += 1;
        }
        if frame.start == self.back_rows.start {
            return self.accumulator.evaluate(BACK_GROUP);
        }
        let middle = self.back_rows.start;
        let suffix_index = middle - frame.start - 1;
        if self.current_checkpoint.replace(suffix_index / CHECKPOINT_INTERVAL)
            != Some(suffix_index / CHECKPOINT_INTERVAL)
        {
            restore_scratch_state(&mut *self.accumulator, self.checkpoints.get(suffix_index / CHECKPOINT_INTERVAL));
            self.suffixes.clear();
            for row in (frame.start..middle - suffix_index / CHECKPOINT_INTERVAL * CHECKPOINT_INTERVAL).rev() {
                self.add_row(SCRATCH_GROUP, row, rows)?;
                self.accumulator.serialize(SCRATCH_GROUP, &mut self.suffixes.data);
                self.suffixes.finish_item();
            }
        }
        restore_scratch_state(&mut *self.accumulator, self.suffixes.get(suffix_index % CHECKPOINT_INTERVAL));
        self.scratch_buffer.clear();
        self.accumulator.serialize(BACK_GROUP, &mut self.scratch_buffer);
        self.accumulator
            .merge_batch(&self.scratch_buffer, &mut [SerializedState { group: SCRATCH_GROUP as u32, offset: 0 }]);
        self.accumulator.evaluate(SCRATCH_GROUP)
    }

    fn build_checkpoints(&mut self, frame_start: usize, rows: &mut PagedRows) -> Result<()> {
        let middle = self.back_rows.end;
        self.reset_to(middle);
        self.accumulator.resize(SCRATCH_GROUP + 1);
        self.checkpoints.clear();
        self.current_checkpoint = None;
        for suffix_start in (frame_start + 1..=middle).rev().step_by(CHECKPOINT_INTERVAL) {
            (suffix_start..middle.min(suffix_start + CHECKPOINT_INTERVAL))
                .try_for_each(|row| self.add_row(SCRATCH_GROUP, row, rows))?;
            self.accumulator.serialize(SCRATCH_GROUP, &mut self.checkpoints.data);
            self.checkpoints.finish_item();
        }
        Ok(())
    }

    #[inline]
    fn add_row(&mut self, group: usize, row: usize, rows: &mut PagedRows) -> Result<()> {
        let values = rows.get_values(row, self.argument_range.clone())?;
        let is_new = self.distinct_values.as_mut().is_none_or(|distinct_values| {
            self.scratch_buffer.clear();
            values.iter().for_each(|value| encode_distinct_value(value.as_borrowed(), &mut self.scratch_buffer));
            distinct_values.insert(self.scratch_buffer.to_vec())
        });
        if is_new {
            self.accumulator.add_row(group, values, row as u64 + 1);
        }
        Ok(())
    }
}

/// Replaces the state of `SCRATCH_GROUP` with `serialized`.
fn restore_scratch_state(accumulator: &mut dyn Accumulator, serialized: &[u8]) {
    accumulator.resize(SCRATCH_GROUP);
    accumulator.resize(SCRATCH_GROUP + 1);
    accumulator.merge_batch(serialized, &mut [SerializedState { group: SCRATCH_GROUP as u32, offset: 0 }]);
}
