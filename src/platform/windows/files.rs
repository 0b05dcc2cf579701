//! Keeps files from other users, and says where the system keeps state.

use std::{
    env,
    fs::{self, File, OpenOptions},
    io,
    os::windows::fs::OpenOptionsExt,
    path::{self, Path, PathBuf},
    process::Command,
};

use crate::portable::socket_owner::user_of_process;

pub const SYSTEM_STATE: Option<&str> = None;

const SYSTEM_SID: &str = "S-1-5-18";

pub fn user_state() -> Option<PathBuf> {
    env::var_os("LOCALAPPDATA").filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn hosts_file() -> PathBuf {
    system_folder().join(r"drivers\etc\hosts")
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    restrict(path, "(OI)(CI)F").inspect_err(|_| drop(fs::remove_dir(path)))
}

pub fn ensure_private_dir(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    if path.is_dir() { Ok(()) } else { create_private_dir(path) }
}

/// The file is not shared while it is open, so nobody can open it before its access list is replaced.
pub fn create_private_file(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).share_mode(0).open(path)?;
    restrict(path, "F").map(|()| file)
}

/// A folder cannot be locked here, so a file in it is.
pub fn open_lock(folder: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).open(folder.join("lock"))
}

/// Does nothing, since NTFS journals a rename.
pub fn sync_dir(_: &Path) -> io::Result<()> {
    Ok(())
}

/// Gives `rights` to this user and the system, and removes the inherited ones, which outside a profile include all
/// users. The user is named, since what an elevated process makes is owned by the administrators.
fn restrict(path: &Path, rights: &str) -> io::Result<()> {
    let user = user_of_process(std::process::id()).ok_or_else(|| io::Error::other("this process has no user"))?;
    let grants = [&user.to_string(), SYSTEM_SID].map(|sid| format!("*{sid}:{rights}"));
    let mut icacls = Command::new(system_folder().join("icacls.exe"));
    let output = icacls.arg(path::absolute(path)?).args(["/inheritance:r", "/grant:r"]).args(grants).output()?;
    output.status.success().then_some(()).ok_or_else(|| io::Error::other("icacls cannot keep other users out"))
}

fn system_folder() -> PathBuf {
    PathBuf::from(env::var_os("SystemRoot").unwrap_or_else(|| r"C:\Windows".into())).join("System32")
}
