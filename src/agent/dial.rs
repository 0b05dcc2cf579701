//! Connects to a relay and performs the join handshake.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use futures::future::{join_all, select_ok};
use rustls::CertificateError;
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{Instant, timeout},
};
use vpc_auth::trust::Basis;
use vpc_protocol::control::connect_path;
use vpc_runtime::retry::Backoff;
use vpc_transport::{
    channel::{Receiver, Sender},
    connect::{self, Failure},
    https_proxy,
    reach::{self, Connector, Unreached},
};
use vpc_types::{key::PublicKey, names::HostPort};

use super::{
    control::{CONNECT_TIMEOUT, Dial, JOIN_TIMEOUT, Joined, Progress},
    credentials::Credentials,
    underlay::Underlay,
};

const NO_ANSWER: &str = "no answer: check --relay, and any firewall on the way";
const FARTHEST: Duration = Duration::from_secs(2);
const REDIAL: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4));

/// A connection on which the relay has accepted the join, with the credentials that were used.
pub struct Dialled {
    pub joined: Joined,
    pub socket: (Sender, Receiver),
    pub credentials: Credentials,
    pub basis: Basis,
}

/// A request for a WebSocket at any of a relay's addresses.
pub struct Request<'a> {
    pub addresses: &'a [HostPort],
    /// The relay that the addresses should lead to, if that is known.
    pub relay: Option<&'a str>,
    pub path: &'a str,
    /// The member's key. With it, the request has a credential, and may be proxied.
    pub caller: Option<PublicKey>,
}

pub struct Opened {
    /// The place in `addresses` of the one that has opened.
    pub place: usize,
    pub tcp_address: SocketAddr,
    pub socket: (Sender, Receiver),
    pub basis: Basis,
}

/// Joins through the first of the dial's addresses that opens.
pub async fn join(mut dial: Dial, credentials: Credentials, underlay: &Underlay) -> anyhow::Result<Dialled> {
    let (path, caller) = (connect_path(dial.handshake.network()), Some(dial.handshake.public_key()));
    let request = Request { addresses: &dial.addresses, relay: dial.relay.as_deref(), path: &path, caller };
    let Opened { place, tcp_address, socket: (mut sender, mut receiver), basis } =
        request.open(&credentials, underlay).await?;
    dial.handshake.ca = Some(basis.fingerprint());
    let exchange = async {
        loop {
            match dial.handshake.receive(receiver.receive().await?, &credentials.presented)? {
                Progress::Wait => {}
                Progress::Send(message) => sender.send(&message).await?,
                Progress::Done(admitted) => return anyhow::Ok(*admitted),
            }
        }
    };
    let admitted = timeout(JOIN_TIMEOUT, exchange).await.ok().context("the join timed out")??;
    let (dialled, udp_addresses) =
        (dial.addresses[place].clone(), underlay.resolve(&admitted.welcome.udp_addresses).await);
    let joined = Joined { admitted, dialled, tcp_address, udp_addresses, spool: Arc::default() };
    Ok(Dialled { joined, socket: (sender, receiver), credentials, basis })
}

impl Request<'_> {
    pub async fn open(&self, credentials: &Credentials, underlay: &Underlay) -> anyhow::Result<Opened> {
        ensure!(!self.addresses.is_empty(), "it has no address: see `kubectl get relays`");
        let open = async |place: usize| {
            let stream = reach(&self.addresses[place], underlay).await?;
            let (tcp_address, caller) =
                (stream.peer_addr()?, self.caller.map(|key| (&credentials.presented.token, key)));
            let upgrade = connect::upgrade(stream, credentials.tls.clone(), self.path, self.relay, caller);
            Ok((tcp_address, timeout(CONNECT_TIMEOUT, upgrade).await.ok().context(NO_ANSWER)?.map_err(explain)?))
        };
        let (place, (tcp_address, socket)) = first_to_open(self.addresses.len(), open).await?;
        let basis = socket.1.certificate.as_ref().and_then(|certificate| credentials.anchors.basis_of(certificate));
        Ok(Opened { place, tcp_address, socket, basis: basis.context("its certificate is not trusted")? })
    }
}

