//! Detects revocations from AddressClaims, whether or not the member is connected.

use std::sync::Arc;

use chrono::Utc;
use kube::Resource;
use parking_lot::Mutex;
use vpc_api::{
    claim::{AddressClaim, AddressClaimSpec, MEMBER_HOLDER, claim_name},
    device::VPCDevice,
    tunnel_node::node_of_credential,
    user::VPCUser,
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    claims::Claims,
    index::Key,
    objects::Readable,
};
use vpc_protocol::control::{Reason, Refusal};
use vpc_types::{address::Index, credential::device_of_credential};

use super::{feed::Feed, roster::Roster};
use crate::join::{admission::Admission, logins::credential_of_user};

pub fn key_revoked() -> Refusal {
    Reason::Revoked.because("this key has been revoked: ask the network's administrator")
}

pub fn enrolment_deleted() -> Refusal {
    Reason::Revoked.because("this key's enrolment has been deleted: copy the new token from the TunnelNode's Secret")
}

/// Expels a member as soon as its claim is marked as revoked, or its enrolment is deleted.
pub fn follow_claims(claims: &Arc<Claims>, roster: Arc<Mutex<Roster>>) -> Subscription {
    let all = claims.clone();
    claims.subscribe(move |change| {
        let [old, new] = [&change.old, &change.new].map(|side| side.as_ref().and_then(|claim| claim.readable()));
        if let Some(claim) = old.filter(|old| old.spec.revoked) {
            roster.lock().set_key_revoked(&claim.spec, false);
        }
        if let Some(claim) = new.filter(|new| new.spec.revoked) {
            let mut roster = roster.lock();
            roster.set_key_revoked(&claim.spec, true);
            return roster.revoke_holder(&claim.spec, key_revoked());
        }
        let is_member = |claim: &&AddressClaim| claim.spec.holder.kind == MEMBER_HOLDER;
        let Some(AddressClaim { spec, .. }) = old.filter(|_| change.new.is_none()).filter(is_member) else { return };
        // The manager deletes a key's surplus claims. That is not a revocation, because the key still has one.
        if !all.held_by(&spec.holder).is_empty() {
            return;
        }
        match spec.credential.as_deref() {
            Some(id) if roster.lock().tunnel_nodes.get(id).is_some() => {
                roster.lock().revoke_holder(spec, enrolment_deleted())
            }
            // Only connected pods' tokens are reviewed, so for a disconnected pod this is the first sign that it is
            // gone.
            Some(id) if id.starts_with("pod:") => roster.lock().note_revoked_holder(spec),
            _ => {}
        }
    })
}

/// Expels a user's members as soon as the user is revoked.
pub fn follow_users(users: &Cache<VPCUser>, claims: Arc<Claims>, roster: Arc<Mutex<Roster>>) -> Subscription {
    users.subscribe(move |change| {
        // An unreadable VPCUser may hold a revocation, so it counts as one that no login is later than.
        let [old, new] = [&change.old, &change.new].map(|side| match side.as_ref()?.readable() {
            Some(user) => user.spec.revoked_at.as_ref().map(|time| time.0.as_second()),
            None => Some(i64::MAX),
        });
        if old == new {
            return;
        }
        let held = new.map(|_| claims.by(&Key::Credential(credential_of_user(change.name())))).unwrap_or_default();
        let mut roster = roster.lock();
        roster.set_user_revoked(change.name(), new, Utc::now().timestamp());
        // The peers of a member that has left its relays must reset their connections with it too.
        let is_older = |claim: &&AddressClaim| {
            let renewed = claim.spec.renew_time.as_ref().and_then(|time| time.parse::<jiff::Timestamp>().ok());
            renewed.or(claim.metadata.creation_timestamp.as_ref().map(|time| time.0)).map(|time| time.as_second())
                <= new
        };
        held.iter().filter_map(|it| it.readable()).filter(is_older).for_each(|it| roster.note_revoked_holder(&it.spec));
    })
}

/// Returns whether the disconnected member that had this index in the asker's network has been revoked.
pub fn is_revoked(feed: &Feed, roster: &Roster, asker: &Admission, index: Index) -> bool {
    let claim = feed.claims.get(&claim_name(asker.ranges.prefix.id(), Some(index)));
    let is_void = |spec: &AddressClaimSpec| {
        spec.holder.network.as_ref() == Some(&asker.network)
            && (spec.revoked || spec.credential.as_ref().is_some_and(|id| has_ended(feed, roster, &asker.network, id)))
    };
    roster.was_revoked((asker.network_tag, index))
        || claim.is_some_and(|claim| claim.readable().is_some_and(|claim| is_void(&claim.spec)))
}

fn has_ended(feed: &Feed, roster: &Roster, network: &str, credential: &str) -> bool {
    if let Some(device) = device_of_credential(credential) {
        // A restored device is not accepted until the manager writes its status, which is no revocation.
        let has_ended = |device: &VPCDevice| {
            device.metadata.deletion_timestamp.is_some() || device.has_expired(jiff::Timestamp::now())
        };
        return feed.devices.get(device).is_none_or(|device| device.readable().is_none_or(has_ended));
    }
    let Some(node) = node_of_credential(credential) else {
        let is_replaced = roster.config(network).is_ok_and(|config| config.token_id.as_deref() != Some(credential));
        return credential.starts_with("sha256:") && is_replaced;
    };
    match roster.tunnel_nodes.named(node) {
        Some(config) => {
            config.credential_id != credential || config.network_at(Utc::now().timestamp()) != Some(network)
        }
        // A restored TunnelNode has no config until the manager writes its status, so only its deletion counts here.
        None => feed.tunnel_nodes.get(node).is_none_or(|node| node.meta().deletion_timestamp.is_some()),
    }
}
