//! One vertex's state for one team.

mod channel;
mod contacts;
mod failure;
mod operations;
mod quiesce;
mod shrink;
mod signatures;
mod steps;
mod timeouts;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;

use outboard_proto::{Fault, Signature, WireSignature};

use crate::control::{self, Ledger, Loss};
use crate::graph::{Graph, NodeId};
use crate::pool::Pool;
use crate::recorder::{Recorder, Standing};
use crate::round::Script;
use crate::schedule::{Cursor, Plan};
use crate::{Buffer, Effects, Layout, Nanos, Peer, TeamKey};
use channel::Channels;
use contacts::Contacts;
pub(crate) use operations::closing_signature;
use quiesce::Pause;
pub(crate) use shrink::Heir;
use shrink::Shrink;
use timeouts::Census;
use watch::Watch;

pub(crate) const NEVER: Nanos = Nanos::MAX;
pub(crate) const MILLISECOND: Nanos = 1_000_000;

/// One rank's part of one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// `None` once it has completed.
    pub request: Option<u32>,
    pub buffers: [Buffer; 3],
    pub in_place: bool,
}

/// A local rank.
pub(crate) struct Member {
    pub rank: u32,
    pub standing: Standing,
    has_exited: bool,
    /// The operation of the first part. The same as the team's `oldest`.
    first: u64,
    parts: VecDeque<Part>,
}

impl Member {
    #[inline]
    pub fn part(&self, operation: u64) -> Option<&Part> {
        self.parts.get((operation - self.first) as usize)
    }

    /// How many operations it has posted.
    #[inline]
    pub fn posted(&self) -> u64 {
        self.first + self.parts.len() as u64
    }
}

struct Operation {
    signature: Signature,
    wire: WireSignature,
    /// Stands for this signature and all before it.
    digest: u64,
    /// A rank that posted this signature.
    rank: u32,
    /// When this vertex first knew of it.
    since: Nanos,
    /// When a local rank last posted it, and which.
    last_post: (Nanos, u32),
    /// The earliest deadline of its parts, and the timeout that set it.
    deadline: Nanos,
    timeout_ms: u32,
    /// Local ranks that have not posted it.
    missing: u32,
    /// Whether the fabric and every posted buffer can work with any local memory.
    any_memory: bool,
    /// Whether its last round is written.
    written: bool,
    /// Steps that are not done, and how many of those are stores that only lack their rank's post.
    open: u32,
    parked: u32,
}

pub(crate) struct Team {
    key: TeamKey,
    pub layout: Arc<Layout>,
    pub vertex: u32,
    fabric_takes_any_memory: bool,
    pub members: Vec<Member>,

    /// The number of the first of `operations`.
    oldest: u64,
    operations: VecDeque<Operation>,
    digest: u64,
    ledger: Ledger,

    /// The operation whose rounds are being written, and how far that has come once it has started.
    writing: u64,
    started: Option<(Plan, Cursor)>,
    last_plan: Option<(WireSignature, Plan)>,
    script: Script,
    ready: VecDeque<NodeId>,
    parked: Vec<NodeId>,
    /// Admitted steps that are neither done nor parked.
    active: u32,
    slots: u32,
    /// Steps in the states `Working` and `OnWire`.
    working: u32,
    on_wire: u32,
    channels: Channels,

    /// Whether a quiesce keeps it from starting steps and from sending data.
    held: bool,
    pause: Pause,
    contacts: Contacts,
    census: Option<Box<Census>>,
    shrink: Option<Box<Shrink>>,

    pub fault: Option<Fault>,
    /// The vertex whose loss the fault reports.
    culprit: Option<(u32, Loss)>,
    /// A fault that takes effect at a later time.
    doom: Option<(Nanos, Fault)>,
    signatures_due: Nanos,
    /// No timer of this team is due earlier.
    pub deadline: Nanos,
    /// Whether it is in the engine's queue.
    pub queued: bool,
    pub watch: Watch,
}

impl Team {
    pub fn new(key: TeamKey, layout: Arc<Layout>, vertex: u32, fabric_takes_any_memory: bool) -> Self {
        let member = |&rank: &u32| Member {
            rank,
            standing: Standing::Absent,
            has_exited: false,
            first: 0,
            parts: VecDeque::new(),
        };
        Self {
            key,
            vertex,
            fabric_takes_any_memory: fabric_takes_any_memory || layout.vertices() == 1,
            members: layout.ranks_of(vertex).iter().map(member).collect(),
            oldest: 0,
            operations: VecDeque::new(),
            digest: layout.spec().id.0,
            ledger: Ledger::new(control::neighbours(vertex, layout.vertices())),
            writing: 0,
            started: None,
            last_plan: None,
            script: Script::default(),
            ready: VecDeque::new(),
            parked: Vec::new(),
            active: 0,
            slots: 0,
            working: 0,
            on_wire: 0,
            channels: Channels::default(),
            held: false,
            pause: Pause::default(),
            contacts: Contacts::default(),
            census: None,
            shrink: None,
            fault: None,
            culprit: None,
            doom: None,
            signatures_due: NEVER,
            deadline: NEVER,
            queued: false,
            watch: Watch::new(layout.ranks_of(vertex).len()),
            layout,
        }
    }

    #[inline]
    fn operation(&self, number: u64) -> &Operation {
        &self.operations[(number - self.oldest) as usize]
    }

    #[inline]
    fn operation_mut(&mut self, number: u64) -> &mut Operation {
        &mut self.operations[(number - self.oldest) as usize]
    }

    #[inline]
    fn peer(&self, vertex: u32) -> Peer {
        Peer { team: self.key, vertex }
    }

    #[inline]
    fn wake_at(&mut self, time: Nanos) {
        self.deadline = self.deadline.min(time);
    }

    /// Whether it is in neither a quiesce nor a shrink.
    #[inline]
    pub fn is_steady(&self) -> bool {
        !self.pause.active && self.shrink.is_none()
    }

    /// Whether nothing more can happen to it, and it holds no slot.
    #[inline]
    pub fn is_over(&self) -> bool {
        let stays = |member: &Member| matches!(member.standing, Standing::Joined | Standing::Closing);
        let ended = || self.fault.is_some() || self.members.iter().all(|m| m.standing == Standing::Left);
        !self.members.iter().any(stays) && ended() && self.working + self.on_wire == 0
    }
}

/// A team, with all that it needs in order to act.
pub(crate) struct Turn<'a, E: Effects> {
    pub team: &'a mut Team,
    pub graph: &'a mut Graph,
    pub pool: &'a mut Pool,
    pub effects: &'a mut E,
    pub now: Nanos,
    pub recorder: &'a mut Option<Box<Recorder>>,
}

impl<E: Effects> Turn<'_, E> {
    /// A turn of a team that is not steady. True if there is more that needs no event.
    pub fn attend(&mut self) -> bool {
        if self.team.shrink.is_some() { self.advance_shrink() } else { self.advance_pause() }
    }

    /// Fires the timers that are due.
    pub fn tick(&mut self) {
        self.team.deadline = NEVER;
        if self.team.fault.is_none() {
            self.send_signatures();
            self.check_deadlines();
        }
    }
}
