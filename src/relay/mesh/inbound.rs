//! Serves a link from another relay. It announces the members connected here, or on a transit link those of a third
//! relay, and accepts datagrams for them.

use std::{convert::Infallible, sync::Arc, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::de::IgnoredAny;
use vpc_auth::{proof::MacKey, random_bytes};
use vpc_protocol::link::Announcement;
use vpc_transport::channel::{Receiver, Sender};

use crate::{Shared, members::announcer::Announcer};

/// Closes the connection at once if it asks for transit to a relay that this one does not reach.
pub async fn serve(shared: &Shared, transit_to: Option<&str>, (mut sender, mut receiver): (Sender, Receiver)) {
    let Some((announcer, label)) = subscribe(shared, transit_to) else { return };
    let key = random_bytes();
    let session = shared.switch.lock().open_for_relay(MacKey::new(&key), announcer.origin);
    let welcome = Announcement::Welcome {
        relay: shared.options.name.clone(),
        session,
        binding_key: BASE64_STANDARD.encode(key),
        udp_addresses: shared.udp_addresses(),
        label,
    };
    let listen = async { while receiver.receive::<IgnoredAny>().await.is_ok() {} };
    tokio::select! {
        () = listen => {}
        _ = speak(shared, &announcer, &welcome, &mut sender) => {}
    }
    shared.switch.lock().close_for_relay(session);
}

fn subscribe(shared: &Shared, transit_to: Option<&str>) -> Option<(Arc<Announcer>, Option<u8>)> {
    let mut roster = shared.roster.lock();
    let Some(relay) = transit_to else { return Some((roster.announcer_of(None), None)) };
    let link = roster.link_to(relay)?;
    let label = shared.switch.lock().label_for(link)?;
    Some((roster.announcer_of(Some(link)), Some(label)))
}

async fn speak(
    shared: &Shared,
    announcer: &Announcer,
    welcome: &Announcement,
    sender: &mut Sender,
) -> anyhow::Result<Infallible> {
    sender.feed(welcome).await?;
    loop {
        let next = announcer.next(shared.roster.lock().directory(), Instant::now())?;
        match next {
            Some(announcement) => sender.feed(&announcement).await?,
            None => {
                sender.flush().await?;
                announcer.arrival().await;
            }
        }
    }
}
