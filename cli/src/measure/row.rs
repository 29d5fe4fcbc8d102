//! One case's figures, with the set-up that they belong to. This is a line of `bench --json`.

use outboard_proto::{Algorithm, Collective, DataType, Op};
use serde::Serialize;

use super::cores::Division;
use super::method::{Samples, median};
use super::{Buffers, Case, Group, Method};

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
    pub buffers: Buffers,
    pub link: String,
    pub fabric: String,
    pub iters: usize,
    pub time_us: f64,
    pub busbw_gb_per_s: f64,
    pub overlap_pct: f64,
    pub away_us: f64,
    pub host_cpu_us: f64,
    pub step_us: f64,
    pub work_us: f64,
    pub away: &'static str,
    pub local_agents: bool,
    pub step_cores: Option<Division>,
    pub verified: bool,
}

impl Row {
    pub fn new(method: &Method, group: &Group, case: &Case, samples: &Samples) -> anyhow::Result<Self> {
        let (signature, ranks) = (&case.signature, group.ranks());
        let us = |samples: &[i64]| median(samples).round() / 1000.0;
        let (bytes, time_ns) = (case.bytes(ranks), median(&samples.time).max(1.0));
        let algorithm = group.team.algorithm(case.call(), signature.dtype, case.signature_bytes(ranks))?;
        let has_radix = signature.radix != 0 && matches!(algorithm, Algorithm::Knomial | Algorithm::Radix);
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
            iters: samples.time.len(),
            time_us: us(&samples.time),
            busbw_gb_per_s: bytes as f64 / time_ns * case.bus_factor(ranks),
            overlap_pct: ((1000.0 - 1000.0 * median(&samples.exposed) / time_ns).round() / 10.0).max(0.0),
            away_us: us(&samples.away),
            host_cpu_us: us(&samples.host_cpu),
            step_us: us(&samples.step),
            work_us: us(&samples.work),
            away: "sleep",
            local_agents: !crate::local::agent_pids().is_empty(),
            step_cores: method.cores.clone(),
            verified: samples.verified,
        })
    }
}
