//! The product's real setting: ranks on x86-64, and agents on an Arm machine at the other end of a wire.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::{env, thread};

use outboard::{Call, Collective, DataType, Op, RawBuffer, RawBuffers};

use super::cable::{interface_count, sh};
use super::{agent_with, agents};
use crate::harness::{Agent, Job, OUTBOARD, Rank, eventually, printed};
use crate::offload::sigstop_test;

/// The Arm guest, which has a shell on this port.
const ARM: (&str, u16) = ("192.0.2.2", 2222);

/// Runs a script in the Arm guest, and returns what it printed.
fn on_arm(script: &str) -> std::io::Result<String> {
    let (mut shell, mut output) = (TcpStream::connect(ARM)?, String::new());
    writeln!(shell, "{script}\nexit")?;
    shell.read_to_string(&mut output).map(|_| output)
}

/// A cross-built agent in the Arm guest. It ends with the connection that started it.
fn arm_agent(name: &str) -> Agent {
    let programs = env::var("LAB_ARM_PROGRAMS").expect("the lab has an Arm guest");
    eventually("the Arm guest is up", || on_arm("uname -m").is_ok_and(|machine| machine == "aarch64\n"));
    // The harness runs `outboard agent FLAGS`; the far end runs `outboard-agent FLAGS`.
    let start = format!(
        "echo \\$\\$ >/run/{name}.pid; OUTBOARD_RDMA_TIMEOUT_MS=15000 exec '{programs}/outboard-agent' $* 2>/dev/console"
    );
    let relay = format!("shift; {{ echo \"{start}\"; cat; }} | /run/lab/busybox nc {} {}", ARM.0, ARM.1);
    let mut command = Command::new("sh");
    command.args(["-c", &relay, "sh"]);
    let flags = ["--listen", "192.0.2.2:0", "--fabric", "verbs@192.0.2.2", "--set", "insecure=true"];
    agent_with(command, name, &[&flags[..], &["--exit-with-stdin"]].concat())
}

/// Reduces bytes that are partly noise, with NaNs, infinities and subnormals, and partly numbers near 1 whose
/// sums round.
fn report_digest(rank: &Rank) {
    let (_context, team) = rank.join();
    let mut digest = DefaultHasher::new();
    for dtype in [DataType::F16, DataType::Bf16, DataType::F32, DataType::F64, DataType::I16] {
        for (op, bytes) in [(Op::Sum, 24_000), (Op::Prod, 2000), (Op::Min, 2000), (Op::Avg, 200)] {
            let byte = |at: usize| {
                let noise =
                    ((at * 8 + rank.rank) as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[0];
                if at % 2 == 1 && at > bytes / 2 { 0x3e + noise % 4 } else { noise }
            };
            let mut data: Vec<u8> = (0..bytes).map(byte).collect();
            let buffers = RawBuffers::One(RawBuffer::plain(data.as_mut_ptr(), bytes));
            // SAFETY: the vector is left alone until the request has ended.
            let request = unsafe { team.post_raw(Call::new(Collective::Allreduce).op(op), dtype, buffers) };
            request.unwrap().wait().unwrap();
            data.hash(&mut digest);
        }
    }
    team.close().unwrap();
    rank.report(digest.finish());
}

#[test]
#[ignore = "needs the lab"]
fn arm_agents_give_the_same_bits_as_x86_ones() {
    let digests = |agents: &[Agent]| {
        let job = Job::start(agents, 3, &[("OUTBOARD_RDMA_TIMEOUT_MS", "15000")], report_digest);
        let digests = job.read_line();
        job.finish();
        digests
    };
    let x86 = digests(&agents(2, &[]));
    assert_eq!(x86, vec![x86[0].clone(); 3]);

    let mut agents = [arm_agent("a0"), arm_agent("a1")];
    let before = interface_count("eth0", "tx_bytes");
    assert_eq!(digests(&agents), x86, "both agents on Arm");
    assert!(interface_count("eth0", "tx_bytes") - before > 3 * 5 * 28_000);

    let mut command = Command::new(OUTBOARD);
    command.env("OUTBOARD_RDMA_TIMEOUT_MS", "15000");
    agents[1] = agent_with(command, "a1", &["--fabric", "verbs@192.0.2.1", "--set", "insecure=true"]);
    assert_eq!(digests(&agents), x86, "one agent on each");
}

#[test]
#[ignore = "needs the lab"]
fn arm_agents_complete_while_the_ranks_are_stopped() {
    let agents = ["s0", "s1"].map(arm_agent);
    // `grep` finds a thread that has not stopped yet.
    let stop = "for pid in $(cat /run/s?.pid); do
                    kill -STOP $pid; while grep -qv ') T ' /proc/$pid/task/*/stat; do sleep 0.1; done
                done; echo done";
    let resume = "kill -CONT $(cat /run/s?.pid) && echo done";
    let run = |script| assert_eq!(on_arm(script).unwrap(), "done\n");
    sigstop_test(&agents, 200_000, || run(stop), || run(resume));
}

/// Each machine has a rank and its agent, and `outboard bench` checks the results.
#[test]
#[ignore = "needs the lab"]
fn long_the_direct_path_between_x86_and_arm_survives_the_loss_of_packets() {
    let programs = env::var("LAB_ARM_PROGRAMS").expect("the lab has an Arm guest");
    eventually("the Arm guest is up", || on_arm("uname -m").is_ok_and(|machine| machine == "aarch64\n"));
    let on_both = |script: &str| {
        sh(script);
        assert_eq!(on_arm(&format!("{script} 2>&1 && echo done")).unwrap(), "done\n");
    };
    on_both("tc qdisc add dev eth0 root netem loss 1% limit 100000");
    for (port, directs) in [(7401, ["on", "on"]), (7402, ["off", "on"])] {
        let script = |program: &str, rank: usize| {
            format!(
                "export OUTBOARD_RDMA_TIMEOUT_MS=7000 OUTBOARD_LINK=shm OUTBOARD_FABRIC=verbs OUTBOARD_SPIN=0us
                 '{program}' agent --ready --listen /run/{port}.sock --link shm --fabric verbs@192.0.2.{host} --log warn \
                     --set insecure=true --set pool=4M --set spin=0us --set silence=1min --set direct={direct} \
                     >/run/{port}.ready 2>/dev/console </dev/null & agent=$!
                 until [ -s /run/{port}.ready ]; do kill -0 $agent || exit; sleep 0.2; done
                 OUTBOARD_AGENT=/run/{port}.sock OUTBOARD_RENDEZVOUS=192.0.2.1:{port} OUTBOARD_RANK={rank} OUTBOARD_SIZE=2 \
                     '{program}' bench all --progress offload --sizes 64K --iters 1 --time-only --json 2>/dev/console </dev/null
                 status=$?; kill $agent; [ $status = 0 ] && echo done",
                host = rank + 1,
                direct = directs[rank],
            )
        };
        let output = thread::scope(|scope| {
            scope
                .spawn(|| assert_eq!(on_arm(&script(&format!("{programs}/outboard"), 1)).unwrap(), "done\n"));
            printed(Command::new("sh").args(["-c", &script(OUTBOARD, 0)]))
        });
        let rows: Vec<serde_json::Value> =
            output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        assert_eq!(rows.len(), Collective::ALL.len());
        assert!(rows.iter().all(|row| row["verified"] == true), "{output}");
        let is_direct = |row: &&serde_json::Value| row["direct_bytes"].as_u64() > Some(0);
        assert!(2 * rows.iter().filter(is_direct).count() > rows.len(), "{output}");
    }
    on_both("tc qdisc del dev eth0 root");
}
