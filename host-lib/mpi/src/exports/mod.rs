//! The MPI calls that the layer takes over. Their safety conditions are the standard's.
//!
//! Each is defined under its `MPI_` name and under its `PMPI_` name. Open MPI's Fortran bindings and MPICH's `mpi_f08`
//! convert their arguments and then call the second, so Fortran needs no code here.
#![allow(unsafe_code)]

/// Defines a call. In its body, `$native()` passes it on to MPI unchanged.
macro_rules! interpose {
    ($name:expr, ($($argument:ident: $type:ty),*), |$native:ident| $body:expr) => {
        const _: () = {
            /// The application keeps the standard's rules for this call, which has these types.
            #[inline(never)]
            unsafe extern "C" fn body($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                #[allow(unused_unsafe)]
                unsafe {
                    let $native = move || $crate::library::native!($name $(, $type)*)($($argument),*);
                    $body
                }
            }

            #[unsafe(export_name = $name)]
            unsafe extern "C" fn call($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe { body($($argument),*) }
            }

            #[unsafe(export_name = concat!("P", $name))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe { body($($argument),*) }
            }
        };
    };
}

mod collectives;
mod completion;
mod dispatch;
mod setup;
