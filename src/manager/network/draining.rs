//! Keeps a managed Proxy's former backends in the network's status for a while. It does no I/O.
//!
//! Envoy goes on with a route until its new cluster is warm, and a closed network would refuse those requests.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use vpc_api::proxy::{DrainingBackend, ManagedProxy};

use crate::https::MAX_BACKENDS;

const DRAIN_SECONDS: i64 = 30;

/// Fills in each Proxy's `draining`, and returns how soon the first entry ends.
pub fn carry_over(proxies: &mut [ManagedProxy], earlier: &[ManagedProxy], now: Timestamp) -> Option<Duration> {
    let in_use = |proxy: &ManagedProxy| Vec::from_iter(proxy.ports.iter().flat_map(|port| port.backends.clone()));
    // The API keeps whole seconds.
    let end = Timestamp::from_second(now.as_second() + DRAIN_SECONDS).ok()?;
    for proxy in proxies.iter_mut() {
        let Some(earlier) = earlier.iter().find(|earlier| earlier.name == proxy.name) else { continue };
        let lasting = earlier.draining.iter().map(|it| (it.backend.clone(), it.until.0.min(end)));
        let (mut ends, used) = (BTreeMap::from_iter(lasting), in_use(proxy));
        ends.extend(in_use(earlier).into_iter().map(|backend| (backend, end)));
        ends.retain(|backend, end| now < *end && !used.contains(backend));
        let draining = ends.into_iter().map(|(backend, end)| DrainingBackend { backend, until: Time(end) });
        proxy.draining = draining.take(MAX_BACKENDS).collect();
    }
    proxies.iter().flat_map(|proxy| &proxy.draining).map(|it| now.duration_until(it.until.0).unsigned_abs()).min()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_former_backend_stays_for_its_time_unless_it_returns() {
        let mut known = Vec::new();
        let mut route_to = |service: &str, second| {
            let ports = json!([{"port": 443, "backends": [{"name": service, "port": 80}]}]);
            let mut proxies = vec![from_value(json!({"name": "door", "account": "a/b", "ports": ports})).unwrap()];
            let next = carry_over(&mut proxies, &known, Timestamp::from_second(second).unwrap());
            known = proxies;
            (Vec::from_iter(known[0].draining.iter().map(|it| &*it.backend.name)).concat(), next.map(|it| it.as_secs()))
        };
        let steps = [
            ("a", 0, "", None),
            ("b", 10, "a", Some(30)),
            ("c", 20, "ab", Some(20)),
            ("b", 40, "c", Some(30)),
            ("b", 70, "", None),
        ];
        for (service, second, draining, next) in steps {
            assert_eq!(route_to(service, second), (draining.to_owned(), next), "at {second}");
        }
    }
}
