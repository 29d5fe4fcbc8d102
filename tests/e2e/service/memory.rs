//! A job's library memory costs the agent and the other jobs nothing, while it is idle or after it has died.

use std::fs;
use std::os::unix::fs::MetadataExt;

use outboard::{Fault, Misuse, Op};
use outboard_proto::BufferRef;
use rustix::process::Signal;

use crate::harness::{Agent, Job, agents, eventually};
use crate::hostile::Bare;

/// The agent maps a client's file in windows of this size.
const WINDOW_BYTES: u64 = 256 << 20;
/// With this many tebibytes mapped, an agent has no room for more.
const ROOM_TIB: u16 = 32;

/// A client whose requests stay open, because the other rank of their team never joins. Nothing touches their buffers,
/// so those can be anywhere in the client's file.
struct WaitingClient {
    bare: Bare,
    team: u32,
    any_buffer: BufferRef,
    posted: u16,
}

impl WaitingClient {
    fn attach(agent: &Agent) -> Self {
        let bare = Bare::attach(agent, "").unwrap();
        let any_buffer = bare.allocate::<1>(1)[0].handle.name();
        Self { team: bare.found(agent, 2).unwrap(), bare, any_buffer, posted: 0 }
    }

    /// Posts `count` requests on buffers of `bytes`, which share no window. Returns the first one's fault, if the agent
    /// has refused any.
    fn post(&mut self, agent: &Agent, count: u16, bytes: u64) -> Option<Fault> {
        let first = self.posted;
        for slot in first..first + count {
            let address = u64::from(slot) * bytes.next_multiple_of(WINDOW_BYTES);
            let buffer = BufferRef { address, bytes, ..self.any_buffer };
            self.bare.post(self.team, slot, buffer, buffer);
        }
        // The agent takes requests in order, and this one completes at once.
        let (last, empty) = (first + count, BufferRef::default());
        self.bare.post(self.bare.found(agent, 1).unwrap(), last, empty, empty);
        self.bare.outcome(last).unwrap();
        self.posted = last + 1;
        self.bare.link.is_complete(first, 1).then(|| self.bare.outcome(first).unwrap_err().unwrap())
    }
}

#[test]
fn only_open_requests_can_use_up_the_agent_s_mappings_and_the_error_names_the_limit() {
    let agent = Agent::start("a0", &["--set", "quota.memory=64TiB", "--set", "quota.regions=2000"]);
    let mut greedy = WaitingClient::attach(&agent);
    assert_eq!(greedy.post(&agent, ROOM_TIB - 1, 1 << 40), None);
    let mut second = WaitingClient::attach(&agent);
    assert_eq!(second.post(&agent, 1, (1 << 40) - (5 << 30)), None);

    let error = WaitingClient::attach(&agent).post(&agent, 30, 8).unwrap().to_string();
    assert!(error.contains("32768 mappings or 32 TiB") && error.contains("quota.memory"), "{error}");

    // A bad call ends the greedy client's requests. It stays attached, and its windows stay mapped.
    greedy.bare.post(greedy.team, 99, BufferRef { kind: 77, ..greedy.any_buffer }, greedy.any_buffer);
    greedy.bare.outcome(0).unwrap_err();
    assert_eq!(WaitingClient::attach(&agent).post(&agent, 200, 8), None);
}

#[test]
fn open_requests_beyond_a_client_s_quota_of_mappings_are_refused_by_name() {
    let agent = Agent::start("a0", &["--set", "quota.regions=20"]);
    let mut client = WaitingClient::attach(&agent);
    assert_eq!(client.post(&agent, 20, 8), None);
    let misuse = Misuse::MappingQuota { limit: 20 };
    assert_eq!(client.post(&agent, 1, 8), Some(Fault::Misuse { rank: 0, misuse }));
}

#[test]
fn an_idle_job_s_2040_buffers_take_few_mappings() {
    let agents = agents(1, &[]);
    let idle = Job::start(&agents, 1, &[], |rank| {
        let (context, team) = rank.join();
        let used = |_| team.iallreduce(context.buffer::<u8>(4096).unwrap(), Op::Sum).unwrap().wait().unwrap();
        let _buffers: Vec<_> = (0..2040).map(used).collect();
        rank.pause();
    });
    idle.arrive();
    let mappings = agents[0].files_and_mappings().1;
    assert!(mappings <= 3, "{mappings}");
}

/// A page is charged to the cgroup of the process that touches it first.
#[test]
fn a_rank_commits_a_buffer_that_it_never_touches_before_the_agent_can() {
    const KIB: u64 = 16 << 10;
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 1, &[], |rank| {
        let (context, _team) = rank.join();
        let _buffer = context.unzeroed_buffer::<u8>(KIB as usize * 1024).unwrap();
        rank.pause();
    });
    job.arrive();
    assert!(job.ranks[0].memory_kib("RssShmem") >= KIB * 9 / 10);
    assert!(agents[0].memory_kib("RssShmem") < KIB / 10);
}

/// Whether a process maps the memory file with this inode, or has it open.
fn holds(pid: u32, inode: u64) -> bool {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let is_mapping =
        |line: &str| line.contains("memfd:") && line.split(' ').nth(4) == Some(&inode.to_string());
    maps.lines().any(is_mapping) || memory_files(pid).iter().any(|file| file.ino() == inode)
}

fn memory_files(pid: u32) -> Vec<fs::Metadata> {
    let paths = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let is_memory = |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:"));
    paths.filter(is_memory).flat_map(fs::metadata).collect()
}

#[test]
fn a_killed_rank_s_library_memory_is_freed_while_its_forked_child_lives() {
    let agents = agents(1, &[]);
    let job = Job::start(&agents, 1, &[], |rank| {
        let (context, team) = rank.join();
        let _buffer =
            team.iallreduce(context.buffer::<u8>(8 << 20).unwrap(), Op::Sum).unwrap().wait().unwrap();
        // SAFETY: the rank has no other thread, and the child ends when the test closes its input.
        if unsafe { libc::fork() } == 0 {
            rank.report(std::process::id());
        }
        std::io::stdin().lines().next();
    });
    let child = job.ranks[0].read_line().parse().unwrap();
    let file = memory_files(job.ranks[0].pid()).into_iter().max_by_key(MetadataExt::blocks).unwrap();
    assert!(file.blocks() * 512 >= 8 << 20 && holds(agents[0].pid(), file.ino()));
    job.ranks[0].signal(Signal::KILL);
    eventually("the agent lets go of the file", || !holds(agents[0].pid(), file.ino()));
    assert!(!holds(child, file.ino()));
}
