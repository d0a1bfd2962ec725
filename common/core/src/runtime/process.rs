//! Child processes that are terminated, with their descendants, before this process exits.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};
use signal_hook::consts::{SIGSTOP, SIGTSTP};
use signal_hook::iterator::Signals;

use super::cleanup::{self, Guard};
use super::{clock, lock, parallel, sys};
use crate::error::{Result, ResultExt};

pub fn build_shell_command(command: &str) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-o", "pipefail", "-c", "--", command]);
    shell
}

pub struct Process {
    pub child: Child,
    /// Terminates the process tree when dropped. It is dropped before the child is reaped, while the PID cannot be
    /// reused.
    kill_guard: Option<Guard>,
}

/// The process groups of running scripts. The terminal's SIGTSTP (Ctrl-Z) does not reach them, so it is forwarded.
static PROCESS_GROUPS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

fn install_sigtstp_handler() -> Result<()> {
    static HANDLER: OnceLock<Result<()>> = OnceLock::new();
    let suspend_all = || {
        let groups = lock(&PROCESS_GROUPS);
        for &group in groups.iter() {
            let _ = kill_process_group(group, Signal::STOP);
        }
        clock::pause_all_during(|| drop(signal_hook::low_level::raise(SIGSTOP)));
        for &group in groups.iter() {
            let _ = kill_process_group(group, Signal::CONT);
        }
    };
    let start_handler_thread = || {
        let mut signals = Signals::new([SIGTSTP]).context("cannot install the SIGTSTP handler")?;
        parallel::spawn(move || signals.forever().for_each(|_| suspend_all())).map(drop)
    };
    HANDLER.get_or_init(start_handler_thread).clone()
}

impl Process {
    /// Starts `command` in a new process group, so that signals also reach its orphaned descendants.
    pub fn start(command: &mut Command) -> Result<Self> {
        install_sigtstp_handler()?;
        let process = Self::start_in_foreground(command.process_group(0))?;
        lock(&PROCESS_GROUPS).push(process.id());
        Ok(process)
    }

    /// Starts `command` in this process's group, so that it can prompt for a password on the terminal.
    pub fn start_in_foreground(command: &mut Command) -> Result<Self> {
        let (child, kill_guard) = cleanup::create_with_guard(|| {
            let error_context = format!("cannot start {}", command.get_program().display());
            let child = command.spawn().context(error_context)?;
            let root_pid = Pid::from_child(&child);
            Ok((child, move || terminate_process_tree(root_pid)))
        })?;
        Ok(Self { child, kill_guard: Some(kill_guard) })
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn has_exited(&self) -> bool {
        has_exited(self.id())
    }

    /// Waits for the child to exit, and terminates any descendants that are still running.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for_exit(self.id());
        self.kill_guard = None;
        self.child.wait().context("cannot wait for a command")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_guard = None;
        let _ = self.child.wait();
    }
}

/// Blocks until `pid` has exited, without reaping it. Returns whether its exit status is 0.
pub fn wait_for_exit(pid: Pid) -> bool {
    let wait_result =
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    matches!(wait_result, Ok(Some(status)) if status.exit_status() == Some(0))
}

fn has_exited(pid: Pid) -> bool {
    !matches!(waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG), Ok(None))
}

/// Sends SIGTERM to the process group of `root_pid` and to its descendants that left the group, waits up to
/// `GRACE_PERIOD` for `root_pid` to exit, and then sends SIGKILL.
fn terminate_process_tree(root_pid: Pid) {
    const GRACE_PERIOD: Duration = Duration::from_millis(300);
    lock(&PROCESS_GROUPS).retain(|&group| group != root_pid);
    let mut pids = vec![root_pid.as_raw_pid()];
    let mut visited_count = 0;
    while let Some(&pid) = pids.get(visited_count) {
        pids.extend(sys::list_child_pids(pid));
        visited_count += 1;
    }
    let signal_all = |signal| {
        let _ = kill_process_group(root_pid, signal);
        for pid in pids.iter().filter_map(|&pid| Pid::from_raw(pid)) {
            let _ = kill_process(pid, signal);
        }
    };
    signal_all(Signal::TERM);
    let start = Instant::now();
    while !has_exited(root_pid) && start.elapsed() < GRACE_PERIOD {
        std::thread::sleep(Duration::from_millis(1));
    }
    signal_all(Signal::KILL);
}

/// Describes a non-zero exit status or a fatal signal. Returns `None` for success.
pub fn describe_failure(status: ExitStatus) -> Option<String> {
    const SIGPIPE_NOTE: &str = " (SIGPIPE: a command in its pipeline wrote to a closed pipe, as `sort | head` does)";
    let get_sigpipe_note = |is_sigpipe| if is_sigpipe { SIGPIPE_NOTE } else { "" };
    match (status.code(), status.signal()) {
        (Some(0), _) => None,
        (Some(code), _) => Some(format!("exited with status {code}{}", get_sigpipe_note(code == 141))),
        (None, signal) => {
            let signal = signal.unwrap_or_default();
            let name = signal_hook::low_level::signal_name(signal).unwrap_or("unnamed");
            Some(format!("was killed by signal {signal} ({name})"))
        }
    }
}

/// Whether a process was killed by SIGPIPE, or is a shell whose exit status reports that one of its commands was.
pub fn is_broken_pipe(status: ExitStatus) -> bool {
    status.signal() == Some(libc::SIGPIPE) || status.code() == Some(128 + libc::SIGPIPE)
}
