//! What operators read from a driver and ask of it.

use std::time::SystemTime;

use outboard_engine::Engine;
use outboard_engine::recorder::{Notice, Trace, operation_name};

use crate::Driver;

impl Driver {
    /// The engine, whose recorder holds the telemetry.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// When the engine's time was 0, in nanoseconds since 1970.
    pub fn epoch(&mut self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (now.as_nanos() as u64).saturating_sub(self.read_clock())
    }

    /// Refuses new teams from now on, or accepts them again. Ranks may still join the teams that exist.
    pub fn set_draining(&mut self, draining: bool) {
        if std::mem::replace(&mut self.is_draining, draining) != draining {
            let message = if draining { "draining" } else { "taking new teams again" };
            tracing::info!(teams = self.io.teams.len(), "{message}");
        }
    }

    /// Whether the driver refuses new teams.
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Captures into `trace` from now on, or stops capturing if it is `None`. Returns the previous trace.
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
            // The error may hold names that a client chose, so it is logged as a string, which gets quoted.
            let (fault, error): (&str, _) = (cause.into(), view.label.explain(cause));
            if let Some(pending) = &report.pending {
                let (operation, collective) = (pending.number, operation_name(&pending.signature));
                tracing::warn!(job, %team, ?rank, operation, collective, fault, error, "team failed");
            } else {
                tracing::warn!(job, %team, ?rank, fault, error, "team failed");
            }
        }
    }
}
