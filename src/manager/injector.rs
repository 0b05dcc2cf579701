//! The webhook that adds the agent to pods. Every replica serves it.

mod pod;
mod quantity;
mod resources;
mod sidecar;
pub mod trust;

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use parking_lot::Mutex;
use prometheus::IntCounter;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use vpc_api::network::Account;
use vpc_auth::tls;
use vpc_k8s::{
    index::Key,
    objects::Readable,
    secrets::{self, TLS_CERT, TLS_KEY, WEBHOOK_CERTIFICATE},
};
use vpc_runtime::{logging::LogOnce, metrics::Metrics, tasks::Tasks};
use vpc_transport::pending::{Handshakes, Pending};
use vpc_types::labels;

pub use self::sidecar::Template;
use super::{Options, authority, caches::Caches};

/// The largest accepted request, which is somewhat above the API server's own limit on an object's size.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Callers are not authenticated, so only `LARGE_REQUESTS` requests above this size are buffered at a time.
const USUAL_REQUEST_BYTES: u64 = 64 << 10;
const LARGE_REQUESTS: usize = 4;
/// The longest life of a connection. Each connection serves only one request, so that this limit does not cut off a
/// later one.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

struct Injector {
    template: Template,
    caches: Caches,
    large_requests: Semaphore,
    injected: IntCounter,
    denied: IntCounter,
    log_once: Mutex<LogOnce>,
}

pub fn start(options: &Options, caches: &Caches, metrics: &Metrics, tasks: &mut Tasks) -> anyhow::Result<()> {
    let Some(template) = options.sidecar() else { return Ok(()) };
    let address = options.webhook_addr;
    let listener =
        address.tcp().with_context(|| format!("cannot listen on {address}; choose another --webhook-addr"))?;
    let results = metrics.counters("sidecar_injections_total", "Pods that the webhook has seen.", &["result"]);
    let [injected, denied] = ["injected", "denied"].map(|result| results.with_label_values(&[result]));
    let (large_requests, log_once) = (Semaphore::new(LARGE_REQUESTS), Mutex::default());
    let injector = Injector { template, caches: caches.clone(), large_requests, injected, denied, log_once };
    tasks.spawn("the webhook", Arc::new(injector).serve(listener));
    Ok(())
}

impl Injector {
    async fn serve(self: Arc<Self>, listener: TcpListener) -> anyhow::Result<()> {
        let this = self.clone();
        let routes = Router::new().route("/inject", post(async move |body: Body| this.receive(body).await));
        let (mut connections, handshakes) = (JoinSet::new(), Handshakes::default());
        loop {
            let Ok((stream, remote)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            let (this, routes, pending) = (self.clone(), routes.clone(), handshakes.begin(remote.ip()));
            connections.spawn(timeout(CONNECTION_TIMEOUT, async move {
                if let Ok(Err(error)) = pending.guard(this.converse(stream, routes, &pending)).await {
                    this.log_once.lock().raise(&format!("a call to the webhook failed: {error:#}"));
                }
            }));
        }
    }

    async fn converse(&self, stream: TcpStream, routes: Router, pending: &Pending) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        let secret = self.caches.secrets.get(WEBHOOK_CERTIFICATE).context("no certificate yet")?;
        let config = tls::server_config(&secrets::pair(&secret, TLS_CERT, TLS_KEY))?;
        let stream = pending.accept_tls(stream, config).await.context("the TLS handshake failed")?;
        let mut http = hyper::server::conn::http1::Builder::new();
        http.keep_alive(false).serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await.ok();
        Ok(())
    }

    async fn receive(&self, body: Body) -> Response {
        let too_large =
            || (StatusCode::PAYLOAD_TOO_LARGE, format!("a request has at most {MAX_REQUEST_BYTES} bytes\n"));
        let _turn = match body.size_hint().exact() {
            Some(..=USUAL_REQUEST_BYTES) => None,
            Some(bytes) if bytes > MAX_REQUEST_BYTES as u64 => return too_large().into_response(),
            _ => self.large_requests.acquire().await.ok(),
        };
        to_bytes(body, MAX_REQUEST_BYTES).await.map(|body| self.respond(&body)).map_err(|_| too_large()).into_response()
    }

    fn respond(&self, body: &[u8]) -> Response {
        let answer = || {
            let review: AdmissionReview<DynamicObject> = serde_json::from_slice(body).ok()?;
            let request: AdmissionRequest<DynamicObject> = review.try_into().ok()?;
            // The pod is kept as raw JSON, so that the patch preserves fields that this release does not know.
            let pod = serde_json::from_slice::<Value>(body).ok()?["request"]["object"].take();
            serde_json::to_string(&self.admit(&request, &pod)?.into_review()).ok()
        };
        let json = [("content-type", "application/json")];
        let refusal = (StatusCode::BAD_REQUEST, "expected an AdmissionReview of a pod\n");
        answer().map(|answer| (json, answer)).ok_or(refusal).into_response()
    }

    fn admit(&self, request: &AdmissionRequest<DynamicObject>, pod: &Value) -> Option<AdmissionResponse> {
        let mut response = AdmissionResponse::from(request);
        let Some(network) = pod["metadata"]["labels"][labels::NETWORK].as_str() else { return Some(response) };
        let bundle = authority::bundle(&self.caches.secrets).context("there is no usable CA: see the manager's log");
        let namespace = request.namespace.as_deref()?;
        match bundle.and_then(|bundle| self.template.inject(pod, network, &bundle, &self.limit_ranges(namespace))) {
            Ok((injected, mut warnings)) => {
                self.injected.inc();
                let account = pod["spec"]["serviceAccountName"].as_str().unwrap_or("default");
                warnings.extend(self.obstacle(network, namespace, account));
                response.warnings = Some(warnings);
                response.with_patch(json_patch::diff(pod, &injected)).ok()
            }
            Err(error) => {
                self.denied.inc();
                Some(response.deny(format!("{error:#}")))
            }
        }
    }

    fn limit_ranges(&self, namespace: &str) -> Vec<Value> {
        let stored = self.caches.limit_ranges.iter().flat_map(|all| all.by(&Key::Namespace(namespace.to_owned())));
        let specs = stored.filter_map(|range| range.readable()?.spec.clone());
        specs.flat_map(|spec| spec.limits).map(|entry| json!(entry)).collect()
    }

    /// Returns a warning if the pod cannot join the network yet. The pod is still admitted, so that manifests can be
    /// applied in any order. The relay enforces access.
    fn obstacle(&self, name: &str, namespace: &str, account: &str) -> Option<String> {
        let Some(network) = self.caches.networks.get(name) else {
            return Some(format!("the pod will wait until VPCNetwork {name} exists"));
        };
        let entry = Account::find(&network.readable()?.spec.service_accounts, namespace, account);
        entry.is_none().then(|| {
            format!("the pod will wait until VPCNetwork {name} lists {namespace}/{account} in spec.serviceAccounts")
        })
    }
}
