//! What an engine remembers for operators: a ring of recent operations, totals, and the teams that have
//! ended.
//!
//! The recorder reads no clock. An operation's end time is the next time that the driver passes to the
//! engine, so the work of the operation's last turn is counted. Waiting is sampled: every 2 ms, that much
//! time is added to each rank and each peer that a team is waiting for.

mod report;
mod trace;

use std::collections::{BTreeMap, VecDeque};

use arrayvec::ArrayString;
use outboard_proto::{Collective, Signature, TeamId};

pub use self::report::{Label, Pending, RankReport, RankState, Report, TeamView};
pub use self::trace::{Activity, Trace, TraceSpan};
use crate::Nanos;
use crate::close::closing_signature;

/// The operations in the ring.
pub const RING: usize = 1024;
/// Ended teams that are kept: this many that failed, and as many that did not.
const ENDED: usize = 16;
/// Peers beyond this many share one total.
const PEERS: usize = 256;
/// The interval at which waiting is sampled. It is not a round number, so that no application's loop keeps
/// step with it.
pub(crate) const TICK: Nanos = 1_999_993;

/// One operation on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its team.
    pub team: TeamId,
    /// Its position in the team, from 0.
    pub number: u64,
    /// What it was.
    pub signature: Signature,
    /// When the node first knew of it. That is the first post of a local rank, except for a forwarded
    /// broadcast.
    pub opened: Nanos,
    /// When the last local rank posted it.
    pub posted: Nanos,
    /// The later of `posted` and the end of the operation before it.
    pub started: Nanos,
    /// When it ended.
    pub ended: Nanos,
    /// The local rank that posted last.
    pub last_rank: u32,
}

impl Record {
    /// The names of the phases that [`phases`](Self::phases) measures.
    pub const PHASES: [&str; 3] = ["assemble", "queue", "run"];

    /// The time spent waiting for local ranks, waiting behind earlier operations, and running.
    #[inline]
    pub fn phases(&self) -> [Nanos; 3] {
        [self.posted - self.opened, self.started - self.posted, self.ended - self.started]
    }
}

/// What operators call the operation with this signature.
pub fn operation_name(signature: &Signature) -> String {
    if *signature == closing_signature() { "close".into() } else { signature.collective.to_string() }
}

/// Durations, by their power of two.
#[derive(Clone, Copy, Debug)]
pub struct Histogram {
    /// Entry `k` counts those from 2^k up to 2^(k+1) nanoseconds. Entry 0 has the zeros too.
    pub counts: [u64; 64],
    /// Their sum. It wraps.
    pub sum: Nanos,
}

impl Histogram {
    #[inline]
    fn add(&mut self, duration: Nanos) {
        self.counts[(duration | 1).ilog2() as usize] += 1;
        self.sum = self.sum.wrapping_add(duration);
    }
}

/// The operations of one collective that have succeeded.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveStatistics {
    /// The sum of their signatures' lengths. It wraps.
    pub bytes: u64,
    /// In the order of [`Record::PHASES`].
    pub phases: [Histogram; 3],
}

impl CollectiveStatistics {
    /// How many there were.
    pub fn operations(&self) -> u64 {
        self.phases[0].counts.iter().sum()
    }
}

/// Figures that only grow.
#[derive(Clone, Debug)]
pub struct Totals {
    /// In the order of `Collective::ALL`.
    pub collectives: [CollectiveStatistics; Collective::ALL.len()],
    /// The time for which teams waited for a local rank, summed over the ranks.
    pub late: Nanos,
    /// The time for which teams waited for each peer. The entry with no name is for the peers beyond the
    /// limit.
    pub peers: Vec<(ArrayString<64>, Nanos)>,
    /// Teams that failed, by the kind of fault.
    pub failures: BTreeMap<&'static str, u64>,
}

impl Default for Totals {
    fn default() -> Self {
        let statistics =
            CollectiveStatistics { bytes: 0, phases: [Histogram { counts: [0; 64], sum: 0 }; 3] };
        Self { collectives: [statistics; _], late: 0, peers: Vec::new(), failures: BTreeMap::new() }
    }
}

impl Totals {
    /// The index of a peer's entry.
    pub(crate) fn peer(&mut self, name: ArrayString<64>) -> usize {
        let find = |name| self.peers.iter().position(|(known, _)| *known == name);
        let name = if self.peers.len() < PEERS || find(name).is_some() { name } else { ArrayString::new() };
        find(name).unwrap_or_else(|| {
            self.peers.push((name, 0));
            self.peers.len() - 1
        })
    }
}

