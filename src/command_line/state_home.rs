//! Defines the default locations of agents' state directories.

use std::path::{Path, PathBuf};

use vpc_platform::files;

const FOLDER: &str = "vpc-operator";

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
