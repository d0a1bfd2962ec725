//! Per-operator measurements, for `EXPLAIN ANALYZE`. Each thread has a current operator, which is charged for the
//! thread's CPU time, memory reservations and spills. Outside `EXPLAIN ANALYZE` no thread has one.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::time::{ClockId, clock_gettime};

use super::lock;
use super::stats::Counter;

#[derive(Default)]
pub struct OperatorMetrics {
    pub output_rows: Counter,
    pub cpu_nanos: Counter,
    pub spilled_bytes: Counter,
    reserved_bytes: AtomicUsize,
    peak_reserved_bytes: AtomicUsize,
    /// The names of the adaptive code paths that the operator has taken.
    pub paths: Mutex<BTreeSet<&'static str>>,
}

impl OperatorMetrics {
    pub fn get_peak_reserved_bytes(&self) -> usize {
        self.peak_reserved_bytes.load(Relaxed)
    }

    pub(super) fn record_reservation(&self, old_bytes: usize, new_bytes: usize) {
        let change = new_bytes.wrapping_sub(old_bytes);
        let total_bytes = self.reserved_bytes.fetch_add(change, Relaxed).wrapping_add(change);
        self.peak_reserved_bytes.fetch_max(total_bytes, Relaxed);
    }
}

pub type CurrentOperator = Option<Arc<OperatorMetrics>>;

thread_local! {
    /// The current operator, and the thread's CPU time in nanoseconds when it became current.
    static CURRENT: RefCell<(CurrentOperator, usize)> = const { RefCell::new((None, 0)) };
}

pub fn get_current_operator() -> CurrentOperator {
    CURRENT.with_borrow(|(operator, _)| operator.clone())
}

/// Records that the current operator has taken the adaptive code path `name`.
pub fn record_code_path(name: &'static str) {
    CURRENT.with_borrow(|(operator, _)| {
        if let Some(operator) = operator {
            lock(&operator.paths).insert(name);
        }
    });
}

/// Makes `operator` current on this thread, and returns the previous one.
pub fn switch_operator(operator: CurrentOperator) -> CurrentOperator {
    CURRENT.with_borrow_mut(|(current, start_nanos)| {
        if current.is_some() || operator.is_some() {
            let time = clock_gettime(ClockId::ThreadCPUTime);
            let now_nanos = time.tv_sec as usize * 1_000_000_000 + time.tv_nsec as usize;
            if let Some(current) = current {
                current.cpu_nanos.add(now_nanos - *start_nanos);
            }
            *start_nanos = now_nanos;
        }
        std::mem::replace(current, operator)
    })
}

/// Runs `action` with `operator` as the current operator.
pub fn with_operator<R>(operator: CurrentOperator, action: impl FnOnce() -> R) -> R {
    let previous = switch_operator(operator);
    let result = action();
    switch_operator(previous);
    result
}
