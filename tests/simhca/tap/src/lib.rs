//! Preloaded into ibsim, it mirrors port states and switch tables as ibsim answers the SM, and
//! hands the answers to relayed MADs to the fabric process. Preloaded into OpenSM, it saves the
//! SA replies that are too long for ibsim.

mod backlog;
mod mirror;
mod timeouts;

use backlog::{Backlog, Packet};
use libc::{c_int, c_void, size_t, sockaddr, socklen_t, ssize_t};
use mirror::Mirror;
use simhca::mad::{self, control, packet};
use simhca::next;
use simhca::paths::Lab;
use std::sync::{LazyLock, Mutex};

/// `None` outside ibsim, and while the mirror's own calls pass through.
fn with_mirror<T>(act: impl FnOnce(&mut Mirror) -> T) -> Option<T> {
    static MIRROR: LazyLock<Option<Mutex<Mirror>>> = LazyLock::new(|| {
        let lab = std::env::var_os("SIMHCA_TAP").and(Lab::from_environment())?;
        Some(Mutex::new(Mirror::open(&lab).expect("the lab is running")))
    });
    Some(act(&mut *MIRROR.as_ref()?.try_lock().ok()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, size: size_t) -> ssize_t {
    // SAFETY: the caller's own arguments.
    let count = unsafe { next!(read: fn(c_int, *mut c_void, size_t) -> ssize_t)(fd, buffer, size) };
    if count == packet::SIZE as ssize_t {
        // SAFETY: that many bytes were just read.
        with_mirror(|mirror| mirror.request(fd, unsafe { &*buffer.cast() }));
    }
    count
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, buffer: *const c_void, size: size_t) -> ssize_t {
    // SAFETY: the callers below pass `size` readable bytes.
    let pass_on = |bytes| unsafe { next!(write: fn(c_int, *const c_void, size_t) -> ssize_t)(fd, bytes, size) };
    let tapped = (size == packet::SIZE).then(|| {
        with_mirror(|mirror| {
            // SAFETY: the caller offers this many bytes.
            let mut packet: Packet = unsafe { *buffer.cast() };
            if mirror.take(&mut packet) || mirror.hold(fd, &packet) {
                return size as ssize_t;
            }
            timeouts::watch(mirror.source, packet);
            if mirror.backlogs.get(&fd).is_none_or(Backlog::is_empty) {
                let written = pass_on(packet.as_ptr().cast());
                if !backlog::is_full(written) {
                    return written;
                }
            }
            mirror.backlogs.entry(fd).or_insert_with(|| Backlog::new(fd)).push(packet);
            size as ssize_t
        })
    });
    tapped.flatten().unwrap_or_else(|| pass_on(buffer))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendto(
    fd: c_int,
    buffer: *const c_void,
    size: size_t,
    flags: c_int,
    to: *const sockaddr,
    to_size: socklen_t,
) -> ssize_t {
    if size == control::SIZE {
        // SAFETY: the caller offers this many bytes.
        with_mirror(|mirror| mirror.control_answer(unsafe { &*buffer.cast::<[u8; control::SIZE]>() }));
    }
    let real = next!(sendto: fn(c_int, *const c_void, size_t, c_int, *const sockaddr, socklen_t) -> ssize_t);
    // SAFETY: the caller's own arguments.
    unsafe { real(fd, buffer, size, flags, to, to_size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_send(
    port: c_int,
    agent: c_int,
    umad: *mut c_void,
    length: c_int,
    timeout: c_int,
    retries: c_int,
) -> c_int {
    if length > mad::SIZE as c_int {
        let find_mad = next!(umad_get_mad: fn(*mut c_void) -> *const u8);
        // SAFETY: the caller offers a umad buffer with a MAD of this length.
        let reply = unsafe { std::slice::from_raw_parts(find_mad(umad), length as usize) };
        if let Some((lab, transaction)) = Lab::from_environment().zip(mad::relayed_transaction(reply)) {
            // A cut table must never arrive without its whole. The rename keeps a repeat from showing in part.
            let draft = lab.0.join(format!("draft-{transaction}-{umad:p}"));
            if std::fs::write(&draft, reply).and_then(|()| std::fs::rename(draft, lab.long_reply(transaction))).is_err()
            {
                return -libc::EIO;
            }
        }
    }
    let real = next!(umad_send: fn(c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int);
    // SAFETY: the caller's own arguments.
    unsafe { real(port, agent, umad, length, timeout, retries) }
}
