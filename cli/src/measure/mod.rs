//! Measuring collectives: a [`Case`] gives [`Samples`], and those give a [`Row`].
//!
//! Every rank of a job makes the same calls in the same order, and gets the same samples.

mod case;
mod cores;
mod group;
mod method;
mod operation;
mod row;
mod sizes;
mod work;

pub use case::{Buffers, Case};
pub use group::Group;
pub use method::{Method, Plan};
pub use row::{Figures, Row};
pub use sizes::Sizes;
