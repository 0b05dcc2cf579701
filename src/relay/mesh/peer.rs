//! The state of the direct link and the transit link to one other relay. It does no I/O.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::{
    link::Link,
    outage::{LinkState, Outage},
};

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub const UDP_TIMEOUT: Duration = Duration::from_secs(8);
/// A transit link is given up sooner than a direct one, since another relay may offer a better one.
const TRANSIT_TIMEOUT: Duration = Duration::from_secs(3);
/// A transit link is opened once the direct one has failed for this long, and closed once it has worked for twice that.
pub const TRANSIT_AFTER: Duration = Duration::from_secs(1);

/// Identifies a dial, and the connection that it opens.
pub type ConnectionId = u64;

pub struct Peer {
    /// This is `None` once the Relay object is gone.
    pub addresses: Option<Vec<String>>,
    pub direct: Slot,
    pub transit: Slot,
    pub state: LinkState,
    pub outage: Outage,
    /// When the direct link last worked, or else when the relay became known.
    pub last_direct: Instant,
    /// The same, for either link.
    pub last_reached: Instant,
    pub log_once: LogOnce,
}

/// One connection at a time, which is opened again whenever it ends.
pub struct Slot {
    /// The dial or connection, and when the dial began.
    pub connection: Option<(ConnectionId, Instant)>,
    pub link: Option<Link>,
    pub through: Vec<String>,
    pub backoff: Backoff,
    pub not_before: Instant,
}

impl Slot {
    pub fn new(now: Instant) -> Self {
        Self { connection: None, link: None, through: Vec::new(), backoff: RECONNECT, not_before: now }
    }

    pub fn holds(&self, id: ConnectionId) -> bool {
        self.connection.is_some_and(|(own, _)| own == id)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.connection.is_none() && now >= self.not_before
    }

    pub fn working(&self) -> Option<&Link> {
        self.link.as_ref().filter(|link| link.works_since.is_some())
    }

    /// Returns for how long the dial has gone unanswered, or the open link has had no answer over UDP.
    fn silence(&self, now: Instant) -> Duration {
        let since = self.link.as_ref().map(|link| link.last_worked).or(self.connection.map(|(_, started)| started));
        since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl Peer {
    pub fn new(now: Instant) -> Self {
        Self {
            addresses: None,
            direct: Slot::new(now),
            transit: Slot::new(now),
            state: LinkState::NoConnection("no answer".to_owned()),
            outage: Outage::default(),
            last_direct: now,
            last_reached: now,
            log_once: LogOnce::default(),
        }
    }

    /// Returns the connections that must end, each with the reason.
    pub fn failures(&self, now: Instant) -> impl Iterator<Item = (ConnectionId, anyhow::Error)> + use<> {
        let direct = match &self.direct.link {
            None if self.direct.silence(now) >= CONNECT_TIMEOUT => Some(anyhow!("no answer")),
            Some(link) if self.direct.silence(now) >= UDP_TIMEOUT => {
                Some(anyhow!("no answer over UDP: allow it to {}", link.address))
            }
            Some(link) if self.addresses.as_ref().is_some_and(|listed| !listed.contains(&link.address)) => {
                Some(anyhow!("it has a new address"))
            }
            _ => None,
        };
        let is_needless = self
            .direct
            .link
            .as_ref()
            .and_then(|link| link.works_since)
            .is_some_and(|since| now - since >= 2 * TRANSIT_AFTER);
        let has_failed = self.transit.silence(now) >= TRANSIT_TIMEOUT;
        let transit =
            self.transit.connection.filter(|_| is_needless || has_failed).map(|(id, _)| (id, anyhow!("closed")));
        self.direct.connection.map(|(id, _)| id).zip(direct).into_iter().chain(transit)
    }
}
