//! Tests devices that join with stock WireGuard. The checks that take a `Stage` also run against the chart, in `pods`.

pub mod access;
mod commands;
pub mod membership;
mod recovery;
pub mod strangers;

use std::net::IpAddr;

use serde_json::json;

pub use self::{
    commands::*, recovery::*, strangers::strangers_get_only_cookies_and_then_a_rate_limit_while_a_device_still_connects,
};
use crate::harness::{
    cluster::Cluster,
    host::{GATEWAY, Host},
    internet::Internet,
    lan,
    name_server::NameServer,
    pods::OUTSIDE_NAME,
    traffic, wait,
    world::{Credential, RELAY_ADDRESS, Role, World},
};

/// The port on which members tell a caller its address.
pub const ECHO: u16 = 7;

/// The network `red` with the device `phone` behind NAT, and the member `db`.
pub struct Stage<'a> {
    pub cluster: &'a Cluster,
    pub net: Internet,
    pub db: Host,
    pub red: Credential,
    /// The phone's file, as it was first printed.
    pub file: String,
    relay: String,
    pub _agent: Role,
}

impl<'a> Stage<'a> {
    pub fn set(cluster: &'a Cluster, relay: &str) -> Self {
        let token = json!({"allowedLabels": {"app": ["db", "edge"]}, "allowedRoutes": ["10.0.0.0/8", "fd00::/12"]});
        let red = cluster.api.network("red", json!({"egressGateway": {"enabled": true}, "networkToken": token}));
        let (net, db) = (Internet::new(), Host::new("db"));
        let mut command = red.agent_command(&db);
        command.env_remove("VPC_NO_DIRECT").args(["--relay", relay, "--label=app=db"]);
        let agent = Role::with_admin_address("agent-db", &mut command, db.address.into()).ready();
        for host in [&db, &net.laptop] {
            traffic::serve_pages(host);
            lan::tell_source(host, ECHO);
        }
        net.laptop.install_wireguard();
        let (file, _) = cluster.scan_device("phone --network red --label app=phone");
        net.laptop.wg_quick_up(&file);
        let stage = Self { cluster, net, db, red, file, relay: relay.to_owned(), _agent: agent };
        stage.wait_until_it_works();
        stage
    }

    pub fn phone(&self) -> &Host {
        &self.net.laptop
    }

    pub fn db_address(&self) -> IpAddr {
        self.cluster.api.addresses_of("db")[1]
    }

    #[track_caller]
    pub fn wait_until_it_works(&self) {
        let (own, db) = (self.cluster.api.addresses_of_device("phone")[1], self.db_address());
        wait::until_eq(Some(own), || self.phone().echo(db, ECHO));
    }

    pub fn join(&self, credential: &Credential, host: &Host, flags: &[&str]) -> Role {
        credential.start_agent(host, &[&["--relay", &self.relay], flags].concat()).ready()
    }

    /// Waits until the plugin exits with `code` and prints these lines.
    #[track_caller]
    pub fn wait_for_answer(&self, line: &str, code: i32, lines: &[&str]) {
        wait::until_eq(None::<String>, || {
            let answer = self.cluster.plugin(line);
            ((answer.code, answer.lacks(lines)) != (code, None)).then_some(answer.output + &answer.errors)
        });
    }
}

/// Starts a gateway whose host resolves `OUTSIDE_NAME`, as the pods' cluster does.
fn gateway(world: &World) -> (Host, Role) {
    let host = Host::new("gateway");
    host.enter(|| NameServer::start((host.address, 53), OUTSIDE_NAME, GATEWAY));
    host.set_resolv_conf(&format!("nameserver {}\n", host.address));
    let role = world.device_gateway(&host, &[]);
    (host, role)
}

pub fn one_behind_nat_is_a_member_with_names_services_subnets_and_an_exit_node() {
    let (world, _manager, _relay) = World::running();
    let _gateway = gateway(&world);
    membership::check(&Stage::set(&world.cluster, RELAY_ADDRESS));
}

pub fn it_is_held_to_its_address_network_and_policies_and_its_removal_or_expiry_ends_its_traffic() {
    let (world, manager, _relay) = World::running();
    let _gateway = gateway(&world);
    access::check(&Stage::set(&world.cluster, RELAY_ADDRESS), || drop(manager));
}
