//! Finds out whether a socket of this host belongs to a process of our own user.

use std::{
    fmt, io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use listeners::{Listener, SocketState};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, Uid, UpdateKind};
use vpc_types::transport::Protocol;

use super::sockets::{self, REUSED_FOR};

/// A client is in one of these states until its server closes the connection.
const CLIENT_STATES: [SocketState; 3] = [SocketState::Established, SocketState::FinWait1, SocketState::FinWait2];
const MAX_REMEMBERED: usize = 256;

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
            return self.look_up(protocol, client).map(Some);
        }
        self.recent.retain(|(.., at)| at.elapsed() < REUSED_FOR);
        if let Some((_, user, _)) = self.recent.iter().find(|(known, ..)| *known == client) {
            return Ok(Some(user.clone()));
        }
        let user = self.look_up(protocol, client)?;
        if self.recent.len() < MAX_REMEMBERED {
            self.recent.push((client, user.clone(), Instant::now()));
        }
        Ok(Some(user))
    }

    fn look_up(&self, protocol: Protocol, client: SocketAddr) -> io::Result<User> {
        let is_client = |socket: &&Listener| {
            let address = socket.socket.ip().to_canonical();
            (socket.socket.port() == client.port() && sockets::is_of(socket, protocol))
                && (address == client.ip().to_canonical() || address.is_unspecified())
                && (protocol != Protocol::Tcp || CLIENT_STATES.contains(&socket.state))
        };
        let all = sockets::all(Duration::ZERO)?;
        let mut users = all.iter().filter(is_client).map(|socket| user_of_process(socket.process.pid)).peekable();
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

fn user_of_process(id: u32) -> Option<Uid> {
    let (mut system, id) = (System::new().ok()?, Pid::from_u32(id));
    let only_user = ProcessRefreshKind::nothing().with_user(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, only_user);
    system.process(id)?.user_id().cloned()
}
