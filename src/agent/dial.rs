//! Connects to a relay and performs the join handshake.

use std::{convert::Infallible, io, net::SocketAddr, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures::future::{join_all, select_ok};
use rustls::CertificateError;
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{Instant, timeout},
};
use vpc_auth::{
    jwt,
    proof::{MacKey, PrivateKey, Transcript},
    token::Token,
};
use vpc_protocol::control::{self, Credential, Instance, Join, PEER_REMOVAL, POLICY, ToAgent, ToRelay, Welcome};
use vpc_runtime::{
    in_progress::{InProgress, InProgressGuard},
    retry::Backoff,
};
use vpc_transport::connect::{self, Failure, Receiver, Sender};
use vpc_types::{
    address::{Index, Ranges},
    credential::{NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE},
    names::HostPort,
};

use super::{
    config::{Config, Declared},
    credentials::Credentials,
    https_proxy,
    pod::Presented,
    routes::RouteOptions,
    state::State,
    underlay::Underlay,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const NO_ANSWER: &str = "no answer: check --relay, and any firewall on the way";
const FARTHEST: Duration = Duration::from_secs(2);
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const REDIAL: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4));

/// A connection on which the relay has accepted the join.
pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
    pub join_result: JoinResult,
}

pub struct JoinResult {
    pub relay: String,
    pub welcome: Welcome,
    pub binding_key: MacKey,
    pub dialled: HostPort,
    pub tcp_address: SocketAddr,
    pub udp_addresses: Vec<SocketAddr>,
    /// The source address of our UDP packets, as the relay sees it.
    pub observed: Option<SocketAddr>,
    pub ca_file: String,
    pub presented: Presented,
    _only_one: InProgressGuard<String>,
}

impl JoinResult {
    pub fn address(&self) -> (Ranges, Index) {
        (self.welcome.ranges, self.welcome.index)
    }
}

/// The agent has already joined this relay. A second join would replace the first.
#[derive(Debug, thiserror::Error)]
#[error("that relay is joined already")]
pub struct Joined;

/// The inputs of one join attempt. The credentials are read again for each attempt.
pub struct JoinAttempt {
    credentials: Credentials,
    network: String,
    declared: Declared,
    routing: RouteOptions,
    key: PrivateKey,
    instance: Instance,
    joined: InProgress<String>,
    underlay: Underlay,
}

