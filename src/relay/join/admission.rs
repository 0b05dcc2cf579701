//! Decides who may join a network, and who may stay. It does no I/O.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::ensure;
use ipnet::IpNet;
use kube::ResourceExt;
use vpc_api::{
    condition::{self, CREDENTIAL_UNAVAILABLE, READY},
    grant::Grant,
    network::{Account, DnsRecord, VPCNetwork},
    selector::Selector,
    tunnel_node::Enrolments,
};
use vpc_k8s::objects::{Readable, Stored};
use vpc_protocol::{
    control::{DnsZone, Instance, Join, MAX_ROUTES, PEER_REMOVAL, POLICY, Reason, Record, Refusal, Settings},
    link::NetworkTag,
};
use vpc_types::{
    address::{Ranges, is_default},
    credential::NETWORK_TOKEN,
    domain::DomainPattern,
    key::PublicKey,
    labels::{self, Labels},
    names::{
        DEVICE_SUBDOMAIN, MEMBER_SUBDOMAIN, NODE_SUBDOMAIN, POD_SUBDOMAIN, name_of_users_member, parse_dns_label,
        parse_dns_name, shorten,
    },
    scope::is_private,
};

use super::{
    devices::AcceptedDevice,
    logins::{Login, Provider, providers_of},
    tunnel_nodes::TunnelNodeConfig,
};

/// The capabilities that this relay supports. It does not serve a network that requires any other.
pub const CAPABILITIES: [&str; 2] = [PEER_REMOVAL, POLICY];

/// The settings with which this relay serves a network.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkConfig {
    pub network_tag: NetworkTag,
    pub ranges: Ranges,
    pub token_id: Option<String>,
    /// The labels and routes that the network's token allows. `None` allows any label and any route.
    pub token_grant: Option<Grant>,
    pub settings: Settings,
    pub required: BTreeSet<String>,
    pub accounts: Vec<Account>,
    pub providers: Arc<[Provider]>,
    /// The gateways' ServiceAccount, as `namespace/name`.
    pub gateway_account: Option<String>,
    /// The ServiceAccount and the name of each managed Proxy.
    pub proxy_accounts: Vec<(String, String)>,
    pub is_closed: bool,
    pub allows_egress: bool,
    /// The network's labels, which determine the relays that serve it.
    pub labels: Labels,
}

/// The issuer of a member's credential.
#[derive(Clone, Debug)]
pub enum Issuer {
    Network,
    TunnelNode(String),
    /// A pod's ServiceAccount, with all of the pod's labels, whether the grant allows them or not.
    Account(Pod, Labels),
    Provider(Box<Login>),
    /// The VPCDevice that has the member's name.
    Device,
}

/// The identity that a join's credential has been verified as. `Unchecked` leaves the check to `admit`.
pub enum Bearer<'a> {
    Unchecked,
    TunnelNode(&'a TunnelNodeConfig),
    Pod(Pod),
    Login(Box<Login>),
    Device(&'a AcceptedDevice),
}

/// A pod's identity, as the API server has confirmed it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub account: String,
    pub name: String,
    pub uid: String,
}

/// The identity, labels and routes with which a member was admitted.
#[derive(Clone, Debug)]
pub struct Admission {
    pub network: String,
    pub network_tag: NetworkTag,
    pub ranges: Ranges,
    pub token_id: String,
    pub issuer: Issuer,
    /// The enrolments that the member's TunnelNode had when its token was validated.
    pub enrolments: Option<Enrolments>,
    pub declared: Labels,
    pub key: PublicKey,
    pub name: String,
    pub labels: Labels,
    pub routes: Vec<IpNet>,
    pub domains: Vec<DomainPattern>,
    /// The ranges of its grant that `domains` may lead to.
    pub allowed_routes: Vec<IpNet>,
    pub uses_routers: bool,
    pub reports_flows: bool,
    pub zone: Option<String>,
    pub node_name: Option<String>,
    pub capabilities: Vec<&'static str>,
    pub instance: Option<Instance>,
}

