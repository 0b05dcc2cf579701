//! Creates and rotates the certificate authorities, and issues server certificates from them.

mod constrained;

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use time::{Duration, OffsetDateTime};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, parse_x509_certificate, pem::parse_x509_pem};

/// Agents verify this name, whatever address they dialled.
pub const RELAY_NAME: &str = "relay.vpc.internal";
/// Envoys verify this name when they connect to the manager.
pub const XDS_NAME: &str = "xds.vpc.internal";

/// Certificates are backdated so that a machine whose clock is behind can connect.
const BACKDATE: Duration = Duration::days(1);

/// The prefix of the organizational unit that holds a certificate's generation, a counter used for revocation.
const GENERATION: &str = "generation ";

/// A certificate and its key, in PEM.
#[derive(Clone, Hash)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// The authorities to trust, oldest first.
///
/// An authority gets a successor when half of its lifetime is left, and the successor starts signing when a quarter is
/// left. A client that connects at least once in between learns the successor in time.
#[derive(Default)]
pub struct Authorities(Vec<Pair>);

impl Authorities {
    /// Parses a list of PEM certificates and a list of their keys, which must be in the same order.
    pub fn parse(stored: &Pair) -> anyhow::Result<Self> {
        let (certificates, keys) = (blocks(&stored.certificate), blocks(&stored.key));
        ensure!(!keys.is_empty() && keys.len() == certificates.len(), "it needs one key for each certificate");
        let pairs: Vec<_> =
            certificates.into_iter().zip(keys).map(|(certificate, key)| Pair { certificate, key }).collect();
        pairs.iter().try_for_each(|pair| pair.checked_key().map(drop))?;
        Ok(Self(pairs))
    }

    pub fn stored(&self) -> Pair {
        let join = |part: fn(&Pair) -> &str| self.0.iter().map(part).collect();
        Pair { certificate: join(|pair| &pair.certificate), key: join(|pair| &pair.key) }
    }

    pub fn rotate(&mut self, now: OffsetDateTime, lifetime: Duration) -> anyhow::Result<()> {
        self.rotate_named("vpc-operator CA", now, lifetime)
    }

    fn rotate_named(&mut self, name: &str, now: OffsetDateTime, lifetime: Duration) -> anyhow::Result<()> {
        self.0.retain(|authority| authority.life_left(now) > 0.0);
        if self.0.last().is_none_or(|newest| newest.life_left(now) <= 0.5) {
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            // The name includes the time, because verifiers distinguish authorities by name.
            let params = authority_params(&format!("{name:.50} {}", now.unix_timestamp()), now, lifetime);
            self.0.push(Pair::from_parts(&params.self_signed(&key)?, &key));
        }
        Ok(())
    }

    /// Returns `current` if it is intact, matches this name and generation, comes from the current signer, and has over
    /// a third of its lifetime left. Otherwise it issues a new certificate.
    pub fn certify(
        &self,
        name: &str,
        generation: u64,
        current: Option<Pair>,
        now: OffsetDateTime,
        lifetime: Duration,
    ) -> anyhow::Result<Pair> {
        let signer =
            self.0.iter().find(|authority| authority.life_left(now) > 0.25).context("no authority is valid")?;
        let is_signed = |pair: &Pair| {
            inspect(&pair.certificate, |own| {
                inspect(&signer.certificate, |issuer| own.verify_signature(Some(issuer.public_key())).is_ok())
            })
        };
        // Relays also use their certificate as a client certificate when they connect to each other.
        let is_for_clients = name == RELAY_NAME;
        let fits = |own: &X509Certificate| {
            let names = own.subject_alternative_name().ok().flatten();
            let usage = own.extended_key_usage().ok().flatten();
            names.is_some_and(|names| names.value.general_names.contains(&GeneralName::DNSName(name)))
                && usage.is_some_and(|usage| usage.value.client_auth == is_for_clients)
        };
        let is_good = |pair: &Pair| {
            pair.checked_key().is_ok()
                && pair.generation() == generation
                && is_signed(pair) == Some(Some(true))
                && inspect(&pair.certificate, fits) == Some(true)
        };
        if let Some(pair) = current.filter(|pair| is_good(pair) && pair.life_left(now) > 1.0 / 3.0) {
            return Ok(pair);
        }
        let issuer = Issuer::from_ca_cert_pem(&signer.certificate, signer.checked_key()?)?;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let mut params = params(name, now, lifetime);
        if generation > 0 {
            params.distinguished_name.push(DnType::OrganizationalUnitName, format!("{GENERATION}{generation}"));
        }
        params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.extended_key_usages.extend(is_for_clients.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        params.use_authority_key_identifier_extension = true;
        Ok(Pair::from_parts(&params.signed_by(&key, &issuer)?, &key))
    }
}

impl Pair {
    pub fn generation(&self) -> u64 {
        parse_x509_pem(self.certificate.as_bytes()).map_or(0, |(_, pem)| generation_of(&pem.contents))
    }

