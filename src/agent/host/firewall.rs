//! Opens iptables for the traffic that a router forwards, and reports which firewall is at fault if packets are still
//! dropped.

mod drop_detector;

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use vpc_platform::linux::{
    filter::{
        iptables::{self, CHAINS},
        nftables::{
            self, BaseChain, Table,
            managed::{Definition, Lifetime, ManagedTable},
            terms::{Hook, Step},
        },
    },
    interfaces,
};
use vpc_types::{address::is_default, scope::exit_resolver, synthetic, transport::Family};

use self::drop_detector::DropDetector;
use super::NO_FILTER;
use crate::Config;

/// All firewalls' chains run between the priorities `FIRST` and `LAST`.
pub const FIRST: i32 = -10_000;
const LAST: i32 = 10_000;
const ROUTED: [&str; 2] = ["forward-before", "forward-after"];
const QUERIES: [&str; 2] = ["input-before", "input-after"];
/// iptables-legacy is polled at this interval, since nothing announces its changes.
const LEGACY_INTERVAL: Duration = Duration::from_millis(700);

pub struct Firewall {
    network: String,
    device: String,
    families: Vec<Opening>,
}

struct Opening {
    family: Family,
    /// What each of `CHAINS` must accept.
    matches: [Vec<String>; 2],
    /// The table of packet counters, which exists only if this member routes the family.
    counting: Option<(ManagedTable, Table)>,
    /// These track new connections, their replies, and the DNS queries of an exit node's clients, in that order.
    passages: [DropDetector; 3],
    last_look: Option<LastCheck>,
}

/// The last comparison of iptables with the rules that it must have.
struct LastCheck {
    time: Instant,
    /// The generation of the host's nftables ruleset at that time.
    generation: u32,
    failure: Option<String>,
}

impl Firewall {
    pub fn new(device: &str, config: &Config) -> Self {
        let opening = |family: Family| {
            let routes: Vec<_> = config.routing.own.iter().filter(|route| family.has(route.addr())).collect();
            let back = if config.masquerades { " -m conntrack --ctstate RELATED,ESTABLISHED" } else { "" };
            let has_names = !config.routing.domains.is_empty();
            let is_router = has_names || !routes.is_empty();
            let forward = [format!("-i {device}"), format!("-o {device}{back}")].into_iter().filter(|_| is_router);
            let of_exit = routes.iter().any(|route| is_default(**route)).then(|| exit_resolver(family).to_string());
            let resolvers = of_exit.into_iter().chain(has_names.then(|| synthetic::pool(family).to_string()));
            let input =
                resolvers.map(|resolver| format!("-i {device} -m conntrack --ctstate DNAT --ctorigdst {resolver}"));
            let name = format!("{device}-counters");
            let tables = || (ManagedTable::new(family, &name, Lifetime::Process), Table::new(family, &name));
            let (matches, counting) = ([forward.collect(), Vec::from_iter(input)], is_router.then(tables));
            Opening { family, matches, counting, passages: Default::default(), last_look: None }
        };
        let families = interfaces::families().into_iter().map(opening).collect();
        Self { network: config.network.clone(), device: device.to_owned(), families }
    }

    /// Returns whether this member routes nothing. One pass is then enough, to remove an earlier agent's rules.
    pub fn is_idle(&self) -> bool {
        self.families.iter().all(|opening| opening.counting.is_none())
    }

    pub async fn reconcile(&mut self) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for opening in &mut self.families {
            outcome = outcome.and(opening.reconcile(&self.network, &self.device).await);
        }
        outcome
    }

    pub async fn remove(&mut self) {
        for opening in self.families.drain(..).filter(|opening| opening.counting.is_some()) {
            if let Err(error) = close(opening.family, &self.network).await {
                tracing::warn!("cannot remove this network's rules from iptables: {error:#}");
            }
        }
    }
}

/// Removes this network's rules, whichever process has added them.
pub async fn close(family: Family, network: &str) -> anyhow::Result<()> {
    if !iptables::is_in_use(family) || vpc_platform::linux::program::find(iptables::program_for(family)).is_none() {
        return Ok(());
    }
    open(family, network, &Default::default()).await
}