impl Admission {
    /// Returns the member's names relative to the network's domain, with its individual name first.
    pub fn dns_names(&self) -> Vec<String> {
        match &self.issuer {
            Issuer::Network => vec![format!("{}.{MEMBER_SUBDOMAIN}", self.name)],
            Issuer::TunnelNode(node) => {
                vec![format!("{}.{node}.{NODE_SUBDOMAIN}", self.name), format!("{node}.{NODE_SUBDOMAIN}")]
            }
            Issuer::Account(pod, _) => vec![format!("{}.{}.{POD_SUBDOMAIN}", self.name, pod.namespace)],
            Issuer::Provider(login) => vec![name_of_users_member(&self.name, &login.user.name)],
            Issuer::Device => vec![format!("{}.{DEVICE_SUBDOMAIN}", self.name)],
        }
    }

    /// Returns the member's labels, plus those that the relay puts on every Tunnel.
    pub fn tunnel_labels(&self, relay: &str) -> Labels {
        let stamped = labels::from_pairs([
            (labels::NETWORK, &self.network),
            (labels::RELAY, relay),
            (labels::AGENT_INSTANCE, &self.key.instance()),
            (labels::AGENT_NAME, &self.name),
        ]);
        self.labels.clone().into_iter().chain(stamped).collect()
    }

    /// Returns the labels that policies match on. It must agree with `Tunnel::policy_labels`.
    pub fn policy_labels(&self, relay: &str) -> Labels {
        let mut all = self.tunnel_labels(relay);
        if matches!(self.issuer, Issuer::Network | Issuer::Provider(_)) {
            all.remove(labels::AGENT_NAME);
        }
        all
    }

    /// Returns the login with which the member joined. `MemberConnection::login` has the latest.
    pub fn login(&self) -> Option<&Login> {
        if let Issuer::Provider(login) = &self.issuer { Some(login) } else { None }
    }

    /// Returns the name of the member's VPCDevice, if it is one.
    pub fn device(&self) -> Option<&str> {
        matches!(self.issuer, Issuer::Device).then_some(&self.name)
    }

    /// Returns the name of the TunnelNode that admitted the member, if any.
    pub fn tunnel_node(&self) -> Option<&str> {
        if let Issuer::TunnelNode(node) = &self.issuer { Some(node) } else { None }
    }
}

pub fn unknown_network(name: &str) -> Refusal {
    Reason::UnknownNetwork.because(format!("VPCNetwork {name} does not exist: check --network, or create it"))
}

