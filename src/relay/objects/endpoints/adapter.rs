//! Reads and writes the discovery Service's Endpoints and its two EndpointSlices together.

use std::net::IpAddr;

use k8s_openapi::api::{
    core::v1::{EndpointPort, Endpoints, Service},
    discovery::v1::EndpointSlice,
};
use vpc_k8s::{
    Cluster, discovery,
    objects::{ApiError, Kind, Objects, Result},
};
use vpc_types::transport::Family;

pub struct Adapter {
    name: String,
    services: Objects<Service>,
    endpoints: Objects<Endpoints>,
    slices: Objects<EndpointSlice>,
}

/// The objects as they were read.
pub struct Found {
    pub port: u16,
    ports: Vec<EndpointPort>,
    endpoints: Endpoints,
    slices: Vec<(Family, EndpointSlice)>,
}

impl Found {
    pub fn addresses(&self) -> Vec<IpAddr> {
        discovery::addresses_in(&self.endpoints)
    }
}

impl Adapter {
    pub fn new(cluster: &Cluster, namespace: &str, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            services: cluster.within(namespace),
            endpoints: cluster.within(namespace),
            slices: cluster.within(namespace),
        }
    }

    /// Reads the objects. The inner error says why the Service cannot be maintained. A failed read is never treated as
    /// an empty list.
    pub async fn read(&self) -> Result<std::result::Result<Found, String>> {
        let name = &self.name;
        let Some(service) = get(&self.services, name).await? else {
            return Ok(Err(format!("Service {name} does not exist: create it, or pass another --endpoint-service")));
        };
        if discovery::has_selector(&service) {
            return Ok(Err(format!("Service {name} has a selector: remove it, or pass --endpoint-reconciler=none")));
        }
        let Some((port, ports)) = discovery::ports_of(&service) else {
            return Ok(Err(format!("Service {name} needs a port whose targetPort is a number")));
        };
        // The slices are read before the Endpoints, so that a slice written from newer Endpoints makes our write
        // conflict.
        let mut slices = Vec::new();
        for family in Family::BOTH {
            slices.extend(get(&self.slices, &discovery::slice_name(name, family)).await?.map(|slice| (family, slice)));
        }
        let endpoints = get(&self.endpoints, name).await?.ok_or_else(|| self.missing("Endpoints"));
        Ok(endpoints.map(|endpoints| Found { port, ports, endpoints, slices }))
    }

    /// Writes only what differs, and only over the versions that were read. Returns whether both slices exist.
    pub async fn write(&self, found: Found, addresses: &[IpAddr]) -> Result<bool> {
        let endpoints = discovery::filled(found.endpoints.clone(), addresses, found.ports);
        if endpoints != found.endpoints {
            self.endpoints.replace(&endpoints).await?;
        }
        for (family, slice) in &found.slices {
            let wanted = discovery::mirrored(slice.clone(), &endpoints, *family);
            if wanted != *slice {
                self.slices.replace(&wanted).await?;
            }
        }
        Ok(found.slices.len() == Family::BOTH.len())
    }

    pub fn missing(&self, what: &str) -> String {
        format!("Service {0} lacks its {what}: run vpc-manager with --endpoint-service={0}", self.name)
    }
}

async fn get<K: Kind>(objects: &Objects<K>, name: &str) -> Result<Option<K>> {
    let unreadable = |error| ApiError::Refused(format!("{} {name} cannot be read ({error})", K::kind(&())));
    objects.get(name).await?.map(|stored| stored.0.map_err(unreadable)).transpose()
}
