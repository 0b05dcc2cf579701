//! A copy of etcd's data after `helm install`. A full run creates it once, which cuts each scenario's startup time by a
//! third.

use std::{env, path::Path, process::Command};

use tempfile::TempDir;

use super::{
    cluster::Cluster,
    process::run,
    sandbox::{self, scratch},
};

/// The environment variable that names the template's folder.
pub const VARIABLE: &str = "E2E_TEMPLATE";
pub const SCENARIO: crate::Scenario = ("template", write);

/// Creates the template. If that fails, each scenario installs the chart itself and reports the error.
pub fn make() -> Option<TempDir> {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).ok()?;
    let output = sandbox::command(SCENARIO.0).env(VARIABLE, folder.path()).output().ok()?;
    output.status.success().then_some(folder)
}

/// Copies the template, if there is one, and returns whether the next cluster starts with the chart installed.
pub fn copy_in() -> bool {
    env::var_os(VARIABLE).inspect(|folder| copy(Path::new(folder), &scratch())).is_some()
}

fn write() {
    let mut cluster = Cluster::start();
    cluster.install_chart();
    cluster.api_server.kill();
    cluster.etcd.kill();
    copy(&scratch(), Path::new(&env::var_os(VARIABLE).unwrap()));
}

fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").args(["-R", "--sparse=always"]).arg(from.join("etcd")).arg(to));
}
