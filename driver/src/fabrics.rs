//! The I/O with other agents: opens and polls the fabrics, and carries out what the connection table asks of them.
//!
//! Routing, heartbeats and the handling of a lost connection are in `outboard_engine::connections`.

use std::sync::Arc;

use outboard_engine::connections::{self, ConnectionId, Fabrics, Received};
use outboard_engine::{Outcome, WorkRequestId};
use outboard_proto::{AgentId, FrameKind, Header, NodeSpec, TeamId};
use outboard_transport::Mapping;
use outboard_transport::direct::DirectConfig;
use outboard_transport::fabric::{self, DirectPath, EndpointId, Event, Fabric, FabricConfig, Loss};
use outboard_transport::link::LinkConfig;

use crate::poller::{EventSource, Poller};
use crate::{Driver, FabricOffer, SetupError};

struct OpenFabric {
    name: String,
    fabric: Box<dyn Fabric>,
    needs_flush: bool,
}

/// The fabrics of a driver, in the order in which they were opened.
#[derive(Default)]
pub(crate) struct FabricSet {
    open: Vec<OpenFabric>,
    /// The guards from [`Driver::check_connections`], each of which is dropped when its team's probes have finished.
    pub probe_guards: Vec<(TeamId, Box<dyn Send + Sync>)>,
}

impl FabricSet {
    /// Opens a fabric, and registers it with `poller`.
    pub fn open(
        &mut self,
        config: &FabricConfig,
        agent: AgentId,
        pool: &Arc<Mapping>,
        poller: &Poller,
        direct: Option<(DirectConfig, &[LinkConfig])>,
    ) -> Result<FabricOffer, SetupError> {
        let name = &config.name;
        let mut fabric = fabric::open_with(config, agent, pool, direct)
            .map_err(|cause| SetupError::Fabric { name: name.clone(), cause })?;
        poller.register(fabric.fd(), EventSource::Fabric)?;
        let direct = fabric.direct().map(|direct| direct.offer().clone()).unwrap_or_default();
        for (link, reason) in &direct.staged {
            tracing::info!(fabric = name, link, reason, "data is staged");
        }
        direct
            .links
            .iter()
            .for_each(|link| tracing::info!(fabric = name, link, "data takes the direct path"));
        let offer =
            FabricOffer { name: name.clone(), kind: config.kind.name(), address: fabric.address(), direct };
        self.open.push(OpenFabric { name: name.clone(), fabric, needs_flush: false });
        Ok(offer)
    }

    /// See [`Fabric::connect_on_own_thread`].
    pub fn connect_on_own_threads(&mut self) -> std::io::Result<()> {
        self.open.iter_mut().try_for_each(|open| open.fabric.connect_on_own_thread())
    }

    /// The index of the fabric with this name.
    pub fn index_of(&self, name: &str) -> Option<u32> {
        self.open.iter().position(|open| open.name == name).map(|index| index as u32)
    }

    pub fn takes_any_memory(&self, fabric: u32) -> bool {
        self.open[fabric as usize].fabric.pool().wire_key().is_none()
    }

    /// The direct path of a fabric, if it has one. A team on one node has an index even if there is no fabric.
    #[inline]
    pub fn direct(&mut self, fabric: u32) -> Option<&mut dyn DirectPath> {
        self.open.get_mut(fabric as usize)?.fabric.direct()
    }

    /// The fabric of `connection` and its number for the other end, for queueing work that the next flush sends.
    #[inline]
    pub fn endpoint(&mut self, connection: ConnectionId) -> (&mut dyn Fabric, EndpointId) {
        let open = &mut self.open[connection.fabric as usize];
        open.needs_flush = true;
        (&mut *open.fabric, EndpointId(connection.endpoint))
    }

    /// Hands the queued work to the kernel or the adapter.
    #[inline]
    pub fn flush(&mut self) {
        for open in self.open.iter_mut().filter(|open| open.needs_flush) {
            open.needs_flush = false;
            open.fabric.flush();
        }
    }

    /// Prepares every fabric for the driver to sleep. Returns false if one has work already.
    pub fn arm(&mut self) -> bool {
        self.open.iter_mut().all(|open| open.fabric.arm())
    }

    /// Tells the fabrics that the file descriptor of one of them was readable.
    pub fn on_readable(&mut self) {
        self.open.iter_mut().for_each(|open| open.fabric.on_readable());
    }

    /// Whether all that was sent has reached the other machines.
    pub fn is_drained(&mut self) -> bool {
        self.open.iter_mut().all(|open| open.fabric.is_drained())
    }
}

