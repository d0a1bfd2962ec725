//! Out-of-band status that the tools at the two ends of a pipe exchange, without changing the data in it.
//!
//! Both ends share the pipe's inode, so its mode bits can store flags and a counter. A writer increments the counter
//! when it starts and decrements it when it succeeds. A nonzero counter at the end of the input therefore means that a
//! writer failed, even by SIGKILL, and several writers may share the pipe as in `{ a; b; } | c`.
//!
//! A named FIFO keeps its mode after use, so it stores only the counter, in bits that grant no access.

use std::fs::{File, FileTimes, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustix::fs::FlockOperation;

use super::{lock, sys};

/// The mode bits that count the writers that have started and not succeeded, up to seven.
const WRITER_COUNT_MASK: u32 = 0o7000;
const WRITER_COUNT_UNIT: u32 = 0o1000;
/// Set by a failing writer that is not in the counter, because the counter was at its maximum.
const FAILED: u32 = 0o001;
/// An hpipe tool has written rows that it knows to be complete.
const VERIFIED: u32 = 0o100;
/// Some rows come from a program whose failure could not be detected.
const UNVERIFIED: u32 = 0o010;
/// The first writer has stored a code for the dialect of its rows in the seconds of the pipe's access time.
const HAS_DIALECT: u32 = 0o040;
/// The rows derive from a table, and the pipe's modification time is the time at which the table was listed.
const FROM_TABLE: u32 = 0o004;

/// The reader has started the writer with `--from`, has read nothing yet, and requests a typed header line.
const TYPES_REQUESTED: u32 = 0o002;

/// The provenance of the rows that this process writes.
#[derive(Clone, Copy)]
pub struct Provenance {
    /// Whether some rows came through a pipe on which a writer's failure could not be detected.
    pub is_unverified: bool,
    /// The earliest time at which a source table of the rows may have been listed.
    pub table_listed_at: Option<SystemTime>,
}

static PROVENANCE: Mutex<Provenance> = Mutex::new(Provenance { is_unverified: false, table_listed_at: None });

pub fn get_provenance() -> Provenance {
    *lock(&PROVENANCE)
}

/// Runs one `statement` of a script with `table_listed_at` cleared, because its write does not depend on what earlier
/// statements read. The earlier time is merged back afterwards.
pub fn with_isolated_listing_time<T>(statement: impl FnOnce() -> T) -> T {
    let previous_time = lock(&PROVENANCE).table_listed_at.take();
    let result = statement();
    if let Some(time) = previous_time {
        record_table_listing_time(time);
    }
    result
}

pub fn record_table_listing_time(time: SystemTime) {
    let earliest_time = &mut lock(&PROVENANCE).table_listed_at;
    *earliest_time = Some(earliest_time.map_or(time, |previous| previous.min(time)));
}

/// A snapshot of the status stored in a pipe's inode.
#[derive(Clone, Copy)]
pub struct PipeStatus {
    mode_bits: u32,
    modified_at: Option<SystemTime>,
    access_seconds: i64,
}

impl PipeStatus {
    /// `None` if `pipe` is not a pipe or FIFO.
    pub fn from_pipe(pipe: &File) -> Option<Self> {
        let metadata = pipe.metadata().ok().filter(is_fifo)?;
        let status_mask = if sys::is_anonymous_pipe(pipe) { u32::MAX } else { WRITER_COUNT_MASK };
        Some(Self {
            mode_bits: metadata.mode() & status_mask,
            modified_at: metadata.modified().ok(),
            access_seconds: metadata.atime(),
        })
    }

    /// Whether a writer failed. Only valid at the end of the input.
    pub fn has_failure(self) -> bool {
        self.mode_bits & (WRITER_COUNT_MASK | FAILED) != 0
    }

    /// Whether all writers so far are hpipe tools that read only files or trusted pipes.
    pub fn is_trusted(self) -> bool {
        self.mode_bits & (WRITER_COUNT_MASK | VERIFIED) != 0 && self.mode_bits & UNVERIFIED == 0
    }

    /// Returns the dialect code that the first writer stored, if any. A read may update the access time, so the code is
    /// valid only in a snapshot taken before the first read.
    pub fn get_dialect_code(self) -> Option<u16> {
        if self.mode_bits & HAS_DIALECT != 0 { u16::try_from(self.access_seconds).ok() } else { None }
    }

    /// Merges the writers' table listing time into the provenance of this process.
    pub fn propagate_provenance(self) {
        if self.mode_bits & FROM_TABLE != 0
            && let Some(time) = self.modified_at
        {
            record_table_listing_time(time);
        }
    }
}

pub fn record_unverified_input() {
    lock(&PROVENANCE).is_unverified = true;
}

fn is_fifo(metadata: &Metadata) -> bool {
    metadata.file_type().is_fifo()
}

/// Clears the writer counter that earlier processes left on a named FIFO. No process may have the FIFO open.
pub fn reset_fifo(path: &Path) {
    if let Some(metadata) =
        path.metadata().ok().filter(|metadata| is_fifo(metadata) && metadata.mode() & WRITER_COUNT_MASK != 0)
        && path.canonicalize().is_ok()
    {
        drop(std::fs::set_permissions(path, Permissions::from_mode(metadata.mode() & !WRITER_COUNT_MASK)));
    }
}

/// Clears the writer counter after the reader has reported a failure. A named FIFO would otherwise keep it for its next
/// reader.
pub fn clear_failure(pipe: &File) {
    if !sys::is_anonymous_pipe(pipe) {
        update_mode(pipe, |mode| mode & !WRITER_COUNT_MASK);
    }
}

/// Changes the mode of `pipe`, and returns whether that succeeded. It fails if another user owns the pipe, which then
/// has no status flags, so no reader trusts it.
fn update_mode(pipe: &File, compute_mode: impl FnOnce(u32) -> u32) -> bool {
    // Writers share one open file description, so only a per-process `fcntl` lock gives mutual exclusion.
    let _ = rustix::fs::fcntl_lock(pipe, FlockOperation::LockExclusive);
    let result = pipe
        .metadata()
        .and_then(|metadata| pipe.set_permissions(Permissions::from_mode(compute_mode(metadata.mode()))));
    let _ = rustix::fs::fcntl_lock(pipe, FlockOperation::Unlock);
    result.is_ok()
}

/// Stores `dialect_code` in the access time of `pipe` for the reader, unless the pipe already contains data or a code.
pub fn announce_dialect(pipe: impl AsFd, dialect_code: u16) {
    let Ok(pipe) = &pipe.as_fd().try_clone_to_owned().map(File::from) else { return };
    if sys::is_anonymous_pipe(pipe) && is_empty(pipe) {
        let times = FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH + Duration::from_secs(dialect_code.into()));
        update_mode(pipe, |mode| {
            if mode & HAS_DIALECT == 0 && pipe.set_times(times).is_ok() { mode | HAS_DIALECT } else { mode }
        });
    }
}