/// Races `count` addresses until one opens or each has failed once. Failed addresses are retried meanwhile: a new
/// relay's node port may refuse briefly, while its pod's address takes the whole timeout to fail from outside the
/// cluster.
async fn first_to_open<T, F: Future<Output = anyhow::Result<T>>>(
    count: usize,
    open: impl Fn(usize) -> F,
) -> anyhow::Result<(usize, T)> {
    let (failed, mut failures) = mpsc::channel(count);
    let attempts = Vec::from_iter((0..count).map(|place| {
        let (open, mut failed, mut backoff) = (&open, Some(failed.clone()), REDIAL);
        async move {
            loop {
                match open(place).await {
                    Ok(opened) => return Ok::<_, Infallible>((place, opened)),
                    Err(problem) => drop(failed.take().map(|failed| failed.try_send(problem))),
                }
                backoff.wait().await;
            }
        }
    }));
    drop(failed);
    let last_failure = async {
        let mut last = anyhow!("there is no address");
        while let Some(problem) = failures.recv().await {
            last = problem;
        }
        last
    };
    tokio::select! {
        Ok(opened) = connect::race(attempts.into_iter()) => Ok(opened),
        problem = last_failure => Err(problem),
    }
}

pub async fn reach(relay: &HostPort, connector: &impl Connector) -> anyhow::Result<TcpStream> {
    let explain = |failure| match failure {
        Unreached::Unresolved => anyhow!("{failure}: check --relay"),
        Unreached::Silent => anyhow!(NO_ANSWER),
        Unreached::Tcp(error) => explain(Failure::Tcp(error)),
    };
    reach::reach(relay, connector, explain).await
}

/// Returns the shortest time that any of a relay's addresses takes to accept a connection. Like a join, it uses
/// `HTTPS_PROXY` if that applies.
pub async fn distance(addresses: Vec<HostPort>, underlay: &Underlay) -> Option<Duration> {
    let measure = async |relay: &HostPort| {
        let Some(proxy) = https_proxy::for_address(relay) else {
            let (resolved, started) = (underlay.resolve(&[relay.as_str()]).await, Instant::now());
            ensure!(!resolved.is_empty());
            let attempts: Vec<_> = resolved.into_iter().map(|one| Box::pin(underlay.connect(vec![one]))).collect();
            timeout(FARTHEST, select_ok(attempts)).await??;
            return Ok(started.elapsed());
        };
        let started = Instant::now();
        timeout(FARTHEST, https_proxy::tunnel(&proxy, relay, underlay)).await??;
        Ok(started.elapsed())
    };
    let measured = join_all(addresses.iter().map(measure).collect::<Vec<_>>()).await;
    measured.into_iter().flatten().min()
}

fn explain(failure: Failure) -> anyhow::Error {
    match failure {
        Failure::Tcp(_) => anyhow!("{failure}: check --relay, and that the relay runs"),
        Failure::Tls(error) => explain_tls(&error),
        Failure::Status(status) if status == 404 => {
            anyhow!("it does not speak version 1 of the protocol: upgrade the agent")
        }
        Failure::Status(status) if status == 503 => {
            anyhow!("it cannot reach a relay that serves this network: see its log")
        }
        Failure::Status(_) => anyhow!("{failure}: see the relay's log"),
        Failure::Upgrade(_) => failure.into(),
    }
}

pub fn explain_tls(error: &io::Error) -> anyhow::Error {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        )) => {
            anyhow!(
                "its certificate has expired or is not valid yet: check this host's clock, and that vpc-manager runs"
            )
        }
        Some(rustls::Error::InvalidCertificate(CertificateError::Revoked)) => {
            anyhow!("its certificate is revoked: check that the relay is yours, and that it reaches the API server")
        }
        Some(rustls::Error::InvalidCertificate(_)) => anyhow!(
            "its certificate is not trusted: --ca-file must hold ca.crt of the network's Secret, a link must be a current one, and a load balancer must pass TLS through"
        ),
        _ => anyhow!("the TLS handshake failed ({error}): check that --relay names a relay"),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;
    use tokio::time::sleep;

    use super::*;

    /// Races an address that never answers against one that refuses until `opens_after`.
    async fn outcome(opens_after: Duration) -> (Result<usize, String>, Duration) {
        let started = Instant::now();
        let open = |place| async move {
            if place == 0 {
                sleep(CONNECT_TIMEOUT).await;
                bail!("no answer");
            }
            ensure!(started.elapsed() >= opens_after, "refused");
            Ok(())
        };
        let opened = first_to_open(2, open).await;
        (opened.map(|(place, ())| place).map_err(|problem| problem.to_string()), started.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_does_not_hold_up_one_that_has_refused() {
        let (opened, took) = outcome(Duration::from_millis(600)).await;
        assert!(opened == Ok(1) && took < Duration::from_secs(2), "{opened:?} after {took:?}");
        let (opened, took) = outcome(Duration::MAX).await;
        assert_eq!((opened, took.as_secs()), (Err("no answer".to_owned()), CONNECT_TIMEOUT.as_secs()));
    }
}
