//! Provides what every role's process needs: logs, metrics, health endpoints and task supervision.

pub mod admin;
pub mod http_client;
pub mod in_progress;
pub mod logging;
pub mod metrics;
pub mod probe;
pub mod retry;
pub mod tasks;

use std::process::ExitCode;

use vpc_command_line::variables;
use vpc_platform::process;

/// Runs a role until it ends. A failure is logged as one line and gives exit code 1.
pub fn run(logging: &logging::Options, role: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    logging::init(logging);
    // The usual soft limit of 1,024 descriptors would cap a relay's members.
    process::raise_file_limit();
    tasks::exit_on_panic();

    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(role);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(
        |error| {
            tracing::error!("{}", variables::name_sources(&format!("{error:#}")));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
