//! Keeps other sites and other users of this machine out of the console.

use std::net::SocketAddr;

use axum::http::{HeaderMap, header, uri::Authority};
use parking_lot::Mutex;
use vpc_auth::token::Token;
use vpc_platform::ports::SocketOwners;
use vpc_types::transport::Protocol;

pub struct Guard {
    address: SocketAddr,
    secret: Token,
    /// The ID of the token that the browser was started with, until it is used.
    ticket: Mutex<Option<String>>,
}

impl Guard {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, secret: Token::generate(), ticket: Mutex::default() }
    }

    pub fn secret(&self) -> &str {
        self.secret.reveal()
    }

    /// Every user can read a browser's command line, so it gets a token that works once, and only for our own user.
    pub fn issue_ticket(&self) -> String {
        let ticket = Token::generate();
        *self.ticket.lock() = Some(ticket.id());
        ticket.reveal().to_owned()
    }

    pub fn has_secret(&self, headers: &HeaderMap) -> bool {
        token_in(headers).is_some_and(|token| token.has_id(&self.secret.id()))
    }

    pub fn redeems_ticket(&self, headers: &HeaderMap, client: SocketAddr) -> bool {
        let is_own = || {
            let mut owners = SocketOwners::open().ok()?;
            let user = owners.user_of(Protocol::Tcp, client, self.address).ok()??;
            Some(user == owners.own_user() || user.is_root())
        };
        let is_shown = |id: &mut String| token_in(headers).is_some_and(|token| token.has_id(id));
        self.ticket.lock().take_if(|id| is_shown(id) && is_own() == Some(true)).is_some()
    }
}

/// Another site can point its own name at loopback, but then sends that as `Host`. The port is free, for `ssh -L`.
pub fn is_from_own_page(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let Some(host) = text(header::HOST).filter(|host| !host.contains('@')) else { return false };
    host.parse::<Authority>().is_ok_and(|authority| ["127.0.0.1", "localhost", "[::1]"].contains(&authority.host()))
        && text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
}

fn token_in(headers: &HeaderMap) -> Option<Token> {
    Token::parse(headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")?.to_owned())
}
