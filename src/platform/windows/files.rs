//! Keeps files from other users, and says where the system keeps state.

use std::{
    env,
    fs::{self, File, OpenOptions},
    io,
    path::{self, Path, PathBuf},
    process::Command,
};

pub const SYSTEM_STATE: Option<&str> = None;

/// These entries give the owner and the system full access to a folder and to all that is made in it.
const PRIVATE_ACL: [&str; 2] = ["*S-1-3-4:(OI)(CI)F", "*S-1-5-18:(OI)(CI)F"];

pub fn user_state() -> Option<PathBuf> {
    env::var_os("LOCALAPPDATA").filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn hosts_file() -> PathBuf {
    system_folder().join(r"drivers\etc\hosts")
}

/// A folder outside the user's profile would inherit rights for all users, so its access list is replaced.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    let restrict = || {
        let mut icacls = Command::new(system_folder().join("icacls.exe"));
        let output =
            icacls.arg(path::absolute(path)?).args(["/inheritance:r", "/grant:r"]).args(PRIVATE_ACL).output()?;
        output.status.success().then_some(()).ok_or_else(|| io::Error::other("icacls cannot keep other users out"))
    };
    restrict().inspect_err(|_| drop(fs::remove_dir(path)))
}

pub fn ensure_private_dir(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    if path.is_dir() { Ok(()) } else { create_private_dir(path) }
}

/// The file inherits its folder's access list.
pub fn private_file() -> OpenOptions {
    OpenOptions::new().write(true).clone()
}

/// A folder cannot be locked here, so a file in it is.
pub fn open_lock(folder: &Path) -> io::Result<File> {
    private_file().create(true).truncate(false).open(folder.join("lock"))
}

/// Does nothing, since NTFS journals a rename.
pub fn sync_dir(_: &Path) -> io::Result<()> {
    Ok(())
}

fn system_folder() -> PathBuf {
    PathBuf::from(env::var_os("SystemRoot").unwrap_or_else(|| r"C:\Windows".into())).join("System32")
}
