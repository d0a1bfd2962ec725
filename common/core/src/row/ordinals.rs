//! Row ordinals: numbers that increase in stream order, used to restore that order after a sort.

use super::{Block, OperatorContext, Stream};
use crate::error::Result;

/// The number of low bits of a `PerTask` ordinal that hold the row's position. The high bits hold the task index.
const ROW_POSITION_BITS: u32 = 40;

#[derive(Clone, Copy)]
pub enum RowOrdinals {
    /// The stream contains all rows.
    PerStream,
    /// The stream contains the rows of the task with this index. They follow the rows of all tasks with lower indices.
    PerTask(usize),
}

impl RowOrdinals {
    /// Adds the row offsets that `compute_first_ordinal` needs. Apply it to `rows` before any operator that reads
    /// ordinals.
    pub fn prepare_stream(self, rows: Stream) -> Stream {
        if matches!(self, Self::PerStream) { rows } else { rows.with_row_offsets() }
    }

    /// Returns the ordinal of the first row of `block`, which is at least 1. The block's other rows have consecutive
    /// ordinals.
    pub fn compute_first_ordinal<S>(self, block: &Block, context: &OperatorContext<S>) -> Result<u64> {
        match self {
            Self::PerStream => context.first_row_ordinal(),
            Self::PerTask(task_index) => Ok(((task_index as u64) << ROW_POSITION_BITS) + block.row_offset + 1),
        }
    }

    pub fn extract_task_index(ordinal: u64) -> u32 {
        (ordinal >> ROW_POSITION_BITS) as u32
    }
}
