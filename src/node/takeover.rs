//! Lets a new process start beside the one that it replaces, so that an upgrade causes no gap in service.
//!
//! The admin port acts as the lock. The kernel releases it however its holder exits.

use std::{io::ErrorKind, time::Duration};

use anyhow::bail;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use vpc_command_line::flags::ListenAddr;
use vpc_runtime::admin::Readiness;

use super::own_node::Known;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(300);

/// Waits until the address is free or `patience` has elapsed. The caller's attempt to listen then reports any problem.
pub async fn wait_for_turn(address: ListenAddr, patience: Duration) {
    let is_taken = || address.tcp().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    if patience.is_zero() || !is_taken() {
        return;
    }
    tracing::info!("another process listens on {address}: waiting up to {patience:?} to take over from it");
    let deadline = Instant::now() + patience;
    while is_taken() && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
    }
}

/// Waits until the API server has listed everything, for `--check`. The pod's probes cannot show this, because the
/// previous process answers them while the new one waits for the port.
pub async fn wait_for_lists(readiness: &Readiness, node: watch::Receiver<Known>) -> anyhow::Result<()> {
    let deadline = Instant::now() + CHECK_TIMEOUT;
    while node.borrow().is_none() || !readiness.is_ready() {
        if Instant::now() >= deadline {
            bail!("after {CHECK_TIMEOUT:?}, still {}", readiness.waits().join(", and "));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