    /// Returns the remaining fraction of the certificate's own lifetime, so changing a lifetime flag causes no early
    /// renewal.
    fn life_left(&self, now: OffsetDateTime) -> f64 {
        let share = |certificate: &X509Certificate| {
            let validity = certificate.validity();
            let (start, end) = (validity.not_before.to_datetime() + BACKDATE, validity.not_after.to_datetime());
            (end - now) / (end - start).max(Duration::SECOND)
        };
        inspect(&self.certificate, share).unwrap_or(0.0)
    }

    fn checked_key(&self) -> anyhow::Result<KeyPair> {
        let key = KeyPair::from_pem(&self.key).ok().context("a key is not PKCS #8 in PEM")?;
        let matches =
            inspect(&self.certificate, |certificate| certificate.public_key().raw == key.subject_public_key_info());
        ensure!(matches.context("a certificate is not X.509 in PEM")?, "a key is not its certificate's");
        Ok(key)
    }

    fn from_parts(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        Self { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

/// Returns the expiry of the last (newest) certificate in `pem`, in seconds since the epoch.
pub fn expiry(pem: &str) -> Option<i64> {
    inspect(&pem[pem.rfind("-----BEGIN ")?..], |certificate| certificate.validity().not_after.timestamp())
}

/// Returns the generation of a DER certificate, or 0 if it has none.
pub fn generation_of(certificate: &[u8]) -> u64 {
    let read = |(_, certificate): (_, X509Certificate)| {
        let unit = certificate.subject().iter_organizational_unit().next()?;
        unit.as_str().ok()?.strip_prefix(GENERATION)?.parse().ok()
    };
    parse_x509_certificate(certificate).ok().and_then(read).unwrap_or(0)
}

pub(super) fn blocks(pem: &str) -> Vec<String> {
    pem.split("-----BEGIN ").skip(1).map(|block| format!("-----BEGIN {}\n", block.trim())).collect()
}

fn inspect<T>(pem: &str, look: impl FnOnce(&X509Certificate) -> T) -> Option<T> {
    Some(look(&parse_x509_pem(pem.as_bytes()).ok()?.1.parse_x509().ok()?))
}

fn authority_params(common_name: &str, now: OffsetDateTime, lifetime: Duration) -> CertificateParams {
    let mut params = params(common_name, now, lifetime);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn params(common_name: &str, now: OffsetDateTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    // X.509 limits the common name to 64 characters.
    params.distinguished_name.push(DnType::CommonName, format!("{common_name:.64}"));
    params.not_before = now - BACKDATE;
    params.not_after = now + lifetime;
    params
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn authorities(now: OffsetDateTime) -> Authorities {
        let mut authorities = Authorities::default();
        authorities.rotate(now, Duration::days(1000)).unwrap();
        authorities
    }

    #[test]
    fn a_successor_is_trusted_long_before_it_signs_and_an_expired_authority_goes() {
        let start = OffsetDateTime::now_utc();
        let mut authorities = authorities(start);
        let first = authorities.stored().certificate;
        let mut pair = authorities.certify(RELAY_NAME, 0, None, start, Duration::days(5000)).unwrap();
        for (day, trusted, reissued) in [(499, 1, false), (501, 2, false), (749, 2, false), (751, 2, true)] {
            let (now, before) = (start + Duration::days(day), pair.key.clone());
            authorities = Authorities::parse(&authorities.stored()).unwrap();
            authorities.rotate(now, Duration::days(1000)).unwrap();
            pair = authorities.certify(RELAY_NAME, 0, Some(pair), now, Duration::days(5000)).unwrap();
            assert_eq!((authorities.0.len(), pair.key != before), (trusted, reissued), "on day {day}");
        }
        authorities.rotate(start + Duration::days(1001), Duration::days(1000)).unwrap();
        assert!(!authorities.stored().certificate.contains(&first));
    }

    #[test]
    fn a_certificate_is_replaced_when_old_or_damaged() {
        let now = OffsetDateTime::now_utc();
        let authorities = authorities(now);
        let certify = |current, day| {
            authorities.certify(RELAY_NAME, 0, current, now + Duration::days(day), Duration::days(90)).unwrap()
        };
        let issued = certify(None, 0);
        let copy = |key: &str| Some(Pair { certificate: issued.certificate.clone(), key: key.to_owned() });
        assert_eq!(certify(copy(&issued.key), 59).certificate, issued.certificate);
        assert_ne!(certify(copy(&issued.key), 61).certificate, issued.certificate);
        assert_ne!(certify(copy(&authorities.stored().key), 0).certificate, issued.certificate);
    }
}
