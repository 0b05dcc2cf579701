//! Moves one device's packets at a time, with buffers that all devices of the thread share.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use vpc_agent::hosting::Buffers;
use vpc_platform::packets::{
    coalesce::WriteBatch,
    udp::{Path, SendBatch, Socket},
};
use vpc_protocol::{datagram::MTU, envelope::Envelope};

use super::{
    Slot,
    relays::{Relays, Way},
    session::Outlet,
    table::{Entry, Table},
};
use crate::meters::Meters;

pub struct Turn {
    /// The device whose member has the buffers.
    slot: Option<Slot>,
    buffers: Buffers,
    /// That device's decrypted packets. Its TCP segments are joined here, so that its member sends superpackets.
    pub from_device: WriteBatch,
    to_devices: SendBatch<(SocketAddr, Envelope)>,
    pub socket: Arc<Socket>,
    meters: Meters,
}

impl Turn {
    pub fn new(socket: Arc<Socket>, meters: Meters) -> Self {
        let (buffers, from_device) = (Buffers::with_offload(), WriteBatch::for_wireguard());
        Self { slot: None, buffers, from_device, to_devices: SendBatch::default(), socket, meters }
    }

    pub fn outlet(&mut self, relays: &Relays, way: &Way) -> Outlet<'_> {
        Outlet { batch: &mut self.to_devices, to: relays.address(way) }
    }

    /// Gives the device the turn, unless it has it. Its member must not be replaced until `end`.
    #[inline]
    pub fn begin<'a>(
        &mut self,
        slot: Slot,
        table: &'a mut Table,
        relays: &Relays,
        now: Instant,
    ) -> Option<&'a mut Entry> {
        if self.slot != Some(slot) {
            self.end(table, relays, now);
            table.get(slot)?.member.iter_mut().for_each(|member| member.take_turn(&mut self.buffers));
            self.slot = Some(slot);
        }
        table.get(slot)
    }

    pub fn end(&mut self, table: &mut Table, relays: &Relays, now: Instant) {
        if let Some((slot, entry)) = self.slot.take().and_then(|slot| Some((slot, table.get(slot)?))) {
            self.flush(entry, relays, now);
            entry.member.iter_mut().for_each(|member| member.end_turn(&mut self.buffers));
            table.update(slot, now);
        }
    }

    #[inline]
    pub fn flush_if_full(&mut self, entry: &mut Entry, relays: &Relays, now: Instant) {
        if self.from_device.is_full() || entry.member.as_ref().is_some_and(|member| member.has_much_output()) {
            self.flush(entry, relays, now);
        }
    }

    fn flush(&mut self, Entry { session, member, .. }: &mut Entry, relays: &Relays, now: Instant) {
        let Some(member) = member else { return self.from_device.drain(|_| {}) };
        let send = |remote, run: &[u8], size| self.socket.send(Path { remote, local: None }, run, size);
        self.from_device.drain_joined(|packet, layout| {
            member.send(packet, layout, now);
            if member.has_much_output() {
                member.flush_datagrams(send);
            }
        });
        member.flush_datagrams(send);
        let mut outlet = Outlet { batch: &mut self.to_devices, to: relays.address(&session.way) };
        member.flush_packets(now, |packet| match outlet.to {
            None => self.meters.count_drops("no_relay", 1),
            Some(_) if packet.len() > MTU => self.meters.count_drops("too_large", 1),
            Some(_) => session.seal(packet, &mut outlet, now),
        });
        if self.to_devices.is_worth_sending() {
            self.send_to_devices();
        }
    }

    pub fn send_to_devices(&mut self) {
        for ((remote, _), run, size) in self.to_devices.drain() {
            self.meters.count_drops("send_failed", self.socket.send(Path { remote, local: None }, run, size));
        }
    }
}
