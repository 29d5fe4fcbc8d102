//! `cargo xtask peers`: outboard beside Open MPI, UCC, MPICH and gloo. `docs/performance.md` has the method.

mod heap;
mod memory;
mod node;
mod programs;
mod table;
mod torch;

use std::fs::File;
use std::io::Write;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::programs::{Peer, Programs};
use crate::tools::{read, require, target_dir};

/// Collectives whose size is one rank's vector, and those whose size is a block for each of the two ranks.
const OF_VECTORS: &str = "reduce,scan,exscan";
const OF_BLOCKS: &str =
    "allgather,allgatherv,reduce-scatter,reduce-scatterv,alltoall,alltoallv,gather,gatherv,scatter,scatterv";

/// The names of the contenders that are not peers.
const OURS: &str = "outboard";
const OURS_WITH_WORKERS: &str = "outboard with workers";
const LIMIT: &str = "limit";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Allreduce and broadcast, the step and the host's CPU.
    Headline,
    /// The other collectives.
    Others,
    /// Overlap, the kinds of memory, and growth with size and ranks.
    Scaling,
    /// `malloc` memory through the MPI layer.
    Memory,
    /// The MPI layer's heap, and `MPI_Alloc_mem`.
    Heap,
    /// Blocking calls, calls that are waited for at once, and many ranks. It needs `headline` and `others` too.
    Node,
    /// The PyTorch backend beside gloo.
    Torch,
}

/// Measure outboard beside Open MPI, UCC, MPICH and gloo, and print the table.
#[derive(clap::Args)]
pub struct Peers {
    /// How often every contender runs.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure only these parts.
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "headline,others,scaling,memory,heap,node,torch"
    )]
    only: Vec<Part>,
}

/// One program's run, whose rows are tagged with `who` and `setting`.
struct Run {
    who: String,
    setting: String,
    command: Command,
}

#[derive(Default)]
struct Plan {
    runs: Vec<Run>,
}

impl Plan {
    fn add(&mut self, who: &str, setting: &str, command: Command) {
        self.runs.push(Run { who: who.into(), setting: setting.into(), command });
    }

    /// Every peer with both of MPI's calls, and then outboard on as many agents as the setting has.
    fn contest(&mut self, programs: &Programs, setting: &str, words: &str, peers: &[Peer]) {
        for (&peer, call) in peers.iter().flat_map(|peer| [(peer, "blocking"), (peer, "nonblocking")]) {
            let command = programs.peer(peer, setting == "tcp", &format!("{words} --call {call}"));
            self.add(&format!("{}, {call}", peer.name()), setting, command);
        }
        let agents = if setting == "tcp" { 2 } else { 1 };
        self.add(OURS, setting, programs.bench(&format!("{words} --agents {agents}")));
        if setting == "shm" {
            let command = programs.bench(&format!("{words} --agents 1 --agent-set workers=1"));
            self.add(OURS_WITH_WORKERS, setting, command);
        }
    }

    fn headline(&mut self, programs: &Programs, work_sweeps: u64) {
        self.add(LIMIT, "", programs.limits());
        self.contest(programs, "shm", "allreduce,bcast --sizes 8,1M,16M --time-only", &Peer::ALL);
        self.contest(programs, "tcp", "allreduce,bcast --sizes 8,1M,16M --time-only", &Peer::ALL);
        self.contest(programs, "step", &format!("allreduce --sizes 16M --work {work_sweeps}"), &Peer::ALL);
        self.add(OURS, "latency", programs.latency());
        let malloc = "allreduce --sizes 16M --time-only --call nonblocking --buffers malloc";
        self.add(OURS, "malloc", programs.layer("", malloc));
        self.add(OURS_WITH_WORKERS, "malloc", programs.layer("--agent-set workers=2", malloc));
    }

    /// MPICH's progress thread only takes a core from a rank that waits at once, so it is left out here.
    fn others(&mut self, programs: &Programs) {
        let peers = [Peer::OpenMpi, Peer::Ucc, Peer::Mpich];
        self.contest(programs, "shm", &format!("{OF_VECTORS} --sizes 1M,16M --time-only"), &peers);
        self.contest(programs, "shm", &format!("{OF_BLOCKS} --sizes 2M,32M --time-only"), &peers);
    }

    fn scaling(&mut self, programs: &Programs) {
        self.add(OURS, "overlap", programs.bench("--agents 2 --sizes 1M,4M,16M,64M"));
        self.add(OURS, "sizes", programs.bench("--agents 1 --sizes 16M,64M,256M,1G --time-only --iters 5"));
        let memory = "--agents 1 --sizes 16M --buffers";
        self.add(OURS, "memory", programs.bench(&format!("{memory} library,registered,plain")));
        let confined = format!("{memory} plain --agent-set cross_process_copy=false");
        self.add(OURS, "copied", programs.bench(&confined));
        for ranks in [2, 4, 8, 16, 32] {
            self.add(
                OURS,
                "ranks",
                programs.bench(&format!("--agents 1 -n {ranks} --sizes 16M --time-only")),
            );
        }
    }
}

fn rows(command: &mut Command) -> Result<Vec<Value>> {
    let lines = read(command)?;
    let rows = lines.lines().filter(|line| line.starts_with('{')).map(serde_json::from_str);
    let rows: Vec<Value> = rows.collect::<Result<_, _>>()?;
    ensure!(
        !rows.is_empty() && rows.iter().all(|row| row["verified"] != false),
        "{command:?} gave:\n{lines}"
    );
    Ok(rows)
}

/// The work that lasts as long as the fastest peer's 16 MiB allreduce.
fn work_sweeps(programs: &Programs) -> Result<u64> {
    let mut sweeps = Vec::new();
    for peer in [Peer::OpenMpi, Peer::Ucc, Peer::Mpich] {
        let rows = rows(&mut programs.peer(peer, false, "allreduce --sizes 16M --call blocking"))?;
        sweeps.extend(rows[0]["work_sweeps"].as_u64());
    }
    sweeps.into_iter().min().context("no peer said how much it worked")
}

impl Peers {
    pub fn run(self) -> Result<ExitCode> {
        require(&[("unshare", "util-linux"), ("taskset", "util-linux"), ("ip", "iproute2")])?;
        let mut plan = Plan::default();
        for part in &self.only {
            match part {
                Part::Headline => {
                    let programs = Programs::build()?;
                    plan.headline(&programs, work_sweeps(&programs)?);
                }
                Part::Others => plan.others(&Programs::build()?),
                Part::Scaling => plan.scaling(&Programs::build()?),
                Part::Memory => memory::plan(&mut plan, &Programs::build()?),
                Part::Heap => heap::plan(&mut plan, &Programs::build()?)?,
                Part::Node => node::plan(&mut plan, &Programs::build()?)?,
                Part::Torch => torch::plan(&mut plan)?,
            }
        }
        let path = target_dir().join("peers.jsonl");
        let (mut saved, mut all) = (File::create(&path)?, Vec::new());
        for round in 1..=self.rounds {
            eprintln!("round {round} of {}", self.rounds);
            for Run { who, setting, command } in &mut plan.runs {
                for mut row in rows(command)? {
                    row["who"] = who.as_str().into();
                    if row["setting"].is_null() {
                        row["setting"] = setting.as_str().into();
                    }
                    writeln!(saved, "{row}")?;
                    all.push(row);
                }
            }
        }
        table::print(&all);
        torch::check_losses(&all)?;
        eprintln!("every contender's figures are in {}", path.display());
        Ok(ExitCode::SUCCESS)
    }
}
