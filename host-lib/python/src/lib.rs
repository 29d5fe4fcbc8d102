//! The extension module `outboard._native`. The typed Python code in `outboard/` is the interface; this module is
//! private.
//!
//! It keeps three promises for that code: nothing waits while it holds the GIL, Ctrl-C ends every wait, and whatever
//! owns a request's memory lives until the agent is done with it.

mod arguments;
mod buffer;
mod context;
mod errors;
mod exit;
mod interruptible;
mod request;
mod team;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::buffer::{Buffer, address_of};
    #[pymodule_export]
    use crate::context::{Context, init};
    #[pymodule_export]
    use crate::exit::wait_for_contexts;
    #[pymodule_export]
    use crate::request::{Request, wait_any};
    #[pymodule_export]
    use crate::team::Team;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
