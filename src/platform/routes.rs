//! Describes the host's routes, and follows their changes.

use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub range: IpNet,
    pub origin: Origin,
    pub interfaces: Vec<u32>,
    pub has_gateway: bool,
    pub metric: u32,
    pub is_in_main_table: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// The route is the prefix of one of the host's own addresses.
    Link,
    /// An administrator, a CNI or a routing daemon added the route.
    Configured,
    /// The route came from DHCP or a router advertisement, so anybody on the LAN could have supplied it.
    Advertised,
}

impl Route {
    /// Returns a route of the main table through one interface. Any but a link's own prefix has a gateway.
    pub fn new(range: IpNet, origin: Origin, interface: u32) -> Self {
        let has_gateway = origin != Origin::Link;
        Self { range, origin, interfaces: vec![interface], has_gateway, metric: 0, is_in_main_table: true }
    }

    /// Returns whether this is a default route, or one of the two /1 routes that another VPN may use instead.
    pub fn is_catch_all(&self) -> bool {
        self.range.prefix_len() <= 1
    }
}

/// Gives `update` the host's routes now, and returns a task that does so after each change.
pub async fn follow<F: Fn(&[Route]) + Send + Sync>(
    update: F,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    super::system::follow_routes(update).await
}
