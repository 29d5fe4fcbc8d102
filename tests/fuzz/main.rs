//! Fuzzes real drivers, all on one thread, with corrupt descriptors, team descriptions and messages from peers.
//!
//! Nothing may panic. Once the clients of a case have left, the drivers must hold no resources and must still compute
//! a correct allreduce. The same cases run in two ways:
//!
//! - `cargo test` runs a few hundred seeded inputs. `FUZZ_SEEDS=FIRST..END` chooses others.
//! - `cargo xtask full fuzz` builds this program with `--cfg fuzzing`, and libFuzzer chooses the inputs by coverage.
//!   `FUZZ_INPUT=FILE cargo test --test fuzz` replays an input that it has saved.
//!
//! The timers are real, so a replay is close but not exact.
#![allow(unsafe_code)]
#![cfg_attr(fuzzing, no_main, allow(dead_code))]

mod calls;
mod cases;
#[cfg(not(fuzzing))]
mod close;
mod cluster;
#[path = "../drivers.rs"]
mod drivers;
mod input;
#[cfg(fuzzing)]
mod libfuzzer;
mod proxy;
#[cfg(not(fuzzing))]
mod seeded;
