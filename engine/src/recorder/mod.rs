//! What an engine remembers for operators: a ring of recent operations, totals, and the teams that have ended.
//!
//! It reads no clock. An operation's end is the next time that the engine is told, so that the work of its last
//! turn counts. Waiting is sampled: each tick of a fixed grid is charged to whoever was awaited when it passed.

mod report;
mod trace;

use std::collections::{BTreeMap, VecDeque};

use arrayvec::ArrayString;
use outboard_proto::{Collective, Signature, TeamId};

pub use self::report::{Label, Pending, RankReport, Report, Standing, TeamView};
pub use self::trace::{Activity, Stretch, Trace};
use crate::Nanos;
use crate::team::closing_signature;

/// The operations in the ring.
pub const RING: usize = 1024;
/// Ended teams that are kept: this many that failed, and as many that did not.
const ENDED: usize = 16;
/// Peers beyond this many share one total.
const PEERS: usize = 256;
/// The grid on which waiting is sampled. It is odd, so that no loop of a round length keeps step with it.
pub(crate) const TICK: Nanos = 1_999_993;

/// One operation on one vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its team.
    pub team: TeamId,
    /// Its position in the team, from 0.
    pub number: u64,
    /// What it was.
    pub signature: Signature,
    /// When the vertex took it up, which is mostly the first post of a local rank.
    pub opened: Nanos,
    /// When the last local rank posted it.
    pub posted: Nanos,
    /// When, besides, the operations before it had ended.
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
pub struct Tally {
    /// The sum of their signatures' lengths. It wraps.
    pub bytes: u64,
    /// In the order of [`Record::PHASES`].
    pub phases: [Histogram; 3],
}

impl Tally {
    /// How many there were.
    pub fn operations(&self) -> u64 {
        self.phases[0].counts.iter().sum()
    }
}

/// Figures that only grow.
#[derive(Clone, Debug)]
pub struct Totals {
    /// In the order of `Collective::ALL`.
    pub collectives: [Tally; Collective::ALL.len()],
    /// The time for which teams waited for a local rank, summed over the ranks.
    pub late: Nanos,
    /// The time for which teams waited for each peer. The entry with no name has those that found no room.
    pub peers: Vec<(ArrayString<64>, Nanos)>,
    /// Teams that failed, by the kind of fault.
    pub failures: BTreeMap<&'static str, u64>,
}

impl Default for Totals {
    fn default() -> Self {
        let tally = Tally { bytes: 0, phases: [Histogram { counts: [0; 64], sum: 0 }; 3] };
        Self { collectives: [tally; _], late: 0, peers: Vec::new(), failures: BTreeMap::new() }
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
    /// When it next wants to be told the time.
    pub due: Nanos,
    pub next_tick: Nanos,
    /// Records ever written, and those of them that have their end and are in the totals.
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

    /// Does what [`close`](Self::close) does, without waiting for a later time.
    #[cold]
    pub fn close_early(&mut self, now: Nanos) {
        self.close(now);
    }

    /// Ends at `now` what has finished since the last call.
    #[inline(always)]
    pub fn close(&mut self, now: Nanos) {
        let first = self.closed;
        while self.closed != self.written {
            let record = &mut self.ring[self.closed % RING];
            self.closed += 1;
            record.ended = now;
            if record.signature.collective != Collective::Barrier || record.signature.shape == 0 {
                let tally = &mut self.totals.collectives[record.signature.collective as usize];
                tally.bytes = tally.bytes.wrapping_add(record.signature.bytes);
                for (histogram, duration) in tally.phases.iter_mut().zip(record.phases()) {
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
        let tally = &recorder.totals.collectives[Collective::Allreduce as usize];
        assert_eq!((tally.operations(), tally.bytes), (count, 8 * count));
        assert_eq!((tally.phases[0].counts[1], tally.phases[0].sum), (count, 3 * count));
        assert_eq!((tally.phases[2].counts[2], tally.phases[2].counts[10]), (count - 5, 5));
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
