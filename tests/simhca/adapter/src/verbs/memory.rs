//! Protection domains, and the memory regions and address handles in them.

use super::device::PORT;
use super::engine;
use super::send::Resource;
use crate::host::{HOST, SETTINGS};
use crate::wire::route::Address;
use crate::{Errno, lock, object, require};
use libc::{c_int, c_void};
use nix::sys::resource::{Resource::RLIMIT_MEMLOCK, getrlimit};
use rdma_sys::{ibv_access_flags, ibv_ah, ibv_ah_attr, ibv_context, ibv_mr, ibv_pd, ibv_sge};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

pub const MAX_REGIONS: usize = 4096;
const PAGE: u64 = 4096;

#[repr(C)]
pub struct Pd {
    pub raw: ibv_pd,
    /// Regions, address handles and QPs.
    pub users: AtomicU32,
}

impl Pd {
    pub fn as_raw(&self) -> *mut ibv_pd {
        (&raw const *self).cast_mut().cast()
    }
}

/// # Safety
/// The domain must be one of this library's, and count the caller among its users.
pub unsafe fn release(pd: *mut ibv_pd) {
    // SAFETY: a domain with users cannot be freed.
    unsafe { &*pd.cast::<Pd>() }.users.fetch_sub(1, Relaxed);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> Box<Pd> {
    Box::new(Pd { raw: ibv_pd { context, handle: HOST.new_handle() }, users: AtomicU32::new(0) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Box<Pd>) -> c_int {
    if pd.users.load(Relaxed) == 0 {
        return 0;
    }
    Box::leak(pd);
    libc::EBUSY
}

/// An entry of the table that the data path reads without a lock. A key's low bits are its place.
struct Region {
    /// 0 when free.
    key: AtomicU32,
    pd: AtomicU32,
    writable: AtomicBool,
    start: AtomicU64,
    end: AtomicU64,
}

static REGIONS: [Region; MAX_REGIONS] = [const {
    Region {
        key: AtomicU32::new(0),
        pd: AtomicU32::new(0),
        writable: AtomicBool::new(false),
        start: AtomicU64::new(0),
        end: AtomicU64::new(0),
    }
}; MAX_REGIONS];

/// Bytes pinned by this process. Its lock also orders changes to the table.
static PINNED: Mutex<u64> = Mutex::new(0);

/// Whether a piece of memory lies in the region that its key names.
pub fn permits(pd: u32, piece: &ibv_sge, write: bool) -> bool {
    let region = &REGIONS[piece.lkey as usize % MAX_REGIONS];
    piece.length == 0
        || (region.key.load(Acquire) == piece.lkey
            && piece.lkey != 0
            && region.pd.load(Relaxed) == pd
            && region.start.load(Relaxed) <= piece.addr
            && piece.addr.saturating_add(piece.length.into()) <= region.end.load(Relaxed)
            && (!write || region.writable.load(Relaxed)))
}

/// The kernel counts whole pages, and counts them again for each region (core/umem.c).
fn pinned_bytes(address: *mut c_void, length: usize) -> u64 {
    (address as u64 + length as u64).next_multiple_of(PAGE) - address as u64 / PAGE * PAGE
}

fn register(pd: &Pd, addr: *mut c_void, length: usize, access: u32) -> Result<Box<ibv_mr>, Errno> {
    require(length > 0, libc::EINVAL)?;
    require(!addr.is_null(), libc::EFAULT)?;
    let mut pinned = lock(&PINNED);
    let total = *pinned + pinned_bytes(addr, length);
    if SETTINGS.limit_memlock || !nix::unistd::geteuid().is_root() {
        let (limit, _) = getrlimit(RLIMIT_MEMLOCK).map_err(|errno| errno as Errno)?;
        require(limit > 0, libc::EPERM)?;
        require(total <= limit, libc::ENOMEM)?;
    }
    let place = REGIONS.iter().position(|region| region.key.load(Relaxed) == 0).ok_or(libc::ENOMEM)?;
    let handle = HOST.new_handle();
    let key = (handle % 0xf_ffff + 1) * MAX_REGIONS as u32 + place as u32;
    let region = &REGIONS[place];
    region.pd.store(pd.raw.handle, Relaxed);
    region.writable.store(access & ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 != 0, Relaxed);
    region.start.store(addr as u64, Relaxed);
    region.end.store(addr as u64 + length as u64, Relaxed);
    region.key.store(key, Release);
    *pinned = total;
    pd.users.fetch_add(1, Relaxed);
    Ok(Box::new(ibv_mr { context: pd.raw.context, pd: pd.as_raw(), addr, length, handle, lkey: key, rkey: key }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: &Pd, address: *mut c_void, length: usize, access: u32) -> Option<Box<ibv_mr>> {
    object(register(pd, address, length, access))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Box<ibv_mr>> {
    object(require(iova == address as u64, libc::EOPNOTSUPP).and_then(|()| register(pd, address, length, access)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: Box<ibv_mr>) -> c_int {
    if SETTINGS.fail_dereg {
        Box::leak(region);
        return libc::EBUSY;
    }
    if engine::needs(Resource::Region(region.lkey)) {
        engine::abort("a region was deregistered");
    }
    let mut pinned = lock(&PINNED);
    *pinned -= pinned_bytes(region.addr, region.length);
    REGIONS[region.lkey as usize % MAX_REGIONS].key.store(0, Release);
    // SAFETY: `register` counted it.
    unsafe { release(region.pd) };
    0
}

#[repr(C)]
pub struct Ah {
    pub raw: ibv_ah,
    pub address: Address,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &Pd, attributes: &ibv_ah_attr) -> Option<Box<Ah>> {
    let mut address = Address { lid: attributes.dlid, sl: attributes.sl & 0xf, ..Address::default() };
    let grh = &attributes.grh;
    if attributes.is_global != 0 {
        // SAFETY: either form of a GID is 16 plain bytes.
        let gid = unsafe { grh.dgid.raw };
        let (traffic_class, hop_limit, flow_label) = (grh.traffic_class, grh.hop_limit, grh.flow_label);
        address = Address { global: true, gid, traffic_class, hop_limit, flow_label, ..address };
    }
    object(require(attributes.port_num == PORT && (!address.global || grh.sgid_index == 0), libc::EINVAL))?;
    pd.users.fetch_add(1, Relaxed);
    Some(Box::new(Ah { raw: ibv_ah { context: pd.raw.context, pd: pd.as_raw(), handle: HOST.new_handle() }, address }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(handle: Box<Ah>) -> c_int {
    if engine::needs(Resource::AddressHandle(&raw const *handle)) {
        engine::abort("an address handle was destroyed");
    }
    // SAFETY: `ibv_create_ah` counted it.
    unsafe { release(handle.raw.pd) };
    0
}
