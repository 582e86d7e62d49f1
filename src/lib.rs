//! Tests RDMA multicast. This library serves the binary, its tests and the fuzzer; it is not a stable interface.

pub mod cli;
pub mod commands;
pub mod fabric;
pub mod mad;
pub mod model;
