//! `settle` against a real OpenSM, in the InfiniBand lab.

use std::process::Command;

use mcast_probe::report::settle::{Phase, TrialOutcome};
use nix::sys::signal::{SIGINT, SIGKILL};

use crate::{
    hosts::{MLID, bystander, recv},
    ib::*,
    probe::{self, BINARY, assert_has, finding},
};

fn settle(options: &[&str], arguments: &str) -> Command {
    let mut command = on_with(options, "h0-1", BINARY);
    command.args(["settle", "--gap", "0s"]).args(arguments.split_whitespace());
    command
}

fn has_trial_groups() -> bool {
    stdout_of(on("h0-2", "saquery").arg("-g")).contains("fff:58")
}

#[test]
fn every_order_times_every_phase_and_leaves_no_group_behind() {
    in_lab(Lab::small(), || {
        let receivers = [recv("h1-1", "--senders 5"), recv("h0-3", "--senders 5")];
        for order in ["sender-last", "receiver-last", "together", "traffic"] {
            let settle = probe::run(&mut settle(&[], &format!("-r 2 --trials 3 --order {order} --json")))
                .report(0)
                .settle
                .unwrap();
            assert_eq!(
                settle.phases.iter().map(|times| (times.phase, times.finished)).collect::<Vec<_>>(),
                Phase::ALL.map(|phase| (phase, 3))
            );
            assert!(settle.trials[0].mgid != settle.trials[1].mgid && settle.covering_sleep_us.is_some());
            for trial in &settle.trials {
                let mut kinds: Vec<_> = trial.switches.iter().map(|time| &time.switch.description[..4]).collect();
                kinds.sort_unstable();
                assert_eq!(kinds, ["leaf", "leaf", "spin"], "{order}");
            }
        }
        let summary = probe::run(&mut settle(&[], "-r 2 --trials 2")).expect(0).stdout.clone();
        for part in ["PASS: ", "switches programmed", "█", "sleeping 3s", "for the SA alone", "under 77.64% of joins"]
        {
            assert_has(&summary, part);
        }
        for receiver in receivers {
            assert_has(&receiver.finish().expect(0).stdout, "took part in 3 trials of h0-1");
        }
        eventually("the groups are gone", || !has_trial_groups());
    });
}

#[test]
fn during_sweeps_the_sa_lists_a_member_that_no_switch_forwards_to() {
    in_lab(Lab::new(36, 18, 18), || {
        let _receiver = recv("h20-1", "");
        let _sweeps =
            probe::start(Command::new("sh").args(["-c", "while labctl sweep --wait; do :; done >/dev/null 2>&1"]));
        let settle = probe::run(&mut settle(&[], "--trials 5 --trial-timeout 1min --timeout 1min --json"))
            .report(0)
            .settle
            .unwrap();
        assert!(settle.lossy_after_sa.unwrap() > 0 && settle.sleeps[0].lossy_trials > 0);
        for trial in settle.trials.iter().filter(|trial| trial.first_delivery_min_us > Some(0)) {
            // Two instruments bracket one moment, so their brackets overlap.
            let closed_us = trial.switches.iter().map(|switch| switch.programmed_min_us).max();
            assert!(closed_us <= trial.first_delivery_us.map(|time| time + 50_000), "{trial:?}");
            assert!(trial.first_delivery_min_us <= trial.programmed_us, "{trial:?}");
        }
    });
}

