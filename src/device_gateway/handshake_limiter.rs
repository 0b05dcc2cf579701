//! Limits strangers' handshakes as WireGuard specifies: under load a sender must return a cookie, which proves its
//! address, and each address is then limited. It does no I/O.
//!
//! Only handshakes that turn out to be no device's count as load, so devices that all return at once are not slowed.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use boringtun::noise::{Packet, TunnResult, rate_limiter::RateLimiter};
use ipnet::Ipv6Net;
use vpc_types::key::PublicKey;

/// This is Linux's limit for one address: 20 a second, after a burst of 5.
const INTERVAL: Duration = Duration::from_millis(50);
const BURST: u32 = 5;
/// The gateway is under load once all strangers together have exceeded that rate by this many.
const BURST_OF_ALL: u32 = 20;
const LOAD_LASTS: Duration = Duration::from_secs(1);
const MAX_SOURCES: usize = 8192;

pub enum Verdict<'a, 'b> {
    Pass(Packet<'a>),
    /// The sender gets this cookie, and must try again with it.
    Cookie(&'b [u8]),
    Limited,
    Invalid,
}

/// Whom a handshake is charged to. A connected device is told apart by its port, since a NAT or a node port may give it
/// the same address as a stranger.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Device(SocketAddr),
    Stranger(IpAddr),
}

pub struct HandshakeLimiter {
    /// This checks only that the sender knows the gateways' public key.
    pub without_cookie: Arc<RateLimiter>,
    with_cookie: RateLimiter,
    /// The times by which all sources together, and each one, will have paid off their failed handshakes.
    debt_of_all: Instant,
    debts: HashMap<Source, Instant>,
    is_loaded_until: Instant,
}

impl Source {
    pub fn new(address: SocketAddr, is_device: bool) -> Self {
        match address.ip() {
            _ if is_device => Self::Device(address),
            IpAddr::V6(address) => Self::Stranger(Ipv6Net::new_assert(address, 64).network().into()),
            address => Self::Stranger(address),
        }
    }
}

impl HandshakeLimiter {
    pub fn new(key: PublicKey, now: Instant) -> Self {
        let [without_cookie, with_cookie] = [u64::MAX, 0].map(|limit| RateLimiter::new(&key.0.into(), limit));
        Self {
            without_cookie: Arc::new(without_cookie),
            with_cookie,
            debt_of_all: now,
            debts: HashMap::new(),
            is_loaded_until: now,
        }
    }

    /// Decides whether a handshake message is worth its elliptic-curve work. `room` must hold a cookie reply.
    pub fn check<'a, 'b>(
        &self,
        (from, source): (IpAddr, Source),
        message: &'a [u8],
        room: &'b mut [u8],
        now: Instant,
    ) -> Verdict<'a, 'b> {
        let is_loaded = now < self.is_loaded_until;
        let is_over_limit = || match self.debts.get(&source) {
            Some(debt) => *debt >= now + INTERVAL * BURST,
            None => self.debts.len() >= MAX_SOURCES && matches!(source, Source::Stranger(_)),
        };
        match if is_loaded { &self.with_cookie } else { &self.without_cookie }.verify_packet(Some(from), message, room)
        {
            Ok(_) if is_loaded && is_over_limit() => Verdict::Limited,
            Ok(packet) => Verdict::Pass(packet),
            Err(TunnResult::WriteToNetwork(cookie)) => Verdict::Cookie(cookie),
            Err(_) => Verdict::Invalid,
        }
    }

    /// Records that a message which has passed was no device's.
    pub fn charge(&mut self, source: Source, now: Instant) {
        // Without a cookie the address may be forged, and its real owner must not pay.
        if now < self.is_loaded_until {
            let debt = self.debts.entry(source).or_insert(now);
            *debt = now.max(*debt) + INTERVAL;
        }
        let limit = now + INTERVAL * BURST_OF_ALL;
        self.debt_of_all = (now.max(self.debt_of_all) + INTERVAL).min(limit);
        if self.debt_of_all == limit {
            self.is_loaded_until = now + LOAD_LASTS;
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.debts.retain(|_, debt| *debt > now);
    }
}

#[cfg(test)]
mod tests {
    use boringtun::noise::Tunn;
    use vpc_auth::proof::PrivateKey;

    use super::*;

    #[test]
    fn a_flood_gets_cookies_and_then_twenty_handshakes_a_second_and_others_still_pass() {
        let (gateway, start) = (PrivateKey::generate().public(), Instant::now());
        let mut limiter = HandshakeLimiter::new(gateway, start);
        let mut attempt = |tunnel: &mut Tunn, last: u8, now, is_stranger: bool| {
            let (mut buffer, mut room, from) = ([0; 148], [0; 64], SocketAddr::from(([192, 0, 2, last], 7)));
            let TunnResult::WriteToNetwork(message) = tunnel.format_handshake_initiation(&mut buffer, true) else {
                panic!()
            };
            match limiter.check((from.ip(), Source::new(from, false)), message, &mut room, now) {
                Verdict::Pass(_) => {
                    is_stranger.then(|| limiter.charge(Source::new(from, false), now));
                    "pass"
                }
                Verdict::Cookie(cookie) => {
                    assert!(matches!(tunnel.decapsulate(None, cookie, &mut [0; 148]), TunnResult::Done));
                    "cookie"
                }
                Verdict::Limited => "limited",
                Verdict::Invalid => "invalid",
            }
        };
        let [mut stranger, mut device, mut lost] = [gateway, gateway, PrivateKey::generate().public()]
            .map(|key| Tunn::new(PrivateKey::generate().0, key.0.into(), None, None, 1, None));
        assert_eq!(attempt(&mut lost, 3, start, true), "invalid");
        assert!((0..100).all(|_| attempt(&mut device, 2, start, false) == "pass"));
        let flood =
            Vec::from_iter((0..400).map(|n| attempt(&mut stranger, 1, start + Duration::from_millis(n * 5), true)));
        let count = |flood: &[&str], result| flood.iter().filter(|it| **it == result).count();
        assert_eq!((count(&flood, "cookie"), count(&flood[200..], "pass")), (1, 20));
        let later = start + Duration::from_secs(2);
        assert_eq!([(); 2].map(|()| attempt(&mut device, 2, later, false)), ["cookie", "pass"]);
    }
}
