//! What `outboard compare` saves, and all that is worked out from it. Nothing here measures.

mod chart;
mod page;
pub mod regression;
mod results;
mod series;
mod setup;
mod sheet;
mod store;
#[cfg(test)]
mod tests;
mod verdict;

pub use results::{BenchMode, Configuration, HostInfo, Measurement, PortInfo, SavedRun};
use series::Series;
pub use series::{Comparison, Spread};
pub use store::{Folder, load};
pub use verdict::summary;
