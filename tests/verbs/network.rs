//! One test's network on the stand-in, whose controls `stand_in.h` describes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Agent, Job, OUTBOARD, Rank};

pub struct Network(TempDir);

impl Network {
    pub fn new() -> Self {
        let network = Self(TempDir::new().unwrap());
        fs::create_dir(network.path("events")).unwrap();
        for machine in ["bluefield-2", "bluefield-3", "hdr", "host"] {
            let original = format!("{}/../tests/verbs/machines/{machine}.txt", env!("CARGO_MANIFEST_DIR"));
            fs::copy(original, network.path(machine)).unwrap();
        }
        network
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn set(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }

    /// Changes a machine's devices.
    pub fn edit(&self, machine: &str, from: &str, to: &str) {
        self.set(machine, &fs::read_to_string(self.path(machine)).unwrap().replace(from, to));
    }

    pub fn variables(&self, machine: &str) -> [(&'static str, String); 2] {
        let text = |file| self.path(file).to_str().unwrap().into();
        [("VERBS_STAND_IN", text("")), ("VERBS_STAND_IN_MACHINE", text(machine))]
    }

    /// An agent with the `rdma` link and the `verbs` fabric.
    pub fn agent(&self, machine: &str, name: &str, settings: &[&str]) -> Agent {
        let mut command = Command::new(OUTBOARD);
        command.envs(self.variables(machine));
        let mut flags = vec!["--link", "rdma", "--fabric", "verbs", "--set", "pool=8M"];
        flags.extend(settings.iter().flat_map(|setting| match setting.strip_prefix("listen=") {
            Some(address) => ["--listen", address],
            None => ["--set", setting],
        }));
        Agent::start_with(command, name, &flags)
    }

    /// A job on the machine `host`.
    pub fn job(&self, agents: &[Agent], ranks: usize, body: fn(&Rank)) -> Job {
        let variables = self.variables("host");
        Job::start(agents, ranks, &variables.each_ref().map(|(name, value)| (*name, &**value)), body)
    }

    /// The commands of a process so far that start with `prefix`, each as `COMMAND DEVICE`.
    pub fn commands(&self, pid: u32, prefix: &str) -> Vec<String> {
        let (all, pid) = (fs::read_to_string(self.path("commands")).unwrap(), format!("{pid} "));
        let own = all.lines().filter_map(|line| line.strip_prefix(&pid));
        own.filter(|command| command.starts_with(prefix)).map(Into::into).collect()
    }
}
