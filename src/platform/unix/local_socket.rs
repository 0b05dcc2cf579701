//! A socket that is found by its folder, and that only this user's programs can connect to.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use tokio::net::{UnixListener, UnixStream};

pub type Stream = UnixStream;

/// Dropping the listener removes its socket.
pub struct Listener {
    listener: UnixListener,
    address: Address,
}

/// On Linux the path goes through the open folder's descriptor, since a socket's address holds only 107 bytes.
struct Address {
    path: PathBuf,
    _folder: File,
}

pub async fn connect(folder: &Path, name: &str) -> io::Result<Stream> {
    let address = Address::new(folder, name)?;
    UnixStream::connect(&address.path).await
}

impl Listener {
    /// Replaces any socket of that name.
    pub fn bind(folder: &Path, name: &str) -> io::Result<Self> {
        let address = Address::new(folder, name)?;
        fs::remove_file(&address.path).ok();
        let listener = UnixListener::bind(&address.path)?;
        fs::set_permissions(&address.path, Permissions::from_mode(0o600))?;
        Ok(Self { listener, address })
    }

    pub async fn accept(&mut self) -> io::Result<Stream> {
        Ok(self.listener.accept().await?.0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        fs::remove_file(&self.address.path).ok();
    }
}

impl Address {
    fn new(folder: &Path, name: &str) -> io::Result<Self> {
        let open = File::open(folder)?;
        let by_descriptor = PathBuf::from(format!("/proc/self/fd/{}", open.as_raw_fd()));
        Ok(Self { path: if cfg!(target_os = "linux") { &by_descriptor } else { folder }.join(name), _folder: open })
    }
}
