//! What must hold at every moment: no forbidden packet arrives, no address has two holders, and no table overflows.

use std::{collections::BTreeMap, time::Duration};

use vpc_types::occupancy::Occupancy;

use super::{Outcome, World, traffic::Stamp};
use crate::{
    manifests,
    model::{Flow, SERVICES},
    network::HostId,
};

/// A change must be enforced this long after it could reach the agent.
const ENFORCEMENT: Duration = Duration::from_secs(2);
/// A relay's watches have this long to recover after they were disturbed.
const WATCH_RECOVERY: Duration = Duration::from_secs(10);
/// The tables and addresses are checked in one round of so many, since that is slow.
const ROUNDS_PER_AUDIT: u128 = 5;

#[derive(Debug)]
pub struct Violation {
    pub hosts: Vec<HostId>,
    pub text: String,
}

/// How much of the model a relay or an agent has had the chance to learn.
#[derive(Default)]
pub struct Knowledge {
    /// Since when changes can reach it without a break.
    reached_since: Option<Duration>,
    /// The oldest version of the model that it may still act on.
    pub oldest_version: usize,
}

impl Violation {
    pub fn of(hosts: &[HostId], text: String) -> Self {
        Self { hosts: hosts.to_vec(), text }
    }
}

impl Knowledge {
    pub fn interrupt(&mut self) {
        self.reached_since = None;
    }

    fn is_reached_for(&self, duration: Duration, now: Duration) -> bool {
        self.reached_since.is_some_and(|since| now - since >= duration)
    }
}

impl World {
    pub(super) fn check(&mut self) -> Outcome {
        let now = self.network.now;
        for id in (0..self.layout.relays).chain(self.layout.members()) {
            let (is_reached, needed) = if id < self.layout.relays {
                (self.follows_api(id), WATCH_RECOVERY)
            } else {
                (self.follows_relays(id), ENFORCEMENT)
            };
            let knowledge = &mut self.hosts[id].knowledge;
            knowledge.reached_since = is_reached.then(|| knowledge.reached_since.unwrap_or(now));
            if knowledge.is_reached_for(needed, now) {
                knowledge.oldest_version = self.model.version_at(now - ENFORCEMENT);
            }
        }
        if (now.as_millis() / 100).is_multiple_of(ROUNDS_PER_AUDIT) {
            self.distribute_tokens();
            self.audit()?;
        }
        Ok(())
    }

    /// Checks the addresses and the tables.
    pub fn audit(&self) -> Outcome {
        self.check_addresses()?;
        match self.tables().find(|(_, table)| table.entries > table.limit) {
            Some((id, table)) => Err(Violation::of(&[id], format!("a table is over its limit: {table:?}"))),
            None => Ok(()),
        }
    }

    /// Records that a member may have learned an older version again, from a relay that has missed the newer ones.
    pub(super) fn limit_knowledge(&mut self, id: HostId) {
        let relays = self.agent(id).into_iter().flat_map(|agent| agent.relays());
        if let Some(oldest) = relays.map(|(relay, _)| self.hosts[relay].knowledge.oldest_version).min() {
            self.hosts[id].knowledge.oldest_version = self.hosts[id].knowledge.oldest_version.min(oldest);
        }
    }

    pub(super) fn check_delivery(&self, receiver: HostId, flow: Flow, stamp: Stamp) -> Outcome {
        let sender = self
            .hosts
            .iter()
            .position(|host| host.installed.as_ref().is_some_and(|(member, _)| member.id == stamp.sender));
        let problem = if flow.client.network != flow.server.network {
            "a packet has reached another network"
        } else if !self.model.allows(flow, self.hosts[receiver].knowledge.oldest_version) {
            "a packet was delivered that its receiver should have refused"
        } else if !self.model.allows(flow, stamp.oldest_version) {
            "a packet was delivered that its sender should have refused"
        } else {
            return Ok(());
        };
        Err(Violation::of(&Vec::from_iter(sender.into_iter().chain([receiver])), format!("{problem}: {flow:?}")))
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = (HostId, Occupancy)> {
        self.hosts.iter().enumerate().flat_map(|(id, host)| {
            let of_relay = host.server.iter().flat_map(|server| server.occupancy());
            of_relay.chain(host.agent.iter().flat_map(|agent| agent.occupancy())).map(move |table| (id, table))
        })
    }

    /// Returns whether every relay that runs has had the time to learn all that is declared.
    pub(super) fn are_relays_current(&self) -> bool {
        let is_current =
            |id: HostId| self.hosts[id].knowledge.is_reached_for(WATCH_RECOVERY + ENFORCEMENT, self.network.now);
        (0..self.layout.relays).all(|id| !self.follows_api(id) || is_current(id))
    }

    fn follows_api(&self, relay: HostId) -> bool {
        let (api, host) = (self.api.lock(), &self.hosts[relay]);
        let is_running =
            host.server.as_ref().is_some_and(|server| !server.is_terminating()) && host.suspended_since.is_none();
        is_running && !api.is_down && !api.cut_off.contains(&relay) && !api.lag.contains_key(&relay)
    }

    fn follows_relays(&self, member: HostId) -> bool {
        let is_current = |(relay, end): (HostId, _)| {
            self.hosts[relay].knowledge.is_reached_for(WATCH_RECOVERY, self.network.now)
                && self.network.is_receiving(end)
        };
        self.agent(member).is_some_and(|agent| agent.relay_in_use().is_some() && agent.relays().all(is_current))
    }

    /// A member that is cut off cannot know that its address has passed on, so only those in touch count.
    fn check_addresses(&self) -> Outcome {
        let mut holders = BTreeMap::new();
        for (network, service) in
            (0..self.layout.networks).flat_map(|network| (0..SERVICES).map(move |it| (network, it)))
        {
            let vips = manifests::virtual_ips(&self.api.lock().store, network, service);
            holders.extend(vips.into_iter().map(|vip| ((network, vip), None)));
        }
        for id in
            self.layout.members().filter(|id| self.hosts[*id].knowledge.is_reached_for(ENFORCEMENT, self.network.now))
        {
            for address in self.agent(id).iter().flat_map(|agent| agent.addresses()) {
                if let Some(other) = holders.insert((self.layout.network_of(id), address), Some(id)) {
                    return Err(Violation::of(
                        &Vec::from_iter(other.into_iter().chain([id])),
                        format!("{address} has two holders"),
                    ));
                }
            }
        }
        Ok(())
    }
}
