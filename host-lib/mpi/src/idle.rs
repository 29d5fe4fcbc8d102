//! Tells the user when the layer is loaded into an MPI program and yet can do nothing for it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use outboard::Launch;

use crate::settings::is_required;
use crate::{library, print_message, sessions};

static HAS_SEEN_INIT: AtomicBool = AtomicBool::new(false);

pub fn note_init() {
    HAS_SEEN_INIT.store(true, Relaxed);
}

/// Prints why the job gets no offload. MPI cannot be asked for the rank here, so the launcher's variables decide which
/// process speaks.
fn tell(cause: &str) {
    if Launch::detect().ok().flatten().is_none_or(|launch| launch.rank == 0) {
        print_message(match is_required() {
            true => format!("error: OUTBOARD_MPI_REQUIRE is set, and {cause}"),
            false => format!("warning: the job runs on plain MPI, because {cause}"),
        });
    }
}

/// Lets a program with an unknown MPI library run as it would without the layer, unless offload is required.
pub fn stand_aside() {
    tell(&format!(
        "the layer does not know the MPI library {:?}; it knows Open MPI 4 and 5, MPICH and its derivatives, and the \
         MPI 5 standard ABI",
        library::name()
    ));
    if is_required() {
        crate::abi::PMPI_Finalize();
        std::process::exit(1);
    }
}

/// Runs when the process exits. The job's work is done by then, so its exit status is left alone.
extern "C" fn check_at_exit() {
    if HAS_SEEN_INIT.load(Relaxed) {
        return;
    }
    if library::is_initialized() {
        tell(
            "the program's MPI calls did not go through the layer, so nothing was offloaded or profiled; that happens \
             when it takes them from a dlopen handle, or when -loutboard_mpi comes after MPI in its link line",
        );
    } else if sessions::any_was_opened() {
        tell("the program started MPI only through sessions, so nothing was offloaded or profiled");
    }
}

#[used]
// SAFETY: the section holds the functions that the loader calls at exit, and this is one.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = check_at_exit;