/// Returns the settings for serving a network. If the object is unreadable or has lost its status, `previous` fills the
/// gap, so that nobody is disconnected.
pub fn config(
    stored: &Stored<VPCNetwork>,
    selector: Option<&Selector>,
    previous: Option<&NetworkConfig>,
) -> Result<NetworkConfig, Refusal> {
    let name = stored.name_any();
    if selector.is_some_and(|selector| !selector.matches(stored.labels())) {
        let cure = "use another relay, or label the network to match this one's --network-selector";
        return Err(Reason::NetworkNotServed.because(format!("this relay does not serve network {name}: {cure}")));
    }
    let not_ready = || {
        let cure = format!("see `kubectl describe vpcnetwork {name}`, and that vpc-manager runs");
        Reason::NetworkNotReady.because(format!("network {name} is not ready: {cure}"))
    };
    let network_tag = NetworkTag::of(&stored.uid().unwrap_or_default());
    let previous = previous.filter(|previous| previous.network_tag == network_tag).ok_or_else(not_ready);
    let Some(network) = stored.readable() else { return previous.cloned() };
    let providers = providers_of(network, previous.as_ref().map_or(&[], |previous| &previous.providers));
    let status = network.status.clone().unwrap_or_default();
    if let Some(missing) = status.required_capabilities.iter().find(|needed| !CAPABILITIES.contains(&needed.as_str())) {
        return Err(Reason::NetworkNotServed
            .because(format!("network {name} needs the capability {missing}: upgrade the relay")));
    }
    let proxy_accounts = match &previous {
        Ok(previous) if status.conditions.is_empty() => previous.proxy_accounts.clone(),
        _ => status.proxies.iter().map(|proxy| (proxy.account.clone(), proxy.name.clone())).collect(),
    };
    let (ranges, domain, token_id, mut required, gateway_account) = match condition::find(&status.conditions, READY) {
        // The network is served even if its token is unavailable, because TunnelNodes do not need that token.
        Some(ready) if ready.holds() || ready.reason == CREDENTIAL_UNAVAILABLE => (
            network.ranges().ok_or_else(not_ready)?,
            status.domain.ok_or_else(not_ready)?,
            status.credentials.and_then(|credentials| credentials.id),
            status.required_capabilities,
            status.gateway_account,
        ),
        Some(_) => return Err(not_ready()),
        None => {
            let NetworkConfig { ranges, settings, token_id, required, gateway_account, .. } = previous?.clone();
            (ranges, settings.domain, token_id, required, gateway_account)
        }
    };
    // This requirement follows the spec and not the status, so that closing a network does not wait for the manager.
    required.remove(POLICY);
    required.extend(network.is_closed().then(|| POLICY.to_owned()));
    let dns = network.spec.dns.clone().unwrap_or_default();
    let ndots = dns.ndots.map_or(1, |ndots| ndots.clamp(0, 15) as u8);
    Ok(NetworkConfig {
        network_tag,
        labels: network.labels().clone(),
        accounts: network.spec.service_accounts.clone(),
        providers,
        gateway_account,
        proxy_accounts,
        is_closed: network.is_closed(),
        allows_egress: network.allows_egress(),
        required,
        ranges,
        token_id: token_id.filter(|_| network.spec.network_token.enabled),
        token_grant: network.token_grant(),
        settings: Settings {
            zones: dns.zones.into_iter().map(|zone| DnsZone { domain: zone.domain, servers: zone.servers }).collect(),
            records: network.records().into_iter().filter_map(record).collect(),
            servers: dns.servers,
            flow_logs: network.has_flow_logs(),
            search_domains: dns.search_domains,
            domain,
            ndots,
        },
    })
}

fn record(DnsRecord { name, service, addresses }: DnsRecord) -> Option<Record> {
    Some(Record {
        name: name.parse().ok()?,
        service,
        addresses: addresses.iter().filter_map(|it| it.parse().ok()).collect(),
    })
}

/// Checks that the join has the network's current token, and returns the token's ID.
fn check_network_token(network: &str, config: &NetworkConfig, join: &Join) -> Result<String, Refusal> {
    if join.credential.kind != NETWORK_TOKEN {
        return Err(Reason::MissingCapability.because("this relay does not know that kind of credential: upgrade it"));
    }
    let Some(token_id) = config.token_id.clone() else {
        return Err(
            Reason::BadCredential.because(format!("network {network} has no token: set spec.networkToken.enabled"))
        );
    };
    if !join.credential.token.as_ref().is_some_and(|token| token.has_id(&token_id)) {
        let cure = "copy the key token, decoded, from the Secret in its status.credentials.secretRef";
        return Err(
            Reason::BadCredential.because(format!("the token is not the current one of network {network}: {cure}"))
        );
    }
    Ok(token_id)
}

