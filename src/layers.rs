//! Checks the borders between the crates that the compiler does not.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Returns the names of the packages that `package` is built from.
fn dependencies(package: &str) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(ROOT).args(["tree", "--locked", "--offline", "--edges=normal", "--prefix=none"]);
    let output = cargo.args(["--package", package]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// Returns the files under `src/FOLDER` that hold one of `words` before their tests, by their paths within `src`.
fn files_with(folder: &str, words: &[&str]) -> BTreeSet<String> {
    let src = Path::new(ROOT).join("src");
    let has_word = |path: &PathBuf| {
        let text = fs::read_to_string(path).unwrap();
        let code = text.split("\nmod tests {").next().unwrap();
        words.iter().any(|word| code.contains(word)) && !path.ends_with("layers.rs")
    };
    let files = sources(&src.join(folder)).into_iter().filter(has_word);
    files.map(|path| path.strip_prefix(&src).unwrap().display().to_string()).collect()
}

#[test]
fn the_agent_the_protocol_and_the_api_stay_free_of_what_they_must_not_need() {
    for (package, needed, barred) in [
        ("vpc-agent", "tokio", &["kube", "kube-core", "k8s-openapi", "envoy-types", "tonic"][..]),
        ("vpc-device-gateway", "vpc-agent", &["kube", "kube-core", "k8s-openapi"]),
        ("vpc-protocol", "serde", &["tokio", "mio", "socket2", "nix", "vpc-platform", "k8s-openapi"]),
        ("vpc-api", "kube-core", &["tokio", "kube-client", "vpc-protocol"]),
    ] {
        let all = dependencies(package);
        assert!(all.contains(needed), "{package}: {all:?}");
        barred.iter().for_each(|name| assert!(!all.contains(*name), "{package} depends on {name}"));
    }
    let system_calls = ["UdpSocket", "TcpStream", "fs::", "thread::", "::now()", ".elapsed()", "random_bytes"];
    assert_eq!(files_with("protocol", &system_calls), BTreeSet::new());
}

#[test]
fn the_cores_read_no_clock_and_open_no_socket() {
    let words =
        ["UdpSocket", "udp::Socket", "TcpStream", "fs::", "thread::", "::now()", ".elapsed()", "async ", "tokio::time"];
    let shells = [
        "agent/packets/worker.rs",
        "relay/mesh/failure_detector.rs",
        "relay/mesh/inbound.rs",
        "relay/mesh/outbound.rs",
    ];
    let folders =
        ["agent/control", "agent/packets", "relay/mesh", "relay/drain", "relay/forward/switch", "relay/members/roster"];
    let files = folders.into_iter().flat_map(|folder| files_with(folder, &words));
    let files = files.filter(|file| !file.ends_with("tests.rs") && !file.ends_with("fuzz.rs"));
    assert_eq!(Vec::from_iter(files), shells);
}

#[test]
fn only_the_platform_crate_and_a_few_switches_know_the_operating_system() {
    let outside = |words| Vec::from_iter(files_with("", words).into_iter().filter(|it| !it.starts_with("platform/")));
    assert_eq!(outside(&["nix::", "libc::", "os::unix", "os::fd", "os::windows", "cfg(unix", "cfg(windows"]), [""; 0]);
    let switches = ["agent/", "device_gateway/", "gateway/", "", "manager/", "node/", "relay/", "service_proxy/"];
    assert_eq!(outside(&["target_os"]), switches.map(|folder| format!("{folder}lib.rs")));
}

#[test]
fn every_fuzz_target_has_a_check() {
    for file in sources(&Path::new(ROOT).join("fuzz/targets")) {
        let name = format!("name: \"{}\"", file.file_stem().unwrap().display());
        assert!(files_with("", &[&name]).iter().any(|path| path.contains("fuzz")), "{name}");
    }
}