impl Fabrics for FabricSet {
    fn resolve(&mut self, fabric: u32, node: &NodeSpec) -> u32 {
        let address = node.address.parse().expect("the address was checked when the team was added");
        self.open[fabric as usize].fabric.peer(node.agent, address).0
    }

    fn release(&mut self, connection: ConnectionId) {
        let (fabric, peer) = self.endpoint(connection);
        fabric.release(peer);
    }

    fn is_connected(&self, connection: ConnectionId) -> bool {
        self.open[connection.fabric as usize].fabric.has_connection(EndpointId(connection.endpoint))
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, header: &Header, payload: &[u8]) {
        let (fabric, peer) = self.endpoint(connection);
        fabric.send(peer, header, payload);
    }

    fn check(&mut self, connection: ConnectionId) {
        let (fabric, peer) = self.endpoint(connection);
        fabric.check(peer);
    }

    fn disconnect(&mut self, connection: ConnectionId) {
        let (fabric, peer) = self.endpoint(connection);
        fabric.disconnect(peer);
    }

    fn cancel(&mut self, connection: ConnectionId, work_id: WorkRequestId, peer_is_done: bool) -> bool {
        self.endpoint(connection).0.cancel(work_id, peer_is_done)
    }

    fn probe_finished(&mut self, team: TeamId) {
        self.probe_guards.retain(|(waiting, _)| *waiting != team);
    }
}

impl Driver {
    /// Opens one more fabric, for teams that form from now on. [`Handle::fabrics`](crate::Handle::fabrics) does not
    /// list it, and it has no direct path.
    pub fn add_fabric(&mut self, config: &FabricConfig) -> Result<FabricOffer, SetupError> {
        self.io.fabrics.open(config, self.handle.agent_id(), self.io.memory.pool(), &self.poller, None)
    }

    /// Polls every fabric. Returns whether there was work, which heartbeats and surveys do not count as: they must not
    /// keep an idle driver spinning.
    #[inline]
    pub(crate) fn poll_fabrics(&mut self) -> bool {
        let mut found = false;
        let mut inbox = std::mem::take(&mut self.inbox);
        for fabric in 0..self.io.fabrics.open.len() {
            self.io.fabrics.open[fabric].fabric.poll(&mut inbox);
            for event in &inbox.events {
                found |= self.on_fabric_event(fabric as u32, event, &inbox.bytes);
            }
            if std::mem::take(&mut inbox.has_progress) {
                self.engine.charge_large_collectives();
                found = true;
            }
            inbox.events.clear();
            inbox.bytes.clear();
        }
        self.inbox = inbox;
        found
    }

    #[inline]
    fn on_fabric_event(&mut self, fabric: u32, event: &Event, payloads: &[u8]) -> bool {
        let (engine, io) = (&mut self.engine, &mut self.io);
        let connection = |EndpointId(endpoint)| ConnectionId { fabric, endpoint };
        match *event {
            Event::Message { peer, ref header, at } => {
                io.stats.bytes_received += data_bytes(header);
                let payload = &payloads[at..][..header.payload_bytes()];
                let received = connections::on_message(engine, io, connection(peer), header, payload);
                match received {
                    Received::Survey => self.on_survey_message(connection(peer), header, payload),
                    Received::DirectSetup(team) => io.on_direct_setup(team, peer, header, payload),
                    Received::TeamMessage | Received::Heartbeat => {}
                }
                return received == Received::TeamMessage;
            }
            Event::PutReceived { peer, ref header } => {
                io.stats.bytes_received += data_bytes(header);
                connections::on_put_received(engine, io, connection(peer), header);
            }
            Event::Sent { work_id } => connections::on_put_sent(engine, io, work_id),
            Event::Copied { work_id } => engine.finished(work_id, Outcome::Done, io),
            Event::Fenced { team } => self.on_fenced(team),
            Event::DirectPathBroken { team, peer } => self.on_direct_path_broken(fabric, team, peer),
            Event::CheckAnswered { peer } => io.connections.on_check_answered(connection(peer)),
            Event::Lost { peer, loss } => {
                connections::on_connection_lost(engine, io, connection(peer), loss == Loss::Dead);
                io.fabrics.direct(fabric).into_iter().for_each(|direct| direct.forget_peer(peer));
            }
        }
        true
    }
}

/// How much of a collective's data comes with this header.
#[inline]
fn data_bytes(header: &Header) -> u64 {
    let is_control = matches!(
        FrameKind::from_repr(header.kind),
        Some(
            FrameKind::Control
                | FrameKind::Heartbeat
                | FrameKind::Survey
                | FrameKind::LeaveNotice
                | FrameKind::DirectSetup
        )
    );
    if is_control { 0 } else { header.payload_bytes() as u64 }
}
