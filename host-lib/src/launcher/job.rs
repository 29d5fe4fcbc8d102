//! The job that a rank belongs to: its name, which is for people, and its identity, which keeps it apart from others.

use std::fs;

use serde::{Deserialize, Serialize};

use super::Launcher;
use crate::settings::text;

/// The run id that torchrun gives to every job with a static rendezvous.
const UNNAMED_RUN: &str = "none";
/// How many processes, such as shells and profilers, may lie between Hydra's proxy and a rank.
const MAX_ANCESTORS: usize = 16;
/// Longer values are cut, so that an identity fits in a short message.
const MAX_VALUE_BYTES: usize = 256;

/// The job's name, for the agent's logs.
pub(crate) fn job_name() -> String {
    let torch_run = || text("TORCHELASTIC_RUN_ID").filter(|id| id != UNNAMED_RUN);
    let torch_store = || Some(format!("{}:{}", text("MASTER_ADDR")?, text("MASTER_PORT")?));
    given_name()
        .or_else(torch_run)
        .or_else(|| text("PMIX_NAMESPACE"))
        .or_else(hydra_address)
        .or_else(torch_store)
        .unwrap_or_default()
}

/// The name that the user or the batch system has given. Several runs of a launcher may share it.
fn given_name() -> Option<String> {
    text("OUTBOARD_JOB").or_else(|| text("SLURM_JOB_ID"))
}

/// The address of the `mpiexec` of Hydra that started this process. Hydra puts nothing in the environment that tells
/// its jobs apart, but the proxy that starts a machine's ranks has this address on its command line.
fn hydra_address() -> Option<String> {
    text("MPI_LOCALRANKID")?;
    let parent = |pid: &String| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    std::iter::successors(parent(&"self".into()), parent).take(MAX_ANCESTORS).find_map(|pid| {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = command.split('\0');
        words.next().filter(|program| program.ends_with("hydra_pmi_proxy"))?;
        words.skip_while(|&word| word != "--control-port").nth(1).map(Into::into)
    })
}

/// What the ranks of one run of a launcher have in common, and those of another job, step or restart do not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobIdentity {
    size: usize,
    name: String,
    /// Each fact's name and value. A fact is compared only between ranks that both know it.
    facts: Vec<(String, String)>,
}

impl JobIdentity {
    /// The identity of a job of `size` ranks that has only a name.
    pub fn named(name: &str, size: usize) -> Self {
        Self { size, name: shortened(name), facts: Vec::new() }
    }

    /// The identity of this process's job, which has `size` ranks.
    pub fn from_env(size: usize) -> Self {
        let mut identity = Self::named(&given_name().unwrap_or_default(), size);
        // A script may have copied a launcher's numbers to other variables. The job is then still that launcher's.
        // Launchers further out do not count: one torchrun job may well span several Slurm steps.
        let copied = Launcher::innermost().filter(|launcher| launcher.size() == Some(size));
        let chosen = Launcher::chosen();
        for launcher in chosen.into_iter().chain(copied.filter(|_| copied != chosen)) {
            identity.add_facts(launcher);
        }
        identity
    }

    fn add_facts(&mut self, launcher: Launcher) {
        let variables: &[&str] = match launcher {
            Launcher::Torchrun => &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
            Launcher::OpenMpi => &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
            Launcher::Mpich => &["PMI_JOBID"],
            Launcher::Srun => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
            // Each `outboard run` has a rendezvous address of its own.
            Launcher::OutboardRun | Launcher::MpichWithPort => &[],
        };
        for name in variables {
            self.add(name, text(name));
        }
        match launcher {
            Launcher::Torchrun => {
                // With a dynamic rendezvous each node counts its own restarts, and torchrun itself makes sure that all
                // nodes have stopped their old workers.
                let is_dynamic = text("TORCHELASTIC_RUN_ID").is_some_and(|id| id != UNNAMED_RUN);
                let node = text("GROUP_RANK").filter(|_| is_dynamic).map(|node| format!(" on node {node}"));
                let name = "TORCHELASTIC_RESTART_COUNT";
                self.add(&format!("{name}{}", node.unwrap_or_default()), text(name));
            }
            // A rank in a container may not see the proxy.
            Launcher::Mpich => {
                if let Some(address) = hydra_address() {
                    self.add("mpiexec", Some(address));
                }
            }
            _ => {}
        }
    }

    fn add(&mut self, name: &str, value: Option<String>) {
        self.facts.push((shortened(name), shortened(&value.unwrap_or_default())));
    }

    /// Names something in which `other` differs, if it is the identity of another job.
    pub fn difference(&self, other: &Self) -> Option<&str> {
        let differs = |(name, value): &&(String, String)| {
            other.facts.iter().any(|(other_name, other_value)| other_name == name && other_value != value)
        };
        (self.name != other.name)
            .then_some("OUTBOARD_JOB or SLURM_JOB_ID")
            .or_else(|| self.facts.iter().find(differs).map(|(name, _)| name.as_str()))
            .or((self.size != other.size).then_some("number of ranks"))
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_VALUE_BYTES)].into()
}
