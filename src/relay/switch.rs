//! Where each datagram goes. Pure.

use std::{collections::HashMap, ops::Range};

use crate::{
    auth::{proof::MacKey, random_bytes},
    io::udp::Path,
    overlay::address::Index,
    wire::datagram::{Binding, Cookie, HEADER_BYTES, Header, Type},
};

/// Tells networks apart within this process. It is not the network's ID, which a bad status could duplicate.
pub type Segment = u64;

/// Why a datagram was dropped, as a metric label.
pub type Dropped = &'static str;

pub struct Switch {
    sessions: HashMap<u32, Session>,
    members: HashMap<(Segment, Index), u32>,
    cookie_key: MacKey,
}

struct Session {
    segment: Segment,
    index: Index,
    key: MacKey,
    last_counter: u64,
    path: Option<Path>,
}

impl Default for Switch {
    fn default() -> Self {
        Self { sessions: HashMap::new(), members: HashMap::new(), cookie_key: MacKey::new(&random_bytes()) }
    }
}

impl Switch {
    pub fn open(&mut self, segment: Segment, index: Index, key: MacKey) -> u32 {
        let session = loop {
            let session = u32::from_ne_bytes(random_bytes());
            if !self.sessions.contains_key(&session) {
                break session;
            }
        };
        self.close(segment, index);
        self.sessions.insert(session, Session { segment, index, key, last_counter: 0, path: None });
        self.members.insert((segment, index), session);
        session
    }

    pub fn close(&mut self, segment: Segment, index: Index) {
        if let Some(session) = self.members.remove(&(segment, index)) {
            self.sessions.remove(&session);
        }
    }

    /// Rewrites a run of datagrams in place. Neighbours with the same fate share an entry in `verdicts`.
    pub fn route(
        &mut self,
        from: Path,
        run: &mut [u8],
        size: usize,
        verdicts: &mut Vec<(Range<usize>, Result<Path, Dropped>)>,
    ) {
        verdicts.clear();
        // A run is nearly always one flow, so one lookup serves it all.
        let mut last = None;
        for (start, datagram) in (0..).step_by(size).zip(run.chunks_mut(size)) {
            let verdict = match Header::parse(datagram) {
                Some(header) if header.kind == Type::Data && datagram.len() > HEADER_BYTES => {
                    let known = last.filter(|(seen, _)| *seen == header).map(|(_, next)| next);
                    let next = known.unwrap_or_else(|| self.forward(from, header));
                    last = Some((header, next));
                    next.map(|(header, path)| {
                        header.write(datagram);
                        path
                    })
                }
                Some(header) if header.kind == Type::Bind => self.bind(from, header.session, datagram).map(|()| from),
                _ => Err("malformed"),
            };
            match verdicts.last_mut() {
                Some((range, same)) if *same == verdict => range.end += datagram.len(),
                _ => verdicts.push((start..start + datagram.len(), verdict)),
            }
        }
    }

    fn forward(&self, from: Path, header: Header) -> Result<(Header, Path), Dropped> {
        let sender = self.sessions.get(&header.session).ok_or("unknown_session")?;
        if sender.path.is_none_or(|bound| bound.remote != from.remote) {
            return Err("unbound_sender");
        }
        if header.hop != 0 {
            return Err("malformed");
        }
        let session = *self.members.get(&(sender.segment, header.destination)).ok_or("unknown_destination")?;
        let path = self.sessions[&session].path.ok_or("unknown_destination")?;
        Ok((Header { source: sender.index, session, ..header }, path))
    }

    /// Turns a Bind into its reply. A new address counts only once it has returned a cookie that was sent to it.
    fn bind(&mut self, from: Path, session_id: u32, datagram: &mut [u8]) -> Result<(), Dropped> {
        let session = self.sessions.get_mut(&session_id).ok_or("unknown_session")?;
        let request = Binding::open(datagram, &session.key).ok_or("bad_binding")?;
        if request.counter <= session.last_counter {
            return Err("replayed_binding");
        }
        session.last_counter = request.counter;
        let cookie = cookie(&self.cookie_key, session_id, from);
        let reply = if session.path == Some(from) || request.cookie == cookie {
            session.path = Some(from);
            Binding { kind: Type::Bound, cookie: Cookie::default(), ..request }
        } else {
            Binding { kind: Type::Challenge, cookie, ..request }
        };
        datagram.copy_from_slice(&reply.seal(&session.key));
        Ok(())
    }
}

