//! Decides which local users a listener serves.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::Arc,
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use vpc_platform::ports::{IS_OWNER_LOOKUP_SLOW, SocketOwners, User};
use vpc_runtime::logging::LogOnce;
use vpc_types::transport::Protocol;

pub enum Clients {
    /// The listener serves anybody who can reach it.
    All,
    OwnUser(OwnUser),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Proxy,
    /// A forwarded port has one destination, and its clients need no reply. So it also accepts data that a program sent
    /// just before it exited, which has no owner any more and would otherwise be lost. It also serves root.
    Forward,
}

pub struct OwnUser {
    user: User,
    kind: Kind,
    server: SocketAddr,
    /// Error messages suggest this flag, which would serve every user.
    cure: String,
    owners: Arc<Mutex<SocketOwners>>,
    /// Slow lookups take turns, so that a burst of clients does not start a thread for each.
    turn: tokio::sync::Mutex<()>,
    log_once: Mutex<LogOnce>,
}

impl Clients {
    /// Restricts a listener to this process's user. Fails if the kernel cannot report a socket's owner, since every
    /// client would then be refused.
    pub fn own_user(kind: Kind, protocol: Protocol, server: SocketAddr, cure: String) -> anyhow::Result<Self> {
        let open = || {
            let mut owners = SocketOwners::open()?;
            let found = user_of_new_socket(&mut owners, protocol)?;
            ensure!(found == Some(owners.own_user()), "it has no sock_diag for {protocol:?}");
            Ok(owners)
        };
        let owners = open().with_context(|| {
            format!("the kernel does not say which user connects to {server}; to serve every user, pass {cure}")
        })?;
        let user = owners.own_user();
        Ok(Self::OwnUser(OwnUser {
            user,
            kind,
            server,
            cure,
            owners: Arc::new(owners.into()),
            turn: Default::default(),
            log_once: Mutex::default(),
        }))
    }

    /// Checks the user of a TCP client. A refusal is logged, and its text is meant for the client.
    pub async fn admit_stream(&self, stream: &tokio::net::TcpStream) -> Result<(), String> {
        let Self::OwnUser(own) = self else { return Ok(()) };
        let client = stream.peer_addr().map_err(|error| error.to_string())?;
        // A failed lookup must not be mistaken for a closed socket.
        let user = own.user_of_stream(client).await.map_err(|error| error.to_string())?;
        // After a reset, another user's socket may have taken the port that we looked up.
        own.admit(user.filter(|_| stream.peer_addr().is_ok()))
    }

    /// Returns whether the sender is served. A port's owner can change at any time, so each datagram is checked.
    pub fn admits_datagram(&self, client: SocketAddr) -> bool {
        let Self::OwnUser(own) = self else { return true };
        let user = own.owners.lock().user_of(Protocol::Udp, client, own.server);
        user.is_ok_and(|user| own.admit(user).is_ok())
    }

    /// Returns whether the client may get a reply. It logs nothing, since the client may simply have exited.
    pub fn admits_reply(&self, client: SocketAddr) -> bool {
        let Self::OwnUser(own) = self else { return true };
        own.user_of(Protocol::Udp, client).is_some_and(|client| own.serves(&client))
    }
}

impl OwnUser {
    async fn user_of_stream(&self, client: SocketAddr) -> io::Result<Option<User>> {
        let (owners, server) = (self.owners.clone(), self.server);
        let look_up = move || owners.lock().user_of(Protocol::Tcp, client, server);
        if !IS_OWNER_LOOKUP_SLOW {
            return look_up();
        }
        let _turn = self.turn.lock().await;
        tokio::task::spawn_blocking(look_up).await?
    }

    fn user_of(&self, protocol: Protocol, client: SocketAddr) -> Option<User> {
        self.owners.lock().user_of(protocol, client, self.server).ok().flatten()
    }

    fn serves(&self, client: &User) -> bool {
        *client == self.user || client.is_root() && self.kind == Kind::Forward
    }

    fn admit(&self, client: Option<User>) -> Result<(), String> {
        let Self { user, server, cure, .. } = self;
        let who = match client {
            Some(client) if self.serves(&client) => return Ok(()),
            None if self.kind == Kind::Forward => return Ok(()),
            Some(client) => client.to_string(),
            None => "a client that closed its socket before its user could be checked".to_owned(),
        };
        let refusal = format!("refused {who}: {server} serves only {user}; to serve every user, give the agent {cure}");
        self.log_once.lock().raise(&refusal);
        Err(refusal)
    }
}

fn user_of_new_socket(owners: &mut SocketOwners, protocol: Protocol) -> io::Result<Option<User>> {
    let any_port = (Ipv4Addr::LOCALHOST, 0);
    if protocol == Protocol::Tcp {
        let listener = TcpListener::bind(any_port)?;
        let stream = TcpStream::connect(listener.local_addr()?)?;
        owners.user_of(protocol, stream.local_addr()?, stream.peer_addr()?)
    } else {
        let socket = UdpSocket::bind(any_port)?;
        owners.user_of(protocol, socket.local_addr()?, socket.local_addr()?)
    }
}
