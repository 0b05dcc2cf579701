//! Child processes that run during a test.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

use super::{sandbox, wait};

pub struct Process {
    child: Child,
    pub log: PathBuf,
}

impl Process {
    pub fn start(name: &str, command: &mut Command) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let log = sandbox::scratch().join(format!("{:02}-{name}.log", STARTED.fetch_add(1, Ordering::Relaxed)));
        let file = File::create(&log).unwrap();
        // A separate process group keeps Ctrl-C from reaching the child, because the sandbox ends as a whole.
        command.process_group(0);
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn descriptors(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count() as u64
    }

    /// Returns the resident anonymous memory. It excludes the program's own pages, which vary with the page cache.
    pub fn heap_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        kibibytes.unwrap_or_else(|| panic!("{} has ended", self.log.display())).parse::<u64>().unwrap() << 10
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
    }

    /// Waits for a log line that contains `text`, and returns the first one.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait::until_some(&format!("{text:?} in {}", self.log.display()), || self.lines_with(text).into_iter().next())
    }

    /// Sends the signal. For SIGSTOP, it also waits until every thread has stopped.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("status")).map_or(true, |status| status.contains("State:\tT"))
        };
        let tasks = || fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        wait::until("a process to stop", || signal != Signal::SIGSTOP || tasks().all(is_stopped));
    }

    /// Signals the process and its children, as a terminal does.
    pub fn signal_group(&self, signal: Signal) {
        killpg(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> ExitStatus {
        wait::until_some(&format!("the end of {}", self.log.display()), || self.child.try_wait().unwrap())
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn terminate(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.exit_status().success(), "{} did not end well on SIGTERM", self.log.display());
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs the command. Returns its standard output on success, and its standard error on failure.
pub fn try_run(command: &mut Command) -> Result<String, String> {
    let output =
        command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    match try_run(command) {
        Ok(output) => output,
        Err(error) => panic!("{command:?} failed: {error}"),
    }
}

/// Returns the file name and contents of every log in this sandbox, in the order that the processes started.
pub fn logs() -> Vec<(String, String)> {
    let mut paths: Vec<_> = fs::read_dir(sandbox::scratch()).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    paths.sort();
    let read = |path: &PathBuf| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    paths.iter().map(|path| (path.file_name().unwrap().to_string_lossy().into_owned(), read(path))).collect()
}
