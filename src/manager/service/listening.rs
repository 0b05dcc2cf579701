//! Computes a VPCService's `Listening` condition from its members' reports of closed ports. It does no I/O.

use vpc_api::{
    condition::{Condition, LISTENING, NOT_LISTENING, PARTLY_LISTENING},
    service::ResolvedPort,
};

use super::members::ServiceMember;

/// Returns the condition, or `None` if the service has no ports or no ready endpoints. `backends` is the number of
/// backends of a service with a `serviceRef`.
pub fn condition(ports: &[ResolvedPort], members: &[ServiceMember], backends: Option<usize>) -> Option<Condition> {
    let ready: Vec<_> = members.iter().filter(|member| member.is_ready()).collect();
    if ports.is_empty() || ready.is_empty() || backends == Some(0) {
        return None;
    }
    let problem = |port: &ResolvedPort| {
        let closed_at = |member: &&'_ ServiceMember| {
            let mut closed = member.closed_ports.iter();
            let closed = closed.find(|closed| closed.port == port.target_port && closed.protocol == port.protocol)?;
            Some((member.name.clone(), closed.clone()))
        };
        let closed: Vec<_> = ready.iter().filter_map(closed_at).collect();
        let (name, first) = closed.iter().min_by_key(|(name, _)| name)?;
        let counts = closed.iter().map(|(_, closed)| closed.backends.unwrap_or(1) as usize);
        let is_total = closed.len() == ready.len() && counts.clone().min() >= backends;
        let (count, whom, who) = match backends {
            Some(_) => (counts.max().unwrap_or(1), "backends", "gateway"),
            None => (closed.len(), "members", "member"),
        };
        let share = if is_total { "all".to_owned() } else { count.to_string() };
        let message = format!(
            "port {}/{} fails at {share} of its {whom}; from {who} {name}: {}",
            port.port,
            port.protocol,
            first.explain()
        );
        Some((if is_total { NOT_LISTENING } else { PARTLY_LISTENING }, message))
    };
    let worst = ports.iter().filter_map(problem).min_by_key(|(reason, _)| *reason != NOT_LISTENING);
    Some(Condition::unless(worst, LISTENING, ("NoneClosed", "no endpoint's target port has been found closed")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use vpc_api::tunnel::Tunnel;
    use vpc_protocol::control::MemberState;

    use super::*;
    use crate::service::members::members;

    /// Returns the condition for a service with one member for each Tunnel status.
    fn judged(statuses: &[Value], backends: Option<usize>) -> Option<Condition> {
        let tunnel = |(number, status): (usize, &Value)| {
            let spec = json!({"networkRef": {"name": "red"}, "relayRef": {"name": "r"}});
            let mut tunnel = json!({"metadata": {"name": format!("t{number}")}, "spec": spec, "status": status});
            tunnel["status"]["addresses"] = json!(["198.19.0.2"]);
            from_value::<Tunnel>(tunnel).unwrap()
        };
        let tunnels: Vec<_> = statuses.iter().enumerate().map(tunnel).collect();
        let port = ResolvedPort { name: "p".into(), port: 80, target_port: 8080, protocol: "TCP".into() };
        condition(&[port], &members(&tunnels, &|_| MemberState::default()), backends)
    }

    #[test]
    fn it_tells_all_from_some_and_goes_only_by_ready_members_and_the_services_own_ports() {
        let closed =
            |port, protocol| json!({"closedPorts": [{"port": port, "protocol": protocol, "reason": "NoListener"}]});
        let reason = |statuses: &[Value]| judged(statuses, None).map(|condition| condition.reason).unwrap_or_default();
        let mut unready = closed(8080, "TCP");
        unready["ready"] = json!(false);
        assert_eq!(reason(&[closed(8080, "TCP"), closed(8080, "TCP")]), NOT_LISTENING);
        assert_eq!(reason(&[closed(8080, "TCP"), json!({})]), PARTLY_LISTENING);
        assert_eq!(reason(&[closed(8080, "UDP"), closed(80, "TCP"), unready.clone()]), "NoneClosed");
        assert_eq!(reason(&[unready]), "");
    }

    #[test]
    fn through_gateways_it_counts_backends() {
        let port =
            json!({"port": 8080, "protocol": "TCP", "reason": "NoAnswer", "backend": "10.0.0.1:5432", "backends": 2});
        let gateways = [json!({"closedPorts": [port]}), json!({"closedPorts": [port]})];
        assert_eq!(judged(&gateways, Some(2)).unwrap().reason, NOT_LISTENING);
        let message = judged(&gateways, Some(3)).unwrap().message;
        assert!(message.contains("at 2 of its backends") && message.contains("10.0.0.1:5432"), "{message}");
    }
}
