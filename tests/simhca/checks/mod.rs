//! The adapter refuses and drops what hardware does. Without `--late-sends` its sends finish before
//! posting returns, so one poll shows that a packet did not arrive.

mod endpoint;
mod late;
mod teardown;

use crate::ib::*;
use endpoint::{DEPTH, Endpoint, GRH, Target};
use rdma_sys::ibv_wc_status::*;
use rdma_sys::{ibv_send_flags, ibv_wc_flags};
use std::net::Ipv4Addr;

const QUIET: ibv_send_flags = ibv_send_flags(0);
const SIGNALLED: ibv_send_flags = ibv_send_flags::IBV_SEND_SIGNALED;
const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);

/// Runs the body on h0-1 with a sender and a receiver.
fn with_pair(options: &[&str], body: impl FnOnce(Endpoint, Endpoint)) {
    in_lab(Lab::new(1, 2, 0), || on_host(options, "h0-1", || body(Endpoint::open(), Endpoint::open())));
}

fn statuses(endpoint: &Endpoint) -> Vec<u32> {
    endpoint.poll().iter().map(|completion| completion.status).collect()
}

#[test]
fn a_multicast_packet_has_a_grh_and_needs_an_attached_qp() {
    with_pair(&[], |mut sender, mut receiver| {
        let group = sender.join(GROUP);
        receiver.post_receive(GRH + 10);
        sender.send(group, 10, QUIET);
        assert!(receiver.poll().is_empty());

        receiver.join(GROUP);
        sender.send(Target { qpn: receiver.target().qpn, ..group }, 10, QUIET);
        assert!(receiver.poll().is_empty());
        sender.send(group, 10, QUIET);
        let [got] = &receiver.poll()[..] else { panic!("expected one completion") };
        assert_eq!((got.status, got.byte_len, got.wc_flags), (IBV_WC_SUCCESS, 50, ibv_wc_flags::IBV_WC_GRH.0));
        assert_eq!((got.src_qp, got.slid), (sender.target().qpn, lid("h0-1")));
        let gid = |text: &str| text.parse::<std::net::Ipv6Addr>().unwrap().octets();
        let payload = Vec::from_iter(0..10);
        let expected =
            [&[0x60, 0, 0, 0, 0, 36, 0x1b, 0][..], &gid("fe80::10:3"), &gid("ff12:4001:ffff::f01:203"), &payload];
        assert_eq!(receiver.received()[..50], expected.concat());

        receiver.detach(&group);
        receiver.post_receive(GRH + 10);
        sender.send(group, 10, QUIET);
        assert!(receiver.poll().is_empty());
    });
}

#[test]
fn a_unicast_packet_needs_the_right_lid_gid_qpn_qkey_and_size() {
    with_pair(&[], |sender, mut receiver| {
        receiver.post_receive(8192);
        let right = receiver.target();
        let mut wrong = [right; 4];
        wrong[0].address.dlid = lid("h0-0");
        wrong[1].address.grh.dgid = rdma_sys::ibv_gid { raw: [7; 16] };
        wrong[2].qpn += 1;
        wrong[3].qkey += 1;
        for (target, length) in wrong.map(|target| (target, 10)).into_iter().chain([(right, 2049)]) {
            sender.send(target, length, SIGNALLED);
            assert_eq!((statuses(&sender), statuses(&receiver)), (vec![IBV_WC_SUCCESS], vec![]));
        }
        sender.send(right, 2048, QUIET);
        assert_eq!(receiver.poll()[0].byte_len, 2088);
        assert_eq!(receiver.received()[GRH..GRH + 2048], Vec::from_iter((0..2048).map(|at| at as u8)));
    });
}

#[test]
fn queues_have_their_depth_and_drops_are_counted() {
    with_pair(&[], |sender, mut receiver| {
        let target = receiver.target();
        for _ in 1..DEPTH {
            assert_eq!(sender.send(target, 10, QUIET), 0);
        }
        assert_eq!(receiver.out_of_buffer(), u64::from(DEPTH) - 1);
        for _ in 0..DEPTH {
            assert_eq!(receiver.post_receive(200), 0);
        }
        assert_eq!(receiver.post_receive(200), libc::ENOMEM);
        assert_eq!(sender.send(target, 10, SIGNALLED), 0);
        assert_eq!(sender.send(target, 10, SIGNALLED), libc::ENOMEM, "only polling frees the queue");
        assert_eq!(statuses(&sender), [IBV_WC_SUCCESS]);
        assert_eq!(sender.send(target, 65, ibv_send_flags::IBV_SEND_INLINE), libc::ENOMEM);
        assert_eq!(sender.send(target, 64, ibv_send_flags::IBV_SEND_INLINE), 0);
        assert_eq!((receiver.poll().len(), receiver.out_of_buffer()), (2, u64::from(DEPTH) - 1));
    });
}

#[test]
fn a_short_buffer_or_a_bad_key_fails_the_qp() {
    with_pair(&[], |mut sender, mut receiver| {
        receiver.post_receive(GRH + 9);
        receiver.post_receive(100);
        sender.send(receiver.target(), 10, QUIET);
        assert_eq!(statuses(&receiver), [IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);

        let mut other = Endpoint::open();
        other.lkey = sender.lkey;
        other.post_receive(100);
        sender.send(other.target(), 10, QUIET);
        assert_eq!(statuses(&other), [IBV_WC_LOC_PROT_ERR]);

        sender.lkey += 1;
        sender.send(other.target(), 10, QUIET);
        sender.send(other.target(), 10, QUIET);
        assert_eq!(statuses(&sender), [IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]);
    });
}

#[test]
fn only_a_completion_after_arming_raises_an_event() {
    with_pair(&[], |sender, mut receiver| {
        receiver.post_receive(100);
        receiver.post_receive(100);
        sender.send(receiver.target(), 10, QUIET);
        receiver.arm();
        assert!(!receiver.has_event());
        sender.send(receiver.target(), 10, QUIET);
        assert!(receiver.has_event());
    });
}

#[test]
fn the_discarding_adapter_completes_what_it_does_not_deliver() {
    with_pair(&["--discard=after:2"], |sender, mut receiver| {
        for _ in 0..5 {
            receiver.post_receive(100);
            sender.send(receiver.target(), 10, SIGNALLED);
        }
        assert_eq!((statuses(&sender), receiver.poll().len()), (vec![IBV_WC_SUCCESS; 5], 2));
    });
}
