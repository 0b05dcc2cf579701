//! The nodes' images. There is no registry, so a pod that always pulls cannot start.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::UnixStream,
    },
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use serde_json::json;

use super::node::{CONTAINERD_SOCKET, Node};
use crate::harness::{
    process::run,
    sandbox::{repository, scratch, tool},
    wait,
    world::MANAGER,
};

/// An image with BusyBox, curl and a writable /tmp, which runs as any user. It sleeps by default, so it also serves as
/// the pause image.
pub const APP_IMAGE: &str = "busybox:e2e";

/// The images that `examples/` refers to. `APP_IMAGE` has the programs that the examples use from each.
const EXAMPLE_IMAGES: [&str; 2] = ["docker.io/library/busybox:1.37", "docker.io/curlimages/curl:8.11.1"];

pub fn build() -> [PathBuf; 2] {
    [build_app(), build_product()]
}

/// An image with Envoy and bash, in place of Envoy's own.
pub const ENVOY_IMAGE: &str = "envoy:e2e";

pub fn build_envoy() -> PathBuf {
    let bash = run(Command::new("sh").args(["-c", "command -v bash"]));
    build_with_busybox(ENVOY_IMAGE, &[tool("envoy"), bash.trim().into()], json!({}))
}

pub fn load(archives: &[PathBuf], nodes: &[Node]) {
    let load_into = |node: &Node| {
        let socket = node.file(CONTAINERD_SOCKET);
        let images = || {
            let mut ctr = Command::new(tool("ctr"));
            ctr.arg("--address").arg(&socket).args(["--namespace", "k8s.io", "images"]);
            ctr
        };
        // Until the node has a /run of its own, it sees the sandbox's, which is empty.
        wait::until("containerd", || UnixStream::connect(&socket).is_ok());
        archives.iter().for_each(|archive| drop(run(images().arg("import").arg(archive))));
        run(images().args(["tag", "--force", &format!("docker.io/library/{APP_IMAGE}")]).args(EXAMPLE_IMAGES));
    };
    thread::scope(|scope| nodes.iter().for_each(|node| drop(scope.spawn(|| load_into(node)))));
    archives.iter().for_each(|archive| fs::remove_file(archive).unwrap());
}

/// Builds the product's image as `make image` does, but from this build's binaries.
fn build_product() -> PathBuf {
    let archive = scratch().join("product.tar");
    run(script("image.sh").env_remove("IMAGE").arg(&archive).arg(Path::new(MANAGER).parent().unwrap()));
    archive
}

fn build_app() -> PathBuf {
    let curl = run(Command::new("sh").args(["-c", "command -v curl"]));
    // As process 1, BusyBox ignores SIGTERM, and deleting its pod would take the whole grace period.
    build_with_busybox(APP_IMAGE, &[curl.trim().into()], json!({"Cmd": ["sleep", "365d"], "StopSignal": "SIGKILL"}))
}

fn build_with_busybox(image: &str, programs: &[PathBuf], mut config: serde_json::Value) -> PathBuf {
    let root = scratch().join(image.replace(':', "-"));
    let archive = root.with_extension("tar");
    run(script("image/programs.sh").arg(&root).arg(tool("busybox")).args(programs));
    for (folder, mode) in [("bin", 0o755), ("tmp", 0o1777)] {
        fs::create_dir(root.join(folder)).unwrap();
        fs::set_permissions(root.join(folder), Permissions::from_mode(mode)).unwrap();
    }
    for applet in run(Command::new(tool("busybox")).arg("--list")).lines() {
        symlink("/usr/local/bin/busybox", root.join("bin").join(applet)).unwrap();
    }
    config["Env"] = json!(["PATH=/usr/local/bin:/bin"]);
    run(script("image/archive.sh").args([&archive, &root]).args([image, &config.to_string()]));
    archive
}

fn script(name: &str) -> Command {
    let mut command = Command::new(repository().join("hack").join(name));
    command.env("TMPDIR", scratch());
    command
}
