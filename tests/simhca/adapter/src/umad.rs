//! libibumad's sending and receiving. The calls that only fill in an address stay the real ones.

use crate::host::{HOST, SETTINGS};
use crate::{Errno, errno_of, lock, require, set_errno, umad_ports};
use libc::{c_char, c_int, c_void};
use simhca::link::Link;
use simhca::mad;
use simhca::message::{IncomingMad, Notice, OutgoingMad, Request};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const MAX_AGENTS: usize = 32;
/// The kernel needs the common header and the RMPP header.
const SHORTEST_MAD: usize = 36;

/// `ib_user_mad_t`
#[repr(C)]
#[derive(Default)]
struct Header {
    agent: u32,
    status: u32,
    timeout_ms: u32,
    retries: u32,
    length: u32,
    qpn: u32,
    qkey: u32,
    lid: u16,
    sl_and_grh: [u8; 26],
    pkey_index: u16,
    reserved: [u8; 6],
}

const _: () = assert!(size_of::<Header>() == 64);

#[derive(Clone, Copy)]
struct Agent {
    rmpp: bool,
}

struct Port {
    link: Link,
    agents: Mutex<[Option<Agent>; MAX_AGENTS]>,
    /// A reply that did not fit the caller's buffer, and so is still queued.
    held: Mutex<Option<IncomingMad>>,
}

/// By descriptor.
static PORTS: Mutex<BTreeMap<c_int, Arc<Port>>> = Mutex::new(BTreeMap::new());
/// libibumad's header gains its P_Key field only once a port has been opened.
static OPENED: AtomicBool = AtomicBool::new(false);

fn with_port(fd: c_int, act: impl FnOnce(&Port) -> Result<c_int, Errno>) -> c_int {
    let port = lock(&PORTS).get(&fd).cloned();
    port.ok_or(libc::EBADF).and_then(|port| act(&port)).unwrap_or_else(|errno| {
        set_errno(errno);
        -errno
    })
}

