//! Measures a script's running time, excluding time spent suspended or blocked by this process.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lock;

/// Total time that this process and its scripts have been suspended by Ctrl-Z, as of the last resume.
static SUSPENDED_TIME: Mutex<Duration> = Mutex::new(Duration::ZERO);

/// Pauses every clock while `suspend` runs. `SUSPENDED_TIME` stays locked, so no clock can be read during the
/// suspension.
pub(super) fn pause_all_during(suspend: impl FnOnce()) {
    let mut suspended_time = lock(&SUSPENDED_TIME);
    let start = Instant::now();
    suspend();
    *suspended_time += start.elapsed();
}

/// Returns the current instant minus the total suspended time.
fn get_adjusted_time() -> Instant {
    let suspended_time = lock(&SUSPENDED_TIME);
    Instant::now() - *suspended_time
}

#[derive(Clone)]
pub struct Clock(Arc<Mutex<ClockState>>);

struct ClockState {
    /// Running time accumulated up to `last_update`.
    elapsed: Duration,
    last_update: Instant,
    /// The number of active `pause_during` calls. The clock runs only while it is 0.
    pause_count: usize,
}

impl Clock {
    pub fn start() -> Self {
        Self(Arc::new(Mutex::new(ClockState {
            elapsed: Duration::ZERO,
            last_update: get_adjusted_time(),
            pause_count: 0,
        })))
    }

    pub fn pause_during<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.update_elapsed(1);
        let result = wait();
        self.update_elapsed(-1);
        result
    }

    pub fn elapsed(&self) -> Duration {
        self.update_elapsed(0)
    }

    fn update_elapsed(&self, pause_delta: isize) -> Duration {
        let mut state = lock(&self.0);
        let now = get_adjusted_time();
        let interval = now - std::mem::replace(&mut state.last_update, now);
        if state.pause_count == 0 {
            state.elapsed += interval;
        }
        state.pause_count = state.pause_count.strict_add_signed(pause_delta);
        state.elapsed
    }
}
