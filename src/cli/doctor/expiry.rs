//! Checks for certificates, tokens and TunnelNodes that have expired or soon will.

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::{ResourceExt, api::ListParams};
use vpc_api::tunnel_node::TunnelNode;
use vpc_auth::{certificates, jwt, token::Token};
use vpc_k8s::{
    Cluster,
    objects::Stored,
    secrets::{
        self, AUTHORITY, CA_CERT, MANAGED, Owner, RELAY_CERTIFICATE, TLS_CERT, TOKEN, WEBHOOK_CERTIFICATE,
        XDS_CERTIFICATE,
    },
};

use super::{Check, Topic};

const TOPIC: Topic = Topic("expiry");
/// The warning period, in seconds. With the usual lifetimes, the manager renews certificates long before it starts.
const SOON: i64 = 7 * 24 * 3600;
const RENEW: &str = "the manager renews it by itself: see that one leads, and read its log";

/// Each entry is a Secret's name, the certificate's key in it, and whether every installation has that Secret.
const CERTIFICATES: [(&str, &str, bool); 4] = [
    (AUTHORITY, CA_CERT, true),
    (RELAY_CERTIFICATE, TLS_CERT, true),
    (XDS_CERTIFICATE, TLS_CERT, false),
    (WEBHOOK_CERTIFICATE, TLS_CERT, false),
];

pub async fn check(cluster: &Cluster, namespace: &str, tunnel_nodes: &[TunnelNode]) -> Vec<Check> {
    let (now, managed) =
        (Timestamp::now().as_second(), ListParams::default().labels(&format!("{}={}", MANAGED.0, MANAGED.1)));
    let mut checks = match cluster.within::<Secret>(namespace).list_those(&managed).await {
        Ok(secrets) => {
            of_certificates(&secrets, now).chain(secrets.iter().filter_map(|secret| of_token(secret, now))).collect()
        }
        Err(error) => vec![TOPIC.unchecked("certificates and tokens", &error)],
    };
    checks.extend(tunnel_nodes.iter().filter_map(|node| of_node(node, now)));
    checks
}

fn of_certificates(secrets: &[Stored<Secret>], now: i64) -> impl Iterator<Item = Check> {
    CERTIFICATES.into_iter().filter_map(move |(name, key, is_required)| {
        let Some(secret) = secrets.iter().find(|secret| secret.name_any() == name) else {
            return is_required.then(|| {
                TOPIC.failed(format!("there is no Secret {name}"), "the manager makes it: see that one leads")
            });
        };
        let subject = format!("the certificate in Secret {name}");
        Some(match secrets::text(secret, key).and_then(|pem| certificates::expiry(&pem)) {
            None => TOPIC.failed(
                format!("{subject} is damaged"),
                "restore the Secret from a backup, and read the manager's log",
            ),
            Some(end) if end <= now => TOPIC.failed(format!("{subject} expired at {}", time(end)), RENEW),
            Some(end) if end <= now + SOON => TOPIC.warning(format!("{subject} expires at {}", time(end)), RENEW),
            Some(end) => TOPIC.passed(format!("{subject} lasts until {}", time(end))),
        })
    })
}

fn of_token(secret: &Stored<Secret>, now: i64) -> Option<Check> {
    let name = secret.name_any();
    let (Owner::TunnelNode, node) = Owner::of(&name)? else { return None };
    let end = jwt::expiry_of(&Token::parse(secrets::text(secret, TOKEN)?)?).filter(|end| *end <= now)?;
    Some(
        TOPIC.failed(
            format!("the token of TunnelNode {node} expired at {}, so no new agent can enrol", time(end)),
            RENEW,
        ),
    )
}

/// An expiring TunnelNode is only a warning, because its owner chose the expiry time.
fn of_node(node: &TunnelNode, now: i64) -> Option<Check> {
    let (name, end) = (node.name_any(), node.spec.expires_at.as_ref()?.0.as_second());
    let message = format!("TunnelNode {name} {} at {}", if end <= now { "expired" } else { "expires" }, time(end));
    (end <= now + SOON)
        .then(|| TOPIC.warning(message, format!("move its spec.expiresAt, or run `kubectl vpc revoke {name}`")))
}

fn time(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}
