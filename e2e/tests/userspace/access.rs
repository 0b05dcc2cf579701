//! Tests which local users the proxy and the port forwards serve, and which source address members appear to have.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream, UdpSocket},
};

use nix::{
    sys::signal::Signal,
    unistd::{Uid, setfsuid},
};
use serde_json::json;

use super::fixtures::*;
use crate::harness::{
    host::Host,
    process::try_run,
    sandbox, traffic,
    wait::{self, TIMEOUT},
    world::World,
};

const OTHER_USER: u32 = 1234;

/// Runs `open` as another user. A socket belongs to the file system user of the thread that opens it.
fn as_other_user<T: Send>(host: &Host, open: impl FnOnce() -> T + Send) -> T {
    host.enter(|| {
        setfsuid(Uid::from_raw(OTHER_USER));
        open()
    })
}

/// Returns the flag that makes an agent behave like an injected sidecar.
fn sidecar_flag() -> String {
    format!("--pod-labels-file {}", sandbox::write("labels", ""))
}

pub fn a_host_serves_only_the_agents_user_unless_told_and_a_pod_serves_all() {
    if std::os::unix::fs::chown(sandbox::write("owned", ""), Some(OTHER_USER), None).is_err() {
        eprintln!("this test needs a second user: run it as root");
        std::process::exit(sandbox::SKIPPED);
    }
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let server = Host::new("server");
    let _agent = red.join(&server, &[]);
    let to = world.addresses_of("server")[1];
    serve_mirror(&server, "[::]:80", "server");
    let (streams, datagrams) = (listen(&server, "[::]:7"), traffic::udp_socket(&server, ([0; 4], 7)));
    let forwards = format!("--forward 2000={to}:7,2000={to}:7/udp,127.0.0.1:2001={to}:7,127.0.0.1:2001={to}:7/udp");
    let [plain, shared, ports, pod] = [
        ("plain", String::new()),
        ("shared", format!("--socks-addr {PROXY} --expose 80")),
        ("ports", forwards.clone()),
        ("pod", format!("{forwards} {}", sidecar_flag())),
    ]
    .map(|(name, flags)| Member::start(&red, name, &flags, &[]).joined());

    let curl_as_other = |member: &Member, scheme: &str| {
        let line = format!("--reuid={OTHER_USER} curl --disable -sS -m 60 --proxy {scheme}://{PROXY} http://{to}/");
        try_run(member.host.command("setpriv").args(line.split(' '))).unwrap_or_else(|complaint| complaint)
    };
    for (scheme, refusal) in [("http", "refused user 1234: 127.0.0.1:1080 serves only user 0"), ("socks5h", "(2)")] {
        assert!(plain.curl(&format!("--proxy {scheme}://{PROXY} http://{to}/")).unwrap().starts_with("server"));
        let answer = curl_as_other(&plain, scheme);
        assert!(answer.contains(refusal), "{answer}");
        assert!(curl_as_other(&shared, scheme).starts_with("server"));
    }
    plain.agent.wait_for_log("to serve every user, give the agent --socks-addr 127.0.0.1:1080");
    assert_eq!(connect(&ports.host, PROXY).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    // The server accepts clients in order, so a refused client that got through would appear among the served ones.
    let call = |member: &Member, port| as_other_user(&member.host, || TcpStream::connect(("127.0.0.1", port)));
    let expect_stream = |mut client: TcpStream, text: &str| {
        client.write_all(text.as_bytes()).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(std::io::read_to_string(streams.accept().unwrap().0).unwrap(), text);
    };
    let refused = call(&ports, 2000).and_then(|mut client| {
        client.set_read_timeout(Some(TIMEOUT))?;
        client.read(&mut [0])
    });
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionReset);
    // The kernel reports root as the owner of a closed socket that lingers, and the agents here run as root.
    let send_and_close = |member: &Member, client: &dyn Fn() -> TcpStream, text: &[u8]| {
        member.agent.signal(Signal::SIGSTOP);
        let mut client = client();
        let [from, to] = [client.local_addr(), client.peer_addr()].map(|end| end.unwrap().port());
        let state = format!(":{from:04X} 0100007F:{to:04X} 05 ");
        client.write_all(text).unwrap();
        drop(client);
        let table = || std::fs::read_to_string(format!("/proc/{}/net/tcp", member.agent.id())).unwrap();
        wait::until("a socket in FIN-WAIT-2", || table().contains(&state));
        member.agent.signal(Signal::SIGCONT);
    };
    let request = format!("CONNECT {to}:7 HTTP/1.1\r\n\r\nanother user");
    send_and_close(&plain, &|| call(&plain, 1080).unwrap(), request.as_bytes());
    plain.agent.wait_for_log("closed its socket before its user could be checked");
    send_and_close(&ports, &|| connect(&ports.host, "127.0.0.1:2000").unwrap(), b"written just before the exit");
    assert_eq!(std::io::read_to_string(streams.accept().unwrap().0).unwrap(), "written just before the exit");
    expect_stream(connect(&ports.host, "127.0.0.1:2000").unwrap(), "own user");
    expect_stream(call(&ports, 2001).unwrap(), "explicit address");
    expect_stream(call(&pod, 2000).unwrap(), "another container");

    let bind = |member: &Member, port| as_other_user(&member.host, || UdpSocket::bind(("127.0.0.1", port)).unwrap());
    let expect_datagram = |client: &UdpSocket, port, text: &str| {
        client.send_to(text.as_bytes(), ("127.0.0.1", port)).unwrap();
        assert_eq!(traffic::receive(&datagrams).0, text);
    };
    expect_datagram(&traffic::udp_socket(&ports.host, ([127, 0, 0, 1], 3000)), 2000, "own user");
    let (heir, stranger) = (bind(&ports, 3000), bind(&ports, 0));
    for client in [&heir, &stranger] {
        client.send_to(b"another user", "127.0.0.1:2000").unwrap();
    }
    expect_datagram(&traffic::udp_socket(&ports.host, ([0; 4], 0)), 2000, "own user again");
    ports.agent.signal(Signal::SIGSTOP);
    traffic::udp_socket(&ports.host, ([0; 4], 0)).send_to(b"sent just before the exit", "127.0.0.1:2000").unwrap();
    ports.agent.signal(Signal::SIGCONT);
    assert_eq!(traffic::receive(&datagrams).0, "sent just before the exit");
    expect_datagram(&stranger, 2001, "explicit address");
    expect_datagram(&bind(&pod, 0), 2000, "another container");
}

