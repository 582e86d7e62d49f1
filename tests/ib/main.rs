//! The release binary on InfiniBand: a real OpenSM, simulated switches and the simulated adapter.
