//! Reads and writes packets in batches.

pub mod coalesce;
pub mod inputs;
pub mod superpacket;
pub mod udp;

/// Bulk flows have queues of their own, so that a small flow never waits behind one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Class {
    #[default]
    Small,
    Bulk,
}

/// The error that ends a packet loop when another program deletes its TUN device.
#[derive(Debug, thiserror::Error)]
#[error("the device {0} was deleted")]
pub struct Deleted(pub String);

/// The reason why a device gave no packets.
pub enum ReadError {
    Empty,
    BadPacket,
    /// The device with this name was deleted.
    Gone(String),
}
