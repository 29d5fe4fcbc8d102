//! The calls that start MPI, make communicators and allocate memory.

use std::ffi::{c_int, c_void};

use crate::abi::{Comm, Group, Info, MPI, PMPI_Info_get_valuelen, SUCCESS};
use crate::teams::Need;
use crate::{layer, library, memory};

fn init(native: impl FnOnce() -> c_int) -> c_int {
    library::refuse_another_mpi();
    let code = native();
    if code == SUCCESS {
        layer::start();
    }
    code
}

interpose!("MPI_Init", (argc: *mut c_int, argv: *mut c_void), |native| init(native));
interpose!("MPI_Init_thread", (argc: *mut c_int, argv: *mut c_void, wanted: c_int, given: *mut c_int), |native| init(native));

fn create_team(comm: Comm) {
    if let Some(layer) = layer::running()
        && let Some(teams) = &layer.teams
        && let Some(new) = layer.communicators.register_new(comm)
    {
        layer.communicators.create_team(&new, teams, Need::Speculative);
    }
}

/// Defines blocking calls whose last argument receives a new communicator.
macro_rules! constructors {
    ($($name:literal ($($argument:ident: $type:ty),*);)*) => {$(
        interpose!($name, ($($argument: $type,)* new: *mut Comm), |native| {
            let code = native();
            if code == SUCCESS {
                create_team(*new);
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
