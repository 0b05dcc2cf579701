//! Tests an agent alongside the other programs of an ordinary host.

mod firewalls;
mod repair;
mod unit;

pub use self::{firewalls::*, repair::*, unit::*};
