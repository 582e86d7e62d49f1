//! Registered memory, cut into equal slots.

use std::{
    alloc::{Layout, alloc, dealloc, handle_alloc_error},
    ops::Range,
    ptr::NonNull,
    sync::Arc,
};

use rdma_sys::*;

use super::{Adapter, Result, created};

pub(super) const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Slots {
    base: NonNull<u8>,
    layout: Layout,
    region: NonNull<ibv_mr>,
    stride: usize,
    _adapter: Arc<Adapter>,
}

impl Slots {
    /// Fails with ENOMEM past the memlock limit.
    pub fn register(adapter: &Arc<Adapter>, count: usize, slot_bytes: usize) -> Result<Self> {
        // An odd number of lines spreads the slots' headers over all cache sets.
        let stride = (slot_bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let (base, layout) = allocate(count.max(1) * stride);
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 as i32;
        // SAFETY: the memory is ours, and stays allocated while it is registered.
        let region = unsafe { ibv_reg_mr(adapter.domain(), base.as_ptr().cast(), layout.size(), access) };
        // SAFETY: registration failed, so nothing else refers to the memory.
        let region = created("register memory", region).inspect_err(|_| unsafe { dealloc(base.as_ptr(), layout) })?;
        Ok(Self { base, layout, region, stride, _adapter: adapter.clone() })
    }

    /// Where each of these slots starts.
    #[inline]
    pub fn addresses(&self, slots: Range<usize>) -> impl Iterator<Item = u64> + use<> {
        assert!(slots.end * self.stride <= self.layout.size());
        let (base, stride) = (self.base.as_ptr().expose_provenance(), self.stride);
        slots.map(move |index| (base + index * stride) as u64)
    }

    /// A scatter-gather entry for `length` bytes, `offset` into a slot.
    pub fn entry(&self, index: usize, offset: usize, length: usize) -> ibv_sge {
        assert!(offset + length <= self.stride);
        let addr = self.addresses(index..index + 1).sum::<u64>() + offset as u64;
        // SAFETY: the region is live.
        ibv_sge { addr, length: length as u32, lkey: unsafe { self.region.as_ref().lkey } }
    }
}

/// Zeroed. A receive queue goes round thousands of small pages, more than a TLB holds, so it asks for huge ones.
fn allocate(bytes: usize) -> (NonNull<u8>, Layout) {
    let is_large = bytes >= HUGE_PAGE;
    let layout =
        Layout::from_size_align(bytes, if is_large { HUGE_PAGE } else { PAGE }).expect("queue sizes are bounded");
    // SAFETY: the layout is not empty.
    let base = NonNull::new(unsafe { alloc(layout) }).unwrap_or_else(|| handle_alloc_error(layout));
    // SAFETY: the memory is ours. The advice changes no contents, and a kernel that refuses it gives small pages.
    unsafe {
        if is_large {
            libc::madvise(base.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE);
        }
        base.write_bytes(0, bytes);
    }
    (base, layout)
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: the region is live, and nothing uses it after this.
        if unsafe { ibv_dereg_mr(self.region.as_ptr()) } == 0 {
            // SAFETY: the adapter has lost its access. Had it not, the memory would be leaked.
            unsafe { dealloc(self.base.as_ptr(), self.layout) };
        }
    }
}
