//! Handles this process's console events, and stops its children.

use std::{io, panic, process::ExitCode, thread};

use tokio::{
    process::{Child, Command},
    signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown},
};

const WSAEMFILE: i32 = 10024;

/// A set of console events that this process catches from now on. It may be empty.
pub struct Signals(Option<(CtrlC, CtrlBreak, CtrlClose, CtrlShutdown)>);

impl Signals {
    /// Catches Ctrl-C, Ctrl-Break, the closing of the console and the system's shutdown.
    pub fn termination() -> io::Result<Self> {
        Ok(Self(Some((windows::ctrl_c()?, windows::ctrl_break()?, windows::ctrl_close()?, windows::ctrl_shutdown()?))))
    }

    pub fn termination_or_hangup() -> io::Result<Self> {
        Self::termination()
    }

    /// Catches nothing, since only TUN mode stops differently for a restart.
    pub fn restart() -> io::Result<Self> {
        Ok(Self(None))
    }

    pub async fn next(&mut self) {
        let Some((interrupt, ctrl_break, close, shutdown)) = &mut self.0 else { return std::future::pending().await };
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = ctrl_break.recv() => {}
            _ = close.recv() => {}
            _ = shutdown.recv() => {}
        }
    }
}

/// The main thread has only 1 MiB of stack here, which the plugin's futures overflow.
pub fn run_main(main: fn() -> ExitCode) -> ExitCode {
    let thread = thread::Builder::new().stack_size(8 << 20).spawn(main).expect("a new process can start a thread");
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

pub fn host_name() -> Option<String> {
    std::env::var("COMPUTERNAME").ok()
}

/// Does nothing, since Windows has no low limit to raise.
pub fn raise_file_limit() {}

pub fn is_out_of_files(error: &io::Error) -> bool {
    error.raw_os_error() == Some(WSAEMFILE)
}

/// Starts a child on this console, from which it gets each event itself.
pub fn spawn_supervised(command: &mut Command) -> io::Result<Child> {
    command.spawn()
}

pub fn pass_on_termination(_: &Child) {}
