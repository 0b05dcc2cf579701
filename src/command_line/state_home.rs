//! Defines the default locations of agents' state directories.

use std::{
    fs,
    path::{Path, PathBuf},
};

use vpc_platform::files;

const FOLDER: &str = "vpc-operator";
const MAX_FOLDERS: usize = 1024;

/// An injected sidecar uses this path itself as its state directory.
pub const SIDECAR: &str = "/run/vpc/state";

/// Returns the parent of this user's state directories, or `None` if the user has no home directory.
pub fn of_this_user() -> Option<PathBuf> {
    Some(files::user_state()?.join(FOLDER))
}

/// Returns the places of root's agents, of a sidecar and of this user's agents, as far as this system has them.
pub fn all() -> impl Iterator<Item = PathBuf> {
    let of_system = files::SYSTEM_STATE.map(|folder| [Path::new(folder).join(FOLDER), SIDECAR.into()]);
    of_system.into_iter().flatten().chain(of_this_user())
}

/// Returns a folder and those in it, any of which may be a state directory.
pub fn with_subfolders(home: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(home).into_iter().flatten().flatten().take(MAX_FOLDERS);
    [home.to_owned()].into_iter().chain(entries.map(|entry| entry.path()).filter(|path| path.is_dir()))
}
