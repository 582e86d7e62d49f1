//! librdmacm: event channels, identifiers, addresses and their QPs.

use crate::cm_multicast::{self, Membership};
use crate::host::{HOST, SETTINGS};
use crate::system::{own_address, socket_address};
use crate::verbs::memory::{Pd, ibv_alloc_pd};
use crate::verbs::{device, qp};
use crate::{Errno, Plain, errno_of, lock, object, require, status, wait_for_acknowledgement};
use libc::{c_int, c_void, sockaddr};
use rdma_sys::rdma_cm_event_type::{RDMA_CM_EVENT_ADDR_ERROR, RDMA_CM_EVENT_ADDR_RESOLVED};
use rdma_sys::rdma_port_space::{RDMA_PS_IPOIB, RDMA_PS_UDP};
use rdma_sys::{ibv_context, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_init_attr_mask, rdma_cm_event, rdma_cm_id};
use simhca::link::Link;
use simhca::message::{Notice, Request};
use simhca::topology::port_gid;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, OnceLock};

const UDP_QKEY: u32 = 0x0123_4567;

/// A request whose events belong to an identifier.
pub struct Operation {
    pub id: *mut rdma_cm_id,
    /// `None` for the resolving of an address.
    pub membership: Option<Membership>,
}

#[derive(Default)]
pub struct Operations {
    /// By token. An event whose token is gone is dropped, as the kernel drops it.
    pub live: BTreeMap<u64, Operation>,
    /// The identifier and token of each event that the program holds.
    pub unacknowledged: Vec<(*mut rdma_cm_id, u64)>,
}

#[repr(C)]
pub struct Channel {
    fd: c_int,
    /// `None` once destroyed.
    link: Mutex<Option<Arc<Link>>>,
    pub operations: Mutex<Operations>,
}

#[repr(C)]
struct Event {
    raw: rdma_cm_event,
    channel: &'static Channel,
    token: u64,
}

