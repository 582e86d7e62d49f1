//! One sender and its receivers.

use std::time::Duration;

use fastrand::Rng;
use mcast_probe::{
    model::{Ready, Standing},
    protocol::{
        MAX_WAIT,
        action::{Action, Event},
        follower::Exit,
        message::{Cue, End, Ending, Message, NextRun, Terms},
        node::Node,
        wire::{Control, RunId, Session},
    },
    report::{Delivery, Verdict},
};

use crate::{
    network::{Faults, peer},
    world::{CALM, Command, Cut, Scenario, TIMEOUT, World},
};

fn send(receivers: usize, ready: Ready) -> Scenario {
    Scenario { command: Command::Send { wanted: receivers, ready }, hosts: receivers + 1, ..CALM }
}

fn delivery(world: &World, host: usize) -> &Delivery {
    let deliveries = &world.report(0).deliveries;
    deliveries.iter().find(|delivery| delivery.receiver.host == format!("h{host}")).expect("its account came")
}

/// Both ends report the same, and that is what the network did.
fn assert_exact(world: &World) {
    for host in 1..world.scenario.hosts {
        let (delivery, distinct) = (delivery(world, host), world.delivered(0, host));
        assert_eq!((delivery.standing, delivery), (Standing::Gated, &world.report(host).deliveries[0]));
        let lost: Vec<_> = delivery.lost_ranges.iter().flat_map(|&[first, last]| first..=last).collect();
        assert_eq!(lost, Vec::from_iter((0..world.scenario.count).filter(|sequence| !distinct.contains(sequence))));
        assert_eq!((delivery.received, delivery.lost), (distinct.len() as u64, Some(lost.len() as u64)));
        // A complete and clean account closes at once, so the copy of a last message may come too late for it.
        let copies = (world.hosts[host].arrivals.len() - distinct.len()) as u64;
        assert!(delivery.duplicated == copies || delivery.duplicated + delivery.reordered + lost.len() as u64 == 0);
        assert_eq!(world.report(host).verdict == Verdict::Pass, lost.is_empty());
    }
}

#[test]
fn counts_are_exact_whatever_is_lost_doubled_or_reordered() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario {
            count: [1, 2, 50, 300][rng.usize(..4)],
            faults: Faults::random(&mut rng),
            forwarding_step: Duration::from_micros(rng.u64(..3000)),
            ..send(rng.usize(1..=8), if rng.u8(..4) == 0 { Ready::None } else { Ready::Handshake })
        };
        println!("seed {seed}");
        assert_exact(&scenario.play(seed));
    }
}

#[test]
fn a_thousand_receivers_finish_with_control_traffic_that_grows_linearly() {
    let faults = Faults { loss: 0.1, duplication: 0.05, jitter: Duration::from_micros(200) };
    let packets_each = |receivers| {
        let world = Scenario { faults, ..send(receivers, Ready::Handshake) }.play(1);
        assert_exact(&world);
        world.hosts.iter().map(|host| host.probes + host.control_packets).sum::<u64>() / receivers as u64
    };
    let (hundred, thousand) = (packets_each(100), packets_each(1000));
    assert!(thousand <= hundred * 3 / 2 && thousand < 50, "{hundred} and {thousand} packets for each receiver");
}

#[test]
fn join_to_ready_brackets_the_moment_that_the_switch_began_to_forward() {
    for step_us in [150, 4000, 1_500_000] {
        let world = Scenario { forwarding_step: Duration::from_micros(step_us), ..CALM }.play(2);
        for host in 1..=2 {
            let (delivery, truth) = (delivery(&world, host), step_us * host as u64);
            let (min, max) = (delivery.join_to_ready_min_us.unwrap(), delivery.join_to_ready_us.unwrap());
            assert!(
                min <= truth && truth <= max && max - min <= (truth / 50).clamp(101, 1000).max(truth / 100) + 1,
                "{min} {max}"
            );
        }
        assert_eq!(world.report(0).verdict, Verdict::Pass);
    }
}

