//! The fuzz target for a request's path and headers, and for another relay's discovery document.

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderValue},
};
use vpc_protocol::control;
use vpc_types::{fuzz::texts, names::is_dns_label};

use super::{
    coverage,
    document::{Document, Target, VERSION},
};

pub fn requests() -> Vec<Vec<u8>> {
    let document = r#"{"relay":"r","versions":[{"version":"v1","networks":{"red":"uid"}}]}"#;
    texts(&["/v1/networks/red/connect", "/v2/networks/red", "Bearer a.b.c", document])
}

pub fn request(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let target = Target::of(text);
    // The two parsers must agree, or the proxy could decide about one network while the relay serves another.
    if let Some(network) = control::network_in(text).filter(|name| is_dns_label(name)) {
        assert_eq!(target, Some(Target { version: VERSION.to_owned(), network: network.to_owned() }));
        assert_eq!(control::connect_path(network), text);
    }
    let headers: HeaderMap = HeaderValue::from_bytes(input).into_iter().map(|value| (AUTHORIZATION, value)).collect();
    let token = coverage::bearer(&headers).inspect(|token| assert_eq!(text[6..].trim(), token.reveal()));
    let document = serde_json::from_str::<Document>(text).inspect(|document| {
        assert_eq!(serde_json::from_str::<Document>(&serde_json::to_string(document).unwrap()).unwrap(), *document);
    });
    target.is_some() || token.is_some() || document.is_ok()
}
