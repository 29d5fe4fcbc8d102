//! `outboard trace`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use outboard::{Collective, Op};
use serde_json::Value;

use super::{NAME, complaint, items, outboard, printed};
use crate::harness::{Job, Memory, Operation, agents, eventually};
use crate::offload::floats;

/// Checks the file against the format, and gives each slice's agent and name, and the name of its parent.
fn slices(file: &Path) -> BTreeSet<(String, String, String)> {
    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let number = |value: &Value| value.as_u64().unwrap();
    let nanoseconds =
        |value: &Value| (value.as_f64().filter(|time| *time >= 0.0).unwrap() * 1e3).round() as u64;
    let (mut agents, mut open, mut found) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for event in items(&trace["traceEvents"]) {
        let (name, label) = (event["name"].as_str().unwrap(), event["args"]["name"].as_str());
        match (event["ph"].as_str().unwrap(), name) {
            ("M", "process_name") => drop(agents.insert(number(&event["pid"]), label.unwrap())),
            ("M", "thread_name") => {
                assert!(label.unwrap().starts_with(NAME));
                open.insert(number(&event["tid"]), Vec::<(u64, u64, &str)>::new());
            }
            ("M", "thread_sort_index") => {}
            ("X", _) => {
                let (start, stack) =
                    (nanoseconds(&event["ts"]), open.get_mut(&number(&event["tid"])).unwrap());
                let end = start + nanoseconds(&event["dur"]);
                stack.retain(|&(_, until, _)| until > start);
                assert!(
                    stack.iter().all(|&(from, until, _)| from <= start && end <= until),
                    "{event} in {stack:?}"
                );
                assert_eq!(stack.len(), usize::from(event["cat"] == "phase"), "{event} in {stack:?}");
                let parent = stack.last().map_or("", |(.., name)| name);
                found.insert((agents[&number(&event["pid"])].into(), name.into(), parent.into()));
                stack.push((start, end, name));
            }
            _ => panic!("{event}"),
        }
    }
    found
}

#[test]
fn phases_nest_in_their_operations_on_each_agent() {
    let agents = agents(2, &[]);
    let job = Job::start(&agents, 3, &[("OUTBOARD_JOB", NAME)], |rank| {
        let (context, team) = rank.join();
        let buffers = |count| (context.buffer::<f32>(count).unwrap(), context.buffer::<f32>(count).unwrap());
        let mut plain =
            Operation::new(&context, &team, floats(Collective::Allreduce, 256 << 10), Memory::Plain, 1);
        team.barrier().unwrap();
        rank.report("here");
        loop {
            // They overlap, so they cannot share a track.
            let requests = [1 << 18, 2, 2].map(|count| team.iallreduce(buffers(count), Op::Sum).unwrap());
            requests.into_iter().for_each(|request| drop(request.wait().unwrap()));
            // Only memory that the agent has not mapped is fetched.
            plain.check(&team);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    });
    job.arrive();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("outboard-trace.json");
    let trace = |args: &[&str]| {
        let mut command = outboard(&agents, &["trace"]);
        command.args(args).current_dir(folder.path());
        command
    };
    let has = |found: &BTreeSet<(String, String, String)>, name: &str, parent: &str| {
        ["agent a0", "agent a1"]
            .iter()
            .all(|&agent| found.contains(&(agent.into(), name.into(), parent.into())))
    };
    eventually("a capture has whole operations", || {
        printed(&mut trace(&["--duration", "300ms"]));
        let found = slices(&file);
        has(&found, "run", "allreduce of 1 MiB")
            && has(&found, "queue", "allreduce of 8 B")
            && ["fetch", "reduce", "send", "receive", "store"]
                .iter()
                .all(|activity| has(&found, activity, ""))
    });
    eventually("a capture runs out of room", || {
        let output = trace(&["--duration", "300ms", "--max-operations", "2"]).output().unwrap();
        String::from_utf8(output.stderr).unwrap().contains("raise --max-operations")
    });
    assert!(complaint(&mut trace(&["--out", "no/such/folder"])).contains("--out"));
    assert!(complaint(&mut trace(&["--duration", "1h"])).contains("the most is 10m"));

    drop(job);
    eventually("the team is gone", || agents.iter().all(|agent| agent.figures().team_count == 0));
    printed(&mut trace(&["--recent"]));
    assert!(has(&slices(&file), "run", "allreduce of 1 MiB"));
}
