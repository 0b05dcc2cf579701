//! A network's CA, which people install in their browsers. It can vouch only for servers, and only within its domains.

use std::collections::BTreeSet;

use anyhow::Context;
use rcgen::{CidrSubnet, ExtendedKeyUsagePurpose, GeneralSubtree, NameConstraints};
use time::{Duration, OffsetDateTime};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

use super::{Authorities, BACKDATE, Pair, authority_params, inspect};
use crate::token::Token;

impl Authorities {
    /// Works like `rotate`, and limits each authority to `domains`. One whose domains change keeps its key and name, so a
    /// client that has its former certificate still accepts all that this covered.
    pub fn rotate_within(
        &mut self,
        network: &str,
        domains: &BTreeSet<String>,
        now: OffsetDateTime,
        lifetime: Duration,
    ) -> anyhow::Result<()> {
        self.rotate_named(&format!("VPCNetwork {network}"), now, lifetime)?;
        for pair in self.0.iter_mut().filter(|pair| inspect(&pair.certificate, permitted).as_ref() != Some(domains)) {
            let alike = |own: &X509Certificate| {
                let (name, start) =
                    (own.subject().iter_common_name().next()?, own.validity().not_before.to_datetime() + BACKDATE);
                Some(authority_params(name.as_str().ok()?, start, own.validity().not_after.to_datetime() - start))
            };
            let mut params = inspect(&pair.certificate, alike).flatten().context("a certificate has no common name")?;
            let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
            params.name_constraints = Some(NameConstraints {
                permitted_subtrees: domains.iter().cloned().map(GeneralSubtree::DnsName).collect(),
                excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
            });
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            // Firefox refuses two certificates with one issuer and serial number, and the default follows from the key.
            params.serial_number = Some(Token::generate().id().as_bytes()[..19].to_vec().into());
            let key = pair.checked_key()?;
            *pair = Pair::from_parts(&params.self_signed(&key)?, &key);
        }
        Ok(())
    }

    /// Returns whether every authority may issue for the host.
    pub fn permits(&self, host: &str) -> bool {
        let permits =
            |own: &X509Certificate| permitted(own).iter().any(|domain| vpc_types::domain::is_within(host, domain));
        self.0.iter().all(|pair| inspect(&pair.certificate, permits) == Some(true))
    }
}

fn permitted(certificate: &X509Certificate) -> BTreeSet<String> {
    let constraints = certificate.name_constraints().ok().flatten();
    let subtrees = constraints.iter().flat_map(|constraints| constraints.value.permitted_subtrees.iter().flatten());
    subtrees
        .filter_map(|subtree| if let GeneralName::DNSName(name) = subtree.base { Some(name.to_owned()) } else { None })
        .collect()
}