impl JoinAttempt {
    pub fn new(
        config: &Config,
        state: &State,
        instance: Instance,
        joined: &InProgress<String>,
        underlay: Underlay,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            credentials: Credentials::read(&config.credential_files, Some(state))?,
            network: config.network.clone(),
            declared: config.declared.clone(),
            routing: config.routing.clone(),
            key: state.key.clone(),
            instance,
            joined: joined.clone(),
            underlay,
        })
    }

    /// Joins through the first of `addresses` that opens. `wanted` names the relay that they should lead to, if known.
    pub async fn join(self, wanted: Option<&str>, addresses: &[HostPort]) -> anyhow::Result<Connection> {
        ensure!(!addresses.is_empty(), "it has no address: see `kubectl get relays`");
        let opened = first_to_open(addresses.len(), |place| self.open(wanted, &addresses[place])).await;
        let (place, (tcp_address, mut sender, mut receiver)) = opened?;
        let exchange = async {
            let mut challenged = None;
            loop {
                match receiver.receive().await? {
                    ToAgent::Challenge { relay, key, .. } if challenged.is_none() => {
                        let ticket = self.joined.take(relay.clone(), 1).ok_or(Joined)?;
                        let (network, agent) = (&self.network, self.key.public());
                        let keys = Transcript { network, relay: &relay, challenge: key, agent }.as_agent(&self.key)?;
                        sender.send(&ToRelay::Join(Box::new(self.request(keys.proof())))).await?;
                        challenged = Some((relay, keys.binding, ticket));
                    }
                    ToAgent::Welcome(welcome) => {
                        return Ok((challenged.context("the relay sent no challenge")?, welcome));
                    }
                    ToAgent::Refused(refusal) => bail!(refusal),
                    _ => {}
                }
            }
        };
        let ((relay, binding_key, _only_one), welcome) =
            timeout(JOIN_TIMEOUT, exchange).await.ok().context("the join timed out")??;
        // If no address resolves, data goes over the WebSocket.
        let udp_addresses = self.underlay.resolve(&welcome.udp_addresses).await;
        let Credentials { presented, ca_file, .. } = self.credentials;
        let join_result = JoinResult {
            relay,
            welcome,
            binding_key,
            dialled: addresses[place].clone(),
            tcp_address,
            udp_addresses,
            observed: None,
            ca_file,
            presented,
            _only_one,
        };
        Ok(Connection { sender, receiver, join_result })
    }

    async fn open(&self, wanted: Option<&str>, address: &HostPort) -> anyhow::Result<(SocketAddr, Sender, Receiver)> {
        let stream = reach(address, &self.underlay).await?;
        let (tcp_address, path) = (stream.peer_addr()?, control::connect_path(&self.network));
        let caller = Some((&self.credentials.presented.token, self.key.public()));
        let upgraded =
            timeout(CONNECT_TIMEOUT, connect::upgrade(stream, self.credentials.tls.clone(), &path, wanted, caller))
                .await;
        let (sender, receiver) = upgraded.ok().context(NO_ANSWER)?.map_err(explain)?;
        Ok((tcp_address, sender, receiver))
    }

    fn request(&self, proof: String) -> Join {
        let (Declared { name, labels, zone, node_name }, presented) =
            (self.declared.clone(), &self.credentials.presented);
        Join {
            credential: credential(&presented.token),
            public_key: self.key.public(),
            proof,
            name,
            labels,
            pod_labels: presented.pod_labels.clone(),
            routes: self.routing.own.iter().map(ToString::to_string).collect(),
            uses_routers: self.routing.uses_routers(),
            zone,
            node_name,
            capabilities: [PEER_REMOVAL, POLICY].map(str::to_owned).into(),
            standby: true,
            instance: Some(self.instance),
        }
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

/// Opens a TCP connection to the relay, through `HTTPS_PROXY` if that applies. If the proxy fails, it tries a direct
/// connection, since the variable may be meant for other programs and point at this agent's own proxy.
async fn reach(relay: &HostPort, underlay: &Underlay) -> anyhow::Result<TcpStream> {
    let direct = async {
        let addresses = underlay.resolve(&[relay.as_str()]).await;
        ensure!(!addresses.is_empty(), "its name does not resolve: check --relay");
        let connected = timeout(CONNECT_TIMEOUT, underlay.connect(addresses)).await.ok().context(NO_ANSWER)?;
        connected.map_err(|error| explain(Failure::Tcp(error)))
    };
    let Some(proxy) = https_proxy::for_address(relay) else { return direct.await };
    match timeout(CONNECT_TIMEOUT, https_proxy::tunnel(&proxy, relay, underlay))
        .await
        .ok()
        .context("no answer")
        .flatten()
    {
        Ok(stream) => Ok(stream),
        Err(problem) => {
            direct.await.with_context(|| format!("HTTPS_PROXY fails ({problem:#}), and so does going without"))
        }
    }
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

fn credential(token: &Token) -> Credential {
    let kind = match jwt::is_jwt(token) {
        true if jwt::is_from_kubernetes(token) => SERVICE_ACCOUNT,
        true => TUNNEL_NODE,
        false => NETWORK_TOKEN,
    };
    Credential { kind: kind.to_owned(), token: Some(token.clone()) }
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

fn explain_tls(error: &io::Error) -> anyhow::Error {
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
            "its certificate is not trusted: --ca-file must hold ca.crt of the network's Secret, and a load balancer must pass TLS through"
        ),
        _ => anyhow!("the TLS handshake failed ({error}): check that --relay names a relay"),
    }
}

#[cfg(test)]
mod tests {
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