#[test]
fn each_kind_of_readiness_starts_the_blast_when_it_should() {
    let ms = Duration::from_millis;
    // The last switch forwards after 40 ms.
    let started = |ready, listed_ms| {
        let world = Scenario { forwarding_step: ms(20), listed_at: ms(listed_ms), ..send(2, ready) }.play(3);
        (world.blasted_at.unwrap().as_millis(), delivery(&world, 2).lost_at_start)
    };
    assert_eq!(started(Ready::Handshake, 10), (40, 0));
    assert_eq!(started(Ready::Handshake, 45), (45, 0));
    assert_eq!(started(Ready::Sa, 10), (10, 20));
    assert_eq!(started(Ready::None, 10), (0, 20));
    assert_eq!(started(Ready::SleepUs(30_000), 10), (30, 20));
    assert_eq!(started(Ready::SleepUs(50_000), 10), (50, 0));
}

#[test]
fn an_sa_that_never_answers_holds_up_nothing_for_ever() {
    let world = Scenario { listed_at: Duration::MAX, ..CALM }.play(1);
    assert!(world.report(0).verdict == Verdict::Pass && world.blasted_at > Some(TIMEOUT));
    let world = Scenario { listed_at: Duration::MAX, ..send(2, Ready::Sa) }.play(1);
    assert_eq!((world.codes(0), world.blasted_at), (vec!["sa_required"], None));
}

#[test]
fn too_few_receivers_end_both_sides_without_a_blast() {
    let world = Scenario { hosts: 3, ..send(3, Ready::Handshake) }.play(4);
    assert_eq!((world.codes(0), world.codes(1)), (vec!["receivers_not_heard"], vec!["sender_not_ready"]));
    assert_eq!(world.blasted_at, None);
}

#[test]
fn nobody_waits_for_ever_for_a_dead_peer() {
    let world = Scenario { dies: Some(1), ..CALM }.play(5);
    assert_eq!((world.codes(0), delivery(&world, 2).received), (vec!["receiver_silent"], 20));

    let mut lost_cue = Scenario { dies: Some(0), open_loop: true, ..CALM };
    lost_cue.cut = Some(Cut { stage: 3, host: 0, inbound: false, kind: |_, _| true });
    let world = lost_cue.play(6);
    assert_eq!((world.codes(1), world.report(1).deliveries[0].received), (vec!["sender_silent"], 20));
}

/// A peer that announces another run under ever new identifiers, each with a year's patience.
#[test]
fn runs_that_never_begin_neither_fill_a_receiver_nor_suspend_its_timeout() {
    let mut node = CALM.standing_receiver();
    let (mut now, mut cut_short) = (Duration::ZERO, 0);
    let mut turn = |node: &mut Node, now| {
        node.tick(now);
        let actions = std::iter::from_fn(|| node.next_action());
        cut_short += actions.filter(|action| matches!(action, Action::Tell(Event::CutShort(_)))).count();
        cut_short
    };
    for nonce in 0..1000 {
        let terms = Terms { invocation: nonce, patience: MAX_WAIT, ..CALM.terms() };
        let end = End { ending: Ending::Complete, next_run: NextRun::Another, exit_status: 0 };
        for message in [Message::Cue(Cue::default()), Message::End(end, Some((Box::new(terms), Standing::Gated)))] {
            let run = RunId { session: Session::named(""), nonce };
            node.hear(now, None, peer(0), Control { run, reply_to: peer(0).qpn, message });
        }
    }
    assert_eq!(turn(&mut node, now), 1000 - 64);
    now += TIMEOUT;
    assert_eq!((turn(&mut node, now), node.follower.unwrap().exit), (1000, Some(Exit::NobodyCame)));
}

#[test]
fn unanswered_probes_back_off() {
    let world = Scenario { hosts: 1, ..CALM }.play(1);
    // Each e-fold of the wait past 100 ms takes a hundred probes.
    assert!((600..750).contains(&world.hosts[0].probes) && world.hosts[0].control_packets < 10);
}
