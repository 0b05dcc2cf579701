//! Prints the cluster's container logs, events and pods when a test fails.

use std::{
    fs, panic,
    path::{Path, PathBuf},
    sync::Mutex,
};

use super::Node;
use crate::harness::{cluster::Cluster, process::try_run};

const CONTAINER_LOGS: &str = "/var/log/pods";
const SHOWN_LOG_LINES: usize = 25;
const SHOWN_EVENTS: usize = 60;

pub fn on_panic(cluster: &Cluster, nodes: &[Node]) {
    let folders: Vec<_> = nodes.iter().map(|node| node.file(CONTAINER_LOGS)).collect();
    let get = |what: &[&str]| {
        cluster.kubectl_command(&[&["get", "--all-namespaces", "--request-timeout=10s"], what].concat())
    };
    let listings = Mutex::new([
        ("event", get(&["events", "--sort-by=.metadata.creationTimestamp"]), SHOWN_EVENTS),
        ("pod", get(&["pods", "--output=wide"]), usize::MAX),
    ]);
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        for (folder, path) in
            folders.iter().flat_map(|folder| files(folder).into_iter().map(move |path| (folder, path)))
        {
            let name = path.strip_prefix(folder).unwrap().to_string_lossy();
            // The path is NAMESPACE_POD_UID/CONTAINER/RESTART.log, and the printed name omits the UID.
            let (pod, container) = name.split_once('/').unwrap_or_default();
            let name = format!("{}/{container}", pod.rsplit_once('_').unwrap_or_default().0);
            show(&name, &String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()), SHOWN_LOG_LINES);
        }
        for (name, kubectl, most) in listings.lock().unwrap().iter_mut() {
            show(name, &try_run(kubectl).unwrap_or_else(|error| error), *most);
        }
        report(panic);
    }));
}

fn show(name: &str, text: &str, most: usize) {
    text.lines().skip(text.lines().count().saturating_sub(most)).for_each(|line| eprintln!("{name}: {line}"));
}

fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return path.is_file().then(|| path.to_owned()).into_iter().collect() };
    let mut found: Vec<_> = entries.flatten().flat_map(|entry| files(&entry.path())).collect();
    found.sort();
    found
}
