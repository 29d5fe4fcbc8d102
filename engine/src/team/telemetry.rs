//! What a team notes for the [recorder](crate::recorder), and how it describes itself to operators.
//!
//! Nothing here changes what the team does.

use super::Team;
use crate::graph::{Graph, Step, StepKind};
use crate::ids::{LocalRank, Node};
use crate::operations::OpenOperation;
use crate::recorder::{
    Activity, Label, Notice, Pending, RankReport, Record, Recorder, Report, TeamView, Totals,
};
use crate::{Layout, Nanos};

/// The most peers that a report lists.
const LISTED_PEERS: usize = 16;
/// How many of its last operations are kept with a team that has ended.
const LAST_OPERATIONS: usize = 16;

#[derive(Default)]
pub(super) struct Telemetry {
    label: Label,
    formed_at: Nanos,
    is_traced: bool,
    /// When the last operation retired.
    retired_at: Nanos,
    /// Set once the failure has been noted, to the operation that was under way then, if there was one.
    pending_at_failure: Option<Option<Pending>>,
    /// By local rank: the total time for which it was late.
    late_ns: Vec<Nanos>,
    /// The peers that the team has waited for, sorted by node.
    awaited_peers: Vec<AwaitedPeer>,
}

struct AwaitedPeer {
    node: Node,
    /// Its index in [`Totals::peers`].
    entry: usize,
    /// When waiting time was last added to that entry.
    charged_at: Nanos,
}

impl Telemetry {
    pub fn new(local_count: usize) -> Self {
        Self { late_ns: vec![0; local_count], ..Self::default() }
    }

    #[inline]
    pub fn is_traced(&self) -> bool {
        self.is_traced
    }

    /// Records operation `number`, which is retiring.
    #[inline]
    pub fn record(
        &mut self,
        recorder: &mut Recorder,
        layout: &Layout,
        number: u64,
        done: &OpenOperation,
        now: Nanos,
    ) {
        let (posted, last_rank) = done.last_post;
        recorder.record(Record {
            team: layout.spec().id,
            number,
            signature: done.signature,
            opened: done.opened_at,
            posted,
            started: posted.max(std::mem::replace(&mut self.retired_at, now)),
            ended: now,
            last_rank: last_rank.0,
        });
    }
}

/// Adds a step that is finishing to the trace.
#[cold]
pub(super) fn trace_step(recorder: &mut Option<Box<Recorder>>, layout: &Layout, step: &Step, now: Nanos) {
    let activity = match step.kind {
        StepKind::Fetch { .. } => Activity::Fetch,
        StepKind::Reduce { .. } => Activity::Reduce,
        StepKind::Send { .. } => Activity::Send,
        StepKind::Recv { .. } => Activity::Receive,
        StepKind::Store { .. } | StepKind::Elided => Activity::Store,
        StepKind::Join | StepKind::ReadWords { .. } => return,
    };
    if let Some(Recorder { trace: Some(trace), due, .. }) = recorder.as_deref_mut() {
        trace.step(layout.spec().id, step.operation, activity, step.bytes.into(), now);
        *due = 0;
    }
}

/// These read every part of the team, and write only its [`Telemetry`].
impl Team {
    pub fn label(&self) -> &Label {
        &self.telemetry.label
    }

    pub fn set_abort_reason(&mut self, reason: String) {
        self.telemetry.label.abort_reason.get_or_insert(reason);
    }

    pub fn set_label(&mut self, label: Label, now: Nanos) {
        (self.telemetry.label, self.telemetry.formed_at) = (label, now);
    }

    pub fn set_traced(&mut self, is_traced: bool) {
        self.telemetry.is_traced = is_traced;
    }

    /// Adds `time` to each local rank that has not posted an operation which some other rank is known to have
    /// posted.
    pub fn charge_late_ranks(&mut self, time: Nanos, totals: &mut Totals) {
        let known = self.operations.end() + u64::from(self.signature_log.next_posted_remotely().is_some());
        for (local, late_ns) in LocalRank::counting().zip(&mut self.telemetry.late_ns) {
            if self.operations.posted_by(local) < known && !self.phase.is_held() {
                *late_ns += time;
                totals.late += time;
            }
        }
    }

