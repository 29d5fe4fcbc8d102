//! A capture of every operation for a while, into room that was set aside before it began.

use outboard_proto::TeamId;

use super::Record;
use crate::Nanos;

/// How far back a step looks for the stretch that it extends.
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
    pub stretches: Vec<TraceSpan>,
    /// Whether it stopped because its room ran out.
    pub is_full: bool,
    /// The stretches from here on may have no end time yet.
    open_from: usize,
}

impl Trace {
    /// An empty trace with room for this many operations.
    pub fn with_room(operations: usize) -> Self {
        let stretches = Vec::with_capacity(5 * operations);
        Self { operations: Vec::with_capacity(operations), stretches, ..Self::default() }
    }

    pub(crate) fn step(&mut self, team: TeamId, number: u64, activity: Activity, bytes: u64, now: Nanos) {
        if self.is_full {
            return;
        }
        let is_same =
            |other: &TraceSpan| (other.team, other.number, other.activity) == (team, number, activity);
        if let Some(back) = self.stretches.iter().rev().take(LOOKBACK).position(is_same) {
            let index = self.stretches.len() - 1 - back;
            let stretch = &mut self.stretches[index];
            (stretch.until, stretch.bytes) = (Nanos::MAX, stretch.bytes + bytes);
            self.open_from = self.open_from.min(index);
        } else if self.stretches.len() < self.stretches.capacity() {
            self.stretches.push(TraceSpan { team, number, activity, from: now, until: Nanos::MAX, bytes });
        } else {
            self.is_full = true;
        }
    }

    #[inline(never)]
    pub(super) fn close<'a>(&mut self, now: Nanos, records: impl Iterator<Item = &'a Record>) {
        for stretch in &mut self.stretches[self.open_from..] {
            stretch.until = stretch.until.min(now);
        }
        self.open_from = self.stretches.len();
        for record in records {
            self.is_full |= self.operations.len() == self.operations.capacity();
            if !self.is_full {
                self.operations.push(*record);
            }
        }
    }
}
