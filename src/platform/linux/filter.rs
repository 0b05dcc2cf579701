//! Programs the kernel's packet filter and its connection tracking table.

pub mod conntrack;
pub mod iptables;
pub mod netfilter;
pub mod nftables;
