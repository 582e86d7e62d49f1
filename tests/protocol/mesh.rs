//! The ranks of a mesh.

use std::time::Duration;

use fastrand::Rng;
use mcast_probe::protocol::follower::Exit;

use crate::{
    network::Faults,
    world::{CALM, Command, Cut, Host, Scenario, TIMEOUT},
};

fn mesh(ranks: usize, all_at_once: bool) -> Scenario {
    Scenario { command: Command::Mesh { all_at_once }, hosts: ranks, ..CALM }
}

#[test]
fn every_cell_equals_what_the_network_delivered() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario { faults: Faults::random(&mut rng), ..mesh(rng.usize(2..10), rng.bool()) };
        let world = scenario.play(seed);
        let matrices = world.report(0).mesh.as_ref().unwrap();
        for (from, to) in (0..scenario.hosts).flat_map(|from| (0..scenario.hosts).map(move |to| (from, to))) {
            let lost = scenario.count - world.delivered(from, to).len() as u64;
            assert_eq!(matrices.lost[from][to], (from != to).then_some(lost), "seed {seed}");
            assert_eq!(matrices.join_to_ready_us[from][to].is_some(), from != to, "seed {seed}");
            assert_eq!(world.exit(to), Some(Exit::Told((!world.codes(0).is_empty()).into())), "seed {seed}");
        }
        assert!(scenario.faults.loss > 0.0 || world.codes(0).is_empty(), "seed {seed}");
    }
}

#[test]
fn a_dead_rank_hangs_nobody() {
    let world = Scenario { dies: Some(2), ..mesh(4, false) }.play(1);
    assert_eq!((world.codes(0), world.exit(3)), (vec!["ranks_silent"], Some(Exit::Told(1))));
    assert!(world.network.now < Duration::from_secs(7));

    let world = Scenario { dies: Some(0), ..mesh(4, false) }.play(1);
    assert!((1..4).all(|rank| world.codes(rank) == ["rank_0_silent"]) && world.network.now < Duration::from_secs(7));
}

#[test]
fn a_rank_that_hears_nothing_on_the_group_still_sends_and_gives_its_account() {
    for deaf in [0, 2] {
        let cut = Cut { stage: 0, host: deaf, inbound: true, kind: |_, on_group| on_group };
        let world = Scenario { cut: Some(cut), ..mesh(4, false) }.play(1);
        let lost = &world.report(0).mesh.as_ref().unwrap().lost;
        assert_eq!((world.codes(0)[0], lost[1][deaf], lost[deaf][1]), ("fault_at_receiver", Some(20), Some(0)));
    }
}

#[test]
fn a_rank_that_gets_no_unicast_is_named_and_ends_with_the_job() {
    let cut = Cut { stage: 0, host: 2, inbound: true, kind: |_, on_group| !on_group };
    let world = Scenario { cut: Some(cut), ..mesh(3, false) }.play(1);
    assert_eq!((world.codes(0), &world.report(0).missing_receivers), (vec!["ranks_unreachable"], &vec!["h2".into()]));
    assert!(world.exit(2) == Some(Exit::Told(1)) && world.network.now < TIMEOUT + Duration::from_secs(1));
}

/// docs/mesh.md quotes what `--nocapture` prints.
#[test]
fn a_thousand_ranks_finish_with_little_control_traffic() {
    for (ranks, all_at_once) in [(32, false), (1000, false), (1000, true)] {
        let world =
            Scenario { count: 1, queue_depth: if all_at_once { 4096 } else { 2 }, ..mesh(ranks, all_at_once) }.play(1);
        let lost = world.report(0).mesh.iter().flat_map(|matrices| &matrices.lost).flatten();
        assert_eq!(lost.filter(|&&lost| lost == Some(0)).count(), ranks * (ranks - 1));
        assert!((0..ranks).all(|rank| world.exit(rank) == Some(Exit::Told(0))));
        let most = |count: fn(&Host) -> u64| world.hosts[1..].iter().map(count).max().unwrap();
        let (probes, control) = (most(|host| host.probes), most(|host| host.control_packets));
        let (of_rank_0, took) = (world.hosts[0].control_packets, world.hosts[0].ended_at.unwrap());
        println!(
            "{ranks} ranks, all at once {all_at_once}: {probes} probes, {control} control, rank 0 {of_rank_0}, {took:?}"
        );
        assert!(control < 2 * ranks as u64 && of_rank_0 < 100 * ranks as u64);
    }
}
