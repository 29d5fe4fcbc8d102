//! The MPI calls that the layer takes over. Their safety conditions are the standard's.
//!
//! Each is defined under its `MPI_` name and under its `PMPI_` name. Open MPI's Fortran bindings and MPICH's `mpi_f08`
//! convert their arguments and then call the second, so Fortran needs no code here. A profiler that the program is
//! linked to comes after the layer in the loader's search. So the `MPI_` name hands the call to such a profiler, which
//! hands it back through the `PMPI_` name.
#![allow(unsafe_code)]

/// Defines a call. In its body, `$native()` passes it on to MPI unchanged. If this MPI lacks the call, `$native()`
/// evaluates the expression after `else` instead, or fails.
macro_rules! interpose {
    ($name:expr, $arguments:tt, |$native:ident| $body:expr) => {
        interpose!($name, $arguments, else $crate::errors::unavailable($name), |$native| $body);
    };
    ($name:expr, ($($argument:ident: $type:ty),*), else $fallback:expr, |$native:ident| $body:expr) => {
        const _: () = {
            /// The application keeps the standard's rules for this call, which has these types.
            #[inline(never)]
            unsafe extern "C" fn body($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                #[allow(unused_unsafe)]
                unsafe {
                    let $native = move || match $crate::library::function!(concat!("P", $name) $(, $type)*) {
                        Some(function) => function($($argument),*),
                        None => $fallback,
                    };
                    $body
                }
            }

            #[unsafe(export_name = $name)]
            unsafe extern "C" fn call($($argument: $type),*) -> std::ffi::c_int {
                static PROFILER: $crate::library::Symbol = $crate::library::Symbol::new();
                type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
                let profiler = PROFILER.get_or_find(|| $crate::library::find_profiler($name));
                // SAFETY: as above, and a profiler's function has the type of the call whose name it has.
                unsafe { std::mem::transmute::<usize, Option<Function>>(profiler).unwrap_or(body)($($argument),*) }
            }

            #[unsafe(export_name = concat!("P", $name))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe { body($($argument),*) }
            }
        };
    };
}

/// Defines the large-count form of a call on `$comm`. Where this MPI lacks it, the call goes to `$name` itself.
macro_rules! interpose_large {
    ($name:expr, ($($argument:ident: $type:ty),*), $comm:ident, |$native:ident| $body:expr) => {
        interpose!(concat!($name, "_c"), ($($argument: $type),*), else {
            use $crate::exports::narrowing::{Narrow, NarrowedCall};
            let function = $crate::library::function!(concat!("P", $name) $(, <$type as Narrow>::Narrowed)*);
            NarrowedCall::run($name, $comm, |call| Some(function?($($argument.narrow(call)?),*)))
        }, |$native| $body);
    };
}

mod batch;
mod collectives;
mod completion;
mod dispatch;
mod narrowing;
mod setup;
