//! Asks `$MPICC` where its MPI is, and compiles the part of the layer that needs `mpi.h`.

use std::env;
use std::process::Command;

/// What `src/abi.c` can say of its `mpi.h`.
const FACTS: [&str; 4] = ["open_mpi", "large_counts", "mpix_persistent", "status_of_many"];

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed=MPICC");
    println!("cargo::rerun-if-changed=src/abi.c");
    println!("cargo::rustc-check-cfg=cfg({})", FACTS.join(", "));

    let mpicc = env::var("MPICC").ok().filter(|name| !name.is_empty()).unwrap_or("mpicc".into());
    let remedy = "set MPICC to the mpicc of Open MPI or MPICH (Debian: libopenmpi-dev or libmpich-dev)";
    let shown = Command::new(&mpicc).arg("-show").output();
    let shown = shown.map_err(|error| format!("cannot run {mpicc}: {error}; {remedy}"))?;
    let words = shlex::split(&String::from_utf8_lossy(&shown.stdout)).filter(|_| shown.status.success());
    let words = words.ok_or_else(|| format!("`{mpicc} -show` failed; {remedy}"))?;
    let flags = |prefix: &'static str| words.iter().filter_map(move |word| word.strip_prefix(prefix));

    let mut c = cc::Build::new();
    c.file("src/abi.c").includes(flags("-I"));
    let unusable = |error| format!("cannot use the mpi.h of {mpicc}: {error}; {remedy}");
    let expanded = c.clone().define("OUTBOARD_PROBE", None).try_expand().map_err(unusable)?;
    let expanded = String::from_utf8_lossy(&expanded);
    for fact in FACTS.into_iter().filter(|fact| expanded.contains(&format!("outboard_has_{fact}"))) {
        println!("cargo::rustc-cfg={fact}");
    }
    c.try_compile("outboard_mpi_abi").map_err(unusable)?;

    // A preloaded library must find MPI by itself, since Python loads it only later.
    for folder in flags("-L") {
        println!("cargo::rustc-link-search=native={folder}");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
    flags("-l").for_each(|library| println!("cargo::rustc-link-lib={library}"));
    Ok(())
}
