//! The standard streams, and writing to a descriptor that another program may have left non-blocking.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::sys;

pub fn open_stdin() -> io::Result<File> {
    duplicate_stream(io::stdin(), 0)
}

pub fn open_stdout() -> io::Result<File> {
    duplicate_stream(io::stdout(), 1)
}

fn duplicate_stream(stream: impl AsFd, descriptor: u8) -> io::Result<File> {
    if sys::was_closed_at_start(descriptor) {
        return Err(io::Error::other("the file descriptor is closed"));
    }
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&file, bytes) {
            Ok(written_bytes) => bytes = &bytes[written_bytes..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
