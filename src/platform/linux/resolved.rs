//! Configures systemd-resolved for the agent's link. It forgets the settings when the link is deleted.

use std::{fs, net::SocketAddr, path::Path, time::SystemTime};

use crate::{
    dns::resolver::{RESOLVED_STUB, RESOLVED_UPSTREAMS},
    linux::{program, tun::TunInterface},
};

pub const FOLDER: &str = "/run/systemd/resolve";

/// The link's DNS settings. systemd-resolved sends only queries in the `search` and `routed` domains to `server`.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub server: SocketAddr,
    pub search: Vec<String>,
    pub routed: Vec<String>,
}

/// Returns whether systemd-resolved serves this network namespace. Its D-Bus socket may be visible from other
/// namespaces too, and our link's index would then refer to one of the host's links.
pub fn is_running() -> bool {
    let stub = format!(" {:08X}:0035 ", u32::from_ne_bytes(RESOLVED_STUB.octets()));
    Path::new(RESOLVED_UPSTREAMS).exists()
        && fs::read_to_string("/proc/self/net/udp").is_ok_and(|table| table.contains(&stub))
}

/// Returns the modification times of systemd-resolved's state directories, which change with any link's settings.
pub fn last_change() -> [Option<SystemTime>; 2] {
    ["", "netif"].map(|name| fs::metadata(Path::new(FOLDER).join(name)).and_then(|folder| folder.modified()).ok())
}

/// Applies the settings, unless the link already has them.
pub async fn ensure(link: &TunInterface, Settings { server, search, routed }: &Settings) -> anyhow::Result<()> {
    // A server address with a port needs systemd 246, so the default port is omitted.
    let server = vec![if server.port() == 53 { server.ip().to_string() } else { server.to_string() }];
    let unsearched = routed.iter().filter(|domain| !search.contains(domain));
    let domains: Vec<_> = search.iter().cloned().chain(unsearched.map(|domain| format!("~{domain}"))).collect();
    if has(link, "dns", &server).await? && has(link, "domain", &domains).await? {
        return Ok(());
    }
    // The link would inherit the host's DNS-over-TLS and DNSSEC settings, and our server supports neither.
    for feature in ["default-route", "dnsovertls", "dnssec"] {
        resolvectl(feature, link, &["no".to_owned()]).await?;
    }
    resolvectl("domain", link, &domains).await?;
    resolvectl("dns", link, &server).await.map(drop)
}

async fn has(link: &TunInterface, verb: &str, values: &[String]) -> anyhow::Result<bool> {
    let listing = resolvectl(verb, link, &[]).await?;
    let listed: Vec<_> = listing.split_once("):").map_or("", |(_, values)| values).split_whitespace().collect();
    Ok(values.iter().all(|value| listed.contains(&value.as_str()))
        && listed.iter().all(|it| values.iter().any(|value| value == it)))
}

async fn resolvectl(verb: &str, link: &TunInterface, values: &[String]) -> anyhow::Result<String> {
    let arguments: Vec<_> = ["--", verb, &link.name].into_iter().chain(values.iter().map(String::as_str)).collect();
    program::run("resolvectl", &arguments, "").await
}
