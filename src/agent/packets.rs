//! The agent's packet loops. Each has a thread of its own, and shares no lock with the control side.

mod command;
mod counters;
mod datapath;
mod device;
mod dispatch;
mod drop_reason;
mod engine;
mod firewall;
mod flow_log;
mod flow_rate;
mod flows;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod inner;
mod lookups;
mod output;
mod overtaking;
mod path_size;
mod peer;
mod peer_map;
mod reassembly;
pub mod refusal;
mod route;
mod routers;
mod shards;
mod silence;
mod tail;
mod trial;
mod uplinks;
mod worker;

use std::{io, net::UdpSocket, sync::Arc, time::Instant};

use anyhow::Context;
use prometheus::IntCounter;
use tokio::sync::{mpsc, oneshot, watch};
use vpc_command_line::flags::ListenAddr;
use vpc_platform::{
    packets::inputs::{Inputs, Waker},
    socket_options,
};
use vpc_protocol::{control::MAX_PEERS, datagram::Header, frame};
use vpc_runtime::{metrics::Metrics, tasks::Tasks};
use vpc_transport::udp_metrics;

pub use self::{
    command::Command,
    counters::{Counters, Drops},
    datapath::{Datapath, Settings},
    device::Device,
    dispatch::{Thread, owner_of},
    drop_reason::DropReason,
    engine::{
        Introduction,
        status::{EngineStatus, PeerStatus, StatusQuery},
    },
    firewall::{LocalPolicy, Published},
    flows::InFlight,
    output::{Buffers, Request},
    route::is_worth_trying,
    routers::Offer,
    uplinks::{LinkId, Udp},
};
use self::{shards::Shards, worker::Worker};

use crate::flow_reports::FlowReports;

const MAX_QUEUED_COMMANDS: usize = 1024;
/// A frame of up to 64 KiB waits until the queue is this short, which slows the WebSocket down.
const MAX_QUEUED_FRAMES: usize = 16;

/// The control side's handle to the packet threads.
pub struct Packets {
    pub commands: Commands,
    pub requests: mpsc::Receiver<Request>,
    pub udp: watch::Receiver<Vec<(LinkId, Udp)>>,
    pub received: IntCounter,
    pub port: u16,
    pub flow_reports: Arc<FlowReports>,
}

#[derive(Clone)]
pub struct Commands(Arc<[(mpsc::Sender<Command>, Waker)]>);

impl Commands {
    /// Returns the handle to a single packet thread, and that thread's inbox.
    pub fn for_one(waker: Waker) -> (Self, mpsc::Receiver<Command>) {
        let (sender, inbox) = mpsc::channel(MAX_QUEUED_COMMANDS);
        (Self([(sender, waker)].into()), inbox)
    }

    /// Sends the command to each packet thread that needs it.
    pub async fn send(&self, command: Command) {
        if let Command::Frame(frame) = command {
            return self.send_frame(frame).await;
        }
        for (position, thread) in self.0.iter().enumerate().rev() {
            let copy = match &command {
                _ if position == self.first_for(&command) => return deliver(thread, command).await,
                &Command::Address { ranges, index } => Command::Address { ranges, index },
                Command::Candidates(candidates) => Command::Candidates(candidates.clone()),
                Command::Published { open, withdrawn } => {
                    Command::Published { open: open.clone(), withdrawn: withdrawn.clone() }
                }
                Command::Routers(offers) => Command::Routers(offers.clone()),
                Command::DenyAll => Command::DenyAll,
                Command::EndFlowLog => Command::EndFlowLog,
                Command::OnLink(ranges) => Command::OnLink(ranges.clone()),
                _ => continue,
            };
            deliver(thread, copy).await;
        }
    }

