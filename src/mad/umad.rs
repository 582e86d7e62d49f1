//! libibumad, behind a safe interface.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_void},
    io, ptr,
    time::Duration,
};

use zerocopy::IntoBytes;

use super::{Class, Incoming, Mad, MadAddress, Transport, UmadState, field::put};
use crate::model::{Lid, PKey};

/// Four times a table with a record for each of a subnet's 49,151 LIDs.
const LONGEST_MESSAGE: usize = 16 << 20;

/// `umad_port_t`.
#[repr(C)]
struct RawPort {
    ca_name: [u8; 20],
    portnum: c_int,
    base_lid: c_uint,
    lmc: c_uint,
    sm_lid: c_uint,
    sm_sl: c_uint,
    state: c_uint,
    phys_state: c_uint,
    rate: c_uint,
    capmask: u32,
    gid_prefix: u64,
    port_guid: u64,
    pkeys_size: c_uint,
    pkeys: *mut u16,
    link_layer: [u8; 20],
}

/// `ib_mad_addr_t`, of which `umad_set_grh` reads the route header's fields.
#[derive(Default)]
#[repr(C)]
struct RawAddress {
    local_route: [u32; 3],
    grh_present: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: u32,
    pkey_index_and_reserved: [u8; 8],
}

#[link(name = "ibumad")]
unsafe extern "C" {
    safe fn umad_init() -> c_int;
    safe fn umad_size() -> usize;
    fn umad_get_port(ca_name: *const c_char, portnum: c_int, port: *mut RawPort) -> c_int;
    fn umad_release_port(port: *mut RawPort) -> c_int;
    fn umad_open_port(ca_name: *const c_char, portnum: c_int) -> c_int;
    fn umad_close_port(portid: c_int) -> c_int;
    fn umad_register(portid: c_int, class: c_int, version: c_int, rmpp_version: u8, methods: *mut c_long) -> c_int;
    fn umad_unregister(portid: c_int, agent: c_int) -> c_int;
    fn umad_send(
        portid: c_int,
        agent: c_int,
        umad: *mut c_void,
        length: c_int,
        timeout: c_int,
        retries: c_int,
    ) -> c_int;
    fn umad_recv(portid: c_int, umad: *mut c_void, length: *mut c_int, timeout_ms: c_int) -> c_int;
    fn umad_status(umad: *mut c_void) -> c_int;
    fn umad_set_addr(umad: *mut c_void, dlid: c_int, dqp: c_int, sl: c_int, qkey: c_int) -> c_int;
    fn umad_set_grh(umad: *mut c_void, address: *mut RawAddress) -> c_int;
    fn umad_set_pkey(umad: *mut c_void, pkey_index: c_int) -> c_int;
}

/// libibumad returns a negative errno on failure.
fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

/// Rounds up: to libibumad and the kernel, 0 means not to wait at all.
fn milliseconds(time: Duration) -> c_int {
    time.as_micros().div_ceil(1000).clamp(1, c_int::MAX as u128) as c_int
}

