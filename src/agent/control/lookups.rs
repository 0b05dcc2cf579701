//! Asks relays about peers and names, and tracks which relay answers for each peer. It does no I/O.
//!
//! The relay in use is asked first. If it knows no such member, each connected relay that it has no way to is asked in
//! turn. Datagrams for the peer then take a detour through the relay that knew it.

use std::collections::BTreeMap;

use anyhow::ensure;
use vpc_protocol::{
    access::{Access, MAX_RULES},
    control::{MAX_PEERS, ToRelay},
};
use vpc_types::{address::Index, key::PublicKey, occupancy::Occupancy};

use super::events::{Action, Actions};
use crate::{
    dns::{Answer, Question},
    packets::{Command, Introduction, LinkId},
};

const MAX_OPEN_QUESTIONS: usize = 1024;

#[derive(Default)]
pub struct Lookups {
    in_use: Option<LinkId>,
    /// The connections to the relays that the one in use has no way to, each with our session ID there.
    detours: BTreeMap<LinkId, u32>,
    /// The peers whose changes we have subscribed to, each with the detour at which we have, if any.
    peers: BTreeMap<Index, Option<LinkId>>,
    /// The rules received so far for the peer that each relay announces next.
    rules: BTreeMap<LinkId, Access>,
    questions: BTreeMap<u32, Question>,
    last_question: u32,
}

impl Lookups {
    /// Looks up again every peer whose relay no longer answers for it. That also reveals any that was removed meanwhile.
    pub fn set_relays(&mut self, in_use: Option<LinkId>, detours: BTreeMap<LinkId, u32>, actions: &mut Actions) {
        let has_switched = std::mem::replace(&mut self.in_use, in_use) != in_use;
        if !has_switched && detours == self.detours {
            return;
        }
        self.detours = detours;
        self.rules.retain(|id, _| !has_switched && (Some(*id) == in_use || self.detours.contains_key(id)));
        for (&index, detour) in &mut self.peers {
            if has_switched || detour.is_some_and(|id| !self.detours.contains_key(&id)) {
                actions.extend(detour.take().map(|id| Action::Send(id, ToRelay::Forget { index })));
                actions.extend(in_use.map(|id| Action::Send(id, ToRelay::Lookup { index, calls: false })));
            }
        }
    }

    pub fn follow(&mut self, index: Index, calls: bool, actions: &mut Actions) {
        let detour = self.peers.insert(index, None).flatten();
        actions.extend(detour.map(|id| Action::Send(id, ToRelay::Forget { index })));
        actions.extend(self.in_use.map(|id| Action::Send(id, ToRelay::Lookup { index, calls })));
    }

    pub fn forget(&mut self, index: Index, actions: &mut Actions) {
        // The packet loop may have been given this peer again since it asked to forget it. It must not keep a peer whose
        // removal we would no longer hear of.
        actions.push_back(Action::Packets(Command::PeerGone(index)));
        let source = self.peers.remove(&index).flatten().or(self.in_use);
        actions.extend(source.map(|id| Action::Send(id, ToRelay::Forget { index })));
    }

    pub fn forget_all(&mut self) {
        self.peers.clear();
    }

    pub fn take_rules(&mut self, from: LinkId, Access { inbound, outbound }: Access) -> anyhow::Result<()> {
        if self.in_use == Some(from) || self.detours.contains_key(&from) {
            let rules = self.rules.entry(from).or_default();
            rules.inbound.extend(inbound);
            rules.outbound.extend(outbound);
            ensure!(rules.len() <= MAX_RULES, "it sends more than {MAX_RULES} rules for one peer");
        }
        Ok(())
    }

    /// Introduces a peer to the packet path. `rules` is the number of rules that the relay has sent for it.
    pub fn take_peer(
        &mut self,
        from: LinkId,
        (index, key, name): (Index, PublicKey, String),
        rules: Option<usize>,
        actions: &mut Actions,
    ) {
        let access = self.rules.remove(&from).unwrap_or_default();
        // A peer that we have unsubscribed from is ignored, since we would not hear of its removal. So is one whose rules
        // were cut short by a switch of relays: it has been looked up again.
        let Some(detour) = self.peers.get_mut(&index).filter(|_| rules.is_none_or(|count| count == access.len()))
        else {
            return;
        };
        if self.in_use == Some(from) {
            actions.extend(detour.take().map(|id| Action::Send(id, ToRelay::Forget { index })));
        } else if *detour != Some(from) {
            return;
        }
        let introduction = Box::new(Introduction { key, name, access: rules.map(|_| access) });
        actions.push_back(Action::Packets(Command::Peer {
            index,
            introduction,
            detour: self.detours.get(&from).copied(),
        }));
    }

    /// Asks the relay in use about each peer that takes a detour. It tells nobody of a member that it does not have, and
    /// may know of a revocation that the other relay has missed.
    pub fn recheck_detoured(&self, actions: &mut Actions) {
        for (&index, _) in self.peers.iter().filter(|(_, detour)| detour.is_some()) {
            actions.extend(self.in_use.map(|id| Action::Send(id, ToRelay::Lookup { index, calls: false })));
        }
    }

    /// Handles a relay's word that a peer is gone. Returns whether that is final, or else may ask another relay.
    pub fn take_absence(&mut self, from: LinkId, index: Index, is_denied: bool, actions: &mut Actions) -> bool {
        let (source, is_in_use) = (self.source_of(index), self.in_use == Some(from));
        if source != Some(from) && !(is_in_use && (is_denied || source.is_none())) {
            return false;
        }
        if let Some(next) = self.detour_after(from).filter(|_| !is_denied && source.is_some()) {
            self.peers.insert(index, Some(next));
            actions.push_back(Action::Send(next, ToRelay::Lookup { index, calls: false }));
            return false;
        }
        let other = self.peers.remove(&index).flatten().filter(|id| *id != from);
        actions.extend(other.map(|id| Action::Send(id, ToRelay::Forget { index })));
        true
    }

    pub fn ask(&mut self, question: Question, actions: &mut Actions) {
        if question.answer.is_closed() || self.questions.len() >= MAX_OPEN_QUESTIONS {
            return;
        }
        self.last_question = self.last_question.wrapping_add(1);
        let resolve = ToRelay::Resolve { id: self.last_question, name: question.name.clone() };
        actions.extend(self.in_use.map(|id| Action::Send(id, resolve)));
        self.questions.insert(self.last_question, question);
    }

    pub fn take_answer(&mut self, from: LinkId, id: u32, answer: Answer, actions: &mut Actions) {
        match (self.detour_after(from).filter(|_| answer.addresses.is_empty()), self.questions.get(&id)) {
            (Some(next), Some(question)) => {
                actions.push_back(Action::Send(next, ToRelay::Resolve { id, name: question.name.clone() }));
            }
            _ => drop(self.questions.remove(&id).map(|question| question.answer.send(answer))),
        }
    }

    pub fn drop_abandoned_questions(&mut self) {
        self.questions.retain(|_, question| !question.answer.is_closed());
    }

    pub fn occupancy(&self) -> [Occupancy; 2] {
        [
            Occupancy::of("followed peers", self.peers.len(), MAX_PEERS),
            Occupancy::of("open questions", self.questions.len(), MAX_OPEN_QUESTIONS),
        ]
    }

    fn source_of(&self, index: Index) -> Option<LinkId> {
        self.peers.get(&index)?.or(self.in_use)
    }

    fn detour_after(&self, asked: LinkId) -> Option<LinkId> {
        self.detours.keys().copied().find(|id| self.in_use == Some(asked) || *id > asked)
    }
}
