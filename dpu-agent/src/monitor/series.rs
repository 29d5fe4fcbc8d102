//! Every series that the agent publishes. `docs/monitoring.md` lists them.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use metrics::{Counter, Gauge};
use outboard_driver::{Driver, Stats};
use outboard_engine::recorder::{Record, TeamView, Totals};
use outboard_proto::{Collective, Fault};

use super::page::{Page, seconds};
use super::ports::PortCounter;

/// The bounds of the buckets, as powers of two of a nanosecond: about 1 µs to 69 s.
const BOUNDS: RangeInclusive<usize> = 10..=36;
/// At most this many ranks get a series of their own: those with the most late time.
const LATE_RANKS: usize = 64;
/// A rank gets a series only after this much late time. Every rank is late now and then, and short jobs would otherwise
/// leave many series behind.
const MIN_LATE_NS: u64 = 100_000_000;

type Labels<'a> = &'a [(&'static str, &'a str)];

fn owned(labels: Labels<'_>) -> Vec<metrics::Label> {
    labels.iter().map(|&(key, value)| metrics::Label::new(key, value.to_owned())).collect()
}

fn counter(name: &'static str, labels: Labels<'_>, help: &'static str) -> Counter {
    metrics::describe_counter!(name, help);
    metrics::counter!(name, owned(labels))
}

fn gauge(name: &'static str, labels: Labels<'_>, help: &'static str) -> Gauge {
    metrics::describe_gauge!(name, help);
    metrics::gauge!(name, owned(labels))
}

/// Registers the control plane's counters, so that they are published as 0 before their first event.
pub fn start_counting() {
    counter("outboard_attaches_total", &[], "Clients that have attached.").absolute(0);
    counter("outboard_refusals_total", &[], "Clients and teams that were refused.").absolute(0);
    for outcome in ["done", "failed"] {
        counter("outboard_reloads_total", &[("outcome", outcome)], "Reloads after SIGHUP.").absolute(0);
    }
}

pub fn log(lost_lines: u64) {
    let help = "Lines of the log that standard error did not take.";
    counter("outboard_log_lines_lost_total", &[], help).absolute(lost_lines);
}

pub fn expiry(unix_s: u64) {
    let help = "When the agent's certificate expires.";
    gauge("outboard_credentials_expiry_timestamp_seconds", &[], help).set(unix_s as f64);
}

pub fn identity(name: &str, group: &str, is_up: bool) {
    let labels = [("agent", name), ("group", group), ("version", env!("CARGO_PKG_VERSION"))];
    gauge("outboard_agent_info", &labels, "Always 1.").set(1);
    gauge("outboard_progress_up", &[], "0 if the progress thread is stuck.").set(u8::from(is_up));
}

pub fn ports(counters: &[PortCounter]) {
    for PortCounter { device, port, name, value } in counters {
        let labels = [("device", device.as_str()), ("port", port), ("event", name)];
        counter("outboard_rdma_port_events_total", &labels, "An RDMA port's own counters.").absolute(*value);
    }
}

/// What the progress thread has counted.
pub struct Snapshot {
    stats: Stats,
    totals: Totals,
    teams: Vec<TeamView>,
    slots: u32,
    most_teams: u32,
    is_draining: bool,
    uptime: u64,
}

impl Snapshot {
    pub fn take(driver: &mut Driver) -> Self {
        let engine = driver.engine();
        Self {
            stats: driver.stats(),
            totals: engine.totals(),
            teams: engine.views(0),
            slots: engine.slots(),
            most_teams: engine.most_teams(),
            is_draining: driver.is_draining(),
            uptime: engine.now(),
        }
    }

    pub fn publish(&self, page: &Page) {
        self.levels();
        self.traffic();
        self.operations(page);
        self.waits();
    }

