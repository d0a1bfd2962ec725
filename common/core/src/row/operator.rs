//! The contract between an operator and the driver.

use std::sync::Mutex;

use super::{Batch, Block, SourceLocation};
use crate::error::Result;
use crate::failure;
use crate::runtime::buffer::ByteStrings;
use crate::runtime::parallel::TaskContext;
use crate::runtime::sequencer::Sequencer;
use crate::runtime::{interrupt, lock};

/// One stage of a stream. The driver owns the threads, and calls `process` on every thread concurrently:
///
/// ```text
/// worker 0:  read batch 6 ── process ── in_order ── emit ── process of the next operator ── …
/// worker 1:  read batch 7 ── process ──── waits for 6 ── in_order ── …
/// ```
///
/// - `process` replaces the batch's rows with its result. A batch may be empty.
/// - A result that would exceed `Resources::max_batch_bytes` is sent downstream in several output batches with
///   `OperatorContext::emit`. The final output stays in the batch. `emit` blocks until its rows are consumed, which
///   provides back-pressure.
/// - Order-dependent work runs in `OperatorContext::in_order`, at most once for each batch.
/// - A bad row truncates its batch with `Block::fail_at`, and the rows before it continue downstream. `Err` is for
///   other failures.
/// - Rows that are buffered across batches count against a memory pool reservation, and are output in `finish`.
pub trait Operator: Send + Sync + 'static {
    /// Per-worker state that persists across batches.
    type Local: Default + Send;
    /// Shared state that batches access one at a time, in stream order; `()` if order does not matter.
    type Ordered: Default + Send;

    fn process(
        &self,
        batch: &mut Batch,
        local: &mut Self::Local,
        context: &mut OperatorContext<Self::Ordered>,
    ) -> Result<()>;

    /// Called once, after `process` has returned for every batch. Appends buffered rows to the last batch, or emits
    /// them.
    fn finish(
        &self,
        _last_batch: &mut Batch,
        _locals: Vec<Self::Local>,
        _context: &mut OperatorContext<Self::Ordered>,
    ) -> Result<()> {
        Ok(())
    }
}

/// The rest of a stream's stages, and its consumer.
pub(super) type Downstream<'a> = dyn FnMut(&mut Batch, &TaskContext) -> Result<()> + 'a;

/// The driver's interface for an operator or a consumer that is processing one batch.
pub struct OperatorContext<'a, S> {
    pub task: &'a TaskContext,
    sequencer: &'a Sequencer<S>,
    has_entered_section: bool,
    /// The number of rows that this operator received in the task's earlier batches.
    task_row_count: u64,
    /// The next stage, and a reusable batch for emitted rows. `None` for a consumer.
    downstream: Option<(&'a mut Downstream<'a>, &'a mut Option<Box<Batch>>)>,
}

impl<'a, S> OperatorContext<'a, S> {
    pub(super) fn for_consumer(task: &'a TaskContext, sequencer: &'a Sequencer<S>) -> Self {
        Self { task, sequencer, has_entered_section: false, task_row_count: 0, downstream: None }
    }

    /// Runs `action` in the ordered section, after all earlier batches have left it. If `action` fails, no later batch
    /// enters.
    pub fn in_order<R>(&mut self, action: impl FnOnce(&mut S) -> Result<R>) -> Result<R> {
        assert!(!std::mem::replace(&mut self.has_entered_section, true), "in_order was called twice for one batch");
        self.sequencer.run_in_order(self.task, action)
    }

    /// Sends `rows` downstream immediately, and leaves `rows` empty.
    pub fn emit(&mut self, rows: &mut ByteStrings, location: Option<SourceLocation>) -> Result<()> {
        self.emit_block(|block| {
            std::mem::swap(&mut block.rows, rows);
            block.source_location = location;
        })
    }

    /// Sends a block downstream immediately. `fill_block` receives it empty.
    pub fn emit_block(&mut self, fill_block: impl FnOnce(&mut Block)) -> Result<()> {
        let (downstream, output_batch) = self.downstream.as_mut().expect("only operators emit");
        let output_batch = output_batch.get_or_insert_default();
        let mut task = self.task.clone();
        task.check_cancelled()?;
        interrupt::check()?;
        task.is_final_batch = false;
        output_batch.block.reset();
        fill_block(&mut output_batch.block);
        output_batch.is_last = false;
        let result = downstream(output_batch, &task);
        output_batch.block.typed = None;
        result
    }

