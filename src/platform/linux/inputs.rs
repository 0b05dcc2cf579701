//! A packet thread's inputs on Linux: its share of the UDP port, and an eventfd.

use std::{
    io,
    net::UdpSocket,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    poll,
    tun::Tun,
    udp::{port_reader::PortReader, steering::Reader},
};
use crate::packets::{
    inputs::{Inputs, Ready, Wake, Waker},
    udp::{ReadStatistics, ReceiveBatch, Socket},
};

pub struct LinuxInputs {
    port_reader: PortReader,
    event: Arc<EventFd>,
    /// These only end a runtime's wait. It is edge-triggered and the loop may leave data unread, so poll(2) decides.
    registered: Vec<AsyncFd<OwnedFd>>,
}

pub fn fastest_inputs(socket: UdpSocket, threads: usize, offload: bool) -> io::Result<Vec<Box<dyn Inputs>>> {
    Ok(LinuxInputs::group(socket, threads, offload)?.into_iter().map(|inputs| inputs as _).collect())
}

impl LinuxInputs {
    /// Creates the inputs of each thread, all on the port of `socket`.
    pub fn group(socket: UdpSocket, threads: usize, offload: bool) -> io::Result<Vec<Box<Self>>> {
        let inputs = |port_reader| {
            let event = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
            Ok(Box::new(Self { port_reader, event, registered: Vec::new() }))
        };
        PortReader::group(socket, Reader::Agent, threads, offload)?.into_iter().map(inputs).collect()
    }

    /// Blocks for at most `limit`, until these inputs or the device's queues are ready.
    pub fn wait(&self, queues: Option<&[Tun; 2]>, limit: Duration) -> io::Result<Ready> {
        let [event, port] = self.descriptors();
        let [waker, socket, device, bulk_device] = match queues {
            Some([small, bulk]) => poll::readable([event, port, small.as_fd(), bulk.as_fd()], limit)?,
            None => poll::readable([event, port], limit).map(|[waker, socket]| [waker, socket, false, false])?,
        };
        Ok(Ready { waker, socket, device, bulk_device })
    }

    /// Returns at once whether small flows wait in the socket's common lane, or in this queue of the device.
    pub fn small_flows(&self, queue: &Tun) -> io::Result<Ready> {
        let [socket, device] = poll::readable([self.port_reader.common(), queue.as_fd()], Duration::ZERO)?;
        Ok(Ready { socket, device, ..Ready::default() })
    }

    pub fn receive_common(&mut self, batch: &mut ReceiveBatch) -> io::Result<()> {
        self.port_reader.receive_common(batch)
    }

    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.event.as_fd(), self.port_reader.as_fd()]
    }
}

impl Inputs for LinuxInputs {
    fn socket(&self) -> Arc<Socket> {
        self.port_reader.socket()
    }

    fn waker(&self) -> Waker {
        self.event.clone()
    }

    fn statistics(&self) -> ReadStatistics {
        self.port_reader.statistics()
    }

    fn poll_ready(&mut self, context: &mut Context) -> Poll<io::Result<Ready>> {
        if self.registered.is_empty() {
            #[allow(deprecated, reason = "it is unsound only if the descriptor closes, and this one is owned")]
            let register =
                |source: BorrowedFd| AsyncFd::with_interest(source.try_clone_to_owned()?, Interest::READABLE);
            self.registered = self.descriptors().into_iter().map(register).collect::<io::Result<_>>()?;
        }
        // Past events are cleared before the check, so that any later one wakes the task.
        for source in &self.registered {
            while let Poll::Ready(mut event) = source.poll_read_ready(context)? {
                event.clear_ready();
            }
        }
        let ready = self.wait(None, Duration::ZERO)?;
        if ready == Ready::default() { Poll::Pending } else { Poll::Ready(Ok(ready)) }
    }

    fn receive(&mut self, batch: &mut ReceiveBatch) -> io::Result<()> {
        self.port_reader.receive(batch, false)
    }
}

impl Wake for EventFd {
    fn wake(&self) {
        self.write(1).ok();
    }

    fn clear(&self) {
        self.read().ok();
    }
}
