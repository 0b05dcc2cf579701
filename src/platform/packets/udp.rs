//! Receives UDP datagrams in batches with GRO and recvmmsg, and sends them with GSO.

mod single;

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use quinn_udp::is_msg_size_err as is_too_large;
use quinn_udp::{RecvMeta, Transmit, UdpSockRef, UdpSocketState};

pub use self::single::{receive_from, receive_from_client};
use crate::socket_options;

/// GRO can deliver this many bytes at once.
const RECEIVE_BYTES: usize = 1 << 16;
/// The number of slots is small so that a full batch stays in the CPU cache.
const RECEIVE_SLOTS: usize = 8;
/// One GSO send must stay under 64 KiB with its headers.
const MAX_SEND_BYTES: usize = 65_000;
/// This holds about 8 ms at 4 Gbit/s. Without NET_ADMIN the kernel caps the size, and the smaller buffer still works.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// When the send buffer is full, the sender waits this long before it drops a batch.
const SEND_TIMEOUT: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub remote: SocketAddr,
    /// The local address to send from. A host with several addresses must reply from the one that was contacted.
    pub local: Option<IpAddr>,
}

pub struct Socket {
    pub(crate) socket: UdpSocket,
    state: UdpSocketState,
    pub(crate) dual_stack: bool,
    /// The most datagrams in one send. It is kept here because `state` lowers its count permanently after an error.
    segments: usize,
    /// Whether the kernel refused GSO for the latest batch.
    is_gso_refused: AtomicBool,
}

impl Socket {
    pub(crate) fn new(socket: UdpSocket, offload: bool) -> io::Result<Arc<Self>> {
        let state = UdpSocketState::new((&socket).into())?;
        if !offload {
            socket_options::turn_off_gro(&socket);
        }
        if socket_options::force_buffer_sizes(&socket, SOCKET_BUFFER_BYTES).is_err() {
            state.set_recv_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES).ok();
            state.set_send_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES).ok();
        }
        let (dual_stack, segments) =
            (socket.local_addr()?.is_ipv6(), if offload { state.max_gso_segments() } else { 1 });
        Ok(Arc::new(Self { socket, state, dual_stack, segments, is_gso_refused: AtomicBool::new(false) }))
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    /// Fills `batch` without blocking, through any handle to this socket. Fails with `WouldBlock` if nothing waits.
    pub(crate) fn receive(&self, handle: UdpSockRef, batch: &mut ReceiveBatch) -> io::Result<()> {
        let mut slots = batch.slots.each_mut().map(|slot| IoSliceMut::new(slot));
        let received = self.state.recv(handle, &mut slots, &mut batch.meta);
        batch.filled = *received.as_ref().unwrap_or(&0);
        // An ICMP error for an earlier send can surface here. It does not mean that the socket is broken.
        received.map(drop).or_else(|error| if is_about_a_path(&error) { Ok(()) } else { Err(error) })
    }

    /// Sends consecutive datagrams, each of `size` bytes except perhaps the last. Returns how many were lost.
    pub fn send(&self, path: Path, run: &[u8], size: usize) -> usize {
        let segments = self.segments.min(MAX_SEND_BYTES / size.max(1)).max(1);
        run.chunks(segments * size.max(1)).map(|batch| self.send_batch(path, batch, size)).sum()
    }

    /// Sends one batch and returns how many datagrams were lost. GSO is tried even after an earlier refusal, because
    /// each batch may take a different route.
    fn send_batch(&self, path: Path, batch: &[u8], size: usize) -> usize {
        let (count, outcome) = (batch.len().div_ceil(size), self.send_once(path, batch, size));
        match outcome {
            Ok(()) if count > 1 && self.is_gso_refused.load(Relaxed) => self.is_gso_refused.store(false, Relaxed),
            Ok(()) => {}
            // The route may not support GSO, or only the last, shorter datagram may fit its MTU.
            Err(error) if count > 1 && socket_options::is_refusal_of_gso(&error) => {
                let lost = batch.chunks(size).filter(|datagram| self.send_once(path, datagram, size).is_err()).count();
                self.is_gso_refused.fetch_or(lost == 0, Relaxed);
                return lost;
            }
            Err(_) => return count,
        }
        0
    }

    fn send_once(&self, path: Path, contents: &[u8], size: usize) -> io::Result<()> {
        let destination = match path.remote {
            SocketAddr::V4(remote) if self.dual_stack => (remote.ip().to_ipv6_mapped(), remote.port()).into(),
            remote => remote,
        };
        let segment_size = (contents.len() > size).then_some(size);
        let transmit = Transmit { destination, ecn: None, contents, segment_size, src_ip: path.local };
        let send = || self.state.try_send((&self.socket).into(), &transmit);
        match send() {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock
                    && socket_options::wait_for_room(&self.socket, SEND_TIMEOUT)? =>
            {
                send()
            }
            result => result,
        }
    }

    pub(crate) fn receive_buffer_bytes(&self) -> usize {
        self.state.recv_buffer_size((&self.socket).into()).unwrap_or(0)
    }

    pub(crate) fn gso_segments(&self) -> usize {
        if self.is_gso_refused.load(Relaxed) { 1 } else { self.segments }
    }
}

fn is_about_a_path(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, HostUnreachable, NetworkUnreachable};
    // Windows reports an expired hop limit with this code.
    const WSAENETRESET: i32 = 10052;
    matches!(error.kind(), ConnectionRefused | ConnectionReset | HostUnreachable | NetworkUnreachable)
        || is_too_large(error)
        || error.raw_os_error() == Some(WSAENETRESET)
}

