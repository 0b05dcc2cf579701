//! Adds ACCEPT rules to iptables chains whose policy Docker or ufw has set to DROP. A rule in another table cannot
//! override that policy.
//!
//! Our rules come after the administrator's, so they override only the policy.

use std::fs;

use vpc_types::transport::Family;

use super::nftables::Table;
use crate::linux::program;

pub const CHAINS: [&str; 2] = ["FORWARD", "INPUT"];

/// Returns whether legacy or nftables-based iptables is in use. It avoids running `iptables`, which would load the
/// kernel modules.
pub fn is_in_use(family: Family) -> bool {
    is_legacy_in_use(family) || Table::new(family, "filter").is_active().unwrap_or(false)
}

pub fn is_legacy_in_use(family: Family) -> bool {
    let legacy =
        if family == Family::V4 { "/proc/self/net/ip_tables_names" } else { "/proc/self/net/ip6_tables_names" };
    fs::read_to_string(legacy).is_ok_and(|tables| tables.lines().any(|table| table == "filter"))
}

pub fn program_for(family: Family) -> &'static str {
    if family == Family::V4 { "iptables" } else { "ip6tables" }
}

/// Makes the chain accept packets that fit one of `matches`, and removes this network's other rules from it. Each match
/// must be written as `iptables -S` prints it.
pub async fn ensure(family: Family, chain: &str, network: &str, matches: &[String]) -> anyhow::Result<()> {
    let run = async |command: String| {
        program::run(program_for(family), &Vec::from_iter(["-w"].into_iter().chain(command.split(' '))), "").await
    };
    let mut listing = run(format!("-S {chain}")).await?;
    let ufw = ufw_chain(&listing).map(str::to_owned);
    if let Some(ufw) = &ufw {
        listing += &run(format!("-S {ufw}")).await?;
    }
    for command in changes(&listing, chain, ufw.as_deref(), network, matches) {
        run(command).await?;
    }
    Ok(())
}

/// Finds the ufw chain that runs after ufw's user rules and before ufw logs and rejects.
fn ufw_chain(listing: &str) -> Option<&str> {
    let is_it = |target: &&str| {
        target.starts_with("ufw") && ["-after-forward", "-after-input"].iter().any(|end| target.ends_with(end))
    };
    listing.split_whitespace().find(is_it)
}

fn changes(listing: &str, chain: &str, ufw: Option<&str>, network: &str, matches: &[String]) -> Vec<String> {
    let (listing, ending) =
        (listing.replace('"', ""), format!(" -m comment --comment vpc-operator-{network} -j ACCEPT"));
    let drops = ufw.is_some() || listing.lines().any(|line| line == format!("-P {chain} DROP"));
    let wanted = matches.iter().filter(|_| drops).map(|tests| format!("{} {tests}{ending}", ufw.unwrap_or(chain)));
    let wanted: Vec<_> = wanted.collect();
    let rules: Vec<_> = listing.lines().filter_map(|line| line.strip_prefix("-A ")).collect();
    // A firewall reload may put the administrator's rules after ours, or restore a second copy of ours.
    let is_in_place = |place: usize| {
        let rule = rules[place];
        let mut later = rules[place + 1..].iter().filter(|it| it.split(' ').next() == rule.split(' ').next());
        wanted.iter().any(|it| it == rule) && later.all(|it| *it != rule && it.ends_with(" -j ACCEPT"))
    };
    let ours = (0..rules.len()).filter(|place| rules[*place].ends_with(&ending));
    let (kept, stale): (Vec<_>, Vec<_>) = ours.partition(|place| is_in_place(*place));
    let missing = wanted.iter().filter(|rule| kept.iter().all(|place| rules[*place] != **rule));
    // `-D` deletes the first of several identical rules, so a newly appended copy stays.
    missing.map(|rule| format!("-A {rule}")).chain(stale.iter().map(|place| format!("-D {}", rules[*place]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_added_only_under_a_policy_that_drops_and_only_our_own_are_removed() {
        let rule = |chain, device, network| {
            format!("{chain} -i {device} -m comment --comment vpc-operator-{network} -j ACCEPT")
        };
        let [ours, stale, other] =
            [("vpc0", "red"), ("vpc1", "red"), ("vpc1", "red-2")].map(|(on, of)| rule("FORWARD", on, of));
        let plan = |listing: &str| changes(listing, "FORWARD", ufw_chain(listing), "red", &["-i vpc0".to_owned()]);
        assert_eq!(plan("-P FORWARD DROP\n"), [format!("-A {ours}")]);
        assert_eq!(plan(&format!("-P FORWARD ACCEPT\n-A {ours}\n")), [format!("-D {ours}")]);
        let crowded = format!("-P FORWARD DROP\n-A {ours}\n-A {stale}\n-A {other}\n-A {ours}\n");
        assert_eq!(plan(&crowded), [format!("-D {ours}"), format!("-D {stale}")]);
        let overtaken = format!("-P FORWARD DROP\n-A {ours}\n-A FORWARD -j DOCKER-USER\n");
        assert_eq!(plan(&overtaken), [format!("-A {ours}"), format!("-D {ours}")]);
        let with_ufw = plan("-P FORWARD ACCEPT\n-A FORWARD -j ufw6-after-forward\n-A FORWARD -j ufw6-reject-forward\n");
        assert_eq!(with_ufw, [format!("-A {}", rule("ufw6-after-forward", "vpc0", "red"))]);
    }
}
