//! The source and sink of inner packets: a TUN device or the userspace stack.

use std::{io, time::Duration};

use vpc_platform::packets::{Class, ReadError, coalesce::WriteBatch, inputs::Ready, udp::ReceiveBatch};

/// A device also holds its thread's `Inputs`, because one call must wait for both.
pub trait Device {
    /// Returns whether the device accepts coalesced TCP segments.
    fn has_offload(&self) -> bool;

    /// Waits at most `limit` for the inputs, and with `includes_device` for inner packets too.
    fn wait(&mut self, includes_device: bool, limit: Duration) -> io::Result<Ready>;

    /// Returns at once whether small flows wait, in the socket or the device.
    fn small_flows(&mut self) -> io::Result<Ready>;

    /// Fills `batch` from the UDP socket without blocking. `only_small` is set only after `small_flows` has found some.
    fn receive_datagrams(&mut self, only_small: bool, batch: &mut ReceiveBatch) -> io::Result<()>;

    /// Passes `each` the next few packets or superpackets from the queue of this class, without blocking.
    fn read(&mut self, class: Class, each: impl FnMut(&mut [u8])) -> Result<(), ReadError>;

    /// Writes and empties the batch. Returns how many writes were refused.
    fn write(&mut self, batch: &mut WriteBatch) -> usize;
}
