//! Creates the Endpoints and EndpointSlices of the relays' discovery Service, so that relays need rights only to
//! objects with those names.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    core::v1::{Endpoints, Service},
    discovery::v1::EndpointSlice,
};
use kube::{Resource, ResourceExt};
use tokio::sync::Notify;
use vpc_k8s::{
    Cluster,
    cache::Cache,
    cache_task,
    discovery::{self, KUBERNETES_CONTROLLERS, MANAGED_BY, SERVICE_NAME},
    objects::{Only, Readable, Result, named},
};
use vpc_runtime::tasks::Tasks;
use vpc_types::{labels, transport::Family};

pub struct Discovery {
    name: String,
    services: Arc<Cache<Service>>,
    endpoints: Arc<Cache<Endpoints>>,
    slices: Arc<Cache<EndpointSlice>>,
}

impl Discovery {
    pub async fn start(cluster: &Cluster, namespace: &str, name: &str, tasks: &mut Tasks) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            services: cluster.within(namespace).watch().named(name).start(cluster, tasks).await,
            endpoints: cluster.within(namespace).watch().named(name).start(cluster, tasks).await,
            slices: cluster.within(namespace).watch().labelled(SERVICE_NAME, name).start(cluster, tasks).await,
        })
    }

    pub async fn keep(self: Arc<Self>) -> anyhow::Result<()> {
        let changed = Arc::new(Notify::new());
        let _subscriptions =
            [self.services.notify(&changed), self.endpoints.notify(&changed), self.slices.notify(&changed)];
        cache_task::on_each_change(&changed, Duration::ZERO, || self.ensure()).await
    }

    async fn ensure(&self) -> Result<()> {
        let stored = self.services.get(&self.name);
        let service = stored.as_ref().and_then(|service| service.readable());
        let Some(service) = service.filter(|s| !discovery::has_selector(s) && s.metadata.deletion_timestamp.is_none())
        else {
            for slice in Family::BOTH
                .into_iter()
                .filter_map(|family| self.slices.get(&discovery::slice_name(&self.name, family)))
            {
                self.slices.delete(slice.meta(), Only::ThisObject).await?;
            }
            return Ok(());
        };
        // The owner reference lets Kubernetes delete these objects with the Service, when no manager is left to do it.
        let owners = service.owner_ref(&()).map(|owner| vec![owner]);

        let found = self.endpoints.get(&self.name).and_then(|endpoints| endpoints.readable().cloned());
        let mut endpoints =
            discovery::unmirrored(found.clone().unwrap_or(Endpoints { metadata: named(&self.name), subsets: None }));
        endpoints.metadata.owner_references = owners.clone();
        match found {
            None => drop(self.endpoints.create(&endpoints).await?),
            Some(found) if found != endpoints => drop(self.endpoints.replace(&endpoints).await?),
            Some(_) => {}
        }

        for family in Family::BOTH {
            let name = discovery::slice_name(&self.name, family);
            let mut blank = EndpointSlice { metadata: named(&name), ..EndpointSlice::default() };
            blank.metadata.owner_references = owners.clone();
            let fresh = discovery::mirrored(blank, &endpoints, family);
            match self.slices.get_or_fetch(&name).await? {
                None => drop(self.slices.create(&fresh).await?),
                Some(slice) if slice.meta().owner_references == owners && has_type_of(slice.readable(), &fresh) => {
                    if let Some(mut slice) =
                        slice.readable().filter(|slice| !labels::contains(slice.labels(), fresh.labels())).cloned()
                    {
                        slice.labels_mut().extend(fresh.labels().clone());
                        self.slices.replace(&slice).await?;
                    }
                }
                // The slice is re-created: its address type is immutable, and an earlier Service's slice has stale
                // addresses.
                Some(slice) => {
                    self.slices.delete(slice.meta(), Only::ThisObject).await?;
                    self.slices.create(&fresh).await?;
                }
            }
        }
        for slice in self.slices.all() {
            if slice.labels().get(MANAGED_BY).is_some_and(|by| KUBERNETES_CONTROLLERS.contains(&by.as_str())) {
                tracing::info!(
                    "deleting EndpointSlice {}, left from when its Service had a selector",
                    slice.name_any()
                );
                self.slices.delete(slice.meta(), Only::ThisObject).await?;
            }
        }
        Ok(())
    }
}

fn has_type_of(slice: Option<&EndpointSlice>, wanted: &EndpointSlice) -> bool {
    slice.is_some_and(|slice| slice.address_type == wanted.address_type)
}
