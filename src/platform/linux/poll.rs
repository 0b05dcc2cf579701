//! Lets a packet loop wait for file descriptors.

use std::{io, os::fd::BorrowedFd, time::Duration};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

/// Waits at most `limit` for any of `sources`, and returns which of them are readable or have failed.
pub fn readable<const N: usize>(sources: [BorrowedFd; N], limit: Duration) -> io::Result<[bool; N]> {
    wait(sources, PollFlags::POLLIN, limit)
}

pub fn writable(sink: BorrowedFd, limit: Duration) -> io::Result<bool> {
    wait([sink], PollFlags::POLLOUT, limit).map(|[ready]| ready)
}

fn wait<const N: usize>(sources: [BorrowedFd; N], event: PollFlags, limit: Duration) -> io::Result<[bool; N]> {
    let mut sources = sources.map(|source| PollFd::new(source, event));
    // The limit is rounded up, because otherwise the last millisecond before a deadline would be a busy loop.
    let limit = PollTimeout::try_from(limit + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX);
    match poll(&mut sources, limit) {
        Ok(_) | Err(Errno::EINTR) => Ok(sources.map(|source| source.any().unwrap_or(true))),
        Err(error) => Err(error.into()),
    }
}
