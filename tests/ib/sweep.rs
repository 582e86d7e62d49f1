//! Joining while OpenSM sweeps, when the SA lists a member long before any switch forwards to it.

use std::{fs, process::Command};

use mcast_probe::report::SaStatus;
use nix::sys::signal::Signal;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, delivery_to, finding},
};

#[test]
fn the_handshake_loses_nothing_in_20_of_20_sweeps_of_648_hosts() {
    in_lab(Lab::new(36, 18, 18), || {
        for round in 0..20 {
            // A group of its own, so that no earlier tree serves it.
            let arguments = format!("-m 239.1.1.{round} --timeout 1min");
            let receiver = recv("h35-17", &arguments);
            let sender = in_held_sweep(|| {
                let sender = start_send(SENDER, &arguments);
                eventually("the sender has joined", || joined_mlids(SENDER).len() > round);
                sender
            });
            let report = sender.finish().report(0);
            let delivery = delivery_to(&report, "h35-17");
            assert_eq!((delivery.received, delivery.lost), (1000, Some(0)));
            assert_eq!(receiver.finish().report(0).deliveries, report.deliveries);
            assert_eq!(report.readiness.unwrap().sa.status, SaStatus::Confirmed);
        }
    });
}

#[test]
fn waiting_for_the_sa_or_for_nothing_loses_messages_and_says_how_many() {
    for ready in ["sa", "none"] {
        in_lab(Lab::small(), || {
            let receiver = recv(RECEIVER, "");
            let sender = in_held_sweep(|| {
                let sender = start_send(SENDER, &format!("--ready {ready}"));
                let has_begun = || !journal(&format!("chained {SENDER}")).is_empty();
                eventually("the blast is over", || has_begun() && !sender.is_blasting());
                sender
            });
            let report = sender.finish().report(1);
            let delivery = delivery_to(&report, RECEIVER);
            assert_eq!((delivery.received, delivery.lost, &delivery.lost_ranges[..]), (0, Some(1000), &[[0, 999]][..]));
            assert_has(&finding(&report, "messages_lost").message.replace(',', ""), "lost 1000 of 1000");
            assert_eq!(receiver.finish().report(1).deliveries, report.deliveries);
            assert_eq!(report.readiness.unwrap().sa.status, SaStatus::Confirmed);
        });
    }
}

fn mckey(options: &[&str], host: &str, arguments: &str) -> Command {
    // It spins while it waits, and prints on standard output, which `wait_for` does not read.
    let mut command = on_with(options, host, "sh");
    command.args(["-c", &format!("exec nice -n 19 stdbuf -oL mckey {arguments} >&2")]);
    command
}

#[test]
fn stock_mckey_hangs_in_a_sweep_without_its_sleep_and_passes_when_idle() {
    in_lab(Lab::small(), || {
        let mut receiver = probe::start(&mut mckey(&["--no-sleep"], RECEIVER, "-m 239.1.2.3"));
        receiver.wait_for("receiving data");
        in_held_sweep(|| probe::run(&mut mckey(&["--no-sleep"], SENDER, "-m 239.1.2.3 -s"))).expect(0);
        // Stopped, it keeps whatever receives it has left.
        receiver.signal(Signal::SIGSTOP);
        let state = || fs::read_to_string(format!("/proc/{}/stat", receiver.id())).unwrap();
        eventually("it has stopped, and not ended", || state().contains(") T "));
        probe::run(&mut mckey(&[], SENDER, "-m 239.1.2.3 -s")).expect(0);
        receiver.signal(Signal::SIGCONT);
        assert_has(&receiver.finish().expect(0).stderr, "test complete");
        // Had the first ten arrived, the second ten would have found no receive.
        assert_eq!(out_of_buffer(RECEIVER), 0);
    });
}
