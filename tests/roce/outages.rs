//! A timed run outlives the fabric's faults, and lists them.

use mcast_probe::report::{Cause, Interval};

use crate::{
    guest::{blasting, change, eventually, link_down, recv, sh, start_send},
    probe::{assert_has, delivery_to, finding},
};

#[test]
#[ignore = "runs in the guest"]
fn both_ends_rejoin_after_a_link_flap() {
    let receivers = [recv(2, ""), recv(3, "")];
    let mut sender = blasting(start_send("-r 2 --duration 9s --rate 100 --interval 1s --max-outage 30s"));
    let down = link_down(2);
    sh("sleep 1");
    drop(down);
    eventually("host 2 is a member again", || sh("bridge mdb").contains("port p2 grp 239.255.77.77"));
    sh("sleep 1.5");
    let down = link_down(1);
    sender.wait_for("joining again");
    drop(down);

    let finished = sender.finish();
    let sent = finished.report(1);
    let outages_of = |host: &'static str| sent.outages.iter().filter(move |outage| outage.receiver.host == host);
    let causes = |host| outages_of(host).map(|outage| outage.cause).collect::<Vec<_>>();
    assert_eq!(causes("h2"), [Cause::ReceiverPortDown, Cause::SenderPortDown], "{:#?}", sent.outages);
    assert_eq!(causes("h3"), [Cause::SenderPortDown]);
    let first = outages_of("h2").next().unwrap();
    assert!(first.length_us >= 1_000_000 && first.lost >= 100, "{first:?}");
    for (receiver, host) in receivers.into_iter().zip(["h2", "h3"]) {
        let row = delivery_to(&sent, host);
        assert_eq!(
            (outages_of(host).map(|outage| outage.lost).sum::<u64>(), row.lost_at_end),
            (row.lost.unwrap(), Some(0))
        );
        assert_eq!(&receiver.finish().report(1).deliveries[0], row);
    }
    let lines: Vec<Interval> = finished.stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(lines.len() >= 4 && lines.is_sorted_by_key(|line| line.sent));
}

#[test]
#[ignore = "runs in the guest"]
fn a_membership_that_expires_for_want_of_a_querier_is_named() {
    // A bridge filters only while it believes in a querier, so its own stays on, and its queries are lost.
    let _short_lived = change(
        "ip link set sw type bridge mcast_membership_interval 300; tc qdisc add dev p2 root handle 1: prio; \
         tc qdisc add dev p2 parent 1:3 netem loss 100%; \
         tc filter add dev p2 parent 1: protocol ip u32 match ip protocol 2 0xff flowid 1:3",
        "ip link set sw type bridge mcast_membership_interval 26000; tc qdisc del dev p2 root",
    );
    let sender = start_send("-m 239.1.0.9 --share-group --duration 7s --rate 100");
    eventually("the sender has joined", || sh("ip maddress show dev h1").contains("239.1.0.9"));
    let _receiver = recv(2, "-m 239.1.0.9");
    let sent = sender.finish().report(1);
    assert_has(&finding(&sent, "group_not_forwarded").message, "for want of an IGMP querier");
    assert_eq!((sent.outages.len(), Some(sent.outages[0].lost)), (1, sent.deliveries[0].lost_at_end));
}
