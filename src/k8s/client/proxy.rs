//! Chooses the proxy for the API server, by the rules of Go's `net/http`. It does no I/O.

use std::{fmt, net::IpAddr};

use anyhow::{Context, bail};
use hyper::Uri;
use percent_encoding::percent_decode_str;
use vpc_command_line::no_proxy::{self, split_port, unbracketed};

/// An HTTP or SOCKS5 proxy. Its `Display` output omits the credential.
pub struct Proxy {
    /// The proxy's URL, reduced to the scheme, host and port.
    pub address: Uri,
    /// The user name and the password.
    pub credential: Option<(String, String)>,
    setting: &'static str,
}

impl Proxy {
    /// Parses a proxy URL. Errors name `setting`, the URL's source, but never the URL, which may hold a password.
    pub fn parse(setting: &'static str, url: &str) -> anyhow::Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let scheme = scheme.to_ascii_lowercase();
        let usual_port = match scheme.as_str() {
            "http" => 80,
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            _ => bail!("{setting} must start with http://, https:// or socks5://"),
        };
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let (user, place) = authority.rsplit_once('@').map_or((None, authority), |(user, place)| (Some(user), place));
        let (host, port) = split_port(place);
        let port = port.map_or(Some(usual_port), |port| port.parse::<u16>().ok()).filter(|_| !host.is_empty());
        let address = port.and_then(|port| format!("{scheme}://{host}:{port}").parse().ok());
        let address =
            address.with_context(|| format!("{setting} is not of the form SCHEME://[USER:PASSWORD@]HOST[:PORT]"))?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credential = user.map(|user| user.split_once(':').unwrap_or((user, "")));
        Ok(Self { address, credential: credential.map(|(user, password)| (decode(user), decode(password))), setting })
    }

    pub fn from_environment(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Self>> {
        let read = |name: &str| no_proxy::read(name, &variable);
        let (setting, usual_port) =
            if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
        let host = unbracketed(server.host().unwrap_or_default()).to_ascii_lowercase();
        let is_local = host == "localhost" || host.parse().is_ok_and(|own: IpAddr| own.to_canonical().is_loopback());
        let port = server.port_u16().unwrap_or(usual_port);
        if is_local || no_proxy::lists(&read("NO_PROXY").unwrap_or_default(), &host, port) {
            return Ok(None);
        }
        read(setting).map(|url| Self::parse(setting, &url)).transpose()
    }

    pub fn is_socks(&self) -> bool {
        self.address.scheme_str().is_some_and(|scheme| scheme.starts_with("socks"))
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "the proxy {} in {}", self.address.to_string().trim_end_matches('/'), self.setting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string());
        let proxy = Proxy::from_environment(&server.parse().unwrap(), variable).unwrap();
        proxy.map(|proxy| proxy.address.host().unwrap().to_owned())
    }

    #[test]
    fn no_proxy_takes_domains_addresses_ranges_and_ports() {
        for (server, exempting, other) in [
            ("API.example.com", "example.com", "ample.com"),
            ("example.com", "EXAMPLE.com", ".example.com,*.example.com"),
            ("api.example.com", "a b, /x,,*.example.com", ",,.,:443"),
            ("api.example.com", ".example.com:443", "example.com:6443"),
            ("api.example.com", "*", "10.0.0.0/0"),
            ("10.1.2.3:6443", "10.9.9.9/8", "10.0.0.0/16,2.3,10.0.0.0/33"),
            ("10.1.2.3:6443", "10.1.2.3:6443", "10.1.2.3:443"),
            ("[fd00::1]:6443", "fd00::/8", "0.0.0.0/0"),
            ("[fd00::1]:6443", "fd00:0::1", "fd00::2"),
            ("[fd00::1]:6443", "[fd00::1]:6443", "[fd00::1]:1"),
        ] {
            let with = |list| chosen(&format!("https://{server}"), &[("HTTPS_PROXY", "p"), ("no_proxy", list)]);
            assert_eq!((with(exempting), with(other)), (None, Some("p".to_owned())), "{server}, {exempting}");
        }
    }

    #[test]
    fn the_variable_goes_by_the_servers_scheme_and_never_applies_to_loopback() {
        let all = [("HTTPS_PROXY", ""), ("https_proxy", "secure"), ("HTTP_PROXY", "plain"), ("http_proxy", "lower")];
        assert_eq!(chosen("https://api", &all).unwrap(), "secure");
        assert_eq!(chosen("http://api", &all).unwrap(), "plain");
        for host in ["localhost", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]"] {
            assert_eq!(chosen(&format!("https://{host}:6443"), &[("HTTPS_PROXY", "ftp://unread")]), None);
        }
    }

    #[test]
    fn a_url_gets_its_schemes_port_and_its_password_is_never_shown() {
        let proxy = Proxy::parse("X", "SOCKS5://me:s%3Acr@t@[::1]/").unwrap();
        assert_eq!(proxy.credential, Some(("me".to_owned(), "s:cr@t".to_owned())));
        assert_eq!(proxy.to_string(), "the proxy socks5://[::1]:1080 in X");
        assert_eq!(Proxy::parse("X", "proxy:3128").unwrap().to_string(), "the proxy http://proxy:3128 in X");
        for url in ["ftp://me:secret@a", "http://me:secret@", "http://me:secret@a:65536", "http://me:secret@a b"] {
            let error = format!("{:#}", Proxy::parse("X", url).err().unwrap());
            assert!(error.starts_with("X ") && !error.contains("secret"), "{error}");
        }
    }
}
