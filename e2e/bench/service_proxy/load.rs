//! The benchmark's Services, and the connections that detect when the proxy has programmed them.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::{
    site::{KUBE_SERVICE, KUBE_SLICE, Site, Who},
    wait,
};

const ENDPOINTS: u32 = 10;
const NODES: u32 = 100;
const TARGET_PORT: u16 = 9090;
/// Every address in this range is local to the host `Site::far`.
const ENDPOINT_RANGE: &str = "10.128.0.0/10";
const LONGEST_WAIT: Duration = Duration::from_secs(240);

pub struct Load<'a> {
    site: &'a Site,
    services: u32,
    changes: u32,
    /// One listener for all endpoints. A connection's local address shows which endpoint it reached.
    listener: TcpListener,
}

impl<'a> Load<'a> {
    pub fn new(site: &'a Site) -> Self {
        site.far.ip(&format!("route add local {ENDPOINT_RANGE} dev lo"));
        // This route refuses a connection at once while the proxy has no rules, so the next attempt need not wait.
        site.far.ip("route add local 10.96.0.0/16 dev lo");
        let listener = site.far.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, TARGET_PORT)).unwrap());
        Self { site, services: 0, changes: 0, listener }
    }

    pub fn grow_to(&mut self, count: usize) {
        let new = self.services..count as u32;
        let service = |number| {
            let (at, selector) = (frontend(number), json!({"app": name(number)}));
            let ports = [json!({"name": "http", "port": at.port(), "targetPort": TARGET_PORT})];
            (name(number), json!({"spec": {"clusterIP": at.ip(), "selector": selector, "ports": ports}}))
        };
        let slice = |number| {
            let slice = json!({
                "metadata": {"labels": {"kubernetes.io/service-name": name(number)}},
                "addressType": "IPv4",
                "ports": [{"name": "http", "port": TARGET_PORT}],
                "endpoints": (0..ENDPOINTS).map(|index| endpoint(number, index)).collect::<Vec<_>>(),
            });
            (name(number), slice)
        };
        self.site.create_all(KUBE_SERVICE, new.clone().map(service));
        self.site.create_all(KUBE_SLICE, new.map(slice));
        self.services = count as u32;
    }

    /// Returns the time when the last Service first answers. Both proxies program all Services in one transaction.
    pub fn first_answer(&self) -> Instant {
        self.until(self.services - 1, |_| true)
    }

    pub fn check_all(&self) {
        self.site.host(Who::Pod).enter(|| {
            for service in 0..self.services {
                let reached = self.connect(service, wait::TIMEOUT).map(|endpoint| endpoint.to_bits() >> 5);
                assert_eq!(
                    reached,
                    Some(endpoint_address(service, 0).to_bits() >> 5),
                    "Service {service} is not programmed"
                );
            }
        });
    }

    /// Adds an endpoint to a Service. Returns the time from just before the API request until a connection reaches it.
    pub fn change_one_endpoint(&mut self) -> Duration {
        let (service, round) = (self.changes % self.services, self.changes / self.services);
        self.changes += 1;
        let newest = ENDPOINTS + round;
        let patch = json!({"endpoints": (0..=newest).map(|index| endpoint(service, index)).collect::<Vec<_>>()});
        thread::scope(|scope| {
            let started = Instant::now();
            scope.spawn(|| self.site.patch(KUBE_SLICE, &name(service), patch));
            self.until(service, |reached| reached == endpoint_address(service, newest)) - started
        })
    }

    /// Connects until it reaches a wanted endpoint, and returns that time. It pauses for 1% of the elapsed time between
    /// attempts, which bounds both the measurement error and its CPU use.
    fn until(&self, service: u32, is_wanted: impl Fn(Ipv4Addr) -> bool + Sync) -> Instant {
        self.site.host(Who::Pod).enter(|| {
            let started = Instant::now();
            loop {
                // A new endpoint gets only its share of the connections.
                for _ in 0..2 * ENDPOINTS {
                    match self.connect(service, Duration::from_millis(50)) {
                        Some(reached) if is_wanted(reached) => return Instant::now(),
                        Some(_) => {}
                        None => break,
                    }
                }
                assert!(started.elapsed() < LONGEST_WAIT, "Service {service} was not programmed");
                thread::sleep((started.elapsed() / 100).max(Duration::from_micros(500)));
            }
        })
    }

    fn connect(&self, service: u32, patience: Duration) -> Option<Ipv4Addr> {
        let client = TcpStream::connect_timeout(&frontend(service), patience).ok()?;
        // Closing with a reset leaves no conntrack entry, so the machine's table does not fill up.
        socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
        loop {
            if let (server, peer) = self.listener.accept().unwrap()
                && peer == client.local_addr().unwrap()
                && let SocketAddr::V4(reached) = server.local_addr().unwrap()
            {
                drop(client);
                return Some(*reached.ip());
            }
        }
    }
}

fn name(service: u32) -> String {
    format!("service-{service}")
}

fn frontend(service: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + service), 443).into()
}

fn endpoint_address(service: u32, index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() + ((service + 1) << 5) + index)
}

/// Returns an endpoint with every field that the EndpointSlice controller would write.
fn endpoint(service: u32, index: u32) -> Value {
    let number = service * ENDPOINTS + index;
    let node = if number.is_multiple_of(NODES) { "node-a".to_owned() } else { format!("node-{}", number % NODES) };
    let uid = format!("00000000-0000-4000-8000-{number:012}");
    json!({
        "addresses": [endpoint_address(service, index)],
        "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": node,
        "zone": "zone-a",
        "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("{}-{index}", name(service)), "uid": uid},
    })
}
