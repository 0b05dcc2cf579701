//! Checks the credentials of other relays' members against this relay's own view of the API.
//!
//! A relay that has lost the API goes on announcing members whose credentials have ended. No other relay believes it.

use std::collections::HashSet;

use vpc_api::{claim::Holder, tunnel_node::node_of_credential};

use super::{Location, MemberId, Roster};

#[derive(Default)]
pub(super) struct Credentials {
    /// The holders of the AddressClaims that are marked as revoked.
    revoked_keys: HashSet<Holder>,
    /// This is set if any location may be void, in which case a new credential can change something too.
    has_void: bool,
    /// The time of the last review, in seconds since the Unix epoch. Every expiry of a TunnelNode causes a review.
    pub(super) reviewed_at: i64,
}

impl Roster {
    pub fn set_key_revoked(&mut self, holder: &Holder, is_revoked: bool) {
        let keys = &mut self.credentials.revoked_keys;
        if if is_revoked { keys.insert(holder.clone()) } else { keys.remove(holder) } {
            self.review_remote_members(self.credentials.reviewed_at);
        }
    }

    /// Handles a new TunnelNode, whose members another relay may have announced before this one saw it.
    pub fn review_void_members(&mut self, now: i64) {
        if self.credentials.has_void {
            self.review_remote_members(now);
        }
    }

    pub(super) fn review_remote_members(&mut self, now: i64) {
        self.credentials.reviewed_at = now;
        let misjudged =
            self.directory.all().filter(|(member_id, location)| location.is_void != self.is_void(*member_id, location));
        for (member_id, location) in
            Vec::from_iter(misjudged.map(|(member_id, location)| (member_id, location.clone())))
        {
            self.set_location(member_id, location.link, Some(location));
        }
        self.credentials.has_void = self.directory.all().any(|(_, location)| location.is_void);
    }

    /// Decides whether a location that is about to be recorded is void.
    pub(super) fn judge(&mut self, member_id: MemberId, location: &mut Location) {
        location.is_void = self.is_void(member_id, location);
        self.credentials.has_void |= location.is_void;
    }

    /// Returns whether this relay would refuse the member's credential. A pod's token can only be reviewed by the relay
    /// that has it, and this relay's own members are expelled instead.
    fn is_void(&self, (network_tag, _): MemberId, location: &Location) -> bool {
        let served = self.networks.iter().find_map(|(name, served)| {
            Some((name, served.as_ref().ok().filter(|it| it.config.network_tag == network_tag)?))
        });
        let Some((network, served)) = served.filter(|_| location.link.is_some()) else { return false };
        let Credentials { revoked_keys, reviewed_at, .. } = &self.credentials;
        let has_ended = |id: &String| match node_of_credential(id) {
            Some(_) => self.tunnel_nodes.get(id).and_then(|node| node.network_at(*reviewed_at)) != Some(network),
            None => id.starts_with("sha256:") && served.config.token_id.as_ref() != Some(id),
        };
        location.credential.as_ref().is_some_and(has_ended)
            || !revoked_keys.is_empty() && revoked_keys.contains(&Holder::member(network, &location.key.instance()))
    }
}
