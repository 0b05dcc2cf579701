//! Configures links, addresses and routes over rtnetlink.

use std::{io, net::IpAddr, time::Duration};

use anyhow::{Context, anyhow};
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::{
    AddressMessageBuilder, Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        address::{AddressHeaderFlags, AddressMessage},
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType},
    },
};
use vpc_types::transport::Family;

use super::routing::{LOCAL_TABLE, MAIN_TABLE};
use crate::{linux::tun::TunInterface, packets::superpacket};

const TIMEOUT: Duration = Duration::from_secs(10);
const LOCAL_ROUTE_LOOKS: usize = 5;
const LOCAL_ROUTE_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Netlink(pub(super) Handle);

impl Netlink {
    pub fn open() -> anyhow::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        // The task ends when the last handle is dropped, so it is still running during cleanup. It needs no
        // supervision, because every call would fail if it died.
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Returns the routes of all tables.
    pub(super) async fn routes(&self) -> anyhow::Result<Vec<RouteMessage>> {
        in_time(self.0.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute().try_collect()).await
    }

    /// Sets the link's name and MTU, and brings it up. The kernel sends notifications only for actual changes.
    pub async fn set_link(&self, link: &TunInterface, mtu: usize) -> anyhow::Result<()> {
        let settings = || LinkUnspec::new_with_index(link.index);
        let set = |message| in_time(self.0.link().set(message).execute());
        // Before Linux 6.2, a link that is up cannot be renamed, even to its current name.
        if nix::net::if_::if_nametoindex(link.name.as_str()) != Ok(link.index) {
            set(settings().down().build()).await?;
            set(settings().name(link.name.clone()).build()).await?;
        }
        let offload_limit = LinkAttribute::GsoMaxSize(superpacket::MAX_BYTES as u32);
        set(settings().mtu(mtu as u32).append_extra_attribute(offload_limit).up().build()).await
    }

    /// Adds the address to the link. An existing address is not an error. If it has lost the kernel's local route, it
    /// is removed and added again, which restores that route.
    pub async fn add_address(&self, link: u32, address: IpAddr) -> anyhow::Result<()> {
        let add = async || {
            let mut request = self.0.address().add(link, address, IpNet::from(address).prefix_len());
            *request.message_mut() = address_message(link, address);
            in_time(request.execute()).await
        };
        match add().await {
            Err(error) if is_present(&error) => {}
            added => return added,
        }
        // In IPv6, the local route appears shortly after the address.
        for _ in 0..LOCAL_ROUTE_LOOKS {
            if self.look_up(address).await.is_some_and(|found| found.header.kind == RouteType::Local) {
                return Ok(());
            }
            tokio::time::sleep(LOCAL_ROUTE_PAUSE).await;
        }
        self.remove_address(link, address).await?;
        add().await
    }

    /// Returns the route that a packet to `address` would take. It avoids a dump, which would read every table of a
    /// host that may have a million routes.
    async fn look_up(&self, address: IpAddr) -> Option<RouteMessage> {
        let mut request = route(address.into()).ok()?.build();
        request.header.flags = RouteFlags::FibMatch | RouteFlags::LookupTable;
        in_time(self.0.route().get(request).execute().try_collect::<Vec<_>>()).await.ok()?.pop()
    }

    pub async fn remove_address(&self, link: u32, address: IpAddr) -> anyhow::Result<()> {
        in_time(self.0.address().del(address_message(link, address)).execute()).await
    }

    pub async fn remove_link(&self, name: &str) -> anyhow::Result<()> {
        in_time(self.0.link().del(nix::net::if_::if_nametoindex(name)?).execute()).await
    }

    /// Routes `range` to the link in the local table, and fails if another device has it there. That table precedes all
    /// other rules and tables, so no route from the LAN can capture part of the range. A copy goes into the main table
    /// for programs that look only there.
    pub async fn add_route(&self, link: u32, range: IpNet, source: IpAddr) -> anyhow::Result<()> {
        let add = async |table| {
            let route = route(range)?.output_interface(link).table_id(table).pref_source(source)?;
            in_time(self.0.route().add(route.build()).execute()).await
        };
        add(LOCAL_TABLE).await?;
        unless_present(add(MAIN_TABLE).await)
    }

    /// Restores the routes that `add_route` added, replacing any route that has taken over the range.
    pub async fn restore_route(&self, link: u32, range: IpNet, source: IpAddr) -> anyhow::Result<()> {
        let in_table =
            |table| anyhow::Ok(route(range)?.output_interface(link).table_id(table).pref_source(source)?.build());
        // An IPv6 route survives the removal of its source address and only loses that attribute, so it is checked too.
        let parts = [RouteAttribute::Oif(link), RouteAttribute::PrefSource(source.into())];
        let is_ours = |found: &RouteMessage| {
            table_of(found) == LOCAL_TABLE && parts.iter().all(|part| found.attributes.contains(part))
        };
        if self.look_up(range.broadcast()).await.as_ref().is_some_and(is_ours) {
            return unless_present(in_time(self.0.route().add(in_table(MAIN_TABLE)?).execute()).await);
        }
        in_time(self.0.route().add(in_table(LOCAL_TABLE)?).replace().execute()).await?;
        let copy = route(range)?.output_interface(link).table_id(MAIN_TABLE).build();
        in_time(self.0.route().del(copy).execute()).await.ok();
        unless_present(in_time(self.0.route().add(in_table(MAIN_TABLE)?).execute()).await)
    }

