//! Flow control.

use std::time::Duration;

use fastrand::Rng;
use mcast_probe::{
    model::{LimitedBy, Ready},
    protocol::{
        message::Message,
        wire::{Control, Packet},
    },
    report::Verdict,
};

use crate::{
    network::Faults,
    world::{CALM, Command, Cut, Scenario},
};

/// Host 1 has room for a tenth of the blast, and looks at its queue every millisecond.
const SLOW: Scenario = Scenario { count: 2000, queue_depth: 200, poll_gap: Duration::from_millis(1), ..CALM };

#[test]
fn a_slow_receiver_sets_the_pace_and_is_named() {
    let world = SLOW.play(1);
    let report = world.report(0);
    assert_eq!((report.verdict, report.sent.as_ref().unwrap().limited_by), (Verdict::Pass, Some(LimitedBy::Receiver)));
    let slow = report.findings.iter().find(|finding| finding.code == "slow_receiver").unwrap();
    assert!(slow.message.starts_with("h1 "), "{slow:?}");

    assert_eq!(Scenario { open_loop: true, ..SLOW }.play(1).codes(0), ["messages_lost"]);
}

#[test]
fn no_mesh_overruns_a_slow_rank() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let command = Command::Mesh { all_at_once: rng.bool() };
        let (hosts, count, queue_depth) = (rng.usize(2..12), rng.u64(1..300), rng.usize(64..200));
        let world = Scenario { command, hosts, count, queue_depth, ..SLOW }.play(seed);
        assert!(world.codes(0).is_empty() && world.delivered(0, 1).len() as u64 == count, "seed {seed}");
    }
}

#[test]
fn more_senders_than_buffers_take_turns() {
    let world = Scenario { command: Command::Mesh { all_at_once: true }, hosts: 9, queue_depth: 4, ..CALM }.play(1);
    assert!(world.codes(0).is_empty() && (0..9).all(|rank| world.delivered(rank, 1).len() == 20));
}

#[test]
fn lost_messages_and_lost_credits_stall_nothing() {
    let lossy = Scenario { faults: Faults { loss: 0.5, ..Faults::default() }, poll_gap: Duration::ZERO, ..SLOW };
    let deaf = Cut { stage: 2, host: 1, inbound: true, kind: |packet, _| matches!(packet, Packet::Data(_)) };
    let mute = Cut {
        kind: |packet, _| matches!(packet, Packet::Control(Control { message: Message::Credit(_), .. })),
        inbound: false,
        ..deaf
    };
    let cut = |cut| Scenario { cut: Some(cut), ..SLOW };
    for (scenario, verdict) in [(lossy, Verdict::Fail), (cut(deaf), Verdict::Fail), (cut(mute), Verdict::Pass)] {
        let world = scenario.play(1);
        let (report, sent) = (world.report(0), world.report(0).sent.as_ref().unwrap());
        assert_eq!((report.verdict, sent.messages), (verdict, 2000));
        assert!(sent.duration_us < 500_000, "{sent:?}");
        let has = |code| report.findings.iter().any(|finding| finding.code == code);
        assert_eq!((has("slow_receiver"), has("credits_lost")), (false, verdict == Verdict::Pass));
    }
}

/// docs/send-recv.md quotes what `--nocapture` prints.
#[test]
fn a_thousand_receivers_each_send_four_credits_a_window() {
    let (command, count) = (Command::Send { wanted: 1000, ready: Ready::Handshake }, 6000);
    let world = Scenario { command, hosts: 1001, count, queue_depth: 4096, ..CALM }.play(1);
    let credits = world.hosts.iter().map(|host| host.credits).sum::<u64>();
    let (each, own) = (credits as f64 / count as f64, world.hosts[0].control_packets);
    println!("{each:.2} credits for each message; the sender sent {own} control packets in all");
    assert!(world.codes(0).is_empty() && each < 3.0);
}
