//! Software that ordinary hosts run alongside an agent. These are Debian's builds, on a host's private file system.

use std::{fs, path::Path, process::Command};

use super::{
    host::Host,
    process::{Process, run, try_run},
    sandbox::{self, scratch, skip, tool},
    wait,
};

/// The rules that `iptables-save` shows on a host where Docker has started with its default bridge.
pub const DOCKER_RULES: [&str; 12] = [
    "-N DOCKER",
    "-N DOCKER-USER",
    "-N DOCKER-ISOLATION-STAGE-1",
    "-P FORWARD DROP",
    "-A FORWARD -j DOCKER-USER",
    "-A FORWARD -j DOCKER-ISOLATION-STAGE-1",
    "-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
    "-A FORWARD -o docker0 -j DOCKER",
    "-A FORWARD -i docker0 ! -o docker0 -j ACCEPT",
    "-A FORWARD -i docker0 -o docker0 -j ACCEPT",
    "-A DOCKER-ISOLATION-STAGE-1 -j RETURN",
    "-A DOCKER-USER -j RETURN",
];

impl Host {
    /// Mounts overlays that keep this host's writes to system folders private. /etc/resolv.conf starts empty.
    pub fn own_file_system(&self) {
        self.empty_run();
        let folders = ["etc", "usr", "sbin", "lib", "var"].map(|name| (name, Path::new("/").join(name)));
        for (name, folder) in folders.into_iter().filter(|(_, folder)| !folder.is_symlink()) {
            let [upper, work] = ["upper", "work"].map(|part| scratch().join(format!("{}-{name}-{part}", self.name)));
            [&upper, &work].into_iter().for_each(|part| fs::create_dir(part).unwrap());
            let options =
                format!("lowerdir={},upperdir={},workdir={}", folder.display(), upper.display(), work.display());
            try_run(self.command("mount").args(["-t", "overlay", "overlay", "-o", &options]).arg(folder))
                .unwrap_or_else(|error| skip(&format!("cannot mount an overlay, which may take real root: {error}")));
        }
        self.shell("rm -f /etc/resolv.conf && touch /etc/resolv.conf");
    }

    pub fn install(&self, package: &str) {
        let script = r#"cd "$0" && for folder in *; do cp -a "$folder/." "/$folder/"; done"#;
        run(self.command("sh").args(["-ec", script]).arg(tool(&format!("tree-{package}"))));
    }

    /// Starts a private D-Bus system bus. The host must have an empty /run.
    pub fn start_bus(&self) -> Process {
        self.shell("mkdir -p /run/dbus");
        let bus = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
            <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;
        let arguments = ["--nofork", "--print-address", "--config-file", &sandbox::write("bus.conf", bus)];
        let dbus = Process::start("dbus", self.command(tool("dbus-daemon")).args(arguments));
        dbus.wait_for_log("unix:path=");
        dbus
    }

    /// Starts systemd-networkd, which manages the links named `dock*` and leaves the others unchanged.
    pub fn start_networkd(&self) -> Process {
        self.empty_run();
        self.show_own_links();
        // systemd-networkd drops privileges to this user, and a user namespace maps only root.
        self.replace_file("/etc/passwd", "root:x:0:0::/:/bin/sh\nsystemd-network:x:0:0::/:/bin/false\n");
        let network = "[Match]\nName=dock*\n[Network]\nAddress=172.30.0.2/24\nConfigureWithoutCarrier=yes\n";
        self.shell(&format!(
            "mkdir -p /run/systemd/network && printf '{network}' >/run/systemd/network/00-dock.network"
        ));
        Process::start("networkd", &mut self.command(tool("systemd-networkd")))
    }

    /// Starts NetworkManager on the link `wifi`, whose profile has this DNS server. It requires `own_file_system`.
    pub fn start_network_manager(&self, server: &str) -> [Process; 2] {
        self.show_own_links();
        let settings = "[main]\nplugins=keyfile\nauth-polkit=false\nrc-manager=file\ndns=default\nhostname-mode=none\n\
            no-auto-default=*\n[keyfile]\nunmanaged-devices=interface-name:eth0\n";
        self.shell("rm -rf /etc/NetworkManager /usr/lib/NetworkManager/conf.d; mkdir -p /etc/NetworkManager/system-connections");
        let (bus, mut command) = (self.start_bus(), self.command("unshare"));
        command.arg("--uts").arg(tool("NetworkManager")).args([
            "--debug",
            "--config",
            &sandbox::write("nm.conf", settings),
        ]);
        let manager = Process::start("network-manager", &mut command);
        wait::until("NetworkManager", || try_run(self.command(tool("nmcli")).arg("general")).is_ok());
        self.shell(&format!(
            "nmcli connection add save no type bridge bridge.stp no con-name wifi ifname wifi ipv6.method disabled \
             ipv4.method manual ipv4.addresses 172.30.0.2/24 ipv4.dns {server}"
        ));
        wait::until("NetworkManager's file", || self.resolv_conf().contains(server));
        [bus, manager]
    }

    /// Enables ufw with its defaults, but opens the tests' health check ports. It requires `own_file_system`.
    pub fn enable_ufw(&self) {
        self.install("ufw");
        self.shell(
            "cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw/
             for name in iptables ip6tables; do for end in '' -restore -save; do
                 ln -sf xtables-nft-multi /usr/sbin/$name$end; done; done
             ufw allow 9000:9999/tcp && ufw --force enable",
        );
    }

    /// Mounts a read-only /sys, which tells network managers not to wait for udev.
    fn show_own_links(&self) {
        self.shell("mount -t sysfs -o ro sysfs /sys");
    }
}

/// Builds a program that prints a name's first IPv4 address as musl finds it, and returns its path.
pub fn musl_lookup() -> String {
    let source = r#"
        #include <arpa/inet.h>
        #include <netdb.h>
        #include <stdio.h>
        int main(int count, char **words) {
            struct hostent *found = gethostbyname(words[count - 1]);
            return !found || printf("%s", inet_ntoa(*(struct in_addr *)found->h_addr_list[0])) < 0;
        }"#;
    let script = r#"cc -static -nostdlib -nostdinc -isystem "$0"/usr/include/*-musl -o "$1.bin" "$1" \
        "$0"/usr/lib/*-musl/crt1.o "$0"/usr/lib/*-musl/libc.a -lgcc"#;
    let file = sandbox::write("lookup.c", source);
    run(Command::new("sh").args(["-c", script]).arg(tool("tree-musl")).arg(&file));
    format!("{file}.bin")
}
