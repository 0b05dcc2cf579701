//! What a packet thread waits for besides its device: datagrams, and signals from other threads.
//!
//! The portable implementation is here. It reads one socket through tokio, with no offloads, and works on any system.

use std::{
    io,
    net::UdpSocket,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use futures::task::AtomicWaker;
use tokio::io::Interest;

use super::udp::{ReadStatistics, ReceiveBatch, Socket, Statistics};

pub trait Inputs: Send {
    /// Returns the socket that this thread sends from.
    fn socket(&self) -> Arc<Socket>;

    fn waker(&self) -> Waker;

    /// Returns a function that reads the figures of the whole port.
    fn statistics(&self) -> ReadStatistics;

    /// Returns which inputs are ready, or is pending while none is. Every call must be made in the same runtime.
    fn poll_ready(&mut self, context: &mut Context) -> Poll<io::Result<Ready>>;

    /// Fills `batch` without blocking.
    fn receive(&mut self, batch: &mut ReceiveBatch) -> io::Result<()>;
}

/// Lets other threads end a packet thread's wait. It stays set until that thread clears it.
pub trait Wake: Send + Sync {
    fn wake(&self);

    fn clear(&self);
}

pub type Waker = Arc<dyn Wake>;

/// The sources that a packet thread should read now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ready {
    pub waker: bool,
    pub socket: bool,
    pub device: bool,
    /// This is the device's queue for bulk flows, if it has one.
    pub bulk_device: bool,
}

/// Returns the fastest implementation that this system has, for each thread. Only Linux serves more than one.
pub fn fastest(socket: UdpSocket, threads: usize, offload: bool) -> io::Result<Vec<Box<dyn Inputs>>> {
    crate::system::fastest_inputs(socket, threads, offload)
}

/// Returns the portable implementation. `socket` must be non-blocking.
pub fn portable(socket: UdpSocket) -> io::Result<Box<dyn Inputs>> {
    Ok(Box::new(Portable { socket: Socket::new(socket, false)?, reader: None, flag: Arc::default() }))
}

struct Portable {
    socket: Arc<Socket>,
    /// A second handle to the socket. It is made at the first poll, since it belongs to the packet thread's runtime.
    reader: Option<tokio::net::UdpSocket>,
    flag: Arc<Flag>,
}

#[derive(Default)]
struct Flag {
    is_set: AtomicBool,
    waiter: AtomicWaker,
}

impl Inputs for Portable {
    fn socket(&self) -> Arc<Socket> {
        self.socket.clone()
    }

    fn waker(&self) -> Waker {
        self.flag.clone()
    }

    fn statistics(&self) -> ReadStatistics {
        let receive_buffer_bytes = self.socket.receive_buffer_bytes();
        let gso_segments = self.socket.gso_segments();
        Box::new(move || Statistics { threads: 1, gso_segments, receive_buffer_bytes, ..Statistics::default() })
    }

    fn poll_ready(&mut self, context: &mut Context) -> Poll<io::Result<Ready>> {
        let reader = match &self.reader {
            Some(reader) => reader,
            None => {
                let handle = self.socket.socket.try_clone()?;
                handle.set_nonblocking(true)?;
                self.reader.insert(tokio::net::UdpSocket::from_std(handle)?)
            }
        };
        self.flag.waiter.register(context.waker());
        let (waker, socket) = (self.flag.is_set.load(SeqCst), reader.poll_recv_ready(context)?.is_ready());
        if waker || socket { Poll::Ready(Ok(Ready { waker, socket, ..Ready::default() })) } else { Poll::Pending }
    }

    fn receive(&mut self, batch: &mut ReceiveBatch) -> io::Result<()> {
        batch.filled = 0;
        let Some(reader) = &self.reader else { return Ok(()) };
        match reader.try_io(Interest::READABLE, || self.socket.receive(reader.into(), batch)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            outcome => outcome,
        }
    }
}

impl Wake for Flag {
    fn wake(&self) {
        self.is_set.store(true, SeqCst);
        self.waiter.wake();
    }

    fn clear(&self) {
        self.is_set.store(false, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures::FutureExt;

    use super::*;
    use crate::packets::udp::Path;

    #[tokio::test]
    async fn each_implementation_is_ready_for_just_as_long_as_something_waits() {
        for open in [portable, |socket| fastest(socket, 1, true).map(|mut all| all.remove(0))] {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            let (remote, mut inputs) = (socket.local_addr().unwrap(), open(socket).unwrap());
            assert!(poll_fn(|context| inputs.poll_ready(context)).now_or_never().is_none());

            let waker = inputs.waker();
            std::thread::spawn(move || waker.wake());
            let ready = poll_fn(|context| inputs.poll_ready(context)).await.unwrap();
            assert_eq!(ready, Ready { waker: true, ..Ready::default() });
            inputs.waker().clear();

            // This is more than one batch holds, so the socket must stay ready with no further arrival.
            assert_eq!(inputs.socket().send(Path { remote, local: None }, &[7; 2000], 100), 0);
            let (mut batch, mut bytes) = (ReceiveBatch::default(), 0);
            while bytes < 2000 {
                assert!(poll_fn(|context| inputs.poll_ready(context)).await.unwrap().socket);
                inputs.receive(&mut batch).unwrap();
                bytes += batch.runs().map(|(_, run, _)| run.len()).sum::<usize>();
            }
            inputs.receive(&mut batch).unwrap();
            assert!(batch.runs().next().is_none());
            assert!(poll_fn(|context| inputs.poll_ready(context)).now_or_never().is_none());
        }
    }
}
