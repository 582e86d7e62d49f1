//! RDMA-CM: identifiers, joins and their events.

use std::{
    ffi::c_void,
    mem::zeroed,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::Arc,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::socket::{SockaddrLike, SockaddrStorage},
};
use rdma_sys::*;

use super::{Error, Result, Route, check, created, set_nonblocking};
use crate::model::{Gid, GroupName, PKey, PortSpace, QKey};

pub struct EventChannel(NonNull<rdma_event_channel>);

// SAFETY: the channel is a descriptor, and librdmacm locks its own state.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

pub enum CmEvent {
    /// `token` is the one given to [`CmId::join`].
    Joined {
        token: usize,
        route: Route,
    },
    /// The join was refused, or an established membership was lost. `errno` is positive, or 0 when no GID matched.
    Failed {
        token: usize,
        errno: i32,
    },
    DeviceRemoved,
    Other,
}

/// How long the kernel may take over a route, and how much longer its answer is awaited.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_GRACE: Duration = Duration::from_secs(1);

impl EventChannel {
    pub fn open() -> Result<Arc<Self>> {
        // SAFETY: the call has no preconditions.
        let channel = Self(created("open the RDMA connection manager", unsafe { rdma_create_event_channel() })?);
        set_nonblocking(channel.as_fd().as_raw_fd())?;
        Ok(Arc::new(channel))
    }

    /// The next event, if one is waiting.
    pub fn next_event(&self) -> Result<Option<CmEvent>> {
        self.read_event(|event| {
            // SAFETY: identifiers of UD port spaces fill `param.ud`.
            let datagram = unsafe { event.param.ud };
            let token = datagram.private_data.addr();
            match event.event {
                rdma_cm_event_type::RDMA_CM_EVENT_MULTICAST_JOIN => {
                    CmEvent::Joined { token, route: Route::new(datagram.ah_attr, QKey(datagram.qkey)) }
                }
                rdma_cm_event_type::RDMA_CM_EVENT_MULTICAST_ERROR => {
                    CmEvent::Failed { token, errno: event.status.abs() }
                }
                rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::DeviceRemoved,
                _ => CmEvent::Other,
            }
        })
    }

