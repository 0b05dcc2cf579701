//! Tests split DNS, records and routes by name, against a real DNS server behind a router.

mod routed;
mod zones;

use std::time::Duration;

pub use self::{routed::*, zones::*};
use crate::harness::{
    host::Host,
    process::{Process, try_run},
    world::{Credential, Role, World},
};

const CHANGE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Tun,
    Resolved,
    /// The agent is the host's only DNS server, as in a pod.
    SoleServer,
    Userspace,
    Device,
}

/// A member that accepts routes, on a host whose own DNS server is `server`.
struct Client {
    mode: Mode,
    host: Host,
    _running: (Option<Role>, Option<[Process; 2]>),
}

impl Client {
    const MODES: [Mode; 5] = [Mode::Tun, Mode::Resolved, Mode::SoleServer, Mode::Userspace, Mode::Device];

    fn start(world: &World, network: &Credential, mode: Mode, server: &Host) -> Self {
        let host = Host::new(&format!("{mode:?}").to_lowercase());
        host.set_resolv_conf(&format!("nameserver {}\n", server.address));
        let resolved = (mode == Mode::Resolved).then(|| super::dns::start_resolved(&host, &server.address.to_string()));
        let join = |flags: &[&str]| Some(network.start_agent(&host, &[flags, &["--accept-routes"]].concat()).ready());
        let agent = match mode {
            Mode::Tun | Mode::Resolved => Some(network.join(&host, &["--accept-routes"]).ready()),
            Mode::SoleServer => join(&["--edit-resolv-conf", "--dns-addr=127.0.0.153:53"]),
            Mode::Userspace => join(&["--userspace"]),
            Mode::Device => {
                host.install_wireguard();
                host.wg_quick_up(&world.cluster.add_device("phone --network red"));
                None
            }
        };
        Self { mode, host, _running: (agent, resolved) }
    }

    /// Returns the name of the host that answers at `name`, on the port 8080.
    fn page_of(&self, name: &str) -> Option<String> {
        let mut curl = self.host.command("curl");
        curl.args(["--disable", "--silent", "--fail", "--max-time", "10"]).arg(format!("http://{name}:8080/"));
        curl.args((self.mode == Mode::Userspace).then_some("-xsocks5h://127.0.0.1:1080"));
        Some(try_run(&mut curl).ok()?.trim().strip_prefix("hello from ")?.to_owned())
    }
}

/// Starts a device gateway whose host's DNS server is `server`.
fn device_gateway(world: &World, server: &Host) -> (Host, Role) {
    let host = Host::new("gateway");
    host.set_resolv_conf(&format!("nameserver {}\n", server.address));
    let role = world.device_gateway(&host, &[]);
    (host, role)
}
