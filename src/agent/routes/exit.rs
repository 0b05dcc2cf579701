//! Finds the exit node that `--exit-node` names. It does no I/O.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use vpc_protocol::services::Router;
use vpc_types::{
    address::{Index, is_default},
    names::{MEMBER_SUBDOMAIN, is_short_for},
};

use super::{Offer, Routers};

/// Remembers which exit node the name first matched. Members choose the first label of their own names, so another
/// member with the same label must not get the traffic when that exit node is lost.
#[derive(Default)]
pub struct ExitChoice {
    /// The exit nodes that matched first, each by the name that its machines share. A plain member is also identified
    /// by its index, since any holder of the network's token can take over its name.
    first_matches: BTreeSet<(String, Option<Index>)>,
}

impl ExitChoice {
    /// Returns the default routes to use, or an error that says why there are none. `domain` is the network's domain.
    pub fn offers(&mut self, routers: &Routers, wanted: &str, domain: &str) -> anyhow::Result<Vec<Offer>> {
        let is_wanted = |name: &String| is_short_for(wanted, name, domain);
        let router = |offer: &Offer| -> &Router { &routers.0[&offer.router] };
        let offers: Vec<_> = routers
            .offers()
            .filter(|offer| is_default(offer.range) && router(offer).names.iter().any(is_wanted))
            .collect();
        ensure!(
            !offers.is_empty(),
            "there is no exit node {wanted}, so other traffic is stopped: it needs --route 0.0.0.0/0, and in a closed network a policy with a cidr"
        );
        let identity = |offer: &Offer| {
            let name = router(offer).names.last()?;
            Some((name.clone(), name.ends_with(MEMBER_SUBDOMAIN).then_some(offer.router)))
        };
        let mut matches: BTreeSet<_> = offers.iter().filter_map(identity).collect();
        if self.first_matches.is_empty() {
            self.first_matches.clone_from(&matches);
        }
        matches.extend(self.first_matches.iter().cloned());
        let names: BTreeSet<_> = matches.iter().map(|(name, _)| name.as_str()).collect();
        if names.len() > 1 {
            let names = Vec::from_iter(names).join(" or ");
            bail!("the exit node {wanted} is ambiguous, so other traffic is stopped: pass --exit-node with {names}");
        }
        ensure!(
            matches.len() == 1,
            "the name of the exit node {wanted} has passed to another machine, so other traffic is stopped: restart the agent to use that one"
        );
        Ok(offers)
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::index;

    use super::{super::tests::router, *};

    fn routers(all: &[&[&str]]) -> Routers {
        let mut routers = Routers::default();
        for (at, names) in (3..).zip(all) {
            routers.set(index(at), router(names, &["0.0.0.0/0", "10.1.0.0/16"])).unwrap();
        }
        routers
    }

    const EDGE: [&[&str]; 2] = [&["a.edge.node", "edge.node"], &["edge.edge.node", "edge.node"]];
    const NAMESAKE: &[&str] = &["edge.member"];

    fn count(choice: &mut ExitChoice, all: &[&[&str]], wanted: &str) -> Option<usize> {
        choice.offers(&routers(all), wanted, "red.z").ok().map(|offers| offers.len())
    }

    #[test]
    fn a_name_takes_the_machines_of_one_tunnel_node_and_is_refused_if_it_fits_two_members() {
        let fresh = |all: &[&[&str]], wanted| count(&mut ExitChoice::default(), all, wanted);
        let found = ["a", "edge", "edge.node", "a.edge.node.red.z", "node"].map(|wanted| fresh(&EDGE, wanted));
        assert_eq!(found, [Some(1), Some(2), Some(2), Some(1), None]);
        let found = ["edge", "edge.node", "edge.member"].map(|wanted| fresh(&[EDGE[0], NAMESAKE], wanted));
        assert_eq!(found, [None, Some(1), Some(1)]);
    }

    #[test]
    fn a_namesake_does_not_inherit_the_traffic() {
        let mut choice = ExitChoice::default();
        let steps: [&[&[&str]]; 5] = [&[], &[EDGE[0]], &[EDGE[0], NAMESAKE], &[NAMESAKE], &[EDGE[1]]];
        assert_eq!(steps.map(|all| count(&mut choice, all, "edge")), [None, Some(1), None, None, Some(1)]);
        let mut choice = ExitChoice::default();
        let handed_over: [&[&[&str]]; 3] = [&[NAMESAKE, &[]], &[&[], NAMESAKE], &[NAMESAKE, &[]]];
        assert_eq!(handed_over.map(|all| count(&mut choice, all, "edge.member")), [Some(1), None, Some(1)]);
        let mut choice = ExitChoice::default();
        assert_eq!([steps[2], steps[3]].map(|all| count(&mut choice, all, "edge")), [None, None]);
    }
}
