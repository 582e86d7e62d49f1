//! A simulated InfiniBand adapter. `on` preloads it, and it takes the place of the calls into
//! libibverbs, librdmacm and libibumad that reach the kernel or the hardware.
//!
//! The exported functions take references where the C interface demands a valid pointer. Each
//! object starts with the C struct that the program sees, so one pointer serves both.

mod cm;
mod cm_multicast;
mod host;
mod system;
mod umad;
mod umad_ports;
mod verbs;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

type Errno = libc::c_int;

fn set_errno(errno: Errno) {
    nix::errno::Errno::set_raw(errno);
}

fn errno_of(error: std::io::Error) -> Errno {
    error.raw_os_error().unwrap_or(libc::EIO)
}

/// The convention of calls that return 0 or -1.
fn status(outcome: Result<(), Errno>) -> libc::c_int {
    outcome.map_err(set_errno).map_or(-1, |()| 0)
}

/// The convention of calls that return an object or null.
fn object<T>(outcome: Result<T, Errno>) -> Option<T> {
    outcome.map_err(set_errno).ok()
}

fn require(condition: bool, errno: Errno) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(errno) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A C struct for which all zeros is valid.
trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: implemented only for structs of integers, raw pointers and optional functions.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($name:ident),*) => { $(impl Plain for rdma_sys::$name {})* };
}

plain!(ibv_ah_attr, ibv_cq, ibv_device, ibv_device_attr, ibv_port_attr, ibv_qp_attr, ibv_qp_ex, ibv_qp_init_attr_ex);
plain!(ibv_wc, rdma_cm_event, rdma_cm_id, verbs_context);

/// Text in a C array, cut to leave room for the NUL.
fn c_text<const N: usize>(text: &str) -> [libc::c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as libc::c_char))
}

/// Blocks as the real libraries do until a program has acknowledged its events.
fn wait_for_acknowledgement(done: impl Fn() -> bool) {
    while !done() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
