//! A bad argument, setting or config gets a clear error, and harms nothing.

use std::process::Command;

use outboard::{Algorithm, Blocks, Call, Collective, Context, Op};

use crate::harness::{Agent, Job, OUTBOARD, agents, run, unique_address};

#[test]
fn a_bad_argument_is_refused_and_the_team_goes_on() {
    run(2, 2, |rank| {
        let (_, team) = rank.join();
        let sum = Call::allreduce(Op::Sum);
        let gatherv = |counts| Call::new(Collective::Allgatherv).output_blocks(Blocks::packed(counts));
        for (call, output, words) in [
            (Call::bcast(2), 4, "root 2 is not in the team"),
            (Call::bcast(usize::MAX), 4, "use a rank below 2"),
            (sum, 5, "the output holds 20 bytes, and this call needs 16"),
            (Call::allreduce(Op::Bxor), 4, "bxor is not defined on f32"),
            (sum.algorithm(Algorithm::Bruck), 4, "allreduce has no algorithm bruck"),
            (sum.radix(1), 4, "radix 1 is out of range"),
            (Call::new(Collective::Allgather), 4, "this call needs 32"),
            (gatherv(&[4]), 8, "has 1 entries"),
            (gatherv(&[4, usize::MAX]), 8, "check the counts"),
        ] {
            let failed = team.post(call, (vec![1f32; 4], vec![2.0; output])).unwrap_err();
            assert!(failed.to_string().contains(words), "{failed}");
            assert_eq!(failed.into_buffers().unwrap(), (vec![1.0; 4], vec![2.0; output]));
        }
        let foreign = Context::new().unwrap().buffer::<f32>(1000).unwrap();
        let failed = team.iallreduce(foreign, Op::Sum).unwrap_err();
        assert!(failed.to_string().contains("does not belong to this context"), "{failed}");
        assert_eq!(team.iallreduce(vec![1], Op::Sum).unwrap().wait().unwrap(), [2]);
        team.close().unwrap();
    });
}

#[test]
fn a_missing_agent_or_a_bad_setting_is_named() {
    let (agents, nobody) = (agents(1, &[]), unique_address());
    for (variable, value, words) in [
        ("OUTBOARD_AGENT", nobody.as_str(), "outboard run"),
        ("OUTBOARD_AGENT", "/no/such/agent.sock", "/no/such/agent.sock"),
        ("OUTBOARD_PROGRESS", "dpu", "use offload, host or thread"),
        ("OUTBOARD_LINK", "pcie", "it offers: "),
        ("OUTBOARD_TIMEOUT", "5", "with its unit"),
    ] {
        let job =
            Job::start(&agents, 1, &[(variable, value)], |rank| rank.report(Context::new().unwrap_err()));
        let error = job.read_line().remove(0);
        assert!(error.contains(words), "{error}");
    }
    Job::start(&agents, 2, &[("OUTBOARD_PROGRESS", " Offload\r")], |rank| rank.join().1.close().unwrap())
        .finish();
}

fn refusal(flags: &[&str]) -> String {
    let output = Command::new(OUTBOARD).arg("agent").args(flags).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_bad_config_is_reported_with_its_file_and_line() {
    let folder = tempfile::tempdir().unwrap();
    let file = format!("{}/agent.toml", folder.path().display());
    assert!(refusal(&["--config", &file]).contains("No such file"));
    std::fs::write(&file, "name = \"n1\"\r\n\r\nwokers = 2\r\n").unwrap();
    for flag in ["--config", "--check-config"] {
        let error = refusal(&[flag, &file]);
        assert!([&file, "line 3", "wokers"].iter().all(|words| error.contains(words)), "{error}");
    }
}

#[test]
fn a_socket_is_taken_over_only_from_a_dead_agent() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/agent.sock", folder.path().display());
    let flags = ["--listen", path.as_str()];
    std::fs::write(&path, "precious").unwrap();
    assert!(refusal(&flags).contains("no socket"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "precious");
    std::fs::remove_file(&path).unwrap();

    let killed = Agent::start("a0", &flags);
    assert!(refusal(&flags).contains("another agent is there"));
    drop(killed);
    let mut agent = Agent::start("a0", &flags);
    Job::start(std::slice::from_ref(&agent), 2, &[], |rank| rank.join().1.close().unwrap()).finish();
    agent.signal(rustix::process::Signal::TERM);
    crate::harness::eventually("it stops", || agent.status().is_some_and(|status| status.success()));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
