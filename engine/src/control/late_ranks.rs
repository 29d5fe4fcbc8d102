//! Finds out which ranks are late, so that a timeout can name them.
//!
//! When a deadline passes on a node, that node does not fail the team at once. It floods a `Query` over the
//! control tree. Each node lists its own ranks that have not yet made the overdue call, and the lists are
//! combined by a [`TreeReduce`]. A node that has the whole list fails the team with it.
//!
//! The query cannot hang. A neighbour that does not repeat the `Query` within [`JOIN_TIMEOUT`] is taken to be
//! late with all its ranks, and after [`REPORT_TIMEOUT`] the query ends with the lists that have arrived.

use std::sync::Arc;

use outboard_proto::{Fault, Ranks};
use serde::{Deserialize, Serialize};

use super::tree;
use super::tree_reduce::{Merge, TreeReduce};
use crate::Layout;
use crate::ids::Node;
use crate::time::{MILLISECOND, NEVER, Nanos};

/// A node that stays silent for this long may have its driver inside a rank that makes no calls.
const JOIN_TIMEOUT: Nanos = 2000 * MILLISECOND;
const REPORT_TIMEOUT: Nanos = 6000 * MILLISECOND;

/// What has timed out. If several things have, the query is about the least of them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Overdue {
    /// The collective with this number.
    Operation(u64),
    /// The call with this number among a rank's calls of quiesce (even) and resume (odd).
    QuiesceCall(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LateRankMessage {
    /// Something has timed out after this many milliseconds, and the sender is taking part in the query about
    /// it.
    Query(Overdue, u32),
    /// The late ranks on the sender's side of the control tree.
    Report(Overdue, Ranks),
}

#[derive(Debug, PartialEq)]
pub(crate) enum LateRankAction {
    Send(Node, LateRankMessage),
    /// The query has ended. Fail the team with this timeout.
    Fail(Fault),
}

impl Merge for Ranks {
    fn merge(&mut self, other: &Self) {
        Ranks::merge(self, other);
    }
}

struct OpenQuery {
    overdue: Overdue,
    timeout_ms: u32,
    started: Nanos,
    /// Whether a deadline on this node started it, and not a neighbour's message.
    is_own: bool,
    /// The neighbours that have not sent their own `Query` yet.
    silent: Vec<Node>,
    late: TreeReduce<Ranks>,
}

/// One node's part in the query. Each event returns the actions that follow from it.
pub(crate) struct LateRankQuery {
    layout: Arc<Layout>,
    node: Node,
    open: Option<Box<OpenQuery>>,
}

impl LateRankQuery {
    pub fn new(layout: Arc<Layout>, node: Node) -> Self {
        Self { layout, node, open: None }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// When [`on_timer`](Self::on_timer) is next due.
    pub fn deadline(&self) -> Nanos {
        let timeout = |query: &OpenQuery| if query.silent.is_empty() { REPORT_TIMEOUT } else { JOIN_TIMEOUT };
        self.open.as_ref().map_or(NEVER, |query| query.started + timeout(query))
    }

    /// Takes a `Query` from a neighbour, or with `from == None` a deadline that has passed on this node.
    /// `late_here` lists the local ranks that have not made the overdue call.
    pub fn on_overdue(
        &mut self,
        from: Option<Node>,
        overdue: Overdue,
        timeout_ms: u32,
        late_here: Ranks,
        now: Nanos,
    ) -> Vec<LateRankAction> {
        let neighbours = || tree::neighbours(self.node, self.layout.node_count());
        let mut actions = Vec::new();
        if self.open.as_ref().is_none_or(|query| overdue < query.overdue) {
            let mut late = TreeReduce::new(neighbours());
            late.contribute(late_here);
            let (is_own, silent) = (from.is_none(), neighbours().collect());
            self.open = Some(Box::new(OpenQuery { overdue, timeout_ms, started: now, is_own, silent, late }));
            let query = LateRankMessage::Query(overdue, timeout_ms);
            actions.extend(neighbours().map(|node| LateRankAction::Send(node, query.clone())));
        }
        if let Some(query) = self.open.as_mut().filter(|query| query.overdue == overdue) {
            query.silent.retain(|&node| Some(node) != from);
        }
        actions.extend(self.on_timer(now));
        actions
    }

    /// Takes a neighbour's `Report`. One that belongs to a query that was replaced is ignored.
    pub fn on_report(
        &mut self,
        from: Node,
        overdue: Overdue,
        late: Ranks,
        now: Nanos,
    ) -> Vec<LateRankAction> {
        let Some(query) = self.open.as_mut().filter(|query| query.overdue == overdue) else {
            return Vec::new();
        };
        query.late.on_value(from, late);
        self.on_timer(now)
    }

    /// Stops waiting for the neighbours whose time is up, and then reports or ends the query if it can.
    pub fn on_timer(&mut self, now: Nanos) -> Vec<LateRankAction> {
        let Some(query) = self.open.as_deref_mut() else { return Vec::new() };
        let OpenQuery { overdue, timeout_ms, started, is_own, .. } = *query;
        if now >= started + JOIN_TIMEOUT {
            for node in query.silent.drain(..) {
                query.late.on_value(node, self.layout.ranks_for_fault(node));
            }
        }
        let is_out_of_time = now >= started + REPORT_TIMEOUT;
        if is_out_of_time {
            for node in tree::neighbours(self.node, self.layout.node_count()) {
                query.late.on_value(node, Ranks::default());
            }
        }
        // A node that joined a neighbour's query and finds nobody late may have been the late one itself. The
        // others have then named its ranks, and it waits for their fault so that all ranks get the same one.
        if let Some(late) = query.late.total().filter(|late| late.count() > 0 || is_own || is_out_of_time) {
            self.open = None;
            return vec![LateRankAction::Fail(match overdue {
                Overdue::Operation(operation) => Fault::Timeout { operation, timeout_ms, late },
                Overdue::QuiesceCall(call) => {
                    Fault::QuiesceTimeout { resuming: call % 2 == 1, timeout_ms, late }
                }
            })];
        }
        let reports = std::iter::from_fn(|| query.late.next_to_send());
        reports
            .map(|(node, late)| LateRankAction::Send(node, LateRankMessage::Report(overdue, late)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::LateRankAction::{Fail, Send};
    use super::LateRankMessage::{Query, Report};
    use super::*;

    const THIRD: Overdue = Overdue::Operation(3);

    /// One of two nodes. Node 0 has ranks 0 and 2, and node 1 has ranks 1 and 3.
    fn query_on(node: u32) -> LateRankQuery {
        LateRankQuery::new(Layout::round_robin(2, 2), Node(node))
    }

    fn ranks(ranks: &[u32]) -> Ranks {
        ranks.iter().copied().collect()
    }

    fn timeout(late: &[u32]) -> LateRankAction {
        Fail(Fault::Timeout { operation: 3, timeout_ms: 50, late: ranks(late) })
    }

    #[test]
    fn the_fault_names_the_late_ranks_of_both_nodes() {
        let mut query = query_on(0);
        let sent = [Send(Node(1), Query(THIRD, 50)), Send(Node(1), Report(THIRD, ranks(&[2])))];
        assert_eq!(query.on_overdue(None, THIRD, 50, ranks(&[2]), 0), sent);
        assert_eq!(query.on_overdue(Some(Node(1)), THIRD, 50, ranks(&[2]), 1), []);
        assert_eq!(query.on_report(Node(1), THIRD, ranks(&[1]), 2), [timeout(&[1, 2])]);
        assert_eq!(query.deadline(), NEVER);
    }

    #[test]
    fn a_silent_neighbour_is_late_with_all_its_ranks() {
        let mut query = query_on(0);
        query.on_overdue(None, THIRD, 50, ranks(&[]), 0);
        assert_eq!(query.deadline(), JOIN_TIMEOUT);
        assert_eq!(query.on_timer(JOIN_TIMEOUT - 1), []);
        assert_eq!(query.on_timer(JOIN_TIMEOUT), [timeout(&[1, 3])]);
    }

    #[test]
    fn an_earlier_operation_replaces_a_later_one() {
        let (mut query, later) = (query_on(0), Overdue::Operation(4));
        query.on_overdue(None, later, 70, ranks(&[0]), 0);
        query.on_overdue(Some(Node(1)), THIRD, 50, ranks(&[]), 1);
        assert_eq!(query.on_report(Node(1), later, ranks(&[1]), 2), []);
        assert_eq!(query.on_report(Node(1), THIRD, ranks(&[3]), 3), [timeout(&[3])]);
    }

    #[test]
    fn a_node_that_finds_nobody_late_waits_for_the_fault_of_the_node_that_asked() {
        let mut query = query_on(1);
        query.on_overdue(Some(Node(0)), THIRD, 50, ranks(&[]), 0);
        let actions = query.on_report(Node(0), THIRD, ranks(&[]), 1);
        assert_eq!((actions, query.deadline()), (vec![], REPORT_TIMEOUT));
        assert_eq!(query.on_timer(REPORT_TIMEOUT), [timeout(&[])]);
    }
}
