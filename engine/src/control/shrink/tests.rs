use super::ShrinkAction::*;
use super::ShrinkMessage::*;
use super::*;
use crate::control::rank_set::RankSet;

const REQUEST: RequestId = RequestId(7);
const NO_LOSS: LossOf<'static> = &|_| None;

/// One of `node_count` nodes with one rank each, whose rank has called shrink.
fn called(node: u32, node_count: u32, timeout_ms: u32) -> Shrink {
    let mut shrink = Shrink::new(Layout::round_robin(node_count, 1), Node(node));
    shrink.on_call(LocalRank::FIRST, REQUEST, timeout_ms, 0);
    shrink
}

fn ballot(round: u32, proposer: u32) -> Ballot {
    Ballot { round, proposer: Node(proposer) }
}

fn ranks(ranks: &[u32]) -> RankSet {
    ranks.iter().copied().map(Rank).collect()
}

fn one_vote(callers: &[u32]) -> Votes {
    Votes { voters: 1, ranks: ranks(callers), ..Votes::default() }
}

fn advance(shrink: &mut Shrink, loss_of: LossOf<'_>) -> Vec<ShrinkAction> {
    while shrink.advance(true, loss_of, 0) && shrink.decided_id().is_none() {}
    shrink.take_actions()
}

#[test]
fn the_root_leads_both_phases_around_a_dead_node() {
    let (mut shrink, first) = (called(0, 6, 0), ballot(0, 0));
    // Node 5 is the child of node 1.
    let loss_of: LossOf<'_> = &|node| (1..=4).contains(&node.0).then_some(Loss::Dead);
    assert_eq!(advance(&mut shrink, loss_of), [Send(Node(5), Prepare { ballot: first, timeout_ms: None })]);

    shrink.on_message(Node(5), Promised(first, one_vote(&[5])), loss_of, 0);
    let proposal = Proposal::new(shrink.layout.spec(), first, ranks(&[0, 5]));
    assert_eq!(advance(&mut shrink, loss_of), [Send(Node(5), Accept(first, proposal.clone()))]);
    assert!(shrink.take_shrunk_team().is_none());

    shrink.on_message(Node(5), Accepted(first, one_vote(&[])), loss_of, 0);
    assert_eq!(advance(&mut shrink, loss_of), [SendToPeers(Decided(proposal.id))]);
    let team = shrink.take_shrunk_team().unwrap();
    assert_eq!((team.proposal, team.requests), (proposal, vec![Some(REQUEST)]));
    assert!(shrink.take_shrunk_team().is_none());
}

#[test]
fn half_of_the_nodes_are_no_quorum_while_the_others_may_live() {
    let actions = advance(&mut called(0, 2, 0), &|_| Some(Loss::Unreachable));
    let fault = Fault::NoQuorum { reached: 1, agents: 2 };
    assert_eq!(actions, [SendToPeers(NoQuorum(ballot(0, 0), 1)), FailCall(REQUEST, fault)]);
}

#[test]
fn a_node_that_loses_its_leader_proposes_what_it_has_accepted() {
    let (mut shrink, first, second) = (called(1, 3, 0), ballot(0, 0), ballot(1, 1));
    assert_eq!(advance(&mut shrink, NO_LOSS), [Send(Node(0), RequestBallot { timeout_ms: None })]);
    shrink.on_message(Node(0), Prepare { ballot: first, timeout_ms: None }, NO_LOSS, 0);
    assert_eq!(advance(&mut shrink, NO_LOSS), [Send(Node(0), Promised(first, one_vote(&[1])))]);
    let proposal = Proposal { id: 99, ranks: ranks(&[0, 1, 2]) };
    shrink.on_message(Node(0), Accept(first, proposal.clone()), NO_LOSS, 0);
    assert_eq!(advance(&mut shrink, NO_LOSS), [Send(Node(0), Accepted(first, one_vote(&[])))]);

    let loss_of: LossOf<'_> = &|node| (node == Node(0)).then_some(Loss::Unreachable);
    assert_eq!(advance(&mut shrink, loss_of), [Send(Node(2), Prepare { ballot: second, timeout_ms: None })]);
    shrink.on_message(Node(2), Promised(second, one_vote(&[2])), loss_of, 0);
    assert_eq!(advance(&mut shrink, loss_of), [Send(Node(2), Accept(second, proposal))]);
}

#[test]
fn a_node_does_not_join_a_team_that_it_has_not_accepted() {
    let mut shrink = called(1, 3, 0);
    shrink.on_message(Node(0), Decided(99), NO_LOSS, 0);
    assert!(shrink.take_shrunk_team().is_none());
    assert_eq!(advance(&mut shrink, NO_LOSS), [SendToPeers(Decided(99)), FailCall(REQUEST, Fault::Excluded)]);
}

#[test]
fn after_the_deadline_a_leader_that_ignores_a_ping_is_fenced() {
    let mut shrink = called(1, 3, 1000);
    advance(&mut shrink, NO_LOSS);
    assert_eq!(shrink.next_timer(), 1000 * MILLISECOND);
    shrink.on_timer(shrink.next_timer());
    assert_eq!(shrink.take_actions(), [Send(Node(0), Ping)]);
    shrink.on_message(Node(0), Pong, NO_LOSS, 1001 * MILLISECOND);
    shrink.on_timer(shrink.next_timer());
    assert_eq!(shrink.take_actions(), [Send(Node(0), Ping)]);
    shrink.on_timer(shrink.next_timer());
    assert_eq!(shrink.take_actions(), [Fence(Node(0)), Send(Node(0), Ping)]);
}
