//! Watches the VPCSessions, each of which spends an identity provider's token on one key.

use vpc_api::{claim::Holder, session::VPCSession};

use super::{
    Cluster,
    cache::Watch,
    index::Key,
    objects::{Readable, Stored},
};

pub fn watch(cluster: &Cluster) -> Watch<VPCSession> {
    cluster.all().watch().indexed(keys).packed()
}

fn keys(session: &Stored<VPCSession>) -> Vec<Key> {
    let Some(VPCSession { spec, .. }) = session.readable() else { return Vec::new() };
    vec![Key::User(spec.user.id()), Key::Holder(Holder::member(&spec.network, &spec.key_hash))]
}
