//! The tool loses nothing by itself, and passes only what it has tested.

use mcast_probe::{model::LimitedBy, report::Report};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, delivery_to, finding},
};

fn limited_by(report: &Report) -> LimitedBy {
    report.sent.as_ref().unwrap().limited_by.unwrap()
}

#[test]
fn no_shape_of_blast_overruns_a_receiver() {
    in_lab(Lab::small(), || {
        let _receivers =
            [recv(RECEIVER, "--keep --groups 40 --qps 2"), recv("h1-0", "--keep --groups 40 --queue-depth 600")];
        for shape in ["-C 50k", "-C 2k --qps 32", "-C 300 --groups 40 --qps 3", "--duration 200ms --latency"] {
            let report = send(&format!("-r 2 {shape}"), 0);
            assert!(report.deliveries.iter().all(|row| row.lost == Some(0) && row.received > 0), "{shape}");
        }
        let senders = ["h0-1", "h0-2", "h1-1", "h1-3"].map(|host| start_send(host, "-r 2 -C 50k"));
        senders.into_iter().for_each(|sender| assert_eq!(sender.finish().report(0).deliveries.len(), 3));
    });
}

#[test]
fn a_receiver_that_stands_still_holds_up_the_blast_and_is_named() {
    in_lab(Lab::small(), || {
        let (slow, _quick) = (recv(RECEIVER, ""), recv("h1-0", ""));
        let blast = Blast::start("-r 2 --duration 1h --max-outage 1min");
        slow.signal(SIGSTOP);
        std::thread::sleep(std::time::Duration::from_secs(2));
        slow.signal(SIGCONT);
        blast.await_more_deliveries();
        blast.sender.signal(nix::sys::signal::SIGINT);
        let report = blast.report(130);
        assert_eq!((limited_by(&report), delivery_to(&report, RECEIVER).lost), (LimitedBy::Receiver, Some(0)));
        assert_has(&finding(&report, "slow_receiver").message, RECEIVER);
    });
}

#[test]
fn neither_loss_nor_a_dead_receiver_stalls_a_blast() {
    in_lab(Lab::small(), || {
        let (lossy, dead) = (recv(RECEIVER, "--keep --queue-depth 64"), recv("h1-0", "--keep"));
        labctl(&["loss", RECEIVER, "60"]);
        let report = send("-r 2 -C 10k", 1);
        assert!((5500..6500).contains(&delivery_to(&report, RECEIVER).lost.unwrap()));
        assert_eq!(delivery_to(&report, "h1-0").lost, Some(0));

        drop(lossy);
        let _healthy = recv("h1-1", "");
        let blast = Blast::start("-r 2 --duration 3s --max-outage 2s");
        dead.signal(SIGKILL);
        let report = blast.report(1);
        assert_eq!((codes(&report)[0], delivery_to(&report, "h1-1").lost), ("receiver_silent", Some(0)));
    });
}

#[test]
fn an_open_loop_blast_tells_the_receivers_own_drops_from_the_fabrics() {
    in_lab(Lab::small(), || {
        let (starved, _lossy) = (recv(RECEIVER, "--queue-depth 64"), recv("h1-0", "--queue-depth 16384"));
        labctl(&["loss", "h1-0", "5"]);
        let sender = start_send(SENDER, "-r 2 -C 10k --open-loop --ready sleep:2s");
        eventually("the sender has joined", || joined_mlids(SENDER).len() == 1);
        starved.signal(SIGSTOP);
        eventually("the blast has overflowed the queue", || out_of_buffer(RECEIVER) > 9900);
        starved.signal(SIGCONT);
        let report = sender.finish().report(1);
        let [own, fabrics] = [RECEIVER, "h1-0"].map(|host| delivery_to(&report, host));
        assert!(own.lost > Some(9900) && own.lost_in_receiver == own.lost, "{own:?}");
        assert!(fabrics.lost > Some(0) && fabrics.lost_in_receiver == Some(0), "{fabrics:?}");
        assert_eq!(limited_by(&report), LimitedBy::Sender);
    });
}

