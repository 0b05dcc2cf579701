//! The parts of the agent that own no clock and no socket, for the simulator to run.

pub use super::{
    control::{
        Action, CHORE_INTERVAL, CONNECT_TIMEOUT, Connection, Control, Dial, Event, Handshake, Identity, JOIN_TIMEOUT,
        Joined, Learned, Liveness, Now, Progress, Settings, Verdict, addresses_of,
    },
    dns::{Resolver, zone::Found},
    packets::{Command, Counters, Datapath, LinkId, LocalPolicy, Settings as DatapathSettings},
    pod::Presented,
    routes::{RouteOptions, map::RouteMap},
    services::feed::Feed,
};
