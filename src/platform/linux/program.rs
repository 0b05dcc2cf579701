//! Runs the host's own programs, such as `resolvectl` and `iptables`.

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Finds a program in PATH or in the system directories, which `sudo` and cron may leave out of PATH.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin", "/sbin", "/usr/bin", "/bin"].map(PathBuf::from));
    folders.map(|folder| folder.join(name)).find(|file| file.is_absolute() && Path::is_file(file))
}

/// Runs a program and returns its standard output. No shell interprets the arguments.
pub async fn run(name: &str, arguments: &[impl AsRef<str>], input: &str) -> anyhow::Result<String> {
    let mut command = Command::new(find(name).with_context(|| format!("{name} is not installed"))?);
    command.args(arguments.iter().map(AsRef::as_ref)).env("LC_ALL", "C").kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let finish = async {
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A program that reads no input may have exited already, so a failed write is ignored.
            stdin.write_all(input.as_bytes()).await.ok();
        }
        child.wait_with_output().await
    };
    let output = timeout(TIMEOUT, finish).await.ok().with_context(|| format!("{name} hangs"))?;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    ensure!(
        output.status.success(),
        "{name}: {:.300}",
        String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
