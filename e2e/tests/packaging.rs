//! The programs as `cargo install` gives them, and the image's archive.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    mount::{MsFlags, mount},
    sys::signal::Signal,
};
use serde_json::{Value, json};

use crate::harness::{
    host::Host,
    process::{Process, run, try_run},
    sandbox::{self, repository, scratch},
    traffic, wait,
    world::{self, MANAGER, World},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Outside the checkout, and the same in every run, so that cargo can reuse what it built.
const ELSEWHERE: &str = "/dev/shm";

/// Both ways are in one test, since each locks the build directory.
pub fn cargo_accepts_the_git_repository_and_programs_from_the_packaged_crates_carry_a_page() {
    mount_empty(Path::new(ELSEWHERE));
    start_install_from_git();
    let (root, world) = (install_from_crates(), World::start());
    env::set_current_dir(ELSEWHERE).unwrap();
    world::use_programs_in(root.join("bin"));
    let roles = [world.manager(&[]), world.relay("relay-1", &[])];
    let red = world.network("red", json!({}));
    world.service("web", "red", "web");
    let [server, client] = ["server", "client"].map(Host::new);
    traffic::serve_pages(&server);
    let agents = [red.join(&server, &["--label", "app=web"]), red.join(&client, &[])];
    wait::until_eq(Ok("hello from server\n".to_owned()), || client.fetch("http://web.red.vpc.internal/"));
    let mut plugin = Command::new(root.join("bin/kubectl-vpc"));
    assert!(run(plugin.args(["status", "--kubeconfig", &world.cluster.kubeconfig])).contains("server.member"));
    for role in agents.iter().chain(&roles) {
        assert!(fs::read_link(format!("/proc/{}/exe", role.process.id())).unwrap().starts_with(&root));
    }
}

pub fn the_image_is_reproducible_and_holds_both_programs() {
    let build = |archive: &str, name: &str, umask: &str| {
        let mut shell = Command::new("sh");
        shell.current_dir(scratch()).env("TMPDIR", scratch()).env("IMAGE", name);
        shell.args(["-c", r#"umask "$0" && exec "$@""#, umask]).arg(repository().join("hack/image.sh"));
        try_run(shell.arg(archive).arg(Path::new(MANAGER).parent().unwrap()))
    };
    let shell = |line: &str| run(Command::new("sh").current_dir(scratch()).args(["-c", line]));
    let member = |name: &str| serde_json::from_str::<Value>(&shell(&format!("tar -xOf first.tar {name}"))).unwrap();

    let name = "registry.example:5000/team/vpc:1.0-rc.1";
    build("first.tar", name, "022").unwrap();
    build("second.tar", name, "077").unwrap();
    shell("cmp first.tar second.tar >&2");
    assert_eq!(member("manifest.json")[0]["RepoTags"], json!([name]));
    let config = &member("config.json")["config"];
    assert_eq!(config["User"], "65532:65532");
    assert_eq!(config["Labels"]["org.opencontainers.image.version"], VERSION);

    let programs = shell("tar -xOf first.tar layer.tar | tar -t | sed -n 's|.*bin/\\(.\\)|\\1|p'");
    assert_eq!(programs, "vpc-dataplane\nvpc-manager\n");
    for bad in ["untagged", "Upper:1", "a\":\"b"] {
        assert!(build("bad.tar", bad, "022").unwrap_err().contains("is no image name"));
    }
}

pub fn the_krew_manifest_lists_each_archive_with_its_checksum() {
    let names = ["darwin-arm64", "windows-amd64"].map(|platform| format!("vpc-operator-1.0.0-rc.1-{platform}"));
    let archives = names.each_ref().map(|name| sandbox::write(&format!("{name}.tar.gz"), "abc"));
    let mut script = Command::new(repository().join("hack/krew.sh"));
    let manifest = run(script.args(["1.0.0-rc.1", "https://example.com/vpc"]).args(archives));
    let platforms = serde_saphyr::from_str::<Value>(&manifest).unwrap()["spec"]["platforms"].take();
    assert_eq!(platforms[0]["selector"]["matchLabels"], json!({"os": "darwin", "arch": "arm64"}));
    assert_eq!(platforms[0]["sha256"], "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    assert_eq!([&platforms[0]["bin"], &platforms[1]["bin"]], ["kubectl-vpc", "kubectl-vpc.exe"]);
    assert_eq!(
        platforms[1]["uri"],
        format!("https://example.com/vpc/releases/download/v1.0.0-rc.1/{}.tar.gz", names[1])
    );
    assert_eq!(platforms[1]["files"][1]["from"], format!("{}/bin/vpc-dataplane.exe", names[1]));
}

/// Packs every crate, and installs from those archives alone, as if the registry held them.
fn install_from_crates() -> PathBuf {
    let package = ["package", "--workspace", "--locked", "--offline", "--allow-dirty", "--no-verify"];
    run(cargo(&package).current_dir(repository()));
    let (folder, suffix) = (Path::new(ELSEWHERE).join("crates"), format!("-{VERSION}.crate"));
    let mut patches = "[patch.crates-io]\n".to_owned();
    fs::create_dir(&folder).unwrap();
    for archive in fs::read_dir(scratch().join("package")).unwrap().map(|entry| entry.unwrap().path()) {
        let Some(name) = archive.file_name().unwrap().to_str().unwrap().strip_suffix(&suffix) else { continue };
        // A crate's files all bear one date, by which cargo would take an earlier run's build for current.
        run(Command::new("tar").args(["--touch", "-C"]).arg(&folder).arg("-xf").arg(&archive));
        if name != "vpc-operator" {
            patches += &format!("{name}.path = '{}/{name}-{VERSION}'\n", folder.display());
        }
    }
    let (config, source) = (sandbox::write("patches.toml", patches), folder.join(format!("vpc-operator-{VERSION}")));
    // This points the packaged lock file at the unpacked crates, and changes no other version in it.
    run(cargo(&["update", "--workspace", "--offline", "--config", &config]).current_dir(&source));
    let root = Path::new(ELSEWHERE).join("installed");
    let output = install(&root, &["--config", &config, "--path", source.to_str().unwrap()]).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains(&format!("vpc-types-{VERSION})")), "{log}");
    root
}

/// Installs from a commit of the work tree, as far as the first of our crates to compile. By then cargo has chosen the
/// package and accepted the lock file, and the rest would only repeat the checkout's own build.
fn start_install_from_git() {
    let source = format!("{ELSEWHERE}/vpc-operator.git");
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", env::var_os("PATH").unwrap()).current_dir(repository());
        run(git.args(["-c", "user.name=e2e", "-c", "user.email=e2e@example.com", "--git-dir", &source]).args(arguments))
    };
    git(&["init", "--bare"]);
    // A file that is tracked although it is ignored reaches users too.
    let mut list = Command::new("git");
    list.current_dir(repository()).args([
        "-c",
        "safe.directory=*",
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
    ]);
    let files = run(&mut list);
    let present = files.lines().filter(|file| repository().join(file).exists());
    git(&Vec::from_iter(["--work-tree=.", "add", "--force", "--"].into_iter().chain(present)));
    git(&["--work-tree=.", "commit", "--message=The work tree"]);

    let home = env::var_os("CARGO_HOME").map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    mount_empty(&home.join("git"));
    let url = format!("file://{source}");
    // Offline, cargo clones not even from a file, and online it would ask the registry. This clones and stops.
    let cloned = try_run(&mut cargo(&["install", "--git", &url, "no-such-package"])).unwrap_err();
    assert!(cloned.contains("could not find `no-such-package`"), "{cloned}");
    let cargo = Process::start("cargo", &mut install(&Path::new(ELSEWHERE).join("installed"), &["--git", &url]));
    cargo.wait_for_log(&format!("Installing vpc-operator v{VERSION} ({url}"));
    cargo.wait_for_log(&format!("Compiling vpc-types v{VERSION} ({}/", home.join("git/checkouts").display()));
    cargo.signal_group(Signal::SIGKILL);
}

fn install(root: &Path, source: &[&str]) -> Command {
    let mut cargo = cargo(&["install", "--locked", "--offline", "--debug", "--color=never"]);
    // Tests build tokio with this feature. Without it, all that depends on tokio would be built a second time.
    cargo.args(["--features", "vpc-runtime/test-clock", "--root"]).arg(root).args(source);
    cargo
}

/// It shares the checkout's compiled dependencies, and puts its results in the sandbox, away from the programs that
/// other tests are running.
fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // One job is this test's share of the machine.
    cargo.args(arguments).env("CARGO_BUILD_JOBS", "1").current_dir(ELSEWHERE);
    // `cargo test` sets these, and ring would be built again each time that they come or go.
    for (name, _) in env::vars_os() {
        if ["CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo.env("CARGO_BUILD_BUILD_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    cargo.env("CARGO_TARGET_DIR", scratch()).env("TMPDIR", scratch());
    cargo
}

fn mount_empty(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
}
