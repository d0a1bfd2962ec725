//! Lets SIGINT fail the current statement of an interactive shell, instead of ending the process.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::error::Result;
use crate::failure;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// Whether a request has arrived since the last `reset`.
static WAS_REQUESTED: AtomicBool = AtomicBool::new(false);
/// Whether `check` has yet to fail for the last request.
static IS_PENDING: AtomicBool = AtomicBool::new(false);

pub fn enable() {
    IS_ENABLED.store(true, SeqCst);
}

pub fn reset() {
    WAS_REQUESTED.store(false, SeqCst);
    IS_PENDING.store(false, SeqCst);
}

/// Handles SIGINT. Returns `false` if the process must end instead.
pub(super) fn try_request_interrupt() -> bool {
    let is_enabled = IS_ENABLED.load(SeqCst);
    WAS_REQUESTED.store(is_enabled, SeqCst);
    IS_PENDING.store(is_enabled, SeqCst);
    is_enabled
}

/// Fails once for each request, so that the rollback that follows is not interrupted too.
#[inline]
pub fn check() -> Result<()> {
    if IS_PENDING.load(Relaxed) && IS_PENDING.swap(false, SeqCst) { check_since_reset() } else { Ok(()) }
}

/// Fails after any request, including one whose error from `check` was discarded with a cancelled task.
pub fn check_since_reset() -> Result<()> {
    IS_PENDING.store(false, SeqCst);
    if WAS_REQUESTED.load(SeqCst) { Err(failure!("interrupted").into_fatal()) } else { Ok(()) }
}