async fn open(family: Family, network: &str, matches: &[Vec<String>; 2]) -> anyhow::Result<()> {
    for (chain, matches) in CHAINS.into_iter().zip(matches).filter(|_| iptables::is_in_use(family)) {
        iptables::ensure(family, chain, network, matches).await?;
    }
    Ok(())
}

impl Opening {
    async fn reconcile(&mut self, network: &str, device: &str) -> anyhow::Result<()> {
        let Some((managed, table)) = &mut self.counting else {
            if self.last_look.replace(LastCheck { time: Instant::now(), generation: 0, failure: None }).is_none() {
                close(self.family, network).await.ok();
            }
            return Ok(());
        };
        let (from, to) = (|| Step::FromInterface(device.to_owned()), || Step::ToInterface(device.to_owned()));
        let replies = || vec![to(), Step::IsReply, Step::Count];
        let resolver = exit_resolver(self.family);
        let queries = || vec![vec![from(), Step::OriginallyTo(resolver.into()), Step::Count]];
        let chains = vec![
            (ROUTED[0], Hook::Forward(FIRST), vec![vec![from(), Step::IsNew, Step::Count], replies()]),
            // This counts all packets, since a rule against some new connections is no fault while open ones still
            // work.
            (ROUTED[1], Hook::Forward(LAST), vec![vec![from(), Step::Count], replies()]),
            (QUERIES[0], Hook::Input(FIRST), queries()),
            (QUERIES[1], Hook::Input(LAST), queries()),
        ];
        managed.ensure(Definition { chains, ..Definition::default() }).context(NO_FILTER)?;
        let (mut counts, now) = (Vec::new(), Instant::now());
        for [before, after] in [ROUTED, QUERIES] {
            counts.extend(table.counters(before)?.into_iter().zip(table.counters(after)?));
        }
        self.passages.iter_mut().zip(counts).for_each(|(drop_detector, counts)| drop_detector.observe(counts, now));
        let generation = table.generation()?;
        let is_stale = |look: &LastCheck| {
            let may_differ = || look.failure.is_some() || iptables::is_legacy_in_use(self.family);
            look.generation != generation || now - look.time >= LEGACY_INTERVAL && may_differ()
        };
        if self.last_look.as_ref().is_none_or(is_stale) {
            let failure = open(self.family, network, &self.matches).await.err().map(|error| format!("{error:#}"));
            self.last_look = Some(LastCheck { time: now, generation, failure });
        }
        let family = self.family.name();
        match self.passages.each_ref().map(|drop_detector| drop_detector.is_blocked(now)) {
            [false, false, false] => Ok(()),
            [false, false, true] => {
                let cure = self.cure(device, "INPUT", nftables::input_chains(self.family).unwrap_or_default());
                bail!("the host's firewall drops the {family} DNS queries of this exit node's clients: {cure}")
            }
            _ => {
                let cure = self.cure(device, "FORWARD", nftables::forward_chains(self.family).unwrap_or_default());
                bail!("the host's firewall drops the {family} packets that this member routes: {cure}")
            }
        }
    }

    /// Returns advice on how to open the firewall. `builtin` is iptables' name for the hook of these `chains`.
    fn cure(&self, device: &str, builtin: &str, mut chains: Vec<BaseChain>) -> String {
        chains.retain(|chain| !chain.path[1].starts_with("vpc"));
        let is_firewalld = chains.iter().any(|chain| chain.path[1] == "firewalld");
        // The chains that most likely drop the packets come first.
        chains.sort_by_key(|chain| (chain.path[2] == builtin, !chain.drops_by_default));
        let names =
            Vec::from_iter(chains.iter().take(4).map(|chain| format!("`{}`", chain.path.join(" ")))).join(" or ");
        match self.last_look.as_ref().and_then(|look| look.failure.as_ref()) {
            _ if is_firewalld => {
                format!("run `firewall-cmd --zone=trusted --add-interface={device}`, and again with --permanent")
            }
            Some(failure) => {
                format!(
                    "accept what comes from {device} in the chain {builtin} of iptables, which the agent cannot do ({failure})"
                )
            }
            None if names.is_empty() => {
                format!("accept what comes from {device} in the chain {builtin} of iptables-legacy")
            }
            None => format!("accept `iifname {device}` and its replies in the nftables chain {names}"),
        }
    }
}
