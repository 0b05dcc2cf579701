//! Tests of what the firewall reports, and when.

use vpc_protocol::{
    flows::Phase::{Attempt, End, Start, Update},
    ip::FIN,
};

use super::*;
use crate::flow_reports::Taken;

impl Bench {
    fn logged(test: impl Fn(Self)) {
        Self::both(|mut bench| {
            bench.firewall.local_policy.flow_reports.set_enabled(true);
            bench.allow(Some((vec![on_port(TCP, 80), on_port(UDP, 53)], vec![on_port(TCP, 443)])));
            test(bench);
        });
    }

    fn send(&mut self, direction: Direction, packet: Vec<u8>) {
        self.firewall.check(self.ranges, index(3), direction, &packet, self.now).ok();
    }

    fn segments(&mut self, client: u16, segments: &[(Direction, u8)]) {
        for &(direction, flags) in segments {
            let (from, to) = if direction == In { (client, 80) } else { (80, client) };
            self.send(direction, self.tcp(direction, from, to, flags));
        }
    }

    /// Lets time pass, and returns each report's phase, source port and bytes sent.
    fn reports_after(&mut self, seconds: u64) -> Vec<(Phase, u16, u64)> {
        self.now += Duration::from_secs(seconds);
        self.firewall.expire(self.now, |_| true);
        let entries = self.firewall.local_policy.flow_reports.take().entries;
        entries.iter().map(|entry| (entry.report.phase, entry.report.source.port(), entry.report.sent)).collect()
    }
}

const HANDSHAKE: [(Direction, u8); 3] = [(In, SYN), (Out, SYN | ACK), (In, ACK)];

#[test]
fn a_flow_is_reported_at_its_start_at_intervals_and_at_its_end() {
    Bench::logged(|mut b| {
        b.send(In, b.udp(In, 5000, 53));
        assert_eq!([0, 2, 20].map(|seconds| b.reports_after(seconds)), [vec![], vec![(Start, 5000, 24)], vec![]]);
        b.send(In, b.udp(In, 5000, 53));
        assert_eq!(
            [10, 100, 80].map(|seconds| b.reports_after(seconds)),
            [vec![(Update, 5000, 48)], vec![], vec![(End, 5000, 48)]]
        );
        b.segments(6000, &HANDSHAKE);
        assert_eq!(
            [2, 290, 10].map(|seconds| b.reports_after(seconds)),
            [vec![(Start, 6000, 0)], vec![], vec![(Update, 6000, 0)]]
        );
        b.allow(Some(Default::default()));
        assert_eq!([0, 20_000].map(|seconds| b.reports_after(seconds)), [vec![(End, 6000, 0)], vec![]]);
    });
}

#[test]
fn a_short_connection_has_one_report_even_if_its_syn_or_its_port_comes_again() {
    Bench::logged(|mut b| {
        for _ in 0..2 {
            b.segments(6000, &[&[(In, SYN)], &HANDSHAKE[..], &[(In, FIN | ACK), (Out, FIN | ACK), (In, ACK)]].concat());
        }
        b.send(Out, b.tcp(Out, 7000, 443, SYN));
        assert_eq!([2, 10].map(|seconds| b.reports_after(seconds)), [vec![(End, 6000, 0); 2], vec![]]);
    });
}

#[test]
fn a_client_hides_nothing_behind_a_forged_reset_or_another_key() {
    Bench::logged(|mut b| {
        b.segments(6000, &[&HANDSHAKE[..], &[(In, RST)]].concat());
        assert_eq!(b.reports_after(2), [(End, 6000, 0)]);
        b.segments(6000, &[(In, ACK)]);
        b.firewall.count_continuation(1000 + b.tcp(In, 6000, 80, ACK).len());
        assert_eq!(b.reports_after(2), [(End, 6000, 1000)]);
        b.segments(6001, &HANDSHAKE);
        b.firewall.admit_peer(b.ranges, index(3), PublicKey([4; 32]), "next".into(), None, |_| {});
        let [last] = &b.firewall.local_policy.flow_reports.take().entries[..] else { panic!() };
        assert_eq!((last.report.phase, last.report.key), (End, Some(PublicKey([3; 32]))));
    });
}

#[test]
fn a_refusal_in_either_direction_is_reported_once() {
    Bench::logged(|mut b| {
        for _ in 0..3 {
            b.send(In, b.udp(In, 5000, 54));
            b.send(Out, b.tcp(Out, 7000, 22, SYN));
            b.send(In, b.tcp(In, 8000, 22, ACK));
        }
        assert_eq!(b.reports_after(0), [(Attempt, 5000, 0), (Attempt, 7000, 0)]);
    });
}

#[test]
fn a_client_in_an_open_network_hides_nothing_behind_fragments_or_a_low_port() {
    Bench::logged(|mut b| {
        b.allow(None);
        let syn = b.tcp(In, 70, 80, SYN);
        assert!(!b.passes(b.fragment(&syn, 1, 0, 8)) && !b.passes(b.fragment(&syn, 1, 8, 8)));
        b.segments(70, &[(Out, SYN | ACK), (In, ACK)]);
        assert_eq!(b.reports_after(2), [(Start, 70, 0)]);
        b.segments(70, &[(In, RST)]);
        assert_eq!([2, 10].map(|seconds| b.reports_after(seconds)), [vec![(End, 70, 0)], vec![]]);
        b.segments(70, &[(Out, ACK)]);
        assert_eq!(b.reports_after(2).len(), 1, "the host has ignored the reset");
    });
}

#[test]
fn a_flow_that_a_full_table_cannot_follow_has_its_start_and_a_loss() {
    Bench::logged(|mut b| {
        b.allow(None);
        b.firewall.local_policy.max_flows = Some(0);
        (0..=ASSURED_FLOWS_PER_PEER as u16).for_each(|port| b.send(In, b.udp(In, 5000 + port, 53)));
        let Taken { entries, losses, .. } = b.firewall.local_policy.flow_reports.take();
        assert_eq!((entries.len(), entries[0].report.phase, losses[0].reports), (1, Start, 1));
    });
}
