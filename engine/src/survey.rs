//! Collects a [`Report`] from every node of a team, for an operator who asks one agent about the whole team.
//!
//! A question spreads from the asking node over the control tree, and lists the nodes that it has passed.
//! Each answer goes back along that list, so only the asking node keeps state. If a node does not answer, its
//! part of the tree would stay unasked. So the asking node contacts that node's further neighbours directly,
//! up to 32 nodes in all.
//!
//! A survey is no event of the team, so it cannot make the team fail. Its messages and results are public,
//! and so name nodes by plain indices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use crate::Layout;
use crate::control::tree;
use crate::ids::Node;
use crate::recorder::Report;

/// The ranks in one answer, so that it fits a message.
const RANKS_IN_ANSWER: usize = 96;
/// The most nodes that the asking node contacts besides its neighbours.
const MAX_DIRECT_QUESTIONS: usize = 32;

/// The nodes that a question has passed, the asking node first. No path in the tree of the largest team is
/// longer.
type Path = ArrayVec<u32, 40>;

fn neighbours(node: u32, node_count: u32) -> impl Iterator<Item = u32> {
    tree::neighbours(Node(node), node_count).map(|Node(neighbour)| neighbour)
}

/// What nodes send each other. New kinds go at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Message {
    /// Asks the last node of `path`, which passes the question on to all its neighbours but `before`.
    Question { path: Path, before: u32 },
    /// A piece of the report of `node`, or `None` if it does not know the team. `path` ends with the
    /// receiver.
    Answer { path: Path, node: u32, report: Option<Box<Report>> },
}

/// What to do with a message.
#[derive(Debug, Default)]
pub struct Reaction {
    /// Messages, and the nodes that they are for.
    pub send: Vec<(u32, Message)>,
    /// An answer for this node's own [`Survey`].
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

    /// The reply of a node that does not know the team, and the number that the sender has for that node.
    pub fn refusal(self) -> Option<(u32, Self)> {
        let Self::Question { mut path, .. } = self else { return None };
        let node = path.pop()?;
        Some((node, Self::Answer { path, node, report: None }))
    }

