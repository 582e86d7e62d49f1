//! Joining while OpenSM sweeps 648 hosts, when the SA lists a member long before any switch forwards to it.

use std::{fs, process::Command};

use mcast_probe::report::{Report, SaStatus};
use nix::sys::signal::Signal;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, delivery_to, finding},
};

const FAR: &str = "h35-17";
/// On a busy machine a sweep may end before a sender has started, which makes that attempt an idle one.
const SPARE_ATTEMPTS: usize = 20;

fn large() -> Lab {
    Lab::new(36, 18, 18)
}

fn sweeps_ended() -> usize {
    fs::read_to_string(lab_file("opensm-h0-0.log")).unwrap().matches("SUBNET UP").count()
}

/// Starts a sender during a sweep, and waits for the sweep's end. Also says whether the join came before that.
fn start_in_sweep<T>(start: impl FnOnce() -> T) -> (T, bool) {
    let (sweeps, joins) = (sweeps_ended(), joined_mlids(SENDER).len());
    start_sweep();
    let sender = start();
    eventually("the sender has joined", || joined_mlids(SENDER).len() > joins);
    let in_time = sweeps_ended() == sweeps;
    eventually("the sweep has ended", || sweeps_ended() > sweeps);
    (sender, in_time)
}

/// A run on a group of its own, so that no earlier tree serves it.
fn run_in_sweep(group: &str, arguments: &str) -> (Report, bool) {
    let receiver = recv(FAR, &format!("-m {group}"));
    let (sender, in_time) = start_in_sweep(|| start_send(SENDER, &format!("-m {group} {arguments}")));
    let sent = sender.finish();
    let code = i32::from(sent.code != Some(0));
    let report = sent.report(code);
    assert_eq!(receiver.finish().report(code).deliveries, report.deliveries);
    (report, in_time)
}

#[test]
fn the_handshake_loses_nothing_in_20_of_20_sweeps() {
    in_lab(large(), || {
        let runs = (0..20 + SPARE_ATTEMPTS).map(|attempt| run_in_sweep(&format!("239.1.1.{attempt}"), ""));
        let checked = runs.inspect(|(report, _)| {
            let delivery = delivery_to(report, FAR);
            assert_eq!((delivery.received, delivery.lost), (1000, Some(0)));
            assert_eq!(report.readiness.as_ref().unwrap().sa.status, SaStatus::Confirmed);
        });
        assert_eq!(checked.filter(|(_, in_sweep)| *in_sweep).take(20).count(), 20);
    });
}

#[test]
fn waiting_for_the_sa_or_for_nothing_loses_messages_and_says_how_many() {
    in_lab(large(), || {
        for (index, ready) in ["sa", "none"].into_iter().enumerate() {
            let run = |attempt| run_in_sweep(&format!("239.1.{index}.{attempt}"), &format!("--ready {ready}")).0;
            let lossy = (0..SPARE_ATTEMPTS).map(run).find(|report| delivery_to(report, FAR).lost != Some(0));
            let report = lossy.unwrap_or_else(|| panic!("--ready {ready} lost nothing"));
            let delivery = delivery_to(&report, FAR);
            let lost = 1000 - delivery.received;
            assert_eq!((delivery.lost, &delivery.lost_ranges[..]), (Some(lost), &[[0, lost - 1]][..]));
            assert_has(&finding(&report, "messages_lost").message.replace(',', ""), &format!("lost {lost} of 1000"));
            assert_eq!(report.readiness.unwrap().sa.status, SaStatus::Confirmed);
        }
    });
}

fn mckey(options: &[&str], host: &str, arguments: &str) -> Command {
    // It spins while it waits, and prints on standard output, which `wait_for` does not read.
    let mut command = on_with(options, host, "sh");
    command.args(["-c", &format!("exec nice -n 19 stdbuf -oL mckey {arguments} >&2")]);
    command
}

#[test]
fn stock_mckey_hangs_in_a_sweep_without_its_sleep_and_passes_when_idle() {
    in_lab(large(), || {
        let hangs = |attempt: usize| {
            let group = format!("-m 239.1.1.{attempt}");
            let mut receiver = probe::start(&mut mckey(&["--no-sleep"], FAR, &group));
            receiver.wait_for("receiving data");
            let (hasty, _) = start_in_sweep(|| probe::run(&mut mckey(&["--no-sleep"], SENDER, &format!("{group} -s"))));
            hasty.expect(0);
            // Stopped, it keeps whatever receives it has left.
            receiver.signal(Signal::SIGSTOP);
            let state = || fs::read_to_string(format!("/proc/{}/stat", receiver.id())).unwrap();
            eventually("it has stopped or ended", || state().contains(") T ") || state().contains(") Z "));
            let still_waits = state().contains(") T ");
            let drops = out_of_buffer(FAR);
            probe::run(&mut mckey(&[], SENDER, &format!("{group} -s"))).expect(0);
            receiver.signal(Signal::SIGCONT);
            assert_has(&receiver.finish().expect(0).stderr, "test complete");
            // Had the first ten arrived, the second ten would have found no receive.
            still_waits && out_of_buffer(FAR) == drops
        };
        assert!((0..SPARE_ATTEMPTS).any(hangs));
    });
}