/// Decides whether to admit a join. The caller must have checked the key's proof, and must check a TunnelNode's grant
/// afterwards with `Roster::review`.
pub fn admit(network: &str, config: &NetworkConfig, bearer: Bearer, mut join: Join) -> Result<Admission, Refusal> {
    let token_id = match &bearer {
        Bearer::Unchecked => check_network_token(network, config, &join)?,
        Bearer::TunnelNode(node) => node.credential_id.clone(),
        Bearer::Pod(pod) => format!("pod:{}", pod.uid),
        Bearer::Login(login) => login.credential_id(),
        Bearer::Device(device) => device.credential_id.clone(),
    };
    let (routes, domains) = check_declarations(&join, config.ranges)
        .map_err(|error| Reason::BadRequest.because(format!("{:.512}", error.to_string())))?;
    let enrolments = if let Bearer::TunnelNode(node) = &bearer { node.enrolments.clone() } else { None };
    let of_node = if let Bearer::TunnelNode(node) = &bearer { Some(&node.grant) } else { None };
    let (labels, issuer) = match bearer {
        Bearer::Unchecked => (Some(labels_of_token(network, config, &join.labels, &routes)?), Issuer::Network),
        Bearer::TunnelNode(node) => {
            (node.apply_grant(&join.labels, &routes, config.allows_egress).ok(), Issuer::TunnelNode(node.name.clone()))
        }
        Bearer::Pod(pod) => {
            let labels = labels_of_pod(network, config, &pod, &join.pod_labels, &join.labels, &routes)?;
            join.name = shorten(&pod.name);
            (Some(labels), Issuer::Account(pod, join.pod_labels))
        }
        Bearer::Login(login) => {
            (Some(labels_of_login(config, &login, &join.labels, &routes)?), Issuer::Provider(login))
        }
        Bearer::Device(_) if !routes.is_empty() => return Err(Reason::NotAllowed.because("a device offers no routes")),
        Bearer::Device(device) => {
            join.name.clone_from(&device.listed.name);
            (Some(device.labels.clone()), Issuer::Device)
        }
    };
    let grant = of_node.cloned().or_else(|| grant_of(&issuer, config));
    let admission = Admission {
        allowed_routes: grant.and_then(|grant| grant.apply_domains(&domains).ok()).unwrap_or_default(),
        domains,
        capabilities: CAPABILITIES
            .into_iter()
            .filter(|known| join.capabilities.iter().any(|has| has == known))
            .collect(),
        network: network.to_owned(),
        network_tag: config.network_tag,
        ranges: config.ranges,
        token_id,
        key: join.public_key,
        name: join.name,
        labels: labels.unwrap_or_else(|| join.labels.clone()),
        declared: join.labels,
        issuer,
        enrolments,
        uses_routers: join.uses_routers,
        reports_flows: join.reports_flows,
        zone: join.zone,
        node_name: join.node_name,
        instance: join.instance,
        routes,
    };
    review(&admission, config).map(|()| admission)
}

/// Checks that an admission is still valid under the network's current settings.
pub fn review(admission: &Admission, config: &NetworkConfig) -> Result<(), Refusal> {
    let network = &admission.network;
    match &admission.issuer {
        Issuer::Network
            if admission.network_tag != config.network_tag || config.token_id.as_ref() != Some(&admission.token_id) =>
        {
            return Err(
                Reason::Revoked.because(format!("the token of network {network} has been revoked: get the new one"))
            );
        }
        Issuer::Network
            if labels_of_token(network, config, &admission.declared, &admission.routes)? != admission.labels =>
        {
            return Err(Reason::LabelsChanged.because(format!("the token of network {network} gives other labels now")));
        }
        Issuer::Account(pod, offered)
            if labels_of_pod(network, config, pod, offered, &admission.declared, &admission.routes)?
                != admission.labels =>
        {
            return Err(Reason::LabelsChanged.because(format!("network {network} gives this pod other labels now")));
        }
        Issuer::Provider(login)
            if labels_of_login(config, login, &admission.declared, &admission.routes)? != admission.labels =>
        {
            return Err(Reason::LabelsChanged.because(format!("network {network} gives this user other labels now")));
        }
        _ => {}
    }
    if !admission.domains.is_empty() && admission.tunnel_node().is_none() {
        review_domains(admission, &grant_of(&admission.issuer, config).unwrap_or_default())?;
    }
    if let Some(route) = admission.routes.iter().find(|route| is_default(**route) && !config.allows_egress) {
        let cure = "set its spec.egressGateway.enabled, or leave that --route out";
        return Err(
            Reason::NotAllowed.because(format!("network {network} allows no default route such as {route}: {cure}"))
        );
    }
    if let Some(missing) = config.required.iter().find(|needed| !admission.capabilities.contains(&needed.as_str())) {
        return Err(Reason::MissingCapability
            .because(format!("network {network} needs the capability {missing}: upgrade the agent")));
    }
    if admission.ranges != config.ranges || admission.network_tag != config.network_tag {
        return Err(Reason::AddressChanged.because(format!("network {network} is a new one, or has other ranges")));
    }
    Ok(())
}

