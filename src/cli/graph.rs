//! Implements `kubectl vpc graph`. Vertices get generated IDs, so user input appears only as escaped label text.

use std::collections::{BTreeSet, HashMap};

use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{network::VPCNetwork, policy::VPCPolicy, selector::Selector};
use vpc_command_line::output::{self, Line, Report, harmless, list};
use vpc_types::names::parse_dns_label;

use super::{
    member::{MemberSummary, pairs},
    problem::Health,
    session::Session,
    snapshot::Snapshot,
};

#[derive(clap::Args)]
pub struct Options {
    /// Only this VPCNetwork
    #[arg(value_parser = parse_dns_label)]
    network: Option<String>,
    /// The language to print it in
    #[arg(long, default_value = "mermaid", value_name = "LANGUAGE")]
    format: Language,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Language {
    Mermaid,
    Dot,
}

#[derive(Default, Serialize)]
struct Graph {
    networks: Vec<String>,
    nodes: Vec<Node>,
    edges: BTreeSet<Edge>,
    #[serde(skip)]
    ids: HashMap<(Kind, Option<String>, String), usize>,
}

#[derive(Serialize)]
struct Node {
    id: usize,
    kind: Kind,
    /// This is `None` for a relay.
    network: Option<String>,
    name: String,
    detail: String,
    ready: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
enum Kind {
    Relay,
    Member,
    Service,
    Policy,
    Range,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Edge {
    from: usize,
    to: usize,
    relation: &'static str,
}

pub async fn run(session: &Session, options: &Options) -> anyhow::Result<bool> {
    let snapshot = Snapshot::read(&session.cluster).await?;
    let networks = match &options.network {
        Some(name) => std::slice::from_ref(snapshot.network(name)?),
        None => &snapshot.networks,
    };
    let graph = Graph::of(&snapshot, networks);
    match (session.format, options.format) {
        (Some(_), _) | (None, Language::Mermaid) => session.print(&graph),
        (None, Language::Dot) => output::write(&graph.dot()),
    }
    .map(|()| true)
}

impl Graph {
    fn of(snapshot: &Snapshot, networks: &[VPCNetwork]) -> Self {
        let mut graph = Self { networks: networks.iter().map(ResourceExt::name_any).collect(), ..Self::default() };
        for relay in &snapshot.relays {
            graph.add(Kind::Relay, None, &relay.name_any(), list(&relay.spec.addresses), relay.is_ready());
        }
        networks.iter().for_each(|network| graph.add_network(snapshot, &network.name_any()));
        graph
    }

    fn add_network(&mut self, snapshot: &Snapshot, network: &str) {
        for member in snapshot.members_of(network) {
            let id = self.member(member);
            for relay in member.relays() {
                let relay = self.add(Kind::Relay, None, relay, String::new(), false);
                self.connect(id, relay, "via");
            }
            for route in &member.routes {
                let range = self.add(Kind::Range, Some(network), &route.to_string(), String::new(), true);
                self.connect(id, range, "routes");
            }
        }
        for service in snapshot.services_of(network) {
            let detail = service.spec.service_ref.as_ref().map(|wanted| format!("Service {}", wanted.key()));
            let detail = detail.or_else(|| service.status.as_ref()?.dns_name.clone()).unwrap_or_default();
            let id = self.add(Kind::Service, Some(network), &service.name_any(), detail, Health::of(service).ready);
            for member in snapshot.carriers_of(service) {
                let member = self.member(member);
                self.connect(id, member, if service.spec.service_ref.is_some() { "through" } else { "selects" });
            }
        }
        snapshot.policies_of(network).for_each(|policy| self.add_policy(snapshot, policy));
    }

    fn add_policy(&mut self, snapshot: &Snapshot, policy: &VPCPolicy) {
        let network = policy.network();
        let id = self.add(Kind::Policy, Some(network), &policy.name_any(), String::new(), Health::of(policy).ready);
        let selected = |graph: &mut Self, selector: &Selector| -> Vec<_> {
            let members = snapshot.members_of(network);
            let members = members.filter(|member| vpc_policy::selects(selector, &member.tunnels[0].policy_labels()));
            members.map(|member| graph.member(member)).collect()
        };
        for source in &policy.spec.from {
            selected(self, &source.selector).into_iter().for_each(|member| self.connect(member, id, "from"));
        }
        for target in &policy.spec.to {
            let mut targets = target.selector.as_ref().map(|selector| selected(self, selector)).unwrap_or_default();
            targets.extend(
                target.service.iter().map(|name| self.add(Kind::Service, Some(network), name, String::new(), false)),
            );
            targets.extend(
                target.cidr.iter().map(|range| self.add(Kind::Range, Some(network), range, String::new(), true)),
            );
            targets.into_iter().for_each(|target| self.connect(id, target, "allows"));
        }
    }

    /// Adds a member's vertex. It is keyed by the Tunnel's name, since two members may have the same name.
    fn member(&mut self, member: &MemberSummary) -> usize {
        let (tunnel, detail) = (member.tunnels[0].name_any(), pairs(&member.own_labels()));
        let id = self.add(Kind::Member, Some(&member.network), &tunnel, detail, member.problems.is_empty());
        self.nodes[id].name.clone_from(&member.name);
        id
    }