    /// Removes the route from both tables. Either copy may already be missing.
    pub async fn remove_route(&self, link: u32, range: IpNet) {
        for table in [LOCAL_TABLE, MAIN_TABLE] {
            let Ok(route) = route(range) else { return };
            in_time(self.0.route().del(route.output_interface(link).table_id(table).build()).execute()).await.ok();
        }
    }

    /// Adds an unreachable route, which keeps the range off the default route once its device is gone. `metric`
    /// identifies the route's owner.
    pub async fn add_unreachable(&self, range: IpNet, metric: u32) -> anyhow::Result<()> {
        let route = route(range)?.kind(RouteType::Unreachable).priority(metric);
        unless_present(in_time(self.0.route().add(route.build()).execute()).await)
    }

    /// Returns the range and the metric of each unreachable route in the main table.
    pub async fn unreachable_ranges(&self) -> anyhow::Result<Vec<(IpNet, u32)>> {
        Ok(self.routes().await?.iter().filter_map(as_unreachable).collect())
    }

    /// Removes the main table's unreachable routes whose range and metric satisfy `is_stale`. Returns their number.
    pub async fn remove_unreachable(&self, is_stale: impl Fn(IpNet, u32) -> bool) -> anyhow::Result<usize> {
        let mut removed = 0;
        for route in self.routes().await? {
            if as_unreachable(&route).is_some_and(|(range, metric)| is_stale(range, metric)) {
                in_time(self.0.route().del(route).execute()).await?;
                removed += 1;
            }
        }
        Ok(removed)
    }
}

fn as_unreachable(route: &RouteMessage) -> Option<(IpNet, u32)> {
    let is_unreachable = route.header.kind == RouteType::Unreachable && table_of(route) == MAIN_TABLE;
    range_of(route).filter(|_| is_unreachable).map(|range| (range, metric_of(route)))
}

pub(super) fn range_of(route: &RouteMessage) -> Option<IpNet> {
    let address = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(IpAddr::V4(*address)),
        RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => None,
    });
    match (address, route.header.address_family) {
        (Some(address), _) => IpNet::new(address, route.header.destination_prefix_length).ok(),
        (None, AddressFamily::Inet) => Some(Family::V4.everything()),
        (None, AddressFamily::Inet6) => Some(Family::V6.everything()),
        (None, _) => None,
    }
}

pub(super) fn table_of(route: &RouteMessage) -> u32 {
    let table = |part: &RouteAttribute| if let RouteAttribute::Table(id) = part { Some(*id) } else { None };
    route.attributes.iter().find_map(table).unwrap_or(route.header.table.into())
}

pub(super) fn metric_of(route: &RouteMessage) -> u32 {
    let metric = |part: &RouteAttribute| if let RouteAttribute::Priority(value) = part { Some(*value) } else { None };
    route.attributes.iter().find_map(metric).unwrap_or_default()
}

pub fn is_present(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
}

pub(super) fn unless_present(added: anyhow::Result<()>) -> anyhow::Result<()> {
    added.or_else(|error| if is_present(&error) { Ok(()) } else { Err(error) })
}

fn address_message(link: u32, address: IpAddr) -> AddressMessage {
    let mut message = match address {
        IpAddr::V4(address) => {
            AddressMessageBuilder::<std::net::Ipv4Addr>::new().index(link).address(address, 32).build()
        }
        IpAddr::V6(address) => {
            AddressMessageBuilder::<std::net::Ipv6Addr>::new().index(link).address(address, 128).build()
        }
    };
    // Duplicate address detection is skipped, so the address is usable at once. Its AddressClaim makes it unique.
    message.header.flags.set(AddressHeaderFlags::Nodad, address.is_ipv6());
    message
}

fn route(range: IpNet) -> anyhow::Result<RouteMessageBuilder<IpAddr>> {
    Ok(RouteMessageBuilder::<IpAddr>::new().destination_prefix(range.addr(), range.prefix_len())?)
}

pub(super) async fn in_time<T>(request: impl Future<Output = Result<T, rtnetlink::Error>>) -> anyhow::Result<T> {
    tokio::time::timeout(TIMEOUT, request).await.context("netlink does not answer")?.map_err(|error| match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io().into(),
        error => anyhow!(error),
    })
}
