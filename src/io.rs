//! Packet I/O and the host's network settings. All that is specific to Linux is here.

pub mod coalesce;
pub mod netlink;
pub mod poll;
pub mod resolv_conf;
pub mod resolver;
pub mod tun;
pub mod udp;
