//! Decides which relay certificates are trusted and which are revoked. It does no I/O. Times are seconds since the
//! epoch.
//!
//! Deleting the Secret `vpc-ca` replaces the authorities. Deleting `vpc-relay-tls` raises the generation number in the
//! relays' certificates, which revokes all earlier certificates without needing a record of them.

use serde::{Deserialize, Serialize};
use vpc_types::key::sha256_hex;
use x509_parser::{parse_x509_certificate, pem::parse_x509_pem};

use super::certificates;

/// Limits the list of revoked authorities. The oldest entries are dropped first.
const MAX_REVOKED: usize = 1024;
/// An authority that is dropped this close to its expiry counts as expired, since the manager's clock may be ahead.
const CLOCK_SKEW: i64 = 24 * 3600;

#[derive(Clone, Debug)]
pub struct Authority {
    pem: String,
    der: Vec<u8>,
    /// The SHA-256 of the public key, so that two certificates for the same key are the same authority.
    id: String,
    created: i64,
    expires: i64,
}

impl PartialEq for Authority {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Authority {
    fn all_in(bundle: &str) -> Vec<Self> {
        let parse = |pem: String| {
            let der = parse_x509_pem(pem.as_bytes()).ok()?.1.contents;
            let certificate = parse_x509_certificate(&der).ok()?.1;
            let (id, validity) = (sha256_hex(certificate.public_key().raw), certificate.validity());
            let (created, expires) = (validity.not_before.timestamp(), validity.not_after.timestamp());
            Some(Self { pem, der, id, created, expires })
        };
        certificates::blocks(bundle).into_iter().filter_map(parse).collect()
    }

    fn fingerprint(&self) -> String {
        sha256_hex(&self.der)
    }

    fn has_signed(&self, certificate: &[u8]) -> bool {
        let (Ok((_, own)), Ok((_, signed))) = (parse_x509_certificate(&self.der), parse_x509_certificate(certificate))
        else {
            return false;
        };
        signed.verify_signature(Some(own.public_key())).is_ok()
    }

    fn is_newer_than(&self, others: &[Self]) -> bool {
        others.iter().all(|other| other.created < self.created)
    }

    /// Returns whether this authority's absence from `bundle` revokes it. A bundle that keeps one of the `known`
    /// authorities is a rotation. In that case a missing authority is not revoked if it has expired, or if it is a
    /// successor that the bundle's sender has not learned yet.
    fn is_revoked_by(&self, bundle: &[Self], known: &[Self], now: i64) -> bool {
        let is_rotation = bundle.iter().any(|authority| known.contains(authority));
        let is_excused = is_rotation && (self.expires <= now + CLOCK_SKEW || self.is_newer_than(bundle));
        !bundle.contains(self) && !is_excused
    }
}

/// The trust anchors that a relay's certificate is verified against.
#[derive(Clone, Debug, Default)]
pub struct Anchors {
    /// The authorities from the relays' Secret, or those that a relay announced.
    announced: Vec<Authority>,
    /// The lowest generation accepted in a certificate from an `announced` authority.
    pub generation: u64,
    /// The authorities that are known only from `--ca-file`.
    configured: Vec<Authority>,
}

/// The signer and generation of an open connection's certificate, which are kept to detect a later revocation.
#[derive(Clone, Debug)]
pub struct Basis {
    signer: Authority,
    generation: u64,
}

impl Basis {
    pub fn fingerprint(&self) -> String {
        self.signer.fingerprint()
    }
}

impl Anchors {
    pub fn new(bundle: &str, generation: u64) -> Self {
        Self { announced: Authority::all_in(bundle), generation, configured: Vec::new() }
    }

    pub fn pem(&self) -> String {
        self.authorities().map(|authority| authority.pem.as_str()).collect()
    }

    pub fn fingerprints(&self) -> Vec<String> {
        self.authorities().map(Authority::fingerprint).collect()
    }

    /// Returns the PEM of the authorities that have one of these fingerprints.
    pub fn pem_of(&self, fingerprints: &[String]) -> String {
        let chosen = self.authorities().filter(|authority| fingerprints.contains(&authority.fingerprint()));
        chosen.map(|authority| authority.pem.as_str()).collect()
    }

    /// Returns `None` if the certificate is revoked or from an unknown authority. rustls checks its names and dates.
    pub fn basis_of(&self, certificate: &[u8]) -> Option<Basis> {
        let signer = self.authorities().find(|authority| authority.has_signed(certificate))?.clone();
        Some(Basis { signer, generation: certificates::generation_of(certificate) })
            .filter(|basis| self.includes(basis))
    }

    /// Returns whether a certificate of this signer and generation is trusted.
    pub fn includes(&self, Basis { signer, generation }: &Basis) -> bool {
        if self.announced.contains(signer) { *generation >= self.generation } else { self.configured.contains(signer) }
    }

