//! The netlink socket and message format that nftables and conntrack share. The socket's calls block.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    errno::Errno,
    libc,
    sys::{
        socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt},
        time::TimeVal,
    },
};
use vpc_types::transport::Family;

pub const ACK: u16 = libc::NLM_F_ACK as u16;
pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const CREATE: u16 = libc::NLM_F_CREATE as u16;
pub const APPEND: u16 = libc::NLM_F_APPEND as u16;

const NETLINK_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const NESTED: u16 = 0x8000;
const ATTRIBUTE_TYPE: u16 = 0x3fff;
/// The kernel returns at most 32 KiB of a dump per read.
const RECEIVE_BYTES: usize = 1 << 16;
const TIMEOUT: TimeVal = TimeVal::new(30, 0);

/// A buffer of consecutive netlink requests.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    last: usize,
}

impl Messages {
    pub fn one(kind: u16, flags: u16, family: Family) -> Self {
        let mut messages = Self::default();
        messages.start(kind, flags, family_number(family), 0);
        messages
    }

    /// Starts a new message, which receives all attributes that are added from now on.
    pub fn start(&mut self, kind: u16, flags: u16, family: u8, resource: u16) -> &mut Self {
        self.last = self.bytes.len();
        self.bytes.extend([0; 4]);
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend((flags | libc::NLM_F_REQUEST as u16).to_ne_bytes());
        self.bytes.extend([0; 8]);
        self.bytes.extend([family, 0]);
        self.bytes.extend(resource.to_be_bytes());
        self.seal()
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.bytes.extend((4 + value.len() as u16).to_ne_bytes());
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend(value);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        self.seal()
    }

    pub fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.bytes.len();
        fill(self.bytes(kind | NESTED, &[]));
        let length = u16::try_from(self.bytes.len() - start).expect("callers keep an attribute under 64 KiB");
        self.bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self
    }

    fn seal(&mut self) -> &mut Self {
        let length = (self.bytes.len() - self.last) as u32;
        self.bytes[self.last..self.last + 4].copy_from_slice(&length.to_ne_bytes());
        self
    }
}

/// Returns what a user can do about the kernel's refusal of a change to nftables.
pub fn cure_for(error: &io::Error) -> &'static str {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EPERM | Errno::EACCES) => "it takes the capability NET_ADMIN",
        Some(Errno::EMSGSIZE) => "raise net.core.wmem_max, or run outside a user namespace",
        Some(Errno::ENOMEM) => "the kernel counts it against this process's memory limit; raise that",
        _ => "it takes Linux 5.13 or later, with nf_tables and its nat, masq, ct, fib, numgen and reject modules",
    }
}

pub fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

/// The attributes of a reply, or those nested in one of them.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, Self)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let &[a, b, c, d] = rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & ATTRIBUTE_TYPE, Self(value)))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(*self.get(kind)?.0.first_chunk()?))
    }

    pub fn wide_number(self, kind: u16) -> Option<u64> {
        Some(u64::from_be_bytes(*self.get(kind)?.0.first_chunk()?))
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.get(kind)?.0).ok()?.to_str().ok()
    }
}

/// A netfilter netlink socket. It is opened on first use and then kept open, because closing it blocks until the kernel
/// has freed the last transaction.
#[derive(Default)]
pub struct Socket {
    open: Option<OwnedFd>,
    buffer: Vec<u8>,
}

impl Socket {
    /// Sends a request that has the `DUMP` or `ACK` flag, and calls `reply` for each answer.
    pub fn ask(&mut self, request: &Messages, reply: impl FnMut(Attributes)) -> io::Result<()> {
        self.exchange(request, MsgFlags::empty(), reply)
    }

    /// Sends a transaction. The kernel processes it during the call, and replies only to messages that fail.
    pub fn commit(&mut self, batch: &Messages) -> io::Result<()> {
        self.exchange(batch, MsgFlags::MSG_DONTWAIT, |_| {})
    }

    fn exchange(&mut self, request: &Messages, flags: MsgFlags, mut reply: impl FnMut(Attributes)) -> io::Result<()> {
        // An early return closes the socket, so that a later call cannot read this call's replies.
        let socket = self.open.take().map_or_else(open, Ok)?;
        send(&socket, &request.bytes)?;
        self.buffer.resize(RECEIVE_BYTES, 0);
        let mut first_error = None;
        loop {
            let end = match socket::recv(socket.as_raw_fd(), &mut self.buffer, flags) {
                Ok(length) => read_replies(&self.buffer[..length], &mut |_, answer| reply(answer)),
                Err(Errno::EINTR) => continue,
                Err(Errno::EAGAIN) if !flags.is_empty() => break,
                // The errors overflowed the receive buffer, but the first one can still be read.
                Err(Errno::ENOBUFS) if !flags.is_empty() => continue,
                Err(error) => return Err(error.into()),
            };
            first_error = first_error.or(end.filter(|code| *code != 0));
            if end.is_some() && flags.is_empty() {
                break;
            }
        }
        self.open = Some(socket);
        first_error.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code.saturating_neg())))
    }
}

pub(super) fn open() -> nix::Result<OwnedFd> {
    let socket =
        socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter)?;
    socket::setsockopt(&socket, sockopt::ReceiveTimeout, &TIMEOUT)?;
    Ok(socket)
}

fn send(socket: &OwnedFd, bytes: &[u8]) -> nix::Result<usize> {
    let send = || socket::send(socket.as_raw_fd(), bytes, MsgFlags::empty());
    match send() {
        // A transaction must fit one datagram. In a user namespace, the buffer cannot be forced past `wmem_max`.
        Err(Errno::EMSGSIZE) => {
            socket::setsockopt(socket, sockopt::SndBufForce, &bytes.len())
                .or_else(|_| socket::setsockopt(socket, sockopt::SndBuf, &bytes.len()))?;
            send()
        }
        result => result,
    }
}

/// Calls `reply` with each message's family and attributes. Returns the code of the final error or done message, if the
/// datagram contains one.
pub(crate) fn read_replies(mut datagram: &[u8], reply: &mut impl FnMut(u8, Attributes)) -> Option<i32> {
    while let Some(&[a, b, c, d, e, f]) = datagram.first_chunk() {
        let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(NETLINK_HEADER);
        // An error message includes the failed request, so it may have been truncated.
        let body = datagram.get(NETLINK_HEADER..length.min(datagram.len()))?;
        if [libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&u16::from_ne_bytes([e, f]).into()) {
            return Some(body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)));
        }
        reply(*body.first()?, Attributes(body.get(NETFILTER_HEADER..)?));
        datagram = datagram.get(length.next_multiple_of(4)..)?;
    }
    None
}

/// Converts a `NotFound` error into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_read_as_they_were_written_and_a_cut_message_ends_early() {
        let mut messages = Messages::one(0x0a00, 0, Family::V4);
        messages.text(1, "table").nest(2, |inner| inner.bytes(1, &[7]).number(2, 9)).number(3, 5);
        let read = |bytes: &[u8]| {
            let mut found = None;
            read_replies(bytes, &mut |_, reply| {
                found =
                    Some((reply.text(1).map(str::to_owned), reply.get(2).and_then(|n| n.number(2)), reply.number(3)));
            });
            found
        };
        assert_eq!(read(&messages.bytes), Some((Some("table".to_owned()), Some(9), Some(5))));
        for length in 0..messages.bytes.len() {
            assert_eq!(read(&messages.bytes[..length]).and_then(|found| found.2), None);
        }
    }
}
