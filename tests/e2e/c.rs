//! The C interface, through the C programs in `tests/c`.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::harness::{MODES, OUTBOARD, printed};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let library = env::current_exe().unwrap().with_file_name("liboutboard.so");
    symlink("liboutboard.so", library.with_extension("so.1")).ok();
    let folder = library.parent().unwrap();
    let sources = fs::read_dir(top.join("tests/c")).unwrap().map(|entry| entry.unwrap().path());
    // Under cargo-nextest each test is a process that does this, so the program is put in place by a rename.
    let fresh = folder.join(format!("c-tests.{}", std::process::id()));
    let mut cc = Command::new("cc");
    cc.args(["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-g", "-pthread", "-Wl,-rpath,$ORIGIN"]);
    cc.arg("-I").arg(top.join("host-lib/c/include")).arg("-o").arg(&fresh);
    printed(cc.args(sources.filter(|path| path.extension().is_some_and(|kind| kind == "c"))).arg(&library));
    fs::rename(fresh, folder.join("c-tests")).unwrap();
    folder.join("c-tests")
});

/// Runs a test as each rank of a job, perhaps under another program.
fn job(test: &str, ranks: u32, mode: &str, under: &[&str]) {
    let mut run = Command::new(OUTBOARD);
    run.args(["run", "--agents", &ranks.min(2).to_string(), "-n", &ranks.to_string(), "--"]).args(under);
    // These agents are the default ones, and cargo's search path may lead to the library of an older build.
    for name in ["OUTBOARD_LINK", "OUTBOARD_FABRIC", "LD_LIBRARY_PATH"] {
        run.env_remove(name);
    }
    printed(run.arg(&*PROGRAM).arg(test).env("OUTBOARD_PROGRESS", mode));
}

const OFFLOAD: &[&str] = &["offload"];

macro_rules! tests {
    ($($name:ident: $test:literal, $ranks:literal, $modes:expr;)*) => {
        $(#[test]
        fn $name() {
            $modes.iter().for_each(|mode| job($test, $ranks, mode, &[]));
        })*

        #[test]
        #[ignore = "needs valgrind"]
        fn valgrind_finds_nothing() {
            let valgrind = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"];
            let leaks = ["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"];
            // A forked child leaks its parent's handles on purpose.
            for (test, ranks) in [$(($test, $ranks)),*].into_iter().filter(|(test, _)| *test != "forked") {
                job(test, ranks, "offload", &[&valgrind[..], &leaks].concat());
            }
        }
    };
}

tests! {
    the_version_is_the_headers_and_the_crates: "version", 1, OFFLOAD;
    every_collective_gives_the_right_result: "collectives", 3, MODES;
    a_persistent_request_starts_many_times: "persistent", 2, MODES;
    any_of_several_requests_is_waited_for: "any", 2, MODES;
    teams_split_and_form_through_the_callers_allgather: "teams", 4, OFFLOAD;
    threads_share_a_context: "threads", 2, MODES;
    a_forked_child_gets_errors_and_harms_nothing: "forked", 2, MODES;
    bad_arguments_are_explained_and_leave_the_team_working: "arguments", 2, OFFLOAD;
    gpu_memory_is_refused: "gpu_memory", 2, OFFLOAD;
    a_mismatch_has_its_code: "mismatch", 2, OFFLOAD;
    a_timeout_has_its_code: "timeout", 2, OFFLOAD;
    buffers_are_held_after_an_abort_until_the_agent_answers: "held_buffers", 1, OFFLOAD;
    the_survivors_shrink_a_team: "shrink", 3, OFFLOAD;
    quiesce_holds_what_not_all_have_posted: "quiesce", 2, OFFLOAD;
}
