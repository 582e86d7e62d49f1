//! The kernel reports each of OpenSM's refusals as EINVAL, so the tool has to work out the reason.

use std::fs;

use mcast_probe::report::{SaStatus, Verdict};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has, finding},
};

/// Both roles give the same reason and remedy.
#[track_caller]
fn assert_refused(host: &str, arguments: &str, code: &str, reason: &str, remedy: &str) {
    for role in ["send", "recv"] {
        assert_fails(host, &format!("{role} {arguments}"), code, reason, remedy);
    }
}

#[track_caller]
fn assert_fails(host: &str, arguments: &str, code: &str, reason: &str, remedy: &str) {
    let report = probe::run(mcast_probe(host, arguments).arg("--json")).report(4);
    let cause = &report.findings[0];
    assert_eq!((report.verdict, cause.code.as_str()), (Verdict::Error, code), "{cause:?}");
    assert_has(&cause.message, reason);
    assert_has(&cause.advice, remedy);
}

#[test]
fn a_port_slower_than_the_group() {
    in_lab(Lab::small().narrow("h1-3"), || {
        let _creator = bystander(RECEIVER);
        let reason = "runs at 10 Gb/s, but h1-3 sim0:1 runs at only 2.5 Gb/s";
        assert_refused("h1-3", "", "port_slower_than_group", reason, "full width and speed");
        assert_refused("--no-umad h1-3", "", "join_refused", "this port is slower than the group", "udev rule");
    });
}

#[test]
fn a_port_too_slow_for_the_broadcast_group() {
    in_lab(Lab::small().narrow("h1-3").partitions("Default=0x7fff,ipoib: ALL=full;"), || {
        assert_refused("h1-3", "", "port_slower_than_group", "IPoIB cannot join its broadcast group", "`rate=`");
    });
}

#[test]
fn an_mtu_too_small_and_a_q_key_that_differs() {
    let partitions = "Default=0x7fff,ipoib:\n mgid=ff12:4001:ffff::f01:203,mtu=5,Q_Key=0x01234567\n \
                      mgid=ff12:4001:ffff::f01:204,Q_Key=0x99\n ALL=full;";
    in_lab(Lab::small().partitions(partitions), || {
        let reason = "has an MTU of 4096 bytes, but h0-1 sim0:1 carries only 2048";
        assert_refused(SENDER, "-m 239.1.2.3", "port_mtu_too_small", reason, "lower `mtu=`");
        assert_refused(SENDER, "-m 239.1.2.4", "group_parameters_differ", "Q_Key 0x00000099 where", "another group");
    });
}

#[test]
fn a_port_outside_the_partition() {
    // 0x10000d is the port of h1-2, and 0x100003 that of h0-1.
    in_lab(Lab::small().partitions("Default=0x7fff,ipoib: ALL=full; Blue=0x1,ipoib: 0x10000d=full;"), || {
        let _creator = bystander("--pkey=0x8001 h1-2");
        let (reason, remedy) =
            ("not in the group's partition 0x8001; its P_Keys are: 0xffff", "GUID 0x0000000000100003");
        assert_refused(SENDER, "-M ff12:4001:8001::fff:4d4d", "port_outside_partition", reason, remedy);
        assert_refused("--pkey=0x8001 h0-1", "", "port_outside_partition", reason, remedy);
    });
}

#[test]
fn no_broadcast_group_and_no_ipoib() {
    in_lab(Lab::small().partitions("Default=0x7fff: ALL=full;"), || {
        assert_refused(
            SENDER,
            "",
            "no_broadcast_group",
            "partition 0xffff has no IPoIB broadcast group",
            "`ipoib` flag",
        );
        assert_refused("--no-ipoib h0-2", "", "no_ip_address", "sim0:1 is active", "modprobe ib_ipoib");
    });
}

#[test]
fn no_mlid_left() {
    in_lab(Lab::small().mlids(32), || {
        assert_eq!(labctl(&["storm", "1", "--groups", "40"]), "31 joins accepted");
        assert_refused(SENDER, "", "no_mlid_left", "every multicast LID", "saquery -g");
    });
}

#[test]
fn no_subnet_manager_yet() {
    in_lab(Lab::small().no_sm(), || {
        assert_refused(SENDER, "", "no_subnet_manager", "no subnet manager has made it active", "start opensm");
    });
}

#[test]
fn a_subnet_manager_that_has_gone() {
    in_lab(Lab::small(), || {
        kill_sm("h0-0");
        assert_fails(SENDER, "recv", "no_subnet_manager", "no subnet manager runs at LID 1 any more", "start opensm");
    });
}

#[test]
fn a_silent_sa_fails_a_join_but_does_not_hold_back_a_proven_group() {
    in_lab(Lab::small(), || {
        // The sender's port is a member already, so its join needs no SA.
        let _members = (recv(RECEIVER, "--keep"), bystander(SENDER));
        send("", 0);
        stop_sm("h0-0");
        let report = send("", 0);
        assert_eq!(report.readiness.as_ref().unwrap().sa.status, SaStatus::Unavailable);
        assert_has(&finding(&report, "sa_silent").message, "does not answer");
        assert_fails("h0-2", "send", "sa_silent", "the SA at LID 1 does not answer", "sminfo");
    });
}

#[test]
fn a_wrong_sa_key_is_named_and_never_shown() {
    in_lab(Lab::small().sm_option("sa_key 0x5ec2e7ab"), || {
        let _receiver = recv(RECEIVER, "--keep");
        let wrong = start_send(SENDER, "--sa-key 0xbadc0de5").finish();
        let report = wrong.report(0);
        assert_has(&finding(&report, "sa_key_wrong").advice, "`sa_key` of the subnet manager's configuration");
        let sa = report.readiness.unwrap().sa;
        assert_eq!((sa.status, sa.members), (SaStatus::Confirmed, None));
        assert_eq!(fs::read_to_string(lab_file("opensm-h0-0.log")).unwrap().matches("ERR 1A04").count(), 2);

        fs::write(lab_file("keys"), "sa_key=0x5ec2e7ab\n").unwrap();
        let right = start_send(SENDER, &format!("--key-file {}", lab_file("keys").display())).finish();
        assert_eq!(right.report(0).readiness.unwrap().sa.members.unwrap().len(), 2);
        assert_no_key(&wrong, 0xbadc_0de5);
        assert_no_key(&right, 0x5ec2_e7ab);
    });
}

#[test]
fn without_umad_the_run_goes_on_and_says_that_the_sa_was_not_checked() {
    in_lab(Lab::small(), || {
        let _receiver = recv("--no-umad h1-2", "--keep");
        let run = probe::run(&mut mcast_probe("--no-umad h0-1", "send"));
        let verdict_line = run.expect(0).stdout.lines().next().unwrap();
        assert_has(verdict_line, "PASS: 1 receiver got 1,000 messages, 0 lost (the SA was not checked");

        let report = send_from("--no-umad h0-1", "", 0);
        assert_has(&finding(&report, "umad_no_access").advice, "udev rule");
        assert_eq!(report.readiness.unwrap().sa.status, SaStatus::Unavailable);
        assert_eq!(report.group.unwrap().mtu_bytes, None);
        assert_eq!(send_from("--no-umad h0-1", "--require sa", 4).findings[0].code, "sa_required");
    });
}
