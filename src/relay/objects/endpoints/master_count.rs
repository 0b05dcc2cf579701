//! Decides which addresses the `master-count` reconciler lists. It does no I/O.

use std::net::IpAddr;

use vpc_types::transport::Family;

/// Adds `own` to the list. While its family has more than `count` addresses, the next one after `own` in text order is
/// removed, wrapping around at the end.
pub fn with(mut listed: Vec<IpAddr>, own: IpAddr, count: usize) -> Vec<IpAddr> {
    let mut rivals: Vec<_> = listed.extract_if(.., |ip| Family::of(*ip) == Family::of(own)).collect();
    rivals.retain(|ip| *ip != own);
    rivals.sort_by_cached_key(|ip| (ip.to_string() < own.to_string(), ip.to_string()));
    rivals.dedup();
    let excess = (rivals.len() + 1).saturating_sub(count);
    listed.extend(rivals.into_iter().skip(excess).chain([own]));
    listed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relay_displaces_those_after_it_and_never_itself_or_the_other_family() {
        let ip = |last: u8| IpAddr::from([10, 0, 0, last]);
        let six: IpAddr = "fd00::1".parse().unwrap();
        for (listed, own, count, expected) in [
            (&[][..], 1, 3, &[1][..]),
            (&[1, 1, 3], 2, 3, &[1, 2, 3]),
            (&[1, 3, 4], 2, 3, &[1, 2, 4]),
            (&[1, 2, 3], 4, 3, &[2, 3, 4]),
            (&[1, 2, 3], 3, 1, &[3]),
            (&[1, 2, 4], 3, 2, &[2, 3]),
        ] {
            let mut found = with(listed.iter().copied().map(ip).chain([six]).collect(), ip(own), count);
            found.sort();
            assert_eq!(found, expected.iter().copied().map(ip).chain([six]).collect::<Vec<_>>());
        }
    }
}
