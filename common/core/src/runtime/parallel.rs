//! The parallel task loop.
//!
//! Each worker claims the next task, processes it completely while the data is in its CPU cache, and enters a
//! `Sequencer` wherever order matters. Tasks are claimed in order, so the oldest task can always make progress.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Select, Sender};

use super::metrics::{get_current_operator, with_operator};
use super::{interrupt, lock, thread_pool, unwrap_mutex};
use crate::error::{Error, Result, ResultExt};

/// Interval at which a blocked thread checks whether its task has been cancelled.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A task's sequence number, worker and cancellation state.
#[derive(Clone)]
pub struct TaskContext {
    pub sequence_number: u64,
    pub worker_index: usize,
    /// Whether this is the last of the task's output batches. The task stays the current task of a `Sequencer` until
    /// that batch.
    pub is_final_batch: bool,
    /// Sequence number of the last task that is not cancelled.
    cutoff: Arc<AtomicU64>,
    /// For a task of a nested queue: the enclosing task, whose cancellation also cancels this one.
    parent: Option<Arc<TaskContext>>,
}

impl TaskContext {
    /// Cancels every task with a higher sequence number.
    pub fn cancel_later_tasks(&self) {
        self.cutoff.fetch_min(self.sequence_number, SeqCst);
    }

    pub fn is_at_or_past_cutoff(&self) -> bool {
        self.sequence_number >= self.cutoff.load(SeqCst)
    }

    pub fn is_past_cutoff(&self) -> bool {
        self.sequence_number > self.cutoff.load(SeqCst)
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_past_cutoff() {
            return Err(Error::cancelled());
        }
        self.parent.as_deref().map_or(Ok(()), Self::check_cancelled)
    }
}

/// Assigns sequence numbers to tasks. It outlives a single `run`, so a loop can be paused and resumed.
pub struct TaskQueue {
    issued_count: u64,
    cutoff: Arc<AtomicU64>,
}

/// The state that workers lock to claim a task.
struct Dispatcher<'a, F> {
    claim: F,
    issued_count: &'a mut u64,
}

impl Default for TaskQueue {
    fn default() -> Self {
        Self { issued_count: 0, cutoff: Arc::new(AtomicU64::new(u64::MAX)) }
    }
}

impl TaskQueue {
    /// Whether the next task would be past the cutoff, so that no more tasks may be claimed.
    pub fn is_stopped(&self) -> bool {
        self.issued_count > self.cutoff.load(SeqCst)
    }

    pub fn next_sequence_number(&self) -> u64 {
        self.issued_count
    }

    /// Creates the context for a task that runs as part of `parent`, a task of another queue.
    pub fn create_nested_task(&mut self, parent: &TaskContext) -> TaskContext {
        self.issued_count += 1;
        TaskContext {
            sequence_number: self.issued_count - 1,
            cutoff: self.cutoff.clone(),
            parent: Some(Arc::new(parent.clone())),
            ..*parent
        }
    }

