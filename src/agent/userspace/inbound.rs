//! Connections and flows from members to the exposed ports.

use std::{io, sync::Arc};

use tokio::time::timeout;

use super::{
    datagrams::{self, End},
    dialer::{CONNECT_TIMEOUT, Dialer, connect_to_loopback},
    stack::{Arrival, Arrivals},
    stream::{Stream, splice},
    tally::{Cause, Direction, Tally},
};

pub async fn serve(mut arrivals: Arrivals, dialer: Arc<Dialer>) {
    while let Some(arrival) = arrivals.next().await {
        let dialer = dialer.clone();
        tokio::spawn(async move {
            if let Err(error) = carry(arrival, &dialer.tally).await {
                dialer.tally.failed(Direction::Inbound, Cause::of(&error));
            }
        });
    }
}

async fn carry(arrival: Arrival, tally: &Tally) -> io::Result<()> {
    match arrival {
        Arrival::Tcp(knock) => {
            // The program comes first, so that a closed port is a refusal to the member too.
            let local = timeout(CONNECT_TIMEOUT, connect_to_loopback(knock.port())).await??;
            let member = Stream::overlay(timeout(CONNECT_TIMEOUT, knock.accept()).await??);
            splice(member.holding(tally.accepted_stream()), local).await;
        }
        Arrival::Udp(flow) => {
            let local = End::loopback(flow.port()).await?;
            let _open = tally.opened(Direction::Inbound);
            datagrams::relay(End::Overlay(flow), local, tally).await;
        }
    }
    Ok(())
}
