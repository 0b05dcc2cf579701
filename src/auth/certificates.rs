//! The certificate authority, and the relays' certificate that it signs.

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use time::{Duration, OffsetDateTime};
use x509_parser::pem::parse_x509_pem;

/// Agents verify this name, whatever address they dialled.
pub const RELAY_NAME: &str = "relay.vpc.internal";

const AUTHORITY_LIFETIME: Duration = Duration::days(3650);
const RELAY_LIFETIME: Duration = Duration::days(90);
const RENEW_BEFORE: Duration = Duration::days(30);
/// Lets a machine whose clock is behind join.
const BACKDATE: Duration = Duration::days(1);

/// A certificate and its key, in PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Pair {
    pub fn new_authority(now: OffsetDateTime) -> anyhow::Result<Self> {
        let key = KeyPair::generate()?;
        let mut params = params("vpc-operator CA", now, AUTHORITY_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self::from_parts(&params.self_signed(&key)?, &key))
    }

    pub fn issue_for_relays(&self, now: OffsetDateTime) -> anyhow::Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, self.checked_key()?)?;
        let key = KeyPair::generate()?;
        let mut params = params(RELAY_NAME, now, RELAY_LIFETIME);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(RELAY_NAME.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(Self::from_parts(&params.signed_by(&key, &issuer)?, &key))
    }

    /// Whether it is whole, signed by `authority`, and far from expiry.
    pub fn is_current(&self, authority: &Self, now: OffsetDateTime) -> bool {
        let check = || {
            self.checked_key().ok()?;
            let (own, issuer) = (
                parse_x509_pem(self.certificate.as_bytes()).ok()?.1,
                parse_x509_pem(authority.certificate.as_bytes()).ok()?.1,
            );
            let (own, issuer) = (own.parse_x509().ok()?, issuer.parse_x509().ok()?);
            own.verify_signature(Some(issuer.public_key())).ok()?;
            Some(own.validity().not_after.to_datetime() - now > RENEW_BEFORE)
        };
        check().unwrap_or(false)
    }

    fn checked_key(&self) -> anyhow::Result<KeyPair> {
        let key = KeyPair::from_pem(&self.key).ok().context("the key is not PKCS #8 in PEM")?;
        let (_, pem) = parse_x509_pem(self.certificate.as_bytes()).ok().context("the certificate is not PEM")?;
        let certificate = pem.parse_x509().ok().context("the certificate is not X.509")?;
        ensure!(certificate.public_key().raw == key.subject_public_key_info(), "the key is not the certificate's");
        Ok(key)
    }

    fn from_parts(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        Self { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

/// When the first certificate in `pem` expires, in seconds since the epoch.
pub fn expiry(pem: &str) -> Option<i64> {
    Some(parse_x509_pem(pem.as_bytes()).ok()?.1.parse_x509().ok()?.validity().not_after.timestamp())
}

fn params(common_name: &str, now: OffsetDateTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - BACKDATE;
    params.not_after = now + lifetime;
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relay_certificate_is_replaced_when_old_foreign_or_damaged() {
        let now = OffsetDateTime::now_utc();
        let authority = Pair::new_authority(now).unwrap();
        let issued = authority.issue_for_relays(now).unwrap();
        assert!(issued.is_current(&authority, now + Duration::days(59)));
        assert!(!issued.is_current(&authority, now + Duration::days(61)));
        assert!(!issued.is_current(&Pair::new_authority(now).unwrap(), now));
        assert!(!Pair { key: authority.key.clone(), ..issued }.is_current(&authority, now));
    }
}
