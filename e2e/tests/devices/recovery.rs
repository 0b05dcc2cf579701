//! Tests that a device outlasts its gateway, its relay and its own address.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{ECHO, Stage};
use crate::harness::{
    api::SERVICE,
    conversation::Conversation,
    device::SESSIONS,
    host::Host,
    wait,
    world::{RELAY_ADDRESS, Role, World},
};

/// WireGuard starts a handshake after 15 s without an answer, and again 5 s later.
pub const RECOVERY_LIMIT: Duration = Duration::from_secs(21);

pub fn its_connections_outlast_a_drained_frozen_or_killed_gateway_a_relays_restart_and_roaming() {
    let (world, _manager, mut relay) = World::running();
    let hosts = ["gateway-a", "gateway-b"].map(Host::new);
    let mut gateways = hosts.each_ref().map(|host| world.device_gateway(host, &[]));
    let stage = Stage::set(&world.cluster, RELAY_ADDRESS);
    let conversation = Conversation::start(stage.phone(), &stage.db, stage.db_address());
    let mut download = download_from_a_virtual_ip(&stage);
    let holder = |gateways: &[Role; 2]| {
        wait::until_some("one gateway to have the device", || match gateways.each_ref().map(|it| it.metric(SESSIONS)) {
            [1, 0] => Some(0),
            [0, 1] => Some(1),
            _ => None,
        })
    };
    let mut recovers = |what: &str| {
        world.assert_within(RECOVERY_LIMIT, what, || stage.wait_until_it_works());
        conversation.wait_for_rounds(3);
        download();
    };

    let lost = holder(&gateways);
    gateways[lost].process.terminate();
    assert_eq!(gateways[lost].process.lines_with("still here"), [""; 0]);
    recovers("a drain");
    gateways[lost] = world.device_gateway(&hosts[lost], &[]);

    let lost = holder(&gateways);
    gateways[lost].process.signal(Signal::SIGSTOP);
    recovers("a frozen gateway");
    gateways[lost].process.signal(Signal::SIGCONT);
    assert_ne!(holder(&gateways), lost, "the gateway that returns has kept the device");
    recovers("its return");

    gateways.iter_mut().for_each(|gateway| gateway.process.kill());
    let _gateway = world.device_gateway(&hosts[0], &[]);
    recovers("the loss of all gateways");

    relay.process.kill();
    let _relay = world.relay("relay-1", &[]);
    recovers("a relay's restart");
    it_roams(&stage);
    conversation.wait_for_rounds(3);
}

/// Returns a check of a connection on which only the server ever speaks.
fn download_from_a_virtual_ip(stage: &Stage) -> impl FnMut() + use<> {
    let (api, listener) = (&stage.cluster.api, stage.db.enter(|| TcpListener::bind("[::]:8080").unwrap()));
    let spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "db"}}, "ports": [{"port": 80, "targetPort": 8080}]});
    api.create(SERVICE, "feed", json!({"spec": spec}));
    let connect = || {
        let vip = SocketAddr::new(stage.phone().look_up("feed")?, 80);
        stage.phone().enter(|| TcpStream::connect(vip).ok())
    };
    let mut client = wait::until_some("the service", connect);
    client.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
    let mut server = listener
        .incoming()
        .flatten()
        .find(|it| it.peer_addr().unwrap().port() == client.local_addr().unwrap().port())
        .unwrap();
    move || server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).unwrap()
}

/// Gives the device's NAT another address. The device is called there once it has sent anything.
pub fn it_roams(stage: &Stage) {
    let home = &stage.net.home;
    home.ip(&format!("address del {}/24 dev eth0", home.address));
    home.ip("address add 192.0.2.240/24 dev eth0");
    stage.cluster.api.assert_within(Duration::from_secs(2), "roaming", || stage.wait_until_it_works());
    let own = stage.cluster.api.addresses_of_device("phone")[1];
    wait::until_eq(Some(stage.db_address()), || stage.db.echo(own, ECHO));
}
