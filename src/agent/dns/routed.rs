//! Resolves the names that this member routes, and answers its clients with the addresses that stand for them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};

use super::{Resolver, message::Request};
use crate::domains::DomainRouter;

const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const PARALLEL_REFRESHES: usize = 16;

impl Resolver {
    pub(super) async fn resolve_routed(&self, request: &Request, name: &str) -> Message {
        let router = self.zone().domain_router.clone();
        let Some(router) = router.filter(|router| router.routes(name)) else {
            return request.failure(ResponseCode::Refused);
        };
        match request.message.queries.first().map(|query| query.query_type) {
            Some(RecordType::A | RecordType::AAAA | RecordType::ANY) => {}
            // These would give a client the real addresses, or another name for them.
            Some(RecordType::HTTPS | RecordType::SVCB | RecordType::CNAME) => {
                return request.authoritative(Some(Vec::new()), name);
            }
            _ => {
                let servers = self.zone().servers_for_routed(name);
                let mut reply = self.pass_on(request, servers).await;
                reply.additionals.retain(|record| record.data.ip_addr().is_none());
                return reply;
            }
        }
        let is_fresh = router.table().is_fresh(name, Instant::now());
        let outcome = if is_fresh { Ok(()) } else { self.refresh(&router, name).await };
        let answer = router.table().answer(name, Instant::now());
        // A name that is known keeps its last addresses while its servers fail.
        match if answer == Ok(None) { outcome.map(|()| None) } else { answer } {
            // NAT sees only a connection's first packet, so the rule must be there before the client has the address.
            Ok(addresses) if router.until_applied().await => request.authoritative(addresses, name),
            Ok(_) => request.failure(ResponseCode::ServFail),
            Err(problem) => {
                self.log_once.lock().raise(&format!("the name {name} is not routed, since {problem}"));
                request.failure(ResponseCode::ServFail)
            }
        }
    }

    /// Keeps the names up to date, since a client may keep an address for longer than it should.
    pub async fn refresh_routed(self, router: Arc<DomainRouter>) -> anyhow::Result<()> {
        // Until the settings have arrived, it is not known which servers may see a name.
        self.until(|zone| !zone.domain.is_empty()).await;
        loop {
            let due = router.table().take_due(Instant::now());
            router.note_changes();
            let refresh = async |name: String| drop(self.refresh(&router, &name).await);
            stream::iter(due).for_each_concurrent(PARALLEL_REFRESHES, refresh).await;
            tokio::time::sleep(REFRESH_INTERVAL).await;
        }
    }

    async fn refresh(&self, router: &DomainRouter, name: &str) -> Result<(), String> {
        let servers = self.zone().servers_for_routed(name);
        let found = self.look_up_with_lifetimes(name, self.servers_for(servers)).await;
        let found = found.ok_or("its DNS servers fail or do not answer")?;
        let lifetime = Duration::from_secs(found.iter().map(|(_, seconds)| *seconds).min().unwrap_or_default().into());
        let outcome =
            router.table().set(name, found.into_iter().map(|(address, _)| address).collect(), lifetime, Instant::now());
        router.note_changes();
        outcome
    }
}
