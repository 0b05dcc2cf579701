//! Implements `kubectl vpc ui`, which serves a read-only console on loopback.
//!
//! `live` follows the cluster, `items`, `map`, `traffic` and `suggestion` turn that into answers without I/O, and `server`
//! gives those to the page in `page/`, behind `guard`.

mod guard;
mod items;
mod live;
mod map;
mod server;
mod suggestion;
mod traffic;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::Context;
use tokio::net::TcpListener;
use vpc_command_line::output;
use vpc_platform::browser;
use vpc_types::names::parse_dns_label;

use self::{guard::Guard, live::Live};
use crate::{session::Session, snapshot::Snapshot};

/// With the same port for everybody, a link to a page opens in a colleague's own console.
const USUAL_PORT: u16 = 6090;

#[derive(clap::Args)]
pub struct Options {
    /// The VPCNetwork to show first
    #[arg(value_parser = parse_dns_label)]
    network: Option<String>,
    /// Only print the URL
    #[arg(long)]
    no_browser: bool,
    /// The port on 127.0.0.1 [default: 6090, or any other if that is taken]
    #[arg(long)]
    port: Option<u16>,
}

pub async fn run(session: &Session, options: &Options) -> anyhow::Result<bool> {
    // This read fails early on a missing CRD or permission, which a watch would retry forever.
    let snapshot = Snapshot::read(&session.cluster).await?;
    options.network.as_deref().map(|name| snapshot.network(name)).transpose()?;
    let listener = listen(options.port).await?;
    let address = listener.local_addr()?;
    let (guard, live) = (Guard::new(address), Arc::new(Live::new(session.cluster.clone(), snapshot)));
    let page = options.network.as_ref().map(|name| format!("#/{name}/map")).unwrap_or_default();
    let url = |token: &str| format!("http://{address}/?token={token}{page}");
    output::write(&format!("{}\n", url(guard.secret())))?;
    let has_opened = !options.no_browser && browser::open(&url(&guard.issue_ticket())).is_ok();
    let first_step = if has_opened { "If no browser has opened, open" } else { "Open" };
    output::note(&format!("{first_step} that URL. It holds a secret, and works until Ctrl-C."));
    let routes = server::routes(guard, live.clone()).into_make_service_with_connect_info::<SocketAddr>();
    tokio::select! {
        served = axum::serve(listener, routes) => Ok(served.map(|()| true)?),
        error = live.follow(session) => Err(error),
    }
}

async fn listen(port: Option<u16>) -> anyhow::Result<TcpListener> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    match (bind(port.unwrap_or(USUAL_PORT)).await, port) {
        (Ok(listener), _) => Ok(listener),
        (Err(error), Some(port)) => {
            Err(error).with_context(|| format!("cannot listen on port {port}; choose another --port"))
        }
        (Err(_), None) => bind(0).await.context("cannot listen on 127.0.0.1"),
    }
}
