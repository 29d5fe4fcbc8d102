//! What operators read from a driver and ask of it.

use std::time::SystemTime;

use outboard_engine::Engine;
use outboard_engine::recorder::{Notice, Trace, operation_name};

use crate::Driver;
use crate::survey::Listener;

#[derive(Default)]
pub(crate) struct Operator {
    /// Whether new teams are refused.
    pub draining: bool,
    /// The surveys that this driver is asking.
    pub listeners: Vec<(u64, Listener)>,
}

impl Driver {
    /// The engine, for what its recorder holds.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// When the engine's time was 0, in nanoseconds since 1970.
    pub fn epoch(&mut self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (now.as_nanos() as u64).saturating_sub(self.read_clock())
    }

    /// Refuses new teams from now on, or takes them again. Ranks may still join the teams that it has.
    pub fn set_draining(&mut self, draining: bool) {
        if std::mem::replace(&mut self.operator.draining, draining) != draining {
            let message = if draining { "draining" } else { "taking new teams again" };
            tracing::info!(teams = self.io.teams.len(), "{message}");
        }
    }

    /// Whether it refuses new teams.
    pub fn is_draining(&self) -> bool {
        self.operator.draining
    }

    /// Captures into `trace` from now on, or stops. Returns what was captured until now.
    pub fn set_trace(&mut self, trace: Option<Trace>) -> Option<Trace> {
        self.engine.set_trace(trace)
    }

    /// Logs the teams that have failed or ended.
    pub(crate) fn log_notices(&mut self) {
        for notice in self.engine.take_notices() {
            let (Notice::Failed(view) | Notice::Ended(view)) = &notice;
            let (job, team, report) = (view.label.job.as_str(), view.layout.spec().id, &view.report);
            let rank: Vec<u32> = report.ranks.iter().map(|rank| rank.rank).collect();
            let (Notice::Failed(_), Some(cause)) = (&notice, &report.fault) else {
                tracing::info!(job, %team, ?rank, operations = report.completed, "team ended");
                continue;
            };
            // As a string it is quoted, and it may hold names that a client chose.
            let (fault, error): (&str, _) = (cause.into(), cause.to_string());
            if let Some(pending) = &report.pending {
                let (operation, collective) = (pending.number, operation_name(&pending.signature));
                tracing::warn!(job, %team, ?rank, operation, collective, fault, error, "team failed");
            } else {
                // Nobody was waiting, as when a program exits without closing its team.
                tracing::info!(job, %team, ?rank, fault, error, "team failed");
            }
        }
    }
}
