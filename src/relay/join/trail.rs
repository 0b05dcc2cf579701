//! Turns what a join has shown into the subject of the audit trail.

use std::net::SocketAddr;

use vpc_protocol::control::{Reason, Refusal};
use vpc_types::credential::{DEVICE, IDENTITY_PROVIDER, NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE};

use super::{
    admission::{Admission, Issuer, Pod},
    logins::Login,
};
use crate::{
    audit::{Audit, Credential, Event, Identity, Subject, Unverified},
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
        self.ending = Some((error.downcast_ref::<Refusal>().map(|refusal| refusal.reason), error.to_string()));
    }

    /// The subject is built anew for each event, since keeping it would take memory for each member.
    fn subject(&self) -> Subject {
        let MemberConnection { admission, index, tunnel, .. } = self.member;
        let mut subject = Subject::new(&admission.network, self.source);
        subject.identity.set_admission(admission);
        let kind = subject.identity.credential.as_ref().map_or("", |credential| credential.kind);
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

impl Identity {
    pub fn set_pod(&mut self, Pod { namespace, account, name, .. }: &Pod) {
        self.credential = Some(Credential { kind: SERVICE_ACCOUNT, name: format!("{namespace}/{account}") });
        self.pod = Some(format!("{namespace}/{name}"));
    }

    pub fn set_login(&mut self, login: &Login) {
        self.credential = Some(Credential { kind: IDENTITY_PROVIDER, name: login.provider.clone() });
        self.user = Some(login.user.name.clone());
    }

    pub fn set_tunnel_node(&mut self, name: &str) {
        self.credential = Some(Credential { kind: TUNNEL_NODE, name: name.to_owned() });
    }

    pub fn set_admission(&mut self, admission: &Admission) {
        self.key = Some(admission.key);
        match &admission.issuer {
            Issuer::Network => {
                self.credential = Some(Credential { kind: NETWORK_TOKEN, name: admission.network.clone() })
            }
            Issuer::Device => self.credential = Some(Credential { kind: DEVICE, name: admission.name.clone() }),
            Issuer::TunnelNode(name) => self.set_tunnel_node(name),
            Issuer::Account(pod, _) => self.set_pod(pod),
            Issuer::Provider(login) => self.set_login(login),
        }
    }
}
