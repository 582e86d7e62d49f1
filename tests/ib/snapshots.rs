//! Counters and congestion settings from every port, each attribute with its own outcome.

use mcast_probe::{
    model::congestion::{ReadStatus, Readings, Snapshot},
    report::Report,
};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, finding},
};

const KEY: u64 = 0xc0ff_ee42;

fn snapshots(report: &Report) -> Vec<(&str, &Snapshot)> {
    let mut all = Vec::from_iter(report.congestion.iter().map(|entry| (entry.port.host.as_str(), &entry.snapshot)));
    all.sort_by_key(|(host, _)| *host);
    all
}

/// The readings of each host's port and of the switch port that faces it.
fn all_readings(report: &Report) -> Vec<&Readings> {
    let snapshots = snapshots(report).into_iter();
    snapshots.flat_map(|(_, port)| [&port.readings, &port.switch_port.as_ref().unwrap().readings]).collect()
}

/// What the model has counted of requests with a wrong key, on a host and on its leaf.
fn violations(report: &Report) -> Vec<String> {
    let lids = |(host, snapshot): (&str, &Snapshot)| [lid(host), snapshot.switch_port.as_ref().unwrap().switch.lid.0];
    let count = |lid| fields(&tool(&format!("ibccquery -c {KEY} CK {lid}")), "CC_KeyViolations")[0].to_owned();
    snapshots(report).into_iter().flat_map(lids).map(count).collect()
}

#[test]
fn the_report_has_each_port_and_on_request_the_switch_port_that_faces_it() {
    in_lab(Lab::small().congestion_control(0), || {
        let _other = recv("h1-0", "--keep");
        let receiver = recv(RECEIVER, "");
        let report = send("-r 2 --snapshot switch --require sa,cc", 0);
        let facing = |(host, snapshot): (_, &Snapshot)| {
            let at = snapshot.switch_port.as_ref().unwrap();
            (host, format!("{}[{}]", at.switch.description, at.port))
        };
        let expected = [(SENDER, "leaf0[2]"), ("h1-0", "leaf1[1]"), (RECEIVER, "leaf1[3]")];
        assert_eq!(
            Vec::from_iter(snapshots(&report).into_iter().map(facing)),
            expected.map(|(host, at)| (host, at.into()))
        );
        for (_, snapshot) in snapshots(&report) {
            assert_eq!((snapshot.status, snapshot.congestion_control), (ReadStatus::Read, ReadStatus::Read));
            assert_eq!(snapshot.readings.settings["sl0.ccti_timer"], 150);
            assert_eq!(snapshot.switch_port.as_ref().unwrap().readings.settings["port.threshold"], 8);
        }
        for readings in all_readings(&report) {
            for name in ["port_xmit_discards", "port_xmit_wait", "port_rcv_errors", "multicast_rcv_packets"] {
                assert_eq!(readings.counters[name].delta, Some(0), "{name}");
            }
            assert!(readings.log.is_none() && !readings.attributes.contains_key("CongestionLog"));
        }
        let own = receiver.finish().report(0);
        assert_eq!(snapshots(&own), snapshots(&report)[2..]);

        let report = send("--snapshot switch --cc-log", 0);
        assert_eq!(Vec::from_iter(all_readings(&report).iter().map(|read| read.log.as_ref().unwrap().events)), [0; 4]);
        let report = send("", 0);
        assert_eq!(Vec::from_iter(snapshots(&report).iter().map(|(_, port)| &port.switch_port)), [&None; 2]);
        assert!(report.congestion.iter().all(|entry| entry.snapshot.readings.log.is_none()));
        assert_eq!(send("--snapshot none", 0).congestion, []);
    });
}

#[test]
fn with_congestion_control_off_a_run_passes_and_shows_no_false_zeros() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "--keep");
        let report = send("--snapshot switch --cc-log", 0);
        assert_eq!(report.findings, []);
        for readings in all_readings(&report) {
            assert_eq!(readings.attributes["PortCounters"], ReadStatus::Read);
            let congestion = readings.attributes.iter().filter(|(name, _)| name.contains("Congestion"));
            assert_eq!(Vec::from_iter(congestion.map(|(_, &outcome)| outcome)), [ReadStatus::Unsupported; 4]);
            assert!(readings.settings.is_empty() && readings.log.is_none());
        }
        assert_eq!(send("--require cc", 4).findings[0].code, "cc_required");
        let all = probe::run(&mut mcast_probe(SENDER, &format!("cc all {}", lid(RECEIVER))));
        assert_eq!(all.expect(255).stdout.matches("unsupported").count(), 7, "{}", all.stdout);

        let report = send_from("--no-umad h0-1", "", 0);
        let (_, own) = snapshots(&report)[0];
        assert_eq!(
            ["PortCounters", "CongestionInfo"].map(|name| own.readings.attributes[name]),
            [ReadStatus::Denied; 2]
        );
        assert_eq!(own.own_drops(), Some(0));
    });
}

#[test]
fn the_right_key_reads_the_settings_and_is_never_shown() {
    in_lab(Lab::small().congestion_control(KEY), || {
        let receiver = recv(RECEIVER, &format!("--cckey {KEY:#x}"));
        let sent = start_send(SENDER, &format!("--cckey {KEY:#x} --snapshot switch --cc-log --require cc")).finish();
        assert_eq!(violations(&sent.report(0)), ["0"; 4]);
        assert_no_key(&sent, KEY);
        assert_no_key(&receiver.finish(), KEY);
    });
}

#[test]
fn a_refused_key_is_tried_once_on_each_node_by_each_process() {
    for (flags, outcome) in [("--cckey 0xbadc0de5", ReadStatus::Denied), ("", ReadStatus::TimedOut)] {
        in_lab(Lab::small().congestion_control(KEY), || {
            // The receiver widens and narrows its snapshot as the senders ask.
            let _receiver = recv(RECEIVER, &format!("--keep {flags}"));
            let first = start_send(SENDER, &format!("--snapshot switch --cc-log --repeat 2 {flags}")).finish();
            assert_no_key(&first, 0xbadc_0de5);
            send(flags, 0);
            let report = send(&format!("--snapshot switch {flags}"), 0);
            assert!(all_readings(&report).iter().all(|readings| readings.attributes["CongestionInfo"] == outcome));
            assert_has(&finding(&report, "congestion_unread").advice, "--cckey");
            // Three senders, of which two asked the switch, and one receiver.
            assert_eq!(violations(&report), ["3", "2", "1", "1"]);
            assert_eq!(first.reports(0).len(), 2);
        });
    }
}

#[test]
fn cc_prints_what_ibccquery_does_on_the_labs_model() {
    in_lab(Lab::small().congestion_control(KEY), || {
        let guid = "0x10000d";
        for query in ["CS 1", "CT 1", "SS 2", "SP 2", "SP 2 3", &format!("-G CI {guid}")] {
            let ours = probe::run(&mut mcast_probe(SENDER, &format!("cc -c {KEY} {query}")));
            assert_eq!(ours.expect(0).stdout, tool(&format!("ibccquery -c {KEY} {query}")));
        }
    });
}
