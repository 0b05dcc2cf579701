//! Reads one thread's share of the datagrams that arrive at a UDP port. Each thread has several sockets, called lanes.

#[cfg(test)]
mod tests;

use std::{
    fs, io,
    net::UdpSocket,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use nix::{
    errno::Errno,
    libc::sock_fprog,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        socket::{setsockopt, sockopt},
    },
};
use parking_lot::Mutex;
use socket2::{Domain, SockRef, Type};

use super::{
    lanes::{COMMON, LANES, Lanes, Sender},
    steering::Reader,
};
use crate::packets::udp::{ReadStatistics, ReceiveBatch, Socket, Statistics};

pub struct PortReader {
    port: Arc<Port>,
    thread: usize,
    lanes: Lanes,
    /// The epoll instance, which reports the readable lanes in round-robin order.
    ready: Epoll,
}

struct Port {
    /// The sockets in the order in which they were bound, which is how the kernel numbers them.
    sockets: Vec<Arc<Socket>>,
    reader: Reader,
    /// Each thread's moved senders, with their socket numbers. The lock is taken only when a sender is moved.
    moved: Mutex<Vec<Vec<(Sender, usize)>>>,
    moves: AtomicU64,
}

impl PortReader {
    /// Creates one reader for each thread, all on the port of `first`.
    pub fn group(first: UdpSocket, reader: Reader, threads: usize, offload: bool) -> io::Result<Vec<Self>> {
        let sockets = with_siblings(first, threads * LANES)?.into_iter().map(|socket| Socket::new(socket, offload));
        let port = Arc::new(Port {
            sockets: sockets.collect::<io::Result<_>>()?,
            reader,
            moved: Mutex::new(vec![Vec::new(); threads]),
            moves: AtomicU64::new(0),
        });
        port.steer(0, Vec::new());
        let port_reader = |thread| {
            let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for lane in 0..LANES {
                ready.add(&port.socket(thread, lane).socket, EpollEvent::new(EpollFlags::EPOLLIN, lane as u64))?;
            }
            Ok(Self { port: port.clone(), thread, lanes: Lanes::default(), ready })
        };
        (0..threads).map(port_reader).collect()
    }

    /// Returns the socket that this thread sends from.
    pub fn socket(&self) -> Arc<Socket> {
        self.port.socket(self.thread, COMMON).clone()
    }

    /// Returns a function that reads the figures of the whole port.
    pub fn statistics(&self) -> ReadStatistics {
        let port = self.port.clone();
        Box::new(move || port.statistics())
    }

    /// Fills `batch` from one lane.
    pub fn receive(&mut self, batch: &mut ReceiveBatch, may_block: bool) -> io::Result<()> {
        let lane = self.lanes.first().map_or_else(|| self.next_lane(may_block), Ok)?;
        self.receive_from(lane, batch)
    }

    /// Returns the socket of the common lane, which has the small flows.
    pub fn common(&self) -> BorrowedFd<'_> {
        self.port.socket(self.thread, COMMON).socket.as_fd()
    }

    /// Fills `batch` from the common lane, out of turn.
    pub fn receive_common(&mut self, batch: &mut ReceiveBatch) -> io::Result<()> {
        self.receive_from(COMMON, batch)
    }

    fn receive_from(&mut self, lane: usize, batch: &mut ReceiveBatch) -> io::Result<()> {
        batch.may_be_interrupted = lane != COMMON;
        let socket = self.port.socket(self.thread, lane);
        match socket.receive((&socket.socket).into(), batch) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        // A read out of turn says nothing about the lane that is being drained.
        if self.lanes.first().is_some_and(|draining| draining != lane) {
            return Ok(());
        }
        match batch.when_full(|run| self.port.reader.sender_of(run)) {
            Some(senders) if self.lanes.filled(lane, &senders) => {
                self.port.moves.fetch_add(1, Relaxed);
                self.port.steer(self.thread, self.lanes.moved().collect());
            }
            Some(_) => {}
            None => self.lanes.emptied(lane),
        }
        Ok(())
    }

    fn next_lane(&self, may_block: bool) -> io::Result<usize> {
        let mut event = [EpollEvent::new(EpollFlags::empty(), COMMON as u64)];
        match self.ready.wait(&mut event, if may_block { EpollTimeout::NONE } else { EpollTimeout::ZERO }) {
            Ok(_) | Err(Errno::EINTR) => Ok(event[0].data() as usize),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for PortReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.0.as_fd()
    }
}

impl Port {
    fn socket(&self, thread: usize, lane: usize) -> &Arc<Socket> {
        &self.sockets[thread * LANES + lane]
    }

    fn statistics(&self) -> Statistics {
        let first = &self.sockets[0];
        let table = fs::read_to_string(if first.dual_stack { "/proc/self/net/udp6" } else { "/proc/self/net/udp" });
        let drops = |socket: &Arc<Socket>| {
            let inode = nix::sys::stat::fstat(&socket.socket).ok()?.st_ino;
            drops_in(table.as_ref().ok()?, &inode.to_string())
        };
        Statistics {
            threads: self.sockets.len() / LANES,
            gso_segments: self.sockets.iter().map(|socket| socket.gso_segments()).min().unwrap_or(1),
            receive_buffer_bytes: first.receive_buffer_bytes(),
            receive_drops: self.sockets.iter().filter_map(drops).sum(),
            heavy_senders: self.moves.load(Relaxed),
        }
    }

    fn steer(&self, thread: usize, lanes: Vec<(Sender, usize)>) {
        let mut moved = self.moved.lock();
        moved[thread] = lanes.into_iter().map(|(sender, lane)| (sender, thread * LANES + lane)).collect();
        let mut steps = self.reader.program(moved.len(), moved.iter().flatten().copied());
        let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // If the kernel refuses the program, it spreads senders by address, which works because every socket is read.
        setsockopt(&self.sockets[0].socket, sockopt::AttachReusePortCbpf, &program).ok();
    }
}

fn with_siblings(first: UdpSocket, count: usize) -> io::Result<Vec<UdpSocket>> {
    let (address, mark) = (first.local_addr()?, SockRef::from(&first).mark()?);
    // SO_REUSEPORT is set only after binding, because otherwise the socket might share another program's port.
    SockRef::from(&first).set_reuse_port(true)?;
    let sibling = |_| {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        address.is_ipv6().then(|| socket.set_only_v6(SockRef::from(&first).only_v6()?)).transpose()?;
        (mark != 0).then(|| socket.set_mark(mark)).transpose()?;
        socket.set_reuse_port(true)?;
        socket.bind(&address.into()).map(|()| UdpSocket::from(socket))
    };
    let siblings = (1..count).map(sibling).collect::<io::Result<Vec<_>>>()?;
    Ok([first].into_iter().chain(siblings).collect())
}

pub(crate) fn drops_in(socket_table: &str, inode: &str) -> Option<u64> {
    let row = socket_table.lines().find(|row| row.split_whitespace().nth(9) == Some(inode))?;
    row.split_whitespace().last()?.parse().ok()
}
