//! Calls an identity provider over HTTPS.

use std::{io, sync::Arc};

use anyhow::{Context, anyhow, bail, ensure};
use axum::body::{Body, Bytes};
use hyper::{Method, Request, Response, Uri, header};
use rustls::{ClientConfig, client::danger::ServerCertVerifier};
use serde_json::Value;
use vpc_auth::{server_verifier::Verifier, tls};
use vpc_transport::{
    https,
    reach::{Connector, reach},
};
use vpc_types::names::HostPort;

const MAX_REDIRECTS: usize = 3;
/// The Kubernetes API server refuses to give its keys as plain JSON.
const ACCEPTED: &str = "application/json, application/jwk-set+json";
const USER_AGENT: &str = concat!("vpc-operator/", env!("CARGO_PKG_VERSION"));

/// The provider does not answer, or answers that it is out of order. This may pass by itself.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach {url}: {cause}")]
pub struct Unreachable {
    url: String,
    cause: String,
}

pub struct Http<'a, C> {
    tls: Arc<ClientConfig>,
    connector: &'a C,
}

impl<'a, C: Connector> Http<'a, C> {
    /// Trusts only `ca_bundle` or, if that is empty, the host's CAs and the public ones. Our image has none of its own.
    pub fn new(ca_bundle: &str, connector: &'a C) -> anyhow::Result<Self> {
        let verifier: Arc<dyn ServerCertVerifier> = if ca_bundle.trim().is_empty() {
            let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned();
            Arc::new(rustls_platform_verifier::Verifier::new_with_extra_roots(public, tls::provider())?)
        } else {
            let lines = Vec::from_iter(ca_bundle.trim_start_matches('\u{feff}').lines().map(str::trim)).join("\n");
            let trusted =
                tls::certificates(&lines).context("caBundle must be PEM with its line breaks, and not base64")?;
            Arc::new(Verifier::new(trusted.iter().map(|one| one.to_vec()).collect(), None, &tls::provider()))
        };
        let builder = ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let tls = builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        Ok(Self { tls: Arc::new(tls), connector })
    }

    pub async fn get_json(&self, url: &str) -> anyhow::Result<Value> {
        let mut at = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(Method::GET, &at, String::new()).await?;
            let location = response.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(path) if path.starts_with('/') => at = format!("https://{}{path}", parse(&at)?.1),
                Some(elsewhere) => at = elsewhere.to_owned(),
                None => {
                    ensure!(response.status().is_success(), "{url} answers {}", response.status());
                    return serde_json::from_slice(response.body())
                        .ok()
                        .with_context(|| format!("{url} gives no JSON"));
                }
            }
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    pub async fn post(&self, url: &str, form: &[(&str, &str)]) -> anyhow::Result<Response<Bytes>> {
        self.send(Method::POST, url, encode(form)).await
    }

    /// Succeeds for any answer but that of a server which is out of order.
    pub async fn check(&self, url: &str) -> anyhow::Result<()> {
        self.send(Method::GET, url, String::new()).await.map(drop)
    }

    async fn send(&self, method: Method, url: &str, form: String) -> anyhow::Result<Response<Bytes>> {
        let (uri, server) = parse(url)?;
        let mut request = Request::builder()
            .uri(uri.path_and_query().map_or("/", |path| path.as_str()))
            .header(header::HOST, server.as_str().trim_end_matches(":443"))
            .header(header::ACCEPT, ACCEPTED)
            .header(header::USER_AGENT, USER_AGENT);
        if method == Method::POST {
            request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        }
        let request = request.method(method).body(Body::from(form))?;
        let exchange = async {
            let stream = reach(&server, self.connector, anyhow::Error::from).await?;
            let response =
                https::exchange(stream, (self.tls.clone(), server.parts().0), request, explain_tls).await?.response;
            ensure!(!response.status().is_server_error(), "it answers {}", response.status());
            Ok(response)
        };
        exchange.await.map_err(|cause| Unreachable { url: url.to_owned(), cause: format!("{cause:#}") }.into())
    }
}

pub fn encode(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// Returns an `https://` URL and its server. Tokens must never travel in the clear, so any other is an error.
pub fn parse(url: &str) -> anyhow::Result<(Uri, HostPort)> {
    let uri = url.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("https"));
    let server = |uri: &Uri| format!("{}:{}", uri.host()?, uri.port_u16().unwrap_or(443)).parse().ok();
    uri.and_then(|uri| server(&uri).map(|server| (uri, server)))
        .with_context(|| format!("{url:.200?} is not an https:// URL"))
}

fn explain_tls(error: &io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            rustls::CertificateError::Expired | rustls::CertificateError::ExpiredContext { .. },
        )) => {
            anyhow!("its certificate has expired")
        }
        Some(rustls::Error::InvalidCertificate(cause)) => {
            anyhow!("its certificate is not trusted ({cause}): put its CA into the provider's caBundle")
        }
        _ => anyhow!("the TLS handshake failed ({error})"),
    }
}
