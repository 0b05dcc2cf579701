//! Sends requests at a steady rate, each on its own connection, and records which ones fail.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use nix::sched::{CloneFlags, setns};

use super::wait;

/// BusyBox forks for each request, and falls behind at a higher rate while its node starts pods.
const INTERVAL: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The minimum number of requests that `assert_none_failed` checks.
const SAMPLE: usize = 20;

#[derive(Clone, Copy)]
pub enum Request {
    Page(SocketAddr),
    /// An HTTP request through a userspace agent's HTTP proxy.
    ProxiedPage(SocketAddr),
    /// A UDP request, for which any reply counts as success.
    Datagram(SocketAddr),
}

/// The start time of each request, and its result once it has ended.
type Outcomes = Vec<(Instant, Option<io::Result<()>>)>;

/// A load generator that runs until it is dropped.
pub struct Load {
    name: String,
    outcomes: Arc<Mutex<Outcomes>>,
}

impl Load {
    /// Starts sending requests from the network namespace `network`.
    pub fn start(name: &str, network: File, request: Request) -> Self {
        let load = Self { name: name.to_owned(), outcomes: Arc::default() };
        let outcomes = Arc::downgrade(&load.outcomes);
        thread::spawn(move || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            while let Some(outcomes) = outcomes.upgrade() {
                let mut all = outcomes.lock().unwrap();
                let (number, outcomes) = (all.len(), outcomes.clone());
                all.push((Instant::now(), None));
                drop(all);
                thread::spawn(move || {
                    let outcome = request.make();
                    outcomes.lock().unwrap()[number].1 = Some(outcome);
                });
                thread::sleep(INTERVAL);
            }
        });
        load
    }

    /// Waits until each load has had a run of consecutive successes, and returns the time when the wait ended.
    #[track_caller]
    pub fn wait_until_steady(loads: &[Self]) -> Instant {
        for load in loads {
            wait::until(&format!("{} to work", load.name), || {
                let all = load.outcomes.lock().unwrap();
                all.windows(SAMPLE / 2).any(|row| row.iter().all(|(_, outcome)| matches!(outcome, Some(Ok(())))))
            });
        }
        Instant::now()
    }

    /// Asserts that no request started between `since` and now has failed. Waits for at least `SAMPLE` requests.
    #[track_caller]
    pub fn assert_none_failed(loads: &[Self], since: Instant, occasion: &str) {
        let now = Instant::now();
        for load in loads {
            let (count, failures) = wait::until_some(&format!("the requests of {} to end", load.name), || {
                let all = load.outcomes.lock().unwrap();
                let later = all.iter().filter(|(began, _)| *began >= since).enumerate();
                let judged = later.take_while(|(number, (began, _))| *number < SAMPLE || *began <= now);
                let ended: Vec<_> = judged
                    .map(|(_, (began, outcome))| Some((*began - since, outcome.as_ref()?)))
                    .collect::<Option<_>>()?;
                let failed =
                    ended.iter().filter_map(|(at, outcome)| Some(format!("{at:.1?}: {}", outcome.as_ref().err()?)));
                (ended.len() >= SAMPLE).then(|| (ended.len(), failed.collect::<Vec<_>>()))
            });
            println!("{occasion}: {} of {count} requests failed for {}", failures.len(), load.name);
            assert!(failures.is_empty(), "{occasion}: requests failed for {}, at {failures:?}", load.name);
        }
    }
}

impl Request {
    fn make(self) -> io::Result<()> {
        let (server, path) = match self {
            Self::Page(server) => (server, "/".to_owned()),
            Self::ProxiedPage(server) => ((Ipv4Addr::LOCALHOST, 1080).into(), format!("http://{server}/")),
            Self::Datagram(server) => {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
                socket.set_read_timeout(Some(TIMEOUT))?;
                return socket.send_to(b"?", server).and_then(|_| socket.recv(&mut [0; 64])).map(drop);
            }
        };
        let (mut stream, mut page) = (TcpStream::connect_timeout(&server, TIMEOUT)?, String::new());
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: any\r\nConnection: close\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut page)?;
        if page.contains("hello from") { Ok(()) } else { Err(io::Error::other(format!("{page:?}"))) }
    }
}
