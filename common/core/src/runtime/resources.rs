//! The thread count, memory budget and spill directory available to a job or task.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::memory::{MemoryPool, Reservation};
use super::{allocator, sys};
use crate::error::Result;
use crate::failure;

pub const KB: usize = 1 << 10;
pub const MB: usize = 1 << 20;

#[derive(Clone)]
pub struct Resources {
    pub thread_count: usize,
    /// The memory budget in bytes. It determines block and buffer sizes, and the remainder goes to `pool`.
    pub memory_budget_bytes: usize,
    /// The budget of the whole process (`-S`), of which `memory_budget_bytes` may be a part.
    pub process_budget_bytes: usize,
    pub pool: MemoryPool,
    pub spill_directory: Arc<Path>,
    block_size_override: Option<usize>,
}

impl Resources {
    pub fn new(
        thread_count: Option<usize>,
        memory_budget_bytes: Option<usize>,
        spill_directory: Option<PathBuf>,
    ) -> Self {
        let memory_budget_bytes = memory_budget_bytes.unwrap_or_else(|| get_memory_limit() / 4);
        let thread_count = thread_count.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        if memory_budget_bytes < 64 * MB {
            sys::limit_malloc_heap();
        }
        if memory_budget_bytes / thread_count < 256 * MB {
            sys::use_single_malloc_arena();
        } else {
            sys::raise_malloc_thresholds();
            allocator::enable_huge_pages();
        }
        let resources = Self {
            // Each thread has its own stack and buffers, which the budget must cover.
            thread_count: thread_count.min((memory_budget_bytes / (4 * MB)).clamp(8, 1024)),
            memory_budget_bytes,
            process_budget_bytes: memory_budget_bytes,
            pool: MemoryPool::new(memory_budget_bytes),
            spill_directory: spill_directory.unwrap_or_else(std::env::temp_dir).into(),
            block_size_override: None,
        };
        resources.with_new_pool()
    }

    /// Creates a pool from the memory that remains after read-ahead and the workers' scratch space.
    fn with_new_pool(self) -> Self {
        /// Scratch space per thread, in blocks. The bounds, spans and keys of very short rows are many times the size
        /// of their block.
        const SCRATCH_BLOCKS: usize = 30;
        let overhead_bytes = self.thread_count * self.block_size() * SCRATCH_BLOCKS + self.read_ahead_bytes();
        Self {
            pool: MemoryPool::new(
                self.memory_budget_bytes.saturating_sub(overhead_bytes).max(self.memory_budget_bytes / 2),
            ),
            ..self
        }
    }

    #[must_use]
    pub fn with_threads(&self, thread_count: usize) -> Self {
        Self { thread_count, ..self.clone() }
    }

    /// Reserves memory from the pool, and divides it and the threads among `task_count` tasks that run in parallel.
    pub fn divide_among(&self, task_count: usize) -> DividedResources {
        let concurrency = task_count.clamp(1, self.thread_count);
        let reservation = self.pool.reserve_spillable().into_fixed_at_capacity();
        let per_task = Self {
            thread_count: self.thread_count / concurrency,
            memory_budget_bytes: reservation.reserved_bytes().div_ceil(concurrency),
            ..self.clone()
        };
        DividedResources { per_task, _reservation: reservation }
    }

    /// Fails if a consumer that cannot spill needs `bytes`, and that exceeds the budget of the process. `consumer` names it.
    pub fn validate_fixed_need(&self, bytes: usize, consumer: impl std::fmt::Display) -> Result<()> {
        /// A process may use 16 MB beyond its budget, of which it needs about half to start.
        const ALLOWANCE_BYTES: usize = 8 * MB;
        if bytes <= self.process_budget_bytes.saturating_add(ALLOWANCE_BYTES) {
            return Ok(());
        }
        Err(failure!("{consumer} needs about {} MB of memory, which is more than -S", bytes.div_ceil(MB)))
    }

    /// Number of threads that may compress concurrently. Each compressor needs several megabytes.
    pub fn compression_thread_count(&self) -> usize {
        self.thread_count.min(2 + self.memory_budget_bytes / (64 * MB))
    }

    /// Bytes of rows in a block: small enough that a block, its keys and its output stay in a core's private cache.
    pub fn block_size(&self) -> usize {
        let min_size = (self.memory_budget_bytes / 4).clamp(16, 16 * KB);
        self.block_size_override
            .unwrap_or((self.memory_budget_bytes / self.thread_count / 96).clamp(min_size, 256 * KB))
    }

    /// Returns the resources for one of many concurrent readers, each of which may buffer `buffer_bytes` of rows.
    #[must_use]
    pub fn for_reader(&self, buffer_bytes: usize, pool: MemoryPool) -> Self {
        Self {
            memory_budget_bytes: buffer_bytes,
            pool,
            block_size_override: Some((buffer_bytes / 5).clamp(16, self.block_size())),
            ..self.clone()
        }
    }

    /// Bytes of input that may be read or decompressed before they are needed.
    pub fn read_ahead_bytes(&self) -> usize {
        (self.memory_budget_bytes / 16).min(self.thread_count * 32 * MB)
    }

    /// An operator emits an output batch once it has produced this many bytes of rows.
    pub fn max_batch_bytes(&self) -> usize {
        self.block_size() * 3
    }
}

/// Resources divided equally among concurrent tasks.
pub struct DividedResources {
    per_task: Resources,
    _reservation: Reservation,
}

impl DividedResources {
    /// Returns the resources for one task, with a separate memory pool that lasts until the task ends.
    pub fn for_task(&self) -> Resources {
        self.per_task.clone().with_new_pool()
    }
}

fn get_memory_limit() -> usize {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let min_limit = limits.into_iter().flatten().fold(sys::get_system_memory(), u64::min);
    usize::try_from(min_limit).unwrap_or(usize::MAX)
}

/// Number of files that may be open in addition to the standard streams, outputs and spill files.
pub fn get_open_file_budget() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20);
    (limit as usize).saturating_sub(20).max(2)
}

/// Parses a size such as `64M`, `1.5G` or `4096` into bytes.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
    let exponent = ["", "K", "M", "G", "T"].iter().position(|suffix| *suffix == unit);
    match (number.trim().parse::<f64>(), exponent) {
        (Ok(number), Some(exponent)) if number * 1024f64.powi(exponent as i32) >= 1.0 => {
            Ok((number * 1024f64.powi(exponent as i32)).min(1e18) as usize)
        }
        _ => Err("expected a size such as 500K, 64M or 2G".into()),
    }
}