fn cookie(key: &MacKey, session: u32, path: Path) -> Cookie {
    key.tag(format!("{session} {}", path.remote).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overlay::address::tests::index;

    fn key() -> MacKey {
        MacKey::new(&[7; 32])
    }

    fn path(port: u16) -> Path {
        Path { remote: ([192, 0, 2, 1], port).into(), local: None }
    }

    fn send(switch: &mut Switch, port: u16, datagram: &mut [u8]) -> Result<Path, Dropped> {
        let mut verdicts = Vec::new();
        switch.route(path(port), datagram, datagram.len(), &mut verdicts);
        verdicts[0].1
    }

    fn bind(switch: &mut Switch, port: u16, session: u32, counter: u64, cookie: Cookie) -> Result<Binding, Dropped> {
        let mut datagram = Binding { kind: Type::Bind, session, counter, cookie }.seal(&key());
        assert_eq!(send(switch, port, &mut datagram)?, path(port));
        Ok(Binding::open(&datagram, &key()).unwrap())
    }

    fn member(switch: &mut Switch, segment: Segment, at: u32, port: u16) -> u32 {
        let session = switch.open(segment, index(at), key());
        let challenge = bind(switch, port, session, 1, Cookie::default()).unwrap();
        assert_eq!(challenge.kind, Type::Challenge);
        assert_eq!(bind(switch, port, session, 2, challenge.cookie).unwrap().kind, Type::Bound);
        session
    }

    fn data(session: u32, to: u32) -> [u8; 20] {
        let mut datagram = [9; 20];
        Header { source: index(999), ..Header::new(Type::Data, index(to), session) }.write(&mut datagram);
        datagram
    }

    #[test]
    fn the_sender_comes_from_the_binding_and_the_receiver_from_the_senders_network() {
        let mut switch = Switch::default();
        let (sender, receiver) = (member(&mut switch, 1, 2, 100), member(&mut switch, 1, 3, 101));
        member(&mut switch, 2, 3, 102);
        member(&mut switch, 2, 4, 103);
        let mut datagram = data(sender, 3);
        assert_eq!(send(&mut switch, 100, &mut datagram), Ok(path(101)));
        assert_eq!(
            Header::parse(&datagram),
            Some(Header { source: index(2), ..Header::new(Type::Data, index(3), receiver) })
        );
        assert_eq!(send(&mut switch, 100, &mut data(sender, 4)), Err("unknown_destination"));
        assert_eq!(send(&mut switch, 102, &mut data(sender, 3)), Err("unbound_sender"));
        switch.close(1, index(2));
        assert_eq!(send(&mut switch, 100, &mut data(sender, 3)), Err("unknown_session"));
    }

    #[test]
    fn a_binding_moves_only_by_a_fresh_round_trip_from_the_new_address() {
        let mut switch = Switch::default();
        let session = member(&mut switch, 1, 2, 100);
        let old_cookie = cookie(&switch.cookie_key, session, path(100));
        assert_eq!(bind(&mut switch, 200, session, 2, old_cookie), Err("replayed_binding"));
        let challenge = bind(&mut switch, 200, session, 3, old_cookie).unwrap();
        assert_eq!(send(&mut switch, 200, &mut data(session, 2)), Err("unbound_sender"));
        assert_eq!(bind(&mut switch, 200, session, 4, challenge.cookie).unwrap().kind, Type::Bound);
        assert_eq!(send(&mut switch, 200, &mut data(session, 2)), Ok(path(200)));
        assert_eq!(bind(&mut switch, 100, session, 2, old_cookie), Err("replayed_binding"));
    }

    #[test]
    fn a_mixed_run_is_split_by_destination_without_allocating() {
        let mut switch = Switch::default();
        let [sender, ..] = [2, 3, 4].map(|at| member(&mut switch, 1, at, 100 + at as u16));
        let mut run = [3, 3, 9, 4].map(|to| data(sender, to)).concat();
        let mut verdicts = Vec::with_capacity(4);
        assert_eq!(allocation_counter::measure(|| switch.route(path(102), &mut run, 20, &mut verdicts)).count_total, 0);
        assert_eq!(verdicts, [(0..40, Ok(path(103))), (40..60, Err("unknown_destination")), (60..80, Ok(path(104)))]);
    }
}
