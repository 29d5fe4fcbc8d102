//! What an agent says about its port, and about what the system refuses it.

use std::path::Path;
use std::process::{Command, Stdio};

use outboard::Context;

use super::cable::sh;
use super::{agent_with, checks_sizes};
use crate::harness::{Job, OUTBOARD, unique_address};

/// Whether an agent that `launcher` starts ends well when told to, and what it has printed.
fn briefly(launcher: &str) -> (bool, String) {
    let flags = "--link rdma --fabric verbs --set pool=4M --exit-with-stdin";
    let script = format!("{launcher} ./outboard agent {flags} --listen {}", unique_address());
    let mut command = Command::new("sh");
    command.args(["-c", &script]).current_dir(Path::new(OUTBOARD).parent().unwrap());
    let output = command.env_remove("OUTBOARD_RDMA_DEVICE").stdin(Stdio::null()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
#[ignore = "needs the lab"]
fn the_routable_gid_is_chosen_over_a_link_local_one_and_logged() {
    let first = std::fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/gids/0").unwrap();
    let (ended_well, log) = briefly("");
    assert!(ended_well && first.starts_with("fe80:"), "{first} {log}");
    for user in ["the rdma link", "the verbs fabric"] {
        let line = log.lines().find(|line| line.contains(&format!("{user} uses rxe0 port 1")));
        assert!(line.is_some_and(|line| line.contains("(RoCE v2, 192.0.2.1), MTU 4096")), "{log}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn too_little_locked_memory_is_explained() {
    let (ended_well, log) = briefly("ulimit -l 64; setpriv --reuid=65534 --regid=65534 --clear-groups");
    let phrases =
        ["cannot register 4", "of locked memory in all", "the limit is 64 KiB", "ulimit -l unlimited"];
    assert!(!ended_well && phrases.iter().all(|phrase| log.contains(phrase)), "{log}");
}

/// An RDMA cgroup stands for the device's limit. It counts queue pairs together with their queues and memory: 7 objects
/// for the agent itself, and 4 for each client, of which the queue pair is made last.
#[test]
#[ignore = "needs the lab"]
fn a_device_with_few_queue_pairs_refuses_clearly_and_serves_on() {
    sh("mkdir -p /run/groups; mount -t cgroup2 none /run/groups; cd /run/groups
        echo +rdma >cgroup.subtree_control; mkdir few; echo rxe0 hca_object=22 >few/rdma.max");
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"echo $$ >/run/groups/few/cgroup.procs && exec "$@""#, "sh", OUTBOARD]);
    let agents = [agent_with(limited, "a0", &[]), agent_with(Command::new(OUTBOARD), "a1", &[])];
    let job = Job::start(&agents, 1, &[], |rank| {
        let mut held = Vec::new();
        rank.report((0..10).find_map(|_| Context::new().map(|context| held.push(context)).err()).unwrap());
    });
    let error = job.read_line().remove(0);
    assert!(error.contains("no more than the 3 queue pairs") && error.contains("raise the limit"), "{error}");
    job.finish();
    agents[0].empties();
    Job::start(&agents, 2, &[("SIZES", "20K")], checks_sizes).finish();
}
