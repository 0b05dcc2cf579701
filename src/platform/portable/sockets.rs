//! Lists the host's sockets with their processes. macOS shows a user only their own.

#[cfg_attr(windows, path = "sockets/windows.rs")]
mod table;

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use vpc_types::transport::Protocol;

use crate::ports::Backlog;

/// Listing the sockets takes milliseconds, so a list serves for this long where a packet may ask for it.
pub const REUSED_FOR: Duration = Duration::from_millis(250);

static LATEST: Mutex<Option<(Instant, Arc<[Socket]>)>> = Mutex::new(None);

pub struct Socket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub state: State,
    pub process: u32,
}

#[derive(PartialEq)]
pub enum State {
    /// A UDP socket, or a TCP listener.
    Bound,
    /// A TCP connection that the other end has not closed.
    Connected,
    Other,
}

/// Returns the addresses at which servers listen.
pub fn listeners(protocol: Protocol) -> Vec<SocketAddr> {
    let all = all(REUSED_FOR).unwrap_or_default();
    all.iter().filter(|it| it.protocol == protocol && it.state == State::Bound).map(|socket| socket.local).collect()
}

/// Returns nothing, since these systems do not show their sockets' queues.
pub fn backlogs(_: Protocol) -> Vec<Backlog> {
    Vec::new()
}

/// Returns the sockets as they were at most `age` ago.
pub fn all(age: Duration) -> io::Result<Arc<[Socket]>> {
    if let Some((_, sockets)) = LATEST.lock().as_ref().filter(|(taken, _)| taken.elapsed() < age) {
        return Ok(sockets.clone());
    }
    let sockets = Arc::from(table::read()?);
    Ok(LATEST.lock().insert((Instant::now(), sockets)).1.clone())
}