    /// Whether the team can be waiting for a peer.
    pub fn is_exchanging(&self) -> bool {
        let runs_steps =
            !self.phase.has_failed() && !self.phase.is_held() && self.pipeline.active_steps() > 0;
        runs_steps && self.identity.layout.node_count() > 1
    }

    /// Adds `time` to the time spent waiting for a peer. Further calls for that peer with the same `now` add
    /// nothing.
    pub fn charge_peer(&mut self, node: Node, time: Nanos, now: Nanos, totals: &mut Totals) {
        let peers = &mut self.telemetry.awaited_peers;
        let index = peers.binary_search_by_key(&node, |peer| peer.node).unwrap_or_else(|index| {
            let entry = totals.peer(self.identity.layout.agent_name(node));
            peers.insert(index, AwaitedPeer { node, entry, charged_at: 0 });
            index
        });
        if std::mem::replace(&mut peers[index].charged_at, now) != now {
            totals.peers[peers[index].entry].1 += time;
        }
    }

    /// If the team has failed since the last call, notes what it was doing. `when` is within a tick of the
    /// failure.
    pub fn note_failure(&mut self, graph: &Graph, recorder: &mut Recorder, when: Nanos) {
        let (Some(fault), None) = (self.phase.fault(), &self.telemetry.pending_at_failure) else { return };
        *recorder.totals.failures.entry(fault.into()).or_default() += 1;
        self.telemetry.pending_at_failure = Some(self.pending(graph, when));
        recorder.notices.push(Notice::Failed(self.view(graph, recorder, 0, when)));
    }

    /// Keeps the last state of a team that is over.
    #[cold]
    pub fn note_end(&mut self, graph: &Graph, recorder: &mut Recorder, now: Nanos) {
        recorder.close_early(now);
        self.note_failure(graph, recorder, now);
        let view = self.view(graph, recorder, LAST_OPERATIONS, now);
        recorder.keep_ended(TeamView { ended: Some(now), ..view });
    }

    fn pending(&self, graph: &Graph, now: Nanos) -> Option<Pending> {
        let operation = self.operations.front()?;
        let transfers = graph.open_transfers().filter(|&(team, _)| team == self.identity.key);
        let mut peers: Vec<u32> = transfers.map(|(_, node)| node.0).collect();
        peers.sort_unstable();
        peers.dedup();
        peers.truncate(LISTED_PEERS);
        let (number, age) = (self.operations.oldest(), now - operation.opened_at);
        Some(Pending { number, signature: operation.signature, age, peers })
    }

    pub fn report(&self, graph: &Graph, now: Nanos) -> Report {
        let ranks = LocalRank::counting().zip(self.operations.members()).map(|(local, member)| RankReport {
            rank: member.rank().0,
            state: member.state(),
            posted: self.operations.posted_by(local),
            late: self.telemetry.late_ns[local.index()],
        });
        Report {
            node: self.identity.node.0,
            completed: self.operations.oldest(),
            pending: self.telemetry.pending_at_failure.clone().unwrap_or_else(|| self.pending(graph, now)),
            fault: self.phase.fault().cloned(),
            is_held: self.phase.is_or_was_held(),
            ranks: ranks.collect(),
        }
    }

    /// The team with up to `recent` of its last operations.
    pub fn view(&self, graph: &Graph, recorder: &Recorder, recent: usize, now: Nanos) -> TeamView {
        let layout = self.identity.layout.clone();
        let own = recorder.records().rev().filter(|record| record.team == layout.spec().id);
        let mut recent: Vec<Record> = own.take(recent).copied().collect();
        recent.reverse();
        let (label, age) = (self.telemetry.label.clone(), now - self.telemetry.formed_at);
        TeamView { layout, label, age, ended: None, report: self.report(graph, now), recent }
    }
}
