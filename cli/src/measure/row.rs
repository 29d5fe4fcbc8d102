//! One case's figures, with the set-up that they belong to. This is a line of `bench --json`.

use outboard_engine::schedule;
use outboard_proto::{Algorithm, Collective, DataType, Op};
use serde::{Deserialize, Serialize};

use super::cores::CoreSplit;
use super::method::{Samples, median};
use super::{BenchCase, BenchGroup, BufferKind, Method};

/// What was measured, by this program or by the MPI one. Saved runs hold these, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub iters: usize,
    pub time_us: f64,
    pub time_p99_us: f64,
    pub busbw_gb_per_s: f64,
    pub overlap_pct: Option<f64>,
    pub away_us: Option<f64>,
    pub host_cpu_us: Option<f64>,
    pub step_us: Option<f64>,
    pub late_step_us: Option<f64>,
    pub work_us: Option<f64>,
    pub work_sweeps: Option<u64>,
    pub staged_bytes: Option<u64>,
    pub direct_bytes: Option<u64>,
    pub verified: bool,
}

impl Figures {
    fn new(samples: &Samples, bus_bytes: f64) -> Self {
        let ns = |samples: &[i64]| (!samples.is_empty()).then(|| median(samples));
        let us = |samples: &[i64]| ns(samples).map(|ns| ns.round() / 1000.0);
        let time_ns = median(&samples.time).max(1.0);
        let mut sorted = samples.time.clone();
        sorted.sort_unstable();
        let overlap = |exposed: f64| ((1000.0 - 1000.0 * exposed / time_ns).round() / 10.0).max(0.0);
        Self {
            iters: sorted.len(),
            time_us: time_ns.round() / 1000.0,
            time_p99_us: sorted[(sorted.len() * 99).div_ceil(100) - 1] as f64 / 1000.0,
            busbw_gb_per_s: bus_bytes / time_ns,
            overlap_pct: ns(&samples.exposed).map(overlap),
            away_us: us(&samples.away),
            host_cpu_us: us(&samples.host_cpu),
            step_us: us(&samples.step),
            late_step_us: us(&samples.late_step),
            work_us: us(&samples.work),
            work_sweeps: samples.sweeps,
            staged_bytes: samples.staged_bytes,
            direct_bytes: samples.direct_bytes,
            verified: samples.verified,
        }
    }
}

/// See `docs/bench.md` for each field.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub collective: Collective,
    pub bytes: u64,
    pub dtype: DataType,
    pub op: Option<Op>,
    pub ranks: u32,
    pub agents: u32,
    pub progress: String,
    pub algorithm: Algorithm,
    pub radix: Option<u8>,
    pub buffers: BufferKind,
    pub link: String,
    pub fabric: String,
    pub combine: String,
    pub link_bytes: u64,
    pub post_us: Option<f64>,
    #[serde(flatten)]
    pub figures: Figures,
    pub away: &'static str,
    pub local_agents: bool,
    pub step_cores: Option<CoreSplit>,
}

impl Row {
    pub fn new(
        method: &Method,
        group: &BenchGroup,
        case: &BenchCase,
        samples: &Samples,
    ) -> anyhow::Result<Self> {
        let (signature, ranks) = (&case.signature, group.ranks());
        let bytes = case.bytes(ranks);
        let algorithm = group.team.algorithm(case.call(), signature.dtype, case.signature_bytes(ranks))?;
        let has_radix = signature.radix != 0 && schedule::has_radix(algorithm);
        Ok(Self {
            collective: signature.collective,
            bytes,
            dtype: signature.dtype,
            op: signature.collective.reduces().then_some(signature.op),
            ranks,
            agents: group.team.agents() as u32,
            progress: group.context.progress().to_string(),
            algorithm,
            radix: has_radix.then_some(signature.radix),
            buffers: case.buffers,
            link: group.context.link().into(),
            fabric: group.team.fabric().into(),
            combine: group.context.combine().to_string(),
            link_bytes: samples.link_bytes,
            post_us: (!samples.post.is_empty()).then(|| median(&samples.post).round() / 1000.0),
            figures: Figures::new(samples, bytes as f64 * case.bus_factor(ranks)),
            away: "sleep",
            local_agents: !crate::local::agent_pids().is_empty(),
            step_cores: method.cores.clone(),
        })
    }
}
