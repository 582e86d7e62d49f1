//! Owning wrappers over libibverbs and librdmacm. Teardown order follows from ownership.
#![allow(unsafe_code)]

mod adapter;
mod address;
mod cm;
mod completion;
mod device;
mod memory;
mod queue_pair;
mod recv_ring;
mod route;
mod send_ring;

use std::{ffi::c_int, ptr::NonNull, sync::Arc};

pub use adapter::Adapter;
pub use address::{AddressHandle, Destination};
pub use cm::{CmEvent, CmId, EventChannel};
pub use device::{Device, Limits, PortState, devices};
use nix::errno::Errno;
pub use queue_pair::{Attachment, QueuePair, Shape};
pub use recv_ring::{CountingRing, Datagram, RecvRing};
pub use route::Route;
pub use send_ring::{CHAIN, SendRing};

/// Every UD receive starts with this much routing header (ibv_post_recv(3)).
pub const GRH_BYTES: usize = 40;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation}: {}", std::io::Error::from_raw_os_error(*.errno))]
    Call { operation: &'static str, errno: i32 },
    #[error("a {operation} completed with \"{status}\"")]
    Completion { operation: &'static str, status: String },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Call { errno, .. } => Some(*errno),
            Self::Completion { .. } => None,
        }
    }

    fn last(operation: &'static str) -> Self {
        Self::Call { operation, errno: Errno::last_raw() }
    }
}

impl QueuePair {
    /// Makes a queue pair that is ready to send, with every receive posted, and attached to nothing.
    pub fn open(adapter: &Arc<Adapter>, shape: Shape) -> Result<(SendRing, RecvRing)> {
        let pair = Self::create(adapter, shape, shape.recv_depth)?;
        Ok((SendRing::new(pair.clone(), shape), RecvRing::new(pair, shape, shape.recv_depth)?))
    }

    /// The same with one buffer for all receives, so that the deepest queue fits any memlock limit.
    pub fn open_counting(adapter: &Arc<Adapter>, shape: Shape) -> Result<(SendRing, CountingRing)> {
        let pair = Self::create(adapter, shape, 1)?;
        Ok((SendRing::new(pair.clone(), shape), CountingRing::new(RecvRing::new(pair, shape, 1)?)))
    }
}

/// librdmacm returns -1 and sets errno; libibverbs mostly returns the errno itself.
fn check(operation: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::last(operation)),
        errno => Err(Error::Call { operation, errno: errno.abs() }),
    }
}

fn created<T>(operation: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::last(operation))
}

fn set_nonblocking(descriptor: c_int) -> Result<()> {
    // SAFETY: F_SETFL takes an integer and touches no memory.
    check("make a descriptor non-blocking", unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) })
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use rdma_sys::*;

    /// rdma-sys writes these structs by hand. The numbers are those of verbs.h and rdma_cma.h on LP64.
    #[test]
    fn hand_written_structs_have_the_c_layout() {
        assert_eq!((size_of::<ibv_send_wr>(), offset_of!(ibv_send_wr, send_flags)), (128, 32));
        assert_eq!(offset_of!(ibv_send_wr, wr), 40);
        assert_eq!((size_of::<ibv_wc>(), offset_of!(ibv_wc, byte_len), offset_of!(ibv_wc, slid)), (48, 20, 42));
        assert_eq!((size_of::<ibv_ah_attr>(), offset_of!(ibv_ah_attr, dlid)), (32, 24));
        assert_eq!((offset_of!(rdma_ud_param, ah_attr), offset_of!(rdma_ud_param, qkey)), (16, 52));
    }
}