    /// Gives each thread the datagrams of its own peers, so that they stay in order.
    async fn send_frame(&self, mut frame: Vec<u8>) {
        let owner = |datagram: &[u8]| Header::parse(datagram).map_or(0, |header| owner_of(header.source, self.0.len()));
        let mut parts = vec![Vec::new(); self.0.len()];
        // A frame nearly always comes from one peer, and then needs no copy.
        let first = frame::datagrams_in(&mut frame).next().map_or(0, |datagram| owner(datagram));
        if frame::datagrams_in(&mut frame).all(|datagram| owner(datagram) == first) {
            parts[first] = frame;
        } else {
            frame::datagrams_in(&mut frame).for_each(|datagram| frame::append(&mut parts[owner(datagram)], datagram));
        }
        for (thread, part) in self.0.iter().zip(parts).filter(|(_, part)| !part.is_empty()) {
            thread.0.reserve_many(MAX_QUEUED_COMMANDS - MAX_QUEUED_FRAMES).await.ok();
            deliver(thread, Command::Frame(part)).await;
        }
    }

    /// Queries the packet threads and merges their answers. Returns `None` once the threads have ended.
    pub async fn engine_status(&self, query: StatusQuery) -> Option<EngineStatus> {
        let mut whole = EngineStatus::default();
        for (position, thread) in self.0.iter().enumerate() {
            if query.peer.is_none_or(|peer| owner_of(peer, self.0.len()) == position) {
                let (asker, part) = oneshot::channel();
                deliver(thread, Command::QueryStatus(query, asker)).await;
                whole.extend(part.await.ok()?);
            }
        }
        Some(whole)
    }

    fn first_for(&self, command: &Command) -> usize {
        match command {
            Command::Peer { index, .. }
            | Command::PeerGone(index)
            | Command::PeerDenied(index)
            | Command::Recheck(index) => owner_of(*index, self.0.len()),
            _ => 0,
        }
    }
}

async fn deliver((inbox, waker): &(mpsc::Sender<Command>, Waker), command: Command) {
    inbox.send(command).await.ok();
    waker.wake();
}

/// Opens the UDP socket. Its firewall `mark` keeps its packets from being routed into our own tunnel.
pub fn open_port<T>(mark: Option<u32>, into_inputs: impl FnOnce(UdpSocket) -> io::Result<T>) -> anyhow::Result<T> {
    let socket = ListenAddr::Everywhere(0).udp();
    let marked = socket.and_then(|socket| socket_options::set_mark(&socket, mark).map(|()| socket));
    marked.and_then(into_inputs).context("cannot open a UDP socket")
}

/// Starts a packet thread for each entry of `threads`, which holds the thread's inputs and a function that builds its
/// device around them. The threads end when the last `Commands` is dropped.
pub fn start<I: Inputs + ?Sized + 'static, D: Device>(
    threads: Vec<(Box<I>, impl FnOnce(Box<I>) -> anyhow::Result<D> + Send + 'static)>,
    settings: Settings,
    metrics: &Metrics,
    tasks: &mut Tasks,
) -> anyhow::Result<Packets> {
    let (wakers, first) = (Vec::from_iter(threads.iter().map(|(inputs, _)| inputs.waker())), &threads[0].0);
    udp_metrics::export(first.statistics(), metrics);
    let (outbox, requests) = mpsc::channel(2 * MAX_PEERS);
    let (udp, relaying, port) = (watch::Sender::default(), watch::Sender::default(), first.socket().port()?);
    let mut commands = Vec::new();
    for ((inputs, open), shards) in threads.into_iter().zip(Shards::for_each(&wakers)) {
        let (socket, waker) = (inputs.socket(), inputs.waker());
        let (sender, inbox) = mpsc::channel(MAX_QUEUED_COMMANDS);
        commands.push((sender, waker.clone()));
        let (settings, outbox, udp, relaying) = (settings.clone(), outbox.clone(), udp.clone(), relaying.clone());
        let relaying_updates = relaying.subscribe();
        tasks.spawn_thread("packets", move || {
            let device = open(inputs)?;
            let datapath = Datapath::new(settings, device.has_offload(), shards.thread(), Instant::now());
            Worker { socket, waker, inbox, outbox, shards, udp, relaying, relaying_updates, datapath }.run(device)
        })?;
    }
    Ok(Packets {
        commands: Commands(commands.into()),
        requests,
        udp: udp.subscribe(),
        received: settings.counters.received_packets,
        flow_reports: settings.local_policy.flow_reports,
        port,
    })
}
