//! The flags of `outboard bench`, and the cases that they ask for.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use clap::value_parser;
use outboard::Progress;
use outboard_engine::schedule;
use outboard_proto::{Algorithm, Collective, DataType, MAX_RADIX, Op, Signature};

use crate::flags::{JobArgs, distinct, expand, names, one_of};
use crate::measure::{BenchCase, BufferKind, MeasurePlan, Sizes};

#[derive(clap::Args)]
pub struct BenchArgs {
    /// What to measure: one, a comma-separated list, or all.
    #[arg(value_name = "COLLECTIVE", default_value = "allreduce", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = names(Collective::ALL, &["all"]))]
    collectives: Vec<Option<Collective>>,
    #[command(flatten)]
    pub job: JobArgs,
    /// The lengths of a rank's longest buffer: A,B,C, or MIN:MAX by doubling.
    #[arg(long, default_value = "8,1K,64K,1M,4M,16M,64M")]
    sizes: Sizes,
    /// Who drives the collective: a list.
    #[arg(long, default_value = "host,offload", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = one_of(&[Progress::Offload, Progress::Host, Progress::Thread]))]
    progress: Vec<Progress>,
    /// A list, or all that the collective has.
    #[arg(long, default_value = "auto", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = names(Algorithm::ALL, &["all"]))]
    algorithm: Vec<Option<Algorithm>>,
    /// The k of the knomial and radix trees: a list.
    #[arg(long, value_name = "K", value_delimiter = ',', value_parser = value_parser!(u8).range(2..=i64::from(MAX_RADIX)))]
    radix: Vec<u8>,
    /// The type of the elements.
    #[arg(long, default_value = "f32", ignore_case = true, value_parser = one_of(DataType::ALL))]
    dtype: DataType,
    /// The operator [default: sum, or minloc for an index type].
    #[arg(long, ignore_case = true, value_parser = one_of(Op::ALL))]
    op: Option<Op>,
    /// Send partial results of f16 and bf16 in that type instead of f32.
    #[arg(long)]
    narrow: bool,
    /// The root, for the collectives that have one.
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: u32,
    /// The kind of memory: a list.
    #[arg(long, default_value = "library", value_delimiter = ',', ignore_case = true)]
    buffers: Vec<BufferKind>,
    /// The host link: shm, rdma or doca [default: the agent's choice].
    #[arg(long)]
    pub link: Option<String>,
    /// The fabric: tcp, verbs, or a name from the agents' config [default: the agents' choice].
    #[arg(long)]
    pub fabric: Option<String>,
    /// Iterations for each figure [default: 9 to 400, by the time that one takes].
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    iters: Option<u32>,
    /// Measure only the time, which is quicker.
    #[arg(long, conflicts_with_all = ["work", "late"])]
    time_only: bool,
    /// The work in a step, as work_sweeps in the JSON gives it [default: as long as the collective].
    #[arg(long, value_name = "SWEEPS", value_parser = value_parser!(u64).range(..=1 << 40))]
    work: Option<u64>,
    /// Also measure the step while one rank is late.
    #[arg(long)]
    late: bool,
    /// Print one JSON object a line instead of the table.
    #[arg(long)]
    pub json: bool,
}

impl BenchArgs {
    pub fn plan(&self) -> MeasurePlan {
        MeasurePlan {
            iterations: self.iters,
            sweeps: self.work,
            time_only: self.time_only,
            late: self.late,
            ..MeasurePlan::default()
        }
    }

    pub fn modes(&self) -> Vec<Progress> {
        distinct(self.progress.iter().copied())
    }

    /// The flags of the agents that are started.
    pub fn agent_flags(&self) -> Vec<OsString> {
        self.job.agent.flags_offering(self.link.as_deref(), self.fabric.as_deref())
    }

    /// Every case for a team of `ranks`, checked.
    pub fn cases(&self, ranks: u32) -> Result<Vec<BenchCase>> {
        let collectives = expand(&self.collectives, Collective::ALL);
        let mut cases = Vec::new();
        for &collective in &collectives {
            let signatures = self.signatures(collective, collectives.len() > 1);
            for &signature in &signatures {
                schedule::validate(&signature, ranks)?;
            }
            let has_data = BenchCase::moves_data(collective);
            for &buffers in if has_data { &self.buffers[..] } else { &[BufferKind::Library] } {
                for &bytes in if has_data { &self.sizes.0[..] } else { &[0] } {
                    for &base in &signatures {
                        let mut case = BenchCase { signature: Signature { bytes, ..base }, buffers };
                        case.signature.bytes = case.bytes(ranks);
                        cases.push(case);
                    }
                }
            }
        }
        ensure!(
            !cases.is_empty(),
            "none of these collectives has any of these algorithms; try --algorithm all"
        );
        Ok(distinct(cases))
    }

    /// The signatures to measure for `collective`, with no length yet. With `among_several`, an algorithm that this
    /// collective does not have is skipped instead of being an error.
    fn signatures(&self, collective: Collective, among_several: bool) -> Vec<Signature> {
        let mut base = Signature::new(collective, 0);
        if BenchCase::moves_data(collective) {
            base.dtype = self.dtype;
            base.op = if self.dtype.supports(Op::Sum) { Op::Sum } else { Op::Minloc };
        }
        if collective.reduces() {
            (base.op, base.narrow) = (self.op.unwrap_or(base.op), self.narrow);
        }
        if collective.is_rooted() {
            base.root = self.root;
        }
        let own = schedule::algorithms(collective);
        let mut signatures = Vec::new();
        for algorithm in expand(&self.algorithm, own) {
            let has_radix = algorithm == Algorithm::Auto || schedule::has_radix(algorithm);
            let radixes = if has_radix && !self.radix.is_empty() { &self.radix[..] } else { &[0] };
            if !among_several || algorithm == Algorithm::Auto || own.contains(&algorithm) {
                signatures.extend(radixes.iter().map(|&radix| Signature { algorithm, radix, ..base }));
            }
        }
        signatures
    }
}
