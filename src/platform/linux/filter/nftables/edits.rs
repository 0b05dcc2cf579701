//! Listens for notifications of changes to one nftables table, made by any process.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::{
    errno::Errno,
    libc,
    sys::socket::{self, MsgFlags, NetlinkAddr},
};
use vpc_types::transport::Family;

use super::TABLE;
use crate::linux::filter::netfilter::{self, family_number};

pub struct Edits {
    /// This is `None` if subscribing failed, as on a kernel without nftables. No changes are then reported.
    socket: Option<OwnedFd>,
    family: u8,
    table: String,
}

impl Edits {
    pub fn of(family: Family, table: &str) -> Self {
        let group = NetlinkAddr::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1));
        let socket = netfilter::open().ok().filter(|socket| socket::bind(socket.as_raw_fd(), &group).is_ok());
        Self { socket, family: family_number(family), table: table.to_owned() }
    }

    /// Returns whether the table has changed since the last call. Notifications lost to a full buffer do not count,
    /// because otherwise the repairs of two large tables would trigger each other forever.
    pub fn take(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        let (mut buffer, mut is_edited) = ([0; 8192], false);
        loop {
            match socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                Ok(length) => drop(netfilter::read_replies(&buffer[..length], &mut |family, object| {
                    is_edited |= family == self.family && object.text(TABLE) == Some(&self.table);
                })),
                Err(Errno::ENOBUFS | Errno::EINTR) => {}
                Err(_) => return is_edited,
            }
        }
    }
}
