//! `outboard bench`, as a user runs it on RoCE.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use outboard::{Collective, algorithms};
use serde_json::Value;

use super::SETTINGS;
use super::cable::{device_count, interface_count};
use crate::harness::{MODES, OUTBOARD};

/// Checks that every algorithm was verified in every mode, and that RDMA moved the payload.
fn every_algorithm_in_every_mode(sizes: &str) {
    let counts = || [device_count("rxe0", "rcvd_pkts"), interface_count("lo", "rx_bytes")];
    let before = counts();
    let mut bench = Command::new(OUTBOARD);
    bench.args("bench allreduce,bcast --link rdma --fabric verbs -n 4 --agents 3 --algorithm all".split(' '));
    bench.args(["--progress", &MODES.join(","), "--sizes", sizes, "--iters", "1", "--time-only", "--json"]);
    bench.args(SETTINGS.iter().flat_map(|setting| ["--agent-set", setting]));
    let output =
        bench.env_remove("OUTBOARD_LINK").env_remove("OUTBOARD_FABRIC").stderr(Stdio::inherit()).output();
    let (output, after) = (output.unwrap(), counts());
    assert!(output.status.success());

    let (mut seen, mut payload_bytes) = (BTreeSet::new(), 0);
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let row: Value = serde_json::from_str(line).unwrap();
        let link = if row["progress"] == "offload" { "rdma" } else { "shm" };
        assert!(row["verified"] == true && row["fabric"] == "verbs" && row["link"] == link, "{row}");
        seen.insert(["collective", "algorithm", "progress"].map(|key| row[key].as_str().unwrap().to_owned()));
        // The least that three agents can exchange, for each of the five runs that a row takes.
        let vectors = if row["collective"] == "allreduce" { 4 } else { 2 };
        payload_bytes += 5 * vectors * row["bytes"].as_u64().unwrap();
    }
    let expected = algorithms(Collective::Allreduce).len() + algorithms(Collective::Bcast).len();
    assert_eq!(seen.len(), expected * MODES.len(), "{seen:?}");
    let (packets, tcp_bytes) = (after[0] - before[0], after[1] - before[1]);
    println!(
        "{payload_bytes} bytes of payload or more: {packets} RoCE packets, and {tcp_bytes} bytes over TCP"
    );
    assert!(packets * 4096 >= payload_bytes && tcp_bytes < payload_bytes / 100);
}

#[test]
#[ignore = "needs the lab"]
fn verifies_every_algorithm_in_every_mode() {
    every_algorithm_in_every_mode("48K");
}

#[test]
#[ignore = "needs the lab"]
fn long_verifies_every_algorithm_inline_and_in_several_chunks() {
    every_algorithm_in_every_mode("8,400K");
}
