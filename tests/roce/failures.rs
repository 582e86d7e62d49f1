//! Each way to fail ends with its exit code, a report, and a finding that names the cause and the remedy.

use std::{process::Command, thread, time::Duration};

use mcast_probe::{
    model::{GroupName, PortSpace},
    rdma::{Adapter, CmEvent, Destination, EventChannel, QueuePair, Shape},
    report::{Report, Verdict},
};
use nix::sys::signal::{SIGINT, SIGKILL, SIGTERM};

use crate::{
    guest::{blasting, change, link_down, on, recv, send, sh, start_send},
    probe::{self, BINARY, Finished, assert_has, delivery_to, finding},
};

fn unbound(arguments: &str) -> Finished {
    probe::run(Command::new(BINARY).args(arguments.split(' ')))
}

#[track_caller]
fn assert_finding(report: &Report, code: &str, cause: &str, remedy: &str) {
    assert_has(&finding(report, code).message, cause);
    assert_has(&finding(report, code).advice, remedy);
}

#[test]
#[ignore = "runs in the guest"]
fn wrong_usage_is_refused_before_the_run() {
    for (arguments, remedy) in [
        ("send -b h1 -m 10.77.0.2", "that is a unicast address"),
        ("send -b h1 --size 31", "use 32 or more"),
        ("recv", "-b 10.77.0.2  # rxe2:1 on h2"),
        ("send -b h1 --output /proc/none/run.json", "cannot write /proc/none/run.json"),
    ] {
        assert_has(&unbound(arguments).expect(2).stderr, remedy);
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_port_or_a_group_that_cannot_work_is_an_error() {
    for name in ["lo", "10.9.9.9", "rxe1:2"] {
        assert_finding(&unbound(&format!("send --json -b {name}")).report(4), "no_rdma_port", name, "-b 10.77.0.1");
    }
    assert_finding(&send("--size 1025", 4), "size_above_mtu", "1024 bytes", "--size 1024");
    assert_finding(&send("-m ff0e::1:2", 4), "group_not_supported", "IPv6", "IPv4 group");
    assert_finding(&send("--no-loopback", 4), "no_loopback_unsupported", "rxe1", "-l");
    assert_finding(&send("--require sa", 4), "sa_required", "RoCE has none", "--require sa");

    let _no_devices = change(
        "for n in 1 2 3; do rdma link delete rxe$n; done",
        "for n in 1 2 3; do rdma link add rxe$n type rxe netdev h$n; done; chmod 666 /dev/infiniband/uverbs*",
    );
    assert_finding(&unbound("recv --json").report(4), "no_rdma_device", "no RDMA device", "rdma link add");
}

#[test]
#[ignore = "runs in the guest"]
fn peers_that_do_not_come_are_not_ready() {
    assert_finding(&send("--timeout 200ms", 3), "receivers_not_heard", "no receiver", "mcast-probe recv");
    assert_finding(&recv(2, "--timeout 200ms").finish().report(3), "sender_not_heard", "no sender", "mcast-probe send");

    let receiver = recv(2, "");
    let sent = send("-r 2 --timeout 2s", 3);
    assert_finding(&sent, "receivers_not_heard", "only 1 of 2 receivers", "--timeout");
    assert_eq!((sent.verdict, sent.sent, sent.missing_receivers.len()), (Verdict::NotReady, None, 1));
    finding(&receiver.finish().report(3), "sender_not_ready");
}

#[test]
#[ignore = "runs in the guest"]
fn a_killed_peer_fails_the_other_side() {
    let [doomed_receiver, survivor, orphan] = [recv(2, ""), recv(3, ""), recv(2, "--session b")];
    let senders = ["-r 2 --count 300 --rate 100", "--session b --count 1M --rate 100"].map(start_send);
    let [sender, doomed_sender] = senders.map(blasting);
    doomed_receiver.signal(SIGKILL);
    doomed_sender.signal(SIGKILL);

    let sent = sender.finish().report(1);
    assert_finding(&sent, "receiver_silent", "h2", "killed");
    assert_eq!((delivery_to(&sent, "h3").received, &sent.missing_receivers), (300, &vec!["h2".to_owned()]));
    survivor.finish().report(0);
    let own = orphan.finish().report(1);
    assert_finding(&own, "sender_silent", "h1", "killed");
    assert!(own.deliveries[0].received > 0 && own.deliveries[0].lost.is_none());
}

#[test]
#[ignore = "runs in the guest"]
fn a_signal_ends_both_sides_with_what_was_measured() {
    let receiver = recv(2, "");
    let sender = blasting(start_send("--duration 1h --rate 200"));
    sender.signal(SIGINT);
    let (sent, own) = (sender.finish().report(130), receiver.finish().report(1));
    assert_eq!((sent.verdict, sent.deliveries[0].received), (Verdict::Interrupted, sent.sent.unwrap().messages));
    assert_eq!(own.deliveries, sent.deliveries);
    finding(&own, "sender_stopped");

    let receiver = recv(2, "");
    let sender = blasting(start_send("--duration 1h --rate 200"));
    receiver.signal(SIGTERM);
    assert!(receiver.finish().report(143).deliveries[0].received > 0);
    finding(&sender.finish().report(1), "receiver_left");
    assert!(!sh("ip maddress; bridge mdb").contains("239.255.77.77"), "every exit leaves the group");
}

#[test]
#[ignore = "runs in the guest"]
fn a_link_that_goes_down_is_an_error_at_its_own_end() {
    let receiver = recv(2, "");
    let sender = blasting(start_send("--count 1M --rate 200"));
    let _down = [link_down(1), link_down(2)];
    assert_finding(&sender.finish().report(4), "port_down", "h1 rxe1:1 went down", "cable");
    assert_finding(&receiver.finish().report(4), "port_down", "h2 rxe2:1 went down", "cable");
    assert_finding(&send("", 4), "port_down", "down", "cable");
}

/// Sends messages of random bytes and lengths to the default group, from host 3.
fn send_random_bytes(count: usize) {
    let adapter = Adapter::open("10.77.0.3:0".parse().unwrap(), PortSpace::Udp).unwrap();
    let channel = EventChannel::open().unwrap();
    let mut id = adapter.bind(&channel).unwrap();
    id.join(GroupName::Address("239.255.77.77".parse().unwrap()), true, 0).unwrap();
    let route = loop {
        if let Some(CmEvent::Joined { route, .. }) = channel.next_event().unwrap() {
            break route;
        }
    };
    let shape = Shape {
        send_depth: count,
        send_bytes: 1024,
        usual_bytes: 0,
        recv_depth: 0,
        recv_bytes: 0,
        block_loopback: false,
    };
    let ((mut sends, _), group) =
        (QueuePair::open(&adapter, shape).unwrap(), Destination::new(&adapter, route).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..count {
        let bytes: Vec<_> = (0..rng.usize(1..=1024)).map(|_| rng.u8(..)).collect();
        assert!(sends.send(&group, &bytes).unwrap());
        thread::sleep(Duration::from_millis(2));
    }
    mcast_probe::datapath::wait::for_sends(&mut sends, 0, || Ok(())).unwrap();
}

#[test]
#[ignore = "runs in the guest"]
fn another_programs_traffic_stops_the_blast_unless_the_group_is_shared() {
    let receiver = recv(2, "");
    sh("mckey -m 239.255.77.77 -b 10.77.0.3 -s -C 500");
    let sent = send("", 4);
    assert_finding(&sent, "group_in_use", "h2", "--share-group");
    assert_eq!(sent.sent, None);
    finding(&receiver.finish().report(4), "group_in_use");

    let receiver = recv(2, "");
    let sender = blasting(start_send("--duration 1h --rate 200"));
    crate::guest::eventually("a steady feed ends the run", || {
        send_random_bytes(5);
        !sender.is_blasting()
    });
    finding(&sender.finish().report(4), "group_in_use");
    receiver.finish().expect(4);
    let receiver = recv(2, "");
    let sender = blasting(probe::start(&mut on(1, "send --share-group --count 500 --rate 200")));
    send_random_bytes(50);
    let row = sender.finish().report(0).deliveries.remove(0);
    assert_eq!((row.received, row.corrupted, row.duplicated, row.foreign), (500, 0, 0, 50));
    drop(receiver);
}
