//! Parses DNS queries and builds the replies to them. It does no I/O.

use std::net::IpAddr;

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{
        DNSClass, Name, RData, Record, RecordType,
        rdata::{CNAME, PTR, SOA},
    },
};

/// The TTL is short, since members come and go and a repeated query is cheap.
const TTL: u32 = 1;
/// A payload of this size passes any path without fragmentation.
pub const MAX_UDP_BYTES: u16 = 1232;
/// A service with more members answers with a random subset of them.
const MAX_ADDRESSES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub struct Request {
    pub message: Message,
    pub transport: Transport,
}

impl Request {
    pub fn parse(bytes: &[u8], transport: Transport) -> Option<Self> {
        let message =
            Message::from_vec(bytes).ok().filter(|message| message.metadata.message_type == MessageType::Query)?;
        Some(Self { message, transport })
    }

    pub fn new(name: &str, kind: RecordType, transport: Transport) -> Option<Self> {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.add_query(Query::query(Name::from_ascii(format!("{name}.")).ok()?, kind));
        Some(Self { message, transport })
    }

    /// Returns the queried name in lower case, with no final dot. A dot inside a label becomes `?`, so that the label
    /// cannot be mistaken for two.
    pub fn name(&self) -> Result<String, ResponseCode> {
        let query = match (self.message.metadata.op_code, self.message.queries.as_slice()) {
            (OpCode::Query, [query]) => query,
            (OpCode::Query, _) => return Err(ResponseCode::FormErr),
            _ => return Err(ResponseCode::NotImp),
        };
        let labels =
            query.name.iter().map(|label| String::from_utf8_lossy(label).replace('.', "?").to_ascii_lowercase());
        Ok(labels.collect::<Vec<_>>().join("."))
    }

    /// Returns the same query for another name.
    pub fn for_name(&self, name: &str) -> Option<Self> {
        let mut message = self.message.clone();
        message.queries.first_mut()?.name = Name::from_ascii(format!("{name}.")).ok()?;
        Some(Self { message, transport: self.transport })
    }

    pub fn failure(&self, code: ResponseCode) -> Message {
        let mut reply = Message::error_msg(self.message.metadata.id, self.message.metadata.op_code, code);
        reply.metadata.recursion_desired = self.message.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries = self.message.queries.iter().take(1).cloned().collect();
        reply.edns = self.message.edns.as_ref().map(|_| {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_UDP_BYTES);
            edns
        });
        reply
    }

    /// Builds an authoritative reply. If `addresses` is `None`, the reply is NXDOMAIN.
    pub fn authoritative(&self, addresses: Option<Vec<IpAddr>>, domain: &str) -> Message {
        let mut reply = self.failure(if addresses.is_some() { ResponseCode::NoError } else { ResponseCode::NXDomain });
        reply.metadata.authoritative = true;
        let mut addresses = addresses.unwrap_or_default();
        for query in &reply.queries {
            addresses.retain(|address| asks_for(query, *address));
            fastrand::shuffle(&mut addresses);
            let record = |address: &IpAddr| Record::from_rdata(query.name.clone(), TTL, RData::from(*address));
            reply.answers = addresses.iter().take(MAX_ADDRESSES).map(record).collect();
        }
        // The SOA record tells caches how long to keep the negative answer.
        if let (true, Ok(domain)) = (reply.answers.is_empty(), Name::from_ascii(format!("{domain}."))) {
            let soa = SOA::new(domain.clone(), domain.clone(), 1, 3600, 600, 86400, TTL);
            reply.authorities.push(Record::from_rdata(domain, TTL, RData::SOA(soa)));
        }
        reply
    }

    /// Builds the reply to a reverse lookup. If `name` is `None`, the reply is NXDOMAIN.
    pub fn pointer(&self, name: Option<String>, domain: &str) -> Message {
        let target = name.and_then(|name| Name::from_ascii(format!("{name}.{domain}.")).ok());
        let mut reply = self.authoritative(target.as_ref().map(|_| Vec::new()), domain);
        let query =
            reply.queries.first().filter(|query| [RecordType::PTR, RecordType::ANY].contains(&query.query_type));
        if let Some((query, target)) = query.zip(target) {
            reply.answers = vec![Record::from_rdata(query.name.clone(), TTL, RData::PTR(PTR(target)))];
            reply.authorities.clear();
        }
        reply
    }

    /// Turns the reply to `expanded` into a reply to this query, by putting a CNAME to the expanded name first.
    pub fn alias(&self, expanded: &Self, mut reply: Message) -> Message {
        if let ([asked], [found]) = (self.message.queries.as_slice(), expanded.message.queries.as_slice()) {
            reply
                .answers
                .insert(0, Record::from_rdata(asked.name.clone(), TTL, RData::CNAME(CNAME(found.name.clone()))));
            reply.queries = vec![asked.clone()];
            reply.metadata.authentic_data = false;
        }
        reply
    }

    /// Returns whether this is a zone transfer, whose answer may take many messages.
    pub fn is_transfer(&self) -> bool {
        self.message.queries.iter().any(|query| [RecordType::AXFR, RecordType::IXFR].contains(&query.query_type))
    }

    /// Encodes the reply. One that exceeds `limit` or the client's own limit is truncated, so that the client retries
    /// over TCP.
    pub fn encode(&self, mut reply: Message, limit: usize) -> Option<Vec<u8>> {
        reply.metadata.id = self.message.metadata.id;
        let room =
            if self.transport == Transport::Udp { self.message.max_payload().min(MAX_UDP_BYTES) } else { u16::MAX };
        let fitting = |reply: &Message| reply.to_vec().ok().filter(|bytes| bytes.len() <= limit.min(room.into()));
        fitting(&reply).or_else(|| {
            let mut bare = self.failure(reply.metadata.response_code);
            bare.metadata.truncation = true;
            fitting(&bare)
        })
    }
}

