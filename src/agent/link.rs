//! Starts from a link: fetches the CA that it names, logs in if need be, and remembers the flags for later starts.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use vpc_command_line::{output::list, state_home};
use vpc_runtime::admin::Readiness;
use vpc_types::join_link::JoinLink;

use super::{
    Config, TokenFile, control,
    login::{self, Flow, relays::Relays, stored::Login},
    state::{self, State},
};

pub const CA_FILE: &str = "link-ca.crt";
const START_FILE: &str = "link.json";

pub struct Start {
    pub link: JoinLink,
    /// The flags to remember, unless this start repeats an earlier one.
    pub flags: Option<Vec<String>>,
    pub flow: Option<Flow>,
}

/// The last start with `--join`.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    pub link: String,
    pub flags: Vec<String>,
}

/// Finds the one state directory that has joined with a link.
pub fn find(state_dir: Option<&Path>, network: Option<&str>) -> anyhow::Result<Option<(PathBuf, Remembered)>> {
    let home = state_dir.map(Path::to_owned).or_else(state_home::of_this_user);
    let mut found = Vec::new();
    for folder in
        home.iter().flat_map(|home| state_home::with_subfolders(home)).filter(|it| it.join(START_FILE).exists())
    {
        let Some(start) = Remembered::read(&folder)? else { continue };
        let own = start.link.parse::<JoinLink>()?.network;
        found.extend(network.is_none_or(|wanted| wanted == own).then_some((own, folder, start)));
    }
    if found.len() > 1 {
        let places = found.iter().map(|(network, folder, _)| format!("{network} in {}", folder.display()));
        bail!(
            "this host has joined several networks ({}): pass --network, or delete a folder that is not needed",
            list(places)
        );
    }
    Ok(found.pop().map(|(_, folder, start)| (folder, start)))
}

impl Remembered {
    fn read(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        state::read_json(state_dir, START_FILE, "pass --join again")
    }
}

pub async fn prepare(
    Start { link, flags, flow }: &Start,
    config: &Config,
    readiness: &Readiness,
) -> anyhow::Result<()> {
    let dir = config.state_dir()?;
    let mut state = State::open(&dir)?;
    let relays = Relays::new(&dir, &config.relays);
    let earlier = Remembered::read(&dir).ok().flatten().and_then(|earlier| earlier.link.parse::<JoinLink>().ok());
    let is_same_ca = earlier.as_ref().is_some_and(|earlier| earlier.fingerprints == link.fingerprints);
    if !is_same_ca || !dir.join(CA_FILE).exists() {
        let report = |problem: &str| readiness.wait(control::TOPIC, problem);
        let bundle = relays.await_authorities(&link.fingerprints, report).await;
        // Either link may be forged, so neither may have its CA trusted or get the other's tokens.
        if earlier.iter().flat_map(|it| &it.fingerprints).any(|old| !link.fingerprints.contains(old)) {
            state.set_trust(state.trust().only_revocations(), &bundle)?;
        }
        if !is_same_ca {
            state::remove(&dir, START_FILE).and_then(|()| Login::delete(&dir))?;
        }
        state::write(&dir, CA_FILE, &bundle).context("cannot store the CA")?;
    }
    if let TokenFile::Login(_) = config.credential_files.token {
        readiness.wait(control::TOPIC, "a login");
        // A login is bound to the member's key, so that must exist first.
        state.key()?;
        let is_same = earlier.is_some_and(|it| (&it.network, &it.provider) == (&link.network, &link.provider));
        login::ensure(&dir, link, &relays, *flow, is_same)
            .await
            .map_err(|error| config.explain_closed_routes(error))?;
    }
    // This comes last, so that a link with a mistyped network or provider replaces nothing.
    let Some(flags) = flags.clone() else { return Ok(()) };
    let start = serde_json::to_string(&Remembered { link: link.to_string(), flags })?;
    state::write(&dir, START_FILE, &start).context("cannot store the link")
}
