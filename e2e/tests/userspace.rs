//! Tests agents in userspace mode, without any Linux capability.

mod access;
mod fixtures;
mod servers;
mod stopping;

use std::{
    fs,
    io::{BufReader, ErrorKind, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use hickory_proto::rr::RecordType;
use serde_json::json;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use self::fixtures::*;
pub use self::{
    access::{
        a_host_serves_only_the_agents_user_unless_told_and_a_pod_serves_all,
        members_do_not_reach_an_exposed_server_from_loopback,
    },
    fixtures::WITHOUT_CAPABILITIES,
    servers::{
        a_gateway_carries_the_largest_datagrams,
        the_networks_dns_servers_are_asked_by_address_by_virtual_ip_and_on_the_member_itself,
    },
    stopping::a_stop_delivers_what_was_written_and_waits_for_no_idle_connection,
};
use crate::harness::{
    host::{self, Host},
    process::try_run,
    sandbox,
    traffic::{self, Over},
    wait::{self, TIMEOUT},
    world::{Credential, World},
};

const SOCKS: &str = "--proxy socks5h://127.0.0.1:1080";
const PLAIN: &str = "--proxy http://127.0.0.1:1080";
const CONNECT: &str = "--proxytunnel --proxy http://127.0.0.1:1080";

pub fn the_proxy_reaches_members_and_the_host_and_leaks_nothing() {
    let (world, _manager, mut relay) = World::running();
    let red = world.network("red", json!({"dns": {"searchDomains": ["red.vpc.internal"]}}));
    for name in ["web", "own", "empty"] {
        world.service(name, "red", name);
    }
    let (server, outside) = (Host::new("server"), Host::new("outside"));
    let _agent = red.join(&server, &["--label", "app=web"]);
    let flags = "--label app=own --expose 8080 --socks-addr 127.0.0.1:1080 --dns-addr 127.0.0.1:5353";
    let app = Member::start(&red, "app", flags, &[]).joined();
    serve_mirror(&server, "[::]:80", "server");
    serve_mirror(&outside, "[::]:80", "outside");
    serve_mirror(&app.host, "127.0.0.1:8080", "app");
    serve_mirror(&app.host, "127.0.0.1:8081", "private");
    let (members, own) = (world.addresses_of("server"), world.addresses_of("app"));
    let hosts = format!("{0} outside.example nope.red.vpc.internal\n{1} alias.example\n", outside.address, members[1]);
    app.host.replace_file("/etc/hosts", &hosts);
    // Anything that the agent sent to the host's network for these ranges or names would now arrive on loopback.
    app.host.ip("route add local 198.19.0.0/16 dev lo");
    app.host.ip("route add local fd61:706f:7879::/48 dev lo");
    app.host.set_resolv_conf("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n");
    let (tcp_trap, dns_trap) = (listen(&app.host, "[::]:80"), traffic::udp_socket(&app.host, ([0; 4], 53)));

    let status = fs::read_to_string(format!("/proc/{}/status", app.agent.id())).unwrap();
    assert!(status.contains("CapEff:\t0000000000000000") && app.host.tunnel_addresses().is_empty(), "{status}");
    wait::until("the services", || app.dial("web", 80).is_ok() && app.dial("own", 8080).is_ok());
    let at = |address: IpAddr, port| SocketAddr::new(address, port).to_string();
    let destinations = [
        ("web.red.vpc.internal".into(), "server"),
        ("WEB".into(), "server"),
        ("server.member.red.vpc.internal.".into(), "server"),
        ("alias.example".into(), "server"),
        (at(members[0], 80), "server"),
        (at(members[1], 80), "server"),
        ("own.red.vpc.internal:8080".into(), "app"),
        (at(own[0], 8080), "app"),
        ("outside.example".into(), "outside"),
        (at(outside.address.into(), 80), "outside"),
    ];
    for proxy in [SOCKS, PLAIN, CONNECT] {
        for (authority, name) in &destinations {
            let page = app.curl(&format!("{proxy} http://{authority}/a?b")).unwrap();
            assert!(page.starts_with(&format!("{name}\nget /a?b http/1.1")), "{proxy} {authority}: {page}");
        }
    }
    check_plain_requests(&app, &server);
    check_malformed_requests(&app);

    let refusals = [
        ("web", 81, 5),
        ("own", 8081, 5),
        ("nope.red.vpc.internal", 80, 4),
        ("web.blue.vpc.internal", 80, 4),
        ("nobody.member.red.vpc.internal", 80, 4),
        ("empty.red.vpc.internal", 80, 3),
        ("::ffff:198.19.0.1", 80, 3),
        ("fd61:706f:7879:77::2", 80, 3),
    ];
    for (name, port, code) in refusals {
        assert_eq!(app.dial(name, port).err(), Some(code), "{name}:{port}");
    }
    let page = |url: &str| app.curl(&format!("{PLAIN} --write-out %{{http_code}} {url}")).unwrap();
    assert!(page("http://nope.red.vpc.internal/").ends_with("no such name\n502"));
    assert!(page("http://web:81/").contains("connection refused"));
    let ask = |name| traffic::outcome(&traffic::dns_query(&app.host, "127.0.0.1:5353", Over::Udp, name, RecordType::A));
    assert_eq!(ask("web.red.vpc.internal"), Ok(vec![members[1]]));

    server.nft("table inet test { chain in { type filter hook input priority 0; tcp dport 82 drop; }; }");
    assert!(page("http://web:82/").ends_with("no answer\n504"));
    assert_eq!(app.metric(r#"userspace_connections_total{direction="outbound",result="timeout"}"#), Some(1));
    assert_eq!(app.metric(r#"userspace_connections_total{direction="direct",result="connected"}"#), Some(7));
    assert_eq!(app.metric(r#"joins_total{result="Admitted"}"#), Some(1));
    assert_eq!(app.metric(r#"paths{path="relayed"}"#), Some(1));
    assert_eq!(app.metric(r#"dropped_packets_total{reason="forged_source"}"#), Some(0));
    app.wait_until_idle();

    dns_trap.set_nonblocking(true).unwrap();
    relay.process.kill();
    wait::until_eq(Some(0), || app.metric("connected"));
    assert!(page("http://server.member.red.vpc.internal/").ends_with("see its log\n502"));
    assert_eq!(app.dial("nope.red.vpc.internal", 80).err(), Some(4));
    assert_eq!(app.dial("web", 80).err(), Some(3));
    assert!(page("http://outside.example/").starts_with("outside"));
    tcp_trap.set_nonblocking(true).unwrap();
    assert_eq!(tcp_trap.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(dns_trap.recv(&mut [0; 512]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(connect(&outside, format!("{}:1080", app.host.address)).is_err(), "it listens on loopback only");
}

fn check_plain_requests(app: &Member, server: &Host) {
    let urls = "http://web/ http://outside.example/ http://web/ http://web/";
    let pages =
        app.curl(&format!("{PLAIN} --proxy-user a:b --write-out connects=%{{num_connects}}\\n {urls}")).unwrap();
    let seen: Vec<_> = pages.lines().filter(|line| !line.contains(' ') && !line.is_empty()).collect();
    assert_eq!(seen.join(" "), "server connects=1 outside connects=0 server connects=0 server connects=0");
    assert!(!pages.contains("proxy-"), "{pages}");
    let body = "0123456789".repeat(300_000);
    let page = app.curl(&format!("{PLAIN} --data-binary @{} http://web/", sandbox::write("body", &body))).unwrap();
    assert!(page.ends_with(&format!("\r\n\r\n{body}")));

    let mut client = BufReader::new(connect(&app.host, PROXY).unwrap());
    write!(client.get_mut(), "GET http://web/ HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").unwrap();
    let head = read_head(&mut client).unwrap();
    assert!(head.starts_with("http/1.1 101") && head.contains("upgrade: websocket"), "{head}");
    check_echo(client.into_inner(), 1000);

    // Each side receives the other's first chunk before a second one is sent.
    let (listener, mut client) = (listen(server, "[::]:83"), connect(&app.host, PROXY).unwrap());
    let chunked = "Transfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n";
    let expect_chunk = |stream: &TcpStream| {
        let (mut reader, mut chunk) = (BufReader::new(stream), [0; 10]);
        assert!(read_head(&mut reader).unwrap().contains("transfer-encoding: chunked"));
        reader.read_exact(&mut chunk).unwrap();
        assert_eq!(&chunk, b"5\r\nfirst\r\n");
    };
    write!(client, "POST http://web:83/ HTTP/1.1\r\n{chunked}").unwrap();
    let mut backend = listener.accept().unwrap().0;
    expect_chunk(&backend);
    write!(backend, "HTTP/1.1 200 OK\r\n{chunked}").unwrap();
    expect_chunk(&client);
    drop(backend);
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset, "the response was cut short");
}

fn check_malformed_requests(app: &Member) {
    for request in ["GET / HTTP/1.1", "GET https://web/ HTTP/1.1", "CONNECT web HTTP/1.1", "\x04\x01 nonsense"] {
        let answer = String::from_utf8(app.say(format!("{request}\r\n\r\n").as_bytes())).unwrap();
        assert!(answer.starts_with("HTTP/1.1 400"), "{request}: {answer}");
    }
    assert_eq!(app.say(&[5, 1, 2]), [5, 0xff], "only with a password");
    assert_eq!(app.say(&[5, 1, 0, 5, 3, 0, 1, 0, 0, 0, 0, 0, 0])[3], 7, "UDP ASSOCIATE");
    assert_eq!(app.say(&[5, 1, 0, 5, 1, 0, 9])[3], 8, "an unknown kind of address");
}

pub fn ports_are_forwarded_and_exposed_and_no_others() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    world.service("web", "red", "web");
    let kernel = Host::new("kernel");
    let _agent = red.join(&kernel, &["--label", "app=web"]);
    let web = Member::start(&red, "web", "--label app=web", &[("VPC_EXPOSE", "7,8,9/tcp,10/udp,11")]).joined();
    let (at_kernel, at_web) = (world.addresses_of("kernel"), world.addresses_of("web"));
    let forwards = format!(
        "2001=web.member.red.vpc.internal:7,2001=web.member.red.vpc.internal:7/udp,2002=[{0}]:7,2002=[{0}]:7/udp,\
         2003=web.red.vpc.internal:9,2004=late.member.red.vpc.internal:7,2005=app.member.red.vpc.internal:7/udp",
        at_kernel[0]
    );
    let app =
        Member::start(&red, "app", "--expose 7 --socks-addr 127.0.0.1:1080", &[("VPC_FORWARD", &forwards)]).joined();
    for (host, address) in [(&kernel, "[::]:7"), (&app.host, "127.0.0.1:7")]
        .into_iter()
        .chain(["127.0.0.1:7", "[::1]:8", "127.0.0.1:9", "127.0.0.1:10", "127.0.0.1:12"].map(|at| (&web.host, at)))
    {
        serve_echo(host, address);
        serve_udp_echo(host, address);
    }

    for address in at_web.iter().copied() {
        let at = |port| SocketAddr::new(address, port);
        for port in [7, 8, 9] {
            check_echo(connect(&kernel, at(port)).unwrap(), 10_000);
        }
        for port in [10, 11, 12, 1080] {
            assert_eq!(connect(&kernel, at(port)).unwrap_err().kind(), ErrorKind::ConnectionRefused, "{port}");
        }
        for port in [7, 8, 10] {
            for size in [1232, 1233, 1253, 65_507] {
                check_udp_echo(&udp_client(&kernel, at(port)), size);
            }
        }
        for port in [9, 12] {
            for payload in [&b"hi"[..], &[0; 2000]] {
                assert_eq!(
                    exchange(&udp_client(&kernel, at(port)), payload),
                    Err(ErrorKind::ConnectionRefused),
                    "{port}"
                );
            }
        }
        ping(&kernel, address);
    }
    assert_eq!(web.metric(r#"dropped_packets_total{reason="fragment"}"#), Some(0));

    // All connections are open at once, and there are more of them than can get large buffers.
    let burst = || (0..10).map(|_| connect(&kernel, SocketAddr::new(at_web[1], 7)).unwrap()).collect::<Vec<_>>();
    let streams: Vec<_> = thread::scope(|scope| {
        [(); 30].map(|()| scope.spawn(burst)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    streams.into_iter().for_each(|stream| check_echo(stream, 70_000));

    for port in [2001, 2002] {
        check_echo(connect(&app.host, format!("127.0.0.1:{port}")).unwrap(), 10_000);
        assert!(connect(&kernel, format!("{}:{port}", app.host.address)).is_err(), "it listens on loopback only");
    }
    for port in [2001, 2002, 2005] {
        let clients = [(); 2].map(|()| udp_client(&app.host, format!("127.0.0.1:{port}")));
        check_udp_echo(&clients[0], 65_507);
        for (number, payload) in [&b"one"[..], b"two", b"", &[1; 1232]].into_iter().enumerate() {
            assert_eq!(exchange(&clients[number % 2], payload).unwrap(), payload, "{port}");
        }
    }

    // Only one of the service's two members has the port open.
    wait::until_eq(Ok(2), || traffic::resolve(&kernel, "web.red.vpc.internal").map(|addresses| addresses.len()));
    wait::until("the service", || app.dial("web.red.vpc.internal", 9).is_ok());
    (0..20).for_each(|_| check_echo(connect(&app.host, "127.0.0.1:2003").unwrap(), 100));

    let early = connect(&app.host, "127.0.0.1:2004").and_then(|mut stream| stream.read(&mut [0]));
    assert_eq!(early.unwrap_err().kind(), ErrorKind::ConnectionReset);
    app.agent.wait_for_log("--forward cannot reach late.member.red.vpc.internal:7");
    let late = Member::start(&red, "late", "--expose 7", &[]).joined();
    serve_echo(&late.host, "127.0.0.1:7");
    wait::until("the late member's name", || app.dial("late.member.red.vpc.internal", 7).is_ok());
    check_echo(connect(&app.host, "127.0.0.1:2004").unwrap(), 100);
}

fn ping(from: &Host, to: IpAddr) {
    // The checksum is the one for IPv4. For IPv6, the kernel computes it.
    let (domain, protocol, request, reply) = match to {
        IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4, 8, (20, 0)),
        IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6, 128, (0, 129)),
    };
    let (mut socket, mut buffer) = (from.enter(|| Socket::new(domain, Type::RAW, Some(protocol)).unwrap()), [0; 128]);
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.connect(&SocketAddr::new(to, 0).into()).unwrap();
    socket.send(&[request, 0, 0xf7, 0xff, 0, 0, 0, 0]).unwrap();
    assert_eq!((socket.read(&mut buffer).unwrap(), buffer[reply.0]), (reply.0 + 8, reply.1));
}

pub fn streams_arrive_whole_even_under_loss_and_a_reset_stays_a_reset() {
    let (world, _manager, mut relay) = World::running();
    let red = world.network("red", json!({}));
    let kernel = Host::new("kernel");
    let _agent = red.join(&kernel, &[]);
    // Without offload, the firewall below sees single packets.
    let app = Member::start(&red, "app", "--expose 7,8 --socks-addr 127.0.0.1:1080 --no-udp-offload", &[]).joined();
    let mut web = Member::start(&red, "web", "--expose 7,8 --threads 2", &[("VPC_PORTABLE_IO", "false")]).joined();
    // Linux's own loop spreads the port over five sockets for each thread.
    let sockets = |host: &Host| host.shell("tail -n +2 /proc/self/net/udp6").lines().count();
    assert_eq!([&app.host, &web.host].map(sockets), [1, 10]);
    [&kernel, &app.host, &web.host].into_iter().for_each(|host| serve_echo(host, "[::]:7"));
    let [at_kernel, at_app, at_web] = ["kernel", "app", "web"].map(|name| world.addresses_of(name));
    let check_every_way = |family: usize, size| {
        check_echo(app.dial(&at_kernel[family].to_string(), 7).unwrap(), size);
        check_echo(app.dial(&at_web[family].to_string(), 7).unwrap(), size);
        check_echo(connect(&kernel, SocketAddr::new(at_app[family], 7)).unwrap(), size);
    };
    (0..2).for_each(|family| check_every_way(family, 16 << 20));

    let (at_kernel_8, at_web_8) = (listen(&kernel, "[::]:8"), listen(&web.host, "127.0.0.1:8"));
    for (address, listener) in [(at_kernel[1], &at_kernel_8), (at_web[0], &at_web_8)] {
        let pair = || (app.dial(&address.to_string(), 8).unwrap(), listener.accept().unwrap().0);
        let (client, server) = pair();
        check_reset(client, server);
        let (client, server) = pair();
        check_reset(server, client);

        // The server closes its side first, and still receives the client's data.
        let (mut client, mut server) = pair();
        server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        client.write_all(b"still here").unwrap();
        drop(client);
        assert_eq!(std::io::read_to_string(&mut server).unwrap(), "still here");
    }

    let lose = "meta l4proto udp numgen random mod 100 < 2 counter drop";
    let chain = |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; {lose}; }};");
    app.host.nft(&format!("table inet loss {{ {} {} }}", chain("input"), chain("output")));
    check_every_way(1, 2 << 20);
    app.host.nft("delete table inet loss");

    let open = app.dial(&at_web[1].to_string(), 7).unwrap();
    relay.process.kill();
    let _relay = world.relay("relay-1", &[]);
    check_echo(open, 100_000);
    app.wait_until_idle();
    web.wait_until_idle();

    let (_client, mut server) = (app.dial(&at_web[1].to_string(), 8).unwrap(), at_web_8.accept().unwrap().0);
    web.agent.kill();
    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[track_caller]
fn check_reset(mut resetting: TcpStream, mut other: TcpStream) {
    other.set_read_timeout(Some(TIMEOUT)).unwrap();
    resetting.write_all(b"x").unwrap();
    other.read_exact(&mut [0]).unwrap();
    SockRef::from(&resetting).set_linger(Some(Duration::ZERO)).unwrap();
    drop(resetting);
    assert_eq!(other.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

pub fn bad_flags_are_one_line_and_nothing_is_dialled_before_the_first_join() {
    host::make_bridge();
    let ca = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
    let (token_file, ca_file) = (sandbox::write("token", "token"), sandbox::write("ca.crt", &ca));
    let red = Credential { network: "red".into(), token: "token".into(), ca, token_file, ca_file };
    let host = Host::new("host");
    let _taken = listen(&host, "127.0.0.1:2000");
    let cases = [
        ("", "use --userspace"),
        ("--expose 80", "--expose works only in userspace mode"),
        ("--forward 80=web:80", "--forward works only in userspace mode"),
        ("--socks-addr :1080", "--socks-addr works only in userspace mode"),
        ("--userspace --route 10.0.0.0/8", "--route needs a TUN device"),
        ("--userspace --no-tun-offload", "--no-tun-offload needs a TUN device"),
        ("--userspace --socks-addr :1080 --expose 80,1080", "--expose 1080 is the proxy's port"),
        ("--userspace --expose 0", "expected a port from 1 to 65535"),
        ("--userspace --forward 80=web", "expected [ADDR:]PORT=NAME:PORT[/udp]"),
        ("--userspace --forward 2000=web:80", "cannot listen on 127.0.0.1:2000; choose another --forward"),
        ("--userspace --socks-addr 127.0.0.1:2000", "cannot listen on 127.0.0.1:2000; choose another --socks-addr"),
    ];
    for (flags, expected) in cases {
        let error = try_run(&mut agent_command(&red, &host, flags)).unwrap_err();
        assert!(error.lines().next().unwrap().contains(expected), "{flags}: {error}");
    }

    let app = Member::start(&red, "app", "--socks-addr :1080", &[]);
    app.agent.wait_for_log("anybody who reaches it can use it");
    serve_echo(&app.host, "[::]:7");
    app.host.ip("route add local 198.19.0.0/16 dev lo");
    for name in ["198.19.0.2", "web.red.vpc.internal"] {
        assert_eq!(app.dial(name, 7).err(), Some(3), "{name}");
    }
    check_echo(app.dial("localhost", 7).unwrap(), 100);
    wait::until("a failed join", || app.metric(r#"joins_total{result="Unreachable"}"#) > Some(0));
    assert_eq!(app.metric(r#"joins_total{result="Admitted"}"#), Some(0));
}
