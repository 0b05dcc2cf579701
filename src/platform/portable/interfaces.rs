//! Lists the host's addresses. Of its routes, only the prefixes of its own links are known here.

use std::time::Duration;

use if_addrs::IfAddr;
use ipnet::IpNet;

use crate::routes::{Origin, Route};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Returns the addresses of the interfaces that are up, with their prefix lengths.
pub fn ranges() -> Vec<IpNet> {
    links().map(|(range, _)| range).collect()
}

pub async fn follow_routes<F: Fn(&[Route]) + Send + Sync>(
    update: F,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let read = move || {
        let outside = links().filter(|(range, _)| !range.addr().is_loopback());
        update(&Vec::from_iter(outside.map(|(range, index)| Route::new(range.trunc(), Origin::Link, index))));
    };
    read();
    Ok(async move {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            read();
        }
    })
}

/// Yields each address with its interface's index.
fn links() -> impl Iterator<Item = (IpNet, u32)> {
    if_addrs::get_if_addrs().into_iter().flatten().filter(|link| link.is_oper_up()).filter_map(|link| {
        let length = match &link.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        Some((IpNet::new(link.ip(), length).ok()?, link.index.unwrap_or(0)))
    })
}
