//! The reasons for which the relay drops a datagram.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DropReason {
    /// The datagram is a binding request that fails authentication.
    BadBinding,
    /// The datagram cannot be parsed.
    Malformed,
    /// The datagram is from a device, and no gateway is connected, or not the one that has its session.
    NoGateway,
    /// The destination is at a relay to which there is no link.
    NoLink,
    /// The queue of the destination's WebSocket is full.
    QueueFull,
    /// The datagram is a binding request whose counter is not above the last one.
    ReplayedBinding,
    /// The datagram did not come from the address that is bound to its session.
    UnboundSender,
    /// The destination is not connected, or has no address yet.
    UnknownDestination,
    /// The header names no session of this relay.
    UnknownSession,
}

impl DropReason {
    /// Returns the value of the metric label `reason`.
    pub fn label(self) -> &'static str {
        match self {
            Self::BadBinding => "bad_binding",
            Self::Malformed => "malformed",
            Self::NoGateway => "no_gateway",
            Self::NoLink => "no_link",
            Self::QueueFull => "queue_full",
            Self::ReplayedBinding => "replayed_binding",
            Self::UnboundSender => "unbound_sender",
            Self::UnknownDestination => "unknown_destination",
            Self::UnknownSession => "unknown_session",
        }
    }
}
