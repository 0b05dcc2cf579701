//! Serves a link from another relay. It announces the members connected here, and accepts that relay's datagrams for
//! them.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Instant,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::Notify;
use vpc_auth::{proof::MacKey, random_bytes};
use vpc_protocol::{control::Instance, link::Announcement};
use vpc_types::key::PublicKey;

use crate::{
    Shared,
    join::connection::{Receiver, Sender},
    members::directory::{Location, MemberId},
};

/// The announcements that one linked relay has not been sent yet. Changes to one member coalesce.
#[derive(Default)]
pub struct Announcer {
    changed: Mutex<HashSet<MemberId>>,
    revoked: Mutex<HashMap<MemberId, PublicKey>>,
    challenged: Mutex<HashSet<MemberId>>,
    alive: Mutex<HashMap<MemberId, Instance>>,
    arrived: Notify,
}

impl Announcer {
    pub fn post_revocation(&self, member_id: MemberId, key: PublicKey) {
        self.revoked.lock().insert(member_id, key);
        self.arrived.notify_one();
    }

    pub fn post_challenge(&self, member_id: MemberId) {
        self.challenged.lock().insert(member_id);
        self.arrived.notify_one();
    }

    pub fn post_alive(&self, member_id: MemberId, instance: Instance) {
        self.alive.lock().insert(member_id, instance);
        self.arrived.notify_one();
    }

    pub fn post(&self, member_id: MemberId) {
        self.changed.lock().insert(member_id);
        self.arrived.notify_one();
    }
}

pub async fn serve(shared: &Shared, mut sender: Sender, mut receiver: Receiver) {
    let key = random_bytes();
    let session = shared.switch.lock().open_for_relay(MacKey::new(&key));
    let welcome = Announcement::Welcome {
        relay: shared.options.name.clone(),
        session,
        binding_key: BASE64_STANDARD.encode(key),
        udp_addresses: shared.udp_addresses(),
    };
    let listen = async { while receiver.receive::<IgnoredAny>().await.is_ok() {} };
    tokio::select! {
        () = listen => {}
        _ = speak(shared, &welcome, &mut sender) => {}
    }
    shared.switch.lock().close_for_relay(session);
}

async fn speak(shared: &Shared, welcome: &Announcement, sender: &mut Sender) -> anyhow::Result<Infallible> {
    let announcer = Arc::new(Announcer::default());
    shared.roster.lock().publish_to(&announcer);
    sender.feed(welcome).await?;
    loop {
        send_revocations(&announcer, sender).await?;
        let changed = std::mem::take(&mut *announcer.changed.lock());
        for member_id in changed {
            let location = shared.roster.lock().directory().local(member_id).cloned();
            // Revocations go first, because the other relay tells its members why this member is gone.
            send_revocations(&announcer, sender).await?;
            sender.feed(&announcement(member_id, location)).await?;
        }
        let (challenged, alive) =
            (std::mem::take(&mut *announcer.challenged.lock()), std::mem::take(&mut *announcer.alive.lock()));
        for (network_tag, index) in challenged {
            sender.feed(&Announcement::Challenge { network_tag, index }).await?;
        }
        for ((network_tag, index), instance) in alive {
            sender.feed(&Announcement::Alive { network_tag, index, instance }).await?;
        }
        sender.flush().await?;
        announcer.arrived.notified().await;
    }
}

async fn send_revocations(announcer: &Announcer, sender: &mut Sender) -> anyhow::Result<()> {
    let revoked = std::mem::take(&mut *announcer.revoked.lock());
    for ((network_tag, index), key) in revoked {
        sender.feed(&Announcement::Revoked { network_tag, index, key }).await?;
    }
    Ok(())
}

fn announcement((network_tag, index): MemberId, location: Option<Location>) -> Announcement {
    let Some(Location {
        session, key, names, addresses, since, named_since, generation, member_info, instance, ..
    }) = location
    else {
        return Announcement::MemberGone { network_tag, index };
    };
    let age_millis = Instant::now().duration_since(since).as_millis() as u64;
    Announcement::Member {
        network_tag,
        index,
        session,
        key,
        names,
        addresses,
        age_millis,
        named_since,
        generation,
        attributes: member_info.attributes.clone(),
        instance,
    }
}
