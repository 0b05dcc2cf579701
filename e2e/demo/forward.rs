//! Carries connections across the sandbox's border, which files cross and loopback does not.

use std::{
    io::{self, Read, Write},
    os::fd::AsRawFd,
    thread,
};

use nix::sys::socket::{Shutdown, shutdown};

pub fn forward<A, B>(accept: impl Fn() -> io::Result<A> + Send + 'static, connect: fn() -> io::Result<B>)
where
    A: AsRawFd + Send + Sync + 'static,
    B: AsRawFd + Send + Sync + 'static,
    for<'a> &'a A: Read + Write,
    for<'a> &'a B: Read + Write,
{
    let carry = |client: A, server: B| {
        thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut &client, &mut &server).ok(), shutdown(server.as_raw_fd(), Shutdown::Write)));
            io::copy(&mut &server, &mut &client).ok();
            shutdown(client.as_raw_fd(), Shutdown::Both).ok();
        });
    };
    thread::spawn(move || {
        while let Ok(client) = accept() {
            thread::spawn(move || connect().map(|server| carry(client, server)));
        }
    });
}
