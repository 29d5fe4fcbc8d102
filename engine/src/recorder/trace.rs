//! A capture of every operation for a while, into room that was set aside before it began.

use outboard_proto::TeamId;

use super::Record;
use crate::Nanos;

/// How far back a step looks for the span that it extends.
const LOOKBACK: usize = 32;

/// A kind of step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Activity {
    Fetch,
    Reduce,
    Send,
    Receive,
    Store,
}

/// A span in a trace: all of an operation's steps of one kind. It starts with the turn in which the first of
/// them finished, and ends with the turn in which the last did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TraceSpan {
    pub team: TeamId,
    pub number: u64,
    pub activity: Activity,
    pub from: Nanos,
    pub until: Nanos,
    pub bytes: u64,
}

/// What was captured.
#[derive(Debug, Default)]
pub struct Trace {
    /// In the order of their ends.
    pub operations: Vec<Record>,
    /// A long operation among many short ones may have several for one activity.
    pub spans: Vec<TraceSpan>,
    /// Whether it stopped because its room ran out.
    pub is_full: bool,
    /// The spans from here on may have no end time yet.
    open_from: usize,
}

impl Trace {
    /// An empty trace with room for this many operations.
    pub fn with_room(operations: usize) -> Self {
        let spans = Vec::with_capacity(5 * operations);
        Self { operations: Vec::with_capacity(operations), spans, ..Self::default() }
    }

    pub(crate) fn step(&mut self, team: TeamId, number: u64, activity: Activity, bytes: u64, now: Nanos) {
        if self.is_full {
            return;
        }
        let is_same =
            |other: &TraceSpan| (other.team, other.number, other.activity) == (team, number, activity);
        if let Some(back) = self.spans.iter().rev().take(LOOKBACK).position(is_same) {
            let index = self.spans.len() - 1 - back;
            let span = &mut self.spans[index];
            (span.until, span.bytes) = (Nanos::MAX, span.bytes + bytes);
            self.open_from = self.open_from.min(index);
        } else if self.spans.len() < self.spans.capacity() {
            self.spans.push(TraceSpan { team, number, activity, from: now, until: Nanos::MAX, bytes });
        } else {
            self.is_full = true;
        }
    }

    #[inline(never)]
    pub(super) fn close<'a>(&mut self, now: Nanos, records: impl Iterator<Item = &'a Record>) {
        for span in &mut self.spans[self.open_from..] {
            span.until = span.until.min(now);
        }
        self.open_from = self.spans.len();
        for record in records {
            self.is_full |= self.operations.len() == self.operations.capacity();
            if !self.is_full {
                self.operations.push(*record);
            }
        }
    }
}
