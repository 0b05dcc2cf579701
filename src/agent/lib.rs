//! `vpc-dataplane agent` joins this host to one network.

// Without TUN mode, the code that serves the whole host's DNS and routes has no caller.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unreachable_code, unused_imports))]

mod config;
mod connections;
mod control;
mod control_loop;
pub mod cores;
mod credentials;
mod dial;
mod dns;
mod domains;
mod drain;
mod embedded;
mod environment;
mod flow_reports;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
#[cfg_attr(not(target_os = "linux"), path = "host_without_tun.rs")]
mod host;
pub mod hosting;
pub mod inspect;
mod link;
mod listening;
pub mod login;
mod membership;
mod mode;
mod options;
mod packets;
mod pod;
mod probe;
mod relay_connection;
mod routes;
mod services;
mod state;
mod underlay;
mod userspace;

use tokio::sync::watch;
use vpc_platform::{packets::Deleted, process::Signals};
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks},
};

#[cfg(target_os = "linux")]
pub use self::host::{clean_up, remove_node_devices, unblock_ranges};
pub use self::{
    config::{Config, CredentialFiles, Declared, ModeConfig, TokenFile},
    embedded::{Embedded, MemberFailure},
    membership::{Leave, Purpose},
    options::{CleanupOptions, Options},
    userspace::Pools,
};
use self::{credentials::Credentials, membership::Membership};

/// This pause lets the old packet threads end, and limits the cost if a program keeps deleting the TUN device.
const BEFORE_NEW_DEVICE: std::time::Duration = std::time::Duration::from_millis(100);

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (stop, mut restart) = (tasks::termination()?, Signals::restart()?);
    let admin_addr = options.admin_addr;
    let (start, config) = (options.start_with_link()?, options.into_config()?);
    // The files are read now, so that a mistake in them is reported before anything is set up.
    match (&start, &config.credential_files.token) {
        (None, _) => drop(Credentials::read(&config.credential_files, None)?),
        (Some(_), token @ TokenFile::Given(_)) => drop(token.read()?),
        // Nobody should learn only after their login that they have forgotten sudo.
        #[cfg(target_os = "linux")]
        (Some(_), TokenFile::Login(_)) if !config.is_userspace() => {
            drop(vpc_platform::linux::tun::Tun::open(None, vpc_protocol::datagram::MTU, false)?);
        }
        (Some(_), TokenFile::Login(_)) => {}
    }
    let (metrics, readiness, mut tasks) =
        (Metrics::default(), Readiness::waiting_for(control::TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, admin_addr, &readiness, &metrics)?;
    let mut stop = Box::pin(stop);
    if let Some(start) = start {
        // This comes before any route is changed, since the browser needs the host's own.
        tokio::select! {
            prepared = link::prepare(&start, &config, &readiness) => prepared?,
            () = &mut stop => return Ok(()),
            () = restart.next() => return Ok(()),
        }
    }
    let ((signalled, leave), token) = (watch::channel(None), config.credential_files.token.clone());
    tasks.spawn("signals", async move {
        let how = tokio::select! {
            () = stop => Leave::AfterDraining,
            () = login::logged_out(&token) => Leave::AtOnce,
            () = restart.next() => Leave::ForRestart,
        };
        let second = tasks::termination()?;
        signalled.send_replace(Some(how));
        second.await;
        signalled.send_replace(Some(Leave::AtOnce));
        std::future::pending().await
    });
    tokio::select! {
        ended = stay_joined(config, &metrics, readiness, leave) => ended,
        error = tasks.failure() => Err(error),
    }
}

/// Runs the membership, and restarts it when another program deletes the TUN device. The new device gets the same
/// addresses, so connections survive.
async fn stay_joined(
    config: Config,
    metrics: &Metrics,
    readiness: Readiness,
    leave: watch::Receiver<Option<Leave>>,
) -> anyhow::Result<()> {
    loop {
        let metrics = metrics.part();
        let membership =
            Membership::start(config.clone(), Purpose::Host, Default::default(), &metrics, readiness.clone());
        match membership.await?.run(leave.clone()).await {
            Err(error) if error.is::<Deleted>() => tracing::warn!("{error}, and is made again"),
            ended => return ended,
        }
        readiness.wait(control::TOPIC, "a new device");
        tokio::time::sleep(BEFORE_NEW_DEVICE).await;
    }
}
