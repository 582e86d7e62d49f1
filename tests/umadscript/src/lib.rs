//! A preloaded stand-in for libibumad. It answers every request at once with seeded random bytes, so that two
//! programs can be fed the same replies. ibsim cannot do that: it answers congestion queries with zeros.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SCRIPT_SEED` | Chooses the node and its replies |
//! | `SCRIPT_NODE` | `switch` (the default) or `adapter` |
//! | `SCRIPT_FAULT` | See `node::answer`; also `no-access`, `no-smp` and `no-port` |
//! | `SCRIPT_LOG` | A file that gets a line for each port opened and each request |
//!
//! # Safety
//! Each function has the contract of its namesake in `umad.h`.
#![allow(clippy::missing_safety_doc)]

mod node;

use std::{
    collections::VecDeque,
    ffi::{CStr, c_char, c_int, c_void},
    fs::OpenOptions,
    io::Write,
    sync::Mutex,
};

/// `sizeof(struct ib_user_mad)`, and the offsets of its status and address.
const HEADER: usize = 64;
const STATUS: usize = 4;
const ADDRESS: usize = 20;

/// Each reply, with its `umad_status`.
static QUEUE: Mutex<VecDeque<(c_int, Vec<u8>)>> = Mutex::new(VecDeque::new());
static PKEYS: [u16; 1] = [0xffff];

fn setting(name: &str) -> String {
    std::env::var(format!("SCRIPT_{name}")).unwrap_or_default()
}

fn log(line: &str) {
    if let Ok(mut file) = OpenOptions::new().append(true).create(true).open(setting("LOG")) {
        writeln!(file, "{line}").expect("the log can be written");
    }
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: the pointer is to this thread's errno.
    unsafe { *libc::__errno_location() = errno };
    -errno
}

unsafe fn bytes<'a>(start: *mut c_void, length: usize) -> &'a mut [u8] {
    // SAFETY: each caller passes a buffer of at least that length.
    unsafe { std::slice::from_raw_parts_mut(start.cast(), length) }
}

/// The port that libibumad would choose.
unsafe fn resolve(name: *const c_char, port: c_int) -> (String, c_int) {
    // SAFETY: a name that is not null is a C string.
    let name = if name.is_null() { c"script0" } else { unsafe { CStr::from_ptr(name) } };
    (name.to_string_lossy().into_owned(), port.max(1))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_get_port(name: *const c_char, port: c_int, described: *mut c_void) -> c_int {
    if setting("FAULT") == "no-port" {
        return fail(libc::ENODEV);
    }
    // SAFETY: `umad_port_t` has 112 bytes.
    let ((name, port), out) = unsafe { (resolve(name, port), bytes(described, 112)) };
    out.fill(0);
    let mut put = |at: usize, value: &[u8]| out[at..at + value.len()].copy_from_slice(value);
    put(0, name.as_bytes());
    // The port, its LID and LMC, the SM's LID and SL, and the logical and physical states.
    put(20, &[port, 7, 0, 1, 2, 4, 5].map(c_int::to_ne_bytes).concat());
    put(56, &0xfe80_0000_0000_0000_0000_0000_0010_0007_u128.to_be_bytes());
    put(72, &1_u32.to_ne_bytes());
    put(80, &(PKEYS.as_ptr() as usize).to_ne_bytes());
    put(88, b"InfiniBand");
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn umad_release_port(_: *mut c_void) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_open_port(name: *const c_char, port: c_int) -> c_int {
    // SAFETY: the caller's contract.
    log(&format!("open {:?}", unsafe { resolve(name, port) }));
    if setting("FAULT") == "no-access" { fail(libc::EIO) } else { 1000 }
}

#[unsafe(no_mangle)]
pub extern "C" fn umad_close_port(_: c_int) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn umad_register(_: c_int, class: c_int, _: c_int, rmpp_version: u8, _: *mut c_void) -> c_int {
    assert_eq!(rmpp_version == 1, class == 0x03, "the SA's agent, and no other, needs RMPP");
    if class & 0x7f == 0x01 && setting("FAULT") == "no-smp" { fail(libc::EPERM) } else { class }
}

#[unsafe(no_mangle)]
pub extern "C" fn umad_unregister(_: c_int, _: c_int) -> c_int {
    0
}

/// The real functions use a shorter header, without a P_Key index, until they have opened a port themselves.
#[unsafe(no_mangle)]
pub extern "C" fn umad_size() -> usize {
    HEADER
}

#[unsafe(no_mangle)]
pub extern "C" fn umad_get_mad(umad: *mut c_void) -> *mut c_void {
    umad.wrapping_byte_add(HEADER)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_set_pkey(umad: *mut c_void, index: c_int) -> c_int {
    // SAFETY: the buffer starts with a header.
    let header = unsafe { bytes(umad, HEADER) };
    header[56..58].copy_from_slice(&(index as u16).to_ne_bytes());
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_send(_: c_int, _: c_int, umad: *mut c_void, length: c_int, ms: c_int, _: c_int) -> c_int {
    assert!(ms > 0, "without a timeout the kernel discards the reply");
    // SAFETY: the buffer holds a header and `length` bytes.
    let (header, request) = unsafe { bytes(umad, HEADER + length as usize) }.split_at(HEADER);
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    // The transaction ID is the one part that is left out.
    log(&format!("to {} send {} {}", hex(&header[ADDRESS..]), hex(&request[..8]), hex(&request[16..])));
    let lid = u16::from_be_bytes([header[ADDRESS + 8], header[ADDRESS + 9]]);
    let reply = node::answer(lid, request).map_or((libc::ETIMEDOUT, request[..24].to_vec()), |reply| (0, reply));
    QUEUE.lock().expect("no thread panicked").push_back(reply);
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umad_recv(_: c_int, umad: *mut c_void, length: &mut c_int, _: c_int) -> c_int {
    let mut queue = QUEUE.lock().expect("no thread panicked");
    let Some((status, reply)) = queue.pop_front() else { return fail(libc::ETIMEDOUT) };
    // As the kernel does, keep a message that does not fit, and say how long it is.
    if std::mem::replace(length, reply.len() as c_int) < reply.len() as c_int {
        queue.push_front((status, reply));
        return fail(libc::ENOSPC);
    }
    // SAFETY: the buffer holds a header and at least the reply.
    let (header, message) = unsafe { bytes(umad, HEADER + reply.len()) }.split_at_mut(HEADER);
    header.fill(0);
    header[STATUS..STATUS + 4].copy_from_slice(&status.to_ne_bytes());
    message.copy_from_slice(&reply);
    0
}
