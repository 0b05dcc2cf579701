//! Creates a cgroup for the sandbox, and a child cgroup for each node. A node's programs see their cgroup as the root,
//! so they cannot reach any other.
//!
//! Cgroups outlive their processes, so they are the only resource that must be removed from outside the sandbox.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use nix::{
    mount::{MntFlags, umount2},
    sched::{CloneFlags, unshare},
};

use super::{isolation::mount_new, skip};

const MOUNTS: &str = "/sys/fs/cgroup";
const PREFIX: &str = "vpc-operator-e2e-";
/// The cgroup of the sandbox's first process. It becomes removable exactly when the sandbox has ended.
const LEAF: &str = "sandbox";
const V2_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

struct Hierarchy {
    mount: PathBuf,
    /// The controllers as mount options. The string is empty for cgroup v2.
    controllers: String,
    /// The parent of the sandbox's cgroup.
    base: PathBuf,
}

pub fn confine() {
    remove_stale();
    let name = format!("{PREFIX}{:016x}", fastrand::u64(..));
    enter(|hierarchy| hierarchy.base.join(&name));
}

/// Moves this process into a new cgroup for the node, below the sandbox's cgroup.
pub fn confine_node(name: &str) {
    enter(|hierarchy| hierarchy.mount.join(name));
}

fn enter(root: impl Fn(&Hierarchy) -> PathBuf) {
    let hierarchies = hierarchies();
    let lock = lock();
    let parents: Vec<_> = hierarchies.iter().map(root).collect();
    // A new cgroup namespace is rooted at the process's current cgroup.
    parents.iter().for_each(|parent| create_and_enter(parent));
    unshare(CloneFlags::CLONE_NEWCGROUP).unwrap();
    parents.iter().for_each(|parent| create_and_enter(&parent.join(LEAF)));
    drop(lock);

    let is_v2 = is_v2();
    umount2(MOUNTS, MntFlags::MNT_DETACH).unwrap();
    if is_v2 {
        mount_new("cgroup2", Path::new(MOUNTS), "");
        for controller in V2_CONTROLLERS {
            if fs::write(Path::new(MOUNTS).join("cgroup.subtree_control"), format!("+{controller}")).is_err() {
                skip(&format!("pods need `echo +{controller} | sudo tee {MOUNTS}/cgroup.subtree_control`"));
            }
        }
    } else {
        mount_new("tmpfs", Path::new(MOUNTS), "mode=755");
        hierarchies.iter().for_each(|hierarchy| mount_new("cgroup", &hierarchy.mount, &hierarchy.controllers));
    }
}

/// Removes the cgroups of every sandbox that has ended.
pub fn remove_stale() {
    if !nix::unistd::geteuid().is_root() || !Path::new(MOUNTS).exists() {
        return;
    }
    let _lock = lock();
    hierarchies().iter().for_each(|hierarchy| remove_stale_below(&hierarchy.mount));
}

fn remove_stale_below(folder: &Path) {
    for child in children(folder) {
        if !child.file_name().unwrap().to_string_lossy().starts_with(PREFIX) {
            remove_stale_below(&child);
        } else if fs::remove_dir(child.join(LEAF)).err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
            remove(&child);
        }
    }
}

/// Removes a cgroup and its descendants. A busy cgroup is left for the next cleanup.
fn remove(cgroup: &Path) {
    children(cgroup).iter().for_each(|child| remove(child));
    fs::remove_dir(cgroup).ok();
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

fn create_and_enter(cgroup: &Path) {
    if let Err(error) = fs::create_dir(cgroup) {
        skip(&format!("pods need cgroups, and {} cannot be created: {error}", cgroup.display()));
    }
    // In cgroup v1 these files start empty, and no process can join until they are set.
    for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|file| !is_v2() && cgroup.join(file).exists()) {
        fs::write(cgroup.join(file), fs::read(cgroup.with_file_name(file)).unwrap()).unwrap();
    }
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

/// Takes a lock that keeps one sandbox from removing another's half-created cgroup as stale.
fn lock() -> File {
    let folder = File::open(MOUNTS).unwrap();
    folder.lock().unwrap();
    folder
}

fn is_v2() -> bool {
    Path::new(MOUNTS).join("cgroup.controllers").exists()
}

fn hierarchies() -> Vec<Hierarchy> {
    if is_v2() {
        // Only the root cgroup can both hold processes and delegate controllers to its children.
        return vec![Hierarchy { mount: MOUNTS.into(), controllers: String::new(), base: MOUNTS.into() }];
    }
    // The sandbox's cgroup goes below the current one, so that the current limits still apply.
    let hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = Path::new(MOUNTS).join(controllers.trim_start_matches("name="));
        // In a container, the mount may be rooted at the current cgroup.
        let base = [mount.join(path.trim_start_matches('/')), mount.clone()].into_iter().find(|base| base.exists())?;
        (!controllers.is_empty()).then(|| Hierarchy { mount, controllers: controllers.to_owned(), base })
    };
    fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(hierarchy).collect()
}
