//! Tests our agents against Debian's `wireguard-go`, which joins through a shim that only adds and removes the relay
//! header.

use std::{
    collections::HashMap,
    fs,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::net::UnixStream,
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::harness::{
    api::text,
    host::{GATEWAY, Host},
    member::{DATA, Member, header},
    process::Process,
    sandbox::tool,
    traffic::{self, Transfer},
    wait,
    world::{Credential, World},
};

const KEY: u8 = 0x48;
const PORT: u16 = 51820;

struct Stock {
    host: Host,
    addresses: Vec<IpAddr>,
    _process: Process,
    _member: Member,
}

impl Stock {
    /// Joins as `stock`, with the members named `peers` configured.
    fn join(world: &World, credential: &Credential, peers: &[&str]) -> Self {
        let host = Host::new("stock");
        host.empty_run();
        let process = Process::start("wireguard-go", host.command(tool("wireguard-go")).args(["-f", "wg0"]));
        let (member, relay) = Member::up(credential, "stock", KEY);
        let session = member.session;

        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let mut settings = format!("set=1\nprivate_key={}\nlisten_port={PORT}\n", hex(&[KEY; 32]));
        let mut endpoints = HashMap::new();
        for name in peers {
            let IpAddr::V4(address) = world.addresses_of(name)[1] else { panic!("{name} has no IPv4 address") };
            let index = address.to_bits() & 0xffff;
            let endpoint = UdpSocket::bind((GATEWAY, 0)).unwrap();
            endpoint.connect(SocketAddr::from((host.address, PORT))).unwrap();
            let key = BASE64_STANDARD.decode(text(&world.tunnel_of(name)["spec"]["publicKey"])).unwrap();
            settings += &format!("public_key={}\nendpoint={}\n", hex(&key), endpoint.local_addr().unwrap());
            settings += &format!("allowed_ip={address}/32\nallowed_ip={}/96\n", world.addresses_of(name)[0]);
            let relay = relay.try_clone().unwrap();
            pump(endpoint.try_clone().unwrap(), move |datagram| {
                _ = relay.send(&[&header(DATA, 0, index, session), datagram].concat())
            });
            endpoints.insert(index.to_be_bytes()[1..].to_vec(), endpoint);
        }
        pump(relay, move |datagram| _ = endpoints[&datagram[6..9]].send(&datagram[16..]));

        let socket = format!("/proc/{}/root/run/wireguard/wg0.sock", host.process_id());
        let mut control = wait::until_some("wireguard-go's socket", || UnixStream::connect(&socket).ok());
        control.write_all(format!("{settings}\n").as_bytes()).unwrap();
        let mut reply = [0; 8];
        control.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"errno=0\n");

        let addresses = world.addresses_of("stock");
        host.ip(&format!("address add {}/72 dev wg0 nodad", addresses[0]));
        host.ip(&format!("address add {}/16 dev wg0", addresses[1]));
        host.ip("link set wg0 mtu 1280 up");
        let sockets = format!("/proc/{}/net/udp", host.process_id());
        wait::until("wireguard-go to listen", || {
            fs::read_to_string(&sockets).unwrap().contains(&format!(":{PORT:04X} "))
        });
        Self { host, addresses, _process: process, _member: member }
    }
}

fn pump(socket: UdpSocket, handle: impl Fn(&[u8]) + Send + 'static) {
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        loop {
            if let Ok(length) = socket.recv(&mut buffer) {
                handle(&buffer[..length]);
            }
        }
    });
}

pub fn either_side_can_start_the_handshake_and_packets_flow_both_ways() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let (caller, callee) = (Host::new("caller"), Host::new("callee"));
    let _agents = [red.join(&caller, &[]), red.join(&callee, &[])];
    let stock = Stock::join(&world, &red, &["caller", "callee"]);
    Transfer::start(&caller, &stock.host, stock.addresses[1]).finish();
    Transfer::start(&stock.host, &callee, world.addresses_of("callee")[0]).finish();
}

pub fn a_forged_inner_source_is_dropped() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let (target, victim) = (Host::new("target"), Host::new("victim"));
    let (agent, _victim) = (red.join(&target, &[]), red.join(&victim, &[]));
    let stock = Stock::join(&world, &red, &["target"]);
    let inbox = traffic::udp_socket(&target, ([0_u16; 8], 7000));
    for (family, (forged, to)) in world.addresses_of("victim").into_iter().zip(world.addresses_of("target")).enumerate()
    {
        stock.host.ip(&format!("address add {forged} dev wg0{}", if forged.is_ipv6() { " nodad" } else { "" }));
        traffic::udp_socket(&stock.host, (forged, 0)).send_to(b"forged", (to, 7000)).unwrap();
        agent.wait_for_metric(r#"vpc_agent_dropped_packets_total{reason="forged_source"}"#, family as u64 + 1);
        traffic::udp_socket(&stock.host, (stock.addresses[family], 0)).send_to(b"honest", (to, 7000)).unwrap();
        assert_eq!(traffic::receive(&inbox), ("honest".to_owned(), stock.addresses[family]));
    }
}
