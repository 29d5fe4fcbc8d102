//! The files in `deploy/`, and the agent as a service.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use outboard::Collective;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Agent, Job, Memory, OUTBOARD, Operation, TIMEOUT, eventually, printed, unique_address};
use crate::offload::floats;

/// Switches on every setting of a shipped config, and makes it look for its files in `folder`.
pub fn uncomment_settings(config: &str, folder: &Path) -> String {
    let lines = config
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
    lines.collect::<Vec<_>>().join("\n").replace("/etc/outboard", folder.to_str().unwrap())
}

/// The verdict on a config that has no mistake but the address of the examples.
pub const NOT_THIS_MACHINE: &str =
    "is well-formed, but the agent cannot start with it here: listen: 192.0.2.11";

/// What `agent` says of a config file.
pub fn check_config(agent: &mut Command, file: &Path) -> String {
    let output = agent.arg("--check-config").arg(file).output().unwrap();
    String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
}

#[test]
fn the_config_is_valid_as_shipped_and_well_formed_with_every_setting_switched_on() {
    let folder = TempDir::new().unwrap();
    printed(Command::new(OUTBOARD).arg("credentials").arg(folder.path().join("keys")));
    fs::write(folder.path().join("keys/tuning.toml"), "version = 1").unwrap();
    let shipped = include_str!("../../deploy/agent.toml");
    let switched_on = uncomment_settings(shipped, &folder.path().join("keys"));
    assert!(switched_on.contains("\n[[fabric]]\n"));
    for text in [shipped, &switched_on] {
        let file = folder.path().join("agent.toml");
        fs::write(&file, text).unwrap();
        let verdict = check_config(Command::new(OUTBOARD).arg("agent"), &file);
        assert!(verdict.contains(if text == shipped { "is valid" } else { NOT_THIS_MACHINE }), "{verdict}");
    }
}

#[test]
fn the_agent_tells_systemd_that_it_is_ready_alive_and_stopping() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let receive = || {
        let mut message = [0; 512];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let mut command = Command::new("sh");
    command.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#, OUTBOARD]);
    command.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "200000");
    let mut agent = Agent::start_with(command, "a0", &[]);
    assert_eq!(receive(), format!("READY=1\nSTATUS=listening on {}\n", agent.address));
    assert_eq!([receive(), receive(), receive()], ["WATCHDOG=1\n"; 3]);
    agent.signal(Signal::TERM);
    while !receive().starts_with("STOPPING=1\n") {}
    eventually("it exits", || agent.status().is_some_and(|status| status.success()));
}

/// `scontrol` and `srun` are stand-ins, which start two ranks on this machine.
#[test]
fn the_slurm_example_runs_the_benchmark() {
    let (folder, agent) = (TempDir::new().unwrap(), Agent::start("a0", &[]));
    let srun = r#"while [ "${1#--}" != "$1" ]; do shift; done
        [ "$OUTBOARD_RENDEZVOUS" = node1:20042 ] || exit 9
        export OUTBOARD_RENDEZVOUS=$LOCAL_RENDEZVOUS SLURM_STEP_NUM_TASKS=2
        SLURM_PROCID=1 "$@" --sizes 8 --iters 1 --json &
        SLURM_PROCID=0 "$@" --sizes 8 --iters 1 --json && wait $!"#;
    let mut setup = Command::new("sh");
    // A file that this process had open for writing could be busy in a child that another test is starting.
    setup.args([
        "-c",
        r#"echo "$1" >srun; echo "$2" >scontrol; chmod +x srun scontrol; ln -s "$3" outboard"#,
        "sh",
    ]);
    printed(setup.args([srun, "echo node1; echo node2", OUTBOARD]).current_dir(&folder));
    printed(Command::new(OUTBOARD).arg("credentials").arg(folder.path().join("keys")));

    let mut job = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/job.sbatch"));
    job.env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()))
        .env("LOCAL_RENDEZVOUS", unique_address());
    job.envs([
        ("SLURM_JOB_ID", "10042"),
        ("SLURM_JOB_NODELIST", "node[1-2]"),
        ("SLURMD_NODENAME", &agent.address[1..]),
        ("NODE_AGENT", "@%N"),
        ("OUTBOARD_AGENT", "@the-card-of-the-submitting-node"),
    ]);
    job.env("OUTBOARD_CREDENTIALS", folder.path().join("keys/client.pem"));
    let row: serde_json::Value = serde_json::from_str(&printed(&mut job)).unwrap();
    assert_eq!((&row["ranks"], &row["verified"]), (&2.into(), &true.into()));
}

#[test]
#[ignore = "needs root"]
fn plain_memory_works_when_the_agent_is_another_user() {
    const NOBODY: u32 = 65534;
    // The build folder may be closed to other users.
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    printed(Command::new("install").arg(OUTBOARD).arg(folder.path()));
    let agents = ["a0", "a1"].map(|name| {
        let mut command = Command::new(folder.path().join("outboard"));
        command.uid(NOBODY).gid(NOBODY).current_dir(&folder);
        Agent::start_with(command, name, &[])
    });
    let job = Job::start(&agents, 3, &[], |rank| {
        let (context, team) = rank.join();
        for collective in [Collective::Allreduce, Collective::Bcast, Collective::Alltoall] {
            for memory in [Memory::Plain, Memory::Registered, Memory::Library] {
                for bytes in [8, 8 << 10, 1 << 20] {
                    let mut operation = Operation::new(&context, &team, floats(collective, bytes), memory, 1);
                    operation.post(&team).wait().unwrap();
                    operation.verify();
                }
            }
        }
    });
    job.finish();
}

#[test]
fn both_programs_have_man_pages_and_completions() {
    let share = TempDir::new().unwrap();
    printed(Command::new(OUTBOARD).arg("manual").arg(share.path()));
    for (file, words) in [
        ("man/man1/outboard.1", r"outboard\-bench(1)"),
        ("man/man1/outboard-bench.1", r"\-\-sizes"),
        ("man/man1/outboard-agent.1", r"\-\-check\-config"),
        ("bash-completion/completions/outboard.bash", "--sizes"),
        ("zsh/site-functions/_outboard-agent", "--check-config"),
        ("fish/vendor_completions.d/outboard.fish", "bench"),
    ] {
        assert!(fs::read_to_string(share.path().join(file)).unwrap().contains(words), "{file}");
    }
}
