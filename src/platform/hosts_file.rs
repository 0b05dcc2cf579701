//! Looks names up in the host's hosts file.

use std::net::IpAddr;

use super::{files, text_file};

pub fn addresses_of(name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(|listed| listed.eq_ignore_ascii_case(name)))
    };
    text_file::read_lossy(&files::hosts_file()).unwrap_or_default().lines().filter_map(address).collect()
}
