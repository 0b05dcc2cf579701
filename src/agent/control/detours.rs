//! Adds the routers, services and endpoints that only a detour knows to those of the relay in use. It does no I/O.
//!
//! A detour is a connected relay that the relay in use has no way to. Each of the two lists only the routers that it
//! reaches, and in a closed network only such endpoints.

use std::collections::{BTreeMap, HashSet};

use vpc_protocol::{
    control::ToAgent,
    services::{Service, Slice},
};

use crate::{packets::LinkId, routes::Routers, services::feed::Feed};

#[derive(Default)]
pub struct Detours {
    views: BTreeMap<LinkId, View>,
    /// The services that the relay in use lists. A detour's word does not change those.
    listed: HashSet<String>,
}

#[derive(Default)]
struct View {
    routers: Routers,
    services: BTreeMap<String, Service>,
    /// Each slice has its connection's ID in its name, so that it stands beside the other relays' versions.
    slices: BTreeMap<String, Slice>,
}

impl Detours {
    pub fn add(&mut self, id: LinkId) {
        self.views.entry(id).or_default();
    }

    /// Returns whether the connection was a detour.
    pub fn remove(&mut self, id: LinkId, feed: &mut Feed) -> anyhow::Result<bool> {
        let Some(View { services, slices, .. }) = self.views.remove(&id) else { return Ok(false) };
        services.keys().try_for_each(|name| self.apply_service(name, feed))?;
        slices.keys().try_for_each(|name| feed.set_slice(name, None)).map(|()| true)
    }

    pub fn routers(&self) -> impl Iterator<Item = &Routers> {
        self.views.values().map(|view| &view.routers)
    }

    /// Handles an update from a relay that is not in use. Returns whether the routers may have changed.
    pub fn take_update(&mut self, from: LinkId, message: ToAgent, feed: &mut Feed) -> anyhow::Result<bool> {
        let Some(view) = self.views.get_mut(&from) else { return Ok(false) };
        match message {
            ToAgent::Router { index, router } => return view.routers.set(index, Some(router)).map(|()| true),
            ToAgent::RouterGone { index } => return view.routers.set(index, None).map(|()| true),
            ToAgent::Reset => {
                self.remove(from, feed)?;
                self.add(from);
                return Ok(true);
            }
            ToAgent::Service { name, service } => {
                view.services.insert(name.clone(), service);
                self.apply_service(&name, feed)?;
            }
            ToAgent::ServiceGone { name } => {
                view.services.remove(&name);
                self.apply_service(&name, feed)?;
            }
            ToAgent::Slice { name, slice } => {
                view.slices.insert(format!("{name}@{from}"), slice.clone());
                feed.set_slice(&format!("{name}@{from}"), Some(slice))?;
            }
            ToAgent::SliceGone { name } => {
                view.slices.remove(&format!("{name}@{from}"));
                feed.set_slice(&format!("{name}@{from}"), None)?;
            }
            _ => {}
        }
        Ok(false)
    }

    /// Handles the word of the relay in use about a service.
    pub fn set_listed(&mut self, name: String, service: Option<Service>, feed: &mut Feed) -> anyhow::Result<()> {
        if service.is_none() {
            self.listed.remove(&name);
            return self.apply_service(&name, feed);
        }
        feed.set_service(&name, service)?;
        self.listed.insert(name);
        Ok(())
    }

    /// Starts a snapshot of the relay in use, with all that the detours know.
    pub fn begin_snapshot(&mut self, feed: &mut Feed) -> anyhow::Result<()> {
        feed.begin_snapshot();
        self.listed.clear();
        for View { services, slices, .. } in self.views.values() {
            slices.iter().try_for_each(|(name, slice)| feed.set_slice(name, Some(slice.clone())))?;
            services.keys().try_for_each(|name| self.apply_service(name, feed))?;
        }
        Ok(())
    }

    fn apply_service(&self, name: &str, feed: &mut Feed) -> anyhow::Result<()> {
        if self.listed.contains(name) {
            return Ok(());
        }
        feed.set_service(name, self.views.values().find_map(|view| view.services.get(name)).cloned())
    }
}
