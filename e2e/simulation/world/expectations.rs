//! What must come true in time: allowed pairs talk once a path joins them, services list their members, and nothing is
//! left when all have gone.

use std::{collections::BTreeSet, time::Duration};

use super::{Conversation, Destination, Outcome, Violation, World};
use crate::{
    manifests,
    model::{Flow, Member},
    network::HostId,
};

/// The time that docs/how-to/operations.md promises for an allowed pair to talk again.
const RECOVERY: Duration = Duration::from_secs(45);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// Traffic runs at least this long after the last change, so that the change is seen to be enforced.
const SHORTEST_SETTLING: Duration = Duration::from_secs(3);
/// Relays reserve a lost member's names for 30 s, and its claim is in quarantine for as long.
const CLEAN_UP: Duration = Duration::from_secs(120);
/// Revocations are remembered for three hours, which is also the longest life of an idle flow.
const LONGEST_MEMORY: Duration = Duration::from_secs(3 * 3600);

impl World {
    /// Runs until every allowed pair that a path joins has talked. The API and a manager must be up. Returns how long that
    /// took, and the conversations that were expected to work.
    pub fn settle(&mut self) -> Outcome<(Duration, Vec<usize>)> {
        self.announce("settles");
        let start = self.network.now;
        let expected =
            Vec::from_iter((0..self.conversations.len()).filter(|id| self.should_work(&self.conversations[*id])));
        let took = self
            .wait_until(RECOVERY, |world| world.have_talked(&expected, start).and_then(|()| world.check_services()))?;
        self.run_for(SHORTEST_SETTLING.saturating_sub(took))?;
        while !self.are_relays_current() {
            self.run_for(LOOK_INTERVAL)?;
        }
        Ok((took, expected))
    }

    /// Checks that these conversations work from now on, or do again within `limit`.
    pub fn expect_talk(&mut self, conversations: &[usize], limit: Duration) -> Outcome<Duration> {
        let start = self.network.now;
        self.wait_until(limit, |world| world.have_talked(conversations, start))
    }

    /// Removes all members but `last`, and checks that it forgets them. It then removes that one too, and checks that the
    /// relays and the API keep nothing of any.
    pub fn check_clean_up(&mut self, last: HostId) -> Outcome {
        self.announce("all members leave");
        self.conversations.clear();
        self.layout.members().filter(|id| *id != last).for_each(|id| self.uninstall(id));
        let is_in = |names: &'static [&str]| move |_, table: &str| names.contains(&table);
        self.wait_until(CLEAN_UP, |world| {
            world.check_empty(is_in(&["peers", "followed peers", "lookups", "held packets", "detours"]))
        })?;
        self.skip(Duration::from_secs(600));
        self.wait_until(CLEAN_UP, |world| world.check_empty(|id, _| id == last))?;
        self.uninstall(last);
        self.wait_until(CLEAN_UP, |world| {
            world.check_empty(|_, table| table != "revocations").and_then(|()| world.check_no_tunnel())
        })?;
        self.skip(LONGEST_MEMORY);
        self.wait_until(CLEAN_UP, |world| world.check_empty(|_, _| true)).map(drop)
    }

    fn wait_until(&mut self, limit: Duration, check: impl Fn(&Self) -> Outcome) -> Outcome<Duration> {
        let start = self.network.now;
        loop {
            self.run_for(LOOK_INTERVAL)?;
            match check(self) {
                Ok(()) => return Ok(self.network.now - start),
                Err(Violation { hosts, text }) if self.network.now - start >= limit => {
                    return Err(Violation { hosts, text: format!("after {limit:?}, {text}") });
                }
                Err(_) => {}
            }
        }
    }

    fn have_talked(&self, conversations: &[usize], since: Duration) -> Outcome {
        // A member that has no IPv4 address, because all are taken, cannot reach a subnet.
        let lacks_ipv4 = |it: &Conversation| {
            matches!(it.destination, Destination::Subnet(_))
                && self.agent(it.client).is_some_and(|agent| agent.addresses().len() == 1)
        };
        let mut conversations = conversations.iter().map(|id| &self.conversations[*id]);
        let Some(silent) = conversations.find(|it| it.last_answered < Some(since) && !lacks_ipv4(it)) else {
            return Ok(());
        };
        let hosts = Vec::from_iter([silent.client].into_iter().chain(self.servers_of(silent)));
        Err(Violation::of(&hosts, format!("an allowed pair does not talk: {silent:?}")))
    }

    fn check_empty(&self, must_be_empty: impl Fn(HostId, &str) -> bool) -> Outcome {
        match self.tables().find(|(id, table)| table.entries > 0 && must_be_empty(*id, table.table)) {
            Some((id, table)) => {
                Err(Violation::of(&[id], format!("a table is not empty though all have left: {table:?}")))
            }
            None => Ok(()),
        }
    }

