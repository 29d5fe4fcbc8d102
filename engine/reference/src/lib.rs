//! Plain collectives that outboard's results are checked against. No code is shared with the kernels
//! or the engine.
//!
//! [`outputs`] and [`outputs_v`] take every rank's input. A [`Case`] makes its own inputs with [`fill`],
//! and so can check any piece of one rank's output in a fixed amount of memory.

mod arithmetic;
mod case;
mod data;

pub use arithmetic::reduce;
pub use case::{Case, Mismatch, outputs, outputs_v};
pub use data::{fill, fill_at};
