//! The parts of the agent that own no socket, for the simulator to run.

pub use super::{
    control::{
        Action, CHORE_INTERVAL, CONNECT_TIMEOUT, Control, Dial, Event, Identity, JOIN_TIMEOUT, Joined, Learned,
        Liveness, Meters, Progress, Settings, Verdict,
    },
    control_loop::now,
    credentials::Presented,
    dns::{Resolver, zone::Found},
    packets::{Command, Counters, Datapath, LinkId, LocalPolicy, Settings as DatapathSettings, Thread},
    routes::{RouteOptions, map::RouteMap},
    services::feed::Feed,
};
