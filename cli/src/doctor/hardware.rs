//! The assumptions about a device link that only hardware can confirm. `docs/testing.md` lists them.

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail, ensure};
use outboard::{Bootstrap, Fault, Op, Team, TeamOptions};

use super::agent::DescribedAgent;
use super::report::Checklist;
use super::{DoctorArgs, revocation, transfer};

/// How long the test of ordering goes on.
const ORDERING_TIME: Duration = Duration::from_millis(500);
/// Long enough for both ends to fall asleep.
const IDLE_TIME: Duration = Duration::from_millis(300);
/// How soon an exit must be reported.
const EXIT_TIME: Duration = Duration::from_secs(1);

const SEND_REPORT: &str =
    "do not use this link for jobs, and send us the file from `outboard doctor --output FILE`";

/// Tests a link on which transfers have worked.
pub fn check(report: &mut Checklist, agent: &DescribedAgent, link: &str, args: &DoctorArgs) {
    let tests: [(&str, &dyn Fn() -> Result<String>); 4] = [
        ("ordering", &|| ordering(agent, link, args)),
        ("threads", &|| threads(agent, link, args)),
        ("wake", &|| wake(agent, link, args)),
        ("revocation", &|| revocation::run(agent, link, args)),
    ];
    for (name, test) in tests {
        match test() {
            Ok(summary) => report.ok(&format!("{name} {link}"), summary),
            Err(error) => report.fail(&format!("{name} {link}"), format!("{error:#}"), SEND_REPORT),
        }
    }
    let check = format!("exit {link}");
    match exit(agent, link, args) {
        Ok(time) if time <= EXIT_TIME => {
            report.ok(&check, format!("a killed rank was reported in {time:.1?}"))
        }
        Ok(time) => report.warn(
            &check,
            format!("a killed rank was reported only after {time:.1?}"),
            "connect to the agent directly, with no proxy between, and check the load of the card",
        ),
        Err(error) => report.fail(&check, format!("{error:#}"), SEND_REPORT),
    }
}

fn options(args: &DoctorArgs) -> TeamOptions {
    TeamOptions::default().timeout(args.timeout)
}

fn team_of_one(agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<Team> {
    Ok(agent.context(link)?.team(&mut transfer::bootstraps(1).remove(0), &options(args))?)
}

/// Reads each result at the moment when its request is reported complete. The last bytes come first, since they were
/// written last.
fn ordering(agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<String> {
    let team = team_of_one(agent, link, args)?;
    let pair =
        |count| -> Result<_> { Ok((team.context().buffer::<u64>(count)?, team.context().buffer(count)?)) };
    // The smallest result travels in the completion itself.
    let (mut pairs, started, mut round) = (vec![pair(4)?, pair(512)?, pair(16 << 10)?], Instant::now(), 0);
    while round < 3 || started.elapsed() < ORDERING_TIME {
        round += 1;
        let (mut input, output) = pairs.remove(0);
        input.fill(round);
        let mut request = team.iallreduce((input, output), Op::Sum).map_err(outboard::Error::from)?;
        while !request.test()? {}
        let (input, output) = request.wait().map_err(outboard::Error::from)?;
        let is_whole = output.iter().rev().all(|&element| element == round);
        ensure!(is_whole, "collective {round} was reported complete before its result had arrived");
        pairs.push((input, output));
    }
    team.close()?;
    Ok(format!("{round} results were whole at the moment of their completion"))
}

/// Attaches and detaches while another client's data moves, so that both ends use their device from two threads.
fn threads(agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<String> {
    let team = team_of_one(agent, link, args)?;
    thread::scope(|scope| {
        let attaching = scope.spawn(|| (0..2).try_for_each(|_| agent.context(link).map(drop)));
        while !attaching.is_finished() {
            transfer::allreduce(&team, vec![0; 4096], vec![0; 4096])?;
        }
        attaching.join().expect("attaching does not panic")?;
        anyhow::Ok(())
    })?;
    team.close()?;
    Ok("clients came and went without disturbing another".into())
}

fn wake(agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<String> {
    let team = team_of_one(agent, link, args)?;
    thread::sleep(IDLE_TIME);
    let started = Instant::now();
    team.barrier()?;
    let time = started.elapsed();
    team.close()?;
    Ok(format!("a barrier after {IDLE_TIME:?} of idleness took {time:.1?}"))
}

/// The bootstrap of the doctor, which is rank 0, and its child.
struct PipeBootstrap<R, W> {
    rank: usize,
    from: R,
    to: W,
}

impl<R: Read, W: Write> Bootstrap for PipeBootstrap<R, W> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn allgather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (first, second) = all.split_at_mut(mine.len());
        // The ranks take turns, so that neither blocks on a full pipe.
        if self.rank == 0 {
            first.copy_from_slice(mine);
            self.to.write_all(mine).and_then(|()| self.to.flush())?;
            self.from.read_exact(second)?;
        } else {
            second.copy_from_slice(mine);
            self.from.read_exact(first)?;
            self.to.write_all(mine).and_then(|()| self.to.flush())?;
        }
        Ok(())
    }
}

/// Kills a rank, and returns how long the agent took to report that to the other.
fn exit(agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<Duration> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["doctor", "--agent", &agent.address, "--victim", link]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let outcome = outlive(&mut child, agent, link, args);
    child.kill()?;
    child.wait()?;
    outcome
}

fn outlive(child: &mut Child, agent: &DescribedAgent, link: &str, args: &DoctorArgs) -> Result<Duration> {
    let (from, to) = child.stdout.take().zip(child.stdin.take()).expect("both are pipes");
    let mut bootstrap = PipeBootstrap { rank: 0, from, to };
    let team = agent.context(link)?.team(&mut bootstrap, &options(args))?;
    team.barrier()?;
    child.kill()?;
    let killed = Instant::now();
    match team.barrier() {
        Err(outboard::Error::Fault(Fault::RankDied { .. })) => Ok(killed.elapsed()),
        other => bail!("a killed rank was not reported as dead: {other:?}"),
    }
}

/// The child of [`exit`]: it joins the team, and waits to be killed.
pub fn be_victim(address: &str, link: &str, args: &DoctorArgs) -> Result<()> {
    let mut bootstrap = PipeBootstrap { rank: 1, from: io::stdin(), to: io::stdout() };
    let team = super::agent::context(address, link)?.team(&mut bootstrap, &options(args))?;
    team.barrier()?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
