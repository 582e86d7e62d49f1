//! `mesh` with ranks started by hand. Rank N is on leaf N mod 4.

use std::collections::HashSet;

use mcast_probe::{
    model::Lid,
    report::{Latency, Report, SaStatus, mesh::Suspect},
};
use nix::sys::signal::{SIGINT, SIGKILL};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, Running, assert_has, finding},
};

fn lab() -> Lab {
    Lab::new(4, 4, 2)
}

fn host(rank: usize) -> String {
    format!("h{}-{}", rank % 4, rank / 4 + 1)
}

fn start_rank(rank: usize, ranks: usize, arguments: &str) -> Running {
    probe::start(&mut mcast_probe(&host(rank), &format!("mesh --rank {rank} --ranks {ranks} {arguments}")))
}

fn start(ranks: usize, arguments: &str) -> Vec<Running> {
    (0..ranks).map(|rank| start_rank(rank, ranks, &format!("--json {arguments}"))).collect()
}

/// Rank 0's report. The others print nothing, and have the same status.
#[track_caller]
fn finish(mut ranks: Vec<Running>, code: i32) -> Report {
    let report = ranks.remove(0).finish().report(code);
    ranks.into_iter().for_each(|rank| assert_eq!(rank.finish().expect(code).stdout, ""));
    report
}

#[test]
fn every_sender_reaches_every_other_rank() {
    in_lab(lab(), || {
        let report = finish(start(8, "--require sa"), 0);
        let (mesh, sa) = (report.mesh.unwrap(), report.readiness.unwrap().sa);
        for (from, to) in (0..8).flat_map(|from| (0..8).map(move |to| (from, to))) {
            assert_eq!(mesh.lost[from][to], (from != to).then_some(0));
            assert_eq!(mesh.join_to_ready_us[from][to].is_some(), from != to);
        }
        assert!(report.deliveries.len() == 56 && report.deliveries.iter().all(|delivery| delivery.received == 1000));
        assert_eq!((sa.status, sa.confirmed_ports.len(), report.congestion.len()), (SaStatus::Confirmed, 8, 8));
        assert!(mesh.ranks[0].leaf_lid == mesh.ranks[4].leaf_lid && mesh.ranks[0].leaf_lid != mesh.ranks[1].leaf_lid);

        let report = finish(start(8, "--senders 1,4-6 --all-at-once"), 0);
        assert_eq!((report.mesh.unwrap().senders, report.sent.unwrap().messages), (vec![1, 4, 5, 6], 4000));
        assert!(report.deliveries.len() == 28 && report.deliveries.iter().all(|delivery| delivery.received == 1000));
    });
}

#[test]
fn the_faults_point_at_a_receiver_a_slow_link_or_a_leaf() {
    in_lab(lab().narrow("h3-3"), || {
        labctl(&["loss", &host(5), "10"]);
        let report = finish(start(8, ""), 1);
        assert_eq!(report.mesh.as_ref().unwrap().suspects, [Suspect::Receiver { rank: 5 }]);
        assert_has(&report.findings[0].message, "7 of 56 pairs failed, and they point at one receiver, rank 5 (h1-2)");

        labctl(&["loss", &host(1), "10"]);
        let mesh = finish(start(8, ""), 1).mesh.unwrap();
        assert_eq!(mesh.suspects, [Suspect::Leaf { lid: mesh.ranks[1].leaf_lid.unwrap_or(Lid(0)) }]);

        // The broadcast group's rate lets the narrow port, rank 11, join.
        for rank in [1, 5] {
            labctl(&["loss", &host(rank), "0"]);
        }
        let report = finish(start(12, "-p ipoib -C 100"), 0);
        assert_has(&finding(&report, "slow_link").message, "rank 11 (h3-3) at 2.50 Gb/s");
        assert_eq!(report.mesh.unwrap().suspects, [Suspect::SlowLink { rank: 11 }]);
    });
}

#[test]
fn the_faults_point_at_a_sender() {
    in_lab(lab(), || {
        // Each turn takes a second.
        let ranks = start(4, "--count 100 --rate 100");
        let sending = |rank: &Running| rank.is_blasting();
        eventually("rank 2 sends", || sending(&ranks[2]));
        labctl(&["cut", &host(2), "out"]);
        eventually("rank 2 has finished", || !sending(&ranks[2]));
        labctl(&["cut", &host(2), "none"]);
        assert_eq!(finish(ranks, 1).mesh.unwrap().suspects, [Suspect::Sender { rank: 2 }]);
    });
}

#[test]
fn ranks_that_never_start_are_named_and_the_rest_are_measured() {
    in_lab(lab(), || {
        let report = finish([0, 1, 3].map(|rank| start_rank(rank, 4, "--timeout 3s --json")).into(), 3);
        assert_has(&finding(&report, "ranks_not_heard").message, "1 of 4 ranks did not answer in 3.00 s: 2");
        let mesh = report.mesh.unwrap();
        assert_eq!((mesh.never_heard, &mesh.lost[1]), (vec![2], &vec![Some(0), None, None, Some(0)]));
        assert_has(&start_rank(1, 2, "--timeout 10ms").finish().expect(3).stderr, "rank 1: rank 0 was not heard");
    });
}

