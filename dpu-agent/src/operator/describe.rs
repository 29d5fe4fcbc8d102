//! Combines the reports of a team's agents into the team's status.

use outboard_engine::recorder::{Pending, RankState, Record, Report, TeamView, operation_name};
use outboard_engine::survey::Finding;
use outboard_engine::{Layout, Nanos};
use outboard_proto::control::{AgentStatus, Operation, RankStatus, TeamStatus, Wait};

/// Converts the engine's time to wall-clock time.
#[derive(Clone, Copy)]
pub struct WallClock {
    /// When the engine's time was 0, in nanoseconds since 1970.
    pub epoch: u64,
    pub now: Nanos,
}

pub fn operation(record: &Record, epoch: u64) -> Operation {
    let [assemble_ns, queue_ns, run_ns] = record.phases();
    Operation {
        team: record.team.to_string(),
        number: record.number,
        collective: operation_name(&record.signature),
        bytes: record.signature.bytes,
        start_unix_ns: epoch + record.opened,
        assemble_ns,
        queue_ns,
        run_ns,
        last_rank: record.last_rank,
    }
}

/// The oldest operation that any of `reports` has open.
fn wait(layout: &Layout, reports: &[&Report]) -> Option<Wait> {
    let all = || reports.iter().filter_map(|report| report.pending.as_ref());
    let number = all().map(|pending| pending.number).min()?;
    let oldest: Vec<&Pending> = all().filter(|pending| pending.number == number).collect();
    let ranks = reports.iter().flat_map(|report| &report.ranks);
    let mut late_ranks: Vec<u32> = ranks.filter(|rank| rank.posted <= number).map(|rank| rank.rank).collect();
    late_ranks.sort_unstable();
    let mut peers: Vec<u32> = oldest.iter().flat_map(|pending| &pending.peers).copied().collect();
    peers.sort_unstable();
    peers.dedup();
    let longest = oldest.into_iter().max_by_key(|pending| pending.age)?;
    Some(Wait {
        operation: number,
        collective: operation_name(&longest.signature),
        bytes: longest.signature.bytes,
        waited_ns: longest.age,
        late_ranks,
        peers: peers.iter().map(|&peer| layout.spec().nodes[peer as usize].name.to_string()).collect(),
    })
}

fn agent(layout: &Layout, node: u32, finding: Finding<'_>) -> AgentStatus {
    let (state, report) = match finding {
        Finding::Report(report) => ("answered", Some(report)),
        Finding::UnknownTeam => ("absent", None),
        Finding::Silent => ("silent", None),
        Finding::Unasked => ("unasked", None),
    };
    let known = report.map_or(&[][..], |report| &report.ranks);
    let rank = |&rank: &u32| {
        let Ok(index) = known.binary_search_by_key(&rank, |known| known.rank) else {
            return RankStatus { rank, state: "unknown".into(), ..RankStatus::default() };
        };
        let state = match known[index].state {
            RankState::Absent => "absent",
            RankState::Joined => "joined",
            RankState::Closing => "closing",
            RankState::Left => "left",
            RankState::Dead => "dead",
        };
        RankStatus { rank, state: state.into(), posted: known[index].posted, late_ns: known[index].late }
    };
    AgentStatus {
        name: layout.spec().nodes[node as usize].name.to_string(),
        state: state.into(),
        completed: report.map_or(0, |report| report.completed),
        waiting: wait(layout, report.as_slice()),
        ranks: layout.ranks_of(node).iter().map(rank).collect(),
    }
}

/// The status of one team. `findings` has an entry for each of its agents, in the team's order.
pub fn team(view: &TeamView, findings: &[Finding<'_>], clock: WallClock) -> TeamStatus {
    let layout = &*view.layout;
    let reports = findings.iter().filter_map(|finding| match finding {
        Finding::Report(report) => Some(*report),
        _ => None,
    });
    let reports: Vec<&Report> = reports.collect();
    let fault = view.report.fault.as_ref().or(reports.iter().find_map(|report| report.fault.as_ref()));
    let is_held = fault.is_none() && reports.iter().all(|report| report.is_held);
    let waiting = wait(layout, &reports).filter(|_| !is_held);
    let state = match (fault, view.ended, &waiting) {
        (Some(_), ..) => "failed",
        (_, Some(_), _) => "closed",
        (_, _, Some(_)) => "active",
        _ if is_held => "quiesced",
        _ => "idle",
    };
    TeamStatus {
        id: layout.spec().id.to_string(),
        job: view.label.job.clone(),
        rank_count: layout.ranks(),
        fabric: layout.spec().fabric.clone(),
        state: state.into(),
        age_ns: view.age,
        ended_ago_ns: view.ended.map(|ended| clock.now - ended),
        fault: fault.map(|fault| view.label.explain(fault)),
        waiting,
        agents: (0..).zip(findings).map(|(node, finding)| agent(layout, node, *finding)).collect(),
        recent: view.recent.iter().map(|record| operation(record, clock.epoch)).collect(),
    }
}
