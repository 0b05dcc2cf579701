//! Asks the kernel which user owns a socket of this host (sock_diag). It needs no privilege.

use std::{
    fmt, fs, io,
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
    sync::LazyLock,
};

use nix::{
    libc,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType},
};
use vpc_types::transport::{Protocol, octets};

/// Whether `SocketOwners::user_of` takes so long that it must not run on a packet thread for each connection.
pub const IS_OWNER_LOOKUP_SLOW: bool = false;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NETLINK_HEADER: usize = 16;
/// The size of `struct inet_diag_req_v2`.
const REQUEST_BYTES: usize = 56;
/// The size of `struct inet_diag_msg`.
const REPLY_BYTES: usize = 72;
/// A client is in ESTABLISHED, FIN_WAIT1 or FIN_WAIT2 until its server closes the connection.
const CLIENT_STATES: [u8; 3] = [1, 4, 5];
/// This timer marks the time-wait entry of a closed connection, which always reports user 0.
const TIME_WAIT_TIMER: u8 = 3;

/// Kernels before 6.18 report user 0 for every socket that its program has closed.
static ORPHANS_KEEP_THEIR_USER: LazyLock<bool> = LazyLock::new(|| {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(6), Some(18))
});

pub struct SocketOwners(OwnedFd);

#[derive(Clone, Debug, PartialEq)]
pub struct User(u32);

impl User {
    pub fn is_root(&self) -> bool {
        self.0 == 0
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "user {}", self.0)
    }
}

impl SocketOwners {
    pub fn open() -> io::Result<Self> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag);
        Ok(Self(socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?))
    }

    /// Returns the user that this process runs as.
    pub fn own_user(&self) -> User {
        User(nix::unistd::geteuid().as_raw())
    }

    /// Returns the user whose socket at `client` talks to `server`, or `None` if the kernel no longer knows.
    pub fn user_of(&mut self, protocol: Protocol, client: SocketAddr, server: SocketAddr) -> io::Result<Option<User>> {
        socket::send(self.0.as_raw_fd(), &request(protocol, client, server), MsgFlags::empty())?;
        // The kernel has queued its single reply by the time `send` returns.
        let mut reply = [0; 512];
        let length = socket::recv(self.0.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
        Ok(user_in(&reply[..length], protocol, *ORPHANS_KEEP_THEIR_USER).map(User))
    }
}

fn request(protocol: Protocol, client: SocketAddr, server: SocketAddr) -> Vec<u8> {
    // TCP's lookup takes the socket's own address first, and UDP's takes it last.
    let ends = if protocol == Protocol::Tcp { [client, server] } else { [server, client] };
    let family = if client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut bytes = Vec::with_capacity(NETLINK_HEADER + REQUEST_BYTES);
    bytes.extend(((NETLINK_HEADER + REQUEST_BYTES) as u32).to_ne_bytes());
    bytes.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    bytes.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    bytes.extend([0; 8]);
    bytes.extend([family as u8, protocol as u8, 0, 0]);
    let (all_states, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    bytes.extend(all_states);
    bytes.extend(ends.iter().flat_map(|end| end.port().to_be_bytes()));
    bytes.extend(ends.iter().flat_map(|end| octets(end.ip()).into_iter().chain([0; 12]).take(16)));
    bytes.extend(any_interface);
    bytes.extend(no_cookie);
    bytes
}

fn user_in(reply: &[u8], protocol: Protocol, orphans_keep_their_user: bool) -> Option<u32> {
    let (header, body) = reply.split_first_chunk::<NETLINK_HEADER>()?;
    let body = body.first_chunk::<REPLY_BYTES>().filter(|_| header[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes())?;
    let number = |at: usize| body[at..].first_chunk().copied().map(u32::from_ne_bytes);
    let (state, timer, user, inode) = (body[1], body[2], number(64)?, number(68)?);
    // If the connection is gone, the lookup finds any socket that listens on the client's port instead.
    let is_client = protocol != Protocol::Tcp || CLIENT_STATES.contains(&state) && timer != TIME_WAIT_TIMER;
    (is_client && (inode != 0 || user != 0 || orphans_keep_their_user)).then_some(user)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    #[test]
    fn an_open_socket_has_its_user_and_one_that_is_gone_has_none() {
        let (mut owners, own) = (SocketOwners::open().unwrap(), Some(User(nix::unistd::geteuid().as_raw())));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        assert_eq!(owners.user_of(Protocol::Tcp, stream.local_addr().unwrap(), server).unwrap(), own);
        assert_eq!(owners.user_of(Protocol::Tcp, server, server).unwrap(), None, "a listener is no client");

        let socket = UdpSocket::bind("127.83.0.9:0").unwrap();
        let client = socket.local_addr().unwrap();
        assert_eq!(owners.user_of(Protocol::Udp, client, server).unwrap(), own);
        drop(socket);
        assert_eq!(owners.user_of(Protocol::Udp, client, server).unwrap(), None);
    }

    #[test]
    fn a_closed_socket_does_not_pass_for_roots() {
        let read = |state, timer, user: u32, inode: u32, is_new_kernel| {
            let mut reply = [0; NETLINK_HEADER + REPLY_BYTES];
            reply[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
            reply[17..19].copy_from_slice(&[state, timer]);
            reply[80..].copy_from_slice(&[user.to_ne_bytes(), inode.to_ne_bytes()].concat());
            user_in(&reply, Protocol::Tcp, is_new_kernel)
        };
        assert_eq!([read(1, 0, 0, 77, false), read(4, 1, 1000, 0, false)], [Some(0), Some(1000)]);
        assert_eq!([read(4, 1, 0, 0, false), read(4, 1, 0, 0, true)], [None, Some(0)]);
        assert_eq!([read(5, TIME_WAIT_TIMER, 0, 0, true), read(6, TIME_WAIT_TIMER, 0, 0, true)], [None, None]);
    }
}
