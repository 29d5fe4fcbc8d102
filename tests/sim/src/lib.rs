//! Runs outboard's engine on a virtual clock.
