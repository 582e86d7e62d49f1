//! `doctor` on InfiniBand, and with no RDMA at all.

use mcast_probe::{report::Verdict, session::doctor::Checkup};
use nix::sys::signal::Signal;

use crate::{
    checkup::{checkup, outline},
    hosts::*,
    ib::*,
    probe::{self, BINARY, assert_has},
};

const TRIAL_MGID: &str = "ff12:4001:ffff::fff:4d4c";
const PORT: &str = "link ip_address mtu multicast_limits";

#[track_caller]
fn doctor(host: &str, arguments: &str, code: i32) -> Checkup {
    checkup(probe::run(&mut mcast_probe(host, &format!("doctor --json {arguments}"))), code)
}

#[track_caller]
fn port_checks(host: &str, arguments: &str, code: i32) -> String {
    let checkup = doctor(host, arguments, code);
    assert_eq!((checkup.ports.len(), checkup.ports[0].ready), (1, code == 0));
    outline(&checkup.ports[0].checks)
}

#[test]
fn a_healthy_port_passes_every_check_and_is_left_as_it_was() {
    in_lab(Lab::small(), || {
        let receiver = recv(RECEIVER, "");
        let all = format!("{PORT} memlock subnet_manager umad sa sa_key ipoib join loopback leave group");
        assert_eq!(port_checks(SENDER, "--sa-key 1 -m 239.255.77.77", 0), all);
        assert_eq!((joined_mlids(SENDER).len(), members(TRIAL_MGID).len()), (2, 0));
        assert_eq!(send("", 0).deliveries[0].foreign, 0);
        receiver.finish().expect(0);

        for bind in ["sim0", "sim0:1", "ib0", "10.1.0.1"] {
            assert_eq!(doctor(SENDER, &format!("-p ipoib -b {bind}"), 0).findings, []);
        }
        assert_eq!(outline(&doctor(SENDER, "-b sim0:2", 4).checks), "devices bind:no_rdma_port");
        let summary = probe::run(&mut mcast_probe(SENDER, "doctor")).stdout;
        assert!(summary.starts_with("PASS: 1 of 1 port ready"), "{summary}");
        assert_has(&summary, "ok    link              active, 10.0 Gb/s, LID 5\n");
    });
}

#[test]
fn gives_the_udev_rule_and_its_risk_to_a_user_without_umad() {
    in_lab(Lab::small(), || {
        let expected = format!("{PORT} memlock subnet_manager umad:umad_no_access ipoib join loopback leave");
        assert_eq!(port_checks("--no-umad h0-1", "", 0), expected);
        let summary = probe::run(&mut mcast_probe("--no-umad h0-1", "doctor")).stdout;
        assert_has(&summary, r#"KERNEL=="umad*", GROUP="rdma", MODE="0660""#);
        assert_has(&summary, "The risk: its members can then send any management packet");
    });
}

#[test]
fn names_what_is_wrong_with_a_port() {
    in_lab(Lab::small().narrow("h1-3"), || {
        assert_eq!(port_checks("--no-ipoib h0-1", "", 4), "link ip_address:no_ip_address mtu multicast_limits");
        assert_has(&port_checks("--pkey=0x8001 h0-1", "", 4), " ipoib:port_outside_partition");
        assert_has(&port_checks(SENDER, "--sa-key 2", 0), " sa_key:sa_key_wrong ");

        let _creator = bystander(RECEIVER);
        assert_has(&port_checks("h1-3", "-m 239.255.77.77", 4), " leave group:port_slower_than_group");
        unlink("h1-1");
        assert_eq!(port_checks("h1-1", "", 4), "link:port_down multicast_limits");

        for (bytes, code, expected) in [(1 << 20, 0, " memlock:queues_shrunk "), (4096, 4, " memlock:memlock_too_low ")]
        {
            let mut limited = on_with(&["--limit-memlock"], SENDER, "prlimit");
            limited.args([&format!("--memlock={bytes}"), BINARY, "doctor", "--json"]);
            assert_has(&outline(&checkup(probe::run(&mut limited), code).ports[0].checks), expected);
        }
    });
}

#[test]
fn names_a_missing_subnet_manager_and_a_missing_broadcast_group() {
    in_lab(Lab::small().no_sm().partitions("Default=0x7fff: ALL=full;"), || {
        assert_eq!(port_checks(SENDER, "", 4), "link:no_subnet_manager multicast_limits");
        start_sm("h0-0");
        assert_has(&port_checks(SENDER, "", 4), " sa ipoib:no_broadcast_group");
    });
}

#[test]
fn names_a_silent_sa_and_can_be_interrupted_while_it_waits() {
    in_lab(Lab::small(), || {
        stop_sm("h0-0");
        let [patient, interrupted] =
            [SENDER, RECEIVER].map(|host| probe::start(&mut mcast_probe(host, "doctor --json")));
        let threads = || std::fs::read_dir(format!("/proc/{}/task", interrupted.id())).unwrap().count();
        eventually("it asks the SA, on a thread of its own", || threads() > 1);
        interrupted.signal(Signal::SIGINT);
        let stopped = checkup(interrupted.finish(), 130);
        assert_eq!((stopped.verdict, stopped.ports[0].ready), (Verdict::Interrupted, false));
        assert_has(&outline(&checkup(patient.finish(), 4).ports[0].checks), " sa:sa_silent ipoib join:sa_silent");
    });
}

#[test]
fn is_of_use_with_no_rdma_at_all() {
    in_lab(Lab::new(1, 2, 0).no_sm(), || {
        let mut limited = on_with(&["--no-device", "--no-ipoib"], SENDER, "prlimit");
        let found = checkup(probe::run(limited.args(["--memlock=65536", BINARY, "doctor", "--json"])), 4);
        // Which layer is missing depends on the machine's own sysfs.
        let cause = &found.findings[0];
        assert_eq!(outline(&found.checks), format!("devices:{} memlock:memlock_low", cause.code));
        assert!(found.verdict == Verdict::Error && found.ports.is_empty());
        let summary = probe::run(&mut mcast_probe("--no-device --no-ipoib h0-1", "doctor")).stdout;
        assert!(summary.starts_with(&format!("ERROR: {}\n", cause.message)), "{summary}");
        assert_has(&summary, &cause.advice);
    });
}