    /// What node `here` of `node_count` does with it. A message that makes no sense is dropped.
    pub fn react(self, here: u32, node_count: u32, report: impl FnOnce() -> Option<Report>) -> Reaction {
        let (Self::Question { path, .. } | Self::Answer { path, .. }) = &self;
        let mut reaction = Reaction::default();
        let is_other = |&node: &u32| node < node_count && node != here;
        let Some((_, back)) =
            path.split_last().filter(|(last, back)| **last == here && back.iter().all(is_other))
        else {
            return reaction;
        };
        let back: Path = back.iter().copied().collect();
        match (self, back.last().copied()) {
            (Self::Answer { node, report, .. }, None) => reaction.deliver = Some((node, report.map(|r| *r))),
            (Self::Answer { node, report, .. }, Some(to)) => {
                reaction.send.push((to, Self::Answer { path: back, node, report }));
            }
            (Self::Question { .. }, None) => {}
            (Self::Question { path, before }, Some(to)) => {
                let Some(mut report) = report() else { return reaction };
                for ranks in std::mem::take(&mut report.ranks).chunks(RANKS_IN_ANSWER) {
                    let report = Some(Box::new(Report { ranks: ranks.to_vec(), ..report.clone() }));
                    reaction.send.push((to, Self::Answer { path: back.clone(), node: here, report }));
                }
                for next in
                    neighbours(here, node_count).filter(|next| *next != before && !path.contains(next))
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

/// The state of the node that asks.
pub struct Survey {
    layout: Arc<Layout>,
    here: u32,
    reports: BTreeMap<u32, Report>,
    /// Nodes that do not know the team.
    without_team: BTreeSet<u32>,
    /// Nodes that this one has asked itself.
    asked: BTreeSet<u32>,
}

/// What a survey has learnt of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding<'a> {
    /// It answered.
    Report(&'a Report),
    /// It answered that it does not know the team: its ranks have not joined yet, or are gone.
    UnknownTeam,
    /// It was asked, and has not answered.
    Silent,
    /// The question has not got that far.
    Unasked,
}

impl Survey {
    /// Starts from the asking node's own report.
    pub fn new(layout: Arc<Layout>, own: Report) -> Self {
        let (without_team, asked) = Default::default();
        Self { layout, here: own.node, reports: [(own.node, own)].into(), without_team, asked }
    }

    /// The questions to send now. Call it first, and again whenever answers have stopped coming.
    pub fn questions(&mut self) -> Vec<(u32, Message)> {
        let node_count = self.layout.node_count();
        let limit = neighbours(self.here, node_count).count() + MAX_DIRECT_QUESTIONS;
        let mut questions = Vec::new();
        for (node, before, is_reached) in self.walk() {
            let gave_up = |node: u32| !self.reports.contains_key(&node);
            let is_due = before == self.here || (is_reached && gave_up(before));
            if is_due && !self.has_answered(node) && self.asked.len() < limit && !self.asked.contains(&node) {
                let path = [self.here, node].into_iter().collect();
                questions.push((node, Message::Question { path, before }));
                self.asked.insert(node);
            }
        }
        questions
    }

    fn has_answered(&self, node: u32) -> bool {
        self.reports.contains_key(&node) || self.without_team.contains(&node)
    }

    /// Lists every other node, with its next hop towards this node and whether the question has reached that
    /// hop.
    fn walk(&self) -> Vec<(u32, u32, bool)> {
        let node_count = self.layout.node_count();
        let mut found: Vec<_> =
            neighbours(self.here, node_count).map(|node| (node, self.here, true)).collect();
        let mut index = 0;
        while let Some(&(node, before, _)) = found.get(index) {
            let is_reached = self.was_asked(node, before);
            let behind = neighbours(node, node_count).filter(|&next| next != before);
            found.extend(behind.map(|next| (next, node, is_reached)));
            index += 1;
        }
        found
    }

    fn was_asked(&self, node: u32, before: u32) -> bool {
        self.has_answered(node)
            || self.asked.contains(&node)
            || (before != self.here && self.reports.contains_key(&before))
    }

    /// Takes what a [`Reaction`] delivers. What does not fit the team is left out.
    pub fn take(&mut self, node: u32, report: Option<Report>) {
        let node_count = self.layout.node_count();
        match report {
            _ if node >= node_count || node == self.here => {}
            None => drop(self.without_team.insert(node)),
            Some(mut report) => {
                let (ranks, served) = (std::mem::take(&mut report.ranks), self.layout.ranks_of(node));
                report.pending.iter_mut().for_each(|pending| pending.peers.retain(|&peer| peer < node_count));
                let known = &mut self.reports.entry(node).or_insert(Report { node, ..report }).ranks;
                for rank in ranks.into_iter().filter(|rank| served.binary_search(&rank.rank).is_ok()) {
                    if let Err(index) = known.binary_search_by_key(&rank.rank, |known| known.rank) {
                        known.insert(index, rank);
                    }
                }
            }
        }
    }

    /// Whether every node has answered in full.
    pub fn is_complete(&self) -> bool {
        let is_whole = |report: &Report| report.ranks.len() == self.layout.ranks_of(report.node).len();
        self.reports.len() + self.without_team.len() >= self.layout.node_count() as usize
            && (0..self.layout.node_count()).all(|node| self.has_answered(node))
            && self.reports.values().all(is_whole)
    }

    /// By node.
    pub fn findings(&self) -> Vec<Finding<'_>> {
        let mut findings = vec![Finding::Unasked; self.layout.node_count() as usize];
        for (node, before, _) in self.walk() {
            if self.without_team.contains(&node) {
                findings[node as usize] = Finding::UnknownTeam;
            } else if self.was_asked(node, before) {
                findings[node as usize] = Finding::Silent;
            }
        }
        for (&node, report) in &self.reports {
            findings[node as usize] = Finding::Report(report);
        }
        findings
    }
}

#[cfg(test)]
mod tests;
