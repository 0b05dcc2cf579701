//! Reads and changes one nftables table over netlink. Names and values are sent as binary attributes, so they cannot
//! inject commands.
//!
//! The numeric constants here and in the submodules come from `linux/netfilter/nf_tables.h`.

mod batch;
pub mod edits;
mod expressions;
pub mod managed;
pub mod terms;

use std::{io, net::SocketAddr};

use nix::libc;
use vpc_types::transport::{Family, Frontend, Protocol, address_from};

use self::{
    batch::Batch,
    terms::{Change, Value},
};
use super::netfilter::{ACK, Attributes, DUMP, Messages, Socket, family_number, if_present};

const SUBSYSTEM: u16 = 10;

#[derive(Clone, Copy)]
enum Request {
    NewTable = 0,
    GetTable = 1,
    DeleteTable = 2,
    NewChain = 3,
    GetChain = 4,
    DeleteChain = 5,
    NewRule = 6,
    GetRule = 7,
    DeleteRule = 8,
    NewSet = 9,
    GetSet = 10,
    DeleteSet = 11,
    NewElements = 12,
    GetElements = 13,
    DeleteElements = 14,
    GetGeneration = 16,
}

impl Request {
    fn kind(self) -> u16 {
        SUBSYSTEM << 8 | self as u16
    }
}

/// Every kind of object names its table in this attribute.
const TABLE: u16 = 1;

/// The names of a table's chains and sets.
#[derive(Debug, Default)]
pub struct Contents {
    pub chains: Vec<String>,
    pub sets: Vec<String>,
}

pub struct Table {
    family: Family,
    name: String,
    socket: Socket,
}

/// A chain, in any table, that is attached to a netfilter hook.
pub struct BaseChain {
    /// The family, table and chain names, as the `nft` program expects them.
    pub path: [String; 3],
    pub drops_by_default: bool,
}

pub fn forward_chains(family: Family) -> io::Result<Vec<BaseChain>> {
    base_chains(family, libc::NF_INET_FORWARD)
}

pub fn input_chains(family: Family) -> io::Result<Vec<BaseChain>> {
    base_chains(family, libc::NF_INET_LOCAL_IN)
}

fn base_chains(family: Family, hook: i32) -> io::Result<Vec<BaseChain>> {
    let (mut socket, mut chains) = (Socket::default(), Vec::new());
    let own = (family_number(family), if family == Family::V4 { "ip" } else { "ip6" });
    for (number, name) in [own, (libc::NFPROTO_INET as u8, "inet")] {
        let read = |chain: Attributes| {
            chain.get(4)?.number(1).filter(|own| *own == hook as u32)?;
            let path = [name, chain.text(TABLE)?, chain.text(3)?].map(str::to_owned);
            Some(BaseChain { path, drops_by_default: chain.number(5) == Some(libc::NF_DROP as u32) })
        };
        socket.ask(Messages::default().start(Request::GetChain.kind(), DUMP, number, 0), |chain| {
            chains.extend(read(chain))
        })?;
    }
    Ok(chains)
}

impl Table {
    pub fn new(family: Family, name: &str) -> Self {
        Self { family, name: name.to_owned(), socket: Socket::default() }
    }

    /// Applies the changes atomically.
    pub fn commit(&mut self, changes: impl IntoIterator<Item = Change>) -> io::Result<()> {
        let mut batch = Batch::new(self.family, &self.name);
        changes.into_iter().for_each(|change| batch.push(change));
        batch.finish().map_or(Ok(()), |messages| self.socket.commit(&messages))
    }

    /// Deletes the table. A missing table is not an error.
    pub fn delete(&mut self) -> io::Result<()> {
        if_present(self.commit([Change::DeleteTable])).map(drop)
    }

    /// Returns the ruleset's generation, which changes with each transaction on any table in this network namespace.
    pub fn generation(&mut self) -> io::Result<u32> {
        let mut generation = 0;
        let request = Messages::one(Request::GetGeneration.kind(), ACK, self.family);
        self.socket.ask(&request, |reply| generation = reply.number(1).unwrap_or_default())?;
        Ok(generation)
    }

    /// Returns whether the table exists and is not dormant.
    pub fn is_active(&mut self) -> io::Result<bool> {
        const DORMANT: u32 = 1;
        let (request, mut active) = (self.request(Request::GetTable, ACK), false);
        if_present(self.socket.ask(&request, |table| active = table.number(2).unwrap_or_default() & DORMANT == 0))?;
        Ok(active)
    }

    pub fn contents(&mut self) -> io::Result<Contents> {
        Ok(Contents { chains: self.names(Request::GetChain, 3)?, sets: self.names(Request::GetSet, 2)? })
    }

    pub fn count_rules(&mut self, chain: &str) -> io::Result<usize> {
        let (mut request, mut count) = (self.request(Request::GetRule, DUMP), 0);
        if_present(self.socket.ask(request.text(2, chain), |_| count += 1))?;
        Ok(count)
    }

    /// Returns the packet count of each counter in the chain.
    pub fn counters(&mut self, chain: &str) -> io::Result<Vec<u64>> {
        let (mut request, mut counts) = (self.request(Request::GetRule, DUMP), Vec::new());
        let packets =
            |(_, step): (u16, Attributes)| step.get(2).filter(|_| step.text(1) == Some("counter"))?.wide_number(2);
        let collect =
            |rule: Attributes| counts.extend(rule.get(4).into_iter().flat_map(Attributes::all).filter_map(packets));
        if_present(self.socket.ask(request.text(2, chain), collect))?;
        Ok(counts)
    }

    pub fn has_element(&mut self, set: &str, key: &[Value]) -> io::Result<bool> {
        let mut request = self.request(Request::GetElements, ACK);
        request.text(2, set).nest(3, |list| list.nest(1, |element| batch::key(element, key)));
        Ok(if_present(self.socket.ask(&request, |_| {}))?.is_some())
    }

    /// Returns the UDP frontends in a set whose keys are address, protocol and port.
    pub fn udp_frontends(&mut self, set: &str) -> io::Result<Vec<Frontend>> {
        let (mut request, mut found) = (self.request(Request::GetElements, DUMP), Vec::new());
        let frontend = |(_, element): (u16, Attributes)| {
            let (address, rest) = element.get(1)?.get(1)?.0.split_last_chunk::<8>()?;
            let at = SocketAddr::new(address_from(address)?, u16::from_be_bytes([rest[4], rest[5]]));
            (rest[0] == Protocol::Udp as u8).then(|| Frontend::udp(at))
        };
        let collect =
            |reply: Attributes| found.extend(reply.get(3).into_iter().flat_map(Attributes::all).filter_map(frontend));
        if_present(self.socket.ask(request.text(2, set), collect))?;
        Ok(found)
    }

    fn names(&mut self, kind: Request, name: u16) -> io::Result<Vec<String>> {
        let (request, mut names) = (self.request(kind, DUMP), Vec::new());
        // A dump of chains covers every table, so the result is filtered by table name.
        if_present(self.socket.ask(&request, |object| {
            names.extend(object.text(name).filter(|_| object.text(TABLE) == Some(&self.name)).map(str::to_owned));
        }))?;
        Ok(names)
    }

    fn request(&self, kind: Request, flags: u16) -> Messages {
        let mut request = Messages::one(kind.kind(), flags, self.family);
        request.text(TABLE, &self.name);
        request
    }
}