    /// Runs one thread for each of `workers` until `claim` returns `None`. Calls to `claim` are serialized. If several
    /// tasks fail, returns the error with the lowest sequence number.
    pub fn run<W: Send, T>(
        &mut self,
        workers: &mut [W],
        claim: impl FnMut(&mut W, &TaskContext) -> Result<Option<T>> + Send,
        process: impl Fn(&mut W, &TaskContext, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let cutoff = &self.cutoff;
        let dispatcher = Mutex::new(Dispatcher { claim, issued_count: &mut self.issued_count });
        let first_error: Mutex<Option<(u64, Error)>> = Mutex::new(None);
        let run_worker = |worker_index: usize, state: &mut W| {
            let mut task = TaskContext {
                sequence_number: 0,
                worker_index,
                is_final_batch: true,
                cutoff: cutoff.clone(),
                parent: None,
            };
            let error = loop {
                let mut dispatcher = lock(&dispatcher);
                task.sequence_number = *dispatcher.issued_count;
                if task.check_cancelled().is_err() {
                    return;
                }
                let claimed = interrupt::check().and_then(|()| (dispatcher.claim)(state, &task));
                let Some(item) = claimed.transpose() else { return };
                *dispatcher.issued_count += 1;
                if item.is_err() {
                    task.cancel_later_tasks();
                }
                drop(dispatcher);
                if let Err(error) = item.and_then(|item| process(state, &task, item)) {
                    break error;
                }
            };
            task.cancel_later_tasks();
            let mut first_error = lock(&first_error);
            if first_error.as_ref().is_none_or(|(sequence_number, _)| task.sequence_number < *sequence_number) {
                *first_error = Some((task.sequence_number, error));
            }
        };
        thread_pool::run_workers(workers, run_worker);
        match unwrap_mutex(first_error) {
            Some((sequence_number, error)) if sequence_number <= cutoff.load(SeqCst) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Applies `process` to every item on up to `thread_count` threads, each with its own scratch state `S`. Returns the
/// results in the order of `items`.
pub fn map_with_scratch<I: Send, S: Default + Send, R: Send>(
    thread_count: usize,
    items: Vec<I>,
    process: impl Fn(&mut S, I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut workers: Vec<(S, Vec<(u64, R)>)> = Vec::new();
    workers.resize_with(thread_count.min(items.len()).max(1), Default::default);
    let mut items = items.into_iter();
    TaskQueue::default().run(
        &mut workers,
        |_, _| Ok(items.next()),
        |(scratch, results), task, item| {
            results.push((task.sequence_number, process(scratch, item)?));
            Ok(())
        },
    )?;
    let mut results: Vec<_> = workers.into_iter().flat_map(|(_, results)| results).collect();
    results.sort_by_key(|(sequence_number, _)| *sequence_number);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

pub fn map<I: Send, R: Send>(
    thread_count: usize,
    items: Vec<I>,
    process: impl Fn(I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    map_with_scratch(thread_count, items, |(), item| process(item))
}

/// Calls `process` for every item on up to `thread_count` threads, passing the `TaskContext` that identifies the
/// worker.
pub fn for_each<I: Send>(
    thread_count: usize,
    items: Vec<I>,
    process: impl Fn(&TaskContext, I) -> Result<()> + Sync,
) -> Result<()> {
    let mut workers = vec![(); thread_count.min(items.len()).max(1)];
    let mut items = items.into_iter();
    TaskQueue::default().run(&mut workers, |(), _| Ok(items.next()), |(), task, item| process(task, item))
}

pub fn spawn<T: Send + 'static>(thread_main: impl FnOnce() -> T + Send + 'static) -> Result<thread::JoinHandle<T>> {
    let operator = get_current_operator();
    thread::Builder::new().spawn(|| with_operator(operator, thread_main)).context("cannot start a thread")
}

/// Receives from `channel` with a timeout of `POLL_INTERVAL`. It uses `Select`, which sleeps immediately.
/// `Receiver::recv` first yields several times, and each yield gives up the core to a CPU-bound script.
pub fn receive<T>(channel: &Receiver<T>) -> Result<T, RecvTimeoutError> {
    let mut select = Select::new();
    select.recv(channel);
    Ok(select.select_timeout(POLL_INTERVAL).map_err(|_| RecvTimeoutError::Timeout)?.recv(channel)?)
}

/// Sends `message` through `Select`, which sleeps without yielding first. Fails with `Kind::Cancelled` if the receiver
/// has been dropped.
pub fn send<T>(channel: &Sender<T>, message: T) -> Result<()> {
    let mut select = Select::new();
    select.send(channel);
    select.select().send(channel, message).map_err(|_| Error::cancelled())
}

/// One `T` for each worker, so that scratch space stays in that worker's cache.
pub struct PerWorker<T>(Vec<Mutex<Box<T>>>);

impl<T> PerWorker<T> {
    pub fn new(thread_count: usize, create_value: impl Fn() -> T) -> Self {
        Self((0..thread_count).map(|_| Mutex::new(Box::new(create_value()))).collect())
    }

    pub fn lock_for(&self, task: &TaskContext) -> MutexGuard<'_, Box<T>> {
        lock(&self.0[task.worker_index % self.0.len()])
    }

    pub fn lock_all(&self) -> impl Iterator<Item = MutexGuard<'_, Box<T>>> {
        self.0.iter().map(lock)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::map;
    use crate::failure;

    #[test]
    fn map_preserves_order_and_returns_the_first_error() {
        let squares = map(8, (0..1000u64).collect(), |index| Ok(index * index)).unwrap();
        assert_eq!(squares, (0..1000).map(|index| index * index).collect::<Vec<_>>());
        let result = map(8, (0..1000).collect(), |index| {
            thread::sleep(Duration::from_millis(if index == 100 { 30 } else { 0 }));
            if index >= 100 { Err(failure!("task {index}")) } else { Ok(()) }
        });
        assert_eq!(result.unwrap_err().to_string(), "task 100");
    }
}
