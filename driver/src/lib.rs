//! The progress loop of outboard.
