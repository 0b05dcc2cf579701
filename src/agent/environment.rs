//! The parts of a running member that its control core acts on, or hears from.

use tokio::sync::{mpsc, watch};
use vpc_protocol::control::MemberState;
use vpc_types::closed_port::ClosedPort;

use super::{
    Config,
    dns::{Question, Resolver},
    login::session::Session,
    mode::Host,
    packets::Packets,
    probe::Prober,
    state::State,
    underlay::Underlay,
};

pub struct Environment {
    pub config: Config,
    pub state: State,
    pub host: Host,
    pub packets: Packets,
    pub resolver: Resolver,
    pub underlay: Underlay,
    pub member_state: watch::Receiver<MemberState>,
    pub questions: mpsc::Receiver<Question>,
    pub overlap: watch::Sender<Option<String>>,
    pub is_node: bool,
    pub closed_ports: watch::Receiver<Vec<ClosedPort>>,
    pub prober: Prober,
    pub session: Session,
}
