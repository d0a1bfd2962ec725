//! `Stream`: a source of batches and the operators that process them. All threads process it concurrently, but its
//! batches have a defined order. It is lazy: nothing runs until a consumer calls `for_each`, which is the driver.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::operator::{ClosureOperator, Downstream, OperatorStage, Stage};
use super::{Batch, Block, Operator, OperatorContext};
use crate::error::{Error, Kind, Result};
use crate::runtime::buffer::ByteStrings;
use crate::runtime::memory::Reservation;
use crate::runtime::parallel::{TaskContext, TaskQueue};
use crate::runtime::resources::{KB, MB, Resources};
use crate::runtime::sequencer::Sequencer;
use crate::runtime::tuning::get_tuning;

/// The part of fetching a batch that can run in parallel with other fetches.
pub struct LoadTask(pub(super) LoadKind);

type LoadFn = Box<dyn FnOnce(&mut Batch, &TaskContext) -> Result<()> + Send>;
pub(super) type SharedStages = Arc<[Box<dyn Stage>]>;

pub(super) enum LoadKind {
    Direct(LoadFn),
    /// A task of a nested stream. If `load` is `None`, it is that stream's last task.
    Nested {
        load: Option<Box<LoadTask>>,
        stages: SharedStages,
        task: TaskContext,
    },
}

pub fn defer_load(
    load: impl FnOnce(&mut Batch, &TaskContext) -> Result<()> + Send + 'static,
) -> Result<Option<LoadTask>> {
    Ok(Some(LoadTask(LoadKind::Direct(Box::new(load)))))
}

/// Returns a no-op `LoadTask`, for a source that has already filled the block.
pub fn skip_load() -> Result<Option<LoadTask>> {
    defer_load(|_, _| Ok(()))
}

pub(super) type Source = Box<dyn FnMut(&mut Batch, &TaskContext) -> Result<Option<LoadTask>> + Send>;

/// Waits at most the `Duration` for the next block, and returns whether it is available.
pub type ReadinessProbe = Arc<dyn Fn(Duration) -> bool + Send + Sync>;

/// The stages of a stream up to the last one that may emit many times more rows than it receives.
pub(super) struct Expansion {
    pub(super) stage_count: usize,
    /// The threads and memory with which those stages run.
    pub(super) resources: Resources,
}

#[derive(Default)]
pub struct Stream {
    /// Produces the next `LoadTask`. Called by one worker at a time, and set to `None` once it is exhausted.
    pub(super) source: Option<Source>,
    pub(super) stages: Vec<Box<dyn Stage>>,
    /// Set if a stage may emit many times more rows than it receives.
    pub(super) expansion: Option<Expansion>,
    pub(super) queue: TaskQueue,
    worker_batches: Vec<Batch>,
    /// The total size of the batches loaded so far.
    pub(super) loaded_bytes: AtomicUsize,
    /// The size of the largest batch loaded so far.
    max_batch_bytes: AtomicUsize,
    /// The estimated size in bytes, for planning only. It is 0 if no estimate was set, and `UNKNOWN_SIZE` for a pipe.
    pub size_hint: u64,
    /// Polls for the next block. Set if the rows come from another process, which may be slow to send them.
    pub readiness_probe: Option<ReadinessProbe>,
}

impl Stream {
    pub const UNKNOWN_SIZE: u64 = u64::MAX;

    pub fn new(source: impl FnMut(&mut Batch, &TaskContext) -> Result<Option<LoadTask>> + Send + 'static) -> Self {
        Self { source: Some(Box::new(source)), ..Self::default() }
    }

    pub fn from_blocks(blocks: Vec<ByteStrings>) -> Self {
        let mut blocks = blocks.into_iter();
        Self::new(move |batch, _| {
            let Some(rows) = blocks.next() else { return Ok(None) };
            batch.block.rows = rows;
            skip_load()
        })
    }

    #[must_use]
    pub fn with_size_hint(self, size_hint: u64) -> Self {
        Self { size_hint, ..self }
    }

    /// Marks a stream whose first block may be slow to load. `size_hint`, rather than the bytes loaded, then decides
    /// whether to start with multiple threads.
    #[must_use]
    pub fn with_slow_start(self) -> Self {
        Self { loaded_bytes: AtomicUsize::new(self.size_hint.try_into().unwrap_or(usize::MAX).min(MB)), ..self }
    }

