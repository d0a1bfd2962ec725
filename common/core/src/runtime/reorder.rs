//! Delivers each task's bytes in sequence order. Output that arrives out of order is buffered, so its task need not
//! block.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use super::buffer::Buffer;
use super::lock;
use super::parallel::TaskContext;
use super::resources::Resources;
use super::sequencer::Sequencer;
use crate::error::Result;

/// Number of blocks that may be buffered per thread.
const BUFFERED_BLOCKS_PER_THREAD: usize = 8;

pub struct ReorderBuffer<F> {
    sequencer: Sequencer<F>,
    pending: Mutex<PendingOutput>,
    /// A task blocks instead of buffering if `PendingOutput::buffered_bytes` would exceed this limit.
    max_buffered_bytes: usize,
}

#[derive(Default)]
struct PendingOutput {
    /// The buffered output batches, by the sequence number of their task.
    batches: BTreeMap<u64, VecDeque<PendingBatch>>,
    buffered_bytes: usize,
    free_buffers: Vec<Buffer>,
}

struct PendingBatch {
    bytes: Buffer,
    is_final_batch: bool,
}

impl<F: FnMut(&[u8]) -> Result<()>> ReorderBuffer<F> {
    pub fn new(resources: &Resources, deliver: F) -> Self {
        let max_buffered_bytes = resources.thread_count * resources.block_size() * BUFFERED_BLOCKS_PER_THREAD;
        Self { sequencer: Sequencer::new(deliver), pending: Mutex::default(), max_buffered_bytes }
    }

    /// Every task must submit each of its output batches exactly once. The contents of `bytes` are unspecified
    /// afterwards.
    pub fn submit(&self, task: &TaskContext, bytes: &mut Buffer) -> Result<()> {
        let mut pending = lock(&self.pending);
        if !self.sequencer.is_current(task)
            && pending.buffered_bytes + bytes.capacity().max(1) <= self.max_buffered_bytes
        {
            let replacement = pending.free_buffers.pop().unwrap_or_default();
            pending.buffered_bytes += bytes.capacity().max(1);
            let batch =
                PendingBatch { bytes: std::mem::replace(bytes, replacement), is_final_batch: task.is_final_batch };
            pending.batches.entry(task.sequence_number).or_default().push_back(batch);
            return Ok(());
        }
        drop(pending);
        let mut section = self.sequencer.enter(task)?;
        section(bytes).inspect_err(|_| task.cancel_later_tasks())?;
        let mut current_task = task.clone();
        loop {
            // The sequencer advances only under this lock, so no batch can be buffered after its delivery was
            // attempted.
            let mut pending = lock(&self.pending);
            if std::mem::take(&mut section.advances_on_drop) {
                pending.batches.remove(&current_task.sequence_number);
                section.advance();
                current_task.sequence_number += 1;
            }
            let next_batch = pending.batches.get_mut(&current_task.sequence_number).and_then(VecDeque::pop_front);
            let Some(PendingBatch { bytes: batch, is_final_batch }) = next_batch else { return Ok(()) };
            if current_task.check_cancelled().is_err() {
                return Ok(());
            }
            drop(pending);
            section.advances_on_drop = is_final_batch;
            section(&batch).inspect_err(|_| task.cancel_later_tasks())?;
            let mut pending = lock(&self.pending);
            pending.buffered_bytes -= batch.capacity().max(1);
            pending.free_buffers.push(batch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ReorderBuffer;
    use crate::runtime::parallel;
    use crate::runtime::resources::Resources;

    #[test]
    fn batches_are_delivered_in_order_with_and_without_buffer_capacity() {
        for memory_budget_bytes in [64, 1 << 30] {
            let mut delivered = Vec::new();
            let buffer =
                ReorderBuffer::new(&Resources::new(Some(8), Some(memory_budget_bytes), None), |bytes: &[u8]| {
                    delivered.extend_from_slice(bytes);
                    Ok(())
                });
            let generate_batches =
                |task_index: usize| (0..=task_index % 4).map(move |index| format!("{task_index}.{index} "));
            parallel::for_each(8, (0..3000).collect(), |task, task_index| {
                let mut task = task.clone();
                for (index, text) in generate_batches(task_index).enumerate() {
                    task.is_final_batch = index == task_index % 4;
                    buffer.submit(&task, &mut text.as_bytes().into())?;
                }
                Ok(())
            })
            .unwrap();
            assert_eq!(String::from_utf8(delivered).unwrap(), (0..3000).flat_map(generate_batches).collect::<String>());
        }
    }
}
