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
    /// The services that the relay in use lists. A detour may only add endpoints to those.
    listed: HashSet<String>,
}

#[derive(Default)]
struct View {
    routers: Routers,
    services: BTreeMap<String, Service>,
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
        slices.keys().try_for_each(|name| feed.set_slice(&copy_name(name, id), None)).map(|()| true)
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
                // Only the relay in use may open a port for a node's pods.
                view.services.insert(name.clone(), Service { published: false, ..service });
                self.apply_service(&name, feed)?;
            }
            ToAgent::ServiceGone { name } => {
                view.services.remove(&name);
                self.apply_service(&name, feed)?;
            }
            ToAgent::Slice { name, slice } => {
                view.slices.insert(name.clone(), slice);
                self.apply_slice(&name, feed)?;
            }
            ToAgent::SliceGone { name } => {
                view.slices.remove(&name);
                feed.set_slice(&copy_name(&name, from), None)?;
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
            slices.keys().try_for_each(|name| self.apply_slice(name, feed))?;
            services.keys().try_for_each(|name| self.apply_service(name, feed))?;
        }
        Ok(())
    }

    /// Lists the endpoints that the detours have in this slice, and that the relay in use does not.
    pub fn apply_slice(&self, name: &str, feed: &mut Feed) -> anyhow::Result<()> {
        for (id, slice) in self.views.iter().filter_map(|(id, view)| Some((*id, view.slices.get(name)?))) {
            let (mut slice, listed) = (slice.clone(), feed.addresses_in(name));
            slice.endpoints.retain(|endpoint| !listed.contains(&endpoint.address));
            feed.set_slice(&copy_name(name, id), Some(slice))?;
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

/// Returns the name under which a detour's version of a slice stands beside the others.
fn copy_name(slice: &str, id: LinkId) -> String {
    format!("{slice}@{id}")
}