/// Checks the names that a member routes. No credential allows any without saying so, since they capture others' traffic.
pub fn review_domains(admission: &Admission, grant: &Grant) -> Result<(), Refusal> {
    match grant.apply_domains(&admission.domains) {
        Ok(ranges) if ranges == admission.allowed_routes => Ok(()),
        Ok(_) => Err(Reason::LabelsChanged.because("its credential has other allowedRoutes now")),
        Err(error) => Err(Reason::NotAllowed.because(format!("its credential does not allow this join: {error}"))),
    }
}

/// Returns the grant that the network gives a member. A TunnelNode has its own.
fn grant_of(issuer: &Issuer, config: &NetworkConfig) -> Option<Grant> {
    match issuer {
        Issuer::Network => config.token_grant.clone(),
        Issuer::Account(pod, _) => Some(Account::find(&config.accounts, &pod.namespace, &pod.account)?.grant.clone()),
        Issuer::Provider(login) => login.provider_among(&config.providers).ok()?.grant_for(&login.claims).ok(),
        Issuer::TunnelNode(_) | Issuer::Device => None,
    }
}

fn labels_of_token(
    network: &str,
    config: &NetworkConfig,
    declared: &Labels,
    routes: &[IpNet],
) -> Result<Labels, Refusal> {
    // Default routes are not checked here, because `review` checks them for every kind of credential.
    let is_public_subnet = |route: &&IpNet| !is_default(**route) && !is_private(**route);
    if let Some(route) = routes.iter().find(is_public_subnet).filter(|_| !config.allows_egress) {
        let cure = "use a TunnelNode that has it in allowedRoutes, or set the network's spec.egressGateway.enabled";
        return Err(Reason::NotAllowed.because(format!(
            "the token of network {network} may offer only private ranges, and {route} is not one: {cure}"
        )));
    }
    let Some(grant) = &config.token_grant else { return Ok(declared.clone()) };
    grant.apply(declared, routes, config.allows_egress).map_err(|error| {
        Reason::NotAllowed.because(format!("spec.networkToken of network {network} does not allow this join: {error}"))
    })
}

fn labels_of_pod(
    network: &str,
    config: &NetworkConfig,
    pod: &Pod,
    offered: &Labels,
    declared: &Labels,
    routes: &[IpNet],
) -> Result<Labels, Refusal> {
    let account = format!("{}/{}", pod.namespace, pod.account);
    if config.gateway_account.as_ref() == Some(&account) && declared.is_empty() && routes.is_empty() {
        return Ok(labels::from_pairs([(labels::ROLE, labels::GATEWAY_ROLE)]));
    }
    let proxy = config.proxy_accounts.iter().find(|(own, _)| *own == account);
    if let Some((_, name)) = proxy.filter(|_| declared.is_empty() && routes.is_empty()) {
        return Ok(labels::from_pairs([(labels::ROLE, labels::PROXY_ROLE), (labels::PROXY, name)]));
    }
    let account = format!("ServiceAccount {account}");
    let Some(Account { grant, .. }) = Account::find(&config.accounts, &pod.namespace, &pod.account) else {
        let cure = "add it to the VPCNetwork's spec.serviceAccounts";
        return Err(Reason::BadCredential.because(format!("{account} may not join network {network}: {cure}")));
    };
    let wanted = grant.select(offered).into_iter().chain(declared.clone()).collect();
    let refuse =
        |error| Reason::NotAllowed.because(format!("the entry for {account} does not allow this join: {error}"));
    grant.apply(&wanted, routes, config.allows_egress).map_err(refuse)
}

fn labels_of_login(
    config: &NetworkConfig,
    login: &Login,
    declared: &Labels,
    routes: &[IpNet],
) -> Result<Labels, Refusal> {
    let (provider, user) = (login.provider_among(&config.providers)?, &login.user.name);
    if provider.name_in(&login.claims)? != *user {
        return Err(Reason::LabelsChanged.because("the identity provider has another usernameClaim now"));
    }
    let refuse = |error| Reason::NotAllowed.because(format!("the rules for {user:?} do not allow this join: {error}"));
    provider.grant_for(&login.claims)?.apply(declared, routes, config.allows_egress).map_err(refuse)
}

