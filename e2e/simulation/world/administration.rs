//! Makes an administrator's changes, in the API and in the model alike.

use vpc_agent::{
    Declared,
    cores::{Identity, Learned, RouteOptions},
};
use vpc_auth::proof::PrivateKey;

use super::World;
use crate::{
    agent::Installation,
    faults::{Change, Setup},
    manifests,
    model::{CREDENTIALS, Member},
    network::HostId,
};

impl World {
    /// Makes a change, unless the API is down or the manager has yet to finish with an earlier one.
    pub fn change(&mut self, change: Change) {
        self.announce(&format!("{change:?}"));
        let (api, now) = (self.api.clone(), self.network.now);
        let mut api = api.lock();
        api.now = self.network.time_of_day();
        match change {
            Change::Reinstall(host, setup) => {
                drop(api);
                self.install(host, setup);
            }
            _ if api.is_down => {}
            Change::Closed(network, is_closed) => {
                manifests::set_closed(&mut api, network, is_closed);
                self.model.change(now, |networks| networks[network].is_closed = is_closed);
            }
            Change::Policy(network, slot, policy) => {
                manifests::set_policy(&mut api, network, slot, policy);
                self.model.change(now, |networks| {
                    networks[network].policies.remove(&slot);
                    networks[network].policies.extend(policy.map(|policy| (slot, policy)));
                });
            }
            Change::Service(network, slot, role) => {
                if manifests::set_service(&mut api, network, slot, role) {
                    self.model.change(now, |networks| {
                        networks[network].services.remove(&slot);
                        networks[network].services.extend(role.map(|role| (slot, role)));
                    });
                }
            }
            Change::Credential(network, credential, exists) => {
                let is_news = self.model.current()[network].credentials[credential].is_some() != exists;
                if is_news && manifests::set_credential(&mut api, network, credential, exists) {
                    self.issues += 1;
                    self.model.change(now, |networks| {
                        networks[network].credentials[credential] = exists.then_some(self.issues)
                    });
                }
            }
            Change::RevokeKey(host) => {
                let Some((member, installation)) = &self.hosts[host].installed else { return };
                if manifests::revoke(&mut api, &installation.identity.key.public().instance()) {
                    self.model.change(now, |networks| _ = networks[member.network].revoked.insert(member.id));
                }
            }
            Change::Backup => self.backup = Some((api.store.clone(), self.model.current().to_vec())),
        }
    }

    /// Issues each credential that has ended.
    pub fn renew_credentials(&mut self) {
        for (network, credential) in
            (0..self.layout.networks).flat_map(|network| (0..CREDENTIALS).map(move |it| (network, it)))
        {
            if self.model.current()[network].credentials[credential].is_none() {
                self.change(Change::Credential(network, credential, true));
            }
        }
    }

    /// Gives a new key to each machine that is no longer admitted.
    pub fn reinstall_revoked(&mut self) {
        for host in self.layout.members() {
            if let Some(&(member @ Member { role, subnet, credential, .. }, _)) = self.hosts[host].installed.as_ref()
                && !self.model.admits(member, self.model.latest())
            {
                self.change(Change::Reinstall(host, Setup { role, subnet, credential }));
            }
        }
    }

    pub fn uninstall(&mut self, host: HostId) {
        self.kill(host, self.network.hosts[host].is_off);
        self.hosts[host].installed = None;
    }

    /// Copies each credential's token to the members that it admits, as a mounted Secret is updated.
    pub(super) fn distribute_tokens(&mut self) {
        let api = self.api.lock();
        let tokens = |network| {
            Vec::from_iter((0..CREDENTIALS).map(|credential| manifests::token(&api.store, network, credential)))
        };
        let tokens = Vec::from_iter((0..self.layout.networks).map(tokens));
        for (member, installation) in self.hosts.iter_mut().filter_map(|host| host.installed.as_mut()) {
            if let Some(token) = tokens[member.network][member.credential]
                .as_ref()
                .filter(|_| self.model.admits(*member, self.model.latest()))
            {
                installation.token = Some(token.clone());
            }
        }
    }

    fn install(&mut self, host: HostId, Setup { role, subnet, credential }: Setup) {
        let (network, allows_direct_paths) = self.layout.machines[host - self.layout.members().start];
        let Some(issue) = self.model.current()[network].credentials[credential] else { return };
        self.uninstall(host);
        let member = Member { id: self.members.len() as u32, network, role, subnet, credential, issue };
        let identity = Identity {
            network: manifests::network_name(network),
            key: PrivateKey::generate(),
            declared: Declared::new(
                Some(&self.network.hosts[host].name),
                &[("role".to_owned(), manifests::role_name(role))],
            )
            .unwrap(),
            routing: RouteOptions {
                subnets: true,
                own: subnet.map(manifests::subnet_range).into_iter().collect(),
                ..RouteOptions::default()
            },
        };
        let mut relays =
            Vec::from_iter((0..self.layout.relays).map(|relay| self.network.hosts[relay].endpoint().into()));
        relays.rotate_left(host % self.layout.relays);
        let token = manifests::token(&self.api.lock().store, network, credential);
        self.hosts[host].installed =
            Some((member, Installation { identity, token, relays, learned: Learned::default(), allows_direct_paths }));
        self.members.push(member);
        self.reconcile();
    }
}
