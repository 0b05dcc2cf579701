//! Checks the credentials of other relays' members against this relay's own view of the API.
//!
//! A relay that has lost the API goes on announcing members whose credentials have ended. No other relay believes it.

use std::collections::HashMap;

use vpc_api::{
    claim::{AddressClaimSpec, Holder},
    tunnel_node::node_of_credential,
};
use vpc_types::address::Index;

use super::{Location, MemberId, NetworkConfig, Roster};

#[derive(Default)]
pub(super) struct Credentials {
    /// The holders of the AddressClaims that are marked as revoked, by the claims' index.
    revoked_keys: HashMap<Index, Vec<Holder>>,
    /// A credential has changed since the last review. Reviews read every location, so a burst of changes shares one.
    pub(super) has_changed: bool,
    /// This is set if any location may be void, in which case a new credential can change something too.
    has_void: bool,
    /// The time of the last call to `review_remote_members`, in seconds since the Unix epoch.
    now: i64,
}

impl Roster {
    pub fn set_key_revoked(&mut self, claim: &AddressClaimSpec, is_revoked: bool) {
        let (Some(index), Credentials { revoked_keys, has_changed, .. }) = (claim.index, &mut self.credentials) else {
            return;
        };
        let mut holders = revoked_keys.remove(&index).unwrap_or_default();
        holders.retain(|holder| *holder != claim.holder);
        holders.extend(is_revoked.then(|| claim.holder.clone()));
        revoked_keys.extend((!holders.is_empty()).then_some((index, holders)));
        *has_changed = true;
    }

    /// Handles a new TunnelNode or VPCDevice, whose members another relay may have announced before this one saw it.
    pub fn note_new_credential(&mut self) {
        self.credentials.has_changed |= self.credentials.has_void;
    }

    /// Judges the other relays' members again, if a credential has changed. It must be called several times a second.
    pub fn review_remote_members(&mut self, now: i64) {
        self.credentials.now = now;
        if !std::mem::take(&mut self.credentials.has_changed) {
            return;
        }
        let networks = HashMap::<_, _>::from_iter(self.served_configs().map(|served| (served.1.network_tag, served)));
        let is_void = |(tag, index): MemberId, location| self.is_void(networks.get(&tag).copied(), index, location);
        let misjudged =
            self.directory.all().filter(|(member_id, location)| location.is_void != is_void(*member_id, location));
        for (member_id, location) in
            Vec::from_iter(misjudged.map(|(member_id, location)| (member_id, location.clone())))
        {
            let had_counted = self.directory.current(member_id).is_some();
            self.set_location(member_id, location.link, Some(location));
            // A credential that was never known here may merely be new, but one that has counted has ended.
            if had_counted && self.directory.current(member_id).is_none() {
                self.note_revocation(member_id);
            }
        }
        self.credentials.has_void = self.directory.all().any(|(_, location)| location.is_void);
    }

    /// Decides whether a location that is about to be recorded is void.
    pub(super) fn judge(&mut self, (tag, index): MemberId, location: &mut Location) {
        let network = self.served_configs().find(|(_, config)| config.network_tag == tag);
        location.is_void = self.is_void(network, index, location);
        self.credentials.has_void |= location.is_void;
    }

    fn served_configs(&self) -> impl Iterator<Item = (&str, &NetworkConfig)> {
        self.networks.iter().filter_map(|(name, served)| Some((name.as_str(), &served.as_ref().ok()?.config)))
    }

    /// Returns whether this relay would refuse the member's credential. A pod's token can only be reviewed by the relay
    /// that has it, and this relay's own members are expelled instead.
    fn is_void(&self, network: Option<(&str, &NetworkConfig)>, index: Index, location: &Location) -> bool {
        let Some((network, config)) = network.filter(|_| location.link.is_some()) else { return false };
        let is_unknown = |id: &String| match node_of_credential(id) {
            Some(_) => {
                self.tunnel_nodes.get(id).and_then(|node| node.network_at(self.credentials.now)) != Some(network)
            }
            None => {
                id.starts_with("sha256:") && config.token_id.as_ref() != Some(id)
                    || self.is_revoked_login(id)
                    || self.devices.has_ended(id, network)
            }
        };
        let has_key = |holders: &Vec<Holder>| holders.contains(&Holder::member(network, &location.key.instance()));
        location.credential.as_ref().is_some_and(is_unknown)
            || self.credentials.revoked_keys.get(&index).is_some_and(has_key)
    }
}
