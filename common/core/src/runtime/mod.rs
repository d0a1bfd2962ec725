//! Threads, memory, spill files and process-wide state. This layer does not depend on the row format.

pub mod access;
pub mod allocator;
pub mod arena;
pub mod backoff;
pub mod buffer;
pub mod cleanup;
pub mod clock;
pub mod interrupt;
pub mod memory;
pub mod metrics;
mod pages;
pub mod parallel;
pub mod pipe_status;
pub mod process;
pub mod reorder;
pub mod resources;
pub mod sequencer;
pub mod spill;
pub mod stats;
pub mod streams;
pub mod sys;
mod thread_pool;
pub mod tuning;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` and ignores poisoning, because a panic terminates the process.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn unwrap_mutex<T>(mutex: Mutex<T>) -> T {
    mutex.into_inner().unwrap_or_else(PoisonError::into_inner)
}
