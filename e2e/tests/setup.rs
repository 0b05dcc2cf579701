//! Tests the demo, and what the harness tells a user whose machine cannot run it.

use std::{env, fs, os::unix::fs::PermissionsExt, process::Command};

use nix::sys::signal::Signal;

use super::userspace::WITHOUT_CAPABILITIES;
use crate::{
    demo::{self, loopback},
    harness::{
        process::Process,
        sandbox::{self, cure_for_namespaces, scratch, tool},
    },
};

pub fn the_demo_works() {
    demo::demo();
}

pub fn without_namespaces_the_demo_falls_back_and_leaves_nothing_behind() {
    let (temporary, tools) = (scratch().join("tmp"), scratch().join("tools"));
    fs::create_dir(&temporary).unwrap();
    fs::create_dir_all(tools.join("bin")).unwrap();
    // The list omits `ip`, because the demo must work without it.
    for name in ["etcd", "kube-apiserver", "kubectl", "helm"] {
        std::os::unix::fs::symlink(tool(name), tools.join("bin").join(name)).unwrap();
    }
    let start = || {
        let mut command = Command::new("setpriv");
        command.args(WITHOUT_CAPABILITIES).arg(env::current_exe().unwrap()).arg("--demo");
        Process::start("demo", command.env("TMPDIR", &temporary).env("VPC_TOOLS_DIR", &tools))
    };
    let end = |mut demo: Process, code| {
        assert_eq!(demo.exit_status().code(), Some(code));
        assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
        // This process is the sandbox's first process, so it would have inherited any process that the demo left.
        assert_eq!(loopback::children(), []);
        demo.log()
    };

    let log = end(start(), 0);
    for text in ["cannot make namespaces", "userspace mode", "web.demo.vpc.internal", "hello from web-1", "That worked"]
    {
        assert!(log.contains(text), "{text:?} is not in {log}");
    }

    let interrupted = start();
    interrupted.wait_for_log("Joining");
    let folder = fs::read_dir(&temporary).unwrap().next().unwrap().unwrap();
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    interrupted.signal(Signal::SIGINT);
    end(interrupted, 130);

    // This start fails when etcd is already running.
    fs::remove_file(tools.join("bin/kube-apiserver")).unwrap();
    sandbox::write("tools/bin/kube-apiserver", "not a program");
    assert!(end(start(), 1).contains("cannot start kube-apiserver"));
}

pub fn a_restriction_on_user_namespaces_is_named() {
    let ubuntu = |name: &str| (name == "kernel.apparmor_restrict_unprivileged_userns").then(|| "1\n".to_owned());
    assert!(cure_for_namespaces(false, ubuntu).contains("sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"));
    assert!(cure_for_namespaces(true, ubuntu).contains("SYS_ADMIN"));
}
