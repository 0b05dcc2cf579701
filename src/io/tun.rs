//! The TUN device. With offloads, one read or write carries up to 64 KiB of a flow.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use anyhow::anyhow;
use nix::errno::Errno;
use tun_rs::{DeviceBuilder, ExpandBuffer, GROTable, SyncDevice, VIRTIO_NET_HDR_LEN};

const LARGEST_PACKET: usize = 65_535;
/// Enough to split the largest packet at the smallest usual MSS, 536.
const READ_SLOTS: usize = 128;
const READ_SLOT_BYTES: usize = 2048;
const WRITE_SLOTS: usize = 64;
/// tun-rs coalesces only into spare capacity. Pages that are never touched cost nothing.
const WRITE_SLOT_BYTES: usize = LARGEST_PACKET + 1 + 2 * VIRTIO_NET_HDR_LEN;

/// Closing it, however the process ends, removes the device with its addresses, routes and resolver settings.
pub struct Tun {
    device: SyncDevice,
    pub link: Link,
}

#[derive(Clone)]
pub struct Link {
    pub name: String,
    pub index: u32,
}

impl Tun {
    pub fn open(mtu: usize, offload: bool) -> anyhow::Result<Self> {
        let open = |offload| {
            let device = DeviceBuilder::new().name("vpc%d").mtu(mtu as u16).offload(offload).build_sync()?;
            device.set_nonblocking(true)?;
            io::Result::Ok(Self { link: Link { name: device.name()?, index: device.if_index()? }, device })
        };
        open(offload).or_else(|error| if offload { open(false) } else { Err(error) }).map_err(|error| explain(&error))
    }

    pub fn has_offload(&self) -> bool {
        self.device.tcp_gso()
    }

    /// One read, cut into packets. Never blocks.
    pub fn read<'a>(&self, batch: &'a mut ReadBatch) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>, ReadError> {
        match self.device.recv_multiple(&mut batch.whole, &mut batch.slots, &mut batch.sizes, 0) {
            Ok(count) => Ok(batch.slots.iter().zip(batch.sizes).take(count).map(|(slot, size)| &slot[..size])),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Err(ReadError::Empty)
            }
            Err(error) if matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EBADFD | Errno::EFAULT)) => {
                Err(ReadError::Gone)
            }
            Err(_) => Err(ReadError::BadPacket),
        }
    }

    /// Empties the batch, joining consecutive segments of a flow into one write.
    pub fn write(&self, batch: &mut WriteBatch) -> io::Result<()> {
        let filled = std::mem::take(&mut batch.filled);
        self.device.send_multiple(&mut batch.flows, &mut batch.slots[..filled], VIRTIO_NET_HDR_LEN).map(drop)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

pub enum ReadError {
    Empty,
    BadPacket,
    Gone,
}

fn explain(error: &io::Error) -> anyhow::Error {
    const NODE: &str = "/dev/net/tun";
    let node = std::fs::OpenOptions::new().read(true).write(true).open(NODE);
    match (error.kind(), node) {
        _ if !Path::new(NODE).exists() => {
            anyhow!("{NODE} does not exist: run `modprobe tun`, or pass the device into the container")
        }
        (_, Err(error)) => anyhow!(
            "cannot open {NODE} ({error}): run as root with NET_ADMIN, or give this user or container the device"
        ),
        (io::ErrorKind::PermissionDenied, _) => {
            anyhow!("creating a TUN device needs the NET_ADMIN capability: run as root, or grant NET_ADMIN")
        }
        _ => anyhow!("cannot create a TUN device: {error}"),
    }
}

pub struct ReadBatch {
    whole: Vec<u8>,
    slots: Vec<Vec<u8>>,
    sizes: [usize; READ_SLOTS],
}

impl Default for ReadBatch {
    fn default() -> Self {
        let slots = vec![vec![0; READ_SLOT_BYTES]; READ_SLOTS];
        Self { whole: vec![0; VIRTIO_NET_HDR_LEN + LARGEST_PACKET], slots, sizes: [0; READ_SLOTS] }
    }
}

pub struct WriteBatch {
    slots: Vec<Slot>,
    filled: usize,
    flows: GROTable,
}

impl Default for WriteBatch {
    fn default() -> Self {
        let slots = (0..WRITE_SLOTS).map(|_| Slot { bytes: vec![0; WRITE_SLOT_BYTES].into(), len: 0 }).collect();
        Self { slots, filled: 0, flows: GROTable::default() }
    }
}

impl WriteBatch {
    /// Room for the next packet, as large as any datagram. The batch must not be full.
    pub fn reserve(&mut self) -> &mut [u8] {
        &mut self.slots[self.filled].bytes[VIRTIO_NET_HDR_LEN..]
    }

    pub fn commit(&mut self, size: usize) {
        self.slots[self.filled].len = VIRTIO_NET_HDR_LEN + size;
        self.filled += 1;
    }

    pub fn is_full(&self) -> bool {
        self.filled == WRITE_SLOTS
    }

    #[cfg(test)]
    pub fn drain(&mut self) -> impl Iterator<Item = &[u8]> {
        self.slots[..std::mem::take(&mut self.filled)].iter().map(|slot| &slot.as_ref()[VIRTIO_NET_HDR_LEN..])
    }
}

/// Unlike a `Vec`, it can be written before its length is known without being zeroed first.
struct Slot {
    bytes: Box<[u8]>,
    len: usize,
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl ExpandBuffer for Slot {
    fn buf_capacity(&self) -> usize {
        self.bytes.len()
    }

    fn buf_resize(&mut self, len: usize, value: u8) {
        self.bytes[self.len.min(len)..len].fill(value);
        self.len = len;
    }

    fn buf_extend_from_slice(&mut self, more: &[u8]) {
        self.bytes[self.len..][..more.len()].copy_from_slice(more);
        self.len += more.len();
    }
}