/// Something for the log.
pub enum Notice {
    /// A team has failed.
    Failed(TeamView),
    /// A team is gone.
    Ended(TeamView),
}

pub(crate) struct Recorder {
    /// From this time on, the engine must call [`close`](Self::close) when its time is set.
    pub due: Nanos,
    pub next_tick: Nanos,
    /// How many records were ever written, and how many of those have their end time and are in the totals.
    written: usize,
    closed: usize,
    ring: [Record; RING],
    pub totals: Totals,
    pub ended: VecDeque<TeamView>,
    pub notices: Vec<Notice>,
    pub trace: Option<Trace>,
}

impl Recorder {
    pub fn new(now: Nanos) -> Box<Self> {
        let blank = Record {
            team: TeamId(0),
            number: 0,
            signature: closing_signature(),
            opened: 0,
            posted: 0,
            started: 0,
            ended: 0,
            last_rank: 0,
        };
        Box::new(Self {
            due: now + TICK,
            next_tick: now + TICK,
            written: 0,
            closed: 0,
            ring: [blank; RING],
            totals: Totals::default(),
            ended: VecDeque::new(),
            notices: Vec::new(),
            trace: None,
        })
    }

    /// Adds an operation that has just succeeded. Its `ended` is the present, until [`close`](Self::close).
    #[inline]
    pub fn record(&mut self, record: Record) {
        self.ring[self.written % RING] = record;
        self.written += 1;
        self.due = 0;
        if self.written - self.closed == RING {
            self.close_early(record.ended);
        }
    }

    /// [`close`](Self::close) for the rare callers that cannot wait for a later time. It keeps that code out
    /// of line.
    #[cold]
    pub fn close_early(&mut self, now: Nanos) {
        self.close(now);
    }

    /// Gives the end time `now` to the operations that have finished since the last call, and adds them to
    /// the totals.
    #[inline(always)]
    pub fn close(&mut self, now: Nanos) {
        let first = self.closed;
        while self.closed != self.written {
            let record = &mut self.ring[self.closed % RING];
            self.closed += 1;
            record.ended = now;
            if record.signature.collective != Collective::Barrier || record.signature.shape == 0 {
                let statistics = &mut self.totals.collectives[record.signature.collective as usize];
                statistics.bytes = statistics.bytes.wrapping_add(record.signature.bytes);
                for (histogram, duration) in statistics.phases.iter_mut().zip(record.phases()) {
                    histogram.add(duration);
                }
            }
        }
        if let Some(trace) = &mut self.trace {
            trace.close(now, (first..self.closed).map(|index| &self.ring[index % RING]));
        }
        self.due = self.next_tick;
    }

    /// The ring, oldest first.
    pub fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        (self.written.saturating_sub(RING)..self.written).map(|index| &self.ring[index % RING])
    }

    pub fn keep_ended(&mut self, team: TeamView) {
        let is_alike = |other: &TeamView| other.report.fault.is_some() == team.report.fault.is_some();
        if self.ended.iter().filter(|other| is_alike(other)).count() == ENDED {
            self.ended.remove(self.ended.iter().position(is_alike).expect("there are some"));
        }
        self.ended.push_back(team.clone());
        self.notices.push(Notice::Ended(team));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_overruns_the_ring_loses_no_count() {
        let mut recorder = Recorder::new(0);
        let signature = Signature::new(Collective::Allreduce, 8);
        let record = Record { signature, opened: 1, posted: 4, started: 4, ended: 10, ..recorder.ring[0] };
        let count = 2 * RING as u64 + 5;
        (0..count).for_each(|number| recorder.record(Record { number, ..record }));
        recorder.close(1028);
        let statistics = &recorder.totals.collectives[Collective::Allreduce as usize];
        assert_eq!((statistics.operations(), statistics.bytes), (count, 8 * count));
        assert_eq!((statistics.phases[0].counts[1], statistics.phases[0].sum), (count, 3 * count));
        assert_eq!((statistics.phases[2].counts[2], statistics.phases[2].counts[10]), (count - 5, 5));
        assert!(recorder.records().map(|record| record.number).eq(count - RING as u64..count));
    }

    #[test]
    fn peers_beyond_the_limit_share_one_entry() {
        let mut totals = Totals::default();
        let mut index = |number: usize| totals.peer(ArrayString::from(&format!("n{number}")).unwrap());
        assert!((0..1000).map(&mut index).eq((0..1000).map(|number| number.min(PEERS))));
        assert_eq!(index(7), 7);
    }
}
