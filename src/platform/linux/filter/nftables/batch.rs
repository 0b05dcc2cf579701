//! Encodes an nftables transaction as netlink messages.

use nix::libc;
use vpc_types::transport::{Family, octets};

use super::{
    Request, SUBSYSTEM, TABLE, expressions,
    terms::{Change, Data, Element, Hook, Shape, Type, Value},
};
use crate::linux::filter::netfilter::{APPEND, CREATE, Messages, family_number};

/// This many elements fit one 64 KiB attribute, provided that keys and chain names have at most 100 bytes.
const ELEMENTS_PER_MESSAGE: usize = 256;
const TABLE_OWNER: u32 = 2;

pub struct Batch<'a> {
    family: Family,
    table: &'a str,
    messages: Messages,
    changes: u32,
    /// The pending elements of one set, which will share a message, and whether they are added or deleted.
    run: (Vec<Element>, bool),
}

impl<'a> Batch<'a> {
    pub fn new(family: Family, table: &'a str) -> Self {
        let mut messages = Messages::default();
        messages.start(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, 0, SUBSYSTEM);
        Self { family, table, messages, changes: 0, run: (Vec::new(), false) }
    }

    pub fn push(&mut self, change: Change) {
        self.changes += 1;
        self.write(change);
    }

    fn write(&mut self, change: Change) -> &mut Messages {
        let family = self.family;
        match change {
            Change::AddElement(element) => self.push_element(element, true),
            Change::DeleteElement(element) => self.push_element(element, false),
            Change::AddTable => self.start(Request::NewTable, CREATE).number(2, 0),
            Change::AddOwnedTable => self.start(Request::NewTable, CREATE).number(2, TABLE_OWNER),
            Change::DeleteTable => self.start(Request::DeleteTable, 0),
            Change::DeleteAllRules => self.start(Request::DeleteRule, 0),
            Change::AddChain(name, hook) => {
                hook.into_iter().fold(self.start(Request::NewChain, CREATE).text(3, &name), attach)
            }
            Change::EmptyChain(name) => self.start(Request::DeleteRule, 0).text(2, &name),
            Change::DeleteChain(name) => self.start(Request::DeleteChain, 0).text(3, &name),
            Change::AddRule(chain, rule) => {
                let message = self.start(Request::NewRule, CREATE | APPEND).text(2, &chain);
                message.nest(4, |list| expressions::write(list, family, &rule))
            }
            Change::AddSet(name, shape) => {
                let id = self.changes;
                describe(self.start(Request::NewSet, CREATE).text(2, &name).number(10, id), family, shape)
            }
            Change::DeleteSet(name) => self.start(Request::DeleteSet, 0).text(2, &name),
        }
    }

    /// Returns the encoded transaction, or `None` if it has no changes.
    pub fn finish(mut self) -> Option<Messages> {
        self.end_run();
        self.messages.start(libc::NFNL_MSG_BATCH_END as u16, 0, 0, SUBSYSTEM);
        (self.changes > 0).then_some(self.messages)
    }

    fn start(&mut self, request: Request, flags: u16) -> &mut Messages {
        self.end_run();
        self.messages.start(request.kind(), flags, family_number(self.family), 0).text(TABLE, self.table)
    }

    fn push_element(&mut self, element: Element, added: bool) -> &mut Messages {
        let (run, adds) = &self.run;
        if *adds != added
            || run.len() == ELEMENTS_PER_MESSAGE
            || run.first().is_some_and(|first| first.set != element.set)
        {
            self.end_run();
        }
        self.run.0.push(element);
        self.run.1 = added;
        &mut self.messages
    }

    fn end_run(&mut self) {
        let (run, added) = std::mem::take(&mut self.run);
        let Some(first) = run.first() else { return };
        let message =
            if added { self.start(Request::NewElements, CREATE) } else { self.start(Request::DeleteElements, 0) };
        message.text(2, first.set).nest(3, |list| {
            run.iter().fold(list, |list, element| {
                list.nest(1, |entry| element.data.iter().filter(|_| added).fold(key(entry, &element.key), data))
            })
        });
    }
}

