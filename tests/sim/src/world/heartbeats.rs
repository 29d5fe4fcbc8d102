//! Decides when a simulated agent gives the time to its connection table, which sends the heartbeats.
//!
//! A real driver does so in every heartbeat period, for ever. A schedule can span a thousand seconds on thousands of
//! agents, so the simulator skips the periods in which nothing can come of them. An agent runs [`ACTIVE_PERIODS`]
//! periods after each event other than a heartbeat, and after each heartbeat that it sends into an outage. So it always
//! finds a silent peer as soon as a real driver would, and it runs for long enough to give up a healthy peer if pings
//! were not answered. To the connection table, which counts periods, a skip looks like a pause of its own process.

use outboard_engine::connections::{HEARTBEAT_PERIODS, MAX_SILENT_PERIODS};
use outboard_engine::{Engine, Nanos};

use super::agent::SimAgent;
use super::{Environment, SimEvent};

/// The silence after which an agent is unreachable.
pub const SILENCE: Nanos = 4_000_000_000;
/// The time between two heartbeats of one agent.
pub const HEARTBEAT_PERIOD: Nanos = SILENCE / HEARTBEAT_PERIODS as Nanos;
/// An agent that stays silent is given up within this time.
pub const LONGEST_SILENCE: Nanos = HEARTBEAT_PERIOD * MAX_SILENT_PERIODS as Nanos;

const ACTIVE_PERIODS: u32 = MAX_SILENT_PERIODS + 1;

#[derive(Default)]
pub(super) struct HeartbeatTimer {
    periods_left: u32,
    is_scheduled: bool,
}

impl Environment {
    pub fn on_heartbeat_sent(&mut self, from: u32, to: u32) {
        if self.faults.is_silenced(from, to, self.queue.now) {
            self.agents[from as usize].heartbeats.periods_left = ACTIVE_PERIODS;
        }
    }

    /// Whether only heartbeats are due, in a world where they have no fault to find. A run stops there.
    pub fn is_idle(&self) -> bool {
        self.queue.len() == self.scheduled_heartbeats && !self.faults.affects_agents()
    }
}

impl SimAgent<'_> {
    /// Keeps the heartbeats going after an event other than a heartbeat.
    pub fn extend_heartbeats(&mut self) {
        self.driver().heartbeats.periods_left = ACTIVE_PERIODS;
        self.schedule_heartbeat();
    }

    /// Ends a heartbeat period. Returns whether a connection was given up.
    pub fn on_heartbeat_timer(&mut self, engine: &mut Engine) -> bool {
        let timer = &mut self.driver().heartbeats;
        (timer.is_scheduled, timer.periods_left) = (false, timer.periods_left - 1);
        let local_time = self.env.queue.now + self.driver().setup.clock_offset;
        let (connections, mut fabric) = self.split();
        connections.on_time(local_time, &mut fabric);
        let disconnected = std::mem::take(&mut fabric.endpoints().disconnected);
        disconnected.iter().for_each(|&peer| self.report_loss(engine, peer, false));
        self.schedule_heartbeat();
        !disconnected.is_empty()
    }

    fn schedule_heartbeat(&mut self) {
        let state = &mut self.env.agents[self.id as usize];
        let timer = &mut state.heartbeats;
        if !timer.is_scheduled && timer.periods_left > 0 && self.connections.is_monitoring() {
            timer.is_scheduled = true;
            let due = self.connections.deadline().saturating_sub(state.setup.clock_offset);
            self.schedule(due, SimEvent::HeartbeatTimer);
        }
    }
}
