//! A `--duration` run outlives the fabric's faults, and lists them.

use mcast_probe::report::{Cause, Report};
use nix::sys::signal::Signal;

use crate::{
    hosts::*,
    ib::*,
    probe::{assert_has, delivery_to, finding},
};

/// Disturbs a run, waits until `rejoining` have joined again and messages flow, and then ends it.
fn outlive(rejoining: &[&str], disturb: impl FnOnce()) -> Report {
    let receiver = recv(RECEIVER, "");
    let blast = Blast::start("--duration 1h --rate 1000 --max-outage 1min");
    disturb();
    eventually("they have joined again", || rejoining.iter().all(|host| joined_mlids(host).len() > 1));
    blast.await_more_deliveries();
    assert_eq!(members(MGID).len(), 2);
    blast.sender.signal(Signal::SIGINT);
    let report = blast.report(130);

    let delivery = delivery_to(&report, RECEIVER);
    let sent = report.sent.as_ref().unwrap();
    assert_eq!(delivery.expected, Some(sent.messages + sent.unsent.unwrap()));
    assert!(delivery.lost >= sent.unsent);
    assert_eq!(delivery.lost_at_end, Some(0));
    assert_eq!(Some(report.outages.iter().map(|outage| outage.lost).sum()), delivery.lost, "{:?}", report.outages);
    assert!(report.outages.iter().all(|outage| outage.start_us > 0 && outage.length_us > 0));
    let own: Report = serde_json::from_str(&receiver.finish().stdout).unwrap();
    assert_eq!(own.deliveries, report.deliveries);
    eventually("the group is gone", || members(MGID).is_empty());
    report
}

fn causes(report: &Report) -> Vec<Cause> {
    let mut causes = Vec::from_iter(report.outages.iter().map(|outage| outage.cause));
    causes.dedup();
    causes
}

/// Keeps a host's link down until its program has left the group for it, which the SM's next sweep shows.
fn flap(host: &str) {
    unlink(host);
    eventually("the SA has dropped the port", || members(MGID).len() == 1);
    relink(host);
}

#[test]
fn a_standby_opensm_takes_over() {
    in_lab(Lab::small(), || {
        start_sm("h1-0");
        let report = outlive(&[SENDER, RECEIVER], || kill_sm("h0-0"));
        assert_eq!(causes(&report), [Cause::MembershipReset]);
        assert_has(&finding(&report, "outage").advice, "failover");
        assert_has(&tool("sminfo -v"), &format!("sm lid {} ", lid("h1-0")));
    });
}

#[test]
fn opensm_restarts() {
    in_lab(Lab::small(), || {
        let report = outlive(&[SENDER, RECEIVER], || {
            kill_sm("h0-0");
            start_sm("h0-0");
        });
        assert_eq!(causes(&report), [Cause::MembershipReset]);
    });
}

#[test]
fn the_receivers_port_flaps() {
    in_lab(Lab::small(), || {
        let report = outlive(&[RECEIVER], || flap(RECEIVER));
        assert_eq!(causes(&report), [Cause::ReceiverPortDown]);
        assert!(report.outages[0].lost > 0 && !codes(&report).contains(&"loss_unexplained"));
    });
}

#[test]
fn the_senders_port_flaps() {
    in_lab(Lab::small(), || {
        let report = outlive(&[SENDER], || flap(SENDER));
        assert_eq!(causes(&report), [Cause::SenderPortDown]);
        assert_has(&finding(&report, "messages_unsent").message, "count as lost");
    });
}

#[test]
fn a_run_that_had_an_outage_ends_by_itself_and_is_judged_by_its_gates() {
    in_lab(Lab::small(), || {
        let receiver = recv(RECEIVER, "");
        let blast = Blast::start("--duration 4s --rate 100 --max-outage 1min --max-loss 99%");
        flap(RECEIVER);
        let report = blast.report(0);
        assert_eq!(report.outages[0].cause, Cause::ReceiverPortDown);
        assert_eq!(receiver.finish().report(0).deliveries, report.deliveries);
    });
}

#[test]
fn a_blast_that_a_device_fault_ends_keeps_its_true_rate() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        let sent = send_from(&format!("--fail-after 500 {SENDER}"), "--count 1M --rate 2000", 4).sent.unwrap();
        assert!(sent.messages < 1000 && sent.messages_per_s.unwrap() < 2100.0, "{sent:?}");
    });
}
