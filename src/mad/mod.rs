//! InfiniBand management datagrams (MADs): their layouts, and a blocking client over libibumad.
//!
//! Layouts were checked against rdma-core's `libibmad/fields.c` and OpenSM's `include/iba/ib_types.h`.

pub mod class_port_info;
mod client;
pub mod congestion;
pub mod field;
pub mod link_record;
pub mod mc_member_record;
pub mod node_record;
mod packet;
pub mod path_record;
pub mod port_counters;
pub mod sa;
#[cfg(test)]
pub mod script;
pub mod smp;
#[cfg(test)]
mod tests;
mod transport;
pub mod umad;

pub use client::{Client, MadError, Patience};
pub use packet::{Class, Mad, Method};
pub use transport::{Incoming, MadAddress, Transport, UmadState};

pub use crate::model::MadStatus;
