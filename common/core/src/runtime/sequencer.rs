//! Gives the tasks of a parallel loop exclusive access to shared state, in order of sequence number.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::lock;
use super::parallel::{POLL_INTERVAL, TaskContext};
use crate::error::Result;

/// Admits tasks to an ordered section one at a time. Every task must call either `enter` or `skip`, or all later tasks
/// block forever.
#[derive(Default)]
pub struct Sequencer<T> {
    /// Sequence number of the task that may enter. It changes only while `queue` is locked.
    current_sequence_number: AtomicU64,
    queue: Mutex<WaitQueue>,
    state: Mutex<T>,
}

#[derive(Default)]
struct WaitQueue {
    /// Sequence numbers above `current_sequence_number` whose tasks have called `skip`.
    skipped: BTreeSet<u64>,
    /// The blocked threads, by sequence number.
    waiters: BTreeMap<u64, Thread>,
}

impl<T> Sequencer<T> {
    pub fn new(state: T) -> Self {
        Self::starting_at(0, state)
    }

    pub fn starting_at(first_sequence_number: u64, state: T) -> Self {
        Self {
            current_sequence_number: AtomicU64::new(first_sequence_number),
            queue: Mutex::default(),
            state: Mutex::new(state),
        }
    }

    pub fn is_current(&self, task: &TaskContext) -> bool {
        self.current_sequence_number.load(SeqCst) == task.sequence_number
    }

    pub fn enter(&self, task: &TaskContext) -> Result<OrderedSection<'_, T>> {
        if !self.is_current(task) {
            lock(&self.queue).waiters.insert(task.sequence_number, thread::current());
            self.wait_until_current(task);
            lock(&self.queue).waiters.remove(&task.sequence_number);
        }
        task.check_cancelled()?;
        Ok(OrderedSection { state: lock(&self.state), sequencer: self, advances_on_drop: task.is_final_batch })
    }

    /// Blocks until `task` may enter or is cancelled. Only the task that enters next spins, because its wait is usually
    /// shorter than a sleep and wakeup.
    fn wait_until_current(&self, task: &TaskContext) {
        const SPIN_DURATION: Duration = Duration::from_micros(200);
        let is_waiting = || !self.is_current(task) && task.check_cancelled().is_ok();
        while is_waiting() {
            let current_sequence_number = self.current_sequence_number.load(SeqCst);
            debug_assert!(
                current_sequence_number <= task.sequence_number,
                "the task has already left its ordered section"
            );
            let is_next = lock(&self.queue)
                .waiters
                .range(current_sequence_number + 1..)
                .next()
                .is_none_or(|(&next, _)| next >= task.sequence_number);
            let start = Instant::now();
            while is_next && is_waiting() && start.elapsed() < SPIN_DURATION {
                thread::yield_now();
            }
            if is_waiting() {
                thread::park_timeout(POLL_INTERVAL);
            }
        }
    }

    /// Runs `action` in the ordered section of `task`. If `action` fails, all later tasks are cancelled.
    pub fn run_in_order<R>(&self, task: &TaskContext, action: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let mut section = self.enter(task)?;
        action(&mut section).inspect_err(|_| task.cancel_later_tasks())
    }

    /// Skips the ordered section of `task` without blocking.
    pub fn skip(&self, task: &TaskContext) {
        if task.is_final_batch {
            self.complete_task(task.sequence_number);
        }
    }

    fn complete_task(&self, sequence_number: u64) {
        let mut queue = lock(&self.queue);
        if self.current_sequence_number.load(SeqCst) != sequence_number {
            queue.skipped.insert(sequence_number);
            return;
        }
        let mut next_sequence_number = sequence_number + 1;
        while queue.skipped.remove(&next_sequence_number) {
            next_sequence_number += 1;
        }
        self.current_sequence_number.store(next_sequence_number, SeqCst);
        // The second waiter wakes early, so that it is spinning when its sequence number becomes current.
        queue.waiters.range(next_sequence_number..).take(2).for_each(|(_, waiter)| waiter.unpark());
    }
}

pub struct OrderedSection<'a, T> {
    state: MutexGuard<'a, T>,
    sequencer: &'a Sequencer<T>,
    /// Whether dropping this guard advances the sequencer to the next task.
    pub advances_on_drop: bool,
}

impl<T> OrderedSection<'_, T> {
    /// Advances the sequencer to the next task, while this guard keeps the state locked.
    pub fn advance(&mut self) {
        self.sequencer.complete_task(self.sequencer.current_sequence_number.load(SeqCst));
    }
}

impl<T> Deref for OrderedSection<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

impl<T> DerefMut for OrderedSection<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.state
    }
}

impl<T> Drop for OrderedSection<'_, T> {
    fn drop(&mut self) {
        if self.advances_on_drop {
            self.advance();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Sequencer;
    use crate::runtime::parallel;

    #[test]
    fn sections_run_in_order_with_skipping_and_multi_batch_tasks() {
        let mut entry_order = Vec::new();
        let sequencer = Sequencer::new(&mut entry_order);
        parallel::for_each(8, (0..3000).collect(), |task, task_index| {
            let mut batch_task = task.clone();
            for remaining_batches in (0..task_index % 3).rev() {
                batch_task.is_final_batch = remaining_batches == 0;
                sequencer.enter(&batch_task)?.push(task_index);
            }
            if task_index % 3 == 0 {
                sequencer.skip(task);
            }
            Ok(())
        })
        .unwrap();
        assert_eq!(entry_order, (0..3000).flat_map(|task_index| vec![task_index; task_index % 3]).collect::<Vec<_>>());
    }
}
