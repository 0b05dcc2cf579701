//! Tests handshakes from keys that no device has.

use std::{
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use boringtun::noise::{Tunn, TunnResult};

use super::Stage;
use crate::harness::{
    device::{SESSIONS, setting},
    host::Host,
    wait,
    world::{RELAY_ADDRESS, World},
};

const COOKIE: (u8, usize) = (3, 64);

pub fn strangers_get_only_cookies_and_then_a_rate_limit_while_a_device_still_connects() {
    let (world, _manager, _relay) = World::running();
    let host = Host::new("gateway");
    let gateway = world.device_gateway(&host, &["--threads=1"]);
    let stage = Stage::set(&world.cluster, RELAY_ADDRESS);
    let handshakes =
        |result: &str| gateway.metric(&format!(r#"vpc_device_gateway_handshakes_total{{result="{result}"}}"#));
    flood(&stage, handshakes, || {
        let accepted = handshakes("accepted");
        // This one comes from a new port, so nothing vouches for it but its key.
        stage.phone().wg_quick_up(&stage.file);
        stage.wait_until_it_works();
        assert!(handshakes("accepted") > accepted);
    });
    assert_eq!(gateway.metric(SESSIONS), 1);
}

/// Sends handshakes until the gateways' count of each result shows the limit, and goes on for as long as `meanwhile` runs.
pub fn flood(stage: &Stage, handshakes: impl Fn(&str) -> u64, meanwhile: impl FnOnce()) {
    let outside = Host::new("outside");
    let gateway_key: [u8; 32] = BASE64_STANDARD.decode(setting(&stage.file, "PublicKey")).unwrap().try_into().unwrap();
    let socket = outside.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    socket
        .connect(setting(&stage.file, "Endpoint"))
        .and_then(|()| socket.set_read_timeout(Some(Duration::from_millis(2))))
        .unwrap();

    let is_done = AtomicBool::new(false);
    let flood = || {
        let mut stranger = Tunn::new([7; 32].into(), gateway_key.into(), None, None, 1, None);
        let [mut message, mut reply] = [[0; 256]; 2];
        while !is_done.load(Ordering::Relaxed) {
            let TunnResult::WriteToNetwork(initiation) = stranger.format_handshake_initiation(&mut message, true)
            else {
                panic!("no initiation")
            };
            socket.send(initiation).unwrap();
            while let Ok(length) = socket.recv(&mut reply) {
                assert_eq!((reply[0], length), COOKIE, "a stranger has got something else");
                stranger.decapsulate(None, &reply[..length], &mut message);
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(flood);
        wait::until("the limit", || handshakes("cookie") > 0 && handshakes("rate_limited") > 100);
        meanwhile();
        is_done.store(true, Ordering::Relaxed);
    });
}
