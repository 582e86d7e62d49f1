//! Nothing of ours enters another program's group.

use nix::sys::signal::Signal::SIGINT;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, BINARY, Running, assert_has},
};

const GROUP: &str = "239.1.2.3";

/// Publishes several times a second.
fn feed() -> Running {
    let once = format!("\"$0\" mckey -m {GROUP} -b 10.1.1.0 -s -C 1 --pause 100ms");
    let line = format!("while {once} >/dev/null; do echo published >&2; done");
    let mut feed = probe::start(on("h1-0", "sh").args(["-c", &line, BINARY]));
    feed.wait_for("published");
    feed
}

/// A member of the group, which notes any probe as another session's.
fn subscriber() -> Running {
    recv("h1-3", &format!("-m {GROUP} --session subscriber"))
}

fn heard_a_probe(subscriber: Running) -> bool {
    subscriber.signal(SIGINT);
    codes(&subscriber.finish().report(130)).contains(&"other_session")
}

#[test]
fn no_command_probes_a_live_feed() {
    in_lab(Lab::small(), || {
        let (subscriber, _feed, _receiver) = (subscriber(), feed(), recv(RECEIVER, ""));
        let settle = format!("settle --first-group {GROUP} --group-count 1 --gap 0s");
        let named =
            ["send", "send -o", "settle", "mesh --rank 0 --ranks 2"].map(|command| format!("{command} -m {GROUP}"));
        let commands = named.iter().flat_map(|command| [(SENDER, command), ("--no-umad h0-1", command)]);
        for (host, command) in commands.chain([("--no-umad h0-1", &settle)]) {
            let report = probe::run(&mut mcast_probe(host, &format!("{command} --json"))).report(4);
            assert_eq!(codes(&report)[0], "group_in_use", "{command}");
        }
        assert!(!heard_a_probe(subscriber));
    });
}

#[test]
fn a_sender_that_waits_stops_when_a_feed_begins_unless_it_shares_the_group() {
    in_lab(Lab::small(), || {
        let sender = start_send(SENDER, &format!("-m {GROUP}"));
        eventually("it has joined", || !joined_mlids(SENDER).is_empty());
        let _feed = feed();
        assert_eq!(codes(&sender.finish().report(4))[0], "group_in_use");
        assert_eq!(joined_mlids(SENDER).len(), 1, "a new group is not listened to first");

        let (subscriber, _receiver) = (subscriber(), recv(RECEIVER, &format!("-m {GROUP}")));
        send(&format!("-m {GROUP} --share-group --rate 1k"), 0);
        assert!(heard_a_probe(subscriber));
    });
}

#[test]
fn well_known_groups_are_not_even_joined() {
    in_lab(Lab::small(), || {
        for command in [
            "send -m 224.0.0.251",
            "send -m ff15::1 -p ipoib",
            "send -p ipoib -M ff12:401b:ffff::ffff:ffff",
            "send -m 239.255.254.255 --groups 2",
            "settle --first-group 224.0.0.1",
        ] {
            let report = probe::run(&mut mcast_probe(SENDER, &format!("{command} --json"))).report(4);
            assert_has(&report.findings[0].message, "well-known");
        }
        assert!(joined_mlids(SENDER).is_empty());
    });
}

#[test]
fn members_that_the_sa_shows_must_be_receivers() {
    in_lab(Lab::small(), || {
        let flags = format!("-m {GROUP} --sa-key 1");
        let (quiet, _receiver) = (subscriber(), recv(RECEIVER, &format!("-m {GROUP} --keep")));
        assert_has(&send(&flags, 4).findings[0].message, "lists 2 other ports");
        assert!(!heard_a_probe(quiet));
        send(&flags, 0);

        // Here the count fits, and the wanted receiver comes only after the SA was asked.
        let _subscriber = subscriber();
        let sender = start_send(SENDER, &format!("{flags} -r 2"));
        eventually("it has listened and joined", || joined_mlids(SENDER).len() == 5);
        let _second = recv("h1-1", &format!("-m {GROUP}"));
        let report = sender.finish().report(4);
        assert!(report.sent.is_none() && report.findings[0].message.contains("no part of this run"));
    });
}

#[test]
fn a_standing_receiver_joins_only_the_groups_that_its_flags_allow() {
    in_lab(Lab::small(), || {
        let settle = |code| {
            probe::run(&mut mcast_probe(SENDER, "settle --json --first-group 239.2.0.0 --trials 2 --gap 0s"))
                .report(code)
        };
        let strict = recv(RECEIVER, "--keep");
        assert_has(&settle(1).findings[0].message, "allow only 256 groups from 239.255.88.0");
        assert_eq!(joined_mlids(RECEIVER).len(), 1);
        drop(strict);
        let _open = recv(RECEIVER, "--keep --first-group 239.2.0.0");
        settle(0);
    });
}

#[test]
fn a_send_only_sender_beside_its_receiver_leaves_no_group_behind() {
    in_lab(Lab::small(), || {
        for command in ["send", "send", "send", "settle --trials 2 --gap 0s"] {
            let receiver = recv(SENDER, "");
            probe::run(&mut mcast_probe(SENDER, &format!("{command} -o --allow-local"))).expect(0);
            receiver.finish().expect(0);
        }
        eventually("the groups are gone", || !tool("saquery -g").contains("ff12:4001"));
    });
}
