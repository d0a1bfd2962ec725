//! Stream readers that coalesce reads while data is available, and return as soon as the writer is idle.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::Dialect;
use hpipe_core::runtime::backoff::Backoff;
use hpipe_core::runtime::pipe_status::{self, PipeStatus};
use hpipe_core::runtime::process::{Process, build_shell_command, describe_failure};
use hpipe_core::runtime::resources::KB;
use hpipe_core::{failure, usage};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A pipe reader that coalesces consecutive writes into one `read` result.
pub struct Pipe {
    file: File,
    backoff: Backoff,
    /// Whether the writer sends 4 to 32 KB at a time, as scripts do. The reader then sleeps briefly to coalesce more
    /// writes.
    has_small_writes: bool,
}

impl Pipe {
    pub fn new(pipe: impl Into<OwnedFd>) -> Self {
        let pipe = pipe.into();
        let backoff = Backoff::for_pipe(&pipe);
        Self { file: pipe.into(), backoff, has_small_writes: false }
    }

    fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.file.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Some programs leave their end of a shared pipe non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None);
                }
                result => return result,
            }
        }
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const MAX_COALESCE_DELAY: Duration = Duration::from_millis(50);
        let was_empty = !self.is_readable();
        let mut last_read_len = self.read_once(buffer)?;
        if was_empty {
            self.has_small_writes = (4 * KB..32 * KB).contains(&last_read_len);
        }
        let mut filled_len = last_read_len;
        let start = Instant::now();
        while last_read_len > 0 && filled_len < buffer.len() && start.elapsed() < MAX_COALESCE_DELAY {
            if !(self.is_readable() || self.has_small_writes && self.backoff.sleep(&self.file) > 0) {
                break;
            }
            last_read_len = self.read_once(&mut buffer[filled_len..])?;
            filled_len += last_read_len;
        }
        Ok(filled_len)
    }
}

/// How strictly the writer of an input pipe is verified.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum PipeTrust {
    /// `--trust-pipe`: the writer is not checked.
    Unchecked,
    /// If the writer is an hpipe tool, it must succeed.
    #[default]
    Checked,
    /// For `--overwrite`: the writer must be an hpipe tool whose inputs are files or verified pipes.
    RequireVerified,
}

/// An input pipe. At the end of the input, `read` fails if an hpipe tool that wrote to the pipe has failed.
pub struct InputPipe {
    pipe: Pipe,
    trust: PipeTrust,
    /// The dialect of the rows, if an hpipe tool writes them.
    pub dialect: Option<Dialect>,
}

impl InputPipe {
    /// Blocks until `file` is readable, because the writer has set the pipe status by then.
    pub fn open(file: File, trust: PipeTrust) -> Result<Self> {
        let opened_at = SystemTime::now();
        let is_fifo_or_socket =
            file.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo() || metadata.file_type().is_socket());
        if is_fifo_or_socket {
            let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&file, PollFlags::IN)], None));
        }
        let status = PipeStatus::from_pipe(&file);
        if is_fifo_or_socket && !status.is_some_and(PipeStatus::is_trusted) {
            // An unverified writer may have read any table, so conflict detection must assume that tables were listed
            // as early as `opened_at`.
            pipe_status::record_table_listing_time(opened_at);
            handle_unverified_writer(trust)?;
        }
        Ok(Self {
            pipe: Pipe::new(file),
            trust,
            dialect: status.and_then(PipeStatus::get_dialect_code).and_then(Dialect::from_code),
        })
    }

    fn validate_writer_status(&self) -> Result<()> {
        let Some(status) = PipeStatus::from_pipe(&self.pipe.file) else { return Ok(()) };
        status.propagate_provenance();
        if status.has_failure() && self.trust != PipeTrust::Unchecked {
            pipe_status::clear_failure(&self.pipe.file);
            return Err(failure!(
                "a tool that wrote to this pipe has failed, so rows may be missing (--trust-pipe takes them as they are)"
            ));
        }
        if status.is_trusted() { Ok(()) } else { handle_unverified_writer(self.trust) }
    }
}

fn handle_unverified_writer(trust: PipeTrust) -> Result<()> {
    match trust {
        PipeTrust::Unchecked => {}
        PipeTrust::Checked => pipe_status::record_unverified_input(),
        PipeTrust::RequireVerified => {
            return Err(usage!(
                "--overwrite does not read a pipe whose rows come from another program, which may have died; \
                 use --from 'COMMAND', or insist with --trust-pipe"
            ));
        }
    }
    Ok(())
}

impl Read for InputPipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.pipe.read(buffer)? {
            0 => {
                self.validate_writer_status().map_err(io::Error::other)?;
                Ok(0)
            }
            len => Ok(len),
        }
    }
}

/// The stdout of a `--from` command. At the end of the input, `read` fails if the command's exit status is a failure.
pub struct CommandOutput {
    pub output: InputPipe,
    process: Option<Process>,
}

impl CommandOutput {
    pub fn start(command: &str) -> Result<Self> {
        pipe_status::record_table_listing_time(SystemTime::now());
        let (reader, writer) = io::pipe().context("cannot make a pipe")?;
        let reader = File::from(OwnedFd::from(reader));
        pipe_status::set_types_requested(&reader, true);
        let process = Process::start_in_foreground(build_shell_command(command).stdout(writer))?;
        // `InputPipe::open` waits for the first bytes without reading any, so the request for a typed header line is
        // cleared before the first read.
        let output = InputPipe::open(reader, PipeTrust::Unchecked)?;
        pipe_status::set_types_requested(&output.pipe.file, false);
        Ok(Self { output, process: Some(process) })
    }
}

impl Read for CommandOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.output.read(buffer)?;
        if len == 0
            && let Some(mut process) = self.process.take()
            && let Some(failure) = describe_failure(process.wait().map_err(io::Error::other)?)
        {
            return Err(io::Error::other(failure!("the command {failure}")));
        }
        Ok(len)
    }
}

/// Reads until the buffer is full, for decoders that return short reads. An error is deferred until the bytes before it
/// have been returned, so that the output does not depend on the buffer size.
pub struct FillingReader<R> {
    reader: R,
    error: Option<io::Error>,
}

impl<R> FillingReader<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, error: None }
    }
}

impl<R: Read> Read for FillingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_len = 0;
        while filled_len < buffer.len() && self.error.is_none() {
            match self.reader.read(&mut buffer[filled_len..]) {
                Ok(0) => break,
                Ok(len) => filled_len += len,
                Err(error) => self.error = Some(error),
            }
        }
        if filled_len == 0
            && let Some(error) = self.error.take()
        {
            return Err(error);
        }
        Ok(filled_len)
    }
}

/// Adds the number of bytes read to a shared counter.
pub struct CountingReader<R>(pub R, pub Arc<AtomicUsize>);

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| _ = self.1.fetch_add(len, Relaxed))
    }
}