    /// Keeps `reservation` alive until the source is exhausted.
    #[must_use]
    pub fn with_reservation(self, reservation: impl Borrow<Reservation> + Send + 'static) -> Self {
        self.before_each_fetch(move || {
            let _reservation = &reservation;
        })
    }

    /// Calls `action` before each call of the source. `action` is dropped when the source is exhausted.
    #[must_use]
    pub(super) fn before_each_fetch(mut self, action: impl Fn() + Send + 'static) -> Self {
        self.source = self.source.map(|mut source| -> Source {
            Box::new(move |batch, task| {
                action();
                source(batch, task)
            })
        });
        self
    }

    #[must_use]
    pub fn apply(mut self, operator: impl Operator) -> Self {
        debug_assert_eq!(self.queue.next_sequence_number(), 0, "an operator must be applied before the stream starts");
        self.stages.push(Box::new(OperatorStage::new(operator)));
        self
    }

    /// Declares that the last operator may emit many times more rows than it receives.
    #[must_use]
    pub fn mark_expanding(self, resources: &Resources) -> Self {
        Self { expansion: Some(Expansion { stage_count: self.stages.len(), resources: resources.clone() }), ..self }
    }

    pub fn is_expanding(&self) -> bool {
        self.expansion.is_some()
    }

    /// Applies an operator that only needs the batch.
    #[must_use]
    pub fn map(self, process: impl Fn(&mut Batch) + Send + Sync + 'static) -> Self {
        self.map_in_order(move |batch, _: &mut OperatorContext<()>| {
            process(batch);
            Ok(())
        })
    }

    /// Applies an operator that has ordered state `S` and no per-worker state.
    #[must_use]
    pub fn map_in_order<S: Default + Send + 'static>(
        self,
        process: impl Fn(&mut Batch, &mut OperatorContext<S>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.apply(ClosureOperator(process, std::marker::PhantomData))
    }

    /// Converts a paused stream into a new stream of its remaining rows.
    #[must_use]
    pub fn into_remainder(self) -> Self {
        let size_hint = self.size_hint;
        let mut remainder = Some(self);
        Self::concat_lazily(move || Ok(remainder.take())).with_size_hint(size_hint)
    }

    pub fn is_done(&self) -> bool {
        self.source.is_none() || self.queue.is_stopped()
    }

