//! Builds a Kubernetes client that can reach the API server wherever kubectl can.
//!
//! kube's default client cannot: it lets `NO_PROXY` override `proxy-url` and rejects a certificate that is its own CA.
//! It also sends no keepalives.

mod connector;
mod proxy;
pub mod retry;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use hyper::Uri;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tower::{BoxError, ServiceBuilder};
use vpc_auth::server_verifier::Verifier;

use self::proxy::Proxy;

/// The API server's address, our credentials for it, and the choice of proxy.
pub struct Access {
    config: Config,
    way: ProxyChoice,
}

enum ProxyChoice {
    /// In-cluster access uses no proxy. A pod's proxy variables are meant for external traffic, and seldom exempt the
    /// `kubernetes` Service.
    Direct,
    ProxyUrl(String),
    ByEnvironment,
}

impl Access {
    /// Loads the kubeconfig. If that fails and no file or context was named, it falls back to the pod's ServiceAccount.
    pub async fn find(file: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        // kube's errors repeat their sources, so only the outermost is shown.
        match Self::from_kubeconfig(file, context).await {
            Ok(access) => Ok(access),
            Err(error) if file.is_some() || context.is_some() => Err(anyhow!("{error}")),
            Err(error) => match Config::incluster() {
                Ok(config) => Ok(Self { config, way: ProxyChoice::Direct }),
                Err(in_pod) if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                    Err(anyhow!("{error}; {in_pod}"))
                }
                Err(_) => Err(anyhow!("{error}")),
            },
        }
    }

    async fn from_kubeconfig(file: Option<&Path>, context: Option<&str>) -> Result<Self, KubeconfigError> {
        let mut file = file.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
        let context = context.map(str::to_owned).or(file.current_context.clone());
        let chosen = file.contexts.iter().find(|one| Some(&one.name) == context.as_ref());
        let name = chosen.and_then(|one| Some(&one.context.as_ref()?.cluster));
        let cluster = file.clusters.iter_mut().find(|one| Some(&one.name) == name).and_then(|one| one.cluster.as_mut());
        // Without a placeholder URL, kube would parse HTTPS_PROXY and fail on a bad value even if it does not apply.
        let proxy_url = cluster.and_then(|cluster| cluster.proxy_url.replace("http://unused.invalid".to_owned()));
        let mut config =
            Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..KubeConfigOptions::default() })
                .await?;
        if let Some(told) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
            told.proxy_url.clone_from(&proxy_url);
        }
        Ok(Self {
            config,
            way: proxy_url.filter(|url| !url.is_empty()).map_or(ProxyChoice::ByEnvironment, ProxyChoice::ProxyUrl),
        })
    }

    /// Replaces the configured address with `server`, if given, and keeps every other setting.
    pub fn at(mut self, server: Option<Uri>) -> Self {
        self.config.cluster_url = server.unwrap_or(self.config.cluster_url);
        self
    }

    /// Builds the client. It closes a connection on which the server sends nothing for `silence`.
    pub(super) fn client(self, silence: Duration) -> anyhow::Result<Client> {
        let Self { config, way } = self;
        let proxy = match way {
            ProxyChoice::Direct => None,
            ProxyChoice::ProxyUrl(url) => Some(Proxy::parse("the kubeconfig's proxy-url", &url)?),
            ProxyChoice::ByEnvironment => {
                Proxy::from_environment(&config.cluster_url, |name| std::env::var(name).ok())?
            }
        };
        let outermost = |error: kube::Error| anyhow!("{error}");
        let mut tls = config.rustls_client_config().map_err(outermost)?;
        if let Some(roots) = config.root_cert.clone().filter(|_| !config.accept_invalid_certs) {
            let verifier = Verifier::new(roots, config.root_cert_file.clone(), tls.crypto_provider());
            tls.dangerous().set_certificate_verifier(Arc::new(verifier));
        }
        let name = config.tls_server_name.clone().filter(|name| !name.is_empty()).map(TryInto::try_into).transpose();
        let name = name.context("the kubeconfig's tls-server-name is neither a host name nor an address")?;
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_idle_timeout(connector::KEEPALIVE_AFTER)
            .pool_timer(TokioTimer::new())
            .build(connector::build(tls, name, proxy, silence));
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .retry(retry::RetryAfter::default())
            .option_layer(config.auth_layer().map_err(outermost)?)
            .layer(config.extra_headers_layer().map_err(outermost)?)
            .map_err(BoxError::from)
            .service(http);
        Ok(Client::new(service, config.default_namespace))
    }
}