pub fn members_do_not_reach_an_exposed_server_from_loopback() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let client = Host::new("client");
    let _agent = red.join(&client, &[]);
    let host = Member::start(&red, "host", "--expose 1,2,3,4,5", &[]).joined();
    let pod =
        Member::start(&red, "pod", &sidecar_flag(), &[("VPC_EXPOSE", "1,2,3,4,5"), ("VPC_EXPOSE_DECLARED", "6,7")]);
    let pod = pod.joined();
    for member in [&host, &pod] {
        let own = format!("{}:5", member.host.address);
        for address in ["[::]:1", "0.0.0.0:2", "127.0.0.1:3", "[::1]:4", &own, "0.0.0.0:6", "127.0.0.1:7"] {
            serve_source(&member.host, address);
        }
    }
    let check = |member: &Member, port, expected: Option<IpAddr>| {
        for address in world.addresses_of(&member.host.name) {
            let (at, name) = (SocketAddr::new(address, port), &member.host.name);
            let seen = connect(&client, at).and_then(std::io::read_to_string).map_err(|error| error.kind());
            assert_eq!(seen, expected.map(|it| it.to_string()).ok_or(ErrorKind::ConnectionRefused), "{name}:{port}");
            if let Ok(seen) = seen {
                assert_eq!(exchange(&udp_client(&client, at), b"?"), Ok(seen.into_bytes()), "{name}:{port}/udp");
            }
        }
    };
    for member in [&host, &pod] {
        [1, 2, 3, 5].into_iter().for_each(|port| check(member, port, Some(member.host.address.into())));
    }
    check(&pod, 6, Some(pod.host.address.into()));
    check(&pod, 7, None);

    // Neither host has an IPv6 address yet, so a server on ::1 is reachable only from loopback.
    check(&host, 4, "::1".parse().ok());
    check(&pod, 4, None);
    for (member, address) in [(&host, "2001:db8::a"), (&pod, "2001:db8::b")] {
        member.host.ip(&format!("address add {address}/64 dev eth0 nodad"));
        check(member, 4, address.parse().ok());
    }
}
