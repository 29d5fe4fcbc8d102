//! Measuring collectives: a [`Case`] gives [`Samples`], and those give a [`Row`].
//!
//! Every rank of a job makes the same calls in the same order, and gets the same samples.

mod bar;
mod case;
mod cores;
mod group;
mod method;
mod operation;
mod row;
mod sizes;
mod work;

pub use bar::progress_bar;
pub use case::{Buffers, Case};
pub use cores::Division;
pub use group::{Group, choosing_like};
pub use method::{Method, Plan};
pub use row::{Figures, Row};
pub use sizes::Sizes;
