//! Turns a failure into an MPI error code whose string is the message.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::{
    Comm, MPI, PMPI_Add_error_class, PMPI_Add_error_code, PMPI_Add_error_string, PMPI_Comm_call_errhandler,
    SUCCESS,
};
use crate::{layer, lock, print_message};

/// The longest error string that Open MPI accepts. MPICH accepts longer ones.
const MESSAGE_BYTES: usize = 255;
/// MPI never forgets a code, and MPICH has room for only so many. Later messages get `MPI_ERR_OTHER`.
const MOST_CODES: usize = 256;

/// Returns an MPI error code whose string is `message`. The code is in an error class of the layer's own, because MPICH
/// loses the string of a code in a predefined class. Each message is also printed the first time, because a fatal error
/// handler may not print it.
#[cold]
pub fn code_for(message: &str) -> c_int {
    static CODES: Mutex<Vec<(String, c_int)>> = Mutex::new(Vec::new());
    let codes = lock(&CODES);
    if let Some((_, code)) = codes.iter().find(|(known, _)| known == message) {
        return *code;
    }
    let has_room = codes.len() < MOST_CODES;
    drop(codes);
    print_message(format!("rank {} of MPI_COMM_WORLD: {message}", MPI.world.rank()));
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

/// Fails a call that the layer defines and the MPI library cannot take. Only a program that looks for the call at run
/// time can make it.
#[cold]
pub fn unavailable(name: &str) -> c_int {
    let message = format!("the program called {name}, which its MPI library does not have");
    if layer::running().is_some() {
        return MpiError { comm: MPI.world, code: code_for(&message) }.raise();
    }
    print_message(message);
    // No error code can be made yet, and in every known MPI this one is a predefined class.
    16
}

/// An error on its way to a communicator's handler.
#[derive(Clone, Copy)]
pub struct MpiError {
    pub comm: Comm,
    pub code: c_int,
}

impl MpiError {
    /// Calls the handler, which may call MPI or never return. So the caller must hold no lock.
    #[cold]
    pub fn raise(self) -> c_int {
        PMPI_Comm_call_errhandler(self.comm, self.code);
        self.code
    }
}

/// Calls the error handler if `result` is an error, and returns the MPI call's return code.
#[inline]
pub fn finish(result: Result<(), MpiError>) -> c_int {
    result.map_or_else(MpiError::raise, |()| SUCCESS)
}
