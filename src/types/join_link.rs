//! The link that tells an agent where a network is. It holds no secret.

use std::{fmt, str::FromStr};

use anyhow::{Context, bail, ensure};

use super::names::{HostPort, parse_dns_label};

const SCHEME: &str = "vpc://";
const MAX_RELAYS: usize = 64;
const MAX_FINGERPRINTS: usize = 8;

/// It is written `vpc://RELAY[,RELAY]/NETWORK/FINGERPRINT[,FINGERPRINT][/PROVIDER]`. There is no `?` or `&` in that, since
/// people paste it into a shell without quotes.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinLink {
    pub relays: Vec<HostPort>,
    pub network: String,
    /// The SHA-256 of each CA's certificate, in hexadecimal. There are several while a CA is being replaced.
    pub fingerprints: Vec<String>,
    /// The identity provider to log in with. `None` takes the network's first.
    pub provider: Option<String>,
}

impl FromStr for JoinLink {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        // Mail and chat programs wrap a link in these, and it may end a sentence.
        let is_wrapping = |c: char| c.is_whitespace() || "<>\"'`“”‘’().,;\u{200b}\u{feff}".contains(c);
        let text = text.trim_matches(is_wrapping).to_ascii_lowercase();
        let rest = text.strip_prefix(SCHEME).context("expected the link that `kubectl vpc invite` prints: vpc://…")?;
        let (relays, network, fingerprints, provider) = match Vec::from_iter(rest.trim_end_matches('/').split('/'))[..]
        {
            [relays, network, fingerprints] => (relays, network, fingerprints, None),
            [relays, network, fingerprints, provider] => (relays, network, fingerprints, Some(provider)),
            _ => bail!("expected vpc://RELAY/NETWORK/FINGERPRINT: copy the whole link"),
        };
        let relays = relays
            .split(',')
            .map(str::parse)
            .collect::<Result<Vec<_>, _>>()
            .context("a relay in it is not HOST:PORT")?;
        let fingerprints = Vec::from_iter(fingerprints.split(',').map(str::to_owned));
        let is_sha256 = |text: &String| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(
            fingerprints.iter().all(is_sha256),
            "its fingerprint is not 64 hexadecimal digits: copy the whole link"
        );
        ensure!(
            relays.len() <= MAX_RELAYS && fingerprints.len() <= MAX_FINGERPRINTS,
            "it may hold at most {MAX_RELAYS} relays and {MAX_FINGERPRINTS} fingerprints"
        );
        let provider = provider.map(parse_dns_label).transpose()?;
        Ok(Self { relays, network: parse_dns_label(network)?, fingerprints, provider })
    }
}

impl fmt::Display for JoinLink {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let relays = Vec::from_iter(self.relays.iter().map(HostPort::as_str)).join(",");
        write!(f, "{SCHEME}{relays}/{}/{}", self.network, self.fingerprints.join(","))?;
        self.provider.iter().try_for_each(|provider| write!(f, "/{provider}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_survives_chat_programs_and_a_cut_one_is_named() {
        let clean = format!("vpc://relay.example.com:6081,[2001:db8::1]:443/demo/{}", "ab".repeat(32));
        for pasted in [format!(" <{clean}>.\r\n"), format!("“{clean}/”"), clean.to_uppercase()] {
            assert_eq!(pasted.parse::<JoinLink>().unwrap().to_string(), clean);
        }
        let with_provider = format!("{clean}/company");
        assert_eq!(with_provider.parse::<JoinLink>().unwrap().to_string(), with_provider);
        for (text, cause) in [
            (&clean[..clean.len() - 1], "64 hexadecimal digits"),
            (&clean[..40], "copy the whole link"),
            (&clean.replace("vpc:", "https:"), "kubectl vpc invite"),
            (&clean.replace(":6081", ""), "not HOST:PORT"),
        ] {
            assert!(text.parse::<JoinLink>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
