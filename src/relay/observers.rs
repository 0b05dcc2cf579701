//! Answers observers' requests for what is too fleeting for the API: devices' activity, and recent flows.

use axum::{
    http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use vpc_auth::token::Token;
use vpc_protocol::{
    audit::FLOWS_PATH,
    devices::{ACTIVITY_PAGE, OBSERVER_HEADER},
};

use crate::{
    Shared,
    peer_proxy::{as_json, status},
};

pub fn answer(shared: &Shared, uri: &Uri, headers: &HeaderMap) -> Response {
    if !is_from_observer(shared, headers) {
        let cure = format!("send the key token of the Secret vpc-observer as {OBSERVER_HEADER}");
        return status(StatusCode::FORBIDDEN, &format!("only observers may ask this: {cure}"));
    }
    let after = uri.query().and_then(|query| query.strip_prefix("after=")).unwrap_or_default();
    if uri.path() == FLOWS_PATH {
        let page = shared.audit.recent_flows(after.parse().unwrap_or(0));
        return ([(CONTENT_TYPE, "application/json")], page).into_response();
    }
    as_json(StatusCode::OK, &Vec::from_iter(shared.feed.gateways.lock().activity_after(after).take(ACTIVITY_PAGE)))
}

fn is_from_observer(shared: &Shared, headers: &HeaderMap) -> bool {
    let token = headers.get(OBSERVER_HEADER).and_then(|token| Token::parse(token.to_str().ok()?.to_owned()));
    let id = shared.feed.identity.borrow().as_ref().and_then(|identity| identity.observer_id.clone());
    token.zip(id).is_some_and(|(token, id)| token.has_id(&id))
}