/// Sets or clears the request for a typed header line. The reader must clear it before its first read.
pub fn set_types_requested(pipe: &File, is_requested: bool) {
    update_mode(pipe, |mode| if is_requested { mode | TYPES_REQUESTED } else { mode & !TYPES_REQUESTED });
}

/// Whether the reader requested a typed header line and the pipe is still empty. Clears the request, so at most one
/// writer gets `true`.
pub fn take_types_request(pipe: &File) -> bool {
    let mut is_requested = false;
    if sys::is_anonymous_pipe(pipe) && is_empty(pipe) {
        update_mode(pipe, |mode| {
            is_requested = mode & TYPES_REQUESTED != 0;
            mode & !TYPES_REQUESTED
        });
    }
    is_requested
}

fn is_empty(pipe: &File) -> bool {
    rustix::io::ioctl_fionread(pipe) == Ok(0)
}

/// The registration of this process as a writer of a pipe. It counts as failed until `report_success` or `unregister`
/// is called.
pub struct WriterRegistration {
    pipe: File,
    is_anonymous: bool,
    /// Whether this process incremented the pipe's writer counter.
    is_counted: bool,
    /// The status that earlier writers left. It is saved because writing overwrites the pipe's modification time.
    initial_status: PipeStatus,
}

impl WriterRegistration {
    /// `None` if `pipe` is not a pipe or FIFO.
    pub fn register(pipe: File) -> Option<Self> {
        let initial_status = PipeStatus::from_pipe(&pipe)?;
        let is_anonymous = sys::is_anonymous_pipe(&pipe);
        let mut can_increment = false;
        let is_updated = update_mode(&pipe, |mode| {
            can_increment = mode & WRITER_COUNT_MASK != WRITER_COUNT_MASK;
            let follows_non_hpipe_writer =
                is_anonymous && mode & (WRITER_COUNT_MASK | VERIFIED) == 0 && !is_empty(&pipe);
            (mode + if can_increment { WRITER_COUNT_UNIT } else { 0 })
                | if follows_non_hpipe_writer { UNVERIFIED } else { 0 }
        });
        Some(Self { pipe, is_anonymous, is_counted: is_updated && can_increment, initial_status })
    }

    /// Unregisters a process that writes its rows to another destination.
    pub fn unregister(self) {
        self.decrement_and_set_flags(0);
    }

    pub fn report_success(self) {
        self.initial_status.propagate_provenance();
        let Provenance { is_unverified, table_listed_at } = get_provenance();
        let has_listing_time =
            self.is_anonymous && table_listed_at.is_some_and(|time| self.pipe.set_modified(time).is_ok());
        self.decrement_and_set_flags(
            if is_unverified { UNVERIFIED } else { VERIFIED } | if has_listing_time { FROM_TABLE } else { 0 },
        );
    }

    pub fn report_failure(self) {
        if !self.is_counted && self.is_anonymous {
            update_mode(&self.pipe, |mode| mode | FAILED);
        }
    }

    fn decrement_and_set_flags(self, flags: u32) {
        update_mode(&self.pipe, |mode| {
            let decrement = if self.is_counted && mode & WRITER_COUNT_MASK != 0 { WRITER_COUNT_UNIT } else { 0 };
            (mode - decrement) | if self.is_anonymous { flags } else { 0 }
        });
    }
}
