//! Compares `vpc-dataplane node` with kube-proxy in nftables mode. docs/reference/performance.md has the method.

mod load;

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use self::load::Load;
use super::{
    median, setting,
    usage::{self, PeakMemory},
    verdict,
};
use crate::harness::{
    process::{self, Process},
    sandbox::tool,
    site::{POD_RANGES, Site, nft},
};

/// The pause before each change. It exceeds kube-proxy's minimum sync period, so that period delays no change.
const REST: Duration = Duration::from_millis(1200);
const CHANGES: usize = 7;

#[derive(Clone, Copy, Debug)]
enum Proxy {
    KubeProxy,
    Ours,
}

struct Figures {
    start_seconds: f64,
    change_millis: f64,
    change_cpu_millis: f64,
    resident_megabytes: f64,
    peak_megabytes: f64,
}

pub fn run() {
    let services = setting("BENCH_SERVICES", 5000);
    assert!((200..=60_000).contains(&services), "BENCH_SERVICES must be from 200 to 60000");
    let site = Site::start(&[]);
    let kube_proxy = process::run(std::process::Command::new(tool("kube-proxy")).arg("--version"));
    let (kernel, cores) =
        (fs::read_to_string("/proc/sys/kernel/osrelease").unwrap(), thread::available_parallelism().unwrap());
    println!(
        "kube-proxy of {}, {}, Linux {}, {cores} cores\n",
        kube_proxy.trim(),
        nft(&site.node, "--version").trim(),
        kernel.trim()
    );

    println!(
        "| Services | Proxy | Start, s | Change, ms | CPU per change, ms | Resident, MB | Peak with children, MB |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut load = Load::new(&site);
    let [[_, ours_small], [theirs, ours]] = [services / 10, services].map(|count| {
        load.grow_to(count);
        [Proxy::KubeProxy, Proxy::Ours].map(|proxy| {
            let figures = measure(&site, &mut load, proxy);
            let Figures { start_seconds, change_millis, change_cpu_millis, resident_megabytes, peak_megabytes } =
                figures;
            println!(
                "| {count} | {proxy:?} | {start_seconds:.2} | {change_millis:.1} | {change_cpu_millis:.1} | \
                 {resident_megabytes:.0} | {peak_megabytes:.0} |"
            );
            figures
        })
    });

    println!("\n| At {services} Services | Ratio | Target | |\n|---|---|---|---|");
    for (what, ratio, at_least) in [
        ("Start to all programmed, times faster", theirs.start_seconds / ours.start_seconds, 15.0),
        ("Change to first packet, times faster", theirs.change_millis / ours.change_millis, 30.0),
        ("Resident memory, times less", theirs.resident_megabytes / ours.resident_megabytes, 3.0),
        ("Peak memory with children, times less", theirs.peak_megabytes / ours.peak_megabytes, 3.0),
    ] {
        println!("| {what} | {ratio:.1} | at least {at_least} | {} |", verdict(ratio >= at_least));
    }
    for (what, ratio) in [
        ("Time", ours.change_millis / ours_small.change_millis),
        ("CPU", ours.change_cpu_millis / ours_small.change_cpu_millis),
    ] {
        println!(
            "| {what} of our change, against {} Services | {ratio:.2} | at most 2 | {} |",
            services / 10,
            verdict(ratio <= 2.0)
        );
    }
}

fn measure(site: &Site, load: &mut Load, proxy: Proxy) -> Figures {
    site.node.nft("flush ruleset");
    thread::sleep(REST);
    let started = Instant::now();
    let process: Process = match proxy {
        Proxy::KubeProxy => site.start_kube_proxy(&[&format!("--cluster-cidr={POD_RANGES}")]),
        Proxy::Ours => site.start_proxy(&site.node, &["--services=all", "--pod-cidr", POD_RANGES]).process,
    };
    let memory = PeakMemory::watch(process.id());
    let start_seconds = (load.first_answer() - started).as_secs_f64();
    load.check_all();

    let settle = || {
        thread::sleep(REST);
        usage::wait_until_idle(process.id());
    };
    settle();
    let (cpu_before, mut latencies) = (usage::cpu_time(process.id()), Vec::new());
    for _ in 0..CHANGES {
        latencies.push(load.change_one_endpoint().as_secs_f64() * 1e3);
        settle();
    }
    Figures {
        start_seconds,
        change_millis: median(latencies),
        change_cpu_millis: usage::cpu_time(process.id()).saturating_sub(cpu_before).as_secs_f64() * 1e3
            / CHANGES as f64,
        resident_megabytes: usage::resident_bytes(process.id()) as f64 / 1e6,
        peak_megabytes: memory.finish() as f64 / 1e6,
    }
}
