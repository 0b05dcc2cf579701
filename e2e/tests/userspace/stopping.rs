//! Tests stopping an agent, in both modes, right after local programs have written their data and closed.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::json;
use socket2::SockRef;

use super::fixtures::*;
use crate::harness::{
    api::{SERVICE, text},
    host::Host,
    process::Process,
    traffic,
    wait::{self, TIMEOUT},
    world::World,
};

const SIZE: usize = 4 << 20;

pub fn a_stop_delivers_what_was_written_and_waits_for_no_idle_connection() {
    let (world, _manager, relay) = World::running();
    let red = world.network("red", json!({}));
    let selector = json!({"matchLabels": {"app": "sink"}});
    let spec = json!({"networkRef": {"name": "red"}, "selector": selector, "ports": [{"port": 7}]});
    world.create(SERVICE, "sink", json!({"spec": spec}));
    let (sink, job) = (Host::new("sink"), Host::new("job"));
    sink.ip("address add 10.7.0.1/24 dev eth0");
    let _agent = red.join(&sink, &["--label=app=sink", "--route=10.7.0.0/24"]);
    let (listener, datagrams) = (listen(&sink, "[::]:7"), traffic::udp_socket(&sink, ([0; 4], 7)));
    SockRef::from(&listener).set_recv_buffer_size(64 << 10).unwrap();
    // A large send buffer lets the writer finish long before the reader starts.
    job.set("ipv4/tcp_wmem", "4096 16777216 16777216");
    let [ipv6, ipv4] = world.addresses_of("sink")[..] else { panic!("a member has two addresses") };
    let start = |flags: &[&str]| red.start_agent(&job, &[flags, &["--drain-timeout=10m"]].concat()).ready().process;

    let vip = wait::until_some("the VIP", || world.get(SERVICE, "sink")["status"]["vips"].as_array()?.last().map(text));
    for to in [ipv6.to_string(), vip, "10.7.0.1".to_owned()] {
        let agent = start(&["--accept-routes"]);
        let to = (to.parse::<std::net::IpAddr>().unwrap(), 7).into();
        let dial = || job.enter(|| TcpStream::connect_timeout(&to, Duration::from_secs(5))).ok();
        check_stop(agent, &listener, || wait::until_some("the route", dial));
    }

    let forwards = format!("--forward=2000={ipv4}:7,2000={ipv4}:7/udp");
    check_stop(start(&["--userspace", "--portable-io", &forwards]), &listener, || {
        connect(&job, "127.0.0.1:2000").unwrap()
    });
    for to in [ipv4.to_string(), sink.address.to_string()] {
        check_stop(start(&["--userspace", "--portable-io"]), &listener, || dial(&job, &to, 7).unwrap());
    }

    // While the relay is paused, a datagram waits in the agent for its peer's key.
    for (flags, to) in [(vec![], format!("{ipv4}:7")), (vec!["--userspace", &forwards], "127.0.0.1:2000".to_owned())] {
        let (mut agent, client) = (start(&flags), udp_client(&job, &to));
        relay.process.signal(Signal::SIGSTOP);
        client.send(to.as_bytes()).unwrap();
        stop(&mut agent, "waiting for a peer");
        relay.process.signal(Signal::SIGCONT);
        assert_eq!(traffic::receive(&datagrams).0, to);
        assert!(agent.exit_status().success());
    }
}

/// Sends SIGTERM, and returns once the agent has logged what it waits for or has exited.
fn stop(agent: &mut Process, waiting: &str) {
    agent.signal(Signal::SIGTERM);
    wait::until("the agent to wait or to end", || agent.log().contains(waiting) || !agent.is_running());
}

#[track_caller]
fn check_stop(mut agent: Process, listener: &TcpListener, dial: impl Fn() -> TcpStream) {
    let idle = (dial(), listener.accept().unwrap());
    // The socket closes with a reset, because a FIN would be left for the next agent to deliver.
    SockRef::from(&idle.0).set_linger(Some(Duration::ZERO)).unwrap();
    let (mut writer, reader) = (dial(), listener.accept().unwrap().0);
    let (mut sent, mut received) = (vec![0; SIZE], Vec::new());
    fastrand::fill(&mut sent);
    writer.write_all(&sent).unwrap();
    drop(writer);
    stop(&mut agent, "connections to end");

    reader.set_read_timeout(Some(TIMEOUT)).unwrap();
    loop {
        match (&reader).take(64 << 10).read_to_end(&mut received) {
            Ok(0) => break,
            Ok(_) => thread::sleep(Duration::from_millis(8)),
            Err(error) => panic!("{error} after {} of {SIZE} bytes", received.len()),
        }
    }
    assert!(received == sent, "{} of {SIZE} bytes arrived", received.len());
    assert!(agent.exit_status().success());
}
