//! Reads and edits /etc/resolv.conf. On a host, the agent adds its stub resolver to the file. In a container, it takes
//! the file over by replacing all other servers.

use std::{
    fs::OpenOptions,
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6},
    os::unix::fs::FileExt,
};

pub const PATH: &str = "/etc/resolv.conf";
/// The address of the stub resolver that all agents on a host share. While no agent runs, a query is refused at once
/// and the client tries the next server. The same happens in a container, unless its runtime omits the line.
pub const STUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 154)), 53);

const STUB_COMMENT: &str = "# vpc-operator's agent has added the next line, and removes it when it stops.";
/// The prefix that comments out the original `nameserver` lines. They stay in the file, so a crash loses none.
const TURNED_OFF: &str = "#vpc-operator: ";
/// The first line of a file that an agent has taken over. The agent's own `nameserver` line follows it.
const ADDED: &str = "# vpc-operator passes other names on to the servers that it has turned off below.";

/// Returns the listed servers, including those that an agent has commented out.
pub fn nameservers(text: &str) -> Vec<SocketAddr> {
    servers_in(text.lines().map(|line| line.strip_prefix(TURNED_OFF).unwrap_or(line)))
}

pub fn active_nameservers(text: &str) -> Vec<SocketAddr> {
    servers_in(text.lines())
}

fn servers_in<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let text = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        let Some((address, link)) = text.split_once('%') else {
            return Some(SocketAddr::new(text.parse::<IpAddr>().ok()?.to_canonical(), 53));
        };
        let scope = link.parse().ok().or_else(|| nix::net::if_::if_nametoindex(link).ok())?;
        Some(SocketAddrV6::new(address.parse().ok()?, 53, 0, scope).into())
    };
    lines.filter_map(server).collect()
}

pub fn search_domains(text: &str) -> Vec<String> {
    let lists = text.lines().filter_map(|line| line.strip_prefix("search").or_else(|| line.strip_prefix("domain")));
    let domains = lists.flat_map(str::split_whitespace).map(|domain| domain.trim_end_matches('.').to_ascii_lowercase());
    domains.filter(|domain| !domain.is_empty()).collect()
}

/// A guard that restores the original file when it is dropped.
pub struct Takeover(());

impl Takeover {
    /// Checks that the file is writable. A crashed agent's edits stay in place, so that no query bypasses the agent.
    pub fn prepare() -> io::Result<Self> {
        rewrite(str::to_owned).map(Self)
    }

    /// Makes `server` the only nameserver, because musl queries all servers at once and accepts the first NXDOMAIN.
    pub fn point_at(&self, server: IpAddr) -> io::Result<()> {
        rewrite(|text| pointed_at(&restored(text), server))
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        rewrite(restored).ok();
    }
}

/// Restores a file that a crashed agent had taken over. The file is left alone if its server is among `listeners`.
pub fn undo_takeover(listeners: &[SocketAddr]) -> io::Result<()> {
    let text = String::from_utf8_lossy(&std::fs::read(PATH).unwrap_or_default()).into_owned();
    let is_abandoned = text.starts_with(ADDED) && !active_nameservers(&text).iter().any(|it| listeners.contains(it));
    if is_abandoned { rewrite(restored) } else { Ok(()) }
}

/// Edits the file in place, because a pod's containers share it through mounts. The file is never empty in between. If
/// another program replaces the file meanwhile, that program's version wins.
pub(crate) fn rewrite(change: impl Fn(&str) -> String) -> io::Result<()> {
    let (mut file, mut bytes) = (OpenOptions::new().read(true).write(true).open(PATH)?, Vec::new());
    file.read_to_end(&mut bytes)?;
    // Each byte maps to one character, so that comments in any encoding are preserved.
    let changed: Vec<_> =
        change(&String::from_iter(bytes.iter().copied().map(char::from))).chars().map(|it| it as u8).collect();
    if changed != bytes {
        file.write_all_at(&changed, 0)?;
        file.set_len(changed.len() as u64)?;
    }
    Ok(())
}

/// Adds the stub as the first server. The others stay, for programs that copy the file and as a fallback after a crash.
pub fn with_stub(text: &str) -> String {
    let text = without_stub(text);
    let before_servers = text.split_inclusive('\n').take_while(|line| !line.starts_with("nameserver"));
    let (head, rest) = text.split_at(before_servers.filter(|line| line.ends_with('\n')).map(str::len).sum());
    format!("{head}{STUB_COMMENT}\nnameserver {}\n{rest}", STUB.ip())
}

pub fn without_stub(text: &str) -> String {
    text.split_inclusive('\n')
        .filter(|line| line.trim_end() != STUB_COMMENT && active_nameservers(line) != [STUB])
        .collect()
}

pub(crate) fn pointed_at(text: &str, server: IpAddr) -> String {
    let turn_off = |line: &str| format!("{}{line}", if line.starts_with("nameserver") { TURNED_OFF } else { "" });
    format!("{ADDED}\nnameserver {server}\n{}", text.split_inclusive('\n').map(turn_off).collect::<String>())
}

pub(crate) fn restored(text: &str) -> String {
    let lines = text.split_inclusive('\n').skip(if text.starts_with(ADDED) { 2 } else { 0 });
    lines.map(|line| line.strip_prefix(TURNED_OFF).unwrap_or(line)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# nameserver 10.0.0.9\nsearch a\nnameserver\t10.0.0.1 # main\nnameserver x\nnameserver fd00::1";

    #[test]
    fn only_nameserver_lines_with_an_address_count() {
        assert_eq!(nameservers(TEXT), ["10.0.0.1:53".parse().unwrap(), "[fd00::1]:53".parse().unwrap()]);
        let loopback = if crate::IS_LINUX { "lo" } else { "lo0" };
        assert_eq!(
            nameservers(&format!("nameserver fe80::1%{loopback}\nnameserver fe80::1%1")),
            ["[fe80::1%1]:53".parse().unwrap(); 2]
        );
    }

    #[test]
    fn the_stub_comes_before_the_other_servers_once_and_goes_without_a_trace() {
        for text in [TEXT, "", "search a", "# Made by hand\r\nnameserver fe80::1%lo\r\n"] {
            let added = with_stub(text);
            assert_eq!(nameservers(&added), [&[STUB], &nameservers(text)[..]].concat());
            assert_eq!([with_stub(&added), without_stub(&added)], [&added, text]);
        }
        assert_eq!(nameservers("nameserver ::ffff:127.0.0.154"), [STUB]);
    }

    #[test]
    fn a_takeover_leaves_one_server_remembers_the_others_and_is_undone_exactly() {
        let taken = pointed_at(TEXT, [127, 0, 0, 153].into());
        assert_eq!(taken.lines().filter(|line| line.starts_with("nameserver")).count(), 1);
        assert_eq!(nameservers(&taken)[1..], nameservers(TEXT));
        assert_eq!([restored(&taken), restored(TEXT)], [TEXT, TEXT]);
    }
}
