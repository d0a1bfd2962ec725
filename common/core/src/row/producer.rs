//! A stream whose blocks come from a dedicated producer thread, such as one that reads a pipe.

use std::sync::Arc;

use crossbeam_channel::{Receiver, RecvTimeoutError, Select, Sender};

use super::{Block, Stream, skip_load};
use crate::error::Result;
use crate::failure;
use crate::runtime::parallel;

impl Stream {
    /// Runs `produce` on a new thread, and returns the blocks that it sends. At most `capacity` blocks are queued.
    pub fn from_producer(
        capacity: usize,
        produce: impl FnOnce(&BlockSender) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (block_sender, block_receiver) = crossbeam_channel::bounded(capacity);
        let (recycle_sender, recycle_receiver) = crossbeam_channel::bounded(2);
        let sender = BlockSender { filled_blocks: block_sender, recycled_blocks: recycle_receiver };
        parallel::spawn(move || {
            let end_of_stream = produce(&sender).and(Ok(None));
            drop(sender.filled_blocks.send(end_of_stream));
        })?;
        let readiness_receiver = block_receiver.clone();
        let mut rows = Self::new(move |batch, task| {
            loop {
                match parallel::receive(&block_receiver) {
                    Ok(message) => {
                        let Some(block) = message? else { return Ok(None) };
                        drop(recycle_sender.try_send(std::mem::replace(&mut batch.block, block)));
                        return skip_load();
                    }
                    Err(RecvTimeoutError::Timeout) => task.check_cancelled()?,
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(failure!("a producer thread ended unexpectedly"));
                    }
                }
            }
        });
        rows.readiness_probe = Some(Arc::new(move |timeout| {
            let mut select = Select::new();
            select.recv(&readiness_receiver);
            select.ready_timeout(timeout).is_ok()
        }));
        Ok(rows)
    }
}

/// The sending end of `Stream::from_producer`.
#[derive(Clone)]
pub struct BlockSender {
    /// `Ok(None)` marks the end of the stream.
    filled_blocks: Sender<Result<Option<Block>>>,
    /// Consumed blocks, returned so that their allocations are reused.
    recycled_blocks: Receiver<Block>,
}

impl BlockSender {
    /// Sends `block`, and replaces it with an empty one.
    pub fn send(&self, block: &mut Block) -> Result<()> {
        let mut empty_block = self.recycled_blocks.try_recv().unwrap_or_default();
        empty_block.reset();
        parallel::send(&self.filled_blocks, Ok(Some(std::mem::replace(block, empty_block))))
    }
}
