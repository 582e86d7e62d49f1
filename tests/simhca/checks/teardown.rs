//! mcast-probe's `rdma` wrappers keep what the adapter may still use, in whatever order they are dropped.

use super::GROUP;
use crate::ib::*;
use mcast_probe::model::{GroupName, PortSpace};
use mcast_probe::rdma::{Adapter, CmEvent, Destination, EventChannel, QueuePair, Route, Shape};
use std::net::SocketAddr;
use std::sync::Arc;

/// Its send buffers take 1 MiB, which malloc maps by itself and unmaps when it is freed.
const SHAPE: Shape =
    Shape { send_depth: 512, send_bytes: 2048, usual_bytes: 0, recv_depth: 8, recv_bytes: 2048, block_loopback: false };

/// Runs the body on h0-1, as a member of a group.
fn in_group(options: &[&str], body: impl FnOnce(&Arc<Adapter>, Route)) {
    let member = || {
        let own = SocketAddr::new(address("h0-1").parse().unwrap(), 0);
        let (adapter, channel) = (Adapter::open(own, PortSpace::Udp).unwrap(), EventChannel::open().unwrap());
        let mut id = adapter.bind(&channel).unwrap();
        id.join(GroupName::Address(GROUP.into()), false, 0).unwrap();
        let mut event = None;
        eventually("the join ends", || {
            event = channel.next_event().unwrap();
            event.is_some()
        });
        let Some(CmEvent::Joined { route, .. }) = event else { panic!("the join failed") };
        body(&adapter, route);
    };
    in_lab(Lab::new(1, 2, 0), || on_host(options, "h0-1", member));
}

#[test]
fn a_dropped_send_ring_leaves_its_handles_to_the_queue_pair() {
    in_group(&["--late-sends"], |adapter, group| {
        let (mut sends, mut receives) = QueuePair::open(adapter, SHAPE).unwrap();
        let attachment = receives.queue_pair().attach(group).unwrap();
        labctl(&["hold-sends", "h0-1"]);
        for message in [b"one", b"two"] {
            assert!(sends.send(&Destination::new(adapter, group).unwrap(), message).unwrap());
        }
        drop(sends);
        labctl(&["release-sends", "h0-1"]);
        let mut arrived = Vec::<u8>::new();
        eventually("both messages arrive", || {
            arrived.extend(receives.poll().unwrap().iter().flat_map(|datagram| datagram.payload()));
            arrived == b"onetwo"
        });
        drop((receives, attachment));
        assert_eq!(Arc::strong_count(adapter), 1, "a handle was leaked");
    });
}

#[test]
fn a_queue_pair_is_destroyed_before_the_handles_and_buffers_of_its_queued_sends() {
    in_group(&["--late-sends"], |adapter, group| {
        let (mut sends, _) = QueuePair::open(adapter, SHAPE).unwrap();
        labctl(&["hold-sends", "h0-1"]);
        assert!(sends.send(&Destination::new(adapter, group).unwrap(), b"one").unwrap());
        drop(sends);
        assert_eq!(Arc::strong_count(adapter), 1, "something was leaked");
    });
}

/// Whether a send buffer's memory outlasts its queue pair.
fn buffer_is_kept(adapter: &Arc<Adapter>, group: Route) -> bool {
    let (mut sends, _) = QueuePair::open(adapter, SHAPE).unwrap();
    let mut buffer = 0;
    sends.post(&Destination::new(adapter, group).unwrap(), 1, 1, |slot| buffer = slot.as_ptr().addr()).unwrap();
    drop(sends);
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut ranges = maps.lines().filter_map(|line| line.split_once(' ')?.0.split_once('-'));
    ranges.any(|(start, end)| (hex(start)..hex(end)).contains(&buffer))
}

#[test]
fn a_buffer_is_freed_only_if_it_could_be_deregistered() {
    in_group(&[], |adapter, group| assert!(!buffer_is_kept(adapter, group)));
    in_group(&["--fail-dereg"], |adapter, group| assert!(buffer_is_kept(adapter, group)));
}
