//! A TCP connection with so little traffic that it can run during any scenario.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use super::{host::Host, wait};

const PAUSE: Duration = Duration::from_millis(20);

/// A connection that exchanges numbered messages and their echoes. If it breaks before it is dropped, the scenario fails.
pub struct Conversation {
    name: String,
    rounds: Arc<AtomicU64>,
}

impl Conversation {
    pub fn start(from: &Host, to: &Host, address: IpAddr) -> Self {
        Self::through(from, address, to, address)
    }

    /// Works like `start`, for an `address` that is translated to `real` on the way.
    pub fn through(from: &Host, address: IpAddr, to: &Host, real: IpAddr) -> Self {
        let listener = to.enter(|| TcpListener::bind((real, 0)).unwrap());
        let server = (address, listener.local_addr().unwrap().port()).into();
        let mut client = from.enter(|| TcpStream::connect_timeout(&server, wait::TIMEOUT).unwrap());
        let (server, _) = listener.accept().unwrap();
        thread::spawn(move || std::io::copy(&mut &server, &mut &server));
        let (name, rounds) = (format!("the connection from {} to {address}", from.name), Arc::new(AtomicU64::new(0)));
        let conversation = Self { name: name.clone(), rounds: rounds.clone() };
        thread::spawn(move || {
            for round in 1_u64.. {
                let (message, mut echo) = (round.to_be_bytes().repeat(128), [0; 1024]);
                let exchange = client.write_all(&message).and_then(|()| client.read_exact(&mut echo));
                if Arc::strong_count(&rounds) == 1 {
                    return;
                }
                exchange.unwrap_or_else(|error| panic!("{name} broke: {error}"));
                assert!(echo[..] == message, "{name} damaged message {round}");
                rounds.store(round, Ordering::Relaxed);
                thread::sleep(PAUSE);
            }
        });
        conversation
    }

    #[track_caller]
    pub fn wait_for_rounds(&self, count: u64) {
        let goal = self.rounds.load(Ordering::Relaxed) + count;
        wait::until(&format!("{} to go on", self.name), || self.rounds.load(Ordering::Relaxed) >= goal);
    }
}
