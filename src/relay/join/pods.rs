//! Validates pods' ServiceAccount tokens with TokenReviews, since only the API server can judge them.

use std::{convert::Infallible, time::Duration};

use chrono::Utc;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use vpc_auth::{jwt, token::Token};
use vpc_k8s::{Cluster, objects::Objects};
use vpc_protocol::control::{AUDIENCE, Reason, Refusal};
use vpc_runtime::{logging::LogOnce, metrics::Metrics};

use super::admission::Pod;

/// Anybody can trigger a review, so this limit bounds the load that strangers can put on the API server.
const PARALLEL_REVIEWS: usize = 16;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(8);
/// A token can expire while the API is down. The kubelet gets this long to renew it once the API is back.
const EXPIRY_GRACE: Duration = Duration::from_secs(300);

pub struct Pods {
    reviews: Objects<TokenReview>,
    interval: Duration,
    calls: Semaphore,
    log_once: Mutex<LogOnce>,
    valid: IntCounter,
    invalid: IntCounter,
    failed: IntCounter,
}

impl Pods {
    pub fn new(cluster: &Cluster, interval: Duration, metrics: &Metrics) -> Self {
        let results = metrics.counters("relay_token_reviews_total", "Reviews of pods' tokens.", &["result"]);
        let [valid, invalid, failed] = ["valid", "invalid", "error"].map(|result| results.with_label_values(&[result]));
        let (calls, log_once) = (Semaphore::new(PARALLEL_REVIEWS), Mutex::default());
        Self { reviews: cluster.all(), interval, calls, log_once, valid, invalid, failed }
    }

    /// Returns the pod that a token belongs to. The refusal is `Unavailable` if the API server gave no verdict.
    pub async fn identify(&self, token: &Token) -> Result<Pod, Refusal> {
        let spec = TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.reveal().into()) };
        let review = async {
            let _call = self.calls.acquire().await;
            self.reviews
                .create(&TokenReview { spec, ..TokenReview::default() })
                .await
                .map_err(|error| error.to_string())
        };
        match timeout(REVIEW_TIMEOUT, review).await.unwrap_or_else(|_| Err("the Kubernetes API is too slow".into())) {
            Ok(review) => {
                let pod = pod_in(review.status.unwrap_or_default());
                if pod.is_ok() { &self.valid } else { &self.invalid }.inc();
                pod
            }
            Err(cause) => {
                self.failed.inc();
                self.log_once.lock().raise(&format!("cannot review a pod's token: {cause}"));
                Err(Reason::Unavailable.because("the relay cannot have the token reviewed: see the relay's log"))
            }
        }
    }

    /// Reviews the pod's token periodically, and fails once the pod or its ServiceAccount is gone. `offered` holds the
    /// latest token that the agent has sent.
    pub async fn watch_over(
        &self,
        pod: &Pod,
        mut held: Token,
        offered: &Mutex<Option<Token>>,
    ) -> Result<Infallible, Refusal> {
        let mut expired_since = None;
        loop {
            // The jitter spreads out the reviews of members that joined together.
            sleep(self.interval.mul_f64(0.75 + fastrand::f64() / 4.0)).await;
            let newer = offered.lock().clone().filter(|offered| *offered != held);
            if let Some(newer) = newer
                && self.identify(&newer).await.is_ok_and(|found| found == *pod)
            {
                (held, expired_since) = (newer, None);
                continue;
            }
            match self.identify(&held).await {
                Ok(_) => {}
                Err(refusal) if refusal.reason == Reason::Unavailable => expired_since = None,
                Err(_)
                    if jwt::expiry_of(&held).is_some_and(|expiry| expiry <= Utc::now().timestamp())
                        && expired_since.get_or_insert_with(Instant::now).elapsed() < EXPIRY_GRACE => {}
                Err(refusal) => return Err(Reason::Revoked.because(refusal.message)),
            }
        }
    }
}

fn pod_in(status: TokenReviewStatus) -> Result<Pod, Refusal> {
    let refuse = |why: &str| {
        let cure = format!(
            "use a running pod's projected token with the audience {AUDIENCE}, or for another cluster's an entry in \
             spec.identityProviders that has its issuer, audience and keys"
        );
        Reason::BadCredential.because(format!("the ServiceAccount token {why:.400}: {cure}"))
    };
    // An authenticator that does not support audiences omits them, so the audience is checked here.
    if status.authenticated != Some(true) || !status.audiences.iter().flatten().any(|audience| audience == AUDIENCE) {
        return Err(refuse(&format!("is not valid ({})", status.error.as_deref().unwrap_or("no reason given"))));
    }
    let user = status.user.unwrap_or_default();
    let extra = |key: &str| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first().cloned();
    let pod = || {
        let (namespace, account) = account_of(user.username.as_ref()?)?;
        let (namespace, account) = (namespace.to_owned(), account.to_owned());
        Some(Pod { namespace, account, name: extra("pod-name")?, uid: extra("pod-uid")? })
    };
    pod().ok_or_else(|| refuse("is bound to no pod"))
}

/// Returns the namespace and the name of the ServiceAccount in a user name.
pub(crate) fn account_of(user: &str) -> Option<(&str, &str)> {
    user.strip_prefix("system:serviceaccount:")?.split_once(':')
}