    fn levels(&self) {
        let levels = [
            ("outboard_uptime_seconds", seconds(self.uptime), "The time since the agent started."),
            ("outboard_draining", self.is_draining.into(), "1 while new teams are refused."),
            ("outboard_clients", self.stats.clients as f64, "Clients that are attached."),
            ("outboard_clients_polled", self.stats.polled_clients as f64, "Clients that are not idle."),
            ("outboard_teams", self.stats.teams as f64, "Teams that the agent takes part in."),
            ("outboard_teams_limit", self.most_teams.into(), "Teams that the pool has room for."),
            ("outboard_pool_slots", self.slots.into(), "Slots that the pool has."),
            ("outboard_pool_slots_used", self.stats.slots_in_use as f64, "Slots that hold a chunk."),
        ];
        levels.into_iter().for_each(|(name, value, help)| gauge(name, &[], help).set(value));
    }

    fn traffic(&self) {
        let stats = &self.stats;
        for (outcome, count) in [("done", stats.requests_done), ("failed", stats.requests_failed)] {
            let help = "Requests of ranks that have ended.";
            counter("outboard_requests_total", &[("outcome", outcome)], help).absolute(count);
        }
        for (direction, bytes) in [("sent", stats.bytes_sent), ("received", stats.bytes_received)] {
            let help = "Payload exchanged with other agents.";
            counter("outboard_fabric_bytes_total", &[("direction", direction)], help).absolute(bytes);
        }
        for kind in Fault::KINDS {
            let count = self.totals.failures.get(kind).copied().unwrap_or(0);
            counter("outboard_team_failures_total", &[("kind", kind)], "Teams that failed.").absolute(count);
        }
    }

    fn operations(&self, page: &Page) {
        const PHASE: &str = "outboard_phase_duration_seconds";
        metrics::describe_histogram!(PHASE, "The time that an operation spends in each phase.");
        let by_collective = Collective::ALL.iter().zip(&self.totals.collectives);
        for (collective, statistics) in by_collective.filter(|(_, statistics)| statistics.operations() > 0) {
            let (name, count) = (collective.to_string(), statistics.operations());
            let label = ("collective", name.as_str());
            counter("outboard_operations_total", &[label], "Collectives that have succeeded.")
                .absolute(count);
            counter("outboard_operation_bytes_total", &[label], "The sum of their lengths.")
                .absolute(statistics.bytes);
            for (phase, histogram) in Record::PHASES.into_iter().zip(&statistics.phases) {
                let bucket = |power: usize| (1 << power, histogram.counts[..power].iter().sum());
                let buckets: Vec<(u64, u64)> = BOUNDS.map(bucket).collect();
                page.histogram(PHASE, &[label, ("phase", phase)], &buckets, count, histogram.sum);
            }
        }
    }

    fn waits(&self) {
        let open = self.teams.iter().filter(|team| team.report.fault.is_none() && !team.report.is_held);
        let oldest = open.filter_map(|team| Some(team.report.pending.as_ref()?.age)).max().unwrap_or(0);
        gauge("outboard_oldest_operation_seconds", &[], "The age of the oldest open operation.")
            .set(seconds(oldest));
        let help = "The time for which teams waited for a local rank, summed over the ranks.";
        counter("outboard_late_seconds_total", &[], help).absolute(self.totals.late);
        for (peer, time) in &self.totals.peers {
            let help = "The time for which teams had a transfer open with a peer.";
            let peer = if peer.is_empty() { "(others)" } else { peer };
            counter("outboard_peer_wait_seconds_total", &[("peer", peer)], help).increment(*time);
        }
        let ranks = self.teams.iter().flat_map(|team| team.report.ranks.iter().map(move |rank| (team, rank)));
        let mut late: Vec<_> = ranks.filter(|(_, rank)| rank.late >= MIN_LATE_NS).collect();
        late.sort_by_key(|(_, rank)| Reverse(rank.late));
        for (team, rank) in late.into_iter().take(LATE_RANKS) {
            let (id, number) = (team.layout.spec().id.to_string(), rank.rank.to_string());
            let labels = [("job_name", team.label.job.as_str()), ("team", &id), ("rank", &number)];
            let help = "The time for which a team waited for one local rank.";
            counter("outboard_rank_late_seconds_total", &labels, help).absolute(rank.late);
        }
    }
}
