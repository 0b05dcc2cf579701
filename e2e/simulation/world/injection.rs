//! Starts and ends faults, and makes the hosts, the network and the API match those that are in effect.

use std::{collections::BTreeSet, time::Duration};

use super::World;
use crate::{
    agent::Agent,
    faults::{Fault, Incident},
    network::{HostId, Impairment},
    server::Server,
};

impl World {
    /// Starts a fault, which `id` names until it is ended.
    pub fn begin(&mut self, id: usize, fault: Fault) {
        self.announce(&format!("begins {fault:?}"));
        self.faults.insert(id, fault);
        if let Some((store, declared)) = self.backup.clone().filter(|_| matches!(fault, Fault::Restore)) {
            self.api.lock().store = store;
            self.model.change(self.network.now, |networks| *networks = declared);
        }
        self.reconcile();
    }

    pub fn end(&mut self, id: usize) {
        if let Some(fault) = self.faults.remove(&id) {
            self.announce(&format!("ends {fault:?}"));
            self.reconcile();
        }
    }

    pub fn suffer(&mut self, incident: Incident) {
        self.announce(&format!("{incident:?}"));
        match incident {
            Incident::Roam(host) => self.network.roam(host),
            Incident::ReplaceNat(host, kind, timeout) => self.network.replace_nat(host, kind, timeout),
            Incident::ClockJump(host, error) => self.network.hosts[host].clock_error = error,
        }
    }

    /// Lets time pass in which no process runs, as if all had been frozen.
    pub fn skip(&mut self, duration: Duration) {
        self.announce(&format!("skips {duration:?}"));
        self.network.now += duration;
        self.hosts.iter_mut().for_each(|host| host.knowledge.interrupt());
    }

    pub(super) fn reconcile(&mut self) {
        let faults = Vec::from_iter(self.faults.values().copied());
        let (mut api, mut partitions, mut udp_partitions) = (self.api.lock(), BTreeSet::new(), BTreeSet::new());
        let was_down = std::mem::take(&mut api.is_down);
        (api.cut_off, api.lag) = Default::default();
        for fault in &faults {
            match *fault {
                Fault::OneWayPartition(from, to) => partitions.extend([(from, to)]),
                Fault::Partition(one, other) => partitions.extend([(one, other), (other, one)]),
                Fault::UdpPartition(one, other) => udp_partitions.extend([(one, other), (other, one)]),
                Fault::ApiOutage | Fault::Restore => api.is_down = true,
                Fault::ApiPartition(host) => api.cut_off.extend([host]),
                Fault::WatchLag(host, lag) => api.lag.extend([(host, lag)]),
                _ => {}
            }
        }
        if api.is_down && !was_down {
            api.end_watches();
        }
        drop(api);
        (self.network.partitions, self.network.udp_partitions) = (partitions, udp_partitions);
        (0..self.hosts.len()).for_each(|id| self.reconcile_host(id, &faults));
    }

    fn reconcile_host(&mut self, id: HostId, faults: &[Fault]) {
        let (mut link, mut is_suspended, mut is_killed, mut is_off, mut is_stopped) =
            (Impairment::default(), false, false, false, false);
        for fault in faults {
            fault.impair(id, &mut link);
            match *fault {
                Fault::Suspend(host) if host == id => is_suspended = true,
                Fault::Crash(host) if host == id => is_killed = true,
                Fault::PowerCut(host) if host == id => is_off = true,
                Fault::Shutdown(host) if host == id => is_stopped = true,
                _ => {}
            }
        }
        if is_killed || is_off {
            self.kill(id, is_off);
        }
        let (now, is_member, host) = (self.network.now, self.layout.members().contains(&id), &mut self.hosts[id]);
        let machine = &mut self.network.hosts[id];
        (machine.impairment, machine.is_off) = (link, is_off || is_suspended && is_member);
        if is_suspended {
            host.suspended_since.get_or_insert(now);
            return;
        }
        if let Some(since) = host.suspended_since.take() {
            machine.time_asleep += if is_member { now - since } else { Duration::ZERO };
        } else if host.server.is_some() || host.agent.is_some() {
            return host.server.iter_mut().filter(|_| is_stopped).for_each(Server::terminate);
        }
        if !(is_killed || is_off || is_stopped) {
            self.start(id);
        }
        self.hosts[id].server.iter_mut().filter(|_| is_stopped).for_each(Server::terminate);
        self.wake_at(id, now);
    }

    fn start(&mut self, id: HostId) {
        self.network.enter(id);
        let host = &mut self.hosts[id];
        if self.layout.servers().contains(&id) {
            let start = if id < self.layout.relays { Server::relay } else { Server::manager };
            host.server.get_or_insert_with(|| start(id, &self.api, &self.network));
        } else if let Some((_, installation)) = &host.installed {
            host.agent.get_or_insert_with(|| Agent::start(id, installation));
        }
    }

    pub(super) fn kill(&mut self, id: HostId, is_power_cut: bool) {
        self.network.enter(id);
        let host = &mut self.hosts[id];
        if host.server.take().is_some() | host.agent.take().is_some() {
            host.knowledge.interrupt();
            self.network.close_all(id, is_power_cut);
        }
    }
}
