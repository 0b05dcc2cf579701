//! Replaces `host` on systems that have no TUN mode. Its types have no values, so only `TunMode::open` can be called.

use std::net::IpAddr;

use vpc_runtime::{admin::Readiness, metrics::Metrics, tasks::Tasks};
use vpc_service_proxy::Balancer;
use vpc_types::address::{Index, Ranges};

use super::{
    Config, Purpose,
    dns::Resolver,
    drain::CountUnfinished,
    packets::{Packets, Settings},
};

pub enum TunMode {}

pub enum Host {}

pub enum Reconciler {}

impl TunMode {
    pub fn open(_: &str, _: &Purpose, _: usize, _: bool, _: &Readiness) -> anyhow::Result<Self> {
        anyhow::bail!("a TUN device needs Linux: add --userspace")
    }

    pub fn start_balancer(&self, _: &Metrics, _: &mut Tasks) -> anyhow::Result<Balancer> {
        match *self {}
    }

    pub async fn start(
        self,
        _: &Config,
        _: &Purpose,
        _: Settings,
        _: &Resolver,
        _: &Metrics,
        _: &mut Tasks,
    ) -> anyhow::Result<(Host, Packets)> {
        match self {}
    }
}

impl Host {
    pub async fn attach(&mut self, _: Ranges, _: Index, _: &[IpAddr]) -> anyhow::Result<Option<String>> {
        match *self {}
    }

    pub fn reconciler(&self) -> Reconciler {
        match *self {}
    }

    pub fn unfinished(&self) -> CountUnfinished {
        match *self {}
    }

    pub fn apply_routes(&self) {
        match *self {}
    }

    pub fn has_applied_routes(&self) -> bool {
        match *self {}
    }

    pub async fn routes_applied(&mut self) {
        match *self {}
    }

    pub fn apply_dns(&mut self) {
        match *self {}
    }
}

impl Reconciler {
    pub async fn remove(&self, _: bool) -> anyhow::Result<()> {
        match *self {}
    }
}
