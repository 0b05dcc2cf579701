//! Replaces the roles that exist only on Linux. Each takes any flags, so that the user learns the real reason.

use std::ffi::OsString;

#[derive(clap::Args)]
pub struct Options {
    #[arg(hide = true, allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub async fn run(_: Options) -> anyhow::Result<()> {
    anyhow::bail!(
        "this role needs Linux: here, only `vpc-dataplane agent --userspace`, `status`, `ping` and `ready` run"
    )
}

pub async fn remove_finalizers() -> anyhow::Result<()> {
    anyhow::bail!("vpc-manager needs Linux: run this command from its image")
}

pub async fn clean_up(_network: &str) -> anyhow::Result<()> {
    anyhow::bail!("`cleanup` needs Linux: here, an agent changes nothing on the host")
}
