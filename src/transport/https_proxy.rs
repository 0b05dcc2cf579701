//! Connects to a server through the proxy that `HTTPS_PROXY` names.

use anyhow::{Context, ensure};
use axum::body::Body;
use hyper::{Request, header, upgrade};
use hyper_util::{
    client::proxy::matcher::{Intercept, Matcher},
    rt::TokioIo,
};
use tokio::net::TcpStream;
use vpc_command_line::no_proxy;
use vpc_runtime::http_client::{self, Reply};
use vpc_types::names::HostPort;

use super::reach::Connector;

/// Returns the proxy for this address, unless there is none or `NO_PROXY` exempts the address.
pub fn for_address(server: &HostPort) -> Option<Intercept> {
    chosen(server, |name| std::env::var(name).ok())
}

fn chosen(server: &HostPort, variable: impl Fn(&str) -> Option<String>) -> Option<Intercept> {
    // As in curl, a domain with a leading dot also matches the domain itself.
    let exempt = no_proxy::read("NO_PROXY", &variable).unwrap_or_default();
    let exempt = Vec::from_iter(exempt.split(',').map(|entry| entry.trim().trim_start_matches('.'))).join(",");
    let (host, port) = server.parts();
    let proxy = no_proxy::read("HTTPS_PROXY", &variable).filter(|_| !no_proxy::lists(&exempt, host, port))?;
    Matcher::builder().https(proxy).build().intercept(&format!("https://{server}").parse().ok()?)
}

/// Returns the proxy's address as `host:port`.
pub fn host_of(proxy: &Intercept) -> String {
    format!("{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80))
}

/// Opens an HTTP CONNECT tunnel to the server. The caller must apply a timeout.
pub async fn tunnel(proxy: &Intercept, server: &HostPort, connector: &impl Connector) -> anyhow::Result<TcpStream> {
    ensure!(proxy.uri().scheme_str() == Some("http"), "only an http:// proxy is supported");
    let addresses = connector.look_up(&host_of(proxy)).await;
    ensure!(!addresses.is_empty(), "its name does not resolve");
    let mut request = Request::connect(server.as_str()).header(header::HOST, server.as_str()).body(Body::empty())?;
    request.headers_mut().extend(proxy.basic_auth().map(|value| (header::PROXY_AUTHORIZATION, value.clone())));
    let Reply { response, connection: _connection } =
        http_client::send(connector.connect(addresses).await?, request).await?;
    ensure!(response.status().is_success(), "it answers {} to CONNECT {server}", response.status().as_u16());
    // In TLS the client speaks first, so the proxy has sent nothing after its answer.
    let tunnel = upgrade::on(response).await?.downcast::<TokioIo<TcpStream>>().ok().filter(|it| it.read_buf.is_empty());
    Ok(tunnel.context("it sends data after its answer to CONNECT")?.io.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_exempts_a_relay_by_name_or_by_address() {
        let is_proxied = |relay: &str, list: &str| {
            let variables = [("HTTPS_PROXY", ""), ("https_proxy", "http://p:3128"), ("NO_PROXY", list)];
            let variable = |name: &str| Some(variables.iter().find(|(own, _)| *own == name)?.1.to_owned());
            chosen(&relay.parse().unwrap(), variable).is_some()
        };
        for (relay, lists) in [
            ("192.0.2.1:6081", ["*", "a, 192.0.2.0/24", "192.0.2.1:6081"]),
            ("[2001:db8::1]:6081", ["*", "2001:db8::/32", "2001:db8::1"]),
            ("example.com:6081", ["*", ".example.com", "com"]),
        ] {
            assert!(is_proxied(relay, "") && is_proxied(relay, "other.com,192.0.2.1:1"), "{relay}");
            lists.into_iter().for_each(|list| assert!(!is_proxied(relay, list), "{relay} {list}"));
        }
    }
}