fn attach(chain: &mut Messages, hook: Hook) -> &mut Messages {
    let (kind, number, priority) = match hook {
        Hook::Prerouting(priority) => ("nat", libc::NF_INET_PRE_ROUTING, priority),
        Hook::Output(priority) => ("nat", libc::NF_INET_LOCAL_OUT, priority),
        Hook::Postrouting(priority) => ("nat", libc::NF_INET_POST_ROUTING, priority),
        Hook::Forward(priority) => ("filter", libc::NF_INET_FORWARD, priority),
        Hook::Input(priority) => ("filter", libc::NF_INET_LOCAL_IN, priority),
        Hook::FilterPrerouting(priority) => ("filter", libc::NF_INET_PRE_ROUTING, priority),
        Hook::FilterOutput(priority) => ("filter", libc::NF_INET_LOCAL_OUT, priority),
        Hook::FilterPostrouting(priority) => ("filter", libc::NF_INET_POST_ROUTING, priority),
    };
    chain.nest(4, |hook| hook.number(1, number as u32).number(2, priority as u32));
    chain.number(5, libc::NF_ACCEPT as u32).text(7, kind)
}

fn describe(set: &mut Messages, family: Family, shape: Shape) -> &mut Messages {
    let (flags, key) = match shape {
        Shape::Set(key) => (0, key),
        Shape::Targets(key) | Shape::Verdicts(key) => (libc::NFT_SET_MAP, key),
        Shape::Addresses => (libc::NFT_SET_MAP, &[Type::Address][..]),
        Shape::Timed => (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL, &[Type::Address][..]),
        Shape::Intervals => (libc::NFT_SET_INTERVAL, &[Type::Address][..]),
    };
    let (key_type, key_length) = concatenation(family, key);
    set.number(3, flags as u32).number(4, key_type).number(5, key_length);
    match shape {
        Shape::Targets(_) => {
            let (data_type, data_length) = concatenation(family, &[Type::Address, Type::Port]);
            set.number(6, data_type).number(7, data_length)
        }
        Shape::Addresses => set.number(6, key_type).number(7, key_length),
        Shape::Verdicts(_) => set.number(6, libc::NFT_DATA_VERDICT),
        Shape::Set(_) | Shape::Timed | Shape::Intervals => set,
    }
}

/// Returns the type ID and the length of a concatenation. The kernel only stores the ID. It follows the numbering of
/// the `nft` program, which needs it to list the set.
fn concatenation(family: Family, parts: &[Type]) -> (u32, u32) {
    parts.iter().fold((0, 0), |(types, bytes), part| {
        let (number, length) = match part {
            Type::Address => (if family == Family::V4 { 7 } else { 8 }, family.address_bytes() as u32),
            Type::Protocol => (12, 4),
            Type::Port => (13, 4),
            Type::Number => (19, 4),
        };
        (types << 6 | number, bytes + length)
    })
}

pub fn key<'a>(element: &'a mut Messages, values: &[Value]) -> &'a mut Messages {
    element.nest(1, |key| key.bytes(1, &registers(values)))
}

fn data<'a>(element: &'a mut Messages, data: &Data) -> &'a mut Messages {
    match data {
        Data::Target(to) => {
            element.nest(2, |value| value.bytes(1, &registers(&[Value::Address(to.ip()), Value::Port(to.port())])))
        }
        Data::Address(to) => element.nest(2, |value| value.bytes(1, &registers(&[Value::Address(*to)]))),
        Data::Verdict(verdict) => element.nest(2, |value| expressions::verdict(value, verdict)),
        Data::IntervalEnd => element.number(3, libc::NFT_SET_ELEM_INTERVAL_END as u32),
    }
}

/// Encodes the values, padding each to whole four-byte registers.
fn registers(values: &[Value]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    for value in values {
        match *value {
            Value::Address(address) => bytes.extend(octets(address)),
            Value::Protocol(protocol) => bytes.push(protocol as u8),
            Value::Port(port) => bytes.extend(port.to_be_bytes()),
            Value::Number(number) => bytes.extend(number.to_ne_bytes()),
        }
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}
