//! Decides whether an Envoy is given members' IPv4 addresses. It does no I/O.
//!
//! If the network's range overlaps one of its host's, the agent there runs IPv6-only, and Envoy's IPv4 connections
//! would go to strangers on the host's own network.

/// IPv4 is withdrawn after this many reports in a row in which only IPv6 works, since one check may fail by chance.
const REPORTS_TO_WITHDRAW: u32 = 3;

/// What one Envoy's health reports have shown.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ipv4Evidence {
    pub has_reported: bool,
    is_on_network: Option<bool>,
    failures: u32,
}

impl Ipv4Evidence {
    /// Takes one report. If neither family works, the agent is away, which says nothing about an overlap.
    pub fn record(&mut self, ipv4_works: bool, ipv6_works: bool) {
        self.has_reported = true;
        if ipv4_works {
            (self.is_on_network, self.failures) = (Some(true), 0);
        } else if ipv6_works {
            self.failures = REPORTS_TO_WITHDRAW.min(self.failures + 1);
            self.is_on_network = Some(self.is_on_network == Some(true) && self.failures < REPORTS_TO_WITHDRAW);
        }
    }

    pub fn allows_ipv4(&self, without_evidence: bool) -> bool {
        self.is_on_network.unwrap_or(without_evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv4_needs_one_success_and_outlasts_an_outage_and_two_failures() {
        let (both, only_ipv6, neither) = ((true, true), (false, true), (false, false));
        let mut evidence = Ipv4Evidence::default();
        let reports = [neither, only_ipv6, both, neither, only_ipv6, only_ipv6, only_ipv6, neither];
        let verdicts = reports.map(|(ipv4, ipv6)| {
            evidence.record(ipv4, ipv6);
            evidence.allows_ipv4(false)
        });
        assert_eq!(verdicts, [false, false, true, true, true, true, false, false]);
        assert!(!evidence.allows_ipv4(true) && Ipv4Evidence::default().allows_ipv4(true));
    }
}
