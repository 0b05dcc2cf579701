//! Handles several processes with the same key, as on cloned machines. The one that has held the key longest keeps it.
//!
//! That process is called the senior. Its connection may be left over from a crash, so it counts only if it answers a
//! ping.

use tokio::sync::oneshot;
use vpc_protocol::control::{Instance, Reason, Refusal};

use super::{Admission, MemberConnection, MemberId, News, Roster};
use crate::forward::switch::LinkId;

/// At most this many joins may wait for one member's key. Further joins are refused at once.
const MAX_CONTENDERS: usize = 64;

/// A join that waits for a senior process to answer.
pub(super) struct Contender {
    instance: Instance,
    /// This sender is dropped once no senior is left, which lets the join proceed.
    refusal: oneshot::Sender<Refusal>,
}

fn duplicate() -> Refusal {
    let cure = "stop this agent, delete private.key in its state directory, and start it again";
    Reason::Duplicate.because(format!("another running agent has this key, as on a cloned machine: {cure}"))
}

/// Returns the refusal for a member whose connection is replaced by a join with the same key.
pub(super) fn displacement(earlier: &Admission, later: &Admission) -> Refusal {
    match earlier.instance.zip(later.instance) {
        Some((earlier, later)) if later.precedes(earlier) => duplicate(),
        Some((earlier, later)) if earlier.precedes(later) => {
            Reason::Unavailable.because("this agent did not answer in time while another with its key was joining")
        }
        _ => Reason::Replaced.because("another agent has joined with this key: give each its own --state-dir"),
    }
}

impl Roster {
    /// Challenges any senior process with this key, and returns `None` if there is none. The receiver gets a refusal if
    /// a senior answers.
    pub fn contend(&mut self, member_id: MemberId, instance: Instance) -> Option<oneshot::Receiver<Refusal>> {
        self.has_senior(member_id, instance).then_some(())?;
        let (contenders, (refusal, verdict)) = (self.contenders.entry(member_id).or_default(), oneshot::channel());
        contenders.retain(|contender| !contender.refusal.is_closed());
        if contenders.len() < MAX_CONTENDERS {
            contenders.push(Contender { instance, refusal });
        } else {
            refusal.send(duplicate()).ok();
        }
        self.challenge(member_id, None);
        Some(verdict)
    }

    /// Pings the member wherever it is connected. `link` leads to the relay that asks, unless this one does.
    pub fn challenge(&mut self, member_id: MemberId, link: Option<LinkId>) {
        self.relays.announce(link, || News::Challenged(member_id));
        match self.member_at(member_id) {
            Some(member) if member.is_silent() => {
                self.expel(
                    &member,
                    Reason::Unavailable.because("it is silent, and another agent with its key is joining"),
                );
            }
            member => member.iter().for_each(|member| member.challenged.notify_one()),
        }
    }

    /// Handles a local member's answer to a ping, which proves to all relays that its process is alive.
    pub fn take_answer(&mut self, member: &MemberConnection) {
        let Some(instance) = member.admission.instance.filter(|_| self.by_tunnel.contains_key(&member.tunnel)) else {
            return;
        };
        self.learn_alive(member.member_id(), instance, None);
    }

    pub fn learn_alive(&mut self, member_id: MemberId, alive: Instance, link: Option<LinkId>) {
        self.relays.announce(link, || News::Alive(member_id, alive));
        let contenders = self.contenders.get_mut(&member_id).into_iter();
        let juniors = contenders.flat_map(|all| all.extract_if(.., |contender| alive.precedes(contender.instance)));
        juniors.for_each(|junior| drop(junior.refusal.send(duplicate())));
        if let Some(junior) =
            self.member_at(member_id).filter(|own| own.admission.instance.is_some_and(|it| alive.precedes(it)))
        {
            self.expel(&junior, duplicate());
        }
    }

    /// Checks for duplicates after a member's connections have changed, because two relays may have admitted two
    /// processes at once.
    pub(super) fn review_instances(&mut self, member_id: MemberId) {
        let mut contenders = self.contenders.remove(&member_id).unwrap_or_default();
        contenders.retain(|contender| !contender.refusal.is_closed() && self.has_senior(member_id, contender.instance));
        self.contenders.extend((!contenders.is_empty()).then_some((member_id, contenders)));
        let Some(own) = self.directory.local(member_id).and_then(|location| Some((location.key, location.instance?)))
        else {
            return;
        };
        let mut others = self
            .directory
            .at(member_id)
            .filter(|location| location.key == own.0)
            .filter_map(|location| location.instance);
        if others.any(|other| own.1.precedes(other)) {
            self.member_at(member_id).inspect(|member| member.challenged.notify_one());
        }
    }

    fn has_senior(&self, member_id: MemberId, instance: Instance) -> bool {
        self.directory.at(member_id).filter_map(|location| location.instance).any(|other| other.precedes(instance))
    }
}
