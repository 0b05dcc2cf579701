//! Decides which senders get a socket of their own. It does no I/O.
//!
//! When a socket's buffer is full, the kernel drops datagrams from all senders alike. Each thread therefore has several
//! sockets, called lanes, and reads them in turn. A sender's bulk flows count as a sender of their own, which starts in
//! the bulk lane. All others start in the common lane, and a sender that keeps a lane full is moved to a spare one.

use std::ops::Range;

/// A sender's ID, which `Reader::sender_of` derives from a datagram's header.
pub type Sender = u32;

/// This bit is set in the ID of a sender's bulk flows.
pub const IN_BULK: Sender = 1 << 31;

pub const LANES: usize = 5;
pub const COMMON: usize = 0;
pub const BULK: usize = 1;
const SPARE: Range<usize> = 2..LANES;
/// This limit bounds the size of the BPF steering program.
const SENDERS_PER_LANE: usize = 8;
/// A lane has a backlog after this many consecutive full reads.
const BACKLOG_READS: usize = 4;
/// Draining stops after this many reads, which is more than it takes to empty a socket.
const MAX_DRAIN_READS: usize = 2048;

#[derive(Default)]
pub struct Lanes {
    lanes: [Lane; LANES],
    reads: u64,
    /// The old lane of a moved sender, and that sender. The lane is read first, which keeps the datagrams in order.
    draining: Option<(usize, Sender)>,
}

#[derive(Default)]
struct Lane {
    senders: Vec<Sender>,
    full_reads: usize,
    /// The value of `Lanes::reads` at this lane's last full read. That counts full reads of any lane, except in
    /// draining.
    last_full: u64,
}

impl Lanes {
    /// Returns the lane that is being drained, which must be read before any other.
    pub fn first(&self) -> Option<usize> {
        self.draining.map(|(lane, _)| lane)
    }

    /// Returns each sender that is in a spare lane, with its lane.
    pub fn moved(&self) -> impl Iterator<Item = (Sender, usize)> {
        (0..LANES).flat_map(|lane| self.lanes[lane].senders.iter().map(move |sender| (*sender, lane)))
    }

    /// Records a read that emptied the lane.
    pub fn emptied(&mut self, lane: usize) {
        (self.lanes[lane].full_reads, self.draining) = (0, None);
    }

    /// Records a read that filled its batch with datagrams from `senders`. Returns whether one of them was moved.
    pub fn filled(&mut self, lane: usize, senders: &[Option<Sender>]) -> bool {
        self.reads += u64::from(self.draining.is_none());
        let read = &mut self.lanes[lane];
        (read.full_reads, read.last_full) = (read.full_reads + 1, self.reads);
        if let Some((_, moved)) = self.draining {
            if !senders.contains(&Some(moved)) || read.full_reads >= MAX_DRAIN_READS {
                (read.full_reads, self.draining) = (1, None);
            }
            return false;
        }
        if read.full_reads < BACKLOG_READS {
            return false;
        }
        let is_alone = SPARE.contains(&lane) && read.senders.len() < 2;
        !is_alone && heaviest(senders).is_some_and(|sender| self.move_out(lane, sender))
    }

    fn lane_of(&self, sender: Sender) -> usize {
        let home = if sender & IN_BULK == 0 { COMMON } else { BULK };
        self.moved().find(|(moved, _)| *moved == sender).map_or(home, |(_, lane)| lane)
    }

    fn move_out(&mut self, from: usize, sender: Sender) -> bool {
        if self.lane_of(sender) != from {
            return false;
        }
        let others = || SPARE.filter(|lane| *lane != from).map(|lane| (lane, &self.lanes[lane]));
        // A lane that has had no full read for two rounds is idle too.
        let is_idle = |lane: &Lane| lane.full_reads == 0 || self.reads - lane.last_full >= 2 * LANES as u64;
        let idle = others().filter(|(_, it)| is_idle(it)).min_by_key(|(_, it)| it.last_full);
        // If there are more heavy senders than lanes, they share lanes, and the light senders keep their own.
        let shared = others()
            .filter(|(_, it)| !SPARE.contains(&from) && it.senders.len() < SENDERS_PER_LANE)
            .min_by_key(|(_, it)| it.senders.len());
        let Some((to, _)) = idle.or(shared) else { return false };
        if idle.is_some() {
            // The idle lane's senders have no backlog, so they return to where they started.
            self.lanes[to].senders.clear();
        }
        self.lanes[from].senders.retain(|other| *other != sender);
        self.lanes[from].full_reads = 0;
        self.lanes[to].senders.push(sender);
        (self.lanes[to].full_reads, self.lanes[to].last_full) = (1, self.reads);
        self.draining = Some((from, sender));
        true
    }
}

