//! Agents for a test.

use std::ops::{Deref, DerefMut};
use std::process::Command;

use outboard_proto::control::{Address, AgentClient, StatusReply, StatusRequest};

use super::process::TestProcess;
use super::{OUTBOARD, unique_address};

pub struct Agent {
    process: TestProcess,
    pub address: String,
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
        command.args(["--log", &std::env::var("OUTBOARD_LOG").unwrap_or("warn".into())]);
        command.args(std::env::var("E2E_AGENT_FLAGS").unwrap_or_default().split_whitespace());
        let process = TestProcess::start(format!("agent {name}"), &mut command);
        let address = process.read_line().split(' ').nth(1).unwrap().into();
        Self { process, address }
    }

    /// Makes calls to its control service.
    pub fn call<T>(&self, calls: impl AsyncFnOnce(AgentClient) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { calls(Address::from(self.address.as_str()).connect().await.unwrap()).await })
    }

    /// Waits until it has no client, team or slot in use.
    #[track_caller]
    pub fn empties(&self) {
        super::eventually("the agent holds nothing", || {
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
