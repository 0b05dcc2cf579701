//! Creates the network `demo` unless it exists, and lists all networks with their IPv4 ranges.
//!
//! Run it with `cargo run --package vpc-api --example list_networks`. It uses your kubeconfig.

use kube::{Api, Client, ResourceExt, api::PostParams};
use vpc_api::{VPCNetwork, network::VPCNetworkSpec};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let networks: Api<VPCNetwork> = Api::all(Client::try_default().await?);
    if networks.get_opt("demo").await?.is_none() {
        networks.create(&PostParams::default(), &VPCNetwork::new("demo", VPCNetworkSpec::default())).await?;
    }
    for network in networks.list(&Default::default()).await? {
        println!("{} {}", network.name_any(), network.spec.ipv4_cidr);
    }
    Ok(())
}
