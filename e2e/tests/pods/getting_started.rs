//! Tests the getting-started page word for word, except that the image and the programs are already built.

use std::{env, fs, path::Path, process::Command};

use crate::harness::{
    api::{CRD, NAMESPACE, NAMESPACES},
    host::Host,
    pods::Pods,
    process::{Process, run, try_run},
    sandbox::{repository, scratch},
    wait,
    world::DATAPLANE,
};

const PAGE: &str = include_str!("../../../docs/getting-started.md");

pub fn the_getting_started_page_works_as_written() {
    let pods = Pods::start();
    let administrator = |script: &str| {
        let mut bash = Command::new("bash");
        bash.env("KUBECONFIG", &pods.cluster.kubeconfig).env("HOME", scratch()).env("TMPDIR", scratch());
        run(bash.env_remove("IMAGE_REPOSITORY").current_dir(repository()).args(["-euo", "pipefail", "-c", script]))
    };
    let printed = administrator(&blocks("sh").collect::<String>());
    for promised in ["vpc-relay-0", "vpc-relay-1", "hello from web-", "tunnel.vpc.apoxy.dev/client-"] {
        assert!(printed.contains(promised), "{promised} is not in {printed}");
    }
    let last = printed.lines().last().unwrap();
    let folder = last.split(' ').find(|word| word.starts_with('/')).unwrap();
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3, "{last}");

    let laptop = Host::new("laptop");
    let on_the_laptop = |line: &str| {
        let mut bash = laptop.command("bash");
        let path = format!("{}:{}", Path::new(DATAPLANE).parent().unwrap().display(), env::var("PATH").unwrap());
        bash.env("PATH", path).env("HOME", scratch()).env_remove("XDG_STATE_HOME");
        bash.args(["-c", &format!("cd \"$0\" && exec {line}"), folder]);
        bash
    };
    let [_install, join, fetch] = typed_after("laptop$ ")[..] else { panic!("the laptop has other steps now") };
    let agent = Process::start("laptop", &mut on_the_laptop(join));
    agent.wait_for_log("joined network demo");
    wait::until("the page", || {
        try_run(&mut on_the_laptop(fetch)).is_ok_and(|page| page.starts_with("hello from web-"))
    });
    drop(agent);

    administrator(&blocks("console").last().unwrap().replace("$ ", ""));
    assert_eq!(pods.names(CRD, ""), Vec::<String>::new());
    assert!(!pods.exists(NAMESPACES, NAMESPACE));
}

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    PAGE.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn typed_after(prompt: &str) -> Vec<&'static str> {
    PAGE.lines().filter_map(|line| line.strip_prefix(prompt)).collect()
}