#[unsafe(no_mangle)]
extern "C" fn umad_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_open_port(name: *const c_char, number: c_int) -> c_int {
    // SAFETY: the caller passes a name or null.
    if let Err(errno) = unsafe { umad_ports::choose(name, number) } {
        return -errno;
    }
    match require(!SETTINGS.no_umad, libc::EACCES).and_then(|()| HOST.connect(false)) {
        Ok(link) => {
            let fd = link.fd();
            lock(&PORTS).insert(fd, Arc::new(Port { link, agents: Mutex::default(), held: Mutex::default() }));
            OPENED.store(true, Relaxed);
            fd
        }
        // Only errno tells why the device could not be opened.
        Err(errno) => {
            set_errno(errno);
            -libc::EIO
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn umad_close_port(fd: c_int) -> c_int {
    lock(&PORTS).remove(&fd);
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_size() -> usize {
    size_of::<Header>() - if OPENED.load(Relaxed) { 0 } else { 8 }
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_mad(umad: *mut u8) -> *mut u8 {
    umad.wrapping_add(umad_size())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_set_pkey(umad: *mut Header, index: c_int) -> c_int {
    if OPENED.load(Relaxed) {
        // SAFETY: the caller passes a umad buffer.
        unsafe { (&raw mut (*umad).pkey_index).write_unaligned(index as u16) };
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_pkey(umad: *const Header) -> c_int {
    // SAFETY: the caller passes a umad buffer.
    if OPENED.load(Relaxed) { unsafe { umad.read_unaligned() }.pkey_index.into() } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn umad_register(
    fd: c_int,
    class: c_int,
    _version: c_int,
    rmpp_version: u8,
    _methods: *const c_void,
) -> c_int {
    let agent = with_port(fd, |port| {
        require(!(SETTINGS.no_smp && mad::is_smp(class as u8)), libc::EPROTONOSUPPORT)?;
        let mut agents = lock(&port.agents);
        let free = agents.iter().position(Option::is_none).ok_or(libc::ENOMEM)?;
        agents[free] = Some(Agent { rmpp: rmpp_version != 0 });
        Ok(free as c_int)
    });
    if agent < 0 { -libc::EPERM } else { agent }
}

#[unsafe(no_mangle)]
extern "C" fn umad_register_oui(
    fd: c_int,
    class: c_int,
    rmpp_version: u8,
    _oui: *const u8,
    methods: *const c_void,
) -> c_int {
    umad_register(fd, class, 1, rmpp_version, methods)
}

#[unsafe(no_mangle)]
extern "C" fn umad_unregister(fd: c_int, agent: c_int) -> c_int {
    with_port(fd, |port| {
        lock(&port.agents).get_mut(agent as usize).and_then(Option::take).map(|_| 0).ok_or(libc::EINVAL)
    })
    .max(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_send(
    fd: c_int,
    agent: c_int,
    umad: *mut Header,
    length: c_int,
    timeout_ms: c_int,
    retries: c_int,
) -> c_int {
    let sent = with_port(fd, |port| {
        let Agent { rmpp } = lock(&port.agents).get(agent as usize).copied().flatten().ok_or(libc::EINVAL)?;
        require((SHORTEST_MAD..=mad::SIZE).contains(&(length as usize)), libc::EINVAL)?;
        // SAFETY: the caller passes a header and a MAD of this length.
        let (header, bytes) =
            unsafe { (umad.read_unaligned(), std::slice::from_raw_parts(umad.add(1).cast(), length as usize)) };
        let request = OutgoingMad {
            agent: agent as u32,
            rmpp,
            timeout_ms: timeout_ms as u32,
            retries: retries as u32,
            lid: u16::from_be(header.lid),
            qpn: u32::from_be(header.qpn),
            qkey: u32::from_be(header.qkey),
            pkey_index: header.pkey_index,
            bytes: bytes.to_vec(),
        };
        port.link.send(&Request::Mad(request)).map(|()| 0).map_err(errno_of)
    });
    if sent < 0 { -libc::EIO } else { 0 }
}

/// A negative timeout waits for ever.
fn patience(timeout_ms: c_int) -> Option<Duration> {
    u64::try_from(timeout_ms).ok().map(Duration::from_millis)
}

impl Port {
    fn next_reply(&self, timeout_ms: c_int) -> Result<IncomingMad, Errno> {
        if let Some(reply) = lock(&self.held).take() {
            return Ok(reply);
        }
        match self.link.receive(patience(timeout_ms)).map_err(errno_of) {
            Ok(Notice::Mad(reply)) => Ok(reply),
            Ok(_) => Err(libc::EIO),
            Err(libc::EAGAIN) if timeout_ms != 0 => Err(libc::ETIMEDOUT),
            Err(errno) => Err(errno),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn umad_poll(fd: c_int, timeout_ms: c_int) -> c_int {
    with_port(fd, |port| {
        let held = lock(&port.held).is_some();
        require(held || port.link.is_readable(patience(timeout_ms)).map_err(errno_of)?, libc::ETIMEDOUT).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_recv(fd: c_int, umad: *mut Header, length: &mut c_int, timeout_ms: c_int) -> c_int {
    with_port(fd, |port| {
        let reply = port.next_reply(timeout_ms)?;
        let room = (*length).max(0) as usize;
        if room < reply.bytes.len().min(mad::SIZE) {
            *lock(&port.held) = Some(reply);
            return Err(libc::EINVAL);
        }
        let header = Header {
            agent: reply.agent,
            status: reply.status as u32,
            length: (size_of::<Header>() + reply.bytes.len()) as u32,
            qpn: reply.qpn.to_be(),
            lid: reply.lid.to_be(),
            pkey_index: reply.pkey_index,
            ..Header::default()
        };
        let fits = reply.bytes.len() <= room;
        // SAFETY: the caller offers a header and `room` bytes, which is at least a first segment.
        unsafe {
            umad.write_unaligned(header);
            umad.add(1).cast::<u8>().copy_from(reply.bytes.as_ptr(), if fits { reply.bytes.len() } else { mad::SIZE });
        }
        *length = reply.bytes.len() as c_int;
        if fits {
            return Ok(reply.agent as c_int);
        }
        *lock(&port.held) = Some(reply);
        Err(libc::ENOSPC)
    })
}
