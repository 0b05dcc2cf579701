//! Admits the members that gateways run for VPCDevices. It does no I/O. Times are in seconds since the Unix epoch.

use std::collections::{BTreeSet, HashMap};

use kube::ResourceExt;
use vpc_api::device::VPCDevice;
use vpc_protocol::{
    control::{Reason, Refusal},
    devices::Device,
};
use vpc_types::{
    credential::{credential_of_device, device_of_credential},
    key::PublicKey,
    labels::{self, Labels},
};

use super::admission::Admission;

#[derive(Clone, Debug, PartialEq)]
pub struct AcceptedDevice {
    pub listed: Device,
    pub credential_id: String,
    pub labels: Labels,
    /// Only a holder of the gateways' key can derive this key's private half, so its proof is the join's credential.
    member_key: PublicKey,
    expires_at: Option<i64>,
}

/// The devices that may join now.
#[derive(Default)]
pub struct Devices {
    by_name: HashMap<String, AcceptedDevice>,
    expiries: BTreeSet<(i64, String)>,
}

impl Devices {
    /// Updates or removes a device, and returns whether that is a change. An unreadable device must count as removed.
    pub fn set(&mut self, name: &str, device: Option<&VPCDevice>, now: i64) -> bool {
        let old = self.by_name.remove(name);
        old.as_ref().and_then(|old| old.expires_at).map(|time| self.expiries.remove(&(time, name.to_owned())));
        let new = device.and_then(accepted).filter(|new| new.expires_at.is_none_or(|time| now < time));
        self.expiries.extend(new.as_ref().and_then(|new| Some((new.expires_at?, name.to_owned()))));
        self.by_name.extend(new.map(|new| (name.to_owned(), new)));
        old.as_ref() != self.by_name.get(name)
    }

    /// Returns a device that has expired and must be removed, if there is one.
    pub fn expired(&self, now: i64) -> Option<String> {
        self.expiries.first().filter(|(time, _)| *time <= now).map(|(_, name)| name.clone())
    }

    pub fn get(&self, name: &str) -> Option<&AcceptedDevice> {
        self.by_name.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.by_name.keys()
    }

    /// Returns whether the ID is that of a device's credential which does not admit it to this network.
    pub fn has_ended(&self, id: &str, network: &str) -> bool {
        let is_current = |device: &AcceptedDevice| device.credential_id == id && device.listed.network == network;
        device_of_credential(id).is_some_and(|name| !self.get(name).is_some_and(is_current))
    }

    /// Finds the device that a join is for. `id` is the join's token, and names the key that the gateway has seen.
    pub fn identify(&self, network: &str, id: &str, member_key: Option<PublicKey>) -> Result<&AcceptedDevice, Refusal> {
        let named = device_of_credential(id).and_then(|name| self.get(name));
        named.filter(|device| Some(device.member_key) == member_key && !self.has_ended(id, network)).ok_or_else(|| {
            Reason::BadCredential
                .because(format!("network {network} has no such VPCDevice, or the gateway's key is old"))
        })
    }

    /// Checks that an admission's device still exists, with the same keys and labels.
    pub fn review(&self, admission: &Admission) -> Result<(), Refusal> {
        let Some(name) = admission.device() else { return Ok(()) };
        match self.identify(&admission.network, &admission.token_id, Some(admission.key)) {
            Ok(device) if device.labels == admission.labels => Ok(()),
            Ok(_) => Err(Reason::LabelsChanged.because(format!("VPCDevice {name} has other labels now"))),
            Err(_) => {
                Err(Reason::Revoked.because(format!("VPCDevice {name} is removed, has expired, or has a new key")))
            }
        }
    }
}

fn accepted(device: &VPCDevice) -> Option<AcceptedDevice> {
    let is_sound = device.metadata.deletion_timestamp.is_none() && labels::check_declared(&device.spec.labels).is_ok();
    let (name, key) = (device.name_any(), device.key().filter(|_| is_sound && device.is_accepted())?);
    Some(AcceptedDevice {
        credential_id: credential_of_device(&name, key),
        listed: Device { name, network: device.network().to_owned(), key, exit_node: device.spec.exit_node.clone() },
        labels: device.spec.labels.clone(),
        member_key: device.status.as_ref()?.member_key.clone()?.try_into().ok()?,
        expires_at: device.spec.expires_at.as_ref().map(|time| time.0.as_second()),
    })
}
