//! Ends a revoked member's connections at every relay, and remembers the revocation for its former peers.

use std::time::Duration;

use vpc_api::claim::AddressClaimSpec;
use vpc_protocol::control::{Reason, Refusal};
use vpc_types::key::PublicKey;

use super::{LinkId, MemberId, News, Roster};

/// A revocation is remembered for as long as an agent tracks an idle TCP connection, and so may still look up its peer.
pub const REVOCATION_MEMORY: Duration = Duration::from_secs(3 * 3600);
pub const MAX_REVOCATIONS: usize = 65_536;

impl Roster {
    /// Applies a revocation that another relay reports. It is trusted, because this relay may be cut off from the API.
    pub fn learn_revocation(&mut self, member_id: MemberId, key: PublicKey, link: LinkId) {
        self.amend(member_id, None, |directory| directory.revoke(member_id, key, Some(link)));
        self.note_revocation(member_id);
        self.relays.announce(Some(link), || News::Revoked(member_id, key));
        if let Some(member) = self.member_at(member_id).filter(|member| member.admission.key == key) {
            self.leave(&member);
            member.mailbox.close(Reason::Revoked.because("another relay has found its credential revoked"));
        }
    }

    /// Ends the connections of a claim's holder at every relay, including any relay that is cut off from the API.
    pub fn revoke_holder(&mut self, claim: &AddressClaimSpec, refusal: Refusal) {
        let Some(member_id) = self.member_id_of(claim) else { return };
        let key =
            self.directory.at(member_id).map(|location| location.key).find(|key| key.instance() == claim.holder.name);
        match (self.member_at(member_id).filter(|member| Some(member.admission.key) == key), key) {
            (Some(member), _) => self.expel(&member, refusal),
            (None, Some(key)) => self.revoke(member_id, key),
            (None, None) => self.note_revoked_holder(claim),
        }
    }

    /// Records that a claim's holder is revoked, unless a member is connected at the claim's index.
    pub fn note_revoked_holder(&mut self, claim: &AddressClaimSpec) {
        if let Some(member_id) =
            self.member_id_of(claim).filter(|member_id| self.directory.at(*member_id).next().is_none())
        {
            self.amend(member_id, None, |directory| directory.release(member_id));
            self.note_revocation(member_id);
        }
    }

    pub fn was_revoked(&self, member_id: MemberId) -> bool {
        self.revocations.contains_key(&member_id)
    }

    /// Revokes the key here, and tells the other relays. The member's other relay may be unresponsive or out of date,
    /// and a connection there must not keep the member's direct paths alive.
    pub(super) fn revoke(&mut self, member_id: MemberId, key: PublicKey) {
        self.amend(member_id, None, |directory| directory.revoke(member_id, key, None));
        self.note_revocation(member_id);
        self.relays.announce(None, || News::Revoked(member_id, key));
    }

    pub(super) fn note_revocation(&mut self, member_id: MemberId) {
        if self.revocations.len() >= MAX_REVOCATIONS {
            self.revocations.extract_if(|_, _| true).next();
        }
        self.revocations.insert(member_id, self.last_expiry);
    }
}
