//! The schedules and the progress state machine of outboard.
