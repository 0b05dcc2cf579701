//! Reads the CPU and memory use of a process and its children from /proc.

use std::{
    fs,
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use nix::{time::clock_getcpuclockid, unistd::Pid};

use crate::harness::wait;

const SAMPLE_EVERY: Duration = Duration::from_millis(50);
/// The unit of the times in /proc/PID/stat.
const TICK: Duration = Duration::from_millis(10);

/// Tracks the higher of two peaks of resident memory: that of a process with its children, and that of it alone.
pub struct PeakMemory {
    stop: mpsc::Sender<()>,
    sampler: JoinHandle<u64>,
}

impl PeakMemory {
    pub fn watch(process: u32) -> Self {
        let (stop, stopped) = mpsc::channel();
        let sampler = thread::spawn(move || {
            let mut peak = 0;
            while stopped.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(children(process).into_iter().chain([process]).map(resident_bytes).sum());
            }
            peak.max(status_bytes(process, "VmHWM:"))
        });
        Self { stop, sampler }
    }

    pub fn finish(self) -> u64 {
        drop(self.stop);
        self.sampler.join().unwrap()
    }
}

pub fn resident_bytes(process: u32) -> u64 {
    status_bytes(process, "VmRSS:")
}

pub fn peak_megabytes(process: u32) -> f64 {
    status_bytes(process, "VmHWM:") as f64 / 1e6
}

/// Returns the process's user and kernel CPU time, including that of its exited children.
pub fn cpu_time(process: u32) -> Duration {
    let own = clock_getcpuclockid(Pid::from_raw(process as i32)).unwrap().now().unwrap();
    let children: u32 = stat(process).iter().skip(13).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
    Duration::from(own) + TICK * children
}

/// Returns the CPU time of each of the process's threads that have this name, in the order of their IDs.
pub fn thread_times(process: u32, name: &str) -> Vec<Duration> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().map(|entry| entry.unwrap().path());
    let mut threads =
        Vec::from_iter(threads.filter(|it| fs::read_to_string(it.join("comm")).is_ok_and(|it| it.starts_with(name))));
    threads.sort();
    let nanos = |thread: PathBuf| fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok();
    threads.into_iter().map(|thread| Duration::from_nanos(nanos(thread).unwrap())).collect()
}

/// Waits until the process has no children and uses almost no CPU.
pub fn wait_until_idle(process: u32) {
    wait::until("a process to come to rest", || {
        let before = cpu_time(process);
        thread::sleep(Duration::from_millis(100));
        children(process).is_empty() && cpu_time(process).saturating_sub(before) < Duration::from_millis(5)
    });
}

/// Lists the children that have called exec. The others still report their parent's memory.
fn children(parent: u32) -> Vec<u32> {
    let program = |process: u32| fs::read_link(format!("/proc/{process}/exe")).ok();
    let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|one| stat(*one).get(1) == Some(&parent.to_string()) && program(*one) != program(parent)).collect()
}

/// Returns the fields of /proc/PID/stat that follow the process name.
fn stat(process: u32) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    line.rsplit(") ").next().unwrap_or_default().split(' ').map(str::to_owned).collect()
}

fn status_bytes(process: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    kilobytes.unwrap_or(0) * 1024
}
