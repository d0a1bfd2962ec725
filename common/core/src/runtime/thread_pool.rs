//! Thread pools that are reused across parallel loops.
//!
//! The kernel wakes a sleeping thread on an idle core. A new thread often starts on its parent's core, and waits there
//! for milliseconds, so reusing threads starts a loop sooner.

use std::sync::Mutex;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::lock;
use super::metrics::{get_current_operator, record_code_path, with_operator};
use super::resources::MB;

/// The stack size of a worker, which is sufficient for the maximum expression depth. The default stack size would
/// consume much of a low `ulimit -v`.
const STACK_BYTES: usize = MB;

/// Idle pools, in ascending order of thread count. Parallel loops block and nest, so each needs its own pool.
static IDLE_POOLS: Mutex<Vec<ThreadPool>> = Mutex::new(Vec::new());

/// Calls `run_worker` for each of `workers` on a separate thread, or only for the first if no thread can be spawned.
pub fn run_workers<W: Send>(workers: &mut [W], run_worker: impl Fn(usize, &mut W) + Sync) {
    let operator = get_current_operator();
    let run_worker = |index, worker: &mut W| with_operator(operator.clone(), || run_worker(index, worker));
    let (first_worker, other_workers) = workers.split_first_mut().expect("there is at least one worker");
    let Some(pool) = acquire_pool(other_workers.len()) else { return run_worker(0, first_worker) };
    record_code_path("several threads");
    let other_workers: Vec<Mutex<&mut W>> = other_workers.iter_mut().map(Mutex::new).collect();
    pool.in_place_scope(|scope| {
        scope.spawn_broadcast(|_, thread| {
            if let Some(state) = other_workers.get(thread.index()) {
                run_worker(thread.index() + 1, &mut lock(state));
            }
        });
        run_worker(0, first_worker);
    });
    let mut idle_pools = lock(&IDLE_POOLS);
    idle_pools.push(pool);
    idle_pools.sort_by_key(ThreadPool::current_num_threads);
}

fn acquire_pool(thread_count: usize) -> Option<ThreadPool> {
    if thread_count == 0 {
        return None;
    }
    let mut idle_pools = lock(&IDLE_POOLS);
    if let Some(index) = idle_pools.iter().position(|pool| pool.current_num_threads() >= thread_count) {
        return Some(idle_pools.remove(index));
    }
    // The new pool supersedes the largest idle pool, which is too small.
    idle_pools.pop();
    drop(idle_pools);
    match ThreadPoolBuilder::new().num_threads(thread_count).stack_size(STACK_BYTES).build() {
        Ok(pool) => {
            // Blocking until the new threads have run lets the kernel wake this thread on another core.
            pool.broadcast(|_| ());
            Some(pool)
        }
        // The loop still completes with fewer threads than requested.
        Err(_) => acquire_pool(thread_count / 2),
    }
}
