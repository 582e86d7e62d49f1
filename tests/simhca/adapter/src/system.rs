//! The C library's view of the host: its name, its interfaces and its sysfs files.

use crate::host::{HOST, SETTINGS};
use crate::{require, status};
use libc::{c_char, c_int, c_uint, ifaddrs, mode_t, sockaddr_in};
use nix::sys::memfd::{MFdFlags, memfd_create};
use simhca::next;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

/// The IPoIB address, if the host has one.
pub fn own_address() -> Option<Ipv4Addr> {
    (!SETTINGS.no_ipoib).then(|| HOST.subnet.topology().address(HOST.index))
}

pub fn socket_address(address: Ipv4Addr) -> sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: address.to_bits().to_be() };
    sockaddr_in { sin_family: libc::AF_INET as u16, sin_port: 0, sin_addr, sin_zero: [0; 8] }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gethostname(name: *mut u8, room: usize) -> c_int {
    let text = format!("{}\0", SETTINGS.host);
    // SAFETY: the caller offers `room` bytes.
    unsafe { name.copy_from(text.as_ptr(), text.len().min(room)) };
    status(require(text.len() <= room, libc::ENAMETOOLONG))
}

#[repr(C)]
struct Interface {
    entry: ifaddrs,
    name: CString,
    address: sockaddr_in,
    netmask: sockaddr_in,
    next: Option<Box<Interface>>,
}

impl Interface {
    fn new(name: &str, address: Ipv4Addr, flags: c_int, next: Option<Box<Self>>) -> Box<Self> {
        let name = CString::new(name).unwrap_or_default();
        let entry = ifaddrs {
            ifa_next: next.as_ref().map_or(null_mut(), |next| (&raw const next.entry).cast_mut()),
            ifa_name: name.as_ptr().cast_mut(),
            ifa_flags: (flags | libc::IFF_UP) as c_uint,
            ifa_addr: null_mut(),
            ifa_netmask: null_mut(),
            ifa_ifu: null_mut(),
            ifa_data: null_mut(),
        };
        let (address, netmask) = (socket_address(address), socket_address(Ipv4Addr::new(255, 0, 0, 0)));
        let mut interface = Box::new(Self { entry, name, address, netmask, next });
        interface.entry.ifa_addr = (&raw mut interface.address).cast();
        interface.entry.ifa_netmask = (&raw mut interface.netmask).cast();
        interface
    }
}

#[unsafe(no_mangle)]
extern "C" fn getifaddrs(list: &mut *mut Interface) -> c_int {
    let running = if HOST.port().broadcast_qkey(SETTINGS.pkey).is_some() { libc::IFF_RUNNING } else { 0 };
    let ipoib = own_address()
        .map(|address| Interface::new(&SETTINGS.interface(), address, libc::IFF_MULTICAST | running, None));
    *list = Box::into_raw(Interface::new("lo", Ipv4Addr::LOCALHOST, libc::IFF_LOOPBACK | libc::IFF_RUNNING, ipoib));
    0
}

#[unsafe(no_mangle)]
extern "C" fn freeifaddrs(_list: Option<Box<Interface>>) {}

#[unsafe(no_mangle)]
extern "C" fn sleep(seconds: c_uint) -> c_uint {
    // SAFETY: it takes any number.
    if SETTINGS.no_sleep { 0 } else { unsafe { next!(sleep: fn(c_uint) -> c_uint)(seconds) } }
}

/// A file with the current text, if the path names one of this host's changing sysfs files.
fn open_live_file(path: &CStr) -> Option<File> {
    // Most paths fail this test, before anything that could itself open a file.
    let path = path.to_str().ok().filter(|path| path.contains("/class/infiniband/"))?;
    let name = std::path::Path::new(path).strip_prefix(HOST.lab.sysfs(&SETTINGS.host)).ok()?;
    let (_, text) =
        simhca::sysfs::live_files(HOST.port()).into_iter().find(|(live, _)| name == std::path::Path::new(live))?;
    let file = File::from(memfd_create("sysfs", MFdFlags::MFD_CLOEXEC).ok()?);
    file.write_all_at((text + "\n").as_bytes(), 0).ok()?;
    Some(file)
}

// These are variadic in C. Linux's calling conventions pass the mode as they would a fixed argument.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller passes a C string.
    match open_live_file(unsafe { CStr::from_ptr(path) }) {
        Some(file) => file.into_raw_fd(),
        // SAFETY: the caller's own arguments.
        None => unsafe { libc::openat(libc::AT_FDCWD, path, flags, mode) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: the caller's own arguments.
    unsafe { open64(path, flags, mode) }
}
