//! What the administrator has declared, and what that allows. It shares no code with the product.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub const ROLES: u8 = 3;
pub const SUBNETS: u8 = 2;
pub const POLICIES: u8 = 10;
/// The first service is headless, and the second has virtual IPs.
pub const SERVICES: u8 = 2;
/// The first credential is the network's token, and the others are TunnelNodes.
pub const CREDENTIALS: usize = 3;
/// Members listen on these ports. Services have only the first.
pub const PORTS: [u16; 2] = [7000, 7001];

/// One installation of an agent. It never changes: a machine that gets a new role or credential gets a new key too.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub id: u32,
    pub network: usize,
    pub role: u8,
    /// The subnet that it is a router for.
    pub subnet: Option<u8>,
    pub credential: usize,
    /// Which issue of that credential it holds.
    pub issue: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub from: u8,
    pub to: Target,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Role(u8),
    Service(u8),
    Subnet(u8),
}

#[derive(Clone, Default)]
pub struct Declared {
    pub is_closed: bool,
    pub policies: BTreeMap<u8, Policy>,
    /// The role that each service selects.
    pub services: BTreeMap<u8, u8>,
    /// The valid issue of each credential, if it has one.
    pub credentials: [Option<u32>; CREDENTIALS],
    pub revoked: BTreeSet<u32>,
}

/// A client's datagrams to a port of a member, or of a host in the subnet behind it.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub client: Member,
    pub server: Member,
    pub subnet: Option<u8>,
    pub port: u16,
}

/// Every version of what has been declared for each network, with the time at which it took effect.
pub struct Model(Vec<(Duration, Vec<Declared>)>);

impl Model {
    pub fn new(networks: usize) -> Self {
        Self(vec![(Duration::ZERO, vec![Declared::default(); networks])])
    }

    pub fn current(&self) -> &[Declared] {
        &self.0[self.latest()].1
    }

    pub fn latest(&self) -> usize {
        self.0.len() - 1
    }

    pub fn version_at(&self, time: Duration) -> usize {
        self.0.partition_point(|(since, _)| *since <= time) - 1
    }

    pub fn change(&mut self, now: Duration, edit: impl FnOnce(&mut Vec<Declared>)) {
        let mut networks = self.current().to_vec();
        edit(&mut networks);
        self.0.push((now, networks));
    }

    /// Returns whether the member was admitted by any version from `oldest` on.
    pub fn admits(&self, member: Member, oldest: usize) -> bool {
        let admits = |declared: &Declared| {
            declared.credentials[member.credential] == Some(member.issue) && !declared.revoked.contains(&member.id)
        };
        self.since(oldest, member.network).any(admits)
    }

    /// Returns whether the versions from `oldest` on allow the flow. Each kind of object has its own watch, so each may be
    /// known in another version.
    pub fn allows(&self, Flow { client, server, subnet, port }: Flow, oldest: usize) -> bool {
        let versions = || self.since(oldest, client.network);
        let covers = |policy: &Policy| match policy.to {
            Target::Role(role) => subnet.is_none() && server.role == role,
            Target::Service(service) => {
                subnet.is_none() && versions().any(|it| it.services.get(&service) == Some(&server.role))
            }
            Target::Subnet(wanted) => subnet == Some(wanted),
        };
        let grants = |policy: &Policy| policy.from == client.role && policy.port == port && covers(policy);
        client.network == server.network
            && subnet.is_none_or(|subnet| server.subnet == Some(subnet))
            && self.admits(client, oldest)
            && self.admits(server, oldest)
            && versions().any(|declared| !declared.is_closed || declared.policies.values().any(grants))
    }

    fn since(&self, oldest: usize, network: usize) -> impl Iterator<Item = &Declared> {
        self.0[oldest..].iter().map(move |(_, networks)| &networks[network])
    }
}
