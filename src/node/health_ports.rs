//! Serves health check node ports, which tell a load balancer whether this node has endpoints of a Service.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    time::Duration,
};

use axum::response::Response;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Service;
use kube::{api::ObjectMeta, core::DeserializeGuard};
use serde_json::json;
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::timeout};
use vpc_command_line::flags::ListenAddr;
use vpc_k8s::events::Events;
use vpc_runtime::{logging::LogOnce, tasks::Tasks};
use vpc_service_proxy::{Family, HealthChecks, Locality, Name};

use super::health::{Health, json_response};

const RETRY_AFTER: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// This limit applies to each port separately.
const MAX_CONNECTIONS: usize = 256;

pub async fn serve(
    mut checks: watch::Receiver<HealthChecks>,
    mut locality: watch::Receiver<Locality>,
    health: Health,
    events: Events,
) -> anyhow::Result<()> {
    let (mut open, mut log_once) = (HashMap::<(Name, SocketAddr), Tasks>::new(), LogOnce::default());
    loop {
        let wanted = wanted(&checks.borrow_and_update(), &locality.borrow_and_update());
        // Old listeners are closed first, because a port can move from one Service to another.
        for (_, listener) in open.extract_if(|key, _| !wanted.contains(key)).collect::<Vec<_>>() {
            listener.stop().await;
        }
        let mut failures = Vec::new();
        for (service, address) in wanted.into_iter().filter(|key| !open.contains_key(key)).collect::<Vec<_>>() {
            match ListenAddr::At(address).tcp() {
                Ok(listener) => {
                    let (key, checks, health) =
                        ((service.clone(), Family::of(address.ip())), checks.clone(), health.clone());
                    let answer = move || {
                        let endpoints = checks.borrow().get(&key).map_or(0, |check| check.local_ready);
                        answer(&key.0, endpoints, health.is_healthy())
                    };
                    open.entry((service, address)).or_default().spawn("a health check port", accept(listener, answer));
                }
                Err(error) => failures.push((service, format!("cannot listen on {address} ({error}): free that port"))),
            }
        }
        for (service, problem) in failures.iter().filter(|(_, problem)| log_once.is_new(problem)) {
            let (namespace, name) = service.split_once('/').map(|(a, b)| (a.to_owned(), b.to_owned())).unzip();
            let object =
                Service { metadata: ObjectMeta { namespace, name, ..ObjectMeta::default() }, ..Service::default() };
            events.warning(&DeserializeGuard(Ok(object)), "FailedToStartServiceHealthcheck", problem).await;
        }
        tokio::select! {
            changed = checks.changed() => changed?,
            Ok(()) = locality.changed() => {}
            () = tokio::time::sleep(RETRY_AFTER), if !failures.is_empty() => {}
        }
    }
}

fn wanted(checks: &HealthChecks, here: &Locality) -> BTreeSet<(Name, SocketAddr)> {
    let listeners = checks.iter().flat_map(|((service, family), check)| {
        let addresses = here.node_port_addresses.iter().filter(|address| family.has(**address));
        addresses.map(|address| (service.clone(), SocketAddr::new(*address, check.port)))
    });
    listeners.collect()
}

async fn accept(listener: TcpListener, answer: impl Fn() -> Response + Clone + Send + 'static) -> anyhow::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((stream, _)) = accepted else {
                    tokio::time::sleep(RETRY_AFTER).await;
                    continue;
                };
                let answer = answer.clone();
                let service = service_fn(move |_| ready(Ok::<_, Infallible>(answer())));
                let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
                connections.spawn(timeout(REQUEST_TIMEOUT, connection));
            }
        }
    }
}

fn answer(service: &str, endpoints: usize, is_healthy: bool) -> Response {
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    let body = json!({
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": endpoints,
        "serviceProxyHealthy": is_healthy,
    });
    let mut response = json_response(endpoints > 0 && is_healthy, &body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", endpoints.into());
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_an_endpoint_and_a_healthy_proxy() {
        let codes =
            [(1, true), (0, true), (1, false)].map(|(endpoints, healthy)| answer("a/b", endpoints, healthy).status());
        assert_eq!(codes, [200, 503, 503]);
    }
}
