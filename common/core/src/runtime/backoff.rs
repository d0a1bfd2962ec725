//! Waits for the other end of a pipe with adaptive sleeps instead of blocking I/O.
//!
//! A thread that blocks on a pipe is woken for every few kilobytes that a script reads or writes. Sleeping until about
//! half of the pipe's capacity has been transferred avoids nearly all of those context switches.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::sys;

const MIN_SLEEP: Duration = Duration::from_micros(20);
const MAX_SLEEP: Duration = Duration::from_millis(3);

pub struct Backoff {
    pipe_capacity: usize,
    sleep_duration: Duration,
}

impl Backoff {
    /// Creates the backoff state for `pipe`, and increases the capacity of `pipe`.
    pub fn for_pipe(pipe: impl AsFd) -> Self {
        Self { pipe_capacity: sys::grow_pipe(pipe), sleep_duration: Duration::from_micros(200) }
    }

    /// Sleeps for `sleep_duration`, or until the other end of `pipe` is closed. Returns the number of bytes that the
    /// other end read or wrote in that time.
    pub fn sleep(&mut self, pipe: impl AsFd) -> usize {
        let get_buffered_bytes = || rustix::io::ioctl_fionread(&pipe).unwrap_or(0) as usize;
        let buffered_before = get_buffered_bytes();
        let _ =
            poll(&mut [PollFd::new(&pipe, PollFlags::empty())], Timespec::try_from(self.sleep_duration).ok().as_ref());
        let transferred_bytes = get_buffered_bytes().abs_diff(buffered_before);
        let sleep_multiplier = if transferred_bytes > self.pipe_capacity / 8 * 7 {
            0.25
        } else {
            (self.pipe_capacity as f32 / 2.0 / transferred_bytes as f32).min(2.0)
        };
        self.sleep_duration = self.sleep_duration.mul_f32(sleep_multiplier).clamp(MIN_SLEEP, MAX_SLEEP);
        transferred_bytes
    }
}
