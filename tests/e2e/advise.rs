//! `outboard advise` on profiles whose right answer is known. `cargo xtask mpi profile` tests how a profile is taken.

use serde_json::{Value, json};

use crate::compare::{HOSTILE, SAMPLE, WorkFolder, finish};

/// 1,000 calls on each of 8 ranks. The times are those of one call, in seconds.
fn row(collective: &str, form: &str, bytes: u64, inside: f64, between: f64) -> Value {
    json!({
        "collective": collective, "form": form, "comm_size": 8, "size_class": bytes, "route": "passed",
        "reason": "a rank has no agent", "calls": 8000, "bytes": 8000 * bytes, "seconds": 8000.0 * inside,
        "late_seconds": 0.0, "between_seconds": 8000.0 * between,
        "sites": [{"file": "/no/such/solver", "address": 4096, "function": HOSTILE, "share": 1.0}],
    })
}

/// A job of 10 seconds on 8 machines.
pub fn profile(rows: &[Value]) -> String {
    json!({
        "outboard_profile": 1, "command": ["./solver", HOSTILE], "library": "Open MPI v5.0.0",
        "started": "2026-01-02T03:04:05Z", "ranks": 8, "hosts": 8, "seconds": 80.0, "rows": rows,
    })
    .to_string()
}

fn advise(rows: &[Value], flags: &str) -> (WorkFolder, String) {
    let folder = WorkFolder::new();
    folder.write("job.json", &profile(rows));
    let text = finish(&mut folder.outboard(&format!("advise job.json {flags}")), 0);
    (folder, text)
}

#[test]
fn calls_with_computing_to_hide_behind_gain_and_small_ones_do_not() {
    let rows = [
        row("allreduce", "nonblocking", 1 << 20, 2e-3, 5e-3),
        row("allreduce", "nonblocking", 8, 1e-6, 0.0),
        row("bcast", "blocking", 8, 2e-6, 0.0),
    ];
    let (folder, text) = advise(&rows, "--rules job.rules");
    assert!(
        text.contains("Offload should save 20% of the job, on a BlueField-3 at 100 Gb/s, by the model."),
        "{text}"
    );
    let rules = folder.read("job.rules");
    assert!(rules.ends_with("allreduce nonblocking from 1 MiB\nbcast blocking never\n"), "{rules}");
    rules.parse::<outboard_mpi_formats::Rules>().unwrap();
    let page = folder.read("job.advice.html");
    assert!(page.contains("MPI_Iallreduce") && page.contains("&lt;img") && !page.contains("<img"));

    let lines: Vec<Value> =
        advise(&rows, "--json").1.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let fields = ["collective", "blocking", "calls", "bytes", "seconds"].map(|key| lines[0][key].clone());
    assert_eq!((lines.len(), json!(fields)), (3, json!(["allreduce", false, 8000, 8000u64 << 20, 16.0])));
}

#[test]
fn calls_that_would_have_to_be_packed_are_not_advised() {
    let mut packed = row("alltoallv", "nonblocking", 1 << 20, 2e-3, 5e-3);
    let rules = |row: &Value| advise(std::slice::from_ref(row), "--rules job.rules").0.read("job.rules");
    assert!(rules(&packed).ends_with("alltoallv nonblocking from 0 B\n"), "{}", rules(&packed));
    packed["packed"] = true.into();
    assert!(rules(&packed).ends_with("alltoallv nonblocking never\n"));
    assert!(advise(&[packed], "").1.contains("would have to be packed"));
}

#[test]
fn it_says_when_there_is_nothing_to_gain() {
    let mut late = row("barrier", "blocking", 0, 5e-3, 0.0);
    late["late_seconds"] = 39.99.into();
    let mut unsupported = row("allreduce", "blocking", 1 << 20, 3e-3, 0.0);
    (unsupported["route"], unsupported["reason"]) = ("unsupported".into(), "user-defined operator".into());
    let text = advise(&[late, unsupported], "").1;
    for expected in
        ["nothing to gain", "wait for each other for 50%", "cannot be offloaded: user-defined operator"]
    {
        assert!(text.contains(expected), "{text}");
    }
    assert!(advise(&[], "").1.contains("nothing to gain"));
}

#[test]
fn a_blocking_call_that_no_card_beats_is_worth_making_non_blocking() {
    let text = advise(&[row("bcast", "blocking", 4 << 20, 0.3e-3, 0.0)], "--card BlueField-2").1;
    assert!(text.contains("nothing to gain as the program is written, on a BlueField-2"), "{text}");
    assert!(text.contains("Worth making non-blocking:\n  MPI_Bcast of 4 MiB at"), "{text}");
}

#[test]
fn a_sites_results_replace_the_model() {
    let rows = [row("allreduce", "nonblocking", 8, 5e-3, 4e-3), row("scan", "blocking", 8, 1e-3, 0.0)];
    let text = advise(&rows, &format!("--results {SAMPLE}")).1;
    assert!(text.contains("of the job, by the results of sample") && !text.contains("BlueField"), "{text}");
    assert!(text.contains("Run: outboard compare scan"), "{text}");
}

#[test]
fn bad_files_name_the_cause_and_the_profile_is_never_overwritten() {
    let (folder, good) = (WorkFolder::new(), profile(&[]));
    folder.write("job.json", &good);
    folder.write("cut.json", &good[..40]);
    folder.write("later.json", r#"{"outboard_profile": 2}"#);
    folder.write("odd.json", &good.replace("\"hosts\":8", "\"hosts\":0"));
    for (words, cause) in [
        ("cut.json", "is not a profile"),
        ("later.json", "version 2 of the profile format"),
        ("odd.json", "impossible"),
        ("nowhere", "cannot read nowhere"),
        ("job.json --rules ./job.json", "is the profile"),
        ("job.json --out no/page.html", "cannot write no/page.html"),
    ] {
        let text = finish(&mut folder.outboard(&format!("advise {words}")), 1);
        assert!(text.contains(cause), "{words}: {text}");
    }
    assert_eq!(folder.read("job.json"), good);
}
