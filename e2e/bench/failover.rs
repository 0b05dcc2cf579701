//! Measures the longest stall of a TCP stream between two members when its relay fails or drains.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{median, setting};
use crate::harness::{fleet::Fleet, host::Host, wait, world::World};

/// This many messages last until the agent has left its old relay, which it does one second after a switch.
const WATCHED_MESSAGES: u64 = 2000;

/// A TCP stream that sends 1 kB every millisecond.
#[derive(Default)]
struct Stream {
    messages: AtomicU64,
    longest_gap_micros: AtomicU64,
}

impl Stream {
    fn start(from: &Host, to: &Host, address: IpAddr) -> Arc<Self> {
        let listener = to.enter(|| TcpListener::bind((address, 0)).unwrap());
        let mut outgoing = from.enter(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        outgoing.set_nodelay(true).unwrap();
        let ((mut incoming, _), stream) = (listener.accept().unwrap(), Arc::<Self>::default());
        thread::spawn(move || {
            while outgoing.write_all(&[0; 1000]).is_ok() {
                thread::sleep(Duration::from_millis(1));
            }
        });
        let own = stream.clone();
        thread::spawn(move || {
            let mut last = Instant::now();
            while incoming.read_exact(&mut [0; 1000]).is_ok() {
                let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
                own.longest_gap_micros.fetch_max(gap.as_micros() as u64, Ordering::Relaxed);
                own.messages.fetch_add(1, Ordering::Relaxed);
            }
        });
        stream
    }

    fn wait_for(&self, messages: u64) {
        let goal = self.messages.load(Ordering::Relaxed) + messages;
        wait::until("the stream to go on", || self.messages.load(Ordering::Relaxed) >= goal);
    }

    /// Runs `cause` and returns the longest gap between messages that follows, in milliseconds.
    fn stall_from(&self, cause: impl FnOnce()) -> f64 {
        self.longest_gap_micros.store(0, Ordering::Relaxed);
        cause();
        self.wait_for(WATCHED_MESSAGES);
        self.longest_gap_micros.load(Ordering::Relaxed) as f64 / 1000.0
    }
}

pub fn run() {
    let (world, rounds) = (World::start(), setting("BENCH_ROUNDS", 5));
    let (_manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 3));
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let agents = [&a, &b].map(|host| red.join(host, &["--no-direct"]));
    let stream = Stream::start(&a, &b, world.addresses_of("b")[1]);

    type Step<'a> = fn(&mut Fleet<'a>, usize);
    let events: [(&str, Option<f64>, Step, Step); 4] = [
        ("nothing", None, |_, _| (), |_, _| ()),
        ("kill", Some(1000.0), Fleet::kill, Fleet::start_again),
        ("blackhole", Some(250.0), |fleet, number| fleet.blackhole(number), |fleet, _| fleet.close_blackhole()),
        ("drain", Some(50.0), Fleet::drain, Fleet::start_again),
    ];
    println!("\nStall of a TCP stream in {rounds} rounds, by what happens to its relay");
    for (name, target, cause, mend) in events {
        let round = |_| {
            fleet.settle(&agents);
            // The last round's relay needs this long to be a full spare again, since TCP and its probes have backed off.
            let victim = fleet.busiest(|| stream.wait_for(WATCHED_MESSAGES));
            let stall = stream.stall_from(|| cause(&mut fleet, victim));
            mend(&mut fleet, victim);
            stall
        };
        let stalls: Vec<_> = (0..rounds).map(round).collect();
        let longest = stalls.iter().copied().fold(0.0, f64::max);
        let verdict = |target| format!("target under {target} ms: {}", if longest < target { "met" } else { "MISSED" });
        let verdict = target.map(verdict).unwrap_or_default();
        println!("{name:<10} median {:>6.1} ms   longest {longest:>6.1} ms   {verdict}", median(stalls));
    }
}
