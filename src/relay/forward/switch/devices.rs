//! Passes plain WireGuard between devices and their gateways. It reads only what WireGuard leaves in the clear, and does
//! no I/O.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::OnceLock,
};

use vpc_auth::proof::MacKey;
use vpc_platform::packets::udp::{Path, SendBatch};
use vpc_protocol::{
    datagram::MAX_DATAGRAM_BYTES,
    envelope::{DevicePath, Envelope, GatewayTag, Message, tag_of},
};

use super::{DropReason, bound_address::BoundAddress};

/// A reply to a device that has dialled any further address of this host leaves from the kernel's choice.
const MAX_LOCAL_ADDRESSES: usize = 32;

#[derive(Default)]
pub struct DeviceRoutes {
    gateways: Vec<Gateway>,
    /// The gateway that has the device at each address. Its next handshake goes there too, so that it need not move.
    holders: HashMap<SocketAddr, GatewayTag>,
    /// The addresses that devices have dialled. They are numbered from 1, and added under the read lock.
    local_addresses: [OnceLock<IpAddr>; MAX_LOCAL_ADDRESSES],
}

struct Gateway {
    session: u32,
    tag: GatewayTag,
    bound_address: BoundAddress,
    standing: Standing,
}

/// How fit a gateway is for a new device. A handshake goes to one of the fittest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Silent,
    Draining,
    Serving,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Receiver {
    Gateway(Path),
    Device(Path),
}

impl DeviceRoutes {
    pub(super) fn open(&mut self, session: u32, tag: GatewayTag, key: MacKey) {
        self.gateways.push(Gateway { session, tag, bound_address: BoundAddress::new(key), standing: Standing::Silent });
    }

    pub fn close(&mut self, session: u32) {
        self.gateways.retain(|gateway| gateway.session != session);
    }

    pub fn set_standing(&mut self, session: u32, standing: Standing) {
        self.gateways.iter_mut().filter(|it| it.session == session).for_each(|gateway| gateway.standing = standing);
    }

    pub fn set_holder(&mut self, device: SocketAddr, tag: Option<GatewayTag>) {
        self.holders.remove(&device);
        self.holders.extend(tag.map(|tag| (device, tag)));
    }

    /// Returns the counter of the gateway's last Bind, once its address is bound.
    pub fn last_probe_of(&self, session: u32) -> Option<u64> {
        self.bound_address(session).filter(|bound| bound.path.is_some()).map(BoundAddress::last_counter)
    }

    pub(super) fn bound_address(&self, session: u32) -> Option<&BoundAddress> {
        self.gateways.iter().find(|gateway| gateway.session == session).map(|gateway| &gateway.bound_address)
    }

    pub(super) fn bound_address_mut(&mut self, session: u32) -> Option<&mut BoundAddress> {
        self.gateways.iter_mut().find(|gateway| gateway.session == session).map(|gateway| &mut gateway.bound_address)
    }

    /// Puts a device's message into an envelope for its gateway, or takes a gateway's out of one.
    pub fn pass(&self, from: Path, datagram: &[u8], out: &mut SendBatch<Receiver>) -> Result<(), DropReason> {
        match Message::parse(datagram) {
            Some(message) if datagram.len() <= MAX_DATAGRAM_BYTES => {
                let gateway = self.gateway_for(from.remote, message).ok_or(DropReason::NoGateway)?;
                let to = gateway.bound_address.path.ok_or(DropReason::NoGateway)?;
                let path = DevicePath { address: from.remote, local: self.number_of(from.local) };
                let envelope = Envelope { session: gateway.session, path };
                let room = out.reserve(envelope.bytes() + datagram.len());
                envelope.write(room);
                room[envelope.bytes()..].copy_from_slice(datagram);
                out.commit(envelope.bytes() + datagram.len(), Receiver::Gateway(to));
            }
            _ => {
                // A gateway may send to any address, so it may send nothing but WireGuard.
                let opened = Envelope::parse(datagram).filter(|(_, message)| Message::parse(message).is_some());
                let (Envelope { session, path }, message) = opened.ok_or(DropReason::Malformed)?;
                if !self.bound_address(session).ok_or(DropReason::UnknownSession)?.covers(from) {
                    return Err(DropReason::UnboundSender);
                }
                let local = usize::from(path.local).checked_sub(1).and_then(|it| self.local_addresses.get(it)?.get());
                out.reserve(message.len()).copy_from_slice(message);
                out.commit(message.len(), Receiver::Device(Path { remote: path.address, local: local.copied() }));
            }
        }
        Ok(())
    }

