//! Finds out whether a socket of this host belongs to a process of our own user.

use std::{
    fmt, io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, Uid, UpdateKind};
use vpc_types::transport::{Family, Protocol};

use super::sockets::{self, REUSED_FOR, Socket, State};

pub const IS_OWNER_LOOKUP_SLOW: bool = true;

const MAX_REMEMBERED: usize = 16;

pub struct SocketOwners {
    own: Uid,
    /// The UDP clients that were looked up within `REUSED_FOR`.
    recent: Vec<(SocketAddr, User, Instant)>,
}

/// Other users' sockets may be hidden, so they cannot be told apart from those that have been closed.
#[derive(Clone, Debug, PartialEq)]
pub enum User {
    Own,
    Unknown,
}

impl SocketOwners {
    pub fn open() -> io::Result<Self> {
        let own = user_of_process(std::process::id()).ok_or_else(|| io::Error::other("this process has no user"))?;
        Ok(Self { own, recent: Vec::new() })
    }

    pub fn own_user(&self) -> User {
        User::Own
    }

    /// Returns the user whose socket is at `client`. It is never `None`, which would stand for a closed socket.
    pub fn user_of(&mut self, protocol: Protocol, client: SocketAddr, _server: SocketAddr) -> io::Result<Option<User>> {
        if protocol == Protocol::Tcp {
            return self.look_up(protocol, client, Duration::ZERO).map(Some);
        }
        self.recent.retain(|(.., at)| at.elapsed() < REUSED_FOR);
        if let Some((_, user, _)) = self.recent.iter().find(|(known, ..)| *known == client) {
            return Ok(Some(user.clone()));
        }
        // A new client needs a new list, but a flood of them must not keep the packet thread listing sockets.
        let has_room = self.recent.len() < MAX_REMEMBERED;
        let user = self.look_up(protocol, client, if has_room { Duration::ZERO } else { REUSED_FOR })?;
        self.recent.extend(has_room.then(|| (client, user.clone(), Instant::now())));
        Ok(Some(user))
    }

    fn look_up(&self, protocol: Protocol, client: SocketAddr, age: Duration) -> io::Result<User> {
        let address = client.ip().to_canonical();
        // A wildcard socket of the other family does not keep another user from the client's address.
        let addresses = [address, Family::of(address).everything().addr()];
        let state = if protocol == Protocol::Tcp { State::Connected } else { State::Bound };
        let is_client = |socket: &&Socket| {
            (socket.protocol, socket.local.port()) == (protocol, client.port())
                && socket.state == state
                && addresses.contains(&socket.local.ip().to_canonical())
        };
        let all = sockets::all(age)?;
        let mut users = all.iter().filter(is_client).map(|socket| user_of_process(socket.process)).peekable();
        let is_own = users.peek().is_some() && users.all(|user| user.as_ref() == Some(&self.own));
        Ok(if is_own { User::Own } else { User::Unknown })
    }
}

impl User {
    pub fn is_root(&self) -> bool {
        false
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Own => "the agent's user",
            Self::Unknown => "another user, or a program that has closed its socket",
        })
    }
}

pub fn user_of_process(id: u32) -> Option<Uid> {
    let (mut system, id) = (System::new().ok()?, Pid::from_u32(id));
    let only_user = ProcessRefreshKind::nothing().with_user(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, only_user);
    system.process(id)?.user_id().cloned()
}
