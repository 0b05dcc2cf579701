//! Turns what a join has shown into the subject of the audit trail.

use std::net::SocketAddr;

use vpc_protocol::{
    audit::{Credential, Identity},
    control::{Reason, Refusal},
};
use vpc_types::credential::{DEVICE, IDENTITY_PROVIDER, NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE};

use super::{
    admission::{Admission, Issuer, Pod},
    logins::Login,
};
use crate::{
    audit::{Audit, Event, Subject, Unverified},
    members::member::MemberConnection,
};

/// Records a member's join, and its leave when this is dropped, which also happens when the relay stops.
pub struct Presence<'a> {
    audit: &'a Audit,
    member: &'a MemberConnection,
    source: SocketAddr,
    ending: Option<(Option<Reason>, String)>,
}

impl<'a> Presence<'a> {
    pub fn begin(audit: &'a Audit, member: &'a MemberConnection, source: SocketAddr) -> Self {
        let this = Self { audit, member, source, ending: None };
        audit.record(Event::Join, &this.subject(), None, None);
        this
    }

    pub fn end(mut self, error: &anyhow::Error) {
        let reason = error.downcast_ref::<Refusal>().map(|refusal| refusal.reason);
        // Gateways share a device's key, so there a second process with it is no clone.
        let has_moved = reason == Some(Reason::Duplicate) && matches!(self.member.admission.issuer, Issuer::Device);
        self.ending = Some(if has_moved {
            (None, "the device has moved to another gateway".to_owned())
        } else {
            (reason, error.to_string())
        });
    }

    /// The subject is built anew for each event, since keeping it would take memory for each member.
    fn subject(&self) -> Subject {
        let MemberConnection { admission, index, tunnel, .. } = self.member;
        let mut subject = Subject::new(&admission.network, self.source);
        subject.identity = admission.identity();
        let kind = subject.identity.credential.as_ref().map_or("", |credential| &credential.kind);
        Subject {
            tunnel: Some(tunnel.clone()),
            addresses: admission.ranges.prefixes_of(*index).map(|prefix| prefix.network()).collect(),
            labels: admission.labels.clone(),
            unverified: Some(Unverified::new(&admission.name, kind, &admission.declared)),
            ..subject
        }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        use Reason::{BadCredential, NotAllowed, Revoked, SessionEnded, UnknownNetwork};
        let (subject, (reason, message)) =
            (self.subject(), self.ending.take().unwrap_or((None, "the relay has stopped".to_owned())));
        if matches!(reason, Some(Revoked | SessionEnded | BadCredential | NotAllowed | UnknownNetwork)) {
            self.audit.record(Event::Revocation, &subject, reason, Some(&message));
        }
        self.audit.record(Event::Leave, &subject, reason, Some(&message));
    }
}

impl Admission {
    pub fn identity(&self) -> Identity {
        let mut identity = Identity { key: Some(self.key), ..Identity::default() };
        match &self.issuer {
            Issuer::Network => identity.credential = credential(NETWORK_TOKEN, &self.network),
            Issuer::Device => identity.credential = credential(DEVICE, &self.name),
            Issuer::TunnelNode(name) => add_tunnel_node(&mut identity, name),
            Issuer::Account(pod, _) => add_pod(&mut identity, pod),
            Issuer::Provider(login) => add_login(&mut identity, login),
        }
        identity
    }
}

pub fn add_pod(identity: &mut Identity, Pod { namespace, account, name, .. }: &Pod) {
    identity.credential = credential(SERVICE_ACCOUNT, &format!("{namespace}/{account}"));
    identity.pod = Some(format!("{namespace}/{name}"));
}

pub fn add_login(identity: &mut Identity, login: &Login) {
    identity.credential = credential(IDENTITY_PROVIDER, &login.provider);
    identity.user = Some(login.user.name.clone());
}

pub fn add_tunnel_node(identity: &mut Identity, name: &str) {
    identity.credential = credential(TUNNEL_NODE, name);
}

fn credential(kind: &'static str, name: &str) -> Option<Credential> {
    Some(Credential { kind: kind.into(), name: name.to_owned() })
}
