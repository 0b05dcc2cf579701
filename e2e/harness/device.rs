//! Devices that run a printed file with the unmodified `wg-quick` and `wireguard-go`, and their gateways.

use std::{
    net::{IpAddr, Ipv6Addr, UdpSocket},
    path::Path,
    process::Command,
    time::Duration,
};

use super::{
    api::{Admin, DEVICE, SECRET, items, text},
    cluster::Cluster,
    host::Host,
    plugin::{Answer, PLUGIN},
    sandbox::{self, scratch, tool},
    wait,
    world::{DATAPLANE, RELAY_ADDRESS, Role, program, secret_text},
};

pub const SESSIONS: &str = "vpc_device_gateway_sessions";
const GLANCE: Duration = Duration::from_millis(150);

impl Host {
    pub fn install_wireguard(&self) {
        self.install_wireguard_from(&tool("wireguard-go"));
    }

    /// `wg-quick` would prefer the kernel's WireGuard, so it is shown a kernel without. It looks for programs beside itself.
    pub fn install_wireguard_from(&self, wireguard_go: &Path) {
        self.own_file_system();
        ["openresolv", "wireguard-tools"].into_iter().for_each(|package| self.install(package));
        let [ip, _] = ["ip", "nft"].map(tool);
        let ip = format!("#!/bin/sh\ncase $* in *'type wireguard') exit 2;; esac\nexec {} \"$@\"\n", ip.display());
        self.shell(&format!(
            "mkdir -p /etc/wireguard /usr/wg && mv /usr/bin/wg-quick /usr/wg/ && install {} /usr/wg/ip
             ln -s {} /usr/wg/wireguard-go
             [ ! -d /sys/module ] || mount -t tmpfs tmpfs /sys/module",
            sandbox::write("ip-without-wireguard", ip),
            wireguard_go.display()
        ));
    }

    /// Replaces the tunnel wg0 with the one in this file.
    #[track_caller]
    pub fn wg_quick_up(&self, file: &str) {
        let (file, log) = (sandbox::write("wg0.conf", file), scratch().join(format!("wg-quick-{}.log", self.name)));
        // wireguard-go stays in the background, and would hold a pipe open.
        self.shell(&format!(
            "exec >>{} 2>&1
             if ip link show wg0; then /usr/wg/wg-quick down wg0; fi
             while [ -e /run/wireguard/wg0.sock ]; do sleep 0.01; done
             install -m 600 {file} /etc/wireguard/wg0.conf && /usr/wg/wg-quick up wg0",
            log.display()
        ));
    }

    /// Makes the tunnel forget its session, so that it starts a handshake.
    pub fn wg_forget_session(&self) {
        self.shell(
            "wg set wg0 peer $(wg show wg0 peers) remove && /usr/wg/wg-quick strip wg0 >/run/wg0 && wg addconf wg0 /run/wg0",
        );
    }

    /// Returns the source address that a `lan::tell_source` server sees on a datagram, if it answers at once.
    pub fn echo(&self, address: IpAddr, port: u16) -> Option<IpAddr> {
        let (socket, mut line) = (self.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap()), [0; 64]);
        socket.set_read_timeout(Some(GLANCE)).and_then(|()| socket.send_to(b"?", (address, port))).ok()?;
        let length = socket.recv(&mut line).ok()?;
        String::from_utf8_lossy(&line[..length]).trim().parse().ok()
    }
}

impl Cluster {
    /// Runs `kubectl vpc device add` with these words, and returns the file.
    #[track_caller]
    pub fn add_device(&self, words: &str) -> String {
        self.plugin(&format!("device add {words}")).expect(0, &["[Interface]"]).output
    }

    /// Adds a device on a terminal, and checks that the code holds the file. Returns that, and all that was shown.
    #[track_caller]
    pub fn scan_device(&self, words: &str) -> (String, String) {
        let (line, mut terminal) =
            (format!("{PLUGIN} --kubeconfig {} device add {words}", self.kubeconfig), Command::new("script"));
        terminal.env("TERM", "xterm").args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        let screen = Answer::of(&mut terminal).expect(0, &[]).output.replace("\r\n", "\n");
        let file = decode(&screen);
        assert_eq!(file, screen[..screen.find("\n\x1b[").unwrap()]);
        (file, screen)
    }
}

impl Admin {
    /// Returns the addresses in a VPCDevice's status, IPv6 first.
    pub fn addresses_of_device(&self, name: &str) -> [IpAddr; 2] {
        wait::until_some(&format!("the addresses of {name}"), || {
            let device = self.get(DEVICE, name);
            Vec::from_iter(items(&device["status"]["addresses"]).iter().map(|it| text(it).parse().unwrap()))
                .try_into()
                .ok()
        })
    }

    /// Starts a gateway as on a VM, without any capability.
    pub fn device_gateway(&self, host: &Host, flags: &[&str]) -> Role {
        let secret = wait::until_some("the gateways' key", || {
            Some(self.get(SECRET, "vpc-device-gateway")).filter(|it| !it.is_null())
        });
        let [key, ca] = ["private.key", "ca.crt"]
            .map(|key| sandbox::write(&format!("{}-{key}", host.name), secret_text(&secret, key)));
        let mut command = host.command("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(program(DATAPLANE));
        command.env("VPC_RELAY", RELAY_ADDRESS).env("VPC_STATE_DIR", scratch().join(format!("state-{}", host.name)));
        command.args(["device-gateway", "--key-file", &key, "--ca-file", &ca]).args(flags);
        Role::with_admin_address(&format!("device-gateway-{}", host.name), &mut command, host.address.into()).ready()
    }
}

/// Returns the value of a line of a wg-quick file.
#[track_caller]
pub fn setting<'a>(file: &'a str, name: &str) -> &'a str {
    file.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" = ")).unwrap()
}

/// Reads the QR code off a terminal with a black background, where each character is two modules.
fn decode(screen: &str) -> String {
    const SCALE: usize = 4;
    let rows = screen.lines().filter_map(|line| line.strip_prefix("\x1b[97;40m")?.strip_suffix("\x1b[0m"));
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.chars())));
    let brightness = |x: usize, y: usize| match (rows[y / SCALE / 2][x / SCALE], y / SCALE % 2) {
        ('█', _) | ('▀', 0) | ('▄', 1) => 255,
        _ => 0,
    };
    let mut image =
        rqrr::PreparedImage::prepare_from_greyscale(rows[0].len() * SCALE, rows.len() * 2 * SCALE, brightness);
    assert!(rows[0].len() <= 80, "it does not fit a terminal");
    image.detect_grids()[0].decode().unwrap().1
}
