//! Tests RDMA multicast. This library serves the binary, its tests and the fuzzer; it is not a stable interface.

pub mod analysis;
pub mod cli;
pub mod commands;
pub mod datapath;
pub mod diagnosis;
pub mod fabric;
pub mod mad;
pub mod measure;
pub mod model;
pub mod protocol;
pub mod rdma;
pub mod report;
pub mod session;
