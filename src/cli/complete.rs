//! Provides shell completion: scripts for `kubectl-vpc`, and replies to kubectl, which runs `kubectl_complete-vpc` to
//! complete `kubectl vpc`.

use std::{env, path::Path, time::Duration};

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use kube::ResourceExt;
use tokio::time::timeout;
use vpc_api::{device::VPCDevice, network::VPCNetwork, service::VPCService, tunnel_node::TunnelNode};
use vpc_command_line::output;
use vpc_k8s::objects::Kind;
use vpc_types::names::is_dns_name;

use super::{
    Plugin,
    session::{Options, Session},
    snapshot::Snapshot,
};

/// The lookup timeout is short because a user is waiting at the prompt.
const TIMEOUT: Duration = Duration::from_secs(3);
/// These are Cobra's completion directives, which kubectl passes to the shell.
const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";

#[derive(Debug, PartialEq)]
enum Expected {
    OneOf(Vec<String>),
    /// An argument's value is expected. The string is its placeholder, such as `NETWORK`.
    Value(String),
}

pub fn print_script(shell: Shell) -> anyhow::Result<bool> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Plugin::command(), "kubectl-vpc", &mut script);
    // clap_complete's bash script encodes the hyphen in our name in two ways, which breaks completing subcommand flags.
    output::write(&String::from_utf8(script)?.replace("kubectl__subcmd__vpc", "kubectl__vpc")).map(|()| true)
}

pub fn is_asked_by_kubectl() -> bool {
    env::args_os().next().is_some_and(|own| Path::new(&own).with_extension("").ends_with("kubectl_complete-vpc"))
}

/// Prints the completions for the last of `words`, which is the one being typed.
pub async fn answer_kubectl(mut words: Vec<String>) -> anyhow::Result<bool> {
    let typed = words.pop().unwrap_or_default();
    // For `--flag=value` only the value is completed, because the shell puts the flag back in front of it.
    let typed = match typed.split_once('=').filter(|_| typed.starts_with('-')) {
        Some((flag, value)) => {
            words.push(flag.to_owned());
            value
        }
        None => &typed,
    };
    let (offers, directive) = match expected(&words, typed) {
        Expected::OneOf(offers) => (offers, OFFER_NO_FILES),
        Expected::Value(placeholder) if ["FILE", "DIR"].contains(&placeholder.as_str()) => (Vec::new(), OFFER_FILES),
        Expected::Value(placeholder) => {
            let names = timeout(TIMEOUT, names_for(&placeholder, &words)).await.ok().and_then(Result::ok);
            (names.unwrap_or_default(), OFFER_NO_FILES)
        }
    };
    let offers: String =
        offers.iter().filter(|offer| offer.starts_with(typed)).map(|offer| format!("{offer}\n")).collect();
    output::write(&format!("{offers}{directive}\n")).map(|()| true)
}

fn expected(words: &[String], typed: &str) -> Expected {
    let mut plugin = Plugin::command().disable_help_subcommand(true);
    plugin.build();
    let (mut command, mut awaiting, mut positionals): (&Command, Option<&Arg>, _) = (&plugin, None, 0);
    for word in words {
        match (awaiting.take(), command.find_subcommand(word)) {
            (Some(_), _) => {}
            (None, Some(subcommand)) => command = subcommand,
            _ if word.starts_with('-') => {
                awaiting = command
                    .get_arguments()
                    .find(|flag| flag.get_action().takes_values() && spellings(flag).any(|it| it == *word));
            }
            _ => positionals += 1,
        }
    }
    if awaiting.is_none() && typed.starts_with('-') {
        return Expected::OneOf(command.get_arguments().filter_map(|flag| spellings(flag).next()).collect());
    }
    match awaiting.or_else(|| command.get_positionals().nth(positionals)) {
        None => Expected::OneOf(command.get_subcommands().map(|subcommand| subcommand.get_name().to_owned()).collect()),
        Some(argument) => match &argument.get_possible_values()[..] {
            [] => Expected::Value(argument.get_value_names().into_iter().flatten().map(ToString::to_string).collect()),
            values => Expected::OneOf(values.iter().map(|value| value.get_name().to_owned()).collect()),
        },
    }
}

fn spellings(flag: &Arg) -> impl Iterator<Item = String> {
    flag.get_long().map(|long| format!("--{long}")).into_iter().chain(flag.get_short().map(|short| format!("-{short}")))
}

async fn names_for(placeholder: &str, words: &[String]) -> anyhow::Result<Vec<String>> {
    async fn names<K: Kind>(session: Session) -> anyhow::Result<Vec<String>> {
        Ok(session.cluster.everywhere::<K>().list().await?.iter().map(ResourceExt::name_any).collect())
    }
    let mut options = Options::default();
    (options.kubeconfig, options.context) =
        (value_of("--kubeconfig", words).map(Into::into), value_of("--context", words));
    let session = Session::open(&options);
    let mut names = match placeholder {
        "NETWORK" => names::<VPCNetwork>(session.await?).await?,
        "SERVICE" => names::<VPCService>(session.await?).await?,
        "DEVICE" => names::<VPCDevice>(session.await?).await?,
        "TUNNELNODE" => names::<TunnelNode>(session.await?).await?,
        "NAME" if words.last().is_some_and(|flag| flag != "--member") => Vec::new(),
        "FROM" | "NAME" => {
            Snapshot::read(&session.await?.cluster).await?.members.into_iter().map(|member| member.name).collect()
        }
        _ => Vec::new(),
    };
    // The names are inserted into a command line, so only DNS names are safe to offer.
    names.retain(|name| is_dns_name(name));
    Ok(names)
}

fn value_of(flag: &str, words: &[String]) -> Option<String> {
    let joined = words.iter().find_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
    joined.or_else(|| words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1].as_str())).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_comes_next_follows_from_the_words_so_far() {
        let after =
            |line: &str, typed| expected(&line.split_whitespace().map(str::to_owned).collect::<Vec<_>>(), typed);
        let offers = |line, typed, word: &str| matches!(after(line, typed), Expected::OneOf(all) if all.iter().any(|it| it == word));
        assert!(
            offers("", "", "can-reach") && offers("--context status", "", "status") && offers("status -o", "", "yaml")
        );
        assert!(offers("join red", "--", "--label") && offers("why", "-", "--context"));
        assert_eq!(after("status --watch --context=a", ""), Expected::Value("NETWORK".into()));
        assert_eq!(after("can-reach --network red a", ""), Expected::Value("TO:PORT".into()));
        assert_eq!(after("why web", ""), Expected::OneOf(Vec::new()));
    }
}
