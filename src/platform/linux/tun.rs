//! Opens, reads and writes the TUN device. With offloads, one read or write carries up to 64 KiB of a flow.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use anyhow::anyhow;
use nix::{
    errno::Errno,
    sys::stat::{Mode, SFlag, makedev, mknod},
};
use tun_rs::{DeviceBuilder, SyncDevice, VIRTIO_NET_HDR_LEN, VirtioNetHdr};
use vpc_protocol::access::{TCP, UDP};

use crate::packets::{
    ReadError,
    coalesce::WriteBatch,
    superpacket::{self, Layout},
};

const NODE: &str = "/dev/net/tun";
const LARGEST_PACKET: usize = 65_535;
/// These are values of `struct virtio_net_hdr`.
const NEEDS_CHECKSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_UDP: u8 = 5;

/// An open TUN device. Unless it is persistent, the kernel removes it with its addresses, routes and resolver settings
/// when it is closed, however the process ends.
pub struct Tun {
    device: SyncDevice,
    pub link: TunInterface,
}

#[derive(Clone)]
pub struct TunInterface {
    pub name: String,
    pub index: u32,
}

/// Returns whether `name` is the name of an agent's device, which starts with `vpc` and a digit.
pub fn is_device_name(name: &str) -> bool {
    name.strip_prefix("vpc").is_some_and(|number| number.starts_with(|first: char| first.is_ascii_digit()))
}

/// Returns packet filter patterns that match the same names as `is_device_name`.
pub fn device_patterns() -> impl Iterator<Item = String> {
    (0..10).map(|digit| format!("vpc{digit}*"))
}

impl Tun {
    /// Opens a device. If `name` is given, the device is persistent and may already exist.
    pub fn open(name: Option<&str>, mtu: usize, offload: bool) -> anyhow::Result<Self> {
        // Containers start without the device node. If creating it fails, the open below reports the problem.
        if !Path::new(NODE).exists() && std::fs::create_dir_all("/dev/net").is_ok() {
            mknod(NODE, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(10, 200)).ok();
        }
        let open = |offload| {
            let device = DeviceBuilder::new()
                .name(name.unwrap_or("vpc%d"))
                .mtu(mtu as u16)
                .offload(offload)
                .multi_queue(true)
                .build_sync()?;
            name.map(|_| device.persist()).transpose()?;
            device.set_nonblocking(true)?;
            io::Result::Ok(Self { link: TunInterface { name: device.name()?, index: device.if_index()? }, device })
        };
        open(offload).or_else(|error| if offload { open(false) } else { Err(error) }).map_err(|error| explain(&error))
    }

    /// Opens another queue of the same device. The kernel delivers a flow to the queue that last wrote to that flow.
    pub fn another_queue(&self) -> io::Result<Self> {
        let device = self.device.try_clone()?;
        device.set_nonblocking(true)?;
        Ok(Self { device, link: self.link.clone() })
    }

    pub fn has_offload(&self) -> bool {
        self.device.tcp_gso()
    }

    /// Reads once without blocking, and passes `each` a packet, a superpacket, or the packets of a UDP batch.
    pub fn read(&self, buffer: &mut ReadBuffer, each: impl FnMut(&mut [u8])) -> Result<(), ReadError> {
        match self.device.recv(&mut buffer.0) {
            Ok(length) if self.has_offload() => unpack(&mut buffer.0[..length], each).ok_or(ReadError::BadPacket),
            Ok(length) => unmarked(&mut buffer.0[..length]).map(each).ok_or(ReadError::BadPacket),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Err(ReadError::Empty)
            }
            Err(error) if matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EBADFD | Errno::EFAULT)) => {
                Err(ReadError::Gone(self.link.name.clone()))
            }
            Err(_) => Err(ReadError::BadPacket),
        }
    }

    /// Empties the batch into the queue of each frame's class, which is thus where the flow's replies come from. Returns
    /// how many writes the kernel refused.
    pub fn write(queues: &[Self; 2], batch: &mut WriteBatch) -> usize {
        let mut refused = 0;
        batch.drain_classes(|frame, class| refused += usize::from(queues[class as usize].device.send(frame).is_err()));
        refused
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

/// Refuses an ordinary packet whose reserved bit would make it pass for a superpacket.
fn unmarked(packet: &mut [u8]) -> Option<&mut [u8]> {
    Layout::of_superpacket(packet).is_none().then_some(packet)
}

/// Does the work that a frame's virtio header asks for, as far as a superpacket cannot put it off.
fn unpack(frame: &mut [u8], mut each: impl FnMut(&mut [u8])) -> Option<()> {
    let (header, packet) = (VirtioNetHdr::decode(frame).ok()?, frame.get_mut(VIRTIO_NET_HDR_LEN..)?);
    let [start, offset, size] = [header.csum_start, header.csum_offset, header.gso_size].map(usize::from);
    if header.gso_type == GSO_NONE {
        if header.flags & NEEDS_CHECKSUM != 0 {
            packet.get(start + offset + 1)?;
            superpacket::finish_checksum(packet, start, offset);
        }
        return unmarked(packet).map(each);
    }
    let layout = Layout::new(packet, if header.gso_type == GSO_UDP { UDP } else { TCP }, start, size)?;
    if layout.mark(packet) {
        each(packet)
    } else {
        layout.segment(packet, each)
    }
    Some(())
}

fn explain(error: &io::Error) -> anyhow::Error {
    let node = std::fs::OpenOptions::new().read(true).write(true).open(NODE);
    match (error.kind(), node) {
        _ if !Path::new(NODE).exists() => {
            anyhow!("{NODE} does not exist: run `modprobe tun`, pass the device into the container, or use --userspace")
        }
        (_, Err(error)) if error.raw_os_error() == Some(Errno::EPERM as i32) => anyhow!(
            "the container runtime denies {NODE}, as runc 1.2.0 to 1.2.3 do: upgrade it, make the container privileged, or use --userspace"
        ),
        (_, Err(error)) => anyhow!(
            "cannot open {NODE} ({error}): run as root with NET_ADMIN, give this user or container the device, or use --userspace"
        ),
        (io::ErrorKind::PermissionDenied, _) => {
            anyhow!(
                "creating a TUN device needs the NET_ADMIN capability: run as root, grant NET_ADMIN, or use --userspace"
            )
        }
        _ => anyhow!("cannot create a TUN device: {error}"),
    }
}

pub struct ReadBuffer(Vec<u8>);

impl Default for ReadBuffer {
    fn default() -> Self {
        Self(vec![0; VIRTIO_NET_HDR_LEN + LARGEST_PACKET])
    }
}