#[test]
fn a_trial_that_times_out_is_kept_and_fails_the_run() {
    in_lab(Lab::small(), || {
        // The tree of the default group, which carries the orders, is built first and then never changes.
        let _members = (recv("h1-1", ""), bystander("h0-1"));
        eventually("the tree is whole", || labctl(&["tree", MLID]).lines().count() == 3);
        labctl(&["slow-tables", "1h"]);
        let running = probe::start(&mut settle(&[], "--trials 12 --trial-timeout 200ms --json"));
        eventually("the receiver is in its second trial", || joined_mlids("h1-1").len() > 2);
        labctl(&["slow-tables", "0s"]);
        let report = running.finish().report(1);
        finding(&report, "trials_timed_out");
        let settle = report.settle.unwrap();
        let failed: Vec<_> = settle.trials.iter().filter(|trial| trial.outcome == TrialOutcome::TimedOut).collect();
        assert_eq!((settle.trials.len(), settle.covering_sleep_us, &*failed[0].unreached[0].host), (12, None, "h1-1"));
        assert_eq!(settle.trials[0].outcome, TrialOutcome::TimedOut);
        assert_eq!(settle.sleeps.last().unwrap().lossy_trials, failed.len() as u64);
    });
}

#[test]
fn phases_that_cannot_be_watched_are_absent_with_the_reason() {
    in_lab(Lab::small(), || {
        let _receiver = recv("h1-1", "--keep");
        for (options, flag, code, sa) in [
            (&["--no-smp"][..], "", "smp_unavailable", true),
            (&["--no-umad"], "", "smp_unavailable", false),
            (&[], "--no-switches", "switches_not_watched", true),
        ] {
            let report = probe::run(&mut settle(options, &format!("--trials 1 --json {flag}"))).report(0);
            finding(&report, code);
            let trial = &report.settle.unwrap().trials[0];
            assert_eq!(
                (trial.programmed_us, trial.sa_visible_us.is_some(), trial.first_delivery_us.is_some()),
                (None, sa, true)
            );
        }
    });
}

#[test]
fn a_group_that_exists_is_not_touched() {
    in_lab(Lab::small(), || {
        let (_receiver, _feed) = (recv("h1-1", "--keep"), recv("h1-2", "-m 239.255.88.0"));
        let settle_in = |count| probe::run(&mut settle(&[], &format!("--trials 2 --group-count {count} --json")));
        finding(&settle_in(1).report(4), "group_in_use");
        let trials = settle_in(2).report(0).settle.unwrap().trials;
        assert!(trials.iter().all(|trial| trial.mgid.unwrap().to_string().ends_with("5801")));
    });
}

#[test]
fn a_run_that_is_cut_short_keeps_its_trials() {
    in_lab(Lab::small(), || {
        let receiver = recv("h1-1", "--keep");
        let under_way = || {
            let (joins, running) = (joined_mlids("h0-1").len(), probe::start(&mut settle(&[], "--trials 1000 --json")));
            eventually("two trials are over", || joined_mlids("h0-1").len() > joins + 3);
            running
        };
        let running = under_way();
        running.signal(SIGINT);
        assert!(running.finish().report(130).settle.unwrap().trials.len() >= 2);
        eventually("the groups are gone", || !has_trial_groups());

        let running = under_way();
        receiver.signal(SIGKILL);
        let report = running.finish().report(1);
        assert!(
            finding(&report, "receiver_gone").message.starts_with("h1-1") && report.settle.unwrap().trials.len() >= 2
        );
    });
}

#[test]
fn a_trial_of_several_groups_waits_for_all_of_them() {
    in_lab(Lab::small(), || {
        let receiver = recv("h1-2", "");
        let report = probe::run(&mut settle(&[], "--json --trials 2 --groups 4 --tos 8 --trace")).report(0);
        assert_eq!((report.settle.unwrap().trials.len(), report.paths.len()), (2, 1));
        assert_eq!((receiver.finish().report(0).trials_served, joined_mlids("h1-2").len()), (Some(2), 1 + 2 * 4));
    });
}

#[test]
fn a_study_without_all_its_receivers_fails() {
    in_lab(Lab::small(), || {
        let _receiver = recv("h1-2", "");
        let flags = "--json -r 2 --allow-missing --timeout 2s --trials 1";
        let report = probe::run(&mut settle(&[], flags)).report(1);
        assert_eq!((&*report.findings[0].code, report.settle.unwrap().trials.len()), ("receivers_missing", 1));
    });
}
