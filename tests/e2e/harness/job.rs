//! Ranks for a test: copies of the test program, each of which runs one function and exits before `main`.

use std::process::{self, Command};
use std::{env, io, panic, thread};

use outboard::{Context, Team};

use super::process::{STDERR_DELAY, TestProcess};
use super::{Agent, eventually, unique_address};

/// The variable that tells a rank which function to run. It holds the function's offset from [`become_rank`], which is
/// the same wherever the program is loaded.
const BODY: &str = "E2E_RANK_BODY";

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = become_rank;

extern "C" fn become_rank() {
    let Ok(distance) = env::var(BODY) else { return };
    let address = (BEFORE_MAIN as usize).wrapping_add(distance.parse().unwrap());
    // SAFETY: the parent is this very program, and took the distance from such a function.
    let body = unsafe { std::mem::transmute::<usize, fn(&Rank)>(address) };
    let number = |name| env::var(name).unwrap().parse().unwrap();
    let rank = Rank { rank: number("OUTBOARD_RANK"), size: number("OUTBOARD_SIZE") };
    process::exit(panic::catch_unwind(|| body(&rank)).is_err().into());
}

/// What a rank's function is given.
pub struct Rank {
    pub rank: usize,
    pub size: usize,
}

impl Rank {
    /// A context, and the team of the whole job.
    #[track_caller]
    pub fn join(&self) -> (Context, Team) {
        let context = Context::new().unwrap();
        let team = context.team_from_env().unwrap();
        (context, team)
    }

    /// One of the variables that the job was started with.
    pub fn setting<T: std::str::FromStr<Err: std::fmt::Debug>>(&self, name: &str) -> T {
        env::var(name).unwrap().parse().unwrap()
    }

    /// Prints a line for the test to read.
    pub fn report(&self, line: impl std::fmt::Display) {
        println!("{line}");
    }

    /// Waits for a line from the test.
    pub fn read_line(&self) -> String {
        io::stdin().lines().next().unwrap().unwrap()
    }

    /// The rank's side of [`Job::arrive`] and [`Job::proceed`].
    pub fn pause(&self) {
        self.report("here");
        self.read_line();
    }
}

pub struct Job {
    pub ranks: Vec<TestProcess>,
}

impl Job {
    /// Rank `r` uses agent `r % agents.len()`. The function can capture nothing, so give it `variables`.
    pub fn start(agents: &[Agent], ranks: usize, variables: &[(&str, &str)], body: fn(&Rank)) -> Self {
        let addresses = agents.iter().map(|agent| agent.address.as_str()).collect::<Vec<_>>().join(",");
        Self::start_with(ranks, body, |_| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.env("OUTBOARD_AGENT", &addresses).envs(variables.iter().copied());
            command
        })
    }

    /// `command` runs this program for a rank, perhaps through another, and names its agent.
    pub fn start_with(ranks: usize, body: fn(&Rank), command: impl Fn(usize) -> Command) -> Self {
        let (rendezvous, distance) = (unique_address(), (body as usize).wrapping_sub(BEFORE_MAIN as usize));
        let start = |rank: usize| {
            let mut command = command(rank);
            if command.get_envs().all(|(name, _)| name != "OUTBOARD_RENDEZVOUS") {
                command.env("OUTBOARD_RENDEZVOUS", &rendezvous);
            }
            command
                .env("RUST_BACKTRACE", "0")
                .env(BODY, distance.to_string())
                .env("OUTBOARD_SIZE", ranks.to_string());
            command.env("OUTBOARD_RANK", rank.to_string()).env("OUTBOARD_LOCAL_RANK", rank.to_string());
            TestProcess::start(format!("rank {rank}"), &mut command)
        };
        Self { ranks: (0..ranks).map(start).collect() }
    }

    /// A line from each rank.
    #[track_caller]
    pub fn read_line(&self) -> Vec<String> {
        self.ranks.iter().map(TestProcess::read_line).collect()
    }

    /// Waits until every rank is in [`Rank::pause`].
    #[track_caller]
    pub fn arrive(&self) {
        assert_eq!(self.read_line(), vec!["here"; self.ranks.len()]);
    }

    pub fn proceed(&self) {
        self.ranks.iter().for_each(|rank| rank.write_line("go"));
    }

    /// Waits until every rank has succeeded, and fails as soon as one has not.
    #[track_caller]
    pub fn finish(mut self) {
        let mut failed = false;
        eventually("the ranks exit", || {
            let statuses: Vec<_> = self.ranks.iter_mut().map(TestProcess::status).collect();
            failed = statuses.iter().flatten().any(|status| !status.success());
            failed || statuses.iter().all(Option::is_some)
        });
        if failed {
            thread::sleep(STDERR_DELAY);
            panic!("a rank failed: {:?}", self.ranks.iter_mut().map(TestProcess::status).collect::<Vec<_>>());
        }
    }
}
