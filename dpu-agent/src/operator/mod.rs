//! The calls that operators make: teams, drain and trace.

mod describe;
mod survey;
mod trace;

use std::time::Duration;

use outboard_driver::{Driver, Handle};
use outboard_engine::recorder::{CollectiveStatistics, TeamView};
use outboard_engine::survey::Finding;
use outboard_proto::control::{StatusReply, TeamsReply, TeamsRequest};
use outboard_transport::link::Caller;
use tonic::Status;

pub use self::trace::trace;
use crate::access::Identity;
use crate::service::Service;

const LONGEST_WAIT: Duration = Duration::from_secs(30);
const MOST_RECENT: u32 = 1024;
const DRAIN_POLL: Duration = Duration::from_millis(20);

/// Runs a command on the progress thread when it is dropped, so that a cancelled call still cleans up.
struct RunOnDrop<F: FnOnce(&mut Driver) + Send + 'static>(Handle, Option<F>);

impl<F: FnOnce(&mut Driver) + Send + 'static> Drop for RunOnDrop<F> {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|command| self.0.call(command));
    }
}

/// The agent's counters, which any caller may see.
pub fn figures(driver: &mut Driver) -> StatusReply {
    let (stats, totals) = (driver.stats(), driver.engine().totals());
    StatusReply {
        requests_posted: stats.requests_posted,
        requests_done: stats.requests_done,
        requests_failed: stats.requests_failed,
        bytes_sent: stats.bytes_sent,
        bytes_received: stats.bytes_received,
        staged_bytes: stats.payload.staged_bytes,
        direct_bytes: stats.payload.direct_bytes,
        client_count: stats.clients,
        team_count: stats.teams,
        slots_in_use: stats.slots_in_use,
        slot_count: driver.engine().slots().into(),
        draining: driver.is_draining(),
        uptime_ns: driver.engine().now(),
        operations: totals.collectives.iter().map(CollectiveStatistics::operations).sum(),
        late_ns: totals.late,
        paused_ago_ns: driver.engine().paused_ago(),
    }
}

fn may_see(identity: Identity, job_token: &str, view: &TeamView) -> bool {
    identity.is_admin
        || view.label.job_token.as_deref() == Some(job_token)
        || matches!(identity.caller, Caller::Local { uid, .. } if view.label.user == Some(uid))
}

pub async fn teams(service: &Service, request: TeamsRequest) -> Result<TeamsReply, Status> {
    let recent = request.recent.min(MOST_RECENT) as usize;
    let look = move |driver: &mut Driver| {
        let (epoch, engine) = (driver.epoch(), driver.engine());
        (describe::WallClock { epoch, now: engine.now() }, engine.views(recent), engine.ended())
    };
    let (clock, mut live, mut ended) = service.call_driver(look).await?;
    let hidden =
        live.extract_if(.., |view| !may_see(service.identity, &request.job_token, view)).count() as u32;
    ended.retain(|view| request.survey.is_empty() && may_see(service.identity, &request.job_token, view));
    for view in &mut ended {
        view.recent.drain(..view.recent.len().saturating_sub(recent));
    }
    let alone = |view: &TeamView| {
        let mut findings = vec![Finding::Unasked; view.layout.node_count() as usize];
        findings[view.report.node as usize] = Finding::Report(&view.report);
        describe::team(view, &findings, clock)
    };
    let teams = if request.survey.is_empty() {
        live.iter().map(alone).collect()
    } else {
        live.retain(|view| request.survey.contains(&view.layout.spec().id.to_string()));
        let wait = Duration::from_millis(request.wait_ms.into()).min(LONGEST_WAIT);
        let surveys = survey::run(service.driver(), &live, wait).await;
        live.iter()
            .zip(&surveys)
            .map(|(view, survey)| describe::team(view, &survey.findings(), clock))
            .collect()
    };
    Ok(TeamsReply { teams, ended: ended.iter().map(alone).collect(), hidden })
}

/// Refuses new teams, and returns when no team is left or after `limit`.
pub async fn drain(service: &Service, limit: Duration) {
    service.driver().call(|driver| driver.set_draining(true));
    let emptied = async {
        while service.call_driver(Driver::is_finished).await.is_ok_and(|is_finished| !is_finished) {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    };
    if !limit.is_zero() && tokio::time::timeout(limit, emptied).await.is_err() {
        tracing::warn!(waited = %humantime::format_duration(limit), "teams remain after drain_timeout");
    }
}