/// Gives each record of a reply no longer a lifetime than our own have.
pub fn shorten_lifetimes(reply: &mut Message) {
    let records = reply.answers.iter_mut().chain(&mut reply.authorities).chain(&mut reply.additionals);
    records.for_each(|record| record.ttl = record.ttl.min(TTL));
}

fn asks_for(query: &Query, address: IpAddr) -> bool {
    let kind = if address.is_ipv4() { RecordType::A } else { RecordType::AAAA };
    query.query_class == DNSClass::IN && [kind, RecordType::ANY].contains(&query.query_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(labels: &[&str], kind: RecordType, transport: Transport) -> Request {
        let mut message = Message::query();
        message.add_query(Query::query(Name::from_labels(labels.iter().map(|label| label.as_bytes())).unwrap(), kind));
        Request::parse(&message.to_vec().unwrap(), transport).unwrap()
    }

    fn reply(request: &Request, addresses: Option<Vec<IpAddr>>) -> Message {
        Message::from_vec(&request.encode(request.authoritative(addresses, "red.z"), usize::MAX).unwrap()).unwrap()
    }

    #[test]
    fn names_are_read_without_case_and_a_dot_in_a_label_is_no_separator() {
        assert_eq!(request(&["Web", "RED", "z"], RecordType::A, Transport::Udp).name().unwrap(), "web.red.z");
        assert_eq!(request(&["web.red", "z"], RecordType::A, Transport::Udp).name().unwrap(), "web?red.z");
    }

    #[test]
    fn a_name_without_the_asked_family_exists_and_an_unknown_one_does_not() {
        let request = request(&["web"], RecordType::AAAA, Transport::Udp);
        let empty = reply(&request, Some(vec![[10, 0, 0, 1].into()]));
        assert_eq!(
            (empty.metadata.response_code, empty.answers.len(), empty.authorities.len()),
            (ResponseCode::NoError, 0, 1)
        );
        assert_eq!(reply(&request, None).metadata.response_code, ResponseCode::NXDomain);
    }

    #[test]
    fn a_large_answer_is_truncated_over_udp_and_bounded_over_tcp() {
        let many: Vec<IpAddr> = (0..5000).map(|n| std::net::Ipv4Addr::from_bits(n).into()).collect();
        assert!(reply(&request(&["web"], RecordType::A, Transport::Udp), Some(many.clone())).metadata.truncation);
        assert_eq!(reply(&request(&["web"], RecordType::A, Transport::Tcp), Some(many)).answers.len(), MAX_ADDRESSES);
    }
}