impl Channel {
    pub fn of(id: &rdma_cm_id) -> &'static Self {
        // SAFETY: `rdma_create_id` took it from this library, which never frees one.
        unsafe { &*id.channel.cast() }
    }

    pub fn send(&self, request: &Request) -> Result<(), Errno> {
        lock(&self.link).as_ref().ok_or(libc::EBADF)?.send(request).map_err(errno_of)
    }

    pub fn start(&self, operation: Operation, request: impl FnOnce(u64) -> Request) -> Result<(), Errno> {
        let token = HOST.new_handle().into();
        lock(&self.operations).live.insert(token, operation);
        self.send(&request(token))
    }

    fn event_for(&'static self, notice: Notice) -> Option<Box<Event>> {
        let (Notice::AddressResolved { token, .. } | Notice::Membership { token, .. }) = notice else { return None };
        let mut operations = lock(&self.operations);
        let operation = operations.live.get_mut(&token)?;
        let mut raw = rdma_cm_event { id: operation.id, ..Plain::zeroed() };
        // SAFETY: an identifier's operations end before it is freed.
        let id = unsafe { &mut *operation.id };
        match notice {
            Notice::Membership { outcome, .. } => operation.membership.as_mut()?.describe(id, outcome, &mut raw),
            Notice::AddressResolved { errno, .. } => {
                let errno = require(errno == 0, errno).and_then(|()| attach_device(id)).err();
                raw.event = errno.map_or(RDMA_CM_EVENT_ADDR_RESOLVED, |_| RDMA_CM_EVENT_ADDR_ERROR);
                raw.status = -errno.unwrap_or(0);
                operations.live.remove(&token);
            }
            _ => return None,
        }
        operations.unacknowledged.push((raw.id, token));
        Some(Box::new(Event { raw, channel: self, token }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Option<&'static Channel> {
    let link = object(HOST.connect(false))?;
    Some(Box::leak(Box::new(Channel {
        fd: link.fd(),
        link: Mutex::new(Some(Arc::new(link))),
        operations: Mutex::default(),
    })))
}

/// The struct stays, because mckey destroys its channel while another thread still reads it.
#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: &Channel) {
    lock(&channel.link).take();
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(channel: &'static Channel, out: &mut *mut Event) -> c_int {
    let link = lock(&channel.link).clone();
    loop {
        // A thread that was already reading would stay blocked too.
        let Some(link) = &link else {
            std::thread::park();
            continue;
        };
        match link.next_event().map(|notice| channel.event_for(notice)) {
            Ok(None) => {}
            Ok(Some(event)) => {
                *out = Box::into_raw(event);
                return 0;
            }
            Err(error) => return status(Err(errno_of(error))),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    status(event.ok_or(libc::EINVAL).map(|event| {
        let held = &mut lock(&event.channel.operations).unacknowledged;
        if let Some(place) = held.iter().position(|&(_, token)| token == event.token) {
            held.swap_remove(place);
        }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: *mut rdma_sys::rdma_event_channel,
    out: &mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    // Neither connections nor the synchronous mode are simulated.
    status(require(!channel.is_null() && matches!(ps, RDMA_PS_UDP | RDMA_PS_IPOIB), libc::EOPNOTSUPP).map(|()| {
        let qp_type = rdma_sys::ibv_qp_type::IBV_QPT_UD;
        *out = Box::into_raw(Box::new(rdma_cm_id { channel, context, ps, qp_type, ..Plain::zeroed() }));
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the caller passes a live identifier.
    let channel = Channel::of(unsafe { &*id });
    let ended: Vec<_> = lock(&channel.operations).live.extract_if(.., |_, operation| operation.id == id).collect();
    for (token, _) in ended {
        // Failure means that the channel has closed, which ends its memberships too.
        let _ = channel.send(&Request::Leave { token });
    }
    wait_for_acknowledgement(|| lock(&channel.operations).unacknowledged.iter().all(|&(owner, _)| owner != id));
    // SAFETY: nothing refers to it any more.
    drop(unsafe { Box::from_raw(id) });
    0
}

/// The context and the default domain that all identifiers share.
fn shared_device() -> Result<(*mut ibv_context, *mut Pd), Errno> {
    static SHARED: OnceLock<Result<(usize, usize), Errno>> = OnceLock::new();
    let open = || device::open().map(|context| (context as usize, Box::into_raw(ibv_alloc_pd(context)) as usize));
    SHARED.get_or_init(open).map(|(context, pd)| (context as *mut _, pd as *mut _))
}

fn attach_device(id: &mut rdma_cm_id) -> Result<(), Errno> {
    let (context, pd) = shared_device()?;
    let address = own_address().ok_or(libc::ENODEV)?;
    (id.verbs, id.port_num) = (context, device::PORT);
    if id.pd.is_null() {
        id.pd = pd.cast();
    }
    id.route.addr.src_addr_union.src_sin = socket_address(address);
    let sgid = rdma_sys::ibv_gid { raw: port_gid(HOST.index) };
    id.route.addr.addr.ibaddr =
        rdma_sys::rdma_ib_addr { sgid, dgid: rdma_sys::ibv_gid { raw: [0; 16] }, pkey: SETTINGS.pkey.to_be() };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: &mut rdma_cm_id, address: *const sockaddr) -> c_int {
    // SAFETY: the caller passes a socket address.
    status(unsafe { cm_multicast::address_bytes(address) }.and_then(|bytes| {
        require(id.verbs.is_null(), libc::EINVAL)?;
        match cm_multicast::ip_address(&bytes) {
            // The kernel binds these without choosing a device.
            Some(any) if any.is_unspecified() || any.is_loopback() => Ok(()),
            Some(address) if own_address().is_some_and(|own: Ipv4Addr| own == address) => attach_device(id),
            _ => Err(libc::ENODEV),
        }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: &mut rdma_cm_id,
    source: *const sockaddr,
    _target: *const sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the caller passes a socket address or null.
    if id.verbs.is_null() && !source.is_null() && unsafe { rdma_bind_addr(id, source) } != 0 {
        return -1;
    }
    // Every route leads through the IPoIB interface.
    let errno = if own_address().is_some() { 0 } else { libc::ENODEV };
    let channel = Channel::of(id);
    status(
        channel
            .start(Operation { id, membership: None }, |token| Request::Echo(Notice::AddressResolved { token, errno })),
    )
}

/// The Q_Key of an identifier's port space.
pub fn qkey(id: &rdma_cm_id) -> Result<u32, Errno> {
    if id.ps == RDMA_PS_UDP {
        Ok(UDP_QKEY)
    } else {
        HOST.port().broadcast_qkey(SETTINGS.pkey).ok_or(libc::EADDRNOTAVAIL)
    }
}

fn create_qp(id: &mut rdma_cm_id, attributes: &mut ibv_qp_init_attr_ex) -> Result<(), Errno> {
    require(id.qp.is_null() && !id.verbs.is_null(), libc::EINVAL)?;
    let with_pd = ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0;
    if attributes.comp_mask & with_pd == 0 || attributes.pd.is_null() {
        (attributes.comp_mask, attributes.pd) = (attributes.comp_mask | with_pd, id.pd);
    }
    // SAFETY: a domain from the caller or from `attach_device`.
    require(unsafe { (*attributes.pd).context } == id.verbs, libc::EINVAL)?;
    let pkey_index = HOST.port().pkey_index(SETTINGS.pkey).ok_or(libc::ENOENT)?;
    let qkey = qkey(id)?;
    let qp = qp::create(attributes)?;
    qp.set_keys(Some(pkey_index as u16), Some(qkey));
    qp.move_to(rdma_sys::ibv_qp_state::IBV_QPS_RTS);
    (id.qp, id.pd) = (Box::into_raw(qp).cast(), attributes.pd);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(id: &mut rdma_cm_id, pd: *mut rdma_sys::ibv_pd, attributes: &ibv_qp_init_attr) -> c_int {
    status(create_qp(id, &mut qp::extend(attributes, pd)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: &mut rdma_cm_id, attributes: &mut ibv_qp_init_attr_ex) -> c_int {
    status(create_qp(id, attributes))
}

/// Like librdmacm, this ignores the refusal to destroy a QP that is still attached.
#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: &mut rdma_cm_id) {
    // SAFETY: `create_qp` made it.
    unsafe { qp::ibv_destroy_qp(std::mem::take(&mut id.qp).cast()) };
}

/// Joins take no notice of any option.
#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    _id: &rdma_cm_id,
    _level: c_int,
    _name: c_int,
    _value: *mut c_void,
    _size: usize,
) -> c_int {
    0
}
