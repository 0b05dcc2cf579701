//! Computes a Relay's `Linked` condition. It does no I/O.

use vpc_api::{
    condition::{Condition, LINKED, RELAY_UNREACHABLE},
    relay::Relay,
};

/// Returns whether `relay` can reach the other relays, as a condition. `ready_relay` finds only ready relays, because a
/// lost link to an unready one is not this relay's fault.
pub fn condition(relay: &Relay, ready_relay: impl Fn(&str) -> Option<Relay>) -> Condition {
    let mut lost = relay.spec.unreachable.iter().filter_map(|entry| Some((entry, ready_relay(&entry.name)?.spec)));
    let problem = lost.next().map(|(entry, other)| {
        let others = match lost.count() {
            0 => String::new(),
            more => format!(", nor {more} more"),
        };
        let addresses = [other.internal_addresses, other.addresses].concat().join(" or ");
        let message = format!(
            "it cannot reach relay {} ({}){others}, so their members depend on another relay to reach each other: allow TCP and UDP to {addresses}",
            entry.name, entry.cause
        );
        (RELAY_UNREACHABLE, message)
    });
    Condition::unless(problem, LINKED, ("NoneUnreachable", "it has not lost its link to any ready relay"))
}
