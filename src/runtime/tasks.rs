//! Supervises long-running tasks, so that a process whose task has died does not keep looking healthy.

use anyhow::{Context, anyhow};
use tokio::{sync::oneshot, task::JoinSet};
use tracing::Instrument;
use vpc_platform::process::Signals;

/// A set of tasks that are meant to run forever. Dropping the set stops them.
#[derive(Default)]
pub struct Tasks(JoinSet<anyhow::Error>);

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        let task = task.in_current_span();
        self.0.spawn(async move { task.await.err().unwrap_or_else(|| anyhow!("the task for {name} ended")) });
    }

    /// Runs `work` on its own thread, as the packet loops need in order to stay apart from control work. The thread
    /// cannot be cancelled, so it must end by itself or with the process.
    pub fn spawn_thread(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let (done, result) = oneshot::channel();
        let thread = std::thread::Builder::new().name(name.to_owned());
        let span = tracing::Span::current();
        thread.spawn(move || done.send(span.in_scope(work)).ok()).context("cannot start a thread")?;
        self.spawn(name, async { result.await? });
        Ok(())
    }

    /// Waits for the first task to end, and returns the reason.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.0.join_next().await {
            Some(result) => result.unwrap_or_else(anyhow::Error::from),
            None => std::future::pending().await,
        }
    }

    /// Cancels the tasks, and waits until they have stopped.
    pub async fn stop(mut self) {
        self.0.shutdown().await;
    }
}

/// Resolves on SIGTERM or SIGINT. The handlers are in place as soon as this returns.
pub fn termination() -> anyhow::Result<impl Future<Output = ()>> {
    let mut signals = Signals::termination()?;
    Ok(async move {
        signals.next().await;
        tracing::info!("shutting down");
    })
}

/// Runs `work` unless `stop` resolves first.
pub async fn unless<T>(stop: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = stop => None,
        result = work => Some(result),
    }
}

pub(super) fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}
