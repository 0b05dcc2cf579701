//! Holds packets while the relay is asked for a peer's key. It does no I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use vpc_types::{address::Index, occupancy::Occupancy};

use super::{
    DropReason,
    output::{Output, Request},
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOOKUPS: usize = 1024;
/// This allows a burst of new connections to one peer. `MAX_HELD` limits the total to 2.6 MB.
const MAX_HELD_PER_PEER: usize = 128;
pub const MAX_HELD: usize = 2048;

#[derive(Default)]
pub struct Lookups {
    open: HashMap<Index, Lookup>,
    held: usize,
}

pub struct Lookup {
    started: Instant,
    pub packets: Vec<Vec<u8>>,
    pub initiation: Option<Vec<u8>>,
}

impl Lookups {
    pub fn start(&mut self, index: Index, now: Instant, output: &mut Output) -> Result<&mut Lookup, DropReason> {
        self.start_as(Request::Lookup, index, now, output)
    }

    pub fn start_as(
        &mut self,
        request: fn(Index) -> Request,
        index: Index,
        now: Instant,
        output: &mut Output,
    ) -> Result<&mut Lookup, DropReason> {
        if self.open.len() >= MAX_LOOKUPS && !self.open.contains_key(&index) {
            return Err(DropReason::QueueFull);
        }
        Ok(self.open.entry(index).or_insert_with(|| {
            output.requests.push(request(index));
            Lookup { started: now, packets: Vec::new(), initiation: None }
        }))
    }

    pub fn hold(&mut self, index: Index, packet: &[u8], now: Instant, output: &mut Output) -> Result<(), DropReason> {
        let has_room = self.held < MAX_HELD;
        let lookup = self.start(index, now, output)?;
        if !has_room || lookup.packets.len() >= MAX_HELD_PER_PEER {
            return Err(DropReason::QueueFull);
        }
        lookup.packets.push(packet.to_vec());
        self.held += 1;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn end(&mut self, index: Index) -> Option<Lookup> {
        self.open.remove(&index).inspect(|lookup| self.held -= lookup.packets.len())
    }

    /// Removes the lookups that have timed out, and returns how many packets they held.
    pub fn expire(&mut self, now: Instant) -> usize {
        let expired = self.open.extract_if(|_, lookup| now.duration_since(lookup.started) >= TIMEOUT);
        let given_up: usize = expired.map(|(_, lookup)| lookup.packets.len()).sum();
        self.held -= given_up;
        given_up
    }

    pub fn occupancy(&self) -> [Occupancy; 2] {
        [Occupancy::of("lookups", self.open.len(), MAX_LOOKUPS), Occupancy::of("held packets", self.held, MAX_HELD)]
    }

    pub fn held(&self) -> usize {
        self.held
    }
}