    /// Calls `consume` for every batch, on all threads. `ordered_state` is passed to the action of
    /// `OperatorContext::in_order`.
    pub fn for_each<S: Send>(
        mut self,
        resources: &Resources,
        ordered_state: S,
        consume: impl Fn(&mut Batch, &mut OperatorContext<S>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.expansion = None;
        self.for_each_until(resources, ordered_state, || false, consume)
    }

    /// Consumes batches until `should_pause` returns true or the stream ends. A later call resumes from that point.
    pub fn for_each_until<S: Send>(
        &mut self,
        resources: &Resources,
        ordered_state: S,
        should_pause: impl Fn() -> bool + Sync,
        consume: impl Fn(&mut Batch, &mut OperatorContext<S>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.detach_expansion()?;
        let sequencer = Sequencer::starting_at(self.queue.next_sequence_number(), ordered_state);
        let consume = |batch: &mut Batch, task: &TaskContext| {
            let mut context = OperatorContext::for_consumer(task, &sequencer);
            consume(batch, &mut context)?;
            context.release_section();
            Ok(())
        };
        // If the memory budget forces small blocks, lower the threshold to two blocks, so that an input of many blocks
        // still runs in parallel.
        let threshold_bytes = get_tuning().serial_input_bytes.min(resources.block_size() * 2);
        self.run_workers(
            &resources.with_threads(1),
            &|loaded_bytes| loaded_bytes > threshold_bytes || should_pause(),
            &consume,
        )?;
        if *self.loaded_bytes.get_mut() > threshold_bytes {
            self.run_workers(resources, &|_| should_pause(), &consume)
        } else {
            Ok(())
        }
    }

    /// Moves the expanding stages to dedicated threads. A stream can pause only between tasks, so a task with unbounded
    /// output must run where back-pressure can block it.
    fn detach_expansion(&mut self) -> Result<()> {
        let Some(Expansion { stage_count, resources }) = self.expansion.take() else { return Ok(()) };
        let stages = self.stages.split_off(stage_count);
        let size_hint = self.size_hint;
        let expanding_stream = std::mem::take(self);
        let detached = Self::from_producer(resources.thread_count, move |sender| {
            expanding_stream.for_each_in_order(&resources, |block| sender.send(block))
        })?;
        *self = Self { stages, size_hint, ..detached };
        Ok(())
    }

    fn run_workers(
        &mut self,
        resources: &Resources,
        should_pause: &(dyn Fn(usize) -> bool + Sync),
        consume: Consumer,
    ) -> Result<()> {
        /// A worker's memory use as a multiple of its batch's size: the rows, their keys, and the operators' output.
        const COPIES_PER_WORKER: usize = 6;
        if self.is_done() || should_pause(self.loaded_bytes.load(Relaxed)) {
            return Ok(());
        }
        let Self { source, stages, queue, worker_batches, loaded_bytes, max_batch_bytes, .. } = self;
        worker_batches.resize_with(resources.thread_count, Batch::default);
        let worker_budget_bytes = (resources.memory_budget_bytes / 4).max(4 * MB);
        let claim_task = |batch: &mut Batch, task: &TaskContext| {
            // With very long rows, there is memory for only some of the workers.
            if task.worker_index > 0
                && (task.worker_index + 1) * max_batch_bytes.load(Relaxed) * COPIES_PER_WORKER > worker_budget_bytes
            {
                *batch = Batch::default();
                return Ok(None);
            }
            let Some(fetch_batch) = source.as_mut() else { return Ok(None) };
            if should_pause(loaded_bytes.load(Relaxed)) {
                return Ok(None);
            }
            batch.block.reset();
            let load = fetch_batch(batch, task)?;
            if load.is_none() {
                *source = None;
            }
            Ok(Some(load))
        };
        let record_size = |batch: &Batch| {
            // Each non-empty block adds 1 KB, because many tiny blocks also indicate a large job.
            let block_bytes = match batch.block.typed {
                Some(_) => batch.block.len() * size_of::<i64>(),
                None => batch.block.rows.data.len().max(batch.block.len()),
            };
            loaded_bytes.fetch_add(block_bytes + KB * usize::from(!batch.block.is_empty()), Relaxed);
            max_batch_bytes.fetch_max(batch.block.rows.data.len(), Relaxed);
        };
        queue.run(worker_batches, claim_task, |batch, task, load| {
            run_task(load, stages, batch, task, &record_size, &mut |batch, task| {
                let deferred_error = batch.block.deferred_error.take();
                if deferred_error.is_some() {
                    task.cancel_later_tasks();
                }
                consume(batch, task)?;
                if let Some(deferred_work) = batch.deferred_work.take()
                    && !task.is_at_or_past_cutoff()
                {
                    deferred_work(task);
                }
                batch.block.flush_lenient_count();
                // Typed columns pin the pages of a file, so an idle worker must not retain them.
                batch.block.typed = None;
                batch.block.deferred_error.take().or(deferred_error).map_or(Ok(()), Err)
            })
        })
    }

    /// Exchanges the workers' reusable batches with `batches`, so that paused streams can share buffers.
    pub fn swap_worker_batches(&mut self, batches: &mut Vec<Batch>) {
        std::mem::swap(&mut self.worker_batches, batches);
    }

    /// Calls `consume` for each non-empty block, one at a time and in stream order.
    pub fn for_each_in_order(
        self,
        resources: &Resources,
        consume: impl FnMut(&mut Block) -> Result<()> + Send,
    ) -> Result<()> {
        self.for_each(resources, consume, |batch, context| {
            if batch.block.is_empty() { Ok(()) } else { context.in_order(|consume| consume(&mut batch.block)) }
        })
    }

    /// Reads and discards every row, so that the operators run their checks.
    pub fn drain(self, resources: &Resources) -> Result<()> {
        self.for_each(resources, (), |_, _| Ok(()))
    }
}

type Consumer<'a> = &'a (dyn Fn(&mut Batch, &TaskContext) -> Result<()> + Sync);

/// Whether `error` is only the cancellation of `task` by a limit in the stream that issued it.
pub(super) fn is_cancelled_by_limit(error: &Error, task: &TaskContext) -> bool {
    error.kind() == Kind::Cancelled && task.is_past_cutoff()
}

/// Loads one batch, and passes it and all batches emitted from it through `stages` to `sink`.
fn run_task(
    load: Option<LoadTask>,
    stages: &[Box<dyn Stage>],
    batch: &mut Batch,
    task: &TaskContext,
    record_size: &dyn Fn(&Batch),
    sink: &mut Downstream,
) -> Result<()> {
    let mut has_ended = false;
    let mut sink = |batch: &mut Batch, task: &TaskContext| {
        let ends_early = batch.is_last && !task.is_final_batch;
        sink(batch, task)?;
        // A limit was reached before the task's final batch. The error unwinds the operators that would emit more.
        has_ended = ends_early;
        if ends_early { Err(Error::cancelled()) } else { Ok(()) }
    };
    batch.is_last = load.is_none();
    let result = match load.map(|load| load.0) {
        None => run_stages(stages, batch, task, &mut sink),
        Some(LoadKind::Direct(load)) => load(batch, task).and_then(|()| {
            record_size(batch);
            run_stages(stages, batch, task, &mut sink)
        }),
        Some(LoadKind::Nested { load, stages: inner_stages, task: inner_task }) => {
            let mut outer_task = task.clone();
            let mut has_sent_final_batch = false;
            let result = run_task(
                load.map(|load| *load),
                &inner_stages,
                batch,
                &inner_task,
                record_size,
                &mut |batch, inner_batch_task| {
                    outer_task.is_final_batch = inner_batch_task.is_final_batch;
                    has_sent_final_batch = inner_batch_task.is_final_batch;
                    batch.is_last = false;
                    run_stages(stages, batch, &outer_task, &mut sink)
                },
            );
            match result {
                Err(error) if has_sent_final_batch || !is_cancelled_by_limit(&error, &inner_task) => Err(error),
                Ok(()) if has_sent_final_batch => Ok(()),
                // The inner stream has ended, but the outer operators must still receive this task's final batch.
                _ => {
                    batch.block.reset();
                    batch.is_last = false;
                    run_stages(stages, batch, task, &mut sink)
                }
            }
        }
    };
    if has_ended { Ok(()) } else { result }
}

fn run_stages(stages: &[Box<dyn Stage>], batch: &mut Batch, task: &TaskContext, sink: &mut Downstream) -> Result<()> {
    match stages {
        [first, rest @ ..] => first.run(batch, task, &mut |batch, task| run_stages(rest, batch, task, sink)),
        [] => sink(batch, task),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::{ByteStrings, KB, OperatorContext, Resources, Stream};

    fn make_number_stream(range: std::ops::Range<u32>) -> Stream {
        let build_block = |number: u32| {
            let mut rows = ByteStrings::default();
            rows.push(&number.to_be_bytes());
            rows
        };
        Stream::from_blocks(range.map(build_block).collect())
    }

    /// Outputs each batch three times, the first two with `emit`.
    fn triple_rows(rows: Stream, resources: &Resources) -> Stream {
        let rows = rows.map_in_order(|batch, context: &mut OperatorContext<()>| {
            (0..2).try_for_each(|_| context.emit(&mut batch.block.rows.clone(), None))
        });
        rows.mark_expanding(resources)
    }

    #[test]
    fn nested_limits_preserve_rows_and_order_across_pauses() {
        let resources = Resources::new(Some(8), Some(KB), None);
        for (inner_limit, outer_limit) in [(0, 5000), (1, 7), (1000, 1001), (1001, 4000), (3000, 9999), (4000, 0)] {
            let first = triple_rows(make_number_stream(0..1000), &resources).limit(inner_limit);
            let mut stream = first.chain(triple_rows(make_number_stream(1000..2000), &resources)).limit(outer_limit);
            let mut actual = Vec::new();
            let batch_count = AtomicUsize::new(0);
            while !stream.is_done() {
                batch_count.store(0, Relaxed);
                stream
                    .for_each_until(
                        &resources,
                        &mut actual,
                        || batch_count.load(Relaxed) > 100,
                        |batch, context| {
                            batch_count.fetch_add(1, Relaxed);
                            context.in_order(|actual| {
                                actual.extend_from_slice(&batch.block.rows.data);
                                Ok(())
                            })
                        },
                    )
                    .unwrap();
            }
            let repeat_three_times = |range: std::ops::Range<u32>| range.flat_map(|number| [number; 3]);
            let expected = repeat_three_times(0..1000)
                .take(inner_limit as usize)
                .chain(repeat_three_times(1000..2000))
                .take(outer_limit as usize);
            assert_eq!(actual, expected.flat_map(u32::to_be_bytes).collect::<Vec<_>>(), "{inner_limit} {outer_limit}");
        }
    }
}
