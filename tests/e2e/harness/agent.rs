//! Agents for a test.

use std::ops::{Deref, DerefMut};
use std::process::Command;

use outboard_proto::control::{Address, AgentClient, StatusReply, StatusRequest};
use rustix::process::Signal;

use super::process::TestProcess;
use super::{OUTBOARD, eventually, unique_address};

pub struct Agent {
    process: TestProcess,
    pub address: String,
    name: String,
    command: Command,
}

/// Agents called `a0`, `a1` and so on.
#[track_caller]
pub fn agents(count: usize, flags: &[&str]) -> Vec<Agent> {
    (0..count).map(|index| Agent::start(&format!("a{index}"), flags)).collect()
}

impl Agent {
    #[track_caller]
    pub fn start(name: &str, flags: &[&str]) -> Self {
        Self::start_with(Command::new(OUTBOARD), name, flags)
    }

    /// `command` runs `outboard`, perhaps through another program.
    #[track_caller]
    pub fn start_with(mut command: Command, name: &str, flags: &[&str]) -> Self {
        command.args(["agent", "--ready", "--name", name]).args(flags);
        if !flags.contains(&"--listen") {
            command.args(["--listen", &unique_address()]);
        }
        if !flags.iter().any(|flag| flag.starts_with("handover_file=")) {
            // The successor removes the file.
            let handover_file = std::env::temp_dir().join(&unique_address()[1..]);
            command.args(["--set", &format!("handover_file={}", handover_file.display())]);
        }
        command.args(["--log", &std::env::var("OUTBOARD_LOG").unwrap_or("warn".into())]);
        command.args(std::env::var("E2E_AGENT_FLAGS").unwrap_or_default().split_whitespace());
        let name = format!("agent {name}");
        let process = TestProcess::start(name.clone(), &mut command);
        let address = process.read_line().split(' ').nth(1).unwrap().into();
        Self { process, address, name, command }
    }

    /// Tells it to hand over, and waits until it has exited.
    #[track_caller]
    pub fn leave(&mut self) {
        self.signal(Signal::USR2);
        eventually("the agent exits", || self.status().is_some());
    }

    /// Starts the same command again, after the agent has left.
    #[track_caller]
    pub fn start_successor(&mut self) {
        assert!(
            self.status().is_some_and(|status| status.success()),
            "{}: {:?}",
            self.name,
            self.process.status()
        );
        self.process = TestProcess::start(self.name.clone(), &mut self.command);
        self.process.read_line();
    }

    #[track_caller]
    pub fn start_successor_if_gone(&mut self) -> bool {
        self.status().inspect(|_| self.start_successor()).is_some()
    }

    /// Replaces it through a handover.
    #[track_caller]
    pub fn restart(&mut self) {
        self.leave();
        self.start_successor();
    }

    /// Makes calls to its control service.
    pub fn call<T>(&self, calls: impl AsyncFnOnce(AgentClient) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { calls(Address::from(self.address.as_str()).connect().await.unwrap()).await })
    }

    /// Waits until it has no client, team or slot in use.
    #[track_caller]
    pub fn empties(&self) {
        eventually("the agent holds nothing", || {
            let figures = self.figures();
            (figures.client_count, figures.team_count, figures.slots_in_use) == (0, 0, 0)
        });
    }

    pub fn figures(&self) -> StatusReply {
        self.call(async |mut client| client.status(StatusRequest::default()).await.unwrap().into_inner())
    }
}

impl Deref for Agent {
    type Target = TestProcess;

    fn deref(&self) -> &TestProcess {
        &self.process
    }
}

impl DerefMut for Agent {
    fn deref_mut(&mut self) -> &mut TestProcess {
        &mut self.process
    }
}
