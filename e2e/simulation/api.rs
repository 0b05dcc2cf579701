//! An in-memory Kubernetes API server for the real client. Its watches can lag, and it can be cut off, stopped and
//! restored.

pub mod store;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    convert::Infallible,
    io,
    sync::Arc,
    time::Duration,
};

use futures::channel::mpsc;
use http_body_util::StreamBody;
use hyper::{
    Method, Request, Response,
    body::{Bytes, Frame},
};
use kube::client::Body;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use self::store::{Answer, Change, Key, Store};
use crate::{network::HostId, trace};

const LATENCY: Duration = Duration::from_millis(2);
/// A request that a partition holds up is sent again this often.
const RETRANSMISSION: Duration = Duration::from_millis(500);

type Chunk = Result<Frame<Bytes>, Infallible>;

#[derive(Default)]
pub struct Api {
    pub store: Store,
    pub now: Duration,
    pub is_down: bool,
    /// The clients whose packets to the API server are dropped.
    pub cut_off: BTreeSet<HostId>,
    /// How late each client's watches are.
    pub lag: BTreeMap<HostId, Duration>,
    watches: BTreeMap<HostId, Watches>,
}

#[derive(Default)]
struct Watches {
    open: Vec<Watch>,
    next_due: Duration,
}

struct Watch {
    selection: Selection,
    unsent: VecDeque<(Duration, Bytes)>,
    ends_at: Duration,
    body: mpsc::UnboundedSender<Chunk>,
}

/// The objects that a list or watch asks for.
struct Selection {
    scope: Key,
    labels: Option<String>,
    name: Option<String>,
}

impl Selection {
    fn matches(&self, object: &Value) -> bool {
        let has = |term: &str| {
            let (key, value) = term.split_once('=').expect("the programs select labels only by equality");
            object["metadata"]["labels"][key] == value
        };
        self.name.as_ref().is_none_or(|name| object["metadata"]["name"] == **name)
            && self.labels.iter().flat_map(|labels| labels.split(',')).all(has)
    }

