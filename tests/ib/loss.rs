//! When messages are lost, the findings say where the evidence points.

use std::fs;

use mcast_probe::{
    model::congestion::{Counter, Irregularity},
    report::{Report, summary},
};
use nix::sys::signal::Signal;

use crate::{
    hosts::*,
    ib::*,
    probe::{assert_has, delivery_to},
};

/// Loses some of a run's messages at each host, and calls `meanwhile` between the two readings.
fn lossy_run(hosts: &[&str], meanwhile: impl FnOnce()) -> Report {
    let _receivers = Vec::from_iter(hosts.iter().map(|host| recv(host, "")));
    hosts.iter().for_each(|host| drop(labctl(&["loss", host, "2"])));
    let blast = Blast::start(&format!("-r {} --snapshot switch --count 1500 --rate 1000", hosts.len()));
    blast.sender.signal(Signal::SIGSTOP);
    meanwhile();
    blast.sender.signal(Signal::SIGCONT);
    blast.report(1)
}

/// The one finding that places a host's loss has this code and text, and the summary shows it.
#[track_caller]
fn assert_evidence(report: &Report, host: &str, code: &str, text: &str) {
    let places = |code: &str| code.starts_with("loss_") && code != "loss_allowed";
    let about = |message: &str| [" at ", " for "].iter().any(|word| message.contains(&format!("{word}{host} ")));
    let found = Vec::from_iter(report.findings.iter().filter(|found| places(&found.code) && about(&found.message)));
    assert_eq!(Vec::from_iter(found.iter().map(|found| found.code.as_str())), [code], "{host}: {found:#?}");
    assert_has(&found[0].message, text);
    assert_has(&summary::full(report), &found[0].message);
}

fn counter(report: &Report, host: &str, name: &str) -> Counter {
    report.snapshot_of(&delivery_to(report, host).receiver).unwrap().readings.counters[name]
}

fn set_port_counter(node: &str, port: u8, setting: &str) {
    console(&format!("PerformanceSet \"{node}\"[{port}] PortCounters.{setting}"));
}

fn set_driver_counter(host: &str, name: &str, value: u64) {
    let path = lab_file(&format!("sys/{host}/class/infiniband/sim0/ports/1/hw_counters/{name}"));
    // A reading must never see a file that is half written.
    fs::write(path.with_extension("new"), format!("{value}\n")).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

#[test]
fn port_counters_point_to_a_switch_port_a_bad_link_or_nothing() {
    in_lab(Lab::small(), || {
        set_port_counter("leaf1", 1, "PortXmitDiscards=5");
        set_port_counter("h1-2", 1, "SymbolErrorCounter=65535");
        set_port_counter("h1-3", 1, "PortRcvErrors=65000");
        let report = lossy_run(&["h1-0", "h1-1", "h1-2", "h1-3", "h0-2"], || {
            set_port_counter("leaf1", 1, "PortXmitDiscards=47");
            set_port_counter("h1-1", 1, "SymbolErrorCounter=9");
            set_port_counter("h1-3", 1, "PortRcvErrors=65535");
        });
        assert_evidence(&report, "h1-0", "loss_at_switch_port", "port_xmit_discards +42 on port 1 of switch \"leaf1\"");
        assert_evidence(&report, "h1-1", "loss_on_bad_link", "symbol_error +9 on h1-1");
        assert_evidence(&report, "h1-2", "loss_unexplained", "symbol_error on h1-2 sim0:1 is stuck at its maximum");
        assert_evidence(&report, "h1-3", "loss_on_bad_link", "port_rcv_errors +535 or more");
        assert_evidence(&report, "h0-2", "loss_unexplained", "no drop, error or congestion counter rose");
        let stuck = counter(&report, "h1-2", "symbol_error");
        assert_eq!((stuck.delta, stuck.irregularity), (None, Some(Irregularity::Saturated)));
    });
}

#[test]
fn the_counters_of_mlx5_bnxt_re_and_irdma_point_to_their_cause() {
    in_lab(Lab::small(), || {
        let cases = [
            ("h1-0", "np_ecn_marked_roce_packets", 100, 142, "loss_with_congestion"),
            ("h1-1", "resp_cqe_error", 0xffff_fffe, 40, "loss_at_adapter"),
            ("h1-2", "rx_out_of_buffer", 100, 142, "loss_in_receiver_queue"),
            ("h1-3", "rx_ecn_marked_pkts", 100, 142, "loss_with_congestion"),
            ("h0-2", "RxECNMrkd", 100, 142, "loss_with_congestion"),
            ("h0-3", "ip4InDiscards", 100, 142, "loss_at_adapter"),
        ];
        cases.iter().for_each(|&(host, name, before, ..)| set_driver_counter(host, name, before));
        let report = lossy_run(&cases.map(|(host, ..)| host), || {
            cases.iter().for_each(|&(host, name, _, after, _)| set_driver_counter(host, name, after));
        });
        for (host, name, .., code) in cases {
            assert_evidence(&report, host, code, &format!("{name} +42 on {host}"));
        }
        assert_eq!(counter(&report, "h1-1", "resp_cqe_error").irregularity, Some(Irregularity::Wrapped));
    });
}

#[test]
fn a_starved_receiver_is_blamed_and_not_the_fabric() {
    in_lab(Lab::small(), || {
        let (starved, _healthy) = (recv(RECEIVER, "--queue-depth 64"), recv("h1-0", ""));
        let blast = Blast::start("-r 2 --count 1500 --rate 1000");
        starved.signal(Signal::SIGSTOP);
        eventually("its queue overflows", || out_of_buffer(RECEIVER) > 50);
        starved.signal(Signal::SIGCONT);
        let report = blast.report(1);
        let drops = counter(&report, RECEIVER, "out_of_buffer").delta.unwrap();
        assert_evidence(&report, RECEIVER, "loss_in_receiver_queue", &format!("out_of_buffer +{drops} on h1-2"));
        // The port also counts the probes and control messages that it dropped.
        let delivery = delivery_to(&report, RECEIVER);
        assert!((1..=drops).contains(&delivery.lost.unwrap()) && delivery.lost_in_receiver == delivery.lost);
        assert_eq!(delivery_to(&report, "h1-0").lost, Some(0));
        assert_evidence(&starved.finish().report(1), RECEIVER, "loss_in_receiver_queue", "own queue");
    });
}

#[test]
fn a_stray_packet_is_counted_and_ends_no_run() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        let blast = Blast::start("--duration 1h --rate 1k");
        crate::probe::run(&mut mcast_probe("h1-0", "mckey -m 239.255.77.77 -b 10.1.1.0 -s -C 1 --pause 1s")).expect(0);
        // Long enough for a heartbeat to have told of it.
        (0..3).for_each(|_| blast.await_more_deliveries());
        blast.sender.signal(nix::sys::signal::SIGINT);
        assert_eq!(blast.report(130).deliveries[0].foreign, 1);
    });
}
