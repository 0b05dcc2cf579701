//! Writes a wg-quick file, and reads the private key out of one.

use std::{net::IpAddr, path::Path};

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use vpc_api::device::DeviceConfig;
use vpc_auth::proof::PrivateKey;
use vpc_platform::text_file;
use vpc_types::{
    key::decode_key,
    names::{HostPort, is_dns_name},
};

/// This fits any path, and is what a network's members have by default.
const MTU: u16 = 1280;
/// This keeps a NAT open, so that the device can be called.
const KEEPALIVE_SECONDS: u16 = 25;
/// WireGuard refuses this, whereas it would take a file without the line and then never connect.
const NO_KEY: &str = "PUT-THE-PRIVATE-KEY-HERE";

/// Every value is checked, since wg-quick runs as root, and a line `PostUp` in a status would be a command.
pub fn render(config: &DeviceConfig, private_key: Option<&PrivateKey>) -> anyhow::Result<String> {
    let DeviceConfig { addresses, dns, gateway_key, endpoint, allowed_ips } = config;
    let is_sound = addresses.iter().chain(allowed_ips).all(|range| range.parse::<IpNet>().is_ok())
        && dns.iter().all(|entry| entry.parse::<IpAddr>().is_ok() || is_dns_name(entry))
        && decode_key(gateway_key).is_ok();
    let endpoint = endpoint.parse::<HostPort>().ok().filter(|_| is_sound);
    let endpoint = endpoint.context("the device's status.config is malformed: see who else writes it")?;
    let [addresses, dns, allowed_ips] = [addresses, dns, allowed_ips].map(|items| items.join(", "));
    let private_key = private_key.map_or(NO_KEY.to_owned(), PrivateKey::encode);
    Ok(format!(
        "[Interface]\nPrivateKey = {private_key}\nAddress = {addresses}\nDNS = {dns}\nMTU = {MTU}\n\n\
         [Peer]\nPublicKey = {gateway_key}\nEndpoint = {endpoint}\nAllowedIPs = {allowed_ips}\n\
         PersistentKeepalive = {KEEPALIVE_SECONDS}\n"
    ))
}

pub fn read_key(path: &Path) -> anyhow::Result<PrivateKey> {
    key_in(&text_file::read(path)?)
}

/// Like `wg`, this ignores comments, spaces and the case of names. No error shows the text, which is a secret.
fn key_in(text: &str) -> anyhow::Result<PrivateKey> {
    let bare = |line: &str| line.split('#').next().unwrap_or_default().split_whitespace().collect::<String>();
    let lines = Vec::from_iter(text.lines().map(bare).filter(|line| !line.is_empty()));
    ensure!(!lines.is_empty(), "it is empty: if this command's output has replaced it, pass --new-key");
    let settings = lines.iter().filter_map(|line| line.split_once('='));
    let mut keys = Vec::from_iter(settings.filter(|(name, _)| name.eq_ignore_ascii_case("PrivateKey")).map(|it| it.1));
    keys.dedup();
    match (&keys[..], &lines[..]) {
        ([key], _) => PrivateKey::decode(key).context("its PrivateKey is not a key"),
        ([], [line]) => PrivateKey::decode(line).context("it is neither a key nor a file with a line PrivateKey"),
        ([], _) => bail!("it has no line PrivateKey"),
        _ => bail!("it has several lines PrivateKey"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config() -> DeviceConfig {
        DeviceConfig {
            addresses: vec!["198.19.0.5/32".into()],
            dns: vec!["198.19.0.1".into(), "red.vpc.internal".into()],
            gateway_key: PrivateKey::generate().public().to_string(),
            endpoint: "[2001:db8::1]:6081".into(),
            allowed_ips: vec!["198.19.0.0/16".into()],
        }
    }

    #[test]
    fn the_key_is_found_in_a_printed_file_an_edited_one_and_alone() {
        let key = PrivateKey::generate();
        let (text, file) = (key.encode(), render(&config(), Some(&key)).unwrap());
        for found in [&file, &text, &format!("[interface]\n#PrivateKey = old\nprivatekey\t={text} # phone")] {
            assert_eq!(key_in(found).unwrap().public(), key.public());
        }
        let other = format!("{file}PrivateKey = {}", PrivateKey::generate().encode());
        let keyless = render(&config(), None).unwrap();
        for (text, cause) in [("", "empty"), (&other, "several"), (&keyless, "not a key"), ("a\nb", "no line")] {
            assert!(key_in(text).err().unwrap().to_string().contains(cause), "{cause}");
        }
    }

    #[test]
    fn no_value_of_a_status_can_add_a_line() {
        let changes: [fn(&mut DeviceConfig) -> &mut String; 5] = [
            |it| &mut it.addresses[0],
            |it| &mut it.dns[1],
            |it| &mut it.gateway_key,
            |it| &mut it.endpoint,
            |it| &mut it.allowed_ips[0],
        ];
        for field in changes {
            let mut config = config();
            field(&mut config).push_str("\nPostUp = id:1");
            assert!(render(&config, None).is_err(), "{config:?}");
        }
    }
}
