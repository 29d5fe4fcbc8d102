//! Lays captures out in the Trace Event format: a process for each agent, and tracks for each of its teams.
//!
//! Slices on one track must nest, so operations that overlap go on parallel tracks.

use std::collections::BTreeMap;
use std::io::{self, Write};

use outboard_proto::control::TraceReply;
use serde_json::{Value, json};

use super::text;

/// The order of a team's tracks, after that of its operations.
const ACTIVITIES: [&str; 5] = ["fetch", "reduce", "send", "receive", "store"];

struct Slice {
    name: String,
    start: u64,
    end: u64,
    args: Value,
    /// The names and lengths of the parts that fill it.
    phases: Vec<(&'static str, u64)>,
}

/// The slices, by team and track. Track 0 holds the operations, and the others follow [`ACTIVITIES`].
fn slices(reply: &TraceReply) -> BTreeMap<(&str, usize), Vec<Slice>> {
    let mut tracks: BTreeMap<_, Vec<Slice>> = BTreeMap::new();
    for op in &reply.operations {
        let phases = vec![("assemble", op.assemble_ns), ("queue", op.queue_ns), ("run", op.run_ns)];
        tracks.entry((op.team.as_str(), 0)).or_default().push(Slice {
            name: text::operation(&op.collective, op.bytes),
            start: op.start_unix_ns,
            end: op.start_unix_ns + op.assemble_ns + op.queue_ns + op.run_ns,
            args: json!({ "operation": op.number, "bytes": op.bytes, "last_rank": op.last_rank }),
            phases,
        });
    }
    let mut merged: BTreeMap<(&str, usize, u64), (u64, u64, u64)> = BTreeMap::new();
    for stretch in &reply.stretches {
        let Some(kind) = ACTIVITIES.iter().position(|name| *name == stretch.activity) else { continue };
        let (start, end) = (stretch.start_unix_ns, stretch.start_unix_ns + stretch.duration_ns);
        let all = merged.entry((&stretch.team, kind, stretch.number)).or_insert((start, end, 0));
        *all = (all.0.min(start), all.1.max(end), all.2 + stretch.bytes);
    }
    for ((team, kind, number), (start, end, bytes)) in merged {
        let (name, args) = (ACTIVITIES[kind].into(), json!({ "operation": number, "bytes": bytes }));
        tracks.entry((team, kind + 1)).or_default().push(Slice {
            name,
            start,
            end,
            args,
            phases: Vec::new(),
        });
    }
    tracks
}

/// Distributes the slices over as few tracks as possible, so that no two on a track overlap.
fn split_into_tracks(mut slices: Vec<Slice>) -> Vec<Vec<Slice>> {
    slices.sort_by_key(|slice| slice.start);
    let mut split_into_tracks: Vec<Vec<Slice>> = Vec::new();
    for slice in slices {
        match split_into_tracks
            .iter_mut()
            .find(|lane| lane.last().is_some_and(|last| last.end <= slice.start))
        {
            Some(lane) => lane.push(slice),
            None => split_into_tracks.push(vec![slice]),
        }
    }
    split_into_tracks
}

/// `captures` has each agent's name and reply. Times count from the first slice, since microseconds from 1970
/// would lose their fractions.
pub fn write(captures: &[(String, TraceReply)], output: &mut impl Write) -> io::Result<()> {
    let starts = captures.iter().flat_map(|(_, reply)| {
        let operations = reply.operations.iter().map(|operation| operation.start_unix_ns);
        operations.chain(reply.stretches.iter().map(|stretch| stretch.start_unix_ns))
    });
    let origin = starts.min().unwrap_or(0);
    let micros = |nanoseconds: u64| nanoseconds as f64 / 1e3;
    write!(output, r#"{{"displayTimeUnit":"ns","otherData":{{"start_unix_ns":"{origin}"}},"traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |event: Value| write!(output, "{}\n{event}", std::mem::replace(&mut separator, ","));
    // Trace viewers treat a thread whose id equals its process id as a main thread and reorder it, so thread ids start
    // above the process ids.
    let mut tid = captures.len();
    for (pid, (agent, reply)) in (1..).zip(captures) {
        emit(
            json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": format!("agent {agent}") } }),
        )?;
        for ((team, kind), slices) in slices(reply) {
            let job = reply.jobs.get(team).map_or("", String::as_str);
            let what = kind.checked_sub(1).map_or("operations", |kind| ACTIVITIES[kind]);
            let name = format!("{job} {} {what}", team.get(..8).unwrap_or(team));
            for lane in split_into_tracks(slices) {
                tid += 1;
                let args = json!({ "name": name.trim_start() });
                emit(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args }))?;
                let args = json!({ "sort_index": tid });
                emit(
                    json!({ "ph": "M", "name": "thread_sort_index", "pid": pid, "tid": tid, "args": args }),
                )?;
                let complete = |name: &str, category: &str, start: u64, length: u64| {
                    let (ts, dur) = (micros(start - origin), micros(length));
                    json!({ "ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid, "ts": ts, "dur": dur })
                };
                for Slice { name, mut start, end, args, phases } in lane {
                    let mut whole =
                        complete(&name, if kind == 0 { "operation" } else { "step" }, start, end - start);
                    whole["args"] = args;
                    emit(whole)?;
                    for (phase, length) in phases.into_iter().filter(|(_, length)| *length > 0) {
                        emit(complete(phase, "phase", start, length))?;
                        start += length;
                    }
                }
            }
        }
    }
    writeln!(output, "\n]}}")
}
