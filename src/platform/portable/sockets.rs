//! Lists the host's sockets with their processes. macOS shows a user only their own.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use listeners::{Listener, SocketState};
use parking_lot::Mutex;
use vpc_types::transport::Protocol;

use crate::ports::Backlog;

/// Listing the sockets takes milliseconds, so a list serves for this long where a packet may ask for it.
pub const REUSED_FOR: Duration = Duration::from_millis(250);

static LATEST: Mutex<Option<(Instant, Arc<[Listener]>)>> = Mutex::new(None);

/// Returns the addresses at which servers listen.
pub fn listeners(protocol: Protocol) -> Vec<SocketAddr> {
    let all = all(REUSED_FOR).unwrap_or_default();
    let listens = |socket: &&Listener| protocol != Protocol::Tcp || socket.state == SocketState::Listen;
    all.iter().filter(|socket| is_of(socket, protocol)).filter(listens).map(|socket| socket.socket).collect()
}

/// Returns nothing, since these systems do not show their sockets' queues.
pub fn backlogs(_: Protocol) -> Vec<Backlog> {
    Vec::new()
}

/// Returns the sockets as they were at most `age` ago.
pub fn all(age: Duration) -> io::Result<Arc<[Listener]>> {
    let mut latest = LATEST.lock();
    if let Some((_, sockets)) = latest.as_ref().filter(|(taken, _)| taken.elapsed() < age) {
        return Ok(sockets.clone());
    }
    let sockets = listeners::get_all().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(latest.insert((Instant::now(), sockets.into_iter().collect())).1.clone())
}

pub fn is_of(socket: &Listener, protocol: Protocol) -> bool {
    (socket.protocol == listeners::Protocol::TCP) == (protocol == Protocol::Tcp)
}
