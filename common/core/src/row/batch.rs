//! `Batch`: the unit of data that passes between operators.

use super::Block;
use super::scan::Span;
use crate::runtime::buffer::ByteStrings;
use crate::runtime::parallel::TaskContext;

/// A block of rows plus scratch buffers for operators. Each worker owns one batch and reuses it.
#[derive(Default)]
pub struct Batch {
    pub block: Block,
    /// Marks the end of the stream. A source's last batch is empty; a limit's last batch may contain rows.
    pub is_last: bool,
    /// The output file or shuffle partition of each row. Valid from a routing operator to the next sink.
    pub destinations: Vec<u32>,
    /// Work that runs after the batch has left all its ordered sections, so that it blocks no other batch.
    pub deferred_work: Option<DeferredWork>,

    // The remaining fields are scratch space, which any operator may overwrite.
    /// The buffer in which an operator builds its output rows.
    pub scratch_rows: ByteStrings,
    pub keys: ByteStrings,
    pub spans: Vec<Span>,
    /// A selection vector: row indices in ascending order.
    pub selection: Vec<u32>,
    /// The `KeyBoundary` value of each row: how its key compares with the previous row's key.
    pub key_boundaries: Vec<u32>,
}

impl Batch {
    /// Replaces the block's rows with those built in `scratch_rows`.
    pub fn swap_in_scratch_rows(&mut self) {
        std::mem::swap(&mut self.block.rows, &mut self.scratch_rows);
        self.block.typed = None;
    }
}

type DeferredWork = Box<dyn FnOnce(&TaskContext) + Send>;
