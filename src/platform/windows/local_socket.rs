//! A named pipe that is found by its folder. A file there holds the pipe's random name.
//!
//! By default, only the pipe's owner and administrators may write to it, and no remote client may connect.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer, ServerOptions};

const PREFIX: &str = r"\\.\pipe\vpc-operator-";
const ERROR_PIPE_BUSY: i32 = 231;
const BUSY_PAUSE: Duration = Duration::from_millis(20);

pub type Stream = NamedPipeServer;

pub struct Listener {
    pipe: String,
    /// The instance that the next client connects to.
    waiting: NamedPipeServer,
    file: PathBuf,
}

/// The caller must apply a timeout, since this waits while the server attends to other clients.
pub async fn connect(folder: &Path, name: &str) -> io::Result<NamedPipeClient> {
    let id: u128 = fs::read_to_string(folder.join(name))?.parse().map_err(|_| io::ErrorKind::NotFound)?;
    loop {
        match ClientOptions::new().open(format!("{PREFIX}{id}")) {
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY) => tokio::time::sleep(BUSY_PAUSE).await,
            opened => return opened,
        }
    }
}

impl Listener {
    pub fn bind(folder: &Path, name: &str) -> io::Result<Self> {
        let (id, file) = (fastrand::u128(..), folder.join(name));
        let pipe = format!("{PREFIX}{id}");
        let waiting = ServerOptions::new().first_pipe_instance(true).create(&pipe)?;
        fs::write(&file, id.to_string())?;
        Ok(Self { pipe, waiting, file })
    }

    pub async fn accept(&mut self) -> io::Result<Stream> {
        let connected = self.waiting.connect().await;
        let stream = std::mem::replace(&mut self.waiting, ServerOptions::new().create(&self.pipe)?);
        connected.map(|()| stream)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        fs::remove_file(&self.file).ok();
    }
}
