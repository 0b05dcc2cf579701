//! Verifies the API server or an identity provider as Go does: a certificate that is itself trusted needs no issuer.

use std::path::PathBuf;

use parking_lot::Mutex;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

#[derive(Debug)]
pub struct Verifier {
    trusted: Mutex<Vec<CertificateDer<'static>>>,
    /// The CA file in a pod, which the kubelet rewrites when the cluster's CA changes.
    file: Option<PathBuf>,
    algorithms: WebPkiSupportedAlgorithms,
    accepts_any: bool,
}

impl Verifier {
    pub fn new(trusted: Vec<Vec<u8>>, file: Option<PathBuf>, provider: &CryptoProvider) -> Self {
        let trusted = Mutex::new(trusted.into_iter().map(CertificateDer::from).collect());
        Self { trusted, file, algorithms: provider.signature_verification_algorithms, accepts_any: false }
    }

    pub(super) fn accepting_any(provider: &CryptoProvider) -> Self {
        Self { accepts_any: true, ..Self::new(Vec::new(), None, provider) }
    }

    /// Rereads the CA file and returns the trusted certificates. If it cannot be read, the previous ones stay in use.
    fn trusted(&self) -> Vec<CertificateDer<'static>> {
        let read = |file| CertificateDer::pem_file_iter(file).ok()?.collect::<Result<Vec<_>, _>>().ok();
        let fresh = self.file.as_ref().and_then(read).filter(|fresh| !fresh.is_empty());
        let mut trusted = self.trusted.lock();
        if let Some(fresh) = fresh {
            *trusted = fresh;
        }
        trusted.clone()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.accepts_any {
            return Ok(ServerCertVerified::assertion());
        }
        let (parsed, trusted) = (ParsedCertificate::try_from(own)?, self.trusted());
        if trusted.iter().any(|one| one[..] == own[..]) {
            check_validity(own, now)?;
        } else {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted);
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, self.algorithms.all)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Checks the validity period and the extended key usage, as chain verification would have done.
fn check_validity(certificate: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).or(Err(CertificateError::BadEncoding))?;
    let usage = certificate.extended_key_usage().or(Err(CertificateError::BadEncoding))?;
    match now.as_secs() as i64 {
        now if now < certificate.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > certificate.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ if usage.is_some_and(|usage| !usage.value.server_auth && !usage.value.any) => {
            Err(CertificateError::InvalidPurpose)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, Certificate, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd,
    };

    use super::*;

    fn own_ca(change: fn(&mut CertificateParams)) -> Certificate {
        let mut params = CertificateParams::new(["api".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut params);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    #[expect(deprecated, reason = "the provider that the product uses")]
    fn trusting(certificate: &Certificate, file: Option<PathBuf>) -> Verifier {
        Verifier::new(vec![certificate.der().to_vec()], file, &crypto::ring::default_provider())
    }

    fn takes(verifier: &Verifier, certificate: &Certificate, name: &str) -> bool {
        verifier.verify_server_cert(certificate.der(), &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn a_certificate_that_is_its_own_ca_must_be_the_trusted_one_current_and_for_this_server() {
        let (good, other) = (own_ca(|_| {}), own_ca(|_| {}));
        let verifier = trusting(&good, None);
        assert!(takes(&verifier, &good, "api"));
        assert!(!takes(&verifier, &good, "other") && !takes(&verifier, &other, "api"));
        for bad in [
            own_ca(|params| params.not_after = date_time_ymd(2001, 1, 1)),
            own_ca(|params| params.not_before = date_time_ymd(3001, 1, 1)),
            own_ca(|params| params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]),
        ] {
            assert!(!takes(&trusting(&bad, None), &bad, "api"));
        }
    }

    #[test]
    fn a_pod_follows_its_ca_file_and_keeps_the_last_good_one() {
        let (old, new, file) = (own_ca(|_| {}), own_ca(|_| {}), tempfile::NamedTempFile::new().unwrap());
        let verifier = trusting(&old, Some(file.path().to_owned()));
        for contents in [new.pem(), String::new()] {
            std::fs::write(&file, contents).unwrap();
            assert!(takes(&verifier, &new, "api") && !takes(&verifier, &old, "api"));
        }
    }
}
