//! Replaces `kernel` on systems that have no nftables, where no `Balancer` can exist.

use tokio::sync::watch;

use super::{Catalog, Status};

#[derive(Clone)]
pub enum Balancer {}

impl Balancer {
    pub fn update(&self, _: impl FnOnce(&mut Catalog)) {
        match *self {}
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        match *self {}
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        match *self {}
    }
}
