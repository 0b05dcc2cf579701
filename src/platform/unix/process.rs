//! Handles this process's signals and limits, and stops its children.

use std::{io, process::ExitCode};

use futures::future::select_all;
use nix::{
    errno::Errno,
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    signal::unix::{self, SignalKind},
};

/// macOS refuses a limit above this, even where its hard limit is infinite.
const OPEN_MAX: u64 = 10_240;

/// A set of signals that this process catches from now on.
pub struct Signals(Vec<unix::Signal>);

impl Signals {
    /// Catches SIGTERM and SIGINT.
    pub fn termination() -> io::Result<Self> {
        Self::catch(&[SignalKind::terminate(), SignalKind::interrupt()])
    }

    /// Also catches SIGHUP, which a closing terminal sends.
    pub fn termination_or_hangup() -> io::Result<Self> {
        Self::catch(&[SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()])
    }

    /// Catches SIGUSR1, which asks an agent to stop for a restart.
    pub fn restart() -> io::Result<Self> {
        Self::catch(&[SignalKind::user_defined1()])
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    fn catch(kinds: &[SignalKind]) -> io::Result<Self> {
        kinds.iter().copied().map(unix::signal).collect::<io::Result<_>>().map(Self)
    }
}

/// Runs a program's `main` with a stack of at least 8 MiB, which the main thread has here.
pub fn run_main(main: fn() -> ExitCode) -> ExitCode {
    main()
}

pub fn host_name() -> Option<String> {
    nix::unistd::gethostname().ok()?.into_string().ok()
}

/// Allows as many open files as this process may have.
pub fn raise_file_limit() {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let set = |limit| setrlimit(Resource::RLIMIT_NOFILE, limit, hard);
    set(hard).or_else(|_| set(OPEN_MAX.max(soft))).ok();
}

pub fn is_out_of_files(error: &io::Error) -> bool {
    error.raw_os_error() == Some(Errno::EMFILE as i32)
}

/// Starts a child that learns of each Ctrl-C once, provided that `pass_on_termination` is called for each. It gets its
/// own process group, which the terminal does not signal.
pub fn spawn_supervised(command: &mut Command) -> io::Result<Child> {
    command.process_group(0).spawn()
}

pub fn pass_on_termination(child: &Child) {
    if let Some(id) = child.id() {
        kill(Pid::from_raw(id as i32), Signal::SIGTERM).ok();
    }
}
