//! Groups and memberships, against what `saquery` shows.

use mcast_probe::report::{Report, SaCheck, SaStatus, Verdict};
use nix::sys::signal::Signal;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, delivery_to, finding},
};

fn sa(report: &Report) -> &SaCheck {
    &report.readiness.as_ref().unwrap().sa
}

/// Compares with the SA's record, in its own encodings. The group must still exist.
#[track_caller]
fn assert_group_is_saquerys(report: &Report) {
    let group = report.group.as_ref().unwrap();
    let record = tool(&format!("saquery MCMR --mgid {}", group.mgid));
    let number = |name| u64::from_str_radix(fields(&record, name)[0].trim_start_matches("0x"), 16).unwrap();
    let gigabits = match number("rate") & 0x3f {
        2 => 2.5,
        3 => 10.0,
        code => panic!("rate code {code}"),
    };
    assert_eq!(fields(&record, "MGID"), [group.mgid.to_string()]);
    assert_eq!(group.mlid.map(|mlid| mlid.0.into()), Some(number("mlid")));
    assert_eq!(group.mtu_bytes, Some(128 << (number("mtu") & 0x3f)));
    assert_eq!(group.rate_bits_per_s, Some((gigabits * 1e9) as u64));
    assert_eq!(group.sl.map(u64::from), Some(number("SL")));
    assert_eq!((group.pkey.0.into(), group.qkey.0.into()), (number("pkey"), number("qkey")));
}

#[test]
fn the_sa_confirms_each_port_without_a_key_and_lists_all_with_one() {
    in_lab(Lab::small(), || {
        let _members = (recv(RECEIVER, "--keep"), recv("h1-0", "--keep"), bystander("h0-2"));
        let report = send("-r 2", 0);
        assert_eq!((sa(&report).status, &sa(&report).members), (SaStatus::Confirmed, &None));
        assert!(sa(&report).visible_us.unwrap() <= report.readiness.as_ref().unwrap().waited_us.unwrap());
        assert_group_is_saquerys(&report);
        let mut ports = Vec::from_iter(report.receivers.iter().map(|receiver| receiver.port.gid));
        ports.insert(0, report.port.unwrap().gid);
        assert_eq!((ports.len(), &report.readiness.unwrap().sa.confirmed_ports), (3, &ports));

        // Five records take more than one packet.
        let _more = [SENDER, "h1-3"].map(bystander);
        let report = send("-r 2 --sa-key 1", 0);
        let mut listed = Vec::from_iter(sa(&report).members.iter().flatten().map(ToString::to_string));
        listed.sort_unstable();
        assert_eq!((listed.len(), listed), (5, members(MGID)));
        assert_eq!(report.environment.unwrap().subnet_manager.unwrap().lid.0, lid("h0-0"));
    });
}

#[test]
fn an_ipoib_group_has_its_partitions_mtu_rate_and_service_level() {
    let partitions = "Default=0x7fff,ipoib: ALL=full; Blue=0x12,ipoib,mtu=3,rate=2,sl=5,Q_Key=0x77: ALL=full;";
    // Without QoS, OpenSM puts every group on service level 0.
    in_lab(Lab::small().partitions(partitions).sm_option("qos TRUE"), || {
        let _receiver = recv("--pkey=0x8012 h1-2", "--keep -p ipoib");
        let report = send_from("--pkey=0x8012 h0-1", "-p ipoib --size 1024", 0);
        assert_group_is_saquerys(&report);
        let group = report.group.as_ref().unwrap();
        assert_eq!(group.mgid.to_string(), "ff12:401b:8012::fff:4d4d");
        assert_eq!((group.mtu_bytes, group.sl, group.qkey.0), (Some(1024), Some(5), 0x77));
        assert_has(&finding(&report, "group_rate_below_port").message, "to 2.50 Gb/s, although this port runs at 10.0");

        // The port would carry it.
        let report = send_from("--pkey=0x8012 h0-1", "-p ipoib --size 1025", 4);
        assert_has(&finding(&report, "size_above_mtu").message, "the group's MTU, 1024 bytes");
        assert!(report.sent.is_none());
    });
}

