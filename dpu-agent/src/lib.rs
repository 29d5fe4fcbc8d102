//! The daemon that runs collectives for the ranks of its host.