    /// Returns whether the change from `earlier` is a revocation, as opposed to a renewal or a rotation.
    pub fn revokes(&self, earlier: &Self, now: i64) -> bool {
        let known = &earlier.announced;
        self.generation > earlier.generation || known.iter().any(|old| old.is_revoked_by(&self.announced, known, now))
    }

    fn authorities(&self) -> impl Iterator<Item = &Authority> {
        self.announced.iter().chain(&self.configured)
    }
}

/// The trust state that an agent has learned from relays. This struct is also its storage format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// The hash of the `--ca-file` that authenticated the relay that sent `bundle`.
    ca_file_sha256: String,
    bundle: String,
    #[serde(default)]
    generation: u64,
    /// The IDs of revoked authorities, oldest first. They stay revoked even if `--ca-file` changes.
    #[serde(default)]
    revoked: Vec<String>,
}

/// A relay's `trust` message, and the connection that it came on.
pub struct News<'a> {
    pub bundle: &'a str,
    pub generation: u64,
    /// The contents of `--ca-file` when that connection was opened.
    pub ca_file: &'a str,
}

impl Trust {
    /// Combines the learned state with `ca_file`. If the two are unrelated, the learned bundle is ignored: the file is
    /// for another installation, or from after a CA replacement that the agent missed. Otherwise the file adds only the
    /// authorities that are newer than the learned ones.
    pub fn anchors(&self, ca_file: &str) -> Anchors {
        let (mut announced, mut configured) = (Authority::all_in(&self.bundle), Authority::all_in(ca_file));
        let is_related = self.ca_file_sha256 == sha256_hex(ca_file.as_bytes())
            || configured.iter().any(|authority| announced.contains(authority) || self.has_revoked(authority));
        if !is_related {
            announced.clear();
        }
        configured.retain(|authority| !self.has_revoked(authority) && authority.is_newer_than(&announced));
        Anchors { announced, generation: if is_related { self.generation } else { 0 }, configured }
    }

    /// Returns the state after applying `news`, which can never undo a revocation. `open` describes the agent's open
    /// connections, which may have been verified against an earlier `--ca-file`.
    pub fn after<'a>(&self, news: &News, open: impl Iterator<Item = &'a Basis>, now: i64) -> anyhow::Result<Self> {
        let mut bundle = Authority::all_in(news.bundle);
        bundle.retain(|authority| !self.has_revoked(authority));
        anyhow::ensure!(!bundle.is_empty(), "it names no CA that is not revoked: delete Secret vpc-ca for a new one");

        let before = self.anchors(news.ca_file);
        let known: Vec<_> = before.authorities().cloned().collect();
        let (mut revoked, in_file) = (self.revoked.clone(), Authority::all_in(news.ca_file));
        for authority in known.iter().chain(&in_file).chain(open.map(|basis| &basis.signer).collect::<Vec<_>>()) {
            if authority.is_revoked_by(&bundle, &known, now) && !revoked.contains(&authority.id) {
                revoked.push(authority.id.clone());
            }
        }
        revoked.drain(..revoked.len().saturating_sub(MAX_REVOKED));

        let is_continued = bundle.iter().any(|authority| before.announced.contains(authority));
        let successors = before.announced.iter().filter(|known| is_continued && known.is_newer_than(&bundle));
        Ok(Self {
            ca_file_sha256: sha256_hex(news.ca_file.as_bytes()),
            bundle: bundle.iter().chain(successors).map(|authority| authority.pem.as_str()).collect(),
            generation: news.generation.max(if is_continued { before.generation } else { 0 }),
            revoked,
        })
    }

    /// Returns whether a connection's certificate is revoked, in which case the connection must be closed.
    pub fn revokes(&self, basis: &Basis) -> bool {
        self.has_revoked(&basis.signer) || basis.generation < self.generation
    }

    /// Forgets the authorities that relays have announced, but not those that they have revoked.
    pub fn only_revocations(&self) -> Self {
        Self { revoked: self.revoked.clone(), ..Self::default() }
    }

    /// Returns whether this state holds any information that `ca_file` does not.
    pub fn adds_to(&self, ca_file: &str) -> bool {
        self.generation > 0 || !self.revoked.is_empty() || Authority::all_in(&self.bundle) != Authority::all_in(ca_file)
    }

    fn has_revoked(&self, authority: &Authority) -> bool {
        self.revoked.contains(&authority.id)
    }
}

#[cfg(test)]
mod tests {
    use time::{Duration, OffsetDateTime};

    use super::*;
    use crate::certificates::{Authorities, RELAY_NAME, tests::authorities};

    fn day(number: i64) -> OffsetDateTime {
        OffsetDateTime::UNIX_EPOCH + Duration::days(20_000 + number)
    }

