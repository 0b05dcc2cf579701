//! Answers Envoy's external authorization: whether a request may go on, and who has sent it.

use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use hyper::{
    HeaderMap, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    http::uri::Authority,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::OwnedSemaphorePermit};
use vpc_protocol::envoy::{BACKEND_HEADER, CONNECTION_HEADER, IDENTITY_HEADER, MEMBER_HEADER, USER_HEADER};
use vpc_protocol::{access::TCP, flows::Onward};

use super::Callers;
use crate::flow_reports::{FlowReports, Leg};
use crate::userspace::{dialer::Dialer, inbound_ports::InboundPorts, stream::Stream};

pub async fn serve(envoy: TcpStream, permit: OwnedSemaphorePermit, dialer: Arc<Dialer>) -> Option<()> {
    let InboundPorts::Envoy(callers) = &dialer.inbound_ports else { return None };
    let flow_reports = &*dialer.flow_reports;
    let service = service_fn(|request: Request<Incoming>| async move {
        let unknown = || refusal(StatusCode::FORBIDDEN, "the Proxy does not know who has sent this request");
        Ok::<_, Infallible>(answer(request.headers(), callers, flow_reports).await.unwrap_or_else(unknown))
    });
    http1::Builder::new().serve_connection(TokioIo::new(Stream::host(envoy).holding(permit)), service).await.ok()
}

async fn answer(headers: &HeaderMap, callers: &Callers, flow_reports: &FlowReports) -> Option<Response<Body>> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let ((client, port), backend) = (text(CONNECTION_HEADER)?.split_once(' ')?, text(BACKEND_HEADER)?);
    let connection = callers.connection((client.parse().ok()?, port.parse().ok()?))?;
    let (service, port) = backend.split_once(':')?;
    let (port, [client, own]) = (port.parse().ok()?, connection.ends);
    let (caller, is_allowed) = connection.authorize(vpc_protocol::envoy::backend_id(service, port)).await?;
    let leg = || Leg { onward: Onward { backend: Some((service.to_owned(), port)), ..Onward::default() }, is_allowed };
    flow_reports.add_leg((TCP, client, own), leg, std::time::Instant::now());
    let host = text(header::HOST.as_str())?.parse::<Authority>().ok()?.host().to_ascii_lowercase();
    let mut response = match is_allowed.then(|| connection.token(&caller, &host, chrono::Utc::now().timestamp())) {
        None => refusal(
            StatusCode::FORBIDDEN,
            &format!("no VPCPolicy lets {} reach the service behind this route", caller.name),
        ),
        Some(Err(error)) => refusal(StatusCode::SERVICE_UNAVAILABLE, &format!("{error:#}")),
        Some(Ok(token)) => Response::builder().header(IDENTITY_HEADER, token.reveal()).body(Body::empty()).ok()?,
    };
    for (name, value) in [(MEMBER_HEADER, Some(caller.name)), (USER_HEADER, caller.user)] {
        let value =
            value.and_then(|value| HeaderValue::from_bytes(value.replace(char::is_control, " ").as_bytes()).ok());
        response.headers_mut().extend(value.map(|value| (header::HeaderName::from_static(name), value)));
    }
    Some(response)
}

fn refusal(status: StatusCode, why: &str) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("{why}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