/// Returns the sender with the largest share of the batch, unless that share is less than a quarter.
fn heaviest(senders: &[Option<Sender>]) -> Option<Sender> {
    let share = |sender: Sender| senders.iter().filter(|other| **other == Some(sender)).count();
    senders.iter().flatten().copied().max_by_key(|sender| share(*sender)).filter(|it| 4 * share(*it) >= senders.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the lanes as a `PortReader` does while these senders flood, and returns each sender's final lane.
    fn flood(lanes: &mut Lanes, senders: &[Sender]) -> Vec<usize> {
        for turn in 0..1000 {
            let lane = lanes.first().unwrap_or(turn % LANES);
            let here = senders.iter().filter(|sender| lanes.lane_of(**sender) == lane);
            let batch: Vec<_> = here.map(|sender| Some(*sender)).take(4).cycle().take(16).collect();
            if batch.is_empty() { lanes.emptied(lane) } else { _ = lanes.filled(lane, &batch) }
        }
        senders.iter().map(|sender| lanes.lane_of(*sender)).collect()
    }

    #[test]
    fn neither_a_burst_nor_a_crowd_moves_anybody() {
        let (mut lanes, crowd) = (Lanes::default(), (0..16).map(Some).collect::<Vec<_>>());
        for _ in 0..10 {
            assert!(!(1..BACKLOG_READS).any(|_| lanes.filled(COMMON, &[Some(7); 16])));
            lanes.emptied(COMMON);
        }
        assert!(!(0..100).any(|_| lanes.filled(COMMON, &crowd)));
    }

    #[test]
    fn what_a_moved_sender_has_left_behind_is_read_first_but_not_for_ever() {
        let mut lanes = Lanes::default();
        assert!((0..BACKLOG_READS).any(|_| lanes.filled(COMMON, &[Some(7); 16])));
        lanes.filled(COMMON, &[Some(8), Some(7)]);
        assert_eq!(lanes.first(), Some(COMMON));
        lanes.filled(COMMON, &[Some(8), None]);
        assert_eq!(lanes.first(), None);

        assert!((0..BACKLOG_READS).any(|_| lanes.filled(COMMON, &[Some(8); 16])));
        assert!(!(0..2 * MAX_DRAIN_READS).any(|_| lanes.filled(COMMON, &[Some(8); 16])));
        assert_eq!(lanes.first(), None);
    }

    #[test]
    fn heavy_senders_share_a_lane_only_while_none_is_idle() {
        let mut lanes = Lanes::default();
        let spread = |lanes: Vec<usize>| (0..LANES).map(move |lane| lanes.iter().filter(|it| **it == lane).count());
        assert!(spread(flood(&mut lanes, &[1, 2, 3 | IN_BULK])).eq([0, 0, 1, 1, 1]));
        let six = [1, 2, 3 | IN_BULK, 4, 5, 6];
        assert!(spread(flood(&mut lanes, &six)).eq([0, 0, 2, 2, 2]));
        let sharing: Vec<_> =
            six.into_iter().filter(|sender| lanes.lane_of(*sender) == SPARE.start).chain([7]).collect();
        assert!(spread(flood(&mut lanes, &sharing)).eq([0, 0, 1, 1, 1]));

        flood(&mut lanes, &(10..100).collect::<Vec<_>>());
        assert_eq!(lanes.moved().count(), SPARE.len() * SENDERS_PER_LANE);
    }
}