    fn check_no_tunnel(&self) -> Outcome {
        let (api, tunnels) = (self.api.lock(), manifests::key("tunnels", ""));
        let left =
            api.store.list(&tunnels).next().map(|tunnel| format!("the Tunnel {} is left", tunnel["metadata"]["name"]));
        left.map_or(Ok(()), |text| Err(Violation::of(&[], text)))
    }

    /// Checks that the headless service of each open network resolves to the members that it selects.
    fn check_services(&self) -> Outcome {
        let is_whole = self.network.partitions.is_empty() && self.is_mesh_whole();
        for (network, declared) in
            self.model.current().iter().enumerate().filter(|(_, declared)| is_whole && !declared.is_closed)
        {
            let present = Vec::from_iter(
                self.layout.members().filter_map(|id| Some((id, self.present(id).filter(|it| it.network == network)?))),
            );
            let selected = present.iter().filter(|(_, member)| declared.services.get(&0) == Some(&member.role));
            let wanted = BTreeSet::from_iter(
                selected.filter_map(|(id, _)| self.agent(*id)?.addresses().into_iter().find(|it| it.is_ipv6())),
            );
            for (id, _) in present.iter().take(3) {
                let resolved = self
                    .agent(*id)
                    .map(|agent| agent.resolve(&manifests::service_name(network, 0)))
                    .unwrap_or_default();
                let found = BTreeSet::from_iter(resolved.into_iter().filter(|address| address.is_ipv6()));
                // An answer holds only so many addresses.
                if !found.is_subset(&wanted) || found.len() < wanted.len().min(8) {
                    return Err(Violation::of(
                        &[*id],
                        format!("a service resolves to {found:?}, and not to {wanted:?}"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Returns whether the model allows the conversation, and a path joins its ends.
    pub fn should_work(&self, conversation: &Conversation) -> bool {
        let subnet = if let Destination::Subnet(subnet) = conversation.destination { Some(subnet) } else { None };
        let Some(client) =
            self.present(conversation.client).filter(|client| subnet.is_none() || client.subnet != subnet)
        else {
            return false;
        };
        let reachable = self.linked_to(self.relays_of(conversation.client));
        self.servers_of(conversation).into_iter().any(|id| {
            let allows = |server| {
                self.model.allows(Flow { client, server, subnet, port: conversation.port }, self.model.latest())
            };
            self.present(id).is_some_and(allows) && !self.relays_of(id).is_disjoint(&reachable)
        })
    }

    fn servers_of(&self, conversation: &Conversation) -> Vec<HostId> {
        match conversation.destination {
            Destination::Member { host, .. } => vec![host],
            Destination::Subnet(subnet) => {
                let routes = |member: &Member| {
                    member.subnet == Some(subnet) && member.network == self.layout.network_of(conversation.client)
                };
                self.layout
                    .members()
                    .filter(|id| self.hosts[*id].installed.as_ref().is_some_and(|(member, _)| routes(member)))
                    .collect()
            }
        }
    }

    /// Returns the machine's member, if it runs, is admitted and can reach a relay.
    fn present(&self, id: HostId) -> Option<Member> {
        let (member, _) = self.hosts[id].installed.as_ref().filter(|_| self.agent(id).is_some())?;
        (self.model.admits(*member, self.model.latest()) && !self.relays_of(id).is_empty()).then_some(*member)
    }

    fn running_relays(&self) -> impl Iterator<Item = HostId> {
        let is_running = |host: &super::Host| {
            host.suspended_since.is_none() && host.server.as_ref().is_some_and(|server| !server.is_terminating())
        };
        (0..self.layout.relays).filter(move |id| is_running(&self.hosts[*id]))
    }

    /// Returns the relays with which a host can exchange TCP.
    fn relays_of(&self, host: HostId) -> BTreeSet<HostId> {
        self.running_relays()
            .filter(|relay| self.network.passes(host, *relay) && self.network.passes(*relay, host))
            .collect()
    }

    /// Adds each relay that a chain of links joins to one of these. A link needs both TCP and UDP.
    fn linked_to(&self, mut relays: BTreeSet<HostId>) -> BTreeSet<HostId> {
        let has_udp = |(one, other): &(HostId, HostId)| {
            [one, other].iter().all(|relay| !self.network.hosts[**relay].impairment.blocks_udp)
                && !self.network.udp_partitions.contains(&(*one, *other))
        };
        for _ in 0..self.layout.relays {
            let links =
                relays.iter().flat_map(|&relay| self.relays_of(relay).into_iter().map(move |other| (relay, other)));
            relays.extend(Vec::from_iter(links.filter(has_udp).map(|(_, other)| other)));
        }
        relays
    }

    fn is_mesh_whole(&self) -> bool {
        self.linked_to(self.running_relays().take(1).collect()).len() == self.running_relays().count()
    }
}