fn text(field: &[u8]) -> String {
    CStr::from_bytes_until_nul(field).map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

/// Describes a local port, which needs no access to its device node. With no device, or with port 0, libibumad
/// chooses as it does for the diagnostic tools: the first active InfiniBand port, else the first whose link is up.
pub fn describe(device: Option<&str>, number: u8) -> io::Result<UmadState> {
    checked(umad_init())?;
    let device = device.map(CString::new).transpose()?;
    // SAFETY: the struct holds integers and a raw pointer, for which all zeros are valid.
    let mut raw: RawPort = unsafe { std::mem::zeroed() };
    // SAFETY: the name is null or a C string, and `raw` has the layout of `umad_port_t`.
    checked(unsafe { umad_get_port(device.as_deref().map_or(ptr::null(), CStr::as_ptr), number.into(), &mut raw) })?;
    let pkeys = if raw.pkeys.is_null() {
        &[]
    } else {
        // SAFETY: the library allocated `pkeys_size` keys, which live until the release below.
        unsafe { std::slice::from_raw_parts(raw.pkeys, raw.pkeys_size as usize) }
    };
    let gid = u128::from(u64::from_be(raw.gid_prefix)) << 64 | u128::from(u64::from_be(raw.port_guid));
    let state = UmadState {
        device: text(&raw.ca_name),
        number: raw.portnum as u8,
        infiniband: text(&raw.link_layer) != "Ethernet",
        lid: Lid(raw.base_lid as u16),
        gid: gid.to_be_bytes().into(),
        sm_lid: (1..0xc000).contains(&raw.sm_lid).then_some(Lid(raw.sm_lid as u16)),
        sm_sl: raw.sm_sl as u8,
        pkeys: pkeys.iter().copied().map(PKey).collect(),
    };
    // SAFETY: `umad_get_port` filled `raw`, and it is released once.
    unsafe { umad_release_port(&mut raw) };
    Ok(state)
}

/// libibumad's header followed by a message, aligned for the header's integers.
struct Buffer(Vec<u64>);

impl Buffer {
    /// `umad_size` changes when the first port is opened, so only an open port makes buffers.
    fn new(message_len: usize) -> Self {
        Self(vec![0; (umad_size() + message_len).div_ceil(8)])
    }

    fn as_raw(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }

    fn message(&mut self) -> &mut [u8] {
        &mut self.0.as_mut_bytes()[umad_size()..]
    }
}

/// An open management port, with an agent for each class that it has used.
pub struct UmadPort {
    id: c_int,
    device: String,
    number: u8,
    agents: Vec<(Class, c_int)>,
}

impl UmadPort {
    pub fn open(device: &str, number: u8) -> io::Result<Self> {
        checked(umad_init())?;
        let name = CString::new(device)?;
        // SAFETY: the name is a C string that outlives the call.
        match checked(unsafe { umad_open_port(name.as_ptr(), number.into()) }) {
            Ok(id) => Ok(Self { id, device: device.into(), number, agents: Vec::new() }),
            // libibumad turns every failure to open the device node into EIO.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Err(io::ErrorKind::PermissionDenied.into()),
            Err(error) => Err(error),
        }
    }

    fn agent(&mut self, class: Class) -> io::Result<c_int> {
        if let Some(&(_, agent)) = self.agents.iter().find(|(registered, _)| *registered == class) {
            return Ok(agent);
        }
        // With RMPP version 1 the kernel acknowledges and reassembles the SA's long replies.
        let rmpp_version = u8::from(class == Class::SubnetAdministration);
        // SAFETY: the port is open, and a null method mask registers a client, which gets only replies.
        let agent = checked(unsafe {
            umad_register(self.id, class as c_int, class.version().into(), rmpp_version, ptr::null_mut())
        })?;
        self.agents.push((class, agent));
        Ok(agent)
    }
}

impl Transport for UmadPort {
    fn state(&self) -> io::Result<UmadState> {
        describe(Some(&self.device), self.number)
    }

    fn send(&mut self, to: &MadAddress, request: &Mad, timeout: Duration) -> io::Result<()> {
        let agent = self.agent(request.class())?;
        let mut buffer = Buffer::new(Mad::LEN);
        put(buffer.message(), 0, request.bytes());
        let raw = buffer.as_raw();
        // SAFETY: `raw` points to a header and `Mad::LEN` bytes, and no call keeps a pointer.
        checked(unsafe {
            umad_set_addr(raw, to.lid.0.into(), to.qpn.0 as c_int, to.sl.into(), to.qkey.0 as c_int);
            umad_set_pkey(raw, to.pkey_index.into());
            if let Some(gid) = to.gid {
                umad_set_grh(raw, &mut RawAddress { gid: gid.octets(), ..RawAddress::default() });
            }
            umad_send(self.id, agent, raw, Mad::LEN as c_int, milliseconds(timeout), 0)
        })
        .map(drop)
    }

    fn receive(&mut self, wait: Duration) -> io::Result<Option<Incoming>> {
        let mut room = Mad::LEN;
        loop {
            let mut buffer = Buffer::new(room);
            let mut length = room as c_int;
            // SAFETY: the buffer holds a header and `length` bytes.
            let result = checked(unsafe { umad_recv(self.id, buffer.as_raw(), &mut length, milliseconds(wait)) });
            // A signal during the wait is returned as EIO, and only errno tells it from a fault.
            let interrupted = io::Error::last_os_error().kind() == io::ErrorKind::Interrupted;
            let length = usize::try_from(length).unwrap_or(0);
            let Err(error) = result else {
                let message = buffer.message()[..length.min(room)].to_vec();
                // SAFETY: the buffer starts with the header that `umad_recv` wrote.
                let answered = unsafe { umad_status(buffer.as_raw()) } == 0;
                return Ok(Some(if answered { Incoming::Reply(message) } else { Incoming::Unanswered(message) }));
            };
            match error.raw_os_error() {
                // The message stays queued, and `length` is the room that it needs.
                Some(libc::ENOSPC) if length > room && length <= LONGEST_MESSAGE => room = length,
                Some(libc::ETIMEDOUT | libc::EAGAIN | libc::EINTR) => return Ok(None),
                Some(libc::EIO) if interrupted => return Ok(None),
                _ => return Err(error),
            }
        }
    }
}

impl Drop for UmadPort {
    fn drop(&mut self) {
        // SAFETY: the port and its agents are ours, and are not used again.
        unsafe {
            for &(_, agent) in &self.agents {
                umad_unregister(self.id, agent);
            }
            umad_close_port(self.id);
        }
    }
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn structs_have_the_layout_of_umad_h() {
        assert_eq!((size_of::<RawPort>(), offset_of!(RawPort, gid_prefix), offset_of!(RawPort, pkeys)), (112, 56, 80));
        assert_eq!((size_of::<RawAddress>(), offset_of!(RawAddress, gid)), (44, 16));
    }
}
