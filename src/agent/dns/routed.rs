//! Resolves the names that this member routes, and answers its clients with the addresses that stand for them.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};
use vpc_types::transport::Family;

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
    pub(super) async fn resolve_routed(&self, request: &Request, name: &str, client: IpAddr) -> Message {
        let router = self.zone().domain_router.clone();
        let Some(router) = router.filter(|router| router.routes(name, client)) else {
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
        let servers = self.servers_for(servers);
        if servers.is_empty() {
            return Err(
                "no DNS server for it is reached: for a zone's, pass --accept-routes, or --route for their range"
                    .to_owned(),
            );
        }
        let answers = self.look_up_with_lifetimes(name, servers).await;
        let is_whole = answers.iter().all(Option::is_some);
        if !is_whole && answers.iter().flatten().all(Vec::is_empty) {
            return Err("its DNS servers fail or do not answer".to_owned());
        }
        let seconds = answers.iter().flatten().flatten().map(|(_, seconds)| *seconds).min().filter(|_| is_whole);
        let (mut table, mut addresses) = (router.table(), Vec::new());
        // A family whose query has failed keeps its addresses.
        for (family, answer) in [Family::V4, Family::V6].into_iter().zip(answers) {
            let known = || table.addresses_of(name).iter().copied().filter(|address| family.has(*address)).collect();
            addresses.extend::<Vec<_>>(
                answer.map_or_else(known, |found| found.into_iter().map(|(address, _)| address).collect()),
            );
        }
        let outcome = table.set(name, addresses, Duration::from_secs(seconds.unwrap_or(0).into()), Instant::now());
        drop(table);
        router.note_changes();
        outcome
    }
}