    /// The event is acknowledged at once, so that leaving never blocks.
    fn read_event<T>(&self, read: impl FnOnce(&rdma_cm_event) -> T) -> Result<Option<T>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        if unsafe { rdma_get_cm_event(self.0.as_ptr(), &mut raw) } != 0 {
            let error = Error::last("read a connection manager event");
            return if error.errno() == Some(libc::EAGAIN) { Ok(None) } else { Err(error) };
        }
        // SAFETY: the event is ours until it is acknowledged.
        unsafe {
            let event = read(&*raw);
            rdma_ack_cm_event(raw);
            Ok(Some(event))
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every identifier holds the channel, so none is left.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

/// `struct sockaddr_ib` of infiniband/ib.h, which rdma-sys does not bind.
#[repr(C)]
#[derive(Default)]
struct SockaddrIb {
    family: u16,
    pkey: u16,
    flow_info: u32,
    gid: [u8; 16],
    service_id: u64,
    service_id_mask: u64,
    scope_id: u64,
}

/// Calls `call` with the group as a socket address. The bytes are the same each time, as leaving requires.
fn with_sockaddr<T>(group: GroupName, call: impl FnOnce(*mut libc::sockaddr) -> T) -> T {
    match group {
        GroupName::Address(address) => call(SockaddrStorage::from(SocketAddr::new(address, 0)).as_ptr().cast_mut()),
        GroupName::Mgid(mgid) => {
            let mut address = SockaddrIb { family: libc::AF_IB as u16, gid: mgid.octets(), ..Default::default() };
            call((&raw mut address).cast())
        }
    }
}

/// An identifier bound to a local RDMA port. Dropping it leaves its groups.
pub struct CmId {
    raw: NonNull<rdma_cm_id>,
    joined: Vec<GroupName>,
    channel: Arc<EventChannel>,
}

// SAFETY: librdmacm locks an identifier's state, and shared methods only read fields fixed by the bind.
unsafe impl Send for CmId {}
// SAFETY: as above.
unsafe impl Sync for CmId {}

impl CmId {
    fn create(channel: &Arc<EventChannel>, port_space: PortSpace) -> Result<Self> {
        const OPERATION: &str = "create a connection manager identifier";
        let port_space = match port_space {
            PortSpace::Udp => rdma_port_space::RDMA_PS_UDP,
            PortSpace::Ipoib => rdma_port_space::RDMA_PS_IPOIB,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        check(OPERATION, unsafe { rdma_create_id(channel.0.as_ptr(), &mut raw, ptr::null_mut(), port_space) })?;
        Ok(Self { raw: created(OPERATION, raw)?, joined: Vec::new(), channel: channel.clone() })
    }

    /// Fails with ENODEV when the address belongs to no RDMA port.
    pub fn bind(channel: &Arc<EventChannel>, port_space: PortSpace, address: SocketAddr) -> Result<Self> {
        const OPERATION: &str = "bind to the port's address";
        let id = Self::create(channel, port_space)?;
        let address = SockaddrStorage::from(address);
        // SAFETY: the identifier is live, and the call only reads the address.
        check(OPERATION, unsafe { rdma_bind_addr(id.raw(), address.as_ptr().cast_mut()) })?;
        // A loopback or wildcard address binds without choosing a device.
        if id.context().is_null() { Err(Error::Call { operation: OPERATION, errno: libc::ENODEV }) } else { Ok(id) }
    }

    /// Asks to join. The answer is an event that carries `token`.
    pub fn join(&mut self, group: GroupName, send_only: bool, token: usize) -> Result<()> {
        let flags = if send_only {
            rdma_cm_mc_join_flags::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
        } else {
            rdma_cm_mc_join_flags::RDMA_MC_JOIN_FLAG_FULLMEMBER
        };
        // SAFETY: the identifier is live, the address outlives the call, and the context is never dereferenced.
        let status = with_sockaddr(group, |addr| unsafe {
            let mut request = rdma_cm_join_mc_attr_ex { addr, join_flags: flags.0, ..zeroed() };
            request.comp_mask = rdma_cm_join_mc_attr_mask::RDMA_CM_JOIN_MC_ATTR_ADDRESS.0
                | rdma_cm_join_mc_attr_mask::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS.0;
            rdma_join_multicast_ex(self.raw(), &mut request, ptr::without_provenance_mut::<c_void>(token))
        });
        check("join the group", status)?;
        self.joined.push(group);
        Ok(())
    }

    /// The local address from which the routing table reaches `target`. Fails with ENODEV when that is no RDMA port's.
    pub fn source_towards(target: IpAddr, port_space: PortSpace) -> Result<IpAddr> {
        let id = Self::create(&EventChannel::open()?, port_space)?;
        id.resolve(target, ROUTE_TIMEOUT)?;
        // SAFETY: the identifier is live, and librdmacm filled its source address before it gave the event.
        let source =
            unsafe { SockaddrStorage::from_raw((&raw const (*id.raw()).route.addr.src_addr_union).cast(), None) };
        let ip = |source: SockaddrStorage| {
            source.as_sockaddr_in().map(|v4| v4.ip().into()).or(source.as_sockaddr_in6().map(|v6| v6.ip().into()))
        };
        source.and_then(ip).ok_or(Error::Call { operation: "find a route", errno: libc::EADDRNOTAVAIL })
    }

    /// Resolves an address for the sake of the kernel's neighbour table, and waits for the outcome, whatever it is.
    pub(super) fn look_up(self, address: IpAddr, timeout: Duration) {
        let _ = self.resolve(address, timeout);
    }

    /// Blocks until the kernel answers. The identifier must have its channel to itself.
    fn resolve(&self, address: IpAddr, timeout: Duration) -> Result<()> {
        const OPERATION: &str = "find a route";
        let address = SockaddrStorage::from(SocketAddr::new(address, 0));
        let timeout_ms = timeout.as_millis() as i32;
        // SAFETY: the identifier is live, and the call only reads the address.
        check(OPERATION, unsafe {
            rdma_resolve_addr(self.raw(), ptr::null_mut(), address.as_ptr().cast_mut(), timeout_ms)
        })?;
        let patience_ms = (timeout + ANSWER_GRACE).as_millis() as u16;
        // Whatever ends the wait, the channel then has the answer or has none.
        let _ = poll(&mut [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)], patience_ms);
        check(OPERATION, self.channel.read_event(|event| event.status.abs())?.unwrap_or(libc::ETIMEDOUT))
    }

    pub(super) fn raw(&self) -> *mut rdma_cm_id {
        self.raw.as_ptr()
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        // SAFETY: the identifier is live.
        unsafe { (*self.raw()).verbs }
    }

    pub(super) fn port_number(&self) -> u8 {
        // SAFETY: the identifier is live.
        unsafe { (*self.raw()).port_num }
    }

    pub(super) fn gid_and_pkey(&self) -> (Gid, PKey) {
        // SAFETY: the identifier is live, and both unions hold plain bytes that the bind filled.
        unsafe {
            let address = (*self.raw()).route.addr.addr.ibaddr;
            (address.sgid.raw.into(), PKey(u16::from_be(address.pkey)))
        }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // Destroying the identifier would leave too, but librdmacm frees its record of a join only on a leave.
        for &group in self.joined.iter().rev() {
            // SAFETY: the identifier is live and its events were acknowledged when they were read.
            with_sockaddr(group, |address| unsafe { rdma_leave_multicast(self.raw(), address) });
        }
        // SAFETY: a queue pair made on this identifier owns it, and is destroyed first.
        unsafe { rdma_destroy_id(self.raw()) };
    }
}
