//! With late sends, the adapter catches a program that takes away what a queued send needs.

use super::endpoint::{Endpoint, GRH};
use super::{QUIET, SIGNALLED, statuses, with_pair};
use crate::ib::*;
use rdma_sys::ibv_send_flags;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;

const LATE: &[&str] = &["--late-sends"];

/// Checks that the adapter aborts a program that does this to a held send, and says why.
fn is_caught(complaint: &str, misuse: impl FnOnce(&mut Endpoint)) {
    in_lab(Lab::new(1, 2, 0), || {
        let stderr = aborts_on_host(LATE, "h0-1", || {
            let mut sender = Endpoint::open();
            labctl(&["hold-sends", "h0-1"]);
            sender.send(sender.target(), 10, SIGNALLED);
            misuse(&mut sender);
            labctl(&["release-sends", "h0-1"]);
            eventually("the send completes", || !sender.poll().is_empty());
        });
        assert!(stderr.contains(complaint), "{stderr}");
    });
}

#[test]
fn a_reused_buffer_is_caught() {
    is_caught("a buffer was overwritten", |sender| sender.message()[9] ^= 1);
}

#[test]
fn a_destroyed_address_handle_is_caught() {
    is_caught("an address handle was destroyed", Endpoint::destroy_handle);
}

#[test]
fn a_deregistered_region_is_caught() {
    is_caught("a region was deregistered", Endpoint::deregister);
}

#[test]
fn a_send_leaves_without_a_poll_and_inline_data_is_read_at_the_post() {
    with_pair(LATE, |mut sender, mut receiver| {
        receiver.post_receive(100);
        receiver.arm();
        labctl(&["hold-sends", "h0-1"]);
        sender.send(receiver.target(), 3, SIGNALLED | ibv_send_flags::IBV_SEND_INLINE);
        sender.message().fill(7);
        sender.deregister();
        assert_eq!((statuses(&sender), statuses(&receiver)), (vec![], vec![]));

        labctl(&["release-sends", "h0-1"]);
        eventually("the packet arrives", || receiver.has_event());
        assert_eq!((receiver.poll().len(), &receiver.received()[GRH..GRH + 3]), (1, &[0, 1, 2][..]));
        eventually("the send completes", || statuses(&sender) == [IBV_WC_SUCCESS]);
        sender.destroy_handle();

        receiver.post_receive(100);
        assert_ne!(receiver.received()[GRH..GRH + 3], [0, 1, 2], "a posted buffer is the adapter's");
    });
}

#[test]
fn destroying_a_qp_drops_its_queued_sends() {
    with_pair(LATE, |mut sender, mut receiver| {
        receiver.post_receive(100);
        labctl(&["hold-sends", "h0-1"]);
        sender.send(receiver.target(), 10, SIGNALLED);
        sender.destroy_qp();
        sender.destroy_handle();
        sender.deregister();
        labctl(&["release-sends", "h0-1"]);

        // A process's sends leave in the order of their posts, so the dropped one would take the receive.
        Endpoint::open().send(receiver.target(), 20, QUIET);
        eventually("the later one arrives", || receiver.poll().iter().any(|got| got.byte_len as usize == GRH + 20));
        assert!(sender.poll().is_empty());
    });
}
