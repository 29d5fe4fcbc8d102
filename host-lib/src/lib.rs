//! Non-blocking collectives that a DPU runs while the host computes.
