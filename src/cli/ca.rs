//! Implements `kubectl vpc ca`.

use anyhow::{Context, ensure};
use serde::Serialize;
use vpc_api::{network::VPCNetwork, proxy::Proxy};
use vpc_command_line::output::{Line, Report};

use super::session::{Session, await_manager};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Authority<'a> {
    network: &'a str,
    ca_bundle: String,
}

pub async fn run(session: &Session, name: &str) -> anyhow::Result<bool> {
    let look = async || {
        let network: VPCNetwork = session.get(name).await?;
        let status = network.status.unwrap_or_default();
        let is_current =
            status.conditions.iter().any(|condition| condition.observed_generation >= network.metadata.generation);
        if status.ca_bundle.is_none() && network.spec.tls.is_none() {
            let proxies = session.all::<Proxy>().await.context("the network has no CA yet")?;
            let mut listeners =
                proxies.iter().filter(|proxy| proxy.network() == Some(name)).flat_map(|proxy| &proxy.spec.listeners);
            let cure = "set its spec.tls, or give a Proxy's listener `tls: {}`";
            ensure!(listeners.any(|listener| listener.uses_network_ca()), "network {name} has no CA: {cure}");
        }
        Ok(status.ca_bundle.filter(|_| is_current))
    };
    let ca_bundle = await_manager("made the network's CA", look).await?;
    session.print(&Authority { network: name, ca_bundle }).map(|()| true)
}

impl Report for Authority<'_> {
    fn lines(&self) -> Vec<Line> {
        self.ca_bundle.lines().map(Line::new).collect()
    }
}
