//! The table of TCP connections, with their timers and their round-robin send queue.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io,
};

use smoltcp::time::{Duration, Instant};
use vpc_platform::ports::Unfinished;

use super::{
    connection::{BYTES_PER_TURN, Connection, Next},
    link::StackInterface,
    packet::Ends,
    places::{Place, Places},
};

/// Each size is the largest window at its scale. With any other, smoltcp accepts more after a SYN than it can hold.
const LARGE_BUFFER_BYTES: usize = 0xffff << 3;
const SMALL_BUFFER_BYTES: usize = 0xffff;
/// This keeps an overdue timer that sends nothing from causing a busy loop.
const SHORTEST_TIMER: Duration = Duration::from_millis(1);

pub struct Connections {
    entries: HashMap<Ends, Entry>,
    /// These SYNs wait until the local server has been dialled.
    held: HashMap<Ends, (Vec<u8>, Place)>,
    /// These connections may have something to send.
    stirred: VecDeque<Ends>,
    timers: BTreeSet<(Instant, Ends)>,
    places: Places,
}

struct Entry {
    connection: Connection,
    is_inbound: bool,
    _places: (Place, Option<Place>),
    is_stirred: bool,
    timer: Option<Instant>,
}

impl Connections {
    pub fn new(places: Places) -> Self {
        let (entries, held, stirred, timers) = Default::default();
        Self { entries, held, stirred, timers, places }
    }

    pub fn contains(&self, ends: Ends) -> bool {
        self.entries.contains_key(&ends) || self.held.contains_key(&ends)
    }

    pub fn unfinished(&mut self) -> Unfinished {
        let mut unfinished = Unfinished { open: 0, closing: 0 };
        for Entry { connection, is_inbound, .. } in self.entries.values_mut() {
            if *is_inbound && !connection.is_orphan || connection.is_sending() {
                unfinished.open += 1;
            } else if connection.is_closing() {
                unfinished.closing += 1;
            }
        }
        unfinished
    }

    pub fn is_stirred(&self) -> bool {
        !self.stirred.is_empty()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn connect(&mut self, ends: Ends, link: &mut StackInterface) -> io::Result<()> {
        let is_full = || io::Error::new(io::ErrorKind::QuotaExceeded, "too many connections are open");
        let connection = self.add(ends, false, self.places.outbound_connections.take().ok_or_else(is_full)?);
        connection.connect(link).inspect_err(|_| connection.abandon())
    }

    pub fn hold(&mut self, ends: Ends, syn: &[u8], place: Place) {
        self.held.insert(ends, (syn.to_vec(), place));
    }

    pub fn accept(&mut self, ends: Ends, link: &mut StackInterface) {
        if let Some((syn, place)) = self.held.remove(&ends) {
            link.read_clock();
            self.add(ends, true, place).accept(&syn, link);
        }
    }

    /// Answers a held SYN with a reset. It does nothing if the SYN has been accepted.
    pub fn refuse(&mut self, ends: Ends, link: &mut StackInterface) {
        if let Some((syn, _)) = self.held.remove(&ends) {
            link.answer(&syn);
        }
    }

    /// Delivers a packet, and returns whether it belongs to a connection or a held SYN.
    pub fn receive(&mut self, ends: Ends, packet: &[u8], link: &mut StackInterface) -> bool {
        self.stir(ends).map(|connection| connection.receive(packet, link)).is_some() || self.held.contains_key(&ends)
    }

    pub fn get(&mut self, ends: Ends) -> Option<&mut Connection> {
        self.entries.get_mut(&ends).map(|entry| &mut entry.connection)
    }

    /// Queues the connection for a turn to send, and returns it.
    pub fn stir(&mut self, ends: Ends) -> Option<&mut Connection> {
        let entry = self.entries.get_mut(&ends)?;
        if !std::mem::replace(&mut entry.is_stirred, true) {
            self.stirred.push_back(ends);
        }
        Some(&mut entry.connection)
    }

    pub fn stir_all(&mut self) {
        for ends in self.entries.keys().copied().collect::<Vec<_>>() {
            self.stir(ends);
        }
    }

    /// Fires the due timers, and lets the queued connections send in turn until the outbox holds a batch.
    pub fn transmit(&mut self, link: &mut StackInterface) {
        while let Some(&(due, ends)) = self.timers.first().filter(|(due, _)| *due <= link.now) {
            self.timers.remove(&(due, ends));
            self.entries.entry(ends).and_modify(|entry| entry.timer = None);
            self.stir(ends);
        }
        while link.outbox.used() < BYTES_PER_TURN
            && !link.outbox.is_full()
            && let Some(ends) = self.stirred.pop_front()
        {
            self.give_turn(ends, link);
        }
    }

    fn give_turn(&mut self, ends: Ends, link: &mut StackInterface) {
        let Some(entry) = self.entries.get_mut(&ends) else { return };
        entry.is_stirred = false;
        match entry.connection.take_turn(link) {
            Next::Now => _ = self.stir(ends),
            // Most packets postpone the timer. Letting it fire early is cheaper than moving it each time.
            Next::At(due) if entry.timer.is_none_or(|set| due < set) => {
                let due = due.max(link.now + SHORTEST_TIMER);
                entry.timer.replace(due).map(|set| self.timers.remove(&(set, ends)));
                self.timers.insert((due, ends));
            }
            Next::At(_) | Next::WhenStirred => {}
            Next::Remove => {
                entry.timer.map(|set| self.timers.remove(&(set, ends)));
                self.entries.remove(&ends);
            }
        }
    }

    fn add(&mut self, ends: Ends, is_inbound: bool, place: Place) -> &mut Connection {
        let large = self.places.large_buffers.take();
        self.stirred.push_back(ends);
        let connection = Connection::new(ends, if large.is_some() { LARGE_BUFFER_BYTES } else { SMALL_BUFFER_BYTES });
        let entry = Entry { connection, is_inbound, _places: (place, large), is_stirred: true, timer: None };
        &mut self.entries.entry(ends).insert_entry(entry).into_mut().connection
    }
}