    fn pem(authorities: &Authorities) -> String {
        authorities.stored().certificate
    }

    fn certificate(authorities: &Authorities, generation: u64, on: i64) -> Vec<u8> {
        let pair = authorities.certify(RELAY_NAME, generation, None, day(on), Duration::days(90)).unwrap();
        parse_x509_pem(pair.certificate.as_bytes()).unwrap().1.contents
    }

    fn told(trust: &Trust, ca_file: &str, bundle: &str, generation: u64, on: i64) -> Trust {
        trust.after(&News { bundle, generation, ca_file }, [].iter(), day(on).unix_timestamp()).unwrap()
    }

    fn accepts(trust: &Trust, ca_file: &str, certificate: &[u8]) -> bool {
        trust.anchors(ca_file).basis_of(certificate).is_some()
    }

    #[test]
    fn a_replaced_authority_stays_revoked_under_any_file_and_any_news_whatever_the_clocks_said() {
        for made_on in [-1, 0, 1] {
            let (old, new) = (authorities(day(0)), authorities(day(made_on)));
            let (leaked, current) = (certificate(&old, u64::MAX, 1), certificate(&new, 0, 1));
            assert!(accepts(&Trust::default(), &pem(&old), &leaked));
            let trust = told(&Trust::default(), &pem(&old), &pem(&new), 0, 1);
            let both = pem(&new) + &pem(&old);
            let talked_to = told(&trust, &both, &both, 0, 1);
            for file in [pem(&old), format!("# saved again\n{}", pem(&old)), both.clone(), pem(&new)] {
                for trust in [&trust, &talked_to] {
                    assert_eq!([&leaked, &current].map(|it| accepts(trust, &file, it)), [false, true]);
                }
            }
            assert!(trust.after(&News { bundle: &pem(&old), generation: 0, ca_file: &both }, [].iter(), 0).is_err());
        }
    }

    #[test]
    fn news_also_revokes_what_was_left_in_the_file_and_what_another_connection_rests_on() {
        let (old, new) = (authorities(day(0)), authorities(day(1)));
        let (leaked, both) = (certificate(&old, 0, 1), pem(&old) + &pem(&new));
        assert!(!accepts(&told(&Trust::default(), &both, &pem(&new), 0, 1), &pem(&old), &leaked));

        let open = Trust::default().anchors(&pem(&old)).basis_of(&leaked).unwrap();
        let news = News { bundle: &pem(&new), generation: 0, ca_file: &pem(&new) };
        assert!(Trust::default().after(&news, [&open].into_iter(), day(1).unix_timestamp()).unwrap().revokes(&open));
    }

    #[test]
    fn a_generation_revokes_the_earlier_ones_and_admits_the_later_ones() {
        let authorities = authorities(day(0));
        let file = pem(&authorities);
        let trust = told(&told(&Trust::default(), &file, &file, 5, 1), &file, &file, 0, 1);
        let accepted = [0, 4, 5, 6].map(|generation| accepts(&trust, &file, &certificate(&authorities, generation, 1)));
        assert_eq!(accepted, [false, false, true, true]);
        assert!(Anchors::new(&file, 5).revokes(&Anchors::new(&file, 4), 0));
    }

    #[test]
    fn rotation_revokes_nothing_even_with_a_relay_that_is_behind() {
        let mut authorities = authorities(day(0));
        let first = pem(&authorities);
        let open = Trust::default().anchors(&first).basis_of(&certificate(&authorities, 0, 0)).unwrap();
        let (mut trust, mut before) = (Trust::default(), first.clone());
        for on in [501, 751, 1000, 1002, 1502] {
            authorities.rotate(day(on), Duration::days(1000)).unwrap();
            let bundle = pem(&authorities);
            trust = told(&told(&trust, &first, &bundle, 0, on), &first, &before, 0, on);
            assert!(accepts(&trust, &first, &certificate(&authorities, 0, on + 250)), "on day {on}");
            assert!(trust.revoked.is_empty() && !trust.revokes(&open), "on day {on}");
            assert!(!Anchors::new(&bundle, 0).revokes(&Anchors::new(&before, 0), day(on).unix_timestamp()));
            before = bundle;
        }
    }

    #[test]
    fn the_file_of_another_installation_starts_afresh_and_so_does_the_way_back() {
        let (one, other) = (authorities(day(1)), authorities(day(0)));
        let mut trust = told(&Trust::default(), &pem(&one), &pem(&one), 7, 1);
        for (next, last) in [(&other, &one), (&one, &other)] {
            assert!(accepts(&trust, &pem(next), &certificate(next, 0, 1)));
            assert!(!accepts(&trust, &pem(next), &certificate(last, 7, 1)));
            trust = told(&trust, &pem(next), &pem(next), 0, 1);
        }
    }
}