    fn gateway_for(&self, device: SocketAddr, message: Message) -> Option<&Gateway> {
        if let Message::Response(index) | Message::Cookie(index) | Message::Data(index) = message {
            return self.gateways.iter().find(|gateway| gateway.tag == tag_of(index));
        }
        // The choice depends only on the address, so that a cookie returns to the gateway that has issued it.
        let address = match device.ip() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() as u64,
        };
        let (holder, seed) = (self.holders.get(&device), address << 24 ^ u64::from(device.port()) << 8);
        self.gateways.iter().max_by_key(|Gateway { tag, standing, .. }| {
            (standing, holder == Some(tag), fastrand::Rng::with_seed(seed | u64::from(*tag)).u64(..))
        })
    }

    fn number_of(&self, local: Option<IpAddr>) -> u8 {
        let place = |local| self.local_addresses.iter().position(|known| *known.get_or_init(|| local) == local);
        local.and_then(place).map_or(0, |place| place as u8 + 1)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use vpc_protocol::datagram::{Binding, Type};

    use super::*;
    use crate::forward::switch::Switch;

    fn path(host: u8, port: u16) -> Path {
        Path { remote: ([192, 0, 2, host], port).into(), local: None }
    }

    /// Binds a gateway whose tag is also its host number.
    fn bind(switch: &mut Switch, tag: GatewayTag) -> u32 {
        let key = MacKey::new(&[tag; 32]);
        let session = switch.open_for_gateway(tag, key.clone());
        (1..=2).fold([0; 16], |cookie, counter| {
            let mut datagram = Binding { kind: Type::Bind, session, counter, cookie }.seal(&key);
            switch.settle(path(tag, 1), &mut datagram, Instant::now()).unwrap();
            Binding::open(&datagram, &key).unwrap().cookie
        });
        switch.devices.set_standing(session, Standing::Serving);
        session
    }

    fn message(kind: u8, tag: GatewayTag, length: usize) -> Vec<u8> {
        let mut message = vec![kind, 0, 0, 0, 0, 0, 0, tag];
        message.resize(length, 0);
        message
    }

    fn pass(switch: &Switch, from: Path, datagram: &[u8]) -> Result<(SocketAddr, Vec<u8>), DropReason> {
        let mut out = SendBatch::default();
        switch.devices.pass(from, datagram, &mut out)?;
        let (Receiver::Gateway(to) | Receiver::Device(to), bytes, _) = out.drain().next().unwrap();
        Ok((to.remote, bytes.to_vec()))
    }

    #[test]
    fn data_follows_its_index_and_a_handshake_goes_to_the_holder_or_to_any_gateway_that_serves() {
        let (mut switch, initiation) = (Switch::default(), message(1, 0, 148));
        assert_eq!(pass(&switch, path(9, 1), &initiation), Err(DropReason::NoGateway));
        let sessions = [1, 2].map(|tag| bind(&mut switch, tag));
        let shares = |switch: &Switch, datagram: &[u8]| {
            let goes_to = |tag, port| pass(switch, path(9, port), datagram).unwrap().0 == path(tag, 1).remote;
            [1, 2].map(|tag| (0..100).filter(|port| goes_to(tag, *port)).count())
        };
        assert!(shares(&switch, &initiation).iter().all(|share| *share > 30));
        (0..100).for_each(|port| switch.devices.set_holder(path(9, port).remote, Some(1)));
        assert_eq!(shares(&switch, &initiation), [100, 0]);
        switch.devices.set_standing(sessions[0], Standing::Draining);
        assert_eq!([&initiation, &message(4, 1, 32)].map(|it| shares(&switch, it)), [[0, 100], [100, 0]]);
        assert_eq!(pass(&switch, path(9, 1), &message(4, 3, 32)), Err(DropReason::NoGateway));
    }

    #[test]
    fn only_a_gateway_from_its_bound_address_can_have_a_relay_send_and_only_wireguard() {
        let (mut switch, data) = (Switch::default(), message(4, 1, 32));
        bind(&mut switch, 1);
        let (_, mut wrapped) = pass(&switch, path(9, 5), &data).unwrap();
        assert_eq!(pass(&switch, path(1, 1), &wrapped), Ok((path(9, 5).remote, data)));
        assert_eq!(pass(&switch, path(1, 2), &wrapped), Err(DropReason::UnboundSender));
        wrapped[16] = b'G';
        assert_eq!(pass(&switch, path(1, 1), &wrapped), Err(DropReason::Malformed));
    }
}
