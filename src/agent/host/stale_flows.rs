//! Finds the conntrack flows that have missed one of our NAT rules, or have an outdated translation. It does no I/O.
//!
//! NAT rules see only a flow's first packet, and the kernel keeps a flow for as long as its client sends.

use std::net::SocketAddr;

use ipnet::IpNet;
use vpc_platform::linux::filter::conntrack::Flow;
use vpc_types::scope::EXIT_RESOLVERS;

use super::{Attachment, dns::Redirects};

pub struct Translations<'a> {
    pub own: Attachment,
    /// The ranges towards which this member masquerades other members' traffic.
    pub masqueraded: &'a [IpNet],
    /// Whether this member is a node, which masquerades its pods' traffic.
    pub is_node: bool,
    /// The DNS redirects. They are set only just after a rewrite of the rules, since deleting the flow of a query in
    /// flight loses its answer.
    pub redirects: Option<&'a Redirects>,
    pub has_exit: bool,
    /// Whether an address is this host's, and nothing listens on its port.
    pub is_closed: &'a dyn Fn(SocketAddr) -> bool,
}

impl Translations<'_> {
    pub fn is_stale(&self, flow: Flow) -> bool {
        let is_member = |address| self.own.range.contains(&address);
        let (to, is_redirected) = (flow.backend.ip(), flow.backend != flow.destination);
        let is_routed = is_member(flow.source) && flow.source != self.own.address && !is_member(to);
        let is_unmasqueraded = match self.is_node {
            true => is_member(to) && flow.seen_as != self.own.address,
            // A flow that has been answered is for the router's own address, or needs no masquerading.
            false => {
                is_routed
                    && !flow.is_answered
                    && flow.seen_as == flow.source
                    && self.masqueraded.iter().any(|range| range.contains(&to))
            }
        };
        let is_missed = |redirects: &Redirects| {
            let is_for_exit = self.has_exit && !is_member(to) && !to.is_loopback() && !is_member(flow.source);
            is_for_exit
                || is_routed && EXIT_RESOLVERS.contains(&to)
                || redirects.intercepted.iter().any(|(server, _)| server.ip() == to)
        };
        let is_misdirected =
            |redirects| if is_redirected { (self.is_closed)(flow.backend) } else { is_missed(redirects) };
        is_unmasqueraded || flow.destination.port() == 53 && self.redirects.is_some_and(is_misdirected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lacks_its_translation_or_leads_to_a_closed_port_is_stale() {
        let own = Attachment { range: "198.19.0.0/16".parse().unwrap(), address: [198, 19, 0, 2].into(), dns: None };
        let intercepted = vec![("10.1.0.53:53".parse().unwrap(), "10.1.0.1:2".parse().unwrap())];
        let (masqueraded, redirects) =
            (&["10.1.0.0/16".parse().unwrap()], Some(&Redirects { intercepted, ..Default::default() }));
        let is_closed = &|address: SocketAddr| address.port() == 1;
        let router = Translations { own, masqueraded, is_node: false, redirects, has_exit: false, is_closed };
        let node = Translations { masqueraded: &[], is_node: true, redirects: None, ..router };
        for (host, source, seen_as, destination, backend, expected) in [
            (&router, "198.19.0.3", "198.19.0.3", "10.1.0.9:7", "10.1.0.9:7", true),
            (&router, "198.19.0.3", "10.1.0.1", "10.1.0.9:7", "10.1.0.9:7", false),
            (&router, "198.19.0.3", "198.19.0.3", "198.19.0.2:7", "198.19.0.2:7", false),
            (&router, "10.1.0.1", "10.1.0.1", "10.1.0.53:53", "10.1.0.53:53", true),
            (&router, "10.1.0.1", "10.1.0.1", "10.1.0.53:53", "10.1.0.1:1", true),
            (&router, "10.1.0.1", "10.1.0.1", "10.1.0.53:53", "10.1.0.1:2", false),
            (&router, "10.1.0.1", "10.1.0.1", "10.1.0.54:53", "10.1.0.54:53", false),
            (&node, "10.244.0.5", "10.244.0.5", "10.96.0.9:7", "198.19.0.3:7", true),
            (&node, "10.244.0.5", "198.19.0.2", "10.96.0.9:7", "198.19.0.3:7", false),
        ] {
            let ([source, seen_as], [destination, backend]) =
                ([source, seen_as].map(|it| it.parse().unwrap()), [destination, backend].map(|it| it.parse().unwrap()));
            let flow = Flow { source, seen_as, destination, backend, is_answered: false };
            assert_eq!(host.is_stale(flow), expected, "{flow:?}");
        }
    }
}
