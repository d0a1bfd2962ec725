//! One attempt of a script: a single child process. Its stdin, stdout and stderr each have a thread, so that blocking
//! on one pipe cannot stall the other two.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use hpipe_core::error::{Error, Kind, Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::row::{Batch, Block, FieldRewriter, LineCounts, Style};
use hpipe_core::runtime::clock::Clock;
use hpipe_core::runtime::parallel::{receive, spawn};
use hpipe_core::runtime::process::{Process, build_shell_command, describe_failure, is_broken_pipe, wait_for_exit};
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::runtime::spill::SpillFile;
use hpipe_core::runtime::stats::{Counter, STATS, ScriptCounters, TaskStats};
use hpipe_core::runtime::{interrupt, lock, pipe_status};
use hpipe_storage::input::{BlankLines, Lines, Normalizer, Pipe};

use super::input::ScriptInput;
use super::report::relay_stderr;
use super::{Script, Task, quote_shell_word};

pub enum Failure {
    /// The script itself failed, so a retry may succeed.
    Retryable(Error),
    /// The script wrote a row that cannot be read.
    InvalidOutput(Error),
    Fatal(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Failure {
    pub fn into_error(self) -> Error {
        let (Self::Retryable(error) | Self::InvalidOutput(error) | Self::Fatal(error)) = self;
        error
    }
}

enum Event {
    /// Writing to stdin has ended, with the byte count or an error. Carries the pipe, which stays open until the
    /// event is handled, so that after an input error the script is killed before it can read an end of file.
    StdinWritten(Result<u64>, PipeWriter),
    StdoutClosed(Result<()>),
    StderrClosed(ScriptCounters),
    Exited {
        is_success: bool,
    },
}

/// What an attempt's threads record about the rows that pass through the script.
#[derive(Default)]
struct AttemptRecorder {
    is_reducer: bool,
    input_rows: Counter,
    output_rows: Counter,
    /// For `--keep-failed`: a copy of the script's stdin, which is complete once `copying_thread` has ended.
    input_copy: Option<File>,
    copying_thread: Mutex<Option<JoinHandle<()>>>,
}

impl AttemptRecorder {
    fn record_input(&self, bytes: &[u8], row_count: usize) -> Result<()> {
        self.input_rows.add(row_count);
        if self.is_reducer {
            STATS.reducer_input_rows.add(row_count)
        } else {
            STATS.mapper_input_bytes.add(bytes.len())
        }
        self.input_copy.as_ref().map_or(Ok(()), |mut copy| copy.write_all(bytes)).context("--keep-failed")
    }
}

pub struct Attempt<'a> {
    pub script: &'a Arc<Script>,
    pub task: &'a Task,
    /// The number of earlier attempts of this task in this process.
    pub index: u32,
    pub resources: &'a Resources,
}

impl Attempt<'_> {
    pub fn run(
        &self,
        input: ScriptInput,
        emit: impl FnMut(&mut Block) -> Result<()> + Send + 'static,
    ) -> Result<(), Failure> {
        let spec = &self.script.spec;
        let create_copy = |_| SpillFile::create_anonymous(&self.resources.spill_directory);
        let recorder = Arc::new(AttemptRecorder {
            is_reducer: !self.task.is_map && !self.task.label.is_empty(),
            input_copy: spec.failed_input_directory.as_ref().map(create_copy).transpose()?,
            ..AttemptRecorder::default()
        });
        let start_time = Instant::now();
        let result = self.run_process(input, &recorder, emit);
        lock(&STATS.tasks).push(TaskStats {
            is_reducer: recorder.is_reducer,
            index: self.task.index,
            name: self.task.label.clone(),
            command: spec.command.clone(),
            rows_in: recorder.input_rows.get(),
            rows_out: recorder.output_rows.get(),
            seconds: start_time.elapsed().as_millis() as f64 / 1000.0,
            is_success: result.is_ok(),
        });
        let Some((input_copy, directory)) = recorder.input_copy.as_ref().zip(spec.failed_input_directory.as_ref())
        else {
            return result;
        };
        let add_replay_hint = |error: Error| {
            let _ = lock(&recorder.copying_thread).take().map(JoinHandle::join);
            match self.save_for_replay(input_copy, directory) {
                Ok(path) => {
                    error.hint(format_args!("replay it with: bash {}", quote_shell_word(&path.to_string_lossy())))
                }
                Err(save_error) => error.hint(format_args!("its input was not saved: {save_error}")),
            }
        };
        result.map_err(|failure| match failure {
            Failure::Retryable(error) if self.index == spec.retries => Failure::Retryable(add_replay_hint(error)),
            Failure::InvalidOutput(error) => Failure::InvalidOutput(add_replay_hint(error)),
            failure => failure,
        })
    }

