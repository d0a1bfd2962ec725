//! A progress bar for work that lasts over a second.
//!
//! A terminal has one bar at a time: the tool that draws it holds a file lock on the terminal. A tool removes its bar
//! once it writes rows to a pipe or the terminal, because those rows can then appear on the terminal at any time.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hpipe_core::error::Result;
use hpipe_core::runtime::stats::{OVERLAY, Overlay, STATS, TOOL_NAME};
use hpipe_core::runtime::{lock, parallel};
use indicatif::{ProgressBar, ProgressStyle};

const INITIAL_DELAY: Duration = Duration::from_secs(1);
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    ReadingFiles,
    ReadingStream,
    Mapping,
    Reducing,
    Writing,
}

enum State {
    Waiting,
    Shown {
        bar: ProgressBar,
        /// The phase whose template `bar` uses.
        phase: Option<Phase>,
        _terminal_lock: File,
    },
    Stopped,
}

static STATE: Mutex<State> = Mutex::new(State::Waiting);

struct TerminalOverlay {
    is_stdout_a_file: bool,
}

pub fn start() -> Result<()> {
    if !std::io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|term| term == "dumb") {
        return Ok(());
    }
    let stdout_stat = rustix::fs::fstat(std::io::stdout().as_fd());
    let is_stdout_a_file = stdout_stat.is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file());
    *lock(&OVERLAY) = Some(Box::new(TerminalOverlay { is_stdout_a_file }));
    let start_time = Instant::now();
    let refresh_loop = move || {
        std::thread::sleep(INITIAL_DELAY);
        // Only a tool that knows its input size can show a percentage. Any other tool waits longer, so that such a tool
        // acquires the terminal lock first.
        if STATS.bytes_expected.get() == 0 {
            std::thread::sleep(2 * REFRESH_INTERVAL);
        }
        while draw_bar(&mut lock(&STATE), start_time) {
            std::thread::sleep(REFRESH_INTERVAL);
        }
    };
    parallel::spawn(refresh_loop).map(drop)
}

pub fn stop() {
    if let State::Shown { bar, .. } = &std::mem::replace(&mut *lock(&STATE), State::Stopped) {
        bar.finish_and_clear();
    }
}

/// Locks the terminal on standard error. Returns `None` if another tool holds the lock.
fn lock_terminal() -> Option<File> {
    File::options().write(true).open("/dev/stderr").ok().filter(|terminal| terminal.try_lock().is_ok())
}

/// Creates or updates the bar. Returns `false` once `stop` has been called.
fn draw_bar(state: &mut State, start_time: Instant) -> bool {
    let is_in_foreground =
        rustix::termios::tcgetpgrp(std::io::stderr()).is_ok_and(|group| group == rustix::process::getpgrp());
    let bytes_read = STATS.bytes_in.get();
    let bytes_expected = STATS.bytes_expected.get();
    if matches!(state, State::Waiting)
        && is_in_foreground
        && bytes_read > 0
        && let Some(terminal) = lock_terminal()
    {
        let bar = ProgressBar::no_length()
            .with_prefix(TOOL_NAME.get().cloned().unwrap_or_default())
            .with_elapsed(start_time.elapsed());
        *state = State::Shown { bar, phase: None, _terminal_lock: terminal };
    }
    let State::Shown { bar, phase: current_phase, .. } = state else { return matches!(state, State::Waiting) };
    let (mapped_bytes, reduced_rows) = (STATS.mapper_input_bytes.get(), STATS.reducer_input_rows.get());
    let has_running_script = STATS.scripts_run.get() > lock(&STATS.tasks).len() as u64;
    let (phase, position, total, template) = match bytes_expected {
        _ if reduced_rows > 0 => (
            Phase::Reducing,
            reduced_rows,
            lock(&STATS.rows_per_reducer).iter().sum::<u64>().max(reduced_rows),
            "{prefix}: reducing [{bar:20}] {percent}% after {elapsed}  {wide_msg}",
        ),
        // The input is read ahead of the mappers, so the bytes that they have received are the better measure.
        1.. if mapped_bytes > 0 && (has_running_script || bytes_read < bytes_expected) => (
            Phase::Mapping,
            mapped_bytes.min(bytes_read),
            bytes_expected.max(bytes_read),
            "{prefix}: mapping [{bar:20}] {percent}% {bytes_per_sec}, {eta} left  {wide_msg}",
        ),
        0 => {
            (Phase::ReadingStream, bytes_read, 0, "{prefix}: read {bytes} at {bytes_per_sec} in {elapsed}  {wide_msg}")
        }
        _ if bytes_read < bytes_expected => (
            Phase::ReadingFiles,
            bytes_read,
            bytes_expected,
            "{prefix}: reading [{bar:20}] {percent}% {bytes_per_sec}, {eta} left  {wide_msg}",
        ),
        _ => (
            Phase::Writing,
            STATS.rows_out.get(),
            STATS.rows_in.get(),
            "{prefix}: all read; {human_pos} rows written after {elapsed}  {wide_msg}",
        ),
    };
    if !is_in_foreground {
        return true;
    }
    let is_new_phase = current_phase.replace(phase) != Some(phase);
    if is_new_phase && let Ok(style) = ProgressStyle::with_template(template) {
        let compute_rate = move |bar: &indicatif::ProgressState| bar.pos() as f64 / start_time.elapsed().as_secs_f64();
        let style = style
            .with_key("bytes_per_sec", move |bar: &indicatif::ProgressState, writer: &mut dyn std::fmt::Write| {
                _ = write!(writer, "{}/s", indicatif::HumanBytes(compute_rate(bar) as u64))
            })
            .with_key("eta", move |bar: &indicatif::ProgressState, writer: &mut dyn std::fmt::Write| {
                _ = write!(
                    writer,
                    "{:.0} s",
                    (bar.len().unwrap_or(0).saturating_sub(bar.pos()) as f64 / compute_rate(bar)).ceil()
                );
            });
        bar.set_style(style.progress_chars("=> "));
    }
    bar.update(|bar| {
        bar.set_len(total);
        bar.set_pos(position);
    });
    bar.set_message(lock(&STATS.status).replace(char::is_control, " "));
    true
}

impl Overlay for TerminalOverlay {
    fn hide_during(&self, print: &mut dyn FnMut()) {
        match &*lock(&STATE) {
            State::Shown { bar, .. } => bar.suspend(print),
            _ => {
                if lock_terminal().is_none() {
                    // Erase another tool's bar from this line. That tool redraws it at its next refresh.
                    let _ = std::io::stderr().write_all(b"\r\x1b[2K");
                }
                print();
            }
        }
    }

    fn prepare_for_stdout(&self) {
        if !self.is_stdout_a_file {
            stop();
        }
    }
}
