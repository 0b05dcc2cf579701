//! The datagrams that wait for a flow's task.

use std::{
    collections::VecDeque,
    io::{self, Read},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_BYTES: usize = 128 * 1024;

#[derive(Default)]
pub struct Inbox {
    queue: Mutex<Queue>,
    changed: Notify,
}

#[derive(Default)]
struct Queue {
    /// Each datagram follows its length, so that none needs an allocation of its own.
    bytes: VecDeque<u8>,
    is_closed: bool,
}

impl Inbox {
    /// Whether there was room.
    pub fn push(&self, payload: &[u8]) -> bool {
        let bytes = &mut self.queue.lock().bytes;
        let length = u16::try_from(payload.len()).ok().filter(|_| bytes.len() + 2 + payload.len() <= MAX_BYTES);
        let Some(length) = length else { return false };
        bytes.extend(length.to_ne_bytes());
        bytes.extend(payload);
        self.changed.notify_one();
        true
    }

    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// Cuts a datagram that is larger than `buffer`, as a socket does.
    pub async fn pop(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(length) = self.try_pop(buffer)? {
                return Ok(length);
            }
            self.changed.notified().await;
        }
    }

    fn try_pop(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let Queue { bytes, is_closed } = &mut *self.queue.lock();
        let mut length = [0; 2];
        if bytes.read_exact(&mut length).is_err() {
            return if *is_closed { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(None) };
        }
        let length = usize::from(u16::from_ne_bytes(length));
        let kept = length.min(buffer.len());
        bytes.read_exact(&mut buffer[..kept])?;
        bytes.drain(..length - kept);
        Ok(Some(kept))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_boundaries_and_is_bounded() {
        let (inbox, mut buffer) = (Inbox::default(), [0; 4]);
        assert!([&b""[..], b"too long", b"ok"].iter().all(|payload| inbox.push(payload)));
        assert_eq!([(); 4].map(|()| inbox.try_pop(&mut buffer).unwrap()), [Some(0), Some(4), Some(2), None]);
        assert_eq!(&buffer[..2], b"ok");
        assert_eq!((0..1000).filter(|_| inbox.push(&[0; 1022])).count(), 128);
    }
}
