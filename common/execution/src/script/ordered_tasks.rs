//! Runs tasks in parallel, and concatenates their rows in task order.

use hpipe_core::error::Result;
use hpipe_core::row::{Batch, BlockSender, Stream};
use hpipe_core::runtime::parallel::TaskQueue;
use hpipe_core::runtime::resources::{Resources, get_open_file_budget};
use hpipe_core::runtime::sequencer::Sequencer;

use crate::spool::{Spool, SpooledRows};

/// Starts one task with the given resources, and returns the task's output rows.
pub type TaskFn = Box<dyn FnOnce(&Resources) -> Result<Stream> + Send>;

/// Runs the tasks that `next_task` yields. The earliest unfinished task streams its rows. Later tasks spool their
/// rows until all earlier tasks have finished, so a slow task blocks no other script, and memory use stays bounded.
pub fn run_tasks_ordered(
    mut next_task: impl FnMut() -> Result<Option<TaskFn>> + Send + 'static,
    resources: &Resources,
) -> Result<Stream> {
    let concurrency = get_task_concurrency(resources);
    let spool = Spool::new(resources);
    let resource_shares = resources.divide_among(concurrency);
    Stream::from_producer(1, move |sender| {
        // The bounded channel is a counting semaphore with `concurrency` permits.
        let (permit_sender, permit_receiver) = crossbeam_channel::bounded(concurrency);
        let sequencer = Sequencer::new(());
        // There are more workers than permits, because some are preparing a task or waiting for the sequencer.
        let mut worker_batches: Vec<Batch> =
            (0..concurrency + concurrency.div_ceil(2)).map(|_| Batch::default()).collect();
        TaskQueue::default().run(
            &mut worker_batches,
            |_, _| next_task(),
            |scratch_batch, task_context, start_task| {
                let mut spooled_blocks = Vec::new();
                let _ = permit_sender.send(());
                let result = task_context.check_cancelled().and_then(|()| {
                    let task_resources = resource_shares.for_task();
                    start_task(&task_resources)?.for_each_in_order(&task_resources.with_threads(1), |block| {
                        task_context.check_cancelled()?;
                        if !sequencer.is_current(task_context) {
                            spooled_blocks.push(spool.store_block(block)?);
                            return Ok(());
                        }
                        send_spooled_blocks(&mut spooled_blocks, scratch_batch, sender)?;
                        sender.send(block)
                    })
                });
                let _ = permit_receiver.recv();
                result?;
                sequencer
                    .run_in_order(task_context, |()| send_spooled_blocks(&mut spooled_blocks, scratch_batch, sender))
            },
        )
    })
}

/// Returns the maximum number of concurrent tasks. Each script needs several file descriptors for its pipes.
pub fn get_task_concurrency(resources: &Resources) -> usize {
    const FILE_DESCRIPTORS_PER_TASK: usize = 12;
    resources.thread_count.min(get_open_file_budget() / FILE_DESCRIPTORS_PER_TASK).max(1)
}

fn send_spooled_blocks(
    spooled_blocks: &mut Vec<SpooledRows>,
    scratch_batch: &mut Batch,
    sender: &BlockSender,
) -> Result<()> {
    for rows in spooled_blocks.drain(..) {
        rows.move_to_batch(scratch_batch)?;
        sender.send(&mut scratch_batch.block)?;
    }
    Ok(())
}
