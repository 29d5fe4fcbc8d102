use super::QuiesceAction::*;
use super::QuiesceMessage::*;
use super::*;

const RANK: LocalRank = LocalRank::FIRST;
const PEER: Node = Node(1);

fn counts(least_posted: u64, most_posted: u64, most_completed: u64) -> OperationCounts {
    OperationCounts { least_posted, most_posted, most_completed }
}

/// The progress of a rank that has posted three operations.
fn progress(retired: u64) -> LocalProgress {
    LocalProgress { counts: counts(3, 3, retired), retired, ..LocalProgress::default() }
}

fn advance(quiesce: &mut Quiesce, progress: LocalProgress, now: Nanos) -> Vec<QuiesceAction> {
    quiesce.advance(progress, [PEER].into_iter(), now)
}

/// Node 0 of two, once the nodes have agreed at time 10 to drain two operations.
fn agreed() -> Quiesce {
    let mut quiesce = Quiesce::new(Node(0), 2, 1);
    assert_eq!(quiesce.on_call(RANK, false, RequestId(7), 0, 0), Ok(vec![Send(PEER, Announce(0)), Begin]));
    assert_eq!(quiesce.on_message(PEER, Announce(0)), []);
    quiesce.on_message(PEER, StageDone(0, counts(2, 2, 0)));
    assert_eq!(advance(&mut quiesce, progress(0), 10), [Send(PEER, StageDone(0, counts(3, 3, 0)))]);
    quiesce
}

#[test]
fn a_node_drains_holds_reports_and_resumes() {
    let (mut quiesce, own) = (agreed(), counts(3, 3, 2));
    assert_eq!(advance(&mut quiesce, progress(1), 20), []);
    assert_eq!(advance(&mut quiesce, progress(2), 30), [Hold, Send(PEER, Flush)]);
    quiesce.on_message(PEER, FlushAck);
    assert_eq!(advance(&mut quiesce, progress(2), 40), [Send(PEER, StageDone(1, own))]);

    quiesce.on_message(PEER, StageDone(1, counts(2, 2, 2)));
    quiesce.on_message(PEER, StageDone(2, counts(2, 2, 2)));
    let report = QuiesceReport { drained: 2, most_posted: 3, most_completed: 2, agree_ns: 10, drain_ns: 40 };
    let expected = [Send(PEER, StageDone(2, own)), CompleteQuiesce { request: RequestId(7), report }];
    assert_eq!(advance(&mut quiesce, progress(2), 50), expected);

    assert_eq!(quiesce.on_call(RANK, true, RequestId(8), 0, 60), Ok(vec![]));
    assert_eq!(advance(&mut quiesce, progress(2), 60), [Send(PEER, StageDone(3, own))]);
    quiesce.on_message(PEER, StageDone(3, counts(2, 2, 2)));
    assert_eq!(
        advance(&mut quiesce, progress(2), 70),
        [CompleteResume { request: RequestId(8) }, Release { held_at: 30 }]
    );
}

#[test]
fn the_flush_waits_for_open_puts() {
    let mut quiesce = agreed();
    assert_eq!(advance(&mut quiesce, LocalProgress { has_open_puts: true, ..progress(2) }, 20), [Hold]);
    assert_eq!(advance(&mut quiesce, progress(2), 30), [Send(PEER, Flush)]);
}

#[test]
fn a_call_out_of_turn_is_refused() {
    assert_eq!(Quiesce::new(Node(0), 2, 1).on_call(RANK, true, RequestId(7), 0, 0), Err(Misuse::OutOfTurn));
    assert_eq!(agreed().on_call(RANK, true, RequestId(8), 0, 20), Err(Misuse::OutOfTurn));
}

#[test]
fn a_rank_that_has_closed_fails_the_quiesce_of_the_others() {
    let mut quiesce = Quiesce::new(Node(0), 2, 1);
    quiesce.on_close(RANK);
    assert_eq!(quiesce.on_message(PEER, Announce(0)), [Send(PEER, Announce(0)), Begin]);
    assert_eq!(advance(&mut quiesce, progress(0), 0), [FailOnClose(RANK)]);
}

#[test]
fn a_neighbour_can_be_only_one_stage_ahead() {
    let mut quiesce = agreed();
    for stage in [0, 3] {
        assert_eq!(quiesce.on_message(PEER, StageDone(stage, counts(2, 2, 2))), [FailOnProtocol(PEER)]);
    }
}
