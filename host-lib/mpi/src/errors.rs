//! Turns a failure into an MPI error code whose string is the message.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::{
    Comm, MPI, PMPI_Add_error_class, PMPI_Add_error_code, PMPI_Add_error_string, PMPI_Comm_call_errhandler,
    SUCCESS,
};
use crate::{lock, say};

/// Open MPI's limit, which is the lower.
const MESSAGE_BYTES: usize = 255;
/// MPI never forgets a code, and MPICH has room for only so many. Later messages get `MPI_ERR_OTHER`.
const MOST_CODES: usize = 256;

/// A code in a class of the layer's own, since MPICH loses the string of one in a predefined class.
/// A message is also printed the first time, since a fatal handler may not.
#[cold]
pub fn code_for(message: &str) -> c_int {
    static CODES: Mutex<Vec<(String, c_int)>> = Mutex::new(Vec::new());
    let codes = lock(&CODES);
    if let Some((_, code)) = codes.iter().find(|(known, _)| known == message) {
        return *code;
    }
    let has_room = codes.len() < MOST_CODES;
    drop(codes);
    say(format!("rank {} of MPI_COMM_WORLD: {message}", MPI.world.rank()));
    static CLASS: AtomicI32 = AtomicI32::new(0);
    let (mut class, mut code) = (CLASS.load(Relaxed), 0);
    if class == 0 && PMPI_Add_error_class(&mut class) == SUCCESS {
        // Two threads may make one each, which does no harm.
        CLASS.store(class, Relaxed);
    }
    if !has_room || class == 0 || PMPI_Add_error_code(class, &mut code) != SUCCESS {
        return MPI.err_other;
    }
    let text = format!("outboard: {message}");
    let text = CString::new(&text[..text.floor_char_boundary(MESSAGE_BYTES)]).unwrap_or_default();
    // SAFETY: the text is a C string.
    unsafe { PMPI_Add_error_string(code, text.as_ptr()) };
    lock(&CODES).push((message.into(), code));
    code
}

/// An error on its way to a communicator's handler.
#[derive(Clone, Copy)]
pub struct Failure {
    pub comm: Comm,
    pub code: c_int,
}

impl Failure {
    /// Calls the handler, which may call MPI or never return. So the caller must hold no lock.
    #[cold]
    pub fn raise(self) -> c_int {
        PMPI_Comm_call_errhandler(self.comm, self.code);
        self.code
    }
}

/// What a call returns for this result.
#[inline]
pub fn finish(result: Result<(), Failure>) -> c_int {
    result.map_or_else(Failure::raise, |()| SUCCESS)
}
