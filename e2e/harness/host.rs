//! Simulated machines. Each has its own network and mount namespaces, and a bridge connects it to the sandbox.

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr},
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
    thread,
};

use nix::sched::{CloneFlags, setns};

use super::{
    process::{Process, run, try_run},
    sandbox::{self, tool},
    wait,
};

/// The sandbox's own address on the bridge, where relays listen.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const GATEWAY_V6: &str = "2001:db8::1";

pub fn make_bridge() {
    ip("link add bridge0 address 02:00:00:00:00:01 type bridge");
    ip(&format!("address add {GATEWAY}/24 dev bridge0"));
    ip("link set bridge0 up");
}

/// Runs `ip` in the sandbox itself.
#[track_caller]
pub fn ip(arguments: &str) -> String {
    run(Command::new(tool("ip")).args(arguments.split(' ')))
}

/// Runs `nft` in the sandbox itself.
#[track_caller]
pub fn nft(script: &str) {
    load_rules(Command::new(tool("nft")), script);
}

#[track_caller]
fn load_rules(mut nft: Command, script: &str) -> String {
    run(nft.args(["-f", &sandbox::write("rules.nft", format!("{script}\n"))]))
}

/// Runs `work` on a thread in that network namespace.
pub fn enter<T: Send>(network: &File, work: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

pub struct Host {
    pub name: String,
    /// The host's address on the bridge.
    pub address: Ipv4Addr,
    holder: Process,
}

impl Host {
    pub fn new(name: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(10);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let host = Self { address: Ipv4Addr::new(192, 0, 2, number), ..Self::unplugged(name) };
        ip(&format!("link add host{number} type veth peer name eth0 netns {}", host.holder.id()));
        ip(&format!("link set host{number} master bridge0 up"));
        host.ip(&format!("address add {}/24 dev eth0", host.address));
        host.ip("link set eth0 up");
        host
    }

    /// Creates a host on a private network, behind a NAT router that picks random ports.
    pub fn behind(router: &Self, name: &str) -> Self {
        Self::behind_nat(router, name, "masquerade random")
    }

    /// Creates a host behind a NAT router. Like a home router, it drops unsolicited UDP, which would otherwise occupy
    /// the port.
    pub fn behind_nat(router: &Self, name: &str, translation: &str) -> Self {
        let host = Self::unplugged(name);
        router.ip(&format!("link add lan type veth peer name eth0 netns {}", host.holder.id()));
        router.ip("address add 10.0.0.1/24 dev lan");
        router.ip("link set lan up");
        router.set("ipv4/ip_forward", "1");
        router.nft(&format!(
            "table ip nat {{
                chain out {{ type nat hook postrouting priority 100; oifname eth0 {translation}; }}
                chain in {{ type filter hook input priority 0; iifname eth0 meta l4proto udp ct state new drop; }}
            }}"
        ));
        host.ip("address add 10.0.0.2/24 dev eth0");
        host.ip("link set eth0 up");
        host.ip("route add default via 10.0.0.1");
        host
    }

    /// Creates a container at 172.17.0.2, set up as Docker does. Rules that publish its ports belong in the chains `in`
    /// and `own` of the table `docker`.
    pub fn container(host: &Self, name: &str) -> Self {
        let container = Self::unplugged(name);
        host.set("ipv4/ip_forward", "1");
        host.ip("link add docker0 up type bridge");
        host.ip("address add 172.17.0.1/24 dev docker0");
        host.ip(&format!("link add veth0 up master docker0 type veth peer name eth0 netns {}", container.holder.id()));
        host.nft(
            "table ip docker {
                chain out { type nat hook postrouting priority 100; ip saddr 172.17.0.0/24 oifname != docker0 masquerade; }
                chain in { type nat hook prerouting priority -100; }
                chain own { type nat hook output priority -100; }
            }"
        );
        container.ip("address add 172.17.0.2/24 dev eth0");
        container.ip("link set eth0 up");
        container.ip("route add default via 172.17.0.1");
        container
    }

    pub fn unplugged(name: &str) -> Self {
        let holder = Process::start(
            &format!("host-{name}"),
            Command::new("unshare").args(["--net", "--mount", "sleep", "infinity"]),
        );
        let program = format!("/proc/{}/cmdline", holder.id());
        wait::until("a host's namespaces", || fs::read(&program).is_ok_and(|line| line.starts_with(b"sleep")));
        let host = Self { name: name.to_owned(), address: Ipv4Addr::UNSPECIFIED, holder };
        host.ip("link set lo up");
        host.set_resolv_conf("");
        host
    }

    pub fn process_id(&self) -> u32 {
        self.holder.id()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.holder.id().to_string(), "--net", "--mount", "--"]).arg(program);
        command
    }

    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        run(self.command(tool("ip")).args(arguments.split(' ')))
    }

    pub fn nft(&self, script: &str) -> String {
        load_rules(self.command(tool("nft")), script)
    }

    /// Drops packets to and from these ports of other machines. Both arguments use nftables syntax.
    pub fn block(&self, protocols: &str, ports: &str) {
        self.nft(&format!(
            "table inet wall {{
                chain out {{ type filter hook output priority 0; meta l4proto {protocols} th dport {ports} drop; }}
                chain in {{ type filter hook input priority 0; meta l4proto {protocols} th sport {ports} drop; }}
            }}"
        ));
    }

    /// Sets the MTU at both ends of the host's link to the bridge.
    pub fn set_mtu(&self, mtu: usize) {
        self.ip(&format!("link set eth0 mtu {mtu}"));
        ip(&format!("link set host{} mtu {mtu}", self.address.octets()[3]));
    }

    /// Sets a value under /proc/sys/net.
    pub fn set(&self, setting: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{setting}"), value).unwrap());
    }

    /// Replaces the file at `path` with `contents`, for this host only.
    pub fn replace_file(&self, path: &str, contents: &str) {
        let file = sandbox::write(&format!("{}{}", self.name, path.replace('/', "-")), contents);
        run(self.command("mount").args(["--bind", &file, path]));
    }

    pub fn set_resolv_conf(&self, contents: &str) {
        self.replace_file("/etc/resolv.conf", contents);
    }

    pub fn resolv_conf(&self) -> String {
        self.shell("cat /etc/resolv.conf")
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script]))
    }

    /// Returns the first IPv4 address that the C library resolves `name` to.
    pub fn look_up(&self, name: &str) -> Option<IpAddr> {
        try_run(self.command("getent").args(["ahostsv4", name])).ok()?.split_whitespace().next()?.parse().ok()
    }

    /// Returns the output of `vpc-dataplane status`, and whether it exited with 0.
    pub fn agent_status(&self) -> (String, bool) {
        let mut command = self.command(super::world::DATAPLANE);
        let output =
            command.args(["status", "--state-dir"]).arg(sandbox::scratch().join(format!("state-{}", self.name)));
        let output = output.output().unwrap();
        (String::from_utf8_lossy(&output.stdout).into_owned(), output.status.success())
    }

    pub fn empty_run(&self) {
        // /etc/resolv.conf may be a symlink to a file under /run.
        let script = r#"file=$(readlink -m /etc/resolv.conf) && mount -t tmpfs tmpfs /run &&
            { [ -e "$file" ] || { mkdir -p "${file%/*}" && touch "$file"; }; }"#;
        run(self.command("sh").args(["-c", script]));
    }

    /// Runs `work` on a thread in this host's network namespace. Sockets that it opens stay in that namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        enter(&self.network(), work)
    }

    /// Opens the host's network namespace.
    pub fn network(&self) -> File {
        File::open(format!("/proc/{}/ns/net", self.holder.id())).unwrap()
    }

    /// Fetches the URL with the real curl, which uses the C library's resolver.
    pub fn fetch(&self, url: &str) -> Result<String, String> {
        try_run(self.command("curl").args(["--disable", "--silent", "--show-error", "--fail", "--max-time", "10", url]))
    }

    pub fn tunnel_addresses(&self) -> Vec<IpAddr> {
        let listing = self.ip("-oneline address show scope global");
        let address = |line: &str| line.split_whitespace().nth(3)?.split('/').next()?.parse().ok();
        listing.lines().filter(|line| line.contains(" vpc")).filter_map(address).collect()
    }
}
