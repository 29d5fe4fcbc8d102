//! Two ways in which the close of a team could hang. Both need the fuzzer's control over ranks and frames.

use outboard_proto::Opcode;

use crate::calls;
use crate::cluster::{Cluster, RawRank};

fn post_closes(cluster: &mut Cluster) {
    cluster.ranks.iter_mut().for_each(|rank| rank.post(calls::team_operation(rank, Opcode::Close as u8)));
}

/// The closes have no timeout and their ranks stay alive, so only the drivers' own handling can complete them.
#[test]
fn a_close_does_not_wait_for_ranks_that_never_joined() {
    let mut cluster = Cluster::new();
    // The last rank never joins. If it shares a driver with another rank, that driver aborts the team. If it does not,
    // its driver knows nothing of the team and answers with a leave notice.
    for (placement, fault) in [
        (&[0, 0][..], "Aborted"),
        (&[0, 0, 0], "Aborted"),
        (&[0, 1, 0], "Aborted"),
        (&[0, 1, 1], "Aborted"),
        (&[0, 1, 2, 2], "Aborted"),
        (&[0, 1], "RankLeft"),
        (&[0, 0, 1, 2], "RankLeft"),
    ] {
        let (spec, joined) = (cluster.spec(placement.into()), placement.len() - 1);
        cluster.form_with_first_ranks(&spec, joined);
        assert_eq!(cluster.ranks.len(), joined);
        post_closes(&mut cluster);
        cluster.run_until(&format!("the closes of {placement:?} complete"), |ranks| {
            ranks.iter().all(RawRank::is_complete)
        });
        assert_eq!(cluster.clear(), vec![fault; joined], "{placement:?}");
    }
}

#[test]
fn a_close_that_a_faulty_peer_has_stalled_ends_after_its_ranks() {
    let mut cluster = Cluster::new();
    let spec = cluster.spec(vec![0, 1]);
    cluster.form(&spec);
    cluster.proxy.drops_next_data_frame = true;
    post_closes(&mut cluster);
    cluster.run_until("one close completes", |ranks| ranks.iter().any(RawRank::is_complete));
    let mut outcomes = cluster.clear();
    outcomes.sort();
    assert_eq!(outcomes, ["Done", "Open"]);
}
