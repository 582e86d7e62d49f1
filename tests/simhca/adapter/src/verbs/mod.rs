//! libibverbs, for unreliable datagrams.

pub mod cq;
pub mod device;
mod engine;
pub mod memory;
pub mod qp;
mod receive;
mod send;
mod send_builder;
