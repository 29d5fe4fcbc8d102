//! Collects a report from every vertex of a team, along its control tree.
//!
//! A question spreads from the asker over the tree and lists the vertices that it has passed; each answer goes back
//! the same way. Only the asker keeps state. When a vertex gives no answer, the asker itself turns to the vertices
//! behind it, a limited number of times. Nothing here is an event of the team, so asking cannot fail one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use crate::Layout;
use crate::control::neighbours;
use crate::recorder::Report;

/// The ranks in one answer, so that it fits a message.
const RANKS_IN_ANSWER: usize = 96;
/// The most vertices that an asker turns to outside the tree.
const DETOURS: usize = 32;

/// Vertices, the asker first. No path in the tree of the largest team is longer.
type Path = ArrayVec<u32, 40>;

/// What vertices send each other. New kinds go at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Message {
    /// Asks the last vertex of `path`, and those behind it as seen from its neighbour `before`.
    Question { path: Path, before: u32 },
    /// A piece of the report of `vertex`, or `None` if it does not know the team. `path` ends with the receiver.
    Answer { path: Path, vertex: u32, report: Option<Box<Report>> },
}

/// What to do with a message.
#[derive(Debug, Default)]
pub struct Reaction {
    /// Messages, and the vertices that they are for.
    pub send: Vec<(u32, Message)>,
    /// An answer for this vertex's own [`Survey`].
    pub deliver: Option<(u32, Option<Report>)>,
}

impl Message {
    /// The form that travels.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector can grow")
    }

    /// Decodes a message from outside.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// The reply of a vertex that does not know the team, and the number that the sender has for that vertex.
    pub fn refusal(self) -> Option<(u32, Self)> {
        let Self::Question { mut path, .. } = self else { return None };
        let vertex = path.pop()?;
        Some((vertex, Self::Answer { path, vertex, report: None }))
    }

    /// What vertex `here` of `vertices` does with it. A message that makes no sense is dropped.
    pub fn react(self, here: u32, vertices: u32, report: impl FnOnce() -> Option<Report>) -> Reaction {
        let (Self::Question { path, .. } | Self::Answer { path, .. }) = &self;
        let mut reaction = Reaction::default();
        let is_other = |&vertex: &u32| vertex < vertices && vertex != here;
        let Some((_, back)) =
            path.split_last().filter(|(last, back)| **last == here && back.iter().all(is_other))
        else {
            return reaction;
        };
        let back: Path = back.iter().copied().collect();
        match (self, back.last().copied()) {
            (Self::Answer { vertex, report, .. }, None) => {
                reaction.deliver = Some((vertex, report.map(|r| *r)))
            }
            (Self::Answer { vertex, report, .. }, Some(to)) => {
                reaction.send.push((to, Self::Answer { path: back, vertex, report }));
            }
            (Self::Question { .. }, None) => {}
            (Self::Question { path, before }, Some(to)) => {
                let Some(mut report) = report() else { return reaction };
                for ranks in std::mem::take(&mut report.ranks).chunks(RANKS_IN_ANSWER) {
                    let report = Some(Box::new(Report { ranks: ranks.to_vec(), ..report.clone() }));
                    reaction.send.push((to, Self::Answer { path: back.clone(), vertex: here, report }));
                }
                for next in neighbours(here, vertices).filter(|next| *next != before && !path.contains(next))
                {
                    let mut path = path.clone();
                    if path.try_push(next).is_ok() {
                        reaction.send.push((next, Self::Question { path, before: here }));
                    }
                }
            }
        }
        reaction
    }
}

/// The asker's side.
pub struct Survey {
    layout: Arc<Layout>,
    here: u32,
    reports: BTreeMap<u32, Report>,
    /// Vertices that do not know the team.
    strangers: BTreeSet<u32>,
    /// Vertices that this one has asked itself.
    asked: BTreeSet<u32>,
}

/// What a survey has learnt of a vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding<'a> {
    /// It answered.
    Report(&'a Report),
    /// It answered that it does not know the team: its ranks have not joined yet, or are gone.
    Stranger,
    /// It was asked, and has not answered.
    Silent,
    /// The question has not got that far.
    Unasked,
}

