//! Builds the rustls client and server configurations, which allow only TLS 1.3.

use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, NamedGroup, RootCertStore, ServerConfig,
    ServerConnection, SignatureScheme, WantsVerifier,
    client::{
        WantsClientCert, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WantsServerCert, WebPkiClientVerifier},
    version::TLS13,
};

use super::{
    certificates::{Pair, RELAY_NAME},
    server_verifier,
    trust::Anchors,
};

/// A relay's TLS configuration. It accepts agents without a client certificate, and other relays with one.
#[derive(Clone)]
pub struct RelayConfig {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
    /// These anchors reject any generation older than that of the relay's own certificate.
    pub anchors: Arc<Anchors>,
}

impl RelayConfig {
    pub fn new(pair: &Pair, bundle: &str) -> anyhow::Result<Self> {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(bundle)?.into(), provider());
        let server = serving(server()?.with_client_cert_verifier(verifier.allow_unauthenticated().build()?), pair)?;
        let anchors = Arc::new(Anchors::new(bundle, pair.generation()));
        let client = trusting(anchors.clone())?.with_client_auth_cert(certificates(&pair.certificate)?, key(pair)?)?;
        Ok(Self { server, client: Arc::new(client), anchors })
    }

    /// Checks the name and generation of the client's certificate. The handshake has verified its signer, but not
    /// these.
    pub fn is_from_relay(&self, connection: &ServerConnection) -> bool {
        let check = || {
            let certificate = connection.peer_certificates()?.first()?;
            verify_server_name(&ParsedCertificate::try_from(certificate).ok()?, &RELAY_NAME.try_into().ok()?).ok()?;
            self.anchors.basis_of(certificate)
        };
        check().is_some()
    }
}

/// Delegates verification to rustls, and then also rejects a revoked generation.
#[derive(Debug)]
struct Verifier {
    webpki: Arc<WebPkiServerVerifier>,
    anchors: Arc<Anchors>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = self.webpki.verify_server_cert(certificate, intermediates, name, ocsp, now)?;
        self.anchors.basis_of(certificate).map(|_| verified).ok_or(CertificateError::Revoked.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

pub fn server_config(pair: &Pair) -> anyhow::Result<Arc<ServerConfig>> {
    serving(server()?.with_no_client_auth(), pair)
}

/// Trusts the authorities in `pem`, and no others.
pub fn client_config(pem: &str) -> anyhow::Result<Arc<ClientConfig>> {
    roots(pem)?;
    agent_config(Anchors::new(pem, 0))
}

pub fn agent_config(anchors: Anchors) -> anyhow::Result<Arc<ClientConfig>> {
    Ok(Arc::new(trusting(Arc::new(anchors))?.with_no_client_auth()))
}

/// Accepts any server. It is only for fetching CA certificates, which the caller checks against their fingerprints.
pub fn unverified_config() -> anyhow::Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let verifier = Arc::new(server_verifier::Verifier::accepting_any(&provider()));
    Ok(Arc::new(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()))
}

fn server() -> anyhow::Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
    Ok(ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?)
}

fn serving(builder: ConfigBuilder<ServerConfig, WantsServerCert>, pair: &Pair) -> anyhow::Result<Arc<ServerConfig>> {
    let key = key(pair)?;
    let mut config = builder.with_single_cert(certificates(&pair.certificate)?, key)?;
    // Session resumption is off, so clients verify the certificate on every connection.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

fn trusting(anchors: Arc<Anchors>) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let webpki = WebPkiServerVerifier::builder_with_provider(roots(&anchors.pem())?.into(), provider()).build()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(Verifier { webpki, anchors })))
}

fn roots(pem: &str) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem)? {
        roots.add(certificate).ok().context("a certificate in it is damaged")?;
    }
    Ok(roots)
}

fn key(pair: &Pair) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).ok().context("it holds no PEM private key")
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but the alternative is a second crypto library")]
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // rustls picks P-384 whenever both ends have it, whatever their order. It costs more than all the rest of a join.
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    Arc::new(provider)
}

pub fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let certificates = parsed.ok().context("its PEM is damaged")?;
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(certificates)
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, HandshakeKind};

    use super::*;

    #[test]
    fn a_handshake_takes_one_round_trip_and_x25519() {
        let issued = rcgen::generate_simple_self_signed([RELAY_NAME.to_owned()]).unwrap();
        let pair = Pair { certificate: issued.cert.pem(), key: issued.signing_key.serialize_pem() };
        let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]).unwrap();
        let config = builder.with_root_certificates(roots(&pair.certificate).unwrap()).with_no_client_auth();
        let client = ClientConnection::new(Arc::new(config), RELAY_NAME.try_into().unwrap()).unwrap();
        let server = ServerConnection::new(server_config(&pair).unwrap()).unwrap();
        let mut ends: [Connection; 2] = [client.into(), server.into()];
        for _ in 0..3 {
            let mut flight = Vec::new();
            ends[0].write_tls(&mut flight).unwrap();
            ends[1].read_tls(&mut &flight[..]).unwrap();
            ends[1].process_new_packets().unwrap();
            ends.reverse();
        }
        let agreed = |end: &Connection| (end.handshake_kind(), end.negotiated_key_exchange_group().map(|it| it.name()));
        assert_eq!(ends.each_ref().map(agreed), [(Some(HandshakeKind::Full), Some(NamedGroup::X25519)); 2]);
    }
}