#[test]
fn the_queue_goes_deeper_for_a_blast_that_does_not_wait() {
    in_lab(Lab::small(), || {
        // An ordinary user cannot raise the limit, but can look like root, which has none.
        let mut command = on(RECEIVER, "unshare");
        command.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
        let _roomy = probe::start(command.args([probe::BINARY, "recv", "--keep"])).joined();
        let mut command = on_with(&["--limit-memlock"], "h1-0", "prlimit");
        let _cramped = probe::start(command.args(["--memlock=8388608", probe::BINARY, "recv", "--keep"])).joined();
        let depths = |flags| {
            let report = send(&format!("-r 2 --max-loss 99% {flags}"), 0);
            [RECEIVER, "h1-0"].map(|host| delivery_to(&report, host).queue_depth)
        };
        let [usual, _] = depths("");
        assert_eq!(depths("--open-loop -C 10k"), [16_384, usual]);
        assert_eq!([depths("-C 10k"), depths("--rate 1k -C 10")], [[usual; 2]; 2]);
    });
}

#[test]
fn a_pause_of_the_sender_makes_no_burst_and_is_reported() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        labctl(&["cap", RECEIVER, "2000"]);
        let blast = Blast::start("--rate 1k -C 2000");
        blast.sender.signal(SIGSTOP);
        std::thread::sleep(std::time::Duration::from_millis(1500));
        blast.sender.signal(SIGCONT);
        let report = blast.report(0);
        let sent = report.sent.as_ref().unwrap();
        assert!(sent.pauses.unwrap().longest_us > 1_400_000 && sent.duration_us > 3_400_000, "{sent:?}");
        finding(&report, "sender_paused");
    });
}

#[test]
fn a_soak_that_was_mostly_not_sent_fails_at_both_ends() {
    in_lab(Lab::small(), || {
        let receiver = recv(RECEIVER, "");
        let blast = Blast::start("--rate 100 --duration 4s");
        blast.sender.signal(SIGSTOP);
        std::thread::sleep(std::time::Duration::from_secs(4));
        blast.sender.signal(SIGCONT);
        for report in [blast.report(1), receiver.finish().report(1)] {
            assert_eq!(codes(&report)[0], "rate_not_reached");
            assert!(report.sent.unwrap().duration_us > 4_000_000);
        }
    });
}

#[test]
fn a_receiver_waits_for_its_own_sender() {
    in_lab(Lab::small(), || {
        let (mut bystander, _wanted) = (recv("h1-3", ""), recv(RECEIVER, ""));
        send("--expect h1-2 --rate 1k", 0);
        bystander.wait_for("names only other hosts");
        let own = send_from("h0-2", "--expect h1-3", 0);
        assert_eq!(bystander.finish().report(0).run_id, own.run_id);
    });
}

#[test]
fn a_late_receiver_fails_on_what_it_lost_after_it_began_to_hear() {
    in_lab(Lab::small(), || {
        let _first = recv(RECEIVER, "");
        let blast = Blast::start("--rate 1k -C 5000");
        labctl(&["loss", "h1-3", "20"]);
        let [clean, lossy] = ["h1-0", "h1-3"].map(|host| recv(host, ""));
        blast.report(0);
        assert!(clean.finish().report(0).deliveries[0].lost > Some(0));
        assert_has(&lossy.finish().report(1).findings[0].message, "after it began to hear");
    });
}

#[test]
fn two_jobs_in_one_group_do_not_overrun_each_other() {
    in_lab(Lab::small(), || {
        for (first, second) in [("", ""), ("--session a", "--session b")] {
            let _receivers = [recv("h1-3", first), recv(RECEIVER, second)];
            let long = Blast::start(&format!("--expect h1-3 --duration 1h {first}"));
            let short = send_from("h0-2", &format!("--expect h1-2 -C 300k {second}"), 0);
            long.sender.signal(nix::sys::signal::SIGINT);
            assert_eq!(delivery_to(&long.report(130), "h1-3").lost, Some(0));
            assert!(first.is_empty() || short.receivers.len() == 1);
        }
    });
}

#[test]
fn the_time_that_a_blast_waits_for_a_dead_link_counts_as_loss() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        let blast = Blast::start("--duration 4s --max-loss 10%");
        labctl(&["cut", RECEIVER, "in"]);
        std::thread::sleep(std::time::Duration::from_secs(2));
        labctl(&["cut", RECEIVER, "none"]);
        assert_has(&finding(&blast.report(1), "messages_unsent").message, "stood still in outages");
    });
}
