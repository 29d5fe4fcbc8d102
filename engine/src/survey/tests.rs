use std::collections::VecDeque;

use outboard_proto::{Collective, Fault, MESSAGE_BYTES, Signature};

use super::*;
use crate::recorder::{Pending, RankReport, RankState};

/// A report with the longest encoding that one can have.
fn report(layout: &Layout, node: u32) -> Report {
    let rank = |&rank: &u32| RankReport { rank, state: RankState::Joined, posted: u64::MAX, late: u64::MAX };
    let (signature, peers) = (Signature::new(Collective::Bcast, u64::MAX), vec![layout.node_count() - 1; 16]);
    let agent = "x".repeat(64).as_str().try_into().unwrap();
    Report {
        node,
        completed: u64::MAX,
        pending: Some(Pending { number: u64::MAX, signature, age: u64::MAX, peers }),
        fault: Some(Fault::AgentDied { agent, ranks: (0..99).map(|rank| u32::MAX - rank).collect() }),
        is_held: true,
        ranks: layout.ranks_of(node).iter().map(rank).collect(),
    }
}

/// Runs a survey to its end. Also gives the pairs of nodes that exchanged messages.
fn run(
    layout: &Arc<Layout>,
    requester: u32,
    silent: &[u32],
    without_team: &[u32],
) -> (Survey, BTreeSet<(u32, u32)>) {
    let (mut survey, mut pairs) = (Survey::new(layout.clone(), report(layout, requester)), BTreeSet::new());
    loop {
        let mut wire: VecDeque<_> =
            survey.questions().into_iter().map(|(to, m)| (requester, to, m)).collect();
        if wire.is_empty() {
            return (survey, pairs);
        }
        while let Some((from, to, message)) = wire.pop_front() {
            pairs.insert((from.min(to), from.max(to)));
            let bytes = message.encode();
            assert!(bytes.len() <= MESSAGE_BYTES);
            let message = Message::decode(&bytes).unwrap();
            if without_team.contains(&to) {
                wire.extend(message.refusal().map(|(_, reply)| (to, from, reply)));
            } else if !silent.contains(&to) {
                let reaction = message.react(to, layout.node_count(), || Some(report(layout, to)));
                wire.extend(reaction.send.into_iter().map(|(next, message)| (to, next, message)));
                reaction.deliver.into_iter().for_each(|(node, report)| survey.take(node, report));
            }
        }
    }
}

#[test]
fn any_node_gets_every_report_over_the_tree_alone() {
    for (node_count, each) in [(1, 3), (2, 300), (7, 2), (60, 34), (4096, 1)] {
        let layout = Layout::round_robin(node_count, each);
        for requester in [0, node_count / 2, node_count - 1] {
            let (survey, pairs) = run(&layout, requester, &[], &[]);
            assert!(survey.is_complete());
            for (node, finding) in (0..).zip(survey.findings()) {
                assert_eq!(finding, Finding::Report(&report(&layout, node)));
            }
            assert_eq!(pairs.len() as u32, node_count - 1);
        }
    }
}

#[test]
fn the_question_goes_around_any_two_nodes() {
    let layout = Layout::round_robin(23, 1);
    for (requester, a, b) in (0..23 * 23 * 23).map(|n| (n % 23, n / 23 % 23, n / 529)) {
        if requester == a || requester == b || a == b || requester % 5 != 1 {
            continue;
        }
        let (survey, _) = run(&layout, requester, &[a], &[b]);
        for (node, finding) in (0..).zip(survey.findings()) {
            match finding {
                Finding::Silent => assert_eq!(node, a),
                Finding::UnknownTeam => assert_eq!(node, b),
                Finding::Report(_) => assert!(node != a && node != b),
                Finding::Unasked => panic!("{requester} did not reach {node} around {a} and {b}"),
            }
        }
    }
}

#[test]
fn a_requester_that_is_cut_off_dials_only_a_few() {
    let (survey, pairs) = run(&Layout::round_robin(1000, 1), 999, &(0..999).collect::<Vec<_>>(), &[]);
    assert_eq!(pairs.len(), 1 + MAX_DIRECT_QUESTIONS);
    let silent = survey.findings().into_iter().filter(|finding| *finding == Finding::Silent);
    assert_eq!(silent.count(), pairs.len());
}

#[test]
fn paths_that_leave_the_team_or_loop_are_dropped() {
    let layout = Layout::round_robin(6, 1);
    for path in [&[][..], &[1], &[0, 2], &[9, 1], &[1, 0, 1]] {
        let question = Message::Question { path: path.iter().copied().collect(), before: 0 };
        assert!(question.react(1, 6, || Some(report(&layout, 1))).send.is_empty(), "{path:?}");
    }
    let mut survey = Survey::new(layout.clone(), report(&layout, 0));
    survey.take(6, None);
    survey.take(1, Some(report(&layout, 2)));
    assert!(matches!(survey.findings()[1], Finding::Report(report) if report.ranks.is_empty()));
}
