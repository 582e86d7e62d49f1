//! libibumad's description of the adapter and its port, which it would read from sysfs.

use crate::host::{HOST, SETTINGS};
use crate::{Errno, c_text, require};
use libc::{c_char, c_int, c_uint};
use simhca::subnet::PKEYS;
use simhca::sysfs;
use simhca::topology::node_guid;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

type Name = [c_char; 20];

/// In the capability mask: the port takes no SMPs from its host.
const SM_DISABLED: u32 = 1 << 10;

/// `umad_port_t`
#[repr(C)]
struct Port {
    ca_name: Name,
    number: c_int,
    base_lid: c_uint,
    lmc: c_uint,
    sm_lid: c_uint,
    sm_sl: c_uint,
    state: c_uint,
    physical_state: c_uint,
    rate_gbps: c_uint,
    capabilities: u32,
    gid_prefix: u64,
    guid: u64,
    pkey_count: c_uint,
    pkeys: Option<Box<[u16; PKEYS]>>,
    link_layer: Name,
}

/// `umad_ca_t`
#[repr(C)]
struct Adapter {
    name: Name,
    node_type: c_uint,
    port_count: c_int,
    firmware: Name,
    model: [c_char; 40],
    hardware: Name,
    node_guid: u64,
    system_guid: u64,
    ports: [Option<Box<Port>>; 10],
}

/// `struct umad_device_node`
#[repr(C)]
struct DeviceNode {
    next: Option<Box<DeviceNode>>,
    name: *const c_char,
}

/// Checks a caller's choice of adapter and port, where null and 0 mean any.
///
/// # Safety
/// The name must be null or a C string.
pub unsafe fn choose(name: *const c_char, port: c_int) -> Result<(), Errno> {
    // SAFETY: as the caller promises.
    require(name.is_null() || unsafe { CStr::from_ptr(name) }.to_bytes() == sysfs::DEVICE.as_bytes(), libc::ENODEV)?;
    require(matches!(port, 0 | 1), libc::EINVAL)
}

fn describe_port() -> Port {
    let port = HOST.port();
    Port {
        ca_name: c_text(sysfs::DEVICE),
        number: 1,
        base_lid: port.lid.load(Relaxed).into(),
        lmc: 0,
        sm_lid: port.sm_lid.load(Relaxed).into(),
        sm_sl: port.sm_sl.load(Relaxed).into(),
        state: port.state.load(Relaxed).into(),
        physical_state: port.physical_state().into(),
        rate_gbps: port.rate_mbps() / 1000,
        capabilities: (port.capabilities.load(Relaxed) | if SETTINGS.no_smp { SM_DISABLED } else { 0 }).to_be(),
        gid_prefix: (0xfe80_u64 << 48).to_be(),
        guid: (node_guid(HOST.index) + 1).to_be(),
        pkey_count: PKEYS as c_uint,
        pkeys: Some(Box::new(port.pkeys.each_ref().map(|pkey| pkey.load(Relaxed)))),
        link_layer: c_text("InfiniBand"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_port(name: *const c_char, number: c_int, out: &mut MaybeUninit<Port>) -> c_int {
    // SAFETY: the caller passes a name or null.
    unsafe { choose(name, number) }.map(|()| out.write(describe_port())).map_or_else(|errno| -errno, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn umad_release_port(port: &mut Port) -> c_int {
    port.pkeys = None;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umad_get_ca(name: *const c_char, out: &mut MaybeUninit<Adapter>) -> c_int {
    // SAFETY: the caller passes a name or null.
    if let Err(errno) = unsafe { choose(name, 0) } {
        return -errno;
    }
    let guid = node_guid(HOST.index).to_be();
    out.write(Adapter {
        name: c_text(sysfs::DEVICE),
        node_type: 1,
        port_count: 1,
        firmware: c_text(sysfs::FIRMWARE),
        model: c_text(sysfs::MODEL),
        hardware: c_text("0"),
        node_guid: guid,
        system_guid: guid,
        ports: std::array::from_fn(|number| (number == 1).then(|| Box::new(describe_port()))),
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_release_ca(adapter: &mut Adapter) -> c_int {
    adapter.ports = Default::default();
    0
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_cas_names(first: &mut Name, room: c_int) -> c_int {
    if room > 0 {
        *first = c_text(sysfs::DEVICE);
    }
    room.clamp(0, 1)
}

#[unsafe(no_mangle)]
extern "C" fn umad_get_ca_device_list() -> Box<DeviceNode> {
    static NAME: std::sync::LazyLock<Name> = std::sync::LazyLock::new(|| c_text(sysfs::DEVICE));
    Box::new(DeviceNode { next: None, name: NAME.as_ptr() })
}

#[unsafe(no_mangle)]
extern "C" fn umad_free_ca_device_list(_list: Option<Box<DeviceNode>>) {}
