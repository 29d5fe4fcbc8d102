//! Measuring collectives: a [`BenchCase`] gives [`Samples`], and those give a [`Row`].
//!
//! Every rank of a job makes the same calls in the same order, and gets the same samples.

mod address;
mod bar;
mod case;
mod cores;
mod group;
mod method;
mod operation;
mod row;
mod sizes;
mod work;

pub use address::own_address;
pub use bar::progress_bar;
pub use case::{BenchCase, BufferKind};
pub use cores::CoreSplit;
pub use group::{BenchGroup, with_tuning_of};
pub use method::{MeasurePlan, Method};
pub use row::{Figures, Row};
pub use sizes::Sizes;