/// A port's figures for its metrics.
#[derive(Default)]
pub struct Statistics {
    pub threads: usize,
    /// The most datagrams that one send can carry now.
    pub gso_segments: usize,
    pub receive_buffer_bytes: usize,
    /// The datagrams that the kernel has dropped for a full buffer.
    pub receive_drops: u64,
    /// The times that a sender was moved out of a full socket.
    pub heavy_senders: u64,
}

pub type ReadStatistics = Box<dyn Fn() -> Statistics + Send>;

pub struct ReceiveBatch {
    slots: [Box<[u8]>; RECEIVE_SLOTS],
    meta: [RecvMeta; RECEIVE_SLOTS],
    pub(crate) filled: usize,
    /// Whether the datagrams are from bulk flows or heavy senders, so that others may be handled in between.
    pub may_be_interrupted: bool,
}

impl Default for ReceiveBatch {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| vec![0; RECEIVE_BYTES].into()),
            meta: Default::default(),
            filled: 0,
            may_be_interrupted: false,
        }
    }
}

impl ReceiveBatch {
    /// If the batch is full, so that more may be waiting, returns the result of `describe` for each slot.
    #[cfg(target_os = "linux")]
    pub(crate) fn when_full<T>(&self, describe: impl Fn(&[u8]) -> T) -> Option<[T; RECEIVE_SLOTS]> {
        (self.filled == RECEIVE_SLOTS).then(|| std::array::from_fn(|n| describe(&self.slots[n][..self.meta[n].len])))
    }

    /// Yields each run of datagrams with its path and its datagram size. A run's last datagram may be shorter.
    pub fn runs(&mut self) -> impl Iterator<Item = (Path, &mut [u8], usize)> {
        let runs = self.slots.iter_mut().zip(&self.meta).take(self.filled);
        // Datagrams from port 0 are dropped, because they cannot be answered.
        runs.filter(|(_, meta)| meta.len > 0 && meta.addr.port() != 0).map(|(slot, meta)| {
            let mut remote = meta.addr;
            remote.set_ip(remote.ip().to_canonical());
            (Path { remote, local: meta.dst_ip }, &mut slot[..meta.len], meta.stride.max(1))
        })
    }
}

/// A buffer of consecutive datagrams, so that GSO can send those for one destination `T` without copying them.
pub struct SendBatch<T> {
    /// The buffer never shrinks, so it is not allocated or zeroed again.
    bytes: Vec<u8>,
    used: usize,
    runs: Vec<Run<T>>,
}

struct Run<T> {
    to: T,
    bytes: usize,
    size: usize,
}

impl<T> Default for SendBatch<T> {
    fn default() -> Self {
        Self { bytes: Vec::new(), used: 0, runs: Vec::new() }
    }
}

impl<T: PartialEq> SendBatch<T> {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), ..Self::default() }
    }

    /// Returns a buffer for the next datagram. `commit` adds the datagram to the batch.
    pub fn reserve(&mut self, size: usize) -> &mut [u8] {
        if self.bytes.len() < self.used + size {
            self.bytes.resize(self.used + size, 0);
        }
        &mut self.bytes[self.used..][..size]
    }

    pub fn commit(&mut self, size: usize, to: T) {
        self.used += size;
        match self.runs.last_mut() {
            // GSO allows only the last datagram of a run to be shorter, so such a datagram ends the run.
            Some(run) if run.to == to && size <= run.size && run.bytes.is_multiple_of(run.size) => run.bytes += size,
            _ => self.runs.push(Run { to, bytes: size, size }),
        }
    }

    pub fn is_worth_sending(&self) -> bool {
        self.used >= MAX_SEND_BYTES / 2
    }

    /// Empties the batch, yielding each run's destination, bytes and datagram size.
    pub fn drain(&mut self) -> impl Iterator<Item = (T, &mut [u8], usize)> {
        let mut rest = &mut self.bytes[..std::mem::take(&mut self.used)];
        self.runs.drain(..).map(move |run| {
            let bytes;
            (bytes, rest) = std::mem::take(&mut rest).split_at_mut(run.bytes);
            (run.to, bytes, run.size)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_send_that_the_kernel_refuses_leaves_gso_on() {
        let socket = Socket::new(UdpSocket::bind("127.0.0.1:0").unwrap(), true).unwrap();
        let to = |port| Path { remote: ([127, 0, 0, 1], port).into(), local: None };
        assert_eq!(socket.send(to(0), &[0; 300], 100), 3, "port 0 is an EINVAL");
        assert_eq!(socket.send(to(socket.port().unwrap()), &[0; 300], 100), 0);
        assert!(socket.gso_segments() > 1);
    }

    #[test]
    fn a_run_is_equal_datagrams_and_at_most_one_shorter() {
        let mut batch = SendBatch::default();
        for size in [10, 10, 4, 4, 4, 10, 12] {
            batch.reserve(100).fill(size as u8);
            batch.commit(size, ());
        }
        let runs: Vec<_> = batch.drain().map(|((), bytes, size)| (bytes.len(), size, bytes[0])).collect();
        assert_eq!(runs, [(24, 10, 10), (8, 4, 4), (10, 10, 10), (12, 12, 12)]);
        assert_eq!(batch.drain().count(), 0);
    }
}