/// Validates the name, labels, topology, routes and domains that a join declares, and returns the last two.
fn check_declarations(join: &Join, ranges: Ranges) -> anyhow::Result<(Vec<IpNet>, Vec<DomainPattern>)> {
    ensure!(!join.name.is_empty(), "the member has no name: pass --name");
    parse_dns_label(&join.name)?;
    labels::check_declared(&join.labels)?;
    join.zone.as_deref().map(labels::parse_zone).transpose()?;
    join.node_name.as_deref().map(parse_dns_name).transpose()?;
    ensure!(join.routes.len() <= MAX_ROUTES, "{} routes are too many: the limit is {MAX_ROUTES}", join.routes.len());
    ensure!(join.domains.len() <= MAX_ROUTES, "{} domains are too many: the limit is {MAX_ROUTES}", join.domains.len());
    let routes = join.routes.iter().map(|route| ranges.check_route(route)).collect::<anyhow::Result<_>>()?;
    Ok((routes, join.domains.iter().map(|domain| domain.parse()).collect::<anyhow::Result<_>>()?))
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value, json};
    use vpc_auth::token::Token;

    use super::*;

    fn network(uid: &str, token_enabled: bool, ready: Option<&str>) -> Stored<VPCNetwork> {
        let id = Token::parse("secret".into()).unwrap().id();
        let status = ready.map(|ready| {
            json!({
                "overlayCIDR": "fd61:706f:7879:0:100::/72", "domain": "red.z", "requiredCapabilities": [PEER_REMOVAL], "credentials": {"id": id},
                "conditions": [{"type": "Ready", "status": ready}],
            })
        });
        let spec = json!({"networkToken": {"enabled": token_enabled}});
        from_value(json!({"metadata": {"name": "red", "uid": uid}, "spec": spec, "status": status})).unwrap()
    }

    pub fn served() -> NetworkConfig {
        config(&network("1", true, Some("True")), None, None).unwrap()
    }

    pub fn join(changes: Value) -> Result<Admission, Refusal> {
        join_under(&served(), changes)
    }

    fn join_under(config: &NetworkConfig, changes: Value) -> Result<Admission, Refusal> {
        let mut join = json!({
            "credential": {"kind": "NetworkToken", "token": "secret"}, "publicKey": PublicKey([1; 32]), "proof": "",
            "name": "web", "capabilities": [PEER_REMOVAL, "later"],
        });
        join.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        admit("red", config, Bearer::Unchecked, from_value(join).unwrap())
    }

    #[test]
    fn each_bad_join_has_its_reason() {
        assert_eq!(join(json!({"routes": ["FD00:0::/64"]})).unwrap().routes[0].to_string(), "fd00::/64");
        let cases = [
            (json!({"credential": {"kind": "NetworkToken", "token": "wrong"}}), Reason::BadCredential),
            (json!({"credential": {"kind": "NetworkToken"}}), Reason::BadCredential),
            (json!({"credential": {"kind": "Later", "token": "secret"}}), Reason::MissingCapability),
            (json!({"capabilities": []}), Reason::MissingCapability),
            (json!({"name": ""}), Reason::BadRequest),
            (json!({"name": "x".repeat(9000)}), Reason::BadRequest),
            (json!({"labels": {"vpc.apoxy.dev/network": "blue"}}), Reason::BadRequest),
            (json!({"zone": "a b"}), Reason::BadRequest),
            (json!({"nodeName": "A"}), Reason::BadRequest),
            (json!({"routes": ["nonsense"]}), Reason::BadRequest),
            (json!({"routes": ["::/0"]}), Reason::NotAllowed),
            (json!({"routes": ["0.0.0.0/1"]}), Reason::NotAllowed),
            (json!({"routes": ["2001:db8::/32"]}), Reason::NotAllowed),
            (json!({"routes": ["198.19.1.0/24"]}), Reason::BadRequest),
            (json!({"routes": vec!["10.0.0.0/8"; MAX_ROUTES + 1]}), Reason::BadRequest),
        ];
        for (changes, reason) in cases {
            let refusal = join(changes).unwrap_err();
            assert_eq!(refusal.reason, reason, "{refusal}");
            assert!(refusal.message.len() <= 512);
        }
    }

    #[test]
    fn the_token_grants_what_is_set_or_else_all_in_an_open_network_and_nothing_in_a_closed_one() {
        let under = |action: &str, token: Value| {
            let spec = json!({"defaultAction": action, "networkToken": token});
            let network: VPCNetwork = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
            let config = NetworkConfig { token_grant: network.token_grant(), ..served() };
            let joins = [json!({}), json!({"labels": {"app": "db"}}), json!({"routes": ["10.1.0.0/16"]})];
            joins.map(|changes| join_under(&config, changes).is_ok())
        };
        assert_eq!(under("Allow", json!({"enabled": true})), [true, true, true]);
        assert_eq!(under("Deny", json!({})), [true, false, false]);
        assert_eq!(under("Allow", json!({"allowedLabels": {}})), [true, false, false]);
        assert_eq!(under("Allow", json!({"allowedRoutes": ["10.0.0.0/8"]})), [true, false, true]);
        assert_eq!(under("Deny", json!({"allowedLabels": {"app": ["db"]}})), [true, true, false]);
    }

    #[test]
    fn a_pod_gets_the_labels_that_its_closest_entry_allows_for_as_long_as_it_does() {
        let with = |accounts: Value| NetworkConfig { accounts: from_value(accounts).unwrap(), ..served() };
        let config = with(json!([
            {"namespace": "shop", "labels": {"team": "any"}},
            {"namespace": "shop", "name": "web", "labels": {"team": "web"}, "allowedLabels": {"app": ["*"], "tier": ["a"]}},
        ]));
        let admit = |namespace: &str, account: &str| {
            let pod =
                Pod { namespace: namespace.into(), account: account.into(), name: "web.1".into(), uid: "u".into() };
            let join = json!({
                "credential": {"kind": "ServiceAccount"}, "publicKey": PublicKey([1; 32]), "proof": "", "name": "other",
                "podLabels": {"app": "web", "tier": "b", "team": "db", "hash": "1", labels::NETWORK: "red"},
                "capabilities": [PEER_REMOVAL],
            });
            admit("red", &config, Bearer::Pod(pod), from_value(join).unwrap())
        };
        let admission = admit("shop", "web").unwrap();
        assert_eq!(admission.labels, labels::from_pairs([("app", "web"), ("team", "web")]));
        assert_eq!(admission.dns_names(), ["web.1.shop.pod"]);
        assert_eq!(admit("shop", "batch").unwrap().labels, labels::from_pairs([("team", "any")]));
        assert!(admit("other", "web").unwrap_err().message.starts_with("ServiceAccount other/web may not join"));
        assert_eq!(
            review(&admission, &with(json!([{"namespace": "shop"}]))).unwrap_err().reason,
            Reason::LabelsChanged
        );
        assert!(review(&admission, &with(json!([]))).unwrap_err().reason.ends_membership());
    }

    #[test]
    fn a_lost_status_keeps_members_but_does_not_shield_them_from_revocation() {
        let admission = join(json!({})).unwrap();
        let outcome = |network| {
            config(&network, None, Some(&served())).and_then(|config| review(&admission, &config)).map_err(|r| r.reason)
        };
        assert_eq!(outcome(network("1", true, None)), Ok(()));
        assert_eq!(outcome(network("1", false, None)), Err(Reason::Revoked));
        assert_eq!(outcome(network("2", true, None)), Err(Reason::NetworkNotReady));
        assert_eq!(outcome(network("2", true, Some("True"))), Err(Reason::Revoked));
        assert_eq!(outcome(network("1", true, Some("False"))), Err(Reason::NetworkNotReady));
    }
}
