//! The source and sink of inner packets: a TUN device or the userspace stack.

use std::{io, time::Duration};

use vpc_platform::packets::{ReadError, coalesce::WriteBatch, inputs::Ready, udp::ReceiveBatch};

/// A device also holds its thread's `Inputs`, because one call must wait for both.
pub trait Device {
    /// Returns whether the device accepts coalesced TCP segments.
    fn has_offload(&self) -> bool;

    /// Waits at most `limit` for the inputs, and with `includes_device` for inner packets too.
    fn wait(&mut self, includes_device: bool, limit: Duration) -> io::Result<Ready>;

    /// Fills `batch` from the UDP socket without blocking.
    fn receive_datagrams(&mut self, batch: &mut ReceiveBatch) -> io::Result<()>;

    /// Returns the next batch of inner packets without blocking.
    fn read(&mut self) -> Result<impl Iterator<Item = &[u8]>, ReadError>;

    /// Writes and empties the batch. Returns how many writes were refused.
    fn write(&mut self, batch: &mut WriteBatch) -> usize;
}
