//! Tests the scripts that fetch tools, using a file server on loopback, a test lock file and a fake package manager.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use tempfile::TempDir;

/// The only programs on the script's PATH, so that it cannot find the machine's micromamba.
const PROGRAMS: &str =
    "awk bash chmod cksum curl dirname flock gzip ln mkdir mv readlink rm sed sha256sum sha512sum tar timeout uname";

pub fn a_bare_binary_is_downloaded_once() {
    let site = Site::new();
    site.release("1.0");
    site.install();
    assert_eq!(site.installed_version(), "1.0");
    assert_eq!(site.install(), "", "a second run is silent");
    assert_eq!(site.requests(), ["/demo-1.0"]);
}

pub fn an_archive_member_is_downloaded_once() {
    let site = Site::new();
    write_program(&site.path("release/demo"), &demo("1.0"));
    let archive = stdout(Command::new("tar").args(["-cz", "release"]).current_dir(site.dir.path()));
    let url = site.serve("demo.tar.gz", &archive);
    site.pin(&format!("{url} sha512:{} release/demo", site.hash("sha512sum", &archive)));
    site.install();
    assert_eq!(site.installed_version(), "1.0");
    assert_eq!(site.install(), "", "a second run is silent");
    assert_eq!(site.requests(), ["/demo.tar.gz"]);
}

pub fn a_wrong_checksum_installs_nothing() {
    let site = Site::new();
    site.release("1.0");
    site.serve("demo-1.0", demo("altered").as_bytes());
    site.assert_refused("checksum mismatch");
}

pub fn a_published_checksum_is_verified() {
    let site = Site::new();
    site.pin(&format!("{} published", site.serve("demo", demo("altered").as_bytes())));
    site.serve("demo.sha256", site.hash("sha256sum", demo("1.0").as_bytes()).as_bytes());
    site.assert_refused("checksum mismatch");

    site.serve("demo", demo("1.0").as_bytes());
    site.install();
    assert_eq!(site.installed_version(), "1.0");
}

pub fn a_tool_on_path_is_used_only_while_it_fits() {
    let site = Site::new();
    site.release("1.0");
    write_program(&site.path("path/demo"), &demo("1.7"));
    site.install();
    assert_eq!(site.installed_version(), "1.7");
    assert!(site.requests().is_empty());

    write_program(&site.path("path/demo"), &demo("2.0"));
    site.install();
    assert_eq!(site.installed_version(), "1.0");
}

pub fn a_changed_pin_reinstalls() {
    let site = Site::new();
    for version in ["1.0", "1.1"] {
        site.release(version);
        site.install();
        assert_eq!(site.installed_version(), version);
    }
}

pub fn a_dangling_link_is_repaired() {
    let site = Site::new();
    site.release("1.0");
    write_program(&site.path("path/demo"), &demo("1.7"));
    site.install();
    fs::remove_file(site.path("path/demo")).unwrap();
    site.install();
    assert_eq!(site.installed_version(), "1.0");
}

pub fn tools_of_one_conda_package_share_its_installation() {
    let site = Site::new();
    let rows = ["other", "demo"].map(|tool| format!("{tool} path ^1\\. --version\n{tool} conda suite=1.0\n"));
    fs::write(site.path("lock"), rows.concat()).unwrap();
    // The fourth argument of the fake micromamba is the folder to install into.
    let micromamba = r#"#!/bin/sh
        mkdir -p "$4/bin" "$4/conda-meta" && : >"$4/conda-meta/suite-1.0-0.json"
        for tool in other demo; do printf '#!/bin/sh\necho 1.0\n' >"$4/bin/$tool" && chmod 755 "$4/bin/$tool"; done"#;
    write_program(&site.path("path/micromamba"), micromamba);
    stdout(&mut site.installer("other"));
    fs::remove_file(site.path("path/micromamba")).unwrap();
    site.install();
    assert_eq!(site.installed_version(), "1.0");
}

pub fn debians_cni_plugins_are_found_whether_or_not_a_dependency_is_unpacked_too() {
    for packages in [&["containernetworking-plugins"][..], &["containernetworking-plugins", "iptables"]] {
        let site = Site::new();
        ["cat", "id", "touch"].into_iter().for_each(|name| symlink(which(name), site.path("path").join(name)).unwrap());
        let (listed, files) = (packages.join(" "), packages.join(".deb "));
        let apt = format!(
            r#"#!/bin/sh
            case "$*" in *--simulate*) printf 'Inst %s\n' {listed} ;; *download*) touch {files}.deb ;; esac"#
        );
        write_program(&site.path("path/apt-get"), &apt);
        let dpkg = r#"#!/bin/sh
            case "$2" in *iptables.deb) file=$3/usr/bin/iptables-xml ;; *) file=$3/usr/lib/cni/bridge ;; esac
            mkdir -p "${file%/*}" && printf '#!/bin/sh\n' >"$file" && chmod 755 "$file""#;
        write_program(&site.path("path/dpkg"), dpkg);
        stdout(&mut site.script("hack/debian-tools.sh", "cni-bridge"));
        stdout(Command::new(site.path("tools/bin/cni-bridge")).arg("--version"));
    }
}

