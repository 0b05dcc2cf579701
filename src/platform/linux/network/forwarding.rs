//! Manages the kernel's IP forwarding sysctls.
//!
//! Any nonzero value enables forwarding. Agents write 2, while Docker, CNI plugins and administrators write 1 whenever
//! they find another value. The value therefore shows whether only agents need forwarding, even after a crash.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use vpc_types::transport::Family;

const OFF: &str = "0";
const ON_FOR_OTHERS: &str = "1";
const ON_FOR_AGENTS: &str = "2";

/// The forwarding that programs other than agents need.
#[derive(Clone, Debug, PartialEq)]
pub enum Others {
    Everywhere,
    /// They need it only for packets that arrive on these interfaces.
    From(Vec<String>),
}

pub struct Forwarding {
    family: Family,
    /// The `accept_ra` sysctls that we have raised from 1 to 2.
    raised: Vec<PathBuf>,
    /// The earlier value of `accept_redirects`, which the kernel overwrites whenever IPv4 forwarding changes.
    accepted_redirects: bool,
}

impl Forwarding {
    pub fn new(family: Family) -> Self {
        Self { family, raised: Vec::new(), accepted_redirects: false }
    }

    pub fn others(&self) -> Others {
        match read(&self.switch()).as_deref() {
            Some(OFF | ON_FOR_AGENTS) => Others::From(self.interfaces_with("forwarding", ON_FOR_OTHERS)),
            _ => Others::Everywhere,
        }
    }

    pub fn is_on(&self) -> bool {
        read(&self.switch()).is_some_and(|value| value != OFF)
    }

    pub fn is_on_for_agents(&self) -> bool {
        read(&self.switch()).as_deref() == Some(ON_FOR_AGENTS)
    }

    pub fn turn_on(&mut self) -> anyhow::Result<()> {
        if self.is_on() {
            return Ok(());
        }
        self.accepted_redirects = read(&self.path("all", "accept_redirects")).as_deref() == Some("1");
        // With `accept_ra=1`, a forwarding host ignores router advertisements and would lose its default route.
        self.raised = self.interfaces_with("accept_ra", "1").iter().map(|name| self.path(name, "accept_ra")).collect();
        self.raised.iter().for_each(|accepts| drop(fs::write(accepts, "2")));
        let setting = if self.family == Family::V4 { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
        self.set(ON_FOR_AGENTS)
            .with_context(|| format!("cannot turn on forwarding: set the sysctl {setting}=1 for this host or pod"))
    }

    /// Turns forwarding off again, unless something other than an agent has enabled it.
    pub fn restore(&mut self) -> std::io::Result<()> {
        if self.is_on_for_agents() {
            self.set(OFF)?;
            if self.family == Family::V4 && !self.accepted_redirects {
                fs::write(self.path("all", "accept_redirects"), "0")?;
            }
            self.raised.drain(..).for_each(|accepts| drop(fs::write(accepts, "1")));
        }
        Ok(())
    }

    /// Writes the global sysctl. The kernel copies it to every interface, so the interfaces on which others have
    /// enabled forwarding are set again afterwards.
    fn set(&self, value: &str) -> std::io::Result<()> {
        let kept = self.interfaces_with("forwarding", ON_FOR_OTHERS);
        fs::write(self.switch(), value)?;
        kept.iter().for_each(|name| drop(fs::write(self.path(name, "forwarding"), ON_FOR_OTHERS)));
        Ok(())
    }

    fn interfaces_with(&self, setting: &str, value: &str) -> Vec<String> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| name != "all" && read(&self.path(name, setting)).as_deref() == Some(value));
        names.sort();
        names
    }

    fn switch(&self) -> PathBuf {
        self.path("all", "forwarding")
    }

    fn path(&self, interface: &str, setting: &str) -> PathBuf {
        self.folder().join(interface).join(setting)
    }

    fn folder(&self) -> &'static Path {
        Path::new(if self.family == Family::V4 { "/proc/sys/net/ipv4/conf" } else { "/proc/sys/net/ipv6/conf" })
    }
}

/// Makes reverse-path filtering take packet marks into account, if any interface uses strict mode. As with forwarding,
/// the value 2 shows that an agent has set the sysctl.
pub fn validate_sources_by_mark() {
    let ipv4 = Forwarding::new(Family::V4);
    let is = |setting, value| read(&ipv4.path("all", setting)).as_deref() == Some(value);
    let is_strict =
        || is("rp_filter", "1") || is("rp_filter", OFF) && !ipv4.interfaces_with("rp_filter", "1").is_empty();
    if is("src_valid_mark", OFF) && is_strict() {
        fs::write(ipv4.path("all", "src_valid_mark"), ON_FOR_AGENTS).ok();
    }
}

pub fn restore_source_validation() {
    let setting = Forwarding::new(Family::V4).path("all", "src_valid_mark");
    if read(&setting).as_deref() == Some(ON_FOR_AGENTS) {
        fs::write(setting, OFF).ok();
    }
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}