    fn run_process(
        &self,
        input: ScriptInput,
        recorder: &Arc<AttemptRecorder>,
        mut emit: impl FnMut(&mut Block) -> Result<()> + Send + 'static,
    ) -> Result<(), Failure> {
        let (stdin_reader, stdin) = std::io::pipe().context("cannot create a pipe")?;
        rustix::io::ioctl_fionbio(&stdin, true).context("cannot create a pipe")?;
        let style = if self.script.stdin_dialect.style == Style::Escaped { Style::Escaped } else { Style::Plain };
        pipe_status::announce_dialect(&stdin, hpipe_core::row::Dialect::tab_separated(style).to_code());
        let mut command = build_shell_command(&self.script.spec.command);
        for (name, value) in self.task.build_environment(self.index) {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(directory) = &self.script.spec.files_directory {
            let absolute_directory = std::path::absolute(directory).context(directory.display())?;
            let inherited_path = std::env::var_os("PATH").unwrap_or_default();
            command.env("PATH", [absolute_directory.as_os_str(), &inherited_path].join(":".as_ref()));
            if self.script.spec.runs_in_files_directory {
                command.current_dir(directory);
            }
        }
        command
            .stdin(stdin_reader.try_clone().context("cannot create a pipe")?)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = Process::start(&mut command)?;
        drop(command);
        STATS.scripts_run.add(1);

        let (sender, events) = crossbeam_channel::unbounded();
        let (stdout, stderr) =
            process.child.stdout.take().zip(process.child.stderr.take()).expect("stdout and stderr are piped");
        let script = self.script.clone();
        let process_id = process.id();
        let stream_name = format!("output of {}", self.describe_script());
        let block_size = self.resources.block_size();
        // The clock for the script's timeout. It is paused while stdout or stderr is forwarded, which can block.
        let clock = Clock::start();
        let (stdout_clock, stderr_clock) = (clock.clone(), clock.clone());
        let (input_recorder, output_recorder) = (recorder.clone(), recorder.clone());
        let emit = move |block: &mut Block| {
            output_recorder.output_rows.add(block.len());
            stdout_clock.pause_during(|| emit(block))
        };
        // The single script of a pipe may have endless input, so only the part that it has received is copied.
        let copies_all_input = recorder.input_copy.is_some() && !(self.task.label.is_empty() && input.is_unbounded());
        let input_thread = spawn_event_thread(&sender, move || {
            let record_input = |bytes: &[u8], row_count| input_recorder.record_input(bytes, row_count);
            Event::StdinWritten(input.write_to(&stdin, copies_all_input, record_input), stdin)
        })?;
        *lock(&recorder.copying_thread) = copies_all_input.then_some(input_thread);
        spawn_event_thread(&sender, move || {
            Event::StdoutClosed(read_output(Pipe::new(stdout), &script, stream_name, block_size, emit))
        })?;
        spawn_event_thread(&sender, move || Event::StderrClosed(relay_stderr(stderr, &stderr_clock)))?;
        spawn_event_thread(&sender, move || Event::Exited { is_success: wait_for_exit(process_id) })?;
        self.supervise_process(process, stdin_reader, &clock, &events)
    }

    fn describe_script(&self) -> String {
        let label = if self.task.label.is_empty() { String::new() } else { format!(" ({})", self.task.label) };
        format!("{}{label}", hpipe_core::error::quote_truncated(300, self.script.spec.command.as_bytes()))
    }

    fn create_failure(&self, reason: impl std::fmt::Display) -> Failure {
        let attempts_suffix =
            if self.index > 0 { format!(", at the last of {} attempts", self.index + 1) } else { String::new() };
        Failure::Retryable(failure!("the script {} {reason}{attempts_suffix}", self.describe_script()))
    }

    fn supervise_process(
        &self,
        mut process: Process,
        stdin_reader: PipeReader,
        clock: &Clock,
        events: &Receiver<Event>,
    ) -> Result<(), Failure> {
        /// How long to wait for the exit status after malformed output. A crash often truncates the last line, and the
        /// exit status is then the more useful error.
        const EXIT_STATUS_TIMEOUT: Duration = Duration::from_millis(100);
        /// How long to drain stdout and stderr after a failure. A background process of the script can keep them open.
        const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
        let mut bytes_written = None;
        let mut counters = None;
        let mut exit_success = None;
        let mut is_stdout_open = true;
        let mut output_error: Option<(Instant, Error)> = None;
        let final_failure = loop {
            let event = receive(events);
            interrupt::check()?;
            is_stdout_open &= !matches!(event, Ok(Event::StdoutClosed(_)));
            match event {
                Ok(Event::StdinWritten(Ok(bytes), _stdin)) => bytes_written = Some(bytes),
                Ok(Event::StdinWritten(Err(error), _stdin)) => {
                    drop(process);
                    return Err(error.into());
                }
                Ok(Event::StdoutClosed(Err(error))) if error.kind() == Kind::Cancelled => return Err(error.into()),
                Ok(Event::StdoutClosed(Err(error))) => output_error = Some((Instant::now(), error)),
                Ok(Event::StderrClosed(reported_counters)) => counters = Some(reported_counters),
                Ok(Event::Exited { is_success }) => exit_success = Some(is_success),
                Ok(Event::StdoutClosed(Ok(()))) | Err(_) => {}
            }
            if exit_success == Some(false) || (exit_success.is_some() && !is_stdout_open && counters.is_some()) {
                let status = process.wait()?;
                break match (describe_failure(status), output_error) {
                    // After malformed output stdout is no longer read, so a SIGPIPE is not the root cause.
                    (Some(_), Some((_, error))) if is_broken_pipe(status) => Some(Failure::InvalidOutput(error)),
                    (Some(reason), _) => Some(self.create_failure(reason)),
                    (None, Some((_, error))) => Some(Failure::InvalidOutput(error)),
                    (None, None) => None,
                };
            } else if let Some((_, error)) = output_error
                .take_if(|(error_time, _)| exit_success.is_some() || error_time.elapsed() > EXIT_STATUS_TIMEOUT)
            {
                break Some(Failure::InvalidOutput(error));
            } else if let Some(timeout) = self.script.spec.timeout.filter(|timeout| clock.elapsed() > *timeout) {
                break Some(self.create_failure(format_args!("timed out after {} s", timeout.as_secs_f64())));
            } else if let Some(error) = &*lock(&self.script.first_failure) {
                return Err(error.clone().into());
            }
        };
        drop(process);
        if let Some(failure) = final_failure {
            // Relay the script's remaining stdout and stderr before reporting the failure.
            let deadline = clock.elapsed() + DRAIN_TIMEOUT;
            while (is_stdout_open || counters.is_none()) && clock.elapsed() < deadline {
                match receive(events) {
                    Ok(Event::StdoutClosed(_)) => is_stdout_open = false,
                    Ok(Event::StderrClosed(reported_counters)) => counters = Some(reported_counters),
                    _ => {}
                }
            }
            return Err(failure);
        }
        if !self.script.spec.allow_partial {
            self.validate_input_consumed(stdin_reader, bytes_written, events)?;
        }
        STATS.add_counters(&counters.unwrap_or_default());
        Ok(())
    }

    /// Fails if the script left input unread. Drains the stdin pipe to count the unread bytes, so the result does not
    /// depend on timing. Under `--lenient`, as in Hive, a script may leave its entire input unread if that is at most
    /// `HIVE_PIPE_CAPACITY` bytes.
    fn validate_input_consumed(
        &self,
        stdin_reader: PipeReader,
        bytes_written: Option<u64>,
        events: &Receiver<Event>,
    ) -> Result<(), Failure> {
        const HIVE_PIPE_CAPACITY: u64 = 64 * KB as u64;
        let drain_thread = spawn(move || {
            std::io::copy(&mut Pipe::new(stdin_reader).take(HIVE_PIPE_CAPACITY + 1), &mut std::io::sink())
        })?;
        let mut bytes_written = bytes_written;
        while bytes_written.is_none() && !drain_thread.is_finished() {
            match events.recv_timeout(Duration::from_millis(1)) {
                Ok(Event::StdinWritten(Ok(bytes), _stdin)) => bytes_written = Some(bytes),
                // The writer is cancelled when draining stops at `HIVE_PIPE_CAPACITY + 1` bytes, which is not an error.
                Ok(Event::StdinWritten(Err(error), _stdin)) if error.kind() != Kind::Cancelled => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        match drain_thread.join() {
            Ok(Ok(unread_bytes))
                if unread_bytes == 0
                    || (self.script.output_format.lenient
                        && unread_bytes <= HIVE_PIPE_CAPACITY
                        && bytes_written == Some(unread_bytes)) =>
            {
                Ok(())
            }
            _ => Err(self.create_failure("stopped reading before the end of its input (--allow-partial permits that)")),
        }
    }
}

fn spawn_event_thread(events: &Sender<Event>, work: impl FnOnce() -> Event + Send + 'static) -> Result<JoinHandle<()>> {
    let events = events.clone();
    spawn(move || drop(events.send(work())))
}

fn read_output(
    stdout: Pipe,
    script: &Script,
    stream_name: String,
    block_size: usize,
    mut emit: impl FnMut(&mut Block) -> Result<()>,
) -> Result<()> {
    let format = &script.output_format;
    let mut lines = Lines::new(Box::new(stdout), &stream_name, &format.dialect, false)?;
    let column_count = format.schema.is_exact.then_some(format.schema.columns.len());
    let blank_lines =
        if column_count > Some(1) && !format.lenient { BlankLines::Skip } else { BlankLines::SingleEmptyField };
    let normalizer = Normalizer {
        column_count,
        blank_lines,
        ..Normalizer::new(format.dialect.clone(), lines.terminator, format.lenient)
    };
    let type_checker = FieldRewriter::for_validation(format);
    let line_counts = Arc::new(LineCounts { file_name: stream_name, ..LineCounts::default() });
    let mut batch = Batch::default();

    while lines.read_block(&mut batch.block, block_size, &line_counts)? {
        normalizer.apply(&mut batch);
        type_checker.rewrite_batch(&mut batch);
        let deferred_error = batch.block.deferred_error.take();
        emit(&mut batch.block)?;
        if let Some(error) = deferred_error {
            return Err(error);
        }
        batch.block.reset();
    }
    Ok(())
}
