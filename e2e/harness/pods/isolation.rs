//! Isolates a node's programs from the host's files and kernel settings. Every mount here ends with the sandbox.

use std::{env, fs, path::Path};

use nix::mount::{MsFlags, mount};

use super::skip;
use crate::harness::sandbox::{self, repository, scratch, tool};

/// The folders that the kubelet, containerd, runc and the CNI plugins write to, often with no option to change them.
const STATE_FOLDERS: [&str; 3] = ["/run", "/var/lib", "/var/log"];

/// The kubelet requires these sysctl values, which are not namespaced. Files with the values are mounted over them.
const KUBELET_SETTINGS: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

pub fn require_root() {
    // A user namespace maps a smaller range of UIDs.
    if !fs::read_to_string("/proc/self/uid_map").unwrap().split_whitespace().eq(["0", "0", "4294967295"]) {
        skip("pods need real root: run `sudo -E env \"PATH=$PATH\" make e2e`");
    }
}

pub fn hide_state_folders() {
    let resolv_conf = fs::canonicalize("/etc/resolv.conf");
    let needed = [repository().to_owned(), scratch(), tool("kubelet"), env::current_exe().unwrap()];
    for folder in STATE_FOLDERS {
        if let Some(path) = needed.iter().find(|path| path.starts_with(folder)) {
            skip(&format!("tests with pods hide {folder}, and with it {}: move it elsewhere", path.display()));
        }
        mount_new("tmpfs", Path::new(folder), "mode=755");
    }
    // /etc/resolv.conf may be a symlink into /run, and hosts need a file to mount over.
    if let Some(hidden) = resolv_conf.ok().filter(|file| !file.exists()) {
        fs::create_dir_all(hidden.parent().unwrap()).unwrap();
        fs::write(hidden, "").unwrap();
    }
}

pub fn shield_kernel(node: &str) {
    for folder in ["/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm", "/sys/module"] {
        bind_read_only(folder, folder);
    }
    for (name, value) in KUBELET_SETTINGS {
        bind_read_only(
            &sandbox::write(&format!("{node}.{}", name.replace('/', ".")), value),
            &format!("/proc/sys/{name}"),
        );
    }
}

pub fn mount_new(kind: &str, folder: &Path, options: &str) {
    fs::create_dir_all(folder).unwrap();
    mount(Some(kind), folder, Some(kind), MsFlags::empty(), Some(options))
        .unwrap_or_else(|error| panic!("cannot mount {kind} on {}: {error}", folder.display()));
}

fn bind_read_only(source: &str, target: &str) {
    for flags in [MsFlags::empty(), MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY] {
        mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | flags, None::<&str>)
            .unwrap_or_else(|error| panic!("cannot mask {target}: {error}"));
    }
}
