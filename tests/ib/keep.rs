//! A receiver that stays up.

use std::fs;

use nix::sys::signal::{SIGHUP, SIGTERM};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, BINARY, Running},
};

/// The simulated adapter may keep its way to a peer that has gone, which is a deleted pipe. That is not counted.
fn descriptors_and_threads(process: &Running) -> (usize, usize) {
    let entries = |folder| fs::read_dir(format!("/proc/{}/{folder}", process.id())).unwrap().flatten();
    let targets = entries("fd").filter_map(|entry| fs::read_link(entry.path()).ok());
    (targets.filter(|target| !target.to_string_lossy().ends_with(" (deleted)")).count(), entries("task").count())
}

#[test]
fn it_serves_one_run_after_another_and_several_at_once() {
    in_lab(Lab::small(), || {
        let receiver = recv(RECEIVER, "--keep");
        send("", 0);
        let held = descriptors_and_threads(&receiver);
        let senders = [("h0-1", 300), ("h0-2", 400), ("h1-1", 500)];
        let running = senders.map(|(host, count)| start_send(host, &format!("--count {count} --rate 1000")));
        for (sender, (_, count)) in running.into_iter().zip(senders) {
            assert_eq!(sender.finish().report(0).deliveries[0].received, count);
        }
        start_send(SENDER, "--repeat 30").finish().reports(0);
        eventually("it holds no more than before", || {
            let (descriptors, threads) = descriptors_and_threads(&receiver);
            descriptors <= held.0 && threads <= held.1
        });
        receiver.signal(SIGTERM);
        let reports = receiver.finish().reports(143);
        assert_eq!(reports.iter().map(|report| report.deliveries[0].received).sum::<u64>(), 32_200);
        assert_eq!(reports.len(), 34);
    });
}

#[test]
fn under_nohup_it_outlives_a_hang_up() {
    in_lab(Lab::small(), || {
        let receiver = probe::start(on(RECEIVER, "nohup").args([BINARY, "recv", "--json"])).joined();
        receiver.signal(SIGHUP);
        send("", 0);
        receiver.finish().report(0);
    });
}
