//! Implements `kubectl vpc flows`, which merges the relays' recent flow events.

pub mod collector;
pub mod event;
pub mod filter;

use std::time::Duration;

use anyhow::bail;
use bytesize::ByteSize;
use kube::ResourceExt;
use vpc_api::{network::VPCNetwork, relay::Relay};
use vpc_command_line::output::{self, Format, harmless, list};
use vpc_protocol::{
    audit::{Flow, Gap, Verdict},
    flows::Phase,
};
use vpc_runtime::logging::LogOnce;
use vpc_types::names::parse_dns_label;

use self::{
    collector::Collector,
    event::{Body, Event, name_of},
    filter::Filter,
};
use crate::session::Session;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// Only this VPCNetwork
    #[arg(long, value_parser = parse_dns_label)]
    network: Option<String>,
    /// Keep printing new events, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    /// Only from this user, pod (NAMESPACE/POD), device, TunnelNode, member's name, address, range or label (KEY=VALUE)
    #[arg(long, value_name = "WHO")]
    from: Option<String>,
    /// Only to this service or host name, or to what --from takes; :PORT may follow
    #[arg(long, value_name = "WHAT")]
    to: Option<String>,
    /// Only what was refused
    #[arg(long)]
    denied: bool,
}

pub async fn run(session: &Session, options: &Options) -> anyhow::Result<bool> {
    let Options { network, follow, from, to, denied } = options;
    let networks = match network {
        Some(name) => vec![session.get::<VPCNetwork>(name).await?],
        None => session.all().await?,
    };
    if !networks.iter().any(VPCNetwork::has_flow_logs) {
        let name = if let [only] = &networks[..] { only.name_any() } else { "NETWORK".to_owned() };
        output::note(&format!("flow logs are off: {}", command_to_enable(&name)));
    }
    // Without the right to list services, they are still found by their own names.
    let services = if to.is_some() { session.all().await.unwrap_or_default() } else { Vec::new() };
    let mut filter = Filter::new(from.as_deref(), to.as_deref(), &services)?;
    (filter.network, filter.only_denied) = (network.clone(), *denied);
    let (mut collector, mut relays) = (Collector::new(session.namespace().await), session.all::<Relay>().await?);
    let (mut log_once, mut is_first) = (LogOnce::default(), true);
    loop {
        let (events, problems) = match collector.fetch(&session.cluster, &relays).await {
            Ok(fetched) => fetched,
            Err(error) if is_first => bail!(error),
            Err(error) => (Vec::new(), vec![format!("{error:#}")]),
        };
        let shown = Vec::from_iter(events.iter().filter(|event| filter.admits(event)));
        output::write(&shown.iter().map(|event| render(event, session.format)).collect::<anyhow::Result<String>>()?)?;
        problems.iter().for_each(|problem| log_once.raise(&harmless(problem)));
        if !follow {
            if shown.is_empty() {
                output::note("no recent flow matches; an event comes a few seconds after its connection starts");
            }
            let since = collector.complete_since.unwrap_or_default();
            output::note(&format!("the relays have all events since {since:.0} in memory, and their log has the rest"));
            return Ok(true);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        // Without the API, the relays that are known may still answer.
        (relays, is_first) = (session.all().await.unwrap_or(relays), false);
    }
}

pub fn command_to_enable(network: &str) -> String {
    format!(r#"kubectl patch vpcnetwork {network} --type merge -p '{{"spec":{{"flowLogs":{{"enabled":true}}}}}}'"#)
}

fn render(event: &Event, format: Option<Format>) -> anyhow::Result<String> {
    Ok(match format {
        Some(Format::Json) => serde_json::to_string(event)? + "\n",
        Some(Format::Yaml) => format!("---\n{}", output::yaml(event)?),
        None => {
            let columns = match &event.body {
                Body::Flow(flow) => columns_of(flow),
                Body::Gap(gap) => vec!["gap    ".to_owned(), describe_gap(gap)],
            };
            let columns = Vec::from_iter(columns.into_iter().filter(|column| !column.is_empty())).join("  ");
            format!("{:.0}  {}\n", event.time, harmless(&columns))
        }
    })
}

fn columns_of(flow: &Flow) -> Vec<String> {
    let titled = |title: &str, names: String| if names.is_empty() { names } else { format!("{title} {names}") };
    let (sent, received) = (ByteSize(flow.bytes.sent), ByteSize(flow.bytes.received));
    let state = match flow.phase {
        Phase::Start => "started".to_owned(),
        Phase::Update => format!("open, sent {sent}, received {received}"),
        Phase::End => format!("ended, sent {sent}, received {received}"),
        Phase::Attempt => String::new(),
        Phase::Lookup => "no policy joins them".to_owned(),
    };
    vec![
        if flow.verdict == Verdict::Allowed { "allowed" } else { "denied " }.to_owned(),
        flow.network.clone(),
        format!("{} → {}", name_of(&flow.from), event::destination_of(flow)),
        event::port_of(flow),
        titled("via", list(flow.via.iter().map(name_of))),
        titled("by", list(&flow.policies)),
        state,
        if flow.verified { "" } else { "(unverified)" }.to_owned(),
    ]
}

pub fn describe_gap(Gap { dropped, member, peer, message, .. }: &Gap) -> String {
    let count = dropped.map_or("events".to_owned(), |dropped| output::count(dropped as usize, "event"));
    let [member, peer] = [("at", member), ("with", peer)]
        .map(|(word, end)| end.as_ref().map(|end| format!(" {word} {}", name_of(end))).unwrap_or_default());
    format!("{count} missing{member}{peer}: {message}")
}
