//! The trials of `settle`.

use std::time::Duration;

use mcast_probe::model::JoinOrder::{self, ReceiverLast, SenderLast, Together, Traffic};

use crate::world::{CALM, Command, Scenario};

fn settle(order: JoinOrder, step_ms: u64) -> Scenario {
    Scenario { command: Command::Settle(order), forwarding_step: Duration::from_millis(step_ms), ..CALM }
}

#[test]
fn each_order_times_the_slowest_switch_from_the_last_join() {
    // The switch of host N takes N times 30 ms. With traffic, each host in turn is the last to join.
    for (order, truths_ms) in
        [(SenderLast, [60, 60]), (ReceiverLast, [60, 60]), (Together, [60, 60]), (Traffic, [30, 60])]
    {
        let world = settle(order, 30).play(1);
        assert_eq!((world.trials.len(), world.report(1).trials_served), (2, Some(2)), "{order:?}");
        for (trial, truth) in world.trials.iter().zip(truths_ms.map(Duration::from_millis)) {
            // A follower's join is placed by probes, which take the network's latency.
            let (first, slack) = (trial.first_delivery.unwrap(), Duration::from_micros(10));
            assert!(first.min <= truth && truth <= first.max + slack, "{order:?}: {first:?}");
            assert!(first.max - first.min <= Duration::from_millis(1) && trial.flow_after_leave < Some(slack * 100));
        }
    }
}

#[test]
fn a_trial_that_does_not_deliver_in_time_names_who_was_not_reached() {
    let world = settle(SenderLast, 1500).play(1);
    let unreached = world
        .trials
        .iter()
        .map(|trial| (trial.first_delivery, Vec::from_iter(trial.unreached.iter().map(|port| &*port.host))));
    assert_eq!(Vec::from_iter(unreached), [(None, vec!["h2"]), (None, vec!["h2"])]);
}
