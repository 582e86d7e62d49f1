//! `mesh` on Soft-RoCE.

use crate::{
    guest::{Capture, change, on},
    probe::{self, assert_has, finding},
};

#[test]
#[ignore = "needs the guest"]
fn a_mesh_runs_between_the_three_hosts() {
    let rank = |rank: u8| probe::start(&mut on(rank + 1, &format!("mesh --rank {rank} --ranks 3 -C 200")));
    let [first, others @ ..] = [0, 1, 2].map(rank);
    let mesh = first.finish().report(0).mesh.unwrap();
    assert_eq!(mesh.lost, [[None, Some(0), Some(0)], [Some(0), None, Some(0)], [Some(0), Some(0), None]]);
    others.into_iter().for_each(|rank| assert_eq!(rank.finish().expect(0).stdout, ""));
}

#[test]
#[ignore = "needs the guest"]
fn a_mesh_marks_its_data_and_times_round_trips() {
    let capture = Capture::start("h3");
    let flags = "--ranks 2 -C 50 --rate 200 --tos 0x68 --latency";
    let [first, second] = [0, 1].map(|rank| probe::start(&mut on(rank + 2, &format!("mesh --rank {rank} {flags}"))));
    let report = first.finish().report(0);
    second.finish().expect(0);
    assert_eq!(Vec::from_iter(report.latency.iter().map(|pair| (pair.samples, pair.answered))), [(50, 50); 2]);
    let data = capture.data();
    assert!(data.len() == 50 && data.iter().all(|packet| packet.tos == 0x68), "{} packets", data.len());
}

#[test]
#[ignore = "needs the guest"]
fn a_rank_that_gets_no_unicast_is_named_and_hangs_nobody() {
    let _filter = change(
        "tc qdisc add dev p3 root handle 1: prio bands 4 priomap 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 &&
         tc qdisc add dev p3 parent 1:4 netem loss 100% &&
         tc filter add dev p3 parent 1: protocol ip u32 match ip dst 10.77.0.3/32 flowid 1:4",
        "tc qdisc del dev p3 root",
    );
    let rank = |rank: u8| probe::start(&mut on(rank + 1, &format!("mesh --rank {rank} --ranks 3 -C 50 --timeout 8s")));
    let [first, others @ ..] = [0, 1, 2].map(rank);
    let report = first.finish().report(1);
    assert_has(&finding(&report, "ranks_unreachable").message, "h3 answered");
    assert_eq!(report.mesh.unwrap().lost[0], [None, Some(0), None]);
    for rank in others {
        rank.finish().expect(1);
    }
}

#[test]
#[ignore = "runs in the guest"]
fn ranks_that_send_more_than_a_queue_holds_lose_nothing() {
    let rank = |rank: u8| {
        crate::probe::start(&mut crate::guest::on(
            rank + 1,
            &format!("mesh --rank {rank} --ranks 2 --all-at-once -C 5000"),
        ))
    };
    let (leader, _other) = (rank(0), rank(1));
    assert_eq!(leader.finish().report(0).sent.unwrap().messages, 10_000);
}