impl Survey {
    /// Starts from the asker's own report.
    pub fn new(layout: Arc<Layout>, own: Report) -> Self {
        let (strangers, asked) = Default::default();
        Self { layout, here: own.vertex, reports: [(own.vertex, own)].into(), strangers, asked }
    }

    /// The questions to send now. Call it first, and again whenever answers have stopped coming.
    pub fn questions(&mut self) -> Vec<(u32, Message)> {
        let vertices = self.layout.vertices();
        let limit = neighbours(self.here, vertices).count() + DETOURS;
        let mut questions = Vec::new();
        for (vertex, before, is_reached) in self.walk() {
            let gave_up = |vertex: u32| !self.reports.contains_key(&vertex);
            let is_due = before == self.here || (is_reached && gave_up(before));
            if is_due
                && !self.has_answered(vertex)
                && self.asked.len() < limit
                && !self.asked.contains(&vertex)
            {
                let path = [self.here, vertex].into_iter().collect();
                questions.push((vertex, Message::Question { path, before }));
                self.asked.insert(vertex);
            }
        }
        questions
    }

    fn has_answered(&self, vertex: u32) -> bool {
        self.reports.contains_key(&vertex) || self.strangers.contains(&vertex)
    }

    /// Every other vertex, its neighbour on the way here, and whether the question has got to that neighbour.
    fn walk(&self) -> Vec<(u32, u32, bool)> {
        let vertices = self.layout.vertices();
        let mut found: Vec<_> =
            neighbours(self.here, vertices).map(|vertex| (vertex, self.here, true)).collect();
        let mut index = 0;
        while let Some(&(vertex, before, _)) = found.get(index) {
            let is_reached = self.was_asked(vertex, before);
            let behind = neighbours(vertex, vertices).filter(|&next| next != before);
            found.extend(behind.map(|next| (next, vertex, is_reached)));
            index += 1;
        }
        found
    }

    fn was_asked(&self, vertex: u32, before: u32) -> bool {
        self.has_answered(vertex)
            || self.asked.contains(&vertex)
            || (before != self.here && self.reports.contains_key(&before))
    }

    /// Takes what a [`Reaction`] delivers. What does not fit the team is left out.
    pub fn take(&mut self, vertex: u32, report: Option<Report>) {
        let vertices = self.layout.vertices();
        match report {
            _ if vertex >= vertices || vertex == self.here => {}
            None => drop(self.strangers.insert(vertex)),
            Some(mut report) => {
                let (ranks, served) = (std::mem::take(&mut report.ranks), self.layout.ranks_of(vertex));
                report.pending.iter_mut().for_each(|pending| pending.peers.retain(|&peer| peer < vertices));
                let known = &mut self.reports.entry(vertex).or_insert(Report { vertex, ..report }).ranks;
                for rank in ranks.into_iter().filter(|rank| served.binary_search(&rank.rank).is_ok()) {
                    if let Err(index) = known.binary_search_by_key(&rank.rank, |known| known.rank) {
                        known.insert(index, rank);
                    }
                }
            }
        }
    }

    /// Whether every vertex has answered in full.
    pub fn is_complete(&self) -> bool {
        let is_whole = |report: &Report| report.ranks.len() == self.layout.ranks_of(report.vertex).len();
        self.reports.len() + self.strangers.len() >= self.layout.vertices() as usize
            && (0..self.layout.vertices()).all(|vertex| self.has_answered(vertex))
            && self.reports.values().all(is_whole)
    }

    /// By vertex.
    pub fn findings(&self) -> Vec<Finding<'_>> {
        let mut findings = vec![Finding::Unasked; self.layout.vertices() as usize];
        for (vertex, before, _) in self.walk() {
            if self.strangers.contains(&vertex) {
                findings[vertex as usize] = Finding::Stranger;
            } else if self.was_asked(vertex, before) {
                findings[vertex as usize] = Finding::Silent;
            }
        }
        for (&vertex, report) in &self.reports {
            findings[vertex as usize] = Finding::Report(report);
        }
        findings
    }
}

#[cfg(test)]
mod tests;