pub fn a_failing_micromamba_falls_back_to_the_download() {
    let site = Site::new();
    site.release("1.0");
    write_program(&site.path("path/micromamba"), "#!/bin/sh\necho no such package >&2\nexit 1\n");
    let progress = site.install();
    assert!(progress.contains("no such package"), "{progress}");
    assert_eq!(site.installed_version(), "1.0");
}

pub fn installer_errors_name_their_cause() {
    let site = Site::new();
    fs::write(site.path("lock"), "other conda other=1.0\n").unwrap();
    site.assert_refused("unknown tool 'demo'; choose from: other");

    site.pin(&format!("http://{}/absent sha256:0", site.address));
    site.assert_refused("cannot download");

    fs::remove_file(site.path("path/curl")).unwrap();
    site.assert_refused("install curl");

    write_program(&site.path("path/uname"), "#!/bin/sh\necho Linux riscv64\n");
    site.assert_refused("no demo download for Linux riscv64");
}

/// A scratch folder and a file server for installing a tool called `demo`.
struct Site {
    dir: TempDir,
    address: SocketAddr,
    server: Arc<Mutex<Server>>,
}

impl Site {
    fn new() -> Self {
        // The space in the name tests the script's quoting.
        let dir = TempDir::with_prefix("tools test").unwrap();
        let path = dir.path().join("path");
        fs::create_dir(&path).unwrap();
        for program in PROGRAMS.split(' ') {
            symlink(which(program), path.join(program)).unwrap();
        }

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Arc::new(Mutex::new(Server::default()));
        let shared = Arc::clone(&server);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A broken connection shows as a failure of the script.
                let _ = shared.lock().unwrap().answer(stream);
            }
        });
        Self { dir, address, server }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Serves `body` as the file `name`, and returns its URL.
    fn serve(&self, name: &str, body: &[u8]) -> String {
        self.server.lock().unwrap().files.insert(format!("/{name}"), body.to_vec());
        format!("http://{}/{name}", self.address)
    }

    fn requests(&self) -> Vec<String> {
        self.server.lock().unwrap().requests.clone()
    }

    fn hash(&self, program: &str, body: &[u8]) -> String {
        fs::write(self.path("hashed"), body).unwrap();
        let line = String::from_utf8(stdout(Command::new(program).arg(self.path("hashed")))).unwrap();
        line.split(' ').next().unwrap().to_owned()
    }

    /// Writes a lock file that accepts any 1.x on PATH.
    fn pin(&self, download: &str) {
        let rows =
            ["path ^1\\. --version", "conda demo=1.0", &format!("amd64 {download}"), &format!("arm64 {download}")];
        fs::write(self.path("lock"), rows.map(|row| format!("demo {row}\n")).concat()).unwrap();
    }

    /// Serves and pins a bare binary.
    fn release(&self, version: &str) {
        let body = demo(version).into_bytes();
        let url = self.serve(&format!("demo-{version}"), &body);
        self.pin(&format!("{url} sha256:{}", self.hash("sha256sum", &body)));
    }

    fn run(&self) -> Output {
        self.installer("demo").output().unwrap()
    }

    fn installer(&self, tool: &str) -> Command {
        self.script("hack/tools.sh", tool)
    }

    fn script(&self, path: &str, tool: &str) -> Command {
        let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(path));
        command
            .arg(tool)
            .env_clear()
            // Users put the installed tools on PATH too.
            .env("PATH", env::join_paths([self.path("tools/bin"), self.path("path")]).unwrap())
            .env("VPC_TOOLS_DIR", self.path("tools"))
            .env("VPC_TOOLS_LOCK", self.path("lock"));
        command
    }

    /// Runs the script, and returns what it printed.
    #[track_caller]
    fn install(&self) -> String {
        let output = self.run();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        let output = self.run();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{errors}");
        assert!(errors.lines().last().is_some_and(|line| line.contains(cause)), "no {cause:?} in: {errors}");
        for leftover in ["tools/bin/demo", "tools/pkgs/demo"] {
            assert!(self.path(leftover).symlink_metadata().is_err(), "{leftover} was left behind");
        }
    }

    fn installed_version(&self) -> String {
        String::from_utf8(stdout(&mut Command::new(self.path("tools/bin/demo")))).unwrap().trim().to_owned()
    }
}

#[derive(Default)]
struct Server {
    files: HashMap<String, Vec<u8>>,
    requests: Vec<String>,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
        self.requests.push(path.to_owned());
        let (status, body) = self.files.get(path).map_or(("404 Not Found", &[][..]), |body| ("200 OK", body));
        write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
        stream.write_all(body)
    }
}

fn demo(version: &str) -> String {
    format!("#!/bin/sh\necho {version}\n")
}

fn write_program(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // The file is renamed into place, because the path may be a link to one of the machine's programs.
    let new = path.with_extension("new");
    fs::write(&new, text).unwrap();
    fs::set_permissions(&new, Permissions::from_mode(0o755)).unwrap();
    fs::rename(new, path).unwrap();
}

fn which(program: &str) -> PathBuf {
    env::split_paths(&env::var_os("PATH").unwrap())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{program} is not on PATH"))
}

fn stdout(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    output.stdout
}
