//! The calls that start MPI, make communicators and windows, and allocate memory.

use std::ffi::{c_int, c_void};

use outboard_transport::allocator::SharedFile;

use crate::abi::{Comm, Group, Handles, Info, MPI, PMPI_Info_get_valuelen, SUCCESS};
use crate::teams::Need;
use crate::{idle, layer, library, memory, sessions, waiter};

fn init(native: impl FnOnce() -> c_int) -> c_int {
    idle::note_init();
    // MPI is about to start threads.
    SharedFile::grow_descriptor_table();
    let code = native();
    if code == SUCCESS {
        library::abi().map_or_else(idle::stand_aside, |_| layer::start());
    }
    code
}

interpose!("MPI_Init", (argc: *mut c_int, argv: *mut c_void), |native| init(native));
interpose!("MPI_Init_thread", (argc: *mut c_int, argv: *mut c_void, wanted: c_int, given: *mut c_int), |native| init(native));

interpose!("MPI_Session_init", (info: Info, handler: crate::abi::Errhandler, session: *mut c_void), |native| {
    let code = native();
    if code == SUCCESS {
        sessions::note_opened();
    }
    code
});

/// # Safety
/// `new` must hold the communicator that MPI has just made from `parent`.
unsafe fn create_team(parent: Comm, new: Handles<Comm>) {
    if let Some(layer) = layer::running()
        && let Some(teams) = &layer.teams
        // SAFETY: the caller's promise.
        && let Some(new) = layer.communicators.register_new(unsafe { new.get(0) })
    {
        layer.communicators.find(parent).into_iter().for_each(|parent| new.inherit_origin(&parent));
        layer.communicators.create_team(&new, teams, Need::Speculative);
    }
}

/// Defines blocking calls whose last argument receives a new communicator.
macro_rules! constructors {
    ($($name:literal ($parent:ident: Comm $(, $argument:ident: $type:ty)*);)*) => {$(
        interpose!($name, ($parent: Comm, $($argument: $type,)* new: Handles<Comm>), |native| {
            let code = native();
            if code == SUCCESS {
                create_team($parent, new);
            }
            code
        });
    )*};
}

type Array = *const c_int;

constructors! {
    "MPI_Comm_dup" (comm: Comm);
    "MPI_Comm_dup_with_info" (comm: Comm, info: Info);
    "MPI_Comm_create" (comm: Comm, group: Group);
    "MPI_Comm_create_group" (comm: Comm, group: Group, tag: c_int);
    "MPI_Comm_split" (comm: Comm, color: c_int, key: c_int);
    "MPI_Comm_split_type" (comm: Comm, kind: c_int, key: c_int, info: Info);
    "MPI_Intercomm_merge" (comm: Comm, high: c_int);
    "MPI_Cart_create" (comm: Comm, axes: c_int, lengths: Array, periods: Array, reorder: c_int);
    "MPI_Cart_sub" (comm: Comm, kept: Array);
    "MPI_Graph_create" (comm: Comm, nodes: c_int, index: Array, edges: Array, reorder: c_int);
    "MPI_Dist_graph_create" (
        comm: Comm, nodes: c_int, sources: Array, degrees: Array, targets: Array, weights: Array, info: Info,
        reorder: c_int
    );
    "MPI_Dist_graph_create_adjacent" (
        comm: Comm, ins: c_int, sources: Array, in_weights: Array, outs: c_int, targets: Array, out_weights: Array,
        info: Info, reorder: c_int
    );
}

/// Runs a call that makes or frees a window, and adds `change` to the number of windows if it succeeds.
fn count_window(change: isize, native: impl FnOnce() -> c_int) -> c_int {
    let code = native();
    if code == SUCCESS {
        waiter::count_windows(change);
    }
    code
}

/// Defines the calls that make a window, which differ in the width of `unit`.
macro_rules! window_constructors {
    ($($name:literal $arguments:tt $comm:ident;)*) => {
        const _: () = {
            type Unit = c_int;
            $(interpose!($name, $arguments, |native| count_window(1, native));)*
        };
        const _: () = {
            type Unit = i64;
            $(interpose_large!($name, $arguments, $comm, |native| count_window(1, native));)*
        };
    };
}

type Address = *mut u8;

window_constructors! {
    "MPI_Win_create" (base: Address, bytes: isize, unit: Unit, info: Info, comm: Comm, new: Address) comm;
    "MPI_Win_allocate" (bytes: isize, unit: Unit, info: Info, comm: Comm, base: Address, new: Address) comm;
    "MPI_Win_allocate_shared" (bytes: isize, unit: Unit, info: Info, comm: Comm, base: Address, new: Address) comm;
}
interpose!("MPI_Win_create_dynamic", (info: Info, comm: Comm, new: Address), |native| count_window(1, native));
interpose!("MPI_Win_free", (window: Address), |native| count_window(-1, native));

/// A library buffer, unless the caller asks for memory of a special kind.
fn allocate(bytes: isize, info: Info) -> Option<*mut u8> {
    layer::running()?.teams.as_ref()?;
    let has = |key: &std::ffi::CStr| {
        let mut has = 0;
        // SAFETY: the key is a C string.
        unsafe { PMPI_Info_get_valuelen(info, key.as_ptr(), &mut 0, &mut has) };
        has != 0
    };
    let is_special =
        info != MPI.no_info && [c"mpi_minimum_memory_alignment", c"mpool_hints"].into_iter().any(has);
    if is_special { None } else { memory::allocate(bytes.try_into().ok()?) }
}

interpose!("MPI_Alloc_mem", (bytes: isize, info: Info, start: *mut *mut u8), |native| {
    match if start.is_null() { None } else { allocate(bytes, info) } {
        Some(buffer) => {
            start.write_unaligned(buffer);
            SUCCESS
        }
        None => {
            let code = native();
            if code == SUCCESS && !start.is_null() {
                memory::leave_to_mpi(start.read_unaligned());
            }
            code
        }
    }
});
interpose!("MPI_Free_mem", (start: *mut u8), |native| if memory::free(start) { SUCCESS } else { native() });
