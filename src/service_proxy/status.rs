//! Reports how far the kernel's tables have followed the catalog.

use std::{
    collections::BTreeMap,
    time::{Instant, SystemTime},
};

use super::Family;

pub type Status = BTreeMap<Family, TableStatus>;

#[derive(Clone, Debug, Default)]
pub struct TableStatus {
    /// The time at which changes were last programmed.
    pub updated: Option<SystemTime>,
    /// The arrival time of the oldest change that is not programmed yet.
    pub behind_since: Option<Instant>,
    /// The reason why the last attempt failed, and how to fix it. It has already been logged.
    pub problem: Option<String>,
}
