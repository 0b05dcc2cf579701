//! Runs this program again in its own network, mount and PID namespaces.
//!
//! Nothing inside can reach the host's network. When the first process ends for any reason, the kernel kills the others
//! and frees the files, so there is nothing to clean up.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use nix::{
    mount::{MsFlags, mount},
    unistd::geteuid,
};

use super::process::run;

pub const INSIDE: &str = "--inside";
/// The exit code of a skipped test, as in Automake.
pub const SKIPPED: i32 = 77;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Returns the scratch folder, on which each sandbox mounts its own file system.
pub fn scratch() -> PathBuf {
    FOLDER.get_or_init(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("sandbox")).clone()
}

/// Sets an ordinary folder as the scratch folder, for a process without namespaces. It must be called before `scratch`.
pub fn use_plain_folder(folder: &str) {
    FOLDER.set(folder.into()).expect("no file has been written yet");
}

pub fn tool(name: &str) -> PathBuf {
    find_tool(name).unwrap_or_else(|problem| skip(&problem))
}

pub fn skip(reason: &str) -> ! {
    eprintln!("{reason}");
    std::process::exit(SKIPPED)
}

pub fn find_tool(name: &str) -> Result<PathBuf, String> {
    let missing = || format!("{name} is not in {}; `make e2e` puts it there if it can be had", tools().display());
    Some(tools().join(name)).filter(|path| path.exists()).ok_or_else(missing)
}

fn tools() -> PathBuf {
    env::var_os("VPC_TOOLS_DIR").map_or_else(|| repository().join(".tools"), PathBuf::from).join("bin")
}

pub fn command(scenario: &str) -> Command {
    let mut command = unshare();
    clean_environment(&mut command).arg(env::current_exe().unwrap()).args([INSIDE, scenario]);
    command
}

pub fn clean_environment(command: &mut Command) -> &mut Command {
    let path = env::var_os("PATH").unwrap_or_default();
    command.env("PATH", env::join_paths([tools()].into_iter().chain(env::split_paths(&path))).unwrap());
    // The user's environment must not affect the programs in the sandbox.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy().to_ascii_uppercase();
        let steers = ["VPC_", "KUBE", "HELM_", "ETCD_"].iter().any(|prefix| text.starts_with(prefix));
        if steers && text != "VPC_TOOLS_DIR" || text.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}

fn unshare() -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare"]);
    if !geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
}

/// Checks that this machine can run a sandbox. The error says what is missing and how to fix it.
pub fn check() -> Result<(), String> {
    for (program, package) in
        [("setpriv", "util-linux"), ("unshare", "util-linux"), ("nsenter", "util-linux"), ("curl", "curl")]
    {
        Command::new(program)
            .arg("--version")
            .output()
            .map_err(|_| format!("{program} is missing: install {package}"))?;
    }
    let trial = unshare().arg("true").output().map_err(|error| error.to_string())?;
    if !trial.status.success() {
        let setting = |name: &str| fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok();
        let cure = cure_for_namespaces(geteuid().is_root(), setting);
        return Err(format!("cannot make namespaces ({}): {cure}", String::from_utf8_lossy(&trial.stderr).trim()));
    }
    fs::OpenOptions::new().read(true).write(true).open("/dev/net/tun").map(drop).map_err(|error| {
        format!("cannot open /dev/net/tun ({error}): run `sudo modprobe tun; sudo chmod 666 /dev/net/tun`")
    })?;
    fs::create_dir_all(scratch()).map_err(|error| format!("cannot create {}: {error}", scratch().display()))
}

pub fn cure_for_namespaces(is_root: bool, setting: impl Fn(&str) -> Option<String>) -> String {
    let switches = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "10000"),
    ];
    match switches.iter().find(|(name, blocking, _)| setting(name).is_some_and(|value| value.trim() == *blocking)) {
        _ if is_root => "root lacks SYS_ADMIN or NET_ADMIN here; in a container, run it with --privileged".to_owned(),
        Some((name, _, open)) => {
            format!("user namespaces are restricted; run `sudo sysctl {name}={open}`, or run as root")
        }
        None => "user namespaces are not allowed here; run as root".to_owned(),
    }
}

/// Sets up the sandbox's mounts and loopback interface. It must be the first call inside the sandbox.
pub fn set_up() {
    assert_eq!(std::process::id(), 1, "{INSIDE} is only for the harness, which runs it in new namespaces");
    mount_empty(&scratch());
    // The host's resolver and D-Bus listen on Unix socket files, which a network namespace does not hide.
    for folder in ["/run/systemd", "/run/dbus", "/run/nscd"].map(Path::new).into_iter().filter(|folder| folder.exists())
    {
        mount_empty(folder);
    }
    // If /etc/resolv.conf is a symlink into a folder that was just hidden, hosts need a file to mount over.
    if !Path::new("/etc/resolv.conf").exists() && fs::create_dir_all("/run/systemd/resolve").is_ok() {
        for name in ["stub-resolv.conf", "resolv.conf"] {
            fs::write(Path::new("/run/systemd/resolve").join(name), "").unwrap();
        }
    }
    // An agent would edit the machine's real resolv.conf, and would not edit any if it found a kubelet's folder.
    let copy = write("resolv.conf", fs::read("/etc/resolv.conf").unwrap_or_default());
    mount(Some(copy.as_str()), "/etc/resolv.conf", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    if Path::new("/var/lib/kubelet").exists() {
        mount_empty(Path::new("/var/lib/kubelet"));
    }
    run(Command::new(tool("ip")).args(["link", "set", "lo", "up"]));
}

fn mount_empty(folder: &Path) {
    mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
}

pub fn write(name: &str, contents: impl AsRef<[u8]>) -> String {
    let path = scratch().join(name);
    fs::write(&path, contents).unwrap();
    path.into_os_string().into_string().unwrap()
}
