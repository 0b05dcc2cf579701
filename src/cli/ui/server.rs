//! Serves the console's files, and the answers that its page asks for. Every route only reads.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use kube::ResourceExt;
use serde_json::{Value, json};
use vpc_command_line::output;

use super::{
    guard::{Guard, is_from_own_page},
    items,
    live::Live,
    map, suggestion,
};
use crate::{
    flows::{command_to_enable, filter::Filter},
    reach,
    snapshot::find,
    why::why,
};

/// Nothing is loaded from elsewhere, no inline script runs, and the browser refuses to parse any text as HTML.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal: $kind:expr),* $(,)?) => {
        &[$((concat!("/", $name), $kind, include_str!(concat!("page/", $name)))),*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "index.html": "text/html; charset=utf-8",
    "style.css": "text/css; charset=utf-8",
    "icon.svg": "image/svg+xml",
    "api.js": SCRIPT,
    "app.js": SCRIPT,
    "dom.js": SCRIPT,
    "flows.js": SCRIPT,
    "health.js": SCRIPT,
    "item.js": SCRIPT,
    "list.js": SCRIPT,
    "map.js": SCRIPT,
    "reach.js": SCRIPT,
    "route.js": SCRIPT,
    "widgets.js": SCRIPT,
};

type Query = HashMap<String, String>;

pub fn routes(guard: Guard, live: Arc<Live>) -> Router {
    Router::new().fallback(serve).with_state((Arc::new(guard), live))
}

async fn serve(
    State((guard, live)): State<(Arc<Guard>, Arc<Live>)>,
    ConnectInfo(client): ConnectInfo<SocketAddr>,
    request: Request,
) -> Response {
    let (request, _) = request.into_parts();
    let (path, headers) = (request.uri.path(), &request.headers);
    let file = FILES.iter().find(|(name, ..)| *name == if path == "/" { "/index.html" } else { path });
    let mut response = match (file, path.strip_prefix("/api/")) {
        _ if !is_from_own_page(headers) => refusal(StatusCode::FORBIDDEN, "open the console at 127.0.0.1 or localhost"),
        _ if request.method != Method::GET => refusal(StatusCode::METHOD_NOT_ALLOWED, "the console only reads"),
        (Some((_, kind, text)), _) => ([(header::CONTENT_TYPE, *kind)], *text).into_response(),
        (_, Some("secret")) if guard.has_secret(headers) || guard.redeems_ticket(headers, client) => {
            as_json(StatusCode::OK, &json!({"secret": guard.secret()}))
        }
        (_, Some(_)) if !guard.has_secret(headers) => {
            refusal(StatusCode::UNAUTHORIZED, "open the URL that `kubectl vpc ui` has printed")
        }
        (_, Some(topic)) => {
            let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned();
            match answer(&live, topic, &query.filter(|(_, value)| !value.trim().is_empty()).collect()).await {
                Ok(answer) => as_json(StatusCode::OK, &answer),
                Err(error) => refusal(StatusCode::UNPROCESSABLE_ENTITY, &format!("{error:#}")),
            }
        }
        (None, None) => refusal(StatusCode::NOT_FOUND, "the console has no such file"),
    };
    let fixed = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn answer(live: &Live, topic: &str, query: &Query) -> anyhow::Result<Value> {
    let (snapshot, get) = (live.view(), |name: &str| query.get(name).map(|value| value.trim()));
    let need = |name| get(name).with_context(|| format!("{name} is missing"));
    let network = || snapshot.network(need("network")?);
    Ok(match topic {
        "overview" => json!({
            "networks": Vec::from_iter(snapshot.networks.iter().map(ResourceExt::name_any)),
            "network": network().ok().map(|network| items::overview(&snapshot, network)),
            "outage": *live.outage.lock(),
            "checkup": *live.checkup.lock(),
        }),
        "checkup" => {
            live.checkup.lock().take().inspect(|_| live.checkup_wanted.notify_one());
            Value::Null
        }
        "items" => {
            let wanted = items::Wanted { kind: get("kind"), words: get("q"), group: get("group"), group_by: get("by") };
            json!(items::list(&snapshot, network()?, &wanted, get("limit").map(str::parse).transpose()?))
        }
        "item" => json!(items::page(&snapshot, network()?, need("kind")?, need("id")?)?),
        "why" => json!(why(&snapshot, find(&snapshot.services, need("service")?)?)),
        "map" => json!(map::draw(&snapshot, network()?, get("by"), &live.traffic.lock())),
        "reach" => {
            let to = need("to")?.parse().ok().context("the port must be like 443, 53/udp or icmp")?;
            json!(reach::answer(&live.cluster, &snapshot, need("from")?, &to, get("network")).await?)
        }
        "flows" => {
            let mut filter = Filter::new(get("from"), get("to"), &snapshot.services)?;
            filter.network = get("network").map(str::to_owned);
            let mut table =
                json!(live.traffic.lock().table(&filter, get("verdict"), get("q"), get("kind").zip(get("of"))));
            table["commandToEnable"] =
                json!((!network()?.has_flow_logs()).then_some(command_to_enable(need("network")?)));
            table
        }
        "suggestion" => {
            let flow = live.traffic.lock().row(need("row")?.parse()?).context("that denial is no longer in memory")?;
            let (policy, note) = suggestion::allowing(&snapshot, &flow)?;
            json!({"manifest": output::yaml(&policy)?, "note": note})
        }
        _ => anyhow::bail!("the console has no such answer"),
    })
}

fn refusal(status: StatusCode, message: &str) -> Response {
    as_json(status, &json!({"error": message}))
}

fn as_json(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