    fn event_for(&self, Change { version, key, old, new }: &Change) -> Option<Bytes> {
        let [old, new] =
            [old, new].map(|side| side.as_ref().filter(|object| self.scope.covers(key) && self.matches(object)));
        let event = match (old, new) {
            (None, None) => return None,
            (Some(old), None) => {
                let mut last = Value::clone(old);
                last["metadata"]["resourceVersion"] = json!(version.to_string());
                format!(r#"{{"type":"DELETED","object":{last}}}"#)
            }
            (old, Some(new)) => {
                format!(r#"{{"type":"{}","object":{new}}}"#, if old.is_some() { "MODIFIED" } else { "ADDED" })
            }
        };
        Some((event + "\n").into())
    }
}

/// Returns a client that runs on `host`. It must be called on that host's runtime.
pub fn client(api: &Arc<Mutex<Api>>, host: HostId) -> kube::Client {
    let api = api.clone();
    let call = move |request: Request<Body>| {
        let api = api.clone();
        async move {
            let (head, body) = request.into_parts();
            let body =
                serde_json::from_slice(&body.collect_bytes().await.map_err(io::Error::other)?).unwrap_or_default();
            tokio::time::sleep(LATENCY).await;
            while api.lock().cut_off.contains(&host) {
                tokio::time::sleep(RETRANSMISSION).await;
            }
            let (sender, chunks) = mpsc::unbounded();
            let status = api.lock().serve(host, &head.method, &head.uri, body, sender)?;
            Response::builder().status(status).body(StreamBody::new(chunks)).map_err(io::Error::other)
        }
    };
    kube::Client::new(tower::service_fn(call), "default")
}

impl Api {
    /// Changes the store, and queues the changes for the watches.
    pub fn write(&mut self, change: impl FnOnce(&mut Store, &str) -> Answer) -> Answer {
        let (before, now) =
            (self.store.history.len(), chrono::DateTime::from_timestamp_secs(self.now.as_secs() as i64).unwrap());
        let answer = change(&mut self.store, &now.to_rfc3339_opts(chrono::SecondsFormat::Secs, true));
        for change in &self.store.history[before..] {
            trace::record(format!("{:?} {}", change.key, change.version).as_bytes());
            trace::detail(format_args!(
                "writes {}/{}: {}",
                change.key.resource,
                change.key.name,
                change.new.as_deref().unwrap_or(&Value::Null)
            ));
            for (host, Watches { open, next_due }) in &mut self.watches {
                let due = self.now + self.lag.get(host).copied().unwrap_or_default();
                for watch in open {
                    watch.unsent.extend(watch.selection.event_for(change).map(|event| (due, event)));
                }
                *next_due = due.min(*next_due);
            }
        }
        answer
    }

    /// Sends a client the events that are due, and ends its watches that have timed out.
    pub fn deliver(&mut self, host: HostId) {
        let now = self.now;
        let Some(watches) =
            self.watches.get_mut(&host).filter(|watches| watches.next_due <= now && !self.cut_off.contains(&host))
        else {
            return;
        };
        watches.open.retain_mut(|watch| {
            while let Some((_, event)) = watch.unsent.pop_front_if(|(due, _)| *due <= now) {
                watch.body.unbounded_send(Ok(Frame::data(event))).ok();
            }
            now < watch.ends_at && !watch.body.is_closed()
        });
        let due = |watch: &Watch| watch.unsent.front().map_or(watch.ends_at, |(due, _)| watch.ends_at.min(*due));
        watches.next_due = watches.open.iter().map(due).min().unwrap_or(Duration::MAX);
    }

    /// Ends every watch, as a restart of the API server does.
    pub fn end_watches(&mut self) {
        for watches in self.watches.values_mut() {
            watches.next_due = self.now;
            watches.open.iter_mut().for_each(|watch| (watch.ends_at, watch.unsent) = (self.now, VecDeque::new()));
        }
        for host in Vec::from_iter(self.watches.keys().copied()) {
            self.deliver(host);
        }
    }

    fn serve(
        &mut self,
        host: HostId,
        method: &Method,
        uri: &hyper::Uri,
        body: Value,
        response: mpsc::UnboundedSender<Chunk>,
    ) -> io::Result<u16> {
        if self.is_down {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (key, is_status) = parse_path(uri.path());
        let parameter = |wanted: &str| {
            let mut pairs = uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
            pairs
                .find(|(name, _)| *name == wanted)
                .map(|(_, value)| percent_decode_str(value).decode_utf8_lossy().into_owned())
        };
        let name = parameter("fieldSelector")
            .map(|field| field.strip_prefix("metadata.name=").expect("a selector by name").to_owned());
        let selection = Selection { scope: key.clone(), labels: parameter("labelSelector"), name };
        let answer = match *method {
            Method::GET if parameter("watch").is_some() => {
                let [version, seconds] =
                    ["resourceVersion", "timeoutSeconds"].map(|name| parameter(name).unwrap().parse::<u64>().unwrap());
                let missed =
                    self.store.history.iter().skip(version as usize).filter_map(|change| selection.event_for(change));
                let (unsent, ends_at) =
                    (missed.map(|event| (self.now, event)).collect(), self.now + Duration::from_secs(seconds));
                let watches = self.watches.entry(host).or_default();
                watches.open.push(Watch { selection, unsent, ends_at, body: response });
                watches.next_due = self.now;
                return Ok(200);
            }
            Method::GET if key.name.is_empty() => {
                let items = Vec::from_iter(self.store.list(&key).filter(|object| selection.matches(object)));
                Ok(Arc::new(json!({"metadata": {"resourceVersion": self.store.version().to_string()}, "items": items})))
            }
            Method::GET => self.store.get(&key),
            // Nothing reads Events.
            Method::POST | Method::PATCH if key.resource.ends_with("/events") => Ok(Arc::new(body)),
            Method::POST => self.write(|store, now| store.create(&key, body, now)),
            Method::PUT => self.write(|store, _| store.update(&key, body, is_status)),
            Method::PATCH => self.write(|store, _| store.patch(&key, &body, is_status)),
            _ => self.write(|store, now| store.delete(&key, &body["preconditions"], now)),
        };
        let (code, text) = match answer {
            Ok(object) => (200, object.to_string()),
            Err(code) => {
                let reason = if code == 404 { "NotFound" } else { "Conflict" };
                (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "details": {"name": key.name}}).to_string())
            }
        };
        response.unbounded_send(Ok(Frame::data(text.into()))).ok();
        Ok(code)
    }
}

/// Returns the object or collection that a path names, and whether it names the object's status.
pub fn parse_path(path: &str) -> (Key, bool) {
    let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
    let (group, rest) = segments.split_at(if segments[0] == "api" { 2 } else { 3 });
    let (namespace, rest) = match rest {
        ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
        rest => ("", rest),
    };
    let (resource, name) = (format!("{}/{}", group.join("/"), rest[0]), rest.get(1).copied().unwrap_or_default());
    (Key { resource, namespace: namespace.to_owned(), name: name.to_owned() }, rest.get(2) == Some(&"status"))
}
