//! `send --trace`, against `ibtracert -m` and `dump_fts -M`.

use std::collections::BTreeSet;

use mcast_probe::report::Path;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, finding},
};

/// Each switch that ibtracert passes: its name, the port in and the port out.
fn ibtracert(to: &str) -> Vec<(String, u8, u8)> {
    let text = tool(&format!("ibtracert -m {MLID} {} {}", lid(SENDER), lid(to)));
    // Such as: [5] -> switch 0x200002[1] lid 4 "spine0"
    let links: Vec<Vec<_>> =
        text.lines().filter(|line| line.starts_with('[')).map(|line| line.split(['[', ']', '"']).collect()).collect();
    links.windows(2).map(|pair| (pair[0][5].into(), pair[0][3].parse().unwrap(), pair[1][1].parse().unwrap())).collect()
}

/// Each switch and port that `dump_fts` shows for the group.
fn dump_fts() -> BTreeSet<(String, u8)> {
    let (dump, mut switch, mut ports) = (tool("dump_fts -M"), "", BTreeSet::new());
    for line in dump.lines() {
        if let Some((_, name)) = line.strip_suffix("):").and_then(|title| title.rsplit_once('(')) {
            switch = name;
        } else if let Some(marks) = line.strip_prefix(&format!("{MLID}      ")) {
            ports.extend(marks.match_indices('x').map(|(column, _)| (switch.to_owned(), column as u8 / 2)));
        }
    }
    ports
}

#[track_caller]
fn assert_agrees_with_dump_fts(path: &Path) {
    let tables = dump_fts();
    for hop in &path.path.hops {
        assert_eq!(hop.forwards, tables.contains(&(hop.switch.description.clone(), hop.out_port)), "{hop:?}");
    }
}

/// Waits for the tree that joins both leaves, and names its spine.
fn spine() -> String {
    eventually("the tree is whole", || labctl(&["tree", MLID]).lines().count() == 3);
    labctl(&["tree", MLID]).lines().last().unwrap().split_once(' ').unwrap().0.into()
}

#[test]
fn each_path_is_the_one_that_the_stock_tools_find() {
    // Leaves of 22 ports need two blocks of the multicast table.
    in_lab(Lab::new(3, 18, 4), || {
        let receivers = ["h0-17", RECEIVER, "h2-16"];
        let _members = (receivers.map(|host| recv(host, "--keep")), bystander(SENDER));
        let report = send("-r 3 --trace", 0);
        assert_eq!(BTreeSet::from_iter(report.paths.iter().map(|path| &*path.receiver.host)), receivers.into());
        for path in &report.paths {
            let hops = path.path.hops.iter().map(|hop| (hop.switch.description.clone(), hop.in_port, hop.out_port));
            assert_eq!(Vec::from_iter(hops), ibtracert(&path.receiver.host));
            assert_eq!(path.path.first_gap(), None);
            assert_agrees_with_dump_fts(path);
        }
        let summary = probe::run(&mut mcast_probe(SENDER, "send -r 3 --trace")).stdout;
        assert_has(&summary, "Path   [2] leaf0 (LID 2) [18] → h0-17 sim0:1");

        let report = send_from("--no-smp h0-1", "-r 3 --trace", 0);
        assert_has(&finding(&report, "smp_unavailable").advice, "Virtual functions");
        assert!(report.paths.is_empty());
    });
}

#[test]
fn names_the_switch_that_stopped_forwarding_during_a_run() {
    in_lab(Lab::small(), || {
        let _members = (recv(RECEIVER, "--keep"), bystander(SENDER));
        let spine = spine();
        let blast = Blast::start("--trace --duration 2s --rate 1000");
        labctl(&["forget", &spine, MLID]);
        let report = blast.report(1);
        let forwards = report.paths[0].path.hops.iter().map(|hop| (hop.switch.description.as_str(), hop.forwards));
        assert_eq!(Vec::from_iter(forwards), [("leaf0", true), (&spine, false), ("leaf1", true)]);
        assert_agrees_with_dump_fts(&report.paths[0]);
        assert_has(&finding(&report, "switch_not_forwarding").message, &format!("switch \"{spine}\""));
    });
}

#[test]
fn names_the_switch_that_keeps_a_receiver_from_being_heard() {
    in_lab(Lab::small(), || {
        let _members = (bystander(RECEIVER), bystander(SENDER));
        let trace = |arguments| send(&format!("--trace --timeout 50ms {arguments}"), 3);
        let spine = spine();
        let report = trace("--expect h1-2,h1-3,elsewhere");
        assert_has(&finding(&report, "group_forwarded").message, "to \"h1-2\"");
        assert_has(&finding(&report, "receiver_not_member").message, "does not list h1-3");
        assert_has(&finding(&report, "trace_target_unknown").message, "elsewhere");
        assert_has(&finding(&trace(""), "trace_target_unknown").advice, "--expect");

        // Each is nearer to the sender than the one before.
        for switch in ["leaf1", &spine, "leaf0"] {
            labctl(&["forget", switch, MLID]);
            for arguments in ["--expect h1-2", "--sa-key 1"] {
                let report = trace(arguments);
                let message = &finding(&report, "switch_not_forwarding").message;
                assert!(message.starts_with(&format!("switch \"{switch}\"")) && message.contains("h1-2"), "{message}");
            }
        }
    });
}
