//! Encodes a rule as kernel expressions. It uses the same forms as the `nft` program, so that `nft` can list the rule.

use ipnet::IpNet;
use nix::libc;
use vpc_types::transport::{Family, octets};

use super::terms::{Field, Step, Verdict};
use crate::linux::filter::netfilter::{Messages, family_number};

const VERDICT_REGISTER: u32 = 0;
/// The first of the four-byte registers. Every step loads its data starting at this register.
const FIRST: u32 = 8;

const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const STATE_INVALID: u32 = 1;
const STATE_NEW: u32 = 1 << 3;
const STATUS_DNAT: u32 = 1 << 5;
const FULLY_RANDOM: u32 = 1 << 4;
const META_IIFKIND: i32 = 26;
const INTERFACE_NAME_BYTES: usize = 16;

pub fn write<'a>(list: &'a mut Messages, family: Family, rule: &[Step]) -> &'a mut Messages {
    let mut writer = Writer { list, family };
    rule.iter().for_each(|step| writer.step(step));
    writer.list
}

pub fn verdict<'a>(data: &'a mut Messages, verdict: &Verdict) -> &'a mut Messages {
    let (code, chain) = match verdict {
        Verdict::Accept => (libc::NF_ACCEPT, None),
        Verdict::Drop => (libc::NF_DROP, None),
        Verdict::Return => (libc::NFT_RETURN, None),
        Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
        Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
    };
    data.nest(2, |verdict| {
        chain.into_iter().fold(verdict.number(1, code as u32), |verdict, chain| verdict.text(2, chain))
    })
}

struct Writer<'a> {
    list: &'a mut Messages,
    family: Family,
}

