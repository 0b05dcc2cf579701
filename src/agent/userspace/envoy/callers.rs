//! Knows the member behind each connection to Envoy, and follows what policies let it reach.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use vpc_auth::{jwt::IdentityKey, token::Token};
use vpc_protocol::envoy::Caller;

use crate::dns::Resolver;

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A change counts if it is still there after this long, since one `kubectl apply` passes through several states.
const SETTLING_TIME: Duration = Duration::from_millis(400);
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A caller is followed for this long after its last connection, so that its next one need not wait for a relay.
const IDLE_TIME: Duration = Duration::from_secs(30);

/// A connection is known by its client and the Proxy's port.
type ConnectionId = (SocketAddr, u16);

/// Its tables have an entry for each connection and for each peer, both of which are limited.
pub struct Callers {
    key_file: PathBuf,
    followed: Mutex<HashMap<IpAddr, watch::Sender<Option<Caller>>>>,
    connections: Mutex<HashMap<ConnectionId, Weak<Connection>>>,
}

pub struct Connection {
    id: ConnectionId,
    /// The client, and the address that it has connected to.
    pub ends: [SocketAddr; 2],
    callers: Arc<Callers>,
    caller: watch::Receiver<Option<Caller>>,
    /// The backends that its requests have gone to.
    backends: Mutex<HashSet<u64>>,
    /// The latest token, with what it says and when it was signed.
    token: Mutex<Option<(String, Caller, i64, Token)>>,
}

impl Callers {
    pub fn new(key_file: PathBuf) -> Arc<Self> {
        Arc::new(Self { key_file, followed: Mutex::default(), connections: Mutex::default() })
    }

    /// Returns `None` unless a relay says who the client is.
    pub async fn admit(
        self: &Arc<Self>,
        [client, server]: [SocketAddr; 2],
        resolver: &Resolver,
    ) -> Option<(Arc<Connection>, Caller)> {
        let start = || {
            let known = watch::Sender::new(None);
            tokio::spawn(self.clone().follow(client.ip(), known.clone(), resolver.clone()));
            known
        };
        let mut known = self.followed.lock().entry(client.ip()).or_insert_with(start).subscribe();
        let caller = timeout(FIRST_ANSWER_TIMEOUT, known.wait_for(Option::is_some)).await.ok()?.ok()?.clone()?;
        let (id, (backends, token)) = ((client, server.port()), Default::default());
        let connection =
            Arc::new(Connection { id, ends: [client, server], callers: self.clone(), caller: known, backends, token });
        self.connections.lock().insert(id, Arc::downgrade(&connection));
        Some((connection, caller))
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Arc<Connection>> {
        self.connections.lock().get(&id)?.upgrade()
    }

    /// A caller that no relay describes stays as it was. If it has left or lost all access, the firewall ends its traffic.
    async fn follow(self: Arc<Self>, address: IpAddr, known: watch::Sender<Option<Caller>>, resolver: Resolver) {
        let (mut pending, mut last_used) = (None, Instant::now());
        loop {
            let answer = resolver.ask_relay(address.to_string()).await.and_then(|answer| Some(*answer.caller?));
            let news = answer.filter(|answer| known.borrow().as_ref() != Some(answer));
            if news.is_some() && (known.borrow().is_none() || pending.is_some()) {
                known.send_replace(news);
                pending = None;
            } else {
                pending = news;
            }
            let is_settled = pending.is_none() && known.borrow().is_some();
            sleep(if is_settled { RECHECK_INTERVAL } else { SETTLING_TIME }).await;
            let mut followed = self.followed.lock();
            if known.receiver_count() > 0 {
                last_used = Instant::now();
            } else if last_used.elapsed() >= IDLE_TIME {
                followed.remove(&address);
                return;
            }
        }
    }
}

impl Connection {
    /// Returns the caller, and whether it may send a request to the backend.
    pub async fn authorize(&self, backend: u64) -> Option<(Caller, bool)> {
        // Envoy may have a new route before the relay's next answer tells of it.
        let is_listed =
            |known: &Option<Caller>| known.as_ref().is_some_and(|caller| caller.may_reach(backend).is_some());
        drop(timeout(FIRST_ANSWER_TIMEOUT, self.caller.clone().wait_for(is_listed)).await);
        // The borrow keeps a change from coming between the check and the record.
        let known = self.caller.borrow();
        let is_allowed = known.as_ref()?.may_reach(backend) == Some(true);
        self.backends.lock().extend(is_allowed.then_some(backend));
        Some((known.clone()?, is_allowed))
    }

    /// Resolves when the caller has lost a backend that it may still have a stream or a WebSocket to.
    pub async fn until_forbidden(&self) {
        let has_lost =
            |caller: &Caller| self.backends.lock().iter().any(|backend| caller.may_reach(*backend) == Some(false));
        self.caller.clone().wait_for(|known| known.as_ref().is_some_and(has_lost)).await.ok();
    }

    /// Returns a token for the host, with at least half of its lifetime left.
    pub fn token(&self, caller: &Caller, host: &str, now: i64) -> anyhow::Result<Token> {
        let mut latest = self.token.lock();
        if let Some((for_host, of_caller, signed, token)) = &*latest
            && (for_host.as_str(), of_caller) == (host, caller)
            && (0..IdentityKey::TOKEN_LIFETIME / 2).contains(&(now - signed))
        {
            return Ok(token.clone());
        }
        let path = &self.callers.key_file;
        let read = || anyhow::Ok(serde_json::from_slice::<IdentityKey>(&std::fs::read(path)?)?);
        let key = read().with_context(|| format!("cannot use the key in {}", path.display()))?;
        let token = key.sign(&caller.name, caller.user.as_deref(), host, now)?;
        *latest = Some((host.to_owned(), caller.clone(), now, token.clone()));
        Ok(token)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A client may have used its port again already.
        let mut connections = self.callers.connections.lock();
        if connections.get(&self.id).is_some_and(|listed| listed.strong_count() == 0) {
            connections.remove(&self.id);
        }
    }
}
