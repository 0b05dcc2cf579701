//! Turns the checks of identity providers into a network's status. It does no I/O. Times are in seconds since the Unix
//! epoch.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use vpc_api::{
    condition::{self, Condition, Conditioned, PROVIDER_UNREACHABLE, PROVIDER_UNUSABLE, PROVIDERS_READY},
    identity_provider::{IdentityProvider, ProviderStatus},
    network::VPCNetwork,
};

/// The outcome of one check. It has both parts if the keys came, and something else did not.
pub struct Check {
    pub found: Option<Found>,
    pub fault: Option<Fault>,
}

#[derive(Clone)]
pub struct Found {
    pub keys: String,
    pub offers_login: bool,
}

#[derive(Clone, PartialEq)]
pub struct Fault {
    pub is_outage: bool,
    pub message: String,
}

/// What this leader's checks of one provider add up to.
pub struct Observation {
    found: Option<Found>,
    pub fault: Option<Fault>,
    /// The first and the last check of the present run of successes.
    answering: Option<(i64, i64)>,
    /// The same for the run that the last outage has ended.
    before_outage: Option<(i64, i64)>,
    /// One check has failed after a success. That alone is no outage.
    pub is_in_doubt: bool,
}

pub struct Findings {
    pub statuses: Vec<ProviderStatus>,
    pub condition: Option<Condition>,
}

impl Observation {
    pub fn after(before: Option<Self>, Check { found, fault }: Check, now: i64) -> Self {
        let before = before.unwrap_or(Self {
            found: None,
            fault: None,
            answering: None,
            before_outage: None,
            is_in_doubt: false,
        });
        let is_in_doubt = fault.is_some() && before.answering.is_some() && !before.is_in_doubt;
        let before_outage = before.answering.filter(|_| fault.is_some() && !is_in_doubt).or(before.before_outage);
        let answering = match fault {
            None => Some((before.answering.map_or(now, |(since, _)| since), now)),
            Some(_) => before.answering.filter(|_| is_in_doubt),
        };
        Self {
            found: found.filter(|_| !is_in_doubt).or(before.found),
            fault: fault.filter(|_| !is_in_doubt),
            answering,
            before_outage,
            is_in_doubt,
        }
    }
}

pub fn findings<'a>(network: &VPCNetwork, observed: impl Fn(&IdentityProvider) -> Option<&'a Observation>) -> Findings {
    let providers = &network.spec.identity_providers;
    let status_of = |provider| {
        status(provider, IdentityProvider::status_in(provider, network.provider_statuses()), observed(provider))
    };
    let faults = Vec::from_iter(providers.iter().filter_map(|it| Some((&it.name, observed(it)?.fault.as_ref()?))));
    let unchecked = providers.iter().find(|provider| observed(provider).is_none());
    let condition = match (faults.first(), unchecked) {
        (Some((_, first)), _) => {
            let reason = if first.is_outage { PROVIDER_UNREACHABLE } else { PROVIDER_UNUSABLE };
            let messages = Vec::from_iter(faults.iter().map(|(name, fault)| format!("{name}: {}", fault.message)));
            Some(Condition::new(PROVIDERS_READY, false, reason, messages.join("; ")))
        }
        (None, Some(provider)) => {
            // A new leader leaves the last one's verdict in place until it has its own.
            let last = condition::find(network.conditions(), PROVIDERS_READY).cloned();
            let last = last.filter(|last| last.observed_generation == network.metadata.generation);
            last.or(Some(Condition::unknown(
                PROVIDERS_READY,
                "NotChecked",
                format!("{} has not answered yet", provider.name),
            )))
        }
        (None, None) => (!providers.is_empty()).then(|| {
            Condition::new(PROVIDERS_READY, true, "KeysFetched", "each identity provider answers with its keys")
        }),
    };
    Findings { statuses: providers.iter().map(status_of).collect(), condition }
}

fn status(
    provider: &IdentityProvider,
    last: Option<&ProviderStatus>,
    observed: Option<&Observation>,
) -> ProviderStatus {
    let (name, source) = (provider.name.clone(), provider.source().to_owned());
    let mut status = ProviderStatus { name, source, ..last.cloned().unwrap_or_default() };
    let Some(observed) = observed else { return status };
    if let Some(Found { keys, offers_login }) = observed.found.clone() {
        (status.keys, status.offers_login) = (keys, offers_login);
    }
    status.reachable = observed.answering.is_some();
    // After an outage, members get one step to renew before their missed renewals count. Only logins renew.
    let (step, confirmed) =
        (provider.confirmation_seconds(), status.reachable_until.as_ref().map(|time| time.0.as_second()));
    let is_due = |(since, until): &(i64, i64)| until - since.max(&confirmed.unwrap_or(i64::MIN)) >= step;
    // Relays count on the next step while the provider answers, so an outage must not take back the part that has passed.
    let is_last_part = |(since, until): &(i64, i64)| until - since >= step && Some(*until) > confirmed;
    let run = observed.answering.filter(is_due).or(observed.before_outage.filter(is_last_part));
    if let Some((_, until)) = run.filter(|_| status.offers_login) {
        status.reachable_until = Timestamp::from_second(until).ok().map(Time);
    }
    status
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn keys_outlast_an_outage_and_the_provider_counts_as_reachable_only_after_members_could_renew() {
        let spec = json!({"name": "a", "issuer": "https://a", "clientID": "vpc"});
        let (provider, mut observed, mut last) = (from_value::<IdentityProvider>(spec).unwrap(), None, None);
        let mut check = |now, answers: bool| {
            let found = answers.then(|| Found { keys: "keys".into(), offers_login: true });
            let fault = (!answers).then(|| Fault { is_outage: true, message: String::new() });
            observed = Some(Observation::after(observed.take(), Check { found, fault }, now));
            let status = status(&provider, last.as_ref(), observed.as_ref());
            last = Some(status.clone());
            assert_eq!(status.keys, "keys");
            (status.reachable, status.reachable_until.as_ref().map(|time| time.0.as_second()))
        };
        assert_eq!(
            [check(0, true), check(299, true), check(300, true)],
            [(true, None), (true, None), (true, Some(300))]
        );
        assert_eq!([check(400, false), check(401, true)], [(true, Some(300)); 2], "one failure is no outage");
        assert_eq!([check(600, true), check(685, true)], [(true, Some(600)); 2]);
        assert_eq!([check(700, false), check(701, false)], [(true, Some(600)), (false, Some(685))]);
        assert_eq!([check(9000, true), check(9299, true)], [(true, Some(685)); 2]);
        assert_eq!(check(9300, true), (true, Some(9300)));
    }
}
