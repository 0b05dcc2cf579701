//! The firewall marks on the agent's own sockets. Only TUN mode sets them.

/// The mark on the agent's own sockets, whose packets bypass the table. No common CNI or VPN uses these bits.
pub const BYPASS_MARK: u32 = 0x76;
/// The mark on the agent's DNS queries into the tunnel. It keeps them from being redirected to the agent.
pub const QUERY_MARK: u32 = 0x77;
/// The mark on queries that an agent forwards to an outside server. It keeps them from being intercepted again.
pub const PASSED_ON_MARK: u32 = 0x78;
