//! Asks a relay for what it tells only observers, which are those who may read the Secret `vpc-observer`.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use axum::{
    body::Body,
    http::{Request, header},
};
use futures::{FutureExt, future};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use vpc_api::relay::Relay;
use vpc_auth::{certificates::RELAY_NAME, tls};
use vpc_k8s::{
    Cluster,
    objects::ApiError,
    secrets::{self, CA_CERT, OBSERVER, TOKEN},
};
use vpc_protocol::devices::OBSERVER_HEADER;
use vpc_transport::{connect, https};
use vpc_types::names::HostPort;

pub struct Observer {
    cluster: Cluster,
    namespace: String,
    token: String,
    trust: Arc<ClientConfig>,
}

impl Observer {
    pub async fn new(cluster: &Cluster, namespace: &str) -> anyhow::Result<Self> {
        let secret = match cluster.within::<Secret>(namespace).get(OBSERVER).await {
            // The usual advice would grant every Secret, and with them the CA's key.
            Err(ApiError::Refused(_)) => {
                bail!("they take the Secret {OBSERVER} in {namespace}: ask for the permission to get that one Secret")
            }
            secret => secret?,
        };
        let entries = secret.and_then(|secret| secrets::text(&secret, TOKEN).zip(secrets::text(&secret, CA_CERT)));
        let (token, bundle) = entries.with_context(|| format!("there is no Secret {OBSERVER} in {namespace}"))?;
        Ok(Self {
            cluster: cluster.clone(),
            namespace: namespace.to_owned(),
            token,
            trust: tls::client_config(&bundle)?,
        })
    }

    pub async fn ask<T: DeserializeOwned>(&self, relay: &Relay, path: &str, limit: Duration) -> anyhow::Result<T> {
        let page = timeout(limit, self.get(relay, path)).await.ok().context("no answer").flatten();
        let name = relay.name_any();
        let page =
            page.with_context(|| format!("relay {name} answers neither at its address nor through pods/proxy"))?;
        serde_json::from_slice(&page).with_context(|| format!("the answer of relay {name} is malformed"))
    }

    /// Tries both ways at once: this machine may not reach the relay, and a relay on a VM has no pod.
    async fn get(&self, relay: &Relay, path: &str) -> anyhow::Result<Vec<u8>> {
        let direct = async {
            let addresses = connect::resolve(&relay.spec.addresses).await;
            ensure!(!addresses.is_empty(), "it has no address outside the cluster");
            let request = Request::get(path).header(header::HOST, RELAY_NAME).header(OBSERVER_HEADER, &self.token);
            let (stream, request) = (connect::tcp(addresses, None).await?, request.body(Body::empty())?);
            let explain = |error: &_| anyhow::anyhow!("{error}");
            let response = https::exchange(stream, (self.trust.clone(), RELAY_NAME), request, explain).await?.response;
            ensure!(response.status().is_success(), "it answers {}", response.status());
            Ok(response.into_body().to_vec())
        };
        let proxied = async {
            let internal = relay.spec.internal_addresses.iter().find_map(|address| address.parse::<HostPort>().ok());
            let port = internal.context("it does not run in a pod")?.parts().1;
            let pods = self.cluster.within::<Pod>(&self.namespace);
            match pods.get_from(&relay.name_any(), port, path, (OBSERVER_HEADER, &self.token)).await {
                // The API server answers for a pod that is down as if it were down itself.
                Err(ApiError::Unreachable(_)) => bail!("it may be restarting"),
                page => Ok(page?.into_bytes()),
            }
        };
        future::select_ok([direct.boxed_local(), proxied.boxed_local()]).await.map(|(page, _)| page)
    }
}
