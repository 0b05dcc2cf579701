//! Fuzz checks for the text that users type and the credentials that they copy.

use std::{fmt::Debug, net::IpAddr, str::FromStr, sync::LazyLock, time::Duration};

use crate::{
    api::selector::Selector,
    auth::{
        jwt::{self, Claims, Jwks, Keyring},
        token::{MAX_TOKEN_BYTES, Token},
    },
    command_line::{
        flags::{self, ListenAddr},
        ports::{Exposure, Forward, Protocol},
    },
    fuzz_target::{Target, texts},
    platform::text_file,
    types::{
        address::{NetworkPrefix, Overlay, parse_route},
        key::PublicKey,
        labels::{self, Labels},
        names::{self, HostPort},
    },
};

pub const TARGETS: &[Target] = &[
    Target { name: "jwt", check: token, examples: || texts(&[SIGNED.1.reveal()]) },
    Target {
        name: "selector",
        check: selector,
        examples: || texts(&["a=b,c!=d,!e,f", "x.io/t in (a, b),u notin (c),a==b,a=c"]),
    },
    Target { name: "flags", check: flag, examples: || texts(FLAGS) },
    Target { name: "address", check: address, examples: || texts(ADDRESSES) },
    Target {
        name: "text_file",
        check: file,
        examples: || vec![b"\xef\xbb\xbf a \r\n\nb".into(), b"\xff\xfea\0\n\0b\0".into()],
    },
];

const FLAGS: &[&str] =
    &["1m30s", "87600h", "1.5ms", ":80", "localhost:1", "[::1]:53=db.demo:5432/udp", "5432=db:1", "53/UDP", "app=web"];
const ADDRESSES: &[&str] = &[
    "Relay.example.com.:6081",
    "[2001:db8::1]:6081",
    "fd61:706f:7879::/48",
    "fd61:706f:7879:0:100::/72",
    "10.1.0.0/16",
    "vpc.internal.",
    "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=",
];

fn claims() -> Claims {
    Claims { sub: "uid".into(), cid: "id".into(), iat: 0, exp: 10 }
}

static SIGNED: LazyLock<(Jwks, Token)> = LazyLock::new(|| {
    let mut keyring = Keyring::default();
    keyring.rotate(0, 100, 10).unwrap();
    (keyring.jwks().unwrap(), keyring.sign(&claims()).unwrap())
});

/// Checks that no altered token verifies with different claims.
fn token(input: &[u8]) -> bool {
    let Some(token) = String::from_utf8(input.to_vec()).ok().and_then(Token::parse) else { return false };
    assert!(input.len() <= MAX_TOKEN_BYTES);
    assert!(jwt::is_jwt(&token) || !jwt::is_from_kubernetes(&token) && jwt::expiry_of(&token).is_none());
    let Ok(verified) = SIGNED.0.verify(&token, 0) else { return false };
    assert_eq!((verified, jwt::expiry_of(&token)), (claims(), Some(10)));
    assert!(SIGNED.0.verify(&token, 10).is_err());
    true
}

/// Checks that a selector parses to the same value after it is written out.
fn selector(input: &[u8]) -> bool {
    let Ok(selector) = String::from_utf8_lossy(input).parse::<Selector>() else { return false };
    let pairs = selector.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
    let terms = selector.match_expressions.iter().map(|term| match term.operator.as_str() {
        "Exists" => term.key.clone(),
        "DoesNotExist" => format!("!{}", term.key),
        operator => format!("{} {} ({})", term.key, operator.to_lowercase(), term.values.join(",")),
    });
    assert_eq!(pairs.chain(terms).collect::<Vec<_>>().join(",").parse::<Selector>().unwrap(), selector);
    assert!(selector.match_labels.is_empty() || !selector.matches(&Labels::new()));
    true
}

fn reads_back<T: FromStr<Err: Debug> + PartialEq + Debug>(text: &str, write: impl Fn(&T) -> String) -> bool {
    text.parse::<T>().inspect(|value| assert_eq!(write(value).parse::<T>().unwrap(), *value)).is_ok()
}

fn flag(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let duration = flags::parse_duration(text).inspect(|duration| {
        assert!(duration.as_secs() <= 10 * 365 * 24 * 3600);
        assert_eq!(flags::parse_interval(text).is_ok(), *duration >= Duration::from_millis(10));
        assert_eq!(flags::parse_lifetime(text).is_ok(), *duration >= Duration::from_secs(1));
    });
    let suffix = |protocol: Protocol| format!("/{protocol:?}");
    [
        duration.is_ok(),
        reads_back(text, ListenAddr::to_string),
        reads_back(text, |it: &Forward| format!("{}={}{}", it.local, it.to, suffix(it.protocol))),
        reads_back(text, |it: &Exposure| format!("{}{}", it.port, it.only.map(suffix).unwrap_or_default())),
        labels::parse_pair(text).is_ok_and(|pair| labels::check_declared(&[pair].into()).is_ok()),
    ]
    .contains(&true)
}

fn address(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    if let Ok(address) = text.parse::<HostPort>() {
        let (host, port) = address.parts();
        assert!(port > 0 && (host.parse::<IpAddr>().is_ok() || names::is_dns_name(host.trim_end_matches('.'))));
        // The address goes into URLs and HTTP headers unchanged, so its port must be in canonical form.
        assert!(address.as_str().ends_with(&format!(":{port}")));
    }
    assert!(names::label_from_hostname(text).is_none_or(|label| names::is_dns_label(&label)));
    assert!(!names::is_dns_name(text) || labels::check_value(&names::shorten(text)).is_ok());
    let longest = |zone: &String| format!("{0}.{0}.node.{0}.{zone}", "a".repeat(63));
    [
        reads_back(text, HostPort::to_string),
        reads_back(text, NetworkPrefix::to_string),
        text.parse::<Overlay>().inspect(|overlay| assert_eq!(overlay.network(77).id(), 77)).is_ok(),
        parse_route(text).inspect(|route| assert_eq!(parse_route(&route.to_string()).unwrap(), route.trunc())).is_ok(),
        names::parse_zone(text).inspect(|zone| assert!(names::is_dns_name(&longest(zone)))).is_ok(),
        PublicKey::try_from(text.to_owned()).inspect(|key| assert_eq!(key.to_string(), text)).is_ok(),
    ]
    .contains(&true)
}

/// Checks that tidying is idempotent and does not depend on the encoding.
fn file(input: &[u8]) -> bool {
    let Some(text) = text_file::tidy(input) else { return false };
    assert!(text.lines().all(|line| !line.is_empty() && line.trim() == line));
    let utf16: Vec<_> = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_be_bytes).collect();
    assert_eq!([text_file::tidy(text.as_bytes()), text_file::tidy(&utf16)], [Some(text.clone()), Some(text)]);
    true
}