    /// The ordinal of the batch's first row, which is at least 1. The batch's other rows have consecutive ordinals, and
    /// later batches have higher ordinals.
    pub fn first_row_ordinal(&self) -> Result<u64> {
        const ROW_POSITION_BITS: u32 = 34;
        // Half of the `ROW_POSITION_BITS` range is reserved for the rows of the current batch.
        if self.task.sequence_number >> (u64::BITS - ROW_POSITION_BITS) > 0
            || self.task_row_count >> (ROW_POSITION_BITS - 1) > 0
        {
            return Err(failure!("too many rows: the row ordinal does not fit in 64 bits"));
        }
        Ok((self.task.sequence_number << ROW_POSITION_BITS) + self.task_row_count + 1)
    }

    /// Skips the ordered section if `in_order` was not called, so that later batches do not wait for this batch.
    pub(super) fn release_section(self) {
        if !self.has_entered_section {
            self.sequencer.skip(self.task);
        }
    }
}

/// A type-erased operator together with its driver state.
pub(super) trait Stage: Send + Sync {
    fn run(&self, batch: &mut Batch, task: &TaskContext, downstream: &mut Downstream) -> Result<()>;
}

pub(super) struct OperatorStage<O: Operator> {
    operator: O,
    sequencer: Sequencer<O::Ordered>,
    /// Barrier: the last task blocks here until all earlier tasks have returned from `process`.
    barrier: Sequencer<()>,
    /// Indexed by worker. A slot is `None` while its worker is in `process`.
    workers: Mutex<Vec<Option<WorkerState<O::Local>>>>,
}

#[derive(Default)]
struct WorkerState<L> {
    local: L,
    output_batch: Option<Box<Batch>>,
    /// The number of rows received so far in the worker's current task.
    task_row_count: u64,
}

impl<O: Operator> OperatorStage<O> {
    pub(super) fn new(operator: O) -> Self {
        Self { operator, sequencer: Sequencer::default(), barrier: Sequencer::default(), workers: Mutex::default() }
    }

    fn store_worker(&self, worker_index: usize, worker: WorkerState<O::Local>) {
        let mut workers = lock(&self.workers);
        if workers.len() <= worker_index {
            workers.resize_with(worker_index + 1, || None);
        }
        workers[worker_index] = Some(worker);
    }
}

impl<O: Operator> Stage for OperatorStage<O> {
    fn run(&self, batch: &mut Batch, task: &TaskContext, downstream: &mut Downstream) -> Result<()> {
        let mut worker = lock(&self.workers).get_mut(task.worker_index).and_then(Option::take).unwrap_or_default();
        let task_row_count = worker.task_row_count;
        let was_last_batch = batch.is_last;
        worker.task_row_count = if task.is_final_batch { 0 } else { task_row_count + batch.block.len() as u64 };
        let mut context = OperatorContext {
            downstream: Some((&mut *downstream, &mut worker.output_batch)),
            task_row_count,
            ..OperatorContext::for_consumer(task, &self.sequencer)
        };
        self.operator.process(batch, &mut worker.local, &mut context)?;
        if was_last_batch && batch.block.deferred_error.is_none() {
            drop(self.barrier.enter(task)?);
            let other_locals = std::mem::take(&mut *lock(&self.workers)).into_iter().flatten().map(|other| other.local);
            self.operator.finish(batch, other_locals.chain([worker.local]).collect(), &mut context)?;
            context.release_section();
        } else {
            context.release_section();
            self.store_worker(task.worker_index, worker);
            self.barrier.skip(task);
        }
        downstream(batch, task)
    }
}

/// Adapts a closure to an `Operator` with no per-worker state.
pub(super) struct ClosureOperator<F, S>(pub F, pub std::marker::PhantomData<fn() -> S>);

impl<F, S> Operator for ClosureOperator<F, S>
where
    F: Fn(&mut Batch, &mut OperatorContext<S>) -> Result<()> + Send + Sync + 'static,
    S: Default + Send + 'static,
{
    type Local = ();
    type Ordered = S;

    fn process(&self, batch: &mut Batch, (): &mut (), context: &mut OperatorContext<S>) -> Result<()> {
        self.0(batch, context)
    }
}
