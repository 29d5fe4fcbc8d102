//! The project's checks, lab and builds.

fn main() {}
