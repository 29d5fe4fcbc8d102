//! A team's side of the recorder: what it notes as it goes, and how it describes itself.

use super::{Team, Turn};
use crate::graph::{Graph, NodeId, Step};
use crate::recorder::{
    Activity, Label, Notice, Pending, RankReport, Record, Recorder, Report, TeamView, Totals,
};
use crate::{Effects, Nanos};

/// The peers that a report lists.
const LISTED_PEERS: usize = 16;
/// The operations that a team keeps when it ends.
const LAST_OPERATIONS: usize = 16;

#[derive(Default)]
pub(crate) struct Watch {
    pub label: Label,
    pub formed: Nanos,
    pub is_traced: bool,
    /// When the last operation retired.
    retired: Nanos,
    /// What was under way when the team failed, once it has.
    at_failure: Option<Option<Pending>>,
    /// By local rank.
    late: Vec<Nanos>,
    /// The peers that it has waited for, in the order of their vertices.
    peers: Vec<Awaited>,
}

struct Awaited {
    vertex: u32,
    /// Its index in the totals.
    entry: usize,
    /// When it was last charged.
    charged: Nanos,
}

impl Watch {
    pub fn new(locals: usize) -> Self {
        Self { late: vec![0; locals], ..Self::default() }
    }
}

impl Team {
    /// Records the oldest operation, which is about to retire.
    #[inline]
    pub(super) fn record_oldest(&mut self, recorder: &mut Option<Box<Recorder>>, now: Nanos) {
        let (Some(recorder), Some(operation)) = (recorder, self.operations.front()) else { return };
        let (posted, last_rank) = operation.last_post;
        recorder.record(Record {
            team: self.layout.spec().id,
            number: self.oldest,
            signature: operation.signature,
            opened: operation.since,
            posted,
            started: posted.max(std::mem::replace(&mut self.watch.retired, now)),
            ended: now,
            last_rank,
        });
    }

    /// Charges `time` to each local rank that is behind a rank here or elsewhere.
    pub fn charge_late_ranks(&mut self, time: Nanos, totals: &mut Totals) {
        let known = self.oldest + self.operations.len() as u64 + u64::from(self.ledger.foreseen().is_some());
        for (member, late) in self.members.iter().zip(&mut self.watch.late) {
            if member.posted() < known && !self.held {
                *late += time;
                totals.late += time;
            }
        }
    }

    /// Whether it can be waiting for a peer.
    pub fn is_exchanging(&self) -> bool {
        self.fault.is_none() && !self.held && self.active > 0 && self.layout.vertices() > 1
    }

    /// Charges `time` to a peer, unless it has been charged at `now` already.
    pub fn charge_peer(&mut self, vertex: u32, time: Nanos, now: Nanos, totals: &mut Totals) {
        let peers = &mut self.watch.peers;
        let index = peers.binary_search_by_key(&vertex, |peer| peer.vertex).unwrap_or_else(|index| {
            let entry = totals.peer(self.layout.spec().vertices[vertex as usize].name);
            peers.insert(index, Awaited { vertex, entry, charged: 0 });
            index
        });
        if std::mem::replace(&mut peers[index].charged, now) != now {
            totals.peers[peers[index].entry].1 += time;
        }
    }

    /// Notes what it was doing, if it has failed since the last call. `when` is within a tick of the failure.
    pub fn note_failure(&mut self, graph: &Graph, recorder: &mut Recorder, when: Nanos) {
        let (Some(fault), None) = (&self.fault, &self.watch.at_failure) else { return };
        *recorder.totals.failures.entry(fault.into()).or_default() += 1;
        self.watch.at_failure = Some(self.pending(graph, when));
        recorder.notices.push(Notice::Failed(self.view(graph, recorder, 0, when)));
    }

    fn pending(&self, graph: &Graph, now: Nanos) -> Option<Pending> {
        let operation = self.operations.front()?;
        let transfers = graph.open_transfers().filter(|&(team, _)| team == self.key);
        let mut peers: Vec<u32> = transfers.map(|(_, vertex)| vertex).collect();
        peers.sort_unstable();
        peers.dedup();
        peers.truncate(LISTED_PEERS);
        Some(Pending {
            number: self.oldest,
            signature: operation.signature,
            age: now - operation.since,
            peers,
        })
    }

    pub fn report(&self, graph: &Graph, now: Nanos) -> Report {
        let ranks = self.members.iter().zip(&self.watch.late).map(|(member, &late)| RankReport {
            rank: member.rank,
            state: member.standing,
            posted: member.posted(),
            late,
        });
        Report {
            vertex: self.vertex,
            completed: self.oldest,
            pending: self.watch.at_failure.clone().unwrap_or_else(|| self.pending(graph, now)),
            fault: self.fault.clone(),
            is_held: self.held,
            ranks: ranks.collect(),
        }
    }

    pub fn view(&self, graph: &Graph, recorder: &Recorder, recent: usize, now: Nanos) -> TeamView {
        let own = recorder.records().rev().filter(|record| record.team == self.layout.spec().id);
        let mut recent: Vec<Record> = own.take(recent).copied().collect();
        recent.reverse();
        let (layout, label) = (self.layout.clone(), self.watch.label.clone());
        let report = self.report(graph, now);
        TeamView { layout, label, age: now - self.watch.formed, ended: None, report, recent }
    }
}

impl<E: Effects> Turn<'_, E> {
    /// Notes a step that is finishing, for the trace.
    #[cold]
    pub(super) fn trace_step(&mut self, id: NodeId) {
        let node = &self.graph[id];
        let activity = match node.step {
            Step::Fetch { .. } => Activity::Fetch,
            Step::Reduce { .. } => Activity::Reduce,
            Step::Send { .. } => Activity::Send,
            Step::Recv { .. } => Activity::Receive,
            Step::Store { .. } | Step::Elided => Activity::Store,
            _ => return,
        };
        if let Some(Recorder { trace: Some(trace), due, .. }) = self.recorder.as_deref_mut() {
            trace.step(self.team.layout.spec().id, node.operation, activity, node.bytes.into(), self.now);
            *due = 0;
        }
    }

    /// Keeps the last state of a team that is over.
    #[cold]
    pub fn record_end(&mut self) {
        let Some(recorder) = self.recorder.as_deref_mut() else { return };
        recorder.close_early(self.now);
        self.team.note_failure(self.graph, recorder, self.now);
        let view = self.team.view(self.graph, recorder, LAST_OPERATIONS, self.now);
        recorder.keep_ended(TeamView { ended: Some(self.now), ..view });
    }
}
