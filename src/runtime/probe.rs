//! Implements `vpc-dataplane ready`, an exec probe. The kubelet copies an exec probe's output into the pod's Events,
//! but not the body of an HTTP probe.

use std::{process::ExitCode, time::Duration};

use axum::body::{Body, to_bytes};
use tokio::time::{Instant, sleep, timeout};
use vpc_command_line::flags::parse_duration;
use vpc_types::names::HostPort;

use super::http_client::{self, Reply};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(25);
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// A manager's --health-addr, or the --admin-addr of any other role
    #[arg(value_name = "HOST:PORT")]
    address: HostPort,
    /// How long to keep asking
    #[arg(long, env = "VPC_WAIT", default_value = "0s", value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
}

pub fn run(options: &Options) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(|error| error.to_string()).and_then(|runtime| runtime.block_on(wait_for(options)));
    println!("{}", outcome.as_ref().map_or_else(|problem| problem.trim(), |()| "ready"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn wait_for(Options { address, wait }: &Options) -> Result<(), String> {
    let deadline = Instant::now() + *wait;
    loop {
        let problem = match timeout(ATTEMPT_TIMEOUT, get(address, "/readyz")).await {
            Ok(Ok((200, _))) => return Ok(()),
            Ok(Ok((503, body))) => body,
            Ok(Ok(_)) => format!("{address} does not serve /readyz"),
            Ok(Err(error)) => format!("cannot ask {address}: {error}"),
            Err(_) => format!("{address} does not answer"),
        };
        if Instant::now() >= deadline {
            return Err(problem);
        }
        sleep(PAUSE).await;
    }
}

/// Returns the status code and the body.
async fn get(address: &HostPort, path: &str) -> anyhow::Result<(u16, String)> {
    let Reply { response, connection: _connection } = http_client::get(address, path).await?;
    let status = response.status().as_u16();
    let body = to_bytes(Body::new(response.into_body()), MAX_BODY_BYTES).await?;
    Ok((status, String::from_utf8_lossy(&body).into_owned()))
}
