//! A DNS server that resolves one name and records the queries that it receives.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    sync::{Arc, Mutex},
    thread,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};

#[derive(Clone)]
pub struct NameServer {
    name: &'static str,
    address: IpAddr,
    asked: Arc<Mutex<Vec<String>>>,
}

impl NameServer {
    /// Starts serving over UDP and TCP, in the network namespace of the calling thread.
    pub fn start(at: impl Into<SocketAddr>, name: &'static str, address: impl Into<IpAddr>) -> Self {
        let (at, server) = (at.into(), Self { name, address: address.into(), asked: Arc::default() });
        let (udp, tcp) = (UdpSocket::bind(at).unwrap(), TcpListener::bind(at).unwrap());
        let [over_udp, over_tcp] = [server.clone(), server.clone()];
        thread::spawn(move || {
            let mut query = [0; 1500];
            while let Ok((length, client)) = udp.recv_from(&mut query) {
                udp.send_to(&over_udp.answer(&query[..length]), client).ok();
            }
        });
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let mut query = [0; 1500];
                let Ok(length @ 3..) = stream.read(&mut query) else { continue };
                let reply = over_tcp.answer(&query[2..length]);
                stream.write_all(&[&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat()).ok();
            }
        });
        server
    }

    /// Returns the queried names, sorted, deduplicated and without their trailing dots.
    pub fn asked(&self) -> Vec<String> {
        let mut names = self.asked.lock().unwrap().clone();
        names.sort();
        names.dedup();
        names
    }

    fn answer(&self, query: &[u8]) -> Vec<u8> {
        let mut reply = Message::from_vec(query).unwrap().into_response();
        let query = reply.queries[0].clone();
        let name = query.name.to_ascii().trim_end_matches('.').to_owned();
        reply.metadata.recursion_available = true;
        if name != self.name {
            reply.metadata.response_code = ResponseCode::NXDomain;
        } else if query.query_type == RecordType::A {
            reply.answers.push(Record::from_rdata(query.name, 60, RData::from(self.address)));
        }
        self.asked.lock().unwrap().push(name);
        reply.to_vec().unwrap()
    }
}
