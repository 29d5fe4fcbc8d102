//! Passes a large-count call to an MPI library that has only the form with `int` counts.
//!
//! The layer defines the large-count calls whatever the library is. A program that is built for several libraries, as
//! the mpi4py on PyPI is, takes that to mean that this library has them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use crate::abi::{Comm, Datatype, Handles, Info, Operator, Request, SUCCESS};
use crate::{errors, lock};

/// The narrowed arrays of calls that made a request, which MPI may read until that request is freed. An entry is
/// dropped when MPI gives its handle to another such call.
static KEPT_ARRAYS: Mutex<BTreeMap<Request, Vec<Vec<c_int>>>> = Mutex::new(BTreeMap::new());

pub struct NarrowedCall {
    name: &'static str,
    comm: Comm,
    arrays: Vec<Vec<c_int>>,
    request: Option<Handles<Request>>,
}

impl NarrowedCall {
    /// Runs `call`, which narrows the arguments and returns MPI's code, or `None` if MPI cannot take the call.
    ///
    /// # Safety
    /// The arguments that `call` narrows must be those of the call `name`.
    #[cold]
    pub unsafe fn run(
        name: &'static str,
        comm: Comm,
        call: impl FnOnce(&mut Self) -> Option<c_int>,
    ) -> c_int {
        let mut narrowed = Self { name, comm, arrays: Vec::new(), request: None };
        let Some(code) = call(&mut narrowed) else { return errors::unavailable(&format!("{name}_c")) };
        if let Some(request) = narrowed.request.filter(|_| code == SUCCESS && !narrowed.arrays.is_empty()) {
            // SAFETY: MPI has just written the request.
            lock(&KEPT_ARRAYS).insert(unsafe { request.get(0) }, narrowed.arrays);
        }
        code
    }

    fn array_length(&self) -> usize {
        let is_for_own_group = self.name.contains("educe_scatter") || !self.comm.is_inter();
        if is_for_own_group { self.comm.size() } else { self.comm.remote_size() }
    }
}

/// An argument of a large-count call.
pub trait Narrow {
    /// Its type in the call with `int` counts.
    type Narrowed;

    /// Returns `None` if a value does not fit.
    ///
    /// # Safety
    /// An array must be null or have an entry for each rank.
    unsafe fn narrow(self, call: &mut NarrowedCall) -> Option<Self::Narrowed>;
}

impl Narrow for i64 {
    type Narrowed = c_int;

    unsafe fn narrow(self, _: &mut NarrowedCall) -> Option<c_int> {
        self.try_into().ok()
    }
}

impl Narrow for *const i64 {
    type Narrowed = *const c_int;

    unsafe fn narrow(self, call: &mut NarrowedCall) -> Option<*const c_int> {
        if self.is_null() {
            return Some(std::ptr::null());
        }
        // SAFETY: the caller's promise.
        let wide = unsafe { std::slice::from_raw_parts(self, call.array_length()) };
        call.arrays.push(wide.iter().map(|&entry| entry.try_into().ok()).collect::<Option<_>>()?);
        call.arrays.last().map(|array| array.as_ptr())
    }
}

impl Narrow for Handles<Request> {
    type Narrowed = Self;

    unsafe fn narrow(self, call: &mut NarrowedCall) -> Option<Self> {
        call.request = Some(self);
        Some(self)
    }
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Narrow for $type {
            type Narrowed = Self;

            unsafe fn narrow(self, _: &mut NarrowedCall) -> Option<Self> {
                Some(self)
            }
        }
    )*};
}
unchanged!(c_int, isize, *mut u8, Comm, Datatype, Handles<Datatype>, Info, Operator);
