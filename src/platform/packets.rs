//! Reads and writes packets in batches.

pub mod coalesce;
pub mod inputs;
pub mod udp;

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
