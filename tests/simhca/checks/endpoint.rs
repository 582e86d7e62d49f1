//! One UD QP, driven through the C interface so that the checks can misuse it.
#![allow(unsafe_code)]

use rdma_sys::*;
use std::cell::Cell;
use std::mem::zeroed;
use std::net::Ipv4Addr;
use std::ptr::null_mut;

pub const GRH: usize = 40;
pub const DEPTH: u32 = 8;
const HALF: usize = 8192;

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: ibv_ah_attr,
    pub qpn: u32,
    pub qkey: u32,
}

/// Its objects live until the process ends, unless a check destroys them.
pub struct Endpoint {
    id: &'static mut rdma_cm_id,
    cq: *mut ibv_cq,
    channel_fd: i32,
    /// Sends come from the first half, and receives land in the second.
    memory: &'static mut [u8],
    region: *mut ibv_mr,
    pub lkey: u32,
    /// The latest send's.
    handle: Cell<*mut ibv_ah>,
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: address.to_bits().to_be() };
    libc::sockaddr_in { sin_family: libc::AF_INET as u16, sin_port: 0, sin_addr, sin_zero: [0; 8] }
}

impl Endpoint {
    pub fn open() -> Self {
        let mut own = socket_address(std::env::var("SIMHCA_ADDRESS").unwrap().parse().unwrap());
        let memory = Vec::from_iter((0..2 * HALF).map(|at| at as u8)).leak();
        // SAFETY: the documented order of calls, with each result checked before it is used.
        unsafe {
            let mut id = null_mut();
            assert_eq!(
                rdma_create_id(rdma_create_event_channel(), &mut id, null_mut(), rdma_port_space::RDMA_PS_UDP),
                0
            );
            assert_eq!(rdma_bind_addr(id, (&raw mut own).cast()), 0);
            let channel = ibv_create_comp_channel((*id).verbs).as_mut().unwrap();
            let cq = ibv_create_cq((*id).verbs, 2 * DEPTH as i32, null_mut(), channel, 0);
            let cap = ibv_qp_cap {
                max_send_wr: DEPTH,
                max_recv_wr: DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 64,
            };
            let mut attributes =
                ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type: ibv_qp_type::IBV_QPT_UD, ..zeroed() };
            assert_eq!(rdma_create_qp(id, ibv_alloc_pd((*id).verbs), &mut attributes), 0);
            let region = ibv_reg_mr((*id).pd, memory.as_mut_ptr().cast(), memory.len(), 1);
            let lkey = region.as_ref().unwrap().lkey;
            Self { id: &mut *id, cq, channel_fd: channel.fd, memory, region, lkey, handle: Cell::default() }
        }
    }

    /// Its own unicast address, with a GRH.
    pub fn target(&self) -> Target {
        // SAFETY: the identifier is bound and has a QP, and zeros suit both structs.
        unsafe {
            let mut port: ibv_port_attr = zeroed();
            assert_eq!(ibv_query_port(self.id.verbs, 1, (&raw mut port).cast()), 0);
            let grh = ibv_global_route { dgid: self.id.route.addr.addr.ibaddr.sgid, ..zeroed() };
            let address = ibv_ah_attr { grh, dlid: port.lid, is_global: 1, port_num: 1, ..zeroed() };
            Target { address, qpn: (*self.id.qp).qp_num, qkey: 0x0123_4567 }
        }
    }

    pub fn join(&mut self, group: Ipv4Addr) -> Target {
        // SAFETY: the event is read before it is acknowledged.
        unsafe {
            assert_eq!(
                rdma_join_multicast(self.id, std::ptr::from_mut(&mut socket_address(group)).cast(), null_mut()),
                0
            );
            let mut event = null_mut();
            assert_eq!(rdma_get_cm_event(self.id.channel, &mut event), 0);
            assert_eq!((*event).event, rdma_cm_event_type::RDMA_CM_EVENT_MULTICAST_JOIN);
            let ud = (*event).param.ud;
            rdma_ack_cm_event(event);
            Target { address: ud.ah_attr, qpn: ud.qp_num, qkey: ud.qkey }
        }
    }

    pub fn detach(&self, group: &Target) {
        // SAFETY: a live QP and a GID.
        assert_eq!(unsafe { ibv_detach_mcast(self.id.qp, &group.address.grh.dgid, group.address.dlid) }, 0);
    }

    /// Returns the errno, or 0.
    pub fn send(&self, mut target: Target, length: usize, flags: ibv_send_flags) -> i32 {
        let mut piece = ibv_sge { addr: self.memory.as_ptr() as u64, length: length as u32, lkey: self.lkey };
        // SAFETY: the request and its piece outlive the call, and the memory is never freed.
        unsafe {
            self.handle.set(ibv_create_ah(self.id.pd, &mut target.address));
            let ud = ud_t { ah: self.handle.get(), remote_qpn: target.qpn, remote_qkey: target.qkey };
            let (opcode, wr) = (ibv_wr_opcode::IBV_WR_SEND, wr_t { ud });
            let mut request =
                ibv_send_wr { sg_list: &mut piece, num_sge: 1, opcode, send_flags: flags.0, wr, ..zeroed() };
            ibv_post_send(self.id.qp, &mut request, &mut null_mut())
        }
    }

    /// Returns the errno, or 0.
    pub fn post_receive(&mut self, length: usize) -> i32 {
        let mut piece =
            ibv_sge { addr: self.memory[HALF..].as_mut_ptr() as u64, length: length as u32, lkey: self.lkey };
        let mut request = ibv_recv_wr { wr_id: 0, next: null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: as in `send`.
        unsafe { ibv_post_recv(self.id.qp, &mut request, &mut null_mut()) }
    }

    pub fn poll(&self) -> Vec<ibv_wc> {
        let next = || {
            // SAFETY: room for the one completion that is asked for.
            unsafe {
                let mut completion = zeroed();
                (ibv_poll_cq(self.cq, 1, &mut completion) == 1).then_some(completion)
            }
        };
        std::iter::from_fn(next).collect()
    }

    pub fn arm(&self) {
        // SAFETY: a live queue.
        assert_eq!(unsafe { ibv_req_notify_cq(self.cq, 0) }, 0);
    }

    pub fn has_event(&self) -> bool {
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut libc::pollfd { fd: self.channel_fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
    }

    pub fn destroy_handle(&mut self) {
        // SAFETY: each check calls this once, after a send.
        assert_eq!(unsafe { ibv_destroy_ah(self.handle.take()) }, 0);
    }

    pub fn deregister(&mut self) {
        // SAFETY: each check calls this once.
        assert_eq!(unsafe { ibv_dereg_mr(self.region) }, 0);
    }

    pub fn destroy_qp(&mut self) {
        // SAFETY: each check calls this once, and then posts nothing.
        unsafe { rdma_destroy_qp(self.id) }
    }

    pub fn message(&mut self) -> &mut [u8] {
        &mut self.memory[..HALF]
    }

    pub fn received(&self) -> &[u8] {
        &self.memory[HALF..]
    }

    pub fn out_of_buffer(&self) -> u64 {
        // SAFETY: the identifier is bound, and the path is a C string.
        let folder = unsafe { std::ffi::CStr::from_ptr((*(*self.id.verbs).device).ibdev_path.as_ptr()) };
        let path = format!("{}/ports/1/hw_counters/out_of_buffer", folder.to_str().unwrap());
        std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
    }
}