    /// Adds a vertex and returns its ID. An existing vertex is left unchanged.
    fn add(&mut self, kind: Kind, network: Option<&str>, name: &str, detail: String, ready: bool) -> usize {
        let (network, name) = (network.map(str::to_owned), name.to_owned());
        *self.ids.entry((kind, network.clone(), name.clone())).or_insert_with(|| {
            self.nodes.push(Node { id: self.nodes.len(), kind, network, name, detail, ready });
            self.nodes.len() - 1
        })
    }

    fn connect(&mut self, from: usize, to: usize, relation: &'static str) {
        self.edges.insert(Edge { from, to, relation });
    }

    fn mermaid(&self) -> String {
        let node = |node: &Node| {
            let (open, close) = match node.kind {
                Kind::Relay => ("{{", "}}"),
                Kind::Member => ("[", "]"),
                Kind::Service => ("([", "])"),
                Kind::Policy => ("[[", "]]"),
                Kind::Range => ("[/", "/]"),
            };
            let class = if node.ready { "" } else { ":::unready" };
            format!("n{}{open}\"{}\"{close}{class}", node.id, node.text(mermaid_text, "<br>"))
        };
        let open = |number, name: &str| format!("subgraph net{number}[\"network {}\"]", mermaid_text(name));
        let edge = |Edge { from, to, relation }: &Edge| format!("n{from} -->|{relation}| n{to}");
        format!(
            "flowchart LR\n{}  classDef unready stroke:red,stroke-dasharray:4\n",
            self.body(open, "end", node, edge)
        )
    }

    fn dot(&self) -> String {
        let node = |node: &Node| {
            let shape = match node.kind {
                Kind::Relay => "hexagon",
                Kind::Member => "box",
                Kind::Service => "ellipse",
                Kind::Policy => "note",
                Kind::Range => "parallelogram",
            };
            let style = if node.ready { "" } else { ", color=red, style=dashed" };
            format!("n{} [label=\"{}\", shape={shape}{style}];", node.id, node.text(dot_text, "\\n"))
        };
        let open = |number, name: &str| format!("subgraph cluster_{number} {{ label=\"network {}\";", dot_text(name));
        let edge = |Edge { from, to, relation }: &Edge| format!("n{from} -> n{to} [label=\"{relation}\"];");
        format!("digraph vpc {{\n  rankdir=LR;\n{}}}\n", self.body(open, "}", node, edge))
    }

    fn body(
        &self,
        open: impl Fn(usize, &str) -> String,
        close: &str,
        node: impl Fn(&Node) -> String,
        edge: impl Fn(&Edge) -> String,
    ) -> String {
        let within = |network| self.nodes.iter().filter(move |node| node.network.as_ref() == network).map(&node);
        let mut lines: Vec<_> = within(None).collect();
        for (number, network) in self.networks.iter().enumerate() {
            lines.push(open(number, network));
            lines.extend(within(Some(network)).map(|line| format!("  {line}")));
            lines.push(close.to_owned());
        }
        lines.into_iter().chain(self.edges.iter().map(edge)).map(|line| format!("  {line}\n")).collect()
    }
}

impl Report for Graph {
    fn lines(&self) -> Vec<Line> {
        self.mermaid().lines().map(Line::new).collect()
    }
}

impl Node {
    fn text(&self, escape: fn(&str) -> String, line_break: &str) -> String {
        let title = match self.kind {
            Kind::Relay => "relay ",
            Kind::Service => "service ",
            Kind::Policy => "policy ",
            Kind::Member | Kind::Range => "",
        };
        let detail =
            if self.detail.is_empty() { String::new() } else { format!("{line_break}{}", escape(&self.detail)) };
        format!("{title}{}{detail}", escape(&self.name))
    }
}

/// Escapes all but a few safe characters, because Mermaid interprets HTML, Markdown, icons and directives even inside
/// quotes.
fn mermaid_text(text: &str) -> String {
    let escape = |c: char| {
        if c.is_ascii_alphanumeric() || " .,-/=".contains(c) { c.to_string() } else { format!("#{};", u32::from(c)) }
    };
    harmless(text).chars().map(escape).collect()
}

fn dot_text(text: &str) -> String {
    harmless(text).replace('&', "&amp;").replace('\\', "\\\\").replace('"', "\\\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_inside_its_label() {
        let mut graph = Graph::default();
        graph.add(Kind::Member, None, "a\"]\n<b>&%%{`\\", "x_#1;".into(), true);
        assert_eq!(
            graph.mermaid().lines().nth(1),
            Some(r##"  n0["a#34;#93;#92;n#60;b#62;#38;#37;#37;#123;#96;#92;<br>x#95;#35;1#59;"]"##)
        );
        assert_eq!(graph.dot().lines().nth(2), Some(r#"  n0 [label="a\"]\\n<b>&amp;%%{`\\\nx_#1;", shape=box];"#));
    }
}