#[test]
fn a_dead_rank_hangs_nobody() {
    in_lab(lab(), || {
        let [mut without_1, mut without_0] =
            ["a", "b"].map(|job| start(3, &format!("--count 100 --rate 100 --session {job}")));
        for (ranks, victim) in [(&mut without_0, 0), (&mut without_1, 1)] {
            eventually("the victim sends", || ranks[victim].is_blasting());
            ranks.remove(victim).signal(SIGKILL);
        }
        without_0.into_iter().for_each(|rank| assert_has(&rank.finish().expect(1).stderr, "rank 0 fell silent"));
        let report = finish(without_1, 1);
        assert_eq!((&*report.findings[0].code, &report.missing_receivers), ("ranks_silent", &vec![host(1)]));
        assert_eq!(report.mesh.unwrap().lost, [[None, None, Some(0)], [None; 3], [Some(0), None, None]]);
    });
}

#[test]
fn two_jobs_in_one_group_do_not_mix() {
    in_lab(lab(), || {
        let jobs = [100, 200].map(|count| (count, start(4, &format!("-m 239.1.2.3 -C {count} --session {count}"))));
        for (count, ranks) in jobs {
            let report = finish(ranks, 0);
            assert!(report.deliveries.len() == 12 && report.deliveries.iter().all(|pair| pair.received == count));
        }
    });
}

#[test]
fn a_job_that_is_set_up_wrongly_says_how() {
    in_lab(lab(), || {
        let cause = |others: Vec<Running>| {
            let report = start_rank(0, 3, "--json").finish().report(4);
            drop(others);
            report.findings[0].code.clone()
        };
        assert_eq!(cause(vec![start_rank(1, 3, "--size 64")]), "ranks_disagree");
        assert_eq!(cause(vec![start_rank(1, 3, ""), start_rank(1, 3, "")]), "rank_conflict");

        let on_one_port =
            |rank| probe::start(&mut mcast_probe(SENDER, &format!("mesh --json --rank {rank} --ranks 2")));
        finding(&finish(vec![on_one_port(0), on_one_port(1)], 1), "ranks_share_ports");
        for (arguments, reason) in [
            ("", "no launcher has set a rank"),
            ("--rank 0 --ranks 2049", "from 2 to 2048 ranks"),
            ("--rank 0 --ranks 4 --senders 4", "past the last"),
        ] {
            assert_has(&probe::run(&mut mcast_probe(SENDER, &format!("mesh {arguments}"))).expect(2).stderr, reason);
        }
    });
}

#[test]
fn a_mesh_takes_the_flags_of_send() {
    in_lab(lab(), || {
        let report = finish(start(3, "--groups 3 --qps 2 -C 50 --rate 5k --latency --trace"), 0);
        let mesh = report.mesh.unwrap();
        assert_eq!((mesh.expected, &mesh.lost[1]), (vec![Some(600); 3], &vec![Some(0), None, Some(0)]));
        assert!(report.deliveries.len() == 72 && report.deliveries.iter().all(|delivery| delivery.received == 50));
        let pairs = HashSet::<_>::from_iter(report.latency.iter().filter(|pair| pair.answered > 0).map(Latency::name));
        assert_eq!(pairs.len(), 6);
        assert_eq!(Vec::from_iter(report.paths.iter().map(|path| path.path.hops.len())), [3, 3]);

        let _other = start_rank(1, 2, "--latency");
        let text = start_rank(0, 2, "--latency --trace").finish().stdout;
        assert!(text.contains("\nPath ") && text.contains("\nRound trip"), "{text}");
        finding(&finish(start(2, "--rate 1G -C 100"), 0), "rate_not_reached");
    });
}

#[test]
fn a_timed_mesh_outlives_a_link_that_flaps() {
    in_lab(lab(), || {
        let mut ranks = start(2, "--duration 1h --rate 1k --all-at-once --max-outage 1min");
        eventually("both send", || ranks.iter().all(Running::is_blasting));
        labctl(&["console", &format!("Unlink \"{}\"[1]", host(1))]);
        labctl(&["sweep"]);
        ranks[1].wait_for("the port went down; joining again");
        labctl(&["console", &format!("ReLink \"{}\"[1]", host(1))]);
        labctl(&["sweep"]);
        eventually("it sends again", || joined_mlids(&host(1)).len() > 1 && ranks[1].is_blasting());
        ranks[0].signal(SIGINT);
        let mesh = finish(ranks, 130).mesh.unwrap();
        assert!(mesh.expected.iter().all(|&sent| sent > Some(0)) && mesh.suspects.is_empty(), "{mesh:?}");
    });
}