impl Writer<'_> {
    fn step(&mut self, step: &Step) {
        match step {
            Step::In(key, set) => self.look_up(key, set, None),
            Step::From(range) => self.within(Field::Source, *range),
            Step::To(range) => self.within(Field::Destination, *range),
            Step::OriginallyTo(range) => self.within(Field::OriginalDestination, *range),
            Step::ToPort(port) => self.equals(Field::Port, &port.to_be_bytes()),
            Step::Acknowledges => {
                self.tcp_flags(ACK);
                self.compare(false, &[0]);
            }
            Step::BareReset => {
                self.tcp_flags(RST | ACK);
                self.compare(true, &[RST]);
            }
            Step::Invalid => self.in_state(STATE_INVALID),
            Step::IsNew => self.in_state(STATE_NEW),
            Step::Count => self.add("counter", |counter| counter),
            Step::NeighbourDiscovery => {
                let (router_solicitation, redirect) = (133, 137);
                self.equals(Field::Protocol, &[libc::IPPROTO_ICMPV6 as u8]);
                self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, FIRST);
                self.compare_by(libc::NFT_CMP_GTE, &[router_solicitation]);
                self.compare_by(libc::NFT_CMP_LTE, &[redirect]);
            }
            Step::IsReply => {
                self.add("ct", |ct| ct.number(1, FIRST).number(2, libc::NFT_CT_DIRECTION as u32));
                self.compare(true, &[1]);
            }
            Step::HasMark(mark) => {
                self.meta(libc::NFT_META_MARK, FIRST);
                self.compare(true, &mark.to_ne_bytes());
            }
            Step::SetMark(mark) => {
                self.constant(FIRST, &mark.to_ne_bytes());
                self.add("meta", |set| set.number(2, libc::NFT_META_MARK as u32).number(3, FIRST));
            }
            Step::FromKind(kind) => self.interface(META_IIFKIND, kind),
            Step::Is(protocol) => self.equals(Field::Protocol, &[*protocol as u8]),
            Step::OneIn(count) => self.equals(Field::Random { first: 0, count: *count }, &[0; 4]),
            Step::FromHost(is_local) => {
                let (address_type, of_source) = (3, 1);
                self.add("fib", |fib| fib.number(1, FIRST).number(2, address_type).number(3, of_source));
                self.compare(*is_local, &u32::from(libc::RTN_LOCAL).to_ne_bytes());
            }
            Step::FromInterface(pattern) => self.interface(libc::NFT_META_IIFNAME, pattern),
            Step::ToInterface(pattern) => self.interface(libc::NFT_META_OIFNAME, pattern),
            Step::FromNoInterface => {
                self.meta(libc::NFT_META_IIF, FIRST);
                self.compare(true, &[0; 4]);
            }
            Step::Translated => {
                self.add("ct", |ct| ct.number(1, FIRST).number(2, libc::NFT_CT_STATUS as u32));
                self.mask(&STATUS_DNAT.to_ne_bytes());
                self.compare(false, &[0; 4]);
            }
            Step::Remember(set, timeout) => {
                let (update, millis) = (libc::NFT_DYNSET_OP_UPDATE as u32, timeout.as_millis() as u64);
                self.load(Field::Source, FIRST);
                self.add("dynset", |add| {
                    add.text(1, set).number(3, update).number(4, FIRST).bytes(6, &millis.to_be_bytes())
                });
            }
            Step::Dnat(target) => {
                self.constant(FIRST, &octets(target.ip()));
                self.constant(FIRST + self.address_registers(), &target.port().to_be_bytes());
                self.dnat();
            }
            Step::DnatByMap(key, map) => {
                self.look_up(key, map, Some(FIRST));
                self.dnat();
            }
            Step::DnatAddressByMap(map) => {
                let family = family_number(self.family).into();
                self.look_up(&[Field::Destination], map, Some(FIRST));
                self.add("nat", |nat| nat.number(1, libc::NFT_NAT_DNAT as u32).number(2, family).number(3, FIRST));
            }
            Step::VerdictByMap(key, map) => self.look_up(key, map, Some(VERDICT_REGISTER)),
            Step::Masquerade => self.add("masq", |masquerade| masquerade.number(1, FULLY_RANDOM)),
            Step::Reset => self.add("reject", |reject| reject.number(1, libc::NFT_REJECT_TCP_RST as u32)),
            Step::Reject => {
                let port_unreachable = if self.family == Family::V4 { 3 } else { 4 };
                self.add("reject", |icmp| {
                    icmp.number(1, libc::NFT_REJECT_ICMP_UNREACH as u32).bytes(2, &[port_unreachable])
                });
            }
            Step::Then(then) => {
                self.add("immediate", |set| set.number(1, VERDICT_REGISTER).nest(2, |data| verdict(data, then)))
            }
        }
    }

    /// Loads `field` into `register`, and returns how many registers it occupies.
    fn load(&mut self, field: Field, register: u32) -> u32 {
        let (v4, length) = (self.family == Family::V4, self.family.address_bytes() as u32);
        let (source, destination, ct_destination) = if v4 { (12, 16, 20) } else { (8, 24, 22) };
        match field {
            Field::Source => self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, source, length, register),
            Field::Destination => self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, destination, length, register),
            Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
            Field::SourcePort => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2, register),
            Field::Port => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2, register),
            Field::OriginalDestination => self.original(ct_destination, register),
            Field::OriginalPort => self.original(libc::NFT_CT_PROTO_DST as u32, register),
            Field::Random { first, count } => self.add("numgen", |random| {
                random.number(1, register).number(2, count).number(3, libc::NFT_NG_RANDOM as u32).number(4, first)
            }),
        }
        let is_address = matches!(field, Field::Source | Field::Destination | Field::OriginalDestination);
        if is_address { self.address_registers() } else { 1 }
    }

    fn address_registers(&self) -> u32 {
        self.family.address_bytes() as u32 / 4
    }

    fn payload(&mut self, header: i32, offset: u32, length: u32, register: u32) {
        self.add("payload", |load| {
            load.number(1, register).number(2, header as u32).number(3, offset).number(4, length)
        });
    }

    fn in_state(&mut self, state: u32) {
        self.add("ct", |ct| ct.number(1, FIRST).number(2, libc::NFT_CT_STATE as u32));
        self.mask(&state.to_ne_bytes());
        self.compare(false, &[0; 4]);
    }

    fn tcp_flags(&mut self, mask: u8) {
        let flags_at = 13;
        self.equals(Field::Protocol, &[libc::IPPROTO_TCP as u8]);
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, flags_at, 1, FIRST);
        self.mask(&[mask]);
    }

    fn meta(&mut self, key: i32, register: u32) {
        self.add("meta", |load| load.number(1, register).number(2, key as u32));
    }

    fn original(&mut self, key: u32, register: u32) {
        self.add("ct", |load| load.number(1, register).number(2, key).bytes(3, &[0]));
    }

    fn constant(&mut self, register: u32, value: &[u8]) {
        self.add("immediate", |set| set.number(1, register).nest(2, |data| data.bytes(1, value)));
    }

    fn look_up(&mut self, key: &[Field], set: &str, result: Option<u32>) {
        key.iter().fold(FIRST, |register, field| register + self.load(*field, register));
        self.add("lookup", |lookup| {
            result.into_iter().fold(lookup.text(1, set).number(2, FIRST), |lookup, register| lookup.number(3, register))
        });
    }

    fn interface(&mut self, key: i32, pattern: &str) {
        let whole = || format!("{pattern:\0<INTERFACE_NAME_BYTES$}");
        self.meta(key, FIRST);
        self.compare(true, pattern.strip_suffix('*').map_or_else(whole, str::to_owned).as_bytes());
    }

    fn equals(&mut self, field: Field, value: &[u8]) {
        self.load(field, FIRST);
        self.compare(true, value);
    }

    fn within(&mut self, field: Field, range: IpNet) {
        self.load(field, FIRST);
        self.mask(&octets(range.netmask()));
        self.compare(true, &octets(range.network()));
    }

    fn mask(&mut self, mask: &[u8]) {
        self.add("bitwise", |bitwise| {
            bitwise.number(1, FIRST).number(2, FIRST).number(3, mask.len() as u32);
            bitwise.nest(4, |and| and.bytes(1, mask)).nest(5, |xor| xor.bytes(1, &vec![0; mask.len()]))
        });
    }

    fn compare(&mut self, equal: bool, value: &[u8]) {
        self.compare_by(if equal { libc::NFT_CMP_EQ } else { libc::NFT_CMP_NEQ }, value);
    }

    fn compare_by(&mut self, operator: i32, value: &[u8]) {
        let operator = operator as u32;
        self.add("cmp", |compare| compare.number(1, FIRST).number(2, operator).nest(3, |data| data.bytes(1, value)));
    }

    fn dnat(&mut self) {
        let (family, port) = (family_number(self.family).into(), FIRST + self.address_registers());
        self.add("nat", |nat| {
            nat.number(1, libc::NFT_NAT_DNAT as u32).number(2, family).number(3, FIRST).number(5, port)
        });
    }

    fn add(&mut self, name: &str, fill: impl FnOnce(&mut Messages) -> &mut Messages) {
        self.list.nest(1, |expression| expression.text(1, name).nest(2, fill));
    }
}