#[test]
fn peers_meet_by_raw_mgid_by_ipv6_group_and_as_send_only_members() {
    in_lab(Lab::small(), || {
        for (group, sender_only, mgid) in [
            ("-M ff15:1234::5", "", "ff15:1234::5"),
            ("-m ff05::1:3", "", "ff12:6001:ffff::1:3"),
            ("-p ipoib", "", "ff12:401b:ffff::fff:4d4d"),
            ("", "-o -l", MGID),
        ] {
            let receiver = recv(RECEIVER, group);
            let sent = send(&format!("{group} {sender_only}"), 0);
            let received = receiver.finish().report(0);
            assert_eq!((sa(&sent).status, sa(&received).status), (SaStatus::Confirmed, SaStatus::Confirmed));
            assert_eq!((&sent.group, &sent.deliveries), (&received.group, &received.deliveries));
            assert_eq!(delivery_to(&sent, RECEIVER).received, 1000);
            assert_eq!(sent.group.unwrap().mgid.to_string(), mgid);
        }
    });
}

#[test]
fn either_side_can_let_the_sa_choose_the_group() {
    in_lab(Lab::small(), || {
        let (receiver, sender) = ((RECEIVER, "recv"), (SENDER, "send"));
        for [first, second] in [[receiver, sender], [sender, receiver]] {
            let start =
                |(host, role), group: &str| probe::start(&mut mcast_probe(host, &format!("{role} --json {group}")));
            let mut chooser = start(first, "-m 0.0.0.0");
            let hint = chooser.wait_for("give the other side");
            let (_, flag) = hint.split_once("give the other side ").unwrap();
            assert!(flag.starts_with("-M ff12:a01b:fe80:"), "{hint}");
            for report in [start(second, flag).finish().report(0), chooser.finish().report(0)] {
                assert_eq!(delivery_to(&report, RECEIVER).received, 1000);
                assert_eq!(report.group.unwrap().mgid.to_string(), flag[3..]);
            }
            eventually("the group is gone", || members(&flag[3..]).is_empty());
            assert_eq!(codes(&send(flag, 4)), ["group_gone"]);
        }
    });
}

#[test]
fn peers_that_never_meet_say_what_to_compare() {
    in_lab(Lab::small().partitions("Default=0x7fff,ipoib: ALL=full; Blue=0x1,ipoib: ALL=full;"), || {
        let receiver = recv(RECEIVER, "--timeout 1s");
        let senders = [start_send(SENDER, "-p ipoib --timeout 1s"), start_send("--pkey=0x8001 h0-2", "--timeout 1s")];
        let settings = [
            "MGID ff12:401b:ffff::fff:4d4d, port space ipoib, P_Key 0xffff, Q_Key 0x00000b1b",
            "MGID ff12:4001:8001::fff:4d4d, port space udp, P_Key 0x8001, Q_Key 0x01234567",
            "MGID ff12:4001:ffff::fff:4d4d, port space udp, P_Key 0xffff, Q_Key 0x01234567",
        ];
        for (peer, settings) in senders.into_iter().chain([receiver]).zip(settings) {
            let report = peer.finish().report(3);
            assert_eq!(report.verdict, Verdict::NotReady);
            assert_has(&report.findings[0].advice, settings);
        }
    });
}

#[test]
fn every_way_of_ending_leaves_the_group() {
    in_lab(Lab::small(), || {
        let all_left = || eventually("the group is gone", || members(MGID).is_empty());
        let receiver = recv(RECEIVER, "");
        assert_eq!(members(MGID).len(), 1);
        send("", 0);
        receiver.finish().expect(0);
        all_left();

        send("--timeout 50ms", 3);
        all_left();

        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            let receiver = recv(RECEIVER, "--keep");
            let blast = Blast::start("--duration 1h --rate 1000");
            assert_eq!(members(MGID).len(), 2);
            blast.sender.signal(signal);
            assert_eq!(blast.report(128 + signal as i32).verdict, Verdict::Interrupted);
            receiver.signal(signal);
            receiver.finish().expect(128 + signal as i32);
            all_left();
        }
    });
}
