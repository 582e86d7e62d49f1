//! The mckey mode beside the stock program.

use std::{os::unix::fs::symlink, process::Command};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, BINARY, Finished, Running, assert_has},
};

fn ours(host: &str, arguments: &str) -> Command {
    mcast_probe(host, &format!("mckey --pause 0s {arguments}"))
}

fn stock(host: &str, arguments: &str) -> Command {
    let mut command = on_with(&["--no-sleep"], host, "mckey");
    command.args(arguments.split(' '));
    command
}

/// Starts a receiver, and waits until the switches forward its group across the spine, as they do once the sender's
/// port is in it. The second value keeps that port in it.
fn listening(mut receiver: Command, group: &str) -> (Running, Running) {
    let (joins, holds) = (joined_mlids(RECEIVER).len(), joined_mlids(SENDER).len());
    let receiver = probe::start(&mut receiver);
    eventually("the receiver has joined", || joined_mlids(RECEIVER).len() > joins);
    let holder = probe::start(&mut mcast_probe(SENDER, &format!("mckey -C 0 --pause 1h -b 10.1.0.1 {group}")));
    eventually("the sender's port has joined", || joined_mlids(SENDER).len() > holds);
    sweep();
    (receiver, holder)
}

fn without_mlid(run: &Finished) -> Vec<&str> {
    run.expect(0).stdout.split_whitespace().filter(|word| !word.starts_with("0xc")).collect()
}

#[test]
fn either_end_works_against_stock_mckey_and_prints_the_same_lines() {
    in_lab(Lab::small(), || {
        for (group, rest) in [
            ("-m 239.1.2.3", "-C 10"),
            ("-m 239.1.2.4 -p 0x2", "-C 3000 -S 2048"),
            ("-M ff12:4001:ffff::99", "-c 2 -S 1"),
        ] {
            let (receiving, sending) =
                (format!("{group} {rest} -b 10.1.1.2"), format!("{group} {rest} -b 10.1.0.1 -s"));
            let (receiver, _holder) = listening(stock(RECEIVER, &receiving), group);
            let (our_sender, stock_receiver) = (probe::run(&mut ours(SENDER, &sending)), receiver.finish());
            let (receiver, _holder) = listening(ours(RECEIVER, &receiving), group);
            let (stock_sender, our_receiver) = (probe::run(&mut stock(SENDER, &sending)), receiver.finish());
            assert_eq!(without_mlid(&our_sender), without_mlid(&stock_sender));
            assert_eq!(without_mlid(&our_receiver), without_mlid(&stock_receiver));
        }
    });
}

#[test]
fn under_the_name_mckey_it_only_joins_when_there_is_nothing_to_send() {
    in_lab(Lab::small(), || {
        let folder = tempfile::tempdir().unwrap();
        let mckey = folder.path().join("mckey");
        symlink(BINARY, &mckey).unwrap();
        for arguments in ["-m 239.1.2.3 -C 0", "-s -m 239.1.2.3 -S 0", "-sol -m239.1.2.3 -C0"] {
            let renamed = probe::run(on(SENDER, &mckey).args(arguments.split(' ')).args(["--pause", "0s"]));
            assert_eq!(without_mlid(&renamed), without_mlid(&probe::run(&mut stock(SENDER, arguments))));
            assert_has(&renamed.stdout, "mckey: joined dgid: ff12:4001:ffff::f01:203 mlid 0xc0");
        }
        probe::run(on(SENDER, &mckey).arg("-x")).expect(1);
        assert_has(&probe::run(&mut ours(SENDER, "-M 0 -b 10.1.0.1 -C 0")).expect(0).stdout, "joined dgid: ff12:a01b:");
    });
}

#[test]
fn it_sends_nothing_but_its_messages_and_counts_those_that_are_missing() {
    in_lab(Lab::small(), || {
        let (receiver, _holder) = listening(ours(RECEIVER, "-m 239.1.2.3 -C 11 --quiet-time 1s"), "-m 239.1.2.3");
        probe::run(&mut ours(SENDER, "-m 239.1.2.3 -s")).expect(0);
        let ended = receiver.finish();
        assert_has(&ended.expect(1).stderr, "received 10 of 11 messages");
        assert!(ended.stdout.ends_with("return status 1\n") && !ended.stdout.contains("transfers complete"));
    });
}

#[test]
fn an_error_never_ends_in_success() {
    in_lab(Lab::small().narrow("h1-3"), || {
        let _creator = bystander(RECEIVER);
        let refused = probe::run(&mut ours("h1-3", "-m 239.255.77.77 -s"));
        assert_has(&refused.expect(255).stdout, "RDMA_CM_EVENT_MULTICAST_ERROR, error: -22");
        assert_has(&refused.stderr, "runs at only 2.5 Gb/s");
        assert_has(
            &probe::run(&mut ours(SENDER, "-m 239.1.2.3 -s -S 2049")).expect(255).stdout,
            "larger than active mtu",
        );
        probe::run(&mut ours(SENDER, "-m 239.1.2.3 --timeout 10ms")).expect(1);
    });
}
