//! The reduction kernels of outboard.
