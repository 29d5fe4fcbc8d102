//! What `outboard compare` saves, and all that is worked out from it. Nothing here measures.

mod chart;
mod offload_times;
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

pub use offload_times::OffloadTimes;
pub use page::document;
pub use results::{BenchMode, Configuration, HostInfo, Measurement, PortInfo, SavedRun};
use series::Series;
pub use series::{Comparison, Spread, Unit};
pub use setup::load_warning;
pub use store::{Folder, load};
pub use verdict::summary;
