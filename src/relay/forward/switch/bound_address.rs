//! The UDP address that a member or a relay has proved to be its own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vpc_auth::proof::MacKey;
use vpc_platform::packets::udp::Path;
use vpc_protocol::datagram::{Binding, Cookie, Type};

use super::DropReason;

pub struct BoundAddress {
    key: MacKey,
    last_counter: AtomicU64,
    pub path: Option<Path>,
}

impl BoundAddress {
    pub fn new(key: MacKey) -> Self {
        Self { key, last_counter: AtomicU64::new(0), path: None }
    }

    pub fn last_counter(&self) -> u64 {
        self.last_counter.load(Relaxed)
    }

    pub fn open(&self, bind: &[u8]) -> Result<Binding, DropReason> {
        let request = Binding::open(bind, &self.key).ok_or(DropReason::BadBinding)?;
        (request.counter > self.last_counter()).then_some(request).ok_or(DropReason::ReplayedBinding)
    }

    pub fn covers(&self, from: Path) -> bool {
        self.path.is_some_and(|bound| bound.remote == from.remote)
    }

    /// Overwrites a Bind from the address that is bound already with its reply. That changes nothing but the counter.
    pub fn confirm(&self, datagram: &mut [u8]) -> Result<(), DropReason> {
        let request = self.open(datagram)?;
        if self.last_counter.fetch_max(request.counter, Relaxed) >= request.counter {
            return Err(DropReason::ReplayedBinding);
        }
        datagram.copy_from_slice(&bound(request).seal(&self.key));
        Ok(())
    }

    /// Overwrites a Bind with its reply. A new address is bound only after it has returned a cookie that was sent to it.
    pub fn answer(&mut self, from: Path, datagram: &mut [u8], cookie_key: &MacKey) -> Result<(), DropReason> {
        let request = self.open(datagram)?;
        *self.last_counter.get_mut() = request.counter;
        let cookie = || cookie_key.tag(format!("{} {}", request.session, from.remote).as_bytes());
        let reply = if self.path == Some(from) || request.cookie == cookie() {
            self.path = Some(from);
            bound(request)
        } else {
            Binding { kind: Type::Challenge, cookie: cookie(), ..request }
        };
        datagram.copy_from_slice(&reply.seal(&self.key));
        Ok(())
    }
}

fn bound(request: Binding) -> Binding {
    Binding { kind: Type::Bound, cookie: Cookie::default(), ..request }
}
