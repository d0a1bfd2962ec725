//! Cleanup actions that run however the process ends: normally, with an error, or on SIGINT, SIGTERM, SIGQUIT or
//! SIGHUP.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, Once};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::stats::print_diagnostic;
use super::{interrupt, lock, parallel, sys};
use crate::error::{Error, Result, ResultExt};

type CleanupAction = Box<dyn FnOnce() + Send>;

const TERMINATION_SIGNALS: [i32; 4] = [SIGINT, SIGTERM, SIGQUIT, SIGHUP];

struct Registry {
    is_watching_signals: bool,
    /// Set after the final publication. Signals are then ignored, because a nonzero exit status must mean that nothing
    /// was published.
    is_final_output_published: bool,
    /// Whether the next publication is the last of the process. After a non-final publication, a signal must still stop
    /// a multi-statement script.
    is_next_publication_final: bool,
    /// The message that lists the committed statements if a script fails. `next_commit_report` replaces it at the next
    /// publication.
    commit_report: Option<String>,
    next_commit_report: Option<String>,
    last_guard_id: u64,
    pending_actions: BTreeMap<u64, CleanupAction>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    is_watching_signals: false,
    is_final_output_published: false,
    is_next_publication_final: true,
    commit_report: None,
    next_commit_report: None,
    last_guard_id: 0,
    pending_actions: BTreeMap::new(),
});

/// Runs its cleanup action when it is dropped, or at process exit if that comes first.
pub struct Guard(u64);

/// Calls `create` and registers the cleanup action that it returns, under one lock, so that no signal is handled
/// between the two.
pub fn create_with_guard<T, U: FnOnce() + Send + 'static>(
    create: impl FnOnce() -> Result<(T, U)>,
) -> Result<(T, Guard)> {
    let mut registry = lock(&REGISTRY);
    if !registry.is_watching_signals {
        watch_signals()?;
        install_panic_hook();
        registry.is_watching_signals = true;
    }
    let (resource, cleanup_action) = create()?;
    registry.last_guard_id += 1;
    let id = registry.last_guard_id;
    registry.pending_actions.insert(id, Box::new(cleanup_action));
    Ok((resource, Guard(id)))
}

impl Guard {
    /// Unregisters the cleanup action without running it.
    pub fn dismiss(self) {
        lock(&REGISTRY).pending_actions.remove(&self.0);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut registry = lock(&REGISTRY);
        if let Some(cleanup_action) = registry.pending_actions.remove(&self.0) {
            cleanup_action();
        }
    }
}

/// Runs `publish`, which makes a result visible. A signal cannot interrupt it, nor end the process after a final
/// publication. `publish` must not create or drop a `Guard`.
pub fn publish_result(publish: impl FnOnce() -> Result<()>) -> Result<()> {
    try_publish_result(|| {
        publish()?;
        Ok(true)
    })?;
    Ok(())
}

/// Like `publish_result`, but `publish` returns whether it published anything.
pub fn try_publish_result(publish: impl FnOnce() -> Result<bool>) -> Result<bool> {
    let mut registry = lock(&REGISTRY);
    // If the signal thread is running, it blocks on the registry lock instead.
    if !registry.is_watching_signals {
        sys::ignore_signals(&TERMINATION_SIGNALS);
    }
    let is_published = publish()?;
    if is_published {
        registry.is_final_output_published = registry.is_next_publication_final;
        if let Some(report) = registry.next_commit_report.take() {
            registry.commit_report = Some(report);
        }
    }
    Ok(is_published)
}

/// Sets whether the next publication of a multi-statement script is the final one, and the `report` that is printed if
/// the process fails after that publication.
pub fn configure_next_publication(is_final: bool, report: Option<String>) -> Result<()> {
    create_with_guard(|| Ok(((), || ()))).map(drop)?;
    let mut registry = lock(&REGISTRY);
    registry.is_next_publication_final = is_final;
    registry.next_commit_report = report;
    Ok(())
}

pub fn has_commit_report() -> bool {
    lock(&REGISTRY).commit_report.is_some()
}

/// Prints which statements of a failing script were committed.
pub fn print_commit_report() {
    if let Some(report) = &lock(&REGISTRY).commit_report {
        print_diagnostic(report);
    }
}

/// Runs all cleanup actions, newest first, and exits with the status that `get_exit_code` returns. The registry stays
/// locked, so that no other thread can register a new action.
pub fn clean_up_and_exit(get_exit_code: impl FnOnce() -> i32) -> ! {
    run_actions_and_exit(lock(&REGISTRY), get_exit_code)
}

fn run_actions_and_exit(mut registry: MutexGuard<Registry>, get_exit_code: impl FnOnce() -> i32) -> ! {
    while let Some((_, cleanup_action)) = registry.pending_actions.pop_last() {
        cleanup_action();
    }
    std::process::exit(get_exit_code())
}

thread_local! {
    static PANIC_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// Runs `operation`, which calls a library that panics on some corrupt input. A panic is reported as `error` with exit
/// status 1, like any other invalid input.
pub fn report_panic_as<T>(error: &Error, operation: impl FnOnce() -> T) -> T {
    install_panic_hook();
    PANIC_ERROR.set(Some(error.clone()));
    let result = operation();
    PANIC_ERROR.set(None);
    result
}

/// Runs the cleanup actions on a panic, which aborts without unwinding and so drops no guard.
fn install_panic_hook() {
    const CLEANUP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let exit_code = match PANIC_ERROR.take() {
                Some(error) => {
                    print_diagnostic(error.hint(panic.payload_as_str().unwrap_or_default()));
                    1
                }
                None => {
                    previous_hook(panic);
                    101
                }
            };
            // Cleanup runs on another thread, because this one may hold the registry lock. The process exits as soon as
            // that thread has finished.
            if parallel::spawn(move || clean_up_and_exit(|| exit_code)).is_ok() {
                std::thread::sleep(CLEANUP_TIMEOUT);
            }
        }));
    });
}

fn watch_signals() -> Result<()> {
    // `nohup` sets SIGHUP to be ignored, and installing a handler would override that.
    let watched_signals =
        TERMINATION_SIGNALS.into_iter().filter(|&signal| signal != SIGHUP || !sys::is_signal_ignored(signal));
    let mut signals = Signals::new(watched_signals).context("cannot watch for signals")?;
    parallel::spawn(move || {
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGINT || !interrupt::try_request_interrupt())
            && let registry = lock(&REGISTRY)
            && !registry.is_final_output_published
        {
            if let Some(report) = &registry.commit_report {
                print_diagnostic(report);
            }
            run_actions_and_exit(registry, || {
                // Terminating with the same signal lets the shell and make detect the interruption.
                let _ = signal_hook::low_level::emulate_default_handler(signal);
                128 + signal
            });
        }
    })?;
    Ok(())
}
