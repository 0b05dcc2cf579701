//! Keeps files from other users, and says where the system keeps state.

use std::{
    env,
    fs::{DirBuilder, File, OpenOptions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// The folder for the state of the system's services, if there is one.
pub const SYSTEM_STATE: Option<&str> = Some("/var/lib");

/// Returns the folder for the state of this user's programs, or `None` if the user has no home directory.
pub fn user_state() -> Option<PathBuf> {
    if nix::unistd::geteuid().is_root() {
        return SYSTEM_STATE.map(PathBuf::from);
    }
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))
}

pub(crate) fn hosts_file() -> PathBuf {
    "/etc/hosts".into()
}

/// Creates a folder that only this user can open. It fails if the folder exists.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// Creates a folder that only this user can open, with its parents, unless it exists.
pub fn ensure_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates a file that only this user can read. It fails if the file exists.
pub fn create_private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Opens the file whose lock stands for the folder's.
pub fn open_lock(folder: &Path) -> io::Result<File> {
    File::open(folder)
}

/// Makes a rename in the folder survive a power cut.
pub fn sync_dir(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn other_users_get_no_rights() {
        let root = tempfile::tempdir().unwrap();
        let [nested, single, file] = ["a/b", "c", "c/key"].map(|name| root.path().join(name));
        ensure_private_dir(&nested).and_then(|()| create_private_dir(&single)).unwrap();
        create_private_file(&file).unwrap();
        let modes = [nested, single, file].map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(modes, [0o700, 0o700, 0o600]);
    }
}
